"""A rank's share of a model: of its heads, MLPs and vocabulary, and so of each stored matrix."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from headrace.wire.errors import StartupError
from headrace.worker.base.packed import UNIT
from headrace.worker.loading.checkpoint import Span
from headrace.worker.model import families
from headrace.worker.model.specs import Epilogue, LayerSpec, ModelSpec, Names, Product


class Part(NamedTuple):
    """What a rank takes of one stored matrix. A product stacks its parts' rows."""

    module: str
    outputs: Span
    inputs: Span

    @property
    def shape(self) -> tuple[int, int]:
        return self.outputs.whole, self.inputs.whole


def shard(specs: list[ModelSpec], rank: int, ranks: int) -> list[ModelSpec]:
    """The rank's specs of the served model, and of a draft model if there is one."""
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
        return replace(layer, mixer=mixer, mlp=replace(layer.mlp, size=layer.mlp.size // ranks))

    own = (replace(spec, vocab_size=spec.vocab_size // ranks) for spec in specs)
    return [replace(spec.with_layers(narrowed), rank=rank, ranks=ranks) for spec in own]


def _most_ranks(spec: ModelSpec, layer: LayerSpec) -> int:
    mixer = layer.mixer
    counts = [mixer.kv_heads, spec.vocab_size, layer.mlp.size]
    if spec.packing:  # no cut may go through a packed word, or through weights that share a scale
        rows = math.lcm(UNIT, spec.stored.scale_rows if spec.stored else 1)
        columns = math.lcm(rows, spec.packing.group or UNIT)
        cuts = [(mixer.kv_heads * mixer.head_dim, rows)]
        cuts += [(mixer.heads * mixer.head_dim, columns), (layer.mlp.size, columns)]
        counts += [1 if size % unit else size // unit for size, unit in cuts]
    return math.gcd(*counts)


def names_of(spec: ModelSpec) -> Names:
    return families.find(spec.family).tensor_names(spec)


def layer_parts(spec: ModelSpec) -> list[dict[str, list[Part]]]:
    """For each layer, by the name of the product that they are stacked into."""
    modules = names_of(spec).modules
    return [
        {each.name: parts(spec, each, modules(index, each.name)) for each in spec.products(layer)}
        for index, layer in enumerate(spec.layers)
    ]


def stacked_rows(stacked: list[Part]) -> Iterator[tuple[Part, slice]]:
    """Each part, with its rows in the product's matrix."""
    for part, end in zip(stacked, accumulate(each.outputs.size for each in stacked), strict=True):
        yield part, slice(end - part.outputs.size, end)


def parts(spec: ModelSpec, product: Product, modules: list[str]) -> list[Part]:
    """As in Megatron, ranks split the inputs of what adds to the residual, and others' outputs."""

    def own(size: int) -> Span:
        return Span(spec.rank * size, size, spec.ranks * size)

    if product.epilogue is Epilogue.ADD:
        return [Part(modules[0], Span.all(product.outputs), own(product.inputs))]
    spans = [own(size) for size in product.stacked or [product.outputs]]
    if len(modules) < len(spans):  # they are stored as one matrix
        *starts, whole = accumulate((span.whole for span in spans), initial=0)
        spans = [Span(at + s.start, s.size, whole) for at, s in zip(starts, spans, strict=True)]
        spans = spans if spec.ranks > 1 else [Span.all(whole)]
        modules = modules * len(spans)
    return [Part(*each, Span.all(product.inputs)) for each in zip(modules, spans, strict=True)]
