"""Brings a checkpoint's tensors to the device, checking each against what is expected of it."""

import logging
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.worker.base.device import Device
from headrace.worker.loading.checkpoint import Checkpoint

log = logging.getLogger(__name__)

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

_PIECE_ELEMENTS = 16 << 20
_EXACT = {torch.int32: ("I32",), torch.int8: ("I8",), torch.float8_e4m3fn: ("F8_E4M3",)}


class Span(NamedTuple):
    """The rows or the columns that a rank takes of a matrix."""

    start: int
    size: int
    whole: int

    @classmethod
    def all(cls, length: int) -> "Span":
        return cls(0, length, length)

    def of(self, length: int) -> slice:
        """The same share of an axis along which they are packed or grouped. One group is shared."""
        if length == 1:
            return slice(0, 1)
        start, stop = (at * length // self.whole for at in (self.start, self.start + self.size))
        return slice(start, stop)


@dataclass(frozen=True)
class Reader:
    checkpoint: Checkpoint
    device: Device
    # By tensor. The answers stay on the device, so that loading never waits for one.
    _finite: list[tuple[str, Tensor]] = field(default_factory=list)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *spans: Span) -> Tensor:
        """`shape` is the stored one. With a span for each axis, only that part is read."""
        sizes = [each.stop - each.start for each in _part(shape, spans)]
        target = torch.empty(sizes or shape, dtype=dtype, device=self.device.torch)
        self.fill(target, name, shape, *spans)
        return target

    def fill(self, target: Tensor, name: str, shape: tuple[int, ...], *spans: Span) -> None:
        checkpoint, allowed = self.checkpoint, _EXACT.get(target.dtype, FLOATS)
        if (found := checkpoint.shape(name)) != shape:
            implied = f"config.json implies {list(shape)}"
            raise checkpoint.fault(name, f"has shape {list(found)}, but {implied}")
        if (stored_as := checkpoint.stored_as(name)) not in allowed:
            raise checkpoint.fault(name, f"is stored as {stored_as}, not {' or '.join(allowed)}")
        rows = max(1, _PIECE_ELEMENTS // math.prod(shape[1:]))
        pieces = checkpoint.pieces(name, rows, _part(shape, spans))
        for part, piece in zip(torch.atleast_1d(target).split(rows), pieces, strict=True):
            self.device.load(part, piece)
        if target.is_floating_point():
            self._finite.append((name, _is_finite(target)))

    def check_finite(self) -> None:
        """Of all that has been read."""
        for name in sorted({name for name, finite in self._finite if not finite}):
            if not all(map(_is_finite, self.checkpoint.pieces(name, rows=1024))):
                raise self.checkpoint.fault(name, "is not finite")
            log.warning("%s overflows this --dtype, so requests that use it will fail", name)


def _is_finite(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float8_e4m3fn:
        return (tensor.view(torch.uint8) & 0x7F).max() != 0x7F
    return torch.stack(tensor.aminmax()).isfinite().all()


def _part(shape: tuple[int, ...], spans: tuple[Span, ...]) -> tuple[slice, ...]:
    return tuple(map(Span.of, spans, shape))
