"""Each real template, its format's parser and its grammar agree, on seeded random calls."""

import json
import random

import jsonschema
import numpy as np
import pytest

from tests.server.text.parsers.models import (
    EVERY_TEMPLATE,
    ONE_OF_EACH,
    TEMPLATES,
    calling,
    chat,
    model,
    tool,
)

# These look like the syntax of one format or another.
BITS = [
    *'ab \n\t"\\{}[]<>,:;',
    "é😀",
    "    x = 1\n",
    "12",
    "true",
    "</param",
    "</function>",
    "=",
    "'",
]
BITS += ["</tool_call>", "<think>", "[TOOL_CALLS]", '<|"|>', "<|call|>", "<|tool_call|>"]
KEYS = ["city", "Days", "file_path", "x-y", "old text", "größe"]
SINGLE = ("llama", "gptoss")
THINKING = '{"enable_thinking": true}'


def random_schema(rng, depth=0):
    kinds = ["string", "string", "integer", "number", "boolean", "enum", "optional", "short"]
    match kind := "object" if depth == 0 else rng.choice(kinds + ["array", "object"] * (depth < 3)):
        case "object":
            keys = rng.sample(KEYS, rng.randint(depth > 0, 4))
            properties = {key: random_schema(rng, depth + 1) for key in keys}
            required = [key for key in keys if rng.random() < 0.6]
            return {"type": "object", "properties": properties, "required": required}
        case "array":
            return {"type": "array", "items": random_schema(rng, depth + 1), "maxItems": 3}
        case "enum":
            return {"type": "string", "enum": ["1", "12", "a b", "é"]}
        case "optional":
            return {"anyOf": [{"type": rng.choice(["string", "integer"])}, {"type": "null"}]}
        case "short":
            return {"type": "string", "maxLength": 80}
    return {"type": kind}


def random_value(rng, schema):
    if "anyOf" in schema:
        return random_value(rng, rng.choice(schema["anyOf"]))
    if "enum" in schema:
        return rng.choice(schema["enum"])
    match schema["type"]:
        case "object":
            parts = schema["properties"].items()
            kept = [(k, part) for k, part in parts if k in schema["required"] or rng.random() < 0.6]
            return {key: random_value(rng, part) for key, part in kept}
        case "array":
            return [random_value(rng, schema["items"]) for _ in range(rng.randint(0, 3))]
        case "string":
            return "".join(rng.choices(BITS, k=rng.randint(0, 6)))
    values = {"integer": [0, -7, 10**12], "number": [1.5, -0.25, 3], "boolean": [True, False]}
    return rng.choice(values.get(schema["type"], [None]))


def random_case(rng, m):
    schemas = {name: random_schema(rng) for name in ("get", "get.all", "run-it_2")}
    names = rng.choices([*schemas], k=1 if m.family in SINGLE else rng.randint(1, 3))
    calls = [(name, random_value(rng, schemas[name])) for name in names]
    return [tool(name, schema) for name, schema in schemas.items()], calls


def shared(one, other):
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), len(one))


def written(m, asked, turn):
    """The ids with which the template continues the prompt of `asked`, up to a stop."""
    whole = type(asked)()
    whole.CopyFrom(asked)
    whole.messages.add(**turn)
    whole.add_generation_prompt = False
    prompt, ids = m.tokenizer.chat.encode(asked), m.tokenizer.chat.encode(whole)
    head, at = shared(m.spell(prompt), m.spell(ids)), shared(prompt, ids)
    # One token may hold both the prompt's last character and the answer's first.
    ids = m.ids(m.spell(ids[: at + 1])[head:]) + ids[at + 1 :]
    stops = {m.eos, *m.answer(asked).stop_ids}
    return ids[: next(at for at, id in enumerate(ids) if id in stops) + 1]


