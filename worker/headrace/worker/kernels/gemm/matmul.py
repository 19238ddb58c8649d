"""Specializes matmul.cu to one product of the model, with tiles that are cut to fit the card."""

from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.kernels.gemm.matvec import TOKEN_SIZES, turns
from headrace.worker.kernels.runtime import warpgroup
from headrace.worker.kernels.runtime.nvrtc import Boxes, Kernel
from headrace.worker.kernels.runtime.target import HALF_SM_BYTES, HOPPER, Target
from headrace.worker.model.specs import Epilogue, Product
from headrace.worker.model.weights import Linear, Norm

# Each of these token counts gets the tiles that suit it best, and others choose among those.
_FITTED_TOKENS = (32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 8192)
_SHORT, _LOW, _MIDDLE, _TALL = max(TOKEN_SIZES), 64, 128, 192  # the tokens of a tile
# Beyond these, cuBLAS is faster: an ADD has no norm or SwiGLU that would cost it a launch.
_MOST_TOKENS_TO_ADD, _MOST_RESULTS_TO_ADD = 256, 256 * 2560
_MOST_COLUMNS = {1: 256, 2: 160}  # by matrices: what one instruction takes, and the registers hold
_MOST_TALL_WIDTH = 160  # three warpgroups have fewer registers each
_MOST_SHORT_COLUMNS = 128  # for the registers and the ring of half a multiprocessor
_HEAD_COLUMNS = 128
_DEPTH = 64
# A block with so few outputs spends its time on loading x, so a further split pays if x is long.
_FEW_OUTPUTS, _MANY_INPUTS = 48, 2048
# One multiprocessor's rates and overhead, as measured on an H100.
_PRODUCTS_PER_CYCLE, _BYTES_PER_CYCLE, _CYCLES_BETWEEN_TILES = 2048, 50, 2000


class Tiling(NamedTuple):
    tokens: int
    columns: int
    split: int = 1  # blocks that share a tile's inputs
    direct: bool = False  # whether the tensor cores read x from shared memory; not with a norm

    @property
    def cluster(self) -> int:
        return max(self.split, 2 if self.tokens == _SHORT else 1)


def fitted_tilings(product: Product, sm_count: int) -> set[Tiling]:
    """Empty if the kernel does not cover this product, or if cuBLAS is always faster."""
    direct, widths = product.epilogue is Epilogue.ADD, _widths(product)

    def fitted(tokens: int) -> Tiling:
        split = _best_split(product, tokens, sm_count)
        tilings = [
            Tiling(height, columns, split, direct)
            for height in (_LOW, _MIDDLE, _TALL)
            for columns in widths
            if height < _TALL or columns * _matrices(product) <= _MOST_TALL_WIDTH
        ]
        return _fastest(product, tilings, tokens, sm_count)

    return {fitted(tokens) for tokens in _FITTED_TOKENS if widths and beats_cublas(product, tokens)}


def invariant_tilings(product: Product, sm_count: int) -> set[Tiling]:
    """These all give the same bits. Empty if the kernel does not cover this product."""
    split, widths = _least_split(product), _widths(product)
    tilings = [Tiling(height, columns, split) for height in (_LOW, _MIDDLE) for columns in widths]
    return {_fastest(product, tilings, tokens, sm_count) for tokens in _FITTED_TOKENS if tilings}


def short_tiling(product: Product, sm_count: int) -> Tiling | None:
    """The narrowest whose blocks all run at once, if there is one. A head has many waves."""
    if product.epilogue is Epilogue.LOGITS:
        return Tiling(_LOW, _HEAD_COLUMNS) if _HEAD_COLUMNS in _widths(product) else None
    split, direct = _best_split(product, _SHORT, sm_count), product.epilogue is Epilogue.ADD
    for columns in _widths(product):
        tiling = Tiling(_SHORT, columns, split, direct)
        if _shares(product, tiling, _SHORT) <= sm_count:
            return tiling if columns <= _MOST_SHORT_COLUMNS else None
    return None


