"""Cuts a step's runs into items of like size, for the attention kernels to take.

A kernel's work is one array: the number of its items, the items, and the tables that they refer to.
"""

import math
from array import array
from itertools import chain

import numpy as np

from headrace.worker.base.batch import Batch, Ints, Limits, expand, offsets

DECODE_ITEM_FIELDS = 9
CHUNK_ITEM_FIELDS = 6
TILE = 16
CHUNK_TILE = 64
_LEAST_PREFIX_TOKENS = 256
# Up to this many runs, a multiprocessor takes one block, which leaves room for the next kernel's.
# With more, each item has a block of its own, and finer parts only shorten the tail.
FEW_RUNS = 16
_FEW_ITEMS = 80  # up to so many, plain Python plans them sooner than NumPy
# Among runs of unlike lengths, no part may pass an even share of all tokens by more than this, or
# the card would wait for it. Like runs end together anyway, so more parts would only add merges.
# A run of one token is padding, and does not count as unlike.
_UNEVEN = 1.25

# The Item of chunks.cuh: blocks at, start, end, first, count, part, and with SPLIT_KV length.
ChunkItem = tuple[int, ...]


def chunk_words(
    limits: Limits, most_queries: int, more_items: int = 0, fields: int = CHUNK_ITEM_FIELDS
) -> int:
    """The largest work on chunks or on shared prefixes."""
    runs = limits.max_running + 1  # the padding is one more
    items = limits.max_batch_tokens // most_queries + runs + more_items
    tables = runs * (limits.blocks_per_row + 2) + limits.max_batch_tokens
    return 1 + items * fields + tables


def plan_chunks(
    batch: Batch, runs: slice, most_queries: int, window: int | None, align: int = TILE
) -> Ints:
    return chunk_work(*chunk_items(batch, runs, most_queries, window, align))


def chunk_items(
    batch: Batch, runs: slice, most_queries: int, window: int | None, align: int = TILE
) -> tuple[list[ChunkItem], list[Ints]]:
    """Only decoding runs may come before `runs`. In plain Python: a first token waits for this, and
    NumPy's many code paths are slow while the processor's caches are cold.
    """
    counts, lengths, block_offsets = (
        each.tolist()[runs] for each in (batch.counts, batch.lengths, batch.block_offsets)
    )
    items: list[ChunkItem] = []
    token = runs.start
    for count, length, blocks_at in zip(counts, lengths, block_offsets, strict=True):
        for position in range(length - count, length, most_queries):
            queries = min(most_queries, length - position)
            start = max(position + 1 - window, 0) // align * align if window else 0
            at = blocks_at - block_offsets[0]
            items.append((at, start, position + queries, token, queries, 0))
            token += queries
    blocks = batch.blocks[block_offsets[0] : batch.block_offsets[runs.stop]]
    return items, [blocks]


