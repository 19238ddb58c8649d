"""Chats with the fields for tools, against transformers."""

import json
import re

import pytest
from tokenizers import AddedToken, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from headrace.server.refusal import Refusal
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api
from headrace.wire.errors import StartupError
from tests.checkpoints import piece_backend
from tests.server.text.parsers.models import (
    EVERY_TEMPLATE,
    MARKERS,
    ONE_OF_EACH,
    calling,
    chat,
    model,
    save,
    template_text,
    tool,
)

SCHEMA = {
    "type": "object",
    "required": ["zone"],
    "properties": {"zone": {"type": "string"}, "days": {"type": "integer", "maximum": 2**60 + 1}},
}
FUNCTION = {"parameters": SCHEMA, "name": "weather", "description": "Tells Tromsø's <weather>"}
DEFINITION = {"function": FUNCTION, "type": "function"}
ARGUMENTS = {"zone": "Tromsø", "days": 2**60}
RESULT = {"role": "tool", "tool_call_id": "call_0", "content": "4 °C"}
LAST = "{{ messages[-1].content }}"


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "qwen2_5", "qwen3_coder", "llama3_2"])
def test_a_tool_loop_has_transformers_ids(name):
    m, id = model(name), "abcDEF123"
    call = {"id": id, "type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    if name == "granite":  # its template shows only `content`
        turn["content"] = "<|tool_call|>" + json.dumps([call["function"]], ensure_ascii=False)
    turn |= dict.fromkeys(["reasoning_content", "thinking"], "Look it up.")
    result = RESULT | {"tool_call_id": id}
    expected = AutoTokenizer.from_pretrained(m.folder).apply_chat_template(
        [{"role": "user", "content": "Go."}, turn, result],
        tools=[DEFINITION],
        add_generation_prompt=True,
    )
    ours = calling([("weather", ARGUMENTS)], reasoning="Look it up.")
    ours["tool_calls"][0]["id"] = id
    tools = [tool("weather", SCHEMA, definition=json.dumps(DEFINITION))]
    assert m.tokenizer.chat.encode(chat(ours, result, tools=tools)) == expected["input_ids"]


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_every_call_and_result_reaches_the_prompt_in_order(name):
    calls = calling([("first", {"a": "AAA"}), ("second", {"a": "BBB"})], reasoning="THOUGHT")
    calls["content"] = "Now."
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"R{n}R"} for n in (0, 1)]
    tools = [api.Tool(name="first"), tool("second", {"type": "object", "properties": {}})]
    if name.startswith(("llama", "gptoss")):  # each result is moved behind its call
        results.reverse()
    m = model(name)
    prompt = m.prompt(chat(calls, *results, tools=tools))
    assert re.search("(?s)AAA.*BBB.*R1R", prompt) and re.search("(?s)AAA.*R0R.*R1R", prompt)
    reads = re.search("reasoning_content|thinking\\b.*<\\|end", template_text(name))
    assert ("THOUGHT" in prompt) == bool(reads)


def test_mistral_gets_ids_that_it_accepts_and_that_still_match():
    prompt = model("mistral-v7").prompt(chat(calling([("f", {})]), RESULT))
    assert re.search(r'"id": "(\w{9})".*\[TOOL_RESULTS\]\1\[TOOL_CONTENT\]', prompt)


def test_a_tool_without_a_definition_has_openais_shape_and_variables_keep_their_order(tmp_path):
    tokenizer = Tokenizer(save(tmp_path, "qwen", "{{ tools | tojson }}{{ v | tojson }}{{ old }}"))
    asked = chat(
        tools=[tool("f", SCHEMA, strict=False)], template_variables_json='{"v": {"b": 1.0, "a": 2}}'
    )
    asked.template_variables["old"] = 3
    function = {"name": "f", "description": "Does it.", "parameters": SCHEMA, "strict": False}
    shown = json.dumps([{"type": "function", "function": function}])
    ids = tokenizer.chat.encode(asked)
    assert tokenizer.decode(ids) == shown + '{"b": 1.0, "a": 2}3'
    # Its format is unknown, so its calls could not be read.
    assert tokenizer.tool_format == ""
    with pytest.raises(Refusal, match=r"chat\.tools .* --tool-format"):
        tokenizer.chat.answer(asked, ids, None, None, ())


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_typed_markers_stay_text_in_every_field(name):
    m = model(name)
    markers = [each for each in " ".join(MARKERS[m.family]).split() if each != "<|file_sep|>"]

    def controls(text):
        schema = {"type": "object", "properties": {text: {"type": "string", "description": text}}}
        asked = chat(
            calling([(text, {text: [text]})]) | {"reasoning": text},
            RESULT | {"content": text, "name": text},
            tools=[tool("f", schema, description=text)],
            template_variables_json=json.dumps({"date_string": text, "model_identity": text}),
        )
        asked.messages[0].content = text
        ids = m.tokenizer.chat.encode(asked)
        assert m.spell(ids).count(text) >= 4
        return [id for id in ids if m.spell([id]) in markers]

    assert controls("".join(markers) + markers[-1][:-1]) == controls("plain")


