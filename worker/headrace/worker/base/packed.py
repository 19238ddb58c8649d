"""Quantized matrices: their layouts on disk, and the one form that all take in memory."""

import enum
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
BLOCK = 128  # rows and columns that share a scale in block FP8
UNIT = 32  # columns that are packed together; rows and groups are whole units


@dataclass(frozen=True)
class Packing:
    bits: int
    group: int | None = None  # columns that share a scale; None is the whole row
    fp8: bool = False

    def __str__(self) -> str:
        kind = "fp8" if self.fp8 else f"int{self.bits}"
        return f"{kind}-g{self.group}" if self.group else kind

    def groups(self, inputs: int) -> int:
        """The last may be short."""
        return ceil_div(inputs, self.group or inputs)

    def bytes(self, outputs: int, inputs: int) -> int:
        return outputs * (inputs * self.bits // 8 + 4 * self.groups(inputs))


class Layout(enum.Enum):
    AWQ = enum.auto()
    GPTQ = enum.auto()
    GPTQ_V2 = enum.auto()
    PACKED_ROWS = enum.auto()  # compressed-tensors' pack-quantized
    BYTES = enum.auto()  # INT8 or FP8 in `weight`, beside its scales


@dataclass(frozen=True)
class DiskFormat:
    """How a checkpoint holds its quantized matrices."""

    layout: Layout
    packing: Packing
    scale_rows: int = 1  # rows that share a scale


@dataclass(frozen=True)
class Quantized:
    """A matrix with one byte a weight: weight = (code - zero) * scale."""

    packing: Packing
    codes: Tensor  # uint8 [outputs, inputs]; for FP8, the number's own bits
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]; 0 for FP8
    # Column i of `codes` is for input order[i]. None: for input i.
    order: Tensor | None = None

    def rows(self, which: slice) -> "Quantized":
        codes, scales, zeros = self.codes[which], self.scales[which], self.zeros[which]
        return Quantized(self.packing, codes, scales, zeros, self.order)

    def columns(self, which: slice) -> "Quantized":
        """Whole groups, or part of the only one. Their order still counts all the inputs."""
        size = self.packing.group
        groups = slice(which.start // size, which.stop // size) if size else slice(None)
        codes, scales, zeros = self.codes[:, which], self.scales[:, groups], self.zeros[:, groups]
        order = None if self.order is None else self.order[which]
        return Quantized(self.packing, codes, scales, zeros, order)

    def dense(self) -> Tensor:
        """float32, with its columns in the inputs' order."""
        inputs = self.codes.shape[1]
        zeros, scales = (
            each.repeat_interleave(self.packing.group or inputs, dim=1)[:, :inputs]
            for each in (self.zeros, self.scales)
        )
        values = (self.codes.view(FP8) if self.packing.fp8 else self.codes).float()
        weight = values.sub_(zeros).mul_(scales)
        return weight if self.order is None else weight[:, self.order.argsort()]

    def packed(self) -> "Packed":
        words = self.scales.T.contiguous().view(torch.int32)
        if not self.packing.fp8:
            words = words & ~0xFF | self.zeros.T
        codes = _pack(self.codes, self.packing.bits)
        return Packed(self.packing, codes, words.contiguous(), self.order)


@dataclass(frozen=True)
class Packed:
    """What the GPU's kernels read.

    At 8 bits, `codes` is uint8 [outputs, inputs]. Below, it is int32 words whose even columns fill
    the low half from the bottom up, and odd ones the high half: one mask then yields a pair. A unit
    at 3 bits is two words of its low 2 bits, then one of its top bits.
    """

    packing: Packing
    codes: Tensor
    # int32 [groups, outputs]: a float32 scale, whose lowest byte is an integer format's zero.
    scales: Tensor
    order: Tensor | None

    @classmethod
    def empty(cls, packing: Packing, outputs: int, inputs: int, device: torch.device) -> "Packed":
        codes = torch.empty(outputs, inputs * packing.bits // 8, dtype=torch.uint8, device=device)
        scales = codes.new_empty(packing.groups(inputs), outputs, dtype=torch.int32)
        return cls(packing, codes if packing.bits == 8 else codes.view(torch.int32), scales, None)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, words = self.codes.shape
        return outputs, words * self.codes.itemsize * 8 // self.packing.bits

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    @cached_property
    def block_scales(self) -> Tensor | None:
        """Of FP8, if it can be scaled by blocks. They are ones if each row has a single scale."""
        (outputs, inputs), scales = self.shape, self.scales.view(torch.float32)
        if outputs % BLOCK or inputs % BLOCK or self.packing.group not in (None, BLOCK):
            return None
        if self.packing.group is None:
            return scales.new_ones(outputs // BLOCK, inputs // BLOCK)
        least, most = scales.T.unflatten(0, (-1, BLOCK)).aminmax(dim=1)
        return most.contiguous() if torch.equal(least, most) else None


def _pack(codes: Tensor, bits: int) -> Tensor:
    if bits == 8:
        return codes.contiguous()
    if bits == 3:
        planes = _pack(codes & 3, 2).unflatten(1, (-1, 2)), _pack(codes >> 2, 1)[:, :, None]
        return torch.cat(planes, dim=2).flatten(1)
    pairs: Tensor = codes.unflatten(1, (-1, 16 // bits, 2))
    halves = pairs[:, :, 0].short()
    for pair in range(1, 16 // bits):
        halves |= pairs[:, :, pair].short() << pair * bits
    return halves.contiguous().flatten(1).view(torch.int32)
