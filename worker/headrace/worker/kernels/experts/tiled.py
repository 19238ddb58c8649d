"""Lays experts out for grouped_matmul.cu, in the order in which its threads want them.

A band is 64 rows, and a span 64 or 128 of its columns, followed by their scales. A band's spans are
adjacent, so any stretch of it is one bulk copy, and a thread's operands are one load of 16 bytes.
"""

import math

import torch
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.worker.base.packed import MXFP4, Packed
from headrace.worker.model.specs import Epilogue, Product

BAND = 64  # rows
STEP = 64  # columns
_LARGEST_MX_EXPONENT = 168  # the kernel adds to it; this is a scale of 2**41
_WEIGHTS_AT_ONCE = 1 << 26
# For each of a word's four pairs of FP4 codes: some of its bits, and how far up they move. This is
# the inverse of operands.cuh's fp4_bits.
_FP4_MOVES = (
    {0x70007: 0, 0x80008: 6},
    {0x70007: 4, 0x80008: 10},
    {0x70007: 10, 0x00008: 16, 0x80000: -16},
    {0x10001: 14, 0x60006: 6, 0x80008: 12},
)


def can_tile(product: Product) -> bool:
    bits = product.packing.bits if product.packing else 16
    return bits in (4, 8, 16) and not (product.outputs % BAND or product.inputs % STEP)


def scale_columns(product: Product) -> int:
    """The columns that share a scale here. A wider group's scale is repeated."""
    packing = product.packing
    return math.gcd(product.inputs, packing.group or 0, 2 * STEP) if packing else STEP


def tiled(weight: Tensor | Packed, product: Product) -> Tensor:
    """uint8 [experts, bands, spans, bytes]."""
    codes = weight.codes if isinstance(weight, Packed) else weight
    rows = max(1, _WEIGHTS_AT_ONCE // (product.outputs * product.inputs)) * product.outputs
    pieces = [[_tile_codes(each, product)] for each in codes.split(rows)]
    if isinstance(weight, Packed):
        if product.packing == MXFP4 and weight.scales.max() > _LARGEST_MX_EXPONENT:
            raise StartupError(f"{product.name} has an MXFP4 scale above 2**41: is it damaged?")
        for piece, scales in zip(pieces, weight.scales.T.split(rows), strict=True):
            piece.append(_tile_scales(scales, product))
    return torch.cat([torch.cat(piece, dim=3) for piece in pieces])


def _tile_codes(codes: Tensor, product: Product) -> Tensor:
    bits = product.packing.bits if product.packing else 16
    if bits == 4:
        pairs = torch.stack([codes >> shift & 0x000F000F for shift in (0, 4, 8, 12)], 2).flatten(1)
    else:
        pairs = codes.view(torch.int32 if bits == 16 else torch.int16)
    # Columns become [load, 16 columns of that load, left or right 8, lane of four].
    pairs = _by_thread(pairs, product).unflatten(4, (-1, 16 // bits, 2, 4))
    operands = pairs.permute(0, 1, 4, 2, 7, 5, 6, 3).flatten(-2)
    if bits == 4:
        operands = _join_words(operands.unbind(-1), product.packing == MXFP4)
    return _as_spans(operands, product)


def _join_words(pairs: tuple[Tensor, ...], floating: bool) -> Tensor:
    words = torch.zeros_like(pairs[0])
    for index, pair in enumerate(pairs):
        if not floating:
            words |= pair << 4 * index
            continue
        for mask, up in _FP4_MOVES[index].items():
            words |= (pair & mask) << up if up >= 0 else (pair & mask) >> -up
    return words


def _tile_scales(scales: Tensor, product: Product) -> Tensor:
    assert product.packing
    columns = scale_columns(product)
    firsts = torch.arange(0, product.inputs, columns, device=scales.device)
    repeated = scales[:, firsts // (product.packing.group or product.inputs)]
    by_span = _by_thread(repeated, product).unflatten(4, (-1, max(1, STEP // columns)))
    return _as_spans(by_span.permute(0, 1, 4, 2, 5, 3), product)


def _by_thread(rows: Tensor, product: Product) -> Tensor:
    """[experts, bands, 32, 2, columns]: four threads share a pair of rows.

    For a GLU that is a gate's row and its up row. Otherwise the rows are dealt so that a thread has
    four adjacent outputs, once its sums are transposed.
    """
    bands, columns = product.outputs // BAND, rows.shape[1]
    if product.epilogue is Epilogue.GLU:
        return rows.view(-1, 2, bands, 32, columns).permute(0, 2, 3, 1, 4)
    return rows.view(-1, bands, 16, 2, 2, columns).transpose(3, 4).flatten(2, 3)


def _as_spans(ordered: Tensor, product: Product) -> Tensor:
    spans = product.inputs // max(STEP, scale_columns(product))
    return ordered.reshape(*ordered.shape[:2], spans, -1).contiguous().view(torch.uint8)
