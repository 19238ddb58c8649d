"""OpenAI's batch format: a line of IN, and a line of OUT."""

import hashlib
import json
import re
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec import Raw, Struct

from headrace.server.http.errors import code_of
from headrace.server.http.jobs import encode
from headrace.server.http.openai.errors import error_body
from headrace.server.refusal import Refusal
from headrace.v1 import inference_pb2 as api

# OUT is all that a run keeps. A result's id ties it to its line, and has the version of that rule.
VERSION = 1
_ID_PREFIX = "batch_req_v"
_ID = re.compile(_ID_PREFIX + r"(\d{1,9})_([0-9a-f]+)")
RESULT_START = b'{"id":"' + _ID_PREFIX.encode()
_SURROGATE = re.compile(r"[\ud800-\udfff]")
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)


class BatchError(Exception):
    """Ends the run. What OUT holds stays good."""


class WrongFile(BatchError):
    """IN or OUT cannot be used, and nothing has been written."""


class BadLine(Exception):
    """A line that holds no request which could be sent."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    key: str
    text: str
    custom_id: str | None  # None if it has none, or if an earlier line has the same
    repeats: int | None  # the number of that line


class Request(Struct, forbid_unknown_fields=True):
    custom_id: str
    url: str
    body: Raw
    method: str = "POST"


class _StoredBody(Struct):
    model: str = ""  # an error has none


class _StoredResponse(Struct):
    body: _StoredBody


class Stored(Struct):
    """What resuming reads of a result."""

    id: str
    custom_id: str | None
    error: dict[str, Any] | None
    response: _StoredResponse | None = None

    @property
    def version_and_key(self) -> tuple[int, str] | None:
        return (int(found[1]), found[2]) if (found := _ID.fullmatch(self.id)) else None


@dataclass(frozen=True, slots=True)
class Result:
    line: Line
    data: bytes
    error: str | None = None
    usage: api.Usage | None = None


def key_of(text: str, copies_before: int = 0) -> str:
    """Made of what a line says and not of its place, so IN may be sorted or added to."""
    return hashlib.blake2b(f"{copies_before} {text}".encode(), digest_size=12).hexdigest()


def custom_id_of(text: str) -> str | None:
    """Raises one of UNREADABLE unless the line is a JSON object.

    This parser is lenient, so the error of a line with a NaN or half an emoji still has its id.
    """
    if not isinstance(fields := json.loads(text, strict=False), dict):
        raise ValueError("not an object")
    id = fields.get("custom_id")
    return id if isinstance(id, str) and id and not _SURROGATE.search(id) else None


def read_request(line: Line) -> Request:
    try:
        request = msgspec.json.decode(line.text, type=Request)
    except msgspec.ValidationError as error:
        raise BadLine("invalid_request", f"it is not a batch request: {error}"[:300]) from None
    except UNREADABLE as error:
        raise BadLine("invalid_json_line", f"it is not valid JSON: {error}") from None
    if line.repeats is not None:
        message = f"line {line.repeats} has the custom_id {request.custom_id!r} too"
        raise BadLine("duplicate_custom_id", message)
    if not request.custom_id:
        raise BadLine("invalid_request", "its custom_id is empty")
    if request.method.upper() != "POST":
        raise BadLine("invalid_method", f"method must be POST, not {request.method[:20]!r}")
    return request


def answered(line: Line, body: bytes, usage: api.Usage) -> Result:
    data = _result(line, _response(line, HTTPStatus.OK, Raw(body)), None)
    return Result(line, data, None, usage)


def refused(line: Line, refusal: Refusal) -> Result:
    """It has what HTTP would answer, and `error` too, so that one test finds every failure."""
    body = error_body(refusal)
    error = body["error"]
    response = _response(line, code_of(refusal), body)
    return _failed(line, response, error["code"] or error["type"], error["message"])


def rejected(line: Line, fault: BadLine) -> Result:
    return _failed(line, None, fault.code, str(fault))


def _failed(line: Line, response: dict[str, Any] | None, code: str, message: str) -> Result:
    error = {"code": code, "message": message, "line": line.number}
    return Result(line, _result(line, response, error), message)


def _response(line: Line, status: HTTPStatus, body: object) -> dict[str, Any]:
    return {"status_code": int(status), "request_id": line.key, "body": body}


def _result(line: Line, response: object, error: object) -> bytes:
    id = f"{_ID_PREFIX}{VERSION}_{line.key}"
    fields = {"id": id, "custom_id": line.custom_id, "response": response, "error": error}
    data = encode(fields)
    # JSON allows these in a string, but `str.splitlines` and some editors end a line at them.
    for mark in "\x85\u2028\u2029":
        data = data.replace(mark.encode(), b"\\u%04x" % ord(mark))
    return data + b"\n"
