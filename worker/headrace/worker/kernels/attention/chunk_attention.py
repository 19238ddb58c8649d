"""Specializes chunk_attention.cu or wide_attention.cu, for prompt chunks or shared prefixes."""

import torch
from torch import Tensor

from headrace.worker.base.batch import Batch, Ints
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.work import CHUNK_ITEM_FIELDS, chunk_words, plan_chunks
from headrace.worker.kernels.runtime import warpgroup
from headrace.worker.kernels.runtime.nvrtc import Kernel

WARPGROUPS = 2


def queries_in_item(heads: Heads) -> int:
    rows = warpgroup.ROWS if heads.spec.head_dim > 256 else WARPGROUPS * warpgroup.ROWS
    return rows // heads.group


def chunk_kernel(heads: Heads, name: str, file: str = "", **variant: int) -> Kernel:
    """Of a file that includes chunks.cuh; by default, the one that suits the head size."""
    defines = {
        **heads.defines,
        **warpgroup.product_defines(columns=64),
        "PREFIX": 0,
        "SPLIT_KV": 0,
        "WARPGROUPS": WARPGROUPS,
        "ITEM_FIELDS": CHUNK_ITEM_FIELDS,
        **variant,
    }
    threads = (WARPGROUPS + 1) * warpgroup.THREADS
    file = file or ("wide_attention.cu" if heads.spec.head_dim > 128 else "chunk_attention.cu")
    return Kernel(file, name, defines, threads, warpgroup.SHARED_BYTES, heads.target)


class ChunkAttention:
    def __init__(self, heads: Heads, prefixes: bool) -> None:
        self._heads, self.most_queries = heads, queries_in_item(heads)
        name = "prefix_attention" if prefixes else "chunk_attention"
        self._kernel = chunk_kernel(heads, name, PREFIX=int(prefixes))
        words = chunk_words(heads.limits, self.most_queries, heads.sm_count)
        self._work = torch.zeros(words, dtype=torch.int32, device=heads.device.torch)

    def prepare(self, work: Ints) -> None:
        self._heads.device.upload(self._work, work)

    def plan(self, batch: Batch, runs: slice) -> None:
        self.prepare(plan_chunks(batch, runs, self.most_queries, self._heads.spec.window))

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
