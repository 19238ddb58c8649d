"""Speculative steps: which of them a worker can run, and what they cost."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct

MAX_DRAFTS = 7
MAX_FORCED_ROWS = 4  # in a plan with `max_forced`
FEW_TOKENS = 16  # With more, a GPU multiplies by quantized weights in slower kernels.


class DraftLimits(Struct, frozen=True, array_like=True):
    """The steps that have graphs. The defaults are all that forced tokens need.

    A step gives all its rows the same number of drafts.
    """

    rows: tuple[int, ...] = tuple(range(1, MAX_FORCED_ROWS + 1))  # it is padded to one of these
    counts: tuple[int, ...] = (2, 4, MAX_DRAFTS)  # of drafts that the drafter makes
    tokens: int = MAX_FORCED_ROWS * (1 + MAX_DRAFTS)  # the most, with the padding
    has_drafter: bool = False

    @property
    def all_counts(self) -> list[int]:
        """N-grams and grammars may give more drafts than the drafter, or none."""
        return sorted({0, *self.counts, MAX_DRAFTS})

    def padded(self, rows: int) -> int:
        return self.rows[bisect_left(self.rows, rows)]

    def allow(self, rows: int, drafts: int) -> bool:
        return rows <= self.rows[-1] and self.padded(rows) * (1 + drafts) <= self.tokens

    def shapes(self) -> list[tuple[int, int]]:
        """Rows, and each one's tokens. The largest come first, so that graphs share memory."""
        shapes = [(n, 1 + k) for n in self.rows for k in self.all_counts if self.allow(n, k)]
        return sorted(shapes, key=lambda shape: -shape[0] * shape[1])


class DraftCosts(Struct, frozen=True, array_like=True):
    """The parts of a step's time, as shares of a plain step with one row and no history."""

    fixed: float  # for having drafts at all
    per_pass: float  # of the drafter
    per_token: float
    per_reread: float  # for each draft, and each token of its row's history
    per_key: float = 0.0  # for each token of a row's history
    per_drafters_key: float = 0.0  # likewise, in each of its passes
    per_state: float = 0.0  # for reading or writing a row's recurrent state
    # By a step's tokens, what those add beyond `per_token`. They open more experts until all are.
    by_tokens: tuple[float, ...] = ()
    one_pass: bool = False  # the drafter makes all drafts at once; otherwise each takes a pass
    prior: float = 0.75  # how often its draft is right, until a request has shown its own rate
    # The drafter is a model, and a plan may ask for n-grams in its place.
    offers_lookup: bool = False
    per_large_pass: float = 0.0  # what a pass over more than FEW_TOKENS adds

    def of_step(self, drafts: int, lengths: Sequence[int], lookup: bool = False) -> float:
        """The time of a step whose rows have these lengths, over that of a plain one."""
        if not drafts:
            return 1
        rows, keys = len(lengths), sum(lengths)
        # Accepted tokens count as one more read of the states, for a pass or for more flushes.
        more = self.fixed + drafts * keys * self.per_reread + rows * self.per_state
        if not lookup:
            passes, width = (1, 1 + drafts) if self.one_pass else (drafts, 1)
            weights = self.per_pass * (1 + self.per_token * (rows * width - 1))
            weights += self.per_large_pass * (rows * width > FEW_TOKENS)
            more += passes * (weights + keys * self.per_drafters_key)
        return (self._of_pass(rows, keys, 1 + drafts) + more) / self._of_pass(rows, keys, 1)

    def after_drafts(self, lengths: Sequence[int]) -> float:
        """What a step without drafts loses, in plain steps, by following one that has some."""
        rows = len(lengths)
        return (self.fixed + rows * self.per_state) / self._of_pass(rows, sum(lengths), 1)

    def _of_pass(self, rows: int, keys: int, width: int) -> float:
        """The served model's, with `width` tokens for each row."""
        of_rows = keys * self.per_key + 2 * rows * self.per_state
        return self._of_tokens(rows * width) + of_rows

    def _of_tokens(self, tokens: int) -> float:
        return 1 + (tokens - 1) * self.per_token + (self.by_tokens[tokens] if self.by_tokens else 0)
