"""Prompt lookup (n-grams): drafts what followed the most similar earlier stretch of a row."""

import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.step.tables import Tables

_COMPARED = 6  # tokens


class NgramDrafter(Drafter):
    def __init__(self, tables: Tables) -> None:
        length = tables.limits.max_model_len
        self._positions = torch.arange(length, dtype=torch.int32, device=tables.device.torch)
        # A token outweighs all that are before it, and the position only breaks ties.
        self._weights = length << torch.arange(_COMPARED).to(self._positions)

    def inside_graph(self, places: Tensor, table: Tensor) -> None:
        rows, last = places[:, :1, ROW].long(), places[:, :1, POSITION].long()
        tokens = table.index_select(0, rows[:, 0])
        # [rows, positions, _COMPARED]: the stretch that ends at each position
        stretches = F.pad(tokens, (_COMPARED - 1, 0), value=-1).unfold(1, _COMPARED, 1)
        newest = stretches.gather(1, last[:, :, None].expand(-1, -1, _COMPARED))
        scores = ((stretches == newest) * self._weights).sum(dim=2) + self._positions
        match = (scores * (self._positions < last)).argmax(dim=1, keepdim=True)
        # A match that is closer than the drafts are long repeats itself.
        ahead = self._positions[: places.shape[1] - 1] % (last - match)
        table[rows, places[:, 1:, POSITION]] = tokens.gather(1, match + 1 + ahead)
