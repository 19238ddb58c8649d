"""Commands in the real scheduler process, with the test as its server and its worker."""

import time

from headrace.wire.commands import ClearCache, Obeyed, Outcome, Pause, Probe, Resume, Working
from headrace.wire.messages import Report
from headrace.wire.weights import FillWeights, Folder
from tests.scheduler.driving import SchedulerProcess, answer, capacity, scheduler_process, submit
from tests.scheduler.test_process import has_plan, last_words, report


def outcome(scheduler: SchedulerProcess) -> Outcome:
    while isinstance(message := scheduler.hear(), Report | Working):
        pass
    assert isinstance(message, Outcome), message
    return message


def test_a_command_waits_for_the_plans_in_flight_and_holds_back_the_next() -> None:
    with scheduler_process(capacity()) as scheduler:
        scheduler.tell(submit(1, range(9)))
        report(scheduler)
        plans = [scheduler.worker.receive(), scheduler.worker.receive()]
        scheduler.tell(command := FillWeights(Folder("new")))
        for plan in plans:
            assert not has_plan(scheduler)
            scheduler.worker.send(answer(plan))
            assert report(scheduler).events.ids == [1]
        assert scheduler.worker.receive() == command
        scheduler.worker.send(Obeyed("no such folder"))
        assert outcome(scheduler) == Outcome([Obeyed("no such folder")])
        plan = scheduler.worker.receive()
        assert (plan.joins, plan.starts) == ([], [10])  # a refusal harms nothing

        in_flight = [plan, scheduler.worker.receive()]
        scheduler.tell(Pause(), ClearCache())
        for plan in in_flight:
            scheduler.worker.send(answer(plan))
        assert [outcome(scheduler), outcome(scheduler)] == [Outcome()] * 2
        assert report(scheduler).load.kv_usage == 0
        assert not has_plan(scheduler)
        scheduler.tell(Resume())
        plan = scheduler.worker.receive()
        assert (plan.starts, plan.counts) == ([0], [13])


def test_a_command_may_take_long_but_the_worker_may_not_fall_silent() -> None:
    with scheduler_process(capacity(), step_timeout_s=0.4) as scheduler:
        scheduler.tell(Probe(), Probe())
        scheduler.worker.receive()
        for _ in range(30):
            scheduler.worker.pulse(Working())
            time.sleep(0.02)
        scheduler.worker.send(Obeyed())
        assert outcome(scheduler) == Outcome([Obeyed()])
        assert last_words(scheduler) == "the worker is stuck: it has said nothing for 0.4 s"
