"""One seed: a small random engine, random callers, and the real scheduler core between them.

To replay a seed that failed, call `simulate(SEED)`, or `simulate(SEED, recurrent=True)`.
"""

import random
from array import array
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import accumulate

from msgspec.structs import replace

from headrace.scheduler.core import Scheduler
from headrace.server.refusal import Refusal
from headrace.server.requests.adapter_slots import AdapterSlots
from headrace.wire.drafts import DraftCosts, DraftLimits
from headrace.wire.messages import Ending, Events, Submit
from headrace.wire.plan import (
    NOT_FINITE,
    RESERVED_BLOCK,
    TOKEN_TYPECODE,
    CacheSpec,
    Capacity,
    Failure,
    Logprobs,
    Plan,
    Pooling,
    Sampling,
)
from tests.scheduler.sim.fairness import Referee, random_costs
from tests.scheduler.sim.fake_worker import (
    OVERFLOW,
    FakeWorker,
    Slot,
    draw,
    embedding,
    extend,
    logprob,
    scored,
)

PADDED_ROWS = (1, 3, 6)
SALTS = ["", "tenant"]
ADAPTERS = ["a", "b"]
# Far more than the longest honest run needs.
MAX_STEPS = 5000


@dataclass
class Caller:
    """What a request would get from an engine with no batching, paging or caching."""

    submit: Submit
    history: list[Slot]  # the prompt and the whole answer
    prompt_len: int
    ending: Ending | Failure
    started: bool = False
    received: list[int] = field(default_factory=list)

    @property
    def overflows(self) -> bool:
        return any(token == OVERFLOW for token, _ in self.history)

    @property
    def answer(self) -> list[int]:
        return [token for token, _ in self.history[self.prompt_len :]]


def simulate(seed: int, recurrent: bool = False) -> Counter[str]:
    """Raises if a rule is broken. Returns how often each notable thing happened."""
    return Simulation(seed, recurrent).run()


