"""Drafts with a small model, which has a pool of its own under the same block numbers.

It draws with the request's own noise, so where two models agree on the odds they agree on the
token. Its KV is made only when drafts are wanted, so it costs a busy server nothing but memory.
"""

from functools import partial

import numpy as np
from torch import Tensor

from headrace.wire.plan import MAX_SPECULATIVE_ROWS, Plan
from headrace.worker.base.batch import Kind
from headrace.worker.base.draws import any_filters
from headrace.worker.model.seam import Launch
from headrace.worker.speculation.placing import Placer, idle_plan
from headrace.worker.step.runner import Runner

# If every draft was accepted, the last of them has no KV here yet. So a pass takes two tokens.
_WIDTH = 2
_UP_TO_DATE = np.iinfo(np.int32).max


class ModelDrafter:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.needs_positions = not runner.decoder.attention.follows_places
        runner.decoder.attention.least_shared_saving = None  # it has no graphs for that
        self._placer = Placer(runner)
        self._computed = np.zeros(runner.limits.max_running, np.int32)  # by row
        self._graphs: dict[tuple[int, bool], Launch] = {}

    def capture_graphs(self) -> None:
        runner = self.runner
        for tokens in reversed(runner.prefill_sizes):
            runner.capture_forward(Kind.PREFILL, tokens)
        runner.capture_forward(Kind.DECODE, 1)
        for rows in range(1, MAX_SPECULATIVE_ROWS + 1):
            self._placer.stage(idle_plan(runner, rows, 0), -1, _WIDTH, drawing=1)
            for filtered in (False, True):
                launch = partial(self._pass, rows, filtered)
                self._graphs[rows, filtered] = runner.device.capture(launch)

    def before_step(self, plan: Plan) -> bool:
        computed = self._computed
        computed[[join.row for join in plan.joins]] = 0
        computed[plan.rows] = (np.array(plan.starts) - 1).clip(0, computed[plan.rows])
        if not plan.drafts:
            return True
        with self.runner.device.span("draft"):
            if not self._catch_up(plan):
                return False
            for index in range(plan.drafts):
                draws = self._placer.stage(plan, index - 1, _WIDTH, drawing=1)
                self._graphs[len(plan.rows), any_filters(draws)]()
        computed[plan.rows] = _UP_TO_DATE
        return True

    def inside_graph(self, places: Tensor, table: Tensor) -> None:
        pass

    def _catch_up(self, plan: Plan) -> bool:
        """By one token budget at most, so that no step takes much longer than a full one."""
        budget = self.runner.limits.max_batch_tokens
        for row, start in zip(plan.rows, plan.starts, strict=True):
            first = int(self._computed[row])
            if count := min(budget, start - 1 - first):
                self.runner.forward_runs(Plan([], [], [], [row], [first], [count], [False]))
                self._computed[row] += count
                budget -= count
            if first + count < start - 1:
                return False
        return True

    def _pass(self, rows: int, filtered: bool) -> None:
        self._placer.settle(rows, _WIDTH, drawing=1)
        self.runner.forward(rows * _WIDTH)
        self.runner.sample_plainly(rows, filtered)
