"""The kernels of `--deterministic` give a token the same bits wherever it is.

On the emulator, this checks the order of their sums. On a GPU, it also checks what
docs/determinism.md assumes of the hardware.
"""

import math
import os
from dataclasses import replace
from itertools import pairwise
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from msgspec import structs

from headrace.worker.backends.cuda import deterministic
from headrace.worker.backends.cuda.deterministic import DeterministicAttention, DeterministicExperts
from headrace.worker.backends.plain.attention import PlainAttention
from headrace.worker.base.batch import POSITION, Batch, Kind, Limits, expand, offsets
from headrace.worker.base.packed import FP8, MXFP4
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.invariant_attention import InvariantAttention
from headrace.worker.kernels.experts import grouped_matmul
from headrace.worker.kernels.gemm.matmul import Matmul, Tiling, invariant_tilings
from headrace.worker.kernels.runtime.target import STRICT_HOPPER
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import Linear
from tests.worker.devices import HAS_GPU
from tests.worker.kernels.attention.test_whole_steps import SHAPES
from tests.worker.kernels.experts.test_experts import GPT_OSS, SPARE_ROW, Case
from tests.worker.kernels.twins import (
    ROUNDING,
    assert_rows_close,
    attention_spec,
    check_product,
    poison,
    random,
    random_head_weights,
    random_residual,
    residual_norm,
)

pytestmark = pytest.mark.hopper
large = pytest.mark.skipif(
    not (HAS_GPU or os.getenv("HEADRACE_TEST_LARGE")), reason="it is slow on the emulator"
)


