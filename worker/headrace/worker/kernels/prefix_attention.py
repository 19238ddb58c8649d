"""Attention of many decoding runs over the prefix that they share, which is read once for all.

A program takes one item (attention_work.py) for one KV head. The query heads of the item's readers
form the rows of one matrix product. It leaves each reader a partial result, which
decode_attention.cu merges with that of the reader's own tokens.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from headrace.worker.kernels import attention_work as work
from headrace.worker.kernels.fp8 import as_bytes
from headrace.worker.kernels.softmax_walk import walk

_ROWS = 128
_KEYS = 64
_LAUNCH = {"num_warps": 8, "num_stages": 5}
_ITEM_COUNT = tl.constexpr(work.PREFIX_ITEM_COUNT)
_ITEMS_AT = tl.constexpr(work.PREFIX_ITEMS_AT)
_ITEM_FIELDS = tl.constexpr(work.PREFIX_ITEM_FIELDS)


def most_readers(group: int) -> int:
    return _ROWS // group


def attend_to_prefixes(
    most_items: int, planned: Tensor, qkv: Tensor, kv: Tensor, means: Tensor, log_masses: Tensor
) -> None:
    _, _, kv_heads, block_size, dim = kv.shape
    shape = kv_heads, means.shape[1] // kv_heads, block_size, dim
    scale = math.log2(math.e) / math.sqrt(dim)
    prefix_attention[kv_heads, most_items](
        planned, qkv, as_bytes(kv), means, log_masses, scale, *shape, _ROWS, _KEYS, **_LAUNCH
    )


@triton.jit
def prefix_attention(
    planned: tl.tensor,
    qkv: tl.tensor,
    kv: tl.tensor,
    means: tl.tensor,
    log_masses: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    kv_head, index = tl.program_id(0), tl.program_id(1)
    if index >= tl.load(planned + _ITEM_COUNT):
        return
    item = planned + tl.load(planned + _ITEMS_AT) + index * _ITEM_FIELDS
    blocks, start, end = planned + tl.load(item), tl.load(item + 1), tl.load(item + 2)
    readers, reader_count, part = planned + tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)

    rows, features = tl.arange(0, ROWS), tl.arange(0, DIM)[None, :]
    reader, head = rows // GROUP, kv_head * GROUP + rows % GROUP
    present = reader < reader_count
    run = tl.load(readers + reader, present, other=0)
    queries = tl.load(qkv + ((run * (GROUP + 2) * KV_HEADS + head) * DIM)[:, None] + features)

    history = kv + kv_head * BLOCK_SIZE * DIM, blocks, start, end
    mean, log_mass = walk(queries, end - 1, history, 0, SCALE, KV_HEADS, BLOCK_SIZE, DIM, KEYS)

    first_slot = tl.load(readers + reader_count + reader, present, other=0)
    row = (first_slot + part) * KV_HEADS * GROUP + head
    tl.store(means + row[:, None] * DIM + features, mean, present[:, None])
    tl.store(log_masses + row, log_mass, present)
