"""The kinds of cache, which differ in the blocks that a request and a prefix hit need.

Lengths here count blocks. A request's table is `request.blocks[cache.index]`.
"""

from itertools import chain, takewhile

from headrace.scheduler.kv.host_cache import HostCache, TransferGroups
from headrace.scheduler.kv.pool import BlockPool
from headrace.scheduler.request import Request
from headrace.wire.messages import Load
from headrace.wire.plan import RESERVED_BLOCK, Capacity, Plan, blocks_behind

_EXTRA_SAVES = 16  # A step saves at most so many blocks more than it fills.
# More would make the next plan late. So many take longer to copy than a step takes to run.
_RESTORES_AT_ONCE = 128


class Cache:
    """A request holds the blocks of all its tokens, and gets its whole prompt's as it joins."""

    def __init__(self, index: int, capacity: Capacity, groups: TransferGroups, load: Load) -> None:
        self.index, spec = index, capacity.pools[index]
        self.host = HostCache(index, spec, groups, load)
        self.pool = BlockPool(spec.blocks, on_evict=self.host.save)
        self._has = self._has_anywhere if self.host.size else self.pool.has
        # Blocks are saved ahead of need, enough of them for the plans in flight.
        step_blocks = 2 * capacity.max_batch_tokens // capacity.block_size
        self._blank_reserve = min(step_blocks, spec.blocks // 8)
        self._kept_from_restores = self._blank_reserve // 4  # for the rows that go on decoding

    def longest_hit(self, keys: list[bytes], most: int) -> int:
        """The longest of these prefixes that a request could go on from."""
        return len([*takewhile(self._has, keys[:most])])

    def find(self, keys: list[bytes], hit: int) -> list[int]:
        """The block table of a hit. It has gaps where `restore` must bring a block."""
        first = self._first_needed(hit)
        return [RESERVED_BLOCK] * first + self.pool.find(keys[first:hit])

    def has_room(self, table: list[int], length: int, margin: int) -> bool:
        """Whether a request with this hit can get so long, and leave `margin` blocks free."""
        return self._demand(length) - self.pool.count_held(table) + margin <= self.pool.free

    def join(self, request: Request, length: int) -> None:
        table = request.blocks[self.index]
        table += self.pool.allocate(length - len(table))

    def release(self, request: Request) -> None:
        self.pool.release(request.blocks[self.index])

    def restore(self, request: Request, in_pieces: bool) -> bool:
        """Fills the gaps of its hit, or one piece of them. False if a block is no longer cached."""
        pool, host, table = self.pool, self.host, request.blocks[self.index]
        needed = range(self._first_needed(len(table)), len(table))
        # Otherwise making room for the first would push the others out.
        host.touch(request.block_keys[needed.start : needed.stop])
        gaps = [index for index in needed if not table[index]]
        for index in gaps[:_RESTORES_AT_ONCE] if in_pieces else gaps:
            key = request.block_keys[index]
            if pool.has(key):
                pool.share(found := pool.find([key]))
            else:
                found = pool.allocate(1, sparing=self._kept_from_restores)
                if key not in host:  # a small host cache may have lost it to the evicted block
                    pool.release(found)
                    return False
                host.restore(key, found[0])
                pool.publish([key], found)
                request.restored_blocks.add(index)
            table[index] = found[0]
        return True

    def awaits_blocks(self, request: Request, transfers_done: int) -> bool:
        table = request.blocks[self.index]
        needed = table[self._first_needed(len(table)) :]
        return RESERVED_BLOCK in needed or self.host.last_group(needed) > transfers_done

    def touched(self, plan: Plan) -> list[int]:
        """The blocks that a plan is the first to use for their holders."""
        tables = [join.blocks[self.index] for join in plan.joins]
        tables += [each.blocks for each in plan.appends if each.cache == self.index]
        return [*chain(*tables)]

    def save_ahead(self, filled: int, restoring: bool) -> None:
        # Saves delay a restore, and a step's tokens, which return through the same copy engine.
        blank = self._kept_from_restores if restoring else self._blank_reserve
        self.pool.evict_ahead(blank, most=filled + _EXTRA_SAVES)

    def _demand(self, length: int) -> int:
        """The blocks that a request must be able to hold at once, to get so long."""
        return length

    def _first_needed(self, length: int) -> int:
        """The first block that the tokens after so many blocks attend to."""
        return 0

    def _has_anywhere(self, key: bytes) -> bool:
        return self.pool.has(key) or key in self.host


class WindowCache(Cache):
    """A request gets its blocks chunk by chunk, and frees those that its window has passed.

    They stay cached, but a hit needs only the window before its end. A cache after the first is
    small, and a long prompt would flush it. There, blocks that lead to no fork are long shots.
    """

    def __init__(self, index: int, capacity: Capacity, groups: TransferGroups, load: Load) -> None:
        super().__init__(index, capacity, groups, load)
        window, size = capacity.caches[index].window, self.pool.size
        assert window
        self._behind = blocks_behind(window, capacity.block_size)
        self._largest_chunk = max(self._behind + 1, size // 4) if index else size

    def longest_hit(self, keys: list[bytes], most: int) -> int:
        while True:
            first = self._first_needed(most)
            found = first + len([*takewhile(self._has, keys[first:most])])
            if found == most:
                return most
            most = found  # every longer hit would need the missing block

    def join(self, request: Request, length: int) -> None:
        """It gets no blocks before its first chunk is known."""

    def reach(self, request: Request) -> int:
        """How long its table may get in one step."""
        return len(request.blocks[self.index]) + min(self.pool.free, self._largest_chunk)

    def slide(self, request: Request, length: int) -> None:
        """Frees what the tokens after so many blocks do not attend to."""
        table = request.blocks[self.index]
        first = stop = self._first_needed(length)
        while first and table[first - 1]:
            first -= 1
        self.pool.release(table[first:stop], long_shots=self.index > 0)
        table[first:stop] = [RESERVED_BLOCK] * (stop - first)
        for fork in request.forks:
            if fork > first and (start := self._before(fork)) < stop:
                self.pool.renew(request.block_keys[max(first, start) : min(fork, stop)])

    def release(self, request: Request) -> None:
        super().release(request)
        for fork in sorted({*request.forks, request.published_blocks}, reverse=True):
            self.pool.renew(request.block_keys[self._before(fork) : fork])

    def _demand(self, length: int) -> int:
        return min(length, self._behind + 1)

    def _first_needed(self, length: int) -> int:
        return max(0, length - self._behind)

    def _before(self, fork: int) -> int:
        """One block more than a hit there needs, as a chat template may rewrite a turn's end."""
        return self._first_needed(fork - 1)
