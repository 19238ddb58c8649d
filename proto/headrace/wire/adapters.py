"""LoRA adapters, and the commands that change them."""

from msgspec import Struct


class Adapter(Struct, frozen=True, array_like=True):
    """A LoRA adapter, as it was loaded once."""

    slot: int
    version: int  # made by the server, never reused


class FillAdapter(Struct, tag=True, array_like=True):
    slot: int
    folder: str


AdapterCommand = FillAdapter
