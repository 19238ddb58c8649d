"""How many blocks windows free, and which prefixes stay in a small cache. Shaped like gpt-oss."""

import pytest

from headrace.scheduler.core import Scheduler
from headrace.wire.plan import CacheSpec
from tests.scheduler.driving import DRAWN, answer, capacity, submit

SYSTEM = [*range(1000)]
LONG = [[token] * 9000 for token in range(2000, 2003)]  # each passes the window's cache twice


class Engine:
    def __init__(self, *caches):
        sizes = {"max_model_len": 1 << 17, "max_batch_tokens": 8192, "block_size": 16}
        caches = caches or (CacheSpec(None, 4000), CacheSpec(128, 256))
        self.scheduler, self.requests = Scheduler(capacity(**sizes, caches=caches)), 0
        self.plans, self.held = [], []  # after each step; the blocks are by cache

    def run(self, prompt, max_tokens=1):
        """Returns its cached tokens."""
        self.requests += 1
        self.scheduler.add(submit(self.requests, prompt, max_tokens))
        started, pools = {}, [cache.pool for cache in self.scheduler._kv._caches]
        while plan := self.scheduler.plan():
            self.plans.append(plan)
            self.held.append([pool.size - pool.free for pool in pools])
            started |= self.scheduler.commit(answer(plan)).started
        assert self.scheduler.idle
        return started[self.requests]

    def flush(self):
        for prompt in LONG:
            self.run([self.requests, *prompt])


def test_a_long_request_holds_half_the_kv_if_half_the_layers_have_a_window():
    mixed, whole = Engine(), Engine(CacheSpec(None, 4000))
    for engine in (mixed, whole):
        engine.run([1] * 32_700, max_tokens=69)
    assert whole.held[-1] == [2048]  # in each of 24 layers
    assert mixed.held[-1] == [2048, 9]  # in 12 layers each
    assert max(window for _, window in mixed.held) == 9


def test_a_chunk_takes_at_most_a_quarter_of_a_windows_cache():
    engine = Engine()
    engine.run([1] * 3000)
    assert [plan.counts for plan in engine.plans] == [[1024], [1040], [936]]


def test_the_same_prompt_and_the_next_turn_hit_after_long_prompts():
    engine = Engine()
    engine.run(SYSTEM, max_tokens=601)
    engine.flush()
    assert engine.run([*SYSTEM, *[DRAWN] * 601, 7]) == 1600
    assert engine.run(SYSTEM) == 992
    # A template that drops the reasoning, and the marker before it.
    assert engine.run([*SYSTEM[:-12], *[5] * 50]) == 976


def test_a_system_prompt_hits_at_once_and_then_outlasts_long_prompts():
    engine = Engine()
    assert [engine.run(SYSTEM + [user] * 500) for user in (1, 2)] == [0, 992]
    engine.flush()
    assert engine.run(SYSTEM + [3] * 500) == 992


def test_a_system_prompt_whose_window_was_lost_is_computed_once_more_and_then_kept():
    engine, hits = Engine(), []
    for user in range(3):
        hits.append(engine.run(SYSTEM + [user] * 500))
        engine.flush()
    assert hits == [0, 0, 992]


def test_what_a_window_passes_on_the_way_is_not_saved_to_the_host():
    engine = Engine(CacheSpec(None, 4000, 10), CacheSpec(128, 256, 1000))
    engine.flush()
    assert not any(plan.transfers for plan in engine.plans)


@pytest.mark.parametrize(("blocks", "longest"), [(8, 129), (9, 1000)])
def test_a_cache_that_holds_one_window_limits_no_length(blocks, longest):
    caches = (CacheSpec(128, blocks),)
    assert capacity(block_size=16, caches=caches).max_sequence_len == longest
    assert Engine(*caches).run([1] * (longest - 1)) == 0


def test_usage_is_that_of_the_fullest_cache():
    scheduler = Scheduler(capacity(caches=(CacheSpec(None, 100), CacheSpec(9, 4))))
    scheduler.add(submit(1, range(8)))
    scheduler.plan()
    assert scheduler.load().kv_usage == 2 / 4
