"""A folder of safetensors files, mapped into memory, and the reading of its tensors by name."""

import logging
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json
from headrace.worker.base.device import Device
from headrace.worker.base.packed import FP8

log = logging.getLogger(__name__)

FLOATS = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}

_PIECE_ELEMENTS = 16 << 20
_EXACT = {torch.int32: ("I32",), torch.int8: ("I8",), torch.uint8: ("U8",), FP8: ("F8_E4M3",)}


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


class Checkpoint:
    def __init__(self, folder: Path, shards: Mapping[Path, Any] | None = None) -> None:
        """With `shards`, which answer as open safetensors files do, paths only serve messages."""
        self.folder = folder
        self._homes: dict[str, tuple[Path, Any]] = {}
        shards = shards or {path: open_shard(path) for path in _shard_paths(folder)}
        for path, shard in shards.items():
            self._homes |= dict.fromkeys(shard.keys(), (path, shard))
        self.unread = set(self._homes)

    def __iter__(self) -> Iterator[str]:
        return iter(self._homes)

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    @property
    def modules(self) -> set[str]:
        """All that `name` may be asked about."""
        return {*self._homes, *(name.rpartition(".")[0] for name in self._homes)}

    def name(self, module: str, kind: str = "weight") -> str:
        """Of a module's tensor. A bare parameter `x` is its own weight, with `x_bias` beside."""
        bare = module + f"_{kind}".removeprefix("_weight")
        return bare if bare in self else f"{module}.{kind}"

    def is_dense(self, module: str) -> bool:
        return (name := self.name(module)) in self and self.stored_as(name) in FLOATS

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored(name).get_shape())

    def stored_as(self, name: str) -> str:
        """The number format, as safetensors names it."""
        return str(self._stored(name).get_dtype())

    def whole(self, name: str) -> Tensor:
        self.unread.discard(name)
        tensor: Tensor = self._homes[name][1].get_tensor(name)
        return tensor

    def pieces(self, name: str, rows: int, part: tuple[slice, ...] = ()) -> Iterator[Tensor]:
        """The tensor or a part, `rows` rows at a time, so that no whole copy is made."""
        stored, shape = self._stored(name), self.shape(name)
        self.unread.discard(name)
        if not shape:
            yield stored[...].reshape(1)
            return
        wanted, *others = part or [slice(0, shape[0])]
        for start in range(wanted.start, wanted.stop, rows):
            yield stored[slice(start, min(start + rows, wanted.stop)), *others]

    def equal(self, one: str, other: str) -> bool:
        pairs = zip(self.pieces(one, rows=4096), self.pieces(other, rows=4096), strict=True)
        return self.shape(one) == self.shape(other) and all(a.equal(b.to(a)) for a, b in pairs)

    def check(self, name: str, shape: tuple[int, ...], formats: Collection[str]) -> None:
        if (found := self.shape(name)) != shape:
            raise self.fault(
                name, f"has shape {list(found)!r:.200}, but config.json implies {list(shape)}"
            )
        if (stored_as := self.stored_as(name)) not in formats:
            raise self.fault(name, f"is stored as {stored_as}, not {' or '.join(formats)}")

    def fault(self, name: str, what: str) -> StartupError:
        return StartupError(f"{self._homes[name][0]}: {name} {what}")

    def _stored(self, name: str) -> Any:
        if name not in self._homes:
            raise StartupError(f"{self.folder} has no tensor {name}")
        return self._homes[name][1].get_slice(name)


