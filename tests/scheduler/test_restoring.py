"""A history of 300 blocks comes back from the host, while other requests may be decoding."""

import pytest

from headrace.scheduler.core import Scheduler
from tests.scheduler.driving import answer, capacity, submit

HISTORY = [1] * 1201


class Engine:
    def __init__(self, others, kv_blocks=400):
        sizes = {"max_model_len": 2000, "max_batch_tokens": 2000, "max_running": 30}
        self.scheduler = Scheduler(capacity(**sizes, kv_blocks=kv_blocks, host_blocks=2000))
        self.kv_blocks, self.groups, self.plans = kv_blocks, 0, []
        self.start(submit(0, HISTORY, 1))
        self.start(submit(1, [2] * (4 * kv_blocks - 1), 1))
        for id in range(10, 10 + others):
            self.start(submit(id, [id], 200))
        self.plans.clear()

    @property
    def held_blocks(self):
        return round(self.scheduler.load().kv_usage * self.kv_blocks)

    def step(self):
        plan = self.scheduler.plan()
        result = answer(plan)
        result.transfers_done = self.groups
        self.plans.append(plan)
        self.groups += bool(plan.transfers)
        return self.scheduler.commit(result)

    def start(self, request):
        """Returns its cached tokens."""
        self.scheduler.add(request)
        while request.id not in (started := self.step().started):
            pass
        return started[request.id]


@pytest.mark.parametrize(("others", "pieces"), [(0, [300]), (8, [128, 128, 44])])
def test_it_comes_in_pieces_only_beside_others(others, pieces):
    engine = Engine(others)
    assert engine.start(submit(2, HISTORY)) == 1200
    restored = [sum(not copy.to_host for copy in plan.transfers) for plan in engine.plans]
    assert [count for count in restored if count] == pieces


def test_the_others_do_not_wait_for_it_when_they_need_blocks():
    engine = Engine(others=8)
    earlier_groups = engine.groups
    engine.start(submit(2, HISTORY))
    assert all(
        plan.appends and plan.after_transfers <= earlier_groups for plan in engine.plans[:-1]
    )


def test_it_keeps_its_place_while_the_others_grow():
    # Of 18 spare blocks the others take 3 a step. A newcomer would have to leave them 12.
    engine = Engine(others=12, kv_blocks=24 + 301 + 18)
    assert engine.held_blocks == 24
    assert engine.start(submit(2, HISTORY)) == 1200
    assert len(engine.plans) == 5


@pytest.mark.parametrize("overtaken", [False, True])
def test_it_lets_go_of_its_blocks_when_it_is_aborted_or_overtaken(overtaken):
    engine = Engine(others=1)
    engine.scheduler.add(submit(2, HISTORY))
    engine.step()
    assert engine.held_blocks == 1 + 128
    if overtaken:
        engine.scheduler.add(submit(3, [3], priority=-1))
    else:
        engine.scheduler.abort(2)
    assert engine.held_blocks == 1