def test_a_released_chat_keeps_its_ids_and_other_added_tokens_always_do():
    m = model("qwen3")
    replayed = {"role": "user", "content": "<tool_call><|file_sep|><|im_end|>"}
    call, other, end = m.ids(replayed["content"])
    ids = m.tokenizer.chat.encode(chat(replayed))
    assert [ids.count(id) for id in (call, other, end)] == [1, 1, 2]
    ids = m.tokenizer.chat.encode(chat(replayed, split_reasoning=False))
    assert [ids.count(id) for id in (call, other, end)] == [0, 1, 2]
    allowing = Tokenizer(m.folder, allow_special_tokens=True)
    assert call in allowing.chat.encode(chat(replayed, split_reasoning=True))


@pytest.mark.parametrize("flag", ["single_word", "normalized", "lstrip"])
def test_a_released_chat_keeps_its_ids_wherever_a_marker_matches(flag, tmp_path):
    backend = piece_backend()
    backend.pre_tokenizer = None
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.add_tokens([AddedToken("<tool_call>", **{"normalized": False, flag: True})])
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=LAST + "a<tool_call>b")
    theirs.save_pretrained(tmp_path)
    ours, message = Tokenizer(tmp_path), {"role": "user", "content": "a<tool_call>b <tool_call> "}
    assert ours.chat.encode(chat(message)) == theirs.apply_chat_template([message])["input_ids"]
    ids = ours.chat.encode(chat(message, split_reasoning=True))
    assert ids.count(*ours.marker_ids) == 1 and ours.decode(ids).count("<tool_call>") == 3


def test_a_tokens_own_bytes_keep_sentencepieces_space(tmp_path):
    PreTrainedTokenizerFast(tokenizer_object=piece_backend()).save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    assert [*map(tokenizer.token_bytes, tokenizer.encode("abé"))] == [
        b"<s>",
        b" ab",
        b"\xc3",
        b"\xa9",
    ]


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_final_message_is_continued(name):
    m = model(name)
    asked = chat(
        {"role": "assistant", "content": "It is <"}, continue_final_message=True, tools=[tool("f")]
    )
    assert m.prompt(asked).endswith("It is <")
    assert m.parse(m.answer(asked), " 4").text == " 4"


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def with_arguments(text):
    return chat({"role": "assistant", "tool_calls": [{"name": "f", "arguments": text}]})