@dataclass(frozen=True)
class Reader:
    """Brings tensors to the device, checking each against what is expected of it."""

    checkpoint: Checkpoint
    device: Device
    # Whether these tensors are finite. The answers stay on the device, so loading waits for none.
    _finite: list[tuple[list[str], torch.dtype, Tensor]] = field(default_factory=list)

    def tensor(self, name: str, shape: tuple[int, ...], dtype: torch.dtype, *spans: Span) -> Tensor:
        """`shape` is the stored one. With a span for each axis, only that part is read."""
        sizes = [each.stop - each.start for each in map(Span.of, spans, shape)]
        target = torch.empty(sizes or shape, dtype=dtype, device=self.device.torch)
        self.fill(target, name, shape, *spans)
        return target

    def stack(
        self, module: str, kind: str, shape: tuple[int, ...], dtype: torch.dtype, experts: Span
    ) -> Tensor:
        """[experts, *shape]. They are stored so, unless `module` has a {} for the expert."""
        if "{}" not in module:
            name = self.checkpoint.name(module, kind)
            return self.tensor(name, (experts.whole, *shape), dtype, experts, *map(Span.all, shape))
        numbers = range(experts.start, experts.start + experts.size)
        names = [self.checkpoint.name(module.format(each), kind) for each in numbers]
        stack = torch.empty((experts.size, *shape), dtype=dtype, device=self.device.torch)
        for target, name in zip(stack, names, strict=True):
            self._copy(target, name, shape)
        self._watch(stack, names)
        return stack

    def fill(self, target: Tensor, name: str, shape: tuple[int, ...], *spans: Span) -> None:
        self._copy(target, name, shape, *spans)
        self._watch(target, [name])

    def _copy(self, target: Tensor, name: str, shape: tuple[int, ...], *spans: Span) -> None:
        checkpoint = self.checkpoint
        checkpoint.check(name, shape, _EXACT.get(target.dtype, FLOATS))
        if not spans and math.prod(shape) <= _PIECE_ELEMENTS:
            # Slicing would take longer than the copy, for each of thousands of experts.
            self.device.load(target, checkpoint.whole(name))
            return
        rows = _rows_at_once(shape)
        pieces = checkpoint.pieces(name, rows, tuple(map(Span.of, spans, shape)))
        for part, piece in zip(torch.atleast_1d(target).split(rows), pieces, strict=True):
            self.device.load(part, piece)

    def _watch(self, target: Tensor, names: list[str]) -> None:
        if target.is_floating_point():
            self._finite.append((names, target.dtype, _is_finite(target)))

    def check_finite(self) -> None:
        """Checks every tensor that has been read."""
        failed = ((names, dtype) for names, dtype, finite in self._finite if not finite)
        suspects = {name: dtype for names, dtype in failed for name in names}
        for name, dtype in sorted(suspects.items()):
            pieces = partial(
                self.checkpoint.pieces, name, _rows_at_once(self.checkpoint.shape(name))
            )
            if not all(map(_is_finite, pieces())):
                raise self.checkpoint.fault(name, "is not finite")
            if not all(_is_finite(piece.to(dtype)) for piece in pieces()):
                log.warning("%s overflows this --dtype, so requests that use it will fail", name)


def _rows_at_once(shape: tuple[int, ...]) -> int:
    return max(1, _PIECE_ELEMENTS // math.prod(shape[1:]))


def _is_finite(tensor: Tensor) -> Tensor:
    if tensor.dtype == FP8:
        return (tensor.view(torch.uint8) & 0x7F).max() != 0x7F
    return torch.stack(tensor.aminmax()).isfinite().all()


def _shard_paths(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single, *_companions(single, index)]
    if not index.exists():
        # AutoGPTQ names its one file after its settings.
        if len(files := list(folder.glob("gptq_model*.safetensors"))) == 1:
            return files
        raise StartupError(
            f"{folder} has neither {single.name} nor {index.name}; pickled weights are never loaded"
        )
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict):
        raise StartupError(f"{index} has no weight_map")
    names = sorted({str(name) for name in weight_map.values()})
    if strays := [name for name in names if Path(name).name != name]:
        raise StartupError(f"{index} names a file outside its folder: {strays[0]!r}")
    return [folder / name for name in names]


def _companions(single: Path, index: Path) -> list[Path]:
    """Quantizers put an MTP head into a second file. An index that lacks the first is stale."""
    with suppress(StartupError, KeyError, AttributeError):
        names = {str(name) for name in read_json(index)["weight_map"].values()}
        if single.name in names:
            files = sorted(single.parent.glob("*.safetensors"))
            return [each for each in files if each.name in names and each != single]
    return []


def open_shard(path: Path) -> Any:
    if not path.exists():
        raise StartupError(f"{path} is missing")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or unreadable: {error}") from None
