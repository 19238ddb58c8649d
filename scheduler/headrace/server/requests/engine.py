"""The server's end of the link to the scheduler: requests go in, tokens come out."""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from grpc import StatusCode

from headrace.server.refusal import Refusal, overloaded, unavailable
from headrace.server.requests.generation import Generation
from headrace.server.settings import ServerSettings
from headrace.server.telemetry.metrics import Metrics
from headrace.wire.framing import FrameReader, frame
from headrace.wire.messages import Abort, Events, Load, Report, SchedulerMessage, Submit
from headrace.wire.plan import Capacity, Fatal

_WATCH_EVERY_S = 0.5
# The scheduler times the worker's steps, and should be the one to report a stuck worker.
_SCHEDULER_GRACE_S = 2.0
_NOT_FINITE = (
    "the model's logits for this request are not finite; "
    "if the server runs in float16, --dtype bfloat16 has more range"
)


class Engine(asyncio.Protocol):
    def __init__(
        self, settings: ServerSettings, metrics: Metrics, on_failure: Callable[[str], None]
    ) -> None:
        self.capacity: asyncio.Future[Capacity] = asyncio.get_running_loop().create_future()
        self.load = Load()
        self._settings = settings
        self._metrics = metrics
        self._on_failure = on_failure
        self._reader: FrameReader[SchedulerMessage] = FrameReader(SchedulerMessage)
        self._live: dict[int, Generation] = {}
        self._queue_timers: dict[int, asyncio.TimerHandle] = {}
        self._silent_s = 0.0
        self._closed_because: str | None = None

    @property
    def live_requests(self) -> int:
        return len(self._live)

    def check_room(self) -> None:
        """Refuses a request that would have to wait while the queue is full."""
        if self._closed_because:
            raise unavailable(self._closed_because)
        most = self._settings.max_waiting
        # The first count is never stale; the second sees a batch that the KV pool keeps small.
        beyond_batch = len(self._live) - self.capacity.result().max_running
        if beyond_batch >= most or self.load.waiting >= max(most, 1):
            raise overloaded(f"the queue is full: at most {most} requests may wait")

    def submit(self, generation: Generation) -> None:
        """Every call of this is followed by one of `release`."""
        self.check_room()
        id, request = generation.id, generation.request
        self._send(
            Submit(
                id=id,
                prompt=request.prompt,
                max_tokens=request.max_tokens,
                sampling=request.sampling,
                priority=request.priority,
                cache_salt=request.cache_salt,
            )
        )
        self._live[id] = generation
        patience_s = generation.arrived_at + self._settings.queue_timeout_s - time.monotonic()
        self._queue_timers[id] = asyncio.get_running_loop().call_later(
            patience_s, self._time_out, generation
        )

    def release(self, generation: Generation) -> None:
        """Stops computing a request, unless it has ended already."""
        self._stop_queue_timer(generation.id)
        if self._live.pop(generation.id, None):
            self._send(Abort(generation.id))

    def close(self, reason: str) -> None:
        """Ends every request, and refuses those to come, with UNAVAILABLE."""
        self._closed_because = reason
        for generation in [*self._live.values()]:
            self._fail(generation, unavailable(reason))

    async def watch(self, step_timeout_s: float) -> None:
        """Reports a failure if the scheduler stays silent while it has requests."""
        # Counting looks, not clock time, forgives a pause of the server itself.
        while self._silent_s <= step_timeout_s + _SCHEDULER_GRACE_S:
            await asyncio.sleep(_WATCH_EVERY_S)
            if self._live:
                self._silent_s += _WATCH_EVERY_S
        self._on_failure(f"the scheduler is stuck: it has said nothing for {self._silent_s:g} s")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_failure("the scheduler has ended")

    def data_received(self, data: bytes) -> None:
        self._silent_s = 0.0
        for message in self._reader.feed(data):
            match message:
                case Report():
                    self.load = message.load
                    self._deliver(message.events)
                    self._metrics.record_report(message)
                case Capacity():
                    self._metrics.record_limits(message, self._settings.max_waiting)
                    self.capacity.set_result(message)
                case Fatal():
                    self._on_failure(message.reason)

    def _deliver(self, events: Events) -> None:
        """Events of requests that were released meanwhile are dropped."""
        now, live, metrics = time.monotonic(), self._live, self._metrics
        for id, cached_tokens in events.started.items():
            if generation := live.get(id):
                self._stop_queue_timer(id)
                generation.started_at = now
                generation.cached_tokens = cached_tokens
                metrics.queue_time.observe(now - generation.arrived_at)
        for id, values in events.prompt_logprobs.items():
            if generation := live.get(id):
                generation.prompt_logprobs = values
        delivered = end = 0
        for id, count in zip(events.ids, events.counts, strict=True):
            end += count
            if not (generation := live.get(id)):
                continue
            for index in range(end - count, end):
                if generation.output_tokens:
                    metrics.inter_token.observe(now - generation.last_token_at)
                else:
                    generation.first_token_at = now
                    metrics.first_token.observe(now - generation.arrived_at)
                    metrics.prompt_tokens.inc(generation.request.prompt_tokens)
                generation.last_token_at = now
                ending = events.ended.get(id) if index == end - 1 else None
                generation.add(events.tokens[index], events.logprobs.get(index), ending)
                delivered += 1
                if ending:
                    del live[id]
                elif generation.finish_reason:  # a stop string, which the scheduler cannot see
                    self.release(generation)
                    break
        metrics.generation_tokens.inc(delivered)
        for id in events.failed:
            metrics.non_finite.inc()
            if generation := live.get(id):
                self._fail(generation, Refusal(StatusCode.INTERNAL, _NOT_FINITE))

    def _time_out(self, generation: Generation) -> None:
        timeout_s = self._settings.queue_timeout_s
        self._fail(generation, overloaded(f"waited {timeout_s:g} s in the queue"))

    def _fail(self, generation: Generation, failure: Refusal) -> None:
        self.release(generation)
        generation.fail(failure)

    def _stop_queue_timer(self, id: int) -> None:
        if timer := self._queue_timers.pop(id, None):
            timer.cancel()

    def _send(self, message: Submit | Abort) -> None:
        if not self._transport.is_closing():
            self._transport.write(frame(message))
