"""The decoder's steps on a GPU: our matrix kernels where one is given, else general ones."""

from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter

import torch
from torch import Tensor

from headrace.worker.backends.cuda.experts import GeneralExperts, HopperExperts, TiledExperts
from headrace.worker.base.packed import Packed
from headrace.worker.kernels import fused
from headrace.worker.kernels.gemm import fp8_matmul as fp8
from headrace.worker.kernels.gemm import packed_matmul as general
from headrace.worker.kernels.gemm.matmul import Matmul, ShortMatmul, beats_cublas
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, Matvec
from headrace.worker.kernels.gemm.rescore import rescore
from headrace.worker.kernels.norms.norm_add import NormAdd, general_norm_add
from headrace.worker.kernels.sampling.draw import draw_tokens
from headrace.worker.kernels.sampling.logprobs import logprobs
from headrace.worker.kernels.sampling.masks import mask_tokens
from headrace.worker.kernels.sampling.penalties import penalize
from headrace.worker.kernels.taps import tap
from headrace.worker.model.specs import Epilogue
from headrace.worker.model.weights import (
    ExpertsWeights,
    Linear,
    MlpWeights,
    Norm,
    PostNorm,
    RoundedHead,
    Weights,
)

# All of a product that a call can tell from its Linear.
_key = attrgetter("epilogue", "outputs", "inputs", "bias", "scale", "glu", "cap", "packing")


class CudaOps:
    def __init__(
        self,
        matvecs: Iterable[Matvec | ShortMatmul],
        matmuls: Iterable[Matmul] = (),
        experts: Iterable[HopperExperts] = (),
        norm_add: NormAdd | None = None,
        *,
        fp8_cores: bool = False,
        spare_row: int = -1,
        dependent_launch: bool = False,
    ) -> None:
        self._experts = {each.spec: each for each in experts}
        self._general_experts = GeneralExperts(spare_row)
        self._norm_add = norm_add or general_norm_add
        self._fp8_cores, self._dependent_launch = fp8_cores, dependent_launch
        self._matvecs = {(_key(matvec.product), matvec.tokens): matvec for matvec in matvecs}
        self._matmuls = {_key(matmul.product): matmul for matmul in matmuls}

    embed = staticmethod(fused.embed)
    join = staticmethod(fused.join)
    mask = staticmethod(mask_tokens)
    penalize = staticmethod(penalize)
    draw = staticmethod(draw_tokens)
    logprobs = staticmethod(logprobs)

    def arrange(self, weights: Weights) -> None:
        """Lays filled weights out for these kernels, a layer at a time to spare memory."""
        for index, layer in enumerate(weights.layers):
            if layer.experts and (ours := self._experts.get(layer.experts.spec)):
                weights.layers[index] = replace(layer, experts=ours.arranged(layer.experts))

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor:
        x = in_order(x, linear)
        if ours := self._ours(Epilogue.STORE, x, linear):
            return ours(x, norm, linear, x.new_empty(len(x), linear.weight.shape[0]))
        if matrix := self._for_fp8_cores(x, linear):
            out = x.new_empty(len(x), matrix.shape[0])
            return fp8.linear(fp8.rounded(x, norm, matrix), linear, out, add=False)
        return general.linear(fused.rms_norm(x, norm), linear)

    def norm_glu(self, x: Tensor, norm: Norm, gate_up: Linear) -> Tensor:
        x = in_order(x, gate_up)
        if ours := self._ours(Epilogue.GLU, x, gate_up):
            return ours(x, norm, gate_up, x.new_empty(len(x), gate_up.weight.shape[0] // 2))
        return fused.glu(general.linear(fused.rms_norm(x, norm), gate_up), gate_up.glu)

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None:
        x = in_order(x, linear)
        if ours := self._ours(Epilogue.ADD, x, linear):
            ours(x, None, linear, residual)
        elif matrix := self._for_fp8_cores(x, linear):
            fp8.linear(fp8.rounded(x, None, matrix), linear, residual, add=True)
        else:
            general.linear(x, linear, residual)

    def mlp_add(self, x: Tensor, mlp: MlpWeights, residual: Tensor) -> None:
        norm, gate_up, down = mlp.norm, mlp.gate_up, mlp.down
        first, second = self._for_fp8_cores(x, gate_up), self._for_fp8_cores(x, down)
        if first and second and gate_up.bias is None:
            activated = fp8.rounded_glu(fp8.rounded(x, norm, first), first, second, gate_up.glu)
            fp8.linear(activated, down, residual, add=True)
        else:
            self.linear_add(self.norm_glu(x, norm, gate_up), down, residual)

    def experts_add(
        self, x: Tensor, experts: ExpertsWeights, places: Tensor, residual: Tensor
    ) -> None:
        if isinstance(experts, TiledExperts):
            self._experts[experts.spec].add(x, experts, places, residual, self.mlp_add)
        else:
            self._general_experts.add(x, experts, places, residual, self.mlp_add)

    def norm_add(self, updates: list[Tensor], post_norm: PostNorm, residual: Tensor) -> None:
        self._norm_add(updates, post_norm, residual)

    def tap(self, states: Tensor, out: Tensor) -> None:
        tokens, size = states.shape
        if self._dependent_launch and tokens <= tap.MOST_TOKENS and size % tap.PIECE == 0:
            card = torch.cuda.get_device_properties(states.device)
            tap.tap(states, out, card.multi_processor_count)
        else:
            out.copy_(states)

    def logits(self, x: Tensor, norm: Norm, head: Linear) -> Tensor:
        logits = self._logits(x, norm, head)
        return rescore(logits, x, norm, head) if isinstance(head, RoundedHead) else logits

    def _logits(self, x: Tensor, norm: Norm, head: Linear) -> Tensor:
        if ours := self._ours(Epilogue.LOGITS, x, head):
            return ours(
                x, norm, head, x.new_empty(len(x), head.weight.shape[0], dtype=torch.float32)
            )
        if isinstance(head.weight, Packed):
            logits = general.linear(fused.rms_norm(x, norm), Linear(head.weight)).float()
        else:
            logits = torch.mm(fused.rms_norm(x, norm), head.weight.T, out_dtype=torch.float32)
        return logits if head.scale == 1 and not head.cap else fused.scale_and_cap(logits, head)

    def _for_fp8_cores(self, x: Tensor, linear: Linear) -> Packed | None:
        weight = linear.weight
        if self._fp8_cores and len(x) > fp8.MOST_EXACT_TOKENS and isinstance(weight, Packed):
            return weight if weight.packing.fp8 and weight.order is None else None
        return None

    def _ours(self, epilogue: Epilogue, x: Tensor, linear: Linear) -> Matvec | Matmul | None:
        key = key_of_call(epilogue, linear)
        if tokens := next((size for size in TOKEN_SIZES if len(x) <= size), None):
            return self._matvecs.get((key, tokens))
        matmul = self._matmuls.get(key)
        return matmul if matmul and beats_cublas(matmul.product, len(x)) else None


def key_of_call(epilogue: Epilogue, linear: Linear) -> tuple[object, ...]:
    """Equal to the `_key` of its product."""
    packing = linear.weight.packing if isinstance(linear.weight, Packed) else None
    options = linear.bias is not None, linear.scale, linear.glu, linear.cap
    return epilogue, *linear.weight.shape, *options, packing


def in_order(x: Tensor, linear: Linear) -> Tensor:
    return x if linear.order is None else x.index_select(1, linear.order)
