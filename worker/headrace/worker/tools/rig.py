"""A warm runner with random KV, whose kernels can be swapped between timings."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from headrace.wire.arithmetic import ceil_div
from headrace.wire.errors import StartupError
from headrace.wire.plan import (
    RESERVED_BLOCK,
    CacheSpec,
    Join,
    Plan,
    Result,
    Sampling,
    blocks_behind,
)
from headrace.wire.settings import EngineSettings
from headrace.worker.backends.cuda.assembly import Assembly
from headrace.worker.backends.cuda.device import CudaDevice
from headrace.worker.base.batch import Kind
from headrace.worker.model.decoder import Decoder
from headrace.worker.model.seam import Mixers, Ops
from headrace.worker.start.choices import uses_graphs
from headrace.worker.start.startup import start

# The GPU is ahead of the host only from about here on.
_UNTIMED_STEPS = 3


@dataclass(frozen=True)
class Step:
    """Each of so many rows computes the last `new_tokens` of its `context` tokens."""

    rows: int
    context: int
    new_tokens: int = 1
    shared: int = 0  # tokens that all rows have in common
    sampling: Sampling = Sampling()  # noqa: RUF009  # it is frozen


class Rig:
    def __init__(self, folder: Path, settings: EngineSettings) -> None:
        self._captures = uses_graphs(settings)
        self.runner, self._capacity = start(folder, replace(settings, device="cuda"))
        self.forward = forward = self.runner.forward
        self.spec = forward.decoder.spec
        assert isinstance(forward.device, CudaDevice)
        self.assembly = Assembly(
            self.spec, forward.limits, forward.device, forward.hidden.dtype, settings.kernels
        )
        forward.pools.fill_with_noise()
        forward.tables.tokens.random_(self.spec.vocab_size)

    def use(self, ops: Ops, mixers: Mixers, graphed_rows: int | None) -> None:
        """Only decoding so many rows has a graph afterwards."""
        forward = self.forward
        forward.device.synchronize()
        forward.graphs.clear()
        forward.decoder = Decoder(self.spec, forward.decoder.weights, ops, mixers)
        if graphed_rows:
            assert self._captures, "without graphs, these would be timed as eager launches"
            forward.capture(Kind.DECODE, graphed_rows)
            self.runner.sampler.capture(graphed_rows, [0])

    def seconds(self, step: Step, repeats: int = 15) -> float:
        # One decoding step in so many flushes the states' logs, and a plain median would miss it.
        recurrence = self.forward.decoder.mixers.recurrence
        period = max(1, recurrence.log_tokens) if recurrence and step.new_tokens == 1 else 1
        results = self.repeat(self.plan(step), _UNTIMED_STEPS + repeats + period - 1)
        times = [result.step_s for result in results[_UNTIMED_STEPS:]]
        return statistics.median(statistics.fmean(times[at : at + period]) for at in range(repeats))

    def repeat(self, plan: Plan, times: int) -> list[Result]:
        """Back to back, as when the scheduler is a step ahead."""
        pending = [self.runner.run(plan) for _ in range(times)]
        return [result() for result in pending]

    def plan(self, step: Step) -> Plan:
        """Seats the step's rows, and returns a plan that can run any number of times.

        Recurrent states then take its tokens again and again, which costs what new ones would.
        """
        capacity, random = self._capacity, np.random.default_rng(0)
        _check(step.rows, "rows", capacity.max_running)
        _check(step.context, "tokens of context", capacity.max_model_len - 1)
        _check(step.rows * step.new_tokens, "new tokens", capacity.max_batch_tokens)
        joins, tables = [], [self._block_tables(step, cache) for cache in capacity.caches]
        for row in range(step.rows):
            tokens = random.integers(self.spec.vocab_size, size=step.context, dtype=np.int32)
            blocks = [by_row[row] for by_row in tables]
            slot = 1 + row if capacity.states else RESERVED_BLOCK
            joins.append(Join(row, tokens.tobytes(), step.context, step.sampling, blocks, slot))
        self.forward.apply(Plan(joins))
        rows, start = step.rows, step.context - step.new_tokens
        starts, counts = [start] * rows, [step.new_tokens] * rows
        return Plan(rows=[*range(rows)], starts=starts, counts=counts, samples=[True] * rows)

    def _block_tables(self, step: Step, cache: CacheSpec) -> list[list[int]]:
        size, passed = self._capacity.block_size, 0
        if cache.window:
            start = step.context - step.new_tokens
            passed = max(0, start // size - blocks_behind(cache.window, size))
        shared = max(0, step.shared // size - passed)
        own = ceil_div(step.context, size) - passed - shared
        _check(shared + step.rows * own, "KV blocks", cache.blocks)
        front = [RESERVED_BLOCK] * passed + [*range(1, 1 + shared)]
        firsts = (1 + shared + row * own for row in range(step.rows))
        return [[*front, *range(first, first + own)] for first in firsts]


def _check(asked: int, what: str, most: int) -> None:
    if asked > most:
        raise StartupError(f"this step needs {asked} {what}, and at most {most} fit")
