"""The samples of one prompt share it through the cache."""

import pytest

from headrace.scheduler.core import Scheduler
from tests.scheduler.driving import answer, capacity, submit


def cached_tokens(scheduler, groups):
    """Of requests with one prompt, numbered from 1."""
    started = {}
    for id, group in enumerate(groups, 1):
        scheduler.add(submit(id, range(13), 2, group=group))
    while not scheduler.idle:
        started |= scheduler.commit(answer(scheduler.plan())).started
    return [started[id] for id in sorted(started)]


def test_without_the_prefix_cache_only_samples_of_one_request_share():
    scheduler = Scheduler(capacity(), prefix_cache=False)
    assert cached_tokens(scheduler, [1, 1, 0, 4, 4, 0]) == [0, 12, 0, 0, 12, 0]
    assert scheduler.load().cache_queried_tokens == 0


@pytest.mark.parametrize(("groups", "queried", "hit"), [([1, 1, 1], 13, 0), ([0, 2, 2], 26, 12)])
def test_a_prompt_counts_once_in_the_metrics(groups, queried, hit):
    scheduler = Scheduler(capacity())
    assert cached_tokens(scheduler, groups) == [0, 12, 12]
    load = scheduler.load()
    assert (load.cache_queried_tokens, load.cache_hit_tokens) == (queried, hit)
