"""Qwen3.5, 3.6 and 3.8: layers of Gated DeltaNet, with gated attention in every fourth."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import llama
from headrace.worker.model.families._alternating import FULL, layer_types
from headrace.worker.model.families._multimodal import wrapped
from headrace.worker.model.specs import DeltaNetSpec, ModelSpec, Names

_RECURRENT = "linear_attention"
_DEFAULTS = {
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
}
NAMES = replace(
    llama.NAMES,
    norm_offset=1,
    skipped=("mtp.",),
    of_recurrent={
        "qkv": ["linear_attn.in_proj_qkv", "linear_attn.in_proj_z"],
        "gates": ["linear_attn.in_proj_b", "linear_attn.in_proj_a"],
        "conv": ["linear_attn.conv1d"],
        "log_rates": ["linear_attn.A_log"],
        "step_bias": ["linear_attn.dt_bias"],
        "result_norm": ["linear_attn.norm"],
        "out": ["linear_attn.out_proj"],
    },
)


class _Config(msgspec.Struct):
    full_attention_interval: llama.Size = 4
    linear_num_key_heads: llama.Size = 16
    linear_num_value_heads: llama.Size = 32
    linear_key_head_dim: llama.Size = 128
    linear_value_head_dim: llama.Size = 128
    linear_conv_kernel_dim: llama.Size = 4


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    """For text, the three axes of multimodal RoPE have one position, and so it is plain RoPE."""
    fields, config = _DEFAULTS | fields, msgspec.convert(fields, _Config)
    llama.require(fields, {"attn_output_gate": True, "mlp_bias": False})
    if fields.get("output_gate_type") != "silu":  # its other name
        llama.require(fields, {"output_gate_type": "swish"})
    types = layer_types(fields, config.full_attention_interval, other=_RECURRENT)
    if FULL not in types:
        raise ValueError(f"layer_types without {FULL!r} is not supported")
    others = [each for each in types if each != _RECURRENT]
    spec = llama.model_spec(fields | {"layer_types": others}, partial_rope=True)
    spec = spec.with_attention(lambda mixer: replace(mixer, qk_norm_eps=spec.norm_eps, gated=True))
    full = spec.layers[0]
    recurrent = replace(full, mixer=_delta_net(config, spec.norm_eps))
    return replace(spec, layers=tuple(full if each == FULL else recurrent for each in types))


def _delta_net(config: _Config, norm_eps: float) -> DeltaNetSpec:
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    if values % keys:
        raise ValueError(f"linear_num_key_heads {keys} does not divide {values} value heads")
    return DeltaNetSpec(
        key_heads=keys,
        value_heads=values,
        key_dim=config.linear_key_head_dim,
        value_dim=config.linear_value_head_dim,
        conv_width=config.linear_conv_kernel_dim,
        norm_eps=norm_eps,
    )


def tensor_names(spec: ModelSpec) -> list[Names]:
    """transformers saves a text model that it took from the wrapper under the wrapper's names."""
    return [NAMES, *wrapped([NAMES])]
