"""Counts the parts of a large request without parsing it.

Parsing holds the interpreter lock, so no thread can take it off the event loop. Two million empty
messages fit 4 MiB, and would pause every stream and take 100 MiB before the gate refused them.
"""

import collections
import contextlib
import functools
from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor

from headrace.server.refusal import invalid

# These exceed the gate's limits, so a request that is only a little too large gets its message.
_MAX_ENTRIES = 8192  # of one field
_MAX_ALL_ENTRIES = 4 * _MAX_ENTRIES
_MAX_SIZED_BYTES = 512 << 10
# The gate bounds these by their size, and not by their entries.
_SIZED = ("Struct", "Choices")
# Parsing this much takes a few milliseconds, whatever is in it.
_HARMLESS_BYTES = 64 << 10
# A token id takes four bytes when parsed, and some writers send each as an entry of its own.
_ID_LISTS = ("TokenIds", "DetokenizeRequest", "TokenizedInput")  # the last is vLLM's

_VARINT, _LENGTH_PREFIXED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}  # by wire type


def check_outline(data: bytes, described: Descriptor) -> None:
    if len(data) <= _HARMLESS_BYTES:
        return
    counts: collections.Counter[str] = collections.Counter()
    sizes: collections.Counter[str] = collections.Counter()
    entries = _entries(memoryview(data), described, "")
    with contextlib.suppress(IndexError):  # the bytes are malformed, which the parser will say
        for total, (name, size) in enumerate(entries):
            counts[name] += 1
            if counts[name] == _MAX_ENTRIES or total == _MAX_ALL_ENTRIES:
                ((name, count),) = counts.most_common(1)
                raise invalid(f"{name} has too many entries: at least {count}")
            if size:
                sizes[name] += size
                if sizes[name] > _MAX_SIZED_BYTES:
                    raise invalid(f"{name} is too large: it has at least {sizes[name]} bytes")


def _entries(data: memoryview, described: Descriptor, path: str) -> Iterator[tuple[str, int]]:
    """The name of each entry, with its size if that is what bounds it."""
    if described.name in _ID_LISTS:
        return
    for number, payload in _fields(data):
        field = described.fields_by_number.get(number)
        name = path + field.name if field else f"field {number} of {described.full_name}"
        inner = field.message_type if field else None
        is_sized = inner is not None and inner.name in _SIZED
        yield name, len(payload) if is_sized else 0
        if inner and not is_sized and _can_grow(inner):
            yield from _entries(payload, inner, f"{name}.")


@functools.cache
def _can_grow(described: Descriptor) -> bool:
    return any(field.is_repeated or field.message_type for field in described.fields)


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number of each field in protobuf's wire format, and its payload unless it is a varint."""
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        number, wire_type = divmod(tag, 8)
        size = _FIXED_BYTES.get(wire_type, 0)
        if wire_type == _LENGTH_PREFIXED:
            size, at = _varint(data, at)
        elif wire_type == _VARINT:
            _, at = _varint(data, at)
        yield number, data[at : at + size]
        at += size


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """The value, and where the next thing starts."""
    value = 0
    for index in range(10):
        byte = data[at + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise IndexError("a varint has at most ten bytes")
