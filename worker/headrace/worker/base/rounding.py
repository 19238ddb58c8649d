"""Rounds a matrix to the nearest codes."""

import torch
from torch import Tensor

from headrace.worker.base.packed import FP8, FP8_MAX, Packing, Quantized

_LEAST_SCALE = 2.0**-24  # float16's smallest, for a group of zeros


def to_fp8(values: Tensor) -> Tensor:
    """Saturates, where a bare conversion gives NaN."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def round_to_nearest(weight: Tensor, packing: Packing, reach: Tensor | float = 1.0) -> Quantized:
    """`reach` is the share of each group's range that the codes cover, [outputs, groups, 1]."""
    groups = weight.float().unflatten(1, (packing.groups(weight.shape[1]), -1))
    least, most = (each * reach for each in groups.aminmax(dim=2, keepdim=True))
    if packing.fp8:
        scales = _representable(most.maximum(-least) / FP8_MAX)
        codes, zeros = to_fp8(groups / scales).view(torch.uint8), torch.zeros_like(scales)
    else:
        top, least, most = 2**packing.bits - 1, least.clamp(max=0), most.clamp(min=0)
        # The zero is at least 1, for GPTQ's sake, so one step fewer may be left above it.
        scales = _representable(((most - least) / top).maximum(most / (top - 1)))
        zeros = (-least / scales).round().clamp(1, top)
        codes = (groups / scales).round_().add_(zeros).clamp_(0, top).byte()
    return Quantized(packing, codes.flatten(1), scales[:, :, 0], zeros[:, :, 0].byte())


def _representable(scales: Tensor) -> Tensor:
    """Exact both in float16, as files hold them, and in bfloat16, as the kernels use them."""
    never_less = 1 + 2**-7  # once rounded, which would leave the extremes out of reach
    return (scales * never_less).clamp(min=_LEAST_SCALE).half().bfloat16().float()
