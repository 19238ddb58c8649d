"""The core's policies, one by one. The simulation checks that answers are right under all."""

from itertools import count
from unittest.mock import Mock

import pytest

from headrace.scheduler import core
from headrace.scheduler.core import Scheduler
from headrace.scheduler.kv import keys
from headrace.scheduler.request import Request, State
from headrace.scheduler.waiting import MAX_OVERTAKES
from headrace.wire.messages import Ending, Events, Load, Submit
from headrace.wire.plan import NOT_FINITE, Plan, Result, Sampling
from tests.scheduler.driving import DRAWN, answer, capacity, submit


def plan(scheduler: Scheduler) -> Plan:
    made = scheduler.plan()
    assert made
    return made


def step(scheduler: Scheduler) -> Events:
    return scheduler.commit(answer(plan(scheduler)))


def cached_tokens(scheduler: Scheduler, request: Submit) -> int:
    """Runs a request alone, to its end."""
    scheduler.add(request)
    cached = step(scheduler).started[request.id]
    while not scheduler.idle:
        step(scheduler)
    return cached


def test_decoding_rows_come_first_and_a_prompt_takes_the_rest_of_the_budget() -> None:
    scheduler = Scheduler(capacity(max_batch_tokens=16))
    scheduler.add(submit(1, range(3)))
    scheduler.add(submit(2, range(100, 130)))
    runs = [(p.starts, p.counts, p.samples) for p in (plan(scheduler) for _ in range(3))]
    assert runs == [
        ([0, 0], [3, 13], [True, False]),
        ([3, 13], [1, 15], [True, False]),
        ([4, 28], [1, 2], [True, True]),
    ]


def test_a_decode_plan_carries_only_the_blocks_that_are_new() -> None:
    scheduler = Scheduler(capacity(block_size=4))
    scheduler.add(submit(1, range(3)))
    first, second, third = (plan(scheduler) for _ in range(3))
    assert [len(join.blocks[0]) for join in first.joins] == [1]
    assert (second.joins, second.appends) == ([], [])
    assert (third.joins, [each.row for each in third.appends]) == ([], third.rows)


def test_nothing_is_planned_past_max_tokens() -> None:
    scheduler = Scheduler(capacity())
    scheduler.add(submit(1, range(3), max_tokens=1))
    only = plan(scheduler)
    assert scheduler.plan() is None
    assert scheduler.commit(answer(only)).ended == {1: Ending.LENGTH}
    assert scheduler.idle


def test_the_token_planned_behind_a_stop_is_dropped() -> None:
    scheduler = Scheduler(capacity())
    scheduler.add(submit(1, range(3), sampling=Sampling(stop_ids=(5, DRAWN))))
    first, second = plan(scheduler), plan(scheduler)
    assert scheduler.commit(answer(first)) == Events(
        {1: 0}, ids=[1], counts=[1], tokens=[DRAWN], ended={1: Ending.STOP}
    )
    assert not scheduler.idle
    assert scheduler.commit(answer(second)) == Events()
    assert scheduler.idle


