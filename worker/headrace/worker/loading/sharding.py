"""A rank's share of a model: of its heads, MLPs, experts and vocabulary, and so of each matrix."""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, repeat
from typing import NamedTuple

from headrace.wire.errors import StartupError
from headrace.worker.base.packed import MXFP4, UNIT
from headrace.worker.loading.checkpoint import Span
from headrace.worker.loading.interleaving import Interleaving
from headrace.worker.model import families
from headrace.worker.model.draft_heads import DraftHeadSpec
from headrace.worker.model.specs import (
    GATES,
    ROUTER,
    DeltaNetSpec,
    Epilogue,
    LayerSpec,
    ModelSpec,
    Names,
    Product,
)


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

    def divides(size: int) -> bool:
        return all(_divides(size, spec, layer) for spec in specs for layer in set(spec.layers))

    if not divides(ranks):
        sizes = ", ".join(
            map(str, filter(divides, range(1, specs[0].attention_kinds[0].heads + 1)))
        )
        models = "this model" if len(specs) == 1 else "both this model and its draft model"
        raise StartupError(f"--tensor-parallel {ranks} does not divide {models}; these do: {sizes}")

    def narrowed(layer: LayerSpec) -> LayerSpec:
        mixer, mlp, experts = layer.mixer, layer.mlp, layer.experts
        if isinstance(mixer, DeltaNetSpec):
            key_heads, value_heads = mixer.key_heads // ranks, mixer.value_heads // ranks
            mixer = replace(mixer, key_heads=key_heads, value_heads=value_heads)
        else:
            kv_heads, copies = max(mixer.kv_heads // ranks, 1), max(ranks // mixer.kv_heads, 1)
            mixer = replace(mixer, heads=mixer.heads // ranks, kv_heads=kv_heads, kv_copies=copies)
        if mlp:
            mlp = replace(mlp, size=mlp.size // ranks)
        if experts:
            held = experts.count // ranks
            shared = experts.shared and replace(experts.shared, size=experts.shared.size // ranks)
            experts = replace(experts, held=range(rank * held, (rank + 1) * held), shared=shared)
        return replace(layer, mixer=mixer, mlp=mlp, experts=experts)

    own = (replace(spec, vocab_size=spec.vocab_size // ranks) for spec in specs)
    return [replace(spec.with_layers(narrowed), rank=rank, ranks=ranks) for spec in own]


def _divides(ranks: int, spec: ModelSpec, layer: LayerSpec) -> bool:
    """Experts are shared out whole. Ranks that outnumber the KV heads each get a copy of one."""
    mixer, rows, columns = layer.mixer, 1, 1
    if spec.packing and spec.packing != MXFP4:
        # No cut may go through a packed word, or through weights that share a scale.
        rows = math.lcm(UNIT, spec.stored.scale_rows if spec.stored else 1)
        columns = math.lcm(rows, spec.packing.group or UNIT)
    experts = layer.experts
    cuts = [  # a size, into how many shares, and what each must be a multiple of
        (spec.vocab_size, ranks, 1),
        (layer.mlp.size if layer.mlp else 0, ranks, columns),
        (experts.count if experts else 0, ranks, 1),
        (experts.shared.size if experts and experts.shared else 0, ranks, columns),
    ]
    if isinstance(mixer, DeltaNetSpec):
        cuts += [
            (mixer.key_heads * mixer.key_dim, ranks, math.lcm(mixer.key_dim, rows)),
            (mixer.value_heads * mixer.value_dim, ranks, columns),
        ]
    else:
        kv_shares = min(ranks, mixer.kv_heads)
        cuts += [
            (mixer.heads * mixer.head_dim, ranks, math.lcm(mixer.head_dim, columns)),
            (mixer.kv_heads * mixer.head_dim, kv_shares, math.lcm(mixer.head_dim, rows)),
            (ranks, kv_shares, 1),
        ]
    return all(shares == 1 or size % (shares * unit) == 0 for size, shares, unit in cuts)


def names_of(spec: ModelSpec, stored: Container[str] = ()) -> Names:
    """Of the family's spellings, the first that matches the most of the `stored` modules."""

    def matches(names: Names) -> int:
        places = ((index, name) for index in range(len(spec.layers)) for name in names.of_layer)
        return sum(module.format(0) in stored for at in places for module in names.modules(*at))

    spellings = families.find(spec.family).tensor_names(spec)
    if isinstance(spec, DraftHeadSpec):
        spellings = [replace(each, root=spec.root, skipped=()) for each in spellings]
    if not spec.has_head:
        spellings = [*spellings, *(replace(each, root="") for each in spellings)]
    return max(spellings, key=matches)


def layer_parts(spec: ModelSpec, names: Names) -> list[dict[str, list[Part]]]:
    """For each layer, by the name of the product that they are stacked into."""

    def of_product(index: int, layer: LayerSpec, each: Product) -> list[Part]:
        mixer, own = layer.mixer, names.within(layer)
        modules = own.modules(index, each.name)
        if interleaving := Interleaving.of(each, mixer, names):
            each = replace(each, stacked=interleaving.stored_sizes)
        if each.name == ROUTER and layer.experts and layer.experts.shared:
            each = replace(each, stacked=(layer.experts.count, 1))
        if each.name != "qkv":
            return parts(spec, each, modules)
        if isinstance(mixer, DeltaNetSpec):
            has_gates = all(other.name != GATES for other in spec.products(layer))
            return parts(spec, each, modules + (own.modules(index, GATES) if has_gates else []))
        if mixer.v_from_k:
            modules[2] = modules[1]
        return parts(spec, each, modules, (1, mixer.kv_copies, mixer.kv_copies))

    return [
        {each.name: of_product(index, layer, each) for each in spec.products(layer)}
        for index, layer in enumerate(spec.layers)
    ]


def stacked_rows(stacked: list[Part]) -> Iterator[tuple[Part, slice]]:
    """Each part, with its rows in the product's matrix."""
    for part, end in zip(stacked, accumulate(each.outputs.size for each in stacked), strict=True):
        yield part, slice(end - part.outputs.size, end)


def parts(
    spec: ModelSpec, product: Product, modules: list[str], copies: Iterable[int] = repeat(1)
) -> list[Part]:
    """As in Megatron, ranks split the inputs of what adds to the residual, and others' outputs.

    `copies` is how many ranks take the same rows of each part. For experts, the parts are one's.
    """
    rank, ranks = (0, 1) if product.experts or product.name == ROUTER else (spec.rank, spec.ranks)

    def own(size: int, copies: int = 1) -> Span:
        return Span(rank // copies * size, size, ranks // copies * size)

    if product.epilogue is Epilogue.ADD:
        return [Part(modules[0], Span.all(product.outputs), own(product.inputs))]
    spans = list(map(own, product.stacked or [product.outputs], copies))
    if (count := 1 + len(spans) - len(modules)) > 1:  # the first module holds so many parts
        spans = [*(fused := one_below_the_other(spans[:count])), *spans[count:]]
        modules = modules[:1] * len(fused) + modules[1:]
    return [Part(*each, Span.all(product.inputs)) for each in zip(modules, spans, strict=True)]


def one_below_the_other(spans: list[Span]) -> list[Span]:
    """A rank's rows of several parts, as rows of the one tensor that holds them all."""
    *starts, whole = accumulate((span.whole for span in spans), initial=0)
    if sum(span.size for span in spans) == whole:
        return [Span.all(whole)]
    return [Span(at + span.start, span.size, whole) for at, span in zip(starts, spans, strict=True)]
