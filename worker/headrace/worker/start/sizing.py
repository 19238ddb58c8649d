"""Which caches a model has, and how memory is split between them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from headrace.wire.arithmetic import ceil_div
from headrace.wire.errors import StartupError
from headrace.wire.plan import blocks_behind
from headrace.worker.base.batch import Limits, Windows
from headrace.worker.model.specs import ModelSpec

# Requests of this length, or of four windows if that is more, fill all caches at the same rate.
TYPICAL_TOKENS = 4096
# Beside its own window, a request leaves about so much cached before the end of its prompt.
_FORK_TOKENS = 256
# Where recurrent states make memory short, a request runs only if this much KV is left for it.
_ROW_TOKENS = 1024
_ROWS_PER_SNAPSHOT = 16  # Even then, a full batch leaves some slots for the prefix cache.
# A cached conversation of typical length has snapshots at its prompt's end and at its answer's.
_SNAPSHOT_TOKENS = TYPICAL_TOKENS // 2


def cache_windows(spec: ModelSpec, drafts_from_kv: bool) -> Windows:
    """A draft model or head uses the first cache's blocks for all tokens, so that frees none."""
    if not spec.attention_kinds:
        raise StartupError("a model needs at least one layer of attention, and this one has none")
    first, *others = sorted(
        {each.window for each in spec.attention_kinds}, key=lambda w: -(w or math.inf)
    )
    return None if drafts_from_kv else first, *others


@dataclass(frozen=True)
class Split:
    """The first cache's size is what `--kv-blocks` sets. The others' follow, and are no larger."""

    windows: Windows
    block_bytes: list[int]
    limits: Limits

    def default_first(self, memory: int) -> int:
        """What typical requests need. Up to half of the memory goes to fit the longest one."""
        first_bytes, caches = self.block_bytes[0], range(len(self.windows))
        typical = int(memory / sum(self._ratio(each) * self.block_bytes[each] for each in caches))
        longest = min(self._span(0), memory // 2 // first_bytes)
        return min(max(typical, longest), self.largest_first(memory))

    def largest_first(self, memory: int) -> int:
        """It leaves the others what a lone request needs."""
        windows = sum(self._span(each) * self.block_bytes[each] for each in self._others)
        return max(memory // sum(self.block_bytes), (memory - windows) // self.block_bytes[0])

    def blocks(self, first: int, memory: int) -> list[int]:
        """By cache. The others get what a full batch and the cached prefixes need, if it fits."""
        least = {each: min(first, self._span(each)) for each in self._others}
        more = {each: min(first, self._ample(each, first)) - least[each] for each in self._others}
        left = memory - self._bytes({0: first, **least})
        share = min(1, left / max(self._bytes(more), 1))
        return [first, *(least[each] + int(share * more[each]) for each in self._others)]

    @property
    def _others(self) -> range:
        return range(1, len(self.windows))

    def _bytes(self, blocks: dict[int, int]) -> int:
        return sum(count * self.block_bytes[cache] for cache, count in blocks.items())

    def _span(self, cache: int) -> int:
        """The most blocks that a decoding request holds."""
        window, limits = self.windows[cache], self.limits
        return 1 + blocks_behind(window, limits.block_size) if window else limits.blocks_per_row

    def _ratio(self, cache: int) -> float:
        """The blocks that a typical request has here, for each that it has in the first cache."""
        if not (cache and (window := self.windows[cache])):
            return 1
        typical = min(max(TYPICAL_TOKENS, 4 * window), self.limits.max_model_len)
        return min(1, (window + _FORK_TOKENS) / typical)

    def _ample(self, cache: int, first: int) -> int:
        limits = self.limits
        # The scheduler gives one chunk at most a quarter of the cache.
        chunks = 4 * ceil_div(limits.max_batch_tokens, limits.block_size)
        return limits.max_running * self._span(cache) + chunks + int(first * self._ratio(cache))


@dataclass(frozen=True)
class StateSplit:
    """How many slots of recurrent states go beside the KV, and how many requests can then run."""

    state_bytes: int
    token_bytes: int  # of KV
    limits: Limits
    snapshots: bool

    def default_slots(self, memory: int) -> int:
        """Rows come first, then the longest request's KV. Snapshots and KV share the rest."""
        row_bytes = min(_ROW_TOKENS, self.limits.max_model_len) * self.token_bytes
        rows = self._most_rows(
            lambda n: self._slots(n) * self.state_bytes + n * row_bytes <= memory
        )
        kv_bytes = max(rows * row_bytes, self.limits.max_model_len * self.token_bytes)
        left = memory - self._slots(rows) * self.state_bytes - kv_bytes
        return self._slots(rows) + self.snapshots_in(max(left, 0))

    def slots_beside(self, kv_tokens: int, memory: int) -> int:
        """With `--kv-blocks`, which has left so much memory."""
        rows = self.limits.max_running
        ample = self._slots(rows) + self.snapshots * (2 * rows + kv_tokens // _SNAPSHOT_TOKENS)
        return max(self._slots(1), min(ample, memory // self.state_bytes))

    def snapshots_in(self, memory: int) -> int:
        """How many fit there, each with its share of KV."""
        kv_bytes = min(_SNAPSHOT_TOKENS, self.limits.max_model_len) * self.token_bytes
        return self.snapshots * memory // (self.state_bytes + kv_bytes)

    def rows(self, slots: int) -> int:
        return self._most_rows(lambda rows: self._slots(rows) <= slots)

    def _slots(self, rows: int) -> int:
        return rows + self.snapshots * (2 + rows // _ROWS_PER_SNAPSHOT)

    def _most_rows(self, fit: Callable[[int], bool]) -> int:
        return next(filter(fit, range(self.limits.max_running, 0, -1)), 1)
