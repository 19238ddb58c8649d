"""A gRPC call, from its headers to its status, and the set of those that are open."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any, NoReturn, TypeAlias, cast

import grpc
from google.protobuf.message import Message

from headrace.server.refusal import Refusal, Status
from headrace.server.requests.gate import MAX_LABEL_BYTES
from headrace.v1 import inference_pb2 as api

SERVICE = api.DESCRIPTOR.services_by_name["InferenceService"]
GRPC_CODES = {status: grpc.StatusCode[status.name] for status in Status}

_LOGGED_HEADERS = {"x-request-id": "x_request_id", "traceparent": "traceparent"}
# A drain holds back the end of a call until at most this long before its deadline.
_HOLD_MARGIN_S = 0.1

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Call:
    """The `Caller` of a gRPC request. Create it in the task that serves the call."""

    def __init__(self, calls: "Calls", context: Context, method: str, generates: bool) -> None:
        self.method = method
        self.generates = generates
        self.context = context
        self.arrived_at = time.monotonic()
        metadata: Any = context.invocation_metadata() or ()
        self.headers: dict[str, str] = dict(metadata)
        self.trailers: list[tuple[str, str | bytes]] = []
        self.fields: dict[str, object] = {}
        for header, field in _LOGGED_HEADERS.items():
            if header in self.headers:
                self.fields[field] = self.headers[header][:MAX_LABEL_BYTES]
        self.received = asyncio.Event()  # the request has come, or never will
        self.interruption: Refusal | None = None
        self._calls = calls
        self._task = cast(asyncio.Task[Any], asyncio.current_task())
        self._ending = False
        self._first_write: asyncio.Task[None] | None = None
        self._write_timer: asyncio.TimerHandle | None = None
        self._writing_since: float | None = None
        self.id = calls.add(self, self._task)

    async def read(self) -> bytes | None:
        """The request, or None if the caller sent none or gRPC refused it for its size."""
        try:
            data = await self.context.read()
        finally:
            self.received.set()
        self.arrived_at = time.monotonic()
        return data if isinstance(data, bytes) else None

    async def write(self, response: Message, last: bool = False) -> None:
        """Interrupts the call if the caller has stopped reading."""
        data = response.SerializeToString()
        if last:  # a caller need not wait for the status before it makes its next call
            await self._wait_out_hold()
        self._writing_since = time.monotonic()
        if self._first_write:
            await self.context.write(data)
        else:
            self._watch_writes()
            # The first write carries the headers. If it were cancelled, no status could be sent.
            self._first_write = asyncio.create_task(self.context.write(data))
            self._first_write.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([self._first_write])
            self._first_write.result()
        self._writing_since = None

    def interrupt(self, refusal: Refusal) -> None:
        """Cancels the call's method, wherever it waits, and ends the call with `refusal`."""
        if self.received.is_set() and not (self._ending or self.interruption):
            self.interruption = refusal
            self._task.cancel()

    def close(self) -> None:
        """The method is over, so nothing can interrupt it any more."""
        self._ending = True
        if self._write_timer:
            self._write_timer.cancel()

    async def succeed(self) -> None:
        await self._before_status()
        self.context.set_trailing_metadata(tuple(self.trailers))

    async def refuse(self, refusal: Refusal) -> NoReturn:
        if refusal.pushback_ms is not None:
            self.trailers.append(("grpc-retry-pushback-ms", str(refusal.pushback_ms)))
        await self._before_status()
        if self._first_write:
            await asyncio.wait([self._first_write])
        await self.context.abort(GRPC_CODES[refusal.status], refusal.details, tuple(self.trailers))

    def expires_within(self, seconds: float) -> bool:
        remaining_s = self.context.time_remaining()
        return remaining_s is not None and remaining_s <= seconds

    @property
    def blocked_s(self) -> float:
        """How long a response or the status has waited for the caller to read."""
        return time.monotonic() - self._writing_since if self._writing_since else 0

    async def _before_status(self) -> None:
        await self._wait_out_hold()
        # The status queues behind a write that was given up.
        self._writing_since = self._writing_since or time.monotonic()

    async def _wait_out_hold(self) -> None:
        if hold := self._calls.hold:
            remaining_s = self.context.time_remaining()
            patience_s = None if remaining_s is None else remaining_s - _HOLD_MARGIN_S
            await asyncio.wait([hold], timeout=patience_s)

    def _watch_writes(self) -> None:
        """One timer for the whole call costs far less than one for each write."""
        timeout_s = self._calls.write_timeout_s
        if (left_s := timeout_s - self.blocked_s) > 0:
            self._write_timer = asyncio.get_running_loop().call_later(left_s, self._watch_writes)
        else:
            reason = f"the caller has read nothing for {timeout_s:g} s"
            self.interrupt(Refusal(Status.RESOURCE_EXHAUSTED, reason))


class Calls:
    """The calls whose status has not been sent yet."""

    def __init__(self, write_timeout_s: float) -> None:
        self.write_timeout_s = write_timeout_s
        self.arrivals = 0
        self.hold: asyncio.Future[None] | None = None  # in a drain, no call ends before this
        self._open: dict[asyncio.Task[Any], Call] = {}

    def __iter__(self) -> Iterator[Call]:
        return iter(self._open.values())

    def add(self, call: Call, task: asyncio.Task[Any]) -> int:
        """Keeps `call` until `task` has sent its status, and returns its id."""
        self._open[task] = call
        task.add_done_callback(self._open.pop)
        self.arrivals += 1
        return self.arrivals

    @property
    def any_live(self) -> bool:
        """A caller that has stopped reading keeps its call open, but is not worth waiting for."""
        return any(call.blocked_s < self.write_timeout_s for call in self)
