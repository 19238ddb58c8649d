"""Builds the decoder's merged matrices from a checkpoint's tensors."""

import logging
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.worker.base.packed import UNIT, Packed, Quantized
from headrace.worker.base.rounding import round_to_nearest
from headrace.worker.loading import names
from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.config import ModelConfig
from headrace.worker.loading.fp8_pool import fit_to_fp8_pool
from headrace.worker.loading.layouts import StoredMatrix
from headrace.worker.loading.names import Part
from headrace.worker.loading.reader import FLOATS, Reader, Span
from headrace.worker.model.seam import Device
from headrace.worker.model.weights import Layer, Linear, Norm, Weights

log = logging.getLogger(__name__)

_UNNEEDED = (
    *(".inv_freq", ".weight_shape"),  # they follow from the config
    ".weight_zero_point",  # of FP8, where it is 0
    # For rounding activations, which are kept in 16 bits or scaled as they come, and FP8 KV.
    *(".input_scale", ".input_zero_point", ".output_scale"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale"),
)


def weight_bytes(config: ModelConfig, device: Device, dtype: torch.dtype) -> int:
    packing = config.packing if device.keeps_packed else None
    layer = 0
    for _, rows, columns in chain(*names.layer_matrices(config, 0).values()):
        outputs, inputs = rows.size, columns.size
        layer += packing.bytes(outputs, inputs) if packing else outputs * inputs * dtype.itemsize
    table = config.vocab_size * config.hidden_size * dtype.itemsize
    return config.layers * layer + table * (1 if config.tied_head else 2)


def load_weights(
    checkpoint: Checkpoint, config: ModelConfig, device: Device, dtype: torch.dtype
) -> Weights:
    loader = _Loader(Reader(checkpoint, device), config, dtype)
    embedding, head = loader.embedding_and_head()
    layers = [loader.layer(index) for index in range(config.layers)]
    final_norm = loader.norm(names.FINAL_NORM, config.hidden_size)
    loader.reader.check_finite()
    if config.fp8_kv:
        fit_to_fp8_pool(layers, config, loader.reader)
    unused = sorted(name for name in checkpoint.unread if not name.endswith(_UNNEEDED))
    if strangers := [name for name in unused if name.startswith(names.MODULES)]:
        raise checkpoint.fault(strangers[0], "has no place in the model that config.json describes")
    if unused:
        log.warning("%d tensors outside the decoder are unused, such as %r", len(unused), unused[0])
    if loader.left_out:
        log.info("%d matrices are stored unquantized, and take general kernels", loader.left_out)
    device.finish_loading()
    return Weights(embedding, layers, final_norm, Linear(head))


@dataclass
class _Loader:
    reader: Reader
    config: ModelConfig
    dtype: torch.dtype
    left_out: int = 0  # by the checkpoint's quantization

    def embedding_and_head(self) -> tuple[Tensor, Tensor]:
        wanted = [names.EMBEDDING, names.HEAD]
        if self.config.tied_head:
            wanted = [name for name in wanted if name in self.reader.checkpoint] or wanted[:1]
        rows, hidden = names.own_span(self.config, self.config.vocab_size), self.config.hidden_size
        tables = [self.read(name, self.dtype, rows, Span.all(hidden)) for name in wanted]
        # As in transformers, a head that was saved and differs wins over the config's tie.
        if self.config.tied_head and (len(tables) == 1 or torch.equal(*tables)):
            return tables[0], tables[0]
        return tables[0], tables[1]

    def layer(self, index: int) -> Layer:
        config = self.config
        linears = {
            field: Linear(self.matrix(each), self.bias(each, config.qkv_bias and field == "qkv"))
            for field, each in names.layer_matrices(config, index).items()
        }
        attention_norm, mlp_norm = (
            self.norm(name, config.hidden_size, linears[feeding].order)
            for name, feeding in zip(names.layer_norms(index), ("qkv", "gate_up"), strict=True)
        )
        qk_norms = None
        if config.qk_norm:
            q_norm, k_norm = names.qk_norms(index)
            qk_norms = self.norm(q_norm, config.head_dim), self.norm(k_norm, config.head_dim)
        return Layer(attention_norm=attention_norm, qk_norms=qk_norms, mlp_norm=mlp_norm, **linears)

    def norm(self, name: str, size: int, order: Tensor | None = None) -> Norm:
        weight = self.reader.tensor(name, (size,), self.dtype)
        return Norm(weight if order is None else weight[order], self.config.norm_eps)

    def bias(self, parts: list[Part], expected: bool) -> Tensor | None:
        biases = [(f"{part.module}.bias", part.outputs) for part in parts]
        if expected:
            return torch.cat([self.read(name, self.dtype, rows) for name, rows in biases])
        # AutoGPTQ saves a bias of zeros where there is none.
        checkpoint = self.reader.checkpoint
        for name, rows in biases:
            if name in checkpoint and self.read(name, self.dtype, rows).any():
                raise checkpoint.fault(name, "has no place in this family of models")
        return None

    def matrix(self, parts: list[Part]) -> Tensor | Packed:
        stored, packing, inputs = self.config.stored, self.config.packing, parts[0].inputs
        modules = [part.module for part in parts]
        if packing is None or (stored and all(map(self.is_dense, modules))):
            self.left_out += bool(stored)
            return self.stack(parts)
        if inputs.size % UNIT:
            raise StartupError(
                f"{modules[0]} has {inputs.size} columns; {packing} needs a multiple of {UNIT}"
            )
        if not self.reader.device.keeps_packed:
            return torch.cat([self.widened(part) for part in parts])
        first, *others = packed = [self.packed(part) for part in parts]
        if not all(_same_order(first.order, other.order) for other in others):
            raise StartupError(
                f"{self.reader.checkpoint.folder}: {' and '.join(modules)} "
                "have different activation orders, which only the CPU can serve"
            )
        codes = torch.cat([part.codes for part in packed])
        return Packed(packing, codes, torch.cat([part.scales for part in packed], 1), first.order)

    def widened(self, part: Part) -> Tensor:
        weight = self.quantized(part).dense().to(self.dtype)
        whole = weight.shape[1] == part.inputs.whole
        return weight[:, part.inputs.of(part.inputs.whole)] if whole else weight

    def packed(self, part: Part) -> Packed:
        matrix = self.quantized(part)
        if matrix.codes.shape[1] > part.inputs.size:
            matrix = matrix.columns(part.inputs.of(part.inputs.whole))
        return matrix.packed()

    def quantized(self, part: Part) -> Quantized:
        """With all its columns, if they have an activation order or are rounded together here."""
        if self.config.stored:
            return StoredMatrix(self.reader, self.config.stored, *part).read()
        assert self.config.packing
        name = f"{part.module}.weight"
        # As it is stored, so that the device widens it and the host copies half as much.
        dtype = FLOATS.get(self.reader.checkpoint.stored_as(name), torch.float32)
        weight = self.read(name, dtype, part.outputs, Span.all(part.inputs.whole))
        return round_to_nearest(weight, self.config.packing)

    def is_dense(self, module: str) -> bool:
        name, checkpoint = f"{module}.weight", self.reader.checkpoint
        return name in checkpoint and checkpoint.stored_as(name) in FLOATS

    def stack(self, parts: list[Part]) -> Tensor:
        """Their weights, one below the other on the device."""
        rows, device = [part.outputs.size for part in parts], self.reader.device.torch
        stacked = torch.empty((sum(rows), parts[0].inputs.size), dtype=self.dtype, device=device)
        for (module, outputs, inputs), target in zip(parts, stacked.split(rows), strict=True):
            shape = outputs.whole, inputs.whole
            self.reader.fill(target, f"{module}.weight", shape, outputs, inputs)
        return stacked

    def read(self, name: str, dtype: torch.dtype, *spans: Span) -> Tensor:
        return self.reader.tensor(name, tuple(span.whole for span in spans), dtype, *spans)


def _same_order(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
