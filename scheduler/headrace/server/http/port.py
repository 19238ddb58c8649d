"""The port of the HTTP APIs: its connections, their TLS, and their part in a drain.

HTTP/1.1 has no GOAWAY, and closing an idle connection races with its next request. So in a drain
each answer says `Connection: close`, and a connection that is open is served until the end.
"""

import asyncio
import logging
import math
import resource
import socket
import ssl
import time

from aiohttp import web
from aiohttp.http import HttpProcessingError

from headrace.server.calls.draining import FLUSH_S, POLL_S
from headrace.server.calls.security import Certificates, Reloading
from headrace.server.calls.sockets import SPARE_CALLS
from headrace.server.calls.supervisor import Supervisor
from headrace.server.http.dispatcher import Dispatcher
from headrace.server.requests.frontend import Frontend

log = logging.getLogger(__name__)

# Balancers keep an idle connection for up to ten minutes, and must be the ones to close it.
_IDLE_S = 620
# gRPC, the checkpoint and the children need descriptors too.
_OTHER_FILES = 256


class HttpPort(web.Server):
    def __init__(self, frontend: Frontend, supervisor: Supervisor) -> None:
        log.addFilter(_is_our_fault)
        super().__init__(
            self._handle,
            handler_cancellation=True,  # a disconnect cancels the call
            auto_decompress=False,
            keepalive_timeout=_IDLE_S,
            access_log=None,
            logger=log,
        )
        self._frontend = frontend
        self._dispatcher = Dispatcher(frontend, supervisor)
        self.calls = self._dispatcher.calls
        self._most_connections = _allow_connections(frontend.settings.max_waiting + SPARE_CALLS)
        self._retire_at: dict[web.RequestHandler, float] = {}  # of each open connection

    async def start(self, listener: socket.socket, tls: Reloading[Certificates] | None) -> None:
        self._listener = await asyncio.get_running_loop().create_server(
            self, sock=listener, ssl=_reloading_context(tls) if tls else None, backlog=SPARE_CALLS
        )

    async def turn_away(self) -> None:
        self._listener.close()

    async def close(self) -> None:
        """Waits for idle connections too, so that a call which is on its way gets its 503."""
        deadline = time.monotonic() + FLUSH_S
        while self._retire_at and time.monotonic() < deadline:
            await asyncio.sleep(POLL_S)
        for connection in self.connections:
            connection.force_close()

    def connection_made(self, handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        age_s = self._frontend.settings.max_connection_age_s or math.inf
        self._retire_at[handler] = time.monotonic() + age_s
        # A call then lasts until the kernel has all of its answer, so a drain waits for that.
        transport.set_write_buffer_limits(high=1, low=0)
        if len(self._retire_at) > self._most_connections:
            transport.abort()

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        super().connection_lost(handler, exc)
        self._retire_at.pop(handler, None)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        retire_at = self._retire_at.get(request.protocol, 0)

        def is_last() -> bool:
            leaving = self._frontend.draining or not self._listener.is_serving()
            return leaving or time.monotonic() >= retire_at

        return await self._dispatcher.handle(request, is_last)


def _reloading_context(tls: Reloading[Certificates]) -> ssl.SSLContext:
    """asyncio keeps one context, so each handshake swaps it for the newest."""

    def before_handshake(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = tls.get().context

    context = tls.get().context
    context.sni_callback = before_handshake
    # A resumed session would let in a caller whose authority has since been removed.
    context.options |= ssl.OP_NO_TICKET
    context.num_tickets = 0
    return context


def _allow_connections(wanted: int) -> int:
    """Each call takes a descriptor, and the usual limit of 1,024 is less than the queue holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if (most := min(wanted + _OTHER_FILES, hard)) > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))
    return most - _OTHER_FILES


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a malformed request as an error, and quotes it, with any token in it."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
