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
from headrace.worker.loading.checkpoint import Reader
from headrace.worker.model.specs import AttentionSpec, Names
from headrace.worker.model.weights import AttentionWeights, Layer, Linear

log = logging.getLogger(__name__)

# Beside a constant this large, FP8's steps are 4, and so hide what a key says about its token.
_LARGE_CONSTANT = 32
# A smaller scale would push float16 weights among the subnormal numbers.
_LEAST_FLOAT16_SCALE = 2.0**-4


def fit_to_fp8_pool(layers: list[Layer], names: Names, reader: Reader) -> None:
    risky = []
    for index, layer in enumerate(layers):
        spec, mixer = layer.spec.mixer, layer.mixer
        if not (isinstance(spec, AttentionSpec) and spec.fp8_kv):
            continue
        assert isinstance(mixer, AttentionWeights)
        q_end, k_end = spec.heads * spec.head_dim, (spec.heads + spec.kv_heads) * spec.head_dim
        constants = [] if mixer.qkv.bias is None else [mixer.qkv.bias[q_end:k_end]]
        constants += [mixer.heads.qk_norms[1].weight] if mixer.heads.qk_norms else []
        if any(each.abs().max() > _LARGE_CONSTANT for each in constants):
            risky.append(str(index))
        attention = names.modules(index, "out")[0].rpartition(".")[0]
        least = _LEAST_FLOAT16_SCALE if mixer.norm.weight.dtype == torch.float16 else 0
        k_scale, v_scale = (max(_stored_scale(reader, attention, of), least) for of in "kv")
        if mixer.heads.qk_norms:
            mixer.heads.qk_norms[0].weight.mul_(k_scale)
            mixer.heads.qk_norms[1].weight.div_(k_scale)
        else:
            _scale_rows(mixer.qkv, slice(q_end), k_scale)
            _scale_rows(mixer.qkv, slice(q_end, k_end), 1 / k_scale)
        if not spec.v_norm:  # which would undo the scale, and by itself keeps V in range
            _scale_rows(mixer.qkv, slice(k_end, 2 * k_end - q_end), 1 / v_scale)
            _scale_rows(Linear(mixer.out.weight), slice(None), v_scale)
    if risky:
        log.warning(
            "--kv-cache-dtype fp8 may ruin this model's answers: the K bias or K norm is above "
            f"{_LARGE_CONSTANT} in layers {', '.join(risky)}. Compare `headrace perplexity` with "
            "the flag and without"
        )


def _stored_scale(reader: Reader, attention: str, of: str) -> float:
    """The largest, if each head has its own; 1 if there is none."""
    checkpoint = reader.checkpoint
    homes = [f"{of}_scale", f"{of}_proj.{of}_scale", f"attn.{of}_scale", "kv_scale"]
    for name in filter(checkpoint.__contains__, (f"{attention}.{home}" for home in homes)):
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
