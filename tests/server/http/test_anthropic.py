"""The Messages API, through Anthropic's own client."""

import json

import anthropic
import pytest
from anthropic.types import Message

from tests.e2e.agents import ANTHROPIC_TOOL, QUESTION
from tests.server.http.rig import CACHED, CONTEXT, FAIL
from tests.server.http.turns import ARGUMENTS, CALLING, CALLS, CUT, REPLAYED

PATH = "/v1/messages"
CHAT = {"model": "mill/m", "messages": [QUESTION], "tools": [ANTHROPIC_TOOL]}
ASK = CHAT | {"max_tokens": 1000}


def streamed(rig, **ask):
    with rig.anthropic.messages.stream(**ask) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("tokens_at_once", [1, 7, 1000])
def test_a_stream_joins_to_the_whole_answer_which_can_be_sent_back(rig, tokens_at_once):
    rig.tokens_at_once, ask = tokens_at_once, ASK | {"thinking": {"type": "adaptive"}}
    rig.script += [CALLING, CALLING]
    counted = rig.anthropic.messages.count_tokens(**CHAT, thinking=ask["thinking"]).input_tokens
    for answer in (Message.model_validate(rig.post(PATH, ask)[1]), streamed(rig, **ask)):
        (thought, text, *calls), usage = answer.content, answer.usage
        assert (thought.thinking, text.text) == ("Två städer.", "I will look.")
        assert [call.input for call in calls] == [*map(json.loads, ARGUMENTS)]
        assert answer.stop_reason == "tool_use" and usage.output_tokens_details.thinking_tokens
        assert (usage.cache_read_input_tokens, usage.input_tokens) == (CACHED, counted - CACHED)

        result = {"type": "tool_result", "content": [{"type": "text", "text": "4 °C"}]}
        said = {"role": "assistant", "content": [block.model_dump() for block in answer.content]}
        results = {"role": "user", "content": [result | {"tool_use_id": c.id} for c in calls]}
        again = ask | {"messages": [QUESTION, said, results], "max_tokens": 1}
        assert rig.post(PATH, again)[1]["stop_reason"] == "max_tokens"
        assert REPLAYED in rig.prompt


@pytest.mark.parametrize("tokens_at_once", [1, 40, 60])
def test_text_after_a_call_does_not_split_the_call(rig, tokens_at_once):
    rig.tokens_at_once = tokens_at_once
    rig.script.append(f"{CALLS[0]}Done.")
    call, text = streamed(rig, **ASK).content
    assert (call.input, text.text) == (json.loads(ARGUMENTS[0]), "Done.")


@pytest.mark.parametrize("broken", [CUT, CUT + '"oops" }}\n</tool_call>'])
def test_a_broken_call_comes_back_as_text(rig, broken):
    rig.script += [broken, broken]
    for answer in (rig.anthropic.messages.create(**ASK), streamed(rig, **ASK)):
        assert (answer.stop_reason, answer.content[-1].text) == ("end_turn", broken)


def test_what_a_coding_agent_sends(rig):
    cached = {"cache_control": {"type": "ephemeral"}}
    system = ["x-anthropic-billing-header: cc_version=2.1.0.7a3; cch=0f3a1;", "One.", "Two."]
    search = {"type": "tool_use", "id": "a", "name": "search", "input": {}}
    found = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    ask = {
        "system": [{"type": "text", "text": text, **cached} for text in system],
        "messages": [
            QUESTION,
            {"role": "assistant", "content": [search]},
            {"role": "user", "content": [found | {"tool_use_id": "a"}]},
        ],
        "tools": [ANTHROPIC_TOOL | cached],
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "stop_sequences": ["END"],
    }
    rig.script.append("Hello END there")
    _, answer = rig.post(f"{PATH}?beta=true", ASK | ask)
    assert (answer["stop_reason"], answer["stop_sequence"]) == ("stop_sequence", "END")
    assert rig.prompt.startswith("<|im_start|>system\nOne.\nTwo.") and "cache" not in rig.prompt
    assert "<tool_response>\nweather\n" in rig.prompt
    assert rig.prompt.endswith("</think>\n\n")  # it thinks only when asked to


def test_a_last_message_of_the_assistant_is_continued(rig):
    messages = [QUESTION, {"role": "assistant", "content": "It is"}]
    rig.script.append(" cold.")
    assert rig.anthropic.messages.create(**ASK | {"messages": messages}).content[0].text == " cold."
    assert rig.prompt.endswith("It is")


def test_errors_are_those_that_clients_act_on(rig):
    create = rig.anthropic.messages.create
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        create(**ASK | {"model": "other"})
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        create(**ASK, system="a" * CONTEXT)
    rig.script.append(f"Well{FAIL}")
    stream = create(**ASK, stream=True)
    with pytest.raises(anthropic.APIStatusError, match=r"not finite.*api_error"):
        list(stream)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (
            {"messages": [QUESTION | {"content": [{"type": "thinking", "thinking": ""}]}]},
            "thinking",
        ),
        ({"tools": [{"max_uses": 1, "type": "web_search_20250305"}]}, "web_search"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"container": "c"}, "container"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "context_management"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rig, fields, named):
    status, body = rig.post(PATH, ASK | fields)
    assert (status, body["type"], body["error"]["type"]) == (400, "error", "invalid_request_error")
    assert named in body["error"]["message"]
