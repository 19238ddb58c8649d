"""A schema is enforced whole, or refused with the keyword and its path."""

import datetime
import json
import random

import pytest

from headrace.server.refusal import Refusal, Status
from headrace.server.text.grammars.schema import checked_schema
from tests.grammars import allows, matcher_of, violation, walk

TEXT, NULL = {"type": "string"}, {"type": "null"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": [*properties]}


def tagged(*tags):
    definitions = {f"d{i}": record(kind={"const": tag}, n=NULL) for i, tag in enumerate(tags)}
    return {"oneOf": [{"$ref": f"#/$defs/{name}"} for name in definitions], "$defs": definitions}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (True, '{"a": [1, null]}', '{"a":  1}'),
        ({"type": "object"}, '{"a": 1, "b": "\\u00e9"}', '{\n"a": 1}'),
        (record(b=NULL, a=NULL), '{"b": null, "a": null}', '{"b": null, "a": null, "c": 1}'),
        ({"properties": {"a": NULL}, "required": ["b"]}, '{"b": 1}', '{"a": null}'),
        (
            record(a=NULL) | {"additionalProperties": True},
            '{"a": null, "b": 1}',
            '{"a": null, "\\u0061": 1}',
        ),
        ({"allOf": [record(a=NULL), record(b=NULL)]}, '{"a": null, "b": null}', '{"a": null}'),
        (tagged("x", "y"), '{"kind": "y", "n": null}', '{"kind": "z", "n": null}'),
        ({"oneOf": [{"const": 1}, {"const": 2}]}, "2", "3"),
        ({"type": "array", "items": {"$ref": "#"}}, "[[], [[]]]", "[1]"),
        ({"$ref": "#/x/a~1b%20c/0", "x": {"a/b c": [NULL]}}, "null", "1"),
        ({"$id": "urn:a", "$ref": "urn:a#/$defs/b", "$defs": {"b": NULL}}, "null", "1"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}, "1", "2"),
        ({"type": "integer", "minimum": 1, "exclusiveMinimum": True}, "2", "1"),
        ({"items": [NULL], "additionalItems": False}, "[null]", "[null, null]"),
        ({"type": "array", "additionalItems": NULL, "uniqueItems": False}, "[1, 1]", "1"),
        ({"type": "integer", "maximum": 2**63 - 2}, str(2**62), str(2**63 - 1)),
        ({"type": ["integer", "null"]}, str(-(2**62)), "1" + "0" * 19),
        ({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 9}, "8", "0"),
        ({"type": "number", "minimum": -1.7e308, "format": "double"}, "-1.5", '"1"'),
        ({"anyOf": [{"not": {}}, NULL], "x-label": {"not": 1}}, "null", "1"),
        (record(**{"not": NULL, "$id": NULL}), '{"not": null, "$id": null}', "{}"),
        ({"format": "time"}, '"23:59:59Z"', '"12:00:60Z"'),
        ({"format": "date", "pattern": "^2"}, '"2000-02-29"', '"1999-01-01"'),
        ({"format": "date"}, '"0001-01-01"', '"0000-01-01"'),
        ({"format": "hostname"}, '"a.b"', json.dumps("a." * 127 + "a")),
    ],
)
def test_what_a_schema_allows(schema, good, bad):
    matcher = matcher_of(json_schema=json.dumps(schema))
    assert allows(matcher, good) and not allows(matcher, bad)


def test_dates_are_those_of_the_calendar():
    matcher = matcher_of(json_schema='{"format": "date"}')
    days = [(2023, month, day) for month in range(14) for day in range(33)]
    for year, month, day in days + [(year, 2, 29) for year in range(0, 2500, 2)]:
        try:
            exists = bool(datetime.date(year, month, day))
        except ValueError:
            exists = False
        assert allows(matcher, f'"{year:04}-{month:02}-{day:02}"') == exists


