"""LoRA for any batch and card, as a segmented GEMM (SGMV). The twin is in backends/plain/lora.py.

A program takes a tile of the routes, whose tokens share an adapter and so one read of its factors.
`shrink` multiplies by A. That has few outputs, so the columns are cut into chunks (split-K).
`expand` adds the chunks in order, and multiplies by B.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.model import adapters
from headrace.worker.model.adapters import Routes, Stack

_SLAB, _TOKENS = tl.constexpr(adapters.SLAB), tl.constexpr(adapters.TILE_TOKENS)
_CHUNK, _STEP = tl.constexpr(1024), tl.constexpr(64)  # of the inputs
_OUTPUTS_AT_ONCE = tl.constexpr(128)


def add_low_rank(x: Tensor, stack: Stack, routes: Routes, scale: float, out: Tensor) -> None:
    """out += scale * B A x, with each token's own adapter. `x` and `out` are contiguous."""
    (tokens, outputs), tiles = out.shape, routes.tiles(len(x))
    _, slabs, parts, _, inputs = stack.a.shape
    chunks = triton.cdiv(inputs, _CHUNK.value)
    shrunk = x.new_empty(tokens, slabs, chunks, parts * _SLAB.value, dtype=torch.float32)
    shared = tiles, stack.used, shrunk, slabs, chunks, parts
    shrink[len(tiles), chunks](x, stack.a, *shared, inputs, triton.next_power_of_2(parts))
    grid = len(tiles), triton.cdiv(outputs, _OUTPUTS_AT_ONCE.value)
    # Its loops are too short to pipeline, and every chunk's stages would overflow shared memory.
    expand[grid](out, stack.b, stack.bounds, *shared, outputs, scale, num_stages=1)


@triton.jit
def shrink(
    x: tl.tensor,
    a: tl.tensor,
    tiles: tl.tensor,
    used: tl.tensor,
    shrunk: tl.tensor,
    SLABS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PADDED_PARTS: tl.constexpr,
) -> None:
    tile, chunk = tiles + tl.program_id(0) * (1 + _TOKENS), tl.program_id(1)
    slot = tl.load(tile).to(tl.int64)
    tokens = tl.load(tile + 1 + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    ranks = tl.arange(0, PADDED_PARTS * _SLAB)[None, :]
    has_rank = ranks < PARTS * _SLAB
    for slab in range(tl.load(used + slot, slot >= 0, other=0)):
        rows = a + ((slot * SLABS + slab) * PARTS * _SLAB + ranks) * INPUTS
        sums = tl.zeros([_TOKENS, PADDED_PARTS * _SLAB], tl.float32)
        for step in range(tl.cdiv(tl.minimum(INPUTS - chunk * _CHUNK, _CHUNK), _STEP)):
            columns = chunk * _CHUNK + step * _STEP + tl.arange(0, _STEP)
            across, down = columns[None, :], columns[:, None]
            given = tl.load(
                x + tokens * INPUTS + across, (tokens >= 0) & (across < INPUTS), other=0
            )
            sums = tl.dot(given, tl.load(rows + down, has_rank & (down < INPUTS), other=0), sums)
        lines = shrunk + ((tokens * SLABS + slab) * CHUNKS + chunk) * PARTS * _SLAB
        tl.store(lines + ranks, sums, (tokens >= 0) & has_rank)


@triton.jit
def expand(
    out: tl.tensor,
    b: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    used: tl.tensor,
    shrunk: tl.tensor,
    SLABS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    tile, first = tiles + tl.program_id(0) * (1 + _TOKENS), tl.program_id(1) * _OUTPUTS_AT_ONCE
    slot = tl.load(tile).to(tl.int64)
    slabs = tl.load(used + slot, slot >= 0, other=0)
    if slabs == 0:
        return
    tokens = tl.load(tile + 1 + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    outputs, ranks = first + tl.arange(0, _OUTPUTS_AT_ONCE)[None, :], tl.arange(0, _SLAB)
    sums = tl.zeros([_TOKENS, _OUTPUTS_AT_ONCE], tl.float32)
    for part in range(PARTS):
        start, end = tl.load(bounds + part), tl.load(bounds + part + 1)
        overlaps = (start < first + _OUTPUTS_AT_ONCE) & (first < end)
        for slab in range(tl.where(overlaps, slabs, 0)):
            lines = shrunk + ((tokens * SLABS + slab) * CHUNKS * PARTS + part) * _SLAB
            low = tl.zeros([_TOKENS, _SLAB], tl.float32)
            for chunk in tl.static_range(CHUNKS):
                low += tl.load(lines + chunk * PARTS * _SLAB + ranks[None, :], tokens >= 0, other=0)
            rows = b + ((slot * SLABS + slab) * OUTPUTS + outputs) * _SLAB
            weights = tl.load(rows + ranks[:, None], (start <= outputs) & (outputs < end), other=0)
            sums = tl.dot(low.to(weights.dtype), weights, sums)
    cells, inside = out + tokens * OUTPUTS + outputs, (tokens >= 0) & (outputs < OUTPUTS)
    sums = sums * SCALE + tl.load(cells, inside).to(tl.float32)
    tl.debug_barrier()  # several warps may hold a cell, and all must read before one writes
    tl.store(cells, sums, inside)
