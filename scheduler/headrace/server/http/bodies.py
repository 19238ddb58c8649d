"""Parses a request's JSON into Structs, and refuses by name whatever they do not describe.

Free-form parts, such as schemas, stay `Raw`: that keeps their key order and numbers, and however
many values they hold, no Python object is made of them here.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from headrace.server.http.errors import BadField
from headrace.server.refusal import invalid

Item = TypeVar("Item")
Int32 = Annotated[int, Meta(ge=-(1 << 31), lt=1 << 31)]
Few = Annotated[list[Item], Meta(max_length=4096)]
ABSENT = Raw(b"null")
# Parsing holds the interpreter lock, even on a thread. This many parts take tens of milliseconds.
_MAX_PARTS = 200_000


class Part(Struct, forbid_unknown_fields=True, gc=False):
    """An object within a request. A field that is `Raw`, and never read, changes no answer."""


class Body(Part):
    """A whole request. A field that is null counts as not sent, whatever its name."""

    harmless: ClassVar[frozenset[str]] = frozenset()  # these change no answer
    fixed: ClassVar[Mapping[str, Any]] = {}  # these are served with one value only
    holds_ids: ClassVar[bool] = False  # then it may have long lists, since ids are quick to parse


AnyBody = TypeVar("AnyBody", bound=Body)


def parse_body(data: bytes, kind: type[AnyBody]) -> AnyBody:
    if len(data) > _MAX_PARTS and (parts := _count_parts(data, kind.holds_ids)) > _MAX_PARTS:
        raise invalid(f"the body has {parts} keys and values, but may have at most {_MAX_PARTS}")
    own = {}
    for name, value in parse(data, dict[str, Raw]).items():
        if value == ABSENT or name in kind.harmless:
            continue
        if name in kind.__struct_encode_fields__:
            own[name] = value
        elif name not in kind.fixed:
            raise BadField(name, "this server does not support the field", quote=name)
        elif not _is(value, kind.fixed[name], name):
            only = msgspec.json.encode(kind.fixed[name]).decode()
            raise BadField(name, f"this server supports {name} only as {only}")
    return parse(msgspec.json.encode(own), kind)


def parse(data: bytes | Raw, kind: type[Item], path: str = "") -> Item:
    """`path` is the place of `data` in the request. As in vLLM, 5.0 and "5" count as 5."""
    try:
        return msgspec.json.decode(data, type=kind, strict=False)
    except msgspec.ValidationError as error:
        fault, found, inner = str(error).rpartition(" - at `$")
        fault, inner = (fault, inner[:-1]) if found else (inner, "")
        field = (path + inner).removeprefix(".")
        reason = f"this server cannot accept {field or 'the request'}"
        raise BadField(field, reason, quote=fault) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid("the body is not valid JSON", quote=str(error)) from None


def json_text(value: Raw) -> str:
    """The JSON as it was sent, or "" if there was none."""
    try:
        return "" if value == ABSENT else str(value, "utf-8")
    except UnicodeDecodeError:
        raise invalid("the body is not valid JSON: it is not UTF-8") from None


def _count_parts(data: bytes, holds_ids: bool) -> int:
    """By the separators that are outside strings. NumPy does this without the interpreter lock."""
    chars = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = ~np.logical_xor.accumulate(chars == ord('"'))
    colons, commas = (int(np.count_nonzero(outside & (chars == mark))) for mark in b":,")
    return 2 * colons if holds_ids else colons + commas


def _is(value: Raw, wanted: Any, name: str) -> bool:
    return len(value) <= 1024 and parse(value, object, name) == wanted
