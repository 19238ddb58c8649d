"""Gemma 2: Llama with GeGLU, post-norms, soft caps, and a window in every other layer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from headrace.worker.model.families import llama
from headrace.worker.model.families._alternating import alternating_spec, layer_types
from headrace.worker.model.specs import GEGLU, LayerSpec, ModelSpec, Names

DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_Positive = Annotated[float, msgspec.Meta(gt=0, le=1e30)]


class _Scales(msgspec.Struct):
    query_pre_attn_scalar: _Positive = 256
    attn_logit_softcapping: _Positive | None = None
    final_logit_softcapping: _Positive | None = None


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    fields = DEFAULTS | {"attn_logit_softcapping": 50, "final_logit_softcapping": 30} | fields
    return gemma_spec(fields, layer_types(fields, period=2))


def gemma_spec(
    fields: dict[str, Any],
    types: list[str],
    of_layer: Callable[[int], dict[str, Any]] | None = None,
) -> ModelSpec:
    """What all generations have in common."""
    fixed = {"hidden_activation": "gelu_pytorch_tanh", "use_bidirectional_attention": False}
    llama.require(fields, fixed)
    config = msgspec.convert(fields, _Scales)
    # Some configs also have `hidden_act`, which transformers ignores.
    spec = alternating_spec(fields | {"hidden_act": "silu"}, types, of_layer)
    scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping or 0.0
    spec = spec.with_attention(lambda mixer: replace(mixer, scale=scale, cap=cap))

    def changed(layer: LayerSpec) -> LayerSpec:
        assert layer.mlp
        return LayerSpec(layer.mixer, replace(layer.mlp, glu=GEGLU), post_norms=True)

    return replace(
        spec.with_layers(changed),
        embedding_scale=spec.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping or 0.0,
    )


def tensor_names(spec: ModelSpec) -> list[Names]:
    names = llama.NAMES.with_modules(
        post_mixer_norm=["post_attention_layernorm"],
        mlp_norm=["pre_feedforward_layernorm"],
        post_ffn_norm=["post_feedforward_layernorm"],
    )
    return [replace(names, norm_offset=1)]
