"""Makes a model's tensors, empty. They keep their addresses when they are filled."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, replace

import torch

from headrace.wire.errors import StartupError
from headrace.worker.base.device import Device
from headrace.worker.base.packed import UNIT, Packed
from headrace.worker.model.product import Product
from headrace.worker.model.specs import LayerSpec, ModelSpec
from headrace.worker.model.weights import AttentionWeights, Layer, Linear, MlpWeights, Norm, Weights


@dataclass(frozen=True)
class Departures:
    """Where a checkpoint's tensors differ from its config. A matrix is a layer and a product."""

    untied: bool = False
    unquantized: Set[tuple[int, str]] = frozenset()
    reordered: Set[tuple[int, str]] = frozenset()  # by GPTQ's activation order


def weight_bytes(spec: ModelSpec, device: Device, dtype: torch.dtype) -> int:
    spec = spec if device.keeps_packed else replace(spec, packing=None)
    counts = [
        (each, n) for layer, n in Counter(spec.layers).items() for each in spec.products(layer)
    ]
    counts.append((spec.head, 1 if spec.tied_head else 2))
    return sum(count * product.weight_bytes(dtype.itemsize) for product, count in counts)


def allocate(
    spec: ModelSpec, device: Device, dtype: torch.dtype, departures: Departures
) -> Weights:
    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device.torch)

    def norm(size: int = spec.hidden_size, eps: float = spec.norm_eps) -> Norm:
        return Norm(empty(size), eps)

    def matrix(index: int, product: Product) -> torch.Tensor | Packed:
        packing, inputs, at = product.packing, product.inputs, (index, product.name)
        if at in departures.unquantized:
            packing = None
        if packing and inputs % UNIT:
            raise StartupError(
                f"{product.name} has {inputs} columns; {packing} needs a multiple of {UNIT}"
            )
        if not (packing and device.keeps_packed):
            return empty(product.outputs, inputs)
        packed = Packed.empty(packing, product.outputs, inputs, device.torch)
        return replace(packed, order=empty(inputs).long()) if at in departures.reordered else packed

    def layer(index: int, of: LayerSpec) -> Layer:
        qkv, out, gate_up, down = (
            Linear(matrix(index, each), empty(each.outputs) if each.bias else None, each.scale)
            for each in spec.products(of)
        )
        dim, eps = of.mixer.head_dim, of.mixer.qk_norm_eps
        qk_norms = None if eps is None else (norm(dim, eps), norm(dim, eps))
        return Layer(
            of, AttentionWeights(norm(), qkv, qk_norms, out), MlpWeights(norm(), gate_up, down)
        )

    embedding = empty(spec.vocab_size, spec.hidden_size)
    head = embedding if spec.tied_head and not departures.untied else empty(*embedding.shape)
    layers = [layer(index, each) for index, each in enumerate(spec.layers)]
    return Weights(embedding, layers, norm(), Linear(head, scale=spec.logit_scale))
