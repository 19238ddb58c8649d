"""Describes a trainer's GPU tensors in plain fields, by which a server reads them where they lie.

This is CUDA IPC through the driver itself. PyTorch's own form is pickled, and differs by version.
"""

import ctypes
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

_DTYPES = {"torch.bfloat16": "BF16", "torch.float16": "F16", "torch.float32": "F32"}
_HANDLE_BYTES = 64


class SharedTensor(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    handle: bytes  # the CUipcMemHandle of its allocation
    offset: int  # in bytes, within that


class Shared(NamedTuple):
    """Keep it, and leave the tensors as they are, until the server has answered."""

    gpu_uuid: str
    tensors: list[SharedTensor]
    held: list[Any]  # the tensors, or contiguous copies of those that were not


def dtype_name(name: str, tensor: Any) -> str:
    """As safetensors spells it."""
    if (found := _DTYPES.get(str(tensor.dtype))) is None:
        raise ValueError(f"{name} is {tensor.dtype}, not bfloat16, float16 or float32")
    return found


def share(named: Iterable[tuple[str, Any]]) -> Shared:
    """Takes PyTorch tensors on one GPU, and waits for all work that may still write to them."""
    pairs = [(name, tensor.detach().contiguous()) for name, tensor in named]
    if not pairs:
        raise ValueError("there are no tensors to share")
    device = pairs[0][1].device
    for name, tensor in pairs:
        if tensor.device.type != "cuda" or tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; shared tensors must all be on one GPU")
        if not tensor.data_ptr():
            raise ValueError(f"{name} has no memory of its own: gather a sharded model first")
    gpu = _Gpu(device.index)
    with gpu.current():
        tensors = [
            SharedTensor(name, dtype_name(name, each), tuple(each.shape), *gpu.export(name, each))
            for name, each in pairs
        ]
        gpu.call("cuCtxSynchronize")
    return Shared(gpu.uuid(), tensors, [tensor for _, tensor in pairs])


class _Gpu:
    def __init__(self, ordinal: int) -> None:
        self._driver, self._device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        self._handles: dict[int, bytes] = {}  # by the allocation's address
        self.call("cuDeviceGet", ctypes.byref(self._device), ordinal)

    def call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._driver, function)(*arguments):
            raise RuntimeError(f"{function} failed with CUDA error {status}")

    @contextmanager
    def current(self) -> Iterator[None]:
        """PyTorch works in the primary context, which this thread may not have entered."""
        context = ctypes.c_void_p()
        self.call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._device)
        self.call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self.call("cuCtxPopCurrent_v2", ctypes.byref(context))
            self.call("cuDevicePrimaryCtxRelease_v2", self._device)

    def uuid(self) -> str:
        raw = ctypes.create_string_buffer(16)
        self.call("cuDeviceGetUuid_v2", raw, self._device)
        return f"GPU-{uuid.UUID(bytes=raw.raw)}"

    def export(self, name: str, tensor: Any) -> tuple[bytes, int]:
        base, size = ctypes.c_uint64(), ctypes.c_size_t()
        address = ctypes.c_uint64(tensor.data_ptr())
        try:
            self.call("cuMemGetAddressRange_v2", ctypes.byref(base), ctypes.byref(size), address)
            if base.value not in self._handles:
                handle = ctypes.create_string_buffer(_HANDLE_BYTES)
                self.call("cuIpcGetMemHandle", handle, base)
                self._handles[base.value] = handle.raw
        except RuntimeError as error:
            raise ValueError(
                f"{name} cannot be shared ({error}). CUDA IPC does not work with "
                "expandable_segments or cudaMallocAsync in PYTORCH_ALLOC_CONF: "
                "drop those, or stream the weights"
            ) from None
        return self._handles[base.value], address.value - base.value
