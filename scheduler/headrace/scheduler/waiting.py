"""The queue: lower priority numbers first, but nobody is overtaken for ever."""

import math
from bisect import bisect_left, insort
from collections.abc import Iterator
from operator import attrgetter

from headrace.scheduler.request import Request

# After this many admissions past it, the oldest request goes first. Counting turns rather than
# ageing the priority keeps the wait bounded however far apart the callers' numbers are.
MAX_OVERTAKES = 8

by_rank = attrgetter("rank")
by_arrival = attrgetter("arrival")


class WaitingQueue:
    def __init__(self) -> None:
        self._ranked: list[Request] = []
        self._oldest_first: list[Request] = []
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._ranked)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._ranked)

    def peek(self) -> Request:
        return self._ranked[0]

    def push(self, request: Request) -> None:
        insort(self._ranked, request, key=by_rank)
        insort(self._oldest_first, request, key=by_arrival)

    def remove(self, request: Request) -> None:
        del self._ranked[bisect_left(self._ranked, request.rank, key=by_rank)]
        del self._oldest_first[bisect_left(self._oldest_first, request.arrival, key=by_arrival)]

    def take(self, request: Request) -> None:
        """Removes one that is admitted. Only a better rank counts as overtaking."""
        oldest = self._oldest_first[0]
        self.remove(request)
        if request.rank < oldest.rank:
            self._overtakes += 1
            if self._overtakes % MAX_OVERTAKES == 0:
                self.remove(oldest)
                # The new rank is for good, or it would be the first to be preempted once it ran.
                oldest.rank = (-math.inf, oldest.arrival)
                self.push(oldest)
