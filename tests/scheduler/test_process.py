"""The real scheduler process, with the test as its server and its worker."""

import select
import signal
import time
from pathlib import Path

import pytest

from headrace.wire.messages import Abort, Ending, Load, Report
from headrace.wire.plan import Fatal, Result, Vocabulary, VocabularyLoaded
from tests.scheduler.driving import (
    DRAWN,
    SchedulerProcess,
    answer,
    capacity,
    scheduler_process,
    submit,
)


def report(scheduler: SchedulerProcess) -> Report:
    message = scheduler.hear()
    assert isinstance(message, Report), message
    return message


def last_words(scheduler: SchedulerProcess) -> str:
    while not isinstance(message := scheduler.hear(), Fatal):
        pass
    assert scheduler.process.wait() == 1
    return message.reason


def has_plan(scheduler: SchedulerProcess) -> bool:
    return bool(select.select([scheduler.worker], [], [], 0)[0])


def test_a_request_is_reported_from_its_start_to_its_end() -> None:
    with scheduler_process(capacity()) as scheduler:
        scheduler.tell(submit(7, range(5), max_tokens=2))
        start = report(scheduler)  # before any result, so that the queue timeout stops in time
        assert (start.events.started, start.load.running, start.step) == ({7: 0}, 1, None)
        for token in (11, 12):
            scheduler.worker.receive()
            scheduler.worker.send(Result([token], [1], step_s=0.25, bytes_read=1000))
        first, last = report(scheduler), report(scheduler)
        assert (first.events.tokens, first.events.ended) == ([11], {})
        assert (last.events.tokens, last.events.ended) == ([12], {7: Ending.LENGTH})
        assert (step := first.step) and step.scheduler_s > 0
        assert (step.requests, step.tokens, step.step_s, step.bytes_read) == (1, 5, 0.25, 1000)
        assert last.load == Load(cache_queried_tokens=5)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_worker_is_kept_exactly_as_far_ahead_as_asked(depth: int) -> None:
    with scheduler_process(capacity(), pipeline_depth=depth) as scheduler:
        scheduler.tell(submit(1, range(5)))
        report(scheduler)  # plans are sent before the report of the same turn
        plans = [scheduler.worker.receive() for _ in range(depth)]
        assert not has_plan(scheduler)
        scheduler.worker.send(answer(plans[0]))
        report(scheduler)
        assert scheduler.worker.receive().starts == [4 + depth]
        assert not has_plan(scheduler)


def test_all_that_the_server_has_sent_is_read_before_planning() -> None:
    large = capacity(max_model_len=30_000, kv_blocks=10_000)
    with scheduler_process(large) as scheduler:
        scheduler.process.send_signal(signal.SIGSTOP)
        # The abort lies more than one read behind its request.
        scheduler.tell(submit(1, [1] * 20_000), Abort(1), submit(2, range(3)), submit(3, range(4)))
        scheduler.process.send_signal(signal.SIGCONT)
        assert scheduler.worker.receive().counts == [3, 4]


def test_the_server_hears_when_the_worker_has_read_a_large_vocabulary() -> None:
    with scheduler_process(capacity()) as scheduler:
        scheduler.tell(vocabulary := Vocabulary("x" * (40 << 20), (1, 2)))
        assert scheduler.worker.receive() == vocabulary
        assert not select.select([scheduler.server], [], [], 0.05)[0]
        scheduler.worker.send(VocabularyLoaded())
        assert scheduler.hear() == VocabularyLoaded()


def test_an_abort_is_reported_in_the_load_without_a_step() -> None:
    with scheduler_process(capacity()) as scheduler:
        scheduler.tell(submit(1, range(5)))
        assert report(scheduler).load.kv_usage == 2 / 100
        scheduler.tell(Abort(1))
        assert report(scheduler).load == Load(cache_queried_tokens=5)


def test_a_server_that_does_not_read_holds_up_no_step_and_loses_no_token() -> None:
    steps = 10_000  # several times what the socket holds
    with scheduler_process(capacity(max_model_len=20_000, kv_blocks=5000)) as scheduler:
        scheduler.tell(submit(1, [1], max_tokens=steps))
        for _ in range(steps):
            scheduler.worker.send(answer(scheduler.worker.receive()))
        assert report(scheduler).events.started == {1: 0}
        assert [report(scheduler).events.tokens for _ in range(steps)] == [[DRAWN]] * steps


def test_an_idle_scheduler_never_wakes() -> None:
    with scheduler_process(capacity(), step_timeout_s=0.01) as scheduler:
        status = Path(f"/proc/{scheduler.process.pid}/status")

        def activity() -> list[str]:
            lines = status.read_text().splitlines()
            return [line for line in lines if "ctxt_switches" in line or line.startswith("State")]

        while "sleeping" not in (before := activity())[0]:
            time.sleep(0.01)
        time.sleep(0.3)
        assert activity() == before


def test_a_stuck_worker_is_fatal_however_busy_the_server_is() -> None:
    with scheduler_process(capacity(), step_timeout_s=0.1) as scheduler:
        scheduler.tell(submit(1, range(5)))
        with pytest.raises(ConnectionError):
            while True:
                scheduler.tell(Abort(2))
        assert last_words(scheduler) == "the worker is stuck: a step has taken more than 0.1 s"


def test_a_stuck_worker_is_fatal_when_the_server_is_silent() -> None:
    with scheduler_process(capacity(), step_timeout_s=0.1) as scheduler:
        scheduler.tell(submit(1, range(5)))
        assert "stuck" in last_words(scheduler)


@pytest.mark.parametrize("warm", [False, True])
def test_a_dead_worker_is_fatal(warm: bool) -> None:
    with scheduler_process(capacity() if warm else None) as scheduler:
        scheduler.worker.close()
        assert last_words(scheduler) == "the worker ended unexpectedly"


def test_a_worker_that_cannot_start_has_its_reason_passed_on() -> None:
    with scheduler_process(None) as scheduler:
        scheduler.worker.send(Fatal("no such checkpoint"))
        scheduler.worker.close()
        assert last_words(scheduler) == "no such checkpoint"


@pytest.mark.parametrize("plan_to_send", [False, True])
def test_the_reason_survives_a_worker_that_exits_with_a_plan_unread(plan_to_send: bool) -> None:
    with scheduler_process(capacity()) as scheduler:
        scheduler.tell(submit(1, range(5), max_tokens=1))
        report(scheduler)
        scheduler.process.send_signal(signal.SIGSTOP)
        scheduler.worker.send(Fatal("out of memory"))
        scheduler.worker.close()
        if plan_to_send:
            scheduler.tell(submit(2, range(5)))
        scheduler.process.send_signal(signal.SIGCONT)
        assert last_words(scheduler) == "out of memory"


def test_a_bug_is_fatal_and_named() -> None:
    with scheduler_process(capacity()) as scheduler:
        scheduler.tell(submit(1, []))
        assert last_words(scheduler).startswith("the scheduler failed: AssertionError")


@pytest.mark.parametrize("warm", [False, True])
def test_closing_the_servers_socket_ends_the_scheduler_and_tells_the_worker(warm: bool) -> None:
    with scheduler_process(capacity() if warm else None) as scheduler:
        scheduler.server.close()
        assert scheduler.process.wait() == 0
        with pytest.raises(EOFError):
            scheduler.worker.receive()


@pytest.mark.parametrize("group_signal", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_is_left_to_the_server(group_signal: signal.Signals) -> None:
    with scheduler_process(capacity()) as scheduler:
        scheduler.process.send_signal(group_signal)
        scheduler.tell(submit(1, range(5)))
        assert report(scheduler).events.started == {1: 0}
