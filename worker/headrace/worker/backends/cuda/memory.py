"""A GPU's virtual memory, and other processes' tensors by CUDA IPC.

Tensors are laid over the driver's addresses. PyTorch's pluggable allocator would do that too, but
it takes C functions: either compiled on the user's machine, or callbacks that wait for the GIL.
"""

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.wire.errors import StartupError
from headrace.wire.weights import SharedTensors
from headrace.worker.kernels.runtime.nvrtc import checked
from headrace.worker.loading.sent import stored_bytes

_HANDLE_BYTES = 64


class CudaRegion:
    def __init__(self, size: int, device: torch.device) -> None:
        self._kind, self._access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._kind.location, self._access.location):
            location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
            location.id = device.index or 0
        best = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_RECOMMENDED
        page = checked(driver.cuMemGetAllocationGranularity(self._kind, best))
        self._size, self.mapped_bytes = ceil_div(size, page) * page, 0
        self._address = int(checked(driver.cuMemAddressReserve(self._size, page, 0, 0)))
        self.bytes = _bytes_at(self._address, size, device)

    def map(self) -> None:
        handle = _granted(driver.cuMemCreate(self._size, self._kind, 0))
        try:
            _granted(driver.cuMemMap(self._address, self._size, 0, handle, 0))
        finally:  # from here on, the memory lasts as long as its mapping
            checked(driver.cuMemRelease(handle))
        self.mapped_bytes = self._size
        try:
            _granted(driver.cuMemSetAccess(self._address, self._size, [self._access], 1))
        except MemoryError:  # page tables take memory too
            self.unmap()
            raise

    def unmap(self) -> None:
        checked(driver.cuMemUnmap(self._address, self._size))
        self.mapped_bytes = 0

    def close(self) -> None:
        if self.mapped_bytes:
            self.unmap()
        checked(driver.cuMemAddressFree(self._address, self._size))


class CudaMemory:
    """Its regions end with it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._regions: list[CudaRegion] = []
        weakref.finalize(self, _close, self._regions).atexit = False

    @property
    def mapped_bytes(self) -> int:
        return sum(each.mapped_bytes for each in self._regions)

    def reserve(self, size: int) -> CudaRegion:
        self._regions.append(CudaRegion(size, self._device))
        return self._regions[-1]

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info()[0]

    def cached_bytes(self) -> int:
        return torch.cuda.memory_reserved() - torch.cuda.memory_allocated()

    def resize_cache(self, size: int) -> None:
        """The graphs' pool stays. The rest comes back as one block, which PyTorch splits."""
        torch.cuda.empty_cache()
        try:
            torch.empty(max(size - self.cached_bytes(), 0), dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError:
            raise MemoryError from None

    @contextmanager
    def borrow(self, shared: SharedTensors) -> Iterator[dict[str, Tensor]]:
        allocations: dict[bytes, Tensor] = {}  # each may be opened only once
        tensors = {}
        with ExitStack() as closing:
            for each in shared.tensors:
                try:
                    if each.handle not in allocations:
                        allocations[each.handle] = closing.enter_context(self._open(each.handle))
                except RuntimeError as error:
                    raise StartupError(
                        f"CUDA IPC cannot open {each.name!r:.200} on {shared.gpu_uuid!r:.60} "
                        f"({error}). Its process must be alive, on this machine, and on the "
                        "server's GPU or a peer of it. Otherwise, stream the weights"
                    ) from None
                # A kernel that read past the end would take the whole worker with it.
                allocation, end = allocations[each.handle], each.offset + stored_bytes(each)
                if end > len(allocation):
                    raise StartupError(f"{each.name!r:.200} ends beyond the memory that it shares")
                tensors[each.name] = allocation[each.offset : end]
            closing.callback(torch.cuda.synchronize)
            yield tensors

    @contextmanager
    def _open(self, raw: bytes) -> Iterator[Tensor]:
        if len(raw) != _HANDLE_BYTES:
            raise RuntimeError(f"its handle has {len(raw)} bytes, not {_HANDLE_BYTES}")
        handle = driver.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), raw, _HANDLE_BYTES)
        from_peers = driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value
        address = checked(driver.cuIpcOpenMemHandle(handle, from_peers))
        try:
            status, base, size = driver.cuMemGetAddressRange(address)
            checked((status,))
            yield _bytes_at(int(address), int(base) + size - int(address), self._device)
        finally:
            driver.cuIpcCloseMemHandle(address)


def _bytes_at(address: int, size: int, device: torch.device) -> Tensor:
    """The private call of PyTorch's own graphs. The public ones want memory there, on this GPU."""
    storage = torch._C._construct_storage_from_data_pointer(address, device, size)
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def _granted(returned: tuple[Any, ...]) -> Any:
    if returned[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise MemoryError
    return checked(returned)


def _close(regions: list[CudaRegion]) -> None:
    if regions:
        torch.cuda.synchronize()
    for each in regions:
        each.close()
