"""A request's admission, answer and accounting."""

import array
import asyncio
import logging
import time

import pytest

from headrace.server.refusal import Status
from headrace.server.requests.engine import Engine
from headrace.server.text.tokenizer import Tokenizer
from headrace.wire.messages import Abort, Ending, Load
from headrace.wire.plan import TOKEN_TYPECODE
from tests.server.requests.harness import PlainCaller, opened


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder)


def test_the_engine_does_not_wait_for_the_detokenizer(tokenizer, monkeypatch):
    order, send, prepare = [], Engine._send, tokenizer.new_detokenizer
    monkeypatch.setattr(Engine, "_send", lambda *args: order.append("send") or send(*args))
    monkeypatch.setattr(
        tokenizer, "new_detokenizer", lambda ids: order.append("prepare") or prepare(ids)
    )

    async def run():
        async with opened(tokenizer) as server:
            asked = server.ask(PlainCaller(), token_ids={"ids": [70]})
            await server.receive()
            assert order == ["send", "prepare"]
            asked.cancel()

    asyncio.run(run())


def test_a_request_is_admitted_answered_and_accounted_for(tokenizer, caplog):
    caplog.set_level(logging.INFO, "headrace")
    prompt, tokens = tokenizer.encode("the"), tokenizer.encode(" mill stood")

    async def run():
        async with opened(tokenizer) as server:
            asked = server.ask(PlainCaller(), text="the", stopping={"stop": [" st"]})
            submit = await server.receive()
            assert array.array(TOKEN_TYPECODE, submit.prompt).tolist() == prompt
            load = Load(running=1, kv_usage=0.25, cache_hit_tokens=2)
            id, count = submit.id, len(tokens)
            server.report(load, started={id: 2}, ids=[id], counts=[count], tokens=tokens)
            response = await asked
            assert (response.text, response.stop_string) == (" mill", " st")
            assert await server.receive() == Abort(id)
            assert server.metric("request_success_total", finished_reason="stop") == 1
            assert server.metric("generation_tokens_total") == len(response.token_ids) < count
            assert server.metric("prefix_cache_hits_total") == 2
            assert server.metric("kv_cache_usage_perc") == 0.25

    asyncio.run(run())
    (line,) = (vars(each) for each in caplog.records if each.message == "call")
    wanted = {"id": 7, "status": "OK", "prompt_tokens": len(prompt), "cached_tokens": 2}
    assert wanted.items() <= line.items()


def test_generations_have_ids_of_their_own_and_a_bounded_queue(tokenizer):
    async def run():
        async with opened(tokenizer, max_waiting=1) as server:
            # All three callers have the same id.
            asked = [server.ask(PlainCaller(), token_ids={"ids": [5]}) for _ in range(3)]
            ids = [(await server.receive()).id for _ in range(2)]
            refusal = await asked[2]
            assert refusal.status is Status.RESOURCE_EXHAUSTED and refusal.pushback_ms
            started, ended = dict.fromkeys(ids, 0), dict.fromkeys(ids, Ending.LENGTH)
            server.report(started=started, ids=ids, counts=[1, 1], tokens=[8, 9], ended=ended)
            assert [(await each).token_ids for each in asked[:2]] == [[8], [9]]

    asyncio.run(run())


@pytest.mark.parametrize(
    ("caller", "fields", "status"),
    [
        ({}, {"sampling": {"top_p": 2}}, Status.INVALID_ARGUMENT),
        ({}, {"model": "other"}, Status.NOT_FOUND),
        ({"expired": True}, {}, Status.DEADLINE_EXCEEDED),
        ({"arrived_at": time.monotonic() - 60}, {}, Status.RESOURCE_EXHAUSTED),
    ],
)
def test_a_refusal_is_counted_under_its_status(tokenizer, caller, fields, status):
    async def run():
        async with opened(tokenizer) as server:
            assert (await server.ask(PlainCaller(**caller), text="a", **fields)).status is status
            assert server.metric("request_failure_total", status=status.name) == 1

    asyncio.run(run())
