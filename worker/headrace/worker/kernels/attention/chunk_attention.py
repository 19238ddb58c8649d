"""Specializes chunk_attention.cu or wide_attention.cu, for prompt chunks or shared prefixes."""

import torch
from torch import Tensor

from headrace.worker.base.batch import Ints
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.work import CHUNK_ITEM_FIELDS, chunk_words
from headrace.worker.kernels.runtime import warpgroup
from headrace.worker.kernels.runtime.nvrtc import Kernel

_WARPGROUPS = 2


class ChunkAttention:
    def __init__(self, heads: Heads, prefixes: bool) -> None:
        self._heads, spec, limits = heads, heads.spec, heads.limits
        rows = warpgroup.ROWS if spec.head_dim > 256 else _WARPGROUPS * warpgroup.ROWS
        self.most_queries = rows // heads.group
        defines = {
            **heads.defines,
            **warpgroup.product_defines(columns=64),
            "PREFIX": int(prefixes),
            "WARPGROUPS": _WARPGROUPS,
            "ITEM_FIELDS": CHUNK_ITEM_FIELDS,
        }
        name = "prefix_attention" if prefixes else "chunk_attention"
        threads = (_WARPGROUPS + 1) * warpgroup.THREADS
        file = "wide_attention.cu" if spec.head_dim > 128 else "chunk_attention.cu"
        self._kernel = Kernel(file, name, defines, threads, warpgroup.SHARED_BYTES, heads.target)

        words = chunk_words(limits, self.most_queries, heads.sm_count)
        self._work = torch.zeros(words, dtype=torch.int32, device=heads.device.torch)

    def prepare(self, work: Ints) -> None:
        self._heads.device.upload(self._work, work)

    def attend(
        self,
        qkv: Tensor,
        kv: Tensor,
        out: Tensor,
        log_masses: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        """Q is already rotated, and K and V are stored."""
        self._kernel.launch(self._heads.sm_count, self._work, qkv, kv, out, log_masses, sinks)
