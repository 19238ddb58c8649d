from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch

from headrace.wire.errors import StartupError
from headrace.worker.backends.cuda.experts import GeneralExperts, HopperExperts
from headrace.worker.backends.cuda.ops import CudaOps
from headrace.worker.backends.plain.ops import PlainOps, route
from headrace.worker.base.batch import PLACE_FIELDS, ROW
from headrace.worker.base.packed import MXFP4, Packing, round_to_nearest
from headrace.worker.kernels.experts import grouped_matmul
from headrace.worker.kernels.experts.ends import Route
from headrace.worker.kernels.experts.grouped_matmul import GroupedMatmul, Tiling
from headrace.worker.kernels.experts.routing import Routing
from headrace.worker.model.specs import GEGLU, ExpertsSpec, Glu, MlpSpec
from headrace.worker.model.weights import ExpertsWeights, Linear, MlpWeights
from tests.worker.kernels.twins import (
    ROUNDING,
    assert_rows_close,
    poison,
    random,
    random_quantized,
    random_residual,
    residual_norm,
)

SPARE_ROW = 7
CLAMPED = Glu(1.702, up_offset=1, limit=1.5)
FP8_BLOCKS = Packing(8, 128, floating=True)
GPT_OSS = {"bias": True, "glu": CLAMPED, "router_bias": True}
SHARED = {"shared": MlpSpec(512)}
GEMMA = {"glu": GEGLU, "router_norm": True, "router_scale": 0.6, "expert_scales": True}


