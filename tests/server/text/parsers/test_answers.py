"""What models really write, beside what their templates show."""

import json
import re

import pytest

from headrace.server.refusal import Refusal
from headrace.server.text.grammars.lark import JsonSchema, serialize
from headrace.server.text.parsers import schemas
from tests.server.text.parsers.models import ONE_OF_EACH, calling, chat, model, tool

PROPERTIES = {
    "code": {"type": "string"},
    "n": {"type": "integer"},
    "list": {"type": "array"},
    "maybe": {"type": ["string", "null"]},
}
F = tool("f", {"type": "object", "properties": PROPERTIES})
CALL = '<tool_call>\n{"name": "f", "arguments": {"n": 1}}\n</tool_call>'
ONE = [("f", {"n": 1})]
NO_THINKING = '{"enable_thinking": false}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def parse(name, text, cut=False, **fields):
    m = model(name)
    return m.parse(m.answer(chat(**{"tools": [F]} | fields)), text, cut)


def xml(**values):
    lines = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in values.items())
    return f"</think>\n\n<tool_call>\n<function=f>\n{lines}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "written", "reasoning", "text", "calls"),
    [
        ("qwen3", f"<think>\nHm.\n</think>\n\nOne.\n{CALL}\nTwo.\n", "Hm.", "One.\nTwo.", ONE),
        ("qwen3", f"<think>\nHm.\n{CALL}", "Hm.", "", ONE),
        ("qwen3", f"<think>\nSay {CALL}?\n</think>\n\nNo.", f"Say {CALL}?", "No.", []),
        ("qwen3", "<think>\n\n</think>\n\n    indented \n", "", "    indented \n", []),
        ("qwen3", "Write <think> and </tool_call>.", "", "Write <think> and </tool_call>.", []),
        ("qwen3", CALL.removesuffix("</tool_call>"), "", "", ONE),
        ("qwen3", '<tool_call>{"arguments": {"n": 1}, "name": "f"}</tool_call>', "", "", ONE),
        ("qwen3", '<tool_call>{"name": "f", "arguments": "{\\"n\\": 1}"}</tool_call>', "", "", ONE),
        ("qwen3", '<tool_call>{"name": "f"}</tool_call>', "", "", [("f", {})]),
        ("qwen3", CALL + "\n" + CALL.replace('"f"', '"g"'), "", CALL.replace('"f"', '"g"'), ONE),
        ("qwen3_thinking_2507", "Hm.\n</think>\n\nYes.", "Hm.", "Yes.", []),
        (
            "qwen3_6",
            "</think><tool_call><function=f><parameter=n>1</parameter></function>",
            "",
            "",
            ONE,
        ),
        (
            "llama3_1",
            '<|python_tag|>{"type": "function", "name": "f", "parameters": {"n": "1"}}',
            "",
            "",
            ONE,
        ),
        ("llama3_1", "; ".join(['{"name": "f", "parameters": {"n": 1}}'] * 2), "", "", ONE * 2),
        ("llama3_1", '{"name": "f", "age": 3}', "", '{"name": "f", "age": 3}', []),
        ("llama3_1", "<|python_tag|>print(1)", "", "print(1)", []),
        ("mistral-v13", '[THINK]Hm.[/THINK]So.[TOOL_CALLS]f[ARGS]{"n": 1}', "Hm.", "So.", ONE),
        ("granite", '<|tool_call|> [\n {"arguments": {"n": 1}, "name": "f"}\n]', "", "", ONE),
        (
            "gemma4",
            "<|channel>thought\nHm.<channel|>So.<|tool_call>call:f{ n: 1 }<tool_call|>",
            "Hm.",
            "So.",
            ONE,
        ),
        ("gptoss", f"{ANALYSIS}<|channel|>final<|message|> Yes.", "Hm.", " Yes.", []),
        ("gptoss", f"{ANALYSIS}{ANALYSIS}<|channel|>final<|message|>", "Hm.\n\nHm.", "", []),
        ("granite", '<tool_call>[{"arguments": {"n": 1}, "name": "f"}]', "", "", ONE),
        ("granite", "<tool_call> is a tag.", "", "<tool_call> is a tag.", []),
        ("gptoss", "No header.", "", "No header.", []),
        (
            "gptoss",
            f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n":1}<|call|>',
            *("Hm.", "So.", ONE),
        ),
    ],
)
def test_an_answer_is_split(name, written, reasoning, text, calls):
    parsed = parse(name, written)
    assert (parsed.reasoning, parsed.text, parsed.calls) == (reasoning, text, calls)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (xml(code="    x = 1\n\n"), {"code": "    x = 1\n\n"}),
        (xml(code="12", n=" 12 "), {"code": "12", "n": 12}),
        (xml(code="</parameter>\n</tool_call>"), {"code": "</parameter>\n</tool_call>"}),
        (xml(code="null", maybe="null", n="many"), {"code": "null", "maybe": None, "n": "many"}),
        (
            xml(list="['a', True]", other="[1]", more="a"),
            {"list": ["a", True], "other": [1], "more": "a"},
        ),
        (
            '<tool_call>{"name": "f", "arguments": {"code": -12, "list": "[1]", "n": "x"}}',
            {"code": "-12", "list": [1], "n": "x"},
        ),
        (
            '<tool_call>{"name": "f", "arguments": {"code": "</tool_call>\\ud83d\\ude00"}}',
            {"code": "</tool_call>😀"},
        ),
    ],
)
def test_arguments_keep_their_whitespace_and_take_the_schemas_types(written, meant):
    assert parse("qwen3_6" if "<function" in written else "qwen3", written).calls == [("f", meant)]


