"""Products with LoRA adapters on a GPU: inside the GEMV on Hopper, or else by two more launches."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from torch import Tensor

from headrace.worker.backends.cuda.ops import in_order
from headrace.worker.kernels import fused
from headrace.worker.kernels.gemm.lora import add_low_rank, low_rank_glu
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, LoraMatvec, default_schedule
from headrace.worker.model.adapters import Routes, Stack
from headrace.worker.model.seam import Ops
from headrace.worker.model.weights import Linear, Norm


def lora_matvecs(stacks: Iterable[Stack], sm_count: int) -> list[LoraMatvec]:
    slabs = {stack.product: stack.a.shape[1] for stack in stacks}
    with ThreadPoolExecutor() as pool:
        compiling = [
            pool.submit(LoraMatvec, each, tokens, schedule, sm_count, slabs[each])
            for each in slabs
            for tokens in TOKEN_SIZES
            if (schedule := default_schedule(each, tokens))
        ]
    return [each.result() for each in compiling]


class CudaLora:
    def __init__(self, own: Ops, routes: Routes, matvecs: list[LoraMatvec]) -> None:
        self._own, self._routes = own, routes
        self._matvecs = {(each.product, each.tokens): each for each in matvecs}

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, stack: Stack) -> Tensor:
        if matvec := self._matvec(x, stack):
            out = x.new_empty(len(x), stack.product.outputs)
            return matvec.adapted(in_order(x, linear), norm, linear, stack, self._routes, out)
        out = self._own.norm_linear(x, norm, linear)
        add_low_rank(fused.rms_norm(in_order(x, linear), norm), stack, self._routes, 1.0, out)
        return out

    def norm_glu(self, x: Tensor, norm: Norm, gate_up: Linear, stack: Stack) -> Tensor:
        if matvec := self._matvec(x, stack):
            out = x.new_empty(len(x), stack.product.outputs // 2)
            return matvec.adapted(in_order(x, gate_up), norm, gate_up, stack, self._routes, out)
        product = self._own.norm_linear(x, norm, gate_up)
        normed = fused.rms_norm(in_order(x, gate_up), norm)
        return low_rank_glu(normed, stack, self._routes, product, gate_up.glu)

    def linear_add(self, x: Tensor, linear: Linear, stack: Stack, residual: Tensor) -> None:
        if matvec := self._matvec(x, stack):
            matvec.adapted(in_order(x, linear), None, linear, stack, self._routes, residual)
        else:
            self._own.linear_add(x, linear, residual)
            add_low_rank(in_order(x, linear), stack, self._routes, linear.scale, residual)

    def _matvec(self, x: Tensor, stack: Stack) -> LoraMatvec | None:
        tokens = next((size for size in TOKEN_SIZES if len(x) <= size), 0)
        return self._matvecs.get((stack.product, tokens))
