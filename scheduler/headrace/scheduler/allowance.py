"""How much time a source of drafts may yet lose, whichever requests have them.

Each request begins with hope in a head, so its own record cannot keep a failing one cheap. Time is
counted in plain steps. A step with drafts is paid for when it is planned, and what its accepted
drafts saved comes back with its result. While nothing is left, the source gets no step.
"""

import math
from collections import deque

# Each step adds so much. It is the share of the time that tries take, if drafts never pay.
_INCOME = 0.003
# After a step that has paid, so many may fail: one good try brings a source back.
_LEAST_FAILURES = 6
# No more can be saved up. A source that pays on the whole rarely loses so much by chance.
_MOST_FAILURES = 24
# First drafts that have missed in a row. From the second number on, a miss costs all that is left.
# Like requests miss together, so those for which the source has been right before count as one.
_DOUBTFUL_MISSES, _HOPELESS_MISSES = 8, 16


class Allowance:
    def __init__(self) -> None:
        self._left, self._misses = math.inf, 0
        self._prices: deque[float] = deque()  # of the steps in flight

    @property
    def is_spent(self) -> bool:
        return self._left <= 0

    @property
    def has_just_missed(self) -> bool:
        return self._misses > 0

    @property
    def is_doubtful(self) -> bool:
        return self._misses >= _DOUBTFUL_MISSES

    def earn(self) -> None:
        self._left += _INCOME

    def spend(self, price: float) -> None:
        self._left = min(self._left, _MOST_FAILURES * price) - price
        self._prices.append(price)

    def lose(self, time: float) -> None:
        self._left -= time

    def refund(self) -> None:
        """The oldest step in flight has not had this source's drafts after all."""
        self._left += self._prices.popleft()

    def record(self, rows: int, accepted: int, never_right: int) -> None:
        """The result of the oldest step in flight. So many of its rows had no right draft yet."""
        price, saved = self._prices.popleft(), accepted / rows
        self._left += saved
        missed_before = self.has_just_missed
        self._misses = 0 if accepted else self._misses + max(1, never_right)
        if saved > price:
            self._left = max(self._left, _LEAST_FAILURES * price)
        elif self._misses >= _HOPELESS_MISSES:
            # At 0, the next step's income allows one more try, which one bad step deserves.
            self._left = min(self._left, -price if missed_before else 0)