@pytest.mark.parametrize(
    "arguments",
    [
        '{"n": 1',
        '{"n": 01}',
        '{"n": 1,}',
        '{"n": "\\x"}',
        '{"n": "\\ud83d"}',
        '{"n": NaN}',
        "{n: 1}",
        "[1]",
        '{"n": ' + "[" * 64 + "]" * 64 + "}",
    ],
)
def test_a_malformed_call_makes_all_calls_text_and_is_never_whole_json(arguments):
    written = "\n".join(["Now.", CALL, CALL.replace('{"n": 1}', arguments), CALL])
    parsed = parse("qwen3", written)
    assert (parsed.called, parsed.text, len(parsed.sent)) == (False, written, 2)
    with pytest.raises(json.JSONDecodeError):
        json.loads(parsed.sent[1][1])


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", '<tool_call>\n{"name": "f", "arguments": {"code": "def f'),
        ("qwen3_6", "</think><tool_call>\n<function=f>\n<parameter=code>\ndef f"),
        ("llama3_1", '{"name": "f", "parameters": {"code": "def f'),
        ("mistral-v13", '[TOOL_CALLS]f[ARGS]{"code": "def f'),
        ("granite", '<|tool_call|>[{"name": "f", "arguments": {"code": "def f'),
        ("gptoss", ' to=functions.f<|channel|>commentary<|message|>{"code": "def f'),
        ("gemma4", '<|tool_call>call:f{code:<|"|>def f'),
    ],
)
def test_arguments_stream(name, written):
    m = model(name)
    parser, detokenizer = m.answer(chat(tools=[F])).new_parser(), m.tokenizer.new_detokenizer()
    pieces = [piece for id in m.ids(written) for piece in parser.push(id, detokenizer.push(id))]
    assert "".join(piece.arguments for piece in pieces).endswith('"def f')


def test_a_marker_that_the_model_spells_is_text():
    m = model("qwen3")
    ids = [id for char in CALL for id in m.ids(char)]
    parsed = m.parse(m.answer(chat(tools=[F])), ids)
    assert (parsed.text, parsed.sent) == (CALL, [])


def test_only_chats_that_ask_are_parsed_or_constrained():
    qwen, llama = model("qwen3"), model("llama3_1")
    assert qwen.answer(chat()).new_parser() is None
    assert llama.answer(chat(split_reasoning=True), limit=3) == llama.answer(chat())
    assert qwen.answer(chat(template_variables_json=NO_THINKING), limit=3).grammar is None
    parsed = parse("qwen3", f"<think>Hm.</think>{CALL}", tools=[], split_reasoning=True)
    assert (parsed.reasoning, parsed.text, parsed.reasoning_tokens) == ("Hm.", CALL, 3)
    assert not qwen.accepts(qwen.answer(chat(tools=[F], tool_choice="none")), CALL)


@pytest.mark.parametrize(
    ("name", "stop"),
    [("gptoss", "<|call|>"), ("llama3_1", "<|eom_id|>"), ("gemma4", "<|tool_response>")],
)
def test_a_turn_with_calls_stops_at_its_own_token(name, stop):
    m = model(name)
    assert m.answer(chat(tools=[F])).stop_ids == {*m.ids(stop)}
    assert not m.answer(chat(split_reasoning=True)).stop_ids


