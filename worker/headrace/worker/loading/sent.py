"""A trainer's tensors as a checkpoint: in the file that a stream filled, or in its GPU's memory."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.wire.weights import SharedTensor, SharedTensors, TensorFile
from headrace.worker.loading.checkpoint import FLOATS, Checkpoint, open_shard

_IN_MESSAGES = Path("the update")


def sent_checkpoint(
    source: TensorFile | SharedTensors, borrowed: Mapping[str, Tensor] | None = None
) -> Checkpoint:
    """Until shared tensors' bytes are `borrowed`, only their descriptions are known."""
    if isinstance(source, TensorFile):
        return Checkpoint(_IN_MESSAGES, {_IN_MESSAGES: open_shard(Path(source.path))})
    return Checkpoint(_IN_MESSAGES, {_IN_MESSAGES: _SharedShard(source.tensors, borrowed or {})})


def stored_bytes(tensor: SharedTensor) -> int:
    return math.prod(tensor.shape) * FLOATS[tensor.dtype].itemsize


@dataclass(frozen=True)
class _SharedSlice:
    described: SharedTensor
    raw: Tensor | None

    def get_shape(self) -> tuple[int, ...]:
        return self.described.shape

    def get_dtype(self) -> str:
        return self.described.dtype

    def __getitem__(self, index: Any) -> Tensor:
        assert self.raw is not None
        return self.raw.view(FLOATS[self.get_dtype()]).view(self.get_shape())[index]


class _SharedShard:
    def __init__(self, tensors: list[SharedTensor], borrowed: Mapping[str, Tensor]) -> None:
        counts = Counter(each.name for each in tensors)
        for each in tensors:
            if cause := "comes twice" if counts[each.name] > 1 else _fault(each):
                raise StartupError(f"{_IN_MESSAGES}: {each.name!r:.200} {cause}")
        self._slices = {each.name: _SharedSlice(each, borrowed.get(each.name)) for each in tensors}

    def keys(self) -> Iterable[str]:
        return self._slices

    def get_slice(self, name: str) -> _SharedSlice:
        return self._slices[name]

    def get_tensor(self, name: str) -> Tensor:
        return self._slices[name][...]


def _fault(tensor: SharedTensor) -> str | None:
    if tensor.dtype not in FLOATS:
        return f"is stored as {tensor.dtype!r:.20}, not {' or '.join(FLOATS)}"
    if min((*tensor.shape, tensor.offset)) < 0 or tensor.offset % FLOATS[tensor.dtype].itemsize:
        return "has an impossible shape or offset"
    return None
