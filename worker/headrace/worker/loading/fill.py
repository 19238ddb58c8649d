"""Fills allocated weights from a checkpoint, in place."""

import logging
from dataclasses import replace

import torch
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.worker.base.device import Device
from headrace.worker.base.packed import Packed, Quantized, round_to_nearest
from headrace.worker.loading.allocate import Departures, allocate
from headrace.worker.loading.checkpoint import FLOATS, Checkpoint, Reader, Span
from headrace.worker.loading.experts import ExpertsFiller
from headrace.worker.loading.fp8_pool import fit_to_fp8_pool
from headrace.worker.loading.interleaving import Interleaving
from headrace.worker.loading.inventory import is_in_decoder, is_optional, stored_tables
from headrace.worker.loading.layouts import StoredMatrix
from headrace.worker.loading.sharding import (
    Part,
    layer_parts,
    names_of,
    one_below_the_other,
    parts,
    stacked_rows,
)
from headrace.worker.model.specs import DeltaNetSpec, LayerSpec, ModelSpec, Names, Product
from headrace.worker.model.weights import (
    DeltaNetWeights,
    DeltaWeights,
    Layer,
    Linear,
    Norm,
    Weights,
)

log = logging.getLogger(__name__)


def as_stored(spec: ModelSpec, checkpoint: Checkpoint) -> ModelSpec:
    """With what only the tensors tell: whether there is a head, and which products are dense.

    One dense part makes its whole product dense. Experts are judged by the first.
    """
    if _lacks_a_head(spec, checkpoint):
        spec = replace(spec, has_head=False, tied_head=True)
    if not spec.stored:
        return spec

    def marked(layer: LayerSpec, stacked: dict[str, list[Part]]) -> LayerSpec:
        def dense(of_experts: bool) -> frozenset[str]:
            return frozenset(
                each.name
                for each in spec.products(layer)
                if each.packing and bool(each.experts) == of_experts
                if any(checkpoint.is_dense(part.module.format(0)) for part in stacked[each.name])
            )

        experts = layer.experts and replace(layer.experts, unquantized=dense(of_experts=True))
        return replace(layer, experts=experts, unquantized=dense(of_experts=False))

    stacks = layer_parts(spec, names_of(spec, checkpoint.modules))
    return replace(spec, layers=tuple(map(marked, spec.layers, stacks)))


def _lacks_a_head(spec: ModelSpec, checkpoint: Checkpoint) -> bool:
    """Only sentence-transformers' folders may. They keep the config of the model that they were."""
    if not (checkpoint.folder / "modules.json").exists():
        return False
    modules = checkpoint.modules
    names = names_of(replace(spec, has_head=False), modules)
    return names.head not in modules and not (names.root and spec.tied_head)


def load_weights(
    checkpoint: Checkpoint, spec: ModelSpec, device: Device, dtype: torch.dtype
) -> Weights:
    filler = Filler(Reader(checkpoint, device), spec)
    weights = allocate(spec, device, dtype, filler.departures())
    filler.fill(weights)
    device.finish_loading()
    return weights


