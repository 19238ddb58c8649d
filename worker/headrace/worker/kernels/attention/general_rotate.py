"""The norms of heads, RoPE and the KV write in one pass, in Triton: for any card and head size."""

import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from headrace.worker.base import batch
from headrace.worker.kernels.runtime.fp8 import as_bytes, narrow, widen
from headrace.worker.model.weights import QkNorms

_POSITION, _SLOT = map(tl.constexpr, (batch.POSITION, batch.SLOT))
_PLACE_FIELDS = tl.constexpr(batch.PLACE_FIELDS)


def rotate_and_store(
    qkv: Tensor, qk_norms: QkNorms, rope: Tensor, places: Tensor, kv: Tensor
) -> Tensor:
    """Writes K and V to their slots, and leaves them in `qkv` as they are stored. Rotates Q in
    place and returns it, as [tokens, heads, dim].
    """
    _, _, kv_heads, block_size, dim = kv.shape
    heads = qkv.shape[1] // dim - 2 * kv_heads
    norms = (qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else (None,) * 3
    shape = block_size, heads, kv_heads, dim // 2
    rotate_and_store_kernel[(len(qkv),)](qkv, rope, places, as_bytes(kv), *norms, *shape)
    return qkv.view(len(qkv), -1, dim)[:, :heads]


@triton.jit
def rotate_and_store_kernel(
    qkv: tl.tensor,
    rope: tl.tensor,
    places: tl.tensor,
    kv: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    EPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    place = places + index * _PLACE_FIELDS
    angles = rope + tl.load(place + _POSITION).to(tl.int64) * 2 * HALF
    slot = tl.load(place + _SLOT).to(tl.int64)
    features = tl.arange(0, next_power_of_2(HALF))[None, :]
    token = qkv + index * (HEADS + 2 * KV_HEADS) * 2 * HALF + features

    heads = tl.arange(0, next_power_of_2(HEADS))[:, None]
    queries = token + heads * 2 * HALF
    _rotate(queries, (heads < HEADS) & (features < HALF), features, angles, q_norm, EPS, HALF)

    kv_heads = tl.arange(0, next_power_of_2(KV_HEADS))[:, None]
    present = (kv_heads < KV_HEADS) & (features < HALF)
    keys = token + (HEADS + kv_heads) * 2 * HALF
    stored = (slot // BLOCK_SIZE * 2 * KV_HEADS + kv_heads) * BLOCK_SIZE + slot % BLOCK_SIZE
    stored_keys = kv + stored * 2 * HALF + features
    low, high = _rotate(keys, present, features, angles, k_norm, EPS, HALF)
    _store(stored_keys, keys, low, present)
    _store(stored_keys + HALF, keys + HALF, high, present)
    for half in tl.static_range(2):
        values = keys + (KV_HEADS * 2 + half) * HALF
        stored_values = stored_keys + (KV_HEADS * BLOCK_SIZE * 2 + half) * HALF
        _store(stored_values, values, tl.load(values, present), present)


@triton.jit
def _store(slots: tl.tensor, source: tl.tensor, values: tl.tensor, present: tl.tensor) -> None:
    values = values.to(source.dtype.element_ty)
    if slots.dtype.element_ty == tl.uint8:
        is_number = values.to(tl.float32) == values.to(tl.float32)  # `widen` knows no NaN
        values = narrow(values)
        tl.debug_barrier()  # this write must be the last to `source`, from whichever warp
        tl.store(source, widen(values, source.dtype.element_ty), present & is_number)
    tl.store(slots, values, present)


@triton.jit
def _rotate(
    source: tl.tensor,
    present: tl.tensor,
    features: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor,
    EPS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    low = tl.load(source, present, other=0).to(tl.float32)
    high = tl.load(source + HALF, present, other=0).to(tl.float32)
    inside = features < HALF
    cos, sin = tl.load(angles + features, inside), tl.load(angles + HALF + features, inside)
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + EPS)
        low *= scale * tl.load(norm + features, inside).to(tl.float32)
        high *= scale * tl.load(norm + HALF + features, inside).to(tl.float32)
    # Small shapes give several warps the same cells, and all must have read before one writes.
    tl.debug_barrier()
    low, high = low * cos - high * sin, high * cos + low * sin
    tl.store(source, low, present)
    tl.store(source + HALF, high, present)
    return low, high
