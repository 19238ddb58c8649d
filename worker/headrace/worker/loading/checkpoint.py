"""A folder of safetensors files, mapped into memory and read by tensor name."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.wire.json_file import read_json


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._homes: dict[str, tuple[Path, Any]] = {}
        for path in _shard_paths(folder):
            shard = _open(path)
            self._homes |= dict.fromkeys(shard.keys(), (path, shard))
        self.unread = set(self._homes)

    def __contains__(self, name: str) -> bool:
        return name in self._homes

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._stored(name).get_shape())

    def stored_as(self, name: str) -> str:
        """The number format, as safetensors names it."""
        return str(self._stored(name).get_dtype())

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

    def fault(self, name: str, what: str) -> StartupError:
        return StartupError(f"{self._homes[name][0]}: {name} {what}")

    def _stored(self, name: str) -> Any:
        if name not in self._homes:
            raise StartupError(f"{self.folder} has no tensor {name}")
        return self._homes[name][1].get_slice(name)


def _shard_paths(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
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


def _open(path: Path) -> Any:
    if not path.exists():
        raise StartupError(f"{path} is missing")
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is damaged or unreadable: {error}") from None
