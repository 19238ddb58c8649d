"""FlashInfer's paged attention: planned once a step, outside the graph, and run in each layer."""

from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from flashinfer import BatchPrefillWithPagedKVCacheWrapper, BatchPrefillWithRaggedKVCacheWrapper
from torch import Tensor
from torch.nn import functional as F

from headrace.worker.backends.cuda.device import pinned
from headrace.worker.base.batch import Batch, offsets
from headrace.worker.base.packed import FP8
from headrace.worker.kernels.attention.general_attention import Planned, merge
from headrace.worker.kernels.attention.heads import Heads

HEAD_SIZES = (64, 128, 256)
Version = Literal["fa2", "fa3"]


class PagedAttention:
    """Holds one plan at a time. FlashAttention-2 packs a GQA group together, so it decodes too."""

    def __init__(
        self, heads: Heads, dtype: torch.dtype, version: Version, pdl: bool | None = None
    ) -> None:
        """With None for `pdl`, FlashInfer uses it where the card has it."""
        spec, limits, device = heads.spec, heads.limits, heads.device
        dim = next(size for size in HEAD_SIZES if size >= spec.head_dim)
        self._shape = spec.heads, spec.kv_heads, dim, limits.block_size
        self._padding = dim - spec.head_dim
        self.reads_unwritten_slots = bool(self._padding)
        self._options = {
            "q_data_type": dtype,
            "kv_data_type": FP8 if spec.fp8_kv else dtype,
            "sm_scale": spec.scale,
            "window_left": (spec.window or 0) - 1,
        }
        self._pdl = pdl
        self._limits = limits
        self._device = device
        self._reads_unpaged = version == "fa3" and not self._padding
        self._version = version = "fa2" if spec.fp8_kv else version  # FA3 needs FP8 Q
        blocks = limits.max_running * limits.blocks_per_row + limits.max_batch_tokens
        self._blocks = torch.zeros(blocks, dtype=torch.int32, device=device.torch)
        # FA2 cuts long histories to fill the card (split-KV), and keeps partials for each cut. A
        # graph reserves a tile of 16 rows for each run, and a row for each token.
        rows = max(17 * limits.max_running, 128 * (2 * heads.sm_count // spec.kv_heads + 1))
        floats = rows * spec.heads * (dim + 2) if version == "fa2" else 1024
        self._workspace = self._blocks.new_zeros(4 * floats, dtype=torch.uint8)
        self._eager = BatchPrefillWithPagedKVCacheWrapper(self._workspace, "HND", backend=version)
        self._unpaged = BatchPrefillWithRaggedKVCacheWrapper(self._workspace, backend="fa3")
        self._by_graph: dict[int, Any] = {}

    def plan(self, batch: Batch, runs: slice) -> list[Planned]:
        border = runs.stop  # from here on, no run has a history
        if self._reads_unpaged and not batch.graphed:
            while border > runs.start and batch.counts[border - 1] == batch.lengths[border - 1]:
                border -= 1
        parts = (self._plan_paged, runs.start, border), (self._plan_unpaged, border, runs.stop)
        return [plan(batch, slice(start, stop)) for plan, start, stop in parts if start < stop]

    def _plan_paged(self, batch: Batch, runs: slice) -> Planned:
        ends = slice(runs.start, runs.stop + 1)
        queries, block_offsets = offsets(batch.counts)[ends], batch.block_offsets[ends]
        self._device.upload(self._blocks, batch.blocks[block_offsets[0] : block_offsets[-1]])
        block_offsets, lengths = block_offsets - block_offsets[0], batch.lengths[runs]
        if batch.graphed:
            assert runs.start == 0, "FA2 writes its results from the first token on"
            # A graph's wrapper takes all of its tokens and a fixed number of runs; some are empty.
            most_runs = min(batch.tokens, self._limits.max_running + 1)
            wrapper, tokens = self._graph_wrapper(batch.tokens, most_runs), slice(None)
            empty = np.zeros(most_runs - len(lengths), np.int32)
            queries = np.concatenate([queries, empty + queries[-1]])
            block_offsets = np.concatenate([block_offsets, empty + block_offsets[-1]])
            lengths = np.concatenate([lengths, empty])
        else:
            wrapper, tokens = self._eager, slice(int(queries[0]), int(queries[-1]))
            queries = queries - queries[0]
        chunks = runs.stop > batch.decodes
        wrapper.plan(
            pinned(queries),
            pinned(block_offsets),
            self._blocks[: block_offsets[-1]],
            pinned((lengths - 1) % self._limits.block_size + 1),
            *self._shape,
            causal=chunks,
            seq_lens=pinned(lengths),
            # Cutting would need room for the most tiles that a graph of chunks could ever have.
            disable_split_kv=chunks and batch.graphed and self._version == "fa2",
            **self._options,
        )
        return partial(self._run_paged, wrapper, tokens)

    def _run_paged(
        self,
        wrapper: Any,
        tokens: slice,
        qkv: Tensor,
        kv: Tensor,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        q, out = qkv[tokens, : self._shape[0]], out[tokens]
        if not self._padding:
            self._run(wrapper, (q, kv), sinks, out)
            return
        # A padded head runs on into the next token's. Zeros in Q cancel that in the keys, and what
        # it gives in the values is dropped, so the pool itself needs no padding.
        overlapping = kv.as_strided((*kv.shape[:-1], self._shape[2]), kv.stride())
        padded = F.pad(q, (0, self._padding))
        self._run(wrapper, (padded, overlapping), sinks, attended := torch.empty_like(padded))
        out.copy_(attended[:, :, : q.shape[2]])

    def _plan_unpaged(self, batch: Batch, runs: slice) -> Planned:
        """Runs with no history read the step's own K and V, which FA3 does a sixth faster."""
        heads, kv_heads, dim, _ = self._shape
        ends = offsets(batch.counts)[runs.start : runs.stop + 1]
        tokens, bounds = slice(int(ends[0]), int(ends[-1])), pinned(ends - ends[0])
        wrapper = self._unpaged
        options = self._options | {"kv_data_type": self._options["q_data_type"]}
        wrapper.plan(bounds, bounds, heads, kv_heads, dim, causal=True, **options)
        sizes = [heads, kv_heads, kv_heads]
        return lambda qkv, _, sinks, out: self._run(
            wrapper, qkv[tokens, : sum(sizes)].split(sizes, dim=1), sinks, out[tokens]
        )

    def _graph_wrapper(self, tokens: int, runs: int) -> Any:
        if tokens not in self._by_graph:
            self._by_graph[tokens] = BatchPrefillWithPagedKVCacheWrapper(
                self._workspace,
                "HND",
                use_cuda_graph=True,
                qo_indptr_buf=self._blocks.new_zeros(runs + 1),
                paged_kv_indptr_buf=self._blocks.new_zeros(runs + 1),
                paged_kv_indices_buf=self._blocks,
                paged_kv_last_page_len_buf=self._blocks.new_zeros(runs),
                backend=self._version,
                max_total_num_rows=tokens,
            )
        return self._by_graph[tokens]

    def _run(
        self, wrapper: Any, inputs: tuple[Tensor, ...], sinks: Tensor | None, out: Tensor
    ) -> None:
        if sinks is None:
            wrapper.run(*inputs, out=out, enable_pdl=self._pdl)
        else:  # FlashInfer's own sinks would be another module to compile
            _, log_masses = wrapper.run(*inputs, out=out, return_lse=True, enable_pdl=self._pdl)
            merge(out, log_masses, sinks, out)
