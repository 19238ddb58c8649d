"""Gemma 3: Gemma 2 with norms on Q and K in place of their cap, and a RoPE for each layer type."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import gemma2, llama
from headrace.worker.model.families._alternating import FULL, SLIDING, layer_types
from headrace.worker.model.specs import ModelSpec

tensor_names = gemma2.tensor_names
DEFAULTS = gemma2.DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072}


class _Config(msgspec.Struct):
    sliding_window_pattern: llama.Size = 6
    rope_parameters: dict[str, dict[str, Any]] = {}  # by layer type
    rope_local_base_freq: float = 10000.0


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    fields = DEFAULTS | {"rope_theta": 1e6} | fields
    llama.require(fields, {"attn_logit_softcapping": None})
    config = msgspec.convert(fields, _Config)
    types = layer_types(fields, config.sliding_window_pattern)

    def of_layer(index: int) -> dict[str, Any]:
        # The older keys, `rope_theta` and `rope_scaling`, are for the full layers alone.
        if types[index] == FULL:
            return {"rope_parameters": config.rope_parameters.get(FULL, {})}
        older = {"rope_theta": config.rope_local_base_freq, "rope_scaling": {}}
        return older | {"rope_parameters": config.rope_parameters.get(SLIDING, {})}

    spec = gemma2.gemma_spec(fields, types, of_layer)
    return spec.with_attention(lambda mixer: replace(mixer, qk_norm_eps=spec.norm_eps))
