"""Sampling in plain PyTorch. Logits are float32 [draws, vocabulary]; base/draws.py has the records.

A draw is Gumbel-max: add noise to the scaled logits and take the largest. The noise is a hash of
seed, position and token, so a request's tokens do not depend on its neighbours in the batch.
"""

import math

import torch
from torch import Tensor

from headrace.wire.plan import NO_TOKEN, NOT_FINITE
from headrace.worker.base import draws as fields

_WORD = 0xFFFFFFFF


def mask_tokens(logits: Tensor, masks: Tensor, mask_of_draw: Tensor) -> None:
    """`masks` is int32 [masks, words], with a bit set for each token that is allowed.

    A draw whose mask's index is negative has none.
    """
    bits = torch.arange(32, dtype=torch.int32, device=logits.device)
    for scores, mask in zip(logits, mask_of_draw.tolist(), strict=True):
        if mask >= 0:
            allowed = (masks[mask, :, None] >> bits & 1).flatten()[: len(scores)]
            scores.masked_fill_(allowed == 0, -math.inf)


def penalize(logits: Tensor, draws: Tensor, settings: Tensor, table: Tensor) -> None:
    """Adds each row's biases, and then penalizes what it has said.

    The token table is the only state, so drafts need no undoing.
    """
    for scores, draw in zip(logits, draws.tolist(), strict=True):
        row, length = draw[fields.TABLE_ROW], draw[fields.NEXT_POSITION]
        own, floats = settings[row].tolist(), settings[row].view(torch.float32)
        if not own[fields.EXTRAS] & fields.PENALTIES:
            continue
        biases = own[fields.BIAS_COUNT]
        scores[own[fields.BIASED_IDS :][:biases]] += floats[fields.BIASES :][:biases]
        said, repetition = table[row, :length].long(), floats[fields.REPETITION]
        generated = said[own[fields.PROMPT_LEN] :]
        seen, counts = scores[said], generated.bincount(minlength=len(scores))[said]
        changed = torch.where(seen > 0, seen / repetition, seen * repetition)
        changed -= floats[fields.FREQUENCY] * counts + floats[fields.PRESENCE] * (counts > 0)
        scores[said] = changed.clamp(-fields.LARGEST, fields.LARGEST).where(seen.isfinite(), seen)
        if length < own[fields.BANNED_UNTIL]:
            scores[own[fields.STOP_IDS :][: own[fields.STOP_COUNT]]] = -math.inf


def logprobs(
    logits: Tensor,
    draws: Tensor,
    settings: Tensor,
    drawn: Tensor,
    out: Tensor,
    scores: Tensor | None = None,
    cutoffs: Tensor | None = None,
) -> None:
    """`out` is float32 [draws, 1 + most, 2]: each token's logprob and id, the drawn token's first.

    A draw gets only as many of the likeliest tokens as its row asks for. Processed logprobs are of
    the `scores` that were drawn from, within the draw's `cutoffs`. Ids with -inf mean nothing.
    """
    for index, own in enumerate(settings[draws[:, fields.TABLE_ROW]].tolist()):
        if own[fields.EXTRAS] & fields.LOGPROBS:
            line = logits[index]
            if own[fields.EXTRAS] & fields.PROCESSED:
                assert scores is not None
                line = _processed(scores[index], draws[index], cutoffs, index)
            likeliest = line.topk(own[fields.TOP_LOGPROBS]).indices
            ids = torch.cat([drawn[index, None].clamp(min=0), likeliest])
            out[index, : len(ids)] = torch.stack([line.log_softmax(0)[ids], ids], dim=1)


def _processed(scores: Tensor, draw: Tensor, cutoffs: Tensor | None, index: int) -> Tensor:
    """A greedy draw counts as one at temperature 1."""
    gaps = scores.max() - scores
    if cutoffs is not None:
        gaps = gaps.masked_fill(gaps > cutoffs[index, 1], math.inf)
    return -gaps * (float(draw.view(torch.float32)[fields.SCALE]) or 1)


def draw_tokens(
    logits: Tensor, draws: Tensor, filtered: bool, table: Tensor, out: Tensor
) -> Tensor | None:
    """Draws into `out` and into the token table.

    If `filtered`, it returns the cutoffs, [draws, 2]: the best logit, and the widest gap below it.

    If a row has NaN or +inf, `out` gets NOT_FINITE, and if it has only -inf, NO_TOKEN. The table
    then gets token 0.
    """
    scale = draws.view(torch.float32)[:, fields.SCALE, None]
    scores, cutoffs = logits, None
    if scale.any():
        scores = torch.where(scale > 0, logits * scale + _noise(draws, logits.shape[1]), logits)
    best = logits.amax(dim=1)
    if filtered:
        widest = _widest_gap(gaps := best[:, None] - logits, draws)
        scores = scores.masked_fill(gaps > widest, -math.inf)
        cutoffs = torch.cat([best[:, None], widest], dim=1)
    failures = torch.where(best == -math.inf, NO_TOKEN, NOT_FINITE)
    out.copy_(scores.argmax(dim=1).where(best.isfinite(), failures))
    table[draws[:, fields.TABLE_ROW], draws[:, fields.NEXT_POSITION]] = out.clamp(min=0)
    return cutoffs


def _widest_gap(gaps: Tensor, draws: Tensor) -> Tensor:
    """How far below the best logit a token may be, after top-k, then top-p, and min-p."""
    floats = draws.view(torch.float32)
    top_k, top_p = draws[:, fields.TOP_K, None].long(), floats[:, fields.TOP_P, None]
    ascending = gaps.sort(dim=1).values
    widest = ascending.gather(1, (top_k - 1) % gaps.shape[1])
    weights = (-ascending * floats[:, fields.SCALE, None]).exp().masked_fill(ascending > widest, 0)
    mass = weights.double().cumsum(dim=1)
    nucleus = ascending.gather(1, (mass < top_p * mass[:, -1:]).sum(dim=1, keepdim=True))
    return torch.where(top_p < 1, nucleus, widest).minimum(floats[:, fields.MAX_GAP, None])


def _noise(draws: Tensor, vocab_size: int) -> Tensor:
    words = draws.long()[:, :, None] & _WORD
    first = _scramble(words[:, fields.SEED_LOW] ^ _scramble(words[:, fields.NEXT_POSITION]))
    second = _scramble(words[:, fields.SEED_HIGH] + first)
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
