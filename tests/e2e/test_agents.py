"""Agents' own clients, unchanged, against real weights.

The model is far too small to choose a call, so `tool_choice` demands one and the grammar guides it.
"""

import math
import shlex
import subprocess

import anthropic
import openai
import pytest

from deploy.greet import http_example
from headrace.client import build_request
from tests.checkpoints import real_checkpoint
from tests.e2e import agents
from tests.e2e.agents import QUESTION, Weather
from tests.e2e.serving import Served, require_tool

OPTIONS = {"api_key": "key", "max_retries": 0}
GREEDY = {"model": "smol", "temperature": 0}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = agents.with_qwen_markers(real_checkpoint(), tmp_path_factory.mktemp("smol"))
    flags = {"chat_template": agents.qwen_template("qwen2_5"), "served_model_name": "smol"}
    with Served(folder, http_port=0, kv_blocks=128, max_running=4, **flags) as served:
        yield served
        assert not served.logs(level="error")


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", **OPTIONS) as opened:
        yield opened


def test_openais_chat(client):
    ask = {**GREEDY, "parallel_tool_calls": False}
    ask["tools"] = [openai.pydantic_function_tool(Weather, name="weather")]
    with client.chat.completions.stream(**ask, messages=[QUESTION], tool_choice="required") as s:
        (choice,) = s.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and call.function.parsed_arguments.city
    result = {"role": "tool", "tool_call_id": call.id, "content": "4 °C"}
    ask |= {"messages": [QUESTION, choice.message, result], "tool_choice": "none"}
    ask |= {"response_format": Weather, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**ask) as stream:
        answer = stream.get_final_completion()
    assert isinstance(answer.choices[0].message.parsed, Weather)
    assert 0 < answer.usage.prompt_tokens_details.cached_tokens < answer.usage.prompt_tokens


def test_openais_responses(client):
    ask = {**GREEDY, "tools": [agents.RESPONSES_TOOL], "parallel_tool_calls": False}
    named = {"type": "function", "name": "weather"}
    with client.responses.stream(**ask, input=[QUESTION], tool_choice=named) as stream:
        (call,) = stream.get_final_response().output
    Weather.model_validate_json(call.arguments)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "4 °C"}
    ask |= {"input": [QUESTION, call, result], "tool_choice": "none"}
    with client.responses.stream(**ask, text_format=Weather) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Weather)


def test_anthropics_messages(server):
    ask = {"model": "smol", "max_tokens": 64, "extra_body": {"temperature": 0}}
    ask["tools"] = [agents.ANTHROPIC_TOOL]
    demand = {"type": "any", "disable_parallel_tool_use": True}
    with anthropic.Anthropic(base_url=server.url, **OPTIONS) as client:
        with client.messages.stream(**ask, messages=[QUESTION], tool_choice=demand) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        assert first.stop_reason == "tool_use" and Weather(**call.input)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "4 °C"}
        turns = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        ask |= {"messages": [QUESTION, *turns], "tool_choice": {"type": "none"}}
        with client.messages.stream(**ask, output_format=Weather) as stream:
            assert isinstance(stream.get_final_message().parsed_output, Weather)


@pytest.mark.filterwarnings("ignore:deprecated")
def test_echo_scores_prompts_as_grpc_does(server, client):
    prompts = [[504, 3575, 282, 4649, 314, 7042], [504, 3575, 282]]
    answer = client.completions.create(
        **GREEDY, prompt=prompts, echo=True, logprobs=1, max_tokens=1, seed=1234
    )
    for ids, choice in zip(prompts, answer.choices, strict=True):
        request = build_request(ids, max_tokens=1, temperature=0, logprobs=1, prompt_logprobs=True)
        theirs, ours = server.stub.Generate(request), choice.logprobs
        wanted = [None, *theirs.prompt_logprobs, theirs.logprobs[0].logprob]
        assert ours.token_logprobs == pytest.approx(wanted, abs=1e-3) and math.isfinite(wanted[1])
        assert "".join(ours.tokens) == choice.text and choice.text.startswith("The capital of")


@pytest.mark.parametrize("chats", [True, False])
def test_the_example_that_make_run_prints_works(server, chats):
    _, *words = shlex.split(http_example(server.url, "smol", chats).splitlines()[-1])
    words[-1] = words[-1].replace("64", "2")
    command = [require_tool("curl"), "--noproxy", "*", "--fail", *words]
    assert b'"completion_tokens"' in subprocess.run(command, capture_output=True).stdout