class Filler:
    def __init__(self, reader: Reader, spec: ModelSpec) -> None:
        self._reader, self._checkpoint, self._spec = reader, reader.checkpoint, spec
        self._names = names = names_of(spec, reader.checkpoint.modules)
        self._parts = layer_parts(spec, names)
        self._tables = stored_tables(spec, names, self._checkpoint)

    def departures(self) -> Departures:
        reordered = set()
        if stored := self._spec.stored:
            for index, layer in enumerate(self._spec.layers):
                for product in self._spec.products(layer):
                    first = StoredMatrix(self._reader, stored, *self._parts[index][product.name][0])
                    if product.packing and not product.experts and first.order() is not None:
                        reordered.add((index, product.name))
        if reordered and self._spec.recurrent:  # their gates share a norm that would be permuted
            folder = self._checkpoint.folder
            raise StartupError(f"{folder} is in activation order, which hybrids do not support")
        # As in transformers, a head that was saved and differs wins over the config's tie.
        tables = [f"{module}.weight" for module in self._tables]
        untied = self._spec.tied_head and len(tables) == 2 and not self._checkpoint.equal(*tables)
        return Departures(untied, reordered)

    def fill(self, weights: Weights) -> None:
        spec, names = self._spec, self._names
        self._dense(weights.embedding, *parts(spec, spec.head, self._tables[:1]))
        if weights.head.weight is not weights.embedding:
            self._dense(weights.head.dense, *parts(spec, spec.head, self._tables[-1:]))
        self._norm(weights.final_norm, names.final_norm, names.norm_offset)
        for index, layer in enumerate(weights.layers):
            self._layer(index, layer)
        self._reader.check_finite()
        fit_to_fp8_pool(weights.layers, names, self._reader)
        self._refresh(weights)
        self._check_unread()

    def _refresh(self, weights: Weights) -> None:
        for index, layer in enumerate(weights.layers):
            for name, linear in layer.linears.items():
                if isinstance(linear.weight, Packed) and not linear.weight.refresh():
                    raise StartupError(
                        f"{self._checkpoint.folder}: {self._parts[index][name][0].module} has a "
                        "scale for each row, where the served weights have one for each block"
                    )

    def _layer(self, index: int, layer: Layer) -> None:
        names, stacked = self._names.within(layer.spec), self._parts[index]
        for product in self._spec.products(layer.spec):
            if not product.experts:
                self._linear(layer.linears[product.name], product, stacked[product.name])
            if interleaving := Interleaving.of(product, layer.spec.mixer, names):
                interleaving.sort(layer.linears[product.name])
        if isinstance(layer.spec.mixer, DeltaNetSpec):
            assert isinstance(layer.mixer, DeltaNetWeights)
            self._recurrence(layer.spec.mixer, layer.mixer.heads, names, index)
        if layer.experts:
            ExpertsFiller(self._reader, self._spec, names).fill(layer.spec, layer.experts, stacked)
        for name, norm in layer.norms.items():
            offset = 0 if name == "result_norm" else names.norm_offset
            self._norm(norm, names.modules(index, name)[0], offset)
        for name, vector in layer.vectors.items():
            size, (stored,) = len(vector), names.modules(index, name)
            own = self._share(size) if name == "sinks" else Span.all(size)  # sinks follow heads
            self._reader.fill(vector, stored, (own.whole,), own)
        feeding = [(layer.mixer.norm, layer.mixer.qkv)]
        feeding += [(layer.mlp.norm, layer.mlp.gate_up)] if layer.mlp else []
        for norm, fed in feeding:
            if fed.order is not None:
                norm.weight.copy_(norm.weight[fed.order])

    def _recurrence(self, of: DeltaNetSpec, heads: DeltaWeights, names: Names, index: int) -> None:
        def name(ours: str) -> str:
            return self._checkpoint.name(names.modules(index, ours)[0])

        keys, values = of.key_heads * of.key_dim, of.value_heads * of.value_dim
        spans = one_below_the_other([*map(self._share, (keys, keys, values))])
        conv = self._reader.tensor(name("conv"), (spans[0].whole, 1, of.conv_width), torch.float32)
        heads.conv.copy_(torch.cat([conv[span.of(span.whole), 0] for span in spans]).T)
        own = self._share(of.value_heads)
        self._reader.fill(heads.log_rates, name("log_rates"), (own.whole,), own)
        self._reader.fill(heads.step_bias, name("step_bias"), (own.whole,), own)

    def _share(self, size: int) -> Span:
        return Span(self._spec.rank * size, size, self._spec.ranks * size)

    def _check_unread(self) -> None:
        names, checkpoint = self._names, self._checkpoint
        elsewhere = {  # the experts of other ranks
            part.module.format(expert)
            for layer, products in zip(self._spec.layers, self._parts, strict=True)
            if layer.experts
            for part in products["experts_gate_up"] + products["experts_down"]
            for expert in range(layer.experts.count)
            if expert not in layer.experts.held
        }
        unused = sorted(
            name
            for name in checkpoint.unread
            if not is_optional(name, names) and name.rpartition(".")[0] not in elsewhere
        )
        if stranger := next((name for name in unused if is_in_decoder(name, names)), None):
            raise checkpoint.fault(stranger, "has no place in the model that config.json describes")
        if count := len(unused):
            log.warning("%d tensors outside the decoder are unused, such as %r", count, unused[0])

    def _norm(self, norm: Norm, module: str, offset: float) -> None:
        name, shape = self._checkpoint.name(module), tuple(norm.weight.shape)
        if offset:  # added in float32, so that the sum is rounded once
            norm.weight.copy_(self._reader.tensor(name, shape, torch.float32) + offset)
        else:
            self._reader.fill(norm.weight, name, shape)

    def _linear(self, linear: Linear, product: Product, stacked: list[Part]) -> None:
        """What is stored quantized but not served so, such as a router, is widened."""
        weight, stored = linear.weight, self._spec.stored
        for part, rows in stacked_rows(stacked):
            if isinstance(weight, Packed):
                self._packed(weight, rows, part)
            elif self._checkpoint.is_dense(part.module) if stored else not product.packing:
                self._dense(weight[rows], part)
            else:
                weight[rows] = self._widened(part, is_aligned=product.packing is not None)
            name, shape = f"{part.module}.bias", (part.outputs.whole,)
            if linear.bias is not None:
                self._reader.fill(linear.bias[rows], name, shape, part.outputs)
                if part.inputs.start:  # the ranks' results are summed, so only the first adds it
                    linear.bias.zero_()
            # AutoGPTQ saves a bias of zeros where there is none.
            elif name in self._checkpoint and self._reader.tensor(name, shape, torch.float32).any():
                raise self._checkpoint.fault(name, "has no place in this family of models")

    def _dense(self, target: Tensor, part: Part) -> None:
        self._reader.fill(target, f"{part.module}.weight", part.shape, part.outputs, part.inputs)

    def _widened(self, part: Part, is_aligned: bool) -> Tensor:
        """Unless it is aligned, a rank's share may cut through packed words, so all is read."""
        whole = Part(part.module, *map(Span.all, part.shape))
        matrix = self._quantized(part if is_aligned else whole).dense()
        pairs = zip((part.outputs, part.inputs), matrix.shape, strict=True)
        return matrix[*(slice(size) if size == own.size else own.of(size) for own, size in pairs)]

    def _packed(self, target: Packed, rows: slice, part: Part) -> None:
        matrix = self._quantized(part)
        if matrix.codes.shape[1] > part.inputs.size:
            matrix = matrix.columns(part.inputs.of(part.inputs.whole))
        packed = matrix.packed()
        target.codes[rows], target.scales[:, rows] = packed.codes, packed.scales
        if not rows.start and target.order is not None and packed.order is not None:
            target.order.copy_(packed.order)
        elif not _same_order(target.order, packed.order):
            raise StartupError(
                f"{self._checkpoint.folder}: {part.module} and the matrix that it is merged with "
                "have different activation orders, which only the CPU can serve"
            )

    def _quantized(self, part: Part) -> Quantized:
        """The part, but with all columns if they have an activation order or are rounded here."""
        if self._spec.stored:
            return StoredMatrix(self._reader, self._spec.stored, *part).read()
        assert self._spec.packing
        name, shape = f"{part.module}.weight", part.shape
        # Read in its stored format, so that the device widens it and the host copies half as much.
        dtype = FLOATS.get(self._checkpoint.stored_as(name), torch.float32)
        weight = self._reader.tensor(name, shape, dtype, part.outputs, Span.all(shape[1]))
        return round_to_nearest(weight, self._spec.packing)


def _same_order(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
