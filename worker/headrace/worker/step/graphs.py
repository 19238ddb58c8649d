"""CUDA graphs: the batch sizes that get one, and those that have been captured."""

from bisect import bisect_left
from collections.abc import Callable, Hashable
from functools import partial

from headrace.worker.base.batch import Limits
from headrace.worker.base.device import Device, Work


class Graphs:
    """A graph is known by the function that launches its kernels, and that function's arguments."""

    def __init__(self, device: Device, limits: Limits) -> None:
        rows, tokens = limits.max_running, limits.max_batch_tokens
        sizes = [1, 2, 4, 8, 16, *range(32, 256, 32), *range(256, rows, 128)]
        self.row_sizes = [size for size in sizes if size < rows] + [rows]
        self.prefill_sizes = [size for size in device.graphed_prefill_sizes if size <= tokens]
        self._device = device
        self._replays: dict[tuple[Hashable, ...], Work] = {}

    def capture(self, launch: Callable[..., None], *shape: Hashable) -> None:
        self._replays[launch, *shape] = self._device.capture(partial(launch, *shape))

    def has(self, launch: Callable[..., None], *shape: Hashable) -> bool:
        return (launch, *shape) in self._replays

    def run(self, launch: Callable[..., None], *shape: Hashable) -> None:
        """Replays the graph, or launches eagerly if graphs are off or not yet captured."""
        (self._replays.get((launch, *shape)) or partial(launch, *shape))()

    def clear(self) -> None:
        self._replays.clear()


def round_up(count: int, sizes: list[int]) -> int:
    """The smallest size that holds `count`, or `count` itself if none does."""
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else count
