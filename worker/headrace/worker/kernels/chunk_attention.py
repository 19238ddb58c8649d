"""Attention of short prompt chunks. FlashInfer would take longer to plan them than they run.

An item is some adjacent tokens of a run. A program takes items for one KV head, with those tokens'
query heads as the rows of its matrix products.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.backends.seam import Device, Limits
from headrace.worker.batch import Batch, expand, offsets
from headrace.worker.kernels.fp8 import as_bytes
from headrace.worker.kernels.softmax_walk import load_heads, walk
from headrace.worker.models.config import ModelConfig

_ROWS = 64
_KEYS = 64
_LAUNCH = {"num_warps": 4, "num_stages": 5}
_ITEM_FIELDS = tl.constexpr(4)  # blocks at, first token in the step, its position, the end's


class ChunkAttention:
    def __init__(self, config: ModelConfig, limits: Limits, device: Device, sm_count: int) -> None:
        group = config.heads // config.kv_heads
        self._device = device
        self._item_tokens = _ROWS // group
        self._most_runs = limits.max_running + 1  # and padding
        self._grid = config.kv_heads, max(1, 8 * sm_count // config.kv_heads)
        self._shape = (
            config.window or 0,
            math.log2(math.e) / math.sqrt(config.head_dim),
            *(config.kv_heads, group, limits.block_size, config.head_dim),
            triton.next_power_of_2(config.head_dim),
        )
        items = limits.max_batch_tokens // self._item_tokens + self._most_runs
        blocks = limits.max_running * limits.blocks_per_row + limits.max_batch_tokens
        words = 1 + items * _ITEM_FIELDS.value + blocks
        self._work = torch.zeros(words, dtype=torch.int32, device=device.torch)

    def prepare(self, batch: Batch) -> None:
        """For the runs that do not decode: their count, their items, and their block tables."""
        runs, size = slice(batch.decodes, None), self._item_tokens
        counts, lengths, first_blocks = (
            each[runs] for each in (batch.counts, batch.lengths, batch.block_offsets)
        )
        run, index = expand(-(-counts // size))
        table = np.empty((len(run), _ITEM_FIELDS.value), np.int32)
        table[:, 0] = first_blocks[run] + (1 + table.size - first_blocks[0])
        table[:, 1] = offsets(counts)[run] + index * size + batch.decodes
        table[:, 2] = (lengths - counts)[run] + index * size
        table[:, 3] = np.minimum(table[:, 2] + size, lengths[run])
        longest_first = table[np.argsort(-table[:, 3])].ravel()
        parts = [len(run)], longest_first, batch.blocks[first_blocks[0] :]
        self._device.upload(self._work, np.concatenate(parts, dtype=np.int32))

    def attend(self, qkv: Tensor, kv: Tensor, out: Tensor) -> None:
        """Q is already rotated, and K and V are stored."""
        kv_heads, most = self._grid
        # Exactly enough for one run. Programs loop, so more runs take only a little longer.
        grid = kv_heads, min(most, -(-len(qkv) // self._item_tokens))
        chunk_attention[grid](
            self._work, qkv, as_bytes(kv), out, *self._shape, _ROWS, _KEYS, **_LAUNCH
        )


@triton.jit
def chunk_attention(
    work: tl.tensor,
    qkv: tl.tensor,
    kv: tl.tensor,
    out: tl.tensor,
    WINDOW: tl.constexpr,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0)
    head_kv = kv + kv_head * BLOCK_SIZE * DIM
    rows, features = tl.arange(0, ROWS)[:, None], tl.arange(0, PADDED_DIM)[None, :]
    in_token = (kv_head * GROUP + rows % GROUP) * DIM + features
    for index in range(tl.program_id(1), tl.load(work), tl.num_programs(1)):
        item = work + 1 + index * _ITEM_FIELDS
        blocks, first, end = work + tl.load(item), tl.load(item + 2), tl.load(item + 3)
        positions = tl.minimum(first + rows // GROUP, end - 1)
        tokens = tl.load(item + 1) + positions - first
        queries = load_heads(qkv + tokens * (GROUP + 2) * KV_HEADS * DIM + in_token, features, DIM)
        start = tl.maximum(first + 1 - WINDOW, 0) if WINDOW else 0
        history = head_kv, blocks, start, end
        means, _ = walk(queries, positions, history, WINDOW, SCALE, KV_HEADS, BLOCK_SIZE, DIM, KEYS)
        present = (first + rows // GROUP < end) & (features < DIM)
        tl.store(out + tokens * GROUP * KV_HEADS * DIM + in_token, means, present)
