"""Weight-only quantized GEMM, for any batch and card. The twin is `Quantized.dense` and a product.

A program takes a tile of weight rows and of tokens, and walks along the columns. The weights are
the tensor core's left operand, which it can take from the registers where they were widened. Where
tiles are too few to fill the card, the columns are cut into parts (split-K), added in order.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from headrace.worker.base.packed import BLOCK, Packed
from headrace.worker.kernels.runtime import fp8
from headrace.worker.model.weights import Linear


class _Tile(NamedTuple):
    rows: int
    tokens: int
    programs: int  # how many to aim for, for each tile of tokens


# Beyond this, widening each weight again for every tile of tokens costs more than doing it once.
_MOST_FUSED_TOKENS = 256
# By the most tokens in the batch. Start-up runs each of these sizes.
_TILES = {
    16: _Tile(32, 16, 512),
    32: _Tile(64, 32, 512),
    64: _Tile(64, 64, 256),
    _MOST_FUSED_TOKENS: _Tile(64, 128, 256),
}
_LEAST_PART_COLUMNS = 256
_BAND = tl.constexpr(32)  # the rows that one program widens
_CELLS = tl.constexpr(1024)  # that one program adds up


def linear(x: Tensor, layer: Linear, residual: Tensor | None = None) -> Tensor:
    """Returns the product, or adds it to `residual`. Dense weights go to cuBLAS."""
    weight = layer.weight
    if isinstance(weight, Packed):
        if len(x) <= _MOST_FUSED_TOKENS:
            out = x.new_empty(len(x), weight.shape[0]) if residual is None else residual
            return _multiply(x, weight, layer, out, add=residual is not None)
        weight = widened(weight, x.dtype)
    if residual is None:
        return F.linear(x, weight, layer.bias)
    if layer.bias is None:
        return residual.addmm_(x, weight.T, alpha=layer.scale)
    return residual.add_(F.linear(x, weight, layer.bias), alpha=layer.scale)


def widened(matrix: Packed, dtype: torch.dtype) -> Tensor:
    outputs, inputs = matrix.shape
    out = matrix.codes.new_empty(matrix.shape, dtype=dtype)
    grid = inputs // tile_columns(matrix), triton.cdiv(outputs, _BAND.value)
    widen_matrix[grid](matrix.codes, matrix.scales, out, *_describe(matrix))
    return out


def finish(
    parts: Tensor, row_scales: Tensor | None, layer: Linear, out: Tensor, add: bool
) -> Tensor:
    """Stores or adds the sum of [parts, tokens, outputs], scaled and with its bias."""
    count, tokens, outputs = parts.shape
    launch = add_parts[tokens, triton.cdiv(outputs, _CELLS.value)]
    launch(parts, row_scales, layer.bias, out, add, layer.scale, outputs, count)
    return out


def _multiply(x: Tensor, matrix: Packed, layer: Linear, out: Tensor, add: bool) -> Tensor:
    tile = next(tile for most, tile in _TILES.items() if len(x) <= most)
    outputs, inputs = matrix.shape
    row_tiles = triton.cdiv(outputs, tile.rows)
    parts = max(1, min(tile.programs // row_tiles, inputs // _LEAST_PART_COLUMNS))
    # Programs that start together share their weights.
    launch = packed_matmul[triton.cdiv(len(x), tile.tokens), row_tiles, parts]
    operands = x, matrix.codes, matrix.scales
    shape = len(x), *_describe(matrix), tile.rows, tile.tokens, parts
    if parts == 1:
        launch(*operands, layer.bias, out, add, layer.scale, *shape)
        return out
    sums = out.new_empty(parts, *out.shape, dtype=torch.float32)
    launch(*operands, None, sums, False, 1.0, *shape)
    return finish(sums, None, layer, out, add)


def _describe(matrix: Packed) -> tuple[int, ...]:
    packing, inputs = matrix.packing, matrix.shape[1]
    return (
        *matrix.shape,
        packing.bits,
        packing.floating,
        packing.group or inputs,
        tile_columns(matrix),
    )


def tile_columns(matrix: Packed) -> int:
    """The columns of a tile, which must lie in one scale group."""
    return math.gcd(BLOCK, matrix.shape[1], matrix.packing.group or BLOCK)


@triton.jit(do_not_specialize=["token_count"])
def packed_matmul(
    x: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ADD: tl.constexpr,
    SCALE: tl.constexpr,
    token_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    all_tokens = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    all_rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    # Tiles at the edge repeat the last token or row, so that no load needs a mask.
    tokens = tl.minimum(all_tokens, token_count - 1).to(tl.int64)
    rows = tl.minimum(all_rows, OUTPUTS - 1).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    part, steps = tl.program_id(2), INPUTS // COLUMNS
    start, end = steps * part // PARTS, steps * (part + 1) // PARTS
    sums = tl.zeros([ROWS, TOKENS], tl.float32)
    for step in range(start, end):
        first = step * COLUMNS
        inputs = tl.load(x + tokens[None, :] * INPUTS + first + columns[:, None])
        words = tl.load(scales + first // GROUP * OUTPUTS + rows)[:, None]
        weights = widened_tile(codes, rows, first, words, INPUTS, BITS, FLOATING, COLUMNS)
        sums = tl.dot(weights.to(inputs.dtype), inputs, sums)

    lines = out + (part * token_count + all_tokens).to(tl.int64)[None, :] * OUTPUTS
    outputs, present = all_rows[:, None], (all_tokens < token_count)[None, :]
    _finish(sums, bias, lines, outputs, present, ADD, SCALE, OUTPUTS)


@triton.jit
def add_parts(
    parts: tl.tensor,
    row_scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    ADD: tl.constexpr,
    SCALE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    token, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * _CELLS + tl.arange(0, _CELLS)
    sums = tl.zeros([_CELLS], tl.float32)
    for part in tl.static_range(PARTS):
        line = parts + (part * tl.num_programs(0) + token) * OUTPUTS
        sums += tl.load(line + rows, rows < OUTPUTS).to(tl.float32)
    if row_scales is not None:
        sums *= tl.load(row_scales + rows, rows < OUTPUTS)
    _finish(sums, bias, out + token * OUTPUTS, rows, True, ADD, SCALE, OUTPUTS)


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    lines: tl.tensor,
    rows: tl.tensor,
    present: tl.tensor,
    ADD: tl.constexpr,
    SCALE: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    if bias is not None:
        sums += tl.load(bias + rows, rows < OUTPUTS).to(tl.float32)
    inside = (rows < OUTPUTS) & present
    if ADD:
        sums = sums * SCALE + tl.load(lines + rows, inside).to(tl.float32)
        tl.debug_barrier()  # several warps may hold a cell, and all must read before one writes
    tl.store(lines + rows, sums, inside)


@triton.jit
def widen_matrix(
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * COLUMNS
    rows = tl.minimum(tl.program_id(1) * _BAND + tl.arange(0, _BAND), OUTPUTS - 1).to(tl.int64)
    words = tl.load(scales + first // GROUP * OUTPUTS + rows)[:, None]
    weights = widened_tile(codes, rows, first, words, INPUTS, BITS, FLOATING, COLUMNS)
    tl.store(out + rows[:, None] * INPUTS + first + tl.arange(0, COLUMNS)[None, :], weights)


@triton.jit
def widened_tile(
    codes: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    words: tl.tensor,
    INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    FLOATING: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """float32 [rows, COLUMNS], from column `first` on."""
    if BITS == 8:
        fields = tl.load(codes + rows[:, None] * INPUTS + first + tl.arange(0, COLUMNS)[None, :])
    else:
        lines = codes + rows[:, None] * (INPUTS // 32 * BITS)
        start = lines + first // COLUMNS * (COLUMNS // 32 * BITS)
        if BITS == 3:
            low, top = tl.arange(0, COLUMNS // 16)[None, :], tl.arange(0, COLUMNS // 32)[None, :]
            fields = _fields(tl.load(start + low + low // 2), 2)
            fields |= _fields(tl.load(start + 3 * top + 2), 1) << 2
        else:
            fields = _fields(tl.load(start + tl.arange(0, COLUMNS // 32 * BITS)[None, :]), BITS)
    if FLOATING and BITS == 4:
        # With its bits moved into place, an FP4 number is a float32 that is 2**126 times too small.
        bits = (fields & 8) << 28 | (fields & 7) << 22
        scales = (words.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        weights = bits.to(tl.float32, bitcast=True) * 2.0**126 * scales
    elif FLOATING:
        weights = fp8.widen(fields, tl.float32) * words.to(tl.float32, bitcast=True)
    else:
        steps = _counted(fields.to(tl.int32)) - _counted(words & 0xFF)
        weights = steps * (words & ~0xFF).to(tl.float32, bitcast=True)
    return weights


@triton.jit
def _fields(words: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Interleaving keeps a word's fields in one thread; a reshape would load it for each."""
    for level in tl.static_range(4):
        if 8 >> level >= BITS:
            words = tl.interleave(words, words >> (8 >> level))
    return tl.interleave(words, words >> 16) & (1 << BITS) - 1


@triton.jit
def _counted(count: tl.tensor) -> tl.tensor:
    """2**23 + count as a float, which a conversion would take four times as long to give."""
    return (count | 0x4B000000).to(tl.float32, bitcast=True)
