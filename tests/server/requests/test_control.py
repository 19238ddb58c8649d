import asyncio
from types import SimpleNamespace

import pytest

from headrace.server.requests import control as controls
from headrace.v1 import admin_pb2 as api
from headrace.wire.commands import Probe
from headrace.wire.weights import Folder


def test_the_watchdog_hears_from_the_engine_after_an_update_gave_up_in_its_drain(monkeypatch):
    """Requests are held, but the scheduler was never paused, and has no steps to report."""
    monkeypatch.setattr(controls, "_PROBE_EVERY_S", 0)

    async def first_command():
        sent = asyncio.Queue()
        engine = SimpleNamespace(submitted=lambda: ["running"], commands=[], command=sent.put)
        control = controls.Control(engine, lambda _: None)
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0), control.turn():
                with control.updating():
                    await control.fill(Folder("new"), "", api.PAUSE_MODE_DRAIN)
        assert control.state == api.SERVER_STATE_NEEDS_WEIGHTS and engine.holding
        probing = asyncio.create_task(control.probe())
        for _ in range(3):
            await asyncio.sleep(0)
        probing.cancel()
        return sent.get_nowait()

    assert asyncio.run(first_command()) == Probe()
