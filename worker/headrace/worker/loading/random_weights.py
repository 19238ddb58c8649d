"""Seeded weights for a model's shape, which run as fast as trained ones and need no files."""

import logging

import torch
from torch import Tensor

from headrace.worker.base.device import Device
from headrace.worker.base.packed import Packed, Quantized, to_fp8
from headrace.worker.loading.allocate import Departures, allocate
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import Weights

log = logging.getLogger(__name__)

_DEVIATION = 2.0**-6  # near transformers' initial 0.02, and exact in every format of scale
_DEVIATIONS_COVERED = 4  # by an integer format's codes, on each side of its zero


def random_weights(spec: ModelSpec, device: Device, dtype: torch.dtype) -> Weights:
    log.warning("--random-weights is on, so answers are meaningless")
    weights = allocate(spec, device, dtype, Departures())
    generator = torch.Generator(device.torch).manual_seed(0)
    for table in (weights.embedding, weights.head.dense):
        table.normal_(std=_DEVIATION, generator=generator)
    weights.final_norm.weight.fill_(1)
    for layer in weights.layers:
        for norm in layer.norms.values():
            norm.weight.fill_(1)
        for linear in layer.linears.values():
            if isinstance(matrix := linear.weight, Packed):
                _pack(torch.randn(matrix.shape, generator=generator, device=device.torch), matrix)
            else:
                matrix.normal_(std=_DEVIATION, generator=generator)
            if linear.bias is not None:
                linear.bias.zero_()
    device.finish_loading()
    return weights


def _pack(normal: Tensor, target: Packed) -> None:
    """With one scale throughout, so that block FP8 takes the kernels that a checkpoint would."""
    packing, (outputs, inputs) = target.packing, target.shape
    if packing.fp8:
        codes, zero, scale = to_fp8(normal).view(torch.uint8), 0, _DEVIATION
    else:
        zero = 2 ** (packing.bits - 1)
        step = _DEVIATIONS_COVERED / zero
        codes = (normal / step).round_().clamp_(1 - zero, zero - 1).add_(zero).byte()
        scale = step * _DEVIATION
    scales = normal.new_full((outputs, packing.groups(inputs)), scale)
    packed = Quantized(packing, codes, scales, torch.full_like(scales, zero).byte()).packed()
    target.codes.copy_(packed.codes)
    target.scales.copy_(packed.scales)
