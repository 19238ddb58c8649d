"""Gumbel-max sampling with top-k, top-p and min-p. The twin is in backends/plain.

A program takes one chunk of one row, so even one row fills the card. Nothing is sorted: top-k and
top-p each ask how far below the best logit a token may be, and that gap's bits are found four at a
time (a radix select). The histograms hold integers, so the order of the adds cannot matter.
A small top-k needs none of that: its tokens lie in so few pieces of the row that one program can
hold them all.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.wire.plan import NO_TOKEN, NOT_FINITE
from headrace.worker.kernels.sampling import records
from headrace.worker.kernels.sampling.records import CHUNK, PIECE, chunk_logits, load_float

_SEARCHERS = 512  # programs, of all rows together: as many as run at once
_SHORTLIST = tl.constexpr(64)  # the most pieces that one program holds
_DIGITS = tl.constexpr(8)  # of 4 bits. Levels 0 to 7 search for top-k, and 8 to 15 for top-p.
_LEVELS = tl.constexpr(16)
# A level's record: 16 bins, the bits found before it, the weight still sought, and top-k's answer.
_FOUND, _SOUGHT, _LIMIT, _RECORD = (tl.constexpr(column) for column in (16, 17, 18, 32))
_ONE = tl.constexpr(2.0**40)
_INFINITY_BITS = tl.constexpr(0x7F800000)

_NOT_FINITE, _NO_TOKEN = tl.constexpr(NOT_FINITE), tl.constexpr(NO_TOKEN)


def draw_tokens(
    logits: Tensor, draws: Tensor, filtered: bool, table: Tensor, out: Tensor
) -> Tensor | None:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, CHUNK.value)
    grid, shape = (chunks, rows), (vocab, chunks)
    maxima = search = limits = cutoffs = None
    if filtered:
        maxima, cutoffs = logits.new_empty(rows, chunks), logits.new_empty(rows, 2)
        search = logits.new_empty(rows, _LEVELS.value, _RECORD.value, dtype=torch.int64)
        piece_maxima = logits.new_empty(rows, chunks * CHUNK.value // PIECE.value)
        limits, shortlists = out.new_empty(rows), out.new_empty(rows, _SHORTLIST.value)
        sampler_maxima[grid](logits, maxima, piece_maxima, search, *shape)
        shortlisting = piece_maxima, shortlists, limits
        sampler_shortlist[1, rows](logits, draws, *shortlisting, *shape, num_warps=8)
        searchers = min(chunks, max(4, _SEARCHERS // rows))
        for level in range(_LEVELS.value):
            sampler_histogram[searchers, rows](logits, draws, maxima, search, limits, level, *shape)
    scores, tokens = logits.new_empty(rows, chunks), out.new_empty(rows, chunks)
    filtering = maxima, search, limits, cutoffs
    sampler_candidates[grid](logits, draws, *filtering, scores, tokens, *shape)
    sampler_pick[(rows,)](scores, tokens, draws, table, out, table.shape[1], chunks)
    return cutoffs


@triton.jit
def sampler_maxima(
    logits: tl.tensor,
    maxima: tl.tensor,
    piece_maxima: tl.tensor,
    search: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    chunk, row = tl.program_id(0), tl.program_id(1)
    PIECES: tl.constexpr = CHUNK // PIECE
    tops = tl.max(chunk_logits(logits, chunk, VOCAB).reshape(PIECES, PIECE), 1)
    tl.store(piece_maxima + (row * CHUNKS + chunk) * PIECES + tl.arange(0, PIECES), tops)
    tl.store(maxima + row * CHUNKS + chunk, tl.max(tops))
    if chunk == 0:
        tl.store(search + row * _LEVELS * _RECORD + tl.arange(0, _LEVELS * _RECORD), 0)


@triton.jit
def sampler_shortlist(
    logits: tl.tensor,
    draws: tl.tensor,
    piece_maxima: tl.tensor,
    shortlists: tl.tensor,
    limits: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    """Stores the bits of the row's widest gap, or -1 to leave that to the histograms."""
    row = tl.program_id(1)
    draw, shortlist = draws + row * records.DRAW_FIELDS, shortlists + row * _SHORTLIST
    top_k, top_p, limit = tl.load(draw + records.TOP_K), load_float(draw + records.TOP_P), -1
    if (top_k > 0) & (top_k <= _SHORTLIST):
        PIECES: tl.constexpr = CHUNKS * CHUNK // PIECE
        pieces = tl.arange(0, next_power_of_2(CHUNKS) * CHUNK // PIECE)
        tops = tl.load(piece_maxima + row * PIECES + pieces, pieces < PIECES, other=-float("inf"))
        best = tl.max(tops)
        least = _bits(best - tops)
        listed = (least <= _reach(least, 1.0, top_k)) & (pieces < PIECES)
        count = tl.sum(listed.to(tl.int32))
        if count <= _SHORTLIST:  # ties can make it more
            tl.store(shortlist + tl.cumsum(listed.to(tl.int32), 0) - 1, pieces, listed)
            tl.debug_barrier()
            cells = tl.arange(0, _SHORTLIST * PIECE)
            piece = tl.load(shortlist + cells // PIECE, cells // PIECE < count, other=PIECES)
            tokens = piece * PIECE + cells % PIECE
            line = logits + row.to(tl.int64) * VOCAB
            gaps = best - tl.load(line + tokens, tokens < VOCAB, other=-float("inf"))
            limit = _reach(_bits(gaps), 1.0, top_k)
            if top_p < 1:
                kept = _bits(gaps) <= limit
                weights = tl.where(kept, tl.exp(-gaps * load_float(draw + records.SCALE)), 0)
                limit = tl.minimum(limit, _reach(_bits(gaps), weights, top_p * tl.sum(weights)))
    tl.store(limits + row, limit)


@triton.jit
def _reach(bits: tl.tensor, weights: tl.tensor, sought: tl.tensor) -> tl.tensor:
    """The least value up to which the weights add up to `sought`."""
    found = 0
    for step in range(31):
        trial = found | 1 << 30 - step
        found = tl.where(tl.sum(tl.where(bits < trial, weights, 0.0)) < sought, trial, found)
    return found


@triton.jit(do_not_specialize=["level"])
def sampler_histogram(
    logits: tl.tensor,
    draws: tl.tensor,
    maxima: tl.tensor,
    search: tl.tensor,
    limits: tl.tensor,
    level: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    searcher, row = tl.program_id(0), tl.program_id(1)
    if tl.load(limits + row) >= 0:
        return
    draw, record = draws + row * records.DRAW_FIELDS, search + (row * _LEVELS + level) * _RECORD
    tops = _chunk_maxima(maxima, CHUNKS)
    best = tl.max(tops)
    by_count = level < _DIGITS
    found, sought, limit = _progress(draw, record, level)
    if level == _DIGITS:
        limit = tl.where(tl.load(draw + records.TOP_K) > 0, found, limit)
        found = tl.zeros_like(found)
    if searcher == 0:
        tl.store(record + _FOUND, found)
        tl.store(record + _SOUGHT, sought)
        tl.store(record + _LIMIT, limit)

    shift = 28 - 4 * (level % _DIGITS)
    wanted = tl.where(
        by_count, tl.load(draw + records.TOP_K) > 0, load_float(draw + records.TOP_P) < 1
    )
    # Soon few chunks can hold a gap with the bits found so far. The searchers share those out.
    least = _bits(best - tops)
    live = (
        (tl.arange(0, next_power_of_2(CHUNKS)) < CHUNKS)
        & (least <= limit)
        & (least >> shift >> 4 <= found)
    )
    live_so_far = tl.cumsum(live.to(tl.int32), 0)
    for turn in range(searcher, tl.where(wanted, tl.max(live_so_far), 0), tl.num_programs(0)):
        gaps = best - chunk_logits(logits, tl.sum((live_so_far <= turn).to(tl.int32)), VOCAB)
        bits = _bits(gaps)
        weights = tl.where(by_count, 1.0, tl.exp(-gaps * load_float(draw + records.SCALE)) * _ONE)
        digits = tl.where((bits >> shift >> 4 == found) & (bits <= limit), bits >> shift & 15, 16)
        bins = tl.arange(0, 16)
        sums = tl.sum(tl.where(digits[None, :] == bins[:, None], weights[None, :], 0.0), 1)
        tl.atomic_add(record + bins, sums.to(tl.int64), sums > 0, sem="relaxed")


@triton.jit
def sampler_candidates(
    logits: tl.tensor,
    draws: tl.tensor,
    maxima: tl.tensor,
    search: tl.tensor,
    limits: tl.tensor,
    cutoffs: tl.tensor,
    best_scores: tl.tensor,
    best_tokens: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    chunk, row = tl.program_id(0), tl.program_id(1)
    draw = draws + row * records.DRAW_FIELDS
    scores = chunk_logits(logits, chunk, VOCAB)
    spoiled = tl.min((scores < float("inf")).to(tl.int32)) == 0  # tl.max would skip a NaN
    alive = True
    if search is not None:
        best = tl.max(_chunk_maxima(maxima, CHUNKS))
        found, _, limit = _progress(draw, search + (row + 1) * _LEVELS * _RECORD, _LEVELS)
        limit = tl.where(load_float(draw + records.TOP_P) < 1, tl.minimum(found, limit), limit)
        shortlisted = tl.load(limits + row)
        limit = tl.where(shortlisted >= 0, shortlisted, limit)
        limit = tl.minimum(limit, tl.load(draw + records.MAX_GAP))
        if chunk == 0:
            tl.store(cutoffs + 2 * row, best)
            tl.store(cutoffs + 2 * row + 1, limit.to(tl.int32).to(tl.float32, bitcast=True))
        scores = tl.where(_bits(best - scores) <= limit, scores, -float("inf"))
        alive = _bits(best - tl.load(maxima + row * CHUNKS + chunk)) <= limit
    scale = load_float(draw + records.SCALE)
    if (scale > 0) & alive:
        scores = scores * scale + _noise(draw, chunk * CHUNK + tl.arange(0, CHUNK))
    score, index = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores + row * CHUNKS + chunk, score)
    token = tl.where(spoiled, _NOT_FINITE, chunk * CHUNK + index)
    tl.store(best_tokens + row * CHUNKS + chunk, token)


@triton.jit
def sampler_pick(
    scores: tl.tensor,
    tokens: tl.tensor,
    draws: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    TABLE_WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
) -> None:
    row, chunks = tl.program_id(0), tl.arange(0, next_power_of_2(CHUNKS))
    candidates = tl.load(scores + row * CHUNKS + chunks, chunks < CHUNKS, other=-float("inf"))
    winners = tl.load(tokens + row * CHUNKS + chunks, chunks < CHUNKS, other=0)
    score, chunk = tl.max(candidates, 0, return_indices=True)
    token = tl.sum(tl.where(chunks == chunk, winners, 0))
    token = tl.where(score > -float("inf"), token, _NO_TOKEN)
    token = tl.where(tl.min(winners) == _NOT_FINITE, _NOT_FINITE, token)
    draw = draws + row * records.DRAW_FIELDS
    table_row = tl.load(draw + records.TABLE_ROW).to(tl.int64)
    cell = table + table_row * TABLE_WIDTH + tl.load(draw + records.NEXT_POSITION)
    tl.store(cell, tl.maximum(token, 0))
    tl.store(out + row, token)


@triton.jit
def _progress(draw: tl.tensor, record: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Reads one more digit from the histogram before `record`."""
    before, started = record - _RECORD, level > 0
    bins = tl.load(before + tl.arange(0, 16), started, other=0)
    found = tl.load(before + _FOUND, started, other=0)
    sought = tl.load(before + _SOUGHT, started, other=0)
    limit = tl.load(before + _LIMIT, started, other=_INFINITY_BITS)
    mass = tl.sum(bins).to(tl.float64)
    nucleus = (mass * load_float(draw + records.TOP_P).to(tl.float64)).to(tl.int64)
    sought = tl.where(level == 1, tl.load(draw + records.TOP_K), sought)
    sought = tl.where(level == _DIGITS + 1, tl.maximum(nucleus, 1), sought)
    passed = tl.cumsum(bins, 0) < sought
    digit = tl.minimum(tl.sum(passed.to(tl.int64)), 15)
    sought -= tl.sum(tl.where(tl.arange(0, 16) < digit, bins, 0))
    return found * 16 + digit, sought, limit


@triton.jit
def _chunk_maxima(maxima: tl.tensor, CHUNKS: tl.constexpr) -> tl.tensor:
    row, chunks = maxima + tl.program_id(1) * CHUNKS, tl.arange(0, next_power_of_2(CHUNKS))
    return tl.load(row + chunks, chunks < CHUNKS, other=-float("inf"))


@triton.jit
def _bits(gap: tl.tensor) -> tl.tensor:
    """Gaps are never negative, so their bits sort as they do."""
    return gap.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _noise(draw: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    position = tl.load(draw + records.NEXT_POSITION).to(tl.uint32)
    first = _scramble(tl.load(draw + records.SEED_LOW).to(tl.uint32) ^ _scramble(position))
    second = _scramble(tl.load(draw + records.SEED_HIGH).to(tl.uint32) + first)
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ first) + second)
    u = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # The series is that of -log(1 - u), which rounds badly near 0.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4)))
    return -tl.log(tl.where(u < 1 / 32, series, -tl.log(1 - u)))


@triton.jit
def _scramble(word: tl.tensor) -> tl.tensor:
    word = (word ^ word >> 16) * 0x21F0AAAD
    word = (word ^ word >> 15) * 0x735A2D97
    return word ^ word >> 15
