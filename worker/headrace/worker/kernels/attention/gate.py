"""The gate on attention's result: gate.cu for Hopper, and the same in Triton for any card."""

import triton
import triton.language as tl
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.runtime.nvrtc import Kernel

_THREADS = 128
_FEATURES = tl.constexpr(1024)  # of one program


class Gate:
    def __init__(self, heads: Heads) -> None:
        pieces = heads.spec.head_dim // 8
        defines = {"PIECES": heads.spec.heads * pieces, "LINE_PIECES": heads.vectors * pieces}
        self._kernel = Kernel("gate.cu", "gate", defines | {"THREADS": _THREADS}, _THREADS, 0)

    def __call__(self, qkv: Tensor, attended: Tensor) -> None:
        self._kernel.launch(ceil_div(attended.numel(), 8 * _THREADS), qkv, attended, len(qkv))


def general_gate(qkv: Tensor, attended: Tensor) -> None:
    tokens, size = attended.shape
    gate_kernel[tokens, triton.cdiv(size, _FEATURES.value)](qkv, attended, qkv.shape[1], size)


@triton.jit
def gate_kernel(
    qkv: tl.tensor, attended: tl.tensor, LINE: tl.constexpr, SIZE: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    features = tl.program_id(1) * _FEATURES + tl.arange(0, _FEATURES)
    cells, inside = attended + token * SIZE + features, features < SIZE
    gates = tl.load(qkv + (token + 1) * LINE - SIZE + features, inside).to(tl.float32)
    tl.store(cells, tl.load(cells, inside).to(tl.float32) * tl.sigmoid(gates), inside)
