"""Gets grammars' token masks to the device, between a step's forward pass and its draws.

A mask depends on the token before it, which the previous step may still be drawing. But only the
draw needs it. So the host launches the forward pass first, and waits and works while that runs.

Launching a step and filling its masks can together take longer than the step. So where rows only
decode, a second thread fills the masks. The device waits for that thread, and the launches go on.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLMatcher

from headrace.wire.arithmetic import ceil_div
from headrace.wire.plan import Failure, Join, Result, Vocabulary
from headrace.worker.base.device import Device, Mark
from headrace.worker.step.matchers import Matchers

# Waits for a step's drafts, and gives those of each row.
Drafts = Callable[[], list[list[int]]]
Failures = dict[int, Failure]  # by draw


class _Owed(NamedTuple):
    """A step whose tokens its matchers have not seen. Its rows may have changed hands since."""

    matchers: list[LLMatcher | None]
    done: Mark
    read: Callable[[], Result]


class Masks:
    def __init__(self, device: Device, draws: int, vocab_size: int) -> None:
        self._device, self._vocab_size = device, vocab_size
        # Bits beyond the tokenizer stay zero, which masks the head's padding.
        shape = draws, ceil_div(vocab_size, 32)
        self.bits = torch.zeros(shape, dtype=torch.int32, device=device.torch)
        self.of_draw = self.bits.new_full((draws,), -1)  # an index into `bits`, or -1 for none
        self._uploaded: list[int] = []  # the start of `of_draw`
        self._matchers: Matchers | None = None
        self.end_token = 0  # a grammar allows it only once it is met
        self._staged: list[LLMatcher | None] = []  # by run, for the step that is being launched
        self._owed: _Owed | None = None
        # The last masked step's rows, and by run a matcher behind all drafts that may be accepted.
        self._rows: list[int] = []
        self._furthest: dict[int, LLMatcher] = {}
        self._filler = ThreadPoolExecutor(1)
        self._filling: Future[tuple[list[int], Failures]] | None = None
        self._runs_ahead = False

    def load(self, vocabulary: Vocabulary) -> None:
        self._matchers = Matchers(vocabulary, self._device, len(self.bits))
        self.end_token = min(*vocabulary.eos_ids, self._vocab_size - 1)
        ends = self.bits.view(torch.uint8), self._matchers.masks
        size = min(each.shape[1] for each in ends)  # either may be the longer
        self._ends = cache(lambda masks: [each[:masks, :size] for each in ends])

    def begin(self, joins: list[Join], runs_ahead: bool) -> None:
        """Begins every step's launch.

        A step that runs ahead is launched while the device may be waiting for the host. It must
        have no drafts, and load no kernel: that waits for the device, with the driver locked.
        """
        self._runs_ahead = runs_ahead
        if self._filling and not runs_ahead:
            self._filling.result()
            self._filling = None
        if self._matchers:
            for join in joins:
                self._matchers.join(join)

    def stage(
        self, rows: list[int], padded_to: int, drafts: Drafts | None
    ) -> Callable[[], Failures]:
        """Uploads a mask for each draw of a constrained row. Read the failures after the step."""
        assert self._matchers, "the vocabulary comes before any grammar"
        self._rows, self._staged = rows, self._matchers.of_rows(rows)
        fill = partial(self._fill, self._matchers, self._owed, self._staged, drafts)
        self._owed = None
        if self._runs_ahead:
            self._filling = filling = self._filler.submit(fill)
            self._device.hold_until(filling)
            self._upload([run for run, each in enumerate(self._staged) if each], padded_to)
            return lambda: filling.result()[1]
        draws, failures = fill()
        self._upload(draws, padded_to)
        return lambda: failures

    def expect(self, read: Callable[[], Result]) -> Callable[[], Result]:
        """Ends every step's launch. Returns what to call in place of `read`."""
        if self._staged:
            read = cache(read)
            self._owed, self._staged = _Owed(self._staged, self._device.mark(), read), []
        return read

    def forced_tokens(self, rows: list[int]) -> list[list[int]]:
        """What each row must say, from the last token of the step that was launched before."""
        assert self._matchers
        by_row = {self._rows[run]: each for run, each in self._furthest.items()}
        forced = (self._matchers.forced(by_row[row]) if row in by_row else [] for row in rows)
        # A tokenizer may have more tokens than the model.
        return [[*takewhile(lambda token: token < self._vocab_size, each)] for each in forced]

    def _upload(self, draws: list[int], padded_to: int) -> None:
        of_draw = [-1] * padded_to
        for mask, draw in enumerate(draws):
            of_draw[draw] = mask
        if of_draw != self._uploaded:
            self._device.upload(self.of_draw, np.array(of_draw, np.int32))
            self._uploaded = of_draw
        self._device.copy(*self._ends(len(draws)))

    def _fill(
        self,
        matchers: Matchers,
        owed: _Owed | None,
        staged: list[LLMatcher | None],
        wait_for_drafts: Drafts | None,
    ) -> tuple[list[int], Failures]:
        """Returns the draw of each mask, and the draws that must fail.

        A draft that its mask forbids cannot be accepted, so the draws behind it need no mask.
        """
        if owed:
            owed.done.synchronize()  # that step's masks have also left the host by then
            matchers.advance(owed.matchers, owed.read())
        drafts = wait_for_drafts() if wait_for_drafts else []
        width = 1 + len(drafts[0]) if drafts else 1
        walking = {run: each for run, each in enumerate(staged) if each}
        self._furthest = walking.copy()
        draws: list[int] = []
        failures: dict[int, Failure] = {}
        for offset in range(width):
            first = len(draws)
            draws += [run * width + offset for run in walking]
            failures |= matchers.fill(walking.values(), first)
            if offset == width - 1:
                break
            walked, walking = walking, {}
            for mask, (run, matcher) in enumerate(walked.items(), first):
                if matchers.allows(mask, draft := drafts[run][offset]):
                    # Not every grammar can roll back, and none out of an error, so a copy goes on.
                    walking[run] = self._furthest[run] = matcher if offset else matcher.deep_copy()
                    walking[run].consume_token(draft)
            if not walking:
                break
        return draws, {draws[mask]: failure for mask, failure in failures.items()}
