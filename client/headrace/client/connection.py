"""How to reach a server: its address, TLS, the bearer token, retries and keepalive."""

import json
import os
import re
import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypedDict, TypeVar

import grpc

DEFAULT_TARGET = "127.0.0.1:50051"
MAX_RETRIES = 4  # gRPC makes at most five attempts

_MAX_MESSAGE_BYTES = 1 << 30
_DAY_S = 86400
_TOKEN = re.compile(r"[!-~]+")

File = str | os.PathLike[str]
Call = TypeVar("Call")


@dataclass(frozen=True)
class Tls:
    """Turns on TLS. Files are PEM."""

    ca: File | None = None  # who signed the server's certificate; default: the public authorities
    cert: File | None = None  # with `key`, for a server that wants mutual TLS
    key: File | None = None
    server_name: str | None = None  # the name in the certificate, if the target has another

    def __post_init__(self) -> None:
        if (self.cert is None) != (self.key is None):
            raise ValueError("a TLS certificate and its key must be given together")

    def credentials(self) -> grpc.ChannelCredentials:
        ca, key, cert = (
            None if file is None else Path(file).read_bytes()
            for file in (self.ca, self.key, self.cert)
        )
        # gRPC would report a bad file only as a failure to connect.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            if self.ca is not None:
                context.load_verify_locations(self.ca)
        except ssl.SSLError:
            raise ValueError(f"{self.ca} holds no PEM certificate") from None
        try:
            if self.cert is not None:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError:
            raise ValueError(
                f"{self.cert} and {self.key} are not a PEM certificate and its unencrypted key"
            ) from None
        return grpc.ssl_channel_credentials(ca, key, cert)


class ConnectionOptions(TypedDict, total=False):
    """The keyword arguments of both clients: the fields of `Connection`."""

    tls: Tls | None
    token: str | None
    retries: int
    metadata: Mapping[str, str]
    keepalive_s: float | None


@dataclass(frozen=True)
class Connection:
    target: str = DEFAULT_TARGET
    tls: Tls | None = None
    token: str | None = field(default=None, repr=False)
    retries: int = MAX_RETRIES
    metadata: Mapping[str, str] = field(default_factory=dict)  # sent with every call
    # A silent server is pinged after so long, and given as long again to answer. None is never.
    keepalive_s: float | None = 15

    def __post_init__(self) -> None:
        if not self.target or self.target.startswith(("http://", "https://")):
            raise ValueError(f"the target must be HOST:PORT, not {self.target!r}")
        if not 0 <= self.retries <= MAX_RETRIES:
            raise ValueError(f"retries must be from 0 to {MAX_RETRIES}, not {self.retries}")
        if self.keepalive_s is not None and not 1 <= self.keepalive_s <= _DAY_S:
            raise ValueError(f"keepalive_s must be None or 1 to {_DAY_S}, not {self.keepalive_s}")
        if self.token is not None and not _TOKEN.fullmatch(self.token):
            raise ValueError("a bearer token must be printable ASCII without spaces")

    def open(self) -> grpc.Channel:
        if self.tls is None:
            return grpc.insecure_channel(self.target, self._channel_options())
        return grpc.secure_channel(self.target, self.tls.credentials(), self._channel_options())

    def open_async(self) -> grpc.aio.Channel:
        if self.tls is None:
            return grpc.aio.insecure_channel(self.target, self._channel_options())
        return grpc.aio.secure_channel(self.target, self.tls.credentials(), self._channel_options())

    def call_metadata(self, extra: Mapping[str, str] | None = None) -> tuple[tuple[str, str], ...]:
        # As plain metadata, because call credentials refuse a plaintext hop to a mesh's sidecar.
        bearer = {} if self.token is None else {"authorization": f"Bearer {self.token}"}
        pairs = {**self.metadata, **bearer, **(extra or {})}
        return tuple((key.lower(), value) for key, value in pairs.items())

    def start(
        self,
        method: Callable[..., Call],
        request: object,
        timeout_s: float | None,
        metadata: Mapping[str, str] | None = None,
    ) -> Call:
        """Calls a stub's method, with the bearer token and the rest of our metadata."""
        return method(request, timeout=timeout_s, metadata=self.call_metadata(metadata))

    def _channel_options(self) -> list[tuple[str, str | int]]:
        options: list[tuple[str, str | int]] = [
            ("grpc.service_config", json.dumps(self._service_config())),
            ("grpc.max_receive_message_length", _MAX_MESSAGE_BYTES),
            # By default a request above 256 KiB, which is a long prompt, is never retried.
            ("grpc.per_rpc_retry_buffer_size", _MAX_MESSAGE_BYTES),
            # The defaults, 1 s rising to 120 s, would keep a restarted server out of reach.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 1000),
            # Otherwise a new client would inherit another's connection, and its backoff.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if self.keepalive_s is not None:
            wait_ms = round(self.keepalive_s * 1000)
            options += [
                ("grpc.keepalive_time_ms", wait_ms),
                ("grpc.keepalive_timeout_ms", wait_ms),
                # A ping that is already in flight would otherwise be given a minute.
                ("grpc.http2.ping_timeout_ms", wait_ms),
                # An idle client, too, should drop a frozen replica before it sends it a call.
                ("grpc.keepalive_permit_without_calls", 1),
                # By default the pings stop after two, and Generate is silent for much longer.
                ("grpc.http2.max_pings_without_data", 0),
            ]
        if self.tls is not None and self.tls.server_name is not None:
            options.append(("grpc.ssl_target_name_override", self.tls.server_name))
        return options

    def _service_config(self) -> dict[str, object]:
        """gRPC does the retrying: it honours pushback, and stops once a response has arrived."""
        config: dict[str, object] = {"loadBalancingConfig": [{"round_robin": {}}]}
        if self.retries:
            policy = {
                "maxAttempts": self.retries + 1,
                "initialBackoff": "0.2s",
                "maxBackoff": "2s",
                "backoffMultiplier": 2,
                # A server's gRPC cancels a call that crosses its GOAWAY. Our own cancel is final.
                "retryableStatusCodes": ["UNAVAILABLE", "RESOURCE_EXHAUSTED", "CANCELLED"],
            }
            service = {"service": "headrace.v1.InferenceService"}
            config["methodConfig"] = [{"name": [service], "retryPolicy": policy}]
        return config
