"""A frontend with no transport: the caller is a plain object, and the test is the scheduler."""

import asyncio
import contextlib
import socket
import time
from dataclasses import dataclass, field
from types import SimpleNamespace

from headrace.server.refusal import Refusal, Status
from headrace.server.requests.accounting import Ledger
from headrace.server.requests.engine import Engine
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.gate import Gate
from headrace.server.requests.lanes import Encoded
from headrace.server.requests.sampling_options import GenerationConfig
from headrace.server.settings import ServerSettings
from headrace.server.telemetry.metrics import Metrics
from headrace.v1 import inference_pb2 as api
from headrace.wire.framing import FrameReader, frame
from headrace.wire.messages import Events, Load, Report, ServerMessage
from headrace.wire.plan import CacheSpec, Capacity

CAPACITY = Capacity(
    320, 4096, max_running=1, max_batch_tokens=8, block_size=16, caches=(CacheSpec(None, 256),)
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


@contextlib.asynccontextmanager
async def opened(tokenizer, constraints=None, **options):
    settings, metrics = ServerSettings(model="m", **options), Metrics("", "m")
    ledger = Ledger(metrics)
    engine = Engine(ledger, on_failure=lambda reason: None)
    near, far = socket.socketpair()
    link, _ = await asyncio.get_running_loop().create_unix_connection(lambda: engine, sock=near)
    reader, writer = await asyncio.open_unix_connection(sock=far)
    frames = FrameReader(ServerMessage)
    frontend = Frontend(settings, engine, ledger)
    frontend.open(Gate(settings, 0, CAPACITY, tokenizer, GenerationConfig(), constraints))

    async def answer(caller, *others, stream=False, **fields):
        """This is all that an adapter has to do. A stream is returned as a list."""
        messages = (api.GenerateRequest(**each) for each in (fields, *others))
        requests = [Encoded(api.GenerateRequest, each.SerializeToString()) for each in messages]
        responses = []
        try:
            async with frontend.generating_all(requests, caller, stream) as answers:
                while not answers.ended:
                    responses.append(await answers.take())
        except Refusal as refusal:
            ledger.record_end(caller, refusal.status)
            return refusal
        ledger.record_end(caller, Status.OK)
        return responses if stream else responses[0]

    async def receive():
        while not (messages := frames.feed(await reader.readexactly(1))):
            pass
        return messages[0]

    def say(id, tokens, ending=None, cached=0):
        """Has the engine draw these tokens for a sample."""
        events = Events(ids=[id], counts=[len(tokens)], tokens=tokens)
        events.started = {} if id in started else {id: cached}
        events.ended = {id: ending} if ending else {}
        started.add(id)
        engine.data_received(frame(Report(events, Load())))

    started = set()
    yield SimpleNamespace(
        ask=lambda *args, **fields: asyncio.create_task(answer(*args, **fields)),
        say=say,
        live=engine.live,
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
