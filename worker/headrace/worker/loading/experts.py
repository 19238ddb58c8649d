"""Fills the matrices of a layer's experts, which checkpoints hold one by one or stacked.

There may be 18,000 small matrices, or a few of gigabytes. Either way, a batch of experts is
converted at once: launches are then few, and temporaries small.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from headrace.worker.base.packed import Packed, Quantized, round_to_nearest
from headrace.worker.loading.checkpoint import FLOATS, Reader, Span
from headrace.worker.loading.layouts import StoredExperts
from headrace.worker.loading.sharding import Part
from headrace.worker.model.specs import ExpertsSpec, ModelSpec, Names
from headrace.worker.model.weights import ExpertsWeights, Linear

_BATCH_ELEMENTS = 32 << 20


@dataclass(frozen=True)
class ExpertsFiller:
    reader: Reader
    model: ModelSpec
    names: Names

    def fill(self, experts: ExpertsWeights, gate_up: list[Part], down: list[Part]) -> None:
        """The parts are those of one expert."""
        self._fill(experts.spec, experts.gate_up, gate_up, self.names.interleaved_experts)
        self._fill(experts.spec, experts.down, down, interleaved=False)

    def _fill(self, of: ExpertsSpec, linear: Linear, parts: list[Part], interleaved: bool) -> None:
        held, (outputs, inputs) = of.held, parts[0].shape
        at_once = max(1, _BATCH_ELEMENTS // (outputs * inputs))
        for first in range(0, len(held), at_once):
            batch = Span(held[first], min(at_once, len(held) - first), of.count)
            for index, part in enumerate(parts):
                for target, source in self._copies(linear, part, batch):
                    by_part = target.unflatten(0, (len(held), len(parts), outputs))
                    own = by_part[first : first + batch.size, index]
                    own = own.unflatten(1, (2, -1)).transpose(1, 2) if interleaved else own
                    own.copy_(source.reshape(own.shape))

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
