"""Fills allocated weights from a checkpoint, in place."""

import logging

import torch
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.worker.base.device import Device
from headrace.worker.base.packed import Packed, Quantized, round_to_nearest
from headrace.worker.loading.allocate import Departures, allocate
from headrace.worker.loading.checkpoint import FLOATS, Checkpoint, Reader, Span
from headrace.worker.loading.experts import ExpertsFiller
from headrace.worker.loading.fp8_pool import fit_to_fp8_pool
from headrace.worker.loading.layouts import StoredMatrix
from headrace.worker.loading.sharding import Part, layer_parts, names_of, parts, stacked_rows
from headrace.worker.model.specs import ModelSpec, Product
from headrace.worker.model.weights import Layer, Linear, Norm, Weights

log = logging.getLogger(__name__)

_UNNEEDED = (
    *(".inv_freq", ".weight_shape"),  # they follow from the config
    ".weight_zero_point",  # of FP8, where it is 0
    # For rounding activations, which are kept in 16 bits or scaled as they come, and FP8 KV.
    *(".input_scale", ".input_zero_point", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)


def load_weights(
    checkpoint: Checkpoint, spec: ModelSpec, device: Device, dtype: torch.dtype
) -> Weights:
    filler = Filler(Reader(checkpoint, device), spec)
    weights = allocate(spec, device, dtype, filler.departures())
    filler.fill(weights)
    return weights


class Filler:
    def __init__(self, reader: Reader, spec: ModelSpec) -> None:
        self._reader, self._checkpoint, self._spec = reader, reader.checkpoint, spec
        self._names = names = names_of(spec, reader.checkpoint.modules)
        self._parts = layer_parts(spec, names)
        self._tables = [names.embedding, names.head]
        if spec.tied_head:  # either may be left out
            stored = [each for each in self._tables if f"{each}.weight" in self._checkpoint]
            self._tables = stored or self._tables[:1]

    def departures(self) -> Departures:
        unquantized, reordered = set(), set()
        if stored := self._spec.stored:
            for index, layer in enumerate(self._spec.layers):
                for product in (each for each in self._spec.products(layer) if each.packing):
                    stacked = self._parts[index][product.name]
                    first = StoredMatrix(self._reader, stored, *stacked[0])
                    if self._are_dense(stacked):
                        unquantized.add((index, product.name))
                    elif not product.experts and first.order() is not None:
                        reordered.add((index, product.name))
        if count := len(unquantized):
            log.info("%d matrices are stored unquantized, and take general kernels", count)
        # As in transformers, a head that was saved and differs wins over the config's tie.
        tables = [f"{module}.weight" for module in self._tables]
        untied = self._spec.tied_head and len(tables) == 2 and not self._checkpoint.equal(*tables)
        return Departures(untied, unquantized, reordered)

    def fill(self, weights: Weights) -> None:
        spec, names = self._spec, self._names
        self._dense(weights.embedding, *parts(spec, spec.head, self._tables[:1]))
        if weights.head.weight is not weights.embedding:
            self._dense(weights.head.dense, *parts(spec, spec.head, [names.head]))
        self._norm(weights.final_norm, names.final_norm)
        for index, layer in enumerate(weights.layers):
            self._layer(index, layer)
        self._reader.check_finite()
        fit_to_fp8_pool(weights.layers, names, self._reader)
        self._check_unread()
        self._reader.device.finish_loading()

    def _layer(self, index: int, layer: Layer) -> None:
        names, stacked = self._names, self._parts[index]
        for product in self._spec.products(layer.spec):
            if not product.experts:
                self._linear(layer.linears[product.name], product, stacked[product.name])
        if layer.experts:
            filler = ExpertsFiller(self._reader, self._spec, names)
            filler.fill(layer.experts, stacked["experts_gate_up"], stacked["experts_down"])
        for name, norm in layer.norms.items():
            self._norm(norm, *names.modules(index, name))
        for name, vector in layer.vectors.items():
            size, (stored,) = len(vector), names.modules(index, name)
            own = Span.all(size)
            if name == "sinks":  # they follow their heads
                own = Span(self._spec.rank * size, size, self._spec.ranks * size)
            self._reader.fill(vector, stored, (own.whole,), own)
        feeding = [(layer.mixer.norm, layer.mixer.qkv)]
        feeding += [(layer.mlp.norm, layer.mlp.gate_up)] if layer.mlp else []
        for norm, fed in feeding:
            if fed.order is not None:
                norm.weight.copy_(norm.weight[fed.order])

    def _check_unread(self) -> None:
        names, checkpoint = self._names, self._checkpoint
        ours = f"{names.embedding}.", f"{names.layers}.", f"{names.final_norm}.", f"{names.head}."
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
            if not (name.endswith(_UNNEEDED) or name.startswith(names.skipped))
            and name.rpartition(".")[0] not in elsewhere
        )
        if stranger := next((name for name in unused if name.startswith(ours)), None):
            raise checkpoint.fault(stranger, "has no place in the model that config.json describes")
        if count := len(unused):
            log.warning("%d tensors outside the decoder are unused, such as %r", count, unused[0])

    def _norm(self, norm: Norm, module: str) -> None:
        name, shape = self._checkpoint.name(module), tuple(norm.weight.shape)
        if offset := self._names.norm_offset:  # added in float32, so that the sum is rounded once
            norm.weight.copy_(self._reader.tensor(name, shape, torch.float32) + offset)
        else:
            self._reader.fill(norm.weight, name, shape)

    def _linear(self, linear: Linear, product: Product, stacked: list[Part]) -> None:
        """What is stored quantized but not served so, such as a router, is widened."""
        weight = linear.weight
        dense = self._are_dense(stacked) if self._spec.stored else not product.packing
        for part, rows in stacked_rows(stacked):
            if isinstance(weight, Packed):
                self._packed(weight, rows, part)
            elif dense:
                self._dense(weight[rows], part)
            else:
                widened, inputs = self._quantized(part).dense(), part.inputs
                is_whole = widened.shape[1] > inputs.size
                weight[rows] = widened[:, inputs.of(inputs.whole)] if is_whole else widened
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

    def _are_dense(self, stacked: list[Part]) -> bool:
        """Experts are judged by the first."""
        return all(self._checkpoint.is_dense(part.module.format(0)) for part in stacked)


def _same_order(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
