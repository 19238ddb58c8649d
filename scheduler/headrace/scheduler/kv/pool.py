"""Who holds each KV block, and which blocks can be found again by their contents."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from itertools import takewhile

from headrace.wire.plan import RESERVED_BLOCK


class BlockPool:
    """A block is held by requests, or free. A free block stays cached until its space is needed."""

    def __init__(self, size: int, on_evict: Callable[[bytes, int], None]) -> None:
        self.size = size
        self._on_evict = on_evict  # gets the key and the block
        self._holders = [0] * (size + 1)
        self._blank = deque(range(size, RESERVED_BLOCK, -1))  # free and not cached; a stack
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def allocate(self, sparing: int = 0) -> int:
        """Evicts a block, if it can, rather than take one of the last `sparing` blank ones."""
        evicts = len(self._blank) <= sparing and self._evictable
        block = self._evict() if evicts else self._blank.pop()
        self._holders[block] = 1
        return block

    def share(self, blocks: list[int]) -> None:
        """Holds cached blocks for one more request."""
        holders = self._holders
        for block in blocks:
            if not holders[block]:
                del self._evictable[block]
            holders[block] += 1

    def count_free(self, blocks: list[int]) -> int:
        """How many of these blocks `share` would take from the free ones."""
        return sum(map(self._evictable.__contains__, blocks))

    def release(self, blocks: list[int]) -> None:
        holders = self._holders
        # Last block first, so that a prefix is evicted after what follows it.
        for block in reversed(blocks):
            holders[block] -= 1
            if holders[block]:
                continue
            if block in self._key_by_block:
                self._evictable[block] = None
            else:
                self._blank.append(block)

    def publish(self, keys: list[bytes], blocks: list[int]) -> None:
        for key, block in zip(keys, blocks, strict=True):
            # Two requests may have computed the same block; the first copy stays the cached one.
            if self._block_by_key.setdefault(key, block) == block:
                self._key_by_block[block] = key

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The cached blocks of these keys, up to the first that is missing."""
        blocks = (self._block_by_key.get(key, 0) for key in keys)  # block 0 is never lent
        return list(takewhile(bool, blocks))

    def forget(self, keys: list[bytes]) -> None:
        """Takes these blocks out of the cache, unsaved. Whoever holds one keeps it."""
        for key in filter(self._block_by_key.__contains__, keys):
            block = self._block_by_key.pop(key)
            del self._key_by_block[block]
            if not self._holders[block]:
                del self._evictable[block]
                self._blank.append(block)

    def evict_ahead(self, blank: int, most: int) -> None:
        """Evicts until `blank` blocks are blank. They are lent last, as their saves take time."""
        for _ in range(min(most, blank - len(self._blank), len(self._evictable))):
            self._blank.appendleft(self._evict())

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        key = self._key_by_block.pop(block)
        del self._block_by_key[key]
        self._on_evict(key, block)
        return block
