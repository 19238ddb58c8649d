"""Makes a model's tensors, empty. They keep their addresses when they are filled."""

import logging
from collections.abc import Set
from dataclasses import dataclass, replace

import torch

from headrace.wire.errors import StartupError
from headrace.worker.base.device import Device
from headrace.worker.base.packed import UNIT, Packed
from headrace.worker.model.draft_heads import DraftHeadSpec
from headrace.worker.model.specs import (
    GATES,
    ROUTER,
    AttentionSpec,
    DeltaNetSpec,
    ExpertsSpec,
    LayerSpec,
    ModelSpec,
    Product,
)
from headrace.worker.model.weights import (
    AttentionWeights,
    DeltaNetWeights,
    DeltaWeights,
    ExpertsWeights,
    HeadWeights,
    Layer,
    Linear,
    MlpWeights,
    Norm,
    PostNorm,
    Weights,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Departures:
    """Where a checkpoint's tensors differ from its config. A matrix is a layer and a product."""

    untied: bool = False
    reordered: Set[tuple[int, str]] = frozenset()  # by GPTQ's activation order


def check_weights_fit(spec: ModelSpec, device: Device, dtype: torch.dtype) -> None:
    needed, spare = weight_bytes(spec, device, dtype), device.spare_bytes()
    if needed > spare:
        raise StartupError(
            f"the weights take {needed / 2**30:.1f} GiB, "
            f"but {device.name} has {max(spare, 0) / 2**30:.1f} GiB for the worker"
        )
    form = str(spec.packing or dtype).removeprefix("torch.")
    if spec.packing and not device.keeps_packed:
        form = f"widened {form}"
    log.info("loading %.2f GiB of %s weights onto %s", needed / 2**30, form, device.name)


def weight_bytes(spec: ModelSpec, device: Device, dtype: torch.dtype) -> int:
    spec = spec if device.keeps_packed else replace(spec, packing=None)
    products = [each for layer in spec.layers for each in spec.products(layer)]
    if isinstance(spec, DraftHeadSpec):
        products += spec.small_heads
    else:
        products += [spec.head] * (1 if spec.tied_head else 2)  # the embedding is as large
    return sum(each.weight_bytes(dtype.itemsize) for each in products)


def allocate(
    spec: ModelSpec, device: Device, dtype: torch.dtype, departures: Departures
) -> Weights:
    def empty(*shape: int) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype, device=device.torch)

    def norm(size: int = spec.hidden_size, eps: float = spec.norm_eps) -> Norm:
        return Norm(empty(size), eps)

    def matrix(index: int, product: Product) -> torch.Tensor | Packed:
        packing, inputs, at = product.packing, product.inputs, (index, product.name)
        if packing and inputs % UNIT:
            raise StartupError(
                f"{product.name} has {inputs} columns; {packing} needs a multiple of {UNIT}"
            )
        if not (packing and device.keeps_packed):
            return empty(product.rows, inputs)
        packed = Packed.empty(packing, product.rows, inputs, device.torch)
        return replace(packed, order=empty(inputs).long()) if at in departures.reordered else packed

    def linear(weight: torch.Tensor | Packed, of: Product) -> Linear:
        return Linear(weight, empty(of.rows) if of.bias else None, of.scale, of.glu, of.cap)

    def layer(index: int, of: LayerSpec) -> Layer:
        named = {each.name: linear(matrix(index, each), each) for each in spec.products(of)}
        return Layer(
            of,
            mixer(of.mixer, named),
            MlpWeights(norm(), named["gate_up"], named["down"]) if of.mlp else None,
            experts(of.experts, named) if of.experts else None,
            post_norms(of) if of.post_norms else None,
        )

    def mixer(
        of: AttentionSpec | DeltaNetSpec, named: dict[str, Linear]
    ) -> AttentionWeights | DeltaNetWeights:
        if isinstance(of, DeltaNetSpec):
            by_head = (empty(of.value_heads).float() for _ in range(2))
            conv, of_results = empty(of.conv_width, of.channels), norm(of.value_dim, of.norm_eps)
            delta = DeltaWeights(conv, next(by_head), next(by_head), of_results)
            return DeltaNetWeights(norm(), named["qkv"], named.get(GATES), delta, named["out"])
        dim, eps = of.head_dim, of.qk_norm_eps
        qk_norms = None if eps is None else (norm(dim, eps), norm(dim, eps))
        heads = HeadWeights(qk_norms, empty(of.heads) if of.sinks else None)
        return AttentionWeights(norm(), named["qkv"], heads, named["out"])

    def experts(of: ExpertsSpec, named: dict[str, Linear]) -> ExpertsWeights:
        own_norm, scales = norm(), empty(of.count) if of.expert_scales else None
        router = norm() if of.router_norm else own_norm, named[ROUTER]
        matrices = named["experts_gate_up"], named["experts_down"]
        shared = None
        if of.shared:
            shared = MlpWeights(own_norm, named["shared_gate_up"], named["shared_down"])
        return ExpertsWeights(of, *router, own_norm, *matrices, scales, shared)

    def post_norms(of: LayerSpec) -> tuple[PostNorm, PostNorm]:
        of_updates = (norm(), norm()) if of.mlp and of.experts else ()
        return PostNorm(norm()), PostNorm(
            norm(), of_updates, empty(1) if of.scaled_output else None
        )

    embedding = empty(spec.vocab_size, spec.hidden_size)
    head = embedding if spec.tied_head and not departures.untied else empty(*embedding.shape)
    layers = [layer(index, each) for index, each in enumerate(spec.layers)]
    return Weights(embedding, layers, norm(), linear(head, spec.head))
