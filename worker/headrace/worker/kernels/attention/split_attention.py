"""Prompt attention that also cuts along the keys (split-KV), so that a small chunk fills the card.

Every step has the same two launches, whatever it splits, so one graph serves every history.
"""

import math
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.batch import Batch, Ints
from headrace.worker.kernels.attention.chunk_attention import (
    chunk_kernel,
    keys_in_tile,
    pool_boxes,
    queries_in_item,
)
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.work import (
    CHUNK_ITEM_FIELDS,
    ChunkItem,
    chunk_items,
    chunk_words,
    chunk_work,
)
from headrace.worker.kernels.runtime.nvrtc import Kernel

_ITEM_FIELDS = CHUNK_ITEM_FIELDS + 1
_SPLIT_FIELDS = 4
# An item has at most 128 queries, so each sees a key of so long a piece, also through a window.
_LEAST_KEYS = 256
_MOST_WAVES = 6  # with fewer, some sizes of chunk have no cut that fills the card
# Estimates, in the time of a key: to begin and end an item, and to write and merge its partials.
_ITEM_KEYS, _PARTIAL_KEYS = 128, 256
_ALIKE = 15 / 16  # of the longest item
_MERGE_THREADS, _MERGE_BLOCKS_PER_SM = 256, 4


class SplitAttention:
    @staticmethod
    def can_gain(heads: Heads) -> bool:
        return not heads.spec.window or heads.spec.window > 2 * _LEAST_KEYS

    def __init__(self, heads: Heads) -> None:
        self._heads, self._queries, spec = heads, queries_in_item(heads), heads.spec
        pieces = _most_pieces(spec.kv_heads, heads.sm_count)
        partials = 4 * ceil_div(pieces * self._queries, 4)  # the means begin at 16 bytes
        self._tile = keys_in_tile(heads)
        name = "split_attention"
        self._kernel = chunk_kernel(
            heads, name, self._tile, SPLIT_KV=1, ITEM_FIELDS=_ITEM_FIELDS, PARTIALS=partials
        )
        defines = {
            **heads.defines,
            "PARTIALS": partials,
            "QUERIES": self._queries,
            "SPLIT_FIELDS": _SPLIT_FIELDS,
            "THREADS": _MERGE_THREADS,
        }
        name = "merge_pieces"
        self._merge = Kernel(f"{name}.cu", name, defines, _MERGE_THREADS, 0, heads.target)

        words = chunk_words(heads.limits, self._queries, pieces, _ITEM_FIELDS)
        self._work = torch.zeros(words, dtype=torch.int32, device=heads.device.torch)
        self._splits = self._work.new_zeros(1 + pieces * _SPLIT_FIELDS)
        floats = partials * spec.heads * (1 + spec.head_dim)  # the log masses, and then the means
        self._partials = self._work.new_zeros(floats, dtype=torch.float32)

    def plan(self, batch: Batch, runs: slice) -> None:
        heads, tile = self._heads, self._tile
        whole, tables = chunk_items(batch, runs, self._queries, heads.spec.window)
        tiles = [ceil_div(end - start, tile) for _, start, end, *_ in whole]
        cuts = count_pieces(tiles, tile, heads.spec.kv_heads, heads.sm_count)
        items: list[ChunkItem] = []
        splits, partial = [], 0
        for (at, start, end, first, count, _), size, pieces in zip(whole, tiles, cuts, strict=True):
            if pieces == 1:
                items.append((at, start, end, first, count, -1, end))
                continue
            splits.append((first, count, partial, pieces))
            for piece in range(pieces):
                low, high = (start + size * n // pieces * tile for n in (piece, piece + 1))
                items.append((at, low, min(high, end), first, count, partial, end))
                partial += count
        # Pieces of like length go by their keys, so that a wave's blocks share those in L2.
        items.sort(key=lambda item: item[:2])
        alike = _ALIKE * max(end - start for _, start, end, *_ in items) if splits else math.inf
        heads.device.upload(self._work, chunk_work(items, tables, alike))
        heads.device.upload(self._splits, np.array([len(splits), *chain(*splits)], np.int32))

    def attend(self, qkv: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        """Q is already rotated, and K and V are stored."""
        sm_count, boxes = self._heads.sm_count, pool_boxes(self._heads, kv)
        self._kernel.launch(sm_count, self._work, qkv, kv, out, self._partials, sinks, boxes)
        self._merge.launch(_MERGE_BLOCKS_PER_SM * sm_count, self._splits, self._partials, out)


def count_pieces(item_tiles: list[int], tile: int, kv_heads: int, sm_count: int) -> list[int]:
    """For each item. Of the cuts that nearly fill one wave or a few, this is the fastest."""
    if (longest := max(item_tiles, default=0)) * tile <= _LEAST_KEYS + _PARTIAL_KEYS:
        return [1] * len(item_tiles)  # no piece would end sooner
    tiles = np.array(item_tiles, np.int32)
    keys = tiles * tile
    per_wave = longest * sm_count / (kv_heads * sum(item_tiles))  # pieces of the longest item
    tried = {int(per_wave * (1 + wave)) + more for wave in range(_MOST_WAVES) for more in (0, 1)}
    most = np.maximum(keys // _LEAST_KEYS, 1)
    cuts = (np.minimum(-(-tiles * n // longest), most) for n in sorted(tried - {0} | {1}))
    fitting = (each for each in cuts if each[each > 1].sum() <= _most_pieces(kv_heads, sm_count))
    best: list[int] = min(fitting, key=lambda cut: _time(keys, cut, kv_heads, sm_count)).tolist()
    return best


def _most_pieces(kv_heads: int, sm_count: int) -> int:
    return _MOST_WAVES * sm_count // kv_heads


def _time(keys: Ints, pieces: Ints, kv_heads: int, sm_count: int) -> float:
    """That of the busiest block, in keys. As in chunks.cuh, the items go to and fro."""
    times = keys / pieces + _ITEM_KEYS + _PARTIAL_KEYS * (pieces > 1)
    times = np.sort(times.repeat(pieces * kv_heads))[::-1]
    waves = np.zeros((ceil_div(len(times), 2 * sm_count), 2, sm_count))
    waves.flat[: len(times)] = times
    return float((waves[:, 0] + waves[:, 1, ::-1]).sum(axis=0).max())
