"""Places a speculative step's tokens, whose positions depend on a step that is still running.

The host stages them as if every draft in flight were accepted, with the slots for each other
outcome. The device then moves them back by the drafts that it has rejected.
"""

import numpy as np
import torch
from msgspec.structs import replace

from headrace.wire.drafts import MAX_DRAFTS
from headrace.wire.plan import Plan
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
        shape = forward.limits.drafts.tokens, 1 + len(forward.windows) * _OUTCOMES
        self._choices = rejected.new_zeros(shape, dtype=torch.int32)

    def stage(self, plan: Plan, offset: int, width: int, drawing: int) -> int:
        """Stages `width` tokens of each run, from `offset` on. The last `drawing` get draws.

        Returns the rows, with their padding: runs of the spare row from position 0.
        """
        forward, tables = self._forward, self._forward.tables
        padded = forward.limits.drafts.padded(len(plan.rows))
        extra = padded - len(plan.rows)
        by_row = plan.rows + [tables.spare_row] * extra, plan.starts + [-offset] * extra
        rows, starts, slack = np.array([*by_row, plan.slacks + [0] * extra], np.int32).repeat(
            width, axis=1
        )
        index = np.arange(padded * width) % width
        latest = starts + slack + offset + index
        samples = (index >= width - drawing).tolist()
        runs = Plan(
            rows=rows.tolist(), starts=latest.tolist(), counts=[1] * len(rows), samples=samples
        )
        draws = tables.draws(runs, round_up(padded * drawing, forward.graphs.row_sizes))
        batches = [
            replace(batch, kind=Kind.SPECULATIVE, graphed=True, width=width, slack=slack)
            for batch in forward.batches(runs)
        ]
        forward.stage(batches, draws)

        cells = np.where(slack > 0, rows, len(self._rejected) - 1)
        size = forward.limits.block_size
        block, within = np.divmod(np.maximum(latest[:, None] - np.arange(_OUTCOMES), 0), size)
        slots = [
            batch.blocks[batch.block_offsets[:-1, None] + block] * size + within
            for batch in batches[: len(forward.windows)]
        ]
        choices = np.concatenate([cells[:, None], *slots], axis=1, dtype=np.int32)
        forward.device.upload(self._choices.view(-1), choices.ravel())
        return padded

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
