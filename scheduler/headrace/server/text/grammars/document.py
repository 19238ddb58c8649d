"""A caller's JSON Schema as it was sent, and the references within it."""

import json
from typing import Any
from urllib.parse import unquote

import msgspec

from headrace.server.refusal import invalid
from headrace.server.text.grammars.keywords import Schema

MAX_SOURCE_BYTES = 256 << 10


def check_size(size: int, field: str) -> None:
    if size > MAX_SOURCE_BYTES:
        raise invalid(f"{field} has {size} bytes, but may have at most {MAX_SOURCE_BYTES}")


class Document:
    def __init__(self, text: str, field: str) -> None:
        def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            found: dict[str, Any] = {}
            for key, value in pairs:
                if key in found:
                    raise invalid(f"{field} has a key twice in one object", quote=key)
                found[key] = value
            return found

        check_size(len(text.encode()), field)
        try:
            msgspec.json.decode(text, type=Schema)  # unlike json, it refuses NaN and surrogates
            self.root: Schema = json.loads(text, object_pairs_hook=unique)
        except (ValueError, RecursionError) as error:
            raise invalid(f"{field} is not a JSON Schema: {error}") from None
        # The identities of the objects whose `$ref` is relative to an inner `$id`.
        self.rebased = _rebased(self.root) if '"$id"' in text else set()

    def resolve(self, reference: str) -> Schema | None:
        """Follows a JSON pointer. No other document is ever looked for."""
        name, _, pointer = reference.partition("#")
        anchor, *steps = unquote(pointer).split("/")
        if anchor or name not in ("", _base(self.root, "$id"), _base(self.root, "id")):
            return None
        found: Any = self.root
        for step in steps:
            key = step.replace("~1", "/").replace("~0", "~")
            try:
                found = found[int(key) if isinstance(found, list) and key.isdigit() else key]
            except (LookupError, TypeError, ValueError):
                return None
        return found if isinstance(found, dict | bool) else None


def _base(value: Any, keyword: str) -> str:
    name = value.get(keyword) if isinstance(value, dict) else None
    return name.partition("#")[0] if isinstance(name, str) else ""


def _rebased(root: Schema) -> set[int]:
    values: list[tuple[Any, bool]] = [(root, False)]
    for value, below in values:  # which grows meanwhile
        if isinstance(value, dict | list):
            inner = value.values() if isinstance(value, dict) else value
            values += ((each, below or bool(_base(each, "$id"))) for each in inner)
    return {id(v) for v, below in values if below and isinstance(v, dict) and "$ref" in v}
