"""Checks a JSON Schema, and readies it for Lark's `%json`."""

import json

import msgspec
from llguidance import LLMatcher

from headrace.server.refusal import invalid

MAX_SOURCE_BYTES = 256 << 10
# One line, spaced as by `json.dumps` and chat templates. A fixed layout cannot run away, and makes
# all of `", "key": "` forced tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def checked_schema(text: str, field: str) -> str:
    """Raises a Refusal that names `field`, unless the whole schema can be enforced."""
    if (size := len(text.encode())) > MAX_SOURCE_BYTES:
        raise invalid(f"{field} has {size} bytes, but may have at most {MAX_SOURCE_BYTES}")
    try:
        schema = msgspec.json.decode(text, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        raise invalid(f"{field} is not a JSON object: {error}") from None
    ready = json.dumps(schema | {"x-guidance": _LAYOUT})
    if problem := LLMatcher.validate_grammar(f"start: %json {ready}"):
        raise invalid(f"{field} cannot be enforced", quote=problem)
    return ready
