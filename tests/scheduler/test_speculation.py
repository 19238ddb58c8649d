"""When the scheduler drafts, with costs like those of a 4B model and its head on an H100."""

import random
from collections import deque
from itertools import pairwise

import pytest
from msgspec.structs import replace

from headrace.scheduler.core import Scheduler
from headrace.wire.drafts import DraftCosts, DraftLimits
from headrace.wire.plan import Plan, Result
from tests.scheduler.driving import DRAWN, answer, capacity, submit

COSTS = DraftCosts(0.03, 0.07, 0.005, 1e-6, per_key=1e-5, offers_lookup=True)
LIMITS = DraftLimits((1, 2, 3, 4, 16, 64), (3,), 256, has_drafter=True)


def scheduler_with(requests: int, max_tokens: int, costs: DraftCosts = COSTS) -> Scheduler:
    sizes = {"max_running": 80, "max_batch_tokens": 256, "block_size": 16}
    scheduler = Scheduler(capacity(4000, drafts=LIMITS, draft_costs=costs, **sizes))
    for id in range(1, 1 + requests):
        scheduler.add(submit(id, [id, id], max_tokens))
    return scheduler


def serve(scheduler: Scheduler, rate: float, steps: int = 10_000) -> list[Plan]:
    """One step ahead, with a head that is right so often. The last plan may stay in flight."""
    rng, plans, in_flight = random.Random(0), list[Plan](), deque[Plan]()
    while not scheduler.idle and len(plans) < steps:
        if plan := scheduler.plan():
            plans.append(plan)
            in_flight.append(plan)
        if len(in_flight) > bool(plan):
            done = in_flight.popleft()
            result = answer(done)
            if done.drafts and not done.lookup:
                misses = ((n for n in range(3) if rng.random() >= rate) for _ in done.rows)
                counts = [1 + next(each, 3) for each in misses]
                result = Result([DRAWN] * sum(counts), counts, foreseen=[0] * len(counts))
            scheduler.commit(result)
    return plans


@pytest.mark.parametrize("requests", [1, 16, 64])
def test_a_head_that_is_never_right_costs_little(requests: int) -> None:
    plans = serve(scheduler_with(requests, 256), rate=0)
    assert any(plan.drafts for plan in plans) and lost_share(plans) < 0.02


def test_a_head_that_keeps_missing_is_tried_only_briefly_until_it_is_right_again() -> None:
    scheduler, tries = scheduler_with(0, 0), []
    for id, rate in enumerate([0, 0, 0, 0, 1, 0], 1):
        scheduler.add(submit(id, [id, id], 40))
        tries.append(sum(bool(plan.drafts and not plan.lookup) for plan in serve(scheduler, rate)))
    first, _, third, fourth, right, after = tries
    assert first == after > 4 and 2 >= third >= fourth > 0
    assert right >= 10


def lost_share(plans: list[Plan]) -> float:
    costs = [COSTS.of_step(plan.drafts, plan.starts, plan.lookup) for plan in plans]
    return sum(costs) / len(costs) - 1


def serve_bursts(scheduler: Scheduler, ids: range, requests: int, rate: float) -> list[Plan]:
    plans = []
    for first in ids[::requests]:
        for id in range(first, first + requests):
            scheduler.add(submit(id, [id % 50, 1], 20))
        plans += serve(scheduler, rate)
    return plans


@pytest.mark.parametrize(("requests", "rate"), [(1, 0), (16, 0), (16, 0.1)])
def test_new_requests_do_not_keep_a_failing_head_costly(requests: int, rate: float) -> None:
    scheduler = scheduler_with(0, 0)
    serve_bursts(scheduler, range(1, 1 + 30 * requests), requests, rate)
    plans = serve_bursts(scheduler, range(1000, 1000 + 30 * requests), requests, rate)
    assert 0 < lost_share(plans) < 0.007


@pytest.mark.parametrize("requests", [1, 16])
def test_a_head_at_rest_comes_back_with_its_first_good_try(requests: int) -> None:
    scheduler = scheduler_with(0, 0)
    serve_bursts(scheduler, range(1, 1 + 20 * requests), requests, 0)
    plans = serve_bursts(scheduler, range(1000, 1000 + 20 * requests), requests, 1)
    drafted = [plan.drafts == 3 and not plan.lookup for plan in plans if plan.starts[0]]
    first = drafted.index(True)
    assert first < 200 and sum(drafted[first:]) > 0.8 * len(drafted[first:])


def test_steps_whose_drafts_were_not_the_heads_do_not_count_against_it() -> None:
    scheduler = scheduler_with(1, 200)
    for step in range(100):
        plan = scheduler.plan()
        assert plan and plan.drafts == (3 if step else 0)
        scheduler.commit(replace(answer(plan), catching_up=True))


def test_a_hopeless_head_gets_one_try_at_a_time() -> None:
    drafted = [bool(plan.drafts and not plan.lookup) for plan in serve(scheduler_with(16, 600), 0)]
    assert sum(drafted[3:]) > 1 and (True, True) not in pairwise(drafted[3:])


def test_a_head_that_fails_new_requests_in_two_steps_gets_no_third() -> None:
    plans = serve(scheduler_with(16, 30), rate=0)
    assert [plan.drafts for plan in plans if plan.drafts and not plan.lookup] == [3, 3]


