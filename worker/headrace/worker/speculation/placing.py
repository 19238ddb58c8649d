"""Places a speculative step's tokens, whose positions depend on a step that is still running.

The host stages them as if every draft in flight were accepted, with the slots for each other
outcome. The device then moves them back by the drafts that it has rejected.
"""

import numpy as np
import torch
from msgspec.structs import replace

from headrace.wire.plan import MAX_DRAFTS, MAX_SPECULATIVE_TOKENS, Plan
from headrace.worker.base.batch import POSITION, SLOT, Kind
from headrace.worker.base.draws import NEXT_POSITION
from headrace.worker.step.forward import Forward
from headrace.worker.step.graphs import round_up

_OUTCOMES = MAX_DRAFTS + 1


class Placer:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._rejected = rejected = forward.tables.rejected
        # For each token: its cell of `rejected`, and its slot in each cache after each outcome.
        shape = MAX_SPECULATIVE_TOKENS, 1 + len(forward.windows) * _OUTCOMES
        self._choices = rejected.new_zeros(shape, dtype=torch.int32)

    def stage(self, plan: Plan, offset: int, width: int, drawing: int) -> None:
        """Stages `width` tokens of each run, from `offset` on. The last `drawing` get draws."""
        forward, tables = self._forward, self._forward.tables
        rows, slack = (np.array(each, np.int32).repeat(width) for each in (plan.rows, plan.slacks))
        index = np.tile(np.arange(width), len(plan.rows))
        latest = np.repeat(plan.starts, width) + slack + offset + index
        samples = (index >= width - drawing).tolist()
        runs = Plan(
            rows=rows.tolist(), starts=latest.tolist(), counts=[1] * len(rows), samples=samples
        )
        draws = tables.draws(runs, round_up(len(plan.rows) * drawing, forward.graphs.row_sizes))
        batches = [
            replace(batch, kind=Kind.SPECULATIVE, graphed=True, width=width, slack=slack)
            for batch in forward.batches(runs)
        ]
        forward.stage(batches, draws)

        cells = np.where(slack > 0, rows, len(self._rejected) - 1)
        slots = [
            [
                tables.slot(cache, row, max(position - back, 0))
                for cache in range(len(forward.windows))
                for back in range(_OUTCOMES)
            ]
            for row, position in zip(runs.rows, runs.starts, strict=True)
        ]
        choices = np.concatenate([cells[:, None], slots], axis=1, dtype=np.int32)
        forward.device.upload(self._choices.view(-1), choices.ravel())

    def settle(self, rows: int, width: int, drawing: int) -> None:
        """The device's half of `stage`."""
        inputs, choices = self._forward.inputs, self._choices[: rows * width]
        back = self._rejected.index_select(0, choices[:, 0])
        places, draws = inputs.places(rows * width), inputs.draws[: rows * drawing]
        slots = choices[:, 1:].unflatten(1, (-1, _OUTCOMES)).transpose(0, 1)
        places[..., POSITION].sub_(back)
        paged = places[: len(slots)]  # a recurrent state has one slot for all positions
        paged[..., SLOT] = slots.gather(2, back[:, None].expand(len(paged), -1, 1))[..., 0]
        draws[:, NEXT_POSITION].view(rows, drawing).sub_(back[::width, None])

    def stage_padding(self, rows: int, offset: int, width: int, drawing: int) -> None:
        """Stages runs of the spare row in the reserved block, for capturing a graph."""
        spare = [self._forward.tables.spare_row] * rows
        self.stage(Plan(rows=spare, starts=[1] * rows, slacks=[0] * rows), offset, width, drawing)
