"""Specializes chunk_attention.cu, for prompt chunks or shared prefixes."""

import torch
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.worker.base.batch import Batch, Ints
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.work import (
    CHUNK_ITEM_FIELDS,
    CHUNK_TILE,
    chunk_words,
    plan_chunks,
)
from headrace.worker.kernels.runtime import warpgroup
from headrace.worker.kernels.runtime.nvrtc import Boxes, Kernel

WARPGROUPS = 2
_SHORT_ITEM_KEYS = 512
_BOX_TOKENS = 16  # TMA is slow with smaller boxes


def queries_in_item(heads: Heads) -> int:
    rows = warpgroup.ROWS if heads.spec.head_dim > 256 else WARPGROUPS * warpgroup.ROWS
    return rows // heads.group


def keys_in_tile(heads: Heads, prefixes: bool = False) -> int:
    """Large tiles need fewer instructions for each key, but short items leave them half empty.

    An FP8 pool is read through registers, and only a large tile keeps enough of it in flight.
    """
    spec = heads.spec
    is_short = prefixes or (spec.window is not None and spec.window <= _SHORT_ITEM_KEYS)
    return CHUNK_TILE if spec.head_dim > 128 or (is_short and not spec.fp8_kv) else 2 * CHUNK_TILE


def _fetches_by_tma(heads: Heads) -> bool:
    return not heads.spec.fp8_kv and heads.limits.block_size % _BOX_TOKENS == 0


def pool_boxes(heads: Heads, kv: Tensor) -> Boxes | None:
    """The last argument of chunk_attention.cu."""
    return Boxes(kv.view(-1, kv.shape[-1]), _BOX_TOKENS) if _fetches_by_tma(heads) else None


def chunk_kernel(
    heads: Heads, name: str, keys: int, file: str = "chunk_attention.cu", **variant: int
) -> Kernel:
    """Of a file that includes chunks.cuh, with so many keys in a tile."""
    dim = heads.spec.head_dim
    defines = {
        **heads.defines,
        **warpgroup.product_defines(columns=keys),
        **warpgroup.wide_product_defines(boxes=ceil_div(dim, 64) if dim <= 256 else 2),
        "PREFIX": 0,
        "SPLIT_KV": 0,
        "PAIRED": 0,
        "BY_TMA": int(_fetches_by_tma(heads)),
        "BOX_TOKENS": _BOX_TOKENS,
        "WARPGROUPS": WARPGROUPS,
        "ITEM_FIELDS": CHUNK_ITEM_FIELDS,
        **variant,
    }
    threads = (WARPGROUPS + 1) * warpgroup.THREADS
    return Kernel(file, name, defines, threads, warpgroup.SHARED_BYTES, heads.target)


class ChunkAttention:
    def __init__(self, heads: Heads, prefixes: bool) -> None:
        self._heads, self.most_queries = heads, queries_in_item(heads)
        name = "prefix_attention" if prefixes else "chunk_attention"
        self._kernel = chunk_kernel(
            heads, name, keys_in_tile(heads, prefixes), PREFIX=int(prefixes)
        )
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
        sm_count, boxes = self._heads.sm_count, pool_boxes(self._heads, kv)
        self._kernel.launch(sm_count, self._work, qkv, kv, out, log_masses, sinks, boxes)
