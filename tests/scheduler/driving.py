"""Short ways to drive the scheduler: its core directly, or its process as server and worker."""

import os
import socket
import subprocess
import sys
from array import array
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msgspec import json

from headrace.wire.channel import Channel, create_channel
from headrace.wire.child import Launch
from headrace.wire.framing import FrameReader, frame
from headrace.wire.messages import SchedulerMessage, ServerMessage, Submit
from headrace.wire.plan import (
    TOKEN_TYPECODE,
    CacheSpec,
    Capacity,
    Plan,
    Result,
    Sampling,
    WorkerMessage,
    WorkerOrder,
)
from headrace.wire.settings import EngineSettings

ROOT = Path(__file__).parents[2]
PATHS = f"{ROOT / 'proto'}", f"{ROOT / 'scheduler'}", os.environ.get("PYTHONPATH")
DRAWN = 99


def capacity(kv_blocks: int = 100, host_blocks: int = 0, **changes: Any) -> Capacity:
    sizes = {"vocab_size": 1000, "max_model_len": 1000, "max_running": 4, "max_batch_tokens": 16}
    caches = (CacheSpec(None, kv_blocks, host_blocks, block_bytes=1),)
    return Capacity(**{**sizes, "block_size": 4, "caches": caches, **changes})


def submit(id: int, prompt: Iterable[int], max_tokens: int = 8, **options: Any) -> Submit:
    packed = array(TOKEN_TYPECODE, prompt).tobytes()
    return Submit(id, packed, max_tokens, **{"sampling": Sampling(), **options})


def answer(plan: Plan) -> Result:
    return Result([DRAWN] * sum(plan.samples), [1] * sum(plan.samples))


class SchedulerProcess:
    """The real process. The caller plays both of its peers."""

    def __init__(self, settings: EngineSettings) -> None:
        self.server, theirs = socket.socketpair()
        scheduler_end, worker_end = create_channel()
        launch = Launch(
            parent_pid=os.getpid(),
            settings=settings,
            checkpoint="",
            channels=[scheduler_end],
            server_fd=theirs.fileno(),
        )
        self.process = subprocess.Popen(
            [sys.executable, "-m", "headrace.scheduler", json.encode(launch).decode()],
            pass_fds=[*scheduler_end, theirs.fileno()],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, PATHS))},
        )
        theirs.close()
        for descriptor in scheduler_end:
            os.close(descriptor)
        self.worker: Channel[WorkerMessage, WorkerOrder] = Channel(worker_end, WorkerOrder)
        self._reader: FrameReader[SchedulerMessage] = FrameReader(SchedulerMessage)
        self._heard: deque[SchedulerMessage] = deque()

    def tell(self, *messages: ServerMessage) -> None:
        self.server.sendall(b"".join(map(frame, messages)))

    def hear(self) -> SchedulerMessage:
        while not self._heard:
            data = self.server.recv(1 << 16)
            assert data, "the scheduler closed its socket"
            self._heard += self._reader.feed(data)
        return self._heard.popleft()


@contextmanager
def scheduler_process(warm: Capacity | None, **settings: Any) -> Iterator[SchedulerProcess]:
    """With `warm`, the worker has stated that capacity and the server has heard it."""
    scheduler = SchedulerProcess(EngineSettings(**settings))
    try:
        if warm:
            scheduler.worker.send(warm)
            assert scheduler.hear() == warm
        yield scheduler
    finally:
        scheduler.process.kill()
        scheduler.process.wait()
        scheduler.server.close()
        scheduler.worker.close()
