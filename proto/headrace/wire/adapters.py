"""LoRA adapters. The server gives each a name and one of the worker's slots."""

from pathlib import Path

from msgspec import Struct

from headrace.wire.errors import StartupError
from headrace.wire.settings import EngineSettings

NO_ADAPTER = -1  # in place of a slot


class Adapter(Struct, frozen=True, array_like=True):
    """A LoRA adapter, as it was loaded once."""

    slot: int
    version: int  # made by the server, never reused


class FillAdapter(Struct, tag=True, array_like=True):
    """No live request may have the slot."""

    slot: int
    folder: str


def first_adapters(settings: EngineSettings) -> dict[str, Path]:
    """Those of --lora, by name. They take the first slots, in order."""
    folders: dict[str, Path] = {}
    for given in settings.lora:
        name, _, path = given.partition("=")
        if not (name and path):
            raise StartupError(f"--lora takes NAME=PATH, not {given!r}")
        if name in folders:
            raise StartupError(f"--lora names {name!r} twice")
        if not (folder := Path(path).expanduser()).is_dir():
            raise StartupError(f"--lora {name!r}: {path} is not a folder")
        folders[name] = folder
    return folders


def count_slots(settings: EngineSettings) -> int:
    given = len(settings.lora)
    if settings.max_loras is None:
        return given + bool(given and settings.admin)  # a new version loads beside the old one
    if settings.max_loras < given:
        raise StartupError(f"--lora names {given} adapters, above --max-loras {settings.max_loras}")
    return settings.max_loras
