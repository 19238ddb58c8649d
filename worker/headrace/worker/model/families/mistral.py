"""Mistral: Llama with a sliding window, unless the config says null."""

from typing import Any

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ModelSpec

tensor_names = llama.tensor_names


def model_spec(fields: dict[str, Any]) -> ModelSpec:
    defaults = {"sliding_window": 4096, "max_position_embeddings": 131072}
    return llama.model_spec(defaults | fields, windowed=True)
