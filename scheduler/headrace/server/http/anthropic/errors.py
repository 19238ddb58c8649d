"""Anthropic's shape of an error."""

from http import HTTPStatus
from typing import Any

from headrace.server.http.errors import code_of, message_of
from headrace.server.refusal import PromptTooLong, Refusal

_TYPES = {
    HTTPStatus.UNAUTHORIZED: "authentication_error",
    HTTPStatus.NOT_FOUND: "not_found_error",
    HTTPStatus.REQUEST_TIMEOUT: "timeout_error",
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE: "request_too_large",
    HTTPStatus.TOO_MANY_REQUESTS: "rate_limit_error",
    HTTPStatus.INTERNAL_SERVER_ERROR: "api_error",
    HTTPStatus.SERVICE_UNAVAILABLE: "overloaded_error",
}


def error_body(refusal: Refusal) -> dict[str, Any]:
    message = message_of(refusal)
    if isinstance(refusal, PromptTooLong):
        message = f"prompt is too long: {message}"  # agents shorten their history at these words
    kind = _TYPES.get(code_of(refusal), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}