class Case:
    """Random experts as a kernel gets them, and in float32 for the twin."""

    def __init__(self, device, count, chosen, hidden, size, packing=None, held=None, **options):
        mlp = MlpSpec(size, options.pop("bias", False), options.pop("glu", Glu()))
        held = held or range(count)
        self.spec = spec = ExpertsSpec(count=count, chosen=chosen, each=mlp, held=held, **options)
        self.device, self.hidden = device, hidden
        router, gate_up, down = (replace(each, norm_eps=1e-6) for each in spec.products(hidden))
        gate_up, down = (replace(each, packing=packing) for each in (gate_up, down))
        self.products = router, gate_up, replace(down, scale=0.75)
        norm = residual_norm(device, hidden)
        router_norm = residual_norm(device, hidden) if spec.router_norm else norm
        scales = 1 + random(device, count, scale=0.2) if spec.expert_scales else None
        self.experts, self.exact = (
            ExpertsWeights(spec, router_norm, router, norm, gate_up, down, scales)
            for router, gate_up, down in zip(*map(self._linears, self.products), strict=True)
        )
        if spec.shared:
            pairs = zip(*map(self._linears, spec.shared.products(hidden)), strict=True)
            self.experts, self.exact = (
                replace(each, shared=MlpWeights(norm, *pair))
                for each, pair in zip((self.experts, self.exact), pairs, strict=True)
            )

    def _linears(self, product):
        rows, inputs = product.rows, product.inputs
        if product.packing:
            quantized = self._quantized(product.packing, rows, inputs)
            weight, meant = quantized.packed(), quantized.dense()
        else:
            weight = meant = random(self.device, rows, inputs, scale=inputs**-0.5)
        bias = random(self.device, rows) if product.bias else None
        ours = Linear(weight, bias, product.scale, product.glu)
        return ours, replace(
            ours, weight=meant.float(), bias=None if bias is None else bias.float()
        )

    def _quantized(self, packing, rows, inputs):
        """Weights of like size. Otherwise a few of the GLU's outputs would outweigh the rest."""
        if packing == MXFP4:
            quantized = random_quantized(self.device, packing, rows, inputs)
            return replace(quantized, scales=quantized.scales / 2)
        quantized = round_to_nearest(random(self.device, rows, inputs, scale=inputs**-0.5), packing)
        quantized.scales.mul_(1.0039 if packing.fp8 else 1)  # FP8's scales have all their bits
        return quantized

    def inputs(self, tokens):
        """Tokens whose last choice is no near-tie, which rounding could decide either way."""
        x = random_residual(self.device, 4 * tokens + 8, self.hidden)
        x = x / 3 if self.spec.router_norm else x
        one_more = replace(self.spec, chosen=self.spec.chosen + 1)
        _, weights = route(x.float(), replace(self.exact, spec=one_more, scales=None))
        x = x[weights[:, -2] > 1.03 * weights[:, -1]][:tokens]
        assert len(x) == tokens
        return x, x.new_zeros((tokens, PLACE_FIELDS), dtype=torch.int32)

    def hopper(self, tiling=None):
        sm_count = getattr(self.device, "sm_count", 2)
        with pytest.MonkeyPatch.context() as patch:
            if tiling:
                name = "headrace.worker.backends.cuda.experts.fitted_tilings"
                patch.setattr(name, lambda *_: {1 << 30: tiling})
            kernels = HopperExperts(self.spec, self.products, SPARE_ROW, sm_count)
        return kernels, kernels.arranged(self.experts)

    def check(self, kernels, experts, batches):
        """Between poisoned rows, twice for the same bits, and with one token as padding."""
        for tokens in batches:
            x, places = self.inputs(tokens)
            residual = random(self.device, *x.shape, scale=0.1)
            expected = residual.float()
            PlainOps().experts_add(x.float(), self.exact, places, expected)
            if tokens > 2 and not self.spec.shared:
                places[2, ROW], expected[2] = SPARE_ROW, residual[2]
            first, second = poison(self.device, 2, tokens + 2, self.hidden)
            for out in (first, second):
                out[1:-1] = residual
                kernels.add(x, experts, places, out[1:-1], CudaOps([]).mlp_add)
            # Two products, each with its own three roundings.
            assert_rows_close(first[1:-1], expected, 2 * ROUNDING)
            assert first[[0, -1]].isnan().all()
            assert torch.equal(first[1:-1], second[1:-1])


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("sizes", "packing", "options", "tiling", "batches"),
    [
        ((5, 2, 64, 192), None, {"renormalize": False}, Tiling(1, 1, 8, 1, 2, 2), [1, 21]),
        ((4, 2, 192, 64), MXFP4, GPT_OSS, Tiling(2, 1, 16, 2, 1, 2, stage_steps=2), [3]),
        ((3, 2, 128, 128), FP8_BLOCKS, {"held": range(1, 3)}, Tiling(2, 2, 8, 2), [5]),
        ((3, 1, 128, 64), Packing(4, 32), GEMMA, Tiling(1, 1, 8, 3, stage_steps=4), [80]),
        ((2, 1, 256, 64), Packing(8), SHARED, Tiling(2, 1, 64, 2), [9]),
        ((3, 2, 128, 64), None, {"shared": MlpSpec(64)}, Tiling(1, 1, 8, 2), [1, 11]),
        ((70, 2, 64, 64), None, {"shared": MlpSpec(64)}, Tiling(1, 1, 8, 1, spare_kib=1), [5]),
        ((3, 1, 320, 320), None, {"held": range(2)}, Tiling(2, 1, 8, 1, 2, 2), [1, 6]),
    ],
    ids=["bf16", "mxfp4", "fp8", "int4", "int8", "grouped-shared", "many", "longer-than-the-ring"],
)
def test_odd_sizes(device, sizes, packing, options, tiling, batches):
    case = Case(device, *sizes, packing, **options)
    case.check(*case.hopper(tiling), batches)


@pytest.mark.hopper
def test_a_shared_expert_goes_along_after_the_general_router(device, monkeypatch):
    monkeypatch.setattr(Route, "most_tokens", 0)
    case = Case(device, 3, 2, 128, 64, shared=MlpSpec(64))
    case.check(*case.hopper(Tiling(1, 1, 8, 2)), [3])


@pytest.mark.parametrize(
    ("sizes", "packing", "options", "tokens"),
    [
        ((3, 2, 72, 40), None, GEMMA | {"renormalize": False}, 30),
        ((5, 2, 96, 32), MXFP4, GPT_OSS | {"held": range(2, 5)}, 4),
        ((2, 1, 128, 64), Packing(3, 64), SHARED, 3),
    ],
    ids=["bf16", "mxfp4", "int3"],
)
def test_the_general_kernels(device, sizes, packing, options, tokens):
    case = Case(device, *sizes, packing, **options)
    case.check(GeneralExperts(SPARE_ROW), case.experts, [tokens])


