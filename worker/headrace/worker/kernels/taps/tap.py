"""The seam's `tap` on Hopper, between the products of a few tokens: tap.cu."""

from functools import cache

from torch import Tensor

from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.kernels.runtime.target import HALF_SM_BYTES

_THREADS = 128
PIECE = 8  # features of 16 bits, which a thread copies at once
MOST_TOKENS = 64  # for more, its few threads would take many turns each


def tap(states: Tensor, out: Tensor, sm_count: int) -> None:
    tokens, pieces, pitch = len(states), states.shape[1] // PIECE, out.stride(0) // PIECE
    _kernel().launch(sm_count, states, out[0], tokens, pieces, pitch)


@cache
def _kernel() -> Kernel:
    """Only a server with a DFlash head compiles it."""
    return Kernel("tap.cu", "tap", {"THREADS": _THREADS}, _THREADS, HALF_SM_BYTES)
