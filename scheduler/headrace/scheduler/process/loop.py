"""The process around the core: sleeps until the server or the worker speaks, then plans."""

import select
import time
from collections import deque
from typing import TypeVar

from msgspec import structs

from headrace.scheduler.core import Scheduler
from headrace.scheduler.process.commands import Commands
from headrace.scheduler.process.server_link import ServerLink
from headrace.scheduler.process.workers import WorkerFailed, Workers
from headrace.wire.commands import Obeyed, Working
from headrace.wire.messages import Abort, Events, Load, Report, StepStats, Submit
from headrace.wire.plan import Capacity, Plan, Result, Vocabulary, VocabularyLoaded
from headrace.wire.settings import EngineSettings

Answer = TypeVar("Answer")


def serve(settings: EngineSettings, server: ServerLink, workers: Workers) -> None:
    """Ends only by raising ServerGone or WorkerFailed."""
    capacity = _await_capacity(server, workers)
    loop = Loop(settings, capacity, server, workers)
    server.send(capacity)
    while True:
        loop.turn()


class Loop:
    def __init__(
        self, settings: EngineSettings, capacity: Capacity, server: ServerLink, workers: Workers
    ) -> None:
        self._settings = settings
        self._server = server
        self._workers = workers
        self._core = Scheduler(
            capacity, prefix_cache=settings.prefix_cache, max_step_ms=settings.max_step_ms
        )
        self._commands = Commands(self._core, server, workers)
        self._in_flight: deque[Plan] = deque()
        self._step_began = 0.0  # when the worker could begin the oldest plan in flight
        self._busy_s = 0.0  # since the last step was reported
        self._reported_load = Load()
        self._must_look = False  # a command may have left work that no message will announce

    def turn(self) -> None:
        """Waits for something to happen, keeps the worker fed, and then tells the server."""
        readable = self._wait()
        woke = time.monotonic()
        if self._server.fileno() in readable:
            self._read_server()
        events, step = Events(), None
        for descriptor, message in self._workers.receive(readable).items():
            if isinstance(message, Result):
                events, step = self._commit(message)
            else:
                assert isinstance(message, Working | Obeyed), "a worker states its capacity once"
                self._commands.hear(descriptor, message)
        if self._commands.allow_plans:
            self._feed_worker()
        events.started.update(self._core.take_started())
        self._busy_s += time.monotonic() - woke
        if step:
            step.scheduler_s, self._busy_s = self._busy_s, 0.0
        load = self._core.load()
        if step or events.started or load != self._reported_load:
            self._server.send(Report(events, load, step))
            self._reported_load = load
        elif self._server.has_unsent:
            self._server.flush()
        # Only now, so that the server hears of every earlier token before a command's outcome.
        if self._commands.is_due and not self._in_flight:
            self._commands.advance()
            self._must_look = True

    def _wait(self) -> set[int]:
        """The descriptors of those who have something to say."""
        if self._must_look:
            self._must_look = False
            return set()
        if self._commands.heard_at:
            return self._wait_in_command(self._commands.heard_at)
        limit_s = self._settings.step_timeout_s
        left_s = self._step_began + limit_s - time.monotonic() if self._in_flight else None
        readable = _wait_readable(self._server, self._workers, left_s)
        worker_spoke = not readable.isdisjoint(self._workers.descriptors)
        # Checked on every turn, so that a talkative server cannot hide a stuck worker.
        if not worker_spoke and left_s is not None and left_s <= 0:
            raise WorkerFailed(f"the worker is stuck: a step has taken more than {limit_s:g} s")
        return readable

    def _wait_in_command(self, heard_at: dict[int, float]) -> set[int]:
        """A command may take long, but no rank may fall silent in it."""
        limit_s, quietest = self._settings.step_timeout_s, min(heard_at, key=heard_at.__getitem__)
        left_s = heard_at[quietest] + limit_s - time.monotonic()
        readable = _wait_readable(self._server, self._workers, left_s)
        if quietest not in readable and left_s <= 0:
            raise WorkerFailed(f"the worker is stuck: it has said nothing for {limit_s:g} s")
        return readable

    def _read_server(self) -> None:
        for message in self._server.receive_all():
            if isinstance(message, Submit):
                self._core.add(message)
            elif isinstance(message, Abort):
                self._core.abort(message.id)
            elif isinstance(message, Vocabulary):
                self._share(message)
            else:
                self._commands.add(message)

    def _share(self, vocabulary: Vocabulary) -> None:
        """Waits for every rank, since a plan could overwrite a message that is still unread."""
        assert not self._in_flight, "the vocabulary comes before any request"
        self._workers.send(vocabulary)
        _await_ranks(self._server, self._workers, VocabularyLoaded)
        self._server.send(VocabularyLoaded())

    def _commit(self, result: Result) -> tuple[Events, StepStats]:
        plan = self._in_flight.popleft()
        self._step_began = time.monotonic()
        tokens = sum(plan.counts) * (1 + (result.forced_drafts or plan.drafts))
        step = StepStats(len(plan.rows), tokens, result.step_s, 0.0, result.bytes_read)
        return self._core.commit(result), step

    def _feed_worker(self) -> None:
        while len(self._in_flight) < self._settings.pipeline_depth and (plan := self._core.plan()):
            self._workers.send(plan)
            if not self._in_flight:
                self._step_began = time.monotonic()
            self._in_flight.append(plan)


def _wait_readable(server: ServerLink, workers: Workers, timeout_s: float | None) -> set[int]:
    """Also returns when the server's socket has room for unsent bytes, or on the timeout."""
    # Not select(): inherited descriptors keep their numbers, which may be past its 1,024.
    poller = select.poll()
    for descriptor in workers.descriptors:
        poller.register(descriptor, select.POLLIN)
    poller.register(server, select.POLLIN | (select.POLLOUT if server.has_unsent else 0))
    ready = poller.poll(None if timeout_s is None else max(timeout_s, 0) * 1000)
    return {fd for fd, flags in ready if flags != select.POLLOUT}


def _await_ranks(server: ServerLink, workers: Workers, kind: type[Answer]) -> list[Answer]:
    """One message from each. It has no deadline: starting takes as long as it takes."""
    answers: list[Answer] = []
    while len(answers) < len(workers.descriptors):
        readable = _wait_readable(server, workers, None)
        for answer in workers.receive(readable).values():
            assert isinstance(answer, kind), f"a worker owes its {kind.__name__}"
            answers.append(answer)
        early = server.receive_all()
        assert not early, "the server admits nothing until the workers are ready"
    return answers


def _await_capacity(server: ServerLink, workers: Workers) -> Capacity:
    capacities = _await_ranks(server, workers, Capacity)
    # The ranks' cards may differ in room.
    first, by_pool = capacities[0], zip(*(each.pools for each in capacities), strict=True)
    pools = [min(ranks, key=lambda each: each.blocks) for ranks in by_pool]
    states, rows = first.states and pools.pop(), min(each.max_running for each in capacities)
    return structs.replace(first, caches=tuple(pools), states=states, max_running=rows)
