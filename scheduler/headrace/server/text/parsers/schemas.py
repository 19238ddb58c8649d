"""Reads a tool's JSON Schema, for formats whose values are not JSON or have lost their types.

A schema that is not enforced has not been checked either, so any part may have any shape. It
is read on the event loop, for each argument, so the work is bounded.
"""

from typing import Any
from urllib.parse import unquote

from headrace.server.text.grammars.keywords import ENFORCED, REFUSED

Schema = dict[str, Any]

ANY_TYPE = frozenset({"string", "number", "boolean", "null", "array", "object"})
_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array"}
_TYPES |= {dict: "object", type(None): "null"}
# Every other keyword is an annotation.
_ASSERTIONS = sorted(ENFORCED.keys() | REFUSED.keys() - {"x-guidance"})
OBJECT_KEYWORDS = frozenset({"type", "properties", "required", "additionalProperties"})
_MOST_VISITS = 64


def type_of(value: Any) -> str | None:
    return _TYPES.get(type(value))


def branches(schema: Any, root: Schema) -> list[Schema]:
    """Schemas without annotations, such that a value is valid if it meets any one of them."""
    found: list[Schema] = []
    waiting, followed = [schema], set()
    for _ in range(_MOST_VISITS):
        if not waiting:
            return found
        if (part := waiting.pop()) is False:
            continue
        match (part := _assertions(part)), len(part):
            case {"$ref": str(ref)}, 1 if (target := _resolve(ref, root)) is not None:
                waiting += [] if id(target) in followed else [target]
                followed.add(id(target))
            case {"anyOf": list(choices)}, 1:
                waiting += reversed(choices)
            case {"allOf": [only]}, 1:
                waiting.append(only)
            case {"type": list(names)}, _:
                named = dict.fromkeys(map(str, names[:_MOST_VISITS]))
                waiting += [part | {"type": name} for name in reversed(named)]
            case _:
                found.append(part)
    return [_assertions(schema)]


def types(choices: list[Schema], nested: bool = False) -> frozenset[str]:
    """At least the types that valid values have. Integers count as numbers."""
    found: set[str] = set()
    for branch in choices:
        if isinstance(name := branch.get("type"), str):
            found.add("number" if name == "integer" else name)
        elif (values := listed_values(branch)) is not None:
            found.update(filter(None, map(type_of, values)))
        elif not nested and isinstance(parts := branch.get("oneOf"), list):
            if len(parts) > _MOST_VISITS:
                return ANY_TYPE
            found |= types([_assertions(part) for part in parts], nested=True)
        else:
            return ANY_TYPE
    return frozenset(found)


def listed_values(branch: Schema) -> list[Any] | None:
    """The valid values, if the branch does nothing but list them."""
    if branch.keys() - {"type"} not in ({"enum"}, {"const"}):
        return None
    if not isinstance(values := branch.get("enum", [branch.get("const")]), list):
        return None
    if (name := branch.get("type")) == "integer":
        return [value for value in values if type_of(value) == "number" and value % 1 == 0]
    return [value for value in values if name in (None, type_of(value))]


def is_plain_string(branch: Schema) -> bool:
    return branch.get("type") == "string" and branch.keys() <= {"type", "minLength", "maxLength"}


def objects(root: Schema) -> list[Schema]:
    """The branches of a tool's parameters, whose own `type` says nothing new."""
    untyped = {key: part for key, part in _assertions(root).items() if key != "type"}
    choices = branches(untyped, root)
    return [each | {"type": "object"} for each in choices if "object" in types([each])]


def member_schema(root: Schema, key: str) -> list[Schema]:
    """The branches of one argument."""
    match objects(root):
        case [{"properties": dict(properties)}] if key in properties:
            return branches(properties[key], root)
        case [whole] if "patternProperties" not in whole:
            return branches(whole.get("additionalProperties") or {}, root)
    return [{}]


def members(branch: Schema) -> list[tuple[str, Any, bool]]:
    """For a checked object: each key that it names, its schema, and whether it is required."""
    required = dict.fromkeys(branch.get("required", ()), branch.get("additionalProperties", True))
    properties = branch.get("properties", {})
    named = properties | {key: part for key, part in required.items() if key not in properties}
    return [(key, part, key in required) for key, part in named.items() if part is not False]


def _assertions(part: Any) -> Schema:
    return {key: part[key] for key in _ASSERTIONS if key in part} if isinstance(part, dict) else {}


def _resolve(ref: str, root: Schema) -> Any:
    base, *steps = unquote(ref).split("/")
    target: Any = root if base == "#" else None
    for step in steps:
        key = step.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target
