"""A draft model's checkpoint, with its vocabulary padded as the served model's is."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from torch.nn import functional as F

from headrace.worker.loading.checkpoint import Checkpoint
from headrace.worker.loading.sharding import names_of
from headrace.worker.model.specs import ModelSpec


class Repadded(Checkpoint):
    """Its embedding and head are cut to the spec's `vocab_size`, or filled up with zeros."""

    def __init__(self, folder: Path, spec: ModelSpec) -> None:
        super().__init__(folder)
        names, self._vocab_size = names_of(spec, self.modules), spec.vocab_size
        self._tables = {self.name(names.embedding), self.name(names.head)}

    def shape(self, name: str) -> tuple[int, ...]:
        shape = super().shape(name)
        return (self._vocab_size, *shape[1:]) if name in self._tables else shape

    def whole(self, name: str) -> Tensor:
        tensor = super().whole(name)
        if name not in self._tables or len(tensor) == self._vocab_size:
            return tensor
        return F.pad(tensor, (0, 0, 0, self._vocab_size - len(tensor)))

    def pieces(self, name: str, rows: int, part: tuple[slice, ...] = ()) -> Iterator[Tensor]:
        if self.shape(name) == super().shape(name):
            return super().pieces(name, rows, part)
        tensor = self.whole(name)[part].contiguous()
        return (tensor[start : start + rows] for start in range(0, len(tensor), rows))
