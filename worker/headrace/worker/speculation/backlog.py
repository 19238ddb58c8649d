"""The states of decoded tokens, from which a head has yet to make its KV.

A head reads its matrices once for a few hundred tokens in little more time than for one. So while
nobody drafts, a step only puts its states aside.
"""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from headrace.wire.plan import RESERVED_BLOCK, Plan
from headrace.worker.base.batch import PLACE_FIELDS
from headrace.worker.step.forward import Forward
from headrace.worker.step.graphs import round_up

_TOKENS = 512


class Backlog:
    def __init__(
        self, forward: Forward, states: Tensor, store: Callable[[Tensor, Tensor], None]
    ) -> None:
        """Each step leaves its own in `states`. `store` takes states, and their places by cache."""
        self._forward, self._of_step, self._store = forward, states, store
        self._room = min(_TOKENS, len(states))
        self._sizes = [size for size in forward.graphs.prefill_sizes if size <= self._room]
        # A block that a window has passed may be lent again.
        self._most_steps = min([_TOKENS, *filter(None, forward.windows)])
        self._states = states.new_zeros(self._room, states.shape[1])
        self._padding = forward.tables.spare_row, 0, RESERVED_BLOCK * forward.limits.block_size
        shape = len(forward.windows), _TOKENS, PLACE_FIELDS
        self._places = np.full(shape, self._padding, np.int32)
        self._uploaded = forward.tables.tokens.new_zeros(shape)
        self._rows: list[int] = []
        self._count = 0

    def takes(self, plan: Plan) -> bool:
        return max(plan.counts) == 1 and 2 * len(plan.rows) <= self._room

    def add(self, plan: Plan) -> None:
        """The step that has just been launched."""
        rows, first = len(plan.rows), self._count
        self._rows, self._count = plan.rows, first + rows
        self._states[first : self._count] = self._of_step[:rows]
        for places, batch in zip(self._places, self._forward.staged, strict=False):
            places[first : self._count] = batch.places[:rows]
        if self._count + rows > min(self._room, rows * self._most_steps):
            self.flush()

    def can_outlast(self, plan: Plan) -> bool:
        """Not if its rows or blocks may change hands, or be copied to the host."""
        return plan.rows == self._rows and not (plan.joins or plan.transfers)

    def flush(self) -> None:
        if self._count:
            self._upload()
            self._forward.graphs.run(self._launch, round_up(self._count, self._sizes))
            self._places[:, : self._count], self._count = self._padding, 0

    def capture_all(self) -> None:
        self.flush()
        self._upload()
        for tokens in reversed(self._sizes):
            self._forward.graphs.capture(self._launch, tokens)

    def _upload(self) -> None:
        self._forward.device.upload(self._uploaded.view(-1), self._places.ravel())

    def _launch(self, tokens: int) -> None:
        self._store(self._states[:tokens], self._uploaded[:, :tokens])
        self._states[:tokens].zero_()  # as padding, a NaN would spoil the reserved block
