"""Loads cuBLAS's kernels for a model's prompts at the start, and not amid steps.

On Hopper it has dozens of them for one matrix, and chooses by the number of tokens. It loads each
at its first use, which waits for the GPU and then leaves it idle for about 3 ms.
"""

import torch

from headrace.worker.base.device import Device
from headrace.worker.kernels.gemm.packed_matmul import linear
from headrace.worker.model.draft_heads import DraftHeadSpec
from headrace.worker.model.specs import Epilogue, ModelSpec
from headrace.worker.model.weights import Linear

_STRIDE = 16  # tokens; few kernels serve a narrower range
_MOST_TOKENS = 8192  # larger steps would take long to try


def load_cublas_kernels(spec: ModelSpec, dtype: torch.dtype, device: Device, tokens: int) -> None:
    """For the products that add to the residual, in steps of up to so many `tokens`."""
    if isinstance(spec, DraftHeadSpec):  # its layers see only drafts
        return
    most = min(tokens, _MOST_TOKENS)
    graphed = max((size for size in device.graphed_prefill_sizes if size <= most), default=0)
    for each in spec.distinct_products:
        if each.epilogue is not Epilogue.ADD or (each.packing and each.packing.fp8):
            continue
        shapes = (most, each.inputs), (each.outputs, each.inputs), (most, each.outputs)
        x, weight, out = (torch.zeros(size, dtype=dtype, device=device.torch) for size in shapes)
        layer = Linear(weight, weight.new_zeros(each.outputs) if each.bias else None, each.scale)
        for count in range(most, graphed, -_STRIDE):
            linear(x[:count], layer, out[:count])
