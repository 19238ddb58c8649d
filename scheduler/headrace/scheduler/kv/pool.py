"""Who holds each block of one cache, and which blocks can be found again by their contents."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import repeat

from headrace.wire.plan import RESERVED_BLOCK

# Long shots are evicted first, as long as there is one for every so many other cached blocks.
_OTHERS_PER_LONG_SHOT = 4


class BlockPool:
    """A block is held by requests, or free. A free block stays cached until its space is needed.

    Lists of blocks may contain RESERVED_BLOCK, which stands for none.
    """

    def __init__(self, size: int, on_evict: Callable[[bytes, int], None]) -> None:
        self.size = self.free = size
        self._on_evict = on_evict  # gets the key and the block, unless that is a long shot
        self._holders = [0] * (size + 1)
        self._blank = deque(range(size, RESERVED_BLOCK, -1))  # free and not cached; a stack
        # Each free block that is cached is in one of these, the least recently used first.
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._long_shots: OrderedDict[int, None] = OrderedDict()  # unlikely to be asked for
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}
        self.has = self._block_by_key.__contains__

    @property
    def usage(self) -> float:
        return (self.size - self.free) / self.size

    @property
    def cached(self) -> int:
        return len(self._block_by_key)

    def allocate(self, count: int, sparing: int = 0) -> list[int]:
        """Evicts blocks, if it can, rather than take the last `sparing` blank ones."""
        blank, holders, blocks = self._blank, self._holders, []
        for _ in range(count):
            evicts = len(blank) <= sparing and (self._evictable or self._long_shots)
            blocks.append(block := self._evict() if evicts else blank.pop())
            holders[block] = 1
        self.free -= count
        return blocks

    def share(self, blocks: list[int]) -> None:
        """Holds cached blocks for one more request."""
        holders = self._holders
        for block in filter(None, blocks):
            if not holders[block]:
                self._unqueue(block)
                self.free -= 1
            holders[block] += 1

    def count_held(self, blocks: list[int]) -> int:
        """How many of these blocks `share` would not take from the free ones."""
        return len(blocks) - [*map(self._holders.__getitem__, blocks)].count(0)

    def release(self, blocks: list[int], long_shots: bool = False) -> None:
        holders, queue = self._holders, self._long_shots if long_shots else self._evictable
        # Last block first, so that a prefix is evicted after what follows it.
        for block in filter(None, reversed(blocks)):
            holders[block] -= 1
            if holders[block]:
                continue
            self.free += 1
            if block in self._key_by_block:
                queue[block] = None
            else:
                self._blank.append(block)

    def publish(self, keys: list[bytes], blocks: list[int]) -> None:
        by_key = self._block_by_key
        for key, block in zip(keys, blocks, strict=True):
            # Two requests may have computed the same block. A copy that is held stays the cached
            # one, while a free one might soon be evicted.
            if key in by_key and block and not self._holders[by_key[key]]:
                self.forget([key])
            if block and key not in by_key:
                by_key[key] = block
                self._key_by_block[block] = key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached block of each key, or none."""
        return [*map(self._block_by_key.get, keys, repeat(RESERVED_BLOCK))]

    def renew(self, keys: list[bytes]) -> None:
        """Those that are cached count as just used, and as no long shots."""
        blocks = self.find(keys)
        self.share(blocks)
        self.release(blocks)

    def forget(self, keys: list[bytes]) -> None:
        """Takes these blocks out of the cache, unsaved. Whoever holds one keeps it."""
        for key in filter(self.has, keys):
            block = self._block_by_key.pop(key)
            del self._key_by_block[block]
            if not self._holders[block]:
                self._unqueue(block)
                self._blank.append(block)

    def clear(self) -> None:
        self.forget([*self._block_by_key])

    def forget_long_shots(self, keys: list[bytes]) -> None:
        """Those that someone has asked for since they were cached are none, and stay."""
        self.forget([key for key in keys if self._block_by_key.get(key) in self._long_shots])

    def evict_ahead(self, blank: int, most: int) -> None:
        """Evicts until `blank` blocks are blank. They are lent last, as their saves take time."""
        for _ in range(min(most, min(blank, self.free) - len(self._blank))):
            self._blank.appendleft(self._evict())

    def _unqueue(self, block: int) -> None:
        del (self._evictable if block in self._evictable else self._long_shots)[block]

    def _evict(self) -> int:
        long_shot = len(self._long_shots) * _OTHERS_PER_LONG_SHOT >= len(self._evictable)
        block, _ = (self._long_shots if long_shot else self._evictable).popitem(last=False)
        key = self._key_by_block.pop(block)
        del self._block_by_key[key]
        if not long_shot:
            self._on_evict(key, block)
        return block
