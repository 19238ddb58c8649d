"""Turns a plan into work on the device, and waits for that only where a grammar must."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, Protocol

import numpy as np

from headrace.wire.arithmetic import ceil_div
from headrace.wire.plan import Plan, Result
from headrace.worker.step.forward import Forward
from headrace.worker.step.host_pool import HostPool
from headrace.worker.step.readout import Readout
from headrace.worker.step.sampler import Sampler

Pending = Callable[[], Result]  # gives a step's result, once the device is done


class Speculator(Protocol):
    def compute(self, plan: Plan, plainly: Callable[[Plan], Pending]) -> Pending:
        """Sees every plan. It launches the speculative ones, and has `plainly` launch the rest."""


@dataclass
class Runner:
    forward: Forward
    sampler: Sampler
    speculator: Speculator | None = None
    host_pool: HostPool | None = None
    # By the type of the command. One refuses by raising StartupError.
    handlers: dict[type, Callable[[Any], None]] = field(default_factory=dict)
    deterministic: bool = False

    def __post_init__(self) -> None:
        self._readout = Readout(self.forward, self.deterministic)

    def run(self, plan: Plan) -> Callable[[], Result]:
        """Returns a function that waits for the step's result."""
        forward, host_pool = self.forward, self.host_pool
        self.sampler.masks.begin(plan.joins, runs_ahead=self._only_decodes(plan))
        timer = forward.device.start_timer()
        forward.apply(plan)
        with host_pool.around_runs(plan) if host_pool else nullcontext():
            if any(each.reads_unwritten_slots for each in forward.decoder.mixers.values()):
                self._clear_new_blocks(plan)
            for each in plan.state_copies:
                states = forward.pools.states
                forward.device.copy(states[:, each.target], states[:, each.source])
            speculator, plainly = self.speculator, self._compute
            read = speculator.compute(plan, plainly) if speculator else plainly(plan)
        wait = timer.stop()
        read = self.sampler.masks.expect(read)

        def result() -> Result:
            step_s, outcome = wait(), read()
            outcome.step_s = step_s
            outcome.transfers_done = host_pool.transfers_done() if host_pool else 0
            return outcome

        return result

    def _only_decodes(self, plan: Plan) -> bool:
        """Such a step launches nothing that the warm-up has not. A drafter might in any step."""
        forward = self.forward
        if plan.joins or plan.slacks or forward.limits.drafts.has_drafter:
            return False
        return sum(plan.counts) == len(plan.rows) and forward.tables.read_out.isdisjoint(plan.rows)

    def _compute(self, plan: Plan) -> Callable[[], Result]:
        forward, rows = self.forward, list(compress(plan.rows, plan.samples))
        batch = forward.run(plan)
        read = self.sampler.sample(rows)
        if forward.head:
            forward.head.follow(plan)
        complete = self._readout.launch(plan) if forward.tables.read_out else None

        def result() -> Result:
            outcome = read()
            outcome.bytes_read = forward.bytes_read(batch, len(plan.rows))
            if complete:
                complete(outcome)
            return outcome

        return result

    def _clear_new_blocks(self, plan: Plan) -> None:
        forward, starts = self.forward, dict(zip(plan.rows, plan.starts, strict=True))
        for cache in range(len(forward.windows)):
            blocks = [block for new in plan.appends if new.cache == cache for block in new.blocks]
            for join in plan.joins:
                blocks += join.blocks[cache][
                    ceil_div(starts[join.row], forward.limits.block_size) :
                ]
            if blocks:
                forward.pools.clear(cache, forward.device.tensor(np.array(blocks)))