def test_like_requests_that_miss_together_keep_their_drafts() -> None:
    scheduler = scheduler_with(16, 200)
    last = serve(scheduler, rate=1, steps=4)[-1]
    for count in [1, 1, 4, 1, 1, 1, 4]:
        plan = scheduler.plan()
        assert plan and plan.drafts == 3 and not plan.lookup
        scheduler.commit(Result([DRAWN] * count * len(last.rows), [count] * len(last.rows)))


def test_a_try_also_pays_for_the_step_that_follows_it() -> None:
    def tries(costs: DraftCosts) -> int:
        scheduler = scheduler_with(0, 0, costs)
        plans = serve_bursts(scheduler, range(1, 401), 4, rate=0)
        return sum(bool(plan.drafts and not plan.lookup) for plan in plans)

    # Their steps with drafts cost the same, but only `fixed` is paid again in the next step.
    in_passes = replace(COSTS, fixed=0, per_pass=0.1)
    assert tries(replace(COSTS, fixed=0.3, per_pass=0)) < 0.8 * tries(in_passes)


@pytest.mark.parametrize(("prompts", "waits"), [(2, True), (15, False)])
def test_a_burst_does_not_wait_for_drafts_in_flight(prompts: int, waits: bool) -> None:
    scheduler = scheduler_with(1, 100)
    assert serve(scheduler, rate=0, steps=2)[-1].drafts
    for id in range(100, 100 + prompts):
        scheduler.add(submit(id, [id] * 10))
    assert (scheduler.plan() is None) == waits


def test_a_middling_head_is_not_put_to_rest_by_a_few_misses() -> None:
    plans = serve(scheduler_with(1, 900), rate=0.5)
    assert sum(plan.drafts == 3 and not plan.lookup for plan in plans) > 0.97 * len(plans)


@pytest.mark.parametrize(("requests", "drafts"), [(17, 3), (64, 3), (65, 0)])
def test_up_to_64_requests_get_drafts(requests: int, drafts: int) -> None:
    plans = serve(scheduler_with(requests, 100), rate=0.8, steps=10)
    assert {plan.drafts for plan in [plans[1], *plans[3:]]} == {drafts}


def test_a_dear_try_waits_for_its_result_and_a_cheap_one_does_not() -> None:
    for requests, expected in (1, [3, 3, 3]), (64, [3, 0, 3]):
        plans = serve(scheduler_with(requests, 100), rate=1, steps=4)
        assert [plan.drafts for plan in plans[1:]] == expected


@pytest.mark.parametrize(("max_tokens", "drafts"), [(2, 0), (3, 3)])
def test_no_drafts_are_made_for_an_answers_last_token(max_tokens: int, drafts: int) -> None:
    assert serve(scheduler_with(1, max_tokens), rate=1)[1].drafts == drafts


@pytest.mark.parametrize(("rows", "prompts", "drafts"), [(2, 1, 3), (2, 8, 0), (32, 8, 3)])
def test_a_few_rows_drafts_do_not_hold_up_many_prompts(
    rows: int, prompts: int, drafts: int
) -> None:
    scheduler = scheduler_with(rows, 200)
    last = serve(scheduler, rate=1, steps=20)[-1]
    scheduler.commit(Result([DRAWN] * 4 * len(last.rows), [4] * len(last.rows)))
    for id in range(100, 100 + prompts):
        scheduler.add(submit(id, [id] * 600))
    chunk, after = serve(scheduler, rate=1, steps=2)
    assert max(chunk.counts) > 1 and after.drafts == drafts


@pytest.mark.parametrize(("rate", "amid_prompts"), [(0, False), (1, True)])
def test_after_a_miss_a_first_try_waits_until_the_prompts_are_read(
    rate: float, amid_prompts: bool
) -> None:
    scheduler = scheduler_with(1, 3)
    assert any(plan.drafts for plan in serve(scheduler, rate))
    for id in range(2, 18):
        scheduler.add(submit(id, [id, id], 50))
    scheduler.add(submit(18, range(600), 50))
    plans = serve(scheduler, rate)
    last_chunk = max(at for at, plan in enumerate(plans) if max(plan.counts) > 1)
    assert any(plan.drafts for plan in plans[:last_chunk]) == amid_prompts
    assert any(plan.drafts for plan in plans[last_chunk:])


def test_one_requests_miss_does_not_keep_a_dear_source_from_the_next() -> None:
    costs = replace(COSTS, fixed=1.35)
    assert 2.5 < costs.of_step(3, [2]) < 2.7  # the prior promises 2.73 tokens
    scheduler = scheduler_with(1, 3, costs)
    assert any(plan.drafts for plan in serve(scheduler, rate=0))
    assert any(plan.drafts for plan in serve_bursts(scheduler, range(2, 3), 1, rate=1))


def test_drafts_alternate_with_a_prompts_chunks_and_wait_for_no_result() -> None:
    scheduler = scheduler_with(2, 100)
    last = serve(scheduler, rate=1, steps=4)[-1]
    scheduler.add(submit(3, range(600)))
    steps = []
    for _ in range(6):
        plan = scheduler.plan()
        assert plan
        scheduler.commit(answer(last))
        steps.append((plan.counts, plan.drafts))
        last = plan
    assert steps[:4] == [([256], 0), ([1, 1], 3)] * 2
    assert steps[4:] == [([88], 0), ([1, 1, 1], 3)]
