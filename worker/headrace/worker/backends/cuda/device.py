"""A GPU as a device: a stream for steps and one for copies, pinned staging and CUDA graphs."""

import gc
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, runtime
from numpy.typing import NDArray
from torch import Tensor

from headrace.wire.plan import Transfer
from headrace.worker.backends.cuda.memory import CudaMemory
from headrace.worker.base.device import Work
from headrace.worker.kernels.runtime.nvrtc import checked, current_stream

# For what torch's allocator does not count, or takes after the pool is sized: the CUDA context,
# loaded kernels, graphs and their activations.
_RESERVE_BYTES = 3 << 29
_LOADS_IN_FLIGHT = 2
# The driver queues this many bytes with the copy itself, and then needs neither pinning nor a wait.
_INLINE_BYTES = 32 << 10
_LARGEST_PITCH = 2**31 - 1  # of a 2D copy; a pool with few layers has more in each
_DTYPES = {np.dtype(name): getattr(torch, name) for name in ("int32", "int64")}


class CudaTimer:
    def __init__(self, idle: "deque[CudaTimer]") -> None:
        self.started, self._stopped = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        self._idle = idle  # making events takes longer than recording them

    def stop(self) -> Callable[[], float]:
        self._stopped.record()
        return self._seconds

    def _seconds(self) -> float:
        self._stopped.synchronize()
        seconds = float(self.started.elapsed_time(self._stopped)) / 1e3
        self._idle.append(self)
        return seconds


