"""What the worker remembers about each row: its tokens, its blocks and how it samples."""

import numpy as np
import torch

from headrace.wire.plan import Join, Plan, Sampling
from headrace.worker.backends.seam import Device, Limits
from headrace.worker.batch import Batch, Ints, Kind, expand, offsets
from headrace.worker.sampling.draws import DRAW_FIELDS, INDEX, NEXT_POSITION, describe_draw


class Tables:
    def __init__(self, device: Device, limits: Limits) -> None:
        rows = limits.max_running + 1
        self.spare_row = limits.max_running  # padding reads and writes here
        # On the device, because a step reads tokens that the host has not seen yet.
        self.tokens = torch.zeros(
            (rows, limits.max_model_len), dtype=torch.int32, device=device.torch
        )
        # How many of each row's last drafts were rejected, and then a zero.
        self.rejected = self.tokens.new_zeros(rows + 1, dtype=torch.int64)
        self.sampling = [Sampling()] * rows
        self.prompt_lens = [0] * rows
        self._draws = np.stack([describe_draw(row, Sampling()) for row in range(rows)])
        self._blocks = np.zeros((rows, limits.blocks_per_row), np.int32)
        self._block_counts = [0] * rows
        self._block_size = limits.block_size
        self._device = device

    def apply(self, plan: Plan) -> None:
        for join in plan.joins:
            self._join(join)
        for row, block in zip(plan.block_rows, plan.block_ids, strict=True):
            self._blocks[row, self._block_counts[row]] = block
            self._block_counts[row] += 1

    def batch(self, plan: Plan) -> Batch:
        rows, starts, counts = np.array([plan.rows, plan.starts, plan.counts], np.int32)
        lengths = starts + counts
        block_counts = -(-lengths // self._block_size)
        widest = block_counts.max()
        blocks = self._blocks[rows, :widest][np.arange(widest) < block_counts[:, None]]

        run, index = expand(counts)
        positions = starts[run] + index
        places = np.stack([rows[run], positions, self.slots(rows[run], positions)], axis=1)

        decodes = _count_decodes(plan)
        kind = Kind.DECODE if decodes == len(rows) else Kind.MIXED if decodes else Kind.PREFILL
        return Batch(kind, decodes, counts, lengths, offsets(block_counts), blocks, places)

    def slots(self, rows: Ints, positions: Ints) -> Ints:
        block, offset = np.divmod(positions, self._block_size)
        slots: Ints = self._blocks[rows, block] * self._block_size + offset
        return slots

    def draws(self, plan: Plan, batch: Batch, padded_to: int) -> Ints:
        """[padded_to, DRAW_FIELDS]: one draw for each run that samples, then padding."""
        runs = np.flatnonzero(plan.samples)
        draws = np.empty((padded_to, DRAW_FIELDS), np.int32)
        draws[len(runs) :] = self._draws[self.spare_row]
        draws[: len(runs)] = self._draws[np.array(plan.rows)[runs]]
        draws[: len(runs), INDEX] = batch.counts.cumsum()[runs] - 1
        draws[: len(runs), NEXT_POSITION] = batch.lengths[runs]
        return draws

    def _join(self, join: Join) -> None:
        row = join.row
        tokens = np.frombuffer(join.tokens, np.int32)
        self._device.upload(self.tokens[row], tokens)
        self.sampling[row] = join.sampling
        self.prompt_lens[row] = join.prompt_len
        self._draws[row] = describe_draw(row, join.sampling)
        self._blocks[row, : len(join.blocks)] = join.blocks
        self._block_counts[row] = len(join.blocks)


def _count_decodes(plan: Plan) -> int:
    # A row that joins may read blocks that this very step writes, which a decode kernel may not.
    joined = {join.row for join in plan.joins}
    for run, (row, count) in enumerate(zip(plan.rows, plan.counts, strict=True)):
        if count > 1 or row in joined:
            return run
    return len(plan.rows)
