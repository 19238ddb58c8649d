"""Qwen3 with experts in all layers or some. If it has a window, every layer does."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import llama, mixtral
from headrace.worker.model.specs import MlpSpec, ModelSpec, Names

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
    decoder_sparse_step: llama.Size = 1
    mlp_only_layers: set[int] = set()
    use_sliding_window: bool = False


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    config = msgspec.convert(fields, _Config)
    fields = _DEFAULTS | fields | {"use_sliding_window": False}
    spec = llama.model_spec(fields, windowed=config.use_sliding_window)
    dense = spec.with_mixers(lambda mixer: replace(mixer, qk_norm_eps=spec.norm_eps)).layers[0]
    count, each = config.num_local_experts or config.num_experts, config.moe_intermediate_size
    experts = mixtral.experts_spec(count, config.num_experts_per_tok, MlpSpec(each))
    sparse = replace(dense, mlp=None, experts=replace(experts, renormalize=config.norm_topk_prob))
    step, indices = config.decoder_sparse_step, range(len(spec.layers))
    is_dense = (index in config.mlp_only_layers or (index + 1) % step for index in indices)
    return replace(spec, layers=tuple(dense if each else sparse for each in is_dense))


def tensor_names(spec: ModelSpec) -> list[Names]:
    return [
        layout(mixtral.NAMES, "mlp.experts") for layout in (mixtral.one_by_one, mixtral.stacked)
    ]
