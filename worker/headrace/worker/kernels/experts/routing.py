"""What a router tells the grouped products, and the kernel that sums their results."""

from typing import NamedTuple

import torch
from torch import Tensor

from headrace.worker.model.specs import ExpertsSpec


class Routing(NamedTuple):
    """Tokens join their experts by an atomic count, so nothing is sorted and their order varies.

    No result depends on that order. Experts are numbered among those that this rank holds. The
    products have a row for each member, expert after expert.
    """

    counts: Tensor  # int32 [held]; zeros between uses, since the sum clears it
    members: Tensor  # int32 [held, tokens]: the first counts[e] are the tokens of expert e
    starts: Tensor  # int32 [held]: each expert's first row; the first product writes it
    picks: Tensor  # int32 [tokens, chosen]: member * held + expert, or -1 for no expert
    weights: Tensor  # float32 [tokens, chosen]
    # With a shared expert: [tokens, hidden_size] zeros for its result, and [tokens] weights.
    shared: Tensor | None = None
    shared_weights: Tensor | None = None

    @classmethod
    def empty(cls, counts: Tensor, spec: ExpertsSpec, x: Tensor) -> "Routing":
        members, starts = counts.new_empty(len(counts), len(x)), torch.empty_like(counts)
        picks = counts.new_empty(len(x), spec.chosen)
        weights = torch.empty_like(picks, dtype=torch.float32)
        shared = (torch.empty_like(x), weights.new_empty(len(x))) if spec.shared else ()
        return cls(counts, members, starts, picks, weights, *shared)
