"""Sends rounds of requests from several processes, and times every response.

One Python process reads about 15,000 messages a second, fewer than a busy GPU makes. Times come
from the monotonic clock, which the processes of one machine share.
"""

import asyncio
import gc
import multiprocessing
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection as Pipe
from typing import Any, Self

import grpc

from headrace.bench.workloads import Lane
from headrace.client.connection import Connection
from headrace.v1 import inference_pb2 as pb

_METHOD = "/headrace.v1.InferenceService/GenerateStream"
_CONNECT_TIMEOUT_S = 10


class BenchError(Exception):
    """The measurement cannot go on."""


@dataclass
class Trace:
    """What the client saw of one request."""

    sent_at: float
    ended_at: float = 0.0
    responses_at: list[float] = field(default_factory=list)  # those that held tokens
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    status: str = "OK"
    details: str = ""
    token_counts: list[int] = field(default_factory=list)  # one for each of `responses_at`


class Senders:
    def __init__(self, connection: Connection, processes: int) -> None:
        context = multiprocessing.get_context("spawn")  # gRPC's threads do not survive a fork
        self._pipes: list[Pipe[Any, Any]] = []
        self._processes = []
        for _ in range(processes):
            ours, theirs = context.Pipe()
            process = context.Process(target=_sender, args=(connection, theirs), daemon=True)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def run(self, lanes: list[Lane], processes: int) -> list[Trace]:
        """Hands out the lanes, and starts them together once every process holds its share."""
        pipes = self._pipes[:processes]

        def exchange(messages: Sequence[object]) -> list[Any]:
            for pipe, message in zip(pipes, messages, strict=True):
                pipe.send(message)
            return [pipe.recv() for pipe in pipes]

        try:
            exchange([lanes[index::processes] for index in range(processes)])
            exchange(["start"] * processes)
            # Only now, so that pickling takes no core from a process that is still measuring.
            return [trace for traces in exchange(["report"] * processes) for trace in traces]
        except (EOFError, ConnectionError):
            raise BenchError("a process that sends load has died") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.kill()
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.join()
            pipe.close()


def _sender(connection: Connection, pipe: "Pipe[Any, Any]") -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends us
    gc.freeze()  # keeps collections short, which would otherwise be timed as the server's pauses
    with suppress(EOFError, ConnectionError):
        asyncio.run(_send_rounds(connection, pipe))


async def _send_rounds(connection: Connection, pipe: "Pipe[Any, Any]") -> None:
    metadata = connection.call_metadata()
    async with connection.open_async() as channel:
        # Without a serializer, requests go out as the bytes that they already are.
        method: grpc.aio.UnaryStreamMultiCallable[bytes, pb.GenerateResponse] = (
            channel.unary_stream(_METHOD, response_deserializer=pb.GenerateResponse.FromString)
        )

        async def send(request: bytes, answer: list[int] | None) -> Trace:
            trace = Trace(sent_at=time.monotonic())
            try:
                async for response in method(request, metadata=metadata):
                    if count := len(response.token_ids):
                        trace.responses_at.append(time.monotonic())
                        trace.token_counts.append(count)
                        trace.output_tokens += count
                        if answer is not None:
                            answer += response.token_ids
                    if response.finish_reason:
                        trace.prompt_tokens = response.usage.prompt_tokens
                        trace.cached_tokens = response.usage.cached_tokens
            except grpc.aio.AioRpcError as error:
                trace.status, trace.details = error.code().name, error.details() or ""
            trace.ended_at = time.monotonic()
            return trace

        async def converse(turns: list[bytes]) -> list[Trace]:
            traces: list[Trace] = []
            history: list[int] = []
            for turn in turns[:-1]:
                answer: list[int] = []
                traces.append(await send(_continuing(history, turn), answer))
                history += [*pb.GenerateRequest.FromString(turn).token_ids.ids, *answer]
            return [*traces, await send(_continuing(history, turns[-1]), None)]

        async def follow(lane: Lane) -> list[Trace]:
            if lane.delay_s:
                await asyncio.sleep(lane.delay_s)
            return [trace for turns in lane.conversations for trace in await converse(turns)]

        # Between rounds the loop has nothing else to do, so the pipe may block it.
        while True:
            lanes = pipe.recv()
            with suppress(TimeoutError):  # the requests will fail, and say why
                await asyncio.wait_for(channel.channel_ready(), _CONNECT_TIMEOUT_S)
            pipe.send("ready")
            pipe.recv()
            traces = await asyncio.gather(*map(follow, lanes))
            pipe.send("done")
            pipe.recv()
            pipe.send([trace for lane in traces for trace in lane])


def _continuing(history: list[int], turn: bytes) -> bytes:
    """Protobuf reads concatenated messages as one, and concatenates their repeated fields."""
    if not history:
        return turn
    return pb.GenerateRequest(token_ids=pb.TokenIds(ids=history)).SerializeToString() + turn
