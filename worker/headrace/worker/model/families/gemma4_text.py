"""Gemma 4: Gemma 3 with a norm on V, wider heads in full layers, and maybe experts by the MLP."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import gemma2, gemma3_text, llama, mixtral
from headrace.worker.model.families._alternating import FULL, SLIDING, layer_types
from headrace.worker.model.specs import GEGLU, AttentionSpec, ExpertsSpec, MlpSpec, ModelSpec, Names

_DEFAULTS = gemma3_text.DEFAULTS | {
    "vocab_size": 262144,
    "num_hidden_layers": 30,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
}
_ROPES: dict[str, dict[str, Any]] = {
    SLIDING: {"rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    head_dim: llama.Size | None = None
    num_key_value_heads: llama.Size | None = None


class _Config(msgspec.Struct):
    rope_parameters: dict[str, dict[str, Any]] = msgspec.field(default_factory=_ROPES.copy)
    attention_k_eq_v: bool = False  # in the full layers
    enable_moe_block: bool = False
    # Published configs give the full layers' heads, and transformers saves them for each layer.
    global_head_dim: llama.Size = 512
    num_global_key_value_heads: llama.Size | None = None
    per_layer_config: dict[str, _Heads] | None = None


class _Experts(msgspec.Struct):
    num_experts: llama.Size
    top_k_experts: llama.Size
    moe_intermediate_size: llama.Size


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    fields = _DEFAULTS | fields | {"query_pre_attn_scalar": 1}
    for option in filter(fields.get, ("hidden_size_per_layer_input", "num_kv_shared_layers")):
        raise ValueError(f"{option} is not supported, and so neither are Gemma 4 E2B and E4B")
    llama.require(fields, {"attn_logit_softcapping": None})
    if fields.get("use_bidirectional_attention") == "vision":  # text is causal
        fields["use_bidirectional_attention"] = False
    config = msgspec.convert(fields, _Config)
    types = [*layer_types(fields, period=6)[:-1], FULL]  # transformers also forces the last
    if "per_layer_config" in fields:
        heads = {int(index): each for index, each in (config.per_layer_config or {}).items()}
    else:
        kv_heads = config.num_global_key_value_heads if config.attention_k_eq_v else None
        of_full = _Heads(config.global_head_dim, kv_heads)
        heads = {index: of_full for index, kind in enumerate(types) if kind == FULL}

    def of_layer(index: int) -> dict[str, Any]:
        own: dict[str, Any] = msgspec.to_builtins(heads.get(index, _Heads()))
        return own | {"rope_parameters": config.rope_parameters.get(types[index], {})}

    spec = gemma2.gemma_spec(fields, types, of_layer)
    experts = _experts(fields, spec.hidden_size) if config.enable_moe_block else None

    def normed(mixer: AttentionSpec) -> AttentionSpec:
        v_from_k = config.attention_k_eq_v and not mixer.window
        return replace(mixer, qk_norm_eps=spec.norm_eps, v_norm=True, v_from_k=v_from_k)

    spec = spec.with_attention(normed)
    return spec.with_layers(lambda layer: replace(layer, experts=experts, scaled_output=True))


def _experts(fields: dict[str, Any], hidden: int) -> ExpertsSpec:
    config = msgspec.convert(fields, _Experts)
    each = MlpSpec(config.moe_intermediate_size, glu=GEGLU)
    experts = mixtral.experts_spec(config.num_experts, config.top_k_experts, each)
    return replace(experts, router_norm=True, router_scale=hidden**-0.5, expert_scales=True)


def tensor_names(spec: ModelSpec) -> list[Names]:
    (names,) = gemma2.tensor_names(spec)
    names = replace(names, norm_offset=0).with_modules(
        output_scale=["layer_scalar"],
        post_mlp_norm=["post_feedforward_layernorm_1"],
        experts_norm=["pre_feedforward_layernorm_2"],
        post_experts_norm=["post_feedforward_layernorm_2"],
        router_norm=["router.scale"],
        router=["router.proj"],
        expert_scales=["router.per_expert_scale"],
    )
    return [mixtral.stacked(names, "experts"), mixtral.one_by_one(names, "experts")]
