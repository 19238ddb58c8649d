"""Multi-token prediction (MTP), as in Qwen3.5: one layer, which makes one draft in each pass.

At position i it joins the model's final state with token i + 1, and predicts token i + 2. For later
drafts, its own output stands in for the state. Its attention is the model's, as already planned.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.wire.plan import Plan
from headrace.worker.base.batch import PLACE_FIELDS, POSITION, ROW, Kind
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.weights import Norm
from headrace.worker.speculation.draft_head import DraftHead
from headrace.worker.step.forward import Forward
from headrace.worker.step.graphs import round_up


class MtpHead(DraftHead):
    def __init__(self, forward: Forward, decoder: Decoder) -> None:
        super().__init__(forward, decoder, forward.hidden)
        (self._layer,) = decoder.weights.layers
        # Verified tokens attend at once, so they need their queries too.
        self.upkeep_bytes = self.weights.fc.nbytes + self._layer.mixer.qkv.weight.nbytes
        self._to_next = forward.tables.tokens.new_zeros(PLACE_FIELDS)
        self._to_next[POSITION] = 1
        # Each row's newest token, as far as attention. The rest of the layer is a draft's work.
        rows, widths = forward.limits.spare_row + 1, self._layer.mixer.out.weight.shape
        self._hidden = forward.hidden.new_zeros(rows, widths[0])
        self._mixed = forward.hidden.new_zeros(rows, widths[1])
        self._indices = torch.arange(forward.limits.drafts.tokens, device=forward.device.torch)
        self._plain = Plan()  # the last step, if it was a plain one

    def before_plan(self, plan: Plan) -> None:
        super().before_plan(plan)
        if plan.joins:  # its rows may be others' from now on
            self._plain = Plan()

    def follow(self, plan: Plan) -> None:
        super().follow(plan)
        self._plain = plan

    def before_step(self, plan: Plan) -> bool:
        ready, last, self._plain = super().before_step(plan), self._plain, Plan()
        if plan.slacks and last.rows:
            self._resume(last, set(plan.rows))
        return ready

    def capture_all(self) -> None:
        super().capture_all()
        forward = self._forward
        most = round_up(forward.limits.drafts.rows[-1], forward.graphs.row_sizes)
        for rows in (each for each in reversed(forward.graphs.row_sizes) if each <= most):
            forward.stage_padding(Kind.DECODE, rows)
            forward.graphs.capture(self._keep_newest, rows)

    def inside_accept(self, places: Tensor, accepted: Tensor) -> None:
        count, width, _ = places.shape
        read = self._read_step(count * width)
        newest = self._indices[: count * width : width] + accepted
        self._keep(places[:, 0], *(each.index_select(0, newest) for each in read))

    def _store(self, states: Tensor, places: Tensor) -> None:
        self._store_layers(self._from_model(states, places[0]), self._layer.mixer.norm, places)

    def _resume(self, last: Plan, rows: set[int]) -> None:
        """A plain step only makes KV. So its newest tokens attend now, as a decoding batch."""
        forward, newest, indices = self._forward, Plan(), []
        runs = zip(last.rows, last.starts, last.counts, accumulate(last.counts), strict=True)
        for row, start, count, end in runs:
            if row in rows:
                newest.rows.append(row)
                newest.starts.append(start + count - 1)
                newest.counts.append(1)
                indices.append(end - 1)
        if not indices:
            return
        padded = round_up(len(indices), forward.graphs.row_sizes)
        states = forward.hidden[forward.device.tensor(np.array(indices))]
        forward.hidden[:padded] = F.pad(states, (0, 0, 0, padded - len(states)))
        forward.stage_without_draws(forward.batches(newest), padded)
        forward.graphs.run(self._keep_newest, padded)

    def _keep_newest(self, rows: int) -> None:
        self._keep(self._places(rows)[0], *self._read_step(rows))

    def _keep(self, places: Tensor, hidden: Tensor, mixed: Tensor) -> None:
        own = places[:, ROW].long()
        self._hidden[own], self._mixed[own] = hidden, mixed

    def _draft(self, rows: int, width: int, extras: bool, narrow: bool) -> None:
        """Each pass attends for all of the step's places, and keeps one token of each row."""
        (places,) = self._places(rows * width)
        by_row = places.view(rows, width, -1)
        firsts = by_row[:, 0].contiguous()
        draws = self._forward.inputs.draws[: rows * width].view(rows, width, -1)
        draws = draws.transpose(0, 1).contiguous()
        own = firsts[:, ROW].long()
        # This copies whole rows, which is faster than indexing.
        hidden, mixed = self._hidden.index_select(0, own), self._mixed.index_select(0, own)
        inputs = hidden.new_zeros(rows, width, hidden.shape[1])
        for index in range(width - 1):
            if index:
                hidden = self._joined(hidden, self.weights.final_norm, by_row[:, index - 1])
                inputs[:, index - 1] = hidden
                mixed = self._mix(inputs.flatten(0, 1), places)[index - 1 :: width].contiguous()
            self.decoder.update(self._layer, mixed, firsts, hidden)
            self._draw(hidden, draws[index], extras, narrow)

    def _read_step(self, tokens: int) -> tuple[Tensor, Tensor]:
        (places,) = self._places(tokens)
        hidden = self._from_model(self._states[:tokens], places)
        return hidden, self._mix(hidden, places)

    def _from_model(self, states: Tensor, places: Tensor) -> Tensor:
        return self._joined(states, self._forward.decoder.weights.final_norm, places)

    def _joined(self, states: Tensor, final_norm: Norm, places: Tensor) -> Tensor:
        embedded = torch.empty_like(states)
        self.decoder.embed(self._forward.tables.tokens, places + self._to_next, embedded)
        of_embedded, of_states = self.weights.fc_norms
        both = self.decoder.ops.join(embedded, states, [of_embedded, final_norm, of_states])
        return self._project(both)

    def _mix(self, hidden: Tensor, places: Tensor) -> Tensor:
        return self.decoder.mix(self._layer, hidden, places, *self._forward.pools.by_head_layer)
