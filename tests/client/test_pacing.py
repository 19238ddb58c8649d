"""The pacer against simulated replicas, which are polled at random as behind a balancer."""

import random
from collections import deque

import pytest

from headrace.client.pacing import Pacer
from headrace.v1 import inference_pb2 as pb


class Replica:
    def __init__(self, name, max_running=64, max_waiting=1024, pool=10_000):
        self.name, self.max_running, self.max_waiting = name, max_running, max_waiting
        self.pool = pool  # how many samples the KV pool holds
        self.queue, self.ends = deque(), []
        self.longest_wait_s = self.most_held = 0

    @property
    def held(self):
        return len(self.queue) + len(self.ends)

    def step(self, now, duration_s):
        """Returns how many samples have ended."""
        self.most_held = max(self.most_held, before := self.held)
        self.ends = [end for end in self.ends if end > now]
        while self.queue and len(self.ends) < min(self.max_running, self.pool):
            self.longest_wait_s = max(self.longest_wait_s, now - self.queue.popleft())
            self.ends.append(now + duration_s())
        return before - self.held

    def load(self):
        return pb.GetLoadResponse(
            running=len(self.ends),
            waiting=len(self.queue),
            kv_cache_usage=len(self.ends) / self.pool,
            max_running=self.max_running,
            max_waiting=self.max_waiting,
            replica_id=self.name,
        )


def simulate(replicas, answer_s, n=1):
    """The share of the rows that were busy, after the first ten seconds."""
    draw, pacer, busy = random.Random(0), Pacer(), []
    for tick in range(500 + round(125 * max(answer_s, 1))):
        now = tick / 50
        for replica in replicas:
            if ended := replica.step(now, lambda: answer_s * draw.uniform(0.5, 1.5)):
                pacer.finished(ended, now)
        if tick % 5 == 0:
            pacer.observe(draw.choice(replicas).load(), sum(each.held for each in replicas), now)
        while pacer.allows(sum(each.held for each in replicas), n):
            min(replicas, key=lambda each: each.held).queue.extend([now] * n)
        busy.append(sum(len(each.ends) for each in replicas))
    rows = sum(min(each.max_running, each.pool) for each in replicas)
    return sum(busy[500:]) / len(busy[500:]) / rows


@pytest.mark.parametrize("answer_s", [0.2, 20])
@pytest.mark.parametrize("count, n, max_waiting", [(1, 1, 1024), (1, 8, 16), (6, 1, 32), (1, 1, 0)])
def test_each_replica_is_full_and_its_queue_short(answer_s, count, n, max_waiting):
    replicas = [Replica(str(index), max_waiting=max_waiting) for index in range(count)]
    assert simulate(replicas, answer_s, n) > (0.97 if max_waiting else 0.85)
    for replica in replicas:
        assert replica.most_held <= 64 + max_waiting
        assert replica.longest_wait_s < 15


def test_a_small_pool_gets_no_queue_as_long_as_the_batch():
    replica = Replica("", max_running=256, pool=40)
    assert simulate([replica], answer_s=20) > 0.97
    assert replica.most_held < 60 and replica.longest_wait_s < 15


def most_open(pacer):
    return next(open for open in range(10_000) if not pacer.allows(open))


def test_it_gives_way_to_other_callers_but_never_stops():
    pacer = Pacer()
    assert most_open(pacer) == 0
    pacer.observe(pb.GetLoadResponse(running=12, max_running=16, max_waiting=100), 0, 0)
    assert most_open(pacer) == 4 + 2
    pacer.observe(pb.GetLoadResponse(running=16, waiting=50, max_running=16, max_waiting=100), 6, 0)
    assert most_open(pacer) == 1


def test_a_replica_that_drains_or_has_gone_no_longer_counts():
    pacer = Pacer()

    def see(name, **more):
        pacer.observe(pb.GetLoadResponse(max_running=8, replica_id=name, **more), 0, 0)
        return most_open(pacer)

    assert [see("a"), see("b"), see("c"), see("b", draining=True)] == [8, 16, 24, 16]
    assert [see("a") for _ in range(100)][-1] == 8
