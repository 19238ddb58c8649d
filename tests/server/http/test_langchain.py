"""LangChain's models, unchanged, on each of the three APIs."""

import json

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_openai import ChatOpenAI

from tests.e2e.agents import QUESTION, Weather
from tests.server.http.rig import CACHED
from tests.server.http.turns import ARGUMENTS, CALLING, CALLS, REPLAYED


def model_of(rig, api):
    options = {"model": "mill/m", "api_key": "key", "max_retries": 0, "temperature": 0}
    if api == "messages":
        return ChatAnthropic(base_url=rig.url, **options)
    over = {"use_responses_api": api == "responses", "stream_usage": True}
    return ChatOpenAI(base_url=f"{rig.url}/v1", **over, **options)


def streamed(model, messages):
    first, *rest = model.stream(messages)
    return sum(rest, first)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_streamed_tool_loop(rig, api):
    rig.script += [CALLING.replace("weather", "Weather"), "<think>\nSo.\n</think>\n\nIt is cold."]
    model, messages = model_of(rig, api), [HumanMessage(QUESTION["content"])]
    if api == "messages":
        model.thinking = {"type": "enabled", "budget_tokens": 1024}
        model.temperature = None
    model = model.bind_tools([Weather])
    messages.append(first := streamed(model, messages))
    assert [call["args"] for call in first.tool_calls] == [*map(json.loads, ARGUMENTS)]
    assert first.usage_metadata["input_token_details"]["cache_read"] == CACHED
    messages += [ToolMessage("4 °C", tool_call_id=call["id"]) for call in first.tool_calls]
    assert streamed(model, messages).text == "It is cold."
    assert REPLAYED.partition("</think>\n\n")[2].replace("weather", "Weather") in rig.prompt


@pytest.mark.parametrize(
    ("api", "method"),
    [
        (api, method)
        for api in ("chat", "responses", "messages")
        for method in ("json_schema", "function_calling", "json_mode")
        if (api, method) != ("messages", "json_mode")  # which ChatAnthropic lacks
    ],
)
def test_structured_output(rig, api, method):
    calls = method == "function_calling"
    rig.script.append(CALLS[0].replace("weather", "Weather") if calls else ARGUMENTS[0])
    model = model_of(rig, api).with_structured_output(Weather, method=method)
    assert model.invoke(QUESTION["content"]) == Weather(city="Oslo", metric=True)
    assert ("object" if method == "json_mode" else "metric") in rig.submitted[-1].sampling.grammar