@pytest.mark.parametrize(
    ("name", "before", "after", "needed"),
    [
        ("qwen3", "<think>", "</think>\n\n", False),
        ("qwen3_6", "", "</think>\n\n", True),
        ("mistral-v13", "[THINK]", "[/THINK]", False),
        ("gemma4", "<|channel>thought\n", "<channel|>", False),
        (
            "gptoss",
            "<|channel|>analysis<|message|>",
            "<|end|><|start|>assistant<|channel|>final<|message|>",
            True,
        ),
    ],
)
def test_a_constraint_begins_after_the_reasoning_whose_limit_is_exact(name, before, after, needed):
    m = model(name)
    answer = m.answer(chat(split_reasoning=True), r"start: /\n a /", limit=4)
    assert m.accepts(answer, f"{before}1234{after}\n a ")
    assert m.accepts(answer, "\n a ") != needed
    for bad in (f"{before}12345{after}\n a ", f"{before}1{after}\n b ", f"{before}1"):
        assert not m.accepts(answer, bad)
    assert not m.matcher(answer).validate_tokens([m.eos])
    # The limit falls within a character.
    ids = m.ids(f"{before}123") + m.ids("é")[:1] + m.ids(f"{after}\n a ")
    parsed = m.parse(answer, ids)
    assert m.accepts(answer, ids) and (parsed.text, parsed.reasoning_tokens) == ("\n a ", 4)

    matcher = m.matcher(answer)
    assert (
        matcher.consume_tokens(ids) and matcher.rollback(len(ids)) and matcher.consume_tokens(ids)
    )
    none = m.answer(chat(), limit=0)
    assert m.accepts(none, f"{before}{after}Hi") and not m.accepts(none, f"{before}1{after}Hi")
    assert m.accepts(m.answer(chat(), limit=2**31 - 1), f"{before}1{after}Hi")


def test_reasoning_that_the_prompt_has_closed_cannot_be_opened():
    m = model("qwen3")
    continued = chat({"role": "assistant", "content": "So"}, continue_final_message=True)
    for asked in (chat(template_variables_json=NO_THINKING), continued):
        answer = m.answer(asked, 'start: "a"')
        assert m.accepts(answer, "a") and not m.accepts(answer, "<think></think>\n\na")


@pytest.mark.parametrize("name", ["qwen3", "llama3_1"])
def test_a_schema_has_lark_around_it_only_if_more_may_be_written(name):
    m, schema = model(name), JsonSchema('{"const":1}')
    alone = m.answer(chat(template_variables_json=NO_THINKING), schema)
    assert alone.grammar == serialize(schema)
    beside_tools = m.answer(chat(tools=[F]), schema)
    assert "lark_grammar" in beside_tools.grammar
    assert m.accepts(beside_tools, "1") and not m.accepts(beside_tools, "2")


def test_gemma_goes_on_reasoning_after_a_result():
    m = model("gemma4_v10")
    result = {"role": "tool", "tool_call_id": "call_0", "content": "4"}
    asked = chat(
        calling(ONE), result, tools=[F], template_variables_json='{"enable_thinking": true}'
    )
    parsed = m.parse(m.answer(asked), "Hm.\n<channel|>Four.")
    assert (parsed.reasoning, parsed.text) == ("Hm.", "Four.")


@pytest.mark.parametrize(
    ("name", "call"),
    [("qwen3", CALL), ("llama3_1", '<|python_tag|>{"name": "f", "parameters": {"n": 1}}')],
)
def test_with_tools_and_a_constraint_an_answer_is_one_or_the_other(name, call):
    m, text = model(name), '{"name": "f", "parameters": {}}'
    answer = m.answer(chat(tools=[F]), f"start: {json.dumps(text)}")
    assert m.accepts(answer, call) and m.parse(answer, call).calls == ONE
    assert m.accepts(answer, text) and m.parse(answer, text).text == text
    assert not m.accepts(answer, "Hi")


@pytest.mark.parametrize("name", ONE_OF_EACH)
@pytest.mark.parametrize("choice", ["required", "f"])
def test_a_demanded_call_is_the_same_beside_a_constraint(name, choice):
    m, asked = model(name), chat(tools=[F], tool_choice=choice)
    assert m.answer(asked, 'start: "a"') == m.answer(asked)


