"""Specializes invariant_attention.cu, and shares a step's histories out among its blocks."""

import numpy as np
import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.batch import Batch, Ints, Kind, expand, offsets
from headrace.worker.kernels.attention.chunk_attention import (
    WARPGROUPS,
    chunk_kernel,
    queries_in_item,
)
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.work import CHUNK_ITEM_FIELDS, CHUNK_TILE, chunk_words

LARGEST_HEAD = 128
# This decides the bits. With 8 KV heads, one history of 8,192 tokens gives each SM a segment.
_SEGMENT = 512
_MOST_PARTIALS = 4096  # each is of one token over one segment; histories beyond them stay whole
_SHARE_FIELDS = CHUNK_ITEM_FIELDS + 3


class InvariantAttention:
    def __init__(self, heads: Heads, segment: int = _SEGMENT) -> None:
        assert not heads.target.contracts
        self._heads, self._segment, spec, limits = heads, segment, heads.spec, heads.limits
        self._most_queries, name = queries_in_item(heads), "invariant_attention"
        variant = {"PAIRED": 1, "BY_TMA": 0, "SHARE_FIELDS": _SHARE_FIELDS, "SEGMENT": segment}
        self._kernel = chunk_kernel(heads, name, CHUNK_TILE, f"{name}.cu", **variant)

        segments = ceil_div(limits.max_model_len, segment)
        partials = min(_MOST_PARTIALS, limits.max_batch_tokens * segments)
        words = chunk_words(limits, self._most_queries, partials, _SHARE_FIELDS)
        self._work = torch.zeros(words, dtype=torch.int32, device=heads.device.torch)
        self._tickets = self._work.new_zeros(partials, spec.kv_heads, 4 * WARPGROUPS)
        self._sums = heads.rope.new_zeros(partials, spec.heads, spec.head_dim)
        self._states = heads.rope.new_zeros(partials, spec.heads, 2)

    def prepare(self, batch: Batch) -> None:
        self._heads.device.upload(self._work, self._plan(batch))

    def attend(
        self, qkv: Tensor, places: Tensor, kv: Tensor, sinks: Tensor | None, out: Tensor
    ) -> None:
        """Q is already rotated, and K and V are stored."""
        partials = self._sums, self._states, self._tickets
        self._kernel.launch(
            self._heads.sm_count, self._work, places, qkv, kv, sinks, *partials, out
        )

    def _plan(self, batch: Batch) -> Ints:
        # A row's drafts read their history together, as one run.
        runs = slice(batch.width - 1, None, batch.width)
        tokens, most = batch.counts[runs] * batch.width, self._most_queries
        run, index = expand((tokens + most - 1) // most)
        behind = tokens[run] - index * most  # the run's tokens from this item's first on
        counts = np.minimum(behind, most)
        lengths, firsts = batch.lengths[runs][run] - behind + counts, offsets(counts)[:-1]
        starts = np.zeros_like(lengths)
        if window := self._heads.spec.window:
            earliest = (batch.lengths - batch.slack)[runs][run] - behind
            starts = np.maximum(earliest + 1 - window, 0) // CHUNK_TILE * CHUNK_TILE
        places = firsts + counts - 1 if batch.kind is Kind.SPECULATIVE else np.full_like(firsts, -1)

        parts = self._count_parts(starts, lengths, counts)
        first_partials = np.where(parts > 1, offsets(parts * counts * (parts > 1))[:-1], -1)
        item, part = expand(parts)
        border = (starts[item] // self._segment + part) * self._segment
        start = np.maximum(starts[item], border)
        end = np.where(part == parts[item] - 1, lengths[item], border + self._segment)
        columns = batch.block_offsets[:-1][runs][run[item]], start, end, firsts[item], counts[item]
        table = np.stack([*columns, part, lengths[item], places[item], first_partials[item]], 1)
        table = table[np.argsort(start - end, kind="stable")]  # the longest first, for a short tail
        return np.concatenate([[len(table)], table.ravel(), batch.blocks], dtype=np.int32)

    def _count_parts(self, starts: Ints, lengths: Ints, counts: Ints) -> Ints:
        """Splits the histories that would leave much of the card waiting for one block.

        Partials cost more for a prompt's many queries, so those are split later.
        """
        heads, keys = self._heads, lengths - starts
        even_share = int(keys.sum(dtype=np.int64)) * heads.spec.kv_heads // heads.sm_count
        most_keys = np.where(2 * counts > self._most_queries, 2 * even_share, even_share // 2)
        is_long = keys > np.maximum(most_keys, 3 * self._segment // 2)
        segments = (lengths - 1) // self._segment - starts // self._segment + 1
        fits = np.cumsum(segments * counts * is_long) <= len(self._sums)
        return np.where(is_long & fits, segments, 1).astype(np.int32)
