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
        # [rows, 1 + drafts]: the token that the drafts follow, and then the drafts.
        self._staged = tables.tokens.new_full((MAX_FORCED_ROWS * (1 + MAX_DRAFTS),), _NONE)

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
            padded = [(tokens + [_NONE] * (1 + drafts))[: 1 + drafts] for tokens in forced]
            self._device.upload(self._staged, np.array(padded, np.int32).ravel())
        return drafts

    def inside_graph(self, places: Tensor, table: Tensor) -> None:
        """Replaces other drafts, unless the last step ended on another token than was expected."""
        cells = places[:, :, ROW].long(), places[:, :, POSITION].long()
        held = table[cells]
        staged = self._staged[: held.numel()].view_as(held)
        fits = (staged[:, :1] == held[:, :1]) & (staged != _NONE)
        table[cells] = torch.where(fits, staged, held)
