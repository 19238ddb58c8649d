"""Whose prompt goes next in a step: one that is open, or one from the queue.

Urgent prompts pass others, and short ones pass long ones. Equals keep their order, since taking
turns would only make all of them late.
"""

from collections import deque
from itertools import islice

from headrace.scheduler.budget import TokenBudget
from headrace.scheduler.kv.manager import KvManager
from headrace.scheduler.request import Request
from headrace.scheduler.waiting import WaitingQueue, by_arrival

# A prompt is long if it needs more than a whole step. Each holds all its blocks while it is open.
MAX_LONG_PROMPTS = 4
# After so many steps in a row without its share, the oldest open prompt goes first.
MAX_PASSES = 3
_SHARE = 1 / (1 + MAX_PASSES)
_SHORTER = 2  # A newcomer passes a prompt that lacks at least this many times its own tokens.
_LOOKAHEAD = 16  # So many waiting requests are searched for one that may pass.


class Turns:
    """The order of one step's prompts. The caller plans a chunk for each, and reports it."""

    def __init__(
        self, opened: list[Request], waiting: WaitingQueue, kv: KvManager, budget: TokenBudget
    ) -> None:
        self._waiting, self._kv, self._budget = waiting, kv, budget
        self._whole_step = budget.grant(0, budget.tokens)
        self._due = deque(sorted(opened, key=lambda each: (each.priority, each.lacking)))
        self._oldest = oldest = min(opened, key=by_arrival, default=None)
        self._overdue = oldest if oldest and oldest.passes >= MAX_PASSES else None
        if self._overdue:
            self._due.remove(self._overdue)
            self._due.appendleft(self._overdue)
        self._counts: dict[Request, int] = {}
        self._long: set[Request] = set()
        self._next_keys: dict[Request, bytes] = {}
        for request in opened:
            self._note(request)

    def newcomer(self) -> Request | None:
        """The waiting request that should join before the next open prompt goes on, if any.

        Nobody passes one that only lacks room, or small requests would keep a large one out.
        """
        rival = self._due[0] if self._due else None
        if rival and rival is self._overdue:
            return None
        restoring = self._kv.restoring  # it holds blocks already
        for request in [restoring] if restoring else islice(self._waiting, _LOOKAHEAD):
            if request.has_token_in_flight:  # a join must carry every token
                return None
            if rival and not self._may_pass(request, rival):
                return None
            if not (rival or self._long or self._next_keys or self._budget.is_timed):
                return request if self._may_share_the_step(request) else None
            start = self._kv.foresee_hit(request, self._next_keys.values())
            if start is None or not self._is_short_enough(request, request.known - start, rival):
                continue
            fits = self._may_share_the_step(request) and self._budget.grant(start, 1)
            return request if fits else None
        return None

    def next_open(self) -> Request | None:
        while self._due:
            if self._may_share_the_step(request := self._due.popleft()):
                return request
        return None

    def ran(self, request: Request, count: int) -> None:
        self._counts[request] = count
        self._note(request)

    def close(self) -> None:
        if oldest := self._oldest:
            had_share = self._counts.get(oldest, 0) >= _SHARE * sum(self._counts.values())
            oldest.passes = 0 if had_share else oldest.passes + 1

    def _may_pass(self, request: Request, rival: Request) -> bool:
        """If not, neither may any behind it in the queue."""
        if request.rank[0] != rival.priority:
            return request.rank[0] < rival.priority
        return self._budget.grant(rival.computed, rival.lacking) < rival.lacking

    def _is_short_enough(self, request: Request, lacking: int, rival: Request | None) -> bool:
        if lacking > self._whole_step and len(self._long) >= MAX_LONG_PROMPTS:
            return False
        return not rival or request.rank[0] < rival.priority or _SHORTER * lacking <= rival.lacking

    def _may_share_the_step(self, request: Request) -> bool:
        return not (request.isolated and self._counts)

    def _note(self, request: Request) -> None:
        self._long.discard(request)
        self._next_keys.pop(request, None)
        if request.lacking > self._whole_step:
            self._long.add(request)
        if key := self._kv.next_key(request):
            self._next_keys[request] = key
