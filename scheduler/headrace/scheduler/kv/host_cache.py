"""Keeps evicted blocks in the host's memory, and orders the copies that take them there and back.

Nothing here waits for a copy. A plan that touches a block in transit tells the worker to wait.
"""

from collections import OrderedDict

from headrace.scheduler.kv.pool import BlockPool
from headrace.wire.plan import Capacity, Plan, Transfer

_EXTRA_SAVES = 16  # blocks a step, beyond those that it fills
# Ordering a long history's copies at once would make the next plan late. So many outlast a step.
_RESTORES_AT_ONCE = 128


class HostCache:
    def __init__(self, pool: BlockPool, capacity: Capacity) -> None:
        self.saved = self.restored = 0  # blocks
        self.transfers_done = 0  # as the worker last reported
        self._pool = pool
        self._block_size = capacity.block_size
        self._size = capacity.host_blocks
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # least recently used first
        self._spare_slots: list[int] = []  # of forgotten blocks
        self._transfers: list[Transfer] = []  # of the open batch
        self._open_batch = 1
        self._last_batch_of = [0] * (pool.size + 1 if self._size else 0)  # by block
        # Enough for the plans in flight, so that their blocks were saved before they are needed.
        self._blank_reserve = min(
            2 * capacity.max_batch_tokens // capacity.block_size, pool.size // 8
        )
        self._kept_from_restores = self._blank_reserve // 4  # for the rows that go on decoding
        if self._size:
            pool.on_evict = self._save

    def __len__(self) -> int:
        return len(self._slots)

    def restore(self, keys: list[bytes], in_pieces: bool) -> list[int]:
        """Holds a block for each key, up to the first that is cached nowhere, or one piece."""
        pool, slots, blocks = self._pool, self._slots, []
        enough = self.restored + (_RESTORES_AT_ONCE if in_pieces else len(keys))
        for key in reversed(keys):  # or making room for the first would push the others out
            if key in slots:
                slots.move_to_end(key)
        for key in keys:
            if found := pool.find([key]):
                pool.share(found)
            elif key in slots and self.restored < enough:
                found = [pool.allocate(sparing=self._kept_from_restores)]
                if key not in slots:  # the host's pool is smaller than this request
                    pool.release(found)
                    break
                self._copy(Transfer(found[0], slots[key], to_host=False))
                pool.publish([key], found)
                self.restored += 1
            else:
                break
            blocks += found
        return blocks

    def forget(self, keys: list[bytes]) -> None:
        self._spare_slots += [self._slots.pop(key) for key in keys if key in self._slots]

    def holds_back(self, blocks: list[int]) -> bool:
        """Whether a plan that read these blocks would have to wait for them."""
        return self._last_batch(blocks) > self.transfers_done

    def attach_transfers(self, plan: Plan, restoring: bool) -> None:
        if not self._size:
            return
        touched = [plan.block_ids, *(join.blocks for join in plan.joins)]
        plan.after_transfers = max(map(self._last_batch, touched))
        # Saves hold up a restore, and a step's tokens, which return through the same copy engine.
        blank = self._kept_from_restores if restoring else self._blank_reserve
        self._pool.evict_ahead(blank, most=sum(plan.counts) // self._block_size + _EXTRA_SAVES)
        if self._transfers:
            plan.transfers, self._transfers = self._transfers, []
            self._open_batch += 1

    def _save(self, key: bytes, block: int) -> None:
        slots = self._slots
        if key in slots:
            slots.move_to_end(key)
            return
        if self._spare_slots:
            slots[key] = self._spare_slots.pop()
        else:
            slots[key] = len(slots) if len(slots) < self._size else slots.popitem(last=False)[1]
        self._copy(Transfer(block, slots[key], to_host=True))
        self.saved += 1

    def _copy(self, transfer: Transfer) -> None:
        self._transfers.append(transfer)
        self._last_batch_of[transfer.block] = self._open_batch

    def _last_batch(self, blocks: list[int]) -> int:
        return max(map(self._last_batch_of.__getitem__, blocks), default=0)
