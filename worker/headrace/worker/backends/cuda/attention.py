"""Attention on a GPU: which kernel takes which of a step's runs."""

import torch
from torch import Tensor

from headrace.worker.backends.cuda.paged import HEAD_SIZES, PagedAttention, Version
from headrace.worker.base.batch import Batch, Kind
from headrace.worker.kernels.attention.chunk_attention import ChunkAttention
from headrace.worker.kernels.attention.decode_attention import DecodeAttention
from headrace.worker.kernels.attention.gate import Gate, general_gate
from headrace.worker.kernels.attention.general_attention import Planned, TritonAttention
from headrace.worker.kernels.attention.general_rotate import rotate_and_store
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.rotate import Rotate
from headrace.worker.kernels.attention.split_attention import SplitAttention
from headrace.worker.model.weights import HeadWeights

# Up to this window the time goes to reading Q and writing the result, which sinks make FlashInfer
# do twice.
_SHORT_WINDOW = 256


def _suits_flashinfer(heads: Heads) -> bool:
    return heads.spec.head_dim <= max(HEAD_SIZES) and not heads.spec.cap


def _ours_takes_long_chunks(heads: Heads) -> bool:
    """FlashInfer's paged kernel for heads of 256 has tiles of only 32 keys."""
    spec = heads.spec
    short_with_sinks = spec.sinks and spec.window is not None and spec.window <= _SHORT_WINDOW
    return spec.head_dim > 128 or short_with_sinks or not _suits_flashinfer(heads)


def _mostly_reads_histories(batch: Batch, runs: slice) -> bool:
    """FlashInfer is fast over a step's own keys, but fetches paged ones without TMA or split-KV."""
    counts, lengths = batch.counts[runs].tolist(), batch.lengths[runs].tolist()
    earlier = sum(count * (length - count) for count, length in zip(counts, lengths, strict=True))
    return 2 * earlier > sum(count * count for count in counts)


def _general_rotate(
    heads: Heads, qkv: Tensor, weights: HeadWeights, places: Tensor, kv: Tensor
) -> Tensor:
    spec = heads.spec
    return rotate_and_store(qkv, weights.qk_norms, heads.rope, places, kv, spec.v_norm, spec.gated)


def _decodes_apart(batch: Batch) -> int:
    """A graph cannot move the border between two kernels, so there one takes a mixed batch."""
    return 0 if batch.graphed and batch.kind is Kind.MIXED else batch.decodes


