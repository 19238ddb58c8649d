"""Reads the JSON that a chat carries, within bounds, as values for its template."""

from collections.abc import Callable
from typing import Any

import msgspec
from google.protobuf import struct_pb2

from headrace.server.refusal import invalid

MAX_DEPTH = 64
# This bounds the time for which one chat can hold the interpreter lock.
_MAX_VALUES = 1 << 17
# A number beyond a double's range is valid JSON, and grammars allow it.
decode = msgspec.json.Decoder(float_hook=float).decode
_decode_object = msgspec.json.Decoder(dict[str, Any], float_hook=float).decode


def check_brackets(text: str, field: str) -> None:
    """Millions of tiny lists would take seconds to build, before they could be counted."""
    if text.count("[") + text.count("{") > _MAX_VALUES:
        raise invalid(f"{field} has more than {_MAX_VALUES} opening brackets")


def decode_object(text: str, field: str) -> dict[str, Any]:
    check_brackets(text, field)
    try:
        return _decode_object(text)
    except msgspec.DecodeError as error:
        raise invalid(f"{field} is not a JSON object: {error}") from None
    except RecursionError:
        raise invalid(f"{field} is nested more than {MAX_DEPTH} deep") from None


def depth(value: Any) -> int:
    """How many objects and arrays lie within each other."""
    levels, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        levels += 1
        level = [v for each in level for v in (each.values() if isinstance(each, dict) else each)]
    return levels


class TemplateValues:
    """Makes one chat's values. Every string in them, keys too, passes through `protect`."""

    def __init__(self, protect: Callable[[str], str]) -> None:
        self.protect = protect
        self._room = _MAX_VALUES

    def of_json(self, text: str, field: str) -> dict[str, Any]:
        copy: dict[str, Any] = self.of(decode_object(text, field), field)
        return copy

    def of(self, value: Any, field: str, level: int = 0) -> Any:
        if isinstance(value, str):
            return self.protect(value)
        if not isinstance(value, dict | list):
            return value
        if level == MAX_DEPTH:
            raise invalid(f"{field} is nested more than {MAX_DEPTH} deep")
        self._room -= len(value)
        if self._room < 0:
            raise invalid(f"with {field}, the chat has more than {_MAX_VALUES} JSON values")
        if isinstance(value, list):
            return [self.of(item, field, level + 1) for item in value]
        return {self.protect(key): self.of(item, field, level + 1) for key, item in value.items()}

    def of_struct(self, struct: struct_pb2.Struct) -> dict[str, Any]:
        # A protobuf map has no order, and the same request should always give the same prompt.
        return {self.protect(k): self._of_value(struct.fields[k]) for k in sorted(struct.fields)}

    def _of_value(self, value: struct_pb2.Value) -> Any:
        match value.WhichOneof("kind"):
            case "string_value":
                return self.protect(value.string_value)
            case "number_value":
                number = value.number_value
                return int(number) if number.is_integer() else number
            case "bool_value":
                return value.bool_value
            case "struct_value":
                return self.of_struct(value.struct_value)
            case "list_value":
                return [self._of_value(item) for item in value.list_value.values]
        return None
