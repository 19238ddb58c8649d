"""The server at the other end of a channel, as the HTTP APIs' writers need to see it."""

import re
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from http import HTTPStatus
from typing import TypeVar

import grpc

from headrace.client.connection import Connection
from headrace.client.errors import HeadraceError, translate_errors
from headrace.client.feeder import Future
from headrace.client.retrying import Retrying, is_doubtful, is_too_large
from headrace.client.sync import blocking_calls
from headrace.server.http.errors import HttpRefusal
from headrace.server.refusal import PromptTooLong, Refusal, Status
from headrace.v1 import inference_pb2 as api
from headrace.v1.inference_pb2_grpc import InferenceServiceStub

Response = TypeVar("Response")

_OWN_FAULTS = ("FAILED_PRECONDITION", "INVALID_ARGUMENT", "NOT_FOUND", "UNIMPLEMENTED")
# Over gRPC, only their words tell these refusals from others.
_TOO_LONG = re.compile(r"(the prompt in \w+|inputs\[\d+\]) has [\w ]+ tokens\b")
_QUOTE = re.compile(r""": ['"]""")
_IDS_AT_ONCE = 1 << 16


class Remote:
    def __init__(
        self,
        connection: Connection,
        channel: grpc.Channel,
        info: api.GetModelInfoResponse,
        patience_s: float,
    ) -> None:
        self.info = info
        # If one of these is not found, that is the server's fault and not a line's.
        self.models = {info.model, *info.adapters}
        self.retrying = Retrying(patience_s)
        self._connection = connection
        self._stub = InferenceServiceStub(channel)
        self.calls = blocking_calls(connection, self._stub)
        self._token_bytes: dict[int, bytes] = {}  # no larger than the vocabulary

    def name_model(self, *requests: api.GenerateRequest | api.EmbedRequest) -> str:
        """Or a server that came back with another model would answer under this one's name."""
        for request in requests:
            request.model = request.model or self.info.model
        return requests[0].model

    def embed(self, request: api.EmbedRequest) -> Future:
        future: Future = self._connection.start(self._stub.Embed.future, request, None)
        return future

    def encode(self, request: api.GenerateRequest) -> Sequence[int]:
        if request.HasField("token_ids"):
            return request.token_ids.ids
        prompt = {"chat": request.chat} if request.HasField("chat") else {"text": request.text}
        return self._call(self._stub.Tokenize, api.TokenizeRequest(**prompt)).token_ids

    def decode(self, ids: list[int], skip_special_tokens: bool) -> str:
        request = api.DetokenizeRequest(token_ids=ids, skip_special_tokens=skip_special_tokens)
        return self._call(self._stub.Detokenize, request).text

    def token_bytes(self, token: int) -> bytes:
        if token not in self._token_bytes:
            self.learn_tokens([token])
        return self._token_bytes[token]

    def learn_tokens(self, ids: Iterable[int]) -> None:
        """One call for many tokens, where `token_bytes` would make one for each."""
        new = [id for id in {*ids} if id not in self._token_bytes]
        for start in range(0, len(new), _IDS_AT_ONCE):
            some = new[start : start + _IDS_AT_ONCE]
            request = api.DetokenizeRequest(token_ids=some, each_token=True)
            if not (found := self._call(self._stub.Detokenize, request).token_bytes):
                reason = "this server is too old to spell logprobs for a batch"
                raise Refusal(Status.UNIMPLEMENTED, reason)
            self._token_bytes.update(zip(some, found, strict=True))

    def _call(self, method: Callable[..., Response], request: object) -> Response:
        doubts = 0
        while True:
            try:
                with translate_errors():
                    return self._connection.start(method, request, None)
            except HeadraceError as error:
                if (pause_s := self.retrying.pause_s(error, doubts)) is None:
                    raise refusal_of(error) from None
                doubts += is_doubtful(error)
            time.sleep(pause_s)


@dataclass
class _Asked:
    remote: Remote
    request: api.GenerateRequest
    eos_ids: set[int]

    @property
    def n(self) -> int:
        return self.request.n or 1

    @cached_property
    def prompt_ids(self) -> Sequence[int]:
        return self.remote.encode(self.request)


@dataclass(frozen=True, slots=True)
class _Sample:
    request: _Asked


class RemoteSamples:
    """The answers to a job's requests, joined as if they had been one call."""

    ended = True

    def __init__(
        self,
        remote: Remote,
        requests: Sequence[api.GenerateRequest],
        responses: Sequence[api.GenerateResponse],
    ) -> None:
        samples = [each for first in responses for each in (first, *first.other_samples)]
        # A stop id that the request did not list is the model's, such as one that ends tool calls.
        stops = {each.stop_token_id for each in samples if each.HasField("stop_token_id")}
        eos_ids = {*remote.info.eos_token_ids} | stops - {*requests[0].stopping.stop_token_ids}
        asked = [_Asked(remote, request, eos_ids) for request in requests]
        self.generations = [_Sample(each) for each in asked for _ in range(each.n)]
        self.response = api.GenerateResponse()
        for index, sample in enumerate(samples):
            copy = self.response.other_samples.add() if index else self.response
            copy.CopyFrom(sample)
            copy.ClearField("other_samples")
            copy.index = index
        self._usages = [sample.usage for sample in samples]
        for request, each in zip(requests, asked, strict=True):
            if request.prompt_logprobs:
                remote.learn_tokens(each.prompt_ids)
        remote.learn_tokens(id for sample in samples for id in _with_logprobs(sample))

    def usage(self) -> api.Usage:
        names = api.Usage.DESCRIPTOR.fields_by_name
        sums = {name: sum(getattr(each, name) for each in self._usages) for name in names}
        return api.Usage(**sums)


def _with_logprobs(sample: api.GenerateResponse) -> Iterable[int]:
    for token, position in zip(sample.token_ids, sample.logprobs, strict=False):
        yield token
        yield from position.top_token_ids


def refusal_of(error: HeadraceError) -> Refusal:
    """The refusal that the server made this status of."""
    if is_too_large(error):
        reason = f"the request is larger than the server allows: {error.details}"
        return HttpRefusal(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, reason)
    if _TOO_LONG.match(error.details):
        return PromptTooLong(error.details)
    status = Status[error.code.name] if error.code.name in _OWN_FAULTS else Status.INTERNAL
    refusal = Refusal(status, _QUOTE.split(error.details, 1)[0])
    refusal.details = error.details
    return refusal