class GeneralAttention:
    least_shared_saving: int | None = None
    follows_places = False  # FlashInfer plans on the host

    def __init__(self, heads: Heads, dtype: torch.dtype, for_chunks: Version) -> None:
        self._heads = heads
        self._decode: PagedAttention | TritonAttention
        self._chunks: PagedAttention | TritonAttention
        if _suits_flashinfer(heads):
            self._decode = PagedAttention(heads, dtype, "fa2")
            self._chunks = PagedAttention(heads, dtype, for_chunks)
        else:
            self._decode = TritonAttention(heads, decodes=True)
            self._chunks = TritonAttention(heads, decodes=False)
        self.reads_unwritten_slots = self._chunks.reads_unwritten_slots
        self._planned: list[Planned] = []

    def prepare(self, batch: Batch) -> None:
        batch = batch if self._heads.spec.causal else batch.without_causal_mask()
        decodes = _decodes_apart(batch)
        parts = (self._decode, slice(0, decodes)), (self._chunks, slice(decodes, len(batch.counts)))
        self._planned = [each for paged, runs in parts for each in paged.plan(batch, runs)]

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        q = _general_rotate(self._heads, qkv, heads, places, kv)
        out = q.new_empty(q.shape)
        for planned in self._planned:
            planned(qkv.view(len(q), -1, q.shape[2]), kv, heads.sinks, out)
        if self._heads.spec.gated:
            general_gate(qkv, out.flatten(1))
        return out.flatten(1)

    def store(self, keys_values: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> None:
        _general_rotate(self._heads, keys_values, heads, places, kv)


class PortableAttention:
    """Our kernel for decoding runs, and the general ones for chunks."""

    least_shared_saving: int | None = None
    follows_places = True

    def __init__(self, heads: Heads, part_tokens: int) -> None:
        self._heads = heads
        self._decode = DecodeAttention(heads, part_tokens)
        self._chunks = (
            PagedAttention(heads, torch.bfloat16, "fa2", pdl=False)
            if _suits_flashinfer(heads)
            else TritonAttention(heads, decodes=False)
        )
        self.reads_unwritten_slots = self._chunks.reads_unwritten_slots
        self._decodes = 0
        self._planned: list[Planned] = []

    def prepare(self, batch: Batch) -> None:
        self._decodes = _decodes_apart(batch)
        if self._decodes:
            self._decode.prepare(batch)
        self._planned = self._chunks.plan(batch, slice(self._decodes, len(batch.counts)))

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        spec = self._heads.spec
        out = qkv.new_empty(len(qkv), spec.heads * spec.head_dim)
        if self._planned:
            _general_rotate(self._heads, qkv, heads, places, kv)
            if self._decodes:
                self._decode.attend(qkv, kv, out, heads.sinks)
            by_head = len(qkv), -1, spec.head_dim
            for planned in self._planned:
                planned(qkv.view(by_head), kv, heads.sinks, out.view(by_head))
        else:
            self._decode.rotate_store_and_attend(qkv, heads, places, kv, out)
        if spec.gated:
            general_gate(qkv, out)
        return out

    def store(self, keys_values: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> None:
        _general_rotate(self._heads, keys_values, heads, places, kv)


class HopperAttention:
    follows_places = True

    def __init__(self, heads: Heads, part_tokens: int) -> None:
        self.decode = DecodeAttention(heads, part_tokens)
        # Sharing adds two launches a layer, which take as long as reading about this many tokens.
        self.least_shared_saving = 16384 if self.decode.can_share else None
        self._heads = heads
        self._gate = Gate(heads) if heads.spec.gated else None
        self._rotate = Rotate(heads)
        splits = heads.limits.splits_chunks and SplitAttention.can_gain(heads)
        self._chunks = SplitAttention(heads) if splits else ChunkAttention(heads, prefixes=False)
        ours = _ours_takes_long_chunks(heads)
        self._long_chunks = paged = None if ours else PagedAttention(heads, torch.bfloat16, "fa3")
        self.reads_unwritten_slots = paged is not None and paged.reads_unwritten_slots
        self._kind = Kind.DECODE
        self._planned: list[Planned] = []  # FlashInfer's part

    def prepare(self, batch: Batch) -> None:
        self._kind, self._planned = batch.kind, []
        if batch.kind is not Kind.PREFILL:
            self.decode.prepare(batch)
        if batch.kind.only_decodes:
            return
        runs = slice(batch.decodes, len(batch.counts))
        if self._long_chunks and not (batch.graphed or _mostly_reads_histories(batch, runs)):
            self._planned = self._long_chunks.plan(batch, runs)
        else:
            self._chunks.plan(batch, runs)

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        out = qkv.new_empty(len(qkv), self._heads.spec.heads * self._heads.spec.head_dim)
        if self._kind in (Kind.DECODE, Kind.SPECULATIVE):
            self.decode.rotate_store_and_attend(qkv, heads, places, kv, out)
        else:
            self._store_then_attend(qkv, heads, places, kv, out)
        if self._gate:
            self._gate(qkv, out)
        return out

    def store(self, keys_values: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> None:
        self._rotate.store(keys_values, heads.qk_norms, places, kv)

    def _store_then_attend(
        self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor, out: Tensor
    ) -> None:
        dim = kv.shape[-1]
        if self._planned:  # FlashInfer may read K and V from `qkv`
            _general_rotate(self._heads, qkv, heads, places, kv)
        else:
            self._rotate(qkv, heads.qk_norms, places, kv)
        if self._kind is not Kind.PREFILL:
            self.decode.attend(qkv, kv, out, heads.sinks)
        for planned in self._planned:
            planned(qkv.view(len(qkv), -1, dim), kv, heads.sinks, out.view(len(qkv), -1, dim))
        if not (self._planned or self._kind.only_decodes):
            self._chunks.attend(qkv, kv, out, sinks=heads.sinks)
