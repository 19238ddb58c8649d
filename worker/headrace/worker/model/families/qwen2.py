"""Qwen2 and Qwen2.5: Llama with a bias on Q, K and V."""

from dataclasses import replace
from typing import Any

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ModelSpec

tensor_names = llama.tensor_names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    spec = llama.model_spec({"max_position_embeddings": 32768} | fields)
    return spec.with_mixers(lambda mixer: replace(mixer, qkv_bias=True))
