"""LoRA adapters as kernels read them. A product of weights W becomes W x + B A x."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from headrace.wire.adapters import NO_ADAPTER
from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.batch import Ints
from headrace.worker.base.device import Device
from headrace.worker.model.specs import LayerSpec, ModelSpec, Product
from headrace.worker.model.weights import Linear, Norm

SLAB = 16  # ranks are kept in slabs of this many, so that a small adapter costs little
TILE_TOKENS = 64
FEW_TOKENS = 16

_ADAPTED_PRODUCTS = ("qkv", "gates", "out", "gate_up", "down")


def adapted_products(spec: ModelSpec, layer: LayerSpec) -> list[Product]:
    return [each for each in spec.products(layer) if each.name in _ADAPTED_PRODUCTS]


@dataclass(frozen=True)
class Stack:
    """All slots' factors of one product. Each of its stacked parts has an A of its own."""

    product: Product
    a: Tensor  # [slots, slabs, parts, SLAB, inputs]
    b: Tensor  # [slots, slabs, outputs, SLAB], times the adapter's scaling
    used: Tensor  # int32 [slots]: how many slabs count; 0 where the adapter leaves this product be
    bounds: Tensor  # int32 [parts + 1]: the output at which each part starts

    @classmethod
    def empty(
        cls, product: Product, slots: int, rank: int, dtype: torch.dtype, device: torch.device
    ) -> "Stack":
        sizes, slabs = product.stacked or (product.outputs,), ceil_div(rank, SLAB)
        a = torch.zeros(slots, slabs, len(sizes), SLAB, product.inputs, dtype=dtype, device=device)
        b = a.new_zeros(slots, slabs, product.outputs, SLAB)
        bounds = a.new_tensor([*accumulate(sizes, initial=0)], dtype=torch.int32)
        return cls(product, a, b, bounds.new_zeros(slots), bounds)


class Routes:
    """Which adapter each of the staged batch's tokens takes.

    A tile is a slot, and then up to TILE_TOKENS of its tokens. Both are -1 where there is none.
    Tokens without an adapter have the last tiles, which the count of tiles leaves out.
    `words` is the Routes of kernels/gemm/lora.cuh, so with FEW_TOKENS a tile has at most 8.
    """

    _HEAD = FEW_TOKENS + 1

    def __init__(self, device: Device, slots: int, most_tokens: int) -> None:
        self._device, self._slots, self._most_tokens = device, slots, most_tokens
        self.words = torch.empty(self._size(most_tokens), dtype=torch.int32, device=device.torch)
        self.clear()

    def clear(self) -> None:
        """Then a batch of any size has no adapter. Its tiles may name tokens beyond it."""
        self.stage(np.full(self._most_tokens, NO_ADAPTER, np.int32))

    def tiles(self, tokens: int) -> Tensor:
        """Their number follows from that of the tokens, as a graph needs."""
        return self.words[self._HEAD : self._size(tokens)].view(-1, 1 + TILE_TOKENS)

    def stage(self, slot_of_token: Ints) -> None:
        words = np.full(self._size(len(slot_of_token)), NO_ADAPTER, np.int32)
        first = slot_of_token[:FEW_TOKENS]
        words[: len(first)] = first
        tiles, count = words[self._HEAD :].reshape(-1, 1 + TILE_TOKENS), 0
        most = TILE_TOKENS if len(slot_of_token) > FEW_TOKENS else FEW_TOKENS // 2
        for slot in np.unique(slot_of_token)[::-1]:
            tokens = np.flatnonzero(slot_of_token == slot)
            for start in range(0, len(tokens), most):
                held = tokens[start : start + most]
                tiles[count, 0], tiles[count, 1 : 1 + len(held)] = slot, held
                count += 1
        words[FEW_TOKENS] = np.count_nonzero(tiles[:count, 0] != NO_ADAPTER)
        self._device.upload(self.words, words)

    def _size(self, tokens: int) -> int:
        tiles = min(tokens, tokens // TILE_TOKENS + self._slots + 2)
        return self._HEAD + tiles * (1 + TILE_TOKENS)


class LoraOps(Protocol):
    """The products of `Ops`, each with the adapters that the routes name."""

    def norm_linear(self, x: Tensor, norm: Norm, linear: Linear, stack: Stack) -> Tensor: ...

    def norm_glu(self, x: Tensor, norm: Norm, gate_up: Linear, stack: Stack) -> Tensor: ...

    def linear_add(self, x: Tensor, linear: Linear, stack: Stack, residual: Tensor) -> None: ...