def test_each_template_is_recognized():
    for format, names in TEMPLATES.items():
        assert {name: model(name).tokenizer.tool_format for name in names} == dict.fromkeys(
            names, format
        )


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_rendered_calls_are_parsed_back_however_the_stream_is_cut(name):
    m, rng = model(name), random.Random(name)
    for _ in range(8):
        tools, calls = random_case(rng, m)
        asked = chat(tools=tools, template_variables_json=THINKING)
        ids = written(m, asked, calling(calls, reasoning="Let me see.\n\nYes."))
        answer = m.answer(asked)
        parsed = m.parse(answer, ids)
        assert parsed.calls == calls, m.spell(ids)
        assert json.dumps(parsed.calls, sort_keys=True) == json.dumps(calls, sort_keys=True)
        assert (parsed.text, answer.grammar) == ("", None)
        assert parsed.reasoning == "Let me see.\n\nYes." * ("Let me see" in m.spell(ids))
        cut = m.parse(answer, ids, rng=rng)
        assert (cut.sent, cut.text, cut.reasoning) == (parsed.sent, "", parsed.reasoning)


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_the_grammar_accepts_what_the_template_renders(name):
    m, rng = model(name), random.Random(name)
    for choice in ("required", "auto", "required", "auto"):
        tools, calls = random_case(rng, m)
        if name == "qwen3_coder_v2":  # it prints lists and objects as Python does, and not as JSON
            tools, calls = (
                [tool("get", {"properties": {"a": {"type": "boolean"}}})],
                [("get", {"a": True})],
            )
        tools[0].strict = True
        asked = chat(tools=tools, tool_choice=choice, template_variables_json=THINKING)
        ids = written(m, asked, calling(calls, reasoning="Hm."))
        matcher = m.matcher(m.answer(asked))
        assert m.spell(ids[matcher.try_consume_tokens(ids[:-1]) : -1]) == "", m.spell(ids)
        assert matcher.is_accepting()


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_cut_answer_loses_nothing_and_has_no_calls(name):
    m, rng = model(name), random.Random(name)
    calls = [("get", {"city": "Oslo", "days": [1, 2]})] * (1 if m.family in SINGLE else 2)
    asked = chat(tools=[tool("get", {"properties": {"city": {"type": "string"}}})])
    asked.template_variables_json = '{"enable_thinking": false}'
    ids, answer = written(m, asked, calling(calls))[:-1], m.answer(asked)
    whole = m.parse(answer, ids)
    for end in range(4, len(ids) + 1):
        parsed = m.parse(answer, ids[:end], cut=True, rng=rng)
        assert not parsed.called
        assert parsed.text == m.tokenizer.decode(ids[:end])
        for (_, sent), (_, meant) in zip(parsed.sent, whole.sent, strict=False):
            assert meant.startswith(sent)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_damaged_calls_raise_nothing_and_count_only_if_they_are_json(name):
    m, rng = model(name), random.Random(name)
    outcomes = set()
    for _ in range(10):
        tools, calls = random_case(rng, m)
        asked = chat(tools=tools)
        ids, answer = written(m, asked, calling(calls)), m.answer(asked)
        for _ in range(15):
            damaged, at = [*ids], rng.randrange(len(ids))
            others = [*ids, *m.tokenizer.marker_ids]
            damaged[at : at + rng.randint(0, 2)] = rng.choices(others, k=rng.randint(0, 2))
            parsed, again = m.parse(answer, damaged), m.parse(answer, damaged, rng=rng)
            assert (parsed.text, parsed.reasoning, parsed.sent) == (
                again.text,
                again.reasoning,
                again.sent,
            )
            assert all(isinstance(arguments, dict) for _, arguments in parsed.calls)
            assert parsed.called or all(name in parsed.text for name, _ in parsed.sent)
            outcomes.add(parsed.called)
    assert outcomes == {True, False}


HARD = {
    "type": "object",
    "$defs": {
        "Node": {
            "type": "object",
            "properties": {"next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]}},
            "required": ["next"],
        }
    },
    "properties": {
        "node": {"$ref": "#/$defs/Node"},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "day": {"type": "string", "format": "date"},
        "size": {"type": ["integer", "string"], "minimum": 10, "maximum": 20, "maxLength": 2},
        "name": {"type": ["string", "null"], "minLength": 2, "maxLength": 4},
        "mode": {"enum": [1, "1", None, [2]]},
        "pair": {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2},
        "map": {"type": "object", "additionalProperties": {"const": "x"}},
        "any": {},
        "long": {"type": ["string", "null"], "minLength": 15, "maxLength": 5000},
    },
    "required": ["node", "code", "day", "size", "name", "mode", "pair", "map", "any", "unlisted"],
}


def walk(m, answer, rng, most=1500):
    """Random tokens through the masks. It favours those that close something, so that it ends."""
    matcher, ids = m.matcher(answer), []
    closers = [m.ids(char)[0] for char in '"}],:'] + [m.eos, *m.tokenizer.marker_ids]
    queued = []
    while len(ids) < most and ids[-1:] != [m.eos]:
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        assert not matcher.is_error(), (matcher.get_error(), m.spell(ids))
        if not queued and rng.random() < 0.1:
            queued = m.ids("\n</parameter>")
        if not (queued and bits[queued[0]]):
            closing = [id for id in closers if bits[id]] if rng.random() < 0.4 else []
            queued = [rng.choice(closing or np.flatnonzero(bits).tolist())]
        ids.append(queued.pop(0))
        assert matcher.consume_token(ids[-1])
    return ids


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_random_walks_through_the_masks_give_valid_calls(name):
    m, rng = model(name), random.Random(name)
    called = 0
    for round in range(24):
        schemas = {"hard": HARD, "easy": random_schema(rng), "bare": None}
        tools = [tool(name, schema, strict=True) for name, schema in schemas.items()]
        choice, parallel = ["required", "hard", "auto", "none"][round % 4], round % 3 > 0
        answer = m.answer(
            chat(tools=tools, tool_choice=choice, parallel_tool_calls=parallel), limit=5
        )
        if (ids := walk(m, answer, rng))[-1] != m.eos:
            continue
        parsed = m.parse(answer, ids)
        assert parsed.reasoning_tokens <= 5
        assert parsed.called == bool(parsed.sent), m.spell(ids)
        least = choice in ("required", "hard")
        most = 0 if choice == "none" else 99 if parallel and choice != "hard" else 1
        assert least <= len(parsed.calls) <= most, m.spell(ids)
        for tool_name, arguments in parsed.calls:
            assert tool_name == "hard" or choice != "hard"
            schema = schemas[tool_name] or {"const": {}}
            jsonschema.Draft202012Validator(
                schema, format_checker=jsonschema.FormatChecker()
            ).validate(arguments)
        called += choice == "hard"
    assert called >= 4
