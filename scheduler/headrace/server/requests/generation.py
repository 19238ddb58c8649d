"""One sample's answer: tokens come in from the engine, responses go out to the caller."""

import asyncio
import functools
from collections import deque
from collections.abc import Sequence

from headrace.server.refusal import Refusal
from headrace.server.requests.admitted import Admitted
from headrace.server.requests.splitting import Splitter
from headrace.server.text.stops import StopStrings
from headrace.server.text.tokenizer import Tokenizer
from headrace.v1 import inference_pb2 as api
from headrace.wire.messages import Ending
from headrace.wire.plan import Logprobs, Scored

FINISH_REASONS = {
    api.FINISH_REASON_STOP: "stop",
    api.FINISH_REASON_LENGTH: "length",
    api.FINISH_REASON_TOOL_CALLS: "tool_calls",
}
# Keeps a slow reader's backlog, logprobs included, below gRPC's usual 4 MiB for a message.
_MAX_TOKENS_IN_CHUNK = 1024


class Inbox:
    """Where the samples of one call wake it. They fail together."""

    def __init__(
        self, ids: list[int], arrived_at: float, stream: bool, weights_version: str
    ) -> None:
        self.ids = ids  # the engine's, by index
        self.arrived_at = arrived_at
        self.stream = stream
        self.weights_version = weights_version  # as the call began
        self.ready: deque[int] = deque()  # the indices of the samples that have a response
        self.failure: Refusal | None = None
        self._waiter: asyncio.Future[None] | None = None

    def expect(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


class Generation:
    """Stops are decided as each token arrives, whether or not the caller has read it."""

    def __init__(
        self, index: int, is_first: bool, request: Admitted, tokenizer: Tokenizer, inbox: Inbox
    ) -> None:
        self.id = inbox.ids[index]
        self.index = index
        self.is_first = is_first  # of its request's samples, so the prompt is counted with it
        self.inbox = inbox
        self.request = request
        self.arrived_at = inbox.arrived_at  # the three times below count from this
        self.queue_s: float | None = None  # None until it first runs
        self.first_token_s = self.last_token_s = 0.0
        self.cached_tokens = self.output_tokens = 0
        self.prompt_logprobs: Sequence[Scored] = ()
        self.embedding = b""
        self.finish_reason = api.FINISH_REASON_UNSPECIFIED

        self._stream = inbox.stream
        # Each set of weights, by the number of tokens that were made before it.
        self._versions = {0: inbox.weights_version}
        self._detokenizer = tokenizer.new_detokenizer(request.text_follows)
        stops, stop_ids = request.stop_strings, request.sampling.stop_ids
        new_stops = functools.partial(StopStrings, stops, tokenizer.markers, stop_ids)
        parser = request.answer.new_parser() if request.answer else None
        self._splitter = Splitter(parser, new_stops if stops else None) if parser else None
        self._stops = new_stops() if stops and not parser else None
        self._stop_string: str | None = None
        # These hold an entry for each token that the caller has not yet taken.
        self._tokens: list[int] = []
        self._texts: list[str] = []
        self._logprobs: list[Logprobs] = []

    @property
    def reasoning_tokens(self) -> int:
        return self._splitter.parser.reasoning_tokens if self._splitter else 0

    @property
    def weights_version(self) -> str:
        return self._versions[max(self._versions)]

    def change_weights(self, version: str) -> None:
        self._versions[self.output_tokens] = version

    def add(self, token: int, logprobs: Logprobs | None, ending: Ending | None) -> None:
        """Takes the next token. `ending` is set if the engine made it the last."""
        self.output_tokens += 1
        # Not every tokenizer marks its end-of-sequence tokens as special.
        is_eos = ending and token in self.request.eos_ids and ending is Ending.STOP
        text = "" if is_eos else self._detokenizer.push(token)
        if self._splitter:
            self._split(self._splitter, text, token, ending)
        elif self._stops:
            text = self._apply_stops(self._stops, text, token)
        if ending and not self.finish_reason:
            text += (self._stops.held if self._stops else "") + self._detokenizer.unsettled()
            stopped = ending is Ending.STOP
            self.finish_reason = api.FINISH_REASON_STOP if stopped else api.FINISH_REASON_LENGTH
        if not self._tokens if self._stream else self.finish_reason:
            self.inbox.ready.append(self.index)
            self.inbox.wake()
        self._tokens.append(token)
        self._texts.append(text)
        if logprobs:
            self._logprobs.append(logprobs)

    def end_without_answer(self, now: float) -> None:
        self.finish_reason, self.last_token_s = api.FINISH_REASON_STOP, now - self.arrived_at
        self.inbox.ready.append(self.index)
        self.inbox.wake()

    def take(self) -> api.GenerateResponse:
        """Returns what is new. Call this once for each time that it was ready in the inbox."""
        tokens, texts, most = self._tokens, self._texts, _MAX_TOKENS_IN_CHUNK
        self._tokens, self._texts = [], []
        if len(tokens) > most and self._stream:
            self._tokens, self._texts = tokens[most:], texts[most:]
            del tokens[most:], texts[most:]
        response = api.GenerateResponse(text="".join(texts), token_ids=tokens)
        if splitter := self._splitter:
            # A stream has to send calls before it knows whether they will count.
            splitter.move_to(response, len(tokens), self._stream or splitter.parser.called)
        if self.inbox.weights_version:
            self._name_weights(response)
        if self.index:
            response.index = self.index
        if self._logprobs:
            for position in self._logprobs[: len(tokens)]:
                response.logprobs.add(
                    logprob=position.chosen,
                    top_token_ids=position.top_ids,
                    top_logprobs=position.top_values,
                )
            del self._logprobs[: len(tokens)]
        if self.prompt_logprobs:
            logprobs, top_ids, top_logprobs = zip(*self.prompt_logprobs, strict=True)
            response.prompt_logprobs.extend(logprobs)
            response.prompt_top_token_ids.extend(top_ids)
            response.prompt_top_logprobs.extend(top_logprobs)
            self.prompt_logprobs = ()
        if self._tokens:
            self.inbox.ready.append(self.index)
        elif self.finish_reason:
            self._conclude(response, tokens[-1])
        return response

    def _name_weights(self, response: api.GenerateResponse) -> None:
        end = self.output_tokens - len(self._tokens)
        since = max(each for each in self._versions if each < end)
        response.weights_version = self._versions[since]
        response.stale_tokens = max(0, since - end + len(response.token_ids))

    def _split(self, splitter: Splitter, text: str, token: int, ending: Ending | None) -> None:
        may_stop = self.output_tokens > self.request.sampling.min_tokens
        splitter.push(token, text, may_stop)
        if not ending and splitter.stop_string is None:
            return
        cut = ending is Ending.LENGTH and splitter.stop_string is None
        splitter.finish(self._detokenizer.unsettled(), cut, may_stop)
        self._stop_string = splitter.stop_string
        if splitter.parser.called:
            self.finish_reason = api.FINISH_REASON_TOOL_CALLS
        elif ending is Ending.STOP or self._stop_string is not None:
            self.finish_reason = api.FINISH_REASON_STOP
        else:
            self.finish_reason = api.FINISH_REASON_LENGTH

    def _apply_stops(self, stops: StopStrings, text: str, token: int) -> str:
        may_stop = self.output_tokens > self.request.sampling.min_tokens
        if may_stop and (found := stops.find(text + self._detokenizer.unsettled(), token)):
            self.finish_reason = api.FINISH_REASON_STOP
            text, self._stop_string = found
            return text
        return stops.push(text, token)

    def _conclude(self, response: api.GenerateResponse, last_token: int) -> None:
        assert self.queue_s is not None
        response.finish_reason = self.finish_reason
        if self._stop_string is not None:
            response.stop_string = self._stop_string
        elif self.finish_reason == api.FINISH_REASON_STOP:
            response.stop_token_id = last_token
        if self.is_first:
            response.usage.prompt_tokens = self.request.prompt_tokens
            response.usage.cached_tokens = self.cached_tokens
        response.usage.output_tokens = self.output_tokens
        response.usage.reasoning_tokens = self.reasoning_tokens
        response.timings.queue_s = self.queue_s
        response.timings.first_token_s = self.first_token_s
        response.timings.total_s = self.last_token_s
