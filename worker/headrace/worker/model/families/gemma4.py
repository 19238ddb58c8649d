"""Gemma 4's multimodal wrapper, of which the text model is served."""

from typing import Any

from headrace.worker.model.families import gemma4_text
from headrace.worker.model.families._multimodal import text_fields, wrapped
from headrace.worker.model.specs import ModelSpec, Names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    return gemma4_text.model_spec(text_fields(fields))


def tensor_names(spec: ModelSpec) -> list[Names]:
    return wrapped(gemma4_text.tensor_names(spec))
