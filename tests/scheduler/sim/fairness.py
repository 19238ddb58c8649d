"""Holds plans to the time budget, and to the rules by which prompts take turns."""

import math
import random
from collections import Counter

from msgspec.structs import replace

from headrace.scheduler import budget, prompts
from headrace.scheduler.budget import BURST, LONGEST_MS, STRETCH, USUAL_MS
from headrace.scheduler.core import Scheduler
from headrace.scheduler.request import Request, State
from headrace.wire.plan import AttentionCosts, Capacity, Plan, StepCosts


def random_costs(capacity: Capacity, rng: random.Random) -> StepCosts:
    most, fixed = capacity.max_batch_tokens, rng.choice([0, 2e-3])
    sizes = (*(size for size in (1, 2, 4, 6, 8, 12, 16, 32) if size < most), most)
    seconds = tuple(max(fixed, size * 1e-3) for size in sizes)
    attention = tuple(
        AttentionCosts(each.window, key := rng.choice([0, 2e-5]), rng.choice([0, 2e-4]), 15 * key)
        for each in capacity.caches
    )
    return StepCosts(sizes, seconds, rng.choice([0, 1e-4]), attention, rng.choice([1, 2]))


def modelled_s(costs: StepCosts, decoding: list[int], chunks: list[tuple[int, int]]) -> float:
    """Token by token, and not by the formulas that the scheduler uses."""
    tokens = len(decoding) + sum(count for _, count in chunks)
    seconds = min(s for size, s in zip(costs.sizes, costs.seconds, strict=True) if size >= tokens)
    for each in costs.attention:
        window = each.window or 1 << 30
        for start in decoding:
            seconds += each.per_key * min(start, window)
        for start, count in chunks:
            pairs = sum(min(start + n + 0.5, window) for n in range(count))
            seconds += max(each.per_pair * pairs, each.per_chunk_key * min(start, window))
    return seconds + len(decoding) * costs.per_row


class Referee:
    def __init__(self, capacity: Capacity, max_step_ms: float | None, seen: Counter[str]) -> None:
        self._capacity, self._max_step_ms, self._seen = capacity, max_step_ms, seen
        self._oldest: Request | None = None
        self._sat_out = self._drafted_in_a_row = 0
        # The rows whose drafts kept them out of the last plan's chunks, and the time that is left.
        self._waiting: set[Request] = set()
        self._left_s = math.inf
        self._came_in_bursts: set[int] = set()

    def plan(self, scheduler: Scheduler) -> Plan | None:
        before = [each for each in scheduler._running if each.lacking > 1]
        default_ms = self._default_limit_ms(before)
        if not (plan := scheduler.plan()):
            return plan
        is_reserved = self._check_alternation(scheduler, plan)
        if plan.slacks:
            self._seen["drafts amid prompts"] += bool(before and plan.drafts)
            self._drafted_in_a_row = self._drafted_in_a_row + 1 if before else 0
            assert self._drafted_in_a_row < 2, "drafts keep an open prompt waiting"
            return plan
        self._drafted_in_a_row = 0
        if not is_reserved:
            self._check_turns(plan, [each for each in before if each.state is State.RUNNING])
        long = sum(each.lacking > self._capacity.max_batch_tokens for each in scheduler._running)
        assert long <= prompts.MAX_LONG_PROMPTS, "too many long prompts are open"
        self._seen["several long prompts"] += long > 1
        if self._max_step_ms or not self._is_in_a_burst(scheduler, plan, before):
            self._check_time(plan, (self._max_step_ms or default_ms) / 1000)
        return plan

    def _default_limit_ms(self, opened: list[Request]) -> float:
        if self._max_step_ms or not (costs := self._capacity.step_costs):
            return math.inf
        per_token = costs.seconds[-1] / costs.sizes[-1]
        reading = replace(costs, sizes=(1 << 30,), seconds=(0,))
        backlog_s = modelled_s(reading, [], [(each.computed, each.lacking) for each in opened])
        backlog_s += per_token * sum(each.lacking for each in opened)
        return min(max(USUAL_MS, 1000 * budget.SHARE_OF_BACKLOG * backlog_s), LONGEST_MS)

    def _is_in_a_burst(self, scheduler: Scheduler, plan: Plan, opened: list[Request]) -> bool:
        step, joined = scheduler._in_flight[-1], {join.row for join in plan.joins}
        waited = [*scheduler._waiting, *(each for each in step.leaping if each.row in joined)]
        decoding = [each for each in step.requests if each not in step.leaping]
        joiners = min(len(waited), len(joined) + len(scheduler._free_rows))
        begun = sum(each.computed < each.prompt_len + budget.SETTLING_TOKENS for each in decoding)
        new = begun and begun + len(opened) + joiners
        is_amid_one = new > max(budget.HANDFUL, BURST * (len(decoding) - begun))
        if is_amid_one or joiners > BURST * max(1, len(decoding)):
            self._came_in_bursts.update(each.id for each in waited)
        return any(each.id in self._came_in_bursts for each in opened + waited)

    def _check_alternation(self, scheduler: Scheduler, plan: Plan) -> bool:
        """Returns whether this plan's time was reserved for rows that sat out the last one."""
        step, costs = scheduler._in_flight[-1], self._capacity.step_costs
        has_chunks = bool(step.leaping) and not plan.slacks
        waited = {each for each in self._waiting if each.state is State.RUNNING}
        absent = {each for each in scheduler._running if each.slack and has_chunks}
        assert not waited & absent, "a row sits out two steps of prompts"
        is_reserved = bool(self._waiting) and not has_chunks
        self._waiting, left_s, self._left_s = absent, self._left_s, math.inf
        self._seen["prompt beside drafts in flight"] += bool(absent)
        if not (self._max_step_ms and costs):
            return False
        if absent:
            decodes = len(plan.rows) - len(step.leaping)
            chunks = [*zip(plan.starts, plan.counts, strict=True)][decodes:]
            if sum(count for _, count in chunks) > costs.least_chunk:
                seconds = modelled_s(costs, plan.starts[:decodes], chunks)
                self._left_s = self._max_step_ms / 1000 - seconds
        if has_chunks:  # one that was preempted meanwhile may be among them
            assert waited.isdisjoint({*step.requests} - {*step.leaping}), "a row waits twice"
        if plan.drafts and left_s < math.inf and (drafting := self._capacity.draft_costs):
            ratio = drafting.of_step(plan.drafts, [1 + n for n in plan.starts], plan.lookup)
            seconds = ratio * modelled_s(costs, plan.starts, [])
            assert seconds <= left_s + 1e-9, "a prompt and the drafts behind it are too slow"
            self._seen["drafts in time"] += 1
        return is_reserved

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
            assured = len(decoding) + budget.ASSURED_CHUNKS * costs.least_chunk
            sizes_passed = (assured <= size < sum(plan.counts) for size in costs.sizes)
            if not (self._max_step_ms or any(sizes_passed)):
                return
            least = min(len(decoding) + costs.least_chunk, self._capacity.max_batch_tokens)
            decoding_s = modelled_s(costs, decoding, []) - costs.of_tokens(len(decoding))
            assert seconds <= STRETCH * (decoding_s + costs.of_tokens(least)), "a step is too slow"
            self._seen["budget stretched"] += 1
