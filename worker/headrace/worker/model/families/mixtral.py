"""Mixtral: Mistral with experts for each MLP. Other mixtures describe themselves against it."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ExpertsSpec, LayerSpec, MlpSpec, ModelSpec, Names

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}
NAMES = llama.NAMES.with_modules(experts_norm=["post_attention_layernorm"], router=["mlp.gate"])


class _Experts(msgspec.Struct):
    num_local_experts: llama.Size = 8
    num_experts_per_tok: llama.Size = 2


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    return with_experts(llama.model_spec(_DEFAULTS | fields, windowed=True), fields)


def with_experts(spec: ModelSpec, fields: dict[str, Any]) -> ModelSpec:
    """Puts experts of the same shape in place of each MLP."""
    config = msgspec.convert(fields, _Experts)

    def sparse(layer: LayerSpec) -> LayerSpec:
        assert layer.mlp
        experts = experts_spec(config.num_local_experts, config.num_experts_per_tok, layer.mlp)
        return replace(layer, mlp=None, experts=experts)

    return spec.with_layers(sparse)


def experts_spec(count: int, chosen: int, each: MlpSpec) -> ExpertsSpec:
    if chosen > count:
        raise ValueError(f"a token cannot choose {chosen} of {count} experts")
    return ExpertsSpec(count=count, chosen=chosen, each=each, held=range(count))


def tensor_names(spec: ModelSpec) -> list[Names]:
    published = NAMES.with_modules(router=["block_sparse_moe.gate"])
    published = one_by_one(published, "block_sparse_moe.experts", ("w1", "w3", "w2"))
    return [published, stacked(NAMES, "mlp.experts"), one_by_one(NAMES, "mlp.experts")]


def either_way(names: Names, home: str) -> list[Names]:
    return [one_by_one(names, home), stacked(names, home)]


def stacked(names: Names, home: str) -> Names:
    """As transformers holds experts in memory."""
    return names.with_modules(
        experts_gate_up=[f"{home}.gate_up_proj"], experts_down=[f"{home}.down_proj"]
    )


def one_by_one(
    names: Names, home: str, modules: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
) -> Names:
    gate, up, down = (f"{home}.{{}}.{module}" for module in modules)
    return names.with_modules(experts_gate_up=[gate, up], experts_down=[down])
