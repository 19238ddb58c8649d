"""Regexes, choices and callers' own grammars, and how a schema is handed over."""

import json

import pytest

from headrace.server.refusal import Refusal
from headrace.server.text.grammars.lark import constraint_grammar, serialize
from headrace.server.text.grammars.schema import checked_schema
from headrace.v1.inference_pb2 import Constraint
from tests.grammars import EOS, allows, matcher_of

ODD = 'a"\\/\n\x7f\0🙂 %json @x'


@pytest.mark.parametrize(
    ("form", "good", "bad"),
    [
        ({"regex": r"\d+/\w"}, "12/a", "٣/a"),
        ({"regex": 'a/ | "b"\n'}, ' "b"\n', "b"),
        ({"choices": {"values": [ODD, "a"]}}, ODD, ODD[:-1]),
        ({"choices": {"values": ["", "ab"]}}, "", "a"),
        ({"grammar": '%llguidance {}\nstart: "(" start? ")" # stop=@'}, "(())", "(()"),
        ({"grammar": 'start: "@" /<stop=>|%json/'}, "@<stop=>", "@"),
        ({"grammar": 'start: "=" %json {"format": "date"}'}, '="2024-02-29"', '="2023-02-29"'),
        ({"grammar": 'start: %json {"const": 1}'}, "1", "2"),
        ({"grammar": 'start: %json {"const": 1} "!"'}, "1!", "1"),
    ],
)
def test_what_a_form_allows(form, good, bad):
    matcher = matcher_of(**form)
    assert allows(matcher, good) and not allows(matcher, bad)


def test_a_grammar_names_a_special_token_by_its_spelling_or_its_id():
    for name in ("<|mark|>", f"<[{EOS + 1}]>"):
        matcher = matcher_of(grammar=f'start: {name} "a"')
        assert matcher.validate_tokens([EOS + 1]) == 1 and not matcher.validate_tokens([*b"a"])


def test_a_schema_is_serialized_without_lark():
    text = json.dumps({"const": ODD})
    grammar, checked = constraint_grammar(Constraint(json_schema=text)), checked_schema(text, "")
    assert serialize(grammar) == f'{{"grammars":[{{"json_schema":{checked}}}]}}'
    _, named = json.loads(serialize('start: "=" @answer', answer=grammar))["grammars"]
    assert named == {"name": "answer", "json_schema": json.loads(checked)}


@pytest.mark.parametrize(
    ("form", "template", "answer", "deepest"),
    [
        ("json_schema", '{"const": VALUE}', "VALUE", 123),
        ("json_schema", '{"enum": [VALUE]}', "VALUE", 122),
        ("json_schema", '{"items": {"$ref": "#/x"}, "x": {"const": VALUE}}', "[VALUE]", 121),
        ("grammar", 'start: %json {"const": VALUE}', "VALUE", 126),
    ],
)
def test_a_constant_nests_as_deep_as_llguidance_reads_and_is_then_refused_by_name(
    form, template, answer, deepest
):
    def nested(text, depth):
        return text.replace("VALUE", "[" * depth + "]" * depth)

    assert allows(matcher_of(**{form: nested(template, deepest)}), nested(answer, deepest))
    cause = f'constraint.{form} has a "const" or an "enum" that nests too deep'
    for depth in (deepest + 1, deepest + 3, 500):
        with pytest.raises(Refusal, match=cause):
            matcher_of(**{form: nested(template, depth)})


def test_an_error_keeps_its_line_behind_a_schema():
    assert "at 4(" in matcher_of(grammar='start: a b\na: %json {\n"const": 1}\nb: c').get_error()


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ({}, "constraint is empty"),
        ({"regex": ""}, "regex is empty"),
        ({"regex": "a" * 300_000}, "constraint.regex has 300000 bytes"),
        ({"choices": {}}, "at least one"),
        ({"choices": {"values": ["a" * 1000] * 300}}, "constraint.choices has"),
        ({"grammar": "start: @answer"}, '"@" is not supported'),
        ({"grammar": 'start: a\na[stop = "x"]: /.*/'}, '"stop" is not supported'),
        ({"grammar": "start: a\na[temperature=0.5]: /.*/"}, '"temperature" is not supported'),
        ({"grammar": '%llguidance {"allow_invalid_utf8": true}'}, '"%llguidance" is not'),
        ({"grammar": 'start: %json {"x-guidance": {"lenient": true}}'}, '"x-guidance"'),
        ({"grammar": "start: %json {"}, "%json is malformed"),
    ],
)
def test_refusals(form, cause):
    with pytest.raises(Refusal, match=cause):
        matcher_of(**form)
