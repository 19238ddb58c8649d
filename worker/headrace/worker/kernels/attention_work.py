"""Cuts a step's decoding runs into items of like size, for the attention kernels to take.

The work is one array: a header, the items of decode_attention.cu, the runs' block tables, and for
shared prefixes the items of prefix_attention.py and their readers.
"""

import numpy as np

from headrace.worker.batch import Batch, Ints, expand, offsets

ITEM_COUNT, PREFIX_ITEM_COUNT, PREFIX_ITEMS_AT, ITEMS_AT = range(4)
ITEM_FIELDS = 9
PREFIX_ITEM_FIELDS = 6  # blocks at, start, end, readers at, readers, part
_TILE = 16
_PREFIX_TILE = 64
_LEAST_PREFIX_TOKENS = 256


def plan_work(
    batch: Batch,
    items: int,
    least_tokens: int,
    prefix_items: int,
    most_readers: int,
    window: int | None,
) -> Ints:
    """At most `items` items and one more for each run; long runs are cut, into `least_tokens` or
    more. Likewise `prefix_items`, and one more for each `most_readers` runs that share a prefix.
    """
    lengths = batch.lengths[: batch.decodes] - batch.slack  # the kernel adds what is left of it
    starts, prefix_parts = np.zeros_like(lengths), np.zeros_like(lengths)
    if window:
        starts = np.maximum(lengths - window, 0) // _TILE * _TILE
    readerships = [
        (prefix.runs[first : first + most_readers], prefix.tokens)
        for prefix in batch.shared
        for first in range(0, len(prefix.runs), most_readers)
    ]
    if readerships:
        sizes = np.array([tokens for _, tokens in readerships], np.int32)
        cuts = _count_parts(sizes, prefix_items, _LEAST_PREFIX_TOKENS)
        for (runs, tokens), count in zip(readerships, cuts, strict=True):
            starts[runs], prefix_parts[runs] = tokens, count

    parts = _count_parts(lengths - starts, items, least_tokens)
    slots = parts + prefix_parts
    first_slots = offsets(slots)
    run, part = expand(parts)
    start, end = _cut(starts[run], lengths[run], part, parts[run], _TILE)
    blocks = batch.blocks[: batch.block_offsets[batch.decodes]]
    blocks_at = batch.block_offsets + ITEMS_AT + len(run) * ITEM_FIELDS
    columns = run, blocks_at[run], lengths[run], start, end, first_slots[run], slots[run]
    table = np.stack([*columns, part, parts[run]], axis=1)
    table = table[np.argsort(start - end, kind="stable")]  # the longest first, for a short tail

    readers_at = ITEMS_AT + table.size + len(blocks)
    readers, prefix_table = [], []
    for runs, tokens in readerships:
        count = prefix_parts[runs[0]]
        part = np.arange(count, dtype=np.int32)
        bounds = _cut(np.zeros_like(part), np.full_like(part, tokens), part, count, _PREFIX_TILE)
        fields = np.broadcast_arrays(blocks_at[runs[0]], *bounds, readers_at, len(runs), part)
        prefix_table.append(np.stack(fields, axis=1).ravel())
        readers.append(np.concatenate([runs, first_slots[runs]]))
        readers_at += 2 * len(runs)
    header = [len(table), sum(map(len, prefix_table)) // PREFIX_ITEM_FIELDS, readers_at]
    return np.concatenate([header, table.ravel(), blocks, *readers, *prefix_table], dtype=np.int32)


def _count_parts(sizes: Ints, items: int, least: int) -> Ints:
    shares = sizes.astype(np.int64) * items // max(1, int(sizes.sum()))
    parts: Ints = np.maximum(1, np.minimum(shares, sizes // least)).astype(np.int32)
    # Rounding down leaves items over, and the longest part sets the time.
    if (spare := items - int(parts.sum())) > 0:
        longest = np.argsort(-sizes / parts, kind="stable")[:spare]
        parts[longest] += parts[longest] < sizes[longest] // least
    return parts


def _cut(start: Ints, end: Ints, part: Ints, parts: Ints, tile: int) -> tuple[Ints, Ints]:
    tiles = -((start - end) // tile)
    first, last = (start + tiles * index // parts * tile for index in (part, part + 1))
    return first, np.minimum(last, end)
