"""Speculative decoding: plans the steps that verify drafts, and takes their results.

The drafts are made by the worker. All that is decided here is how many there are, and whether
n-grams make them in a model's place. Only the worker knows in time when a grammar forces tokens, so
for those a plan just leaves room.

A speculative step reads no prompt. While there are prompts, the two kinds of step alternate if that
pays. Otherwise the rows decode beside the prompts, without drafts.
"""

import math
from typing import NamedTuple

from headrace.scheduler.acceptance import BURSTY, LITTLE_TRUST, STEADY, TRUST, Acceptance
from headrace.scheduler.allowance import Allowance
from headrace.scheduler.kv.manager import KvManager
from headrace.scheduler.request import Request, State
from headrace.wire.drafts import MAX_FORCED_ROWS
from headrace.wire.messages import Load
from headrace.wire.plan import Capacity, Plan, Result

# Beside a model, n-grams are not tried on trust: its steps show how they would have done.
_LOOKUP_PRIOR = 0.1
_MARGIN = 1.1  # on the time that is reserved for drafts, as histories grow meanwhile


class _Choice(NamedTuple):
    drafts: int = 0
    lookup: bool = False
    tokens: float = 1  # that a row can expect
    cost: float = 1  # in plain steps

    @property
    def speed(self) -> float:
        return self.tokens / self.cost


