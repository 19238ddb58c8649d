"""Specializes rotate.cu to a model's heads."""

from torch import Tensor

from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.model.weights import QkNorms

_THREADS = 512


class Rotate:
    def __init__(self, heads: Heads) -> None:
        self._rope = heads.rope
        defines = {**heads.defines, "THREADS": _THREADS}
        self._kernel = Kernel("rotate.cu", "rotate_and_store", defines, _THREADS, 0, heads.target)

    def __call__(self, qkv: Tensor, qk_norms: QkNorms, places: Tensor, kv: Tensor) -> None:
        norms = [norm.weight for norm in qk_norms] if qk_norms else [None, None]
        self._kernel.launch(len(qkv), qkv, *norms, self._rope, places, kv)
