"""FP8 (e4m3) in Triton kernels, held as bytes: cards before Ada have no such type.

With its bits moved into place, an FP8 number is a float32 that is 2**120 times too small.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.base.packed import FP8, FP8_MAX

MAX = tl.constexpr(FP8_MAX)


def as_bytes(tensor: Tensor) -> Tensor:
    """Other formats stay as they are."""
    return tensor.view(torch.uint8) if tensor.dtype == FP8 else tensor


@triton.jit
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.int8, bitcast=True).to(tl.int32) << 20 & ~0x78000000
        stored = bits.to(tl.float32, bitcast=True) * 2.0**120
    return stored.to(dtype)


@triton.jit
def narrow(values: tl.tensor) -> tl.tensor:
    """Saturates, and rounds to the nearest even. NaN stays NaN."""
    values = values.to(tl.float32)
    small = tl.clamp(values, -MAX, MAX) * 2.0**-120
    bits = small.to(tl.int32, bitcast=True)
    size = (bits & 0x7FFFFFFF) + 0x7FFFF + (bits >> 20 & 1) >> 20
    return tl.where(values == values, size | bits >> 24 & 0x80, 0x7F).to(tl.uint8)
