"""KV offloading: keeps evicted blocks in the host's memory, and orders their transfers.

Nothing here waits for a transfer. A plan that touches a block in transit tells the worker to wait.
"""

from collections import OrderedDict

from headrace.wire.messages import Load
from headrace.wire.plan import CacheSpec, Transfer


class TransferGroups:
    """The next plan's transfers, which all caches add to."""

    def __init__(self) -> None:
        self._transfers: list[Transfer] = []
        self._open_group = 1

    def add(self, transfer: Transfer) -> int:
        """Returns the number of its group."""
        self._transfers.append(transfer)
        return self._open_group

    def close(self) -> list[Transfer]:
        transfers, self._transfers = self._transfers, []
        self._open_group += bool(transfers)
        return transfers


class HostCache:
    def __init__(self, cache: int, spec: CacheSpec, groups: TransferGroups, load: Load) -> None:
        self.size = spec.host_blocks
        self._cache, self._block_bytes = cache, spec.block_bytes
        self._groups, self._load = groups, load
        self._by_key: OrderedDict[bytes, int] = OrderedDict()  # host blocks, least recent first
        self._spare: list[int] = []  # host blocks that are free again
        self._last_group_of = [0] * (spec.blocks + 1 if self.size else 0)  # by block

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
            self._copy(Transfer(block, self._by_key[key], to_host=True, cache=self._cache))
            self._load.saved_bytes += self._block_bytes

    def restore(self, key: bytes, block: int) -> None:
        self._copy(Transfer(block, self._by_key[key], to_host=False, cache=self._cache))
        self._load.restored_bytes += self._block_bytes

    def forget(self, keys: list[bytes]) -> None:
        self._spare += [self._by_key.pop(key) for key in keys if key in self._by_key]

    def clear(self) -> None:
        self.forget([*self._by_key])

    def last_group(self, blocks: list[int]) -> int:
        """The transfer group that must be done before any of these blocks is used."""
        return max(map(self._last_group_of.__getitem__, blocks), default=0)

    def _copy(self, transfer: Transfer) -> None:
        self._last_group_of[transfer.block] = self._groups.add(transfer)
