"""What is recorded of a request: its metrics, and its call's log line."""

import logging
import time
from typing import Protocol

from headrace.server.refusal import Status
from headrace.server.requests.answers import Answers
from headrace.server.requests.generation import FINISH_REASONS, Generation
from headrace.server.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


class Caller(Protocol):
    """All that a request needs to know of the call that brought it."""

    id: int
    method: str
    arrived_at: float  # by `time.monotonic()`
    generates: bool  # it asks for an answer, so it counts in the metrics however early it fails
    fields: dict[str, object]  # of its log line

    def expires_within(self, seconds: float) -> bool: ...


class Ledger:
    def __init__(self, metrics: Metrics) -> None:
        self.metrics = metrics

    def record_start(self, generation: Generation, now: float) -> None:
        generation.queue_s = now - generation.arrived_at
        if generation.is_first:
            self.metrics.queue_time.observe(generation.queue_s)

    def record_token(self, generation: Generation, now: float) -> None:
        """Call this before the token is added."""
        age_s = now - generation.arrived_at
        if generation.output_tokens:
            self.metrics.inter_token.observe(age_s - generation.last_token_s)
        else:
            generation.first_token_s = age_s
            if generation.is_first:
                self.metrics.first_token.observe(age_s)
                self.metrics.prompt_tokens.inc(generation.request.prompt_tokens)
        generation.last_token_s = age_s

    def summarize(self, answers: Answers, caller: Caller) -> None:
        """The counts are those of all samples; the times and the reason are the first one's."""
        fields, usage, first = caller.fields, answers.usage(), answers.generations[0]
        fields["prompt_tokens"] = usage.prompt_tokens
        fields["cached_tokens"] = usage.cached_tokens
        fields["output_tokens"] = usage.output_tokens
        if len(answers.generations) > 1:
            fields["samples"] = len(answers.generations)
        if first.queue_s is not None:
            fields["queue_s"] = round(first.queue_s, 6)
        if first.output_tokens:
            fields["first_token_s"] = round(first.first_token_s, 6)
        if all(each.finish_reason for each in answers.generations):
            fields["finish_reason"] = FINISH_REASONS[first.finish_reason]
            self.metrics.request_time.observe(max(g.last_token_s for g in answers.generations))
            for each in answers.generations:
                self.metrics.answer_size.observe(each.output_tokens)
                if each.is_first:
                    self.metrics.prompt_size.observe(each.request.prompt_tokens)

    def record_end(self, caller: Caller, status: Status, level: int = logging.INFO) -> None:
        """The transport calls this once for each call, since only it knows how the call ended."""
        line = {"id": caller.id, "method": caller.method, "status": status.name}
        line["duration_s"] = round(time.monotonic() - caller.arrived_at, 6)
        caller.fields = line | caller.fields
        log.log(level, "call", extra=caller.fields)
        if caller.generates and status is Status.OK:
            self.metrics.successes[str(caller.fields["finish_reason"])].inc()
        elif caller.generates:
            self.metrics.failures[status.name].inc()
