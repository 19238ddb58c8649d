"""What a transport calls: it admits a request, runs it on the engine and accounts for it."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial

from headrace.server.refusal import Refusal, Status, invalid, overloaded, unavailable
from headrace.server.requests.accounting import Caller, Ledger
from headrace.server.requests.adapters import Adapters
from headrace.server.requests.admitted import Admitted
from headrace.server.requests.answers import Answers
from headrace.server.requests.embedding import Embedder, Vectors
from headrace.server.requests.engine import Engine
from headrace.server.requests.gate import MAX_LABEL_BYTES, Gate, ModelRequest, sample_count
from headrace.server.requests.generation import Generation, Inbox
from headrace.server.requests.lanes import Encoded, Lane, Lanes
from headrace.server.requests.scoring import admit_score, scores_of
from headrace.server.settings import ServerSettings
from headrace.v1 import inference_pb2 as api

_LOGGED_PROMPT_CHARS = 2048
_TRIALS_AT_ONCE = 2


class Frontend:
    """Answers UNAVAILABLE until it is opened."""

    def __init__(self, settings: ServerSettings, engine: Engine, ledger: Ledger) -> None:
        self.settings = settings
        self.ledger = ledger
        self.is_open = self.draining = False
        self._engine = engine
        self._replica_id = secrets.token_hex(8)

    def open(self, gate: Gate) -> None:
        self.embedder = Embedder(gate)
        self.adapters = Adapters(gate.adapters, self._engine)
        self._most_requests = gate.capacity.max_running + self.settings.max_waiting
        limits = self._most_requests, self.settings.queue_timeout_s
        self.lanes = Lanes(*limits)
        # A lane of their own, so that slow grammars hold up only other grammars that are new.
        self._trials = Lane("grammar compiler", _TRIALS_AT_ONCE, *limits)
        self.ledger.metrics.record_limits(gate.capacity, self.settings.max_waiting)
        self._gate, self.is_open = gate, True

    @property
    def gate(self) -> Gate:
        self.check_open()
        return self._gate

    def check_open(self) -> None:
        if not self.is_open:
            raise unavailable("the model is loading")

    def generating(
        self, request: Encoded[api.GenerateRequest], caller: Caller, stream: bool
    ) -> contextlib.AbstractAsyncContextManager[Answers]:
        """Admits a request and runs it. However the block is left, the engine lets go of it."""
        return self.generating_all([request], caller, stream)

    @contextlib.asynccontextmanager
    async def generating_all(
        self, requests: Sequence[Encoded[api.GenerateRequest]], caller: Caller, stream: bool
    ) -> AsyncIterator[Answers]:
        """The same for one or more requests, which are admitted all or none."""
        with self._running(await self._admit(requests, caller), caller, stream) as answers:
            yield answers

    async def score(self, request: Encoded[api.ScoreRequest], caller: Caller) -> api.ScoreResponse:
        self._describe(request.parse(), caller)
        self._check_head()
        self._check_room(1)
        admitted = await self.lanes.run(partial(admit_score, self.gate), request)
        return scores_of(await self._read_out([admitted], caller))

    async def embed(self, request: Encoded[api.EmbedRequest], caller: Caller) -> Vectors:
        self._describe(parsed := request.parse(), caller)
        self.gate.check_labels(parsed)
        dimensions = self.embedder.check(parsed)
        self._check_room(len(parsed.inputs))
        del parsed
        answers = await self._read_out(await self.lanes.run(self.embedder.admit, request), caller)
        return await asyncio.to_thread(self.embedder.vectors, answers, dimensions)

    def load(self) -> api.GetLoadResponse:
        capacity, load = self.gate.capacity, self._engine.load
        return api.GetLoadResponse(
            running=load.running,
            waiting=load.waiting + len(self._engine.held),
            kv_cache_usage=load.kv_usage,
            max_running=capacity.max_running,
            max_waiting=self.settings.max_waiting,
            draining=self.draining,
            replica_id=self._replica_id,
        )

    async def _read_out(self, admitted: list[Admitted], caller: Caller) -> Answers:
        self._check_start(len(admitted), caller)
        with self._running(admitted, caller, stream=False) as answers:
            await answers.wait_for_all()
        return answers

    @contextlib.contextmanager
    def _running(self, admitted: list[Admitted], caller: Caller, stream: bool) -> Iterator[Answers]:
        engine, tokenizer = self._engine, self.gate.tokenizer
        admitted = [self._with_adapter(request, caller) for request in admitted]
        # This comes first, so that the engine works while we prepare.
        ids = [id for request in admitted for id in engine.submit(request)]
        inbox = Inbox(ids, caller.arrived_at, stream, engine.weights_version)
        samples = ((request, sample) for request in admitted for sample in range(request.n))
        generations = [
            Generation(index, not sample, request, tokenizer, inbox)
            for index, (request, sample) in enumerate(samples)
        ]
        engine.live.update(zip(ids, generations, strict=True))
        answers = Answers(generations, inbox)
        patience_s = caller.arrived_at + self.settings.queue_timeout_s - time.monotonic()
        timer = asyncio.get_running_loop().call_later(patience_s, self._time_out, generations)
        try:
            yield answers
        finally:
            timer.cancel()
            engine.release(ids)
            self.ledger.summarize(answers, caller)

    async def _admit(
        self, requests: Sequence[Encoded[api.GenerateRequest]], caller: Caller
    ) -> list[Admitted]:
        admitted: list[Admitted] = []
        samples = len(requests)  # those that have not been read have at least one each
        for request in requests:
            parsed = request.parse()
            if not admitted:
                self._describe(parsed, caller)
                self._check_head()
            gate = self.gate
            samples += sample_count(parsed) - 1
            self._check_room(samples)  # first, so that shedding load costs no tokenizing
            quick = gate.admit(parsed) if gate.is_quick(parsed) else None
            del parsed  # a request waits as bytes, which take less memory
            admitted.append(quick or await self.lanes.run(gate.admit, request))
            if trial := admitted[-1].trial:
                await self._trials.run(
                    trial, len(request.data) + len(admitted[-1].sampling.grammar)
                )
        self._check_start(samples, caller)
        return admitted

    def _with_adapter(self, request: Admitted, caller: Caller) -> Admitted:
        """No await may come between this and `live`, in which the slot could be filled again."""
        if not (adapter := self.gate.adapters.find(request.model)):
            return request
        caller.fields["adapter"] = request.model
        return replace(request, adapter=adapter)

    def _check_head(self) -> None:
        if not self.gate.capacity.has_head:
            reason = "this model has no head, so it neither generates nor scores: it only embeds"
            raise Refusal(Status.FAILED_PRECONDITION, reason)

    def _check_start(self, samples: int, caller: Caller) -> None:
        if caller.expires_within(0):
            raise Refusal(Status.DEADLINE_EXCEEDED, "the deadline passed before the start")
        self._check_room(samples)

    def _describe(self, request: ModelRequest, caller: Caller) -> None:
        if request.request_id:
            caller.fields["request_id"] = request.request_id[:MAX_LABEL_BYTES]
        if self.settings.log_prompts:
            caller.fields["prompt"] = _prompt_for_log(request)

    def _check_room(self, samples: int) -> None:
        """Refuses a request that would have to wait while the queue is full."""
        engine, most = self._engine, self.settings.max_waiting
        if reason := engine.closed_because or engine.suspended_because:
            raise unavailable(reason)
        if samples > self._most_requests:
            raise invalid(
                f"the request has at least {samples} samples or inputs, "
                f"but the batch and the queue together hold {self._most_requests}"
            )
        # Our own count is never stale; the scheduler's sees a batch that the KV pool keeps small.
        if len(engine.live) + samples > self._most_requests or engine.load.waiting >= max(most, 1):
            raise overloaded(f"the queue is full: at most {most} requests may wait")

    def _time_out(self, generations: list[Generation]) -> None:
        # Once a sample has run, it may wait after a preemption, and its siblings for their turn.
        if all(generation.queue_s is None for generation in generations):
            reason = f"waited {self.settings.queue_timeout_s:g} s in the queue"
            reason += ", as the server is paused" if self._engine.holding else ""
            self._engine.fail(generations[0].inbox, overloaded(reason))


def _prompt_for_log(request: ModelRequest) -> str:
    most = _LOGGED_PROMPT_CHARS
    if isinstance(request, api.EmbedRequest):
        first = next(iter(request.inputs), api.EmbedInput())
        return (first.text or " ".join(map(str, first.token_ids.ids[:most])))[:most]
    turns = (f"{turn.role}: {turn.content[:most]}" for turn in request.chat.messages[:most])
    ids = map(str, request.token_ids.ids[:most])
    return (request.text or "\n".join(turns) or " ".join(ids))[:most]
