"""Holds plans to the time budget, and to the rules by which prompts take turns."""

import random
from collections import Counter

from headrace.scheduler import prompts
from headrace.scheduler.budget import STRETCH
from headrace.scheduler.core import Scheduler
from headrace.scheduler.request import Request, State
from headrace.wire.plan import AttentionCosts, Capacity, Plan, StepCosts


def random_costs(capacity: Capacity, rng: random.Random) -> StepCosts:
    most, fixed = capacity.max_batch_tokens, rng.choice([0, 2e-3])
    sizes = (*(size for size in (1, 2, 4, 6, 8, 12, 16, 32) if size < most), most)
    seconds = tuple(max(fixed, size * 1e-3) for size in sizes)
    attention = tuple(
        AttentionCosts(each.window, rng.choice([0, 2e-5]), rng.choice([0, 2e-4]))
        for each in capacity.caches
    )
    return StepCosts(sizes, seconds, rng.choice([0, 1e-4]), attention, rng.choice([1, 2]))


def modelled_s(costs: StepCosts, decoding: list[int], chunks: list[tuple[int, int]]) -> float:
    """Token by token, and not by the formulas that the scheduler uses."""
    tokens = len(decoding) + sum(count for _, count in chunks)
    seconds = min(s for size, s in zip(costs.sizes, costs.seconds, strict=True) if size >= tokens)
    for each in costs.attention:
        window = each.window or 1 << 30
        for start in [*decoding, *(start for start, _ in chunks)]:
            seconds += each.per_key * min(start, window)
        for start, count in chunks:
            seconds += each.per_pair * sum(min(start + n + 0.5, window) for n in range(count))
    return seconds + len(decoding) * costs.per_row


class Referee:
    def __init__(self, capacity: Capacity, max_step_ms: float | None, seen: Counter[str]) -> None:
        self._capacity, self._max_step_ms, self._seen = capacity, max_step_ms, seen
        self._oldest: Request | None = None
        self._sat_out = 0

    def plan(self, scheduler: Scheduler) -> Plan | None:
        before = [each for each in scheduler._running if each.lacking > 1]
        if not (plan := scheduler.plan()) or plan.slacks:
            return plan
        self._check_turns(plan, [each for each in before if each.state is State.RUNNING])
        long = sum(each.lacking > self._capacity.max_batch_tokens for each in scheduler._running)
        assert long <= prompts.MAX_LONG_PROMPTS, "too many long prompts are open"
        self._seen["several long prompts"] += long > 1
        if self._max_step_ms:
            self._check_time(plan, self._max_step_ms / 1000)
        return plan

    def _check_turns(self, plan: Plan, opened: list[Request]) -> None:
        oldest = min(opened, key=lambda each: each.arrival, default=None)
        if oldest is not self._oldest or not oldest or oldest.row in plan.rows:
            self._oldest, self._sat_out = oldest, 0
        if oldest and oldest.row not in plan.rows:
            self._sat_out += 1
            assert self._sat_out <= prompts.MAX_PASSES, "an open prompt starves"
            self._seen["prompt passed"] += 1
            self._seen["prompt overdue"] += self._sat_out == prompts.MAX_PASSES
        if opened:
            assert not all(plan.samples) or max(plan.counts) > 1 or plan.joins, "no prompt moves"

    def _check_time(self, plan: Plan, limit_s: float) -> None:
        costs, joined = self._capacity.step_costs, {join.row for join in plan.joins}
        decoding, chunks = [], []
        runs = zip(plan.rows, plan.starts, plan.counts, plan.samples, strict=True)
        for row, start, count, samples in runs:
            if count == 1 and samples and row not in joined:
                decoding.append(start)
            else:
                chunks.append((start, count))
        if not (costs and decoding and chunks):
            return
        seconds = modelled_s(costs, decoding, chunks) - 1e-9
        self._seen["chunk in time"] += seconds <= limit_s and not all(plan.samples)
        if seconds > limit_s and sum(count for _, count in chunks) > costs.least_chunk:
            least = min(len(decoding) + costs.least_chunk, self._capacity.max_batch_tokens)
            decoding_s = modelled_s(costs, decoding, []) - costs.of_tokens(len(decoding))
            assert seconds <= STRETCH * (decoding_s + costs.of_tokens(least)), "a step is too slow"
            self._seen["budget stretched"] += 1
