"""Fills the matrices of a layer's experts, which checkpoints hold one by one or stacked.

There may be 18,000 small matrices, or a few of gigabytes. Either way, a batch of experts is
converted at once: launches are then few, and temporaries small.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.worker.base.packed import Packed, Quantized, round_to_nearest
from headrace.worker.loading.checkpoint import FLOATS, Reader, Span
from headrace.worker.loading.layouts import StoredExperts
from headrace.worker.loading.sharding import Part
from headrace.worker.model.specs import LayerSpec, ModelSpec, Names, Product
from headrace.worker.model.weights import ExpertsWeights, Linear

_BATCH_ELEMENTS = 32 << 20


@dataclass(frozen=True)
class ArrangedExperts(ExpertsWeights):
    """A backend has laid its two matrices out anew, and no other code can read them."""

    def arrange(self, matrices: Tensor | Packed, product: Product) -> Tensor:
        """Some experts' matrices in that layout, whose first axis is for the experts."""
        raise NotImplementedError

    def follow_shared(self) -> None:
        """The shared expert has new values, so any copy of it needs them too."""
        raise NotImplementedError


@dataclass(frozen=True)
class ExpertsFiller:
    reader: Reader
    model: ModelSpec
    names: Names

    def fill(self, layer: LayerSpec, experts: ExpertsWeights, parts: dict[str, list[Part]]) -> None:
        """The parts are those of one expert, by the product's name. Any shared one is filled."""
        gate_up, down = (each for each in self.model.products(layer) if each.experts)
        interleaved = self.names.interleaved_experts
        self._fill(experts, experts.gate_up, gate_up, parts[gate_up.name], interleaved)
        self._fill(experts, experts.down, down, parts[down.name], interleaved=False)
        if isinstance(experts, ArrangedExperts):
            experts.follow_shared()

    def _fill(
        self,
        experts: ExpertsWeights,
        linear: Linear,
        product: Product,
        parts: list[Part],
        interleaved: bool,
    ) -> None:
        held, weight, (outputs, inputs) = experts.spec.held, linear.weight, parts[0].shape
        at_once = max(1, _BATCH_ELEMENTS // (outputs * inputs))
        for first in range(0, len(held), at_once):
            batch = Span(held[first], min(at_once, len(held) - first), experts.spec.count)
            rows = slice(first * product.outputs, (first + batch.size) * product.outputs)
            if isinstance(experts, ArrangedExperts):
                matrices = _empty(replace(product, experts=batch.size), like=experts.norm.weight)
            else:
                matrices = weight.rows(rows) if isinstance(weight, Packed) else weight[rows]
            bias = None if linear.bias is None else linear.bias[rows]
            for index, part in enumerate(parts):
                for target, source in self._copies(Linear(matrices, bias), part, batch):
                    own = target.unflatten(0, (batch.size, len(parts), outputs))[:, index]
                    own = own.unflatten(1, (2, -1)).transpose(1, 2) if interleaved else own
                    own.copy_(source.reshape(own.shape))
            if isinstance(experts, ArrangedExperts):
                linear.dense[first : first + batch.size] = experts.arrange(matrices, product)

    def _copies(self, linear: Linear, part: Part, batch: Span) -> Iterator[tuple[Tensor, Tensor]]:
        """Each tensor of `linear`, with the batch's values. Their first axis is for the rows."""
        weight, checkpoint = linear.weight, self.reader.checkpoint
        matrices = self._read(part, batch, linear)
        if isinstance(weight, Packed):
            assert isinstance(matrices, Quantized)
            packed = matrices.packed()
            yield from [(weight.codes, packed.codes), (weight.scales.T, packed.scales.T)]
        else:
            yield weight, matrices.dense() if isinstance(matrices, Quantized) else matrices
        name = checkpoint.name(part.module.format(batch.start), "bias")
        if linear.bias is not None or name in checkpoint:
            bias = self.reader.stack(part.module, "bias", part.shape[:1], torch.float32, batch)
            if linear.bias is not None:
                yield linear.bias, bias
            elif bias.any():  # AutoGPTQ saves a bias of zeros where there is none
                raise checkpoint.fault(name, "has no place in this family of models")

    def _read(self, part: Part, batch: Span, linear: Linear) -> Tensor | Quantized:
        checkpoint, stored, packing = self.reader.checkpoint, self.model.stored, self.model.packing
        first = part.module.format(batch.start)
        if stored and (isinstance(linear.weight, Packed) or not checkpoint.is_dense(first)):
            return StoredExperts(self.reader, stored, *part, batch).read()
        stored_dtype = FLOATS.get(checkpoint.stored_as(checkpoint.name(first)), torch.float32)
        dtype = stored_dtype if packing and not stored else linear.dense.dtype
        shape = part.shape[::-1] if self.names.transposed_experts else part.shape
        stack = self.reader.stack(part.module, "weight", shape, dtype, batch)
        rows = (stack.mT if self.names.transposed_experts else stack).flatten(0, 1)
        return round_to_nearest(rows, packing) if packing and not stored else rows


def _empty(product: Product, like: Tensor) -> Tensor | Packed:
    if product.packing:
        return Packed.empty(product.packing, product.rows, product.inputs, like.device)
    return like.new_empty(product.rows, product.inputs)
