"""Dependent launch for Triton kernels: on Hopper each starts while the one before it ends."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from headrace.worker.kernels.nvrtc import Kernel


def chained(on: Tensor) -> dict[str, bool]:
    """Launch options for a kernel that begins with `follow(CHAINED)`."""
    chain = Kernel.dependent_launch and _can_chain(on.device)
    return {"CHAINED": chain, "launch_pdl": chain}


@triton.jit
def follow(CHAINED: tl.constexpr) -> None:
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()


@cache
def _can_chain(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
