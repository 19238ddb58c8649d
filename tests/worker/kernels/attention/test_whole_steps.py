"""The GPU's two kinds of attention, from the QKV product's output on, against the twin."""

import math
import sys
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from headrace.worker.backends.plain.attention import PlainAttention, rotate_and_store
from headrace.worker.base.batch import Batch, Kind, Limits, SharedPrefix, expand, offsets
from headrace.worker.base.packed import to_fp8
from headrace.worker.kernels.attention import general_rotate
from headrace.worker.kernels.attention.gate import Gate, general_gate
from headrace.worker.kernels.attention.general_attention import TritonAttention
from headrace.worker.kernels.attention.heads import Heads
from tests.worker.devices import HAS_GPU
from tests.worker.kernels.twins import (
    assert_rows_close,
    assert_stored,
    attention_spec,
    poison,
    random,
    random_head_weights,
)

LIMITS = Limits(max_model_len=8200, max_running=80, max_batch_tokens=2400, block_size=16)
SHAPES = {
    "gpt-oss": attention_spec(64, 8, 64, sinks=True),
    "gpt-oss-window": attention_spec(64, 8, 64, window=128, sinks=True),
    "qwen3-30b": attention_spec(32, 4, 128, qk_norm=True),
    "gemma4": attention_spec(16, 2, 512, qk_norm=True, v_norm=True),
    "gemma4-window": attention_spec(16, 8, 256, qk_norm=True, window=1024, v_norm=True),
    "qwen3.5": attention_spec(24, 4, 256, qk_norm=True, rotary_dim=64, gated=True),
    "phi4-mini": attention_spec(24, 8, 128, rotary_dim=96, gated=True),
    "capped": attention_spec(8, 4, 256, cap=2.0, rotary_dim=64),
}


