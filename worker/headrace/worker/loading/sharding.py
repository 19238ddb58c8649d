"""A rank's share of a model: of its heads, its MLP and its vocabulary."""

import math
from dataclasses import replace

from headrace.wire.errors import StartupError
from headrace.worker.base.packed import UNIT
from headrace.worker.model.specs import LayerSpec, ModelSpec


def shard(specs: list[ModelSpec], rank: int, ranks: int) -> list[ModelSpec]:
    """Of the served model, and of a draft model if there is one."""
    if ranks == 1:
        return specs
    most = math.gcd(*(_most_ranks(spec, layer) for spec in specs for layer in set(spec.layers)))
    if most % ranks:
        sizes = ", ".join(str(size) for size in range(1, most + 1) if most % size == 0)
        models = "this model" if len(specs) == 1 else "both this model and its draft model"
        raise StartupError(f"--tensor-parallel {ranks} does not divide {models}; these do: {sizes}")

    def narrowed(layer: LayerSpec) -> LayerSpec:
        mixer = layer.mixer
        mixer = replace(mixer, heads=mixer.heads // ranks, kv_heads=mixer.kv_heads // ranks)
        return replace(layer, mixer=mixer, ffn=replace(layer.ffn, size=layer.ffn.size // ranks))

    return [
        replace(
            spec.with_layers(narrowed), rank=rank, ranks=ranks, vocab_size=spec.vocab_size // ranks
        )
        for spec in specs
    ]


def _most_ranks(spec: ModelSpec, layer: LayerSpec) -> int:
    mixer = layer.mixer
    counts = [mixer.kv_heads, spec.vocab_size, layer.ffn.size]
    if spec.packing:  # no cut may go through a packed word, or through weights that share a scale
        rows = math.lcm(UNIT, spec.stored.scale_rows if spec.stored else 1)
        columns = math.lcm(rows, spec.packing.group or UNIT)
        cuts = [(mixer.kv_heads * mixer.head_dim, rows)]
        cuts += [(mixer.heads * mixer.head_dim, columns), (layer.ffn.size, columns)]
        counts += [1 if size % unit else size // unit for size, unit in cuts]
    return math.gcd(*counts)
