"""Tells standard error how a run goes: as a bar on a terminal, and else as a line now and then."""

import math
import sys
import time

from tqdm import tqdm

from headrace.batch.lines import Result
from headrace.client.errors import HeadraceError

_LINE_S = 10.0
_SHOWN_ERRORS = 5
_QUIET_OUTAGE_S = 2.0  # a shorter one may be that of one replica among several


class Progress:
    def __init__(self, total: int, done: int, failed: int) -> None:
        self._total, self._done, self._failed = total, done, failed
        self._prompt_tokens = self._output_tokens = self._shown_errors = 0
        self._outage_due = 0.0  # when to tell of one
        self._began = self._told = time.monotonic()
        if done:
            _say(f"{done} of {total} lines have their results already")
        if failed:
            _say(f"{failed} of those are errors; to try one again, remove it from OUT")
        self._bar = tqdm(total=total, initial=done, unit="line", leave=False, disable=None)
        self.close = self._bar.close

    def add(self, result: Result) -> None:
        self._done += 1
        if usage := result.usage:
            self._prompt_tokens += usage.prompt_tokens
            self._output_tokens += usage.output_tokens
        self._bar.update()
        if result.error is not None:
            self._failed += 1
            self._shown_errors += 1
            if self._shown_errors <= _SHOWN_ERRORS:
                _say(f"line {result.line.number}: {result.error}")

    def tick(self, outage: HeadraceError | None) -> None:
        now = time.monotonic()
        if outage is None:
            self._outage_due = now + _QUIET_OUTAGE_S
        elif now >= self._outage_due:
            self._outage_due = math.inf
            _say(f"waiting for the server: {outage.details}")
        if now - self._told < (_LINE_S if self._bar.disable else 1):
            return
        self._told = now
        if self._bar.disable:
            _say(self.summary())
        else:
            self._bar.set_postfix_str(self._figures())

    def summary(self) -> str:
        elapsed = tqdm.format_interval(time.monotonic() - self._began)
        return f"{self._done} of {self._total} lines after {elapsed}, {self._figures()}"

    def _figures(self) -> str:
        kind = "prompt" if self._prompt_tokens and not self._output_tokens else "output"
        rate = (self._output_tokens or self._prompt_tokens) / (time.monotonic() - self._began)
        return f"{self._failed} failed, {rate:.0f} {kind} tokens/s"


def _say(text: str) -> None:
    """The text may quote a line of IN, which must not steer the terminal."""
    tqdm.write("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), sys.stderr)
