"""Paged attention in Triton, for any card, where FlashInfer has no module: heads above 256, and
soft caps. Also the sinks, which join any kernel's result by its log-sum-exp.

A program takes an item (work.py) for one KV head, with the GQA group's heads as rows. When there
are few items, each is cut into parts (split-KV), and a second kernel merges their partials.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.worker.base.batch import Batch
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.work import CHUNK_ITEM_FIELDS, chunk_words, plan_chunks
from headrace.worker.kernels.runtime.fp8 import as_bytes, widen

LARGEST_HEAD = 512
# Takes rotated Q, K and V as [tokens, all their heads, dim], a layer's pool, its sinks, the output.
Planned = Callable[[Tensor, Tensor, Tensor | None, Tensor], None]

_ITEM_FIELDS = tl.constexpr(CHUNK_ITEM_FIELDS)
_LOG2_E = tl.constexpr(math.log2(math.e))
_NOTHING = tl.constexpr(-1e30)
_MOST_PARTS = 32
_TILE_CELLS = 8192  # of keys, so that Ada's 99 KiB of shared memory are enough


class TritonAttention:
    """Holds one plan at a time."""

    reads_unwritten_slots = False

    def __init__(self, heads: Heads, decodes: bool) -> None:
        self._heads, self._decodes = heads, decodes
        self._keys = min(64, _TILE_CELLS // next_power_of_2(heads.spec.head_dim))
        self._rows = max(16 if decodes else 2 * self._keys, next_power_of_2(heads.group))
        self._most_queries = 1 if decodes else self._rows // heads.group
        words = chunk_words(heads.limits, self._most_queries)
        self._work = torch.zeros(words, dtype=torch.int32, device=heads.device.torch)

    def plan(self, batch: Batch, runs: slice) -> list[Planned]:
        if runs.start == runs.stop:
            return []
        heads, tokens = self._heads, int(batch.counts[runs].sum())
        work = plan_chunks(batch, runs, self._most_queries, heads.spec.window)
        heads.device.upload(self._work, work)
        # A graph keeps its grid, so that follows from its tokens alone.
        most_items = min(tokens, tokens // self._most_queries + heads.limits.max_running + 1)
        items = most_items if batch.graphed else int(work[0])
        spare = 2 * heads.sm_count // (items * heads.spec.kv_heads)
        parts = min(max(spare, 1), _MOST_PARTS) if self._decodes else 1
        return [partial(self._attend, items, parts, slice(runs.start, runs.start + tokens))]

    def _attend(
        self,
        items: int,
        parts: int,
        tokens: slice,
        qkv: Tensor,
        kv: Tensor,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        spec, out = self._heads.spec, out[tokens]
        shape = parts, *out.shape
        means = out.new_empty(shape, dtype=torch.float32) if self._decodes else out
        log_masses = out.new_empty(shape[:-1], dtype=torch.float32)
        attention_kernel[(items, spec.kv_heads, parts)](
            *(self._work, qkv, as_bytes(kv), means, log_masses, tokens.start, len(out)),
            *(spec.kv_heads, self._heads.group, qkv.shape[1], spec.head_dim, kv.shape[3]),
            *(spec.scale, spec.cap, spec.window, self._rows, self._keys),
            num_warps=4 if self._decodes else 8,
            num_stages=2,
        )
        if self._decodes or sinks is not None:
            merge(means, log_masses, sinks, out)


def merge(means: Tensor, log_masses: Tensor, sinks: Tensor | None, out: Tensor) -> None:
    """Joins partials, [parts, tokens, heads, dim], and sinks. One partial may be `out` itself.

    `log_masses` are to the base 2.
    """
    tokens, heads, dim = out.shape
    rows = max(1, 2048 // next_power_of_2(dim))
    grid, parts = (tokens, triton.cdiv(heads, rows)), means.numel() // out.numel()
    merge_kernel[grid](means, log_masses, sinks, out, parts, heads, dim, rows)


@triton.jit(do_not_specialize=["first_token", "tokens"])
def attention_kernel(
    work: tl.tensor,
    qkv: tl.tensor,
    kv: tl.tensor,
    means: tl.tensor,
    log_masses: tl.tensor,
    first_token: tl.tensor,
    tokens: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VECTORS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    index, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    items = tl.load(work)
    if index >= items:
        return
    item = work + 1 + index * _ITEM_FIELDS
    blocks = work + 1 + items * _ITEM_FIELDS + tl.load(item)
    start, end, count = tl.load(item + 1), tl.load(item + 2), tl.load(item + 4)

    rows, features = tl.arange(0, ROWS), tl.arange(0, next_power_of_2(DIM))[None, :]
    query, head = rows // GROUP, kv_head * GROUP + rows % GROUP
    token, positions = (tl.load(item + 3) + query).to(tl.int64), end - count + query
    present = (query < count)[:, None] & (features < DIM)
    queries = qkv + (token * VECTORS + head)[:, None] * DIM
    q = tl.load(queries + features, present, other=0)

    best, mass = tl.full((ROWS,), _NOTHING, tl.float32), tl.zeros((ROWS,), tl.float32)
    weighted = tl.zeros(q.shape, tl.float32)
    for first in range(start + part * KEYS, end, tl.num_programs(2) * KEYS):
        at = first + tl.arange(0, KEYS)
        block = tl.load(blocks + at // BLOCK_SIZE, at < end, other=0).to(tl.int64)
        slot = (block * 2 * KV_HEADS + kv_head) * BLOCK_SIZE + at % BLOCK_SIZE
        cells, written = kv + slot[:, None] * DIM + features, (at < end)[:, None] & (features < DIM)
        keys = widen(tl.load(cells, written, other=0), q.dtype)
        scores = tl.dot(q, keys.T) * SCALE
        if CAP != 0:
            scores = CAP - 2 * CAP / (tl.exp(scores * (2 / CAP)) + 1)  # CAP * tanh(scores / CAP)
        ages = positions[:, None] - at[None, :]
        seen = ages >= 0
        if WINDOW is not None:
            seen &= ages < WINDOW
        scores = tl.where(seen, scores * _LOG2_E, -float("inf"))
        top = tl.maximum(best, tl.max(scores, 1))
        keep, weights = tl.exp2(best - top), tl.exp2(scores - top[:, None])
        best, mass = top, mass * keep + tl.sum(weights, 1)
        values = widen(tl.load(cells + KV_HEADS * BLOCK_SIZE * DIM, written, other=0), q.dtype)
        weighted = tl.dot(weights.to(q.dtype), values, weighted * keep[:, None])

    mass = tl.where(mass == 0, 1, mass)  # a part may have seen no key
    result = (part * tokens + token - first_token) * KV_HEADS * GROUP + head
    tl.store(means + result[:, None] * DIM + features, weighted / mass[:, None], present)
    tl.store(log_masses + result, best + tl.log2(mass), query < count)


@triton.jit(do_not_specialize=["parts"])
def merge_kernel(
    means: tl.tensor,
    log_masses: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    features = tl.arange(0, next_power_of_2(DIM))[None, :]
    row, present = tl.program_id(0).to(tl.int64) * HEADS + head, (head < HEADS) & (features < DIM)
    if sinks is None:
        best = tl.full((ROWS, 1), _NOTHING, tl.float32)
    else:
        best = tl.load(sinks + head, head < HEADS, other=0).to(tl.float32) * _LOG2_E
    mass, weighted = tl.full((ROWS, 1), 1, tl.float32), tl.zeros(present.shape, tl.float32)
    for part in range(parts):
        at = row + part * tl.num_programs(0) * HEADS
        log_mass = tl.load(log_masses + at, head < HEADS, other=0)
        mean = tl.load(means + at * DIM + features, present).to(tl.float32)
        top = tl.maximum(best, log_mass)
        keep, take = tl.exp2(best - top), tl.exp2(log_mass - top)
        best, mass, weighted = top, mass * keep + take, weighted * keep + mean * take
    tl.store(out + row * DIM + features, weighted / mass, present)
