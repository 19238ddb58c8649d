"""The real SMG gateway in front of two replicas, called by the official OpenAI client."""

import contextlib
import json
import random
import sys
from functools import partial
from pathlib import Path

import openai
import pytest

from headrace.client import Client
from tests.checkpoints import real_checkpoint
from tests.deploy.programs import free_ports, running
from tests.e2e.serving import Served, eventually

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the completions API

QUESTION = [{"role": "user", "content": "Name three rivers in Europe."}]


@contextlib.contextmanager
def fleet(**flags):
    flags |= {"vllm_api": True, "served_model_name": "smol", "wait": False}
    flags["env"] = {"OMP_NUM_THREADS": "1"}  # or two workers' threads spin for each other's cores
    port, metrics_port = free_ports(2)
    with Served(real_checkpoint(), **flags) as first, Served(real_checkpoint(), **flags) as second:
        for replica in (first, second):
            replica.wait_for_log("ready")
        arguments = ["--host=127.0.0.1", f"--port={port}", "--api-key=key", "--policy=cache_aware"]
        arguments += ["--prometheus-host=127.0.0.1", f"--prometheus-port={metrics_port}"]
        arguments += ["--worker-urls", f"grpc://{first.target}", f"grpc://{second.target}"]
        with (
            running(
                Path(sys.executable).with_name("smg"), "launch", "--log-level=warn", *arguments
            ),
            # No retries, so that the client hides nothing.
            openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="key", max_retries=0
            ) as client,
        ):

            def both_answer():
                with contextlib.suppress(openai.APIError):
                    complete(client, str(random.random()))
                return all(answered(each) for each in (first, second))

            eventually(both_answer)
            yield client, (first, second)


def complete(client, prompt):
    return client.completions.create(model="smol", prompt=prompt, max_tokens=2)


def answered(replica):
    return replica.metric("prompt_tokens_total")  # counted before the answer leaves


@pytest.fixture(scope="module")
def real_fleet():
    with fleet(kv_blocks=128) as parts:
        yield parts


@pytest.mark.parametrize("stop", [None, ["Rhine", ","]])
def test_a_chat_gives_the_text_that_our_own_api_gives(real_fleet, stop):
    client, (replica, _) = real_fleet
    options = {"max_tokens": 24, "temperature": 0, "stop": stop}
    with Client(replica.target) as direct:
        ours = direct.generate(QUESTION, logprobs=2, **options)
    options |= {"model": "smol", "messages": QUESTION}
    *chunks, last = client.chat.completions.create(
        stream=True, stream_options={"include_usage": True}, **options
    )
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == ours.text
    assert len(ours.text) > 10 and bool(ours.stop_string) == bool(stop)
    assert last.usage.prompt_tokens == ours.usage.prompt_tokens
    assert last.usage.completion_tokens == ours.usage.output_tokens

    (whole,) = client.chat.completions.create(logprobs=True, top_logprobs=2, **options).choices
    assert (whole.message.content, whole.finish_reason) == (ours.text, "stop" if stop else "length")
    assert whole.logprobs.content[0].logprob == pytest.approx(ours.logprobs[0].logprob, abs=1e-3)


def test_a_repeated_prefix_returns_to_the_replica_that_holds_it(real_fleet):
    (client, replicas), draw, homes = real_fleet, random.Random(0), {}

    def server_of(prompt):
        before = answered(replicas[0])
        usage = complete(client, prompt).usage
        return int(answered(replicas[0]) == before), usage

    def each_holds_three():  # the gateway avoids a replica for as long as it last saw it busy
        prefix = " ".join(str(draw.randrange(100)) for _ in range(30))
        homes[prefix], _ = server_of(prefix + " and then")
        return all([*homes.values()].count(each) >= 3 for each in (0, 1))

    eventually(each_holds_three)
    for home in (0, 1):
        for prefix in [prefix for prefix in homes if homes[prefix] == home][-3:]:
            server, usage = server_of(prefix + " but also")
            assert server == home
            assert usage.prompt_tokens_details.cached_tokens >= 64


def test_a_schema_samples_and_a_forced_call_pass_through(real_fleet):
    schema = {"type": "object", "properties": {"river": {"enum": ["Rhine", "Po"]}}}
    schema |= {"required": ["river"], "additionalProperties": False}
    ask = partial(real_fleet[0].chat.completions.create, model="smol", messages=QUESTION)
    form = {"type": "json_schema", "json_schema": {"name": "river", "schema": schema}}
    texts = [each.message.content for each in ask(response_format=form, n=2).choices]
    tool = {"type": "function", "function": {"name": "visit", "parameters": schema}}
    (choice,) = ask(tools=[tool], tool_choice=tool | {"function": {"name": "visit"}}).choices
    texts.append(choice.message.tool_calls[0].function.arguments)
    assert [json.loads(each)["river"] in ("Rhine", "Po") for each in texts] == [True] * 3


def test_the_gateway_drops_what_the_docs_say(real_fleet):
    ask = partial(real_fleet[0].chat.completions.create, model="smol", messages=QUESTION)
    options = [{}, {"logit_bias": {"7042": 100}}, {"extra_body": {"guided_json": {"const": 1}}}]
    texts = {
        ask(max_tokens=3, temperature=0, **each).choices[0].message.content for each in options
    }
    assert len(texts) == 1


def test_with_one_replica_killed_new_requests_keep_succeeding():
    with fleet(echo_step_s=0.001) as (client, (first, _)):
        prompts = [f"{number} " * 40 for number in range(20)]
        before = answered(first)
        for prompt in prompts:
            complete(client, prompt)
        assert answered(first) > before  # so the gateway will send some of these there again
        first.kill()
        for prompt in prompts:
            assert complete(client, prompt).usage.completion_tokens == 2
