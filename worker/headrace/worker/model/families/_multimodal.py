"""For families that wrap a text model with encoders of images and sound, which are not served."""

from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.specs import Names

_OF_THE_WHOLE = ("model_type", "architectures", "dtype", "torch_dtype", "tie_word_embeddings")
# Where transformers has kept the decoder and the head, from its newest layout to its oldest.
_HOMES = [
    ("model.language_model", "lm_head"),
    ("language_model", "language_model.lm_head"),
    ("language_model.model", "language_model.lm_head"),
]
_ENCODERS = (
    *("vision_tower", "visual", "audio_tower"),
    *("multi_modal_projector", "embed_vision", "embed_audio"),
)


class _Wrapper(msgspec.Struct):
    text_config: dict[str, Any] = {}


def text_fields(fields: dict[str, Any]) -> dict[str, Any]:
    outer = {key: fields[key] for key in _OF_THE_WHOLE if key in fields}
    return msgspec.convert(fields, _Wrapper).text_config | outer


def wrapped(spellings: list[Names]) -> list[Names]:
    skipped = tuple(f"{root}{encoder}." for root in ("", "model.") for encoder in _ENCODERS)
    return [
        replace(names, root=root, head=head, skipped=skipped + names.skipped)
        for root, head in _HOMES
        for names in spellings
    ]
