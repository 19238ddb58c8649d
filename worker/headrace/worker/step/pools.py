"""The paged KV on the device, in a pool for each cache and shape; and the recurrent states."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from headrace.worker.base.batch import KEEP_ALL, Ints, Windows, cache_index
from headrace.worker.base.packed import FP8
from headrace.worker.model.specs import AttentionSpec, LayerSpec, ModelSpec

_SLACK = 128  # FlashInfer reads past a head whose size it lacks


class Pools:
    """A cache's pools share block tables. Until `allocate`, they hold only the reserved block."""

    def __init__(
        self,
        spec: ModelSpec,
        block_size: int,
        dtype: torch.dtype,
        device: torch.device,
        windows: Windows = KEEP_ALL,
        head_layers: tuple[LayerSpec, ...] = (),
        log_tokens: int = 0,
    ) -> None:
        """A draft head's layers lie in the model's blocks, so its KV goes wherever those go."""
        mixers = [layer.mixer for layer in spec.layers + head_layers]
        self._layers = len(spec.layers)
        self._kinds = [  # None for a recurrent layer
            (cache_index(windows, each.window), each.cache)
            if isinstance(each, AttentionSpec)
            else None
            for each in mixers
        ]
        # The states count as one more cache.
        caches = [kind[0] if kind else len(windows) for kind in self._kinds]
        self.cache_of_layer = caches[: self._layers]
        self.cache_of_head_layer = caches[self._layers :]
        self._block_size, self._dtype, self._device = block_size, dtype, device
        self._layer_state_bytes = self._layer_traffic_bytes = 0
        if recurrent := spec.recurrent:
            self._layer_state_bytes = recurrent.state_bytes(dtype.itemsize, log_tokens)
            self._layer_traffic_bytes = recurrent.traffic_bytes(dtype.itemsize, log_tokens)
        self.allocate([0] * len(windows))
        self.block_bytes = [sum(pool.nbytes for pool in pools) for pools in self.by_cache]
        self.state_bytes = self.states.nbytes
        # What a decoding step reads and writes of each row's state.
        self.state_traffic_bytes = len(self.states) * self._layer_traffic_bytes
        self.token_bytes: Counter[int | None] = Counter()  # by the layers' own window
        for mixer, pool in zip(mixers, self.by_layer, strict=False):
            if isinstance(mixer, AttentionSpec):
                self.token_bytes[mixer.window] += pool.nbytes // block_size

    def allocate(
        self, blocks: list[int], states: int = 0, zeros: Callable[..., Tensor] | None = None
    ) -> None:
        """So many for each cache, and the reserved one, which must be zeros as padding reads it."""
        zeros = zeros or partial(torch.zeros, device=self._device)
        self.by_cache: list[list[Tensor]] = [[] for _ in blocks]
        slots = self._kinds.count(None), states + 1, self._layer_state_bytes
        self.states = zeros(slots, dtype=torch.uint8)
        unassigned: dict[object, Iterator[Tensor]] = {None: iter(self.states)}
        for (cache, kv), layers in Counter(filter(None, self._kinds)).items():
            shape = layers, blocks[cache] + 1, 2, kv.heads, self._block_size, kv.head_dim
            size, dtype = math.prod(shape), FP8 if kv.fp8 else self._dtype
            cells = zeros((size + _SLACK,), dtype=dtype)
            self.by_cache[cache].append(pool := cells[:size].view(shape))
            unassigned[cache, kv] = iter(pool)
        pools = [next(unassigned[kind]) for kind in self._kinds]
        self.by_layer, self.by_head_layer = pools[: self._layers], pools[self._layers :]

    @property
    def kv_dtype(self) -> torch.dtype:
        return next(pool.dtype for pools in self.by_cache for pool in pools)

    def clear(self, cache: int, blocks: Tensor) -> None:
        for pool in self.by_cache[cache]:
            pool.view(torch.uint8).index_fill_(1, blocks, 0)

    def fill_with_noise(self) -> None:
        """For timing: a card multiplies zeros with far less power, and so at a higher clock."""
        for pool in chain(*self.by_cache):
            noise = np.random.default_rng(0).standard_normal(pool[0, 0].numel(), np.float32)
            words = torch.from_numpy(noise).to(pool.dtype).view(torch.int32)
            pool.flatten(2).view(torch.int32).copy_(words.to(pool.device))

    def bytes_read(self, lengths: Ints, counts: Ints | int = 1, shared_tokens: int = 0) -> int:
        """The KV of runs of these sizes. Layers without a window are spared `shared_tokens`."""

        def tokens(window: int | None) -> int:
            if window:
                return int(np.minimum(lengths, window - 1 + counts).sum())
            return int(lengths.sum()) - shared_tokens

        return sum(size * tokens(window) for window, size in self.token_bytes.items())

    def bytes_per_layer(self, rows: int, length: int) -> tuple[int, int]:
        """In a decoding step: attention's mean, and a recurrent layer's, which also writes."""
        kv_bytes = self.bytes_read(np.full(rows, length, np.int32))
        attending = sum(map(bool, self._kinds[: self._layers]))
        return kv_bytes // attending, rows * self._layer_traffic_bytes
