"""An HTTP call: its headers, and its answer as a body or a stream."""

import asyncio
import secrets
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import Any

from aiohttp import web

from headrace.server.calls.call import BaseCall, OpenCalls
from headrace.server.http.errors import code_of
from headrace.server.refusal import Refusal, Status

# A large body is sent in pieces, so that a slow reader is not taken for one that has stopped.
_PIECE_BYTES = 64 << 10
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or nginx would hold the events back
}


class HttpCall(BaseCall):
    hang_up = ConnectionError

    def __init__(
        self,
        calls: OpenCalls["HttpCall"],
        request: web.BaseRequest,
        route: str,
        generates: bool,
        is_last: Callable[[], bool],
    ) -> None:
        """`is_last` says whether the connection is to close after this call."""
        headers = {k.lower(): value for k, value in request.headers.items() if value.isascii()}
        super().__init__(calls, route, headers)
        self.generates = generates
        self.polled = request.method != "POST" and route != "unknown"
        self.key = self.fields["key"] = secrets.token_hex(12)
        self.request = request
        self.response = web.StreamResponse()
        self.failure_events: Callable[[Refusal], bytes] | None = None  # set for a stream
        self._is_last = is_last

    def expires_within(self, seconds: float) -> bool:
        return False  # HTTP has no deadlines: a caller that gives up disconnects

    def span(self, status: Status) -> tuple[str, dict[str, Any]]:
        method = self.request.method
        own: dict[str, Any] = {"http.request.method": method, "http.route": self.method}
        if self.response.prepared or status is Status.OK:
            own["http.response.status_code"] = int(HTTPStatus.OK)
        elif self.refusal:
            own["http.response.status_code"] = int(code_of(self.refusal))
        return f"{method} {self.method}", own

    async def write(self, events: bytes) -> None:
        """Adds to the stream. Interrupts the call if the caller has stopped reading."""
        self._writing_since = time.monotonic()
        if not self.response.prepared:
            self._watch_writes()
            await self._begin(HTTPStatus.OK, _STREAM_HEADERS)
        await self.response.write(events)
        self._writing_since = None

    async def end_stream(self) -> None:
        if self._writing_since:  # it was interrupted in a write, behind which nothing can be sent
            self._drop()
        elif self.refusal and self.failure_events:
            await self._finish(self.failure_events(self.refusal))
        else:
            await self._finish(b"")

    async def reply(self, code: HTTPStatus, body: bytes, headers: Mapping[str, str]) -> None:
        self.response.content_length = len(body)
        await self._begin(code, {"Content-Type": "application/json", **headers})
        await self._finish(b"" if self.request.method == "HEAD" else body)

    async def _begin(self, code: HTTPStatus, headers: Mapping[str, str]) -> None:
        self.response.set_status(code)
        # OpenAI's clients report the first as the request's id, and Anthropic's the second.
        self.response.headers.update({**headers, "X-Request-Id": self.key, "Request-Id": self.key})
        if self._is_last() or not self.request.content.is_eof():
            self.response.force_close()
        await self.response.prepare(self.request)

    async def _finish(self, data: bytes) -> None:
        """Sends the rest, after the call was recorded."""
        try:
            for start in range(0, len(data) or 1, _PIECE_BYTES):
                is_end = start + _PIECE_BYTES >= len(data)
                write = self.response.write_eof if is_end else self.response.write
                self._writing_since = time.monotonic()
                async with asyncio.timeout(self._write_timeout_s):
                    await write(data[start : start + _PIECE_BYTES])
        except TimeoutError:
            self._drop()

    def _drop(self) -> None:
        if transport := self.request.transport:
            transport.abort()
