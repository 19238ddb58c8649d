"""LoRA for any batch and card, as a segmented GEMM (SGMV). The twin is in backends/plain/lora.py.

A program takes a tile of the routes, whose tokens share an adapter and so one read of its factors.
`shrink` multiplies by A. That has few outputs, so the columns are cut into chunks (split-K).
`expand` adds the chunks in order, and multiplies by B. With many tokens its time goes to reading
and writing the product, so `expand_glu` applies the GLU in the same pass.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.kernels.fused import gated
from headrace.worker.model import adapters
from headrace.worker.model.adapters import Routes, Stack
from headrace.worker.model.specs import Glu

_SLAB, _TOKENS = tl.constexpr(adapters.SLAB), tl.constexpr(adapters.TILE_TOKENS)
_CHUNK, _STEP = tl.constexpr(1024), tl.constexpr(64)  # of the inputs
_OUTPUTS_AT_ONCE, _PAIRS_AT_ONCE = tl.constexpr(128), tl.constexpr(64)
# The loops are too short to pipeline, and every chunk's stages would overflow shared memory.
_EXPANDING = {"num_stages": 1, "num_warps": 8}


def add_low_rank(x: Tensor, stack: Stack, routes: Routes, scale: float, out: Tensor) -> None:
    """out += scale * B A x, with each token's own adapter. `x` and `out` are contiguous."""
    tiles, outputs = routes.tiles(len(x)), out.shape[1]
    grid = triton.cdiv(outputs, _OUTPUTS_AT_ONCE.value), len(tiles)
    expand[grid](out, *_shrunk(x, stack, tiles), scale, **_EXPANDING)


def low_rank_glu(x: Tensor, stack: Stack, routes: Routes, gate_up: Tensor, unit: Glu) -> Tensor:
    """The GLU of gate_up + B A x, in one pass over it."""
    tiles, size = routes.tiles(len(x)), gate_up.shape[1] // 2
    out, grid = x.new_empty(len(x), size), (triton.cdiv(size, _PAIRS_AT_ONCE.value), len(tiles))
    expand_glu[grid](gate_up, out, len(x), *_shrunk(x, stack, tiles), *unit, **_EXPANDING)
    return out


def _shrunk(x: Tensor, stack: Stack, tiles: Tensor) -> tuple[Tensor | int, ...]:
    """Launches `shrink`, and returns the arguments that both kinds of `expand` take."""
    tokens, (_, slabs, parts, _, inputs) = len(x), stack.a.shape
    chunks = triton.cdiv(inputs, _CHUNK.value)
    shrunk = x.new_empty(tokens, slabs, chunks, parts * _SLAB.value, dtype=torch.float32)
    shared = tiles, stack.used, shrunk, slabs, chunks, parts
    shrink[len(tiles), chunks](x, stack.a, *shared, inputs, triton.next_power_of_2(parts))
    return stack.b, stack.bounds, *shared, stack.product.outputs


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
    tile, first = tiles + tl.program_id(1) * (1 + _TOKENS), tl.program_id(0) * _OUTPUTS_AT_ONCE
    slot = tl.load(tile).to(tl.int64)
    tokens = tl.load(tile + 1 + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    slabs = tl.load(used + slot, slot >= 0, other=0)
    if slabs == 0:
        return
    outputs = first + tl.arange(0, _OUTPUTS_AT_ONCE)[None, :]
    cells, inside = out + tokens * OUTPUTS + outputs, (tokens >= 0) & (outputs < OUTPUTS)
    product = tl.load(cells, inside)  # early, so that it travels beside the factors
    sums = tl.zeros([_TOKENS, _OUTPUTS_AT_ONCE], tl.float32)
    for part in range(PARTS):
        start, end = tl.load(bounds + part), tl.load(bounds + part + 1)
        overlaps = (start < first + _OUTPUTS_AT_ONCE) & (first < end)
        for slab in range(tl.where(overlaps, slabs, 0)):
            lines = shrunk + ((tokens * SLABS + slab) * CHUNKS * PARTS + part) * _SLAB
            rows = b + ((slot * SLABS + slab) * OUTPUTS + outputs) * _SLAB
            own = (start <= outputs) & (outputs < end)
            sums = _add_slab(sums, lines, tokens >= 0, rows, own, CHUNKS, PARTS)
    sums = sums * SCALE + product.to(tl.float32)
    tl.debug_barrier()  # several warps may hold a cell, and all must read before one writes
    tl.store(cells, sums, inside)


@triton.jit(do_not_specialize=["count"])
def expand_glu(
    gate_up: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    b: tl.tensor,
    bounds: tl.tensor,
    tiles: tl.tensor,
    used: tl.tensor,
    shrunk: tl.tensor,
    SLABS: tl.constexpr,
    CHUNKS: tl.constexpr,
    PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SLOPE: tl.constexpr,
    CUBIC: tl.constexpr,
    UP_OFFSET: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    tl.static_assert(PARTS == 2)
    tile, size = tiles + tl.program_id(1) * (1 + _TOKENS), OUTPUTS // 2
    slot = tl.load(tile).to(tl.int64)
    tokens = tl.load(tile + 1 + tl.arange(0, _TOKENS)).to(tl.int64)[:, None]
    if tl.load(tile + 1) < 0:
        return
    pairs = tl.program_id(0) * _PAIRS_AT_ONCE + tl.arange(0, _PAIRS_AT_ONCE)[None, :]
    cells = gate_up + tokens * OUTPUTS + pairs
    inside = (tokens >= 0) & (tokens < count) & (pairs < size)
    gate, up = tl.load(cells, inside), tl.load(cells + size, inside)
    to_gate = tl.zeros([_TOKENS, _PAIRS_AT_ONCE], tl.float32)
    to_up = tl.zeros([_TOKENS, _PAIRS_AT_ONCE], tl.float32)
    for slab in range(tl.load(used + slot, slot >= 0, other=0)):
        lines = shrunk + (tokens * SLABS + slab) * CHUNKS * PARTS * _SLAB
        rows = b + ((slot * SLABS + slab) * OUTPUTS + pairs) * _SLAB
        to_gate = _add_slab(to_gate, lines, tokens >= 0, rows, pairs < size, CHUNKS, PARTS)
        lines, rows = lines + _SLAB, rows + size * _SLAB
        to_up = _add_slab(to_up, lines, tokens >= 0, rows, pairs < size, CHUNKS, PARTS)
    result = gated(gate + to_gate, up + to_up, SLOPE, CUBIC, UP_OFFSET, LIMIT)
    tl.store(out + tokens * size + pairs, result, inside)


@triton.jit
def _add_slab(
    sums: tl.tensor,
    lines: tl.tensor,
    has_line: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    CHUNKS: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """`lines` point into what was shrunk, and `rows` into B."""
    ranks = tl.arange(0, _SLAB)
    weights = tl.load(rows + ranks[:, None], has_row, other=0)
    low = tl.zeros([_TOKENS, _SLAB], tl.float32)
    for chunk in tl.static_range(CHUNKS):
        low += tl.load(lines + chunk * PARTS * _SLAB + ranks[None, :], has_line, other=0)
    return tl.dot(low.to(weights.dtype), weights, sums)
