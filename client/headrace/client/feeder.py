"""Keeps servers busy with many requests, and retries those that fail for a passing reason.

It never blocks, so it serves threads and asyncio alike. Its owner submits while it `has_room`,
calls `advance`, and then sleeps until it is woken or `POLL_S` has passed.
"""

import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from headrace.client.errors import HeadraceError, translate_errors
from headrace.client.pacing import Pacer
from headrace.client.retrying import Retrying, is_doubtful
from headrace.v1 import inference_pb2 as pb

POLL_S = 0.1
POLL_TIMEOUT_S = 30.0

Tag = TypeVar("Tag")
Outcome = pb.GenerateResponse | HeadraceError


class Future(Protocol):
    """What gRPC's futures and asyncio's have in common."""

    def done(self) -> bool: ...
    def result(self) -> Any: ...
    def cancel(self) -> object: ...
    def add_done_callback(self, callback: Callable[[Any], None], /) -> None: ...


@dataclass(frozen=True, slots=True)
class Calls:
    """Each starts a call, and returns at once."""

    generate: Callable[[pb.GenerateRequest], Future]
    load: Callable[[], Future]


@dataclass(frozen=True, slots=True)
class Call:
    start: Callable[[], Future]  # makes one attempt
    samples: int  # the places that it takes in a server's batch or queue


def generation(calls: Calls, request: pb.GenerateRequest) -> Call:
    return Call(partial(calls.generate, request), max(request.n, 1))


@dataclass(slots=True, eq=False)
class _Task(Generic[Tag]):
    tag: Tag
    start: Callable[[], Future]
    samples: int
    doubts: int = 0  # its doubtful failures so far


class Feeder(Generic[Tag]):
    def __init__(
        self, load: Callable[[], Future], retrying: Retrying, wake: Callable[[], None]
    ) -> None:
        """`wake` is called whenever a call ends, on a thread of gRPC's if the calls are sync."""
        self._load = load
        self._retrying = retrying
        self._wake = wake
        self._pacer = Pacer()
        self._unsent: deque[_Task[Tag]] = deque()
        self._open: dict[_Task[Tag], Future] = {}
        self._ended: deque[_Task[Tag]] = deque()  # of the open ones
        self._paused: list[tuple[float, int, _Task[Tag]]] = []  # a heap, by when they are due
        self._order = itertools.count()
        self._open_samples = self._samples = 0  # the second counts the unsent and the paused too
        self._poll: Future | None = None
        self._next_poll = 0.0
        self._has_connected = False

    @property
    def is_idle(self) -> bool:
        return not self._samples

    @property
    def has_room(self) -> bool:
        return self.is_idle or (not self._unsent and self._pacer.allows(self._samples))

    def submit(self, tag: Tag, call: Call) -> None:
        self._unsent.append(_Task(tag, call.start, call.samples))
        self._samples += call.samples
        self._send()

    def advance(self) -> tuple[Tag, Any] | None:
        """A call that has ended, if any, with its response or its own HeadraceError.

        Raises a HeadraceError if no call can succeed.
        """
        now = time.monotonic()
        self._watch_load(now)
        while self._paused and self._paused[0][0] <= now:
            self._unsent.appendleft(heapq.heappop(self._paused)[-1])
        ended = None
        while self._ended and not ended:
            ended = self._settle(self._ended.popleft(), now)
        self._send()
        return ended

    def cancel(self) -> None:
        for future in (*self._open.values(), self._poll):
            if future is not None:
                future.cancel()

    def _send(self) -> None:
        while self._unsent and self._pacer.allows(self._open_samples, self._unsent[0].samples):
            self._start(self._unsent.popleft())

    def _start(self, task: _Task[Tag]) -> None:
        def on_end(_: object) -> None:
            self._ended.append(task)
            self._wake()

        self._open_samples += task.samples
        self._open[task] = future = task.start()
        future.add_done_callback(on_end)

    def _settle(self, task: _Task[Tag], now: float) -> tuple[Tag, Any] | None:
        self._open_samples -= task.samples
        outcome = _outcome(self._open.pop(task))
        if not isinstance(outcome, HeadraceError):
            self._retrying.succeeded()
            self._pacer.finished(task.samples, now)
        elif (pause_s := self._retrying.pause_s(outcome, task.doubts)) is not None:
            task.doubts += is_doubtful(outcome)
            self._pacer.refused(self._open_samples)
            heapq.heappush(self._paused, (now + pause_s, next(self._order), task))
            return None
        self._samples -= task.samples
        return task.tag, outcome

    def _watch_load(self, now: float) -> None:
        if self._poll is not None and self._poll.done():
            load, self._poll = _outcome(self._poll), None
            if not isinstance(load, HeadraceError):
                self._has_connected = True
                self._pacer.observe(load, self._open_samples - self._ended_samples(), now)
            elif not self._has_connected:  # more likely a wrong address than an outage
                raise load
        if self._poll is None and now >= self._next_poll and not self.is_idle:
            self._poll, self._next_poll = self._load(), now + POLL_S
            self._poll.add_done_callback(lambda _: self._wake())

    def _ended_samples(self) -> int:
        return sum(task.samples for task in self._ended.copy())


def _outcome(future: Future) -> Any:
    try:
        with translate_errors():
            return future.result()
    except HeadraceError as error:
        return error
