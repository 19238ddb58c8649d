"""The CPU's memory. A region is an anonymous mapping, whose pages the system can take back."""

import mmap
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
import torch

from headrace.wire.errors import StartupError
from headrace.wire.weights import SharedTensors

_CONTAINER = Path("/sys/fs/cgroup")


def host_room() -> int:
    """What this process may still take of the host's memory. Cached files would make way."""
    room = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError):  # there may be no limit
        used = dict(map(str.split, (_CONTAINER / "memory.stat").read_text().splitlines()))
        limit = int((_CONTAINER / "memory.max").read_text())
        room = min(room, limit - int(used["anon"]) - int(used["shmem"]))
    return room


class CpuRegion:
    def __init__(self, size: int) -> None:
        self._pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        self.bytes = torch.frombuffer(self._pages, dtype=torch.uint8)

    def map(self) -> None:
        """Pages come as they are touched, and a lack of them would then kill the process."""
        if len(self._pages) > host_room():
            raise MemoryError

    def unmap(self) -> None:
        self._pages.madvise(mmap.MADV_DONTNEED)


class CpuMemory:
    reserve = staticmethod(CpuRegion)
    free_bytes = staticmethod(host_room)

    def cached_bytes(self) -> int:
        return 0

    def resize_cache(self, size: int) -> None:
        pass

    def borrow(self, shared: SharedTensors) -> NoReturn:
        raise StartupError("this server runs on the CPU, so it cannot read a GPU: stream them")
