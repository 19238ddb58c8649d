"""The forward pass over a step's batch: padded to a CUDA graph's size, staged, launched."""

from typing import Protocol

from msgspec.structs import replace
from torch import Tensor

from headrace.wire.plan import Plan
from headrace.worker.base.batch import Batch, Ints, Kind, empty_batch
from headrace.worker.base.draws import INDEX
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.specs import LayerSpec
from headrace.worker.step.graphs import Graphs, round_up
from headrace.worker.step.inputs import Inputs
from headrace.worker.step.pools import Pools
from headrace.worker.step.routing import Routing
from headrace.worker.step.sharing import saved_tokens, with_sharing
from headrace.worker.step.tables import Tables


class Head(Protocol):
    """A draft head, which makes its KV of the model's states."""

    taps: dict[int, Tensor]  # by the model's layer. Without any, it reads the final states.

    def before_plan(self, plan: Plan) -> None:
        """Sees every plan, before its joins and transfers."""

    def follow(self, plan: Plan) -> None:
        """After a plain step's draws."""


class Forward:
    routing: Routing | None = None  # if the server has room for adapters
    head: Head | None = None

    def __init__(
        self,
        decoder: Decoder,
        tables: Tables,
        is_draft: bool = False,
        head_layers: tuple[LayerSpec, ...] = (),
    ) -> None:
        """A draft model reads whole histories as it catches up, so it uses only the first cache."""
        device, limits = tables.device, tables.limits
        self.decoder, self.device, self.limits, self.tables = decoder, device, limits, tables
        self.windows = windows = tables.windows[:1] if is_draft else tables.windows
        self.has_states = decoder.spec.recurrent is not None
        self._batch_count = len(windows) + self.has_states
        self.inputs, self.graphs = Inputs(device, limits, self._batch_count), Graphs(device, limits)
        shape = limits.max_batch_tokens, decoder.spec.hidden_size
        self.hidden = decoder.weights.embedding.new_zeros(shape)
        recurrence = decoder.mixers.recurrence
        self.pools = Pools(
            *(decoder.spec, limits.block_size, self.hidden.dtype, device.torch, windows),
            *(head_layers, recurrence.log_tokens if recurrence else 0),
        )
        self.staged: list[Batch] = []

    def apply(self, plan: Plan) -> None:
        """Its joins and new blocks."""
        if self.head:
            self.head.before_plan(plan)
        self.tables.apply(plan)

    def run(self, plan: Plan, shares_prefixes: bool = True) -> Batch:
        """Leaves the final states in `hidden`, and returns the first cache's unpadded runs."""
        batches = self.batches(plan)
        draws = self.tables.draws(plan, round_up(sum(plan.samples), self.graphs.row_sizes))
        least_saving = self.decoder.mixers.least_shared_saving
        if shares_prefixes and least_saving is not None:
            paged, states = batches[: len(self.windows)], batches[len(self.windows) :]
            # Only the kernels for prompts leave snapshots.
            batches = with_sharing(paged, self.limits, least_saving, bool(plan.snapshots))
            # Attention may take a chunk's tokens as runs of their own, but a recurrence cannot.
            batches += [replace(each, kind=batches[0].kind) for each in states]
        runs = batches[0]
        kind, graphs = runs.kind, self.graphs
        sizes = graphs.row_sizes if kind.only_decodes else graphs.prefill_sizes
        tokens = round_up(runs.tokens, sizes)
        if graphed := graphs.has(self._launch_graphed, kind, tokens):
            batches = self._for_graph(batches, tokens)
        self.stage(batches, draws)
        with self.device.span(kind.value):
            if graphed:
                graphs.run(self._launch_graphed, kind, tokens)
            elif kind.only_decodes or self._reads_whole_chunks(plan) or self._has_adapters:
                self.launch(runs.tokens)
            else:
                self.launch(runs.tokens, wanted=self.inputs.draws[: len(draws), INDEX])
        return runs

    def batches(self, plan: Plan) -> list[Batch]:
        """One for each cache, and then one for any recurrent states."""
        batches = [self.tables.batch(plan, cache) for cache in range(len(self.windows))]
        return [*batches, self.tables.of_states(plan, batches[0])] if self.has_states else batches

    def stage(self, batches: list[Batch], draws: Ints) -> None:
        self.staged = batches
        self.inputs.stage(draws, batches)
        if self.routing:
            self.routing.stage(batches[0])
        self.decoder.mixers.prepare(batches, self.windows)

    def launch(self, tokens: int, wanted: Tensor | None = None) -> None:
        hidden, places = self.hidden[:tokens], self.inputs.places(tokens).unbind()
        self.decoder.embed(self.tables.tokens, places[0], hidden)
        by_layer = [places[cache] for cache in self.pools.cache_of_layer]
        taps = self.head.taps if self.head else None
        self.decoder.forward(hidden, by_layer, self.pools.by_layer, wanted, taps)

    def bytes_read(self, runs: Batch, rows: int) -> int:
        """What is written of the recurrent states counts too."""
        kv_bytes = self.pools.bytes_read(runs.lengths, runs.counts, saved_tokens(runs.shared))
        state_bytes = rows * self.pools.state_traffic_bytes
        return self.decoder.weights.step_bytes(runs.tokens) + kv_bytes + state_bytes

    def capture_all(self) -> None:
        """Largest first, so that the smaller graphs fit in the memory that those took."""
        graphs = self.graphs
        shapes = [(kind, n) for n in graphs.prefill_sizes for kind in (Kind.PREFILL, Kind.MIXED)]
        shapes += [(Kind.DECODE, rows) for rows in graphs.row_sizes]
        if self.decoder.mixers.least_shared_saving is not None:
            shapes += [(Kind.SHARED, rows) for rows in graphs.row_sizes if rows > 1]
        for kind, tokens in sorted(shapes, key=lambda shape: -shape[1]):
            self.capture(kind, tokens)

    def capture(self, kind: Kind, tokens: int) -> None:
        self.stage_padding(kind, tokens)
        self.graphs.capture(self._launch_graphed, kind, tokens)

    def stage_padding(self, kind: Kind, tokens: int) -> None:
        self.stage_without_draws([empty_batch(kind)] * self._batch_count, tokens)

    def stage_without_draws(self, batches: list[Batch], padded_to: int) -> None:
        self.stage(self._for_graph(batches, padded_to), self.tables.draws(Plan(), 0))

    @property
    def _has_adapters(self) -> bool:
        """Their routes are those of the whole batch, so no token may stop early."""
        return bool(self.routing and self.routing.ops.active)

    def _reads_whole_chunks(self, plan: Plan) -> bool:
        if self.head and not self.head.taps:
            return True
        rows = self.tables.read_out.intersection(plan.rows)
        return any(self.tables.sampling[row].first_read is not None for row in rows)

    def _for_graph(self, batches: list[Batch], tokens: int) -> list[Batch]:
        spare_row, block_size = self.tables.spare_row, self.limits.block_size
        return [each.for_graph(tokens, spare_row, block_size) for each in batches]

    def _launch_graphed(self, kind: Kind, tokens: int) -> None:
        """The mixers have the kind from `stage`. Here it only tells graphs apart."""
        self.launch(tokens)
