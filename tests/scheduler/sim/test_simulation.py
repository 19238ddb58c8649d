"""The scheduler's core over thousands of seeds, and proof that the seeds can find a fault."""

import os
from collections import Counter
from collections.abc import Callable
from itertools import product
from typing import Any

import pytest

from headrace.scheduler import budget, core, prompts, speculation
from headrace.scheduler.budget import TimeBudget, TokenBudget
from headrace.scheduler.core import Scheduler
from headrace.scheduler.kv import caches, keys, manager
from headrace.scheduler.kv.caches import WindowCache
from headrace.scheduler.kv.host_cache import HostCache
from headrace.scheduler.kv.manager import KvManager
from headrace.scheduler.kv.pool import BlockPool
from headrace.scheduler.kv.states import StateCache
from headrace.scheduler.prompts import Turns
from headrace.scheduler.request import Request, State
from headrace.scheduler.speculation import Speculation
from headrace.wire.messages import Events
from headrace.wire.plan import Failure, Plan, StepCosts, Transfer, blocks_behind
from tests.scheduler.sim.fake_head import FakeHead
from tests.scheduler.sim.simulation import simulate

SEEDS = int(os.environ.get("HEADRACE_SIM_SEEDS", "3000"))


@pytest.fixture(autouse=True)
def shrink_limits_to_the_simulations_size(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(caches, "_RESTORES_AT_ONCE", 2)
    monkeypatch.setattr(prompts, "MAX_LONG_PROMPTS", 2)


def count_seeds_with_each_case(seeds: int, recurrent: bool = False) -> Counter[str]:
    seeds_with: Counter[str] = Counter()
    for seed in range(seeds):
        try:
            seeds_with.update(simulate(seed, recurrent).keys())
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    return seeds_with


def test_every_request_gets_its_own_answer_and_gives_everything_back() -> None:
    seeds_with = count_seeds_with_each_case(SEEDS)
    # The seeds prove little unless they keep reaching the hard cases.
    hard_cases = ["depth 1", "depth 2", "chunk", "preemption", "cache_hit", "STOP", "LENGTH"]
    hard_cases += [f"abort {when}" for when in ("in the queue", "in prefill", "in decode")]
    hard_cases += ["accepted", "rejected", "restored", "NOT_FINITE", "several caches"]
    hard_cases += ["hit past a window", "chunk cut for blocks", "window restored"]
    hard_cases += ["drafts past a window", "forced", "NO_TOKEN"]
    assert [case for case in hard_cases if seeds_with[case] < SEEDS / 10] == []
    rare_cases = [*product(["abort", "preemption"], ["behind drafts", "amid transfers"])]
    rare_cases.append(("overflow", "behind drafts"))
    assert [case for case in rare_cases if seeds_with[" ".join(case)] < SEEDS / 100] == []
    turns = ["prompt passed", "prompt overdue", "several long prompts"]
    turns += ["chunk in time", "budget stretched", "scored behind a hit"]
    turns += ["update in an answer", "update behind drafts", "update amid transfers"]
    assert [case for case in turns if seeds_with[case] < SEEDS / 100] == []
    drafts = ["drafts amid prompts", "prompt beside drafts in flight", "padded drafts"]
    drafts += ["head past a fork", "lookup beside a head"]
    assert [case for case in drafts if seeds_with[case] < SEEDS / 500] == []
    assert seeds_with["drafts in time"] >= SEEDS / 125


@pytest.fixture(autouse=True)
def close_waypoints(monkeypatch: pytest.MonkeyPatch) -> None:
    """The simulation's prompts are too short for the real distance."""
    monkeypatch.setattr("headrace.scheduler.kv.states._WAYPOINT_INTERVALS", 1)


def test_each_token_enters_a_recurrent_state_exactly_once() -> None:
    seeds_with = count_seeds_with_each_case(seeds := max(300, SEEDS // 6), recurrent=True)
    hard_cases = ["preemption", "abort in prefill", "accepted", "rejected", "NOT_FINITE", "forced"]
    hard_cases += ["snapshot hit", "snapshot missed", "snapshot behind drafts"]
    hard_cases += ["several unfinished prompts", "snapshot inside a run"]
    hard_cases += ["several snapshots inside a run"]
    assert [case for case in hard_cases if seeds_with[case] < seeds / 10] == []
    rare_cases = ["snapshot restored", "hit on a new snapshot", "hit past a window"]
    assert [case for case in rare_cases if seeds_with[case] < seeds / 30] == []


@pytest.mark.parametrize("recurrent", [False, True])
def test_a_seed_replays_exactly(recurrent: bool) -> None:
    first, second = ([simulate(seed, recurrent) for seed in range(20)] for _ in range(2))
    assert first == second


def ignore_the_salt(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(keys, "_root_key", lambda salt: b"")


def key_blocks_without_their_prefix(patch: pytest.MonkeyPatch) -> None:
    def own_tokens(request: Request, size: int, start: int, stop: int) -> list[bytes]:
        salt = request.cache_salt.encode()
        return [
            salt + request.tokens[i * size : (i + 1) * size].tobytes() for i in range(start, stop)
        ]

    patch.setattr(manager, "block_keys", own_tokens)


def publish_blocks_that_are_not_planned_yet(patch: pytest.MonkeyPatch) -> None:
    publish = KvManager.publish

    def publish_early(self: KvManager, request: Request) -> None:
        computed = request.computed
        if request.state is State.RUNNING:
            slots = min(map(len, request.blocks)) * self._block_size
            request.computed = max(computed, min(request.prompt_len, slots))
        publish(self, request)
        request.computed = computed

    patch.setattr(KvManager, "publish", publish_early)


def leave_evicted_blocks_in_the_cache(patch: pytest.MonkeyPatch) -> None:
    def evict(self: BlockPool) -> int:
        return (self._evictable or self._long_shots).popitem(last=False)[0]

    patch.setattr(BlockPool, "_evict", evict)


def rejoin_while_a_token_is_in_flight(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(Request, "has_token_in_flight", False)


def leak_a_block_on_preemption(patch: pytest.MonkeyPatch) -> None:
    preempt = Scheduler._preempt

    def preempt_and_leak(self: Scheduler, request: Request) -> None:
        self._kv._caches[0].pool.share(request.blocks[0][-1:])
        preempt(self, request)

    patch.setattr(Scheduler, "_preempt", preempt_and_leak)


def count_rejected_drafts_as_computed(patch: pytest.MonkeyPatch) -> None:
    advance = Speculation._advance
    patch.setattr(
        Speculation, "_advance", lambda self, r, drafts, _: advance(self, r, drafts, drafts)
    )


def allocate_as_if_no_draft_were_in_flight(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(speculation, "_longest", lambda request, drafts: request.known + drafts)


def leave_no_room_for_forced_tokens(patch: pytest.MonkeyPatch) -> None:
    grow = KvManager.grow

    def grow_less(self: KvManager, request: Request, length: int, plan: Plan) -> bool:
        return grow(self, request, length - plan.most_drafts + plan.drafts, plan)

    patch.setattr(KvManager, "grow", grow_less)


def reuse_a_block_that_is_being_saved(patch: pytest.MonkeyPatch) -> None:
    forget_transfers(patch, to_host=True)


def read_a_block_that_is_being_restored(patch: pytest.MonkeyPatch) -> None:
    forget_transfers(patch, to_host=False)


def forget_transfers(patch: pytest.MonkeyPatch, to_host: bool) -> None:
    copy = HostCache._copy

    def copy_unnoticed(self: HostCache, transfer: Transfer) -> None:
        before = self._last_group_of[transfer.block]
        copy(self, transfer)
        if transfer.to_host == to_host:
            self._last_group_of[transfer.block] = before

    patch.setattr(HostCache, "_copy", copy_unnoticed)


def fail_without_a_second_try(patch: pytest.MonkeyPatch) -> None:
    isolate = Scheduler._isolate_or_fail

    def fail(self: Scheduler, request: Request, failure: Failure, events: Events) -> None:
        request.isolated = True
        isolate(self, request, failure, events)

    patch.setattr(Scheduler, "_isolate_or_fail", fail)


def take_a_window_for_one_token_shorter(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(caches, "blocks_behind", lambda window, size: blocks_behind(window - 1, size))


def slide_as_if_every_draft_were_accepted(patch: pytest.MonkeyPatch) -> None:
    def slide(self: KvManager, request: Request) -> None:
        for cache in self._windows:
            cache.slide(request, (request.computed + request.slack) // self._block_size)

    patch.setattr(KvManager, "slide_windows", slide)


def free_blocks_that_the_same_plan_reads(patch: pytest.MonkeyPatch) -> None:
    plan_chunk = Scheduler._plan_chunk

    def plan_and_slide(self: Scheduler, step: Any, request: Request, budget: TokenBudget) -> int:
        count = plan_chunk(self, step, request, budget)
        self._kv.slide_windows(request)
        return count

    patch.setattr(Scheduler, "_plan_chunk", plan_and_slide)


def hit_without_asking_the_windows(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(WindowCache, "longest_hit", lambda self, keys, most: most)
    patch.setattr(WindowCache, "restore", lambda self, request, in_pieces: True)


def never_free_what_a_window_has_passed(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(WindowCache, "slide", lambda self, request, length: None)


def price_a_chunk_without_its_history(patch: pytest.MonkeyPatch) -> None:
    of_chunk = StepCosts.of_chunk
    patch.setattr(StepCosts, "of_chunk", lambda self, start, count: of_chunk(self, 0, count))


def give_each_prompt_the_whole_time(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(TimeBudget, "spend", TokenBudget.spend)


def grant_no_least_chunk(patch: pytest.MonkeyPatch) -> None:
    grant = TimeBudget.grant

    def grant_what_fits(self: TimeBudget, start: int, wanted: int) -> int:
        self._least = 0
        return grant(self, start, wanted)

    patch.setattr(TimeBudget, "grant", grant_what_fits)


def pass_a_prompt_for_ever(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(Turns, "close", lambda self: None)


def open_any_number_of_long_prompts(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(Turns, "_is_short_enough", lambda self, request, lacking, rival: True)


def keep_the_devices_cache_over_an_update(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(BlockPool, "clear", lambda self: None)


def keep_the_hosts_cache_over_an_update(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(HostCache, "clear", lambda self: None)


def reserve_no_time_for_drafts(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(core, "step_budget", lambda *given: budget.step_budget(*given[:-1]))


def give_a_head_only_a_runs_last_state(patch: pytest.MonkeyPatch) -> None:
    follow = FakeHead.follow

    def follow_last(self: FakeHead, row: int, table: Any, history: Any, run: range) -> None:
        follow(self, row, table, history, run[-1:])

    patch.setattr(FakeHead, "follow", follow_last)


def offload_without_the_head(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(FakeHead, "transfer", lambda self, each: None)


@pytest.mark.parametrize(
    "plant",
    [
        reserve_no_time_for_drafts,
        give_a_head_only_a_runs_last_state,
        offload_without_the_head,
        ignore_the_salt,
        key_blocks_without_their_prefix,
        publish_blocks_that_are_not_planned_yet,
        leave_evicted_blocks_in_the_cache,
        rejoin_while_a_token_is_in_flight,
        leak_a_block_on_preemption,
        count_rejected_drafts_as_computed,
        allocate_as_if_no_draft_were_in_flight,
        leave_no_room_for_forced_tokens,
        reuse_a_block_that_is_being_saved,
        read_a_block_that_is_being_restored,
        fail_without_a_second_try,
        take_a_window_for_one_token_shorter,
        slide_as_if_every_draft_were_accepted,
        free_blocks_that_the_same_plan_reads,
        hit_without_asking_the_windows,
        never_free_what_a_window_has_passed,
        price_a_chunk_without_its_history,
        give_each_prompt_the_whole_time,
        grant_no_least_chunk,
        pass_a_prompt_for_ever,
        open_any_number_of_long_prompts,
        keep_the_devices_cache_over_an_update,
        keep_the_hosts_cache_over_an_update,
    ],
)
def test_a_planted_fault_is_caught(
    plant: Callable[[pytest.MonkeyPatch], None], monkeypatch: pytest.MonkeyPatch
) -> None:
    plant(monkeypatch)
    with pytest.raises((AssertionError, KeyError)):  # the pool may trip over it first
        for seed in range(3000):
            simulate(seed)


def hit_where_there_is_no_snapshot(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(StateCache, "longest_hit", lambda self, keys, most: most)
    patch.setattr(StateCache, "restore", lambda self, request, in_pieces: True)


def make_the_copies_in_another_order(patch: pytest.MonkeyPatch) -> None:
    close = StateCache.close

    def close_reversed(self: StateCache, plan: Plan) -> None:
        close(self, plan)
        plan.state_copies.reverse()

    patch.setattr(StateCache, "close", close_reversed)


def believe_every_guess(patch: pytest.MonkeyPatch) -> None:
    settle = StateCache.settle_guess

    def believe(self: StateCache, request: Request) -> None:
        computed = request.computed
        request.computed = self._guesses.get(request, (0, 0))[1] + 1
        settle(self, request)
        request.computed = computed

    patch.setattr(StateCache, "settle_guess", believe)


def copy_states_that_are_in_transit(patch: pytest.MonkeyPatch) -> None:
    patch.setattr(StateCache, "touched", lambda self, plan: [j.state_slot for j in plan.joins])


def save_a_snapshot_before_it_is_taken(patch: pytest.MonkeyPatch) -> None:
    snapshot, leave = StateCache.snapshot, StateCache._leave

    def leave_and_let_go(self: StateCache, request: Request, tokens: int, held: list[int]) -> None:
        leave(self, request, tokens, held)
        self.pool.release(held)
        held.clear()

    def snapshot_and_let_go(self: StateCache, request: Request) -> None:
        snapshot(self, request)
        self.pool.release(self._held)
        self._held = []

    patch.setattr(StateCache, "snapshot", snapshot_and_let_go)
    patch.setattr(StateCache, "_leave", leave_and_let_go)


def leak_a_state_on_preemption(patch: pytest.MonkeyPatch) -> None:
    preempt = Scheduler._preempt

    def preempt_and_leak(self: Scheduler, request: Request) -> None:
        request.state_slot = 0
        preempt(self, request)

    patch.setattr(Scheduler, "_preempt", preempt_and_leak)


@pytest.mark.parametrize(
    "plant",
    [
        hit_where_there_is_no_snapshot,
        make_the_copies_in_another_order,
        believe_every_guess,
        copy_states_that_are_in_transit,
        save_a_snapshot_before_it_is_taken,
        leak_a_state_on_preemption,
    ],
)
def test_a_planted_fault_with_states_is_caught(
    plant: Callable[[pytest.MonkeyPatch], None], monkeypatch: pytest.MonkeyPatch
) -> None:
    plant(monkeypatch)
    with pytest.raises((AssertionError, KeyError)):
        count_seeds_with_each_case(3000, recurrent=True)
