"""Attention on a GPU: which kernel takes which of a step's runs."""

from torch import Tensor

from headrace.worker.backends.cuda.paged import PagedAttention, Planned
from headrace.worker.base.batch import Batch, Kind
from headrace.worker.kernels.attention.chunk_attention import ChunkAttention
from headrace.worker.kernels.attention.decode_attention import DecodeAttention
from headrace.worker.kernels.attention.general_rotate import rotate_and_store
from headrace.worker.kernels.attention.heads import Heads
from headrace.worker.kernels.attention.rotate import Rotate
from headrace.worker.kernels.attention.work import plan_chunks
from headrace.worker.model.weights import HeadWeights


class GeneralAttention:
    least_shared_saving: int | None = None
    follows_places = False  # FlashInfer plans on the host

    def __init__(self, rope: Tensor, decode: PagedAttention, chunks: PagedAttention) -> None:
        self._rope = rope
        self._decode = decode
        self._chunks = chunks
        self.reads_unwritten_slots = chunks.reads_unwritten_slots
        self._planned: list[Planned] = []

    def prepare(self, batch: Batch) -> None:
        # A graph cannot move the border between two kernels, so there one takes a mixed batch.
        decodes = 0 if batch.graphed and batch.kind is Kind.MIXED else batch.decodes
        parts = (self._decode, slice(0, decodes)), (self._chunks, slice(decodes, len(batch.counts)))
        self._planned = [each for paged, runs in parts for each in paged.plan(batch, runs)]

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        q = rotate_and_store(qkv, heads.qk_norms, self._rope, places, kv)
        out = q.new_empty(q.shape)
        for planned in self._planned:
            planned(qkv.view(len(q), -1, q.shape[2]), kv, out)
        return out.flatten(1)


class HopperAttention:
    follows_places = True

    def __init__(self, heads: Heads, part_tokens: int, long_chunks: PagedAttention) -> None:
        self.decode = DecodeAttention(heads, part_tokens)
        # Sharing adds two launches a layer, which take as long as reading about this many tokens.
        self.least_shared_saving = 16384 if self.decode.can_share else None
        self._rope, self._window = heads.rope, heads.spec.window
        self._rotate = Rotate(heads)
        self._short_chunks = ChunkAttention(heads, prefixes=False)
        self._long_chunks = long_chunks
        self.reads_unwritten_slots = long_chunks.reads_unwritten_slots
        self._kind = Kind.DECODE
        self._planned: list[Planned] = []  # FlashInfer's part

    def prepare(self, batch: Batch) -> None:
        self._kind, self._planned = batch.kind, []
        if batch.kind is not Kind.PREFILL:
            self.decode.prepare(batch)
        if batch.kind.only_decodes:
            return
        if batch.graphed:
            chunks = self._short_chunks
            chunks.prepare(plan_chunks(batch, chunks.most_queries, self._window))
        else:
            self._planned = self._long_chunks.plan(batch, slice(batch.decodes, len(batch.counts)))

    def attend(self, qkv: Tensor, heads: HeadWeights, places: Tensor, kv: Tensor) -> Tensor:
        _, _, kv_heads, _, dim = kv.shape
        out = qkv.new_empty(len(qkv), qkv.shape[1] - 2 * kv_heads * dim)
        if self._kind in (Kind.DECODE, Kind.SPECULATIVE):
            self.decode.rotate_store_and_attend(qkv, heads.qk_norms, places, kv, out)
            return out
        if self._planned:  # FlashInfer may read K and V from `qkv`
            rotate_and_store(qkv, heads.qk_norms, self._rope, places, kv)
        else:
            self._rotate(qkv, heads.qk_norms, places, kv)
        if self._kind is not Kind.PREFILL:
            self.decode.attend(qkv, kv, out)
        for planned in self._planned:
            planned(qkv.view(len(qkv), -1, dim), kv, out.view(len(qkv), -1, dim))
        if not (self._planned or self._kind.only_decodes):
            self._short_chunks.attend(qkv, kv, out)
        return out