class Simulation:
    def __init__(self, seed: int, recurrent: bool) -> None:
        self.random = rng = random.Random(seed)
        max_running = rng.randint(1, 6)
        self.capacity = Capacity(
            vocab_size=rng.choice([2, 3, 12]),  # few tokens, so that equal blocks are common
            max_model_len=rng.randint(2, 40),
            max_running=max_running,
            max_batch_tokens=max_running + rng.choice([0, 1, 3, 8, 40]),
            block_size=rng.choice([1, 2, 4, 4]),
            caches=_random_caches(rng),
            draft_costs=rng.choice([None, DraftCosts(0, 0, 0.01, 0), DraftCosts(0.1, 0.2, 0, 0)]),
        )
        if self.capacity.draft_costs and seed % 2:
            self.capacity = _with_drafter(self.capacity, random.Random(f"drafter {seed}"))
        # Drafts take turns with timed prompts only if many things meet, so some seeds aim at that.
        alternates = not recurrent and seed % 20 == 0
        if alternates:
            self.capacity = _with_room_to_alternate(self.capacity, random.Random(f"room {seed}"))
        if recurrent:
            self.capacity = _with_states(self.capacity, rng)
        if recurrent and seed % 5 == 0:
            self.capacity = _with_room_for_waypoints(self.capacity)
        self.depth = 2 if alternates else rng.choice([1, 2])
        self.prefix_cache = rng.random() < 0.85
        self.abort_rate = rng.choice([0, 0.03, 0.15])
        self.arrival_rate = rng.choice([0.1, 0.4, 0.8])
        self.overflow_rate = rng.choice([0, 0, 0.2])
        self.grammar_rate = rng.choice([0, 0, 0.5, 1])
        self.readouts = random.Random(f"readouts {seed}")
        self.commands = random.Random(f"commands {seed}")
        self.command_rate = self.commands.choice([0, 0, 0, 0.02])
        self.adapting = random.Random(f"adapters {seed}")
        self.load_rate = 0.0  # of adapters; test_adapters.py raises it
        self.adapters = AdapterSlots("base", self.adapting.choice([1, 2, 2]))
        self.factors = {"": 0}  # by name, as in the worker
        timing = random.Random(f"timing {seed}")
        max_step_ms = timing.choice([None, None, 1, 5, 12])
        if alternates:
            max_step_ms = 12
        elif max_step_ms == 1 and self.capacity.drafts.has_drafter:
            max_step_ms = 8  # drafts would rarely fit beside a prompt
        self.capacity = replace(self.capacity, step_costs=random_costs(self.capacity, timing))
        self.scheduler = Scheduler(
            self.capacity, prefix_cache=self.prefix_cache, max_step_ms=max_step_ms
        )
        self.worker = FakeWorker(self.capacity, self.salt_of, self.max_len_of, rng)
        self.callers: list[Caller] = []  # by id
        self.live: dict[int, Caller] = {}
        self.in_flight: deque[Plan] = deque()
        self.last_drafts = self.preemptions = 0
        self.seen: Counter[str] = Counter()
        self.referee = Referee(self.capacity, max_step_ms, self.seen)

    def salt_of(self, request_id: int) -> int:
        return SALTS.index(self.callers[request_id].submit.cache_salt)

    def max_len_of(self, request_id: int) -> int:
        caller = self.callers[request_id]
        return caller.prompt_len + caller.submit.max_tokens

    def run(self) -> Counter[str]:
        self.serve(arrivals=self.random.randint(1, 24))
        load = self.scheduler.load()
        self.seen.update(preemption=load.preemptions, cache_hit=load.cache_hit_tokens)
        self.seen.update(accepted=load.accepted_tokens, restored=load.restored_bytes)
        assert load.host_hit_tokens <= load.cache_hit_tokens, "host hits are a part of all hits"
        self.seen["rejected"] += load.draft_tokens - load.accepted_tokens
        self.seen["head past a fork"] += self.worker.head.foreign_slots if self.worker.head else 0
        self.seen[f"depth {self.depth}"] += 1
        self.seen["several caches"] += len(self.capacity.caches) > 1
        self.seen["snapshot missed"] += load.snapshot_missed_tokens
        # Nothing has leaked: a request that needs all that there is can still finish.
        self.abort_rate = 0
        self.submit([0] * (self.capacity.max_sequence_len - 1), max_tokens=1)
        self.serve(arrivals=0)
        return +self.seen

    def serve(self, arrivals: int) -> None:
        for step in range(MAX_STEPS):
            if step == MAX_STEPS // 2:  # each update sends a slow prompt back to its start
                self.command_rate = 0
            while arrivals and self.random.random() < self.arrival_rate:
                self.arrive()
                arrivals -= 1
            if self.callers and self.random.random() < self.abort_rate:
                self.abort()
            # Transfers are brief, so commands that came by chance would rarely meet one.
            aim = 5 if self.command_rate and "amid transfers" in self.hazards() else 1
            if self.commands.random() < aim * self.command_rate:
                self.pause()
            if self.adapting.random() < self.load_rate:
                self.change_adapter()
            self.advance()
            load = self.scheduler.load()
            self.preemptions = load.preemptions
            assert load.running + load.waiting == len(self.live), "the gauges are wrong"
            restoring = load.waiting and self.capacity.caches[0].host_blocks
            assert load.running or restoring or not load.kv_usage, "blocks are held by nobody"
            assert load.running or restoring or not load.state_usage, "a state is held by nobody"
            assert self.scheduler.idle == (not self.live and not self.in_flight)
            if not arrivals and self.scheduler.idle:
                return
        raise AssertionError("the requests never finish")

    def pause(self) -> None:
        """As for a command: the plans in flight end. The weights may change before the next."""
        while self.in_flight:
            self.advance(may_plan=False)
        self.seen["pause"] += 1
        if self.commands.random() < 0.7:
            self.seen["update in an answer"] += any(each.received for each in self.live.values())
            self.seen.update(f"update {hazard}" for hazard in self.hazards())
            self.scheduler.clear_cache()
            load = self.scheduler.load()
            assert not (load.running or load.kv_usage), "blocks are held over an update"
            self.worker.change_weights()

    def change_adapter(self) -> None:
        """Unloads a name, or loads other factors under it, as the server does."""
        name = self.adapting.choice(ADAPTERS)
        held = {each.submit.adapter for each in self.live.values() if each.submit.adapter}
        is_held = name in self.factors and self.adapters.find(name) in held
        if name in self.factors and self.adapting.random() < 0.4:
            self.adapters.withdraw(name)
            del self.factors[name]
            self.seen["unload in an answer"] += is_held
            return
        try:
            slot = self.adapters.slot_for(name, {each.slot for each in held})
        except Refusal:
            self.seen["no slot for an adapter"] += 1
            return
        while self.in_flight:
            self.advance(may_plan=False)
        self.factors[name] = self.worker.adapters[slot] = self.adapting.getrandbits(60)
        self.adapters.publish(name, slot)
        self.seen["reload in an answer"] += is_held

    def advance(self, may_plan: bool = True) -> None:
        """Plans or commits once, so that arrivals and aborts fall between any two of those."""
        # Sometimes a result comes back before the scheduler has planned the step after it.
        may_plan &= len(self.in_flight) < self.depth and self.random.random() < 0.9
        if (may_plan or not self.in_flight) and (plan := self.referee.plan(self.scheduler)):
            self.in_flight.append(plan)
            if self.scheduler.load().preemptions > self.preemptions:
                self.seen.update(f"preemption {hazard}" for hazard in self.hazards())
            self.last_drafts = plan.most_drafts
            self.seen["chunk"] += not all(plan.samples)
            self.seen["lookup beside a head"] += plan.lookup
            self.seen["padded drafts"] += bool(plan.drafts) and len(plan.rows) not in PADDED_ROWS
            self.note_windows(plan)
            if self.capacity.states:
                self.note_states(plan)
            if self.random.random() < 0.5:
                self.deliver(Events(started=self.scheduler.take_started()))
        elif self.in_flight:
            result = self.worker.run(self.in_flight.popleft())
            self.seen["forced"] += bool(result.forced_drafts) and max(result.counts) > 1
            runs = zip(result.counts, accumulate(result.counts), strict=True)
            self.seen["overflow behind drafts"] += any(
                count > 1 and result.tokens[end - 1] == NOT_FINITE for count, end in runs
            )
            self.deliver(self.scheduler.commit(result))
        else:
            assert not self.live, "a request waits while the worker has nothing to do"

    def note_windows(self, plan: Plan) -> None:
        caches = self.capacity.caches
        pools = self.capacity.pools
        tables = [table for join in plan.joins for table in join.blocks]
        self.seen["hit past a window"] += any(RESERVED_BLOCK in table for table in tables)
        spare_tokens = sum(plan.counts) < self.capacity.max_batch_tokens
        self.seen["chunk cut for blocks"] += spare_tokens and not all(plan.samples)
        restores = [each for each in plan.transfers if not each.to_host]
        self.seen["window restored"] += any(pools[each.cache].window for each in restores)
        window = caches[-1].window
        self.seen["drafts past a window"] += bool(
            plan.drafts and window and plan.starts[0] > window
        )

    def note_states(self, plan: Plan) -> None:
        joined, states = {join.state_slot for join in plan.joins}, len(self.capacity.caches)
        taken = {each.target for each in plan.state_copies} - joined
        self.seen["snapshot hit"] += any(each.target in joined for each in plan.state_copies)
        self.seen["hit on a new snapshot"] += any(
            each.source in taken for each in plan.state_copies
        )
        rows = [each.row for each in plan.snapshots]
        self.seen["snapshot inside a run"] += bool(rows)
        self.seen["several snapshots inside a run"] += len(set(rows)) < len(rows)
        self.seen["snapshot behind drafts"] += bool(taken and any(plan.slacks))
        self.seen["several unfinished prompts"] += plan.samples.count(False) > 1
        self.seen["snapshot restored"] += any(
            each.cache == states and not each.to_host for each in plan.transfers
        )

    def hazards(self) -> list[str]:
        drafts = self.last_drafts > 0
        transfers = self.worker.has_transfers_in_flight
        return ["behind drafts"] * drafts + ["amid transfers"] * transfers

    def arrive(self) -> None:
        rng, longest = self.random, self.capacity.max_sequence_len
        length = rng.randint(1, rng.choice([longest - 1, max(1, longest // 3)]))
        prompt = []
        if self.callers and rng.random() < 0.7:  # a resend, a shared prefix or a chat's next turn
            earlier = rng.choice(self.callers)
            length = rng.choice([length, earlier.prompt_len])
            prompt = [token for token, _ in earlier.history[: rng.choice([length, length // 2])]]
        prompt += rng.choices(range(self.capacity.vocab_size), k=length - len(prompt))
        if rng.random() < self.overflow_rate:
            prompt[rng.randrange(len(prompt))] = OVERFLOW
        self.submit(prompt, rng.choice([longest - length, rng.randint(1, longest - length)]))

    def submit(self, prompt: list[int], max_tokens: int) -> None:
        rng, request_id = self.random, len(self.callers)
        sampling = Sampling(
            seed=request_id,
            stop_ids=tuple(rng.sample(range(12), rng.choice([0, 0, 1, 2]))),
            logprobs=rng.choice([None, None, 0]),
            prompt_logprobs=rng.random() < 0.15,
            grammar=str(len(prompt) + rng.randrange(40)) * (rng.random() < self.grammar_rate),
        )
        if (kind := self.readouts.random()) < 0.1:
            first = self.readouts.randint(1, len(prompt))
            sampling = replace(sampling, prompt_logprobs=True, first_scored=first)
        elif kind < 0.2:
            pooling = self.readouts.choice([Pooling.LAST_TOKEN, Pooling.MEAN])
            sampling = replace(sampling, pooling=pooling)
        packed = array(TOKEN_TYPECODE, prompt).tobytes()
        priority, salt = rng.choice([0, 0, -1, 7]), SALTS[rng.random() < 0.2]
        names = [*self.factors]
        model = self.adapting.choice(names + names[-1:] * 4)  # mostly one, so that it has hits
        adapter = self.adapters.find(model)
        submit = Submit(request_id, packed, max_tokens, sampling, priority, salt, adapter=adapter)
        caller = _answer_alone(submit, prompt, self.capacity.vocab_size, self.factors[model])
        self.callers.append(caller)
        self.live[request_id] = caller
        self.scheduler.add(submit)

    def abort(self) -> None:
        request_id = self.random.choice([*self.live, len(self.callers) - 1])
        self.scheduler.abort(request_id)
        self.seen.update(f"abort {hazard}" for hazard in self.hazards())
        if not (caller := self.live.pop(request_id, None)):
            self.seen["abort after the end"] += 1
        elif caller.received:
            self.seen["abort in decode"] += 1
        else:
            self.seen["abort in prefill" if caller.started else "abort in the queue"] += 1

    def deliver(self, events: Events) -> None:
        named = {*events.started, *events.ids, *events.ended, *events.failed}
        assert named <= self.live.keys(), "an event for a request that has ended"
        assert {*events.ended, *events.prompt_logprobs, *events.embeddings} <= {*events.ids}
        assert len({*events.ids}) == len(events.ids) and all(events.counts)
        assert {*events.logprobs} <= {*range(len(events.tokens))}
        for request_id, cached_tokens in events.started.items():
            caller = self.live[request_id]
            assert not caller.started, "a request starts twice"
            assert cached_tokens < (caller.prompt_len if self.prefix_cache else 1)
            caller.started = True
            self.seen["hit under an adapter"] += bool(cached_tokens and caller.submit.adapter)
            self.seen["scored behind a hit"] += bool(
                cached_tokens and caller.submit.sampling.prompt_logprobs
            )
        runs = zip(events.ids, events.counts, strict=True)
        owners = [self.live[request_id] for request_id, count in runs for _ in range(count)]
        for index, (caller, token) in enumerate(zip(owners, events.tokens, strict=True)):
            _receive(caller, token, events.logprobs.get(index), events)
        for request_id, ending in events.ended.items():
            caller = self.live.pop(request_id)
            assert (caller.received, ending) == (caller.answer, caller.ending), "a wrong answer"
            self.seen[ending.name] += 1
        for request_id, failure in events.failed.items():
            caller = self.live.pop(request_id)
            if failure is Failure.NOT_FINITE:
                assert caller.overflows, "a request fails for another's overflow"
            else:
                assert (caller.received, failure) == (caller.answer, caller.ending), "a wrong end"
            self.seen[failure.name] += 1


def _random_caches(rng: random.Random) -> tuple[CacheSpec, ...]:
    long, short = rng.randint(7, 14), rng.randint(2, 6)
    windows = rng.choice(
        [[None], [None], [short], [None, short], [None, long], [long, short], [None, long, short]]
    )
    hosts = [2, 10, 100] if rng.random() < 0.7 else [0]
    return tuple(CacheSpec(each, rng.randint(1, 24), rng.choice(hosts), 1) for each in windows)


def _with_drafter(capacity: Capacity, rng: random.Random) -> Capacity:
    """N-grams, or a head of either kind."""
    counts, costs = rng.choice([(2, 4, 7), (3,), (3,), (2,), (7,)]), capacity.draft_costs
    assert costs
    if len(counts) == 1:
        costs = replace(costs, one_pass=counts == (7,), prior=0.9, offers_lookup=True)
    limits = DraftLimits(PADDED_ROWS, counts, 48, has_drafter=True)
    return replace(capacity, drafts=limits, draft_costs=costs)


def _with_room_to_alternate(capacity: Capacity, rng: random.Random) -> Capacity:
    """Cheap drafts that fit a step and the caches, and a row for a prompt beside them."""
    capacity = replace(
        capacity,
        max_model_len=max(capacity.max_model_len, 30),
        max_running=rng.randint(2, 3),
        max_batch_tokens=rng.choice([12, 24]),
        block_size=4,
        caches=tuple(replace(each, blocks=max(each.blocks, 20)) for each in capacity.caches),
        draft_costs=DraftCosts(0, 0, 0.01, 0),
    )
    return _with_drafter(capacity, rng)


def _with_room_for_waypoints(capacity: Capacity) -> Capacity:
    """Runs that pass several intervals, and slots to spare for their snapshots."""
    assert capacity.states
    return replace(
        capacity,
        max_batch_tokens=max(capacity.max_batch_tokens, 16),
        states=replace(capacity.states, blocks=capacity.max_running + 12),
        snapshot_interval=capacity.block_size,
        snapshot_spacing=1,
    )


def _with_states(capacity: Capacity, rng: random.Random) -> Capacity:
    slots = rng.choice([rng.randint(1, 4), capacity.max_running + rng.choice([1, 3, 20])])
    on_host = rng.choice([1, 4, 50]) if capacity.caches[0].host_blocks else 0
    interval = capacity.block_size * rng.choice([1, 2, 8 // capacity.block_size])
    states = CacheSpec(None, slots, on_host, 1)
    # Snapshots are far apart, so hits need longer requests.
    longer = rng.choice([1, 2])
    caches = tuple(replace(each, blocks=longer * each.blocks) for each in capacity.caches)
    capacity = replace(capacity, caches=caches, max_model_len=longer * capacity.max_model_len)
    spacing = rng.choice([None, None, 1, 1 + interval // 2])
    return replace(capacity, states=states, snapshot_interval=interval, snapshot_spacing=spacing)


def _answer_alone(submit: Submit, prompt: list[int], vocab_size: int, factors: int) -> Caller:
    history: list[Slot] = []
    for token in prompt:
        extend(history, token, SALTS.index(submit.cache_salt) + factors)
    for _ in range(submit.max_tokens):
        if submit.sampling.grammar == str(len(history)):
            return Caller(submit, history, len(prompt), Failure.NO_TOKEN)
        token = draw(history[-1], vocab_size)
        extend(history, token, 0)
        if token in submit.sampling.stop_ids:
            return Caller(submit, history, len(prompt), Ending.STOP)
    return Caller(submit, history, len(prompt), Ending.LENGTH)


def _receive(caller: Caller, token: int, logprobs: Logprobs | None, events: Events) -> None:
    request_id, sampling = caller.submit.id, caller.submit.sampling
    assert caller.started, "a token before the start"
    assert not caller.overflows, "a token from logits that are not finite"
    position = caller.prompt_len + len(caller.received)
    assert position < len(caller.history), "a token after the end"
    assert token == caller.history[position][0], "a wrong token"
    if sampling.logprobs is None:
        assert logprobs is None
    else:
        assert logprobs and logprobs.chosen == logprob(caller.history[position])
    if sampling.prompt_logprobs and not caller.received:
        expected = [*map(scored, caller.history[sampling.first_scored : caller.prompt_len])]
        assert events.prompt_logprobs[request_id] == expected, "wrong prompt logprobs"
    else:
        assert request_id not in events.prompt_logprobs
    if not caller.received:
        pooled = embedding(caller.history[caller.prompt_len - 1]) if sampling.pooling else None
        assert events.embeddings.get(request_id) == pooled, "a wrong embedding"
    caller.received.append(token)
