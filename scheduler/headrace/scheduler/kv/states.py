"""Recurrent states: a slot for each running request, and snapshots for the prefix cache.

A state cannot be rewound, so a hit must end exactly where a snapshot was taken. A snapshot is a
free slot, cached under the key of the block that it follows. A prompt's run leaves it on its way.
Where the worker cannot do that, the run is cut, and the state is copied before the next.
"""

from collections.abc import Iterable
from itertools import islice, takewhile
from operator import eq

from headrace.scheduler.kv.caches import Cache
from headrace.scheduler.kv.host_cache import TransferGroups
from headrace.scheduler.kv.keys import block_keys
from headrace.scheduler.request import Request
from headrace.wire.arithmetic import ceil_div
from headrace.wire.messages import Load
from headrace.wire.plan import RESERVED_BLOCK, Capacity, Plan, Snapshot, StateCopy

_LOOKAHEAD = 16  # So many waiting requests are searched for a prefix in common.
_BLANK_SLOTS = 32  # enough for the prompts of the plans in flight
# A long prompt has waypoints: at most so many, and at least so many intervals apart.
_WAYPOINTS, _WAYPOINT_INTERVALS = 8, 16


class StateCache(Cache):
    """A request's table here is only that of its hit, until it joins and gets `state_slot`.

    Snapshots at forks stay until they are evicted. Besides, a request has one rolling snapshot: a
    long shot that moves up at each interval, and is kept once the request stops. Waypoints are long
    shots too. They spare the second prompt with a long prefix most of it, before any fork is known.
    """

    def __init__(self, index: int, capacity: Capacity, groups: TransferGroups, load: Load) -> None:
        super().__init__(index, capacity, groups, load)
        self._size, self._interval = capacity.block_size, capacity.snapshot_interval
        self._spacing, self._rows = capacity.snapshot_spacing, capacity.max_running
        self._blank_reserve = min(_BLANK_SLOTS, self.pool.size // 8)
        self._kept_from_restores = self._blank_reserve // 4
        self._copies: list[StateCopy] = []
        # The next plan's transfers run beside its copies, so what those touch is held until then.
        self._held: list[int] = []
        self._held_long_shots: list[int] = []
        # Only later plans can use these: where that plan's chunks end at forks, and inside them.
        self._promised: set[bytes] = set()
        self._inside: dict[bytes, Snapshot] = {}
        self._guesses: dict[Request, tuple[int, int]] = {}  # a slot, and the length it may hold

    def longest_hit(self, keys: list[bytes], most: int) -> int:
        return next((length for length in range(most, 0, -1) if self._has(keys[length - 1])), 0)

    def is_about_to_hit(self, request: Request) -> bool:
        """Whether one step from now it would find a later snapshot."""
        hit, seen_before, _ = request.forks
        keys = request.block_keys[hit:seen_before]
        return not (self._promised.isdisjoint(keys) and self._inside.keys().isdisjoint(keys))

    def has_room(self, table: list[int], length: int, margin: int) -> bool:
        return 1 + bool(table) - self.pool.count_held(table[-1:]) <= self.pool.free

    def join(self, request: Request, length: int) -> None:
        hit, request.blocks[self.index] = request.blocks[self.index], []
        (request.state_slot,) = self.pool.allocate(1)
        request.snapshots, request.rolling_snapshot = [len(hit)], 0
        if hit:
            self._copies.append(StateCopy(hit[-1], request.state_slot))
            self._held.append(hit[-1])

    def release(self, request: Request) -> None:
        super().release(request)
        guess, _ = self._guesses.pop(request, (RESERVED_BLOCK, 0))
        self.pool.release([request.state_slot, guess])
        self.pool.renew(_keys_at(request, [*request.snapshots, request.rolling_snapshot]))
        request.state_slot, request.snapshots, request.rolling_snapshot = RESERVED_BLOCK, [], 0

    def cut(self, request: Request, end: int, waiting: Iterable[Request]) -> int:
        """Plans the snapshots inside a chunk that could reach `end`. Returns where it stops."""
        start = request.computed
        while self.pool.free > len(self._promised):
            forks = [each for each in self._forks(request, waiting) if start < each <= end]
            if not forks:
                break
            self._leave_waypoints(request, start, fork := min(forks))
            request.snapshots.append(length := fork // self._size)
            keys = block_keys(request, self._size, length - 1, length)
            if not (self._spacing and start + self._spacing <= fork < end):
                self._promised.update(keys)
                return fork
            self._hold_snapshots(request)
            self._leave(request, start := fork, self._held)
        rolling = end - end % self._interval
        end = rolling if start < rolling and end < request.known else end
        self._leave_waypoints(request, start, end)
        return end

    def is_at_fork(self, request: Request) -> bool:
        return request.computed == request.snapshots[-1] * self._size

    def snapshot(self, request: Request) -> None:
        """Before a run: copies its state, if that may be at a fork or at the end of an interval."""
        computed = request.computed
        if request.slack:
            # Accepted drafts stop at an interval's end, so one of these guesses will be right.
            ahead = -computed % self._interval
            if ahead <= request.slack and self.pool.free:
                self._guesses[request] = self._copy(request), computed + ahead
        elif self.is_at_fork(request):
            self._hold_snapshots(request)
            if self.pool.free and (key := self._new_key(request, computed)):
                self.pool.publish([key], [slot := self._copy(request)])
                self._held.append(slot)
        elif self._is_due_to_roll(request) and (key := self._new_key(request, computed)):
            self._roll(request, computed)
            if self.pool.free:
                self.pool.publish([key], [slot := self._copy(request)])
                self._held_long_shots.append(slot)

    def settle_guess(self, request: Request) -> None:
        """The drafts that were in flight when its last run was planned have been committed."""
        if request in self._guesses:
            slot, length = self._guesses.pop(request)
            if request.computed - 1 == length and (key := self._new_key(request, length)):
                self._roll(request, length)
                self.pool.publish([key], [slot])
            self.pool.release([slot], long_shots=True)

    def touched(self, plan: Plan) -> list[int]:
        copied = [slot for each in self._copies for slot in (each.source, each.target)]
        copied += [each.slot for each in self._inside.values()]
        return copied + [join.state_slot for join in plan.joins]

    def save_ahead(self, filled: int, restoring: bool) -> None:
        # One save takes about as long as a step, so there are hardly more than slots were taken.
        blank = self._kept_from_restores if restoring else self._blank_reserve
        self.pool.evict_ahead(blank, most=1 + len(self._copies) + len(self._inside))

    def close(self, plan: Plan) -> None:
        plan.state_copies, self._copies = self._copies, []
        if self._inside:
            plan.snapshots = [*self._inside.values()]
            self.pool.publish([*self._inside], [each.slot for each in plan.snapshots])
            self._inside = {}
        self.pool.release(self._held_long_shots, long_shots=True)
        self.pool.release(self._held)
        self._held, self._held_long_shots, self._promised = [], [], set()

    def _first_needed(self, length: int) -> int:
        return max(0, length - 1)

    def _forks(self, request: Request, waiting: Iterable[Request]) -> list[int]:
        """In tokens. Each takes a slot, so it must spare a later prompt at least an interval."""
        size, interval = self._size, self._interval
        least = request.snapshots[-1] * size + interval
        shared = request.forks[1] * size, self._shared_with(request, waiting, least)
        forks = [each for each in shared if each >= least]
        if request.context_len > least:
            # Templates drop an earlier turn's reasoning, with the prompt's tokens that open it.
            forks.append((request.context_len - 1 - interval // 8) // size * size)
        return forks

    def _shared_with(self, request: Request, waiting: Iterable[Request], least: int) -> int:
        """The tokens in common with the first that shares its next block and `least` tokens."""
        size = self._size
        end = max(least, (request.computed // size + 1) * size)
        tokens = request.tokens[ahead := slice(end - self._interval, end)]
        for other in islice(waiting, _LOOKAHEAD):
            if other.tokens[ahead] == tokens:
                most = min(len(request.tokens) - 1, other.reusable) // size
                keys = (block_keys(each, size, 0, most) for each in (request, other))
                return size * len([*takewhile(bool, map(eq, *keys))])
        return 0

    def _hold_snapshots(self, request: Request) -> None:
        """Held, a prefix that many share is not pushed out by the ends of their prompts."""
        self.pool.share(earlier := self.pool.find(_keys_at(request, request.snapshots)))
        self._held += earlier

    def _leave_waypoints(self, request: Request, start: int, end: int) -> None:
        """Only while they leave a slot for each row's rolling snapshot."""
        if not self._spacing:
            return
        stride = _WAYPOINT_INTERVALS * self._interval
        stride *= ceil_div(request.context_len, _WAYPOINTS * stride)
        first = ceil_div(start + self._spacing, stride) * stride
        for tokens in range(first, min(end, request.context_len) - self._spacing, stride):
            if self.pool.free > len(self._promised) + self._rows:
                self._leave(request, tokens, self._held_long_shots)

    def _leave(self, request: Request, tokens: int, held: list[int]) -> None:
        if self.pool.free and (key := self._new_key(request, tokens)):
            held += self.pool.allocate(1)
            self._inside[key] = Snapshot(request.row, tokens, held[-1])

    def _new_key(self, request: Request, tokens: int) -> bytes | None:
        """None if that snapshot exists, or if some of those tokens are still to be confirmed."""
        if not 0 < tokens <= len(request.tokens):
            return None
        (key,) = block_keys(request, self._size, tokens // self._size - 1, tokens // self._size)
        return None if self.pool.has(key) or key in self._inside else key

    def _is_due_to_roll(self, request: Request) -> bool:
        """At an interval's end; or, if its prompt's last chunk passed one, an interval on."""
        blocks, rest = divmod(request.computed, self._size)
        behind = (blocks - max(request.snapshots[-1], request.rolling_snapshot)) * self._size
        return not request.computed % self._interval or (not rest and behind >= self._interval)

    def _roll(self, request: Request, tokens: int) -> None:
        self.pool.forget_long_shots(_keys_at(request, [request.rolling_snapshot]))
        request.rolling_snapshot = tokens // self._size

    def _copy(self, request: Request) -> int:
        (slot,) = self.pool.allocate(1)
        self._copies.append(StateCopy(request.state_slot, slot))
        return slot


def _keys_at(request: Request, lengths: list[int]) -> list[bytes]:
    return [request.block_keys[length - 1] for length in lengths if length]
