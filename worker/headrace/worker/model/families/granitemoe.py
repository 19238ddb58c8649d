"""Granite with Mixtral's experts."""

from typing import Any

from headrace.worker.model.families import granite, mixtral
from headrace.worker.model.specs import ModelSpec, Names

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    return mixtral.with_experts(granite.model_spec(_DEFAULTS | fields), fields)


def tensor_names(spec: ModelSpec) -> list[Names]:
    published = mixtral.NAMES.with_modules(
        router=["block_sparse_moe.router.layer"],
        experts_gate_up=["block_sparse_moe.input_linear"],
        experts_down=["block_sparse_moe.output_linear"],
    )
    renamed = mixtral.NAMES.with_modules(router=["block_sparse_moe.router"])
    return [published, mixtral.stacked(renamed, "block_sparse_moe.experts")]
