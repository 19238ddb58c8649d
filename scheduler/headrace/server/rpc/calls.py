"""A gRPC call, from its headers to its status, and the set of those that are open."""

import asyncio
import time
from typing import Any, NoReturn, TypeAlias

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from headrace.server.calls.call import BaseCall, OpenCalls
from headrace.server.refusal import Refusal, Status
from headrace.v1 import inference_pb2 as api

SERVICE = api.DESCRIPTOR.services_by_name["InferenceService"]
GRPC_CODES = {status: grpc.StatusCode[status.name] for status in Status}

# A drain holds back the end of a call until at most this long before its deadline.
_HOLD_MARGIN_S = 0.1

Context: TypeAlias = "grpc.aio.ServicerContext[Any, Any]"


class Call(BaseCall):
    hang_up = grpc.aio.InternalError

    def __init__(
        self, calls: "Calls", context: Context, rpc: MethodDescriptor, generates: bool
    ) -> None:
        metadata: Any = context.invocation_metadata() or ()
        super().__init__(calls, rpc.name, dict(metadata))
        self.generates = generates
        self.polled = rpc.name.startswith(("Get", "Health"))
        self.context = context
        self.trailers: list[tuple[str, str | bytes]] = []
        self.received = asyncio.Event()  # the request has come, or never will
        self._rpc = rpc
        self._calls = calls
        self._first_write: asyncio.Task[None] | None = None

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
        if self.received.is_set():
            super().interrupt(refusal)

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

    def span(self, status: Status) -> tuple[str, dict[str, Any]]:
        name = f"{self._rpc.containing_service.full_name}/{self.method}"
        return name, {"rpc.system": "grpc", "rpc.grpc.status_code": GRPC_CODES[status].value[0]}

    async def _before_status(self) -> None:
        await self._wait_out_hold()
        # The status queues behind a write that was given up.
        self._writing_since = self._writing_since or time.monotonic()

    async def _wait_out_hold(self) -> None:
        if hold := self._calls.hold:
            remaining_s = self.context.time_remaining()
            patience_s = None if remaining_s is None else remaining_s - _HOLD_MARGIN_S
            await asyncio.wait([hold], timeout=patience_s)


class Calls(OpenCalls[Call]):
    hold: asyncio.Future[None] | None = None  # in a drain, no call ends before this
