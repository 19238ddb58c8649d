"""The shared-memory channel between the scheduler and the worker."""

import os
import select
from collections.abc import Iterator

import pytest
from msgspec import inspect

from headrace.wire.channel import Channel, create_channel
from headrace.wire.plan import (
    MAX_JOIN_TOKENS,
    MAX_STOP_IDS,
    Append,
    CacheSpec,
    Capacity,
    Fatal,
    Join,
    Logprobs,
    Plan,
    Result,
    Sampling,
    Scored,
    WorkerMessage,
)
from headrace.wire.settings import EngineSettings

Ends = tuple[Channel[Plan, WorkerMessage], Channel[WorkerMessage, Plan]]


@pytest.fixture
def ends() -> Iterator[Ends]:
    left, right = create_channel()
    ends: Ends = Channel(left, WorkerMessage), Channel(right, Plan)
    yield ends
    for end in ends:
        end.close()


def plan_of(*joins: Join) -> Plan:
    return Plan(list(joins), [Append(0, 1, [9])], [0, 1], [0, 16], [3, 1], [False, True])


def highest(setting: str) -> int:
    fields = inspect.type_info(EngineSettings).fields
    kinds = next(field.type for field in fields if field.name == setting).types
    return next(kind.le for kind in kinds if isinstance(kind, inspect.IntType))


def test_each_message_of_the_worker_arrives_as_its_own_type(ends: Ends) -> None:
    scheduler, worker = ends
    result = Result(
        [5],
        [1],
        {3: Logprobs(-0.5, [5, 6], [-0.5, -1.5])},
        {2: [Scored(-1.0, 4, -0.5)]},
        0.004,
        1 << 40,
    )
    for message in (Capacity(100, 64, 4, 16, 8, (CacheSpec(None, 10),)), result, Fatal("why")):
        worker.send(message)
        assert scheduler.receive() == message


def test_two_plans_in_flight_never_overwrite_each_other_or_what_was_read(ends: Ends) -> None:
    scheduler, worker = ends
    sampling = Sampling(seed=2**64 - 1, stop_ids=(1, 2), logprobs=0)
    plans = [plan_of(Join(n, bytes([n]) * 4 * (9 - n), 1, sampling, [[n]])) for n in range(7)]
    scheduler.send(plans[0])
    received = []
    for plan in plans[1:]:
        scheduler.send(plan)
        received.append(worker.receive())
    assert [*received, worker.receive()] == plans


def test_the_largest_plan_that_the_settings_allow_fits(ends: Ends) -> None:
    scheduler, worker = ends
    sampling = Sampling(stop_ids=(2**31 - 1,) * MAX_STOP_IDS)

    def join(tokens: int) -> Join:
        tables = [[highest("kv_blocks")] * (tokens // 8)] * 3
        return Join(0, bytes(4 * tokens), tokens, sampling, tables)

    rows = highest("max_running")
    plan = plan_of(*[join(MAX_JOIN_TOKENS // rows)] * rows, join(highest("max_model_len")))
    scheduler.send(plan)
    assert worker.receive() == plan


def test_an_end_is_readable_only_while_a_message_waits(ends: Ends) -> None:
    scheduler, worker = ends
    scheduler.send(plan_of())
    assert select.select(ends, [], [], 0)[0] == [worker]
    worker.receive()
    assert select.select(ends, [], [], 0)[0] == []


def test_a_closed_peer_is_end_of_file_after_its_last_message(ends: Ends) -> None:
    scheduler, worker = ends
    worker.send(Fatal("why"))
    worker.close()
    assert scheduler.receive() == Fatal("why")
    with pytest.raises(EOFError):
        scheduler.receive()
    with pytest.raises(EOFError):
        scheduler.send(plan_of())


def test_the_memory_has_no_name_that_could_outlive_the_processes() -> None:
    left, right = create_channel()
    links = [os.fstat(box).st_nlink for box in (left.outbox_fd, left.inbox_fd)]
    for descriptor in (*left, *right):
        os.close(descriptor)
    assert links == [0, 0]
