"""Proves that no value fits two options of a `oneOf`, which is then the same as an `anyOf`.

llguidance tries too, but not through a `$ref`, which is how Pydantic writes each tagged union.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from headrace.server.text.grammars.keywords import Schema

_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_DEPTH = 3  # a tag is seldom deeper


class Overlaps:
    """It reads schemas that are not checked yet, and only ever proves less by skipping a part."""

    def __init__(self, resolve: Callable[[str], Schema | None], budget: int) -> None:
        self._resolve = functools.cache(resolve)
        self._budget = budget  # of comparisons, for the whole schema

    def are_exclusive(self, parent: dict[str, Any]) -> bool:
        pairs = itertools.combinations(parent["oneOf"], 2)
        return all(self._exclusive(a, b, _types(parent), _DEPTH) for a, b in pairs)

    def _exclusive(self, one: Any, other: Any, types: frozenset[str], depth: int) -> bool:
        self._budget -= 1
        if self._budget < 0 or not depth:
            return False
        a, b = self._followed(one), self._followed(other)
        if not (types := types & _types(a) & _types(b)):
            return True
        if (ours := _values(a)) and (theirs := _values(b)):
            self._budget -= len(ours) * len(theirs) // 100
            return self._budget >= 0 and not any(value in theirs for value in ours)
        return types == {"object"} and any(
            self._exclusive(_property(a, key), _property(b, key), _TYPES, depth - 1)
            for key in itertools.takewhile(lambda _: self._budget > 0, _required(a, b))
        )

    def _followed(self, schema: Any) -> dict[str, Any]:
        for _ in range(_DEPTH):
            if isinstance(schema, dict) and isinstance(schema.get("$ref"), str):
                schema = self._resolve(schema["$ref"])
        return schema if isinstance(schema, dict) else {"type": []} if schema is False else {}


def _types(schema: dict[str, Any]) -> frozenset[str]:
    names = schema.get("type", [*_TYPES])
    listed = names if isinstance(names, list) else [names]
    if len(listed) > len(_TYPES):
        return _TYPES
    return frozenset(t for t in _TYPES if t in listed or (t == "number" and "integer" in listed))


def _values(schema: dict[str, Any]) -> list[Any]:
    return [schema["const"]] if "const" in schema else _typed(schema, "enum", list)


def _required(*schemas: dict[str, Any]) -> "itertools.chain[Any]":
    return itertools.chain(*(_typed(each, "required", list) for each in schemas))


def _property(schema: dict[str, Any], key: Any) -> Any:
    rest = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    return _typed(schema, "properties", dict).get(str(key), rest)


def _typed(schema: dict[str, Any], keyword: str, kind: type) -> Any:
    return value if isinstance(value := schema.get(keyword), kind) else kind()
