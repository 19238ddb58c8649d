"""What the worker remembers about each row: its tokens, its blocks and state, how it samples.

A first token waits for this code, which then runs with the processor's caches cold. There each new
kind of NumPy call costs as much as a plain loop over dozens of rows, so it makes few of them.
"""

from array import array
from functools import reduce
from itertools import accumulate
from operator import or_

import numpy as np
import torch
from msgspec.structs import replace

from headrace.wire.adapters import NO_ADAPTER
from headrace.wire.arithmetic import ceil_div
from headrace.wire.plan import RESERVED_BLOCK, Join, Plan, Sampling, blocks_behind
from headrace.worker.base import draws as fields
from headrace.worker.base.batch import (
    KEEP_ALL,
    PLACE_FIELDS,
    POSITION,
    ROW,
    SLOT,
    Batch,
    Ints,
    Kind,
    Limits,
    Windows,
)
from headrace.worker.base.device import Device


class Tables:
    def __init__(self, device: Device, limits: Limits, windows: Windows = KEEP_ALL) -> None:
        self.device, self.limits, rows = device, limits, limits.max_running + 1
        self.spare_row, self.windows = limits.spare_row, windows
        # On the device, because a step reads tokens that the host has not seen yet.
        self.tokens = torch.zeros(
            rows, limits.max_model_len, dtype=torch.int32, device=device.torch
        )
        # How many of each row's last drafts were rejected. The extra cell at the end stays zero.
        self.rejected = self.tokens.new_zeros(rows + 1, dtype=torch.int64)
        self.settings = self.tokens.new_zeros(rows, fields.SETTINGS_FIELDS)
        self.sampling = [Sampling()] * rows
        self._extras = [0] * rows
        self.prompt_lens = [0] * rows
        self.read_out: set[int] = set()  # the rows that asked for prompt logprobs or an embedding
        self.adapter_slots = np.full(rows, NO_ADAPTER, np.int32)
        self._state_slots = np.zeros(rows, np.int32)
        self._token_rows = self.tokens.unbind()
        self._how_to_draw = [fields.how_to_draw(Sampling())] * rows
        spare = array("i", [RESERVED_BLOCK]) * limits.blocks_per_row
        # Block tables, by cache and row.
        self._blocks = [[*(array("i") for _ in range(rows - 1)), spare] for _ in windows]
        self._sliding = [
            (tables, blocks_behind(window, limits.block_size))
            for tables, window in zip(self._blocks, windows, strict=True)
            if window
        ]
        self._block_size = limits.block_size
        self._counting = np.arange(max(limits.max_model_len, limits.block_size), dtype=np.int32)

    def apply(self, plan: Plan) -> None:
        for join in plan.joins:
            self._join(join)
        for each in plan.appends:
            self._blocks[each.cache][each.row].fromlist(each.blocks)
        # Kernels may read a passed block before they mask it, and another row may own it by now.
        for tables, behind in self._sliding:
            for row, start in zip(plan.rows, plan.starts, strict=True):
                table, passed = tables[row], start // self._block_size - behind - 1
                while passed >= 0 and table[passed]:
                    table[passed] = RESERVED_BLOCK
                    passed -= 1

    def batch(self, plan: Plan, cache: int = 0) -> Batch:
        tables, size = self._blocks[cache], self._block_size
        lengths, block_offsets, blocks, places = [], [0], array("i"), array("i")
        for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
            lengths.append(start + count)
            blocks += (table := tables[row])[: ceil_div(start + count, size)]
            block_offsets.append(len(blocks))
            if count == 1:
                places.extend((row, start, table[start // size] * size + start % size))
            else:
                places.frombytes(self._chunk_places(table, row, start, count).tobytes())

        decodes = _count_decodes(plan)
        kind = Kind.DECODE if decodes == len(lengths) else Kind.MIXED if decodes else Kind.PREFILL
        return Batch(
            kind,
            decodes,
            counts=np.array(plan.counts, np.int32),
            lengths=np.array(lengths, np.int32),
            block_offsets=np.array(block_offsets, np.int32),
            blocks=np.frombuffer(blocks, np.int32),
            places=np.frombuffer(places, np.int32).reshape(-1, PLACE_FIELDS),
        )

    def of_states(self, plan: Plan, runs: Batch) -> Batch:
        """The same runs, with each token's slot that of its row's recurrent state."""
        places = runs.places.copy()
        places[:, SLOT] = self._state_slots[places[:, ROW]]
        no_blocks = np.zeros_like(runs.block_offsets)
        runs = replace(runs, places=places, block_offsets=no_blocks, blocks=runs.blocks[:0])
        return replace(runs, snapshots=_snapshots(plan)) if plan.snapshots else runs

    def draws(self, plan: Plan, padded_to: int) -> Ints:
        """[padded_to, DRAW_FIELDS]: one draw for each run that samples, then padding."""
        draws, index, where = bytearray(), -1, fields.WHERE_TO_DRAW
        runs = zip(plan.rows, plan.starts, plan.counts, plan.samples, strict=True)
        for row, start, count, samples in runs:
            index += count
            if samples:
                draws += where.pack(index, row, start + count) + self._how_to_draw[row]
        padding = where.pack(0, self.spare_row, 1) + self._how_to_draw[self.spare_row]
        draws += padding * (padded_to - sum(plan.samples))
        return np.frombuffer(draws, np.int32).reshape(-1, fields.DRAW_FIELDS)

    def extras(self, rows: list[int]) -> int:
        """The sampling extras that any of these rows needs."""
        return reduce(or_, {self._extras[row] for row in rows}, 0)

    def _chunk_places(self, table: "array[int]", row: int, start: int, count: int) -> Ints:
        size, end = self._block_size, start + count
        firsts = [block * size for block in table[start // size : ceil_div(end, size)]]
        slots = np.array(firsts, np.int32)[:, None] + self._counting[:size]
        places = np.empty((count, PLACE_FIELDS), np.int32)
        places[:, ROW] = row
        places[:, POSITION] = self._counting[start:end]
        places[:, SLOT] = slots.ravel()[start % size :][:count]
        return places

    def _join(self, join: Join) -> None:
        row = join.row
        self.device.upload(self._token_rows[row], np.frombuffer(join.tokens, np.int32))
        stale, self._extras[row] = self._extras[row], fields.extras_of(join.sampling)
        if (stale | self._extras[row]) & fields.WITH_SETTINGS:
            settings = fields.row_settings(join.sampling, join.prompt_len)
            self.device.upload(self.settings[row], np.frombuffer(settings, np.int32))
        self.sampling[row] = join.sampling
        self.prompt_lens[row] = join.prompt_len
        if join.sampling.prompt_logprobs or join.sampling.pooling:
            self.read_out.add(row)
        else:
            self.read_out.discard(row)
        self._state_slots[row] = join.state_slot
        self.adapter_slots[row] = join.adapter_slot
        self._how_to_draw[row] = fields.how_to_draw(join.sampling)
        for tables, blocks in zip(self._blocks, join.blocks, strict=True):
            tables[row] = array("i", blocks)


def _snapshots(plan: Plan) -> tuple[tuple[int, int], ...]:
    runs = zip(plan.rows, plan.starts, accumulate(plan.counts, initial=0), strict=False)
    shifts = {row: first - start for row, start, first in runs}
    return tuple((shifts[each.row] + each.length, each.slot) for each in plan.snapshots)


def _count_decodes(plan: Plan) -> int:
    # A row that joins may read blocks that this very step writes, which a decode kernel may not.
    joined = {join.row for join in plan.joins}
    for run, (row, count) in enumerate(zip(plan.rows, plan.counts, strict=True)):
        if count > 1 or row in joined:
            return run
    return len(plan.rows)
