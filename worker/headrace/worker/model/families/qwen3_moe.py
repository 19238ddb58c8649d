"""Qwen3 with experts in all layers or some. If it has a window, every layer does."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import llama, mixtral
from headrace.worker.model.specs import ExpertsSpec, LayerSpec, MlpSpec, ModelSpec, Names

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}


class _Config(msgspec.Struct):
    num_experts: llama.Size = 128
    num_local_experts: llama.Size | None = None  # the name that transformers saves it under
    num_experts_per_tok: llama.Size = 8
    moe_intermediate_size: llama.Size = 768
    norm_topk_prob: bool = False
    use_sliding_window: bool = False


class _Sparse(msgspec.Struct):
    decoder_sparse_step: llama.Size = 1
    mlp_only_layers: set[int] = set()


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(fields, _Config)
    fields = _DEFAULTS | fields | {"use_sliding_window": False}
    spec = llama.model_spec(fields, windowed=config.use_sliding_window)
    spec = spec.with_attention(lambda mixer: replace(mixer, qk_norm_eps=spec.norm_eps))
    count, each = config.num_local_experts or config.num_experts, config.moe_intermediate_size
    experts = mixtral.experts_spec(count, config.num_experts_per_tok, MlpSpec(each))
    return with_sparse_layers(spec, replace(experts, renormalize=config.norm_topk_prob), fields)


def with_sparse_layers(spec: ModelSpec, experts: ExpertsSpec, fields: dict[str, Any]) -> ModelSpec:
    """Puts the experts in place of the MLP, in the layers that the config names."""
    config = msgspec.convert(fields, _Sparse)

    def changed(index: int, layer: LayerSpec) -> LayerSpec:
        is_dense = index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step
        return layer if is_dense else replace(layer, mlp=None, experts=experts)

    return replace(spec, layers=tuple(changed(*each) for each in enumerate(spec.layers)))


def tensor_names(spec: ModelSpec) -> list[Names]:
    return mixtral.either_way(mixtral.NAMES, "mlp.experts")
