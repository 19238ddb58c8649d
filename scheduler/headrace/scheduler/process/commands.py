"""The server's commands, which are carried out one at a time while no plan is in flight."""

import time
from collections import deque

from headrace.scheduler.core import Scheduler
from headrace.scheduler.process.server_link import ServerLink
from headrace.scheduler.process.workers import Workers
from headrace.wire.commands import ClearCache, Command, Obeyed, Outcome, Pause, Resume, Working


class Commands:
    def __init__(self, core: Scheduler, server: ServerLink, workers: Workers) -> None:
        self._core, self._server, self._workers = core, server, workers
        self._paused = False
        self._answers: list[Obeyed] = []
        self._due: deque[Command] = deque()
        self.heard_at: dict[int, float] = {}  # by descriptor, of each rank that owes an answer

    @property
    def allow_plans(self) -> bool:
        return not (self._paused or self._due or self.heard_at)

    @property
    def is_due(self) -> bool:
        return bool(self._due) and not self.heard_at

    def add(self, command: Command) -> None:
        self._due.append(command)

    def advance(self) -> None:
        """Call this only while no plan is in flight."""
        while self.is_due:
            match command := self._due.popleft():
                case Pause() | Resume():
                    self._paused = isinstance(command, Pause)
                case ClearCache():
                    self._core.clear_cache()
                case _:
                    self._workers.send(command)
                    self.heard_at = dict.fromkeys(self._workers.descriptors, time.monotonic())
                    return
            self._server.send(Outcome())

    def hear(self, rank_descriptor: int, message: Working | Obeyed) -> None:
        if isinstance(message, Working):
            self.heard_at[rank_descriptor] = time.monotonic()
            self._server.send(message)
            return
        del self.heard_at[rank_descriptor]
        self._answers.append(message)
        if not self.heard_at:
            self._server.send(Outcome(self._answers))
            self._answers = []
