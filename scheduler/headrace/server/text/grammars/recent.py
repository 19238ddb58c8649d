"""A bounded cache that says what it holds, so that a caller can tell quick work from slow."""

import threading
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Recent(Generic[Value]):
    """Safe to call from any thread. Only `keep` counts as a use."""

    def __init__(self, most: int) -> None:
        self._values: dict[bytes, Value] = {}  # the least recently used first
        self._most, self._lock = most, threading.Lock()

    def get(self, key: bytes) -> Value | None:
        return self._values.get(key)

    def keep(self, key: bytes, value: Value) -> None:
        with self._lock:
            self._values.pop(key, None)
            self._values[key] = value
            if len(self._values) > self._most:
                del self._values[next(iter(self._values))]
