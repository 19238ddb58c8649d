"""Multi-token prediction (MTP), as in Qwen3.5: one layer, which makes one draft in each pass.

At position i it joins the model's final state with token i + 1, and predicts token i + 2. For later
drafts, its own output stands in for the state. Its attention is the model's, as already planned.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.worker.base.batch import PLACE_FIELDS, POSITION, ROW
from headrace.worker.model.decoder import Decoder
from headrace.worker.speculation.draft_head import DraftHead, normed
from headrace.worker.step.forward import Forward


class MtpHead(DraftHead):
    def __init__(self, forward: Forward, decoder: Decoder) -> None:
        super().__init__(forward, decoder)
        (self._layer,) = decoder.weights.layers
        self._to_next = forward.tables.tokens.new_zeros(PLACE_FIELDS)
        self._to_next[POSITION] = 1
        # Following a step stops after attention, and leaves the rest of the layer to a step that
        # drafts. Until then these hold each row's newest token. Other tokens go to one more row.
        rows, widths = forward.limits.spare_row + 2, self._layer.mixer.out.weight.shape
        self._hidden = forward.hidden.new_zeros(rows, widths[0])
        self._mixed = forward.hidden.new_zeros(rows, widths[1])

    def follow(self, tokens: int) -> None:
        rows = self._places(tokens)[0][:, ROW].long()
        rows[:-1].masked_fill_(rows[:-1] == rows[1:], len(self._hidden) - 1)
        self._hidden[rows], self._mixed[rows] = self._read_step(tokens)

    def inside_accept(self, places: Tensor, accepted: Tensor) -> None:
        count, width, _ = places.shape
        hidden, mixed = self._read_step(count * width)
        newest = torch.arange(0, count * width, width, device=accepted.device) + accepted
        rows = places[:, 0, ROW].long()
        self._hidden[rows], self._mixed[rows] = hidden[newest], mixed[newest]

    def _draft(self, rows: int, width: int, extras: bool, narrow: bool) -> None:
        """Each pass attends for all of the step's places, and keeps one token of each row."""
        (places,) = self._places(rows * width)
        by_row = places.view(rows, width, -1)
        firsts = by_row[:, 0].contiguous()
        draws = self._forward.inputs.draws[: rows * width].view(rows, width, -1)
        draws = draws.transpose(0, 1).contiguous()
        own = firsts[:, ROW].long()
        hidden, mixed = self._hidden[own], self._mixed[own]
        inputs = hidden.new_zeros(rows, width, hidden.shape[1])
        for index in range(width - 1):
            if index:
                states = normed(hidden, self.weights.final_norm)
                inputs[:, index - 1] = hidden = self._joined(states, by_row[:, index - 1])
                mixed = self._mix(inputs.flatten(0, 1), places)[index - 1 :: width].contiguous()
            self.decoder.update(self._layer, mixed, firsts, hidden)
            self._draw(hidden, draws[index], extras, narrow)

    def _read_step(self, tokens: int) -> tuple[Tensor, Tensor]:
        forward, (places,) = self._forward, self._places(tokens)
        states = normed(forward.hidden[:tokens], forward.decoder.weights.final_norm)
        hidden = self._joined(states, places)
        return hidden, self._mix(hidden, places)

    def _joined(self, states: Tensor, places: Tensor) -> Tensor:
        embedded = torch.empty_like(states)
        self.decoder.embed(self._forward.tables.tokens, places + self._to_next, embedded)
        halves = [*map(normed, (embedded, states), self.weights.fc_norms)]
        return F.linear(torch.cat(halves, dim=1), self.weights.fc)

    def _mix(self, hidden: Tensor, places: Tensor) -> Tensor:
        return self.decoder.mix(self._layer, hidden, places, *self._forward.pools.by_head_layer)
