"""The seam between HTTP and an API: a body becomes a `Job`, whose `Writer` spells the answer."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from headrace.server.refusal import Refusal
from headrace.server.requests.answers import Answers
from headrace.server.requests.lanes import Encoded
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api

encode = msgspec.json.Encoder().encode


@dataclass(frozen=True, slots=True)
class Run:
    """A job that was admitted."""

    key: str  # unique; the answer's id is made of it
    model: str
    answers: Answers
    tokenizer: Tokenizer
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


def named_event(data: dict[str, Any]) -> bytes:
    """JSON holds no line breaks, so no text can end the event."""
    return b"event: %b\ndata: %b\n\n" % (data["type"].encode(), encode(data))
