"""What scheduling and the channel cost: `python -m tests.bench.scheduler_cost`.

Drives the real scheduler process with a worker that takes no time. One plan is in flight at a
time, so a step's wall time is the whole round trip with nothing hidden by overlap: committing,
planning, both directions of the channel on both sides, and the report to the server.
"""

import os
import random
import statistics
import time

from headrace.wire.messages import Report, Submit
from tests.scheduler.driving import answer, capacity, scheduler_process, submit

RUNNING = 256
TARGET_US = 300
GPU = capacity(
    vocab_size=150_000,
    max_model_len=32_768,
    max_running=RUNNING,
    max_batch_tokens=8192,
    block_size=16,
    kv_blocks=28_000,
)
ROUNDS = 8


def prompt(length: int) -> list[int]:
    return random.choices(range(GPU.vocab_size), k=length)


def decode_steps() -> tuple[list[float], list[float]]:
    """Round trips and the scheduler's own time, for the steps in which every row decodes."""
    round_trips_s, scheduler_s = [], []
    with scheduler_process(GPU, pipeline_depth=1) as scheduler:
        for first_id in range(0, ROUNDS * RUNNING, RUNNING):
            scheduler.tell(*(submit(first_id + n, prompt(1024), 256) for n in range(RUNNING)))
            plan, ended = scheduler.worker.receive(), 0
            while ended < RUNNING:
                full = len(plan.rows) == RUNNING == sum(plan.counts)
                result = answer(plan)
                began = time.perf_counter()
                scheduler.worker.send(result)
                if full:
                    plan = scheduler.worker.receive()
                    round_trips_s.append(time.perf_counter() - began)
                while isinstance(report := scheduler.hear(), Report) and not report.step:
                    pass
                assert isinstance(report, Report) and report.step
                ended += len(report.events.ended)
                if full:
                    scheduler_s.append(report.step.scheduler_s)
                elif ended < RUNNING:
                    plan = scheduler.worker.receive()
    return round_trips_s, scheduler_s


def first_plan_s(requests: list[Submit]) -> float:
    """From the server's write to the worker's having the plan, on an idle engine."""
    with scheduler_process(GPU) as scheduler:
        began = time.perf_counter()
        scheduler.tell(*requests)
        scheduler.worker.receive()
        return time.perf_counter() - began


def show(name: str, samples_s: list[float]) -> None:
    median_us = statistics.median(samples_s) * 1e6
    high_us = statistics.quantiles(samples_s, n=10)[-1] * 1e6
    print(f"{name:52}{median_us:8.0f}{high_us:8.0f}{len(samples_s):9}")


def show_steps(placement: str) -> None:
    round_trips_s, scheduler_s = decode_steps()
    show(f"step, {placement}: round trip", round_trips_s)
    show(f"step, {placement}: inside the scheduler", scheduler_s)


def main() -> None:
    print(f"Target: {TARGET_US} microseconds a step at {RUNNING} running requests.")
    print(f"{'microseconds':52}{'p50':>8}{'p90':>8}{'samples':>9}")
    for length in (512, 8192):
        samples_s = [first_plan_s([submit(0, prompt(length))]) for _ in range(15)]
        show(f"first plan of a {length}-token prompt", samples_s)
    prefix = prompt(4096)
    agents = [submit(n, prefix + prompt(128)) for n in range(8)]
    samples_s = [first_plan_s(agents) for _ in range(15)]
    show("first plan of 8 prompts that share 4096 tokens", samples_s)
    show_steps("any core")
    # The same work without waking an idle core, which is dear in a virtual machine.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    show_steps("one core")


if __name__ == "__main__":
    main()
