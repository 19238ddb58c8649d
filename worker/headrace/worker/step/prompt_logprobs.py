"""Log-probabilities of prompts, for the rows that ask. Their shapes vary, so they have no graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from headrace.wire.plan import Plan
from headrace.worker.step.tables import Tables

# A whole chunk's logits would take gigabytes.
PROMPT_ROWS_AT_ONCE = 256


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
