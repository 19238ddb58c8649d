"""A runner that also takes speculative plans.

A draw depends only on the seed, the position and the logits. So the model draws at every draft's
position as it would have anyway, and a draft is accepted if it equals what was drawn before it.
The tokens are those that plain steps give, greedy or sampled, whatever the drafts were.
"""

from collections.abc import Callable
from functools import partial
from typing import Protocol

import torch
from msgspec.structs import replace
from torch import Tensor

from headrace.wire.plan import (
    DRAFT_COUNTS,
    MAX_SPECULATIVE_ROWS,
    MAX_SPECULATIVE_TOKENS,
    Plan,
    Result,
)
from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.seam import Device, Launch, Limits
from headrace.worker.speculation.placing import Placer, idle_plan
from headrace.worker.step.logprobs import DrawnLogprobs
from headrace.worker.step.runner import Runner
from headrace.worker.step.tables import Tables


class Drafter(Protocol):
    """Writes drafts into the token table, behind each row's last token, by either of two ways."""

    needs_positions: bool  # on the host

    def capture_graphs(self) -> None: ...

    def before_step(self, plan: Plan) -> bool:
        """Sees every plan. False if it cannot draft yet: what the table holds then stands in."""

    def inside_graph(self, places: Tensor, table: Tensor) -> None:
        """`places` is [rows, 1 + drafts, PLACE_FIELDS]."""


class Verifier(Runner):
    def __init__(
        self,
        decoder: Decoder,
        device: Device,
        limits: Limits,
        kv_pool: Tensor,
        tables: Tables,
        drafter: Drafter,
    ) -> None:
        super().__init__(decoder, device, limits, kv_pool, tables)
        self.drafter = drafter
        self._placer = Placer(self)
        self._drafted = self.drawn.new_zeros(MAX_SPECULATIVE_TOKENS)
        self._accepted = tables.rejected.new_zeros(MAX_SPECULATIVE_ROWS)
        self._graphs: dict[tuple[int, int], tuple[Launch, Launch]] = {}  # by rows and width

    def compute(self, plan: Plan) -> Callable[[], Result]:
        follows = self.decoder.attention.follows_places and not self.drafter.needs_positions
        if any(plan.slacks) and not follows:
            plan = self._wait_for_positions(plan)
        ready = self.drafter.before_step(plan)
        if not plan.slacks:
            return super().compute(plan)
        rows, width = len(plan.rows), 1 + plan.drafts
        forward, accept = self._graphs[rows, width]
        draws = self._placer.stage(plan, 0, width, drawing=width)
        logprobs = DrawnLogprobs(self.tables, draws, self.device)
        with self.device.span("verify"):
            forward()
            self.sample(draws, logprobs)
            accept()
        drawn = self.device.download(self.drawn[: rows * width])
        accepted = self.device.download(self._accepted[:rows])

        def result() -> Result:
            tokens, asked = drawn.tolist(), logprobs.read()
            counts = [1 + each for each in accepted.tolist()]
            held = [run * width + n for run, count in enumerate(counts) for n in range(count)]
            return Result(
                tokens=[tokens[draw] for draw in held],
                counts=counts,
                logprobs={index: asked[draw] for index, draw in enumerate(held) if draw in asked},
                bytes_read=self.bytes_read(sum(plan.starts)),
                catching_up=not ready,
            )

        return result

    def capture_graphs(self) -> None:
        super().capture_graphs()
        self.drafter.capture_graphs()
        shapes = [
            (rows, 1 + drafts)
            for rows in range(MAX_SPECULATIVE_ROWS, 0, -1)  # the smaller reuse the larger's memory
            for drafts in DRAFT_COUNTS
            if rows * (1 + drafts) <= MAX_SPECULATIVE_TOKENS
        ]
        for tokens in {rows * width for rows, width in shapes} - set(self.row_sizes):
            self.capture_sampling(tokens)
        for rows, width in shapes:
            self._placer.stage(idle_plan(self, rows, width - 1), 0, width, drawing=width)
            self._graphs[rows, width] = (
                self.device.capture(partial(self._forward_drafts, rows, width)),
                self.device.capture(partial(self._accept, rows, width)),
            )

    def _wait_for_positions(self, plan: Plan) -> Plan:
        rejected = self.tables.rejected.cpu().tolist()
        runs = zip(plan.rows, plan.starts, plan.slacks, strict=True)
        starts = [start + slack - rejected[row] if slack else start for row, start, slack in runs]
        return replace(plan, starts=starts, slacks=[0] * len(starts))

    def _forward_drafts(self, rows: int, width: int) -> None:
        self._placer.settle(rows, width, drawing=width)
        places, table = self.places[: rows * width], self.tables.tokens
        if width > 1:
            self.drafter.inside_graph(places.view(rows, width, -1), table)
        # Drawing overwrites the drafts.
        self._drafted[: rows * width] = table[places[:, ROW], places[:, POSITION]]
        self.forward(rows * width)

    def _accept(self, rows: int, width: int) -> None:
        drafted, drawn = (
            each[: rows * width].view(rows, -1) for each in (self._drafted, self.drawn)
        )
        accepted = self._accepted[:rows]
        torch.sum((drafted[:, 1:] == drawn[:, :-1]).cumprod(dim=1), dim=1, out=accepted)
        self.tables.rejected[self.places[: rows * width : width, ROW]] = width - 1 - accepted
