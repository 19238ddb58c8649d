"""Refuses a request's bytes if they are too costly to parse, or hold a field that is unknown."""

from collections.abc import Iterator
from typing import Any

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from headrace.server.refusal import invalid
from headrace.server.requests.lanes import Encoded
from headrace.server.rpc.outline import check_outline


def check_request(request: Encoded[Any], allow_unknown: bool = False) -> None:
    """Refuses a request that is malformed, has far too many parts, or has a field unknown to us."""
    check_outline(request.data, request.message_type.DESCRIPTOR)
    message = request.parse()
    if allow_unknown:
        return
    # This test runs in C, and most requests serialize back to the very bytes that came.
    message.DiscardUnknownFields()
    known = message.SerializeToString()
    if known != request.data and len(known) != request.parse().ByteSize():
        name, number = next(_unknown_fields(request.parse()))
        raise invalid(f"this server does not know field {number} of {name}")


def _unknown_fields(message: Message) -> Iterator[tuple[str, int]]:
    if len(unknown := UnknownFieldSet(message)):
        yield message.DESCRIPTOR.full_name, unknown[0].field_number
    for field, value in message.ListFields():
        if field.message_type is None:
            continue
        if field.message_type.GetOptions().map_entry:
            parts = value.values()
        else:
            parts = value if field.is_repeated else [value]
        for part in parts:
            if isinstance(part, Message):
                yield from _unknown_fields(part)
