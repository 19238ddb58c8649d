"""Stops gRPC without losing calls.

When its shutdown begins, gRPC sends GOAWAY. But each call that was sent before the caller saw that,
and that has not reached a handler, it ends with CANCELLED, which few clients retry. So the drain
first waits for a lull in arrivals. It makes one by holding back the ends of answers, since a caller
that is waiting for an answer sends nothing.
"""

import asyncio

import grpc

from headrace.server.calls.draining import FLUSH_S, POLL_S
from headrace.server.rpc.calls import Calls

# Counting polls, not clock time, does not mistake a pause of the server itself for a lull.
_LULL_POLLS = 12
_MOST_POLLS = 50


class GrpcPort:
    def __init__(self, server: grpc.aio.Server, calls: Calls, timeout_s: float) -> None:
        self._server = server
        self.calls = calls
        self._timeout_s = timeout_s
        self._shutdown: asyncio.Task[None] | None = None
        self._turning_away = asyncio.Lock()

    async def close(self) -> None:
        await self._server.stop(FLUSH_S)

    async def turn_away(self) -> None:
        async with self._turning_away:
            if self._shutdown:
                return
            self.calls.hold = hold = asyncio.get_running_loop().create_future()
            await self._wait_for_lull()
            # gRPC would cancel overdue calls itself, so its own limit is later than ours.
            grace_s = self._timeout_s + 2 * FLUSH_S
            self._shutdown = asyncio.create_task(self._server.stop(grace_s))
            await asyncio.sleep(POLL_S)  # GOAWAY goes out ahead of the answers
            self.calls.hold = None
            hold.set_result(None)

    async def _wait_for_lull(self) -> None:
        quiet_polls = 0
        for _ in range(_MOST_POLLS):
            arrivals = self.calls.arrivals
            await asyncio.sleep(POLL_S)
            quiet_polls = quiet_polls + 1 if self.calls.arrivals == arrivals else 0
            if quiet_polls == _LULL_POLLS:
                return
