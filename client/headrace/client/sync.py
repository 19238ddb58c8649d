"""The blocking client."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar, Unpack

from headrace.client.chats import Message
from headrace.client.connection import DEFAULT_TARGET, Connection, ConnectionOptions
from headrace.client.errors import translate_errors
from headrace.client.feeder import POLL_TIMEOUT_S, Calls, Outcome
from headrace.client.many import MAX_AHEAD, Item, Many, check_prompts
from headrace.client.requests import (
    ChatOptions,
    EmbedOptions,
    GenerateOptions,
    Plain,
    Prompt,
    ScoreOptions,
    build_embed_request,
    build_request,
    build_score_request,
    build_tokenize_request,
)
from headrace.client.retrying import PATIENCE_S, Retrying
from headrace.v1 import inference_pb2 as pb
from headrace.v1.inference_pb2_grpc import InferenceServiceStub

Response = TypeVar("Response")


class Client:
    """Safe to share between threads. A failed call raises `HeadraceError`.

    `timeout_s` is a deadline for the whole call, retries included.
    """

    def __init__(self, target: str = DEFAULT_TARGET, **options: Unpack[ConnectionOptions]) -> None:
        self._connection = Connection(target, **options)
        self._channel = self._connection.open()
        self._stub = InferenceServiceStub(self._channel)

    def generate(
        self,
        prompt: Prompt,
        *,
        timeout_s: float | None = None,
        metadata: Mapping[str, str] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> pb.GenerateResponse:
        """Waits for the whole answer."""
        request = build_request(prompt, **options)
        return self._call(self._stub.Generate, request, timeout_s, metadata)

    def stream(
        self,
        prompt: Prompt,
        *,
        timeout_s: float | None = None,
        metadata: Mapping[str, str] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[pb.GenerateResponse, None, None]:
        """Yields the answer as it is made. Closing or dropping the generator cancels the call."""
        request = build_request(prompt, **options)
        call = self._connection.start(self._stub.GenerateStream, request, timeout_s, metadata)
        try:
            with translate_errors():
                yield from call
        finally:
            call.cancel()

    def generate_many(
        self,
        prompts: Iterable[Item],
        *,
        max_ahead: int = MAX_AHEAD,
        patience_s: float = PATIENCE_S,
        timeout_s: float | None = None,
        metadata: Mapping[str, str] | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[Outcome, None, None]:
        """Yields for each prompt, in order, its answer or the `HeadraceError` that it failed with.

        It takes prompts as the server has room, at most `max_ahead` beyond the last result. It
        outlasts any overload, and an outage of `patience_s`. Closing it cancels the open calls.
        """
        check_prompts(prompts)
        calls = blocking_calls(self._connection, self._stub, timeout_s, metadata)
        return Many(calls, options, max_ahead, Retrying(patience_s)).results(prompts)

    def score(
        self,
        context: Prompt,
        continuation: Plain,
        *,
        timeout_s: float | None = None,
        metadata: Mapping[str, str] | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """The logprob of each token of the continuation, and whether it was the likeliest."""
        request = build_score_request(context, continuation, options)
        return self._call(self._stub.Score, request, timeout_s, metadata)

    def embed(
        self,
        inputs: Iterable[Plain],
        *,
        timeout_s: float | None = None,
        metadata: Mapping[str, str] | None = None,
        **options: Unpack[EmbedOptions],
    ) -> pb.EmbedResponse:
        """A vector for each input, in order."""
        request = build_embed_request(inputs, options)
        return self._call(self._stub.Embed, request, timeout_s, metadata)

    def tokenize(
        self,
        prompt: str | Sequence[Message],
        *,
        add_special_tokens: bool | None = None,
        timeout_s: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> list[int]:
        request = build_tokenize_request(prompt, add_special_tokens, options)
        return list(self._call(self._stub.Tokenize, request, timeout_s).token_ids)

    def detokenize(
        self,
        token_ids: Sequence[int],
        *,
        skip_special_tokens: bool | None = None,
        timeout_s: float | None = None,
    ) -> str:
        request = pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)
        return self._call(self._stub.Detokenize, request, timeout_s).text

    def model_info(self, *, timeout_s: float | None = None) -> pb.GetModelInfoResponse:
        return self._call(self._stub.GetModelInfo, pb.GetModelInfoRequest(), timeout_s)

    def load(self, *, timeout_s: float | None = None) -> pb.GetLoadResponse:
        return self._call(self._stub.GetLoad, pb.GetLoadRequest(), timeout_s)

    def close(self) -> None:
        """Cancels the calls that are still running."""
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Callable[..., Response], *arguments: Any) -> Response:
        with translate_errors():
            return self._connection.start(method, *arguments)


def blocking_calls(
    connection: Connection,
    stub: InferenceServiceStub,
    timeout_s: float | None = None,
    metadata: Mapping[str, str] | None = None,
) -> Calls:
    """The calls of a `Feeder` that runs on a thread."""
    start = connection.start
    return Calls(
        lambda request: start(stub.Generate.future, request, timeout_s, metadata),
        lambda: start(stub.GetLoad.future, pb.GetLoadRequest(), POLL_TIMEOUT_S, metadata),
    )
