"""Phi-3: Llama with a sliding window, and with its stacked matrices stored as one."""

from dataclasses import replace
from typing import Any

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ModelSpec, Names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    return llama.model_spec(defaults | fields, windowed=True)


def tensor_names(spec: ModelSpec) -> Names:
    names = llama.tensor_names(spec)
    merged = {"qkv": ["self_attn.qkv_proj"], "gate_up": ["mlp.gate_up_proj"]}
    return replace(names, of_layer=names.of_layer | merged)
