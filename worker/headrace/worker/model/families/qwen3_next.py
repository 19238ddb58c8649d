"""Qwen3-Next: Qwen3.5's mixture, maybe with dense layers, and with its projections stored fused."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import mixtral, qwen3_5_moe_text, qwen3_5_text, qwen3_moe
from headrace.worker.model.specs import ModelSpec, Names

_DEFAULTS = qwen3_5_moe_text.DEFAULTS | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}


class _Config(msgspec.Struct):
    norm_topk_prob: bool = True


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    fields, renormalize = _DEFAULTS | fields, msgspec.convert(fields, _Config).norm_topk_prob
    experts = replace(qwen3_5_moe_text.experts_spec(fields), renormalize=renormalize)
    return qwen3_moe.with_sparse_layers(qwen3_5_text.model_spec(fields), experts, fields)


def tensor_names(spec: ModelSpec) -> list[Names]:
    names = qwen3_5_moe_text.NAMES
    fused = {"qkv": ["linear_attn.in_proj_qkvz"], "gates": ["linear_attn.in_proj_ba"]}
    names = replace(names, of_recurrent=names.of_recurrent | fused, by_key_head=True)
    return mixtral.either_way(names, "mlp.experts")
