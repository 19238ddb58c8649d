"""The CPU as a device: work is done when a call returns, and a graph is the closure itself."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext
from typing import Any

import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.wire.plan import Transfer
from headrace.worker.backends.plain.memory import CpuMemory
from headrace.worker.base.device import Work

# The machine has other uses for its memory, so the default pool is modest.
_MODEST_POOL_BYTES = 1 << 30


class CpuTimer:
    def __init__(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> Callable[[], float]:
        seconds = time.perf_counter() - self._started
        return lambda: seconds


class CpuMark:
    def wait(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


class CpuDevice:
    name = "cpu"
    uuid = ""
    default_running = 16
    default_batch_tokens = 512
    graphed_prefill_sizes: tuple[int, ...] = (16,)
    keeps_packed = False  # PyTorch would have to widen each matrix at every step
    memory = CpuMemory()

    def load(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def finish_loading(self) -> None:
        pass

    def upload(self, target: Tensor, array: NDArray[Any]) -> None:
        target.numpy()[: len(array)] = array

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def capture(self, launch: Work) -> Work:
        return launch

    def span(self, name: str) -> nullcontext[None]:
        return nullcontext()

    def host_bytes(self, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.uint8)

    def staging(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    def transfer(self, transfers: list[Transfer], blocks: Tensor, on_host: Tensor) -> None:
        for each in transfers:
            if each.to_host:
                on_host[each.host_block] = blocks[each.block]
            else:
                blocks[each.block] = on_host[each.host_block]

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def mark(self) -> CpuMark:
        return CpuMark()

    def hold_until(self, done: Future[Any]) -> None:
        done.result()

    def aside(self) -> nullcontext[None]:
        return nullcontext()

    def start_timer(self) -> CpuTimer:
        return CpuTimer()

    def synchronize(self) -> None:
        pass

    def spare_bytes(self) -> int:
        return int(psutil.virtual_memory().available)

    def default_pool_bytes(self, bytes_per_row: int, rows: int) -> int:
        modest = min(max(_MODEST_POOL_BYTES, bytes_per_row), rows * bytes_per_row)
        return min(modest, self.spare_bytes() // 2)

    @property
    def torch(self) -> torch.device:
        return torch.device("cpu")