def make_batch(decoding, chunks=(), prefix=0):
    """Chunks are (count, length). The decoding runs share `prefix` tokens."""
    counts, lengths = np.array([*((1, each) for each in decoding), *chunks], np.int32).T.copy()
    starts = offsets(-(-lengths // 16))
    blocks = np.random.default_rng(0).permutation(starts[-1]).astype(np.int32) + 1
    for start in starts[: len(decoding)]:
        blocks[start : start + prefix // 16] = blocks[: prefix // 16]
    run, index = expand(counts)
    positions = (lengths - counts)[run] + index
    slots = blocks[starts[run] + positions // 16] * 16 + positions % 16
    kind = (Kind.MIXED if decoding else Kind.PREFILL) if chunks else Kind.DECODE
    shared = (SharedPrefix(np.arange(len(decoding), dtype=np.int32), prefix),) if prefix else ()
    places = np.stack([run, positions, slots], axis=1)
    return Batch(
        Kind.SHARED if prefix else kind,
        len(decoding),
        counts,
        lengths,
        starts,
        blocks,
        places,
        shared,
    )


def check(device, spec, mixer, batch, padded_to=None):
    """Slots past each history's end hold NaN, as earlier requests may leave them."""
    dim, weights = spec.head_dim, random_head_weights(device, spec)
    run = batch.for_graph(padded_to, LIMITS.spare_row, 16) if padded_to else batch
    heads = Heads(spec, LIMITS, device, 1)
    qkv = random(device, run.tokens, heads.vectors * dim)
    kv = random(device, len(batch.blocks) + 1, 2, spec.kv_heads, 16, dim)
    kv = to_fp8(kv) if spec.fp8_kv else kv
    places, real = device.tensor(run.places), slice(batch.tokens)
    ungated, gates = qkv[real].float().tensor_split([(spec.heads + 2 * spec.kv_heads) * dim], 1)
    expected_kv = kv.float()
    q = rotate_and_store(
        ungated, weights.qk_norms, heads.rope, places[real], expected_kv, spec.v_norm
    )
    unwritten = torch.zeros(len(kv), 1, 1, 16, 1, dtype=torch.bool, device=device.torch)
    last_blocks = batch.blocks[batch.block_offsets[1:] - 1]
    for block, length in zip(last_blocks, batch.lengths, strict=True):
        unwritten[block, :, :, (length - 1) % 16 + 1 :] = True
    kv = kv.float().masked_fill(unwritten, math.nan).to(kv.dtype)

    mixer.prepare(run)
    out = mixer.attend(qkv, weights, places, kv)
    stored = torch.where(unwritten, expected_kv, kv.float()).to(kv.dtype)
    assert_stored(stored[1:], expected_kv[1:])
    twin = PlainAttention(spec, LIMITS, device)
    twin.prepare(batch)
    expected = twin.read(q, stored, weights.sinks)
    assert_rows_close(out[real], expected * gates.sigmoid() if spec.gated else expected)


class TritonAlone:
    """GeneralAttention imports FlashInfer, which needs a GPU."""

    def __init__(self, heads):
        self.heads = heads
        self.decode, self.chunks = TritonAttention(heads, True), TritonAttention(heads, False)

    def prepare(self, batch):
        self.planned = self.decode.plan(batch, slice(0, batch.decodes))
        self.planned += self.chunks.plan(batch, slice(batch.decodes, len(batch.counts)))

    def attend(self, qkv, weights, places, kv):
        q = general_rotate.rotate_and_store(qkv, weights.qk_norms, self.heads.rope, places, kv)
        out = poison(self.heads.device, *q.shape)
        for planned in self.planned:
            planned(qkv.view(len(q), -1, q.shape[2]), kv, weights.sinks, out)
        return out.flatten(1)


@pytest.mark.parametrize(
    "spec",
    [
        attention_spec(6, 2, 80, window=20, cap=2.0, sinks=True),
        attention_spec(8, 1, 512, fp8_kv=True),
    ],
)
def test_the_triton_kernel(device, spec):
    mixer = TritonAlone(Heads(spec, LIMITS, device, sm_count=6))
    check(device, spec, mixer, make_batch([150, 2], [(9, 70), (2, 2)]))
    check(device, spec, mixer, make_batch([], [(3, 40)]), padded_to=5)


@pytest.mark.parametrize("general", [pytest.param(False, marks=pytest.mark.hopper), True])
def test_the_gate(device, general):
    heads = Heads(attention_spec(6, 2, 96, gated=True), LIMITS, device, 1)
    qkv, attended = random(device, 3, 16 * 96, scale=3), random(device, 3, 6 * 96)
    expected = attended.float() * qkv[:, 10 * 96 :].float().sigmoid()
    (general_gate if general else Gate(heads))(qkv, attended)
    assert_rows_close(attended, expected)


@pytest.mark.parametrize(
    ("chunks", "by_flashinfer"),
    [
        ([(1500, 1500)], True),
        ([(200, 900), (1500, 1500), (77, 77)], True),
        ([(700, 3000), (1500, 1500), (77, 77)], False),
        ([(1500, 8000)], False),
    ],
)
def test_hopper_keeps_steps_that_mostly_read_histories(device, monkeypatch, chunks, by_flashinfer):
    if not HAS_GPU:
        monkeypatch.setitem(sys.modules, "flashinfer", Mock())
    from headrace.worker.backends.cuda import attention

    for name in "DecodeAttention", "Rotate", "ChunkAttention", "SplitAttention", "PagedAttention":
        monkeypatch.setattr(attention, name, Mock())
    mixer = attention.HopperAttention(Heads(SHAPES["qwen3-30b"], LIMITS, device, 132), 64)
    mixer.prepare(make_batch([40, 1900], chunks))
    assert mixer._long_chunks.plan.called == by_flashinfer != mixer._chunks.plan.called


def check_every_kind_of_step(device, spec, mixer):
    check(device, spec, mixer, make_batch([8192]), padded_to=1)
    check(device, spec, mixer, make_batch([600, 1, 1500]), padded_to=4)
    check(device, spec, mixer, make_batch(range(20, 1300, 17)))
    check(device, spec, mixer, make_batch([], [(500, 500)]), padded_to=512)
    check(device, spec, mixer, make_batch([40, 1900], [(300, 4000), (2, 2)]), padded_to=384)
    check(device, spec, mixer, make_batch([40, 1900], [(700, 3000), (1500, 1500), (77, 77)]))
    check(device, spec, mixer, make_batch([40, 1900], [(200, 900), (1500, 1500), (77, 77)]))


@pytest.mark.needs_gpu
@pytest.mark.parametrize("name", SHAPES)
def test_the_general_path_at_full_sizes(device, name):
    from headrace.worker.backends.cuda.attention import GeneralAttention

    heads = Heads(SHAPES[name], LIMITS, device, device.sm_count)
    check_every_kind_of_step(device, heads.spec, GeneralAttention(heads, torch.bfloat16, "fa2"))


@pytest.mark.needs_gpu
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "fp8_kv"),
    [*((name, False) for name in SHAPES), ("gemma4", True), ("gemma4-window", True)],
)
def test_the_hopper_path_at_full_sizes(device, name, fp8_kv):
    from headrace.worker.backends.cuda.attention import HopperAttention

    spec = replace(SHAPES[name], fp8_kv=fp8_kv)
    mixer = HopperAttention(Heads(spec, LIMITS, device, device.sm_count), part_tokens=64)
    check_every_kind_of_step(device, spec, mixer)
    if not spec.window:
        check(device, spec, mixer, make_batch(range(2100, 2170, 2), prefix=2048), padded_to=40)
