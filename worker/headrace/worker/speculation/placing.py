"""Places a speculative step's tokens, whose positions depend on a step that is still running.

The host stages them as if every draft in flight were accepted, with the slots of the positions
before them. The device then moves them back by the drafts that it has rejected.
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


class Placer:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._rejected = rejected = forward.tables.rejected
        # For each row: its cell of `rejected`, and in each cache the slots that it may take.
        limits = forward.limits.drafts
        slots = len(forward.windows) * (limits.rows[-1] * MAX_DRAFTS + limits.tokens)
        self._choices = rejected.new_zeros(limits.rows[-1] + slots, dtype=torch.int32)

    def stage(self, plan: Plan, offset: int, width: int, drawing: int) -> int:
        """Stages `width` tokens of each run, from `offset` on. The last `drawing` get draws.

        Returns the rows, with their padding: runs of the spare row from position 0.
        """
        forward, tables = self._forward, self._forward.tables
        padded = forward.limits.drafts.padded(len(plan.rows))
        extra = padded - len(plan.rows)
        by_row = zip(plan.rows, plan.starts, plan.slacks, strict=True)
        # Plain Python is the faster here, and a small model's step is short enough to wait for it.
        runs, slacks, cells = Plan(), list[int](), list[int]()
        for row, start, slack in [*by_row, *[(tables.spare_row, -offset, 0)] * extra]:
            latest = start + slack + offset
            runs.rows += [row] * width
            runs.starts += range(latest, latest + width)
            slacks += [slack] * width
            cells.append(row if slack else len(self._rejected) - 1)
        runs.counts = [1] * len(slacks)
        runs.samples = ([False] * (width - drawing) + [True] * drawing) * padded
        draws = tables.draws(runs, round_up(padded * drawing, forward.graphs.row_sizes))
        by_run = np.array(slacks, np.int32)
        batches = [
            replace(batch, kind=Kind.SPECULATIVE, graphed=True, width=width, slack=by_run)
            for batch in forward.batches(runs)
        ]
        forward.stage(batches, draws)

        earliest = np.array(runs.starts[::width])[:, None] - MAX_DRAFTS
        positions = np.maximum(earliest + np.arange(MAX_DRAFTS + width), 0)
        block, within = np.divmod(positions, size := forward.limits.block_size)
        slots = [
            batch.blocks[batch.block_offsets[width - 1 : -1 : width, None] + block] * size + within
            for batch in batches[: len(forward.windows)]
        ]
        choices = np.concatenate([np.array(cells)[:, None], *slots], axis=1, dtype=np.int32)
        forward.device.upload(self._choices, choices.ravel())
        return padded

    def settle(self, rows: int, width: int, drawing: int) -> None:
        """The device's half of `stage`."""
        inputs, caches = self._forward.inputs, len(self._forward.windows)
        choices = self._choices[: rows * (1 + caches * (MAX_DRAFTS + width))].view(rows, -1)
        back = self._rejected.index_select(0, choices[:, 0])[:, None]
        places = inputs.places(rows * width).unflatten(1, (rows, width))
        places[..., POSITION].sub_(back)
        by_cache = choices[:, 1:].unflatten(1, (caches, -1)).transpose(0, 1)
        slots = by_cache.unfold(2, 1 + MAX_DRAFTS, 1)  # [caches, rows, width, outcomes]
        outcome = (MAX_DRAFTS - back)[..., None].expand(caches, rows, width, 1)
        # A recurrent state has one slot for all positions.
        places[:caches, ..., SLOT] = slots.gather(3, outcome)[..., 0]
        inputs.draws[: rows * drawing, NEXT_POSITION].view(rows, drawing).sub_(back)

    def stage_padding(self, rows: int, offset: int, width: int, drawing: int) -> None:
        """Stages runs of the spare row in the reserved block, for capturing a graph."""
        spare = [self._forward.tables.spare_row] * rows
        self.stage(Plan(rows=spare, starts=[1] * rows, slacks=[0] * rows), offset, width, drawing)
