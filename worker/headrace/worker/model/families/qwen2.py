"""Qwen2 and Qwen2.5: Llama with a bias on Q, K and V, and maybe a window in some layers."""

from dataclasses import replace
from typing import Any, Literal

import msgspec

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ModelSpec

tensor_names = llama.tensor_names


class _Windows(msgspec.Struct):
    use_sliding_window: bool = False
    sliding_window: llama.Size | None = 4096
    max_window_layers: int = 28  # despite its name, the first layer that has a window
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    spec = spec_with_windows(fields | {"attention_bias": False})
    return spec.with_attention(lambda mixer: replace(mixer, qkv_bias=True))


def spec_with_windows(fields: dict[str, Any]) -> ModelSpec:
    """What Qwen2 and Qwen3 have in common."""
    config = msgspec.convert(fields, _Windows)
    no_windows = {"use_sliding_window": False, "layer_types": []}
    spec = llama.model_spec({"max_position_embeddings": 32768} | fields | no_windows)
    window = config.sliding_window if config.use_sliding_window else None
    slides = [index >= config.max_window_layers for index in range(len(spec.layers))]
    if config.layer_types:
        slides = [kind == "sliding_attention" for kind in config.layer_types]
        if not any(slides):
            return spec
        if not window or len(slides) != len(spec.layers):
            raise ValueError(
                "layer_types with 'sliding_attention' needs use_sliding_window, "
                "a sliding_window, and one type for each layer"
            )
    full = spec.layers[0]
    sliding = replace(full, mixer=replace(spec.attention_kinds[0], window=window))
    return replace(spec, layers=tuple(sliding if each else full for each in slides))
