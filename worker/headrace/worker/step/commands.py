"""Carries out the scheduler's commands, which come between plans."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headrace.wire.commands import Obeyed, Probe, WorkerCommand
from headrace.wire.errors import NoRoom, Spoiled, StartupError
from headrace.worker.step.runner import Runner

_BEATS_PER_TIMEOUT = 4
# After so many step timeouts the heartbeat stops, since a stuck device would not stop it.
_LONGEST_COMMAND = 30


def obey(runner: Runner, command: WorkerCommand) -> Obeyed:
    """Every plan's result must have been read."""
    if isinstance(command, Probe):
        return Obeyed()
    if not (handler := runner.handlers.get(type(command))):
        return Obeyed(f"this worker cannot do {type(command).__name__}")
    if runner.host_pool:
        runner.host_pool.finish()
    try:
        handler(command)
    except StartupError as error:
        return Obeyed(str(error), isinstance(error, Spoiled), isinstance(error, NoRoom))
    return Obeyed()


@contextmanager
def heartbeat(beat: Callable[[], None], step_timeout_s: float) -> Iterator[None]:
    """No beat comes after the block has ended."""
    ended = threading.Event()

    def keep_beating() -> None:
        for _ in range(_BEATS_PER_TIMEOUT * _LONGEST_COMMAND):
            if ended.wait(step_timeout_s / _BEATS_PER_TIMEOUT):
                return
            beat()

    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
