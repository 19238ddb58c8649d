"""Qwen3.5's multimodal wrapper, of which the text model is served."""

from typing import Any

from headrace.worker.model.families import qwen3_5_text
from headrace.worker.model.families._multimodal import text_fields
from headrace.worker.model.specs import ModelSpec

tensor_names = qwen3_5_text.tensor_names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    return qwen3_5_text.model_spec(text_fields(fields))
