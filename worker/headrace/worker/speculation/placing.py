"""Places a speculative step's tokens, whose positions depend on a step that is still running.

The host stages them as if every draft in flight were accepted, with the slots for each other
outcome. The device then moves them back by the drafts that it has rejected.
"""

import numpy as np
import torch
from msgspec.structs import replace

from headrace.wire.plan import MAX_DRAFTS, MAX_SPECULATIVE_TOKENS, Plan
from headrace.worker.base.batch import POSITION, SLOT, Ints, Kind
from headrace.worker.base.draws import NEXT_POSITION
from headrace.worker.step.runner import Runner

_OUTCOMES = MAX_DRAFTS + 1


class Placer:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._rejected = rejected = runner.tables.rejected
        # For each token: its cell of `rejected`, and its slot after each outcome.
        shape = MAX_SPECULATIVE_TOKENS, 1 + _OUTCOMES
        self._choices = rejected.new_zeros(shape, dtype=torch.int32)

    def stage(self, plan: Plan, offset: int, width: int, drawing: int) -> Ints:
        """So many tokens of each run, from `offset` on. The last `drawing` get the draws."""
        runner, tables = self._runner, self._runner.tables
        rows, slack = (np.array(each, np.int32).repeat(width) for each in (plan.rows, plan.slacks))
        index = np.tile(np.arange(width), len(plan.rows))
        latest = np.repeat(plan.starts, width) + slack + offset + index
        samples = (index >= width - drawing).tolist()
        runs = Plan([], [], [], rows.tolist(), latest.tolist(), [1] * len(rows), samples)
        batch = tables.batch(runs)
        draws = tables.draws(runs, len(plan.rows) * drawing)
        batch = replace(batch, kind=Kind.SPECULATIVE, graphed=True, width=width, slack=slack)
        runner.stage(batch, draws)

        cells = np.where(slack > 0, rows, len(self._rejected) - 1)
        slots = [
            [tables.slot(row, max(position - back, 0)) for back in range(_OUTCOMES)]
            for row, position in zip(runs.rows, runs.starts, strict=True)
        ]
        choices = np.concatenate([cells[:, None], slots], axis=1, dtype=np.int32)
        runner.device.upload(self._choices.view(-1), choices.ravel())
        return draws

    def settle(self, rows: int, width: int, drawing: int) -> None:
        """The device's half of `stage`."""
        runner, choices = self._runner, self._choices[: rows * width]
        back = self._rejected.index_select(0, choices[:, 0])
        places, draws = runner.places[: rows * width], runner.draws[: rows * drawing]
        places[:, POSITION].sub_(back)
        places[:, SLOT] = choices[:, 1:].gather(1, back[:, None])[:, 0]
        draws[:, NEXT_POSITION].view(rows, drawing).sub_(back[::width, None])


def idle_plan(runner: Runner, rows: int, drafts: int) -> Plan:
    """Of a graph's shape, in the spare row and the reserved block."""
    ones, spare = [1] * rows, [runner.tables.spare_row] * rows
    return Plan([], [], [], spare, ones, ones, [True] * rows, [0] * rows, drafts)
