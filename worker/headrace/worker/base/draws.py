"""One draw as a record of 32-bit fields, and the plain PyTorch sampler that defines its meaning.

A draw is Gumbel-max: add noise to the scaled logits and take the largest. The noise is a hash of
seed, position and token, so a request's tokens do not depend on its neighbours in the batch.
"""

import math
import struct

import numpy as np
import torch
from torch import Tensor

from headrace.wire.plan import NOT_FINITE, Sampling
from headrace.worker.base.batch import Ints

# The token's index in the step, the row and position to fill, then how to draw.
INDEX, TABLE_ROW, NEXT_POSITION, TOP_K, SEED_LOW, SEED_HIGH = range(6)
# These are float32. SCALE is 1 / temperature, or 0 for greedy. MAX_GAP is min-p, as a distance
# below the best logit.
SCALE, TOP_P, MAX_GAP = range(6, 9)
DRAW_FIELDS = 12
WHERE_TO_DRAW, _HOW_TO_DRAW = struct.Struct("<iii"), struct.Struct("<iQfff12x")

_GREEDY_BELOW = 1e-5
_HOTTEST = 1e30
_WORD = 0xFFFFFFFF


def how_to_draw(sampling: Sampling) -> bytes:
    """The fields from TOP_K on."""
    if sampling.temperature < _GREEDY_BELOW:
        return _HOW_TO_DRAW.pack(0, 0, 0, 1, math.inf)
    temperature = min(sampling.temperature, _HOTTEST)
    max_gap = temperature * abs(math.log(sampling.min_p)) if sampling.min_p else math.inf
    return _HOW_TO_DRAW.pack(
        sampling.top_k, sampling.seed, 1 / temperature, sampling.top_p, max_gap
    )


def any_filters(draws: Ints) -> bool:
    floats = draws.view(np.float32)
    filters = (draws[:, TOP_K] > 0) | (floats[:, TOP_P] < 1) | (floats[:, MAX_GAP] < math.inf)
    return bool(filters.any())


def draw_tokens(logits: Tensor, draws: Tensor, filtered: bool, table: Tensor, out: Tensor) -> None:
    """Draws from float32 [draws, vocabulary], into `out` and into the token table.

    If a row's largest logit is not finite, `out` gets NOT_FINITE, and the table gets token 0.
    """
    scale = draws.view(torch.float32)[:, SCALE, None]
    scores = logits
    if scale.any():
        scores = torch.where(scale > 0, logits * scale + _noise(draws, logits.shape[1]), logits)
    if filtered:
        gaps = logits.amax(dim=1, keepdim=True) - logits
        scores = scores.masked_fill(gaps > _widest_gap(gaps, draws), -math.inf)
    out.copy_(scores.argmax(dim=1).where(logits.amax(dim=1).isfinite(), NOT_FINITE))
    table[draws[:, TABLE_ROW], draws[:, NEXT_POSITION]] = out.clamp(min=0)


def _widest_gap(gaps: Tensor, draws: Tensor) -> Tensor:
    """How far below the best logit a token may be, after top-k, then top-p, and min-p."""
    floats = draws.view(torch.float32)
    top_k, top_p = draws[:, TOP_K, None].long(), floats[:, TOP_P, None]
    ascending = gaps.sort(dim=1).values
    widest = ascending.gather(1, (top_k - 1) % gaps.shape[1])
    weights = (-ascending * floats[:, SCALE, None]).exp().masked_fill(ascending > widest, 0)
    mass = weights.double().cumsum(dim=1)
    nucleus = ascending.gather(1, (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True))
    return torch.where(top_p < 1, nucleus, widest).minimum(floats[:, MAX_GAP, None])


def _noise(draws: Tensor, vocab_size: int) -> Tensor:
    words = draws.long()[:, :, None] & _WORD
    first = _scramble(words[:, SEED_LOW] ^ _scramble(words[:, NEXT_POSITION]))
    second = _scramble(words[:, SEED_HIGH] + first)
    tokens = torch.arange(vocab_size, device=draws.device)
    bits = _scramble(_scramble(tokens ^ first) + second)
    # Small values decide the rare tokens' chances, and that is where floats are densest.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -(-(-uniform).log1p()).log()


def _scramble(word: Tensor) -> Tensor:
    """A 32-bit hash: two rounds of multiply and shift."""
    word = word & _WORD
    word = (word ^ word >> 16) * 0x21F0AAAD & _WORD
    word = (word ^ word >> 15) * 0x735A2D97 & _WORD
    return word ^ word >> 15
