"""A refusal in HTTP's terms. Each API puts these into a body of its own shape."""

import math
import re
from http import HTTPStatus

from headrace.server.refusal import Refusal, Status

_CODES = {
    Status.DEADLINE_EXCEEDED: HTTPStatus.REQUEST_TIMEOUT,
    Status.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    Status.INTERNAL: HTTPStatus.INTERNAL_SERVER_ERROR,
    Status.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    Status.NOT_FOUND: HTTPStatus.NOT_FOUND,
    Status.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    Status.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    Status.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    Status.UNIMPLEMENTED: HTTPStatus.BAD_REQUEST,  # clients would retry a 501
}
# The gate names fields as gRPC groups them. Over HTTP they are at the top of the request.
_GROUPS = re.compile(r"\b(?:sampling|stopping|chat)\.(?=[a-z])")
_MAX_FIELD_CHARS = 200


class HttpRefusal(Refusal):
    """A refusal that only HTTP can have, with a code of its own."""

    def __init__(
        self, code: HTTPStatus, reason: str, *, quote: str = "", allow: str | None = None
    ) -> None:
        missing = code is HTTPStatus.NOT_FOUND
        super().__init__(
            Status.NOT_FOUND if missing else Status.INVALID_ARGUMENT, reason, quote=quote
        )
        self.code = code
        self.allow = allow


class BadField(Refusal):
    def __init__(self, field: str, reason: str, quote: str = "") -> None:
        super().__init__(Status.INVALID_ARGUMENT, reason, quote=quote)
        self.field = field[:_MAX_FIELD_CHARS]


def code_of(refusal: Refusal) -> HTTPStatus:
    return refusal.code if isinstance(refusal, HttpRefusal) else _CODES[refusal.status]


def message_of(refusal: Refusal) -> str:
    return _GROUPS.sub("", refusal.reason) + refusal.details.removeprefix(refusal.reason)


def headers_of(refusal: Refusal) -> dict[str, str]:
    if ms := refusal.pushback_ms:
        # OpenAI's and Anthropic's clients prefer the second, which keeps the jitter.
        return {"Retry-After": str(math.ceil(ms / 1000)), "Retry-After-Ms": str(ms)}
    if refusal.status is Status.UNAVAILABLE:
        return {"Retry-After": "1"}
    if refusal.status is Status.UNAUTHENTICATED:
        return {"WWW-Authenticate": "Bearer"}
    return {"Allow": refusal.allow} if isinstance(refusal, HttpRefusal) and refusal.allow else {}
