from types import SimpleNamespace

import numpy as np
import pytest

from headrace.worker.backends.plain import PlainAttention
from headrace.worker.backends.seam import Limits
from headrace.worker.batch import Batch, Kind, offsets
from headrace.worker.kernels.chunk_attention import ChunkAttention
from headrace.worker.quantization.rounding import to_fp8
from tests.gpu.twins import assert_rows_close, poison, random


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "window", "fp8_kv"),
    [
        (8, 2, 128, 16, None, False),
        (7, 1, 64, 8, None, True),
        (2, 2, 96, 32, 70, False),
        (6, 2, 96, 16, 1, True),
    ],
)
def test_chunks_behind_two_decoding_runs(device, heads, kv_heads, dim, block_size, window, fp8_kv):
    counts, lengths = np.array([[1, 1, 33, 1, 130, 19], [40, 9, 33, 1, 331, 64]], np.int32)
    starts, tokens = offsets(-(-lengths // block_size)), counts.sum()
    blocks = np.random.default_rng(0).permutation(starts[-1]).astype(np.int32) + 1
    batch = Batch(Kind.MIXED, 2, counts, lengths, starts, blocks, np.zeros((tokens, 3), np.int32))
    qkv = random(device, tokens, heads + 2 * kv_heads, dim)
    kv = random(device, len(blocks) + 1, 2, kv_heads, block_size, dim)
    kv = to_fp8(kv) if fp8_kv else kv
    twin = PlainAttention(device, None, block_size, window)
    twin.prepare(batch)

    config = SimpleNamespace(heads=heads, kv_heads=kv_heads, head_dim=dim, window=window)
    limits = Limits(max_model_len=331, max_running=6, max_batch_tokens=185, block_size=block_size)
    kernel = ChunkAttention(config, limits, device, sm_count=1)
    kernel.prepare(batch)
    out = poison(device, tokens + 1, heads * dim)
    kernel.attend(qkv, kv, out)
    assert_rows_close(out[2:-1], twin.read(qkv[:, :heads].float(), kv)[2:])
    assert out[[0, 1, -1]].isnan().all()
