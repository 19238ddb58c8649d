"""Runs our kernels on the CPU. It checks their arithmetic and barriers, but finds no race."""

import ctypes
import subprocess
import tempfile
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from headrace.worker.kernels.attention import (
    chunk_attention,
    decode_attention,
    gate,
    rotate,
    split_attention,
)
from headrace.worker.kernels.experts import ends, grouped_matmul
from headrace.worker.kernels.gemm import matmul, matvec
from headrace.worker.kernels.norms import norm_add
from headrace.worker.kernels.recurrent import delta_chunks, delta_step
from headrace.worker.kernels.runtime import nvrtc
from headrace.worker.kernels.taps import tap

_ENTRY = """
extern "C" int launch(int grid, int threads, int cluster, const u64* words) {
  const auto body = [](const u64* words) { emulator::call(KERNEL, words); };
  return emulator::launch(body, words, grid, threads, cluster, SHARED_BYTES);
}
"""
_FLAGS = "-std=c++17 -w -fPIC -fno-strict-aliasing -fno-gnu-unique -U_FORTIFY_SOURCE"
_COMPILER = ["g++", *_FLAGS.split()]
_HERE = Path(__file__).parent


@cache
def _precompiled():
    """A folder with what all kernels share: a precompiled header, and a library."""
    folder = tempfile.TemporaryDirectory()
    for arguments in (
        ["-O1", _HERE / "builtins.h", "-o", "builtins.h.gch"],
        ["-O3", "-shared", "-Wl,-Bsymbolic-functions", _HERE / "instructions.cc", "-o", "all.so"],
    ):
        subprocess.run([*_COMPILER, *arguments], cwd=folder.name, check=True)
    return folder


class EmulatedKernel(nvrtc.Kernel):
    """NVRTC still compiles it, so what is wrong for the GPU's compiler fails here too."""

    def __init__(self, file, *arguments):
        super().__init__(file, *arguments)
        self._source = nvrtc.SOURCES[file].read_text() + _ENTRY

    def load(self):
        pass

    def launch(self, blocks, *arguments, cluster=1):
        values = [nvrtc.as_parameter(each) for each in arguments]
        words = (ctypes.c_uint64 * len(values))(*map(_as_word, values))
        assert self._library.launch(blocks, self._threads, cluster, words), "a deadlock"

    @cached_property
    def _library(self):
        shared = _precompiled().name
        command = [*_COMPILER, "-O1", "-shared", "-include", "builtins.h", f"-I{shared}"]
        command += [f"-I{_HERE}"]
        command += {f"-I{each.parent}" for each in nvrtc.SOURCES.values()}  # after our own ptx.cuh
        command += [f"-D{name}={value}" for name, value in self._defines.items()]
        command += ["-D__CUDA_ARCH_FEAT_SM90_ALL"] * self._target.has_wgmma
        with tempfile.TemporaryDirectory() as folder:
            command += ["-x", "c++", "-", "-x", "none", f"{shared}/all.so", "-o", "kernel.so"]
            subprocess.run(command, input=self._source, text=True, cwd=folder, check=True)
            return ctypes.CDLL(f"{folder}/kernel.so")


def _as_word(parameter):
    return ctypes.addressof(parameter) if isinstance(parameter, ctypes.Array) else parameter


def install(patch):
    patch.setattr(nvrtc, "_tensor_map", ctypes.c_uint64 * 4)
    for module in (matvec, matmul, decode_attention, chunk_attention, rotate, tap, delta_chunks):
        patch.setattr(module, "Kernel", EmulatedKernel)
    for module in (ends, gate, grouped_matmul, norm_add, delta_step, split_attention):
        patch.setattr(module, "Kernel", EmulatedKernel)

    # The CPU's product has no `out_dtype`.
    def mm(a, b, out_dtype=None, original=torch.mm):
        return original(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype))

    patch.setattr(torch, "mm", mm)

    # Triton's interpreter keeps bfloat16 as integers, and would multiply those.
    def widened(tensor):
        if tensor.dtype == tl.float8e4nv:  # whose smallest numbers it gets wrong
            data = torch.tensor(tensor.data).view(torch.float8_e4m3fn).float().numpy()
            return interpreter.TensorHandle(data, tl.float32)
        if tensor.dtype != tl.bfloat16:
            return tensor
        data = (tensor.data.astype(np.uint32) << 16).view(np.float32)
        return interpreter.TensorHandle(data, tl.float32)

    dot = interpreter.InterpreterBuilder.create_dot
    patch.setattr(
        interpreter.InterpreterBuilder,
        "create_dot",
        lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest),
    )

    # It also takes int() of one-element arrays, which NumPy refuses from 2.4.
    def patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor)

    # And it cuts float32 down to bfloat16, where a GPU rounds.
    def convert(values, source, target, mode, original=interpreter._convert_float):
        if (source, target) != (tl.float32, tl.bfloat16):
            return original(values, source, target, mode)
        return torch.tensor(values).bfloat16().view(torch.uint16).numpy()

    patch.setattr(interpreter, "_convert_float", convert)
