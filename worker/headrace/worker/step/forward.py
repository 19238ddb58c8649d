"""The forward pass over a step's batch: padded to a CUDA graph's size, staged, launched."""

from torch import Tensor

from headrace.wire.plan import Plan
from headrace.worker.base.batch import Batch, Ints, Kind, empty_batch
from headrace.worker.base.draws import INDEX
from headrace.worker.model.decoder import Decoder
from headrace.worker.step.graphs import Graphs, round_up
from headrace.worker.step.inputs import Inputs
from headrace.worker.step.pools import Pools
from headrace.worker.step.sharing import with_sharing
from headrace.worker.step.tables import Tables


class Forward:
    def __init__(self, decoder: Decoder, tables: Tables) -> None:
        device, limits = tables.device, tables.limits
        self.decoder, self.device, self.limits, self.tables = decoder, device, limits, tables
        self.inputs, self.graphs = Inputs(device, limits), Graphs(device, limits)
        shape = limits.max_batch_tokens, decoder.spec.hidden_size
        self.hidden = decoder.weights.embedding.new_zeros(shape)
        self.pools = Pools(decoder.spec, limits.block_size, self.hidden.dtype, device.torch)

    def run(self, plan: Plan, shares_prefixes: bool = True) -> Batch:
        """Leaves the final states in `hidden`, and returns the runs without their padding."""
        batch = runs = self.tables.batch(plan)
        draws = self.tables.draws(plan, round_up(sum(plan.samples), self.graphs.row_sizes))
        least_saving = self.decoder.mixers.least_shared_saving
        if shares_prefixes and least_saving is not None:
            batch = runs = with_sharing(runs, self.limits, least_saving)
        kind, graphs, sampling = runs.kind, self.graphs, self.tables.sampling
        sizes = graphs.row_sizes if kind.only_decodes else graphs.prefill_sizes
        tokens = round_up(runs.tokens, sizes)
        if graphs.has(self._launch_graphed, kind, tokens):
            batch = runs.for_graph(tokens, self.tables.spare_row, self.limits.block_size)
        self.stage(batch, draws)
        with self.device.span(kind.value):
            if batch.graphed:
                graphs.run(self._launch_graphed, kind, tokens)
            elif kind.only_decodes or any(sampling[row].prompt_logprobs for row in plan.rows):
                self.launch(batch.tokens)
            else:
                self.launch(batch.tokens, wanted=self.inputs.draws[: len(draws), INDEX])
        return runs

    def stage(self, batch: Batch, draws: Ints) -> None:
        self.inputs.stage(draws, batch.places)
        self.decoder.mixers.prepare(batch)

    def launch(self, tokens: int, wanted: Tensor | None = None) -> None:
        hidden, places = self.hidden[:tokens], self.inputs.places[:tokens]
        self.decoder.embed(self.tables.tokens, places, hidden)
        self.decoder.forward(hidden, places, self.pools.by_layer, wanted)

    def bytes_read(self, kv_tokens: int, tokens: int = 1) -> int:
        kv_bytes = kv_tokens * self.pools.block_bytes // self.limits.block_size
        return self.decoder.weights.step_bytes(tokens) + kv_bytes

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
        padding = empty_batch(kind).for_graph(tokens, self.tables.spare_row, self.limits.block_size)
        self.stage(padding, self.tables.draws(Plan(), 0))
        self.graphs.capture(self._launch_graphed, kind, tokens)

    def _launch_graphed(self, kind: Kind, tokens: int) -> None:
        """The mixers have the kind from `stage`. Here it only tells graphs apart."""
        self.launch(tokens)
