"""Opens the two ports."""

import socket

import grpc

from headrace.server.rpc.security import tls_credentials
from headrace.server.settings import ServerSettings
from headrace.wire.errors import StartupError

# Besides the queue, gRPC must hold the largest batch, and calls that are about to be refused.
_SPARE_CALLS = 8192


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        cause = str(error).partition(" (while")[0]
        raise StartupError(f"cannot listen on {join(host, port)} ({flag}): {cause}") from None


def create_grpc_server(settings: ServerSettings) -> tuple[grpc.aio.Server, int]:
    """A server that is bound but not started, and its port."""
    credentials = tls_credentials(settings)
    # gRPC's own complaint about a port is several lines long and does not say why.
    listen(settings.host, settings.port, "--port").close()
    server = grpc.aio.server(options=list(_options(settings).items()))
    address = join(settings.host, settings.port)
    try:
        if credentials:
            return server, server.add_secure_port(address, credentials)
        return server, server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"gRPC cannot listen on {address} (--port)") from None


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _options(settings: ServerSettings) -> dict[str, int]:
    most_calls = settings.max_waiting + _SPARE_CALLS
    options = {
        "grpc.so_reuseport": 0,  # or a second server would silently share the port
        "grpc.max_receive_message_length": settings.max_request_bytes,
        "grpc.max_concurrent_streams": most_calls,
        # By default gRPC cancels part of a burst of over 1,000 calls, which few clients retry.
        "grpc.server.max_pending_requests": most_calls,
        "grpc.server.max_pending_requests_hard_limit": 2 * most_calls,
        # Find callers that have vanished, and let proxies ping as often as every second.
        "grpc.keepalive_time_ms": 60_000,
        "grpc.keepalive_timeout_ms": 20_000,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 500,
    }
    if settings.max_connection_age_s is not None:
        # No grace period is set, so the streams of an old connection run to their end.
        options["grpc.max_connection_age_ms"] = int(settings.max_connection_age_s * 1000)
    return options