@pytest.mark.hopper
@pytest.mark.parametrize("general", [False, True])
def test_routing_among_many_experts_survives_nan(device, general):
    case = Case(device, 150, 6, 96, 8, held=range(20, 150))
    x, places = case.inputs(3)
    x[1] = torch.nan
    routing = Routing.empty(places.new_zeros(130), case.spec, x)
    kernel = GeneralExperts(SPARE_ROW).route if general else Route(case.products[0], case.spec, 7)
    kernel(x, case.experts, places, routing)

    chosen, weights = route(x[::2].float(), case.exact)
    experts, member = routing.picks % 130, routing.picks // 130
    ours = (experts + 20).where(routing.picks >= 0, -1)
    assert torch.equal(ours[::2].sort().values, chosen.where(chosen >= 20, -1).sort().values.int())
    assert_rows_close(routing.weights[::2], weights)
    assert routing.weights[1].isnan().all()
    tokens, _ = joined = torch.where(routing.picks >= 0)
    assert torch.equal(routing.members[experts[joined], member[joined]], tokens.int())
    assert torch.equal(routing.counts, experts[joined].bincount(minlength=130).int())


@pytest.mark.hopper
def test_a_damaged_mxfp4_scale_is_refused(device):
    case = Case(device, 4, 2, 192, 64, MXFP4, **GPT_OSS)
    case.experts.down.weight.scales[1, 5] = 200
    with pytest.raises(StartupError, match="experts_down has an MXFP4 scale"):
        case.hopper(Tiling(2, 1, 16, 2, 1, 2, stage_steps=2))


@pytest.mark.parametrize("inputs", [576, 640])
def test_the_compiler_lets_products_overlap(inputs, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CUDA_CACHE_DISABLE", "1")
    spec = ExpertsSpec(count=4, chosen=2, each=MlpSpec(128), held=range(4))
    product = replace(spec.products(inputs)[1], packing=MXFP4)
    GroupedMatmul(product, spec, {0: Tiling(2, 1, 8, 2)}, 132)
    assert not caplog.messages


def test_the_first_batch_loads_the_kernels_of_every_size(monkeypatch):
    """Loading waits for the card, and warming up skips the sizes just beyond the graphs'."""
    small, large = kernels = Mock(), Mock()
    tilings = {8: Tiling(1, 1, 8, 1), 2304: Tiling(2, 2, 96, 1)}
    compiled = dict(zip(tilings.values(), kernels, strict=True))
    monkeypatch.setattr(grouped_matmul, "_compile", lambda *given: compiled[given[-1]])
    spec = ExpertsSpec(count=4, chosen=2, each=MlpSpec(128), held=range(4))
    product = GroupedMatmul(spec.products(64)[1], spec, tilings, 132)
    assert not large.load.called  # the thread that builds it has no CUDA context
    product(torch.zeros(1, 64), Mock(), Mock(picks=torch.zeros(1, 2)), True, None)
    assert small.launch.called and large.load.called and not large.launch.called


@pytest.mark.needs_gpu
@pytest.mark.parametrize("general", [False, True])
@pytest.mark.parametrize(
    ("sizes", "packing", "options"),
    [
        ((128, 8, 2048, 768), None, {}),
        ((128, 8, 2048, 768), FP8_BLOCKS, {"held": range(64, 128)}),
        ((128, 8, 2048, 768), Packing(4, 128), {"held": range(32)}),
        ((32, 4, 2880, 2880), MXFP4, GPT_OSS | {"held": range(16)}),
        ((128, 8, 2816, 704), Packing(8, floating=True), GEMMA | {"held": range(64)}),
        ((256, 8, 2048, 512), None, SHARED),
        ((8, 2, 4096, 14336), Packing(8), {"held": range(2)}),
    ],
    ids=["qwen3", "qwen3-fp8", "qwen3-int4", "gpt-oss", "gemma-fp8", "qwen3.5", "mixtral-int8"],
)
def test_full_sizes(device, sizes, packing, options, general):
    case = Case(device, *sizes, packing, **options)
    kernels = (GeneralExperts(SPARE_ROW), case.experts) if general else case.hopper()
    case.check(*kernels, [1, 5, 16, 64, 250, 700, 1300, 4100, 5400])
