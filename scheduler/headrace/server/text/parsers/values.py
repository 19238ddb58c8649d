"""Reads JSON as it arrives. What it passes on is always the beginning of valid JSON."""

import ast
import json
import re
import warnings
from collections.abc import Collection
from typing import Any

import msgspec

from headrace.server.text.json_values import MAX_DEPTH, decode, depth
from headrace.server.text.parsers import schemas
from headrace.server.text.parsers.schemas import Schema
from headrace.server.text.parsers.source import (
    MARKS,
    SPACE,
    Emit,
    Malformed,
    Source,
    Steps,
    spelled,
)

_STRING_RUN = re.compile(r'[^"\\\x00-\x1f]*')
_WORD = re.compile(r"[A-Za-z0-9+.-]*")
_MARK = re.compile(f"[{MARKS}]")
_HIGH_SURROGATE = re.compile(r"\\u[dD][89abAB]")
_MAX_PYTHON_CHARS = 16 << 10


def quoted(text: str) -> str:
    return json.dumps(spelled(text), ensure_ascii=False)


def escaped(text: str) -> str:
    return quoted(text)[1:-1]


def decoded(text: str) -> Any:
    try:
        return decode(spelled(text))
    except (msgspec.DecodeError, RecursionError):
        raise Malformed from None


def cast(text: str, types: Collection[str]) -> str:
    """JSON for a value that was written without its type. It is a string unless it fits another."""
    for candidate in (spelled(text).strip(), _from_python(text)):
        try:
            value = decoded(candidate)
        except Malformed:
            continue
        if schemas.type_of(value) in types and depth(value) < MAX_DEPTH:
            return candidate
    return quoted(text)


def _from_python(text: str) -> str:
    """Some templates print `True`, `None` and `['a']`, so their models do too."""
    text = spelled(text).strip()
    if len(text) > _MAX_PYTHON_CHARS or not text.startswith(("True", "False", "None", "[", "{")):
        return ""
    try:
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text)
        return "" if isinstance(value, tuple) else json.dumps(value)
    except (ValueError, TypeError, SyntaxError, OverflowError, MemoryError, RecursionError):
        return ""


class JsonReader:
    def __init__(self, source: Source) -> None:
        self.source = source

    def arguments(self, schema: Schema, emit: Emit) -> Steps[None]:
        """Reads an object, and passes on all but its closing brace."""
        yield from self.source.expect("{")
        emit("{")
        yield from self._items("}", emit, 1, schema)

    def whole_value(self) -> Steps[str]:
        parts: list[str] = []
        yield from self.source.span(SPACE)
        yield from self._value(parts.append, 0)
        return "".join(parts)

    def key(self, emit: Emit) -> Steps[None]:
        yield from self.string(emit)

    def opens_string(self, char: str) -> bool:
        return char == '"'

    def string(self, emit: Emit) -> Steps[None]:
        source = self.source
        yield from source.expect('"')
        emit('"')
        while True:
            yield from source.stream(
                _STRING_RUN, lambda run: emit(_MARK.sub(lambda mark: escaped(mark[0]), run))
            )
            if (char := (yield from source.peek())) != "\\":
                break
            escape = yield from source.peek(2)
            if escape == "\\u":
                escape = yield from source.peek(6)
            if _HIGH_SURROGATE.match(escape):
                escape = yield from source.peek(12)
            decoded(f'"{escape}"')
            emit(source.take(len(escape)))
        if char != '"':
            raise Malformed
        emit(source.take())

    def word(self) -> Steps[str]:
        """A number, true, false or null."""
        word = yield from self.source.span(_WORD)
        decoded(word := "null" if word == "None" else word)
        return word

    def _value(self, emit: Emit, level: int) -> Steps[None]:
        char = yield from self.source.peek()
        if self.opens_string(char):
            yield from self.string(emit)
        elif close := {"{": "}", "[": "]"}.get(char):
            if level == MAX_DEPTH:
                raise Malformed
            emit(self.source.take())
            yield from self._items(close, emit, level + 1, None)
            emit(close)
        else:
            emit((yield from self.word()))

    def _items(self, close: str, emit: Emit, level: int, schema: Schema | None) -> Steps[None]:
        source = self.source
        yield from source.stream(SPACE, emit)
        if (yield from source.accept(close)):
            return
        while True:
            types = schemas.ANY_TYPE
            if close == "}":
                key: list[str] = []
                yield from self.key(key.append)
                yield from source.expect(":")
                emit(f"{''.join(key)}:{(yield from source.span(SPACE))}")
                if schema:
                    types = schemas.types(schemas.member_schema(schema, decoded("".join(key))))
            yield from self._typed_value(emit, level, types)
            yield from source.stream(SPACE, emit)
            if (yield from source.accept(close)):
                return
            yield from source.expect(",")
            emit(",")
            yield from source.stream(SPACE, emit)

    def _typed_value(self, emit: Emit, level: int, types: frozenset[str]) -> Steps[None]:
        """Small models put quotes around numbers and lists, and leave them off numeric strings."""
        char = yield from self.source.peek()
        if self.opens_string(char) and "string" not in types:
            emit(cast(decoded((yield from self.whole_value())), types))
        elif (char.isdigit() or char == "-") and "string" in types and "number" not in types:
            emit(quoted((yield from self.word())))
        else:
            yield from self._value(emit, level)
