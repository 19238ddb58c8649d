"""How much of the prompts a step may take: in tokens and, while somebody decodes, in time."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from typing import NamedTuple

from headrace.scheduler.request import Request
from headrace.wire.plan import Capacity, StepCosts

# A step may always take this many times what it would with the least chunk. Otherwise, once
# decoding or reading the weights used up the time, prompts would crawl and the queue only grow.
# More would slow the streams, since a step's first few hundred tokens are its cheapest.
STRETCH = 1.75
# With more prompts than this waiting for their turn, the time grows in proportion. Small steps
# get less done, and in a burst it is the first tokens that are late.
CROWD = 8
# Without --max-step-ms, a step may take this share of the time that the open prompts still need,
# within these limits. Each step reads the weights again, which a very long prompt would feel.
SHARE_OF_BACKLOG = 0.2
USUAL_MS, LONGEST_MS = 13.0, 40.0
# Without the flag, a step may also take this many least chunks whatever their modelled time, since
# a card that was busy as the worker started makes steps seem slower than they are.
ASSURED_CHUNKS = 3
BURST = 2  # With more waiting prompts than this for each row that decodes, time is no limit.
# A burst's requests never arrive all at once, so streams count among its prompts until they have
# this many tokens. A handful of such new requests may meet by chance, and are no burst.
SETTLING_TOKENS = 16
HANDFUL = 6


class Limit(NamedTuple):
    ms: float
    assured_tokens: int = 0  # of prompts, whatever time they take


class TokenBudget:
    """What is left of one step, after its decoding rows."""

    is_timed = False

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens

    def grant(self, start: int, wanted: int) -> int:
        """How many tokens a chunk from this position may have."""
        return min(wanted, self.tokens)

    def spend(self, start: int, count: int) -> None:
        self.tokens -= count


class TimeBudget(TokenBudget):
    """A chunk that must be cut ends the step at one of the sizes that the worker runs best."""

    is_timed = True

    def __init__(
        self, tokens: int, costs: StepCosts, limit: Limit, starts: list[int], stretch: float
    ) -> None:
        super().__init__(tokens)
        self._costs, self._taken = costs, len(starts)
        self._least = costs.least_chunk
        decoding_s = costs.of_decoding(starts)
        least_s = decoding_s + costs.of_tokens(self._taken + min(self._least, tokens))
        self._left_s = max(limit.ms / 1000, stretch * least_s) - decoding_s
        assured = self._taken + min(limit.assured_tokens, tokens)
        self._assured_size = limit.assured_tokens and costs.sizes[bisect_left(costs.sizes, assured)]

    def grant(self, start: int, wanted: int) -> int:
        costs, taken, wanted = self._costs, self._taken, min(wanted, self.tokens)

        def seconds(count: int) -> float:
            return costs.of_tokens(taken + count) + costs.of_chunk(start, count)

        if seconds(wanted) <= self._left_s:
            return wanted
        count = bisect_right(range(1, wanted), self._left_s, key=seconds)
        if (assured := self._assured_size - taken) > count:
            return min(wanted, assured)
        sizes = costs.sizes[: bisect_right(costs.sizes, taken + count)]
        if sizes and sizes[-1] - taken >= costs.least_chunk:
            return sizes[-1] - taken
        return max(count, min(wanted, self._least))

    def spend(self, start: int, count: int) -> None:
        super().spend(start, count)
        self._taken += count
        self._left_s -= self._costs.of_chunk(start, count)
        self._least = 0


class Pace:
    """Chooses each step's time limit, unless the operator has."""

    def __init__(self, costs: StepCosts | None, max_step_ms: float | None) -> None:
        self._costs, self._max_step_ms = costs, max_step_ms
        self._burst: set[int] = set()  # the ids of its prompts that are not read yet

    def puts_prompts_first(self, rows: int, joiners: Iterable[Request]) -> bool:
        """Whether these are a burst beside so many rows, which may then sit out its next step."""
        return not self._max_step_ms and _outnumber(joiners, rows)

    def limit(
        self, decoding: list[Request], opened: list[Request], joiners: list[Request]
    ) -> Limit | None:
        """None in a burst, where few would notice a pause and large steps get the most done.

        That lasts until all its prompts are read, or a batch job would end in small steps.
        """
        if self._max_step_ms or not (costs := self._costs):
            return Limit(self._max_step_ms) if self._max_step_ms else None
        if joiners and _is_burst(decoding, opened, joiners, costs.sizes[-1]):
            self._burst.update(each.id for each in joiners)
        self._burst.intersection_update(each.id for each in opened + joiners)
        if self._burst:
            return None
        per_token = costs.seconds[-1] / costs.sizes[-1]
        backlog_s = sum(
            each.lacking * per_token + costs.of_chunk(each.computed, each.lacking)
            for each in opened
        )
        ms = min(max(USUAL_MS, 1000 * SHARE_OF_BACKLOG * backlog_s), LONGEST_MS)
        return Limit(ms, ASSURED_CHUNKS * costs.least_chunk)


def step_budget(
    capacity: Capacity,
    limit: Limit | None,
    starts: list[int],
    joiners: Iterable[Request],
    reserved_s: float = 0.0,
) -> TokenBudget:
    """For a step whose decoding rows are at these positions. `joiners` could have a row.

    Rows that sit it out wait for the next step too, so `reserved_s` of the time is left for that.
    """
    tokens = capacity.max_batch_tokens - len(starts)
    if limit and capacity.step_costs and (starts or reserved_s):
        ms = limit.ms * max(1, _count_prompts(joiners) / CROWD) - 1000 * reserved_s
        stretch = 0 if reserved_s else STRETCH
        return TimeBudget(tokens, capacity.step_costs, limit._replace(ms=ms), starts, stretch)
    return TokenBudget(tokens)


def _is_burst(
    decoding: list[Request], opened: list[Request], joiners: list[Request], step_tokens: int
) -> bool:
    if _outnumber(joiners, len(decoding)):
        return True
    prompts = opened + joiners
    begun = [each for each in decoding if each.computed - each.prompt_len < SETTLING_TOKENS]
    longest = min(step_tokens, sum(each.prompt_len for each in begun))
    if any(each.known > longest for each in prompts):
        return False  # it is unlike theirs, and even a new stream would notice the pause
    return _count_prompts(begun + prompts) > max(HANDFUL, BURST * (len(decoding) - len(begun)))


def _outnumber(joiners: Iterable[Request], rows: int) -> bool:
    return _count_prompts(joiners) > BURST * max(1, rows)


def _count_prompts(requests: Iterable[Request]) -> int:
    """The samples of a group share one."""
    return sum(each.group in (0, each.id) for each in requests)
