"""Turns a plan into work on the device, without ever waiting for it."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.wire.plan import Plan, Result
from headrace.worker.base.batch import PLACE_FIELDS, Batch, Ints, Kind, empty_batch
from headrace.worker.base.draws import DRAW_FIELDS, INDEX, NEXT_POSITION, any_filters
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.seam import Device, Launch, Limits
from headrace.worker.step.host_pool import HostPool
from headrace.worker.step.logprobs import DrawnLogprobs, prompt_logprobs
from headrace.worker.step.penalties import Penalties
from headrace.worker.step.sharing import read_tokens, with_sharing
from headrace.worker.step.tables import Tables

# Waits for its step to end.
PendingResult = Callable[[], Result]


class Runner:
    def __init__(
        self,
        decoder: Decoder,
        device: Device,
        limits: Limits,
        kv_pool: Tensor,
        tables: Tables | None = None,
    ) -> None:
        self.decoder = decoder
        self.device = device
        self.limits = limits
        self.kv_pool = kv_pool  # [layers, blocks, 2, kv_heads, block_size, head_dim]
        self.host_pool: HostPool | None = None
        self.tables = tables or Tables(device, limits)
        self.row_sizes = _row_sizes(limits.max_running)
        self.prefill_sizes = [
            size for size in device.graphed_prefill_sizes if size <= limits.max_batch_tokens
        ]
        self._forward_graphs: dict[tuple[Kind, int], Launch] = {}
        self._sampling_graphs: dict[tuple[int, bool], Launch] = {}
        self._weight_bytes = decoder.weights.step_bytes
        self._token_bytes = kv_pool[:, 0, :, :, 0].nbytes

        # Graphs read and write these at fixed addresses. One upload fills draws and places.
        self._draw_words = limits.max_running * DRAW_FIELDS
        words = self._draw_words + limits.max_batch_tokens * PLACE_FIELDS
        self._inputs = torch.zeros(words, dtype=torch.int32, device=device.torch)
        self.draws = self._inputs[: self._draw_words].view(-1, DRAW_FIELDS)
        self.places = self._inputs[self._draw_words :].view(-1, PLACE_FIELDS)
        self.drawn = self._inputs.new_zeros(limits.max_running)
        embedding = decoder.weights.embedding
        self.hidden = embedding.new_zeros(limits.max_batch_tokens, embedding.shape[1])

    def run(self, plan: Plan) -> PendingResult:
        timer = self.device.start_timer()
        self.tables.apply(plan)
        host_pool = self.host_pool
        with host_pool.around_runs(plan) if host_pool else nullcontext():
            if self.decoder.attention.reads_unwritten_slots:
                self._clear_new_blocks(plan)
            read = self.compute(plan)
        wait = timer.stop()

        def result() -> Result:
            step_s, outcome = wait(), read()
            outcome.step_s = step_s
            outcome.transfers_done = host_pool.transfers_done() if host_pool else 0
            return outcome

        return result

    def compute(self, plan: Plan) -> Callable[[], Result]:
        """Launches the runs. Their result may be read once the device is done with them."""
        (draws, batch), sampled = self.forward_runs(plan), sum(plan.samples)
        logprobs = DrawnLogprobs(self.tables, draws, self.device)
        if sampled:
            with self.device.span("sample"):
                self.sample(draws, logprobs)
        drawn = self.device.download(self.drawn[:sampled])
        of_prompts = prompt_logprobs(plan, self.tables, self.hidden, self.decoder.logits)
        of_prompts = {row: self.device.download(each) for row, each in of_prompts.items()}
        return lambda: Result(
            tokens=drawn.tolist(),
            counts=[1] * sampled,
            logprobs=logprobs.read(),
            prompt_logprobs={row: each.tolist() for row, each in of_prompts.items()},
            bytes_read=self.bytes_read(read_tokens(batch)),
        )

    def forward_runs(self, plan: Plan) -> tuple[Ints, Batch]:
        """Returns the draws that it has staged, and the runs without their padding."""
        runs = self.tables.batch(plan)
        draws = self.tables.draws(plan, _round_up(sum(plan.samples), self.row_sizes))
        if (least_saving := self.decoder.attention.least_shared_saving) is not None:
            runs = with_sharing(runs, self.limits, least_saving)
        batch = self._padded(runs)
        self.stage(batch, draws)
        with self.device.span(batch.kind.value):
            if batch.graphed:
                self._forward_graphs[batch.kind, batch.tokens]()
            elif batch.kind.only_decodes or self._scores_a_prompt(plan):
                self.forward(batch.tokens)
            else:
                self.forward(batch.tokens, wanted=self.draws[: len(draws), INDEX])
        return draws, runs

    def bytes_read(self, kv_tokens: int) -> int:
        return self._weight_bytes + kv_tokens * self._token_bytes

    def capture_graphs(self) -> None:
        """Largest first, so that the smaller graphs fit in the memory that those took."""
        shapes = [(kind, n) for n in self.prefill_sizes for kind in (Kind.PREFILL, Kind.MIXED)]
        shapes += [(Kind.DECODE, rows) for rows in self.row_sizes]
        if self.decoder.attention.least_shared_saving is not None:
            shapes += [(Kind.SHARED, rows) for rows in self.row_sizes if rows > 1]
        for rows in reversed(self.row_sizes):
            self.capture_sampling(rows)
        for kind, tokens in sorted(shapes, key=lambda shape: -shape[1]):
            self.capture_forward(kind, tokens)

    def drop_graphs(self) -> None:
        self._forward_graphs.clear()
        self._sampling_graphs.clear()

    def capture_forward(self, kind: Kind, tokens: int) -> None:
        batch = empty_batch(kind).padded(tokens, self.tables.spare_row, self.limits.block_size)
        self.stage(replace(batch, graphed=True), self._padding_draws(0))
        self._forward_graphs[kind, tokens] = self.device.capture(partial(self.forward, tokens))

    def capture_sampling(self, rows: int) -> None:
        self.device.upload(self._inputs, self._padding_draws(rows).ravel())
        for filtered in (False, True):
            launch = partial(self.sample_plainly, rows, filtered)
            self._sampling_graphs[rows, filtered] = self.device.capture(launch)

    def _clear_new_blocks(self, plan: Plan) -> None:
        starts, size = dict(zip(plan.rows, plan.starts, strict=True)), self.limits.block_size
        joined = [
            each for join in plan.joins for each in join.blocks[-(-starts[join.row] // size) :]
        ]
        if blocks := plan.block_ids + joined:
            self.kv_pool.view(torch.uint8).index_fill_(1, self.device.tensor(np.array(blocks)), 0)

    def _padded(self, batch: Batch) -> Batch:
        sizes = self.row_sizes if batch.kind.only_decodes else self.prefill_sizes
        tokens = _round_up(batch.tokens, sizes)
        if (batch.kind, tokens) not in self._forward_graphs:
            return batch
        if tokens > batch.tokens:
            batch = batch.padded(tokens, self.tables.spare_row, self.limits.block_size)
        return replace(batch, graphed=True)

    def _scores_a_prompt(self, plan: Plan) -> bool:
        return any(self.tables.sampling[row].prompt_logprobs for row in plan.rows)

    def _padding_draws(self, rows: int) -> Ints:
        return self.tables.draws(Plan([], [], [], [], [], [], []), rows)

    def stage(self, batch: Batch, draws: Ints) -> None:
        inputs = np.zeros(self._draw_words + batch.places.size, np.int32)
        inputs[: draws.size] = draws.ravel()
        inputs[self._draw_words :] = batch.places.ravel()
        self.device.upload(self._inputs, inputs)
        self.decoder.attention.prepare(batch)

    def forward(self, tokens: int, wanted: Tensor | None = None) -> None:
        hidden, places = self.hidden[:tokens], self.places[:tokens]
        self.decoder.ops.embed(self.decoder.weights.embedding, self.tables.tokens, places, hidden)
        self.decoder.forward(hidden, places, self.kv_pool, wanted)

    def sample(self, draws: Ints, logprobs: DrawnLogprobs) -> None:
        rows, filtered = len(draws), any_filters(draws)
        penalties = Penalties(self.tables, draws)
        if not (penalties or logprobs) and (graph := self._sampling_graphs.get((rows, filtered))):
            graph()
            return
        logits = self._logits(rows)
        if logprobs:
            logprobs.measure(logits)
        penalties.apply(logits, self.draws[:, NEXT_POSITION], self.device)
        self._draw(logits, filtered)
        if logprobs:
            logprobs.download(self.drawn)

    def sample_plainly(self, rows: int, filtered: bool) -> None:
        self._draw(self._logits(rows), filtered)

    def _logits(self, rows: int) -> Tensor:
        return self.decoder.logits(self.hidden[self.draws[:rows, INDEX]])

    def _draw(self, logits: Tensor, filtered: bool) -> None:
        draws, drawn = self.draws[: len(logits)], self.drawn[: len(logits)]
        self.decoder.ops.draw(logits, draws, filtered, self.tables.tokens, drawn)


def _row_sizes(max_running: int) -> list[int]:
    """Padded batch sizes: powers of two up to 32, then steps of 32, then of 128 from 256."""
    sizes = [1, 2, 4, 8, 16, *range(32, 256, 32), *range(256, max_running, 128)]
    return [size for size in sizes if size < max_running] + [max_running]


def _round_up(count: int, sizes: list[int]) -> int:
    """The smallest size that holds `count`, or `count` itself if none does."""
    index = bisect_left(sizes, count)
    return sizes[index] if index < len(sizes) else count
