"""For families in which layers with a sliding window alternate with layers of full attention."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec

from headrace.worker.model.families import llama
from headrace.worker.model.specs import ModelSpec

FULL, SLIDING = "full_attention", "sliding_attention"


class _Layers(msgspec.Struct):
    num_hidden_layers: llama.Size
    layer_types: list[str] | None = None


def layer_types(fields: dict[str, Any], period: int, other: str = SLIDING) -> list[str]:
    """Unless the config lists them, the last of each `period` layers has full attention."""
    config = msgspec.convert(fields, _Layers)
    count = config.num_hidden_layers
    types = config.layer_types or [other if (n + 1) % period else FULL for n in range(count)]
    if len(types) != count:
        raise ValueError(f"layer_types has {len(types)} entries for {count} layers")
    return types


def alternating_spec(
    fields: dict[str, Any],
    types: list[str],
    of_layer: Callable[[int], dict[str, Any]] | None = None,
) -> ModelSpec:
    """`of_layer` gives the fields in which a layer differs from the others."""

    def alone(index: int, kind: str) -> ModelSpec:
        own = {"num_hidden_layers": 1, "layer_types": [kind]}
        return llama.model_spec(fields | own | (of_layer(index) if of_layer else {}), kind != FULL)

    specs = [alone(*each) for each in enumerate(types)]
    spec = max(specs, key=lambda each: each.context_len)
    layers = tuple(each.layers[0] for each in specs)
    return replace(spec, layers=layers, longest_context=spec.context_len)
