"""Lends all KV blocks, and caches the full ones. Its callers know only requests and tokens."""

from headrace.scheduler.kv.host_cache import HostCache
from headrace.scheduler.kv.keys import block_keys
from headrace.scheduler.kv.pool import BlockPool
from headrace.scheduler.request import Request, State
from headrace.wire.arithmetic import ceil_div
from headrace.wire.messages import Load
from headrace.wire.plan import Capacity, Plan

_EXTRA_SAVES = 16  # A step saves at most so many blocks more than it fills.
# More would make the next plan late. So many take longer to copy than a step takes to run.
_RESTORES_AT_ONCE = 128


class KvManager:
    def __init__(self, capacity: Capacity, load: Load, *, prefix_cache: bool) -> None:
        self.transfers_done = 0  # transfer groups, as the worker last reported
        self._load = load
        self._block_size = size = capacity.block_size
        self._host = HostCache(capacity, load)
        self._pool = BlockPool(capacity.kv_blocks, on_evict=self._host.save)
        self._caching = prefix_cache
        # Blocks are saved ahead of need, enough of them for the plans in flight.
        self._blank_reserve = min(2 * capacity.max_batch_tokens // size, capacity.kv_blocks // 8)
        self._kept_from_restores = self._blank_reserve // 4  # for the rows that go on decoding
        # The first in the queue, while it holds blocks that are coming back from the host.
        self._restoring: Request | None = None

    def update_gauges(self) -> None:
        self._load.held_blocks = self._pool.size - self._pool.free
        self._load.host_held_blocks = len(self._host)

    def expect(self, request: Request) -> None:
        """This request has become the first in the queue."""
        self._stop_restoring()
        self._sought_keys(request)  # hashing is better done now than when a plan is due

    def can_admit(self, request: Request, running: int) -> bool:
        return self._match(request, running) is not None

    def admit(self, request: Request, running: int, others_run: bool) -> bool:
        """Builds a block table for all its tokens, and counts the cached ones as computed.

        False if they do not fit, or if the others would have to wait for its blocks from the host.
        """
        if (cached := self._match(request, running)) is None:
            return False
        self._pool.share(cached)
        request.blocks += cached
        if self._host:
            self._restore(request, in_pieces=others_run)
            if others_run and self._host.last_group(request.blocks) > self.transfers_done:
                self._restoring = request
                return False
        self._restoring = None
        request.published_blocks, request.computed = len(request.blocks), self.slots(request)
        if request.state is State.WAITING and self._may_hit(request):
            self._load.cache_queried_tokens += request.prompt_len
            self._load.cache_hit_tokens += request.computed
            self._load.host_hit_tokens += request.restored_blocks * self._block_size
        missing = self._missing(request, request.known)
        request.blocks += [self._pool.allocate() for _ in range(missing)]
        return True

    def slots(self, request: Request) -> int:
        return len(request.blocks) * self._block_size

    def can_grow(self, lengths: dict[Request, int]) -> bool:
        return sum(self._missing(*each) for each in lengths.items()) <= self._pool.free

    def grow(self, request: Request, length: int, plan: Plan) -> bool:
        """Gives a running request slots for so many tokens. False if someone must give way."""
        missing = self._missing(request, length)
        if missing > self._pool.free:
            self._stop_restoring()
            if missing > self._pool.free:
                return False
        for _ in range(missing):
            request.blocks.append(self._pool.allocate())
            plan.block_rows.append(request.row)
            plan.block_ids.append(request.blocks[-1])
        return True

    def publish(self, request: Request) -> None:
        """Caches the blocks whose tokens are confirmed and whose KV is planned.

        Planned is enough: plans run in order, and run even if their request has ended.
        """
        start = request.published_blocks
        stop = min(request.computed, len(request.tokens)) // self._block_size
        if self._caching and stop > start and not request.isolated:
            keys = block_keys(request, self._block_size, start, stop)
            self._pool.publish(keys, request.blocks[start:stop])
            request.published_blocks = stop

    def release(self, request: Request) -> None:
        """Its full blocks stay cached. The next plan may reuse any, because plans run in order."""
        self.publish(request)
        self._pool.release(request.blocks)
        request.blocks, request.computed, request.restored_blocks = [], 0, 0
        if request is self._restoring:
            self._restoring = None

    def forget(self, request: Request) -> None:
        """Takes all that it read or wrote out of the caches."""
        self._pool.forget(request.block_keys)
        self._host.forget(request.block_keys)

    def attach_transfers(self, plan: Plan) -> None:
        if self._host.size:
            touched = [plan.block_ids, *(join.blocks for join in plan.joins)]
            plan.after_transfers = max(map(self._host.last_group, touched))
            # Saves delay a restore, and a step's tokens, which return through the same copy engine.
            blank = self._kept_from_restores if self._restoring else self._blank_reserve
            self._pool.evict_ahead(blank, most=sum(plan.counts) // self._block_size + _EXTRA_SAVES)
            plan.transfers = self._host.close_group()

    def _may_hit(self, request: Request) -> bool:
        """Prompt logprobs need every position's logits, which cached KV does not give."""
        return self._caching and not (request.sampling.prompt_logprobs or request.isolated)

    def _sought_keys(self, request: Request) -> list[bytes]:
        """The keys past its block table. Its last token is always computed, for its logits."""
        stop = (len(request.tokens) - 1) // self._block_size if self._may_hit(request) else 0
        return block_keys(request, self._block_size, len(request.blocks), stop)

    def _match(self, request: Request, running: int) -> list[int] | None:
        """The cached blocks that it lacks, or None if its tokens do not all fit."""
        cached = self._pool.find(self._sought_keys(request))
        needed = self._missing(request, request.known) - len(cached) + self._pool.count_free(cached)
        # Each running request is left a block to grow into, or it would soon undo this prefill.
        margin = 0 if request is self._restoring else running
        return cached if needed + margin <= self._pool.free else None

    def _missing(self, request: Request, length: int) -> int:
        return max(0, ceil_div(length, self._block_size) - len(request.blocks))

    def _restore(self, request: Request, in_pieces: bool) -> None:
        """Extends its block table by one piece, or up to the first block that is cached nowhere."""
        pool, host, keys = self._pool, self._host, self._sought_keys(request)
        enough = request.restored_blocks + (_RESTORES_AT_ONCE if in_pieces else len(keys))
        host.touch(keys)  # or making room for the first would push the others out
        for key in keys:
            if found := pool.find([key]):
                pool.share(found)
            elif key in host and request.restored_blocks < enough:
                found = [pool.allocate(sparing=self._kept_from_restores)]
                if key not in host:  # saving the evicted block pushed it out of a small host cache
                    pool.release(found)
                    break
                host.restore(key, found[0])
                pool.publish([key], found)
                request.restored_blocks += 1
            else:
                break
            request.blocks += found

    def _stop_restoring(self) -> None:
        if self._restoring:
            self.release(self._restoring)
