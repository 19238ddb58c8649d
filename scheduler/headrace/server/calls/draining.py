"""Stops the transports together, without losing calls."""

import asyncio
from collections.abc import Sequence
from typing import Any, Protocol

from headrace.server.calls.call import OpenCalls
from headrace.server.refusal import unavailable

POLL_S = 0.02
# How long the last statuses get to reach their callers.
FLUSH_S = 1.0


class Port(Protocol):
    @property
    def calls(self) -> OpenCalls[Any]: ...

    async def turn_away(self) -> None:
        """Makes callers go elsewhere, and lets open calls run on. It may be called again."""

    async def close(self) -> None:
        """Closes the connections, within FLUSH_S."""


class Drain:
    def __init__(self, ports: Sequence[Port], timeout_s: float) -> None:
        self._ports = ports
        self._timeout_s = timeout_s

    async def finish_calls(self) -> None:
        """Accepts no more calls, and waits until none is live or the time is up."""
        now = asyncio.get_running_loop().time
        deadline = now() + self._timeout_s
        await asyncio.gather(*(port.turn_away() for port in self._ports))
        while any(port.calls.any_live for port in self._ports) and now() < deadline:
            await asyncio.sleep(POLL_S)

    async def end_calls(self, reason: str) -> None:
        """Ends the calls that are left with UNAVAILABLE, and closes the connections."""
        await asyncio.gather(*(port.turn_away() for port in self._ports))
        for port in self._ports:
            for call in port.calls:
                call.interrupt(unavailable(reason))
        await asyncio.gather(*(port.close() for port in self._ports))
