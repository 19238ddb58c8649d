"""Rewrites a JSON Schema as one that llguidance enforces exactly, or refuses it.

The result has only the keywords that we vouch for, and refers to nothing outside itself. It may
allow fewer values than the caller's schema, but never another.
"""

import json
import math
from typing import Any

import msgspec

from headrace.server.refusal import Refusal, invalid
from headrace.server.text.grammars.document import Document
from headrace.server.text.grammars.keywords import ENFORCED, FORMATS, REFUSED, Schema
from headrace.server.text.grammars.overlap import Overlaps

_MAX_SUBSCHEMAS = 10_000
_MAX_DEPTH = 40
_MAX_LEVELS = 127  # of objects and arrays, in any JSON that llguidance reads
_MAX_COMPARISONS = 20_000
_PATH_CHARS = 150
# llguidance holds numbers as doubles, and the bounds of a range as 64-bit integers.
_EXACT, _LARGEST = 1 << 53, 1 << 63
_COMBINATORS = ("$ref", "allOf", "anyOf", "oneOf", "const", "enum")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# One line, spaced as by `json.dumps` and chat templates. A fixed layout cannot run away, and makes
# all of `", "key": "` forced tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_ESCAPES = {"json_allow_general_unicode_escapes": True}
# With \u, an additional key could spell a listed one, and replace its value with any other.
_WITHOUT_ALIASES = {"json_allowed_escapes": 'nrbtf\\"'}


def checked_schema(text: str, field: str, levels_around: int = 0) -> str:
    """The text for llguidance. Raises a Refusal that names `field`, a keyword and its path.

    `levels_around` counts the objects and arrays that will hold it. Lark's `%json` has none.
    """
    schema = Rewritten(text, field).schema
    # Subschemas alone cannot go so deep.
    if (levels := _count_levels(schema)) > (most := _MAX_LEVELS - levels_around):
        raise invalid(
            f'{field} has a "const" or an "enum" that nests too deep: with the schema around it, '
            f"{levels} levels of objects and arrays, but it may have at most {most}"
        )
    return json.dumps(schema, separators=(",", ":"), ensure_ascii=False)


