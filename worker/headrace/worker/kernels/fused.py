"""Embedding, RMSNorm, an MTP head's input and SwiGLU: one pass each, for any batch and card.

Arithmetic is in float32. The twins are in backends/plain.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.worker.base import batch
from headrace.worker.model.specs import SWIGLU, Glu
from headrace.worker.model.weights import Linear, Norm

_ROW, _POSITION = map(tl.constexpr, (batch.ROW, batch.POSITION))
_PLACE_FIELDS = tl.constexpr(batch.PLACE_FIELDS)
_COLUMNS = tl.constexpr(1024)


def embed(embedding: Tensor, scale: float, table: Tensor, places: Tensor, out: Tensor) -> None:
    embed_kernel[(len(out),)](embedding, table, places, out, scale, table.shape[1], out.shape[1])


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out, size = torch.empty_like(x), x.shape[1]
    rms_norm_kernel[(len(x),)](x, norm.weight, out, norm.eps, size)
    return out


def join(embedded: Tensor, states: Tensor, norms: list[Norm]) -> Tensor:
    tokens, size = states.shape
    out = states.new_empty(tokens, 2 * size)
    weights, epsilons = [each.weight for each in norms], [each.eps for each in norms]
    join_kernel[(tokens,)](embedded, states, out, *weights, *epsilons, size)
    return out


def glu(gate_up: Tensor, unit: Glu = SWIGLU) -> Tensor:
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, size)
    programs = tokens * triton.cdiv(size, _COLUMNS.value)
    glu_kernel[(programs,)](gate_up, out, size, *unit)
    return out


def scale_and_cap(logits: Tensor, head: Linear) -> Tensor:
    """In place."""
    rows, size = logits.shape
    cap_kernel[triton.cdiv(size, _COLUMNS.value), rows](logits, head.scale, head.cap, size)
    return logits


@triton.jit
def cap_kernel(
    logits: tl.tensor, SCALE: tl.constexpr, CAP: tl.constexpr, SIZE: tl.constexpr
) -> None:
    columns = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)
    cells = logits + tl.program_id(1).to(tl.int64) * SIZE + columns
    values = tl.load(cells, columns < SIZE) * SCALE
    if CAP != 0:
        values = CAP * (2 * tl.sigmoid(2 / CAP * values) - 1)  # tanh
    tl.store(cells, values, columns < SIZE)


@triton.jit
def embed_kernel(
    embedding: tl.tensor,
    table: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    SCALE: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    index, columns = tl.program_id(0).to(tl.int64), tl.arange(0, next_power_of_2(SIZE))
    place = places + index * _PLACE_FIELDS
    row, position = tl.load(place + _ROW).to(tl.int64), tl.load(place + _POSITION)
    token = tl.load(table + row * TABLE_WIDTH + position).to(tl.int64)
    vector = tl.load(embedding + token * SIZE + columns, columns < SIZE)
    tl.store(out + index * SIZE + columns, vector.to(tl.float32) * SCALE, columns < SIZE)


@triton.jit
def rms_norm_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, EPS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    first, columns = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, next_power_of_2(SIZE))
    vector = tl.load(x + first + columns, columns < SIZE, other=0)
    tl.store(out + first + columns, _normed(vector, weight, EPS, SIZE), columns < SIZE)


@triton.jit
def join_kernel(
    embedded: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    embedded_norm: tl.tensor,
    final_norm: tl.tensor,
    states_norm: tl.tensor,
    EMBEDDED_EPS: tl.constexpr,
    FINAL_EPS: tl.constexpr,
    STATES_EPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    first, columns = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, next_power_of_2(SIZE))
    left = tl.load(embedded + first + columns, columns < SIZE, other=0)
    right = tl.load(states + first + columns, columns < SIZE, other=0)
    left = _normed(left, embedded_norm, EMBEDDED_EPS, SIZE)
    right = _normed(_normed(right, final_norm, FINAL_EPS, SIZE), states_norm, STATES_EPS, SIZE)
    tl.store(out + 2 * first + columns, left, columns < SIZE)
    tl.store(out + 2 * first + SIZE + columns, right, columns < SIZE)


@triton.jit
def _normed(x: tl.tensor, weight: tl.tensor, EPS: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    """`x` is padded with zeros to a power of two."""
    vector, columns = x.to(tl.float32), tl.arange(0, next_power_of_2(SIZE))
    weights = tl.load(weight + columns, columns < SIZE, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(vector * vector) / SIZE + EPS)
    return (vector * scale * weights).to(x.dtype)


@triton.jit
def glu_kernel(
    gate_up: tl.tensor,
    out: tl.tensor,
    SIZE: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    pieces = (SIZE + _COLUMNS - 1) // _COLUMNS
    first = (tl.program_id(0) // pieces).to(tl.int64) * SIZE
    columns = tl.program_id(0) % pieces * _COLUMNS + tl.arange(0, _COLUMNS)
    gate = tl.load(gate_up + 2 * first + columns, columns < SIZE).to(tl.float32)
    up = tl.load(gate_up + 2 * first + SIZE + columns, columns < SIZE).to(tl.float32)
    tl.store(out + first + columns, gated(gate, up, SLOPE, CUBIC, UP_OFFSET, LIMIT), columns < SIZE)


@triton.jit
def gated(
    gate: tl.tensor,
    up: tl.tensor,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """The constants are a Glu's."""
    if LIMIT != 0:
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
    slope = SLOPE + CUBIC * gate * gate if CUBIC != 0 else SLOPE
    return gate * tl.sigmoid(gate * slope) * (up + UP_OFFSET)
