"""`logit_bias`, `min_tokens` and the three penalties. The twin is in backends/plain.

Programs share out a row's history, and count its tokens with integer atomics. Then they walk it
again, and whoever takes a token's count changes its logit. So only zeroing the counts costs as much
as the vocabulary, the grid is fixed for a graph, and the order of the adds cannot matter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.wire.plan import MAX_LOGIT_BIASES, MAX_STOP_IDS
from headrace.worker.kernels.sampling import records
from headrace.worker.kernels.sampling.records import load_float

_PROGRAMS = 8  # that share one draw's history
_TOKENS = tl.constexpr(512)  # that a program takes at once
_BIASES = tl.constexpr(MAX_LOGIT_BIASES // _PROGRAMS)  # that a program adds
_MAX_STOP_IDS = tl.constexpr(MAX_STOP_IDS)


def penalize(logits: Tensor, draws: Tensor, settings: Tensor, table: Tensor) -> None:
    # Twice the times that a token was generated, plus 1 if it is in the prompt.
    counts = torch.zeros_like(logits, dtype=torch.int32)
    for applies in (False, True):
        shape = applies, logits.shape[1], table.shape[1]
        penalties_walk[_PROGRAMS, len(logits)](logits, counts, draws, settings, table, *shape)


@triton.jit
def penalties_walk(
    logits: tl.tensor,
    counts: tl.tensor,
    draws: tl.tensor,
    settings: tl.tensor,
    table: tl.tensor,
    APPLIES: tl.constexpr,
    VOCAB: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
) -> None:
    program, line = tl.program_id(0), tl.program_id(1).to(tl.int64) * VOCAB
    draw = draws + tl.program_id(1) * records.DRAW_FIELDS
    row, length = tl.load(draw + records.TABLE_ROW), tl.load(draw + records.NEXT_POSITION)
    own = settings + row * records.SETTINGS_FIELDS
    if tl.load(own + records.EXTRAS) & records.PENALTIES == 0:
        return
    if not APPLIES:
        entries = program * _BIASES + tl.arange(0, _BIASES)
        listed = entries < tl.load(own + records.BIAS_COUNT)
        biased = logits + line + tl.load(own + records.BIASED_IDS + entries, listed, other=0)
        # It is atomic so that another program's ban of the same token holds, before it or after.
        tl.atomic_add(biased, load_float(own + records.BIASES + entries), listed, sem="relaxed")
        stops = tl.arange(0, _MAX_STOP_IDS)
        banned = stops < tl.load(own + records.STOP_COUNT)
        banned &= length < tl.load(own + records.BANNED_UNTIL)
        tl.store(logits + line + tl.load(own + records.STOP_IDS + stops), -float("inf"), banned)
    for first in range(program * _TOKENS, length, tl.num_programs(0) * _TOKENS):
        positions = first + tl.arange(0, _TOKENS)
        said = positions < length
        cells = line + tl.load(table + row.to(tl.int64) * TABLE_WIDTH + positions, said, other=0)
        if APPLIES:
            count = tl.atomic_xchg(counts + cells, tl.zeros_like(positions), said, sem="relaxed")
            taken = said & (count > 0)
            seen = tl.load(logits + cells, taken, other=0)
            repetition = load_float(own + records.REPETITION)
            changed = tl.where(seen > 0, seen / repetition, seen * repetition)
            by_frequency = load_float(own + records.FREQUENCY) * (count >> 1)
            changed -= by_frequency + tl.where(count > 1, load_float(own + records.PRESENCE), 0.0)
            changed = tl.clamp(changed, -records.LARGEST, records.LARGEST)
            tl.store(logits + cells, changed, taken & (tl.abs(seen) < float("inf")))
        else:
            generated = positions >= tl.load(own + records.PROMPT_LEN)
            ones = tl.zeros_like(positions) + 1
            tl.atomic_add(counts + cells, 2 * ones, said & generated, sem="relaxed")
            tl.atomic_or(counts + cells, ones, said & ~generated, sem="relaxed")
