"""How prompts share a step: its time, and their turns."""

from itertools import count

import pytest

from headrace.scheduler.budget import (
    ASSURED_CHUNKS,
    BURST,
    CROWD,
    HANDFUL,
    LONGEST_MS,
    SETTLING_TOKENS,
    USUAL_MS,
)
from headrace.scheduler.core import Scheduler
from headrace.scheduler.prompts import MAX_LONG_PROMPTS, MAX_PASSES
from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import AttentionCosts, CacheSpec, StepCosts
from tests.scheduler.driving import answer, capacity, submit

SIZES = (4, 8, 16, 32, 64, 128)


def timed(max_step_ms, per_key=0.0, per_pair=0.0, window=None, **changes):
    """A token takes 1 ms, and one request decodes."""
    attention = (AttentionCosts(window, per_key, per_pair, per_key),)
    costs = StepCosts(SIZES, tuple(size / 1000 for size in SIZES), 0, attention, least_chunk=3)
    sizes = {"kv_blocks": 2000, "max_batch_tokens": 128, "step_costs": costs, **changes}
    scheduler = Scheduler(capacity(**sizes), max_step_ms=max_step_ms)
    scheduler.add(submit(0, [0] * 100, max_tokens=800))
    assert run(scheduler).counts == [100], "nobody decodes yet, so time is no limit"
    return scheduler


def run(scheduler):
    plan = scheduler.plan()
    scheduler.commit(answer(plan))
    return plan


def chunks(scheduler, length):
    scheduler.add(submit(1, [1] * length, max_tokens=1))
    counts = []
    while sum(counts) < length:
        _, chunk = run(scheduler).counts
        counts.append(chunk)
    return counts


def first_token_steps(scheduler):
    steps = {}
    for step in count(1):
        if scheduler.idle:
            return steps
        steps = dict.fromkeys(scheduler.commit(answer(scheduler.plan())).ids, step) | steps


@pytest.mark.parametrize(("ms", "counts"), [(1000, [70]), (40, [31, 31, 8]), (65, [63, 7])])
def test_a_step_ends_at_the_largest_size_that_fits_its_time(ms, counts):
    assert chunks(timed(ms), 70) == counts


def test_chunks_shrink_as_the_history_grows_but_not_below_the_least_or_past_a_window():
    counts = chunks(timed(40, per_pair=2e-5), 900)[:-1]
    assert counts == sorted(counts, reverse=True) and (counts[0], counts[-1]) == (15, 3)
    assert {*chunks(timed(40, per_pair=2e-5, window=8), 900)[:-1]} == {31}


def test_the_time_stretches_where_decoding_nearly_fills_it():
    assert chunks(timed(40, per_key=3e-4), 40)[0] == 15, "the limit alone leaves room for 7"


@pytest.mark.parametrize(
    ("waiting", "rows", "group", "tokens"),
    [(CROWD, 100, 0, 32), (2 * CROWD, 100, 0, 64), (2 * CROWD, 4, 0, 32), (2 * CROWD, 100, 1, 32)],
)
def test_the_time_stretches_for_a_crowd_that_has_rows_waiting(waiting, rows, group, tokens):
    scheduler = timed(40, max_running=rows)
    for id in range(1, 1 + waiting):
        scheduler.add(submit(id, [group or id] * 200, group=group))
    assert sum(run(scheduler).counts) == tokens


def paced(decoding, prompt=1, steps=SETTLING_TOKENS, per_pair=0.0):
    """Without the flag. Eight tokens take 1 ms, and so many requests have run for so many steps."""
    sizes = tuple(range(8, 1025, 8))
    attention = (AttentionCosts(None, 0, per_pair, 0),)
    costs = StepCosts(sizes, tuple((size - 1) / 8000 for size in sizes), 0, attention, 8)
    limits = {"max_running": 64, "max_batch_tokens": 1024, "max_model_len": 5000}
    scheduler = Scheduler(capacity(9000, step_costs=costs, **limits))
    for id in range(100, 100 + decoding):
        scheduler.add(submit(id, [id] * prompt, max_tokens=800))
    for _ in range(steps):
        run(scheduler)
    return scheduler


def test_without_the_flag_the_time_follows_what_a_prompt_still_needs():
    first, *counts, _ = chunks(paced(1), 4900)
    assert counts == sorted(counts, reverse=True)
    assert (first, counts[0], counts[-1]) == (8 * USUAL_MS - 1, 8 * LONGEST_MS - 1, first)


@pytest.mark.parametrize(
    ("decoding", "arriving", "is_burst"),
    [(1, BURST, False), (1, BURST + 1, True), (6, 6 * BURST, False), (6, 6 * BURST + 1, True)],
)
def test_a_burst_is_read_in_whole_steps_to_its_end_and_no_further(decoding, arriving, is_burst):
    scheduler, steps = paced(decoding), []
    for id in range(2, 2 + arriving):
        scheduler.add(submit(id, [id] * 400, max_tokens=800))
    while max(counts := run(scheduler).counts) > 1:
        steps.append(sum(counts))
    assert {*steps[:-1]} == {1024} if is_burst else max(steps) <= 8 * LONGEST_MS
    for _ in range(SETTLING_TOKENS):
        run(scheduler)
    scheduler.add(submit(1, [1] * 400))
    assert sum(run(scheduler).counts) == 8 * USUAL_MS


