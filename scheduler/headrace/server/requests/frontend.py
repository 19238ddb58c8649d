"""What a transport calls: it admits a request, runs it on the engine and accounts for it."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from headrace.server.refusal import Refusal, Status, overloaded, unavailable
from headrace.server.requests.accounting import Caller, Ledger
from headrace.server.requests.engine import Engine
from headrace.server.requests.gate import MAX_LABEL_BYTES, Gate
from headrace.server.requests.generation import Generation
from headrace.server.requests.lanes import Encoded, Lanes
from headrace.server.settings import ServerSettings
from headrace.v1 import inference_pb2 as api

_LOGGED_PROMPT_CHARS = 2048


class Frontend:
    """Answers UNAVAILABLE until it is opened."""

    def __init__(self, settings: ServerSettings, engine: Engine, ledger: Ledger) -> None:
        self.settings = settings
        self.ledger = ledger
        self.is_open = self.draining = False
        self._engine = engine

    def open(self, gate: Gate) -> None:
        self._most_requests = gate.capacity.max_running + self.settings.max_waiting
        self.lanes = Lanes(self._most_requests, self.settings.queue_timeout_s)
        self.ledger.metrics.record_limits(gate.capacity, self.settings.max_waiting)
        self._gate, self.is_open = gate, True

    @property
    def gate(self) -> Gate:
        if not self.is_open:
            raise unavailable("the model is loading")
        return self._gate

    @contextlib.asynccontextmanager
    async def generating(
        self, request: Encoded[api.GenerateRequest], caller: Caller, stream: bool
    ) -> AsyncIterator[Generation]:
        """Admits a request and runs it. However the block is left, the engine lets go of it."""
        parsed = request.parse()
        if parsed.request_id:
            caller.fields["request_id"] = parsed.request_id[:MAX_LABEL_BYTES]
        if self.settings.log_prompts:
            caller.fields["prompt"] = _prompt_for_log(parsed)
        gate = self.gate
        self._check_room()  # first, so that shedding load costs no tokenizing
        admitted = gate.admit(parsed) if parsed.HasField("token_ids") else None
        del parsed  # a request waits as bytes, which take less memory
        admitted = admitted or await self.lanes.run(gate.admit, request)
        if caller.expires_within(0):
            raise Refusal(Status.DEADLINE_EXCEEDED, "the deadline passed before the start")
        self._check_room()
        id = self._engine.submit(admitted)  # first, so that the engine works while we prepare
        generation = Generation(id, admitted, gate.tokenizer, caller.arrived_at, stream)
        self._engine.live[id] = generation
        patience_s = caller.arrived_at + self.settings.queue_timeout_s - time.monotonic()
        timer = asyncio.get_running_loop().call_later(patience_s, self._time_out, generation)
        try:
            yield generation
        finally:
            timer.cancel()
            self._engine.release(generation)
            self.ledger.summarize(generation, caller)

    def load(self) -> api.GetLoadResponse:
        capacity, load = self.gate.capacity, self._engine.load
        return api.GetLoadResponse(
            running=load.running,
            waiting=load.waiting,
            kv_cache_usage=load.kv_usage,
            max_running=capacity.max_running,
            max_waiting=self.settings.max_waiting,
            draining=self.draining,
        )

    def _check_room(self) -> None:
        """Refuses a request that would have to wait while the queue is full."""
        engine, most = self._engine, self.settings.max_waiting
        if engine.closed_because:
            raise unavailable(engine.closed_because)
        # Our own count is never stale; the scheduler's sees a batch that the KV pool keeps small.
        if len(engine.live) >= self._most_requests or engine.load.waiting >= max(most, 1):
            raise overloaded(f"the queue is full: at most {most} requests may wait")

    def _time_out(self, generation: Generation) -> None:
        if generation.queue_s is None:  # one that has run, and was then preempted, may wait
            reason = f"waited {self.settings.queue_timeout_s:g} s in the queue"
            self._engine.fail(generation, overloaded(reason))


def _prompt_for_log(request: api.GenerateRequest) -> str:
    most = _LOGGED_PROMPT_CHARS
    turns = (f"{turn.role}: {turn.content[:most]}" for turn in request.chat.messages[:most])
    ids = map(str, request.token_ids.ids[:most])
    return (request.text or "\n".join(turns) or " ".join(ids))[:most]