@pytest.mark.parametrize(
    ("part", "keyword"),
    [
        ({"not": TEXT}, "not"),
        ({"if": TEXT, "then": NULL}, "if"),
        ({"uniqueItems": True}, "uniqueItems"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "contains": NULL}, "contains"),
        ({"divisibleBy": 2}, "divisibleBy"),
        ({"type": "string", "required": True}, "required"),
        ({"type": "null", "maxLength": "3"}, "maxLength"),
        ({"format": "colour"}, "format"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"$ref": "other.json#/a"}, "$ref"),
        ({"$ref": "#anchor"}, "$ref"),
        ({"$ref": "#/nowhere"}, "$ref"),
        ({"$id": "inner.json", "$ref": "#"}, "$ref"),
        ({"minProperties": 2}, "minProperties"),
        ({"enum": [[2**53 + 1]]}, "enum"),
        ({"minimum": 1e30}, "minimum"),
        ({"items": [NULL], "prefixItems": [TEXT]}, "items"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_path(part, keyword):
    with pytest.raises(Refusal) as caught:
        checked_schema(json.dumps(record(**{"secret/key": {"items": part}})), "the.field")
    refusal = caught.value
    assert refusal.status is Status.INVALID_ARGUMENT
    assert refusal.reason.startswith(f'the.field: "{keyword}"') and "secret" not in refusal.reason
    assert refusal.details.endswith(f"'#/properties/secret~1key/items/{keyword}'")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not a JSON Schema"),
        ("[]", "not a JSON Schema"),
        ('{"minimum": NaN}', "not a JSON Schema"),
        ('{"const": "\\ud800"}', "not a JSON Schema"),
        ('{"type": "string", "type": "null"}', "a key twice"),
        ('{"a":' * 40_000, "not a JSON Schema"),
        ('{"items":' * 50 + "{}" + "}" * 50, "40 deep"),
        (json.dumps({"anyOf": [{}] * 20_000}), "10000 subschemas"),
        (" " * (256 << 10) + "{}", "at most 262144"),
    ],
    ids=lambda value: value[:20],
)
def test_text_that_is_no_schema_or_too_large(text, cause):
    with pytest.raises(Refusal, match=cause):
        checked_schema(text, "field")


def test_a_union_whose_options_overlap_is_never_taken_for_exclusive():
    typeless = [{"properties": {"k": {"const": tag}}, "required": ["k"]} for tag in "ab"]
    for schema in (tagged("x", "y", "x"), tagged(1, 1.0), {"oneOf": typeless}):
        assert "oneOf" in matcher_of(json_schema=json.dumps(schema)).get_error()


FORMATS = "date time date-time duration email hostname ipv4 ipv6 uri uri-reference uuid"


def random_schema(draw, depth=0):
    def inner():
        return random_schema(draw, depth + 1)

    def some(**options):
        return {keyword: make() for keyword, make in options.items() if draw.random() < 0.45}

    def small():
        return draw.randrange(3)

    def keys():
        return draw.sample("abc", draw.randint(1, 2))

    kinds = [
        lambda: {"type": draw.choice(["null", "boolean", ["integer", "null"]])},
        lambda: {"enum": draw.sample([1, 2.5, "a", "é\n", None, [1], {"a": 1}], 2)},
        lambda: (
            {"type": draw.choice(["integer", "number"])}
            | some(minimum=lambda: -1.5, exclusiveMaximum=lambda: 20, multipleOf=lambda: 2)
        ),
        lambda: TEXT | {"format": draw.choice(FORMATS.split())},
        lambda: TEXT | some(minLength=small, maxLength=small, pattern=lambda: "^a|[b-d]$"),
        lambda: {"$ref": "#/$defs/pair"},
        lambda: (
            {"type": "array"}
            | some(items=inner, prefixItems=lambda: [inner()], minItems=small, maxItems=small)
        ),
        lambda: (
            {"type": "object"}
            | some(properties=lambda: {key: inner() for key in keys()}, required=keys)
            | some(additionalProperties=inner, patternProperties=lambda: {"^[a-m]": inner()})
            | some(minProperties=small)
        ),
        lambda: record(**{key: inner() for key in keys()}),
        lambda: {draw.choice(["anyOf", "oneOf", "oneOf", "allOf"]): [inner(), inner()]},
        lambda: inner() | inner(),
    ]
    return draw.choice(kinds[:6] if depth > 2 else kinds[6:] if depth == 0 else kinds)()


def test_random_walks_through_random_schemas_are_valid(schemas=400):
    draw, answers = random.Random(0), 0
    for _ in range(schemas):
        schema = random_schema(draw) | {"$defs": {"pair": record(a=NULL, b={"const": 1})}}
        try:
            matcher = matcher_of(json_schema=json.dumps(schema))
        except Refusal:
            continue
        for text in filter(None, (walk(matcher, draw, most=300) for _ in range(3))):
            assert not violation(schema, text), (schema, text)
            answers += 1
    assert answers > schemas
