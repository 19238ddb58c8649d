"""TLS certificates and bearer tokens, both read again whenever their files change."""

import hashlib
import ipaddress
import logging
import os
import socket
import ssl
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from headrace.server.refusal import Refusal, Status
from headrace.server.settings import ServerSettings
from headrace.wire.errors import StartupError
from headrace.wire.text_file import UnreadableText, read_entries

log = logging.getLogger(__name__)

Value = TypeVar("Value")


class Reloading(Generic[Value]):
    """What `load` makes of some files. A change that does not load leaves the old value in use."""

    def __init__(self, what: str, files: Sequence[str], load: Callable[[], Value]) -> None:
        self._what = f"{what} in {', '.join(files)}"
        self._files = files
        self._load = load
        self._lock = threading.Lock()  # gRPC asks for certificates from threads of its own
        self._version = self._current_version()
        try:
            self._value = load()
        except (OSError, ValueError, UnreadableText) as error:
            raise StartupError(f"cannot load {self._what}: {error}") from None

    def get(self) -> Value:
        with self._lock:
            if (version := self._current_version()) != self._version:
                self._version = version
                try:
                    self._value = self._load()
                    log.info("reloaded %s", self._what)
                except (OSError, ValueError, UnreadableText) as error:
                    log.warning("cannot reload %s, so nothing changes: %s", self._what, error)
            return self._value

    def _current_version(self) -> object:
        try:
            return [(s.st_ino, s.st_size, s.st_ctime_ns) for s in map(os.stat, self._files)]
        except OSError:
            return None


@dataclass(frozen=True)
class Certificates:
    """The same files twice: as PEM for gRPC, and as a context for HTTP."""

    key: bytes
    chain: bytes
    client_authorities: bytes | None
    context: ssl.SSLContext


def tls_certificates(settings: ServerSettings) -> Reloading[Certificates] | None:
    cert, key, client_ca = settings.tls_cert, settings.tls_key, settings.tls_client_ca
    if cert is None and key is None and client_ca is None:
        return None
    if cert is None or key is None:
        raise StartupError("TLS needs both --tls-cert and --tls-key")

    def load() -> Certificates:
        # This also checks the pair: gRPC would accept another's key, and fail every handshake.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(cert, key, password="")
        authorities = None
        if client_ca is not None:
            context.load_verify_locations(client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
            authorities = Path(client_ca).read_bytes()
        return Certificates(Path(key).read_bytes(), Path(cert).read_bytes(), authorities, context)

    files = [cert, key] if client_ca is None else [cert, key, client_ca]
    return Reloading("the TLS certificates", files, load)


def check_admin_access(settings: ServerSettings, admin: bool) -> None:
    """Without tokens of its own, the admin service must be as private as the machine."""
    if settings.admin_token_file is not None:
        if not admin:
            raise StartupError("--admin-token-file needs --admin")
    elif admin and settings.token_file is not None:
        raise StartupError("--admin needs --admin-token-file, since --token-file does not guard it")
    elif admin and not _is_loopback(settings.host):
        raise StartupError(f"--admin on {settings.host}, beyond loopback, needs --admin-token-file")


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, ValueError):
        return False
    return all(ipaddress.ip_address(address[0]).is_loopback for *_, address in found)


class BearerTokens:
    def __init__(self, file: str) -> None:
        def load() -> set[bytes]:
            entries = read_entries(Path(file))
            tokens = [each for each in entries if each.isascii() and each.isprintable()]
            if unusable := len(entries) - len(tokens):
                cause = "not printable ASCII, which a header must be"
                log.warning("%d of the tokens in %s are ignored: %s", unusable, file, cause)
            return set(map(_digest, tokens))

        self._digests = Reloading("the bearer tokens", [file], load)
        if not self._digests.get():
            raise StartupError(f"{file} holds no bearer tokens")

    def check(self, *authorizations: str) -> None:
        """One of them must hold a known token."""
        for authorization in authorizations:
            scheme, _, token = authorization.partition(" ")
            if scheme.lower() == "bearer" and _digest(token.strip()) in self._digests.get():
                return
        reason = "send a valid token in the header 'authorization: Bearer TOKEN'"
        raise Refusal(Status.UNAUTHENTICATED, reason)


def _digest(token: str) -> bytes:
    """Digests are compared, so that a timing attack learns nothing of the tokens."""
    return hashlib.sha256(token.encode(errors="replace")).digest()
