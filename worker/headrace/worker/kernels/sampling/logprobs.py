"""Log-probabilities of the drawn token and of the likeliest ones. The twin is in backends/plain.

One pass over the logits leaves each piece's maximum and sum of exponentials. Then a program for
each draw takes the likeliest tokens one by one, reading again only the piece that each is in.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.kernels.sampling import records
from headrace.worker.kernels.sampling.records import CHUNK, LARGEST, PIECE


def logprobs(
    logits: Tensor,
    draws: Tensor,
    settings: Tensor,
    drawn: Tensor,
    out: Tensor,
    scores: Tensor | None = None,
    cutoffs: Tensor | None = None,
) -> None:
    rows, vocab = logits.shape
    chunks = triton.cdiv(vocab, CHUNK.value)
    pieces = chunks * CHUNK.value // PIECE.value
    maxima, masses = logits.new_empty(2, rows, pieces)
    # No row reads what is absent. With None, another kernel would be compiled, and round otherwise.
    processing = (logits if each is None else each for each in (scores, cutoffs))
    inputs = logits, *processing, draws, settings, maxima, masses
    logprobs_pieces[chunks, rows](*inputs, vocab, pieces)
    logprobs_top[1, rows](*inputs, drawn, out, out.stride(0), vocab, pieces)


@triton.jit
def logprobs_pieces(
    logits: tl.tensor,
    processed: tl.tensor,
    cutoffs: tl.tensor,
    draws: tl.tensor,
    settings: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    VOCAB: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    chunk, extras = tl.program_id(0), tl.load(_own_settings(draws, settings) + records.EXTRAS)
    if extras & records.LOGPROBS == 0:
        return
    source, scale, peak, widest = _as_asked(extras, logits, processed, cutoffs, draws)
    pieces = _kept(records.chunk_logits(source, chunk, VOCAB), peak, widest)
    pieces = pieces.reshape(CHUNK // PIECE, PIECE)
    tops = tl.max(pieces, 1)
    cells = tl.program_id(1) * PIECES + chunk * (CHUNK // PIECE) + tl.arange(0, CHUNK // PIECE)
    tl.store(maxima + cells, tops)
    # Pieces past the vocabulary hold only -inf.
    gaps = pieces - tl.maximum(tops, -LARGEST)[:, None]
    tl.store(masses + cells, tl.sum(tl.exp(gaps * scale), 1))


@triton.jit
def logprobs_top(
    logits: tl.tensor,
    processed: tl.tensor,
    cutoffs: tl.tensor,
    draws: tl.tensor,
    settings: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    drawn: tl.tensor,
    out: tl.tensor,
    OUT_WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    PIECES: tl.constexpr,
) -> None:
    draw, own = tl.program_id(1), _own_settings(draws, settings)
    extras = tl.load(own + records.EXTRAS)
    if extras & records.LOGPROBS == 0:
        return
    source, scale, peak, widest = _as_asked(extras, logits, processed, cutoffs, draws)
    pieces = tl.arange(0, triton.next_power_of_2(PIECES))
    line, report = source + draw.to(tl.int64) * VOCAB, out + draw * OUT_WIDTH
    tops = tl.load(maxima + draw * PIECES + pieces, pieces < PIECES, other=-float("inf"))
    best, sums = tl.max(tops), tl.load(masses + draw * PIECES + pieces, pieces < PIECES, other=0)
    log_mass = tl.log(tl.sum(sums * tl.exp((tops - best) * scale)))
    chosen = tl.maximum(tl.load(drawn + draw), 0)
    tl.store(report, (tl.load(line + chosen) - best) * scale - log_mass)
    tl.store(report + 1, chosen)
    best_taken, taken = best, chosen * 0 - 1
    for rank in range(1, 1 + tl.load(own + records.TOP_LOGPROBS)):
        top, piece = tl.max(tops, 0, return_indices=True)
        tokens = piece * PIECE + tl.arange(0, PIECE)
        scores = _kept(tl.load(line + tokens, tokens < VOCAB, other=-float("inf")), peak, widest)
        # Equal logits are taken in the order of their ids.
        taken = tl.where(top < best_taken, -1, taken)
        token = tl.min(tl.where((scores == top) & (tokens > taken), tokens, VOCAB))
        left = (scores < top) | ((scores == top) & (tokens > token))
        tops = tl.where(pieces == piece, tl.max(tl.where(left, scores, -float("inf"))), tops)
        best_taken, taken = top, token
        tl.store(report + 2 * rank, (top - best) * scale - log_mass)
        tl.store(report + 2 * rank + 1, token)


@triton.jit
def _as_asked(
    extras: tl.tensor, logits: tl.tensor, processed: tl.tensor, cutoffs: tl.tensor, draws: tl.tensor
) -> tl.tensor:
    """Which logits the draw reports, their factor, and its cutoff."""
    draw, is_processed = tl.program_id(1), extras & records.PROCESSED != 0
    is_cut = is_processed & (extras & records.FILTERS != 0)
    scale = records.load_float(draws + draw * records.DRAW_FIELDS + records.SCALE)
    peak = tl.load(cutoffs + 2 * draw, is_cut, other=0)
    widest = tl.load(cutoffs + 2 * draw + 1, is_cut, other=float("inf"))
    source = logits
    if is_processed:
        source = processed
    return source, tl.where(is_processed & (scale > 0), scale, 1.0), peak, widest


@triton.jit
def _kept(scores: tl.tensor, peak: tl.tensor, widest: tl.tensor) -> tl.tensor:
    return tl.where(peak - scores > widest, -float("inf"), scores)


@triton.jit
def _own_settings(draws: tl.tensor, settings: tl.tensor) -> tl.tensor:
    row = tl.load(draws + tl.program_id(1) * records.DRAW_FIELDS + records.TABLE_ROW)
    return settings + row * records.SETTINGS_FIELDS
