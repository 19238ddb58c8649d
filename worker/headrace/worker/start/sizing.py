"""Which caches a model has, and how memory is split between them."""

import math
from dataclasses import dataclass

from headrace.wire.arithmetic import ceil_div
from headrace.wire.plan import blocks_behind
from headrace.worker.base.batch import Limits, Windows
from headrace.worker.model.specs import ModelSpec

# Requests of this length, or of four windows if that is more, fill all caches at the same rate.
TYPICAL_TOKENS = 4096
# Beside its own window, a request leaves about so much cached before the end of its prompt.
_FORK_TOKENS = 256


def cache_windows(spec: ModelSpec, has_draft_model: bool) -> Windows:
    """A draft model uses the first cache's block numbers for all tokens, so that frees none."""
    first, *others = sorted({each.window for each in spec.mixers}, key=lambda w: -(w or math.inf))
    return None if has_draft_model else first, *others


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
