"""OpenAI's shape of an error, which vLLM's routes share."""

from http import HTTPStatus
from typing import Any

from headrace.server.http.errors import BadField, HttpRefusal, code_of, message_of
from headrace.server.refusal import PromptTooLong, Refusal, Status

_TYPES_AND_CODES: dict[Status, tuple[str, str | None]] = {
    Status.INTERNAL: ("server_error", "server_error"),
    Status.NOT_FOUND: ("invalid_request_error", "model_not_found"),
    Status.RESOURCE_EXHAUSTED: ("rate_limit_error", "rate_limit_exceeded"),
    Status.UNAUTHENTICATED: ("invalid_request_error", "invalid_api_key"),
    Status.UNAVAILABLE: ("server_error", "server_error"),
}


def error_body(refusal: Refusal) -> dict[str, Any]:
    kind, code = _TYPES_AND_CODES.get(refusal.status, ("invalid_request_error", None))
    if isinstance(refusal, PromptTooLong):
        code = "context_length_exceeded"  # agents shorten their history when they see this
    elif isinstance(refusal, HttpRefusal) and code_of(refusal) is HTTPStatus.NOT_FOUND:
        code = "unknown_url"
    param = refusal.field or None if isinstance(refusal, BadField) else None
    return {"error": {"message": message_of(refusal), "type": kind, "param": param, "code": code}}
