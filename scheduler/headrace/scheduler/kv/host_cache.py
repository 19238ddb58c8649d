"""KV offloading: keeps evicted blocks in the host's memory, and orders their transfers.

Nothing here waits for a transfer. A plan that touches a block in transit tells the worker to wait.
"""

from collections import OrderedDict

from headrace.wire.messages import Load
from headrace.wire.plan import Capacity, Transfer


class HostCache:
    def __init__(self, capacity: Capacity, load: Load) -> None:
        self.size = capacity.host_blocks
        self._load = load
        self._by_key: OrderedDict[bytes, int] = OrderedDict()  # host blocks, least recent first
        self._spare: list[int] = []  # host blocks that are free again
        self._transfers: list[Transfer] = []  # of the open transfer group
        self._open_group = 1
        self._last_group_of = [0] * (capacity.kv_blocks + 1 if self.size else 0)  # by block

    def __len__(self) -> int:
        return len(self._by_key)

    def __contains__(self, key: bytes) -> bool:
        return key in self._by_key

    def touch(self, keys: list[bytes]) -> None:
        for key in filter(self._by_key.__contains__, reversed(keys)):
            self._by_key.move_to_end(key)

    def save(self, key: bytes, block: int) -> None:
        if key in self._by_key:
            self._by_key.move_to_end(key)
        elif self.size:
            if len(self) == self.size:
                self._spare.append(self._by_key.popitem(last=False)[1])
            self._by_key[key] = self._spare.pop() if self._spare else len(self)
            self._copy(Transfer(block, self._by_key[key], to_host=True))
            self._load.saved_blocks += 1

    def restore(self, key: bytes, block: int) -> None:
        self._copy(Transfer(block, self._by_key[key], to_host=False))
        self._load.restored_blocks += 1

    def forget(self, keys: list[bytes]) -> None:
        self._spare += [self._by_key.pop(key) for key in keys if key in self._by_key]

    def last_group(self, blocks: list[int]) -> int:
        """The transfer group that must be done before any of these blocks is used."""
        return max(map(self._last_group_of.__getitem__, blocks), default=0)

    def close_group(self) -> list[Transfer]:
        transfers, self._transfers = self._transfers, []
        self._open_group += bool(transfers)
        return transfers

    def _copy(self, transfer: Transfer) -> None:
        self._transfers.append(transfer)
        self._last_group_of[transfer.block] = self._open_group
