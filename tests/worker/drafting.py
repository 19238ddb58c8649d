"""An engine with a draft head, whose every draft is recorded and then held to the reference's."""

from typing import NamedTuple

import torch

from headrace.wire.drafts import DraftCosts
from headrace.wire.plan import Sampling
from headrace.worker.backends.plain.sampling import draw_tokens
from headrace.worker.base import draws
from headrace.worker.base.batch import POSITION
from tests import heads
from tests.worker.engine import Engine

FREE = DraftCosts(0, 0, 0, 0)  # the scheduler then drafts all that it can


class Step(NamedTuple):
    """Of one row."""

    history: list
    drafts: list
    sampling: Sampling
    logits: torch.Tensor | None  # a CUDA graph shows none


class Drafting:
    def __init__(self, folder, speculate, reference=None, **settings):
        """`reference` is a folder with the weights that the served one stands for."""
        self.engine = engine = Engine(folder, speculate=str(speculate), **settings)
        self.head = engine.runner.forward.head
        self.model = heads.load_model(reference or folder, engine.settings.device)
        if speculate == "mtp":
            self.reference = heads.MtpHead.load(reference or folder, self.model)
        else:
            self.reference = heads.DFlashHead.load(speculate, self.model)
            self.reference.block_size = 1 + self.head.spec.drafts
        self._steps, self._logits = [], []
        self._on_places, self.head.on_places = self.head.on_places, self._record
        if engine.settings.device == "cpu":
            vocabulary = self.head._vocabulary
            self._make_logits, vocabulary.logits = vocabulary.logits, self._record_logits
        self.restart()

    @property
    def load(self):
        return self.engine.scheduler.load()

    def restart(self, **capacity):
        self.engine.forget(**{"draft_costs": FREE} | capacity)

    def generate(self, *arguments, **options):
        """The answers, and each step with the reference's logits after the same earlier drafts."""
        self._steps.clear()
        answers, states, pairs = self.engine.generate(*arguments, **options), {}, []
        for step in reversed(self._steps):
            read = tuple(step.history[:-1])
            whole = next((each for each in states if each[: len(read)] == read), read)
            with torch.no_grad():
                if whole not in states:
                    states[whole] = self.reference.states(self.model, self._tensor(whole))
                pairs.append((step, self._expected(step, states[whole][:, : len(read)])))
        assert pairs, "nothing was drafted"
        return answers, pairs

    def check(self, *arguments, **options):
        """In float32, the drafts are the reference's, token for token."""
        answers, pairs = self.generate(*arguments, **options)
        for step, expected in pairs:
            torch.testing.assert_close(step.logits, expected, atol=2e-4, rtol=0)
            assert step.drafts == drawn(expected, len(step.history), step.sampling)
        return answers

    def _expected(self, step, states):
        arguments = self.model, self._tensor(step.history), states, len(step.drafts)
        if isinstance(self.reference, heads.MtpHead):
            arguments += (lambda _, position: step.drafts[position - len(step.history)],)
        return self.reference.logits(*arguments).cpu()

    def _tensor(self, tokens):
        return torch.tensor([tokens], device=self.model.device)

    def _record_logits(self, *arguments):
        self._logits.append((logits := self._make_logits(*arguments)).clone())
        return logits

    def _record(self, plan, rows, width):
        self._logits.clear()
        self._on_places(plan, rows, width)
        forward = self.engine.runner.forward
        lasts = forward.inputs.places(rows * width)[0, ::width, POSITION].tolist()
        by_pass = [each.unflatten(0, (rows, -1)) for each in self._logits]
        for run, (row, last) in enumerate(zip(plan.rows, lasts, strict=False)):
            tokens = forward.tables.tokens[row, : last + width].tolist()
            logits = torch.cat([each[run] for each in by_pass]) if by_pass else None
            sampling = forward.tables.sampling[row]
            self._steps.append(Step(tokens[: last + 1], tokens[last + 1 :], sampling, logits))


def drawn(logits, first, sampling):
    """What the model would draw from these logits, at the positions from `first` on."""
    positions, how = range(first, first + len(logits)), draws.how_to_draw(sampling)
    records = bytearray().join(draws.WHERE_TO_DRAW.pack(0, 0, each) + how for each in positions)
    records = torch.frombuffer(records, dtype=torch.int32).view(len(logits), -1)
    table, out = records.new_zeros(1, positions.stop), records.new_zeros(len(logits))
    draw_tokens(logits, records, True, table, out)
    return out.tolist()
