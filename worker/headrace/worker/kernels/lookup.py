"""The search for n-grams. It reads a row only as far as that is filled.

The twin is in speculation/ngram.py.
"""

import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.base import batch

_ROW, _POSITION = map(tl.constexpr, (batch.ROW, batch.POSITION))
_AT_ONCE = tl.constexpr(2048)


def look_up(places: Tensor, table: Tensor, compared: int, found: Tensor) -> None:
    sizes = places.stride(0), table.shape[1], compared, found.shape[1]
    look_up_kernel[(len(places),)](places, table, found, *sizes, num_warps=8)


@triton.jit(do_not_specialize=["pitch"])
def look_up_kernel(
    places: tl.tensor,
    table: tl.tensor,
    found: tl.tensor,
    pitch: tl.tensor,
    LENGTH: tl.constexpr,
    COMPARED: tl.constexpr,
    FOUND: tl.constexpr,
) -> None:
    place = places + tl.program_id(0) * pitch
    tokens, last = table + tl.load(place + _ROW).to(tl.int64) * LENGTH, tl.load(place + _POSITION)
    best, first = tl.zeros([_AT_ONCE], tl.int32), 0
    while first < last:
        ends = first + tl.arange(0, _AT_ONCE)
        score = tl.zeros([_AT_ONCE], tl.int32)
        for age in tl.static_range(COMPARED):
            newest = tl.load(tokens + last - age, last >= age, other=-1)
            earlier = tl.load(tokens + ends - age, (ends >= age) & (ends < last), other=-1)
            score = 2 * score + (earlier == newest).to(tl.int32)
        best = tl.maximum(best, tl.where(ends < last, score * LENGTH + ends, 0))
        first += _AT_ONCE
    match, index = tl.max(best) % LENGTH, tl.arange(0, FOUND)
    followers = tl.load(tokens + match + 1 + index % tl.maximum(last - match, 1))
    tl.store(found + tl.program_id(0) * FOUND + index, followers)
