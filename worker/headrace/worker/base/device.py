"""What the worker needs from the CPU or a GPU."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.wire.plan import Transfer
from headrace.worker.base.memory import Memory

Work = Callable[[], None]  # launches kernels, and does not wait for them


class Device(Protocol):
    """Memory, ordering and replay. In a step, only a timer or a mark is waited for."""

    name: str
    uuid: str
    default_running: int
    default_batch_tokens: int
    graphed_prefill_sizes: tuple[int, ...]
    keeps_packed: bool  # else quantized weights are widened as they load

    def load(self, target: Tensor, source: Tensor) -> None:
        """Copies a piece of a checkpoint."""

    def finish_loading(self) -> None:
        """Waits for the copies, and gives back the memory that converting them took."""

    def upload(self, target: Tensor, array: NDArray[Any]) -> None:
        """Overwrites the start of a flat int32 tensor."""

    def tensor(self, array: NDArray[Any]) -> Tensor: ...

    def download(self, tensor: Tensor) -> Tensor:
        """A host copy, which may be read once the work queued so far is done."""

    def capture(self, launch: Work) -> Work:
        """Something that repeats `launch` on the same buffers: on a GPU, a CUDA graph."""

    def span(self, name: str) -> AbstractContextManager[Any]:
        """Names the launches inside it, for a profiler."""

    def host_bytes(self, shape: tuple[int, ...]) -> Tensor:
        """Host memory that the device can copy to and from by itself."""

    def staging(self, shape: tuple[int, ...]) -> Tensor:
        """A small int32 buffer on the host for `copy` to read. Leave it alone until it has."""

    def transfer(self, transfers: list[Transfer], blocks: Tensor, on_host: Tensor) -> None:
        """Copies in order. Both tensors are [blocks, layers, bytes]; `on_host` is contiguous."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Both are [rows, bytes], and their rows may be far apart. The source may be `staging`."""

    def mark(self) -> "Mark":
        """The end of the work queued so far."""

    def hold_until(self, done: Future[Any]) -> None:
        """Holds back the work that is queued from now on. Futures must end in the order given."""

    def aside(self) -> AbstractContextManager[Any]:
        """Work queued inside it is in order with other such work, and runs beside the rest."""

    def start_timer(self) -> "Timer": ...

    def synchronize(self) -> None: ...

    def spare_bytes(self) -> int:
        """Memory that the worker may still take."""

    def default_pool_bytes(self, bytes_per_row: int, rows: int) -> int: ...

    @property
    def memory(self) -> Memory: ...

    @property
    def torch(self) -> torch.device: ...


class Mark(Protocol):
    def wait(self) -> None:
        """Holds back the work that is queued from now on, but not the caller."""

    def synchronize(self) -> None:
        """Holds back the caller."""

    def query(self) -> bool:
        """Whether the device has passed it."""


class Timer(Protocol):
    def stop(self) -> Callable[[], float]:
        """Returns a function that waits for the work queued so far, and gives its seconds."""
