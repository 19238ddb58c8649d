"""What chat completions and completions share: a list of choices, whole or in chunks."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from msgspec import Raw

from headrace.server.http.jobs import Run, Writer, encode, weights_field
from headrace.server.http.openai.errors import error_body
from headrace.server.http.openai.logprobs import Logprobs
from headrace.server.http.openai.options import ChoiceOptions, StreamOptions
from headrace.server.refusal import Refusal
from headrace.v1 import inference_pb2 as api

_FINISH_REASONS = {
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_LENGTH: "length",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
# Spelling the logprobs of this many tokens takes about a millisecond.
_QUICK_LOGPROBS = 32


@dataclass(frozen=True, slots=True)
class Wanted:
    """What an answer is to hold besides its text."""

    logprobs: bool
    token_ids: bool
    tokens_as_ids: bool
    final_usage: bool
    running_usage: bool

    @classmethod
    def of(cls, body: ChoiceOptions, logprobs: bool) -> "Wanted":
        stream = body.stream_options or StreamOptions()
        usage = bool(stream.include_usage), bool(stream.continuous_usage_stats)
        return cls(logprobs, body.return_token_ids, body.return_tokens_as_token_ids, *usage)


class ChoiceWriter(Writer):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, wanted: Wanted, run: Run) -> None:
        self._wanted = wanted
        self._run = run
        self._logprobs = Logprobs(run.tokenizer, wanted.tokens_as_ids)
        self._begun: set[int] = set()
        # Each chunk starts with the same bytes, which end inside the object.
        self._chunk_start = b"data: " + encode(self._head(self.chunk_object))[:-1]

    @abstractmethod
    def _choice(self, response: api.GenerateResponse) -> dict[str, Any]: ...

    @abstractmethod
    def _delta(self, response: api.GenerateResponse, is_first: bool) -> dict[str, Any] | None:
        """A chunk's choice, or None if there is nothing to tell."""

    def _beside_choices(self) -> dict[str, Any]:
        """More fields for the whole answer, or for its first chunk."""
        return {}

    def is_slow(self, response: api.GenerateResponse) -> bool:
        if not self._wanted.logprobs:
            return False
        return len(response.logprobs) > _QUICK_LOGPROBS or bool(response.other_samples)

    def whole(self, response: api.GenerateResponse) -> bytes:
        samples = (response, *response.other_samples)
        choices = [Raw(encode(self._choice(sample))) for sample in samples]
        rest = {"choices": choices, "usage": self._usage(), **self._beside_choices()}
        return encode(
            self._head(self.whole_object) | rest | weights_field(response.weights_version)
        )

    def events(self, response: api.GenerateResponse) -> bytes:
        rest = {} if self._begun else self._beside_choices()
        if is_first := response.index not in self._begun:
            self._begun.add(response.index)
        events = b""
        if choice := self._delta(response, is_first):
            rest["choices"] = (choice,)
            if version := response.weights_version:
                rest["weights_version"] = version
            if self._wanted.running_usage:
                rest["usage"] = self._usage()
            events = self._chunk(rest)
        if self._run.answers.ended:
            if self._wanted.final_usage:
                events += self._chunk({"choices": (), "usage": self._usage()})
            events += b"data: [DONE]\n\n"
        return events

    def failure(self, refusal: Refusal) -> bytes:
        return b"data: %b\n\n" % encode(error_body(refusal))

    def _common(self, response: api.GenerateResponse) -> dict[str, Any]:
        """A choice's fields that both APIs have."""
        choice: dict[str, Any] = {"index": response.index, "logprobs": None, "finish_reason": None}
        if reason := response.finish_reason:
            choice["finish_reason"] = _FINISH_REASONS[reason]
            choice["stop_reason"] = self._stop_reason(response)
        if self._wanted.token_ids:
            choice["token_ids"] = [*response.token_ids]
        return choice

    def _stop_reason(self, last: api.GenerateResponse) -> str | int | None:
        """vLLM's field: which of the request's own stops ended the answer."""
        if last.HasField("stop_token_id"):
            is_eos = last.stop_token_id in self._run.answers.generations[0].request.eos_ids
            return None if is_eos else last.stop_token_id
        return last.stop_string or None

    def _prompt_ids(self, index: int) -> list[int]:
        return [*self._run.answers.generations[index].request.prompt_ids]

    def _chunk(self, rest: dict[str, Any]) -> bytes:
        return b"%b,%b\n\n" % (self._chunk_start, encode(rest)[1:])

    def _head(self, kind: str) -> dict[str, Any]:
        run = self._run
        id = self.id_prefix + run.key
        return {"id": id, "object": kind, "created": run.created, "model": run.model}

    def _counts(self) -> api.Usage:
        return self._run.answers.usage()

    def _usage(self) -> dict[str, Any]:
        usage = self._counts()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.output_tokens,
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
