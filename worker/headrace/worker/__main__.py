"""The worker's process: the main thread launches plans, and a second one reports their results."""

import gc
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

from headrace.wire.channel import Channel
from headrace.wire.child import Launch, become_child
from headrace.wire.commands import Working
from headrace.wire.errors import StartupError
from headrace.wire.logs import configure_logging
from headrace.wire.plan import (
    Fatal,
    Plan,
    Result,
    Vocabulary,
    VocabularyLoaded,
    WorkerMessage,
    WorkerOrder,
)

log = logging.getLogger("headrace.worker")

# A finished step must not wait the default 5 ms for the thread that is launching the next.
_SWITCH_INTERVAL_S = 2e-4


class Worker:
    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._channel: Channel[WorkerMessage, WorkerOrder] = Channel(
            launch.channels[0], WorkerOrder
        )
        self._sending = threading.Lock()
        self._pending: SimpleQueue[Callable[[], Result] | threading.Event] = SimpleQueue()

    def run(self) -> NoReturn:
        threading.Thread(target=self._until_failure, args=[self._report], daemon=True).start()
        self._until_failure(self._launch_plans)

    def _launch_plans(self) -> NoReturn:
        # Importing torch takes seconds, in which a signal must already be ignored.
        from headrace.worker.start.startup import start
        from headrace.worker.step.commands import heartbeat, obey

        gc.disable()
        launch = self._launch
        rendezvous = f"/proc/self/fd/{launch.rendezvous_fd}"
        runner, capacity = start(Path(launch.checkpoint), launch.settings, launch.rank, rendezvous)
        gc.freeze()  # a collection that walks all of torch would stall a step
        gc.enable()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        self._send(capacity)
        while True:
            if isinstance(order := self._channel.receive(), Plan):
                self._pending.put(runner.run(order))
            elif isinstance(order, Vocabulary):
                runner.sampler.masks.load(order)
                self._send(VocabularyLoaded())
            else:
                # The scheduler has waited only for the first rank's results.
                self._pending.put(all_read := threading.Event())
                all_read.wait()
                with heartbeat(self._beat, launch.settings.step_timeout_s):
                    answer = obey(runner, order)
                self._send(answer)

    def _report(self) -> NoReturn:
        while True:
            if isinstance(pending := self._pending.get(), threading.Event):
                pending.set()
                continue
            result = pending()
            if self._launch.rank == 0:  # every rank draws the same tokens
                self._send(result)

    def _send(self, message: WorkerMessage) -> None:
        with self._sending:
            self._channel.send(message)

    def _beat(self) -> None:
        with self._sending, suppress(EOFError):  # the main thread will meet that too
            self._channel.pulse(Working())

    def _until_failure(self, loop: Callable[[], NoReturn]) -> NoReturn:
        """Exits without Python's shutdown, which could wait for a stuck device."""
        try:
            loop()
        except EOFError:
            os._exit(0)
        except StartupError as error:
            reason = str(error)
        except Exception as error:
            log.exception("the worker failed")
            reason = f"the worker failed: {type(error).__name__}: {error}".splitlines()[0]
        try:
            self._send(Fatal(reason))
        finally:
            os._exit(1)


if __name__ == "__main__":
    started_with = become_child()
    configure_logging("worker")
    Worker(started_with).run()
