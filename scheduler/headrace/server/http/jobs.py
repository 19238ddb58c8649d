"""The seam between HTTP and an API: a body becomes a `Job`, whose `Writer` spells the answer.

A writer sees the server only through these protocols, so `headrace batch` can run jobs over gRPC.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from headrace.server.refusal import Refusal
from headrace.server.requests.lanes import Encoded
from headrace.v1 import inference_pb2 as api

encode = msgspec.json.Encoder().encode


class Asked(Protocol):
    """One of a job's requests, as the server has read it."""

    @property
    def n(self) -> int: ...
    @property
    def prompt_ids(self) -> Sequence[int]: ...
    @property
    def eos_ids(self) -> Container[int]: ...


class Sample(Protocol):
    @property
    def request(self) -> Asked: ...


class Samples(Protocol):
    """Those of all of a job's requests: by request, and then by sample."""

    @property
    def generations(self) -> Sequence[Sample]: ...
    @property
    def ended(self) -> bool: ...
    def usage(self) -> api.Usage: ...


class Spelling(Protocol):
    @property
    def token_bytes(self) -> Callable[[int], bytes]: ...
    @property
    def decode(self) -> Callable[[list[int], bool], str]:
        """The second argument says whether to skip special tokens."""


@dataclass(frozen=True, slots=True)
class Run:
    """A job that was admitted."""

    key: str  # unique; the answer's id is made of it
    model: str
    answers: Samples
    tokenizer: Spelling
    created: int = field(default_factory=lambda: int(time.time()))


class Writer(ABC):
    @abstractmethod
    def whole(self, response: api.GenerateResponse) -> bytes:
        """The body of an answer that is not streamed."""

    @abstractmethod
    def events(self, response: api.GenerateResponse) -> bytes:
        """The server-sent events for what is new, and after the last response those that end."""

    @abstractmethod
    def failure(self, refusal: Refusal) -> bytes:
        """The events that end a stream which has begun."""

    def is_slow(self, response: api.GenerateResponse) -> bool:
        """Whether to write this response on a thread, because it would pause every stream."""
        return False


@dataclass(frozen=True, slots=True)
class Job:
    requests: Sequence[Encoded[api.GenerateRequest]]
    stream: bool
    writer: Callable[[Run], Writer]


def encoded(request: api.GenerateRequest) -> Encoded[api.GenerateRequest]:
    return Encoded(api.GenerateRequest, request.SerializeToString())


def weights_field(version: str) -> dict[str, str]:
    """Only a server with --admin has versions."""
    return {"weights_version": version} if version else {}


def named_event(data: dict[str, Any]) -> bytes:
    """JSON holds no line breaks, so no text can end the event."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))
