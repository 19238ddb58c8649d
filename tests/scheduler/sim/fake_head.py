"""A draft head without tensors. Its KV lies under the first cache's block numbers.

The slot of position i holds the model's state at i, and token i + 1. States are gone after their
step, so a position that is not written then never can be. Only the last slot of a block that came
from the cache may hold another request's next token.
"""

from collections import defaultdict

from headrace.wire.plan import Capacity, Transfer

Slot = tuple[int, int]
Entry = tuple[Slot, int]
_SCRATCH: Entry = ((-1, -1), -1)  # what drafting leaves behind the confirmed tokens


class FakeHead:
    def __init__(self, capacity: Capacity) -> None:
        self._size, self._window = capacity.block_size, capacity.caches[0].window
        self._kv: dict[int, list[Entry]] = defaultdict(list)
        self._host: dict[int, list[Entry]] = {}
        self._hits: dict[int, int] = {}  # by row: the tokens that it found cached
        self._last_states: dict[int, Slot] = {}  # by row
        self.foreign_slots = 0

    def join(self, row: int, hit: int) -> None:
        self._hits[row] = hit
        self._last_states.pop(row, None)

    def wipe(self, block: int) -> None:
        self._kv[block] = []

    def transfer(self, each: Transfer) -> None:
        if each.to_host:
            self._host[each.host_block] = [*self._kv[each.block]]
        else:
            self._kv[each.block] = [*self._host[each.host_block]]

    def follow(self, row: int, table: list[int], history: list[Slot], run: range) -> None:
        """After the run's draws, for its positions that are confirmed."""
        assert run.stop < len(history), "a position's next token is not known in its step"
        for position in run:
            self._store(row, table, position, (history[position], history[position + 1][0]))
        self._last_states[row] = history[run[-1]]

    def draft(self, row: int, table: list[int], history: list[Slot], drafts: int) -> None:
        start = len(history) - 1
        assert self._last_states.get(row) == history[start - 1], "a head lacks its last state"
        for position in range(max(0, start + 1 - self._window) if self._window else 0, start):
            index, offset = divmod(position, self._size)
            block = self._kv[table[index]]
            assert offset < len(block), "a head's slot is not written"
            assert block[offset][0] == history[position], "a head reads another's state"
            if block[offset][1] != history[position + 1][0]:
                is_cached_end = position < self._hits[row] and offset == self._size - 1
                assert is_cached_end, "a head's slot has another next token"
                self.foreign_slots += 1
        for position in range(start, start + 1 + drafts):
            self._store(row, table, position, _SCRATCH)

    def _store(self, row: int, table: list[int], position: int, entry: Entry) -> None:
        index, offset = divmod(position, self._size)
        block = self._kv[table[index]]
        assert position >= self._hits[row], "a head rewrites a shared block"
        assert len(block) >= offset, "a head skips a slot"
        assert block[offset : offset + 1] in ([], [_SCRATCH]), "a head overwrites a slot"
        block[offset : offset + 1] = [entry]