class Speculation:
    def __init__(
        self, kv: KvManager, capacity: Capacity, load: Load, max_step_ms: float | None
    ) -> None:
        self._load, self._kv, self._capacity = load, kv, capacity
        self._limits, self._costs = capacity.drafts, capacity.draft_costs
        self._limit_s = max_step_ms / 1000 if max_step_ms and capacity.step_costs else math.inf
        # Of a model, and of n-grams beside it. Alone, n-grams cost too little to need one.
        has_model = self._costs and self._costs.offers_lookup
        self._allowances = [Allowance(), Allowance()] if has_model else []
        self._last_was_lookup = False

    def track(self, request: Request) -> None:
        if (costs := self._costs) and costs.offers_lookup:
            trust = LITTLE_TRUST if self._allowances[0].is_doubtful else TRUST
            of_model = Acceptance(costs.prior, STEADY, trust)
            request.acceptances = of_model, Acceptance(_LOOKUP_PRIOR, BURSTY)
        elif costs:
            request.acceptances = (Acceptance(costs.prior, BURSTY),)

    def suits(self, running: list[Request]) -> bool:
        return (
            (self._costs is not None or _may_force(running))
            and 0 < len(running) <= self._limits.rows[-1]
            and not any(each.isolated for each in running)
        )

    def plan(
        self, plan: Plan, running: list[Request], prompts: int, reserved_s: float
    ) -> list[Request]:
        """Fills the plan and returns its requests. Returns none if a plain step is better.

        So many `prompts` would wait for it. `reserved_s` is the time that the step before left for
        this one, if it left any.
        """
        requests = _decoding(running)
        choice = self._choose(requests, prompts, reserved_s)
        if choice is None:
            return []
        plan.drafts, plan.lookup = choice.drafts, choice.lookup
        if _may_force(requests) and not prompts:
            counts = reversed(self._limits.all_counts)
            plan.max_forced = next(n for n in counts if self._fits(requests, n))
            if choice.drafts and not choice.lookup and self._costs and self._costs.offers_lookup:
                plan.promise = choice.speed * len(requests)
        if self._allowances and choice.drafts:
            # Amid prompts it replaces no step, since the rows could have decoded beside those.
            self._allowances[choice.lookup].spend(choice.cost - (not prompts))
            self._last_was_lookup = choice.lookup
        for allowance in self._allowances:
            allowance.earn()
        if self._costs and (choice.lookup or not choice.drafts):
            for request in requests:
                for each in request.acceptances:
                    each.rest(1 / len(request.acceptances))
        # Only a speculative step can follow drafts without waiting for their result.
        if not (drafts := plan.most_drafts) and not any(request.slack for request in requests):
            return []
        if self._allowances and self._costs and not drafts:
            lost = self._costs.after_drafts([request.known for request in requests])
            self._allowances[self._last_was_lookup].lose(lost)
        for request in requests:
            self._kv.grow(request, _longest(request, drafts), plan)
            self._kv.snapshot(request)
            plan.rows.append(request.row)
            plan.starts.append(request.computed)
            plan.slacks.append(request.slack)
            request.computed += 1
            request.known += 1
            request.slack += drafts
            request.clear_until = 0
        plan.counts, plan.samples = [1] * len(requests), [True] * len(requests)
        return requests

    def time_to_reserve(self, running: list[Request], prompts: int) -> float | None:
        """For the next drafts, if rows with drafts in flight are to sit out a step of prompts.

        None if they had better decode in that step. 0 if steps have no time limit.
        """
        requests = _decoding(running)
        choice = self._choose(requests, prompts, 0) if self.suits(running) else None
        return choice and _MARGIN * choice.cost * self._plain_s(requests)

    def commit(self, plan: Plan, requests: list[Request], result: Result) -> list[Request]:
        """Moves each request past its accepted drafts. Returns the owner of each token."""
        owners: list[Request] = []
        as_planned = plan.drafts and not (result.catching_up or result.forced_drafts)
        if self._allowances and as_planned:
            rows = len(requests)
            never_right = sum(not each.acceptances[plan.lookup].has_hit for each in requests)
            self._allowances[plan.lookup].record(rows, sum(result.counts) - rows, never_right)
        elif self._allowances and plan.drafts:
            self._allowances[plan.lookup].refund()
        for run, (request, count) in enumerate(zip(requests, result.counts, strict=True)):
            if request.live:
                # Drafts count up to the token that ends the request, wherever that stands.
                room = min(count, request.max_len - len(request.tokens)) - 1
                accepted = result.tokens[len(owners) : len(owners) + room]
                stops = (n for n, token in enumerate(accepted) if token in request.stop_ids)
                self._advance(request, plan.most_drafts, next(stops, room))
                self._load.draft_tokens += result.forced_drafts or plan.drafts
                if as_planned:
                    request.acceptances[plan.lookup].record(plan.drafts, count - 1)
                for lookup in request.acceptances[1:] if result.foreseen else ():
                    lookup.record(count, result.foreseen[run])
            owners += [request] * count
        return owners

    def _advance(self, request: Request, drafts: int, accepted: int) -> None:
        request.slack -= drafts
        request.known += accepted
        if request.state is State.RUNNING:
            request.computed += accepted
        self._load.accepted_tokens += accepted

    def _choose(self, requests: list[Request], prompts: int, reserved_s: float) -> _Choice | None:
        """The fastest that fits. Amid prompts, it must also be worth a step of its own."""
        if not requests:
            return None
        choices, plain_s = self._choices(requests), self._plain_s(requests)
        if reserved_s:
            choices = [c for c in choices if not c.drafts or c.cost * plain_s <= reserved_s]
        if prompts:
            # Rows get a token for free beside a prompt, so the accepted drafts alone must make up
            # for the step: to the rows, and to the prompts that queue behind the first.
            delayed = 1 + (prompts - 1) / len(requests)
            choices = [c for c in choices if c.tokens - 1 > c.cost * delayed]
            choices = [c for c in choices if not self._is_long_shot(requests, c.lookup)]
            # Prompts keep at least half of a limited time.
            choices = [c for c in choices if c.cost * plain_s <= self._limit_s / 2 / _MARGIN]
        choices.sort(key=lambda each: -each.speed)
        return next((each for each in choices if self._fits(requests, each.drafts)), None)

    def _is_long_shot(self, requests: list[Request], lookup: bool) -> bool:
        """Such a try had better wait until it replaces a plain step, and so costs less."""
        if not (self._allowances and self._allowances[lookup].has_just_missed):
            return False
        return not any(each.acceptances[lookup].has_hit for each in requests)

    def _choices(self, requests: list[Request]) -> list[_Choice]:
        choices, rows = [_Choice()], len(requests)
        if costs := self._costs:
            offered = [(drafts, False) for drafts in self._limits.counts]
            offered += [(n, True) for n in self._limits.all_counts if n and costs.offers_lookup]
            lengths = [request.known for request in requests]
            for drafts, lookup in offered:
                is_spent = self._allowances and self._allowances[lookup].is_spent
                if self._limits.allow(rows, drafts) and not is_spent:
                    tokens = sum(_expected_tokens(each, drafts, lookup) for each in requests)
                    cost = costs.of_step(drafts, lengths, lookup)
                    choices.append(_Choice(drafts, lookup, tokens / rows, cost))
        return choices

    def _plain_s(self, requests: list[Request]) -> float:
        """A plain step's time, if steps have a limit."""
        if self._limit_s == math.inf or not (costs := self._capacity.step_costs):
            return 0
        return costs.of_tokens(len(requests)) + costs.of_decoding([r.computed for r in requests])

    def _fits(self, requests: list[Request], drafts: int) -> bool:
        """Whether there is room if every draft is accepted. Nobody is preempted for drafts."""
        capacity, lengths = self._capacity, {each: _longest(each, drafts) for each in requests}
        return (
            len(lengths) * (drafts + 1) <= capacity.max_batch_tokens
            and max(lengths.values()) < capacity.max_model_len
            and self._kv.can_grow(lengths)
        )


def _decoding(running: list[Request]) -> list[Request]:
    return [each for each in running if not each.is_reading and each.known < each.max_len]


def _expected_tokens(request: Request, drafts: int, lookup: bool) -> float:
    if request.known + 1 == request.max_len:
        return 1  # it lacks no more
    return request.acceptances[lookup].expected_tokens(drafts, request.slack > 0)


def _may_force(requests: list[Request]) -> bool:
    """Drafts widen a step for all its rows, which a request with no grammar should not pay for."""
    return len(requests) <= MAX_FORCED_ROWS and all(each.sampling.grammar for each in requests)


def _longest(request: Request, drafts: int) -> int:
    """How many tokens have KV after this step, if all its drafts and those in flight hold."""
    return request.known + request.slack + drafts
