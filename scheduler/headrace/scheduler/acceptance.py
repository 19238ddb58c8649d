"""How likely a request's next draft is to be accepted, judged by its recent ones."""

_MEMORY = 0.8  # what a step leaves of the earlier ones' weight
# Hope returns while nothing is drafted, so that a request is tried again. The dearer drafts are,
# the longer that takes.
_HOPE_PER_STEP = 0.005


class Acceptance:
    def __init__(self) -> None:
        self._hits, self._trials = 1.5, 2.0

    def record(self, drafts: int, accepted: int) -> None:
        # Drafts behind the first miss say nothing.
        self._hits = self._hits * _MEMORY + accepted
        self._trials = self._trials * _MEMORY + min(accepted + 1, drafts)

    def rest(self) -> None:
        self._hits += _HOPE_PER_STEP
        self._trials += _HOPE_PER_STEP

    def expected_tokens(self, drafts: int) -> float:
        """Of one step, which yields a token of its own too."""
        rate = self._hits / self._trials
        return sum(rate**count for count in range(drafts + 1))
