"""A device's memory beside PyTorch's allocator: what can sleep, and what another process lends."""

from contextlib import AbstractContextManager
from typing import Protocol

from torch import Tensor

from headrace.wire.weights import SharedTensors


class Region(Protocol):
    """Addresses that stay, whether or not there is memory behind them."""

    bytes: Tensor  # uint8; it may be touched only while mapped

    def map(self) -> None:
        """Puts memory behind them, with any content, or raises MemoryError."""

    def unmap(self) -> None:
        """No queued work may still use them."""


class Memory(Protocol):
    def reserve(self, size: int) -> Region:
        """Not yet mapped."""

    def free_bytes(self) -> int:
        """What no process holds."""

    def cached_bytes(self) -> int:
        """What PyTorch holds for the temporaries of steps."""

    def resize_cache(self, size: int) -> None:
        """As near to so many `cached_bytes` as PyTorch allows. Raises MemoryError."""

    def borrow(self, shared: SharedTensors) -> AbstractContextManager[dict[str, Tensor]]:
        """Another process's tensors by name, as flat bytes. Raises StartupError."""