class CudaDevice:
    default_running = 256
    default_batch_tokens = 8192
    # Beyond these the GPU takes longer over a step than Python does, so a graph gains nothing.
    graphed_prefill_sizes: tuple[int, ...] = (16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024)
    keeps_packed = True

    def __init__(self, memory_fraction: float, captures: bool = True) -> None:
        properties = torch.cuda.get_device_properties(self.torch)
        self.name: str = properties.name
        self.uuid = f"GPU-{properties.uuid}"
        self.sm_count: int = properties.multi_processor_count
        self.capability: tuple[int, int] = properties.major, properties.minor
        self.memory = CudaMemory(self.torch)
        self._memory_fraction = memory_fraction
        self._captures = captures
        self._graph_pool = torch.cuda.graph_pool_handle()  # graphs run one at a time, so they share
        self._first_graph: torch.cuda.CUDAGraph | None = None  # a pool ends with its last graph
        self._loads: deque[torch.cuda.Event] = deque()
        self._timers: deque[CudaTimer] = deque()
        self._holds, self._released = 0, self.staging((1,)).numpy().view(np.uint32)
        self._side_stream = torch.cuda.Stream()
        torch.cuda.set_stream(torch.cuda.Stream())
        # Pinning takes milliseconds, so fill each of the allocator's size classes now.
        stock = [pinned(np.zeros(1 << bits, np.int32)) for bits in range(17) for _ in range(16)]
        del stock
        # Otherwise cuBLAS may add the parts of a split-K product in 16 bits.
        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False

    def load(self, target: Tensor, source: Tensor) -> None:
        if source.is_cuda:
            target.copy_(source)
            return
        if len(self._loads) == _LOADS_IN_FLIGHT:
            self._loads.popleft().synchronize()
        staged = torch.empty(source.shape, dtype=target.dtype, pin_memory=True).copy_(source)
        target.copy_(staged, non_blocking=True)
        self._loads.append(torch.cuda.current_stream().record_event())

    def finish_loading(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()

    def upload(self, target: Tensor, array: NDArray[Any]) -> None:
        assert array.dtype == np.int32 and target.dtype == torch.int32
        assert array.flags.c_contiguous and array.nbytes <= target.nbytes
        if array.nbytes > _INLINE_BYTES:
            target[: len(array)].copy_(pinned(array), non_blocking=True)
        else:
            address = target.data_ptr()
            checked(driver.cuMemcpyHtoDAsync(address, array, array.nbytes, current_stream()))

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return pinned(array).to(self.torch, non_blocking=True)

    def download(self, tensor: Tensor) -> Tensor:
        return tensor.to("cpu", non_blocking=True)

    def capture(self, launch: Work) -> Work:
        launch()  # compiles and loads its kernels, which a capture forbids
        if not self._captures:
            return launch
        graph = torch.cuda.CUDAGraph()
        with _no_collection():
            graph.capture_begin(self._graph_pool, "thread_local")  # NCCL's watchdog may look in
            try:
                launch()
            finally:
                graph.capture_end()
        self._first_graph = self._first_graph or graph
        graph.replay()  # the first replay uploads it
        return graph.replay

    def span(self, name: str) -> AbstractContextManager[Any]:
        return torch.cuda.nvtx.range(name)

    def host_bytes(self, shape: tuple[int, ...]) -> Tensor:
        tensor = torch.zeros(shape, dtype=torch.uint8)  # torch would pin the next power of two
        checked(driver.cuMemHostRegister(tensor.data_ptr(), tensor.nbytes, 0))
        weakref.finalize(tensor, driver.cuMemHostUnregister, tensor.data_ptr())
        return tensor

    def staging(self, shape: tuple[int, ...]) -> Tensor:
        return torch.zeros(shape, dtype=torch.int32, pin_memory=True)

    def transfer(self, transfers: list[Transfer], blocks: Tensor, on_host: Tensor) -> None:
        """Uses the copy engines alone, since a kernel would take multiprocessors from a step."""
        (_, layers, width), stream = blocks.shape, current_stream()
        first_block, first_host, pitch = blocks.data_ptr(), on_host.data_ptr(), blocks.stride(1)
        for each in transfers:
            block = first_block + each.block * width, pitch
            host = first_host + each.host_block * layers * width, width
            target, source = (host, block) if each.to_host else (block, host)
            _copy_rows(target, source, width, layers, stream)

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Torch would move a byte with each thread, and launch again for every 2 GiB spanned."""
        to, of = ((each.data_ptr(), each.stride(0)) for each in (target, source))
        _copy_rows(to, of, source.shape[1], len(source), current_stream())

    def mark(self) -> torch.Event:
        mark = torch.Event("cuda")  # torch.cuda's own first builds a stream object, in Python
        mark.record()
        return mark

    def hold_until(self, done: Future[Any]) -> None:
        """The stream polls a count in the host's memory, and compares it cyclically."""
        if not self._captures:  # launches one by one could fill the queue, and lock the driver
            done.result()
            return
        self._holds = count = (self._holds + 1) % 2**32
        done.add_done_callback(lambda _: self._released.fill(count))
        address = self._released.ctypes.data
        at_least = int(driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ)
        checked(driver.cuStreamWaitValue32(current_stream(), address, count, at_least))

    def aside(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._side_stream)

    def start_timer(self) -> CudaTimer:
        timer = self._timers.pop() if self._timers else CudaTimer(self._timers)
        timer.started.record()
        return timer

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def spare_bytes(self) -> int:
        free, total = torch.cuda.mem_get_info()
        taken = torch.cuda.memory_reserved() + self.memory.mapped_bytes
        allowed = int(total * self._memory_fraction) - taken
        return min(allowed, free) - _RESERVE_BYTES

    def default_pool_bytes(self, bytes_per_row: int, rows: int) -> int:
        return self.spare_bytes()

    @property
    def torch(self) -> torch.device:
        return torch.device("cuda", 0)


def _copy_rows(
    target: tuple[int, int], source: tuple[int, int], width: int, rows: int, stream: Any
) -> None:
    """The target and the source are each an address and a pitch."""
    kind = runtime.cudaMemcpyKind.cudaMemcpyDefault
    if max(target[1], source[1]) <= _LARGEST_PITCH:
        checked(runtime.cudaMemcpy2DAsync(*target, *source, width, rows, kind, stream))
        return
    for row in range(rows):
        addresses = (first + row * pitch for first, pitch in (target, source))
        checked(runtime.cudaMemcpyAsync(*addresses, width, kind, stream))


@contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying an old graph would invalidate the one that is being captured."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def pinned(array: NDArray[Any]) -> Tensor:
    """Torch's pinned allocator reuses this memory only once the copies from it have ended."""
    staged = torch.empty(array.shape, dtype=_DTYPES[array.dtype], pin_memory=True)
    staged.numpy()[...] = array
    return staged
