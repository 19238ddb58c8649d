"""DFlash: a few layers that fill in a block of masks behind the newest token, in one pass.

The history's keys and values, in every one of its layers, are projections of the model's tapped
states. A block's own lie in the slots of the tokens to be verified, until those replace them.
"""

from torch import Tensor

from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.draft_heads import DraftHeadWeights
from headrace.worker.speculation.draft_head import DraftHead
from headrace.worker.step.forward import Forward


class DFlashHead(DraftHead):
    one_pass = True

    def __init__(self, forward: Forward, decoder: Decoder) -> None:
        assert isinstance(decoder.weights, DraftHeadWeights)
        tapped = forward.hidden.new_zeros(len(forward.hidden), decoder.weights.fc.shape[1])
        super().__init__(forward, decoder, tapped)
        self.needs_positions = not decoder.mixers.follow_places
        columns = tapped.split(self.spec.hidden_size, dim=1)
        self.taps = dict(zip(self.spec.taps, columns, strict=True))
        assert self.spec.mask_token is not None
        self._mask = forward.tables.tokens.new_full((), self.spec.mask_token)

    def inside_accept(self, places: Tensor, accepted: Tensor) -> None:
        self._store_step(places.shape[0] * places.shape[1])

    def _store(self, states: Tensor, places: Tensor) -> None:
        (norm,) = self.weights.fc_norms
        self._store_layers(self._project(states), norm, places)

    def _prepare(self) -> None:
        self.decoder.mixers.prepare(self._forward.staged, self._forward.windows)

    def _draft(self, rows: int, width: int, extras: bool, narrow: bool) -> None:
        forward, by_layer = self._forward, self._places(rows * width)
        table, masked = forward.tables.tokens, by_layer[0].view(rows, width, -1)[:, 1:]
        table[masked[..., ROW], masked[..., POSITION]] = self._mask
        hidden = forward.hidden[: rows * width]  # which the model has yet to use
        self.decoder.embed(table, by_layer[0], hidden)
        self.decoder.forward(hidden, by_layer, forward.pools.by_head_layer)
        # A mask gives the token at its own position, which the model draws at the one before.
        states = hidden.view(rows, width, -1)[:, 1:].flatten(0, 1).contiguous()
        draws = forward.inputs.draws[: rows * width].view(rows, width, -1)[:, :-1]
        self._draw(states, draws.flatten(0, 1).contiguous(), extras, narrow)
