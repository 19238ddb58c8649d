"""Gives the memory of the weights and the pools back, and takes it again at the same addresses.

So graphs and TMA descriptors stay valid. What is small stays on the device: the rows' tables, the
kernels' own buffers, the graphs and their activations.
"""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from itertools import accumulate

import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.wire.errors import NoRoom, StartupError
from headrace.worker.backends.plain.memory import host_room
from headrace.worker.base.device import Device
from headrace.worker.base.memory import Region

log = logging.getLogger(__name__)

_ALIGNMENT = 512  # as in PyTorch's allocator
_REGION_BYTES = 256 << 20  # of weights, which are on the device twice while they move there


@dataclass(eq=False)
class _Group:
    """Regions that sleep and wake together."""

    regions: list[Region] = field(default_factory=list)
    is_mapped: bool = True
    on_host: Tensor | None = None  # kept between sleeps, as pinning takes longer than copying

    @property
    def size(self) -> int:
        return sum(len(each.bytes) for each in self.regions)

    def beside_host(self) -> Iterable[tuple[Tensor, Tensor]]:
        assert self.on_host is not None
        on_device = [each.bytes for each in self.regions]
        return zip(on_device, self.on_host.split([*map(len, on_device)]), strict=True)


class Sleeper:
    def __init__(self, device: Device, served: object, drafting: object, ranks: int = 1) -> None:
        """Moves the weights, so nothing may have been captured. No trainer resends `drafting`."""
        self._device, self._memory, self._ranks = device, device.memory, ranks
        self._served, self._drafting, self._pools = _Group(), _Group(), _Group()
        self._cached_bytes: int | None = None  # before the sleep, while it lasts
        of_served = tensors_in(served)
        self._move(of_served.values(), self._served)
        own = (each for key, each in tensors_in(drafting).items() if key not in of_served)
        self._move(own, self._drafting)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """For a pool. It is zeros again after each sleep."""
        if not (size := math.prod(shape) * dtype.itemsize):
            return torch.zeros(shape, dtype=dtype, device=self._device.torch)
        return self._extend(self._pools, size).zero_().view(dtype).view(shape)

    def sleep(self, keep_weights: bool) -> None:
        kept = [self._served, self._drafting] if keep_weights else [self._drafting]
        kept = [each for each in kept if each.is_mapped and each.regions]
        self._make_room_on_host([each for each in kept if each.on_host is None])
        for group in kept:
            for on_device, on_host in group.beside_host():
                on_host.copy_(on_device, non_blocking=True)
        self._device.synchronize()
        if not keep_weights:
            self._served.on_host = None
        if self._cached_bytes is None:
            self._cached_bytes = self._memory.cached_bytes()
        before = self._memory.free_bytes()
        self._unmap([self._served, self._drafting, self._pools])
        self._memory.resize_cache(0)
        log.info("asleep; %.2f GiB more are free", (self._memory.free_bytes() - before) / 2**30)

    def wake(self) -> None:
        """Weights that were not kept are zeros."""
        if self._cached_bytes is not None:
            self._map([self._served, self._drafting, self._pools], self._cached_bytes)
            self._cached_bytes = None
            log.info("awake")

    def wake_for_update(self) -> None:
        """Only the weights, since their sender may still need the rest of the memory."""
        if not self._served.is_mapped:
            self._map([self._served, self._drafting], cached_bytes=0, left_blank=self._served)

    def _map(
        self, groups: list[_Group], cached_bytes: int, left_blank: _Group | None = None
    ) -> None:
        """All or nothing."""
        groups, mapped = [each for each in groups if not each.is_mapped], []
        try:
            for region in (each for group in groups for each in group.regions):
                region.map()
                mapped.append(region)
            self._memory.resize_cache(cached_bytes)
        except MemoryError:
            for region in mapped:
                region.unmap()
            needed = sum(each.size for each in groups)
            needed += max(cached_bytes - self._memory.cached_bytes(), 0)
            raise NoRoom(
                f"the server stays asleep: it needs {needed / 2**30:.2f} GiB of "
                f"{self._device.name}, where {self._memory.free_bytes() / 2**30:.2f} are free. "
                "Free more, as with torch.cuda.empty_cache() in the trainer, and try again"
            ) from None
        for group in groups:
            group.is_mapped = True
            if group.on_host is None or group is left_blank:
                for region in group.regions:
                    region.bytes.zero_()
            else:
                for on_device, on_host in group.beside_host():
                    on_device.copy_(on_host, non_blocking=True)
        self._device.synchronize()

    def _unmap(self, groups: list[_Group]) -> None:
        for group in groups:
            for region in group.regions if group.is_mapped else ():
                region.unmap()
            group.is_mapped = False

    def _make_room_on_host(self, groups: list[_Group]) -> None:
        needed = sum(each.size for each in groups) * self._ranks
        try:
            if groups and needed > (room := host_room()):
                raise RuntimeError(f"{max(room, 0) / 2**30:.2f} are free")
            for each in groups:
                each.on_host = self._device.host_bytes((each.size,))
        except RuntimeError as error:
            raise NoRoom(
                f"the weights need {needed / 2**30:.2f} GiB of the host's memory to sleep in "
                f"({error}); sleep without keeping them, and send them again"
            ) from None

    def _move(self, tensors: Iterable[Tensor], group: _Group) -> None:
        for batch in _batches(tensors):
            *starts, size = accumulate(map(_aligned_bytes, batch), initial=0)
            cells = self._extend(group, size)
            for tensor, start in zip(batch, starts, strict=True):
                moved = cells[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                tensor.data = moved.copy_(tensor)
            self._device.finish_loading()

    def _extend(self, group: _Group, size: int) -> Tensor:
        region = self._memory.reserve(size)
        try:
            region.map()
        except MemoryError:
            raise StartupError(f"{self._device.name} lacks {size / 2**30:.2f} GiB") from None
        group.regions.append(region)
        return region.bytes


def tensors_in(tree: object) -> dict[int, Tensor]:
    """All in nested dataclasses, lists and tuples, each once, by its `id`."""
    if isinstance(tree, Tensor):
        return {id(tree): tree}
    if is_dataclass(tree):
        tree = [getattr(tree, each.name) for each in fields(tree)]
    branches = tree if isinstance(tree, list | tuple) else ()
    return {key: each for branch in branches for key, each in tensors_in(branch).items()}


def _batches(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    batch, size = [], 0
    for tensor in tensors:
        batch.append(tensor)
        size += tensor.nbytes
        if size >= _REGION_BYTES:
            yield batch
            batch, size = [], 0
    if size:
        yield batch


def _aligned_bytes(tensor: Tensor) -> int:
    return ceil_div(tensor.nbytes, _ALIGNMENT) * _ALIGNMENT
