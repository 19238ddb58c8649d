"""How each library lays a quantized matrix out on disk."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.packed import FP8, MANTISSA_BITS, UNIT, DiskFormat, Layout, Quantized
from headrace.worker.loading.checkpoint import Reader, Span

# Where each of 8 neighbouring columns is in AWQ's word.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class StoredMatrix:
    reader: Reader
    stored: DiskFormat
    module: str
    outputs: Span
    inputs: Span

    def read(self) -> Quantized:
        """Activation order scatters a group's columns. All are read, and put side by side again."""
        if (order := self.order()) is None:
            return self._read()
        matrix = replace(self, inputs=Span.all(len(order)))._read()
        return replace(matrix, codes=matrix.codes[:, order], order=order)

    def _read(self) -> Quantized:
        if self.stored.layout is Layout.MXFP4_BLOCKS:
            return self._mxfp4()
        if self._is_by_rows:
            return self._by_rows()
        return self._awq() if self.stored.layout is Layout.AWQ else self._gptq()

    def _mxfp4(self) -> Quantized:
        shape = self.outputs.whole, self._groups
        blocks = self._tensor("blocks", torch.uint8, *shape, UNIT // 2)
        exponents = self._tensor("scales", torch.uint8, *shape)
        scales = (exponents.int() << MANTISSA_BITS).view(torch.float32)
        if scales.isinf().any():
            raise self.reader.checkpoint.fault(self._name("scales"), "is not finite")
        codes = torch.stack([blocks & 0xF, blocks >> 4], dim=-1).flatten(1)
        return Quantized(self.stored.packing, codes, scales, torch.zeros_like(exponents))

    def _awq(self) -> Quantized:
        def fields(kind: str, rows: int) -> Tensor:
            shuffled = _split(self._words(kind, rows, self.outputs.whole), 4)
            return shuffled.view(len(shuffled), -1, 8)[:, :, _AWQ_PLACES].flatten(1).T

        codes, zeros = fields("qweight", self.inputs.whole), fields("qzeros", self._groups)
        scales = self._tensor("scales", torch.float32, self._groups, self.outputs.whole).T
        return Quantized(self.stored.packing, codes, scales, zeros)

    def _gptq(self) -> Quantized:
        bits, outputs = self.stored.packing.bits, self.outputs.whole
        codes = self._tensor("qweight", torch.int32, self.inputs.whole * bits // 32, outputs)
        words = self._words("qzeros", self._groups, self.outputs.whole)
        if self.stored.layout is Layout.GPTQ_V2:
            zeros = _split(words, bits)
        elif bits == 3:
            zeros = (_split(words, bits) + 1) % 8
        else:
            # GPTQModel takes 1 from each zero by one subtraction a word, so a 0 borrows.
            zeros = _split(words + 0xFFFFFFFF // (2**bits - 1), bits)
        scales = self._tensor("scales", torch.float32, self._groups, self.outputs.whole).T
        return Quantized(self.stored.packing, _split(codes.T, bits), scales, zeros.T)

    def _by_rows(self) -> Quantized:
        packing = self.stored.packing
        middle = 0 if packing.fp8 else 1 << packing.bits - 1  # signed integers are shifted up
        if self.stored.layout is Layout.PACKED_ROWS:
            words = self._words("weight_packed", self.outputs.whole, self.inputs.whole)
            codes = _split(words, packing.bits)
        else:
            dtype = FP8 if packing.fp8 else torch.int8
            codes = self._tensor("weight", dtype, self.outputs.whole, self.inputs.whole)
            codes = codes.view(torch.uint8) ^ middle

        # Qwen's name says that it is the inverse of what the weights were multiplied by.
        kind = "weight_scale_inv" if self._has("weight_scale_inv") else "weight_scale"
        shape: tuple[int, ...] = ceil_div(self.outputs.whole, self.stored.scale_rows), self._groups
        if not packing.group and (whole := self._shape(kind)) in [(), (1,), (1, 1)]:
            shape = whole
        scales = self._tensor(kind, torch.float32, *shape)
        kind = "weight_zero_point"
        if packing.fp8 or not self._has(kind):
            zeros = torch.full_like(scales, middle, dtype=torch.uint8)
        elif self._shape(kind) == shape:
            zeros = self._tensor(kind, torch.int8, *shape).view(torch.uint8) + middle
        else:
            words = self._tensor(kind, torch.int32, shape[0] * packing.bits // 32, self._groups)
            zeros = _split(words.T, packing.bits).T
        scales, zeros = (self._for_each_row(each) for each in (scales, zeros))
        return Quantized(packing, codes, scales, zeros)

    def _for_each_row(self, shared: Tensor) -> Tensor:
        if shared.numel() == 1:
            return shared.reshape(1, 1).expand(self.outputs.size, 1)
        return shared.repeat_interleave(self.stored.scale_rows, dim=0)[: self.outputs.size]

    def order(self) -> Tensor | None:
        kind, inputs = "weight_g_idx" if self._is_by_rows else "g_idx", self.inputs.whole
        if self.stored.layout is Layout.AWQ or not self._has(kind):
            return None
        name, groups = self._name(kind), self._column_groups(kind)
        in_order = torch.arange(inputs).to(groups) // (self.stored.packing.group or inputs)
        if (groups == in_order).all():
            return None
        ascending, order = groups.sort(stable=True)
        if not (ascending == in_order).all():
            raise self.reader.checkpoint.fault(name, "does not give each group its size")
        return order

    def _column_groups(self, kind: str) -> Tensor:
        return self.reader.tensor(self._name(kind), (self.inputs.whole,), torch.int32)

    def _words(self, kind: str, rows: int, fields: int) -> Tensor:
        return self._tensor(kind, torch.int32, rows, fields * self.stored.packing.bits // 32)

    def _tensor(self, kind: str, dtype: torch.dtype, *shape: int) -> Tensor:
        """This rank's part of a tensor that is stored in this shape."""
        spans = (self.outputs, self.inputs) if self._is_by_rows else (self.inputs, self.outputs)
        return self.reader.tensor(self._name(kind), shape, dtype, *spans)

    def _name(self, kind: str) -> str:
        return f"{self.module}.{kind}"

    def _has(self, kind: str) -> bool:
        return self._name(kind) in self.reader.checkpoint

    def _shape(self, kind: str) -> tuple[int, ...]:
        return self.reader.checkpoint.shape(self._name(kind))

    @property
    def _is_by_rows(self) -> bool:
        return self.stored.layout in (Layout.PACKED_ROWS, Layout.BYTES, Layout.MXFP4_BLOCKS)

    @property
    def _groups(self) -> int:
        return self.stored.packing.groups(self.inputs.whole)


@dataclass(frozen=True)
class StoredExperts(StoredMatrix):
    """Several experts' whole matrices, read as one in which they lie one below the other."""

    experts: Span

    def read(self) -> Quantized:
        if self.order() is not None:
            cause = "is in activation order, which is not supported for experts"
            kind = "weight_packed" if self._is_by_rows else "qweight"
            raise self.reader.checkpoint.fault(self._name(kind), cause)
        return self._read()

    def _for_each_row(self, shared: Tensor) -> Tensor:
        by_expert, rows = shared.reshape(self.experts.size, -1, shared.shape[1]), self.outputs.size
        sharing = rows if by_expert.shape[1] == 1 else self.stored.scale_rows
        return by_expert.repeat_interleave(sharing, dim=1)[:, :rows].flatten(0, 1)

    def _column_groups(self, kind: str) -> Tensor:
        return self.reader.stack(self.module, kind, (self.inputs.whole,), torch.int32, self.experts)

    def _tensor(self, kind: str, dtype: torch.dtype, *shape: int) -> Tensor:
        stack = self.reader.stack(self.module, kind, shape, dtype, self.experts)
        if len(shape) < 2:  # one scale or zero for each matrix
            return stack.view(-1, 1)
        return stack.flatten(0, 1) if self._is_by_rows else stack.transpose(0, 1).flatten(1)

    def _name(self, kind: str) -> str:
        return self.reader.checkpoint.name(self.module.format(self.experts.start), kind)

    def _shape(self, kind: str) -> tuple[int, ...]:
        return super()._shape(kind)[0 if "{}" in self.module else 1 :]


def gptq_tensors(matrix: Quantized) -> dict[str, Tensor]:
    """No zero may be 0, because GPTQ's readers do not agree on how that is stored."""
    packing, inputs = matrix.packing, matrix.codes.shape[1]
    assert matrix.order is None and packing.group and matrix.zeros.all()
    tensors = {
        "qweight": _join(matrix.codes, packing.bits).T,
        "qzeros": _join(matrix.zeros.T - 1, packing.bits),
        "scales": matrix.scales.T.half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // packing.group,
    }
    return {kind: each.contiguous().cpu() for kind, each in tensors.items()}


def _split(words: Tensor, bits: int) -> Tensor:
    """Each row is a stream of fields, from its lowest bit on. Returns them as uint8."""
    stream = words.contiguous().view(torch.uint8)
    if bits == 8:
        return stream
    eights = stream.unflatten(1, (-1, bits))  # 8 fields fill `bits` bytes
    joined = eights[:, :, 0].int()
    for byte in range(1, bits):
        joined |= eights[:, :, byte].int() << 8 * byte
    fields = [(joined >> bits * field & 2**bits - 1).byte() for field in range(8)]
    return torch.stack(fields, dim=2).flatten(1)


def _join(fields: Tensor, bits: int) -> Tensor:
    """The inverse of `_split`, below 8 bits."""
    eights = fields.unflatten(1, (-1, 8))
    joined = eights[:, :, 0].int()
    for field in range(1, 8):
        joined |= eights[:, :, field].int() << bits * field
    stream = [(joined >> 8 * byte & 0xFF).byte() for byte in range(bits)]
    return torch.stack(stream, dim=2).flatten(1).view(torch.int32)
