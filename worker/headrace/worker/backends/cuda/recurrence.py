"""Gated DeltaNet on a GPU: which kernel takes which of a step's runs."""

import numpy as np
from torch import Tensor

from headrace.wire.errors import StartupError
from headrace.worker.base.batch import Batch, Kind, Limits
from headrace.worker.base.device import Device
from headrace.worker.kernels.recurrent.chunked import LEAST_TOKENS, Chunked
from headrace.worker.kernels.recurrent.delta_chunks import DeltaChunks
from headrace.worker.kernels.recurrent.delta_step import DeltaStep
from headrace.worker.kernels.recurrent.general_step import GeneralStep
from headrace.worker.kernels.recurrent.operands import Operands
from headrace.worker.kernels.recurrent.work import COUNT, RunList, flushes_of, runs_of
from headrace.worker.model.specs import DeltaNetSpec
from headrace.worker.model.weights import DeltaWeights


class CudaRecurrence:
    def __init__(
        self,
        spec: DeltaNetSpec,
        limits: Limits,
        device: Device,
        step: DeltaStep | GeneralStep,
        scan_stages: int,
    ) -> None:
        if not Chunked.covers(spec):
            raise StartupError(
                f"recurrent heads of {spec.key_dim} by {spec.value_dim} with a convolution of "
                f"{spec.conv_width} do not run on a GPU; up to 128 by 128 and {LEAST_TOKENS} do"
            )
        self._spec, self._step, self._most_drafts = spec, step, limits.drafts.tokens
        self.log_tokens = step.log_tokens
        self._chunked = (
            DeltaChunks(spec, device, limits.max_batch_tokens, step.sm_count)
            if isinstance(step, DeltaStep) and DeltaChunks.covers(spec)
            else Chunked(spec, device, limits.max_batch_tokens, scan_stages)
        )
        most_runs = max(limits.max_running + 1, self._most_drafts)  # one may be padding
        most_runs += limits.max_batch_tokens // LEAST_TOKENS  # for snapshots' flushes
        self._short = RunList(device, most_runs)
        self._tickets = self._short.records.new_zeros(most_runs, spec.key_heads)
        self._speculative = self._has_chunks = False
        # Each layer's drafts, from `mix` to `keep`. Graphs share the memory of their activations.
        self._unconfirmed: dict[DeltaWeights, Tensor] = {}

    def prepare(self, batch: Batch) -> None:
        # A graph keeps its launches, so they follow from its kind and size alone.
        self._speculative = batch.kind is Kind.SPECULATIVE
        self._has_chunks = not batch.kind.only_decodes and batch.tokens >= LEAST_TOKENS
        runs = runs_of(batch)
        if self._has_chunks:
            long = runs[:, COUNT] >= LEAST_TOKENS
            graphed_tokens = batch.tokens if batch.graphed else None
            self._chunked.prepare(runs[long], batch.snapshots, graphed_tokens)
            # The chunked kernels know only matrices.
            flushes = [flushes_of(runs[long], batch.snapshots)] if self.log_tokens else []
            runs = np.concatenate([runs[~long], *flushes])
        self._short.upload(runs)

    def mix(
        self, qkv: Tensor, gates: Tensor | None, heads: DeltaWeights, places: Tensor, states: Tensor
    ) -> Tensor:
        spec, operands = self._spec, Operands(qkv, gates, heads, places, states)
        out = qkv.new_empty(len(qkv), spec.value_heads * spec.value_dim)
        saved = self._drafts(heads, len(qkv)) if self._speculative else None
        self._step(self._short.records, self._tickets, operands, out, saved)
        if self._has_chunks:
            self._chunked(operands, out)
        return out

    def keep(self, heads: DeltaWeights, places: Tensor, states: Tensor, accepted: Tensor) -> None:
        operands = Operands(self._drafts(heads, len(places)), None, heads, places, states)
        self._step.keep(self._short.records, self._tickets, operands, accepted)

    def _drafts(self, heads: DeltaWeights, tokens: int) -> Tensor:
        if heads not in self._unconfirmed:  # in the launch that comes before a capture
            spec = self._spec
            width = spec.channels + spec.value_heads * (spec.value_dim + 2)
            self._unconfirmed[heads] = heads.conv.new_zeros(self._most_drafts, width)
        return self._unconfirmed[heads][:tokens]
