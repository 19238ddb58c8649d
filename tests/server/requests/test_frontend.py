"""A request with no transport: the caller is a plain object, and the test is the scheduler."""

import array
import asyncio
import contextlib
import logging
import socket
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest

from headrace.server.refusal import Refusal, Status
from headrace.server.requests.accounting import Ledger
from headrace.server.requests.engine import Engine
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.gate import Gate
from headrace.server.requests.lanes import Encoded
from headrace.server.requests.sampling_options import GenerationConfig
from headrace.server.settings import ServerSettings
from headrace.server.telemetry.metrics import Metrics
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api
from headrace.wire.framing import FrameReader, frame
from headrace.wire.messages import Abort, Ending, Events, Load, Report, ServerMessage
from headrace.wire.plan import TOKEN_TYPECODE, CacheSpec, Capacity

CAPACITY = Capacity(
    320, 64, max_running=1, max_batch_tokens=8, block_size=16, caches=(CacheSpec(None, 4),)
)


@dataclass
class PlainCaller:
    id: int = 7
    method: str = "ask"
    arrived_at: float = field(default_factory=time.monotonic)
    generates: bool = True
    fields: dict = field(default_factory=dict)
    expired: bool = False

    def expires_within(self, seconds):
        return self.expired


@pytest.fixture(scope="module")
def tokenizer(tiny_folder):
    return Tokenizer(tiny_folder)


@contextlib.asynccontextmanager
async def opened(tokenizer, **options):
    settings, metrics = ServerSettings(model="m", **options), Metrics("", "m")
    ledger = Ledger(metrics)
    engine = Engine(ledger, on_failure=lambda reason: None)
    near, far = socket.socketpair()
    link, _ = await asyncio.get_running_loop().create_unix_connection(lambda: engine, sock=near)
    reader, writer = await asyncio.open_unix_connection(sock=far)
    frames = FrameReader(ServerMessage)
    frontend = Frontend(settings, engine, ledger)
    frontend.open(Gate(settings, 0, CAPACITY, tokenizer, GenerationConfig()))

    async def answer(caller, **fields):
        """This is all that an adapter has to do."""
        request = Encoded(api.GenerateRequest, api.GenerateRequest(**fields).SerializeToString())
        try:
            async with frontend.generating(request, caller, stream=False) as generation:
                response = await generation.take()
        except Refusal as refusal:
            ledger.record_end(caller, refusal.status)
            return refusal
        ledger.record_end(caller, Status.OK)
        return response

    async def receive():
        while not (messages := frames.feed(await reader.readexactly(1))):
            pass
        return messages[0]

    yield SimpleNamespace(
        ask=lambda caller, **fields: asyncio.create_task(answer(caller, **fields)),
        receive=receive,
        report=lambda load=None, **events: writer.write(
            frame(Report(Events(**events), load or Load()))
        ),
        metric=lambda name, **labels: metrics.registry.get_sample_value(
            name, {"model_name": "m", **labels}
        ),
    )
    link.close()
    writer.close()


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
