"""The logits of a head's drafts, for which the model's output head would cost more than the layers.

A draft need only find the likeliest tokens, so it reads a 4-bit copy, and then only their exact
rows. Tokenizers number their commonest tokens first. While the running requests keep to those, it
reads only the copy's first rows; text in other languages gets the whole vocabulary.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.wire.plan import Plan
from headrace.worker.model.draft_heads import DraftHeadSpec, DraftHeadWeights
from headrace.worker.model.seam import Ops
from headrace.worker.step.tables import Tables

_MOST_PACKED_DRAWS = 64  # for more, widening the copy takes longer than reading the original
_RECENT_TOKENS = 64  # of each row
_MOST_SHARE_OUTSIDE = 1 / 32  # in any row; with more, the lost drafts outweigh the saved time
# In drafting steps. No more are ever in flight, so a count has arrived before it is read.
_COUNT_EVERY = 4


class Vocabulary:
    def __init__(self, spec: DraftHeadSpec, weights: DraftHeadWeights, tables: Tables) -> None:
        self._weights, self._tables, self._sizes = weights, tables, spec.small_vocabularies
        self.choices = [False, True] if len(self._sizes) > 1 else [False]  # for `narrow`
        self.whole_bytes = [*weights.small_heads, weights.head][0].weight.nbytes
        self._back = torch.arange(_RECENT_TOKENS, device=tables.device.torch)
        self._steps, self._narrow = 0, False
        self._share_outside = torch.ones(())

    def choose(self, plan: Plan) -> bool:
        """Whether this step's drafts are narrow. It goes by an earlier step, so it never waits."""
        if len(self.choices) > 1 and self._steps % _COUNT_EVERY == 0:
            self._narrow = self._share_outside.item() <= _MOST_SHARE_OUTSIDE
            device = self._tables.device
            rows, starts = device.tensor(np.array([plan.rows, plan.starts]))[:, :, None]
            recent = self._tables.tokens[rows, (starts - self._back).clamp(min=0)]
            outside = (recent >= self._sizes[-1]).float()
            self._share_outside = device.download(outside.mean(dim=1).amax())
        self._steps += 1
        return self._narrow

    def logits(self, ops: Ops, states: Tensor, narrow: bool) -> Tensor:
        weights = self._weights
        if not self._sizes or len(states) > _MOST_PACKED_DRAWS:
            return ops.logits(states, weights.final_norm, weights.head)
        logits = ops.logits(states, weights.final_norm, weights.small_heads[narrow])
        left_out = self._sizes[0] - self._sizes[narrow]
        return F.pad(logits, (0, left_out), value=-math.inf) if left_out else logits
