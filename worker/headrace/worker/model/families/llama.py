"""Llama, which the other families describe themselves against."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headrace.worker.model.rope import Share, merge_rope, read_rope
from headrace.worker.model.specs import AttentionSpec, LayerSpec, MlpSpec, ModelSpec, Names

Size = Annotated[int, Meta(ge=1)]

NAMES = Names(
    root="model",
    head="lm_head",
    of_layer={
        "mixer_norm": ["input_layernorm"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "q_norm": ["self_attn.q_norm"],
        "k_norm": ["self_attn.k_norm"],
        "out": ["self_attn.o_proj"],
        "mlp_norm": ["post_attention_layernorm"],
        "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["mlp.down_proj"],
    },
)
_FIXED_OPTIONS = {"hidden_act": "silu", "use_sliding_window": False, "mscale": None}


class _Config(Struct, kw_only=True):
    """With transformers' defaults."""

    model_type: str
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size = 2048
    original_max_position_embeddings: Size | None = None
    rms_norm_eps: Annotated[float, Meta(gt=0)] = 1e-6
    sliding_window: Size | None = None
    layer_types: list[str] = []
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    architectures: list[str] = []
    dtype: str | None = None
    torch_dtype: str = "bfloat16"
    rope_theta: Annotated[float, Meta(gt=1)] = 10000.0
    partial_rotary_factor: Share = 1.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}


def model_spec(
    fields: dict[str, Any], windowed: bool = False, partial_rope: bool = False
) -> ModelSpec:
    """The flags say whether the family heeds `sliding_window` and `partial_rotary_factor`."""
    config = msgspec.convert(fields, _Config)
    rope_fields = merge_rope(config.rope_parameters, config.rope_scaling)
    rope_fields.setdefault("partial_rotary_factor", config.partial_rotary_factor)
    require(fields | rope_fields, _FIXED_OPTIONS)
    window = config.sliding_window if windowed else None
    if others := set(config.layer_types) - {"sliding_attention" if window else "full_attention"}:
        raise ValueError(f"layer_types with {min(others)!r:.80} is not supported")
    heads, context_len = config.num_attention_heads, config.max_position_embeddings
    kv_heads = config.num_key_value_heads or heads
    dim = config.head_dim or config.hidden_size // heads
    if heads % kv_heads or not dim:
        raise ValueError(f"num_key_value_heads {kv_heads} does not divide {heads} heads of {dim}")
    if "long_factor" in rope_fields and (original := config.original_max_position_embeddings):
        rope_fields["original_max_position_embeddings"] = original  # where Phi-3 states it
    rope = read_rope(rope_fields, config.rope_theta, context_len, dim)
    if rope.width(dim) < dim and not partial_rope:
        require(rope_fields, {"partial_rotary_factor": 1.0})
    if rope.rope_type == "yarn":
        context_len = max(context_len, int(rope.original_max_position_embeddings * rope.factor))
    # Some configs with linear scaling state the stretched context, and others the original one.
    stretch = max(rope.factor, 1) if rope.rope_type == "linear" else 1
    attention = AttentionSpec(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=dim,
        scale=dim**-0.5,
        rope=rope,
        rotary_dim=rope.width(dim) if rope.width(dim) < dim else None,
        window=window,
        qkv_bias=config.attention_bias,
        out_bias=config.attention_bias,
    )
    layer = LayerSpec(attention, MlpSpec(config.intermediate_size, config.mlp_bias))
    return ModelSpec(
        family=config.model_type,
        architecture=next(iter(config.architectures), config.model_type),
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=(layer,) * config.num_hidden_layers,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        context_len=context_len,
        longest_context=int(context_len * stretch),
        dtype=config.dtype or config.torch_dtype,
    )


def require(fields: dict[str, Any], options: dict[str, Any]) -> None:
    """Each of these options must be absent, or have the one value that is implemented."""
    for option, supported in options.items():
        if (value := fields.get(option, supported)) != supported:
            raise ValueError(f"{option} = {value!r:.80} is not supported; only {supported} is")


def tensor_names(spec: ModelSpec) -> list[Names]:
    return [NAMES]
