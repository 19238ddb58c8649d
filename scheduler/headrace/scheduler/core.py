"""The scheduler's core: no I/O, clock or randomness, so a simulation can drive all of it.

It does continuous batching with chunked prefill, and has no phases. Each request has `computed`
and `known` tokens, and each plan spends one budget on closing those gaps. Any number of
plans may be in flight, as long as their results are committed in order.
"""

from bisect import insort
from collections import Counter, deque
from itertools import islice
from math import isnan
from typing import NamedTuple

from msgspec import structs

from headrace.scheduler.budget import Pace, TokenBudget, step_budget
from headrace.scheduler.kv.manager import KvManager
from headrace.scheduler.prompts import Turns
from headrace.scheduler.request import Request, State
from headrace.scheduler.speculation import Speculation
from headrace.scheduler.waiting import WaitingQueue, by_rank
from headrace.wire.adapters import NO_ADAPTER
from headrace.wire.messages import Ending, Events, Load, Submit
from headrace.wire.plan import MAX_JOIN_TOKENS, Capacity, Failure, Join, Plan, Result

# A step may have to wait until its joins' grammars are compiled, so it takes at most 16.
_LEAST_GRAMMAR_WEIGHT = MAX_JOIN_TOKENS // 16


class _Step(NamedTuple):
    """A plan and its requests, since rows may change hands before the result arrives."""

    plan: Plan
    requests: list[Request]  # one for each run
    samplers: list[Request]  # one for each run that samples
    leaping: list[Request]  # those with a chunk or with drafts


