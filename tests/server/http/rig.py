"""The HTTP port within the tests' process, over a scheduler that says what a test tells it to."""

import array
import asyncio
import collections
import http.client
import json
import socket
import threading

import anthropic
import openai

from headrace.server.calls.supervisor import Supervisor
from headrace.server.http.port import HttpPort
from headrace.server.requests.accounting import Ledger
from headrace.server.requests.constraints import Constraints
from headrace.server.requests.engine import Engine
from headrace.server.requests.frontend import Frontend
from headrace.server.requests.gate import Gate
from headrace.server.requests.sampling_options import GenerationConfig
from headrace.server.settings import ServerSettings
from headrace.server.telemetry.metrics import Metrics
from headrace.wire.framing import FrameReader, frame
from headrace.wire.messages import Abort, Ending, Events, Load, Report, ServerMessage, Submit
from headrace.wire.plan import TOKEN_TYPECODE, CacheSpec, Capacity, Failure, Logprobs
from tests.e2e.serving import PATIENCE_S, eventually

VOCAB_SIZE, CONTEXT, CACHED = 320, 1 << 16, 3
# An answer may end with one of these in place of its end of turn.
HANG, FAIL = "\0hang", "\0fail"


class Rig:
    """Requests get the texts that were put in `script`. When there is none, they get "xxx…"."""

    def __init__(self, tokenizer, **flags):
        self.tokenizer = tokenizer
        self.script = collections.deque()
        self.tokens_at_once = 1
        self.submitted, self.aborted = [], set()
        self._settings = ServerSettings(model="mill/m", **flags)
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        assert self._ready.wait(PATIENCE_S)
        options = {"api_key": "key", "max_retries": 0}
        self.url = f"http://127.0.0.1:{self.port}"
        self.openai = openai.OpenAI(base_url=f"{self.url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=self.url, **options)
        return self

    def __exit__(self, *error):
        self.openai.close(), self.anthropic.close()
        self._stop()
        self._thread.join()

    @property
    def prompt(self):
        """Of the latest request."""
        ids = array.array(TOKEN_TYPECODE, self.submitted[-1].prompt).tolist()
        return self.tokenizer.decode(ids, False)

    def send(self, path, body=None, method="POST", headers=None):
        """The response, of which only the headers have been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, data, {"Connection": "close", **(headers or {})})
        return connection.getresponse()

    def post(self, *args, **options):
        """The status, and the JSON or the list of the events' data."""
        with self.send(*args, **options) as response:
            text = response.read().decode()
        if not response.headers["Content-Type"].startswith("text/event-stream"):
            return response.status, json.loads(text)
        data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
        return response.status, [each if each == "[DONE]" else json.loads(each) for each in data]

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE_S)

    def failures(self, status):
        labels = {"model_name": "m", "status": status}
        return self.metrics.registry.get_sample_value("request_failure_total", labels)

    def wait_until_idle(self):
        eventually(lambda: not (self.engine.live or self.http.calls._open))

    async def _serve(self):
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()
        self._stop = lambda: loop.call_soon_threadsafe(stopped.set)
        self.metrics = Metrics("", "m")
        self.metrics.is_ready = lambda: not self.frontend.draining
        ledger, settings = Ledger(self.metrics), self._settings
        self.engine = Engine(ledger, on_failure=lambda reason: None)
        near, far = socket.socketpair()
        link, _ = await loop.create_unix_connection(lambda: self.engine, sock=near)
        self.frontend = Frontend(settings, self.engine, ledger)
        capacity = Capacity(VOCAB_SIZE, CONTEXT, 4, 8, 16, (CacheSpec(None, CONTEXT),))
        constraints = Constraints(self.tokenizer, config := GenerationConfig())
        self.frontend.open(Gate(settings, 20, capacity, self.tokenizer, config, constraints))
        self.http = HttpPort(self.frontend, Supervisor(settings.token_file, ledger, None))
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 14)  # so that it fills soon
        self.port = listener.getsockname()[1]
        await self.http.start(listener, None)
        reader, self._writer = await asyncio.open_unix_connection(sock=far)
        scheduler = asyncio.create_task(self._schedule(reader))
        self._ready.set()
        await stopped.wait()
        await self.http.turn_away(), await self.http.close()
        scheduler.cancel(), link.close(), self._writer.close(), constraints.close()

    async def _schedule(self, reader):
        frames = FrameReader(ServerMessage)
        async with asyncio.TaskGroup() as answers:
            while data := await reader.read(1 << 20):
                for message in frames.feed(data):
                    if isinstance(message, Submit):
                        self.submitted.append(message)
                        text = self.script.popleft() if self.script else None
                        answers.create_task(self._answer(message, text))
                    elif isinstance(message, Abort):
                        self.aborted.add(message.id)

    async def _answer(self, request, text):
        id, top = request.id, request.sampling.logprobs
        events = Events(started={id: CACHED})
        if request.sampling.prompt_logprobs:
            events.prompt_logprobs[id] = [(-0.5, 33, -0.125)] * (len(request.prompt) // 4 - 1)
        said, _, trouble = (text or "").partition("\0")
        tokens = self.tokenizer.encode(said) + ([] if trouble else [self.tokenizer.eos_token_id])
        if text is None:
            tokens = self.tokenizer.encode("x") * (request.max_tokens + 1)
        ending = Ending.LENGTH if len(tokens) > request.max_tokens else Ending.STOP
        del tokens[request.max_tokens :]
        while tokens and id not in self.aborted:
            now, tokens = tokens[: self.tokens_at_once], tokens[self.tokens_at_once :]
            events.ids, events.counts, events.tokens = [id], [len(now)], now
            if top is not None:
                position = Logprobs(-0.25, [*range(top)], [-1.0] * top)
                events.logprobs = dict.fromkeys(range(len(now)), position)
            if not (tokens or trouble):
                events.ended[id] = ending
            await self._report(events)
            events = Events()
        if trouble == FAIL[1:]:
            events.failed[id] = Failure.NOT_FINITE
        await self._report(events)

    async def _report(self, events):
        self._writer.write(frame(Report(events=events, load=Load())))
        for _ in range(4):  # the call gets its turn, so each report becomes a chunk of its own
            await asyncio.sleep(0)
