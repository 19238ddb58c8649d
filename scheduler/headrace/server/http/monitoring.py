"""The metrics' port: /metrics and the probes, served from threads of their own."""

import asyncio
import logging
import socket
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client.exposition import choose_encoder

from headrace.server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_LOOP_TIMEOUT_S = 5
_TEXT = "text/plain; charset=utf-8"


class MonitoringServer(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, metrics: Metrics) -> None:
        super().__init__(listener.getsockname()[:2], _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.metrics = metrics
        self._loop = asyncio.get_running_loop()
        threading.Thread(target=self.serve_forever, name="monitoring", daemon=True).start()

    def loop_responds(self) -> bool:
        """A probe must fail if the event loop hangs, though these threads would still answer."""
        answered = threading.Event()
        self._loop.call_soon_threadsafe(answered.set)
        return answered.wait(_LOOP_TIMEOUT_S)

    def handle_error(self, request: Any, client_address: Any) -> None:
        hung_up = isinstance(sys.exception(), OSError) or self._loop.is_closed()
        log.log(logging.DEBUG if hung_up else logging.ERROR, "an HTTP call failed", exc_info=True)


class _Handler(BaseHTTPRequestHandler):
    server: MonitoringServer
    timeout = 10  # seconds that a silent peer may hold a thread

    def do_GET(self) -> None:
        match self.path.partition("?")[0]:
            case "/metrics":
                encode, content_type = choose_encoder(self.headers.get("Accept", ""))
                self._reply(HTTPStatus.OK, encode(self.server.metrics.registry), content_type)
            case "/healthz":
                self._probe(self.server.loop_responds())
            case "/readyz" | "/health":  # the second is vLLM's name
                self._probe(self.server.metrics.is_ready() and self.server.loop_responds())
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"try /metrics, /healthz or /readyz\n")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes and probes are not worth a line each."""

    def _probe(self, passed: bool) -> None:
        status = HTTPStatus.OK if passed else HTTPStatus.SERVICE_UNAVAILABLE
        self._reply(status, f"{status.phrase}\n".encode())

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = _TEXT) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
