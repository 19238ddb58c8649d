"""gpt-oss: experts with a clamped unit, attention sinks, biases, and windows in half the layers."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec

from headrace.worker.model.families import mixtral
from headrace.worker.model.families._alternating import alternating_spec, layer_types
from headrace.worker.model.specs import Glu, LayerSpec, ModelSpec, Names

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "attention_bias": True,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class _Unit(msgspec.Struct):
    swiglu_alpha: _Positive = 1.702
    swiglu_limit: _Positive = 7.0


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    fields, unit = _DEFAULTS | fields, msgspec.convert(fields, _Unit)
    if not fields.keys() & {"rope_parameters", "rope_scaling"}:
        fields["rope_parameters"] = _YARN
    glu = Glu(slope=unit.swiglu_alpha, up_offset=1.0, limit=unit.swiglu_limit)

    def changed(layer: LayerSpec) -> LayerSpec:
        assert layer.experts
        each = replace(layer.experts.each, bias=True, glu=glu)
        experts = replace(layer.experts, each=each, router_bias=True)
        return replace(layer, experts=experts)

    spec = alternating_spec(fields, layer_types(fields, period=2))
    spec = spec.with_attention(lambda mixer: replace(mixer, sinks=True))
    return mixtral.with_experts(spec, fields).with_layers(changed)


def tensor_names(spec: ModelSpec) -> list[Names]:
    names = mixtral.NAMES.with_modules(router=["mlp.router"], sinks=["self_attn.sinks"])
    names = mixtral.stacked(names, "mlp.experts")
    return [replace(names, interleaved_experts=True, transposed_experts=True)]
