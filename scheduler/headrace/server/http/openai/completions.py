"""/v1/completions."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from msgspec import Raw

from headrace.server.http.bodies import Int32, parse, parse_body
from headrace.server.http.errors import BadField
from headrace.server.http.jobs import Job, Run, encoded
from headrace.server.http.openai.choices import ChoiceWriter, Wanted
from headrace.server.http.openai.options import ChoiceOptions
from headrace.server.requests.lanes import Encoded
from headrace.v1 import inference_pb2 as api

_DEFAULT_MAX_TOKENS = 16
_MAX_PROMPTS = 2048
# Each prompt of a list gets a copy of the options, which may hold a large schema.
_MAX_COPIED_BYTES = 16 << 20
# Copying this many ids holds the interpreter lock for about a millisecond.
_IDS_AT_ONCE = 1 << 15
_OPENING = re.compile(rb'"|\[\s*["\[]?')


class CompletionRequest(ChoiceOptions, kw_only=True):
    fixed: ClassVar[dict[str, Any]] = ChoiceOptions.fixed | {
        "suffix": "",
        "add_special_tokens": True,
    }
    holds_ids = True

    prompt: Raw
    echo: bool = False
    logprobs: Int32 | None = None


@dataclass(frozen=True, slots=True)
class Echo:
    texts: list[str | None]  # of each prompt, unless it came as ids
    alone: bool  # no answer is wanted. The engine still draws a token, which is dropped


def completion_job(data: bytes) -> Job:
    body = parse_body(data, CompletionRequest)
    prompts, logprobs = parse_prompts(body.prompt, "prompt"), body.logprobs is not None
    echo, most = None, _DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    if body.echo:
        echo = Echo([each if isinstance(each, str) else None for each in prompts], not most)
        most = most or 1
    options = body.choice_request(most, body.logprobs)
    if echo and logprobs:
        if body.stream and options.n > 1:
            raise BadField("echo", "echo with logprobs cannot be streamed if n is above 1")
        options.prompt_logprobs = True
    if len(prompts) * options.ByteSize() > _MAX_COPIED_BYTES:
        raise BadField("prompt", "prompt has too many entries for options of this size")
    requests = [_with_prompt(options, prompt) for prompt in prompts]
    return Job(requests, body.stream, partial(CompletionWriter, echo, Wanted.of(body, logprobs)))


def parse_prompts(value: Raw, field: str) -> list[str] | list[list[int]]:
    """A text, a list of ids, or a list of either."""
    data = bytes(value)
    opening = found[0] if (found := _OPENING.match(data)) else b""
    too_many = BadField(field, f"{field} may have at most {_MAX_PROMPTS} entries")
    if opening == b'"':
        return [parse(data, str, field)]
    if opening.endswith(b'"'):
        if len(texts := parse(data, list[str], field)) > _MAX_PROMPTS:
            raise too_many
        return texts
    if opening.count(b"[") < 2:
        return [parse(data, list[Int32], field)]
    if data.count(b"[") - 1 > _MAX_PROMPTS:  # counted first, since lists are costly to make
        raise too_many
    return parse(data, list[list[Int32]], field)


def _with_prompt(
    options: api.GenerateRequest, prompt: str | list[int]
) -> Encoded[api.GenerateRequest]:
    request = api.GenerateRequest()
    request.CopyFrom(options)
    set_prompt(request, prompt)
    return encoded(request)


def set_prompt(request: api.GenerateRequest | api.EmbedInput, prompt: str | list[int]) -> None:
    if isinstance(prompt, str):
        request.text = prompt
    else:
        request.token_ids.SetInParent()
        for start in range(0, len(prompt), _IDS_AT_ONCE):
            request.token_ids.ids.extend(prompt[start : start + _IDS_AT_ONCE])


def _prompt_positions(response: api.GenerateResponse) -> list[api.TokenLogprobs]:
    tops = response.prompt_top_token_ids, response.prompt_top_logprobs
    return [
        api.TokenLogprobs(logprob=logprob, top_token_ids=[id], top_logprobs=[top])
        for logprob, id, top in zip(response.prompt_logprobs, *tops, strict=True)
    ]


class CompletionWriter(ChoiceWriter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, echo: Echo | None, wanted: Wanted, run: Run) -> None:
        super().__init__(wanted, run)
        self._echo = echo
        self._offsets: dict[int, int] = {}  # by choice: where its next token's text begins
        self._prompt_logprobs: list[api.TokenLogprobs] = []  # a prompt's first sample brings them

    def is_slow(self, response: api.GenerateResponse) -> bool:
        echoes = self._echo is not None and response.index not in self._begun
        return echoes or super().is_slow(response)

    def _choice(self, response: api.GenerateResponse) -> dict[str, Any]:
        return self._part(response, is_first=True)

    def _delta(self, response: api.GenerateResponse, is_first: bool) -> dict[str, Any] | None:
        choice, wanted = self._part(response, is_first), self._wanted
        tells = choice["text"] or choice["finish_reason"] or wanted.logprobs or wanted.token_ids
        return choice if tells else None

    def _counts(self) -> api.Usage:
        usage = super()._counts()
        if self._echo and self._echo.alone:
            usage.output_tokens = 0
        return usage

    def _part(self, response: api.GenerateResponse, is_first: bool) -> dict[str, Any]:
        index, echo, text, echoed = response.index, self._echo, "", None
        if echo and is_first:
            text, echoed = self._echoed(echo, response)
            self._offsets[index] = len(text)
            if echo.alone:
                response = api.GenerateResponse(index=index, finish_reason=api.FINISH_REASON_LENGTH)
        choice = self._common(response)
        choice["text"] = text + response.text
        if is_first and self._wanted.token_ids:
            choice["prompt_token_ids"] = self._prompt_ids(index)
        if self._wanted.logprobs:
            ids, offset = response.token_ids, self._offsets.get(index, 0)
            own = self._logprobs.of_completion(ids, response.logprobs, offset)
            choice["logprobs"] = {key: echoed[key] + own[key] for key in own} if echoed else own
            self._offsets[index] = offset + self._logprobs.chars(ids)
        return choice

    def _echoed(
        self, echo: Echo, response: api.GenerateResponse
    ) -> tuple[str, dict[str, list[Any]] | None]:
        """The prompt's text, and its logprobs if they are wanted."""
        prompt, sample = divmod(response.index, self._run.answers.generations[0].request.n)
        ids = self._prompt_ids(response.index)
        if (text := echo.texts[prompt]) is None:
            text = self._run.tokenizer.decode(ids, False)
        if not self._wanted.logprobs:
            return text, None
        if not sample:
            self._prompt_logprobs = _prompt_positions(response)
        positions = [None, *self._prompt_logprobs]
        # What the tokenizer put before the text, such as a BOS, has no place in it.
        offset = min(len(text) - self._logprobs.chars(ids), 0)
        return text, self._logprobs.of_completion(ids, positions, offset)
