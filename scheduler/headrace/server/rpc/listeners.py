"""Opens gRPC's port."""

import grpc

from headrace.server.calls.security import Certificates, Reloading
from headrace.server.calls.sockets import SPARE_CALLS, join, listen
from headrace.server.settings import ServerSettings
from headrace.wire.errors import StartupError


def create_grpc_server(
    settings: ServerSettings, tls: Reloading[Certificates] | None
) -> tuple[grpc.aio.Server, int]:
    """A server that is bound but not started, and its port."""
    # gRPC's own complaint about a port is several lines long and does not say why.
    listen(settings.host, settings.port, "--port").close()
    server = grpc.aio.server(options=list(_options(settings).items()))
    address = join(settings.host, settings.port)
    try:
        if tls:
            return server, server.add_secure_port(address, _credentials(tls))
        return server, server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(f"gRPC cannot listen on {address} (--port)") from None


def _credentials(tls: Reloading[Certificates]) -> grpc.ServerCredentials:
    in_use = tls.get()

    def configuration() -> grpc.ServerCertificateConfiguration:
        pair = (in_use.key, in_use.chain)
        return grpc.ssl_server_certificate_configuration([pair], in_use.client_authorities)

    def before_handshake() -> grpc.ServerCertificateConfiguration | None:
        nonlocal in_use
        previous, in_use = in_use, tls.get()
        return None if in_use is previous else configuration()

    return grpc.dynamic_ssl_server_credentials(
        configuration(),
        before_handshake,  # type: ignore[arg-type]  # None means unchanged
        require_client_authentication=in_use.client_authorities is not None,
    )


def _options(settings: ServerSettings) -> dict[str, int]:
    most_calls = settings.max_waiting + SPARE_CALLS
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
