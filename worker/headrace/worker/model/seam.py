"""What the model and the runner need from a backend."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from headrace.wire.plan import Transfer
from headrace.worker.base.batch import Batch
from headrace.worker.model.weights import Linear, Norm

Launch = Callable[[], None]


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The settings that size static buffers, with every default decided."""

    max_model_len: int
    max_running: int
    max_batch_tokens: int
    block_size: int

    @property
    def blocks_per_row(self) -> int:
        return -(-self.max_model_len // self.block_size)


class Device(Protocol):
    """Memory, ordering and replay. In a step, only a timer's `stop` result waits."""

    name: str
    uuid: str
    default_running: int
    default_batch_tokens: int
    graphed_prefill_sizes: tuple[int, ...]
    keeps_packed: bool  # else quantized weights are widened as they load

    def load(self, target: Tensor, source: Tensor) -> None:
        """Copies a piece of a checkpoint."""

    def finish_loading(self) -> None:
        """Waits for the copies, and gives back the memory that converting them took."""

    def upload(self, target: Tensor, array: NDArray[Any]) -> None:
        """Overwrites the start of a flat int32 tensor."""

    def tensor(self, array: NDArray[Any]) -> Tensor: ...

    def download(self, tensor: Tensor) -> Tensor:
        """A host copy, which may be read once the work queued so far is done."""

    def capture(self, launch: Launch) -> Launch:
        """Something that repeats `launch` on the same buffers."""

    def span(self, name: str) -> AbstractContextManager[Any]:
        """Names the launches inside it, for a profiler."""

    def host_bytes(self, shape: tuple[int, ...]) -> Tensor:
        """Host memory that the device can copy to and from by itself."""

    def transfer(self, transfers: list[Transfer], blocks: Tensor, slots: Tensor) -> None:
        """In order. Both are [count, layers, bytes]; `slots` is the host's, and contiguous."""

    def mark(self) -> "Mark":
        """The end of the work queued so far."""

    def aside(self) -> AbstractContextManager[Any]:
        """Work queued inside it is in order with other such work, and runs beside the rest."""

    def start_timer(self) -> "Timer": ...

    def synchronize(self) -> None: ...

    def spare_bytes(self) -> int:
        """Memory that the worker may still take."""

    def default_pool_bytes(self, bytes_per_row: int) -> int: ...

    @property
    def torch(self) -> torch.device: ...


class Mark(Protocol):
    def wait(self) -> None:
        """Holds back the work that is queued from now on, but not the caller."""

    def query(self) -> bool:
        """Whether the device has passed it."""


class Timer(Protocol):
    def stop(self) -> Callable[[], float]:
        """Returns a function that waits for the work queued so far, and gives its seconds."""


class Ops(Protocol):
    """The decoder's steps, cut where kernels fuse. Activations are [tokens, features]."""

    def embed(self, embedding: Tensor, table: Tensor, places: Tensor, out: Tensor) -> None:
        """Looks up the token at each place of the token table."""

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear) -> Tensor: ...

    def norm_swiglu(self, x: Tensor, norm: Norm, gate_up: Linear) -> Tensor: ...

    def linear_add(self, x: Tensor, linear: Linear, residual: Tensor) -> None: ...

    def mlp_add(
        self, x: Tensor, norm: Norm, gate_up: Linear, down: Linear, residual: Tensor
    ) -> None:
        """`residual` may be `x`."""

    def logits(self, x: Tensor, norm: Norm, head: Linear) -> Tensor:
        """In float32."""

    def draw(
        self, logits: Tensor, draws: Tensor, filtered: bool, table: Tensor, out: Tensor
    ) -> None:
        """See `sampling.draws.draw_tokens`."""


class Attention(Protocol):
    # Reading a prefix once must save so many tokens to pay. None: prefixes are never shared.
    least_shared_saving: int | None
    # It takes a speculative batch's positions from `places`. Otherwise there may be no slack.
    follows_places: bool
    # It multiplies slots past a history's end by 0, so a NaN left there would spread.
    reads_unwritten_slots: bool

    def prepare(self, batch: Batch) -> None:
        """Once a step, outside the graph."""

    def attend(
        self, qkv: Tensor, qk_norms: tuple[Norm, Norm] | None, places: Tensor, kv: Tensor
    ) -> Tensor:
        """Norms and rotates Q and K, stores K and V, and attends. May overwrite `qkv`.

        `kv` is one layer's pool: [blocks, 2, kv_heads, block_size, head_dim].
        """


@dataclass(frozen=True)
class Backend:
    ops: Ops
    attention: Attention
    description: str  # which kernels run, for the start-up log