def check_rows(device, product, kernels, pieces):
    """The first kernel takes all tokens at once, and then each takes each piece of them."""
    weight = random(device, product.outputs, product.inputs, scale=product.inputs**-0.5)
    linear = Linear(weight, random(device, product.outputs) if product.bias else None)
    x = random_residual(device, max(each.stop for each in pieces), product.inputs)
    norm, width = residual_norm(device, product.inputs), product.outputs
    before = random(device, len(x), width // 2 if product.epilogue is Epilogue.GLU else width)
    before = before.float() if product.epilogue is Epilogue.LOGITS else before
    whole = kernels[0](x, norm, linear, before.clone())
    for kernel in kernels:
        for piece in pieces:
            assert torch.equal(kernel(x[piece], norm, linear, before[piece].clone()), whole[piece])


@pytest.mark.parametrize(
    "product",
    [
        Product("head", Epilogue.LOGITS, 43, 192, 1e-6, scale=0.5, cap=2.0),
        *(
            pytest.param(each, marks=large)
            for each in (
                Product("head", Epilogue.LOGITS, 42, 64, 1e-6),
                Product("down", Epilogue.ADD, 40, 320, bias=True, scale=0.3),
                Product("gate_up", Epilogue.GLU, 80, 192, 1e-6, bias=True),
            )
        ),
    ],
    ids=lambda each: f"{each.name}-{each.outputs}",
)
def test_a_product_in_any_tiling(device, product):
    (split,) = {each.split for each in invariant_tilings(product, sm_count=132)}
    tilings = Tiling(128, 24, split), Tiling(64, 8, split)
    kernels = [Matmul(product, [each], 3, STRICT_HOPPER) for each in tilings]
    check_product(device, kernels[0], product, [1, 70])
    check_rows(device, product, kernels, [slice(0, 1), slice(77, 78), slice(5, 133)])


@pytest.mark.needs_gpu
@pytest.mark.parametrize(
    "product",
    [
        Product("qkv", Epilogue.STORE, 6144, 2560, 1e-6, bias=True),
        Product("gate_up", Epilogue.GLU, 19456, 2560, 1e-6),
        Product("down", Epilogue.ADD, 2560, 9728),
        Product("head", Epilogue.LOGITS, 49155, 2560, 1e-6),
    ],
    ids=lambda each: each.name,
)
def test_wgmma_sums_alike_at_every_width_and_in_every_row(device, product):
    sm_count = device.sm_count
    tilings = invariant_tilings(product, sm_count)
    kernels = [Matmul(product, [each], sm_count, STRICT_HOPPER) for each in sorted(tilings)]
    check_product(device, Matmul(product, tilings, sm_count, STRICT_HOPPER), product, [1, 9, 2000])
    pieces = [slice(0, 1), slice(999, 1000), slice(3, 19), slice(41, 170), slice(7, 2048)]
    check_rows(device, product, kernels, pieces)


class History:
    """One request's tokens, which a mixer takes in any runs. Unwritten slots hold NaN."""

    def __init__(self, device, spec, length, sm_count):
        self.device, self.spec, self.length = device, spec, length
        self.limits = Limits(
            max_model_len=length + 16, max_running=64, max_batch_tokens=length, block_size=16
        )
        self.heads = Heads(spec, self.limits, device, sm_count, STRICT_HOPPER)
        self.mixer, self.weights = (
            DeterministicAttention(self.heads),
            random_head_weights(device, spec),
        )
        self.qkv = random(device, length, self.heads.vectors * spec.head_dim, scale=1.5)
        blocks = self.limits.blocks_per_row + 1
        self.table = np.random.default_rng(0).permutation(blocks).astype(np.int32)
        self.kv = poison(device, blocks, 2, spec.kv_heads, 16, spec.head_dim)
        self.kv = self.kv.to(FP8) if spec.fp8_kv else self.kv
        self.whole = self.attend([(0, length)])

    def check_against_the_twin(self):
        twin, batch = (
            PlainAttention(self.spec, self.limits, self.device),
            self._batch([(0, self.length)]),
        )
        twin.prepare(batch)
        kv, places = torch.zeros_like(self.kv), self.device.tensor(batch.places)
        expected = twin.attend(self.qkv, self.weights, places, kv)
        assert_rows_close(self.whole, expected, 2 * ROUNDING)  # it rounds too

    def check(self, runs, slack=None):
        """Runs are (start, end). With `slack`, they are drafts that the host places too far on."""
        kept, written = self.kv.clone(), np.arange(max(end for _, end in runs), self.length)
        for block, slot in zip(self.table[written // 16], written % 16, strict=True):
            self.kv[block, :, :, slot] = math.nan
        tokens = [token for run in runs for token in range(*run)]
        assert torch.equal(self.attend(runs, slack), self.whole[tokens])
        self.kv = kept

    def attend(self, runs, slack=None):
        batch = staged = self._batch(runs)
        if slack is not None:
            ahead = [(at + slack, at + slack + 1) for run in runs for at in range(*run)]
            options = {"width": len(ahead) // len(runs), "slack": np.full(len(ahead), slack)}
            staged = structs.replace(self._batch(ahead), kind=Kind.SPECULATIVE, **options)
        self.mixer.prepare(staged)
        qkv = self.qkv[batch.places[:, POSITION].tolist()]
        return self.mixer.attend(qkv, self.weights, self.device.tensor(batch.places), self.kv)

    def _batch(self, runs):
        starts, lengths = np.array(runs, np.int32).T
        counts, sizes = lengths - starts, (lengths + 15) // 16
        run, index = expand(counts)
        positions = starts[run] + index
        places = np.stack([run, positions, self.table[positions // 16] * 16 + positions % 16], 1)
        blocks = self.table[expand(sizes)[1]]
        return Batch(Kind.PREFILL, 0, counts, lengths, offsets(sizes), blocks, places)


@pytest.mark.parametrize(
    "spec",
    [
        attention_spec(3, 1, 64, window=150, sinks=True),
        pytest.param(attention_spec(8, 2, 128, qk_norm=True), marks=large),
        pytest.param(attention_spec(7, 1, 96, fp8_kv=True, cap=3.0, gated=True), marks=large),
    ],
    ids=["window", "qwen3", "fp8"],
)
def test_attention_in_chunks_in_decoding_and_with_drafts(device, monkeypatch, spec):
    """Segments are short here. A few tokens by themselves get a block for each."""
    monkeypatch.setattr(deterministic, "InvariantAttention", lambda of: InvariantAttention(of, 64))
    history = History(device, spec, 200 if spec.window else 530, sm_count=4)
    history.check_against_the_twin()
    assert not history.mixer._kernel._states.any()
    history.check([(199, 200)])
    assert history.mixer._kernel._states.any(), "the history was not split"
    history.check([(history.length - 1, history.length)])
    history.check([(0, 1), (63, 64), (64, 65), (170, 171)])
    history.check([(121, 135), (3, 50)])
    history.check([(180, 197)])
    history.check([(125, 130)], slack=0)
    history.check([(185, 190), (61, 66)], slack=7)  # the host expects one more segment


@large
@pytest.mark.parametrize("dim", [256, 512])
def test_wide_heads(device, dim):
    history = History(device, attention_spec(2, 1, dim, window=70, sinks=True), 170, sm_count=2)
    history.check_against_the_twin()
    history.check([(169, 170), (63, 64), (0, 1), (100, 140)])


@pytest.mark.needs_gpu
@pytest.mark.parametrize("name", [*SHAPES, "fp8"])
def test_hidden_keys_and_splitting_change_no_bit_at_full_sizes(device, name):
    spec = SHAPES.get(name) or replace(SHAPES["qwen3-30b"], fp8_kv=True)
    history = History(device, spec, 5000, device.sm_count)
    history.check_against_the_twin()
    for position in (0, 63, 511, 512, 1024, 4999):
        history.check([(position, position + 1)])
    history.check([(position, position + 1) for position in range(7, 5000, 79)])
    history.check([*pairwise([0, 1, 30, 513, 2000, 4097, 5000])])
    history.check([(4090, 4130)])
    if history.mixer.follows_places:
        history.check([(1018, 1023), (4094, 4099), (3, 8)], slack=7)


def check_experts(case, kernels, pieces):
    experts = kernels.arranged(case.experts)
    x = random_residual(case.device, max(each.stop for each in pieces), case.hidden)
    places = x.new_zeros((len(x), 3), dtype=torch.int32)

    def added(piece):
        kernels.add(x[piece], experts, places[piece], out := x[piece].clone(), Mock())
        return out

    whole = added(slice(None))
    for piece in pieces:
        assert torch.equal(added(piece), whole[piece])
    case.check(kernels, experts, [len(x)])


@large
@pytest.mark.parametrize(("packing", "options"), [(None, {}), (MXFP4, GPT_OSS)], ids=str)
def test_experts(device, monkeypatch, packing, options):
    tilings = {8: grouped_matmul.Tiling(1, 1, 8, 1), 1 << 30: grouped_matmul.Tiling(2, 1, 16, 2)}
    monkeypatch.setattr("headrace.worker.backends.cuda.experts.fitted_tilings", lambda *_: tilings)
    case = Case(device, 4, 2, 128, 64, packing, **options)
    kernels = DeterministicExperts(case.spec, case.products, SPARE_ROW, sm_count=2)
    check_experts(case, kernels, [slice(11, 12), slice(3, 10), slice(1, 131)])


@pytest.mark.needs_gpu
def test_experts_at_full_sizes(device):
    case = Case(device, 128, 8, 2048, 768)
    kernels = DeterministicExperts(case.spec, case.products, SPARE_ROW, device.sm_count)
    check_experts(case, kernels, [slice(5, 5 + n) for n in (1, 8, 60, 200, 600, 1100, 3000)])
