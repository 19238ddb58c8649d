"""Pause, weight updates and sleep: the state that admin calls change, and the commands for it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeAlias

from headrace.server.refusal import Refusal, Status, unavailable
from headrace.server.requests.engine import CommandRefused, Engine
from headrace.v1 import admin_pb2 as api
from headrace.wire.commands import ClearCache, Command, Pause, Probe, Resume
from headrace.wire.weights import CheckWeights, FillWeights, Sleep, Wake, WeightsSource

log = logging.getLogger(__name__)

Mode: TypeAlias = "api.PauseMode.ValueType"

_DRAIN_POLL_S = 0.005
_PROBE_EVERY_S = 1.0


class Control:
    """Call its methods inside `turn`.

    A caller may vanish at any await. So each method notes the worse outcome before its command,
    and the better one after it.
    """

    def __init__(self, engine: Engine, on_ready: Callable[[bool], None]) -> None:
        self.state = api.SERVER_STATE_SERVING
        self.updates = self.broken_updates = 0
        self._engine, self._on_ready = engine, on_ready
        self._lock = asyncio.Lock()
        self._asked_to_pause = self._asleep = self._retiring = False
        self._needs_weights_because = ""
        self._stopped = False  # the scheduler makes no plans
        engine.weights_version = "0"

    @property
    def weights_version(self) -> str:
        return self._engine.weights_version

    @property
    def held(self) -> int:
        return len(self._engine.held)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Orders admin calls. After each, the engine runs unless it has a reason not to."""
        async with self._lock:
            if self._retiring:
                raise unavailable("the server is shutting down")
            try:
                yield
            finally:
                self._publish()
                if self.state == api.SERVER_STATE_SERVING:
                    self._engine.stop_holding()
                    if self._stopped:
                        self._stopped = False
                        await self._command(Resume())

    async def pause(self, mode: Mode) -> None:
        drains = mode not in (api.PAUSE_MODE_ABORT, api.PAUSE_MODE_KEEP)
        if drains and self._stopped and self._engine.submitted():
            reason = "an earlier pause has kept requests, which cannot finish before it ends"
            raise Refusal(Status.FAILED_PRECONDITION, reason)
        await self._stop(mode)
        self._asked_to_pause = True

    def resume(self) -> None:
        if self._asleep:
            raise Refusal(Status.FAILED_PRECONDITION, "the server is asleep: call Wake first")
        if cause := self._needs_weights_because:
            raise Refusal(Status.FAILED_PRECONDITION, f"the server needs weights, since {cause}")
        self._asked_to_pause = False

    async def reset_cache(self) -> None:
        await self._command(ClearCache())

    async def check(self, source: WeightsSource) -> None:
        await self._command(CheckWeights(source))

    @contextlib.contextmanager
    def updating(self) -> Iterator[None]:
        """If the block fails, the update has broken off, unless the workers refused it whole."""
        try:
            yield
        except BaseException as error:
            if not isinstance(error, CommandRefused) or error.spoiled or error.partly:
                self._needs_weights_because = "an update of its weights broke off"
                self.broken_updates += 1
                log.error("an update broke off, so nothing is served until one succeeds")
            raise

    async def fill(self, source: WeightsSource, version: str, mode: Mode) -> None:
        """Call this inside `updating`."""
        await self._stop(mode)
        await self._command(ClearCache())
        await self._command(FillWeights(source))
        self._needs_weights_because = ""
        self.updates += 1
        self._engine.change_weights(version or str(self.updates))

    async def sleep(self, mode: Mode, keep_weights: bool) -> None:
        await self._stop(mode)
        await self._command(ClearCache())
        before, self._asleep = (self._asleep, self._needs_weights_because), True
        if not keep_weights:
            self._needs_weights_because = "Sleep discarded them"
        try:
            await self._command(Sleep(keep_weights))
        except CommandRefused as refused:
            if not refused.partly:
                self._asleep, self._needs_weights_because = before
            raise

    async def wake(self) -> None:
        if self._asleep:
            await self._command(Wake())
            self._asleep = False

    def retire(self) -> None:
        """The server is draining. No admin call will come that could end a pause."""
        self._retiring = True
        if not self._lock.locked():
            self._publish()

    async def probe(self) -> None:
        """Gives the watchdogs something to time while requests wait and there are no steps."""
        while True:
            await asyncio.sleep(_PROBE_EVERY_S)
            if self._engine.holding and not self._engine.commands:
                with contextlib.suppress(Refusal):  # the engine has closed
                    await self._engine.command(Probe())

    async def _stop(self, mode: Mode) -> None:
        engine = self._engine
        engine.holding = True
        if mode == api.PAUSE_MODE_ABORT:
            engine.fail_all(engine.submitted(), "the request was aborted for a pause")
        if not self._stopped:
            while mode != api.PAUSE_MODE_KEEP and engine.submitted():
                await asyncio.sleep(_DRAIN_POLL_S)
            self._stopped = True
            await self._command(Pause())

    def _publish(self) -> None:
        engine, refusal = self._engine, None
        if self._asleep:
            self.state, refusal = api.SERVER_STATE_ASLEEP, "the server is asleep"
        elif cause := self._needs_weights_because:
            self.state, refusal = api.SERVER_STATE_NEEDS_WEIGHTS, f"the server is paused: {cause}"
        else:
            paused = self._asked_to_pause
            self.state = api.SERVER_STATE_PAUSED if paused else api.SERVER_STATE_SERVING
        if self._retiring and self.state != api.SERVER_STATE_SERVING:
            refusal = "the server is shutting down in a pause"
            engine.fail_all(engine.live.values(), refusal)
        engine.suspended_because = refusal
        self._on_ready(refusal is None)

    async def _command(self, command: Command) -> None:
        """Outlasts a cancellation, since the workers may be reading what the caller would close."""
        task = asyncio.create_task(self._engine.command(command))
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            await asyncio.gather(task, return_exceptions=True)
            raise
