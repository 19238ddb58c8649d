"""Reads config.json. Importing transformers for it would add seconds to every start."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.worker.base.packed import Packing
from headrace.worker.loading.quantization_config import Stored, read_stored
from headrace.worker.model.rope import SCALINGS, Rope

Size = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class Family:
    """How a family departs from Llama, and transformers' defaults for what its configs omit."""

    qk_norm: bool = False
    qkv_bias: bool = False
    merged_tensors: bool = False  # qkv_proj and gate_up_proj
    windowed: bool = False  # `sliding_window` applies, to every layer
    window: int | None = None
    head_dim: int | None = None
    context_len: int = 2048
    norm_eps: float = 1e-6


FAMILIES = {
    "llama": Family(),
    "mistral": Family(windowed=True, window=4096, context_len=131072),
    "phi3": Family(merged_tensors=True, windowed=True, context_len=4096, norm_eps=1e-5),
    "qwen2": Family(qkv_bias=True, context_len=32768),
    "qwen3": Family(qk_norm=True, head_dim=128, context_len=32768),
}

# Options that change the arithmetic, with the one value that the decoder implements.
_FIXED_OPTIONS = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
    "partial_rotary_factor": 1.0,
    "mscale": None,
}
# Where quantizers kept their settings before config.json had a place for them.
_OLD_QUANTIZATION_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    architecture: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    context_len: int
    longest_context: int  # that may be asked for
    norm_eps: float
    rope: Rope
    tied_head: bool
    qk_norm: bool
    qkv_bias: bool
    merged_tensors: bool
    window: int | None  # a token attends to so many, itself included
    dtype: str
    stored: Stored | None = None  # how the checkpoint is quantized
    packing: Packing | None = None  # of the layers' matrices as served
    fp8_kv: bool = False
    # The vocabulary, the MLP and the heads above are this rank's part of so many equal ones.
    rank: int = 0
    ranks: int = 1

    @property
    def qkv_size(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim


class _Saved(Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    max_position_embeddings: Size | None = None
    rms_norm_eps: Annotated[float, Meta(gt=0)] | None = None
    sliding_window: Size | None = None
    layer_types: list[str] = []
    tie_word_embeddings: bool = False
    architectures: list[str] = []
    dtype: str | None = None
    torch_dtype: str = "bfloat16"
    rope_theta: Annotated[float, Meta(gt=1)] = 10000.0
    rope_scaling: dict[str, Any] = {}
    rope_parameters: dict[str, Any] = {}


def read_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    # Mistral has a window unless its config says null.
    fields = read_json(path, keeps_null=lambda key: key == "sliding_window")
    with _blaming(str(path)):
        config = _interpret(fields)
    source = f"{path}: quantization_config"
    quantization = fields.get("quantization_config") or fields.get("compression_config")
    for name, method in _OLD_QUANTIZATION_FILES.items():
        if not quantization and (folder / name).exists():
            source, quantization = str(folder / name), read_json(folder / name)
            quantization.setdefault("quant_method", method)
    if not quantization:
        return config
    with _blaming(source):
        stored = read_stored(msgspec.convert(quantization, dict[str, Any]))
    return replace(config, stored=stored, packing=stored.packing)


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    try:
        yield
    except (msgspec.ValidationError, ValueError) as error:
        raise StartupError(f"{source}: {error}") from None


def _interpret(fields: dict[str, Any]) -> ModelConfig:
    model_type = str(fields.get("model_type"))
    if model_type not in FAMILIES:
        raise ValueError(
            f"model_type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}"
        )
    family = FAMILIES[model_type]
    saved = msgspec.convert(fields, _Saved)
    rope_fields = _merged_rope(saved.rope_parameters, saved.rope_scaling)
    for option, supported in _FIXED_OPTIONS.items():
        if (value := (fields | rope_fields).get(option, supported)) != supported:
            raise ValueError(f"{option} = {value!r:.80} is not supported; only {supported} is")
    window = fields.get("sliding_window", family.window) if family.windowed else None
    if others := set(saved.layer_types) - {"sliding_attention" if window else "full_attention"}:
        raise ValueError(f"layer_types with {min(others)!r:.80} is not supported")
    heads = saved.num_attention_heads
    kv_heads = saved.num_key_value_heads or heads
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads {kv_heads} does not divide {heads} heads")
    context_len = saved.max_position_embeddings or family.context_len
    rope = _interpret_rope(rope_fields, saved.rope_theta, context_len)
    if rope.rope_type == "yarn":
        context_len = max(context_len, int(rope.original_max_position_embeddings * rope.factor))
    # Some configs with linear scaling state the stretched context, and others the original one.
    stretch = max(rope.factor, 1) if rope.rope_type == "linear" else 1
    return ModelConfig(
        architecture=next(iter(saved.architectures), model_type),
        vocab_size=saved.vocab_size,
        hidden_size=saved.hidden_size,
        mlp_size=saved.intermediate_size,
        layers=saved.num_hidden_layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=saved.head_dim or family.head_dim or saved.hidden_size // heads,
        context_len=context_len,
        longest_context=int(context_len * stretch),
        norm_eps=saved.rms_norm_eps or family.norm_eps,
        rope=rope,
        tied_head=saved.tie_word_embeddings,
        qk_norm=family.qk_norm,
        qkv_bias=family.qkv_bias,
        merged_tensors=family.merged_tensors,
        window=window,
        dtype=saved.dtype or saved.torch_dtype,
    )


def _merged_rope(*sections: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 saves `rope_parameters`, and model cards say to add `rope_scaling`."""
    merged: dict[str, Any] = {}
    for section in sections:
        kind = section.get("rope_type", section.get("type", "default"))
        stated = {key: value for key, value in section.items() if key not in ("type", "rope_type")}
        for key, value in (stated if kind == "default" else stated | {"rope_type": kind}).items():
            if merged.setdefault(key, value) != value:
                raise ValueError(f"rope_parameters and rope_scaling disagree on {key}; keep one")
    return merged


def _interpret_rope(fields: dict[str, Any], theta: float, context_len: int) -> Rope:
    defaults = {
        "rope_type": "default",
        "rope_theta": theta,
        "original_max_position_embeddings": context_len,
    }
    if "long_factor" in fields:  # which Phi-3's configs have also called "su" and "yarn"
        fields = {"rope_type": "longrope"}
    rope = msgspec.convert(defaults | fields, Rope)
    if rope.rope_type not in SCALINGS:
        raise ValueError(
            f"RoPE scaling {rope.rope_type!r} is not supported; these are: {', '.join(SCALINGS)}"
        )
    if rope.rope_type != "default" and not ("factor" in fields and rope.factor > 0):
        raise ValueError(f"RoPE scaling {rope.rope_type!r} needs a factor above 0")
    return rope
