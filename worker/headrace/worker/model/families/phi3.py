"""Phi-3 and 4: Llama with a window, partial RoPE, and its stacked matrices stored as one."""

from typing import Any

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ModelSpec, Names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    return llama.model_spec(defaults | fields, windowed=True, partial_rope=True)


def tensor_names(spec: ModelSpec) -> list[Names]:
    return [llama.NAMES.with_modules(qkv=["self_attn.qkv_proj"], gate_up=["mlp.gate_up_proj"])]