class Rewritten:
    def __init__(self, text: str, field: str) -> None:
        self.parts: list[tuple[str, dict[str, Any]]] = []  # by path, each before what holds it
        self._field = field
        self._document = document = Document(text, field)
        self._overlaps = Overlaps(document.resolve, min(len(text) // 2, _MAX_COMPARISONS))
        self._escapes: dict[str, Any] = _ANY_ESCAPES
        self._count = 0
        self._ranges: dict[str, str] = {}  # the names of integers' schemas, by their text
        self._names: dict[tuple[int, bool], str] = {}
        self._targets: list[tuple[Schema, str, bool]] = []  # of references; a name is an index
        root, definitions = self._rewrite(document.root, "#", False, 0), dict[str, Schema]()
        for name, (target, path, merged) in enumerate(self._targets):  # which grows meanwhile
            definitions[str(name)] = self._rewrite(target, path, merged, 0)
        definitions |= {name: json.loads(text) for text, name in self._ranges.items()}
        root = root if isinstance(root, dict) else {"allOf": [root]}
        self.schema: dict[str, Any] = root | {
            "$defs": definitions,
            "x-guidance": _LAYOUT | self._escapes,
        }

    def _rewrite(self, source: Schema, path: str, merged: bool, depth: int) -> Schema:
        """`merged` says that another subschema describes the same value, so it must stay exact."""
        self._count += 1
        if self._count > _MAX_SUBSCHEMAS or depth > _MAX_DEPTH:
            most = f"{_MAX_SUBSCHEMAS} subschemas, {_MAX_DEPTH} deep"
            raise invalid(f"{self._field} is too large: it may have at most {most}")
        if isinstance(source, bool):
            return source
        if source.get("not") in (True, {}):  # how Zod says "never"
            return False
        path = path if len(path) <= _PATH_CHARS else f"...{path[-_PATH_CHARS:]}"
        node = self._known_keywords(source, path)
        if id(source) in self._document.rebased:
            raise self._refusal("$ref", path, "is not supported below an $id of its own")
        self._check_items(node, path)
        merged = merged or _count_parts(node) > 1
        if is_integer := not merged and _is_plain_integer(node):
            # Within 64 bits, or a model could repeat a digit for ever.
            node = {"minimum": -_LARGEST, "maximum": _LARGEST} | node
        self._check_numbers(node, path)
        if "oneOf" in node and "anyOf" not in node and self._overlaps.are_exclusive(node):
            self._descend(node, path, merged, depth + 1)
            node["anyOf"] = node.pop("oneOf")
        else:
            self._descend(node, path, merged or "oneOf" in node, depth + 1)
        if "$ref" in node:
            node["$ref"] = self._refer(node["$ref"], path, merged)
        self._settle_keys(node, path, merged)
        self._replace_format(node, path)
        self.parts.append((path, node))
        if is_integer:  # a range takes half a millisecond to compile, so equal ones are shared
            name = self._ranges.setdefault(json.dumps(node), f"range{len(self._ranges)}")
            return {"$ref": f"#/$defs/{name}"}
        return node

    def _known_keywords(self, source: dict[str, Any], path: str) -> dict[str, Any]:
        node: dict[str, Any] = {}
        for keyword, value in source.items():
            if keyword in ENFORCED:
                try:
                    msgspec.convert(node.setdefault(keyword, value), ENFORCED[keyword])
                except msgspec.ValidationError as error:
                    raise self._refusal(keyword, path, f"is malformed ({error})") from None
            elif keyword in REFUSED and value not in REFUSED[keyword]:
                raise self._refusal(keyword, path, "cannot be enforced")
        return node

    def _check_items(self, node: dict[str, Any], path: str) -> None:
        """llguidance would apply `additionalItems` even where no draft does."""
        if not isinstance(node.get("items"), list):
            node.pop("additionalItems", None)
        elif "prefixItems" in node:
            raise self._refusal("items", path, "cannot be a list beside prefixItems")

    def _check_numbers(self, node: dict[str, Any], path: str) -> None:
        for keyword in ("const", "enum", "multipleOf"):
            if not _is_exact(node.get(keyword)):
                raise self._refusal(keyword, path, "cannot hold a number beyond 2^53")
        for keyword in _BOUNDS:
            if abs(bound := node.get(keyword, 0)) > _EXACT:
                if (bound > 0) != keyword.endswith("aximum"):
                    raise self._refusal(keyword, path, "cannot demand a number beyond 2^53")
                # Such a bound usually stands for a machine's type. It is rounded inwards.
                node[keyword] = int(math.nextafter(max(-_LARGEST, min(bound, _LARGEST)), 0))

    def _descend(self, node: dict[str, Any], path: str, merged: bool, depth: int) -> None:
        def below(schema: Schema, *steps: object) -> Schema:
            escaped = (str(step).replace("~", "~0").replace("/", "~1") for step in steps)
            return self._rewrite(schema, "/".join([path, *escaped]), merged, depth)

        merged = merged or ("patternProperties" in node and "properties" in node)
        for keyword, value in node.items():
            if keyword in ("properties", "patternProperties"):
                node[keyword] = {key: below(each, keyword, key) for key, each in value.items()}
            elif keyword.endswith(("Of", "items", "Items")) and isinstance(value, list):
                node[keyword] = [below(each, keyword, index) for index, each in enumerate(value)]
            elif keyword in ("items", "additionalItems", "additionalProperties"):
                node[keyword] = below(value, keyword)

    def _settle_keys(self, node: dict[str, Any], path: str, merged: bool) -> None:
        """Closes an object that lists its properties, or a model could invent more for ever."""
        listed, required = node.get("properties"), node.get("required", [])
        says_more = node.keys() & {"additionalProperties", "patternProperties", "minProperties"}
        if listed and not (merged or says_more):
            listed |= {key: True for key in required if key not in listed}
            node["additionalProperties"] = False
        if node.get("additionalProperties") is False and "patternProperties" not in node:
            return
        if listed or required or node.keys() & {"patternProperties", "minProperties"}:
            self._escapes = _WITHOUT_ALIASES
        if node.get("minProperties", 0) > len({*required}) + 1:
            raise self._refusal("minProperties", path, "cannot count keys that may be repeated")

    def _replace_format(self, node: dict[str, Any], path: str) -> None:
        name = node.pop("format", None)
        if name is None or "string" not in node.get("type", "string"):
            return
        if name not in FORMATS:
            raise self._refusal("format", path, f"must be one of {', '.join(FORMATS)}")
        node["allOf"] = [*node.get("allOf", []), FORMATS[name]]

    def _refer(self, reference: str, path: str, merged: bool) -> str:
        if (target := self._document.resolve(reference)) is None:
            why = "must point to a part of this schema, as #/$defs/name does"
            raise self._refusal("$ref", path, why)
        if (key := (id(target), merged)) not in self._names:
            self._names[key] = f"#/$defs/{len(self._targets)}"
            self._targets.append((target, reference, merged))
        return self._names[key]

    def _refusal(self, keyword: str, path: str, why: str) -> Refusal:
        """The path has the caller's keys in it, so it is quoted and stays out of the logs."""
        return invalid(f'{self._field}: "{keyword}" {why}, at', quote=f"{path}/{keyword}")


def _count_levels(schema: dict[str, Any]) -> int:
    level: list[Any] = [schema]
    count = 0
    while level:
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [each for values in inner for each in values if isinstance(each, dict | list)]
        count += 1
    return count


def _count_parts(node: dict[str, Any]) -> int:
    """How many schemas a value must fit at once here. A `type` alone does not count."""
    own = bool(node.keys() - {"type", *_COMBINATORS})
    return own + sum(len(node[k]) if k == "allOf" else 1 for k in _COMBINATORS if k in node)


def _is_plain_integer(node: dict[str, Any]) -> bool:
    kinds = node.get("type", "")
    return (
        "integer" in kinds and "number" not in kinds and node.keys() <= {"type", "format", *_BOUNDS}
    )


def _is_exact(value: Any) -> bool:
    values = [value]
    for each in values:  # which grows meanwhile
        if isinstance(each, dict | list):
            values += each.values() if isinstance(each, dict) else each
    return all(abs(each) <= _EXACT for each in values if isinstance(each, int | float))
