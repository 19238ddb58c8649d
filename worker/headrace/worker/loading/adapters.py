"""Lays an adapter's factors out as a rank's products are: sharded, stacked and sorted."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.wire.errors import StartupError
from headrace.worker.base.device import Device
from headrace.worker.loading.interleaving import Interleaving
from headrace.worker.loading.peft import Factors, read_factors
from headrace.worker.loading.sharding import Part, layer_parts, names_of, stacked_rows
from headrace.worker.model.adapters import SLAB, Stack, adapted_products
from headrace.worker.model.specs import ModelSpec
from headrace.worker.model.weights import Linear, Weights


def slot_bytes(spec: ModelSpec, rank: int, dtype: torch.dtype) -> int:
    products = [each for layer in spec.layers for each in adapted_products(spec, layer)]
    features = sum((len(each.stacked) or 1) * each.inputs + each.outputs for each in products)
    return features * ceil_div(rank, SLAB) * SLAB * dtype.itemsize


class _Layout(NamedTuple):
    """How a product is made of stored matrices. It never reads the weights, which may sleep."""

    stack: Stack
    parts: list[Part]
    interleaving: Interleaving | None
    order: Tensor | None  # GPTQ's activation order, on the host

    def lay_out(self, factors: dict[str, Factors], folder: Path) -> tuple[Tensor, Tensor]:
        """The slabs of A and of B that these factors use, which may be none."""
        parts, product, dtype = self.parts, self.stack.product, self.stack.a.dtype
        ranks = [len(factors[part.module].a) for part in parts if part.module in factors]
        slabs = ceil_div(max(ranks, default=0), SLAB)
        a = torch.zeros(len(parts), slabs * SLAB, product.inputs, dtype=dtype)
        b = torch.zeros(product.outputs, slabs * SLAB, dtype=dtype)
        source = torch.zeros(product.outputs, dtype=torch.int64)  # each output's stored part
        for index, (part, rows) in enumerate(stacked_rows(parts)):
            source[rows] = index
            if not (own := factors.get(part.module)):
                continue
            (outputs, inputs), rank = part.shape, len(own.a)
            a[index, :rank] = own.a[:, part.inputs.of(inputs) if self.order is None else self.order]
            b[rows, :rank] = own.b[part.outputs.of(outputs)].float() * own.scaling
            if not (a[index].isfinite().all() and b[rows].isfinite().all()):
                form = str(dtype).removeprefix("torch.")
                raise StartupError(f"{folder}: a factor of {part.module} is not finite in {form}")
        if self.interleaving:
            self.interleaving.sort(Linear(b, source))
        # A module that holds several of the product's parts, as in Phi-3, gives each its A.
        a = a[source[self.stack.bounds[:-1].cpu()]]
        a, b = (each.unflatten(1, (slabs, SLAB)).transpose(0, 1) for each in (a, b))
        return a, b


class Adapters:
    """The slots. Their tensors keep their addresses, so graphs outlive every adapter."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, device: Device, slots: int, most_rank: int
    ) -> None:
        self._most_rank, self._device = most_rank, device
        names, dtype = replace(names_of(spec), root=""), weights.embedding.dtype
        self._skipped = names.skipped
        self.stacks: dict[int, Stack] = {}  # by the id of a Linear
        self._layouts: list[_Layout] = []
        for layer, parts in zip(weights.layers, layer_parts(spec, names), strict=True):
            for product in adapted_products(spec, layer.spec):
                linear = layer.linears[product.name]
                stack = Stack.empty(product, slots, most_rank, dtype, device.torch)
                interleaving = Interleaving.of(product, layer.spec.mixer, names.within(layer.spec))
                order = None if linear.order is None else linear.order.to("cpu", copy=True)
                self.stacks[id(linear)] = stack
                self._layouts.append(_Layout(stack, parts[product.name], interleaving, order))

    def fill(self, slot: int, folder: Path) -> None:
        """No request may be using the slot. A refusal leaves it as it was."""
        shapes = {part.module: part.shape for each in self._layouts for part in each.parts}
        factors = read_factors(folder, shapes, self._skipped, self._most_rank)
        laid_out = [(each.stack, *each.lay_out(factors, folder)) for each in self._layouts]
        for stack, a, b in laid_out:
            stack.used[slot] = len(a)
            if len(a):
                self._device.load(stack.a[slot, : len(a)], a)
                self._device.load(stack.b[slot, : len(b)], b)
        self._device.synchronize()
