"""Which failures a bulk caller outlasts, and for how long."""

import random
import time
from typing import Final

from grpc import StatusCode

from headrace.client.errors import HeadraceError

PATIENCE_S: Final = 600.0

_PAUSE_S = (0.25, 1.0)
_OUTAGES = (StatusCode.UNAVAILABLE, StatusCode.CANCELLED)
# These say nothing of the request, so each later one would fail too.
_FATAL = (StatusCode.UNAUTHENTICATED, StatusCode.PERMISSION_DENIED)
_DOUBTFUL_RETRIES = 2


def is_too_large(error: HeadraceError) -> bool:
    """gRPC gives this the status of an overload, and a proxy's overload has no pushback either."""
    return error.code is StatusCode.RESOURCE_EXHAUSTED and "larger than max" in error.details


def is_doubtful(error: HeadraceError) -> bool:
    """It comes from a broken connection, or else from a request that would fail every time."""
    return error.code in (StatusCode.INTERNAL, StatusCode.UNKNOWN)


class Retrying:
    def __init__(self, patience_s: float) -> None:
        if not patience_s >= 0:
            raise ValueError(f"patience_s must be at least 0, not {patience_s}")
        self.outage: HeadraceError | None = None  # the latest failure, until a server answers
        self._patience_s = patience_s
        self._outage_began = 0.0

    def succeeded(self) -> None:
        self.outage = None

    def pause_s(self, error: HeadraceError, doubts: int) -> float | None:
        """When to try again, or None if the error is the request's own. Raises it to end all.

        `doubts` counts the request's earlier failures that were doubtful.
        """
        if error.code in _FATAL:
            raise error
        if error.code is StatusCode.RESOURCE_EXHAUSTED and not is_too_large(error):
            self.outage = None  # a busy server is worth any wait
        elif error.code in _OUTAGES:
            if self.outage is None:
                self._outage_began = time.monotonic()
            self.outage = error
            if time.monotonic() - self._outage_began >= self._patience_s:
                raise error
        elif not is_doubtful(error) or doubts >= _DOUBTFUL_RETRIES:
            self.outage = None  # a refusal is an answer too
            return None
        return error.retry_after_s or random.uniform(*_PAUSE_S)
