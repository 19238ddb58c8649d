"""How likely a request's next draft is to be accepted, judged by its recent ones."""

_DECAY = 0.8  # Each step multiplies the weight of the earlier ones by this.
# A step without drafts counts as so much of a hit, so that drafting is tried again in time.
_HITS_PER_REST = 0.005


class Acceptance:
    def __init__(self) -> None:
        self._hits, self._trials = 1.5, 2.0

    def record(self, drafts: int, accepted: int) -> None:
        # Drafts behind the first miss say nothing.
        self._hits = self._hits * _DECAY + accepted
        self._trials = self._trials * _DECAY + min(accepted + 1, drafts)

    def rest(self) -> None:
        self._hits += _HITS_PER_REST
        self._trials += _HITS_PER_REST

    def expected_tokens(self, drafts: int) -> float:
        """The tokens that a step yields on average: its own, and the accepted drafts."""
        rate = self._hits / self._trials
        return sum(rate**count for count in range(drafts + 1))
