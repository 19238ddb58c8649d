"""Qwen3.5 with experts in each layer, beside one that every token takes."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import llama, mixtral, qwen3_5_text
from headrace.worker.model.families._multimodal import wrapped
from headrace.worker.model.specs import ExpertsSpec, MlpSpec, ModelSpec, Names

DEFAULTS = {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}
NAMES = qwen3_5_text.NAMES.with_modules(
    experts_norm=["post_attention_layernorm"],
    router=["mlp.gate", "mlp.shared_expert_gate"],
    shared_gate_up=["mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"],
    shared_down=["mlp.shared_expert.down_proj"],
)


class _Experts(msgspec.Struct):
    num_experts: llama.Size = 256
    num_experts_per_tok: llama.Size = 8
    moe_intermediate_size: llama.Size = 512
    shared_expert_intermediate_size: llama.Size = 512


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    spec, experts = qwen3_5_text.model_spec(DEFAULTS | fields), experts_spec(fields)
    return spec.with_layers(lambda layer: replace(layer, mlp=None, experts=experts))


def experts_spec(fields: dict[str, Any]) -> ExpertsSpec:
    config = msgspec.convert(fields, _Experts)
    each = MlpSpec(config.moe_intermediate_size)
    experts = mixtral.experts_spec(config.num_experts, config.num_experts_per_tok, each)
    return replace(experts, shared=MlpSpec(config.shared_expert_intermediate_size))


def tensor_names(spec: ModelSpec) -> list[Names]:
    spellings = mixtral.either_way(NAMES, "mlp.experts")
    return [*spellings, *wrapped(spellings)]
