"""The seam's `norm_add`: norm_add.cu for Hopper, and the same in Triton for any card."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.wire.arithmetic import ceil_div
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.model.weights import PostNorm

_MOST_THREADS = 1024


class NormAdd:
    def __init__(self, size: int, eps: float) -> None:
        threads = 32 * ceil_div(size, 8 * 32)
        defines = {"SIZE": size, "NORM_EPS": eps, "THREADS": threads}
        self._kernels = [
            Kernel("norm_add.cu", "norm_add", defines | {"TWO": two}, threads, 3 * 4 * 32)
            for two in (0, 1)
        ]

    @staticmethod
    def covers(size: int) -> bool:
        return size % 8 == 0 and size <= 8 * _MOST_THREADS

    def __call__(self, updates: list[Tensor], post_norm: PostNorm, residual: Tensor) -> None:
        self._kernels[len(updates) - 1].launch(
            len(residual), *_operands(updates, post_norm), residual
        )


def general_norm_add(updates: list[Tensor], post_norm: PostNorm, residual: Tensor) -> None:
    tokens, size = residual.shape
    norm_add_kernel[(tokens,)](*_operands(updates, post_norm), residual, post_norm.norm.eps, size)


def _operands(updates: list[Tensor], post_norm: PostNorm) -> list[Tensor | None]:
    if post_norm.of_updates:
        parts: list[Tensor | None] = [*updates, *(each.weight for each in post_norm.of_updates)]
    else:
        parts = [*updates, None, None, None]
    return [*parts, post_norm.norm.weight, post_norm.scale]


@triton.jit
def norm_add_kernel(
    first: tl.tensor,
    second: tl.tensor,
    first_norm: tl.tensor,
    second_norm: tl.tensor,
    norm: tl.tensor,
    scale: tl.tensor,
    residual: tl.tensor,
    EPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    columns = tl.arange(0, next_power_of_2(SIZE))
    cells, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    update = tl.load(first + cells, inside, other=0).to(tl.float32)
    if second is not None:
        other = tl.load(second + cells, inside, other=0).to(tl.float32)
        update = _normed(update, first_norm, EPS, SIZE) + _normed(other, second_norm, EPS, SIZE)
    total = tl.load(residual + cells, inside).to(tl.float32) + _normed(update, norm, EPS, SIZE)
    if scale is not None:
        total *= tl.load(scale).to(tl.float32)
    tl.debug_barrier()  # several warps may hold a cell, and all must read before one writes
    tl.store(residual + cells, total, inside)
    tl.store(first + cells, 0, inside)
    if second is not None:
        tl.store(second + cells, 0, inside)


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, EPS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, next_power_of_2(SIZE))
    weights = tl.load(weight + columns, columns < SIZE, other=0).to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + EPS) * weights