def plan_decodes(
    batch: Batch,
    items: int,
    least_tokens: int,
    prefix_items: int,
    most_readers: int,
    window: int | None,
) -> tuple[Ints, Ints]:
    """The work on the runs' own tokens, and that on their shared prefixes.

    At most `items` items and one more for each run; long runs are cut, into `least_tokens` or
    more. Likewise `prefix_items`, and one more for each `most_readers` runs that share a prefix.
    """
    lengths = batch.lengths[: batch.decodes] - batch.slack  # the kernel adds accepted drafts
    if len(lengths) <= _FEW_ITEMS and not batch.shared:
        few = lengths.tolist()
        if len(few) + min(items, sum(few) // least_tokens) <= _FEW_ITEMS:
            return _plan_few(batch, few, items, least_tokens, window), chunk_work([], [])
    starts, prefix_parts = np.zeros_like(lengths), np.zeros_like(lengths)
    if window:
        starts = np.maximum(lengths - window, 0) // TILE * TILE
    readerships = [
        prefix._replace(runs=prefix.runs[first : first + most_readers])
        for prefix in batch.shared
        for first in range(0, len(prefix.runs), most_readers)
    ]
    if readerships:
        sizes = np.array([tokens for _, tokens in readerships], np.int32)
        cuts = _count_parts(sizes, prefix_items, _LEAST_PREFIX_TOKENS)
        for (runs, tokens), count in zip(readerships, cuts, strict=True):
            starts[runs], prefix_parts[runs] = tokens, count

    parts = _count_parts(lengths - starts, items, least_tokens)
    partials = parts + prefix_parts
    first_partials = offsets(partials)
    run, part = expand(parts)
    start, end = _cut(starts[run], lengths[run], part, parts[run], TILE)
    blocks = batch.blocks[: batch.block_offsets[batch.decodes]]
    blocks_at = batch.block_offsets + 1 + len(run) * DECODE_ITEM_FIELDS
    columns = run, blocks_at[run], lengths[run], start, end, first_partials[run], partials[run]
    table = np.stack([*columns, part, parts[run]], axis=1)  # the Item of decode_attention.cu
    table = table[np.argsort(start - end, kind="stable")]  # the longest first, for a short tail
    # The blocks that begin with the shortest take the further ones.
    if len(table) > items and len(lengths) <= FEW_RUNS:
        table[:items] = table[:items][::-1]
    own = np.concatenate([[len(table)], table.ravel(), blocks], dtype=np.int32)

    shared: list[ChunkItem] = []
    tables, at = [], 0
    for runs, tokens in readerships:
        count = prefix_parts[runs[0]]
        part = np.arange(count, dtype=np.int32)
        bounds = _cut(np.zeros_like(part), np.full_like(part, tokens), part, count, CHUNK_TILE)
        for index, (first, last) in enumerate(np.transpose(bounds).tolist()):
            shared.append((at + 2 * len(runs), first, last, at, len(runs), index))
        history = blocks[batch.block_offsets[runs[0]] : batch.block_offsets[runs[0] + 1]]
        tables += [runs, first_partials[runs], history]
        at += 2 * len(runs) + len(history)
    return own, chunk_work(shared, tables)


def _plan_few(batch: Batch, lengths: list[int], items: int, least: int, window: int | None) -> Ints:
    """The same work. A small model's step is short enough for the GPU to wait for this."""
    sizes = [each - max(each - (window or each), 0) // TILE * TILE for each in lengths]
    total = max(1, sum(sizes))
    if max(sizes, default=0) * (len(sizes) - sizes.count(1)) > _UNEVEN * total:
        room = _UNEVEN * total if len(sizes) <= FEW_RUNS else total
        parts = [math.ceil(size * items / room) for size in sizes]
    else:
        parts = [size * items // total for size in sizes]
    parts = [max(1, min(count, size // least)) for count, size in zip(parts, sizes, strict=True)]
    if (spare := items - sum(parts)) > 0:
        for run in sorted(range(len(sizes)), key=lambda run: -sizes[run] / parts[run])[:spare]:
            parts[run] += parts[run] < sizes[run] // least
    table: list[tuple[int, ...]] = []
    block_offsets, blocks_at = batch.block_offsets.tolist(), 1 + sum(parts) * DECODE_ITEM_FIELDS
    for run, (length, size, count) in enumerate(zip(lengths, sizes, parts, strict=True)):
        at, first_partial, tiles = blocks_at + block_offsets[run], len(table), -(-size // TILE)
        start = length - size
        for part in range(count):
            end = min(length - size + tiles * (part + 1) // count * TILE, length)
            table.append((run, at, length, start, end, first_partial, count, part, count))
            start = end
    table.sort(key=lambda item: item[3] - item[4])
    if len(table) > items and len(lengths) <= FEW_RUNS:
        table[:items] = table[:items][::-1]
    words = array("i", [len(table), *chain(*table)])
    return np.concatenate([words, batch.blocks[: block_offsets[len(lengths)]]], dtype=np.int32)


def chunk_work(items: list[ChunkItem], tables: list[Ints], alike: float = math.inf) -> Ints:
    """The longest items go first, but those with at least `alike` keys keep their order."""
    items.sort(key=lambda item: max(item[1] - item[2], -alike))
    assert all(start < end for _, start, end, *_ in items[-1:]), "an empty item hangs the kernel"
    return np.concatenate([np.array([len(items), *chain(*items)], np.int32), *tables])


def _count_parts(sizes: Ints, items: int, least: int) -> Ints:
    total, shares = max(1, int(sizes.sum())), sizes.astype(np.int64) * items
    is_uneven = int(sizes.max(initial=0)) * int((sizes != 1).sum()) > _UNEVEN * total
    room = _UNEVEN * total if len(sizes) <= FEW_RUNS else total
    shares = np.ceil(shares / room).astype(np.int64) if is_uneven else shares // total
    parts: Ints = np.maximum(1, np.minimum(shares, sizes // least)).astype(np.int32)
    # Rounding down leaves items over, and the longest part sets the time.
    if (spare := items - int(parts.sum())) > 0:
        longest = np.argsort(-sizes / parts, kind="stable")[:spare]
        parts[longest] += parts[longest] < sizes[longest] // least
    return parts


def _cut(start: Ints, end: Ints, part: Ints, parts: Ints, tile: int) -> tuple[Ints, Ints]:
    tiles = (end - start + tile - 1) // tile
    first, last = (start + tiles * index // parts * tile for index in (part, part + 1))
    return first, np.minimum(last, end)
