"""The loop that the Triton attention kernels share: many queries over one head's paged history."""

import triton
import triton.language as tl

from headrace.worker.kernels.fp8 import widen

_NOTHING = tl.constexpr(-1e30)


@triton.jit
def walk(
    queries: tl.tensor,
    positions: tl.tensor,
    history: tl.tensor,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    KEYS: tl.constexpr,
) -> tl.tensor:
    """Each query's mean of the values up to its position, and the log2 of their weight.

    Features beyond DIM are padding.
    """
    head_kv, blocks, start, end = history  # head_kv points to the head's keys in block 0
    features = tl.arange(0, queries.shape[1])[None, :]
    best = tl.full([queries.shape[0]], _NOTHING, tl.float32)
    mass = tl.zeros_like(best)
    weighted = tl.zeros(queries.shape, tl.float32)
    for first in range(start, end, KEYS):
        token = first + tl.arange(0, KEYS)
        held = tl.minimum(token, end - 1)
        block = tl.load(blocks + held // BLOCK_SIZE).to(tl.int64)
        slot = block * (2 * KV_HEADS * BLOCK_SIZE) + held % BLOCK_SIZE
        cells = head_kv + slot[:, None] * DIM + features
        keys = widen(load_heads(cells, features, DIM), queries.dtype)
        seen = token[None, :] <= positions
        if WINDOW:
            seen &= token[None, :] > positions - WINDOW
        scores = tl.where(seen, tl.dot(queries, tl.trans(keys)) * SCALE, _NOTHING)
        top = tl.maximum(best, tl.max(scores, 1))
        keep, weights = tl.exp2(best - top), tl.exp2(scores - top[:, None])
        cells += KV_HEADS * BLOCK_SIZE * DIM
        values = widen(load_heads(cells, features, DIM), queries.dtype)
        weighted = tl.dot(weights.to(values.dtype), values, weighted * keep[:, None])
        best, mass = top, mass * keep + tl.sum(weights, 1)
    return weighted / mass[:, None], best + tl.log2(mass)


@triton.jit
def load_heads(cells: tl.tensor, features: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(cells) if features.shape[1] == DIM else tl.load(cells, features < DIM, other=0)