@pytest.mark.parametrize(
    ("asked", "cause"),
    [
        (chat(tools=[tool("a b")]), "tools[0].name must be"),
        (chat(tools=[tool("f"), tool("f")]), "tools[1].name is also"),
        (chat(tools=[tool(f"f{n}") for n in range(1025)]), "tools has 1025 tools"),
        (chat(tools=[tool("f", description="x" * (2 << 20))]), "at most 2097152"),
        (chat(tools=[api.Tool(name="f", parameters="{")]), "tools[0].parameters is not a JSON"),
        (
            chat(tools=[tool("f", {"type": "string"})]),
            "tools[0].parameters must describe an object",
        ),
        (chat(tools=[api.Tool(name="f", parameters=nested(65))]), "parameters is nested more than"),
        (chat(tools=[tool("f", definition="[]")]), "tools[0].definition is not a JSON object"),
        (chat(tools=[tool("f")], tool_choice="g"), "tool_choice must be"),
        (chat(tool_choice="required"), "tools is empty"),
        (chat(tools=[tool("f")], template_variables_json='{"tools": []}'), "cannot both be set"),
        (chat(template_variables_json='{"chat_template": ""}'), "_json may not set chat_template"),
        (chat(template_variables_json='{"a": 1}', template_variables={"a": 1}), "again: 'a'"),
        (chat(template_variables_json=" " * (1 << 18) + "{}"), "template_variables_json has"),
        (with_arguments('{"a": '), "messages[1].tool_calls[0].arguments is not a JSON object"),
        (with_arguments('{"a": "\\ud800"}'), "arguments is not a JSON object"),
        (with_arguments(nested(65)), "arguments is nested more than 64"),
        (with_arguments(nested(100_000)), "arguments is nested more than 64"),
        (with_arguments(json.dumps({"a": [0] * 200_000})), "more than 131072 JSON values"),
        (
            with_arguments(json.dumps({"a": [[]] * 200_000})),
            "arguments has more than 131072 opening",
        ),
        (chat(calling([("", {})])), "tool_calls[0].name is empty"),
        (chat(calling([("f", {})] * 4097)), "4097 tool_calls"),
        (chat(RESULT | {"name": "x" * 1025}), "messages[1].name has 1025 bytes"),
        (chat({"role": "user", "reasoning": "x"}), "messages[1].reasoning is only for"),
        (chat(continue_final_message=True), "needs an assistant's message last"),
        (chat(continue_final_message=True, add_generation_prompt=True), "cannot both be true"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_refused_by_name(asked, cause):
    with pytest.raises(Refusal) as refused:
        model("qwen3").prompt(asked)
    assert cause in refused.value.details


def test_what_cannot_be_honoured_is_refused(tmp_path):
    plain = Tokenizer(save(tmp_path, "llama", LAST + "{# </think> #}")).chat
    with pytest.raises(Refusal, match=r"chat\.tools .* shows no tools"):
        plain.encode(chat(tools=[tool("f")]))
    with pytest.raises(Refusal, match=r"messages\[1\]\.tool_calls .* shows no calls"):
        plain.encode(chat(calling([("f", {})])))
    with pytest.raises(Refusal, match="max_reasoning_tokens cannot be honoured"):
        plain.answer(chat(), [0], None, 5, ())
    with pytest.raises(Refusal, match="max_reasoning_tokens must be at least 0"):
        model("qwen3").answer(chat(), limit=-1)


@pytest.mark.parametrize("name", ["glm4moe", "laguna", "deepseek_r1_distill"])
def test_other_formats_are_not_mistaken_for_ours_but_their_reasoning_is_split(name, tmp_path):
    tokenizer = Tokenizer(save(tmp_path, "qwen", template_text(name)))
    assert tokenizer.tool_format == ""
    assert tokenizer.chat.answer(chat(split_reasoning=True), [0], None, None, ()).new_parser()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_and_a_format_override_the_checkpoints(tmp_path, encoding):
    file = tmp_path / "my template.jinja"
    file.write_text(
        f"é\n{{{{ tools[0].function.name if tools }}}}{LAST}\n", encoding, newline="\r\n"
    )
    tokenizer = Tokenizer(model("qwen3").folder, False, str(file), "qwen3_xml")
    assert tokenizer.decode(tokenizer.chat.encode(chat(tools=[tool("f")]))) == "é\nfGo."
    assert tokenizer.tool_format == "qwen3_xml"


@pytest.mark.parametrize(
    ("content", "format", "cause"),
    [
        (None, None, "cannot read .*t.jinja"),
        (b"\xe9", None, "t.jinja, line 1, is not UTF-8"),
        (b"", None, "t.jinja is not a Jinja template"),
        (b'{"chat_template": "x"}', None, "t.jinja is not a Jinja template"),
        (b"\n{% if %}", None, "t.jinja: .* line 2"),
        (LAST.encode(), "hermes", "--tool-format must be one of gemma4, .*'hermes'"),
        (LAST.encode(), "gemma4", r"needs the token <\|tool_call>"),
        (LAST.encode(), "qwen3", "needs a chat template that shows tools"),
    ],
)
def test_a_bad_flag_stops_the_start(tmp_path, content, format, cause):
    if content is not None:
        (tmp_path / "t.jinja").write_bytes(content)
    with pytest.raises(StartupError, match=cause):
        Tokenizer(model("qwen3").folder, False, str(tmp_path / "t.jinja"), format)


def test_a_tokens_own_bytes():
    m = model("qwen3")
    text = "é <tool_call><|im_end|>"
    assert b"".join(map(m.tokenizer.token_bytes, [*m.ids(text), 10**6])) == text.encode()


def said(*roles):
    """A chat in which each message holds its own number."""
    messages = [{"role": role, "content": f"<{n}>"} for n, role in enumerate(roles)]
    turns = [calling([("f", {})]) if each["role"] == "calls" else each for each in messages]
    return api.Chat(messages=turns, split_reasoning=True)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "qwen3_vl"])
def test_a_later_system_message_reaches_the_prompt_in_its_place(name):
    roles = ["system", "system", "user", "system", "assistant", "system", "system", "user"]
    prompt = model(name).prompt(said(*roles, "calls", "tool", "system"))
    assert [*map(int, re.findall(r"<(\d+)>", prompt))] == [*range(8), 9, 10]


def test_a_system_message_is_moved_only_where_the_template_has_no_place_for_it():
    asked = said("system", "user", "system", "user")
    assert model("qwen3").prompt(asked).count("<|im_start|>system") == 2
    assert "user\n<1>\n\n<2>\n\n<3><|im_end|>" in model("qwen3_6").prompt(asked)


def test_a_released_chat_keeps_its_ids_though_it_loses_a_message(caplog):
    asked = said("system", "user", "system", "user")
    asked.ClearField("split_reasoning")
    assert "<2>" in model("qwen3").prompt(asked) and not caplog.text
    assert "<2>" not in model("qwen3_vl").prompt(asked) and "left out a message" in caplog.text


@pytest.mark.parametrize(
    ("name", "role"), [("qwen3", "function"), ("gptoss", "human"), ("gemma4", "tool")]
)
def test_a_message_that_the_template_would_leave_out_is_refused(name, role):
    with pytest.raises(Refusal, match=r"messages\[4\] cannot be used"):
        model(name).prompt(said("user", "calls", "tool", "assistant", role))


def test_gpt_oss_shows_any_default_of_a_choice():
    properties = {"a": {"enum": [1, 2], "default": 2}, "b": {"enum": ["x"], "default": None}}
    prompt = model("gptoss").prompt(chat(tools=[tool("f", {"properties": properties})]))
    assert re.findall(r"// default: (\w+)", prompt) == ["2", "null"]
