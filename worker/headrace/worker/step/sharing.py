"""Finds decoding runs whose histories start with the same blocks, for cascade attention."""

import numpy as np
from msgspec.structs import replace

from headrace.worker.base.batch import (
    POSITION,
    Batch,
    Ints,
    Kind,
    Limits,
    SharedPrefix,
    expand,
    offsets,
)

_SHORTEST_TOKENS = 256
# Prompt kernels spread over the card by tokens, so a few tokens behind a long history leave most
# of it idle. As decoding runs that share that history, they are spread by its length.
_FEW_PROMPT_TOKENS = 64
_LONG_HISTORY_TOKENS = 2048


def with_sharing(
    batches: list[Batch], limits: Limits, least_saving: int, keeps_chunks: bool = False
) -> list[Batch]:
    """Only the first cache keeps every token, and so can share. The others take the same runs."""
    batch, *others = batches
    if shared := shared_prefixes(batch, limits.block_size, least_saving):
        kind = Kind.SHARED if batch.kind is Kind.DECODE else batch.kind
        batch = replace(batch, kind=kind, shared=shared)
        batches = [batch, *(replace(each, kind=kind) for each in others)]
    prompt_tokens = batch.tokens - batch.decodes
    if keeps_chunks or limits.splits_chunks or not 0 < prompt_tokens <= _FEW_PROMPT_TOKENS:
        return batches
    history = int(batch.lengths[batch.decodes :].max())
    if history < _LONG_HISTORY_TOKENS or batch.tokens > limits.max_running:
        return batches
    split = _a_run_for_each_token(batch, limits.block_size)
    split = replace(split, shared=shared_prefixes(split, limits.block_size, least_saving))
    # If other runs' prefix is the one that gets shared, each token would read all the history.
    if not split.shared or _tokens_read(split) >= _tokens_read(batch) + 3 * history:
        return batches
    return [split, *(_a_run_for_each_token(each, limits.block_size) for each in others)]


def shared_prefixes(batch: Batch, block_size: int, least_saving: int) -> tuple[SharedPrefix, ...]:
    """The shared prefixes, or none if reading each once saves under `least_saving` tokens.

    Prefixes form a tree; this cuts it at the one depth that saves most. Runs that agree on a block
    have the same tokens before it, but may hold those in different blocks.
    """
    if batch.decodes < 2:
        return ()
    full_blocks = (batch.lengths[: batch.decodes] - 1) // block_size
    if full_blocks.sum() * block_size < least_saving:
        return ()
    best_saving, best_depth = 0, 0
    depth = _SHORTEST_TOKENS // block_size
    while True:
        _, blocks = _blocks_at(batch, full_blocks, depth)
        saving = (len(blocks) - len(np.unique(blocks))) * depth
        if not saving:
            break
        best_saving, best_depth = max((best_saving, best_depth), (saving, depth))
        depth *= 2
    if not best_saving:
        return ()
    runs, blocks = _blocks_at(batch, full_blocks, best_depth)
    distinct, readers = np.unique(blocks, return_counts=True)
    readerships = [runs[blocks == block] for block in distinct[readers > 1]]
    prefixes = tuple(
        SharedPrefix(each, tokens)
        for each in readerships
        if (tokens := _common_blocks(batch, each, full_blocks) * block_size) >= _SHORTEST_TOKENS
    )
    return prefixes if saved_tokens(prefixes) >= least_saving else ()


def saved_tokens(prefixes: tuple[SharedPrefix, ...]) -> int:
    return sum((len(prefix.runs) - 1) * prefix.tokens for prefix in prefixes)


def _tokens_read(batch: Batch) -> int:
    return int(batch.lengths.sum()) - saved_tokens(batch.shared)


def _a_run_for_each_token(batch: Batch, block_size: int) -> Batch:
    """They may read one another's KV, since a shared batch stores all of it before it attends."""
    run, _ = expand(batch.counts)
    lengths = batch.places[:, POSITION] + 1
    block_counts = (lengths + block_size - 1) // block_size
    token, index = expand(block_counts)
    blocks = batch.blocks[batch.block_offsets[run][token] + index]
    ones = np.ones_like(lengths)
    return Batch(Kind.SHARED, len(ones), ones, lengths, offsets(block_counts), blocks, batch.places)


def _blocks_at(batch: Batch, full_blocks: Ints, depth: int) -> tuple[Ints, Ints]:
    runs = np.flatnonzero(full_blocks >= depth).astype(np.int32)
    return runs, batch.blocks[batch.block_offsets[runs] + depth - 1]


def _common_blocks(batch: Batch, runs: Ints, full_blocks: Ints) -> int:
    tables = batch.blocks[batch.block_offsets[runs, None] + np.arange(full_blocks[runs].min())]
    return int(np.logical_and.accumulate((tables == tables[0]).all(axis=0)).sum())
