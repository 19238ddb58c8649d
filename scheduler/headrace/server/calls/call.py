"""A call on either transport, and the set of those that are open."""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar, cast

from headrace.server.refusal import Refusal, Status
from headrace.server.requests.gate import MAX_LABEL_BYTES

_LOGGED_HEADERS = {"x-request-id": "x_request_id", "traceparent": "traceparent"}
_ids = itertools.count(1)


class BaseCall(ABC):
    """The `Caller` of a request. Create it in the task that serves the call."""

    hang_up: ClassVar[type[Exception]]  # what the transport raises once the caller has gone
    generates: bool
    polled: bool  # by balancers and start-up scripts, so it is logged only for debugging

    def __init__(self, calls: "OpenCalls[Any]", method: str, headers: Mapping[str, str]) -> None:
        self.id = next(_ids)
        self.method = method
        self.headers = headers
        self.arrived_at = time.monotonic()
        self.fields: dict[str, object] = {}
        for header, field in _LOGGED_HEADERS.items():
            if header in headers:
                self.fields[field] = headers[header][:MAX_LABEL_BYTES]
        self.refusal: Refusal | None = None  # how the call is to end, unless it succeeds
        self._task = cast(asyncio.Task[Any], asyncio.current_task())
        self._ending = False
        self._write_timeout_s = calls.write_timeout_s
        self._write_timer: asyncio.TimerHandle | None = None
        self._writing_since: float | None = None
        calls.add(self, self._task)

    @abstractmethod
    def expires_within(self, seconds: float) -> bool: ...

    @abstractmethod
    def span(self, status: Status) -> tuple[str, dict[str, Any]]:
        """The name of the call's span, and the attributes that are particular to the transport."""

    def interrupt(self, refusal: Refusal) -> None:
        """Cancels the call's method, wherever it waits, and ends the call with `refusal`."""
        if not (self._ending or self.refusal):
            self.refusal = refusal
            self._task.cancel()

    def close(self) -> None:
        """The method is over, so nothing can interrupt it any more."""
        self._ending = True
        if self._write_timer:
            self._write_timer.cancel()

    @property
    def blocked_s(self) -> float:
        """How long a response or the status has waited for the caller to read."""
        return time.monotonic() - self._writing_since if self._writing_since else 0

    def _watch_writes(self) -> None:
        """One timer for the whole call costs far less than one for each write."""
        if (left_s := self._write_timeout_s - self.blocked_s) > 0:
            self._write_timer = asyncio.get_running_loop().call_later(left_s, self._watch_writes)
        else:
            reason = f"the caller has read nothing for {self._write_timeout_s:g} s"
            self.interrupt(Refusal(Status.RESOURCE_EXHAUSTED, reason))


AnyCall = TypeVar("AnyCall", bound=BaseCall)


class OpenCalls(Generic[AnyCall]):
    """One transport's calls whose end has not been sent yet."""

    def __init__(self, write_timeout_s: float) -> None:
        self.write_timeout_s = write_timeout_s
        self.arrivals = 0
        self._open: dict[asyncio.Task[Any], AnyCall] = {}

    def __iter__(self) -> Iterator[AnyCall]:
        return iter(self._open.values())

    def add(self, call: AnyCall, task: asyncio.Task[Any]) -> None:
        """Keeps `call` until `task` is done."""
        self._open[task] = call
        task.add_done_callback(self._open.pop)
        self.arrivals += 1

    @property
    def any_live(self) -> bool:
        """A caller that has stopped reading keeps its call open, but is not worth waiting for."""
        return any(call.blocked_s < self.write_timeout_s for call in self)