def test_a_plan_stops_taking_joins_at_the_channels_limit(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(core, "MAX_JOIN_TOKENS", 20)
    scheduler = Scheduler(capacity(max_batch_tokens=100))
    for id in range(3):
        scheduler.add(submit(id, range(10)))
    assert [len(plan(scheduler).joins) for _ in range(2)] == [2, 1]


@pytest.mark.parametrize(("size", "joins"), [(9, [16, 4]), (400_000, [3, 3])])
def test_a_plan_takes_few_grammars_and_fewer_large_ones(size: int, joins: list[int]) -> None:
    scheduler = Scheduler(capacity(max_running=20, max_batch_tokens=100))
    for id in range(20):
        scheduler.add(submit(id, [id], sampling=Sampling(grammar="g" * size)))
    assert [len(plan(scheduler).joins) for _ in range(2)] == joins


def test_lower_priority_numbers_start_first_and_equals_in_order() -> None:
    scheduler = Scheduler(capacity(max_running=1))
    for id, priority in enumerate([5, 0, -3, 0]):
        scheduler.add(submit(id, [id], max_tokens=1, priority=priority))
    assert [id for _ in range(4) for id in step(scheduler).started] == [2, 1, 3, 0]


def test_the_lowest_priority_finishes_under_an_endless_stream_of_the_highest() -> None:
    scheduler = Scheduler(capacity(kv_blocks=8), prefix_cache=False)
    scheduler.add(submit(0, range(10), max_tokens=20, priority=2**31 - 1))
    ids, started = count(1), []
    for _ in range(200):
        while scheduler.load().waiting < 5:
            scheduler.add(submit(next(ids), range(4), max_tokens=8, priority=-(2**31)))
        events = step(scheduler)
        started += events.started
        if 0 in events.ended:
            break
    assert 0 in events.ended
    assert 0 < started.index(0) <= MAX_OVERTAKES
    assert scheduler.load().preemptions


def test_small_requests_do_not_pass_a_large_one_that_waits_for_blocks() -> None:
    scheduler = Scheduler(capacity(kv_blocks=4))
    scheduler.add(submit(1, range(2), max_tokens=2))
    scheduler.add(submit(2, range(100, 116), max_tokens=1))
    scheduler.add(submit(3, range(2), max_tokens=1))
    assert [list(step(scheduler).started) for _ in range(4)] == [[1], [], [2], [3]]


@pytest.mark.parametrize(("priorities", "victim"), [([0, 0, 0], 2), ([1, 1, 0], 1), ([1, 0, 0], 0)])
def test_the_youngest_of_the_lowest_priority_is_preempted(
    priorities: list[int], victim: int
) -> None:
    scheduler = Scheduler(capacity(kv_blocks=8))
    for id, priority in enumerate(priorities):
        scheduler.add(submit(id, [id], max_tokens=20, priority=priority))
    while not scheduler.load().preemptions:
        events = step(scheduler)
    assert {*events.ids} == {0, 1, 2} - {victim}
    assert (scheduler.load().running, scheduler.load().waiting) == (2, 1)


def test_a_prompt_is_not_admitted_into_blocks_that_the_running_are_about_to_need() -> None:
    scheduler = Scheduler(capacity(kv_blocks=3))
    scheduler.add(submit(1, range(4), max_tokens=4))
    scheduler.add(submit(2, range(100, 108), max_tokens=4))
    while not scheduler.idle:
        step(scheduler)
    assert scheduler.load().preemptions == 0


def test_requests_that_arrive_together_compute_their_shared_prefix_once() -> None:
    scheduler = Scheduler(capacity(max_batch_tokens=100))
    for id in range(4):
        scheduler.add(submit(id, [*range(100, 140), id]))
    assert plan(scheduler).counts == [41, 1, 1, 1]
    assert scheduler.load() == Load(4, 0, 0.14, 0, cache_queried_tokens=164, cache_hit_tokens=120)


@pytest.mark.parametrize(("length", "cached"), [(4, 0), (5, 4), (8, 4), (9, 8)])
def test_a_full_hit_still_computes_its_last_block(length: int, cached: int) -> None:
    scheduler = Scheduler(capacity(block_size=4))
    assert [cached_tokens(scheduler, submit(id, range(length))) for id in (1, 2)] == [0, cached]


def test_the_next_turn_of_a_chat_finds_the_generated_blocks() -> None:
    scheduler = Scheduler(capacity())
    cached_tokens(scheduler, submit(1, range(3), max_tokens=10))
    assert cached_tokens(scheduler, submit(2, [*range(3), *[DRAWN] * 10, 7])) == 12


def test_blocks_recomputed_after_a_preemption_are_cached_again() -> None:
    scheduler = Scheduler(capacity(kv_blocks=6))
    scheduler.add(submit(1, range(100, 104), max_tokens=21))  # grows to fill the pool
    scheduler.add(submit(2, range(4), max_tokens=12))
    while not scheduler.idle:
        step(scheduler)
    assert scheduler.load().preemptions == 1
    assert cached_tokens(scheduler, submit(3, [*range(4), *[DRAWN] * 12])) == 12


def test_only_an_equal_salt_shares_blocks() -> None:
    scheduler = Scheduler(capacity())
    requests = [submit(id, range(9), cache_salt=salt) for id, salt in enumerate("aba")]
    assert [cached_tokens(scheduler, request) for request in requests] == [0, 0, 8]


def test_the_cache_can_be_switched_off() -> None:
    scheduler = Scheduler(capacity(), prefix_cache=False)
    assert [cached_tokens(scheduler, submit(id, range(9))) for id in (1, 2)] == [0, 0]
    assert scheduler.load() == Load()


def test_eviction_takes_the_end_of_the_least_recently_used_prefix() -> None:
    scheduler = Scheduler(capacity(kv_blocks=6))
    used_again, left_alone, newcomer = range(9), range(100, 109), range(200, 209)
    prompts = [used_again, left_alone, used_again, newcomer, used_again, left_alone]
    hits = [cached_tokens(scheduler, submit(id, p, max_tokens=1)) for id, p in enumerate(prompts)]
    assert hits == [0, 0, 8, 0, 8, 4]


def test_an_overflow_empties_its_cached_prefix_once_and_not_again_when_it_fails() -> None:
    scheduler = Scheduler(capacity())
    scheduler.add(submit(1, range(9)))
    plan(scheduler)
    assert scheduler.commit(Result([NOT_FINITE], [1])).failed == {}
    scheduler.add(submit(2, range(9), max_tokens=1, priority=-1))
    assert step(scheduler).started == {2: 0}
    assert plan(scheduler).counts == [9]  # the second try reads nothing from the cache
    assert scheduler.commit(Result([NOT_FINITE], [1])).failed == {1: NOT_FINITE}
    assert cached_tokens(scheduler, submit(3, range(9))) == 8


def test_a_request_that_could_never_finish_is_a_bug_in_the_server() -> None:
    scheduler = Scheduler(capacity(kv_blocks=2, block_size=4))
    scheduler.add(submit(1, range(8), max_tokens=1))
    with pytest.raises(AssertionError, match="can finish"):
        scheduler.add(submit(2, range(9), max_tokens=1))


def test_an_ended_request_cannot_run_again() -> None:
    request = Request(submit(1, range(3)), arrival=0)
    request.move_to(State.ENDED)
    with pytest.raises(AssertionError, match="ENDED cannot become RUNNING"):
        request.move_to(State.RUNNING)


def test_steps_stop_waiting_for_saves_after_a_large_prompt_has_used_up_the_blank_blocks() -> None:
    sizes = {"max_running": 9, "max_batch_tokens": 64, "kv_blocks": 400, "host_blocks": 1000}
    scheduler, groups, waits = Scheduler(capacity(**sizes)), 0, []
    for id in range(4):  # they leave the pool full of cached blocks
        scheduler.add(submit(id, [id] * 400, max_tokens=1))
    for step in range(150):
        if step == 30:
            for id in range(4, 12):
                scheduler.add(submit(id, [id] * id, max_tokens=125))
        if step == 40:
            scheduler.add(submit(12, [12] * 300, max_tokens=1))
        if plan := scheduler.plan():
            groups += bool(plan.transfers)
            waits.append(bool(plan.transfers) and plan.after_transfers == groups)
            assert waits[-1] or len(plan.transfers) <= sum(plan.counts) // 4 + 16
            scheduler.commit(answer(plan))
    assert sum(waits) == 1 and groups > 50


def test_prompts_that_could_join_are_hashed_as_they_arrive(monkeypatch: pytest.MonkeyPatch) -> None:
    """The GPU may be waiting for the plan that admits them."""
    monkeypatch.setattr(keys, "blake2s", hashing := Mock(wraps=keys.blake2s))
    scheduler, hashes = Scheduler(capacity(max_running=3)), []
    for index in range(4):
        scheduler.add(submit(index + 1, [index] * 5))
        hashes.append(hashing.call_count)
    assert hashes == [2, 4, 6, 6]  # for each its salt and its block
    assert len(plan(scheduler).joins) == 3
    assert hashing.call_count == 6
