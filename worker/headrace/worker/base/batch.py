"""A step's runs as flat host arrays, and the limits that every batch stays within."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from headrace.wire.arithmetic import ceil_div
from headrace.wire.drafts import DraftLimits
from headrace.wire.plan import RESERVED_BLOCK

Ints = NDArray[np.int32]
# The window of each cache, the longest first. A cache with None keeps every token.
Windows = tuple[int | None, ...]
KEEP_ALL: Windows = (None,)

# The columns of a token's place: its row in the tables, its position, and its slot in the pool.
ROW, POSITION, SLOT = range(3)
PLACE_FIELDS = 3


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The settings that size static buffers, with every default decided."""

    max_model_len: int
    max_running: int  # rows in a step; each draft counts as one
    max_batch_tokens: int
    block_size: int
    drafts: DraftLimits = DraftLimits()  # noqa: RUF009  # it is frozen
    splits_chunks: bool = False  # along their keys, which takes room for partials

    @property
    def blocks_per_row(self) -> int:
        return ceil_div(self.max_model_len, self.block_size)

    @property
    def spare_row(self) -> int:
        """Padding reads and writes this row of the tables."""
        return self.max_running


class Kind(enum.Enum):
    """Which attention kernels a step launches."""

    DECODE = "decode"
    SHARED = "shared"  # decoding rows, some with a prefix in common
    # Decoding runs, each `width` on one history. The device may move them back by `slack`.
    SPECULATIVE = "speculative"
    PREFILL = "prefill"
    MIXED = "mixed"  # decoding rows, then prompt chunks

    @property
    def only_decodes(self) -> bool:
        return self in (Kind.DECODE, Kind.SHARED, Kind.SPECULATIVE)


class SharedPrefix(NamedTuple):
    runs: Ints
    tokens: int  # whole blocks


class Batch(Struct, frozen=True):
    """Run i computes counts[i] tokens, and attends to lengths[i] tokens, its own included.

    A step has one for each cache. They differ in `blocks`, the slots and `shared`. Blocks that
    the cache's window has passed are RESERVED_BLOCK. Recurrent layers get one more, the last.
    """

    kind: Kind
    decodes: int  # this many runs, at the front, are one token over KV that earlier steps wrote
    counts: Ints
    lengths: Ints
    block_offsets: Ints  # run i reads blocks[block_offsets[i] : block_offsets[i + 1]]
    blocks: Ints
    places: Ints  # [tokens, PLACE_FIELDS]
    shared: tuple[SharedPrefix, ...] = ()
    graphed: bool = False
    width: int = 1  # in a speculative batch, the runs on each history
    slack: Ints | int = 0  # by run: the drafts in flight that it is placed behind
    # For recurrent layers, in order: a token's index, and the slot for its run's state before it.
    snapshots: tuple[tuple[int, int], ...] = ()

    @property
    def tokens(self) -> int:
        return len(self.places)

    def without_causal_mask(self) -> "Batch":
        """Each run of a speculative batch attends to all that its row's last run does."""
        last = np.arange(len(self.counts)) // self.width * self.width + self.width - 1
        sizes = np.diff(self.block_offsets)[last]
        run, index = expand(sizes)
        blocks = self.blocks[self.block_offsets[last[run]] + index]
        return replace(
            self, lengths=self.lengths[last], block_offsets=offsets(sizes), blocks=blocks
        )

    def for_graph(self, tokens: int, spare_row: int, block_size: int) -> "Batch":
        """Padded to `tokens` with runs of the spare row, which write to the reserved block."""
        if not (extra := tokens - self.tokens):
            return replace(self, graphed=True)
        counts = np.ones(extra, np.int32) if self.kind.only_decodes else np.array([extra], np.int32)
        decoding = self.kind.only_decodes and self.decodes == len(self.counts)
        block_ends = offsets((counts + block_size - 1) // block_size)[1:]
        place = np.array([spare_row, 0, RESERVED_BLOCK * block_size], np.int32)
        reserved = np.full(block_ends[-1], RESERVED_BLOCK, np.int32)
        return replace(
            self,
            graphed=True,
            decodes=tokens if decoding else self.decodes,
            counts=np.concatenate([self.counts, counts]),
            lengths=np.concatenate([self.lengths, counts]),
            block_offsets=np.concatenate([self.block_offsets, block_ends + len(self.blocks)]),
            blocks=np.concatenate([self.blocks, reserved]),
            places=np.concatenate([self.places, np.broadcast_to(place, (extra, PLACE_FIELDS))]),
        )


def empty_batch(kind: Kind) -> Batch:
    none = np.zeros(0, np.int32)
    return Batch(kind, 0, none, none, offsets(none), none, none.reshape(0, PLACE_FIELDS))


def cache_index(windows: Windows, window: int | None) -> int:
    """A layer uses the cache of its own window, or else the one that keeps every token."""
    return windows.index(window if window in windows else None)


def offsets(sizes: Ints) -> Ints:
    """Where each of these consecutive pieces starts, and where the last one ends."""
    starts = np.zeros(len(sizes) + 1, np.int32)
    sizes.cumsum(out=starts[1:])
    return starts


def expand(sizes: Ints) -> tuple[Ints, Ints]:
    """For each element of these consecutive pieces: its piece, and its index there."""
    pieces = np.arange(len(sizes), dtype=np.int32).repeat(sizes)
    return pieces, np.arange(len(pieces), dtype=np.int32) - offsets(sizes)[pieces]
