"""What is done with each keyword of JSON Schema. Those that no draft knows are annotations."""

from typing import Annotated, Any

from msgspec import Meta

Schema = dict[str, Any] | bool
_Count = Annotated[int, Meta(ge=0, lt=1 << 32)]
_Schemas = Annotated[list[Schema], Meta(min_length=1)]

# With the type of its value. llguidance overlooks a bad one where the keyword does not apply.
ENFORCED: dict[str, Any] = {
    "$ref": str,
    "allOf": _Schemas,
    "anyOf": _Schemas,
    "oneOf": _Schemas,
    "type": str | list[str],
    "const": Any,
    "enum": list[Any],
    "minimum": int | float,
    "maximum": int | float,
    "multipleOf": int | float,
    **dict.fromkeys(["exclusiveMinimum", "exclusiveMaximum"], int | float | bool),
    "minLength": _Count,
    "maxLength": _Count,
    "pattern": str,
    "format": str,
    "items": Schema | list[Schema],
    "prefixItems": list[Schema],
    "additionalItems": Schema,
    "minItems": _Count,
    "maxItems": _Count,
    "minProperties": _Count,
    "maxProperties": _Count,
    "properties": dict[str, Schema],
    "patternProperties": dict[str, Schema],
    "additionalProperties": Schema,
    "required": list[str],
}

# With the values for which it demands nothing, and so can be left out.
REFUSED: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
    **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], (True, {})),
    **dict.fromkeys(["dependencies", "dependentRequired", "dependentSchemas"], ({},)),
    **dict.fromkeys(["not", "if", "contains", "$dynamicRef", "$recursiveRef"], ()),
    **dict.fromkeys(["disallow", "divisibleBy", "extends"], ()),  # of draft 3
    "x-guidance": (),  # llguidance's options, which can switch checks off
}

_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(?:0[48]|[2468][048]|[13579][26])"
_LEAP_DAY = f"(?:[0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29"
_DAY = (
    "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
)
_DATE = f"(?:{_YEAR}-(?:{_DAY})|{_LEAP_DAY})"
_CLOCK = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](?:\.[0-9]{{1,9}})?(?:Z|[+-]{_CLOCK})"
_SEGMENT = r"(?:[A-Za-z0-9._~!$&'()*+,;=@-]|%[0-9A-Fa-f]{2})"
_TAIL = rf"(?:{_SEGMENT}|[:/?])*"
_RELATIVE = rf"/?(?:{_SEGMENT}+(?:/(?:{_SEGMENT}|:)*)*)?(?:\?{_TAIL})?(?:#{_TAIL})?"

# What stands in for a format. llguidance alone allows the year 0, February 29 and a 60th second
# at any time, and host names of any length.
FORMATS: dict[str, dict[str, Any]] = {
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}T{_TIME}$"},
    "hostname": {"format": "hostname", "maxLength": 253},
    "uri-reference": {"anyOf": [{"format": "uri"}, {"pattern": f"^{_RELATIVE}$"}]},
    **{name: {"format": name} for name in ("duration", "email", "ipv4", "ipv6", "uri", "uuid")},
}
