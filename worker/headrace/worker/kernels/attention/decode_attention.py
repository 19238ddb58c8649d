"""Specializes decode_attention.cu to a model's heads, and holds the buffers that it works in."""

import math
from functools import cache, partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.wire.arithmetic import ceil_div
from headrace.wire.drafts import MAX_DRAFTS
from headrace.worker.base.batch import Batch, Kind, offsets
from headrace.worker.kernels.attention.chunk_attention import ChunkAttention
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.work import DECODE_ITEM_FIELDS, FEW_RUNS, TILE, plan_decodes
from headrace.worker.kernels.runtime.nvrtc import Kernel
from headrace.worker.kernels.runtime.target import HALF_SM_BYTES
from headrace.worker.model.weights import HeadWeights

_THREADS = 128
_UNCUT_WINDOW = 128  # one block reads so many tokens sooner than two can merge
_WARP_FEATURES = 128  # a wider head is cut into slices
# Below so many tokens in all, a few runs read their histories again sooner than one block can merge
# the partials of them all.
_SHORT_HISTORIES = 2048


class DecodeAttention:
    def __init__(self, heads: Heads, least_tokens: int = 64) -> None:
        """`least_tokens` is the shortest part that a history is cut into."""
        self._heads, spec, limits = heads, heads.spec, heads.limits
        self._rope, self._least_tokens = heads.rope, least_tokens
        self._wave = _wave(heads)
        self._prefixes = ChunkAttention(heads, prefixes=True) if heads.target.has_wgmma else None
        self._most_readers = self._prefixes.most_queries if self._prefixes else 0
        # With a window, each run sees other tokens of a prefix.
        self.can_share = self._prefixes is not None and spec.window is None
        self._fused, self._unfused = (_compile(heads, fused) for fused in (True, False))
        # The drafts that share one read of their history. Forced tokens are too rare to need that.
        self._drafts_at_once = at_once = (
            _most_drafts_at_once(heads) if limits.drafts.has_drafter else 1
        )
        self._speculative = cache(partial(_compile, heads, True, MAX_DRAFTS, at_once))

        runs = limits.max_running
        items = runs + 2 * self._wave
        words = 2 + items * DECODE_ITEM_FIELDS + runs * limits.blocks_per_row
        partials = items + runs + self._wave * self._most_readers
        partials = max(partials, 2 * self._wave * at_once + 2 * limits.drafts.tokens)
        self._work = torch.zeros(words, dtype=torch.int32, device=heads.device.torch)
        self._tickets = self._work.new_zeros(runs, spec.kv_heads)
        self._means = heads.rope.new_zeros(partials, spec.heads, spec.head_dim)
        self._log_masses = heads.rope.new_zeros(partials, spec.heads)
        self._grid = 0
        self._may_share = False
        self._width = 0  # of a speculative batch; 0 for any other
        self._unfused.load()  # on the portable path no graph has it, so warming up would not

    def prepare(self, batch: Batch) -> None:
        heads, most_readers = self._heads, self._most_readers
        # A graph keeps the grids that it was captured with, so they follow from its shape alone.
        runs = min(batch.tokens, heads.limits.max_running) if batch.graphed else batch.decodes
        self._width = batch.width if batch.kind is Kind.SPECULATIVE else 0
        few = runs <= FEW_RUNS
        items = self._wave if few else 2 * self._wave
        if grouped := self._width and self._drafts_at_once > 1:
            is_short = few and self._seen_tokens(batch) < _SHORT_HISTORIES
            readers = 1 if is_short else min(self._width, self._drafts_at_once)
            batch = _in_groups(batch, readers)
            runs = batch.decodes
        self._grid = items if few else items + runs
        graph_shares = batch.graphed and batch.kind in (Kind.SHARED, Kind.MIXED)
        self._may_share = self.can_share and (graph_shares or bool(batch.shared))
        own, shared = plan_decodes(
            batch, items, self._shortest_part(batch), self._wave, most_readers, heads.spec.window
        )
        heads.device.upload(self._work, np.insert(own, 0, readers) if grouped else own)
        if self._prefixes and self._may_share:
            self._prefixes.prepare(shared)

    def rotate_store_and_attend(
        self, qkv: Tensor, weights: HeadWeights, places: Tensor, kv: Tensor, out: Tensor
    ) -> None:
        norms = [norm.weight for norm in weights.qk_norms] if weights.qk_norms else [None, None]
        kernel = self._speculative() if self._width else self._fused
        self._launch(kernel, qkv, *norms, self._rope, places, kv, out=out, sinks=weights.sinks)

    def attend(self, qkv: Tensor, kv: Tensor, out: Tensor, sinks: Tensor | None = None) -> None:
        """Q is already rotated, and K and V are stored."""
        if self._prefixes and self._may_share:
            self._prefixes.attend(qkv, kv, self._means, self._log_masses)
        self._launch(self._unfused, qkv, None, None, self._rope, None, kv, out=out, sinks=sinks)

    def _seen_tokens(self, batch: Batch) -> int:
        reach = self._heads.spec.window or self._heads.limits.max_model_len
        return int(batch.lengths[:: batch.width].clip(max=reach).sum())

    def _shortest_part(self, batch: Batch) -> int:
        spec = self._heads.spec
        if spec.head_dim <= _WARP_FEATURES:
            is_short = spec.window and spec.window <= _UNCUT_WINDOW
            return max(self._least_tokens, _UNCUT_WINDOW if is_short else 0)
        # Fewer warps take turns at a wide head's tiles, so its parts may be shorter. But one block
        # merges them, and a partial is as large as `group` tokens: this balances the two reads.
        longest = int(batch.lengths[: batch.decodes].max(initial=0))
        balanced = math.isqrt(min(longest, spec.window or longest) * self._heads.group)
        return max(TILE, self._least_tokens // 2, balanced)

    def _launch(
        self, kernel: Kernel, *inputs: Tensor | None, out: Tensor, sinks: Tensor | None
    ) -> None:
        partials = self._means, self._log_masses, self._tickets
        # An SM left without a block would get two of the next kernel, and of every one after it.
        blocks = max(self._grid * self._heads.spec.kv_heads, self._heads.sm_count)
        kernel.launch(blocks, self._work, *inputs, *partials, out, self._width, sinks)


def _wave(heads: Heads) -> int:
    """The items that give each SM one block."""
    return max(1, heads.sm_count // heads.spec.kv_heads)


def _in_groups(batch: Batch, readers: int) -> Batch:
    """A speculative batch with one run for each so many of a row's. It has the length that the
    first of them has at least, and the block table of the row's last.
    """
    runs = np.arange(batch.decodes).reshape(-1, batch.width)
    firsts = runs[:, ::readers]
    lasts = runs[:, -1].repeat(firsts.shape[1])
    starts, ends = batch.block_offsets[lasts], batch.block_offsets[lasts + 1]
    tables = [batch.blocks[start:end] for start, end in zip(starts, ends, strict=True)]
    return replace(
        batch,
        decodes=firsts.size,
        lengths=(batch.lengths - batch.slack)[firsts.ravel()],
        slack=0,
        block_offsets=offsets(ends - starts),
        blocks=np.concatenate(tables),
    )


def _most_drafts_at_once(heads: Heads) -> int:
    """Each squad of warps takes 8 of their query heads."""
    squads = _THREADS // 32 // ceil_div(heads.spec.head_dim, _WARP_FEATURES)
    most = min(1 + MAX_DRAFTS, 8 * squads // heads.group)
    return next((n for n in range(most, 1, -1) if _fit_ring(heads, MAX_DRAFTS, n)[0] >= 2), 1)


def _fit_ring(heads: Heads, drafts: int, readers: int) -> tuple[int, int]:
    """The stages of each warp's ring of keys and values, and all the shared memory's bytes."""
    dim = heads.spec.head_dim
    stages, stored_bytes = (5, 1) if heads.spec.fp8_kv else (3, 2)
    fresh_bytes = (readers * heads.group + 2 + 2 * drafts) * (dim * 2 + 16) + 16
    stage_bytes = 4 * 2 * TILE * (dim // ceil_div(dim, _WARP_FEATURES) * stored_bytes + 16)
    most_bytes = min(HALF_SM_BYTES, heads.target.shared_bytes)
    stages = min(stages, (most_bytes - fresh_bytes) // stage_bytes)
    return stages, fresh_bytes + stages * stage_bytes


def _compile(heads: Heads, fused: bool, drafts: int = 0, readers: int = 1) -> Kernel:
    stages, shared_bytes = _fit_ring(heads, drafts, readers)
    defines = {
        **heads.defines,
        "SLICES": ceil_div(heads.spec.head_dim, _WARP_FEATURES),
        "STAGES": stages,
        "FUSED": int(fused),
        "DRAFTS": drafts,
        "READERS": readers,
        "WAVE": _wave(heads) if readers > 1 else 0,
        "CAUSAL": int(heads.spec.causal or not drafts),
        "READ_ONCE": int(heads.target.has_wgmma),
        "ITEM_FIELDS": DECODE_ITEM_FIELDS,
    }
    return Kernel(
        "decode_attention.cu", "decode_attention", defines, _THREADS, shared_bytes, heads.target
    )
