"""Paged attention in plain PyTorch."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from headrace.wire.plan import RESERVED_BLOCK
from headrace.worker.backends.plain.ops import rms_norm
from headrace.worker.backends.plain.recurrence import PlainRecurrence
from headrace.worker.base.batch import POSITION, SLOT, Batch, Kind, Limits, offsets
from headrace.worker.base.device import Device
from headrace.worker.base.packed import FP8, to_fp8
from headrace.worker.model.rope import rope_table
from headrace.worker.model.seam import Mixers
from headrace.worker.model.specs import AttentionSpec, ModelSpec
from headrace.worker.model.weights import HeadWeights, QkNorms


def rotate_and_store(
    qkv: Tensor, qk_norms: QkNorms, rope: Tensor, places: Tensor, kv: Tensor, v_norm: bool = False
) -> Tensor:
    """Writes each token's K and V to its slot, and returns Q as [tokens, heads, head_dim].

    RoPE turns as many of a head's first features as its table is wide.
    """
    _, _, kv_heads, block_size, head_dim = kv.shape
    heads = qkv.float().unflatten(1, (-1, head_dim))
    qk, v = heads[:, :-kv_heads], heads[:, -kv_heads:]
    if qk_norms:
        q, k = qk[:, :-kv_heads], qk[:, -kv_heads:]
        qk = torch.cat([rms_norm(q, qk_norms[0]), rms_norm(k, qk_norms[1])], dim=1)
        if v_norm:
            v = F.rms_norm(v, (head_dim,), eps=qk_norms[1].eps)
    cos, sin = rope[places[:, POSITION], None].chunk(2, dim=-1)
    half = cos.shape[-1]
    low, high, unturned = qk.split([half, half, head_dim - 2 * half], dim=-1)
    qk = torch.cat([low * cos - high * sin, high * cos + low * sin, unturned], dim=-1)
    slots = places[:, SLOT]
    stored = torch.stack([qk[:, -kv_heads:], v], dim=1).to(qkv.dtype)
    stored = to_fp8(stored) if kv.dtype == FP8 else stored.to(kv.dtype)
    kv[slots // block_size, :, :, slots % block_size] = stored
    return qk[:, :-kv_heads].to(qkv.dtype)


class PlainAttention:
    """Gathers blocks and calls PyTorch's attention, on each chunk and on buckets of decoding runs.

    A bucket is padded to its longest history, so its runs are within a factor of two in length.
    """

    least_shared_saving: int | None = None
    follows_places = True
    reads_unwritten_slots = True

    def __init__(self, spec: AttentionSpec, limits: Limits, device: Device) -> None:
        self._spec, self._device, self._block_size = spec, device, limits.block_size
        turned = spec.rotary_dim or spec.head_dim
        self._rope = rope_table(spec.rope, turned, limits.max_model_len, device.torch)
        # Token indices [runs, count], block tables [runs, blocks], and which keys each token sees.
        self._buckets: list[tuple[Tensor, Tensor, Tensor]] = []
        self._speculative, self._width = False, 1

    def prepare(self, batch: Batch) -> None:
        batch = batch if self._spec.causal else batch.without_causal_mask()
        _, octaves = np.frexp(np.diff(batch.block_offsets)[: batch.decodes])
        buckets = [np.flatnonzero(octaves == octave) for octave in np.unique(octaves)]
        buckets += [np.array([run]) for run in range(batch.decodes, len(batch.counts))]
        self._buckets = [self._describe(batch, runs) for runs in buckets]
        self._speculative, self._width = batch.kind is Kind.SPECULATIVE, batch.width

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        if self._speculative:
            newest, width = places[:, POSITION], self._width
            if not self._spec.causal:
                newest = newest[width - 1 :: width].repeat_interleave(width)
            self._buckets = [
                (tokens, tables, self._visible(newest[tokens], tables))
                for tokens, tables, _ in self._buckets
            ]
        spec = self._spec
        qkv, gates = qkv.tensor_split([(spec.heads + 2 * spec.kv_heads) * spec.head_dim], dim=1)
        q = rotate_and_store(qkv, heads.qk_norms, self._rope, places, kv, spec.v_norm)
        attended = self.read(q, kv, heads.sinks)
        return (attended * gates.float().sigmoid()).to(q.dtype) if spec.gated else attended

    def store(self, keys_values: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> None:
        rotate_and_store(keys_values, heads.qk_norms, self._rope, places, kv, self._spec.v_norm)

    def read(self, q: Tensor, kv: Tensor, sinks: Tensor | None = None) -> Tensor:
        attended = q.new_empty(q.shape)
        for tokens, tables, visible in self._buckets:
            # [runs, blocks, 2, kv_heads, block_size, dim] -> 2 x [runs, kv_heads, keys, dim]
            keys, values = kv[tables].to(q.dtype).permute(2, 0, 3, 1, 4, 5).flatten(3, 4)
            out = self._weigh(q[tokens].transpose(1, 2), keys, values, visible, sinks)
            attended[tokens] = out.transpose(1, 2)
        return attended.flatten(1)

    def _weigh(
        self, q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, sinks: Tensor | None
    ) -> Tensor:
        scale, cap = self._spec.scale, self._spec.cap
        if not cap and sinks is None:
            return F.scaled_dot_product_attention(
                q, keys, values, visible, scale=scale, enable_gqa=True
            )
        grouped = q.float().unflatten(1, (keys.shape[1], -1))
        scores = torch.einsum("rhgqd,rhkd->rhgqk", grouped, keys.float()) * scale
        if cap:
            scores = cap * torch.tanh(scores / cap)
        scores = scores.masked_fill(~visible[:, None], -torch.inf)
        log_mass = scores.logsumexp(dim=-1, keepdim=True)
        if sinks is not None:
            log_mass = log_mass.logaddexp(sinks.float().view(*grouped.shape[1:3], 1, 1))
        out = torch.einsum("rhgqk,rhkd->rhgqd", (scores - log_mass).exp(), values.float())
        return out.flatten(1, 2).to(q.dtype)

    def _describe(self, batch: Batch, runs: NDArray[np.intp]) -> tuple[Tensor, Tensor, Tensor]:
        starts, ends = batch.block_offsets[runs, None], batch.block_offsets[runs + 1, None]
        cells = starts + np.arange((ends - starts).max())
        tables = np.where(cells < ends, batch.blocks.take(cells, mode="clip"), RESERVED_BLOCK)
        within = np.arange(batch.counts[runs[0]])
        tokens = offsets(batch.counts)[runs, None] + within
        positions = batch.lengths[runs, None] - len(within) + within
        on_device = self._device.tensor(tables)
        visible = self._visible(self._device.tensor(positions), on_device)
        return self._device.tensor(tokens), on_device, visible

    def _visible(self, positions: Tensor, tables: Tensor) -> Tensor:
        keys = torch.arange(tables.shape[1] * self._block_size, device=positions.device)
        ages = positions[:, None, :, None] - keys
        return (ages >= 0) & (ages < (self._spec.window or len(keys)))


def plain_mixers(spec: ModelSpec, limits: Limits, device: Device) -> Mixers:
    mixers = Mixers({each: PlainAttention(each, limits, device) for each in spec.attention_kinds})
    mixers.recurrence = PlainRecurrence(spec.recurrent) if spec.recurrent else None
    return mixers