@pytest.mark.parametrize(
    ("more", "takes_any"),
    [
        ({}, False),
        ({"required": [], "title": "F"}, False),
        ({"required": ["n"]}, True),
        ({"additionalProperties": True}, True),
        ({"allOf": [{"properties": PROPERTIES}]}, True),
    ],
)
def test_no_arguments_are_invented_for_a_tool_that_lists_none(more, takes_any):
    m, schema = model("qwen3"), {"type": "object", "properties": {}} | more
    answer = m.answer(chat(tools=[tool("f", schema)], tool_choice="required"))
    assert m.accepts(answer, CALL) == takes_any
    assert m.accepts(answer, CALL.replace('{"n": 1}', "{}")) == (not more.get("required"))


def test_an_xml_strings_bounds_are_exact_and_cheap_even_if_they_are_wide():
    m, code = model("qwen3_6"), {"type": "string", "minLength": 2, "maxLength": 3000}
    answer = m.answer(chat(tools=[tool("f", {"properties": {"code": code}})], tool_choice="f"))
    for text in ("<b", "\n\n", "a\n<" * 1000):
        assert m.accepts(answer, xml(code=text))
        assert m.parse(answer, xml(code=text)).calls == [("f", {"code": text})]
    assert not m.accepts(answer, xml(code="")) and not m.accepts(answer, xml(code="a" * 3001))


def test_granites_spelled_marker_is_held_to_the_grammar_too():
    m, call = model("granite"), '<tool_call>[{"name": "f", "arguments": {"n": 1}}]'
    answer = m.answer(chat(tools=[tool("f", {"properties": PROPERTIES}, strict=True)]))
    assert m.accepts(answer, call) and m.accepts(answer, "<tool>")
    assert not m.accepts(answer, call.replace("1", '"x"'))
    assert not m.accepts(m.answer(chat(tools=[F], tool_choice="none")), call)


def test_llamas_text_cannot_be_a_call_that_breaks_a_strict_schema():
    m = model("llama3_1")
    answer = m.answer(chat(tools=[tool("f", {"properties": PROPERTIES}, strict=True)]))
    assert m.accepts(answer, '{"name": "Oslo"}') and m.accepts(answer, "Hi")
    for bad in ('{"name": "f", "parameters": {"n": "x"}}', ' {"name":"f","parameters":{"n":"x"}}'):
        assert not m.accepts(answer, bad)


@pytest.mark.parametrize(
    ("name", "schema", "cause"),
    [
        ("qwen3", {"properties": {"a": {"uniqueItems": True}}}, "uniqueItems.*#/properties/a"),
        ("gemma4", {"properties": {"a": {"not": {"const": 1}}}}, "not.*#/properties/a"),
        ("qwen3_6", {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "anyOf at #"),
        ("qwen3_6", {"properties": {"a>b": {}}}, "cannot write: 'a>b'"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_where_it_must_be(name, schema, cause):
    m = model(name)
    assert m.answer(chat(tools=[F, tool("g", schema)])).grammar is None
    with pytest.raises(Refusal) as refused:
        m.answer(chat(tools=[F, tool("g", schema, strict=True)]))
    assert re.search(rf"chat.tools\[1\].parameters.*{cause}", refused.value.details)


@pytest.mark.parametrize(
    "part",
    [5, [], {"type": 5}, {"type": [[]]}, {"enum": 1}, {"$ref": "#"}, {"$ref": "#/properties/n"}],
)
def test_a_schema_that_is_not_enforced_may_be_nonsense(part):
    tools = [tool("f", {"properties": {"n": part}})]
    m = model("qwen3_6")
    assert m.parse(m.answer(chat(tools=tools)), xml(n="x")).calls == [("f", {"n": "x"})]


def test_a_large_schema_is_not_read_many_times_for_one_argument():
    large = {"enum": [1], "type": ["string"] * 30}
    choice = {"anyOf": [{"$ref": "#/$defs/large"}] * 20}
    assert schemas.branches(choice, {"$defs": {"large": large}}) == [large | {"type": "string"}]
    few = {"oneOf": [{"const": 1}] * 2}
    assert schemas.types([few]) == {"number"}
    for many in ({"oneOf": [few] * 2}, {"oneOf": [{"const": 1}] * 100}):
        assert schemas.types([many]) == schemas.ANY_TYPE
