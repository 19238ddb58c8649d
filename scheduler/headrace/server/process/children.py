"""Starts the scheduler and the workers, and ends them."""

import os
import signal
import socket
import subprocess
from itertools import chain
from pathlib import Path

from msgspec.structs import replace

from headrace.wire.channel import create_channel
from headrace.wire.child import Launch
from headrace.wire.logs import LEVEL_VARIABLE
from headrace.wire.settings import EngineSettings

MODULES = {"worker": "headrace.worker", "scheduler": "headrace.scheduler"}


class Children:
    """Create this on the main thread: a child dies with the thread that started it."""

    def __init__(self, settings: EngineSettings, checkpoint: Path, log_level: str) -> None:
        def start(role: str, launch: Launch, other_fd: int) -> None:
            name = f"{role}{launch.rank or ''}"
            inherited = [*chain(*launch.channels), other_fd]
            self.processes[name] = subprocess.Popen(
                launch.command(MODULES[role]),
                stdin=subprocess.DEVNULL,
                pass_fds=inherited,
                env={**os.environ, LEVEL_VARIABLE: log_level},
            )
            for descriptor in inherited:
                os.close(descriptor)

        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.scheduler_socket, far_end = socket.socketpair()
        common = Launch(settings=settings, checkpoint=str(checkpoint))
        channels = [create_channel() for _ in range(settings.tensor_parallel)]
        rendezvous = os.memfd_create("headrace")
        for rank, (_, end) in enumerate(channels):
            fd = os.dup(rendezvous)
            start("worker", replace(common, channels=[end], rank=rank, rendezvous_fd=fd), fd)
        os.close(rendezvous)
        ends, fd = [end for end, _ in channels], far_end.detach()
        start("scheduler", replace(common, channels=ends, server_fd=fd), fd)

    def killed(self) -> list[str]:
        """Which children a signal has ended, such as the OOM killer's."""
        return [
            f"the {name} got signal {-status} ({signal.strsignal(-status)})"
            for name, process in self.processes.items()
            if (status := process.poll()) is not None and status < 0
        ]

    def kill(self) -> None:
        """Uses SIGKILL: the children hold nothing worth saving, and one may be stuck."""
        for process in reversed(self.processes.values()):
            process.kill()
        for process in self.processes.values():
            process.wait()
