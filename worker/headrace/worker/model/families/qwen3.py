"""Qwen3: Qwen2 with an RMSNorm on each head of Q and K in place of the bias."""

from dataclasses import replace
from typing import Any

from headrace.worker.model.families import llama, qwen2
from headrace.worker.model.specs import ModelSpec

tensor_names = llama.tensor_names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    spec = qwen2.spec_with_windows({"head_dim": 128} | fields)
    return spec.with_attention(lambda mixer: replace(mixer, qk_norm_eps=spec.norm_eps))
