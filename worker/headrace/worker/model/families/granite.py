"""Dense Granite: Llama with four multipliers."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ModelSpec

tensor_names = llama.tensor_names
_Factor = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class _Multipliers(msgspec.Struct):
    embedding_multiplier: _Factor = 1.0
    attention_multiplier: _Factor = 1.0
    residual_multiplier: _Factor = 1.0
    logits_scaling: _Factor = 1.0  # a divisor


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    spec, config = llama.model_spec(fields), msgspec.convert(fields, _Multipliers)
    spec = spec.with_attention(lambda mixer: replace(mixer, scale=config.attention_multiplier))
    spec = spec.with_layers(lambda layer: replace(layer, residual_scale=config.residual_multiplier))
    return replace(
        spec, embedding_scale=config.embedding_multiplier, logit_scale=1 / config.logits_scaling
    )
