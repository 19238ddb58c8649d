"""The multimodal wrapper of Qwen3.5 with experts, of which the text model is served."""

from typing import Any

from headrace.worker.model.families import qwen3_5_moe_text
from headrace.worker.model.families._multimodal import text_fields
from headrace.worker.model.specs import ModelSpec

tensor_names = qwen3_5_moe_text.tensor_names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    return qwen3_5_moe_text.model_spec(text_fields(fields))
