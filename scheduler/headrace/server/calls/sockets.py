"""Opens a port, or says why it cannot."""

import socket

from headrace.wire.errors import StartupError

# Besides the queue, a port must hold the largest batch, and calls that are about to be refused.
SPARE_CALLS = 8192


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError) as error:
        cause = str(error).partition(" (while")[0]
        raise StartupError(f"cannot listen on {join(host, port)} ({flag}): {cause}") from None


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
