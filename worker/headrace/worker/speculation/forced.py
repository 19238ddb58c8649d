"""Tokens that a grammar forces, as drafts: the rest of `", "name": "` takes a single step.

When a step is launched, the one before it is still running, so its token is not known. But the
matchers stand just before that token. If they force it and some more, those are this step's drafts.
So the first forced token takes a step of its own, and the device never waits for the host.
"""

import numpy as np
import torch
from torch import Tensor

from headrace.wire.drafts import MAX_DRAFTS, MAX_FORCED_ROWS, DraftCosts
from headrace.wire.plan import Plan
from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.step.masks import Masks
from headrace.worker.step.tables import Tables

_NONE = -1


class ForcedDrafts:
    def __init__(self, tables: Tables, masks: Masks, costs: DraftCosts) -> None:
        self.costs = costs
        self._device, self._masks = tables.device, masks
        self._counts = tables.limits.drafts.all_counts
        self._has_drafter = tables.limits.drafts.has_drafter
        # By run, the staged step's drafts, unless a drafter may add some on the device.
        self.known: list[list[int]] | None = None
        # [rows, 1 + drafts]: the token that the drafts follow, and then the drafts.
        self._staged = tables.tokens.new_zeros(MAX_FORCED_ROWS * (1 + MAX_DRAFTS))

    def stage(self, plan: Plan) -> int:
        """Returns how many drafts each row gets, or 0 if too little is forced to be worth it."""
        forced = self._masks.forced_tokens(plan.rows)
        if all(len(tokens) < 2 for tokens in forced):
            return 0

        def speed(drafts: int) -> float:
            gained = sum(len(tokens[1 : 1 + drafts]) for tokens in forced)
            return (len(forced) + gained) / self.costs.of_step(drafts, plan.starts)

        # N-grams fill what is not forced, so against those a step cannot lose unless it is shorter.
        least = 0 if plan.promise else plan.drafts
        drafts = max((n for n in self._counts if least <= n <= plan.max_forced), key=speed)
        if speed(drafts) <= plan.promise:
            return 0
        if drafts:
            # Inside an answer no mask allows the end, so none is made for the draws behind it.
            filler = _NONE if self._has_drafter else self._masks.end_token
            padded = [(tokens + [filler] * (1 + drafts))[: 1 + drafts] for tokens in forced]
            self.known = None if self._has_drafter else [tokens[1:] for tokens in padded]
            self._device.upload(self._staged, np.array(padded, np.int32).ravel())
        return drafts

    def inside_graph(self, places: Tensor, table: Tensor) -> None:
        """Replaces a drafter's drafts only if the last step ended on the token that is expected."""
        rows, width, _ = places.shape
        staged = self._staged[: rows * width].view(rows, width)
        if not self._has_drafter:
            table[places[:, 1:, ROW], places[:, 1:, POSITION]] = staged[:, 1:]
            return
        cells = places[:, :, ROW].long(), places[:, :, POSITION].long()
        held = table[cells]
        fits = (staged[:, :1] == held[:, :1]) & (staged != _NONE)
        table[cells] = torch.where(fits, staged, held)