@pytest.mark.parametrize(
    ("decoding", "steps", "length", "is_burst"),
    [
        (HANDFUL, SETTLING_TOKENS - 1, 200, True),
        (HANDFUL, SETTLING_TOKENS, 200, False),
        (HANDFUL - 1, 1, 200, False),
        (HANDFUL, 1, HANDFUL * 100 + 1, False),
        (20, 3, 1024, True),
        (20, 3, 1025, False),
    ],
)
def test_a_late_prompt_belongs_to_the_burst_of_streams_that_have_just_begun(
    decoding, steps, length, is_burst
):
    scheduler = paced(decoding, 100, steps)
    scheduler.add(submit(1, [1] * length))
    assert sum(run(scheduler).counts) == (
        min(decoding + length, 1024) if is_burst else 8 * USUAL_MS
    )


@pytest.mark.parametrize("each_step", [3, 5, 9])
def test_a_burst_that_arrives_over_several_steps_is_never_cut(each_step):
    scheduler, ids = paced(2, 100, steps=1), count(1)
    for arriving in (HANDFUL, *[each_step] * 5):
        for _ in range(arriving):
            scheduler.add(submit(id := next(ids), [id] * 100, max_tokens=800))
        assert run(scheduler).counts.count(100) == arriving


def test_costs_that_are_far_too_high_do_not_make_a_prompt_crawl():
    assert min(chunks(paced(1, per_pair=1.0), 900)[:-1]) >= ASSURED_CHUNKS * 8


@pytest.mark.parametrize(
    ("length", "priority", "passes"),
    [(4, 0, True), (150, 0, False), (150, -1, True), (4, 1, False)],
)
def test_short_and_urgent_prompts_pass_a_long_one(length, priority, passes):
    scheduler = Scheduler(capacity(kv_blocks=200))
    scheduler.add(submit(1, [1] * 200, max_tokens=1))
    run(scheduler)
    scheduler.add(submit(2, [2] * length, max_tokens=1, priority=priority))
    steps = first_token_steps(scheduler)
    assert (steps[2] < steps[1]) == passes


def test_a_short_prompt_passes_those_that_wait_for_a_long_one():
    scheduler = Scheduler(capacity(kv_blocks=400))
    for id, prompt in enumerate([[0] * 200, [0] * 200, [1] * 200, [2] * 4]):
        scheduler.add(submit(id, prompt, max_tokens=1))
    assert first_token_steps(scheduler) == {3: 2, 0: 13, 1: 13, 2: 26}


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    scheduler = Scheduler(capacity(kv_blocks=400))
    scheduler.add(submit(1, [1] * 300, max_tokens=1))
    first_token_steps(scheduler)
    scheduler.add(submit(2, [2] * 200, max_tokens=1))
    run(scheduler)
    scheduler.add(submit(3, [1] * 305, max_tokens=1))
    assert first_token_steps(scheduler)[3] == 1


@pytest.mark.parametrize("priority", [0, -1])
def test_long_prompts_finish_under_an_endless_stream_of_short_ones(priority):
    scheduler, ids, ended = Scheduler(capacity(kv_blocks=400, max_running=8)), count(3), set()
    for id in range(3):
        scheduler.add(submit(id, [id] * 160, max_tokens=1))
    for _ in range(3 * 10 * (1 + MAX_PASSES) + 10):
        while scheduler.load().waiting < 10:
            scheduler.add(submit(id := next(ids), [id] * 4, max_tokens=1, priority=priority))
        ended |= scheduler.commit(answer(scheduler.plan())).ended.keys()
    assert {0, 1, 2} <= ended and len(ended) > 100


def test_few_long_prompts_are_open_and_a_short_one_still_joins():
    scheduler = Scheduler(capacity(kv_blocks=2000, max_running=16))
    for id in range(10):
        scheduler.add(submit(id, [id] * 400, max_tokens=1, priority=-id))
        run(scheduler)
    assert scheduler.load().running == MAX_LONG_PROMPTS
    scheduler.add(submit(10, [10] * 4, max_tokens=1, priority=-5))
    assert first_token_steps(scheduler)[10] <= 2


@pytest.mark.parametrize("states", [None, CacheSpec(None, 20)])
def test_an_urgent_prompt_waits_for_the_prefix_that_an_open_one_is_computing(states):
    scheduler = Scheduler(capacity(kv_blocks=400, states=states, snapshot_interval=8))
    scheduler.add(submit(1, [0] * 100 + [1] * 100, max_tokens=1))
    tokens = sum(run(scheduler).counts)
    scheduler.add(submit(2, [0] * 100 + [2] * 10, max_tokens=1, priority=-1))
    while scheduler.load().running + scheduler.load().waiting == 2:
        tokens += sum(run(scheduler).counts)
    assert tokens < 150, "it passes once they part"
    while not scheduler.idle:
        tokens += sum(run(scheduler).counts)
    assert tokens == 210


def test_rows_with_drafts_in_flight_decode_beside_a_new_prompt():
    """These drafts are worth little more than they cost, so not a step of their own."""
    scheduler = Scheduler(capacity(draft_costs=DraftCosts(2, 0, 0, 0)))
    scheduler.add(submit(1, range(3), max_tokens=50))
    run(scheduler)
    drafting = scheduler.plan()
    scheduler.add(submit(2, range(10, 15)))
    assert drafting.drafts and scheduler.plan() is None
    scheduler.commit(answer(drafting))
    assert scheduler.plan().counts == [1, 5]
