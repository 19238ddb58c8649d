"""Specializes rotate.cu to a model's heads."""

from functools import cache, partial

from torch import Tensor

from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.model.weights import QkNorms

_THREADS = 512


class Rotate:
    def __init__(self, heads: Heads) -> None:
        self._rope, self._whole = heads.rope, _compile(heads, heads.spec.heads)
        self._without_queries = cache(partial(_compile, heads, 0))  # only a draft head needs it

    def __call__(self, qkv: Tensor, qk_norms: QkNorms, places: Tensor, kv: Tensor) -> None:
        self._launch(self._whole, qkv, qk_norms, places, kv)

    def store(self, keys_values: Tensor, qk_norms: QkNorms, places: Tensor, kv: Tensor) -> None:
        self._launch(self._without_queries(), keys_values, qk_norms, places, kv)

    def _launch(
        self, kernel: Kernel, lines: Tensor, qk_norms: QkNorms, places: Tensor, kv: Tensor
    ) -> None:
        norms = [norm.weight for norm in qk_norms] if qk_norms else [None, None]
        kernel.launch(len(lines), lines[0], *norms, self._rope, places, kv, lines.stride(0) // 2)


def _compile(heads: Heads, queries: int) -> Kernel:
    defines = {**heads.defines, "QUERIES": queries, "THREADS": _THREADS}
    return Kernel("rotate.cu", "rotate_and_store", defines, _THREADS, 0, heads.target)
