"""The Responses API, through OpenAI's own client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.e2e.agents import QUESTION, RESPONSES_TOOL
from tests.server.http.rig import CACHED, FAIL
from tests.server.http.turns import ARGUMENTS, CALLING, CALLS, CUT, REPLAYED

PATH = "/v1/responses"
ASK = {"model": "mill/m", "input": [QUESTION], "tools": [RESPONSES_TOOL]}


@pytest.mark.parametrize("tokens_at_once", [1, 7, 1000])
def test_a_stream_joins_to_the_whole_answer_which_can_be_sent_back(rig, tokens_at_once):
    rig.tokens_at_once = tokens_at_once
    rig.script += [CALLING, CALLING]
    whole = Response.model_validate(rig.post(PATH, ASK)[1])
    with rig.openai.responses.stream(**ASK) as stream:
        deltas = [(e.output_index, e.delta) for e in stream if e.type.endswith(".delta")]
        streamed = stream.get_final_response()
    texts = ["Två städer.", "I will look.", *ARGUMENTS]
    assert ["".join(delta for at, delta in deltas if at == index) for index in range(4)] == texts
    for answer in (whole, streamed):
        thought, _, *calls = answer.output
        assert [thought.content[0].text, answer.output_text, *(c.arguments for c in calls)] == texts
        assert answer.status == "completed" and answer.usage.output_tokens_details.reasoning_tokens
        assert answer.usage.input_tokens_details.cached_tokens == CACHED

        result = {"type": "function_call_output", "output": "4 °C"}
        items = [QUESTION, *(item.model_dump() for item in answer.output)]
        items += [result | {"call_id": call.call_id} for call in calls]
        assert rig.post(PATH, ASK | {"input": items, "max_output_tokens": 1})[0] == 200
        assert REPLAYED in rig.prompt


def test_each_event_has_its_documented_shape_and_stays_on_one_line(rig):
    rig.script.append(CALLING)
    ask = ASK | {"stream": True, "metadata": {"a": "b\nc"}, "store": True}
    ask |= {"include": ["reasoning.encrypted_content"], "reasoning": {"summary": "auto"}}
    _, events = rig.post(PATH, json.dumps(ask, indent=1))
    events = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert events[-1].response.metadata == {"a": "b\nc"}


def test_instructions_and_the_developers_message_make_one_system_prompt(rig):
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Two."}]}
    ask = {"instructions": "One.", "input": [developer, QUESTION], "max_output_tokens": 1}
    _, answer = rig.post(PATH, ask)
    assert rig.prompt.startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>")
    assert answer["incomplete_details"] == {"reason": "max_output_tokens"}


def test_a_tool_in_a_namespace_is_called_by_both_names(rig):
    space = {"type": "namespace", "name": "sky", "description": "Up.", "tools": [RESPONSES_TOOL]}
    ask = ASK | {"tools": [RESPONSES_TOOL, space]}
    said = CALLS[0].replace("weather", "sky__weather") + "\n" + CALLS[1]
    rig.script += [said, said]
    with rig.openai.responses.stream(**ask) as stream:
        answers = [stream.get_final_response(), Response.model_validate(rig.post(PATH, ask)[1])]
    assert '"name": "sky__weather", "description": "Up.\\n\\nTells' in rig.prompt
    for calls in (answer.output for answer in answers):
        assert [(c.namespace, c.name) for c in calls] == [("sky", "weather"), (None, "weather")]
    items = [QUESTION, *(call.model_dump() for call in calls)]
    assert rig.post(PATH, ask | {"input": items, "max_output_tokens": 1})[0] == 200
    assert said in rig.prompt


def test_a_call_that_is_cut_comes_back_as_text(rig):
    rig.script.append(CUT)
    with rig.openai.responses.stream(**ASK) as stream:
        done = [event.item for event in stream if event.type == "response.output_item.done"]
        answer = stream.get_final_response()
    assert [item.status for item in done if item.type == "function_call"] == ["incomplete"]
    assert [item.type for item in answer.output] == ["message"] and answer.output_text == CUT


def test_a_late_failure_raises_in_the_client(rig):
    rig.script.append(f"Well{FAIL}")
    stream = rig.openai.responses.create(**ASK, stream=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"tools": [{"type": "namespace", "name": "a" * 129, "tools": []}]}, "tools[0].name"),
        ({"input": [{"id": "a", "type": "item_reference"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input_image"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(rig, fields, named):
    status, body = rig.post(PATH, ASK | fields)
    assert status == 400 and named in body["error"]["message"]
