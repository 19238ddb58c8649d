"""Prompt lookup (n-grams): drafts what followed the most similar earlier stretch of a row."""

import torch
from torch import Tensor
from torch.nn import functional as F

from headrace.wire.drafts import MAX_DRAFTS
from headrace.worker.base.batch import POSITION, ROW
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.step.tables import Tables

_COMPARED = 6  # tokens


class NgramDrafter(Drafter):
    def __init__(self, tables: Tables) -> None:
        # By run, for as many tokens as a step can give it.
        self.found = tables.tokens.new_zeros(tables.limits.drafts.rows[-1], 1 + MAX_DRAFTS)
        self._look_up = look_up
        if tables.tokens.is_cuda:
            from headrace.worker.kernels import lookup

            self._look_up = lookup.look_up

    def search(self, places: Tensor, table: Tensor) -> None:
        """Fills `found`, and leaves the table as it is."""
        self._look_up(places, table, _COMPARED, self.found)

    def inside_graph(self, places: Tensor, table: Tensor) -> None:
        self.search(places, table)
        rows, width, _ = places.shape
        table[places[:, :1, ROW], places[:, 1:, POSITION]] = self.found[:rows, : width - 1]


def look_up(places: Tensor, table: Tensor, compared: int, found: Tensor) -> None:
    for run, (row, last) in enumerate(places[:, 0, [ROW, POSITION]].tolist()):
        tokens = table[row, : last + 1]
        # [positions, compared]: the stretch that ends at each position
        stretches = F.pad(tokens, (compared - 1, 0), value=-1).unfold(0, compared, 1)
        # A token outweighs all that are before it, and the position only breaks ties.
        weights = 1 << torch.arange(compared, device=table.device)
        scores = ((stretches[:-1] == stretches[-1]) * weights).sum(dim=1)
        back = 1 + int(scores.flip(0).argmax()) if last else 0
        # A match that is closer than the drafts are long repeats itself.
        ahead = torch.arange(found.shape[1], device=table.device) % max(back, 1)
        found[run] = table[row, last - back + 1 + ahead]
