"""Compiles CUDA C++ through NVRTC, so that no toolkit is needed, and launches the result."""

import ctypes
import hashlib
import logging
from collections.abc import Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from headrace.worker.base.disk_cache import cache_folder, write_atomically
from headrace.worker.kernels.runtime.target import HOPPER, Target

log = logging.getLogger(__name__)

SOURCES = {path.name: path for path in Path(__file__).parents[1].glob("*/*.cu*")}
_HEADERS = sorted(name for name in SOURCES if name.endswith(".cuh"))
_BOX_BYTES = 128


class Boxes(NamedTuple):
    """A contiguous 16-bit matrix, which the kernel gets as a TMA descriptor (TensorMap)."""

    matrix: Tensor
    rows: int  # in a box


Argument = Tensor | Boxes | int | None
Defines = Mapping[str, int | float | str]


class Kernel:
    """One source file, specialized by its defines. Compiling needs no GPU and no GIL."""

    dependent_launch: ClassVar[bool] = True  # off only to measure what it gains

    def __init__(
        self,
        file: str,
        name: str,
        defines: Defines,
        threads: int,
        shared_bytes: int,
        target: Target = HOPPER,
    ) -> None:
        assert shared_bytes <= target.shared_bytes
        self._name = name
        self._threads = threads
        self._shared_bytes = shared_bytes
        self._target = target
        self._defines = {**defines, **target.defines, "KERNEL": name, "SHARED_BYTES": shared_bytes}
        self._cubin = _cubin(file, self._defines, target)

    def load(self) -> None:
        """Loads the module now. Otherwise the first launch would, and would wait for the card."""
        assert self._function

    def launch(self, blocks: int, *arguments: Argument, cluster: int = 1) -> None:
        """On the current stream, where with PDL it may start before the previous kernel ends."""
        dependent, clustered = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
        ids = driver.CUlaunchAttributeID
        dependent.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        dependent.value.programmaticStreamSerializationAllowed = int(self.dependent_launch)
        clustered.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        shape = clustered.value.clusterDim
        shape.x, shape.y, shape.z = cluster, 1, 1
        attributes = [dependent] * self._target.dependent_launch + [clustered] * (cluster > 1)

        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes = self._shared_bytes
        config.hStream = driver.CUstream(current_stream())
        if attributes:
            config.attrs, config.numAttrs = attributes, len(attributes)

        values = [as_parameter(each) for each in arguments]
        pointers = (ctypes.c_uint64 * len(values))(*map(ctypes.addressof, values))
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


def current_stream() -> int:
    """The private call that Triton uses. The public one builds an object, ten times slower."""
    return torch._C._cuda_getCurrentRawStream(0)


def as_parameter(argument: Argument) -> Any:
    if isinstance(argument, Boxes):
        return _tensor_map(argument.matrix.data_ptr(), *argument.matrix.shape, argument.rows)
    if isinstance(argument, Tensor):
        assert argument.is_contiguous(), "kernels take no strides"
        return ctypes.c_uint64(argument.data_ptr())
    return ctypes.c_uint64(argument or 0)


@lru_cache(4096)
def _tensor_map(address: int, rows: int, columns: int, box_rows: int) -> Any:
    wide, narrow = driver.cuuint64_t, driver.cuuint32_t
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            *(2, address, [wide(columns), wide(rows)], [wide(2 * columns)]),
            *([narrow(_BOX_BYTES // 2), narrow(box_rows)], [narrow(1), narrow(1)]),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    return (ctypes.c_uint64 * 16).from_buffer_copy(ctypes.string_at(encoded.getPtr(), 128))


def _cubin(file: str, defines: Defines, target: Target) -> bytes:
    source, *headers = (SOURCES[name].read_bytes() for name in (file, *_HEADERS))
    options = [f"--gpu-architecture={target.architecture}", "--std=c++17", "-default-device"]
    options += [] if target.contracts else ["--fmad=false"]
    options += [f"-D{name}={value}" for name, value in defines.items()]
    key = hashlib.sha256(repr((source, headers, options, nvrtc.nvrtcVersion()[1:])).encode())
    path = cache_folder() / "kernels" / f"{key.hexdigest()}.cubin"
    if path.is_file():
        return path.read_bytes()

    names = [name.encode() for name in _HEADERS]
    program = checked(nvrtc.nvrtcCreateProgram(source, file.encode(), len(names), headers, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        written = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, written))
        remarks = written.decode().rstrip("\0")
        if status:
            raise RuntimeError(f"{file} does not compile: {remarks}")
        if "Performance Loss" in remarks:
            log.warning("%s will be slow: %s", file, remarks)
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    write_atomically(path, cubin)
    return cubin


def checked(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise RuntimeError(status.name)
    return values[0] if values else None