def beats_cublas(product: Product, tokens: int) -> bool:
    if product.epilogue is Epilogue.ADD and tokens > _LOW:
        results = ceil_div(tokens, _LOW) * _LOW * product.outputs
        return tokens <= _MOST_TOKENS_TO_ADD and results <= _MOST_RESULTS_TO_ADD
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
        tokens = len(x)
        tiling = self._chosen.get(tokens) or self._choose(tokens)
        blocks, short = _shares(self.product, tiling, tokens), tiling.tokens == _SHORT
        self._kernels[tiling].launch(
            blocks if tiling.split > 1 or short else min(blocks, self._sm_count),
            Boxes(x, min(tokens, tiling.tokens)),
            norm.weight if norm else None,
            Boxes(linear.dense, tiling.columns),
            *(linear.bias, out, tokens),
            *((turns(x.device), linear.dense) if short else (None, None)),
            cluster=tiling.cluster,
        )
        return out

    def _choose(self, tokens: int) -> Tiling:
        for kernel in self._kernels.values():  # warming up may not meet them all
            kernel.load()
        self._chosen[tokens] = _fastest(self.product, self._kernels, tokens, self._sm_count)
        return self._chosen[tokens]


class ShortMatmul(Matmul):
    """Takes the place of the GEMV for the most tokens."""

    tokens = _SHORT


def _fastest(product: Product, tilings: Collection[Tiling], tokens: int, sm_count: int) -> Tiling:
    """By an estimate, not by a clock, so that the same batch always gives the same bits."""
    split = _best_split(product, tokens, sm_count)
    height = next((each for each in (_LOW, _MIDDLE, _TALL) if tokens <= each), _MIDDLE)

    def cost(tiling: Tiling) -> tuple[bool, float, Tiling]:
        rows, columns = tiling.tokens, tiling.columns * _matrices(product)
        per_input = rows * columns / _PRODUCTS_PER_CYCLE, 2 * (rows + columns) / _BYTES_PER_CYCLE
        tile = max(per_input) * product.inputs / tiling.split + _CYCLES_BETWEEN_TILES
        # Clusters of four reach only 120 of an H100's 132 multiprocessors.
        at_once = sm_count if tiling.split < 4 else ceil_div(10 * sm_count, 11)
        # Rules stand in for what the estimate leaves out: joining parts, and rereading weights.
        unfit = tiling.split != split or (rows != height and (tiling.direct or rows == _TALL))
        return unfit, ceil_div(_shares(product, tiling, tokens), at_once) * tile, tiling

    return min(tilings, key=cost)


def _compile(product: Product, target: Target, tiling: Tiling) -> Kernel:
    defines = {
        **product.defines,
        **warpgroup.product_defines(tiling.columns),
        "OUTPUTS": product.outputs // _matrices(product),
        "TOKENS": tiling.tokens,
        "SPLIT": tiling.split,
        "DIRECT": int(tiling.direct),
    }
    threads = (ceil_div(tiling.tokens, warpgroup.ROWS) + 1) * warpgroup.THREADS
    shared_bytes = HALF_SM_BYTES if tiling.tokens == _SHORT else warpgroup.SHARED_BYTES
    return Kernel("matmul.cu", f"matmul_{product.name}", defines, threads, shared_bytes, target)


def _matrices(product: Product) -> int:
    return 2 if product.epilogue is Epilogue.GLU else 1


def _widths(product: Product) -> range:
    """The columns that a tile can have. Empty if the kernel does not cover this product."""
    matrices = _matrices(product)
    outputs = product.outputs // matrices
    ragged = outputs % 8 and product.epilogue is not Epilogue.LOGITS
    if product.packing or product.inputs % _DEPTH or ragged:
        return range(0)
    return range(8, min(outputs, _MOST_COLUMNS[matrices]) + 1, 8)


def _least_split(product: Product) -> int:
    return 2 if product.epilogue is Epilogue.ADD else 1


def _best_split(product: Product, tokens: int, sm_count: int) -> int:
    split = _least_split(product)
    narrow = product.outputs * split <= _FEW_OUTPUTS * sm_count and product.inputs >= _MANY_INPUTS
    # Only at the sizes where it was measured to pay.
    if product.epilogue is Epilogue.ADD:
        pays = tokens > _LOW
    else:
        pays = tokens <= _SHORT or _LOW // 2 < tokens <= _LOW
    return 2 * split if narrow and pays else split


def _shares(product: Product, tiling: Tiling, tokens: int) -> int:
    """How many pieces of work the blocks share out: tiles, or with split-K parts of tiles."""
    across = ceil_div(product.outputs, tiling.columns * _matrices(product))
    shares = ceil_div(tokens, tiling.tokens) * across * tiling.split
    return ceil_div(shares, tiling.cluster) * tiling.cluster
