"""How the server starts the scheduler and the worker: `python -m MODULE LAUNCH_AS_JSON`."""

import ctypes
import os
import signal
import sys

from msgspec import Struct, field, json

from headrace.wire.channel import ChannelEnd
from headrace.wire.settings import EngineSettings

_PR_SET_PDEATHSIG = 1


class Launch(Struct, frozen=True, kw_only=True):
    parent_pid: int = field(default_factory=os.getpid)
    settings: EngineSettings
    checkpoint: str  # a local folder
    channels: list[ChannelEnd] = []  # the scheduler has one for each rank, and a worker has one
    rank: int = 0
    rendezvous_fd: int | None = None  # a file through which the ranks find each other
    server_fd: int | None = None  # the scheduler's stream socket to the server

    def command(self, module: str) -> list[str]:
        # -P: files in the working directory must not shadow modules.
        return [sys.executable, "-P", "-m", module, json.encode(self).decode()]


def become_child() -> Launch:
    """Ties this process's life to the server's, and returns what it was started with."""
    # A terminal or a pod signals the whole group; the server turns that into a drain.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    launch = json.decode(sys.argv[1], type=Launch)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != launch.parent_pid:
        sys.exit("the server ended before its child had started")
    return launch
