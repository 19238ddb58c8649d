"""Speculative decoding: one step verifies several drafts of each row.

A draw depends only on the seed, the position and the logits. So the model draws at every draft's
position as it would have anyway, and a draft is accepted if it equals what was drawn before it.
The tokens are those that plain steps give, greedy or sampled, whatever the drafts were.
"""

import enum
from collections.abc import Callable
from itertools import chain, takewhile
from operator import eq

import numpy as np
import torch
from msgspec.structs import replace

from headrace.wire.drafts import MAX_FORCED_ROWS
from headrace.wire.plan import SNAPSHOT_INTERVAL, Plan, Result
from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.base.draws import MASKS
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.speculation.forced import ForcedDrafts
from headrace.worker.speculation.ngram import NgramDrafter
from headrace.worker.speculation.placing import Placer
from headrace.worker.step.forward import Forward
from headrace.worker.step.masks import Drafts
from headrace.worker.step.runner import Pending
from headrace.worker.step.sampler import Sampler


class Source(enum.Enum):
    """Of a step's drafts."""

    DRAFTER = enum.auto()
    LOOKUP = enum.auto()  # n-grams, in the drafter's place
    GRAMMAR = enum.auto()


class Verifier:
    def __init__(
        self, forward: Forward, sampler: Sampler, drafter: Drafter, forced: ForcedDrafts
    ) -> None:
        self.drafter, self.forced = drafter, forced
        self._lookup = NgramDrafter(forward.tables) if drafter.is_model else None
        self._last_drafts, self._last_source = 0, Source.DRAFTER
        self._forward, self._sampler, self._placer = forward, sampler, Placer(forward)
        self._limits = limits = forward.limits.drafts
        self._drafted = sampler.drawn.new_zeros(limits.tokens)
        self._accepted = forward.tables.rejected.new_zeros(limits.rows[-1])

    def compute(self, plan: Plan, plainly: Callable[[Plan], Pending]) -> Pending:
        if not plan.slacks:
            self.drafter.before_step(plan)
            return plainly(plan)
        forced = self.forced.stage(plan) if plan.max_forced else 0
        source = Source.GRAMMAR if forced else Source.LOOKUP if plan.lookup else Source.DRAFTER
        drafts = forced or plan.drafts
        slacks = [min(slack, self._last_drafts) for slack in plan.slacks]  # it may have had fewer
        plan = replace(plan, slacks=slacks, drafts=drafts if source is Source.DRAFTER else 0)
        if any(slacks) and self._needs_positions(plan):
            plan = self._wait_for_positions(plan)
        self._last_drafts, self._last_source = drafts, source
        if plan.max_forced and not (drafts or any(slacks)):
            return self.compute(replace(plan, slacks=[]), plainly)  # nothing is forced
        ready = self.drafter.before_step(plan)
        verified = self._verify(plan, 1 + drafts, source)
        return lambda: replace(verified(), catching_up=not ready, forced_drafts=forced)

    def capture_all(self) -> None:
        self.drafter.capture_all()
        graphs = self._forward.graphs
        for rows, width in self._limits.shapes():
            self._placer.stage_padding(rows, 0, width, drawing=width)
            if width == 1 or (self._limits.has_drafter and width - 1 in self._limits.counts):
                if self._drafts_on_places(width, Source.DRAFTER):
                    graphs.capture(self._settle, rows, width)
                    self.drafter.capture_on_places(rows, width)
                graphs.capture(self._draft, rows, width, Source.DRAFTER)
            if width > 1 and self._lookup:
                graphs.capture(self._draft, rows, width, Source.LOOKUP)
            if width > 1 and rows <= MAX_FORCED_ROWS:
                graphs.capture(self._draft, rows, width, Source.GRAMMAR)
            graphs.capture(self._forward_drafts, rows, width)
            graphs.capture(self._accept, rows, width)

    def _verify(self, plan: Plan, width: int, source: Source) -> Pending:
        forward, runs = self._forward, len(plan.rows)
        rows = self._placer.stage(plan, 0, width, drawing=width)
        with forward.device.span("verify"):
            if self._drafts_on_places(width, source):
                forward.graphs.run(self._settle, rows, width)
                self.drafter.on_places(plan, rows, width)
            forward.graphs.run(self._draft, rows, width, source)
            masked = width > 1 and forward.tables.extras(plan.rows) & MASKS
            drafts = self._drafts_on_host(runs, width, source) if masked else None
            forward.graphs.run(self._forward_drafts, rows, width)
            read = self._sampler.sample(plan.rows, width, drafts)
            forward.graphs.run(self._accept, rows, width)
        accepted = forward.device.download(self._accepted[:runs]) if width > 1 else None
        found = None
        if self._lookup and plan.drafts:
            found = forward.device.download(self._lookup.found[:runs])

        def result() -> Result:
            drawn = read()
            counts = drawn.counts if accepted is None else [1 + n for n in accepted.tolist()]
            held = [range(run * width, run * width + count) for run, count in enumerate(counts)]
            draws, asked = [*chain(*held)], drawn.logprobs
            outcome = Result([drawn.tokens[draw] for draw in draws], counts)
            outcome.logprobs = {at: asked[draw] for at, draw in enumerate(draws) if draw in asked}
            outcome.bytes_read = forward.decoder.weights.step_bytes(runs * width)
            outcome.bytes_read += forward.pools.bytes_read(np.array(plan.starts) + width, width)
            outcome.bytes_read += runs * forward.pools.state_traffic_bytes
            if found is not None:
                said = (drawn.tokens[each.start : each.stop] for each in held)
                outcome.foreseen = [*map(_count_in_common, said, found.tolist())]
            return outcome

        return result

    def _drafts_on_places(self, width: int, source: Source) -> bool:
        return self.drafter.uses_places and width > 1 and source is Source.DRAFTER

    def _needs_positions(self, plan: Plan) -> bool:
        drafter, follows = self.drafter, self._forward.decoder.mixers.follow_places
        was_replaced = self._last_source is not Source.DRAFTER
        must_catch_up = drafter.keeps_kv and was_replaced and plan.drafts > 0
        return not follows or drafter.needs_positions or must_catch_up

    def _wait_for_positions(self, plan: Plan) -> Plan:
        rejected = self._forward.tables.rejected.cpu().tolist()
        runs = zip(plan.rows, plan.starts, plan.slacks, strict=True)
        starts = [start + slack - rejected[row] if slack else start for row, start, slack in runs]
        return replace(plan, starts=starts, slacks=[0] * len(starts))

    def _drafts_on_host(self, rows: int, width: int, source: Source) -> Drafts:
        if source is Source.GRAMMAR and (known := self.forced.known):
            return lambda: known
        device = self._forward.device
        drafted, done = device.download(self._drafted[: rows * width]), device.mark()

        def wait() -> list[list[int]]:
            done.synchronize()
            return drafted.view(rows, width)[:, 1:].tolist()

        return wait

    def _settle(self, rows: int, width: int) -> None:
        self._placer.settle(rows, width, drawing=width)

    def _draft(self, rows: int, width: int, source: Source) -> None:
        """It has a graph of its own, so that masks can be made for the drafts beside the next."""
        if not self._drafts_on_places(width, source):
            self._settle(rows, width)
        places, table = self._forward.inputs.places(rows * width)[0], self._forward.tables.tokens
        by_row = places.view(rows, width, -1)
        if source is not Source.DRAFTER:
            (self._lookup or self.drafter).inside_graph(by_row, table)
        elif width > 1:
            self.drafter.inside_graph(by_row, table)
            if self._lookup:  # so that the scheduler learns what n-grams promise
                self._lookup.search(by_row, table)
        if source is Source.GRAMMAR:
            self.forced.inside_graph(by_row, table)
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
            accepted.clamp_(max=(-1 - places[::width, POSITION].long()) % SNAPSHOT_INTERVAL)
            forward.decoder.keep_accepted(places, forward.pools.by_layer, accepted)
        forward.tables.rejected[places[::width, ROW]] = width - 1 - accepted
        first = forward.inputs.places(tokens)[0]
        self.drafter.inside_accept(first.view(rows, width, -1), accepted)


def _count_in_common(one: list[int], other: list[int]) -> int:
    return len([*takewhile(bool, map(eq, one, other))])
