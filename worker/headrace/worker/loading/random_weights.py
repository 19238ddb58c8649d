"""Seeded weights for a model's shape, which run as fast as trained ones and need no files.

If every matrix had one deviation, attention's averages would swamp the embeddings, and all tokens
would choose the same few experts. So here the layers' updates together stay below the embedding.
"""

import logging
import math

import torch
from torch import Generator, Tensor

from headrace.worker.base.device import Device
from headrace.worker.base.packed import FP4_SIZES, MXFP4, Packed, Packing, Quantized, to_fp8
from headrace.worker.loading.allocate import Departures, allocate
from headrace.worker.model.specs import Epilogue, ModelSpec
from headrace.worker.model.weights import DeltaWeights, Linear, Weights

log = logging.getLogger(__name__)

_ALL_UPDATES = 0.25  # the RMS of their sum, beside an embedding of 1
_DEVIATIONS_COVERED = 4  # by an integer format's codes, on each side of its zero
_DECAY_RATES = 1e-4, 4  # the least and the most, for each token
_PIECE_ELEMENTS = 32 << 20


def random_weights(spec: ModelSpec, device: Device, dtype: torch.dtype) -> Weights:
    log.warning("--random-weights is on, so answers are meaningless")
    weights = allocate(spec, device, dtype, Departures())
    # Ranks draw alike, since what they all hold must be equal.
    generator = Generator(device.torch).manual_seed(0)
    for table in (weights.embedding, weights.head.dense):
        table.normal_(std=1 / spec.embedding_scale, generator=generator)
    # Without these signs, a tied head would always repeat the last token.
    signs = weights.final_norm.weight.normal_(generator=generator).sign_()
    signs *= spec.embedding_scale / spec.logit_scale / math.sqrt(spec.hidden_size)
    update = _ALL_UPDATES / math.sqrt(2 * len(spec.layers))
    for layer in weights.layers:
        for vector in [*(norm.weight for norm in layer.norms.values()), *layer.vectors.values()]:
            vector.fill_(1)
        if isinstance(layer.mixer.heads, DeltaWeights):
            _fill_recurrence(layer.mixer.heads, generator)
        for post_norm in layer.post_norms or ():
            post_norm.norm.weight.fill_(update)
        for product in spec.products(layer.spec):
            is_update = product.epilogue is Epilogue.ADD and not layer.post_norms
            deviation = (update if is_update else 1) / product.scale / math.sqrt(product.inputs)
            _fill(layer.linears[product.name], deviation, generator)
    device.finish_loading()
    return weights


def _fill_recurrence(heads: DeltaWeights, generator: Generator) -> None:
    """As in trained models, some heads forget within a token and others after thousands."""
    heads.conv.normal_(std=len(heads.conv) ** -0.5, generator=generator)
    heads.log_rates.uniform_(*map(math.log, _DECAY_RATES), generator=generator)
    heads.step_bias.zero_()


def _fill(linear: Linear, deviation: float, generator: Generator) -> None:
    deviation = 2.0 ** round(math.log2(deviation))  # which is exact in every format of scale
    if linear.bias is not None:
        linear.bias.zero_()
    if not isinstance(matrix := linear.weight, Packed):
        matrix.normal_(std=deviation, generator=generator)
        return
    inputs = matrix.shape[1]
    rows = max(1, _PIECE_ELEMENTS // inputs)
    for codes, scales in zip(matrix.codes.split(rows), matrix.scales.split(rows, 1), strict=True):
        normal = torch.randn(len(codes), inputs, generator=generator, device=codes.device)
        packed = _rounded(normal, matrix.packing, deviation).packed()
        codes.copy_(packed.codes)
        scales.copy_(packed.scales)


def _rounded(normal: Tensor, packing: Packing, scale: float) -> Quantized:
    """With one scale throughout, so that block FP8 takes the kernels that a checkpoint would."""
    zero = 0
    if packing == MXFP4:
        signs = normal.signbit().byte() * len(FP4_SIZES)
        codes = normal.abs_().div_(FP4_SIZES[1]).round_().clamp_(max=len(FP4_SIZES) - 1).byte()
        codes += signs
    elif packing.fp8:
        codes = to_fp8(normal).view(torch.uint8)
    else:
        zero = 2 ** (packing.bits - 1)
        step = _DEVIATIONS_COVERED / zero
        codes = normal.div_(step).round_().clamp_(1 - zero, zero - 1).add_(zero).byte()
        scale *= step
    scales = normal.new_full((len(codes), packing.groups(codes.shape[1])), scale)
    return Quantized(packing, codes, scales, torch.full_like(scales, zero, dtype=torch.uint8))
