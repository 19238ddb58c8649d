"""Specializes chunk_attention.cu to a model's heads, for prompt chunks or for shared prefixes."""

import torch
from torch import Tensor

from headrace.worker.base.batch import Ints
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.work import CHUNK_ITEM_FIELDS
from headrace.worker.kernels.runtime import warpgroup
from headrace.worker.kernels.runtime.nvrtc import Kernel

_WARPGROUPS = 2


class ChunkAttention:
    def __init__(self, heads: Heads, prefixes: bool) -> None:
        self._heads, spec, limits = heads, heads.spec, heads.limits
        self.most_queries = _WARPGROUPS * warpgroup.ROWS // (spec.heads // spec.kv_heads)
        defines = {
            **heads.defines,
            **warpgroup.product_defines(columns=64),
            "PREFIX": int(prefixes),
            "WARPGROUPS": _WARPGROUPS,
            "ITEM_FIELDS": CHUNK_ITEM_FIELDS,
        }
        name = "prefix_attention" if prefixes else "chunk_attention"
        threads = (_WARPGROUPS + 1) * warpgroup.THREADS
        self._kernel = Kernel("chunk_attention.cu", name, defines, threads, warpgroup.SHARED_BYTES)

        runs = limits.max_running + 1  # the padding is one more
        items = limits.max_batch_tokens // self.most_queries + runs + heads.sm_count
        tables = runs * (limits.blocks_per_row + 2) + limits.max_batch_tokens
        words = 1 + items * CHUNK_ITEM_FIELDS + tables
        self._work = torch.zeros(words, dtype=torch.int32, device=heads.device.torch)

    def prepare(self, work: Ints) -> None:
        self._heads.device.upload(self._work, work)

    def attend(
        self, qkv: Tensor, kv: Tensor, out: Tensor, log_masses: Tensor | None = None
    ) -> None:
        """Q is already rotated, and K and V are stored."""
        self._kernel.launch(self._heads.sm_count, self._work, qkv, kv, out, log_masses)
