"""FP8 GEMM (W8A8) for large batches. The FP8 tensor cores need x in FP8 too.

x gets a scale for every 128 columns of a token, in the same pass as the norm or GLU that makes
it. cuBLAS takes such scales only beside weights that are scaled by blocks, so the scales of whole
rows are left to whichever pass reads the product.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.base.packed import BLOCK, FP8, Packed
from headrace.worker.kernels.fused import gated
from headrace.worker.kernels.gemm.packed_matmul import finish, tile_columns
from headrace.worker.kernels.runtime import fp8
from headrace.worker.model.specs import SWIGLU, Glu
from headrace.worker.model.weights import Linear, Norm

# Up to here time goes to reading the weights, so rounding x would gain nothing.
MOST_EXACT_TOKENS = 64
_ALIGNMENT = 4  # of tokens and of scale groups, for cuBLAS
_GROUPS_AT_ONCE = 16
_TOKENS, _ROWS = tl.constexpr(64), tl.constexpr(128)  # of a tile


class Rounded(NamedTuple):
    tokens: int  # the rows of `codes` beyond these are padding
    codes: Tensor  # FP8 [tokens, inputs]
    scales: Tensor  # float32 [groups, tokens]


def rounded_glu(x: Rounded, gate_up: Packed, into: Packed, unit: Glu = SWIGLU) -> Rounded:
    return rounded(_product(x, gate_up), None, into, gate_up, unit)


def linear(x: Rounded, layer: Linear, out: Tensor, add: bool) -> Tensor:
    assert isinstance(layer.weight, Packed)
    return finish(_product(x, layer.weight)[None], _row_scales(layer.weight), layer, out, add)


def rounded(
    x: Tensor, norm: Norm | None, into: Packed, gate_up: Packed | None = None, unit: Glu = SWIGLU
) -> Rounded:
    """As an input of `into`: x, its RMSNorm, or its GLU if it is the product with `gate_up`."""
    tokens, inputs, columns = len(x), into.shape[1], tile_columns(into)
    padded, groups = triton.cdiv(tokens, _ALIGNMENT) * _ALIGNMENT, inputs // columns
    codes = x.new_empty(padded, inputs, dtype=FP8)
    scales = x.new_empty(groups, padded, dtype=torch.float32)
    at_once = triton.next_power_of_2(groups) if norm else _GROUPS_AT_ONCE
    norming = (norm.weight, norm.eps) if norm else (None, None)
    gating = (True, _row_scales(gate_up)) if gate_up else (False, None)
    launch = round_groups[tokens, triton.cdiv(groups, at_once)]
    launch(
        x, *norming, *gating, *unit, fp8.as_bytes(codes), scales, padded, inputs, columns, at_once
    )
    return Rounded(tokens, codes, scales)


def _row_scales(matrix: Packed) -> Tensor | None:
    return None if matrix.packing.group else matrix.scales.view(torch.float32)


def _product(x: Rounded, matrix: Packed) -> Tensor:
    """Without the rows' scales, and so in bfloat16 for its range."""
    (outputs, inputs), codes = matrix.shape, matrix.codes.view(FP8)
    fits = _cublas_takes_blocks(codes.device) and inputs % (_ALIGNMENT * BLOCK) == 0
    if fits and (blocks := matrix.block_scales) is not None:
        operands = x.codes, codes.T, x.scales.T, blocks.T
        return torch._scaled_mm(*operands, out_dtype=torch.bfloat16)[: x.tokens]
    out = codes.new_empty(x.tokens, outputs, dtype=torch.bfloat16)
    scales = matrix.scales.view(torch.float32) if matrix.packing.group else None
    shape = outputs, inputs, matrix.packing.group, tile_columns(matrix)
    fp8_matmul[triton.cdiv(x.tokens, _TOKENS.value), triton.cdiv(outputs, _ROWS.value)](
        x.codes, x.scales, codes, scales, out, x.tokens, len(x.codes), *shape
    )
    return out


@cache
def _cublas_takes_blocks(device: torch.device) -> bool:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0):
        return False
    return tuple(map(int, str(torch.version.cuda).split("."))) >= (12, 9)


@triton.jit(do_not_specialize=["padded_tokens"])
def round_groups(
    x: tl.tensor,
    norm: tl.tensor,
    EPS: tl.constexpr,
    GATED: tl.constexpr,
    row_scales: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    padded_tokens: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
) -> None:
    token, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    columns = groups[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside = columns < INPUTS
    line = x + token * INPUTS * (2 if GATED else 1)
    values = _scaled(line, row_scales, columns, inside)
    if GATED:
        up = _scaled(line, row_scales, INPUTS + columns, inside)
        values = gated(values, up, SLOPE, CUBIC, UP_OFFSET, LIMIT)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values) / INPUTS + EPS)
        values *= tl.load(norm + columns, inside, other=0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1), 1e-20) / fp8.MAX
    tl.store(codes + token * INPUTS + columns, fp8.narrow(values * (1 / scale)[:, None]), inside)
    tl.store(scales + groups * padded_tokens + token, scale, groups < INPUTS // COLUMNS)


@triton.jit
def _scaled(line: tl.tensor, scales: tl.tensor, columns: tl.tensor, inside: tl.tensor) -> tl.tensor:
    values = tl.load(line + columns, inside, other=0).to(tl.float32)
    if scales is not None:
        values *= tl.load(scales + columns, inside, other=0)
    return values


@triton.jit(do_not_specialize=["token_count", "padded_tokens"])
def fp8_matmul(
    x: tl.tensor,
    x_scales: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    padded_tokens: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For the cards and shapes that cuBLAS does not take."""
    # Tiles at the edge repeat the last token or row, so that no access needs a mask.
    tokens = tl.minimum(tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS), token_count - 1)
    rows = tl.minimum(tl.program_id(1) * _ROWS + tl.arange(0, _ROWS), OUTPUTS - 1)
    tokens, rows = tokens.to(tl.int64)[:, None], rows.to(tl.int64)[None, :]
    sums = tl.zeros([_TOKENS, _ROWS], tl.float32)
    for step in range(INPUTS // COLUMNS):
        columns = step * COLUMNS + tl.arange(0, COLUMNS)
        inputs = tl.load(x + tokens * INPUTS + columns[None, :])
        # Adding outside the tensor core also keeps its short accumulator from losing bits.
        product = tl.dot(inputs, tl.load(codes + rows * INPUTS + columns[:, None]))
        if scales is not None:
            product *= tl.load(scales + step * COLUMNS // GROUP * OUTPUTS + rows)
        sums += product * tl.load(x_scales + step * padded_tokens + tokens)
    tl.store(out + tokens * OUTPUTS + rows, sums)
