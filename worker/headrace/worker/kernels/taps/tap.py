"""The seam's `tap` on Hopper: tap.cu."""

from functools import cache

from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.kernels.runtime.nvrtc import Kernel

_THREADS = 128
PIECE = 8  # features of 16 bits, which a thread copies


def tap(states: Tensor, out: Tensor) -> None:
    tokens, pieces, pitch = len(states), states.shape[1] // PIECE, out.stride(0) // PIECE
    _kernel().launch(ceil_div(tokens * pieces, _THREADS), states, out[0], tokens, pieces, pitch)


@cache
def _kernel() -> Kernel:
    """Only a server with a DFlash head compiles it."""
    return Kernel("tap.cu", "tap", {"THREADS": _THREADS}, _THREADS, 0)
