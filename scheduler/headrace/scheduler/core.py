"""The scheduler's core: no I/O, clock or randomness, so a simulation can drive all of it.

There is no prefill phase and no decode phase. Each request has `computed` and `known` tokens, and
each plan spends one token budget on closing those gaps. Any number of plans may be in flight, as
long as their results are committed in order.
"""

from bisect import insort
from collections import deque
from typing import NamedTuple

from msgspec import structs

from headrace.scheduler.kv.host_cache import HostCache
from headrace.scheduler.kv.pool import BlockPool
from headrace.scheduler.kv.prefix_cache import PrefixCache
from headrace.scheduler.request import NO_ROW, Request, State
from headrace.scheduler.speculation import Speculation
from headrace.scheduler.waiting import WaitingQueue, by_rank
from headrace.wire.messages import Ending, Events, Load, Submit
from headrace.wire.plan import MAX_JOIN_TOKENS, NOT_FINITE, Capacity, Join, Plan, Result


class _Step(NamedTuple):
    """A plan, and whose its runs are: rows may change hands before the result arrives."""

    plan: Plan
    requests: list[Request]  # one for each run
    samplers: list[Request]  # one for each run that samples


class Scheduler:
    def __init__(self, capacity: Capacity, *, prefix_cache: bool = True) -> None:
        assert capacity.max_batch_tokens >= capacity.max_running, "every row must fit a step"
        self._capacity = capacity
        self._pool = BlockPool(capacity.kv_blocks)
        self._cache = PrefixCache(self._pool, capacity.block_size, enabled=prefix_cache)
        self._host = HostCache(self._pool, capacity)
        self._speculation = Speculation(self._pool, capacity)
        self._free_rows = list(reversed(range(capacity.max_running)))
        self._live: dict[int, Request] = {}
        self._waiting = WaitingQueue()
        self._running: list[Request] = []  # by rank
        # The first in the queue, while it holds blocks that are coming back from the host.
        self._restoring: Request | None = None
        self._in_flight: deque[_Step] = deque()
        self._started: dict[int, int] = {}
        self._arrivals = 0
        self._preemptions = 0
        self._cache_queried_tokens = 0
        self._cache_hit_tokens = 0
        self._host_hit_tokens = 0

    @property
    def idle(self) -> bool:
        """No request is live and no result is owed."""
        return not self._live and not self._in_flight

    def load(self) -> Load:
        return Load(
            running=len(self._running),
            waiting=len(self._waiting),
            held_blocks=self._pool.size - self._pool.free,
            preemptions=self._preemptions,
            cache_queried_tokens=self._cache_queried_tokens,
            cache_hit_tokens=self._cache_hit_tokens,
            host_hit_tokens=self._host_hit_tokens,
            host_held_blocks=len(self._host),
            saved_blocks=self._host.saved,
            restored_blocks=self._host.restored,
            draft_tokens=self._speculation.drafted,
            accepted_tokens=self._speculation.accepted,
        )

    def add(self, submit: Submit) -> None:
        request = Request(submit, self._arrivals)
        assert request.id not in self._live, "the server never reuses an id"
        assert 0 < request.prompt_len < request.max_len <= self._capacity.max_sequence_len, (
            "the server admits only what can finish"
        )
        self._arrivals += 1
        self._live[request.id] = request
        self._waiting.push(request)
        if self._waiting.peek() is request:
            self._stop_restoring()
            self._cache.sought_keys(request)  # hashing is better done now than when a plan is due

    def abort(self, request_id: int) -> None:
        if request := self._live.get(request_id):
            self._started.pop(request_id, None)
            self._end(request, State.ABORTED)

    def plan(self) -> Plan | None:
        """The next step, or None if nothing can run until a result or a request arrives."""
        step = _Step(Plan(), [], [])
        if not self._plan_speculatively(step):
            self._plan_plainly(step)
        if not step.requests:
            return None
        self._host.attach_transfers(step.plan, restoring=bool(self._restoring))
        self._in_flight.append(step)
        return step.plan

    def commit(self, result: Result) -> Events:
        """Takes the result of the oldest plan in flight."""
        step = self._in_flight.popleft()
        events = Events(started=self.take_started())
        self._host.transfers_done = result.transfers_done
        if result.prompt_logprobs:
            _collect_prompt_logprobs(step, result)
        owners = step.samplers
        if step.plan.drafts:
            owners = self._speculation.commit(step.plan.drafts, step.samplers, result)
        self._take_tokens(owners, result, events)
        for request_id in events.ended:
            self._end(self._live[request_id], State.FINISHED)
        return events

    def take_started(self) -> dict[int, int]:
        """`Events.started`, for a caller that will not wait for the next commit to learn it."""
        started, self._started = self._started, {}
        return started

    def _take_tokens(self, owners: list[Request], result: Result, events: Events) -> None:
        """Gives each token to its owner, unless that ended earlier or by an earlier token."""
        ids, counts, tokens, logprobs = events.ids, events.counts, events.tokens, result.logprobs
        previous = None
        for index, token in enumerate(result.tokens):
            request = owners[index]
            if not request.live or (request is previous and request.id in events.ended):
                continue
            if token == NOT_FINITE:
                self._isolate_or_fail(request, events)
                continue
            if request is previous:
                counts[-1] += 1
            else:
                previous = request
                ids.append(request.id)
                counts.append(1)
            if logprobs and index in logprobs:
                events.logprobs[len(tokens)] = logprobs[index]
            tokens.append(token)
            request.tokens.append(token)
            if request.sampling.prompt_logprobs:
                _report_prompt_logprobs(request, events)
            if token in request.stop_ids:
                events.ended[request.id] = Ending.STOP
            elif len(request.tokens) == request.max_len:
                events.ended[request.id] = Ending.LENGTH

    def _plan_speculatively(self, step: _Step) -> bool:
        # The device remembers the outcome of one step only, and prompts go before drafts.
        if len(self._in_flight) > 1 or not self._speculation.suits(self._running):
            return False
        if self._next_to_admit():
            return False
        for request in self._speculation.plan(step.plan, self._running):
            step.requests.append(request)
            step.samplers.append(request)
            self._cache.publish(request)
        return bool(step.requests)

    def _plan_plainly(self, step: _Step) -> None:
        prompt = self._plan_decodes(step)
        budget = self._capacity.max_batch_tokens - len(step.requests)
        if prompt:
            budget -= self._plan_chunk(step, prompt, budget)
        joined_tokens = 0
        while budget and joined_tokens < MAX_JOIN_TOKENS and self._waiting:
            if prompt and (prompt.isolated or self._waiting.peek().isolated):
                break
            if not (prompt := self._admit(step.plan)):
                break
            joined_tokens += prompt.known
            budget -= self._plan_chunk(step, prompt, budget)

    def _plan_decodes(self, step: _Step) -> Request | None:
        """Runs every row that lacks one token. Returns the row that lacks more, if there is one."""
        plan, decoding, starts = step.plan, step.requests, step.plan.starts
        unfinished_prompt = None
        # Preemption shortens this list from its end, so it never takes a row that has a run.
        for request in self._running:
            position = request.computed
            if position >= request.clear_until:
                if request.known - position > 1:
                    assert not unfinished_prompt, "nobody joins while a prompt is unfinished"
                    unfinished_prompt = request
                    continue
                if request.slack or request.known >= request.max_len:
                    continue
                if not self._clear_the_way(request, plan):
                    continue
            decoding.append(request)
            starts.append(position)
            request.computed = position + 1
            request.known = position + 2
        plan.rows = [request.row for request in decoding]
        plan.counts = [1] * len(decoding)
        plan.samples = [True] * len(decoding)
        step.samplers.extend(decoding)
        return unfinished_prompt

    def _plan_chunk(self, step: _Step, request: Request, budget: int) -> int:
        """Runs as much of a request's gap as the budget allows, and returns how much that is."""
        count = min(request.known - request.computed, budget)
        step.plan.rows.append(request.row)
        step.plan.starts.append(request.computed)
        step.plan.counts.append(count)
        step.requests.append(request)
        request.computed += count
        samples = request.computed == request.known
        step.plan.samples.append(samples)
        if samples:
            step.samplers.append(request)
            request.known += 1
        self._cache.publish(request)
        return count

    def _clear_the_way(self, request: Request, plan: Plan) -> bool:
        """Lets a request decode to the end of a block. False if it had to give way instead."""
        blocks, block_size = request.blocks, self._capacity.block_size
        self._cache.publish(request)
        if request.computed == len(blocks) * block_size:
            if not self._pool.free:
                self._stop_restoring()
            while not self._pool.free:
                victim = self._running[-1]
                self._preempt(victim)
                if victim is request:
                    return False
            request.append_block(self._pool.allocate(), plan)
        request.clear_until = min(len(blocks) * block_size, request.max_len - 1)
        return True

    def _next_to_admit(self) -> tuple[Request, list[int]] | None:
        """The first in the queue and the cached blocks that it lacks, if all its tokens fit.

        Nobody behind it is tried, or small requests would keep a large one out for ever.
        """
        if not self._waiting or not self._free_rows:
            return None
        request, pool = self._waiting.peek(), self._pool
        if request.has_token_in_flight:  # a join must carry every token
            return None
        cached = self._cache.find(request)
        missing = -(-request.known // self._capacity.block_size) - len(request.blocks) - len(cached)
        # Each running request is left a block to grow into, or it would soon undo this prefill.
        margin = 0 if request is self._restoring else len(self._running)
        if missing + pool.count_free(cached) + margin > pool.free:
            return None
        return request, cached

    def _admit(self, plan: Plan) -> Request | None:
        """Gives the first in the queue a row and blocks, if it can run now."""
        if not (found := self._next_to_admit()):
            return None
        (request, cached), pool, block_size = found, self._pool, self._capacity.block_size
        pool.share(cached)
        request.blocks += cached
        if self._host:
            others_run = bool(plan.rows or self._in_flight)
            before = self._host.restored
            request.blocks += self._host.restore(self._cache.sought_keys(request), others_run)
            request.restored_blocks += self._host.restored - before
            if others_run and self._host.holds_back(request.blocks):
                self._restoring = request
                return None

        self._restoring = None
        self._waiting.pop()
        request.published_blocks = len(request.blocks)
        request.computed = len(request.blocks) * block_size
        missing = -(-request.known // block_size) - len(request.blocks)
        request.blocks += [pool.allocate() for _ in range(missing)]
        request.row = self._free_rows.pop()
        if request.state is State.WAITING:
            self._count_start(request)
        request.move_to(State.RUNNING)
        insort(self._running, request, key=by_rank)
        tokens, blocks = request.tokens.tobytes(), request.blocks.copy()
        plan.joins.append(Join(request.row, tokens, request.prompt_len, request.sampling, blocks))
        return request

    def _stop_restoring(self) -> None:
        """What has come back stays in the cache."""
        if request := self._restoring:
            self._pool.release(request.blocks)
            self._restoring, request.blocks, request.restored_blocks = None, [], 0

    def _count_start(self, request: Request) -> None:
        self._started[request.id] = request.computed
        if self._cache.serves(request):
            self._cache_queried_tokens += request.prompt_len
            self._cache_hit_tokens += request.computed
            self._host_hit_tokens += request.restored_blocks * self._capacity.block_size

    def _isolate_or_fail(self, request: Request, events: Events) -> None:
        """Logits that are not finite may be another request's fault, so a second try decides.

        Attention gives a hidden key the weight 0, and 0 times NaN is NaN. So one token that
        overflows can spoil the cached prefix before it, and the prompt next to it in the step.
        """
        self._end(request, State.ABORTED)
        self._pool.forget(request.block_keys)
        self._host.forget(request.block_keys)
        if request.isolated:
            events.failed.append(request.id)
            return
        self._live[request.id] = again = request.isolated_copy()
        self._waiting.push(again)
        if self._waiting.peek() is again:
            self._stop_restoring()

    def _preempt(self, request: Request) -> None:
        self._release(request)
        request.move_to(State.PREEMPTED)
        self._waiting.push(request)
        self._preemptions += 1

    def _end(self, request: Request, state: State) -> None:
        if request.state is State.RUNNING:
            self._release(request)
        else:
            self._waiting.remove(request)
            if request is self._restoring:
                self._stop_restoring()
        request.move_to(state)
        del self._live[request.id]

    def _release(self, request: Request) -> None:
        """The next plan may reuse the row and the blocks, because plans run in order."""
        self._cache.publish(request)
        self._pool.release(request.blocks)
        self._free_rows.append(request.row)
        self._running.remove(request)
        request.row, request.blocks = NO_ROW, []
        request.computed = request.clear_until = 0


def _collect_prompt_logprobs(step: _Step, result: Result) -> None:
    for request, row, start in zip(step.requests, step.plan.rows, step.plan.starts, strict=True):
        if row in result.prompt_logprobs:
            # Replaces rather than appends: a preempted prompt starts again.
            request.prompt_logprobs[start:] = result.prompt_logprobs[row]


def _report_prompt_logprobs(request: Request, events: Events) -> None:
    assert len(request.prompt_logprobs) == request.prompt_len - 1, "the whole prompt was computed"
    events.prompt_logprobs[request.id], request.prompt_logprobs = request.prompt_logprobs, []
    # If it is preempted from now on, it may come back through the cache.
    request.sampling = structs.replace(request.sampling, prompt_logprobs=False)
