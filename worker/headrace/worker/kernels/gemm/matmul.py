"""Specializes matmul.cu to one product of the model, with tiles that are cut to fit the card."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.kernels.runtime import warpgroup
from headrace.worker.kernels.runtime.nvrtc import Boxes, Kernel
from headrace.worker.kernels.runtime.target import HOPPER, Target
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import Linear, Norm

# Each of these token counts gets the tiles that suit it best, and others choose among those.
_FITTED_TOKENS = (64, 128, 192, 256, 384, 512, 640, 768, 1024, 8192)
# Beyond this, cuBLAS is faster: an ADD has no norm or SwiGLU that would cost it a launch.
_MOST_TOKENS_TO_ADD = 64
_MOST_COLUMNS = {1: 256, 2: 160}  # by matrices: what one instruction takes, and the registers hold
_DEPTH = 64
# One multiprocessor's rates and overhead, as measured on an H100.
_PRODUCTS_PER_CYCLE, _BYTES_PER_CYCLE, _CYCLES_BETWEEN_TILES = 2048, 50, 2000


class Tiling(NamedTuple):
    warpgroups: int  # each takes 64 tokens
    columns: int


def fitted_tilings(product: Product, sm_count: int) -> set[Tiling]:
    """Empty if the kernel does not cover this product, or if cuBLAS is always faster."""
    sizes = [tokens for tokens in _FITTED_TOKENS if beats_cublas(product, tokens)]
    return tilings_for(product, sm_count, sizes)


def tilings_for(
    product: Product, sm_count: int, sizes: Sequence[int] = _FITTED_TOKENS
) -> set[Tiling]:
    """The best for each of these token counts. Empty if the kernel does not cover this product."""
    matrices = _matrices(product)
    outputs = product.outputs // matrices
    if product.packing or product.inputs % _DEPTH or outputs < 8:
        return set()
    if outputs % 8 and product.epilogue is not Epilogue.LOGITS:
        return set()
    widths = range(8, min(outputs, _MOST_COLUMNS[matrices]) + 1, 8)
    candidates = [Tiling(count, columns) for count in (1, 2) for columns in widths]
    return {_fastest(product, candidates, tokens, sm_count) for tokens in sizes}


def beats_cublas(product: Product, tokens: int) -> bool:
    if product.epilogue is Epilogue.ADD:
        return tokens <= _MOST_TOKENS_TO_ADD
    return product.epilogue is not Epilogue.LOGITS


class Matmul:
    def __init__(
        self, product: Product, tilings: Collection[Tiling], sm_count: int, target: Target = HOPPER
    ) -> None:
        self.product = product
        self._sm_count = sm_count
        with ThreadPoolExecutor() as pool:
            compiled = pool.map(partial(_compile, product, target), tilings)
        self._kernels = dict(zip(tilings, compiled, strict=True))
        self._chosen: dict[int, Tiling] = {}  # by tokens

    def __call__(self, x: Tensor, norm: Norm | None, linear: Linear, out: Tensor) -> Tensor:
        """`x` and `out` are contiguous."""
        tokens, split = len(x), _split(self.product)
        tiling = self._chosen.get(tokens) or self._choose(tokens)
        blocks = _shares(self.product, tiling, tokens)
        self._kernels[tiling].launch(
            blocks if split > 1 else min(blocks, self._sm_count),
            Boxes(x, min(tokens, tiling.warpgroups * warpgroup.ROWS)),
            norm.weight if norm else None,
            Boxes(linear.dense, tiling.columns),
            *(linear.bias, out, tokens),
            cluster=split,
        )
        return out

    def _choose(self, tokens: int) -> Tiling:
        for kernel in self._kernels.values():  # warming up may not meet them all
            kernel.load()
        self._chosen[tokens] = _fastest(self.product, self._kernels, tokens, self._sm_count)
        return self._chosen[tokens]


def _fastest(product: Product, tilings: Collection[Tiling], tokens: int, sm_count: int) -> Tiling:
    """By an estimate, not by a clock, so that the same batch always gives the same bits."""

    def cycles(tiling: Tiling) -> tuple[float, Tiling]:
        rows, columns = tiling.warpgroups * warpgroup.ROWS, tiling.columns * _matrices(product)
        per_input = rows * columns / _PRODUCTS_PER_CYCLE, 2 * (rows + columns) / _BYTES_PER_CYCLE
        tile = max(per_input) * product.inputs / _split(product) + _CYCLES_BETWEEN_TILES
        return ceil_div(_shares(product, tiling, tokens), sm_count) * tile, tiling

    return min(tilings, key=cycles)


def _compile(product: Product, target: Target, tiling: Tiling) -> Kernel:
    defines = {
        **product.defines,
        **warpgroup.product_defines(tiling.columns),
        "OUTPUTS": product.outputs // _matrices(product),
        "WARPGROUPS": tiling.warpgroups,
    }
    threads = (tiling.warpgroups + 1) * warpgroup.THREADS
    name = f"matmul_{product.name}"
    return Kernel("matmul.cu", name, defines, threads, warpgroup.SHARED_BYTES, target)


def _matrices(product: Product) -> int:
    return 2 if product.epilogue is Epilogue.GLU else 1


def _split(product: Product) -> int:
    return 2 if product.epilogue is Epilogue.ADD else 1


def _shares(product: Product, tiling: Tiling, tokens: int) -> int:
    """How many pieces of work the blocks share out: tiles, or with split-K halves of tiles."""
    across = ceil_div(product.outputs, tiling.columns * _matrices(product))
    return ceil_div(tokens, tiling.warpgroups * warpgroup.ROWS) * across * _split(product)
