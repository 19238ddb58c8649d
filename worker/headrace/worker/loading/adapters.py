"""Lays an adapter's factors out as a rank's products are: sharded, stacked and sorted."""

from dataclasses import replace
from pathlib import Path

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


class Adapters:
    """The slots. Their tensors keep their addresses, so graphs outlive every adapter."""

    def __init__(
        self, spec: ModelSpec, weights: Weights, device: Device, slots: int, most_rank: int
    ) -> None:
        self._most_rank, self._device = most_rank, device
        names, dtype = replace(names_of(spec), root=""), weights.embedding.dtype
        self._skipped = names.skipped
        self.stacks: dict[int, Stack] = {}  # by the id of a Linear
        self._sources: list[tuple[Linear, list[Part], Interleaving | None]] = []
        for layer, parts in zip(weights.layers, layer_parts(spec, names), strict=True):
            for product in adapted_products(spec, layer.spec):
                linear = layer.linears[product.name]
                interleaving = Interleaving.of(product, layer.spec.mixer, names.within(layer.spec))
                self._sources.append((linear, parts[product.name], interleaving))
                stack = Stack.empty(product, slots, most_rank, dtype, device.torch)
                self.stacks[id(linear)] = stack

    def fill(self, slot: int, folder: Path) -> None:
        """No request may be using the slot. A refusal leaves it as it was."""
        shapes = {part.module: part.shape for _, parts, _ in self._sources for part in parts}
        factors = read_factors(folder, shapes, self._skipped, self._most_rank)
        laid_out = {
            id(linear): self._lay_out(folder, factors, linear, parts, interleaving)
            for linear, parts, interleaving in self._sources
            if any(part.module in factors for part in parts)
        }
        for key, stack in self.stacks.items():
            slabs = len(laid_out[key][0]) if key in laid_out else 0
            stack.used[slot] = slabs
            for target, source in zip((stack.a, stack.b), laid_out.get(key, ()), strict=False):
                self._device.load(target[slot, :slabs], source)
        self._device.synchronize()

    def _lay_out(
        self,
        folder: Path,
        factors: dict[str, Factors],
        linear: Linear,
        parts: list[Part],
        interleaving: Interleaving | None,
    ) -> tuple[Tensor, Tensor]:
        stack = self.stacks[id(linear)]
        product, dtype = stack.product, stack.a.dtype
        rank = max(len(factors[part.module].a) for part in parts if part.module in factors)
        slabs = ceil_div(rank, SLAB)
        a = torch.zeros(len(parts), slabs * SLAB, product.inputs, dtype=dtype)
        b = torch.zeros(product.outputs, slabs * SLAB, dtype=dtype)
        source = torch.zeros(product.outputs, dtype=torch.int64)  # each output's stored part
        for index, (part, rows) in enumerate(stacked_rows(parts)):
            source[rows] = index
            if not (own := factors.get(part.module)):
                continue
            (outputs, inputs), order, rank = part.shape, linear.order, len(own.a)
            a[index, :rank] = own.a[:, part.inputs.of(inputs) if order is None else order.cpu()]
            b[rows, :rank] = own.b[part.outputs.of(outputs)].float() * own.scaling
            if not (a[index].isfinite().all() and b[rows].isfinite().all()):
                form = str(dtype).removeprefix("torch.")
                raise StartupError(f"{folder}: a factor of {part.module} is not finite in {form}")
        if interleaving:
            interleaving.sort(Linear(b, source))
        # A module that holds several of the product's parts, as in Phi-3, gives each its A.
        a = a[source[stack.bounds[:-1].cpu()]]
        a, b = (each.unflatten(1, (slabs, SLAB)).transpose(0, 1) for each in (a, b))
        return a, b
