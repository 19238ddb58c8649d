"""Quantized matrices: rounding to them, their layouts on disk, and their one form in memory."""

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
FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # e2m1, by the three bits below the sign
MANTISSA_BITS = 23  # of float32
_LEAST_SCALE = 2.0**-24  # float16's smallest, for a group of zeros


@dataclass(frozen=True)
class Packing:
    bits: int
    group: int | None = None  # columns that share a scale; None is the whole row
    floating: bool = False  # FP8 (e4m3) at 8 bits, MXFP4 at 4

    def __str__(self) -> str:
        if self == MXFP4:
            return "mxfp4"
        kind = "fp8" if self.fp8 else f"int{self.bits}"
        return f"{kind}-g{self.group}" if self.group else kind

    @property
    def fp8(self) -> bool:
        return self.floating and self.bits == 8

    @property
    def scale_dtype(self) -> torch.dtype:
        return torch.uint8 if self == MXFP4 else torch.int32

    def groups(self, inputs: int) -> int:
        """How many scale groups a row has. The last may be short."""
        return ceil_div(inputs, self.group or inputs)

    def bytes(self, outputs: int, inputs: int) -> int:
        scale_bytes = self.scale_dtype.itemsize * self.groups(inputs)
        return outputs * (inputs * self.bits // 8 + scale_bytes)


MXFP4 = Packing(4, 32, floating=True)  # its scales are powers of two; only experts come in it


class Layout(enum.Enum):
    AWQ = enum.auto()
    GPTQ = enum.auto()
    GPTQ_V2 = enum.auto()
    PACKED_ROWS = enum.auto()  # compressed-tensors' pack-quantized
    BYTES = enum.auto()  # INT8 or FP8 in `weight`, beside its scales
    MXFP4_BLOCKS = enum.auto()  # gpt-oss's `blocks` and `scales`


@dataclass(frozen=True)
class DiskFormat:
    """How a checkpoint holds its quantized matrices."""

    layout: Layout
    packing: Packing
    scale_rows: int = 1  # rows that share a scale
    reordered: bool = False  # its config announces activation order


@dataclass(frozen=True)
class Quantized:
    """A matrix with one byte a weight: weight = (code - zero) * scale."""

    packing: Packing
    codes: Tensor  # uint8 [outputs, inputs]; if floating, the number's own bits
    scales: Tensor  # float32 [outputs, groups]
    zeros: Tensor  # uint8 [outputs, groups]; 0 if floating
    # Column i of `codes` is for input order[i]. None: for input i.
    order: Tensor | None = None

    def rows(self, which: slice) -> "Quantized":
        codes, scales, zeros = self.codes[which], self.scales[which], self.zeros[which]
        return Quantized(self.packing, codes, scales, zeros, self.order)

    def columns(self, which: slice) -> "Quantized":
        """`which` is whole groups, or part of the only one. `order` still counts all the inputs."""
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
        if self.packing == MXFP4:
            sizes = self.scales.new_tensor(FP4_SIZES)
            values = torch.cat([sizes, -sizes])[self.codes.int()]
        else:
            values = (self.codes.view(FP8) if self.packing.fp8 else self.codes).float()
        weight = values.sub_(zeros).mul_(scales)
        return weight if self.order is None else weight[:, self.order.argsort()]

    def packed(self) -> "Packed":
        words = self.scales.T.contiguous().view(torch.int32)
        if self.packing == MXFP4:
            words = (words >> MANTISSA_BITS).byte()
        elif not self.packing.fp8:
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
    # For MXFP4, uint8: only that float32's exponent.
    scales: Tensor
    order: Tensor | None

    @classmethod
    def empty(cls, packing: Packing, outputs: int, inputs: int, device: torch.device) -> "Packed":
        codes = torch.empty(outputs, inputs * packing.bits // 8, dtype=torch.uint8, device=device)
        scales = codes.new_empty(packing.groups(inputs), outputs, dtype=packing.scale_dtype)
        return cls(packing, codes if packing.bits == 8 else codes.view(torch.int32), scales, None)

    @property
    def shape(self) -> tuple[int, int]:
        outputs, words = self.codes.shape
        return outputs, words * self.codes.itemsize * 8 // self.packing.bits

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def rows(self, which: slice) -> "Packed":
        """A view."""
        return Packed(self.packing, self.codes[which], self.scales[:, which], self.order)

    @cached_property
    def block_scales(self) -> Tensor | None:
        """An FP8 matrix's scale for each block, if it has such. Ones if rows have one scale."""
        return self._block_scales()

    def refresh(self) -> bool:
        """After `scales` has changed. False if kernels read blocks that are no longer there."""
        if (in_use := vars(self).get("block_scales")) is None:
            return True
        if (blocks := self._block_scales()) is not None:
            in_use.copy_(blocks)
        return blocks is not None

    def _block_scales(self) -> Tensor | None:
        (outputs, inputs), scales = self.shape, self.scales.view(torch.float32)
        if outputs % BLOCK or inputs % BLOCK or self.packing.group not in (None, BLOCK):
            return None
        if self.packing.group is None:
            return scales.new_ones(outputs // BLOCK, inputs // BLOCK)
        least, most = scales.T.unflatten(0, (-1, BLOCK)).aminmax(dim=1)
        return most.contiguous() if torch.equal(least, most) else None


def to_fp8(values: Tensor) -> Tensor:
    """Saturates, where a bare conversion gives NaN."""
    return values.clamp(-FP8_MAX, FP8_MAX).to(FP8)


def round_to_nearest(weight: Tensor, packing: Packing, reach: Tensor | float = 1.0) -> Quantized:
    """`reach` is the share of each group's range that the codes cover, [outputs, groups, 1]."""
    groups = weight.float().unflatten(1, (packing.groups(weight.shape[1]), -1))
    least, most = (each * reach for each in groups.aminmax(dim=2, keepdim=True))
    if packing.fp8:
        scales = _representable(most.maximum(-least) / FP8_MAX)
        codes, zeros = to_fp8(groups / scales).view(torch.uint8), torch.zeros_like(scales)
    else:
        top, least, most = 2**packing.bits - 1, least.clamp(max=0), most.clamp(min=0)
        # The zero is at least 1, for GPTQ's sake, so one step fewer may be left above it.
        scales = _representable(((most - least) / top).maximum(most / (top - 1)))
        zeros = (-least / scales).round().clamp(1, top)
        codes = (groups / scales).round_().add_(zeros).clamp_(0, top).byte()
    return Quantized(packing, codes.flatten(1), scales[:, :, 0], zeros[:, :, 0].byte())


def _representable(scales: Tensor) -> Tensor:
    """Exact both in float16, as files hold them, and in bfloat16, as the kernels use them."""
    never_less = 1 + 2**-7  # a scale that is rounded down would not reach the extremes
    return (scales * never_less).clamp(min=_LEAST_SCALE).half().bfloat16().float()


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
