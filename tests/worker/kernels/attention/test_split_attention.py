"""Prompt attention that is cut along the keys, for --max-step-ms."""

import math
import random
from dataclasses import replace
from unittest.mock import Mock

import pytest

from headrace.worker.backends.plain.device import CpuDevice
from headrace.worker.kernels.attention import split_attention
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.split_attention import SplitAttention, count_pieces
from tests.worker.kernels.attention import test_whole_steps as steps
from tests.worker.kernels.attention.test_chunk_attention import check
from tests.worker.kernels.test_invariance import large
from tests.worker.kernels.twins import attention_spec

pytestmark = pytest.mark.hopper


def poisoned(heads):
    kernel = SplitAttention(heads)
    kernel._partials.fill_(math.nan)
    return kernel


@pytest.mark.parametrize(
    "spec",
    [
        attention_spec(3, 1, 64, window=1290, sinks=True),
        pytest.param(attention_spec(8, 2, 128), marks=large),
        pytest.param(attention_spec(1, 1, 96, window=1100, fp8_kv=True, cap=3.0), marks=large),
        pytest.param(attention_spec(4, 1, 256, fp8_kv=True, sinks=True), marks=large),
        pytest.param(attention_spec(2, 1, 512, window=1100, sinks=True), marks=large),
    ],
    ids=lambda spec: str(spec.head_dim),
)
def test_a_long_history_is_split_and_a_short_one_is_not(device, spec):
    kernel = check(device, spec, 16, 12 * spec.kv_heads, [5, 47], [70, 1413], poisoned)
    splits = kernel._splits[1:].view(-1, 4)[: kernel._splits[0]]
    assert splits[0, 0] == 2 + 5 and splits[:, 1].sum() == 47 and splits[:, 3].min() > 1


@pytest.mark.parametrize("tile", [64, 128])
@pytest.mark.parametrize("kv_heads", [2, 4, 8])
@pytest.mark.parametrize("tokens", [64, 128, 192, 256, 384, 512, 640, 768, 1024])
def test_the_waves_are_nearly_full(tile, kv_heads, tokens):
    """Chunks behind 32,768 tokens, and a graph's padding."""
    tiles = [(32768 + position) // tile + 1 for position in range(0, tokens, 32)]
    *pieces, padding = count_pieces([*tiles, 1], tile, kv_heads, 132)
    blocks = sum(pieces) * kv_heads
    assert padding == 1 and blocks / (132 * math.ceil(blocks / 132)) > 0.88


@pytest.mark.parametrize("tokens", [128, 512, 1024])
@pytest.mark.parametrize("tile", [64, 128])
def test_a_first_chunk_stays_whole(tile, tokens):
    tiles = [position // tile + 1 for position in range(0, tokens, 32)]
    assert {*count_pieces(tiles, tile, 8, 132)} == {1}


def planner(monkeypatch, spec):
    monkeypatch.setattr(split_attention, "chunk_kernel", Mock())
    monkeypatch.setattr(split_attention, "Kernel", Mock())
    limits = replace(steps.LIMITS, max_model_len=131072, max_running=4, max_batch_tokens=4096)
    return SplitAttention(Heads(spec, limits, CpuDevice(), 132))


def planned_columns(kernel, chunks):
    kernel.plan(steps.make_batch([], chunks), slice(0, len(chunks)))
    work = kernel._work.numpy()
    return work[1 : 1 + 7 * work[0]].reshape(-1, 7).T


def test_pieces_of_the_same_keys_run_together(monkeypatch):
    kernel = planner(monkeypatch, attention_spec(32, 8, 128))
    _, start, end, *_ = planned_columns(kernel, [(376, 90_001)])
    assert len({*(end - start)}) > 2 and start.max() > 0
    assert start.tolist() == sorted(start)


@pytest.mark.parametrize(("heads", "window"), [(8, 600), (32, None)])
def test_any_step_fits_the_buffers_and_no_query_meets_an_empty_piece(monkeypatch, heads, window):
    kernel = planner(monkeypatch, attention_spec(heads, 8, 64, window=window))
    rng = random.Random(0)
    for _ in range(60):
        counts = [int(2 ** rng.uniform(0, 10)) for _ in range(rng.randint(1, 4))]
        chunks = [(n, min(n + int(2 ** rng.uniform(6, 18)), 131072)) for n in counts]
        _, start, end, _, count, partial, length = planned_columns(kernel, chunks)
        assert (start <= length - count).all() and (end > length - (window or length)).all()
        assert (partial + count).max() * heads * 65 <= len(kernel._partials)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("fp8_kv", [False, True])
@pytest.mark.parametrize("name", steps.SHAPES)
def test_whole_steps_at_full_sizes(device, name, fp8_kv):
    from headrace.worker.backends.cuda.attention import HopperAttention

    spec, limits = replace(steps.SHAPES[name], fp8_kv=fp8_kv), steps.LIMITS
    heads = Heads(spec, replace(limits, splits_chunks=True), device, device.sm_count)
    mixer = HopperAttention(heads, part_tokens=64)
    for count, size in [(1, 16), (56, 64), (126, 128), (170, 192), (600, 640)]:
        steps.check(device, spec, mixer, steps.make_batch([40, 1900], [(count, 8190)]), size)
        assert spec.window or mixer._chunks._splits[0] or count > 128
    steps.check(device, spec, mixer, steps.make_batch([], [(9, 9), (90, 5000), (20, 700)]), 128)
    steps.check(device, spec, mixer, steps.make_batch([], [(128, 128)]), 128)


@pytest.mark.needs_gpu
def test_the_longest_history(device):
    spec = attention_spec(32, 8, 128)
    assert check(device, spec, 16, device.sm_count, [40], [131072], poisoned)._splits[0]
