"""Applies grammars' token masks. The twin is in backends/plain.

A word of a mask covers 32 logits. They are not touched if it allows all, and not read if it allows
none. Otherwise all 32 are written again, since whole vectors are faster to store than single ones.
"""

import triton
import triton.language as tl
from torch import Tensor

_TOKENS = tl.constexpr(4096)  # of one draw, for one program


def mask_tokens(logits: Tensor, masks: Tensor, mask_of_draw: Tensor) -> None:
    draws, vocab = logits.shape
    grid = triton.cdiv(vocab, _TOKENS.value), draws
    masks_apply[grid](logits, masks, mask_of_draw, vocab, masks.shape[1])


@triton.jit
def masks_apply(
    logits: tl.tensor,
    masks: tl.tensor,
    mask_of_draw: tl.tensor,
    VOCAB: tl.constexpr,
    WORDS: tl.constexpr,
) -> None:
    draw = tl.program_id(1)
    mask = tl.load(mask_of_draw + draw)
    if mask < 0:
        return
    tokens = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)
    words = tl.load(masks + mask * WORDS + tokens // 32, tokens < VOCAB, other=-1)
    cells, changes = logits + draw.to(tl.int64) * VOCAB + tokens, (tokens < VOCAB) & (words != -1)
    scores = tl.load(cells, changes & (words != 0), other=-float("inf"))
    allowed = ((words >> (tokens & 31)) & 1) != 0
    tl.store(cells, tl.where(allowed, scores, -float("inf")), changes)
