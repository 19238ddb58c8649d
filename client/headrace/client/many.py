"""Answers many prompts in their order, for both clients' `generate_many`."""

import asyncio
import contextlib
import threading
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Generator,
    Iterable,
    Mapping,
)
from dataclasses import dataclass
from typing import TypeVar

import grpc

from headrace.client.chats import Message
from headrace.client.errors import HeadraceError
from headrace.client.feeder import POLL_S, Calls, Feeder, Outcome, generation
from headrace.client.requests import GenerateOptions, Prompt, build_request
from headrace.client.retrying import Retrying
from headrace.v1 import inference_pb2 as pb

# One long answer holds back the results behind it, so this is many times a full batch.
MAX_AHEAD = 4096

Item = Prompt | pb.GenerateRequest
Value = TypeVar("Value")


@dataclass(frozen=True)
class Many:
    """One use of `generate_many`. Its arguments are checked before any result is asked for."""

    calls: Calls
    options: GenerateOptions
    max_ahead: int
    retrying: Retrying

    def __post_init__(self) -> None:
        if self.max_ahead < 1:
            raise ValueError(f"max_ahead must be at least 1, not {self.max_ahead}")
        build_request([Message(role="user", content="")], **self.options)

    def results(self, prompts: Iterable[Item]) -> Generator[Outcome, None, None]:
        woken, items = threading.Event(), iter(prompts)
        with contextlib.closing(_Window(self, woken.set)) as window:
            while not window.is_over:
                woken.clear()
                window.advance()
                # In turns, so that a slow reader does not starve the server, nor a slow iterable
                # the reader.
                if gives := window.has_result:
                    yield window.pop()
                if window.has_room:
                    window.take(lambda: next(items))
                elif not gives:
                    woken.wait(POLL_S)

    async def async_results(
        self, prompts: Iterable[Item] | AsyncIterable[Item]
    ) -> AsyncGenerator[Outcome, None]:
        woken = asyncio.Event()
        items = aiter(prompts) if isinstance(prompts, AsyncIterable) else _as_async(prompts)
        # In a task of its own, since the next prompt may be waiting for one of our results.
        coming: asyncio.Future[Item] | None = None
        try:
            with contextlib.closing(_Window(self, woken.set)) as window:
                while not window.is_over:
                    woken.clear()
                    window.advance()
                    if coming and coming.done():
                        window.take(coming.result)
                        coming = None
                        continue
                    if not coming and window.has_room:
                        coming = as_future(anext(items))
                        coming.add_done_callback(lambda _: woken.set())
                    if window.has_result:
                        yield window.pop()
                        continue
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(POLL_S):
                            await woken.wait()
        finally:
            if coming:
                coming.cancel()


def check_prompts(prompts: object) -> None:
    """These would be taken apart, into characters or keys."""
    if isinstance(prompts, str | bytes | Mapping):
        raise TypeError(f"prompts is an iterable of prompts, not a {type(prompts).__name__}")


def as_future(work: Awaitable[Value]) -> asyncio.Future[Value]:
    """One whose failure asyncio does not log, if the caller has left before it was read."""
    future = asyncio.ensure_future(work)
    future.add_done_callback(lambda _: future.cancelled() or future.exception())
    return future


async def _as_async(items: Iterable[Item]) -> AsyncGenerator[Item, None]:
    for item in items:
        yield item


class _Window:
    """The prompts that have been taken, and whose results have not been given."""

    def __init__(self, many: Many, wake: Callable[[], None]) -> None:
        self._many = many
        self._feeder: Feeder[int] = Feeder(many.calls.load, many.retrying, wake)
        self._results: dict[int, Outcome] = {}
        self._taken = self._given = 0
        self._ending: Exception | None = None  # what the iterable has raised
        self.close = self._feeder.cancel

    @property
    def is_over(self) -> bool:
        """Raises the iterable's own error, once the prompts before it have had their results."""
        if self._ending is None or self._given < self._taken:
            return False
        if isinstance(self._ending, StopIteration | StopAsyncIteration):
            return True
        raise self._ending

    @property
    def has_room(self) -> bool:
        is_full = self._taken - self._given >= self._many.max_ahead
        return self._ending is None and not is_full and self._feeder.has_room

    @property
    def has_result(self) -> bool:
        return self._given in self._results

    def take(self, next_item: Callable[[], Item]) -> None:
        try:
            item = next_item()
        except Exception as error:
            self._ending = error
            return
        index = self._taken
        self._taken += 1
        try:
            request = self._request(item)
        except (TypeError, ValueError) as error:
            self._results[index] = HeadraceError(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        else:
            self._feeder.submit(index, generation(self._many.calls, request))

    def advance(self) -> None:
        while ended := self._feeder.advance():
            self._results[ended[0]] = ended[1]

    def pop(self) -> Outcome:
        self._given += 1
        return self._results.pop(self._given - 1)

    def _request(self, item: Item) -> pb.GenerateRequest:
        if not isinstance(item, pb.GenerateRequest):
            return build_request(item, **self._many.options)
        if options := self._many.options:
            raise TypeError(f"a request has its own options: give {', '.join(options)} to it")
        request = pb.GenerateRequest()
        request.CopyFrom(item)  # the iterable may change it and yield it again
        return request