class Scheduler:
    def __init__(
        self, capacity: Capacity, *, prefix_cache: bool = True, max_step_ms: float | None = None
    ) -> None:
        assert capacity.max_batch_tokens >= capacity.max_running, "every row must fit a step"
        self._capacity = capacity
        self._pace = Pace(capacity.step_costs, max_step_ms)
        self._load = Load()  # each part counts into it
        self._kv = KvManager(capacity, self._load, prefix_cache=prefix_cache)
        self._speculation = Speculation(self._kv, capacity, self._load, max_step_ms)
        self._free_rows = list(reversed(range(capacity.max_running)))
        self._live: dict[int, Request] = {}
        self._waiting = WaitingQueue()
        self._running: list[Request] = []  # by rank
        self._in_flight: deque[_Step] = deque()
        # If the last plan had chunks: the seconds that it left for the rows that sat it out.
        self._reserved_s: float | None = None
        self._started: dict[int, int] = {}
        self._arrivals = 0

    @property
    def idle(self) -> bool:
        """No request is live and no result is owed."""
        return not self._live and not self._in_flight

    def load(self) -> Load:
        self._kv.update_gauges()
        return structs.replace(self._load, running=len(self._running), waiting=len(self._waiting))

    def add(self, submit: Submit) -> None:
        request = Request(submit, self._arrivals)
        assert request.id not in self._live, "the server never reuses an id"
        longest = self._capacity.max_sequence_len
        assert 0 < request.prompt_len < request.max_len <= longest, "what is admitted can finish"
        self._arrivals += 1
        self._speculation.track(request)
        self._enqueue(request)

    def abort(self, request_id: int) -> None:
        if request := self._live.get(request_id):
            self._started.pop(request_id, None)
            self._end(request)

    def clear_cache(self) -> None:
        """Forgets all that was computed. Running requests keep their tokens, and queue again."""
        assert not self._in_flight, "a plan in flight would publish its blocks afterwards"
        for request in self._running.copy():
            self._preempt(request)
        self._kv.clear()

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a result or a request arrives."""
        step = _Step(Plan(), [], [], [])
        if not self._plan_speculatively(step):
            self._plan_plainly(step)
        if not step.requests:
            return None
        self._kv.attach_copies(step.plan)
        for request in step.leaping:  # only now, since this plan still uses those blocks
            self._kv.slide_windows(request)
        self._in_flight.append(step)
        return step.plan

    def commit(self, result: Result) -> Events:
        """Takes the result of the oldest plan in flight."""
        step = self._in_flight.popleft()
        events = Events(started=self.take_started())
        self._kv.transfers_done = result.transfers_done
        if result.prompt_logprobs or result.embeddings:
            _collect_readouts(step, result)
        owners = step.samplers
        if drafted := step.plan.most_drafts:
            owners = self._speculation.commit(step.plan, step.samplers, result)
        self._take_tokens(owners, result, events)
        if drafted:
            self._kv.settle_snapshots(step.samplers)
        for request_id in events.ended:
            self._end(self._live[request_id])
        return events

    def take_started(self) -> dict[int, int]:
        """`Events.started`, for a caller that will not wait for the next commit to learn it."""
        started, self._started = self._started, {}
        return started

    def _take_tokens(self, owners: list[Request], result: Result, events: Events) -> None:
        """Gives each token to its owner, unless that ended earlier or by an earlier token."""
        ids, tokens, logprobs, ended = events.ids, events.tokens, result.logprobs, events.ended
        for index, token in enumerate(result.tokens):
            request = owners[index]
            if not request.live or (ended and request.id in ended):
                continue
            if request.owes_readout and token >= 0:
                if _has_nan_score(request):  # the worker checks only the logits that it draws from
                    token = Failure.NOT_FINITE
                else:
                    _report_readout(request, events)
            if token < 0:
                self._isolate_or_fail(request, Failure(token), events)
                continue
            if logprobs and index in logprobs:
                events.logprobs[len(tokens)] = logprobs[index]
            ids.append(request.id)
            tokens.append(token)
            request.tokens.append(token)
            if token in request.stop_ids:
                ended[request.id] = Ending.STOP
            elif len(request.tokens) == request.max_len:
                ended[request.id] = Ending.LENGTH
        events.counts = [1] * len(ids)
        if len(owners) > len(result.counts):  # only then can a request have several tokens
            runs = Counter(ids)
            events.ids, events.counts = [*runs], [*runs.values()]

    def _plan_speculatively(self, step: _Step) -> bool:
        # The device remembers the outcome of one step only.
        if len(self._in_flight) > 1 or not self._speculation.suits(self._running):
            return False
        prompts, reserved_s = self._count_prompts(), self._reserved_s
        if prompts and reserved_s is None:
            return False  # it is their turn
        requests = self._speculation.plan(step.plan, self._running, prompts, reserved_s or 0)
        for request in requests:
            step.requests.append(request)
            step.samplers.append(request)
            step.leaping.append(request)
            self._kv.publish(request)
            self._reserved_s = None
        return bool(requests)

    def _plan_plainly(self, step: _Step) -> None:
        reserved_s: float | None = 0.0
        has_drafts = self._in_flight and self._in_flight[-1].plan.most_drafts
        if has_drafts and (prompts := self._count_prompts()):
            reserved_s = self._speculation.time_to_reserve(self._running, prompts)
        if reserved_s is None:
            joiners = islice(self._waiting, len(self._free_rows))
            if not self._pace.puts_prompts_first(len(self._running), joiners):
                return  # once their drafts are back, the rows can decode beside the prompts
            reserved_s = 0.0  # waiting would leave the GPU idle while a large step is staged
        opened = self._plan_decodes(step)
        is_reserved, self._reserved_s = self._reserved_s and step.requests, None
        if not is_reserved and (opened or self._can_admit()):
            self._plan_prompts(step, opened, reserved_s)
            self._reserved_s = reserved_s if step.leaping else None

    def _count_prompts(self) -> int:
        """Those that are being read, or could have a row."""
        joiners = min(len(self._waiting), len(self._free_rows)) if self._can_admit() else 0
        return joiners + sum(request.is_reading for request in self._running)

    def _plan_prompts(self, step: _Step, opened: list[Request], reserved_s: float) -> None:
        joiners, starts = [*islice(self._waiting, len(self._free_rows))], step.plan.starts
        limit = self._pace.limit(step.requests, opened, joiners)
        budget = step_budget(self._capacity, limit, starts, joiners, reserved_s)
        turns = Turns(opened, self._waiting, self._kv, budget)
        join_room = MAX_JOIN_TOKENS
        while budget.tokens:
            if request := turns.newcomer() if join_room > 0 and self._free_rows else None:
                if not self._admit(request, step.plan, bool(opened)):
                    join_room = 0
                    continue
                join_room -= _join_weight(request)
            elif not (request := turns.next_open()):
                break
            if not (count := self._plan_chunk(step, request, budget)):
                break
            turns.ran(request, count)
            # Others get nothing while this one lacks budget or blocks.
            if request.isolated or not (step.plan.samples[-1] or self._kv.is_at_fork(request)):
                break
        turns.close()

    def _plan_decodes(self, step: _Step) -> list[Request]:
        """Runs every row that lacks one token. Returns the rows that lack more."""
        plan, decoding, starts = step.plan, step.requests, step.plan.starts
        unfinished, size = [], self._capacity.block_size
        # Preemption shortens this list from its end, so it never takes a row that has a run.
        for request in self._running:
            position = request.computed
            if position >= request.clear_until:
                if request.known - position > 1:
                    if self._clear_the_way(request, plan):
                        unfinished.append(request)
                    continue
                if request.slack or request.known >= request.max_len:
                    continue
                if not self._clear_the_way(request, plan):
                    continue
                request.clear_until = min(position // size * size + size, request.max_len - 1)
            decoding.append(request)
            starts.append(position)
            request.computed = position + 1
            request.known = position + 2
        plan.rows = [request.row for request in decoding]
        plan.counts = [1] * len(decoding)
        plan.samples = [True] * len(decoding)
        step.samplers.extend(decoding)
        return unfinished

    def _plan_chunk(self, step: _Step, request: Request, budget: TokenBudget) -> int:
        """Runs as many tokens as the budget and the blocks allow, up to a fork. Returns those."""
        if not (wanted := budget.grant(request.computed, request.lacking)):
            return 0
        count = self._kv.grow_for_chunk(request, wanted, step.plan, self._waiting)
        budget.spend(request.computed, count)
        step.plan.rows.append(request.row)
        step.plan.starts.append(request.computed)
        step.plan.counts.append(count)
        step.requests.append(request)
        step.leaping.append(request)
        request.computed += count
        samples = request.computed == request.known
        step.plan.samples.append(samples)
        if samples:
            step.samplers.append(request)
            request.known += 1
        self._kv.publish(request)
        return count

    def _clear_the_way(self, request: Request, plan: Plan) -> bool:
        """Lets a request run to the end of a block. False if it had to give way instead."""
        self._kv.publish(request)
        self._kv.slide_windows(request)
        while not self._kv.grow(request, request.computed + 1, plan):
            victim = self._running[-1]
            self._preempt(victim)
            self._load.preemptions += 1
            if victim is request:
                return False
        self._kv.snapshot(request)
        return True

    def _can_admit(self) -> bool:
        """Whether the next in line could join, if no prompt is open."""
        if not self._waiting or not self._free_rows:
            return False
        request = self._kv.restoring or self._waiting.peek()
        return not request.has_token_in_flight and self._kv.can_admit(request, len(self._running))

    def _admit(self, request: Request, plan: Plan, others_are_open: bool) -> bool:
        """Gives it a row and blocks, if it can run now."""
        others_run = others_are_open or bool(plan.rows or self._in_flight)
        if not self._kv.admit(request, len(self._running), others_run):
            return False
        self._waiting.take(request)
        request.row = self._free_rows.pop()
        if request.state is State.WAITING:
            self._started[request.id] = request.computed
        request.move_to(State.RUNNING)
        insort(self._running, request, key=by_rank)
        blocks = [table.copy() for table in request.blocks[: len(self._capacity.caches)]]
        prompt = request.tokens.tobytes(), request.prompt_len
        slots = request.state_slot, request.adapter.slot if request.adapter else NO_ADAPTER
        plan.joins.append(Join(request.row, *prompt, request.sampling, blocks, *slots))
        return True

    def _enqueue(self, request: Request) -> None:
        self._live[request.id] = request
        self._waiting.push(request)
        if self._waiting.peek() is request:
            self._kv.expect(request)
        elif len(self._waiting) <= len(self._free_rows):  # it could join in the next plan
            self._kv.hash_ahead(request)

    def _isolate_or_fail(self, request: Request, failure: Failure, events: Events) -> None:
        """Logits that are not finite may be another request's fault, so a second try decides.

        Attention gives a hidden key the weight 0, and 0 times NaN is NaN. So one token that
        overflows can spoil the cached prefix before it, and the prompt next to it in the step.
        """
        self._end(request)
        # An isolated request shared nothing, so what is cached under its keys is others'.
        if request.isolated or failure is not Failure.NOT_FINITE:
            events.failed[request.id] = failure
        else:
            self._kv.forget(request)
            self._enqueue(request.isolated_copy())

    def _preempt(self, request: Request) -> None:
        """Preemption by recomputation: it keeps its tokens, and whatever KV stays cached."""
        self._release(request)
        request.move_to(State.PREEMPTED)
        self._waiting.push(request)

    def _end(self, request: Request) -> None:
        self._release(request)
        request.move_to(State.ENDED)
        del self._live[request.id]

    def _release(self, request: Request) -> None:
        self._kv.release(request)
        if request.state is State.RUNNING:
            self._running.remove(request)
            self._free_rows.append(request.row)
            request.clear_until = 0
        else:
            self._waiting.remove(request)


def _join_weight(request: Request) -> int:
    """In tokens. A grammar's characters and a bias's words take room in the channel too."""
    grammar, biases = len(request.sampling.grammar), len(request.sampling.logit_bias)
    return request.known + 4 * biases + (grammar and max(grammar, _LEAST_GRAMMAR_WEIGHT))


def _collect_readouts(step: _Step, result: Result) -> None:
    for request, row, start in zip(step.requests, step.plan.rows, step.plan.starts, strict=True):
        if row in result.prompt_logprobs:
            # Replaces rather than appends: a preempted prompt starts again.
            earlier = max(0, start + 1 - request.sampling.first_scored)
            request.prompt_logprobs[earlier:] = result.prompt_logprobs[row]
        if row in result.embeddings:
            request.embedding = result.embeddings[row]


def _has_nan_score(request: Request) -> bool:
    return any(isnan(each.logprob) for each in request.prompt_logprobs)


def _report_readout(request: Request, events: Events) -> None:
    sampling = request.sampling
    if sampling.prompt_logprobs:
        scored = request.prompt_len - sampling.first_scored
        assert len(request.prompt_logprobs) == scored, "all that is scored was computed"
        events.prompt_logprobs[request.id] = request.prompt_logprobs
    if sampling.pooling:
        events.embeddings[request.id] = request.embedding
    request.owes_readout, request.prompt_logprobs, request.embedding = False, [], b""
    # If it is preempted from now on, it may come back through the cache.
    request.sampling = structs.replace(sampling, prompt_logprobs=False, pooling=None)
