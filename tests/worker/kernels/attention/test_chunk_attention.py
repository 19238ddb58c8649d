import math
from functools import partial

import numpy as np
import pytest
import torch

from headrace.worker.backends.plain.attention import PlainAttention
from headrace.worker.base.batch import Batch, Kind, Limits, offsets
from headrace.worker.base.packed import to_fp8
from headrace.worker.kernels.attention.chunk_attention import ChunkAttention
from headrace.worker.kernels.attention.heads import Heads
from tests.worker.kernels.twins import (
    assert_rows_close,
    attention_spec,
    make_keys_extreme,
    poison,
    random,
    random_head_weights,
)

pytestmark = pytest.mark.hopper


def check(device, spec, block_size, sm_count, counts, lengths, make=None):
    """Behind two decoding runs, and with NaN in the slots that earlier requests left."""
    counts, lengths = np.array([[1, 1, *counts], [40, 9, *lengths]], np.int32)
    heads, kv_heads, dim = spec.heads, spec.kv_heads, spec.head_dim
    starts, tokens = offsets(-(-lengths // block_size)), counts.sum()
    blocks = np.random.default_rng(0).permutation(starts[-1]).astype(np.int32) + 1
    batch = Batch(Kind.MIXED, 2, counts, lengths, starts, blocks, np.zeros((tokens, 3), np.int32))
    qkv = random(device, tokens, heads + 2 * kv_heads, dim, scale=2)
    kv = random(device, len(blocks) + 1, 2, kv_heads, block_size, dim)
    kv = to_fp8(kv) if spec.fp8_kv else kv
    if not spec.cap:  # which would make all these scores alike
        make_keys_extreme(kv, blocks[starts[lengths.argmax()] :])
    limits = Limits(
        max_model_len=lengths.max(),
        max_running=len(counts),
        max_batch_tokens=tokens,
        block_size=block_size,
    )
    twin = PlainAttention(spec, limits, device)
    twin.prepare(batch)
    sinks = random_head_weights(device, spec).sinks
    expected = twin.read(qkv[:, :heads].float(), kv, sinks)
    for block, length in zip(blocks[starts[1:] - 1], lengths, strict=True):
        kv[block, :, :, (length - 1) % block_size + 1 :] = math.nan

    kernel = (make or partial(ChunkAttention, prefixes=False))(
        Heads(spec, limits, device, sm_count)
    )
    kernel.plan(batch, slice(2, len(counts)))
    first, second = poison(device, 2, tokens + 1, heads * dim)
    for out in (first, second):
        kernel.attend(qkv, kv, out, sinks=sinks)
    assert_rows_close(first[2:-1], expected[2:])
    assert first[[0, 1, -1]].isnan().all()
    assert torch.equal(first[2:-1], second[2:-1])
    return kernel


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "window", "fp8_kv"),
    [
        (4, 1, 128, 16, None, False),
        (7, 1, 64, 8, None, True),
        (2, 2, 96, 32, 70, False),
        (3, 1, 96, 16, 1, True),
    ],
)
def test_odd_chunks(device, heads, kv_heads, dim, block_size, window, fp8_kv):
    spec = attention_spec(heads, kv_heads, dim, window=window, fp8_kv=fp8_kv)
    check(device, spec, block_size, 2, counts=[33, 1, 70, 19], lengths=[33, 1, 331, 64])


@pytest.mark.parametrize(
    ("heads", "dim", "options"),
    [
        (8, 64, {"sinks": True, "cap": 3.0, "window": 40}),
        (5, 256, {"sinks": True, "window": 60}),
        (3, 512, {"fp8_kv": True}),
        (2, 512, {}),
    ],
)
def test_sinks_caps_and_wide_heads(device, heads, dim, options):
    check(device, attention_spec(heads, 1, dim, **options), 16, 1, [27], lengths=[90])


@pytest.mark.parametrize(("dim", "block_size"), [(128, 8), (128, 32), (256, 16)])
def test_the_ring_wraps_and_histories_end_anywhere_in_a_tile(device, dim, block_size):
    check(device, attention_spec(8, 1, dim), block_size, 1, [9, 2, 3], lengths=[417, 128, 32])


@pytest.mark.needs_gpu
@pytest.mark.parametrize("fp8_kv", [False, True])
@pytest.mark.parametrize("window", [None, 500])
def test_full_sizes(device, window, fp8_kv):
    spec = attention_spec(32, 8, 128, window=window, fp8_kv=fp8_kv)
    check(device, spec, 16, device.sm_count, counts=[1022], lengths=[1022])
    check(device, spec, 16, device.sm_count, counts=[300, 77, 2], lengths=[4000, 77, 8191])
    check(device, spec, 16, device.sm_count, counts=[3] * 200, lengths=range(3, 603, 3))
