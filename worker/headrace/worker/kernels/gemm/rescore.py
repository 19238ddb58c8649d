"""Makes the largest logits of a rounded head exact. The twin is in backends/plain/ops.py.

A program takes a few adjacent classes of one token's logits, which lie together in memory. It finds
each one's largest, and multiplies by those rows of the exact head. So nothing needs sorting.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.worker.model.weights import RESCORED, Norm, RoundedHead

_CLASSES, _AT_ONCE, _COLUMNS = map(tl.constexpr, (RESCORED, 8, 1024))


def rescore(logits: Tensor, x: Tensor, norm: Norm, head: RoundedHead) -> Tensor:
    """In place."""
    tokens, vocab = logits.shape
    options = norm.eps, head.scale, head.cap, vocab, x.shape[1]
    launch = rescore_kernel[RESCORED // _AT_ONCE.value, tokens]
    launch(logits, x, norm.weight, head.exact, *options, num_warps=8)
    return logits


@triton.jit
def rescore_kernel(
    logits: tl.tensor,
    x: tl.tensor,
    norm: tl.tensor,
    exact: tl.tensor,
    EPS: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    VOCAB: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    token = tl.program_id(1).to(tl.int64)
    classes = tl.program_id(0) * _AT_ONCE + tl.arange(0, _AT_ONCE)
    ranks = tl.arange(0, next_power_of_2((VOCAB + _CLASSES - 1) // _CLASSES))
    ids = ranks[:, None] * _CLASSES + classes[None, :]
    own = logits + token * VOCAB
    best = tl.argmax(tl.load(own + ids, ids < VOCAB, other=-float("inf")), 0) * _CLASSES + classes
    present = best < VOCAB

    sums, squares = tl.zeros((_AT_ONCE, _COLUMNS), tl.float32), tl.zeros((_COLUMNS,), tl.float32)
    for first in tl.static_range(0, SIZE, _COLUMNS):
        columns = first + tl.arange(0, _COLUMNS)
        inside = columns < SIZE
        vector = tl.load(x + token * SIZE + columns, inside, other=0).to(tl.float32)
        weighed = vector * tl.load(norm + columns, inside, other=0).to(tl.float32)
        cells = exact + best[:, None].to(tl.int64) * SIZE + columns[None, :]
        rows = tl.load(cells, present[:, None] & inside[None, :], other=0).to(tl.float32)
        sums += rows * weighed[None, :]
        squares += vector * vector
    values = tl.sum(sums, 1) * tl.rsqrt(tl.sum(squares) / SIZE + EPS) * SCALE
    if CAP != 0:
        values = CAP * (2 * tl.sigmoid(2 / CAP * values) - 1)  # tanh
    tl.store(own + best, values, present)
