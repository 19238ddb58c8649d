"""Lends the blocks of all caches, and caches the full ones. Its callers know only tokens."""

from collections.abc import Collection, Iterable

from headrace.scheduler.kv.caches import Cache, WindowCache
from headrace.scheduler.kv.host_cache import TransferGroups
from headrace.scheduler.kv.keys import block_keys
from headrace.scheduler.kv.states import StateCache
from headrace.scheduler.request import Request, State
from headrace.wire.arithmetic import ceil_div
from headrace.wire.messages import Load
from headrace.wire.plan import Append, Capacity, Plan


class KvManager:
    def __init__(self, capacity: Capacity, load: Load, *, prefix_cache: bool) -> None:
        self.transfers_done = 0  # transfer groups, as the worker last reported
        self._load = load
        self._block_size = capacity.block_size
        self._groups = TransferGroups()
        self._paged = [
            (WindowCache if spec.window else Cache)(index, capacity, self._groups, load)
            for index, spec in enumerate(capacity.caches)
        ]
        self._states = (
            StateCache(len(self._paged), capacity, self._groups, load) if capacity.states else None
        )
        self._snapshots = self._states if prefix_cache else None
        self._caches = [*self._paged, *filter(None, [self._states])]
        self._windows = [each for each in self._paged if isinstance(each, WindowCache)]
        # These can go on from some prefixes of what the first cache has, but not from all.
        self._choosy: list[Cache] = [*self._windows, *filter(None, [self._states])]
        self._offloading = [each for each in self._caches if each.host.size]
        self._caching = prefix_cache
        # The next to join, while it holds blocks that are coming back from the host.
        self.restoring: Request | None = None

    def update_gauges(self) -> None:
        load = self._load
        load.kv_usage = load.host_usage = 0.0
        for cache in self._paged:
            load.kv_usage = max(load.kv_usage, cache.pool.usage)
        if self._states:
            load.state_usage, load.snapshots = self._states.pool.usage, self._states.pool.cached
        for cache in self._offloading:
            load.host_usage = max(load.host_usage, len(cache.host) / cache.host.size)

    def expect(self, request: Request) -> None:
        """This request has become the first in the queue."""
        self._stop_restoring()
        self.hash_ahead(request)

    def hash_ahead(self, request: Request) -> None:
        """Hashing is better done as a request arrives than when a plan is due."""
        self._sought_keys(request)

    def next_key(self, request: Request) -> bytes | None:
        """That of the block that an open prompt computes next, if others could hit it."""
        index = request.computed // self._block_size
        if index < len(request.tokens) // self._block_size and self._is_cached(request):
            return block_keys(request, self._block_size, index, index + 1)[0]
        return None

    def foresee_hit(self, request: Request, upcoming: Collection[bytes]) -> int | None:
        """The most tokens that it would find cached. None if it should wait for upcoming blocks."""
        if request.blocks:
            return len(request.blocks[0]) * self._block_size
        keys = self._sought_keys(request)
        hit, _ = self._longest_hit(keys)
        return hit * self._block_size if set(upcoming).isdisjoint(keys[hit:]) else None

    def can_admit(self, request: Request, running: int) -> bool:
        return self._match(request, running) is not None

    def admit(self, request: Request, running: int, others_run: bool) -> bool:
        """Builds its block tables, and counts the cached tokens as computed.

        False if it does not fit, or if the others would have to wait for its blocks from the host.
        """
        if not self._take_hit(request, running, in_pieces=others_run):
            return False
        done = self.transfers_done
        if others_run and any(each.awaits_blocks(request, done) for each in self._offloading):
            self.restoring = request
            return False
        self.restoring = None
        request.published_blocks = hit = len(request.blocks[0])
        request.computed = hit * self._block_size
        is_new = request.state is State.WAITING and request.group in (0, request.id)
        if is_new and self._caching and self._may_hit(request):
            restored = sum(index < hit for index in request.restored_blocks)
            self._load.cache_queried_tokens += request.prompt_len
            self._load.cache_hit_tokens += request.computed
            self._load.host_hit_tokens += restored * self._block_size
            if self._states:
                self._load.snapshot_missed_tokens += (request.forks[1] - hit) * self._block_size
        for cache in self._caches:
            cache.join(request, ceil_div(request.known, self._block_size))
        return True

    def can_grow(self, lengths: dict[Request, int]) -> bool:
        blocks = {each: ceil_div(length, self._block_size) for each, length in lengths.items()}
        return all(
            sum(max(0, count - len(each.blocks[cache.index])) for each, count in blocks.items())
            <= cache.pool.free
            for cache in self._paged
        )

    def grow(self, request: Request, length: int, plan: Plan) -> bool:
        """Gives a running request slots for so many tokens. False if someone must give way."""
        blocks, tables = ceil_div(length, self._block_size), request.blocks
        for cache in self._paged:
            if blocks - len(tables[cache.index]) > cache.pool.free:
                return self._stop_restoring() and self.grow(request, length, plan)
        for cache in self._paged:
            if (missing := blocks - len(tables[cache.index])) > 0:
                new = cache.pool.allocate(missing)
                tables[cache.index] += new
                plan.appends.append(Append(cache.index, request.row, new))
        return True

    def grow_for_chunk(
        self, request: Request, wanted: int, plan: Plan, waiting: Iterable[Request]
    ) -> int:
        """Returns how many of its next tokens to run. Admission or `grow` left room for one."""
        length = request.computed + wanted
        for cache in self._windows:
            length = min(length, cache.reach(request) * self._block_size)
        if self._snapshots and not request.isolated:
            length = self._snapshots.cut(request, length, waiting)
        if self._windows:
            self.grow(request, length, plan)
        return length - request.computed

    def is_at_fork(self, request: Request) -> bool:
        """Whether its chunk was cut for a snapshot's sake, and not for lack of anything."""
        return bool(self._snapshots and self._snapshots.is_at_fork(request))

    def snapshot(self, request: Request) -> None:
        """Comes before each run that may start at a block's border, except a request's first."""
        if self._snapshots and not request.isolated:
            self._snapshots.snapshot(request)

    def settle_snapshots(self, requests: list[Request]) -> None:
        """Their drafts have been committed."""
        if self._snapshots:
            for request in requests:
                self._snapshots.settle_guess(request)

    def slide_windows(self, request: Request) -> None:
        """Frees what its next run cannot attend to. With drafts, `computed` is the lower bound."""
        for cache in self._windows:
            cache.slide(request, request.computed // self._block_size)

    def publish(self, request: Request) -> None:
        """Caches the blocks whose tokens are confirmed and whose KV is planned.

        Planned is enough: plans run in order, and run even if their request has ended.
        """
        start = request.published_blocks
        stop = min(request.computed, len(request.tokens)) // self._block_size
        if stop > start and self._is_cached(request):
            keys = block_keys(request, self._block_size, start, stop)
            for cache in self._paged:
                cache.pool.publish(keys, request.blocks[cache.index][start:stop])
            request.published_blocks = stop

    def release(self, request: Request) -> None:
        """Its full blocks stay cached. The next plan may reuse any, because plans run in order."""
        self.publish(request)
        self._drop_blocks(request)
        request.computed, request.restored_blocks = 0, set()

    def forget(self, request: Request) -> None:
        """Takes all that it read or wrote out of the caches."""
        for cache in self._caches:
            cache.pool.forget(request.block_keys)
            cache.host.forget(request.block_keys)

    def clear(self) -> None:
        """Empties the caches, on the device and on the host. No request may be running."""
        self._stop_restoring()
        for cache in self._caches:
            cache.pool.clear()
            cache.host.clear()

    def attach_copies(self, plan: Plan) -> None:
        """Completes a plan with its transfers and its copies of states."""
        for cache in self._offloading:
            needed = cache.host.last_group(cache.touched(plan))
            plan.after_transfers = max(plan.after_transfers, needed)
            cache.save_ahead(sum(plan.counts) // self._block_size, bool(self.restoring))
        if self._offloading:
            plan.transfers = self._groups.close()
        if self._states:
            self._states.close(plan)

    def _is_cached(self, request: Request) -> bool:
        """Without the prefix cache, samples still share a prompt, unless that needs a snapshot."""
        shares = self._caching or bool(request.group and not self._states)
        return shares and not request.isolated

    def _may_hit(self, request: Request) -> bool:
        return self._is_cached(request) and request.sampling.first_read != 0

    def _sought_keys(self, request: Request) -> list[bytes]:
        if request.group and not self._caching:  # no key is made before this
            request.cache_salt = str(request.group)
        stop = request.reusable // self._block_size if self._is_cached(request) else 0
        return block_keys(request, self._block_size, 0, stop)

    def _match(self, request: Request, running: int) -> list[list[int]] | None:
        """The block tables of its hit, or None if it should wait for room or for a snapshot."""
        tables = request.blocks or self._find_hit(request)
        if self._snapshots and self._snapshots.is_about_to_hit(request):
            return None
        length = ceil_div(request.known, self._block_size)
        # Each running request is left a block to grow into, or it would soon undo this prefill.
        margin = 0 if request is self.restoring else running
        for cache, table in zip(self._caches, tables, strict=True):
            if not cache.has_room(table, length, margin):
                return None
        return tables

    def _find_hit(self, request: Request) -> list[list[int]]:
        """Also notes the request's forks."""
        keys = self._sought_keys(request)
        hit, seen_before = self._longest_hit(keys)
        request.forks = hit, seen_before, (request.context_len - 1) // self._block_size
        return [cache.find(keys, hit) for cache in self._caches]

    def _longest_hit(self, keys: list[bytes]) -> tuple[int, int]:
        """The longest prefix that every cache can go on from, and that the first can."""
        hit = seen_before = self._caches[0].longest_hit(keys, len(keys))
        while self._choosy:  # a hit that one of them shortens may no longer suit another
            longer, hit = hit, min(each.longest_hit(keys, hit) for each in self._choosy)
            if hit == longer:
                break
        return hit, seen_before

    def _take_hit(self, request: Request, running: int, in_pieces: bool) -> bool:
        """False if it does not fit. A hit that loses a block on its way back is sought again."""
        while (tables := self._match(request, running)) is not None:
            if not request.blocks:
                request.blocks = tables
                for cache, table in zip(self._caches, tables, strict=True):
                    cache.pool.share(table)
            if all(cache.restore(request, in_pieces) for cache in self._offloading):
                return True
            self._drop_blocks(request)
        return False

    def _drop_blocks(self, request: Request) -> None:
        for cache in self._caches if request.blocks else ():
            cache.release(request)
        request.blocks = []
        if request is self.restoring:
            self.restoring = None

    def _stop_restoring(self) -> bool:
        """False if there was nobody to take blocks from."""
        if request := self.restoring:
            self.release(request)
        return bool(request)
