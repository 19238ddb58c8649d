"""A tool loop over gRPC, on Granite's real weights."""

import json
import os

import pytest

from headrace.v1 import inference_pb2 as api
from tests.checkpoints import real_checkpoint
from tests.e2e.serving import Served

pytestmark = [
    pytest.mark.skipif(not os.getenv("HEADRACE_TEST_LARGE"), reason="it downloads 2.7 GB"),
    pytest.mark.timeout(1800),
]
CITY = {"type": "string", "description": "The city's name"}
WEATHER = api.Tool(
    name="get_weather",
    description="Get the current weather in a city",
    parameters=json.dumps({"type": "object", "properties": {"city": CITY}, "required": ["city"]}),
)
QUESTION = api.ChatMessage(role="user", content="What is the weather in Oslo now?")


@pytest.fixture(scope="module")
def granite():
    folder = real_checkpoint("ibm-granite/granite-3.1-1b-a400m-instruct")
    with Served(folder, max_model_len=1024, max_running=2) as server:
        yield server.stub


def request(*messages, max_tokens=60, **fields):
    chat = api.Chat(messages=messages, tools=[WEATHER], **fields)
    return api.GenerateRequest(
        chat=chat, sampling={"temperature": 0}, stopping={"max_tokens": max_tokens}
    )


def test_it_calls_a_tool_and_answers_with_the_result(granite):
    assert granite.GetModelInfo(api.GetModelInfoRequest()).tool_format == "granite"
    first = granite.Generate(request(QUESTION))
    assert (first.finish_reason, first.text) == (api.FINISH_REASON_TOOL_CALLS, "")
    (call,) = first.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Oslo"})

    # Left to itself it writes the name last, and arguments wait for that.
    stream = granite.GenerateStream(request(QUESTION, tool_choice="required"))
    parts = [part for response in stream for part in response.tool_calls]
    assert len(parts) > 1 and "".join(part.arguments for part in parts) == call.arguments

    turn = api.ChatMessage(role="assistant", tool_calls=[call])
    result = api.ChatMessage(role="tool", tool_call_id=call.id, content='{"celsius": 17}')
    second = granite.Generate(request(QUESTION, turn, result))
    assert second.finish_reason == api.FINISH_REASON_STOP and not second.tool_calls
    assert "17" in second.text


def test_the_choice_is_enforced_and_a_cut_call_is_text(granite):
    greeting = api.ChatMessage(role="user", content="Say hello.")
    forced = granite.Generate(request(greeting, tool_choice="get_weather"))
    assert forced.finish_reason == api.FINISH_REASON_TOOL_CALLS
    assert [[*json.loads(call.arguments)] for call in forced.tool_calls] == [["city"]]

    assert not granite.Generate(request(QUESTION, tool_choice="none", max_tokens=20)).tool_calls
    cut = granite.Generate(request(QUESTION, tool_choice="required", max_tokens=18))
    assert (cut.finish_reason, [*cut.tool_calls]) == (api.FINISH_REASON_LENGTH, [])
    assert '[{"name": "get_weather"' in cut.text
