"""The specs of draft heads: MTP's follows from its model, and DFlash's from its own config.json."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headrace.wire.drafts import MAX_DRAFTS
from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.worker.loading.sharding import names_of
from headrace.worker.model.draft_heads import DraftHeadSpec
from headrace.worker.model.families.llama import require
from headrace.worker.model.specs import AttentionSpec, LayerSpec, ModelSpec

MTP_ROOT = "mtp"
_MTP_DRAFTS = 3
_MOST_PADDING = 0.01  # of a vocabulary, which fine-tuning may cut off or add to

_Index = Annotated[int, Meta(ge=0)]
# These change what a head computes, and leave no tensor that would give them away.
_FIXED_OPTIONS = {
    "model_type": "qwen3",
    "is_neox_style": True,
    "sample_from_anchor": False,
    "use_aux_hidden_state": True,
    "use_swa": False,
    "add_swa_attention_sink_bias": False,
    "attention_sink_bias": False,
    "attention_value_scale": 1.0,
    "logit_scale": 1.0,
}


class _DFlash(Struct, kw_only=True):
    """The top of config.json, with `dflash_config` laid over it."""

    target_layer_ids: Annotated[tuple[_Index, ...], Meta(min_length=1)]
    mask_token_id: _Index
    block_size: Annotated[int, Meta(ge=2)]
    num_target_layers: int | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    layer_types: list[str] = []


def mtp_spec(model: ModelSpec) -> DraftHeadSpec:
    """One layer, with the model's attention and the ffn of its first layer."""
    if f"{MTP_ROOT}." not in names_of(model).skipped:
        raise StartupError(
            f"model_type {model.family!r} has no MTP head that is supported; "
            "those of Qwen3.5 and later, and of Qwen3-Next, are"
        )
    layer = replace(model.layers[0], mixer=model.attention_kinds[0])
    return DraftHeadSpec(
        **vars(replace(model, layers=(layer,), tied_head=True)),
        root=MTP_ROOT,
        fc_states=2,
        fc_norms=("pre_fc_norm_embedding", "pre_fc_norm_hidden"),
        drafts=_MTP_DRAFTS,
    )


def dflash_spec(folder: Path, own: ModelSpec, model: ModelSpec) -> DraftHeadSpec:
    """`own` is the head's folder, read as if it were a model."""
    try:
        config = _read_dflash(folder)
        _check_fit(config, own, model)
        layers = tuple(_with_mask(config, *each) for each in enumerate(own.layers))
    except (msgspec.ValidationError, ValueError) as error:
        raise StartupError(f"{folder / 'config.json'}: {error}") from None
    shared = ("vocab_size", "embedding_scale", "logit_scale", "logit_cap")
    own = replace(own, layers=layers, tied_head=True, **{n: getattr(model, n) for n in shared})
    return DraftHeadSpec(
        **vars(own),
        root="",
        fc_states=len(config.target_layer_ids),
        fc_norms=("hidden_norm",),
        drafts=min(config.block_size - 1, MAX_DRAFTS),
        taps=config.target_layer_ids,
        mask_token=config.mask_token_id,
    )


def _read_dflash(folder: Path) -> _DFlash:
    fields = read_json(folder / "config.json")
    nested = msgspec.convert(fields.get("dflash_config", {}), dict[str, Any])
    if unknown := nested.keys() - {*_FIXED_OPTIONS, *_DFlash.__struct_fields__}:
        raise ValueError(f"dflash_config with {min(unknown)!r:.80} is not supported")
    if (folder / "mask_embedding.pt").exists():
        raise ValueError("the head has a mask_embedding.pt, and pickled weights are never loaded")
    for each in (fields, nested):
        require(each, _FIXED_OPTIONS)
    return msgspec.convert(fields | nested, _DFlash)


def _check_fit(config: _DFlash, own: ModelSpec, model: ModelSpec) -> None:
    layers, deepest = len(model.layers), max(config.target_layer_ids)
    for name, theirs, ours in [
        ("hidden_size", own.hidden_size, model.hidden_size),
        ("num_target_layers", config.num_target_layers or layers, layers),
    ]:
        if theirs != ours:
            raise ValueError(f"the head is for another model: its {name} is {theirs}, not {ours}")
    if not math.isclose(own.vocab_size, model.vocab_size, rel_tol=_MOST_PADDING):
        raise ValueError(
            "the head is for another model: "
            f"its vocab_size is {own.vocab_size}, not {model.vocab_size}"
        )
    # Engines disagree on whether the last layer's output includes the final norm.
    if deepest >= layers - 1:
        raise ValueError(
            f"target_layer_ids has {deepest}; only the model's layers 0 to {layers - 2} can be read"
        )
    if len(set(config.target_layer_ids)) < len(config.target_layer_ids):
        raise ValueError("target_layer_ids that name a layer twice are not supported")
    if config.mask_token_id >= model.vocab_size:
        raise ValueError(
            f"mask_token_id {config.mask_token_id} is beyond the model's {model.vocab_size} tokens"
        )
    if own.stored and own.stored.reordered:
        raise ValueError("activation order (desc_act, actorder) is not supported for draft heads")


def _with_mask(config: _DFlash, index: int, layer: LayerSpec) -> LayerSpec:
    """Unless the config says otherwise, only the layers with a sliding window are causal."""
    assert isinstance(layer.mixer, AttentionSpec)
    slides = config.layer_types[index : index + 1] == ["sliding_attention"]
    causal = next(each for each in (config.is_causal, config.causal, slides) if each is not None)
    if layer.mixer.window and not causal:
        raise ValueError("a sliding_window without a causal mask is not supported")
    return replace(layer, mixer=replace(layer.mixer, causal=causal))
