"""Drafts with a small model, which has a pool of its own under the first cache's block numbers.

It draws with the request's own noise, so where two models agree on the odds they agree on the
token. Its KV is made only when drafts are wanted, so otherwise it costs nothing but memory.
"""

import numpy as np

from headrace.wire.plan import Plan
from headrace.worker.base.batch import Kind
from headrace.worker.base.draws import FILTERS
from headrace.worker.speculation.drafter import Drafter
from headrace.worker.speculation.placing import Placer
from headrace.worker.step.forward import Forward
from headrace.worker.step.sampler import Sampler

# If every draft was accepted, the last of them has no KV here yet. So a pass takes two tokens.
_WIDTH = 2
_UP_TO_DATE = np.iinfo(np.int32).max


class ModelDrafter(Drafter):
    keeps_kv = True

    def __init__(self, forward: Forward, sampler: Sampler) -> None:
        self.forward = forward
        self.needs_positions = not forward.decoder.mixers.follow_places
        self._sampler, self._placer = sampler, Placer(forward)
        self._computed = np.zeros(forward.limits.max_running, np.int32)  # by row
        weights = forward.decoder.weights
        self.pass_bytes, self.pass_layers = weights.step_bytes(), len(weights.layers)
        self.key_bytes = forward.pools.bytes_read(np.array([1]))

    def capture_all(self) -> None:
        for tokens in reversed(self.forward.graphs.prefill_sizes):
            self.forward.capture(Kind.PREFILL, tokens)
        self.forward.capture(Kind.DECODE, 1)
        for rows in reversed(self.forward.limits.drafts.rows):
            self._placer.stage_padding(rows, -1, _WIDTH, drawing=1)
            for extras in (0, FILTERS):
                self.forward.graphs.capture(self._pass, rows, extras)

    def before_step(self, plan: Plan) -> bool:
        computed = self._computed
        computed[[join.row for join in plan.joins]] = 0
        computed[plan.rows] = (np.array(plan.starts) - 1).clip(0, computed[plan.rows])
        if not plan.drafts:
            return True
        with self.forward.device.span("draft"):
            if not self._catch_up(plan):
                return False
            extras = self.forward.tables.extras(plan.rows) & FILTERS
            for index in range(plan.drafts):
                rows = self._placer.stage(plan, index - 1, _WIDTH, drawing=1)
                self.forward.graphs.run(self._pass, rows, extras)
        computed[plan.rows] = _UP_TO_DATE
        return True

    def _catch_up(self, plan: Plan) -> bool:
        """Computes missing KV, at most one token budget of it, so that no step gets much longer."""
        budget = self.forward.limits.max_batch_tokens
        for row, start in zip(plan.rows, plan.starts, strict=True):
            first = int(self._computed[row])
            if count := min(budget, start - 1 - first):
                chunk = Plan(rows=[row], starts=[first], counts=[count], samples=[False])
                self.forward.run(chunk, shares_prefixes=False)  # it has no graphs that share
                self._computed[row] += count
                budget -= count
            if first + count < start - 1:
                return False
        return True

    def _pass(self, rows: int, extras: int) -> None:
        self._placer.settle(rows, _WIDTH, drawing=1)
        self.forward.launch(rows * _WIDTH)
        self._sampler.launch(rows, extras)
