"""Which of the worker's slots each adapter's name stands for."""

import itertools
from collections.abc import Iterable, Set

from headrace.server.refusal import Refusal, Status, invalid
from headrace.wire.adapters import Adapter
from headrace.wire.errors import StartupError

_MAX_NAME_BYTES = 256


class AdapterSlots:
    """A request keeps the adapter that its name stood for when it reached the engine.

    So a slot is filled again only once neither a name nor a live request has it. Each load is a
    new version, under which nothing is cached.
    """

    def __init__(self, model_name: str, slots: int = 0, first: Iterable[str] = ()) -> None:
        self._model_name, self._slots = model_name, slots
        self._versions = itertools.count(1)
        self._by_name: dict[str, Adapter] = {}
        for name in first:
            try:
                self.publish(name, self.slot_for(name, frozenset()))
            except Refusal as refusal:
                raise StartupError(f"--lora: {refusal.details}") from None

    @property
    def names(self) -> list[str]:
        return sorted(self._by_name)

    def find(self, name: str) -> Adapter | None:
        """None for the base model. Safe to call from any thread."""
        if not name or name == self._model_name:
            return None
        if adapter := self._by_name.get(name):
            return adapter
        others = " and the adapters that it lists" * bool(self._by_name)
        reason = f"this server has only {self._model_name!r}{others}, not the model asked for"
        raise Refusal(Status.NOT_FOUND, reason, quote=name)

    def slot_for(self, name: str, in_use: Set[int]) -> int:
        """Where a new version may be loaded. `in_use` has the slots of the live requests."""
        if not self._slots:
            reason = "this server has no room for adapters: start it with --max-loras"
            raise Refusal(Status.FAILED_PRECONDITION, reason)
        if not (0 < len(name.encode(errors="replace")) <= _MAX_NAME_BYTES and name.isprintable()):
            raise invalid(f"an adapter's name is 1 to {_MAX_NAME_BYTES} printable bytes", name)
        if name == self._model_name:
            raise invalid("an adapter cannot have the base model's name", name)
        unnamed = set(range(self._slots)) - {each.slot for each in self._by_name.values()}
        if free := unnamed - in_use:
            return min(free)
        remedy = "requests on an unloaded or replaced adapter end" if unnamed else "one is unloaded"
        reason = f"the {self._slots} slots of --max-loras are taken until {remedy}"
        raise Refusal(Status.RESOURCE_EXHAUSTED, reason)

    def publish(self, name: str, slot: int) -> None:
        self._by_name[name] = Adapter(slot, next(self._versions))

    def withdraw(self, name: str) -> None:
        if not self._by_name.pop(name, None):
            raise Refusal(Status.NOT_FOUND, "no adapter has this name", quote=name)
