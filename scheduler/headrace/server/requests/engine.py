"""The server's end of the link to the scheduler: requests go in, tokens come out."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import cast

from headrace.server.refusal import Refusal, Status, unavailable
from headrace.server.requests.accounting import Ledger
from headrace.server.requests.admitted import Admitted
from headrace.server.requests.generation import Generation, Inbox
from headrace.wire.commands import Command, Obeyed, Outcome, Working
from headrace.wire.framing import FrameReader, frame
from headrace.wire.messages import (
    Abort,
    Events,
    Load,
    Report,
    SchedulerMessage,
    ServerMessage,
    Submit,
)
from headrace.wire.plan import Capacity, Failure, Fatal, Vocabulary, VocabularyLoaded

log = logging.getLogger(__name__)

_FAILURES = {
    Failure.NOT_FINITE: (
        Status.INTERNAL,
        "the model's logits for this request are not finite; "
        "if the server runs in float16, --dtype bfloat16 has more range",
    ),
    Failure.NO_TOKEN: (
        Status.INVALID_ARGUMENT,
        "the constraint allows no next token, or only an end that stopping.min_tokens forbids",
    ),
    Failure.GRAMMAR_LIMIT: (
        Status.INVALID_ARGUMENT,
        "the constraint is too complex: finding its next tokens takes too much work",
    ),
}


class CommandRefused(Refusal):
    def __init__(self, ranks: list[Obeyed]) -> None:
        first = next(each for each in ranks if each.refusal)
        status = Status.RESOURCE_EXHAUSTED if first.no_room else Status.INVALID_ARGUMENT
        super().__init__(status, first.refusal)
        self.spoiled = any(each.spoiled for each in ranks)  # weights are partly overwritten
        self.partly = not all(each.refusal for each in ranks)  # some ranks carried it out


class Engine(asyncio.Protocol):
    def __init__(self, ledger: Ledger, on_failure: Callable[[str], None]) -> None:
        self.capacity: asyncio.Future[Capacity] = asyncio.get_running_loop().create_future()
        self.load = Load()
        self.live: dict[int, Generation] = {}
        self.silent_s = 0.0  # a watchdog adds to this, and each message resets it
        self.closed_because: str | None = None
        self.suspended_because: str | None = None  # new requests are refused for now
        self.weights_version = ""
        self.holding = False  # in a pause, new requests wait here and not in the scheduler
        self.held: dict[int, Submit] = {}
        self.commands: deque[asyncio.Future[Outcome]] = deque()  # those that are unanswered
        self._vocabulary_loaded = asyncio.Event()
        self._ids = itertools.count(1)
        self._ledger = ledger
        self._on_failure = on_failure
        self._reader: FrameReader[SchedulerMessage] = FrameReader(SchedulerMessage)

    async def share(self, vocabulary: Vocabulary | None) -> None:
        """Readies the workers for grammars. This comes after the capacity, and before requests."""
        if vocabulary:
            self._send([vocabulary])
            await self._vocabulary_loaded.wait()

    async def command(self, command: Command) -> None:
        """Commands are carried out in order, even if their callers are cancelled meanwhile."""
        if self.closed_because:
            raise unavailable(self.closed_because)
        self.commands.append(outcome := asyncio.get_running_loop().create_future())
        self._send([command])
        ranks = (await outcome).ranks
        if any(each.refusal for each in ranks):
            raise CommandRefused(ranks)

    def submit(self, request: Admitted) -> list[int]:
        """Returns its samples' ids. Put them in `live` before any await, and `release` them later.

        The samples are requests of their own there, which share the prompt's blocks by its cache.
        """
        ids = [next(self._ids) for _ in range(request.n)]
        rest = request.priority, request.cache_salt, ids[0] if request.n > 1 else 0, request.adapter
        (self._hold if self.holding else self._send)(
            Submit(id, request.prompt, request.max_tokens, request.sampling_of(sample), *rest)
            for sample, id in enumerate(ids)
        )
        return ids

    def release(self, ids: Iterable[int]) -> None:
        """Stops computing those samples that have not ended already."""
        live, held = self.live, self.held
        self._send([Abort(id) for id in ids if live.pop(id, None) and not held.pop(id, None)])

    def submitted(self) -> list[Generation]:
        """The live samples that the scheduler has."""
        return [each for id, each in self.live.items() if id not in self.held]

    def stop_holding(self) -> None:
        self._send(self.held.values())
        self.holding, self.held = False, {}

    def change_weights(self, version: str) -> None:
        self.weights_version = version
        for generation in self.live.values():
            generation.change_weights(version)

    def fail(self, inbox: Inbox, failure: Refusal) -> None:
        self.release(inbox.ids)
        inbox.failure = failure
        inbox.wake()

    def fail_all(self, generations: Iterable[Generation], reason: str) -> None:
        for inbox in {generation.inbox for generation in generations}:
            self.fail(inbox, unavailable(reason))

    def close(self, reason: str) -> None:
        """Ends every request with UNAVAILABLE."""
        self.closed_because = reason
        self.fail_all(self.live.values(), reason)
        for outcome in self.commands:
            if not outcome.done():
                outcome.set_exception(unavailable(reason))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_failure("the scheduler has ended")

    def data_received(self, data: bytes) -> None:
        self.silent_s = 0.0
        for message in self._reader.feed(data):
            match message:
                case Report():
                    self.load = message.load
                    self._deliver(message.events)
                    self._ledger.metrics.record_report(message)
                case Outcome():
                    if not (outcome := self.commands.popleft()).done():
                        outcome.set_result(message)
                case Working():
                    pass
                case Capacity():
                    self.capacity.set_result(message)
                case VocabularyLoaded():
                    self._vocabulary_loaded.set()
                case Fatal():
                    self._on_failure(message.reason)

    def _deliver(self, events: Events) -> None:
        """Events of requests that were released meanwhile are dropped."""
        now, live, ledger = time.monotonic(), self.live, self._ledger
        for id, cached_tokens in events.started.items():
            if generation := live.get(id):
                generation.cached_tokens = cached_tokens
                ledger.record_start(generation, now)
        for id, values in events.prompt_logprobs.items():
            if generation := live.get(id):
                generation.prompt_logprobs = values
                if not generation.request.wants_answer:
                    self._end_without_answer(generation, now)
        for id, vector in events.embeddings.items():
            if generation := live.get(id):
                generation.embedding = vector
                self._end_without_answer(generation, now)
        delivered = end = 0
        for id, count in zip(events.ids, events.counts, strict=True):
            end += count
            if not (generation := live.get(id)):
                continue
            for index in range(end - count, end):
                ending = events.ended.get(id) if index == end - 1 else None
                ledger.record_token(generation, now)
                try:
                    generation.add(events.tokens[index], events.logprobs.get(index), ending)
                except Exception:  # it would close the link, and so end every request
                    log.exception("an answer could not be read")
                    self.fail(generation.inbox, Refusal(Status.INTERNAL, "see the server's log"))
                    break
                delivered += 1
                if ending:
                    del live[id]
                elif generation.finish_reason:  # a stop string, which the scheduler cannot see
                    self.release([id])
                    break
        ledger.metrics.generation_tokens.inc(delivered)
        for id, failure in events.failed.items():
            if generation := live.get(id):
                self.fail(generation.inbox, Refusal(*_FAILURES[failure]))

    def _end_without_answer(self, generation: Generation, now: float) -> None:
        """The engine has ended it by drawing a token, which is dropped and not counted."""
        del self.live[generation.id]
        self._ledger.metrics.prompt_tokens.inc(generation.request.prompt_tokens)
        generation.end_without_answer(now)

    def _hold(self, submits: Iterable[Submit]) -> None:
        self.held.update((each.id, each) for each in submits)

    def _send(self, messages: Iterable[ServerMessage]) -> None:
        """In one write, so that the scheduler sees a request's samples together."""
        if not self._transport.is_closing():
            self._transport.write(b"".join(map(frame, messages)))
