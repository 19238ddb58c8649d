"""An MTP head's input in one launch instead of four. The twin is in speculation/mtp.py."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.worker.model.weights import Norm


def join(embedded: Tensor, states: Tensor, norms: list[Norm]) -> Tensor:
    """Both are contiguous. The first norm is the embeddings', and the other two the states'."""
    tokens, size = states.shape
    out = states.new_empty(tokens, 2 * size)
    weights, epsilons = [each.weight for each in norms], [each.eps for each in norms]
    join_kernel[(tokens,)](embedded, states, out, *weights, *epsilons, size)
    return out


@triton.jit
def join_kernel(
    embedded: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    embedded_norm: tl.tensor,
    final_norm: tl.tensor,
    states_norm: tl.tensor,
    EMBEDDED_EPS: tl.constexpr,
    FINAL_EPS: tl.constexpr,
    STATES_EPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    first, columns = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, next_power_of_2(SIZE))
    inside = columns < SIZE
    left = tl.load(embedded + first + columns, inside, other=0)
    right = tl.load(states + first + columns, inside, other=0)
    left = _normed(left, embedded_norm + columns, inside, EMBEDDED_EPS, SIZE)
    right = _normed(right, final_norm + columns, inside, FINAL_EPS, SIZE)
    right = _normed(right, states_norm + columns, inside, STATES_EPS, SIZE)
    tl.store(out + 2 * first + columns, left, inside)
    tl.store(out + 2 * first + SIZE + columns, right, inside)


@triton.jit
def _normed(
    x: tl.tensor, weights: tl.tensor, inside: tl.tensor, EPS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    vector = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(vector * vector) / SIZE + EPS)
    return (vector * scale * tl.load(weights, inside, other=0).to(tl.float32)).to(x.dtype)
