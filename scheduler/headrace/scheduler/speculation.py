"""Speculative decoding: plans the steps that verify drafts, and takes their results.

The drafts are made by the worker. All that is decided here is how many there are. Only the worker
knows in time when a grammar forces tokens, so for those a plan just leaves room.
"""

from headrace.scheduler.kv.manager import KvManager
from headrace.scheduler.request import Request, State
from headrace.wire.messages import Load
from headrace.wire.plan import (
    DRAFT_COUNTS,
    MAX_FORCED_ROWS,
    MAX_SPECULATIVE_ROWS,
    MAX_SPECULATIVE_TOKENS,
    Capacity,
    DraftCosts,
    Plan,
    Result,
)


class Speculation:
    def __init__(self, kv: KvManager, capacity: Capacity, load: Load) -> None:
        self._load = load
        self._kv = kv
        self._capacity = capacity

    def suits(self, running: list[Request]) -> bool:
        return (
            (self._capacity.draft_costs is not None or _may_force(running))
            and 0 < len(running) <= MAX_SPECULATIVE_ROWS
            and all(each.prompt_len <= each.computed == each.known - 1 for each in running)
            and not any(each.isolated for each in running)
        )

    def plan(self, plan: Plan, running: list[Request]) -> list[Request]:
        """Fills the plan and returns its requests. Returns none if a plain step is better."""
        requests = [request for request in running if request.known < request.max_len]
        fitting = [drafts for drafts in DRAFT_COUNTS if requests and self._fits(requests, drafts)]
        if not fitting:
            return []
        if costs := self._capacity.draft_costs:
            plan.drafts = max(fitting, key=lambda drafts: _speed(requests, drafts, costs))
        if _may_force(requests):
            plan.max_forced = max(fitting)
        if not plan.drafts:
            for request in requests:
                request.acceptance.rest()
        # Only a speculative step can follow drafts without waiting for their result.
        if not (drafts := plan.most_drafts) and not any(request.slack for request in requests):
            return []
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

    def commit(self, plan: Plan, requests: list[Request], result: Result) -> list[Request]:
        """Moves each request past its accepted drafts. Returns the owner of each token."""
        owners: list[Request] = []
        for request, count in zip(requests, result.counts, strict=True):
            if request.live:
                # Drafts count up to the token that ends the request, wherever that stands.
                room = min(count, request.max_len - len(request.tokens)) - 1
                accepted = result.tokens[len(owners) : len(owners) + room]
                stops = (n for n, token in enumerate(accepted) if token in request.stop_ids)
                self._advance(request, plan.most_drafts, next(stops, room))
                self._load.draft_tokens += result.forced_drafts or plan.drafts
                if plan.drafts and not (result.catching_up or result.forced_drafts):
                    request.acceptance.record(plan.drafts, count - 1)
            owners += [request] * count
        return owners

    def _advance(self, request: Request, drafts: int, accepted: int) -> None:
        request.slack -= drafts
        request.known += accepted
        if request.state is State.RUNNING:
            request.computed += accepted
        self._load.accepted_tokens += accepted

    def _fits(self, requests: list[Request], drafts: int) -> bool:
        """Whether there is room if every draft is accepted. Nobody is preempted for drafts."""
        capacity, lengths = self._capacity, {each: _longest(each, drafts) for each in requests}
        return (
            len(lengths) * (drafts + 1) <= min(MAX_SPECULATIVE_TOKENS, capacity.max_batch_tokens)
            and max(lengths.values()) < capacity.max_model_len
            and self._kv.can_grow(lengths)
        )


def _may_force(requests: list[Request]) -> bool:
    """Drafts widen a step for all its rows, which a request with no grammar should not pay for."""
    return len(requests) <= MAX_FORCED_ROWS and all(each.sampling.grammar for each in requests)


def _speed(requests: list[Request], drafts: int, costs: DraftCosts) -> float:
    """Tokens to expect in the time of a plain step."""
    expected = sum(request.acceptance.expected_tokens(drafts) for request in requests)
    return expected / costs.of_step(drafts, [request.known for request in requests])


def _longest(request: Request, drafts: int) -> int:
    """How many tokens have KV after this step, if all its drafts and those in flight hold."""
    return request.known + request.slack + drafts
