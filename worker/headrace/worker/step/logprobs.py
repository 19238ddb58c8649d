"""Log-probabilities of drawn tokens and of prompts, for the rows that ask."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from headrace.wire.plan import Logprobs, Plan
from headrace.worker.base.batch import Ints
from headrace.worker.base.draws import TABLE_ROW
from headrace.worker.model.seam import Device
from headrace.worker.step.tables import Tables

# A whole chunk's logits would take gigabytes.
PROMPT_ROWS_AT_ONCE = 256


class DrawnLogprobs:
    """One step's: `measure` before penalties, `download` after the draw, `read` once done."""

    def __init__(self, tables: Tables, draws: Ints, device: Device) -> None:
        self._device = device
        self._asked = [
            (draw, alternatives)
            for draw, row in enumerate(draws[:, TABLE_ROW].tolist())
            if (alternatives := tables.sampling[row].logprobs) is not None
        ]
        self._on_host: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._asked)

    def measure(self, logits: Tensor) -> None:
        self._draws = self._device.tensor(np.array([draw for draw, _ in self._asked]))
        self._logprobs = logits[self._draws].log_softmax(dim=1)

    def download(self, drawn: Tensor) -> None:
        most = max(alternatives for _, alternatives in self._asked)
        values, ids = self._logprobs.topk(min(most, self._logprobs.shape[1]))
        chosen = self._logprobs.gather(1, drawn[self._draws, None].long().clamp(min=0))[:, 0]
        self._on_host = [self._device.download(each) for each in (chosen, ids, values)]
        del self._logprobs

    def read(self) -> dict[int, Logprobs]:
        columns = (each.tolist() for each in self._on_host)
        return {
            draw: Logprobs(chosen, ids[:count], values[:count])
            for (draw, count), chosen, ids, values in zip(self._asked, *columns, strict=True)
        }


def prompt_logprobs(
    plan: Plan, tables: Tables, hidden: Tensor, logits_of: Callable[[Tensor], Tensor]
) -> dict[int, Tensor]:
    """By row: how likely each computed prompt token found the one after it."""
    by_row = {}
    first = 0
    for row, start, count in zip(plan.rows, plan.starts, plan.counts, strict=True):
        if tables.sampling[row].prompt_logprobs and start + 1 < tables.prompt_lens[row]:
            targets = tables.tokens[row, : tables.prompt_lens[row]][start + 1 :][:count].long()
            states = hidden[first : first + len(targets)]
            pieces = (each.split(PROMPT_ROWS_AT_ONCE) for each in (states, targets))
            by_row[row] = torch.cat(
                [
                    logits_of(state).log_softmax(dim=1).gather(1, target[:, None])[:, 0]
                    for state, target in zip(*pieces, strict=True)
                ]
            )
        first += count
    return by_row
