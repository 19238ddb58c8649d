"""Qwen3: Llama with an RMSNorm on each head of Q and K."""

from dataclasses import replace
from typing import Any

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ModelSpec

tensor_names = llama.tensor_names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    spec = llama.model_spec({"head_dim": 128, "max_position_embeddings": 32768} | fields)
    return spec.with_mixers(lambda mixer: replace(mixer, qk_norm_eps=spec.norm_eps))
