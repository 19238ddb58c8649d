import dataclasses
import os
from functools import partialmethod

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from headrace.wire.drafts import DraftLimits
from headrace.worker.backends.plain.attention import PlainAttention, rotate_and_store
from headrace.worker.base.batch import Batch, Kind, Limits, SharedPrefix, offsets
from headrace.worker.base.packed import to_fp8
from headrace.worker.kernels.attention import decode_attention
from headrace.worker.kernels.attention.decode_attention import DecodeAttention
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.rotate import Rotate
from headrace.worker.kernels.runtime.target import HOPPER
from tests.worker.kernels.emulator import EmulatedKernel
from tests.worker.kernels.twins import (
    assert_rows_close,
    assert_stored,
    attention_spec,
    make_keys_extreme,
    poison,
    random,
    random_head_weights,
)

pytestmark = pytest.mark.hopper
LARGE = [] if os.getenv("HEADRACE_TEST_LARGE") else pytest.mark.needs_gpu


class Case:
    def __init__(
        self,
        device,
        heads,
        kv_heads,
        dim,
        block_size=16,
        qk_norm=True,
        sm_count=12,
        window=None,
        fp8_kv=False,
        target=HOPPER,
        has_drafter=False,
        **more,
    ):
        self.fp8_kv = fp8_kv
        self.device, self.block_size = device, block_size
        self.heads, self.kv_heads, self.dim = heads, kv_heads, dim
        self.spec = spec = attention_spec(heads, kv_heads, dim, qk_norm, window, fp8_kv, **more)
        limits = Limits(
            max_model_len=8200, max_running=80, max_batch_tokens=80, block_size=block_size
        )
        limits = dataclasses.replace(limits, drafts=DraftLimits(tokens=80, has_drafter=has_drafter))
        self.twin = PlainAttention(spec, limits, device)
        served = Heads(spec, limits, device, sm_count, target)
        self.rope = served.rope
        self.weights = random_head_weights(device, spec)
        self.kernel = DecodeAttention(served)
        self.rotate = Rotate(served)

    def batch(self, lengths, shared):
        lengths, size = np.array(lengths, np.int32), self.block_size
        starts = offsets(-(-lengths // size))
        blocks = np.random.default_rng(0).permutation(starts[-1]).astype(np.int32) + 1
        for runs, tokens in shared:
            for run in runs:
                blocks[starts[run] :][: tokens // size] = blocks[starts[runs[0]] :][
                    : tokens // size
                ]
        slots = blocks[starts[1:] - 1] * size + (lengths - 1) % size
        places = np.stack([0 * lengths, lengths - 1, slots], axis=1)
        batch = Batch(Kind.DECODE, len(lengths), 0 * lengths + 1, lengths, starts, blocks, places)
        prefixes = tuple(SharedPrefix(np.array(runs, np.int32), tokens) for runs, tokens in shared)
        return replace(batch, kind=Kind.SHARED, shared=prefixes) if shared else batch

    def check(self, lengths, shared=(), fused=True):
        batch = self.batch(lengths, shared)
        self.check_batch(batch, len(batch.blocks), fused)

    def check_batch(self, batch, blocks, fused):
        device, lengths = self.device, batch.lengths
        places = device.tensor(batch.places)
        qkv = random(device, len(lengths), (self.heads + 2 * self.kv_heads) * self.dim)
        kv = random(device, blocks + 1, 2, self.kv_heads, self.block_size, self.dim)
        kv = to_fp8(kv) if self.fp8_kv else kv
        twin, norms, sinks = self.twin, self.weights.qk_norms, self.weights.sinks
        twin.prepare(replace(batch, lengths=batch.places[:, 1] + 1))
        expected_kv = kv.float()
        q = rotate_and_store(qkv.float(), norms, self.rope, places, expected_kv, self.spec.v_norm)

        self.kernel.prepare(batch)
        outs = poison(device, 2, len(lengths) + 1, self.heads * self.dim)
        if not fused:
            self.rotate(qkv, norms, places, kv)
        for out in outs:
            if fused:
                self.kernel.rotate_store_and_attend(qkv, self.weights, places, kv, out)
            else:
                self.kernel.attend(qkv, kv, out, sinks)
        assert_stored(kv, expected_kv)
        # At a tie FP8 may round either way, and the two are far apart.
        assert_rows_close(outs[0, :-1], twin.read(q, kv if self.fp8_kv else expected_kv, sinks))
        assert outs[:, -1].isnan().all()
        assert torch.equal(outs[0, :-1], outs[1, :-1])

    def check_drafts(self, starts, width, slack):
        """The host knows each row's first position only to within `slack`."""
        size = self.block_size
        rows = self.batch([start + slack + width for start in starts], ())
        tables = np.split(rows.blocks, rows.block_offsets[1:-1])
        runs = [
            (table, start + index, start + index + row * 3 % (slack + 1))
            for row, (start, table) in enumerate(zip(starts, tables, strict=True))
            for index in range(width)
        ]
        places = np.array([[0, at, table[at // size] * size + at % size] for table, _, at in runs])
        lengths = np.array([least + slack + 1 for _, least, _ in runs], np.int32)
        blocks = offsets(np.array([len(table) for table, _, _ in runs]))
        batch = Batch(
            *(Kind.SPECULATIVE, len(runs), 0 * lengths + 1, lengths, blocks),
            *(np.concatenate([table for table, _, _ in runs]), places.astype(np.int32)),
            width=width,
            slack=slack,
        )
        self.check_batch(batch, len(rows.blocks), fused=True)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "block_size", "qk_norm"),
    [(8, 2, 128, 16, True), (7, 1, 128, 8, False), (3, 3, 64, 32, True), (8, 1, 64, 16, False)],
)
def test_odd_lengths(device, heads, kv_heads, dim, block_size, qk_norm):
    case = Case(device, heads, kv_heads, dim, block_size, qk_norm)
    case.check([1, 2, 16, 17, 65, 300])
    case.check([641])
    case.check([33, 257], fused=False)


@pytest.mark.parametrize(
    ("dim", "block_size", "window", "fp8_kv"),
    [(96, 16, 203, False), (128, 16, None, True), (96, 8, 16, True), (64, 32, None, True)],
)
def test_windows_and_fp8(device, dim, block_size, window, fp8_kv):
    case = Case(device, 6, 2, dim, block_size, window=window, fp8_kv=fp8_kv)
    case.check([1, 16, 17, 203, 204, 218, 219, 220])
    case.check([841])
    case.check([33, 257], fused=False)


@pytest.mark.parametrize(
    ("heads", "dim", "qk_norm", "window", "fp8_kv"),
    [(8, 128, True, None, False), (3, 96, False, 20, False), (4, 64, True, None, True)],
)
def test_drafts_at_positions_that_only_the_device_knows(
    device, heads, dim, qk_norm, window, fp8_kv
):
    options = {"window": window, "fp8_kv": fp8_kv, "has_drafter": not fp8_kv}
    case = Case(device, heads, 1, dim, qk_norm=qk_norm, sm_count=20, **options)
    case.check_drafts([0, 9, 125], width=8, slack=7)
    case.check_drafts([3, 254], width=3, slack=4)
    case.check_drafts([15, 31, 63], width=1, slack=2)


@pytest.mark.parametrize(
    ("heads", "dim", "options"),
    [
        (4, 64, {"causal": False}),
        pytest.param(5, 64, {"window": 90, "fp8_kv": True, "sinks": True}, marks=LARGE),
        pytest.param(3, 256, {}, marks=LARGE),
        pytest.param(7, 128, {"causal": False}, marks=LARGE),
    ],
    ids=str,
)
def test_drafts_that_share_one_read_of_their_history(device, heads, dim, options):
    case = Case(device, heads, 1, dim, sm_count=4, has_drafter=True, **options)
    case.check_drafts([0, 9, 250], width=8, slack=7)
    case.check_drafts([3, 14, 15, 31, 40, 62], width=3, slack=4)
    case.check_drafts([126], width=4, slack=2)  # so short that each reads for itself


@pytest.mark.parametrize("at_once", [1, 3, 6])
def test_the_last_blocks_share_a_merge_unless_they_tire_of_waiting(device, at_once, monkeypatch):
    """The emulator runs a cluster's blocks together, and otherwise one after the other."""
    monkeypatch.setattr(
        EmulatedKernel, "launch", partialmethod(EmulatedKernel.launch, cluster=at_once)
    )
    monkeypatch.setattr(decode_attention, "_SHORT_HISTORIES", 0)
    case = Case(device, 4, 1, 64, sm_count=6, has_drafter=True, causal=False)
    case.check_drafts([400], width=4, slack=3)
    case.check_drafts([140, 270], width=8, slack=7)  # more readers than parts
    assert not case.kernel._tickets.any()


@pytest.mark.parametrize("fp8_kv", [False, True])
def test_a_large_k_bias_and_a_dominant_key(device, fp8_kv):
    case = Case(device, 8, 2, 128, fp8_kv=fp8_kv)
    batch = case.batch([300, 17, 641], ())
    qkv, kv = random(device, 3, 12, 128), random(device, len(batch.blocks) + 1, 2, 2, 16, 128)
    kv = to_fp8(kv) if fp8_kv else kv
    make_keys_extreme(kv, batch.blocks)
    twin, out = case.twin, poison(device, 3, 8 * 128)
    twin.prepare(batch)
    case.kernel.prepare(batch)
    case.kernel.attend(qkv, kv, out)
    assert_rows_close(out.view(3, 8, 128), twin.read(qkv[:, :8].float(), kv).view(3, 8, 128))


@pytest.mark.parametrize(("dim", "fp8_kv"), [(128, False), (256, True)])
def test_keys_and_values_alone_are_stored_as_beside_their_queries(device, dim, fp8_kv):
    case = Case(device, 6, 2, dim, fp8_kv=fp8_kv, rotary_dim=64)
    places, norms = device.tensor(case.batch([30, 1, 17], ()).places), case.weights.qk_norms
    qkv, pools = (
        random(device, 3, 10 * dim),
        random(device, 1, 6, 2, 2, 16, dim).repeat(3, *[1] * 5),
    )
    expected, of_columns, of_copy = to_fp8(pools) if fp8_kv else pools
    case.rotate.store(qkv[:, 6 * dim :], norms, places, of_columns)
    case.rotate.store(qkv[:, 6 * dim :].clone(), norms, places, of_copy)
    case.rotate(qkv, norms, places, expected)
    assert torch.equal(of_columns.float(), expected.float())
    assert torch.equal(of_copy.float(), expected.float())


def test_more_runs_than_blocks(device):
    Case(device, 4, 2, 64, sm_count=4).check([5, 70, 1, 48, 19])


@pytest.mark.parametrize(("dim", "fp8_kv"), [(96, False), (64, True)])
def test_shared_prefixes(device, dim, fp8_kv):
    lengths = [530, 40, 513, 290, 700, 273]
    Case(device, 7, 1, dim, fp8_kv=fp8_kv).check(
        lengths, [([0, 2, 4], 512), ([3, 5], 272)], fused=False
    )


def test_a_sink_counts_once_over_a_prefix_and_parts(device):
    options = {"qk_norm": False, "sinks": True, "cap": 2.0, "rotary_dim": 40}
    Case(device, 7, 1, 64, sm_count=4, **options).check([200, 65], [([0, 1], 64)], fused=False)


def test_heads_of_256(device):
    options = {"v_norm": True, "rotary_dim": 64, "window": 100, "fp8_kv": True}
    Case(device, 4, 2, 256, sm_count=4, **options).check([1, 260])


def test_heads_of_512(device):
    case = Case(device, 3, 1, 512, sm_count=6, v_norm=True, sinks=True)
    case.check_drafts([60], width=6, slack=4)
    case.check([260, 65], [([0, 1], 64)], fused=False)


@pytest.mark.needs_gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "options"),
    [
        (64, 8, 64, {"qk_norm": False, "sinks": True, "window": 128}),
        (32, 16, 256, {"v_norm": True, "window": 1024}),
        (32, 4, 512, {"v_norm": True}),
        (32, 8, 128, {}),
        (32, 8, 128, {"causal": False}),
        (16, 4, 256, {"rotary_dim": 64, "fp8_kv": True}),
    ],
)
@pytest.mark.parametrize("has_drafter", [False, True])
def test_drafts_at_full_sizes(device, heads, kv_heads, dim, options, has_drafter):
    options = options | {"sm_count": device.sm_count, "has_drafter": has_drafter}
    case = Case(device, heads, kv_heads, dim, **options)
    case.check_drafts([40, 8180], width=8, slack=7)
    case.check_drafts([576], width=4, slack=3)
    case.check_drafts(range(250, 2250, 100), width=4, slack=3)


@pytest.mark.needs_gpu
@pytest.mark.parametrize("fp8_kv", [False, True])
def test_full_sizes(device, fp8_kv):
    case = Case(device, 32, 8, 128, sm_count=device.sm_count, fp8_kv=fp8_kv)
    case.check([8192])
    case.check_drafts([40, 8185], width=5, slack=7)
    case.check(range(250, 410, 10))
    case.check(range(20, 1300, 16))
    case.check(range(4200, 4270), [(range(70), 4096)], fused=False)
