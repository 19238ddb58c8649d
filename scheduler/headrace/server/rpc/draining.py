"""Stops gRPC without losing calls.

When its shutdown begins, gRPC sends GOAWAY. But each call that was sent before the caller saw that,
and that has not reached a handler, it ends with CANCELLED, which few clients retry. So the drain
first waits for a lull in arrivals. It makes one by holding back the ends of answers, since a caller
that is waiting for an answer sends nothing.
"""

import asyncio

import grpc

from headrace.server.refusal import unavailable
from headrace.server.rpc.calls import Calls

# Counting polls, not clock time, does not mistake a pause of the server itself for a lull.
_POLL_S = 0.02
_LULL_POLLS = 12
_MOST_POLLS = 50
# How long the last statuses get to reach their callers.
_FLUSH_S = 1.0


class Drain:
    def __init__(self, server: grpc.aio.Server, calls: Calls, timeout_s: float) -> None:
        self._server = server
        self._calls = calls
        self._timeout_s = timeout_s
        self._shutdown: asyncio.Task[None] | None = None
        self._turning_away = asyncio.Lock()

    async def finish_calls(self) -> None:
        """Accepts no more calls, and waits until none is live or the time is up."""
        deadline = asyncio.get_running_loop().time() + self._timeout_s
        await self._turn_away()
        while self._calls.any_live and asyncio.get_running_loop().time() < deadline:
            await asyncio.sleep(_POLL_S)

    async def end_calls(self, reason: str) -> None:
        """Ends the calls that are left with UNAVAILABLE, and closes the connections."""
        await self._turn_away()
        for call in self._calls:
            call.interrupt(unavailable(reason))
        await self._server.stop(_FLUSH_S)

    async def _turn_away(self) -> None:
        async with self._turning_away:
            if self._shutdown:
                return
            self._calls.hold = hold = asyncio.get_running_loop().create_future()
            await self._wait_for_lull()
            # gRPC would cancel overdue calls itself, so its own limit is later than ours.
            grace_s = self._timeout_s + 2 * _FLUSH_S
            self._shutdown = asyncio.create_task(self._server.stop(grace_s))
            await asyncio.sleep(_POLL_S)  # GOAWAY goes out ahead of the answers
            self._calls.hold = None
            hold.set_result(None)

    async def _wait_for_lull(self) -> None:
        quiet_polls = 0
        for _ in range(_MOST_POLLS):
            arrivals = self._calls.arrivals
            await asyncio.sleep(_POLL_S)
            quiet_polls = quiet_polls + 1 if self._calls.arrivals == arrivals else 0
            if quiet_polls == _LULL_POLLS:
                return
