"""Embedding, RMSNorm and SwiGLU: one pass each, for any batch and card.

Arithmetic is in float32. The twins are in backends/plain.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.worker.base import batch
from headrace.worker.model.weights import Norm

_ROW, _POSITION = map(tl.constexpr, (batch.ROW, batch.POSITION))
_PLACE_FIELDS = tl.constexpr(batch.PLACE_FIELDS)
_GLU_COLUMNS = tl.constexpr(1024)


def embed(embedding: Tensor, scale: float, table: Tensor, places: Tensor, out: Tensor) -> None:
    embed_kernel[(len(out),)](embedding, table, places, out, scale, table.shape[1], out.shape[1])


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    out, size = torch.empty_like(x), x.shape[1]
    rms_norm_kernel[(len(x),)](x, norm.weight, out, norm.eps, size)
    return out


def glu(gate_up: Tensor) -> Tensor:
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    out = gate_up.new_empty(tokens, size)
    programs = tokens * triton.cdiv(size, _GLU_COLUMNS.value)
    glu_kernel[(programs,)](gate_up, out, size)
    return out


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
    vector = tl.load(x + first + columns, columns < SIZE, other=0).to(tl.float32)
    weights = tl.load(weight + columns, columns < SIZE).to(tl.float32)
    scale = tl.rsqrt(tl.sum(vector * vector) / SIZE + EPS)
    tl.store(out + first + columns, vector * scale * weights, columns < SIZE)


@triton.jit
def glu_kernel(gate_up: tl.tensor, out: tl.tensor, SIZE: tl.constexpr) -> None:
    pieces = (SIZE + _GLU_COLUMNS - 1) // _GLU_COLUMNS
    first = (tl.program_id(0) // pieces).to(tl.int64) * SIZE
    columns = tl.program_id(0) % pieces * _GLU_COLUMNS + tl.arange(0, _GLU_COLUMNS)
    gate = tl.load(gate_up + 2 * first + columns, columns < SIZE).to(tl.float32)
    up = tl.load(gate_up + 2 * first + SIZE + columns, columns < SIZE).to(tl.float32)
    tl.store(out + first + columns, gate * tl.sigmoid(gate) * up, columns < SIZE)
