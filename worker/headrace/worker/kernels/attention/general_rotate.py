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
    qkv: Tensor,
    qk_norms: QkNorms,
    rope: Tensor,
    places: Tensor,
    kv: Tensor,
    v_norm: bool = False,
    gated: bool = False,
) -> Tensor:
    """Writes K and V to their slots, and leaves them in `qkv` as they are stored. Rotates Q in
    place and returns it, as [tokens, heads, dim]. `qkv` may be only the columns of K and V.
    """
    _, _, kv_heads, block_size, dim = kv.shape
    vectors = qkv.stride(0) // dim
    heads = (qkv.shape[1] // dim - 2 * kv_heads) // (1 + gated)
    norms = (qk_norms[0].weight, qk_norms[1].weight, qk_norms[0].eps) if qk_norms else (None,) * 3
    shape = block_size, vectors, heads, kv_heads, dim // 2, rope.shape[1] // 2
    rotate_and_store_kernel[(len(qkv),)](qkv, rope, places, as_bytes(kv), *norms, v_norm, *shape)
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
    V_NORM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    VECTORS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    TURNED: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64)
    place = places + index * _PLACE_FIELDS
    slot = tl.load(place + _SLOT).to(tl.int64)
    token = qkv + index * VECTORS * 2 * HALF

    # A head is HALF pairs of features. RoPE turns the first TURNED, and the others by no angle.
    pairs = tl.arange(0, next_power_of_2(HALF))[None, :]
    inside, turned = pairs < HALF, pairs < TURNED
    low_at, high_at = pairs, pairs + HALF
    if TURNED < HALF:
        low_at = tl.where(turned, pairs, pairs + TURNED)
        high_at = tl.where(turned, pairs + TURNED, pairs + HALF)
    angles = rope + tl.load(place + _POSITION).to(tl.int64) * 2 * TURNED + pairs
    cos, sin = tl.load(angles, turned, other=1), tl.load(angles + TURNED, turned, other=0)

    if HEADS > 0:
        heads = tl.arange(0, next_power_of_2(HEADS))[:, None]
        queries, present = token + heads * 2 * HALF, (heads < HEADS) & inside
        low, high = _load(queries, low_at, high_at, present, inside, q_norm, EPS, HALF)
        tl.store(queries + low_at, low * cos - high * sin, present)
        tl.store(queries + high_at, high * cos + low * sin, present)

    kv_heads = tl.arange(0, next_power_of_2(KV_HEADS))[:, None]
    keys, present = token + (HEADS + kv_heads) * 2 * HALF, (kv_heads < KV_HEADS) & inside
    stored = (slot // BLOCK_SIZE * 2 * KV_HEADS + kv_heads) * BLOCK_SIZE + slot % BLOCK_SIZE
    slots = kv + stored * 2 * HALF
    low, high = _load(keys, low_at, high_at, present, inside, k_norm, EPS, HALF)
    _store(slots + low_at, keys + low_at, low * cos - high * sin, present, True)
    _store(slots + high_at, keys + high_at, high * cos + low * sin, present, True)

    values, slots = keys + KV_HEADS * 2 * HALF, slots + KV_HEADS * BLOCK_SIZE * 2 * HALF
    low, high = _load(values, low_at, high_at, present, inside, None, EPS if V_NORM else None, HALF)
    _store(slots + low_at, values + low_at, low, present, V_NORM)
    _store(slots + high_at, values + high_at, high, present, V_NORM)


@triton.jit
def _load(
    heads: tl.tensor,
    low_at: tl.tensor,
    high_at: tl.tensor,
    present: tl.tensor,
    inside: tl.tensor,
    weights: tl.tensor,
    EPS: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """Both features of each pair, normed if there is an EPS."""
    low = tl.load(heads + low_at, present, other=0).to(tl.float32)
    high = tl.load(heads + high_at, present, other=0).to(tl.float32)
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / (2 * HALF) + EPS)
        if weights is None:
            low, high = low * scale, high * scale
        else:
            low *= scale * tl.load(weights + low_at, inside).to(tl.float32)
            high *= scale * tl.load(weights + high_at, inside).to(tl.float32)
    # Small shapes give several warps the same cells, and all must have read before one writes.
    tl.debug_barrier()
    return low, high


@triton.jit
def _store(
    slots: tl.tensor, source: tl.tensor, values: tl.tensor, present: tl.tensor, NEW: tl.constexpr
) -> None:
    values = values.to(source.dtype.element_ty)
    if slots.dtype.element_ty == tl.uint8:
        stored = narrow(values)
        is_number = values.to(tl.float32) == values.to(tl.float32)  # `widen` knows no NaN
        tl.store(source, tl.where(is_number, widen(stored, values.dtype), values), present)
        tl.store(slots, stored, present)
    else:
        if NEW:
            tl.store(source, values, present)
        tl.store(slots, values, present)
