"""Prepares the weights for a KV pool in FP8, which holds bare numbers from -448 to 448.

A checkpoint's scales are folded into the weights: K shrinks as Q grows, and V as the output
projection grows. Each scale is first rounded up to a power of two, which moves FP8's range just as
well and changes no weight's digits. So no kernel knows of scales.
"""

import logging
import math

import torch
from torch import Tensor

from headrace.worker.base.packed import Packed
from headrace.worker.loading import names
from headrace.worker.loading.config import ModelConfig
from headrace.worker.loading.reader import Reader
from headrace.worker.model.weights import Layer, Linear

log = logging.getLogger(__name__)

# Beside a constant this large, FP8's steps are 4, and so hide what a key says about its token.
_LARGE_CONSTANT = 32
# A smaller scale would push float16 weights among the subnormal numbers.
_LEAST_FLOAT16_SCALE = 2.0**-4


def fit_to_fp8_pool(layers: list[Layer], config: ModelConfig, reader: Reader) -> None:
    q_end = config.heads * config.head_dim
    k_end = q_end + config.kv_heads * config.head_dim
    queries, keys, values = slice(0, q_end), slice(q_end, k_end), slice(k_end, None)
    if risky := [at for at, layer in enumerate(layers) if _has_large_keys(layer, keys)]:
        log.warning(
            "--kv-cache-dtype fp8 may ruin this model's answers: the K bias or K norm is above %d "
            "in layers %s. Compare `headrace perplexity` with the flag and without",
            _LARGE_CONSTANT,
            ", ".join(map(str, risky)),
        )
    for index, layer in enumerate(layers):
        least = _LEAST_FLOAT16_SCALE if layer.mlp_norm.weight.dtype == torch.float16 else 0
        k_scale, v_scale = (max(_stored_scale(reader, index, of), least) for of in "kv")
        if layer.qk_norms:
            layer.qk_norms[0].weight.mul_(k_scale)
            layer.qk_norms[1].weight.div_(k_scale)
        else:
            _scale_rows(layer.qkv, queries, k_scale)
            _scale_rows(layer.qkv, keys, 1 / k_scale)
        _scale_rows(layer.qkv, values, 1 / v_scale)
        _scale_rows(Linear(layer.out.weight), slice(None), v_scale)


def _has_large_keys(layer: Layer, keys: slice) -> bool:
    constants = [] if layer.qkv.bias is None else [layer.qkv.bias[keys]]
    constants += [layer.qk_norms[1].weight] if layer.qk_norms else []
    return any(each.abs().max() > _LARGE_CONSTANT for each in constants)


def _stored_scale(reader: Reader, layer: int, of: str) -> float:
    """The largest, if each head has its own; 1 if there is none."""
    checkpoint = reader.checkpoint
    for name in filter(checkpoint.__contains__, names.kv_scale(layer, of)):
        scale = float(reader.tensor(name, checkpoint.shape(name), torch.float32).max())
        if not 0 < scale < math.inf:
            raise checkpoint.fault(name, f"is {scale}, not a scale above 0")
        return math.ldexp(1, math.ceil(math.log2(scale)))
    return 1


def _scale_rows(linear: Linear, rows: slice, factor: float) -> None:
    weight = linear.weight
    # A power of two leaves the low bits of a scale alone, which hold an integer format's zero.
    scaled: Tensor = weight.scales.view(torch.float32).T if isinstance(weight, Packed) else weight
    scaled[rows] *= factor
    if linear.bias is not None:
        linear.bias[rows] *= factor
