"""Which rows and columns of which stored matrices make up a product, on this rank."""

from itertools import accumulate
from typing import NamedTuple

from headrace.worker.loading.reader import Span
from headrace.worker.model import families
from headrace.worker.model.product import Epilogue, Product
from headrace.worker.model.specs import ModelSpec, Names


class Part(NamedTuple):
    module: str
    outputs: Span
    inputs: Span


def names_of(spec: ModelSpec) -> Names:
    return families.find(spec.family).tensor_names(spec)


def layer_parts(spec: ModelSpec, names: Names, layer: int) -> dict[str, list[Part]]:
    """By the name of the product that they are stacked into."""
    return {
        product.name: parts(spec, product, names.modules(layer, product.name))
        for product in spec.products(spec.layers[layer])
    }


def parts(spec: ModelSpec, product: Product, modules: list[str]) -> list[Part]:
    """As in Megatron, ranks split the inputs of what adds to the residual, and others' outputs."""

    def own(size: int) -> Span:
        return Span(spec.rank * size, size, spec.ranks * size)

    if product.epilogue is Epilogue.ADD:
        return [Part(modules[0], Span.all(product.outputs), own(product.inputs))]
    spans = [own(size) for size in product.stacked or [product.outputs]]
    if len(modules) < len(spans):  # they are stored as one matrix
        *starts, whole = accumulate((span.whole for span in spans), initial=0)
        spans = [
            Span(at + span.start, span.size, whole) for at, span in zip(starts, spans, strict=True)
        ]
        spans = spans if spec.ranks > 1 else [Span.all(whole)]
        modules = modules * len(spans)
    return [Part(*each, Span.all(product.inputs)) for each in zip(modules, spans, strict=True)]
