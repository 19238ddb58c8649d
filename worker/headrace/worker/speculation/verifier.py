"""Speculative decoding: one step verifies several drafts of each row.

A draw depends only on the seed, the position and the logits. So the model draws at every draft's
position as it would have anyway, and a draft is accepted if it equals what was drawn before it.
The tokens are those that plain steps give, greedy or sampled, whatever the drafts were.
"""

from collections.abc import Callable

import numpy as np
import torch
from msgspec.structs import replace

from headrace.wire import plan as wire
from headrace.wire.plan import Plan, Result
from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.base.draws import MASKS
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.speculation.forced import ForcedDrafts
from headrace.worker.speculation.placing import Placer
from headrace.worker.step.forward import Forward
from headrace.worker.step.masks import Drafts
from headrace.worker.step.runner import Pending
from headrace.worker.step.sampler import Sampler


class Verifier:
    def __init__(
        self, forward: Forward, sampler: Sampler, drafter: Drafter, forced: ForcedDrafts
    ) -> None:
        self.drafter, self.forced = drafter, forced
        self._last_drafts, self._last_was_forced = 0, False
        self._forward, self._sampler, self._placer = forward, sampler, Placer(forward)
        self._drafted = sampler.drawn.new_zeros(wire.MAX_SPECULATIVE_TOKENS)
        self._accepted = forward.tables.rejected.new_zeros(wire.MAX_SPECULATIVE_ROWS)

    def compute(self, plan: Plan, plainly: Callable[[Plan], Pending]) -> Pending:
        if not plan.slacks:
            self.drafter.before_step(plan)
            pending = plainly(plan)
            self.drafter.after_step(plan, 0)
            return pending
        forced = self.forced.stage(plan) if plan.max_forced else 0
        slacks = [min(slack, self._last_drafts) for slack in plan.slacks]  # it may have had fewer
        plan = replace(plan, slacks=slacks, drafts=0 if forced else plan.drafts)
        if any(slacks) and self._needs_positions(plan):
            plan = self._wait_for_positions(plan)
        self._last_drafts, self._last_was_forced = forced or plan.drafts, bool(forced)
        if plan.max_forced and not (self._last_drafts or any(slacks)):
            return self.compute(replace(plan, slacks=[]), plainly)  # nothing is forced
        ready = self.drafter.before_step(plan)
        forward, rows, width = self._forward, len(plan.rows), 1 + self._last_drafts
        self._placer.stage(plan, 0, width, drawing=width)
        with forward.device.span("verify"):
            forward.graphs.run(self._draft, rows, width, bool(forced))
            masked = width > 1 and forward.tables.extras(plan.rows) & MASKS
            drafts = self._download_drafts(rows, width) if masked else None
            forward.graphs.run(self._forward_drafts, rows, width)
            read = self._sampler.sample(plan.rows, width, drafts)
            forward.graphs.run(self._accept, rows, width)
        accepted = forward.device.download(self._accepted[:rows])
        self.drafter.after_step(plan, width)

        def result() -> Result:
            drawn, counts = read(), [1 + count for count in accepted.tolist()]
            held = [run * width + at for run, count in enumerate(counts) for at in range(count)]
            tokens, asked = [drawn.tokens[draw] for draw in held], drawn.logprobs
            logprobs = {at: asked[draw] for at, draw in enumerate(held) if draw in asked}
            bytes_read = forward.decoder.weights.step_bytes(rows * width)
            bytes_read += forward.pools.bytes_read(np.array(plan.starts) + width, width)
            bytes_read += 2 * rows * forward.pools.state_bytes
            return Result(
                tokens,
                counts,
                logprobs,
                bytes_read=bytes_read,
                catching_up=not ready,
                forced_drafts=forced,
            )

        return result

    def capture_all(self, only_forced: bool) -> None:
        self.drafter.capture_all()
        graphs = self._forward.graphs
        most_rows = wire.MAX_FORCED_ROWS if only_forced else wire.MAX_SPECULATIVE_ROWS
        shapes = [  # largest first, so that the smaller graphs reuse its memory
            (rows, 1 + drafts)
            for rows in range(most_rows, 0, -1)
            for drafts in wire.DRAFT_COUNTS
            if rows * (1 + drafts) <= wire.MAX_SPECULATIVE_TOKENS
        ]
        for rows, width in shapes:
            self._placer.stage_padding(rows, 0, width, drawing=width)
            if width == 1 or not only_forced:
                graphs.capture(self._draft, rows, width, False)
            if width > 1 and rows <= wire.MAX_FORCED_ROWS:
                graphs.capture(self._draft, rows, width, True)
            graphs.capture(self._forward_drafts, rows, width)
            graphs.capture(self._accept, rows, width)

    def _needs_positions(self, plan: Plan) -> bool:
        drafter, follows = self.drafter, self._forward.decoder.mixers.follow_places
        must_catch_up = drafter.keeps_kv and self._last_was_forced and plan.drafts > 0
        return not follows or drafter.needs_positions or must_catch_up

    def _wait_for_positions(self, plan: Plan) -> Plan:
        rejected = self._forward.tables.rejected.cpu().tolist()
        runs = zip(plan.rows, plan.starts, plan.slacks, strict=True)
        starts = [start + slack - rejected[row] if slack else start for row, start, slack in runs]
        return replace(plan, starts=starts, slacks=[0] * len(starts))

    def _download_drafts(self, rows: int, width: int) -> Drafts:
        device = self._forward.device
        drafted, done = device.download(self._drafted[: rows * width]), device.mark()

        def wait() -> list[list[int]]:
            done.synchronize()
            return drafted.view(rows, width)[:, 1:].tolist()

        return wait

    def _draft(self, rows: int, width: int, forced: bool) -> None:
        """It has a graph of its own, so that masks can be made for the drafts beside the next."""
        self._placer.settle(rows, width, drawing=width)
        places, table = self._forward.inputs.places(rows * width)[0], self._forward.tables.tokens
        if width > 1:
            self.drafter.inside_graph(places.view(rows, width, -1), table)
        if forced:
            self.forced.inside_graph(places.view(rows, width, -1), table)
        # Drawing overwrites the drafts.
        self._drafted[: rows * width] = table[places[:, ROW], places[:, POSITION]]

    def _forward_drafts(self, rows: int, width: int) -> None:
        self._forward.launch(rows * width)

    def _accept(self, rows: int, width: int) -> None:
        forward, tokens, accepted = self._forward, rows * width, self._accepted[:rows]
        drafted = self._drafted[:tokens].view(rows, -1)
        drawn = self._sampler.drawn[:tokens].view(rows, -1)
        torch.sum((drafted[:, 1:] == drawn[:, :-1]).cumprod(dim=1), dim=1, out=accepted)
        places = forward.inputs.places(tokens)[-1]
        if forward.has_states:
            # A state stops at each interval's end, so that the next plan can take a snapshot.
            accepted.clamp_(max=(-1 - places[::width, POSITION].long()) % wire.SNAPSHOT_INTERVAL)
            forward.decoder.keep_accepted(places, forward.pools.by_layer, accepted)
        forward.tables.rejected[places[::width, ROW]] = width - 1 - accepted
        first = forward.inputs.places(tokens)[0]
        self.drafter.inside_accept(first.view(rows, width, -1), accepted)
