"""How a call ends. Each transport maps a status to a code of its own."""

import random
from enum import Enum, auto

_QUOTE_CHARS = 200
# The jitter keeps callers that were refused together from retrying together.
_PUSHBACK_MS = (250, 1000)


class Status(Enum):
    """The names are those of google.rpc.Code, and appear in logs and metrics."""

    OK = auto()
    CANCELLED = auto()
    DEADLINE_EXCEEDED = auto()
    FAILED_PRECONDITION = auto()
    INTERNAL = auto()
    INVALID_ARGUMENT = auto()
    NOT_FOUND = auto()
    RESOURCE_EXHAUSTED = auto()
    UNAUTHENTICATED = auto()
    UNAVAILABLE = auto()
    UNIMPLEMENTED = auto()


class Refusal(Exception):
    """Ends one call with a status. `quote` may hold the caller's text, so it is never logged."""

    def __init__(
        self, status: Status, reason: str, *, quote: str = "", pushback_ms: int | None = None
    ) -> None:
        super().__init__(reason)
        self.status = status
        self.reason = reason
        self.pushback_ms = pushback_ms
        self.details = f"{reason}: {quote[:_QUOTE_CHARS]!r}" if quote else reason


class PromptTooLong(Refusal):
    """HTTP's APIs have a code of their own for this, on which agents shorten their history."""

    def __init__(self, reason: str) -> None:
        super().__init__(Status.INVALID_ARGUMENT, reason)


def invalid(reason: str, quote: str = "") -> Refusal:
    return Refusal(Status.INVALID_ARGUMENT, reason, quote=quote)


def overloaded(reason: str) -> Refusal:
    return Refusal(Status.RESOURCE_EXHAUSTED, reason, pushback_ms=random.randint(*_PUSHBACK_MS))


def unavailable(reason: str) -> Refusal:
    return Refusal(Status.UNAVAILABLE, reason)
