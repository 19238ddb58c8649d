"""Loads and unloads adapters while the server runs."""

import logging
from dataclasses import dataclass

from headrace.server.refusal import invalid
from headrace.server.requests.adapter_slots import AdapterSlots
from headrace.server.requests.engine import Engine
from headrace.wire.adapters import FillAdapter

log = logging.getLogger(__name__)

_MAX_PATH_CHARS = 4096


@dataclass(frozen=True)
class Adapters:
    """It takes one call at a time. Each raises a Refusal if it changed nothing."""

    slots: AdapterSlots
    engine: Engine

    async def load(self, name: str, folder: str) -> None:
        """A name that is taken serves its old version until the new one is whole."""
        if not 0 < len(folder) <= _MAX_PATH_CHARS:
            raise invalid(f"folder must have 1 to {_MAX_PATH_CHARS} characters")
        adapters = (each.request.adapter for each in self.engine.live.values())
        slot = self.slots.slot_for(name, {each.slot for each in adapters if each})
        await self.engine.command(FillAdapter(slot, folder))
        self.slots.publish(name, slot)
        log.info("loaded an adapter", extra={"adapter": name, "folder": folder})

    async def unload(self, name: str) -> None:
        self.slots.withdraw(name)
        log.info("unloaded an adapter", extra={"adapter": name})
