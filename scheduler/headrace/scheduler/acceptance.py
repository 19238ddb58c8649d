"""How likely a request's next draft is to be accepted, judged by its recent ones."""

# Each step multiplies the weight of the earlier ones by one of these. N-grams are right in bursts.
# A model is right steadily, and a few misses in a row should not put it to rest.
BURSTY, STEADY = 0.8, 0.95
# A step without drafts counts as so much of a hit, so that drafting is tried again in time.
# It is also about the share of the time that such tries take, if no draft is ever right.
_HITS_PER_REST = 0.005
# The prior counts as so many drafts. With little trust, it lasts only until the first miss.
TRUST, LITTLE_TRUST = 2.0, 0.2


class Acceptance:
    def __init__(self, prior: float, decay: float, trust: float = TRUST) -> None:
        self._hits, self._trials, self._decay = prior * trust, trust, decay
        self.has_hit = False

    def record(self, drafts: int, accepted: int) -> None:
        self.has_hit |= accepted > 0
        # Drafts behind the first miss say nothing.
        self._hits = self._hits * self._decay + accepted
        self._trials = self._trials * self._decay + min(accepted + 1, drafts)

    def rest(self, share: float) -> None:
        self._hits += share * _HITS_PER_REST
        self._trials += share * _HITS_PER_REST

    def expected_tokens(self, drafts: int, in_flight: bool) -> float:
        """The tokens that a step yields on average: its own, and the accepted drafts.

        Until a draft has been right, those in flight count as missed. So a dear try is not repeated
        before its result is known.
        """
        rate = self._hits / (self._trials + (in_flight and not self.has_hit))
        return (1 - rate ** (1 + drafts)) / (1 - rate) if rate < 1 else 1 + drafts
