"""Thread pools ("lanes") for tokenizing, which on the event loop would pause every stream."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from google.protobuf.message import DecodeError, Message

from headrace.server.refusal import invalid, overloaded

Request = TypeVar("Request", bound=Message)
Outcome = TypeVar("Outcome")

# (most bytes in a request, threads). Lanes by size avoid head-of-line blocking.
_LANES = ((16 << 10, 2), (256 << 10, 2), (1 << 31, 1))
# A lane takes no more requests once it holds this much, which is minutes of work.
MAX_LANE_BYTES = 256 << 20


@dataclass(frozen=True, slots=True)
class Encoded(Generic[Request]):
    """The form in which a request waits: parsed, it can take thirty times the memory."""

    message_type: type[Request]
    data: bytes

    def parse(self) -> Request:
        try:
            return self.message_type.FromString(self.data)
        except DecodeError:
            name = self.message_type.__name__
            raise invalid(f"the request is not a valid {name} message") from None


class Lanes:
    """Each lane has limits of its own, so a full one does not refuse requests of other sizes."""

    def __init__(self, max_jobs: int, timeout_s: float) -> None:
        self._lanes = {
            most: Lane("tokenizer", threads, max_jobs, timeout_s) for most, threads in _LANES
        }

    async def run(self, work: Callable[[Request], Outcome], request: Encoded[Request]) -> Outcome:
        """Parses `request` only when its turn has come."""
        return await self.call(lambda: work(request.parse()), len(request.data))

    async def call(self, work: Callable[[], Outcome], size: int) -> Outcome:
        """`size` is that of the input, in bytes."""
        lane = next(lane for most, lane in self._lanes.items() if size <= most)
        return await lane.run(work, size)


class Lane:
    def __init__(self, name: str, threads: int, max_jobs: int, timeout_s: float) -> None:
        self._name = name
        self._pool = ThreadPoolExecutor(threads, name)
        self._free_threads = asyncio.Semaphore(threads)
        self._max_jobs = max_jobs
        self._timeout_s = timeout_s
        self._jobs = self._bytes = 0

    async def run(self, work: Callable[[], Outcome], size: int) -> Outcome:
        if self._jobs >= self._max_jobs or self._bytes >= MAX_LANE_BYTES:
            raise overloaded(f"{self._jobs} requests are waiting for the {self._name}")
        self._jobs += 1
        self._bytes += size
        try:
            async with asyncio.timeout(self._timeout_s):
                # Waiting here, and not in the pool's queue, lets a cancelled request be forgotten.
                await self._free_threads.acquire()
                job = asyncio.get_running_loop().run_in_executor(self._pool, work)
                job.add_done_callback(self._release)
                await asyncio.wait([job])  # which leaves the job alone if we are cancelled
        except TimeoutError:
            raise overloaded(f"waited {self._timeout_s:g} s for the {self._name}") from None
        finally:
            self._jobs -= 1
            self._bytes -= size
        return job.result()

    def _release(self, job: asyncio.Future[Any]) -> None:
        self._free_threads.release()
        job.exception()  # or asyncio would log the refusal of a request whose caller has left
