"""Compiles CUDA C++ through NVRTC, so that no toolkit is needed, and launches the result."""

import ctypes
import hashlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from headrace.worker.cache import cache_folder, write_atomically

Argument = Tensor | int | None
Defines = Mapping[str, int | float | str]

_SOURCES = Path(__file__).parent
_HEADERS = ("ptx.cuh", "widen.cuh")
_ARCHITECTURE = "sm_90"


class KernelError(RuntimeError):
    pass


class Kernel:
    """One source file, specialized by its defines. Compiling needs no GPU and no GIL."""

    dependent_launch: ClassVar[bool] = True  # off only to measure what it gains

    def __init__(
        self, file: str, name: str, defines: Defines, threads: int, shared_bytes: int
    ) -> None:
        self._name = name
        self._threads = threads
        self._shared_bytes = shared_bytes
        self._cubin = _cubin(file, {**defines, "KERNEL": name, "SHARED_BYTES": shared_bytes})

    def launch(self, blocks: int, *arguments: Argument, cluster: int = 1) -> None:
        """On the current stream. It may start before the previous kernel has ended."""
        dependent, clustered = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
        ids = driver.CUlaunchAttributeID
        dependent.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = int(self.dependent_launch)
        clustered.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = clustered.value.clusterDim
        shape.x, shape.y, shape.z = cluster, 1, 1
        attributes = [dependent, clustered] if cluster > 1 else [dependent]

        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes = self._shared_bytes
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        config.attrs, config.numAttrs = attributes, len(attributes)

        words = as_words(arguments)
        first = ctypes.addressof(words)
        pointers = (ctypes.c_uint64 * len(words))(*range(first, first + 8 * len(words), 8))
        checked(driver.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointers), 0))

    @cached_property
    def _function(self) -> Any:
        module = checked(driver.cuModuleLoadData(self._cubin))
        function = checked(driver.cuModuleGetFunction(module, self._name.encode()))
        names = driver.CUfunction_attribute
        for attribute, value in [
            (names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, self._shared_bytes),
            # Blocks of two kernels share a multiprocessor only if they agree on this split.
            (names.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100),
        ]:
            checked(driver.cuFuncSetAttribute(function, attribute, value))
        return function


def as_words(arguments: tuple[Argument, ...]) -> ctypes.Array[ctypes.c_uint64]:
    values = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in arguments]
    return (ctypes.c_uint64 * len(values))(*values)


def _cubin(file: str, defines: Defines) -> bytes:
    source, *headers = ((_SOURCES / name).read_bytes() for name in (file, *_HEADERS))
    options = [f"--gpu-architecture={_ARCHITECTURE}", "--std=c++17", "-default-device"]
    options += [f"-D{name}={value}" for name, value in defines.items()]
    key = hashlib.sha256(repr((source, headers, options, nvrtc.nvrtcVersion()[1:])).encode())
    path = cache_folder() / "kernels" / f"{key.hexdigest()}.cubin"
    if path.is_file():
        return path.read_bytes()

    names = [name.encode() for name in _HEADERS]
    program = checked(nvrtc.nvrtcCreateProgram(source, file.encode(), len(names), headers, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        if status:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise KernelError(f"{file} does not compile: {log.decode().rstrip(chr(0))}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    write_atomically(path, cubin)
    return cubin


def checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise KernelError(status.name)
    return values[0] if values else None
