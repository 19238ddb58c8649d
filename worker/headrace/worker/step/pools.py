"""The paged KV cache: a pool for each kind of cache that the model's mixers declare."""

import math
from collections import Counter

import torch
from torch import Tensor

from headrace.worker.base.packed import FP8
from headrace.worker.model.specs import ModelSpec

_SLACK = 128  # FlashInfer reads past a head whose size it lacks


class Pools:
    """All pools share one block table. Until `allocate`, they hold only the reserved block."""

    def __init__(
        self, spec: ModelSpec, block_size: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._kinds = [layer.mixer.cache for layer in spec.layers]
        self._block_size, self._dtype, self._device = block_size, dtype, device
        self.allocate(0)
        self.block_bytes = sum(pool.nbytes for pool in self.by_kind)

    def allocate(self, blocks: int) -> None:
        """`blocks` blocks and the reserved one, which must be zeros because padding reads it."""
        pools = {}
        for kind, layers in Counter(self._kinds).items():
            shape = layers, blocks + 1, 2, kind.heads, self._block_size, kind.head_dim
            size, dtype = math.prod(shape), FP8 if kind.fp8 else self._dtype
            cells = torch.zeros(size + _SLACK, dtype=dtype, device=self._device)
            pools[kind] = cells[:size].view(shape)
        self.by_kind = list(pools.values())
        unassigned = {kind: iter(pool) for kind, pool in pools.items()}
        self.by_layer: list[Tensor] = [next(unassigned[kind]) for kind in self._kinds]

    def clear(self, blocks: Tensor) -> None:
        for pool in self.by_kind:
            pool.view(torch.uint8).index_fill_(1, blocks, 0)
