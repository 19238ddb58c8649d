"""ORCA load reports, which balancers read from a call's trailers."""

import math
import struct
import time

TRAILER = "endpoint-load-metrics-bin"

# Field numbers of xds.data.orca.v3.OrcaLoadReport. Its stubs come only with all of Envoy's.
_MEM_UTILIZATION = 2
_RPS_FRACTIONAL = 6
_NAMED_METRICS = 8
_APPLICATION_UTILIZATION = 9
_RATE_WINDOW_S = 10.0


class LoadReporter:
    def __init__(self) -> None:
        self._calls_per_s = 0.0
        self._updated_at = time.monotonic()

    def report(self, running: int, waiting: int, max_running: int, kv_usage: float) -> bytes:
        """The trailer of one call, which also counts towards the rate of calls."""
        now = time.monotonic()
        decay = math.exp((self._updated_at - now) / _RATE_WINDOW_S)
        self._calls_per_s = self._calls_per_s * decay + 1 / _RATE_WINDOW_S
        self._updated_at = now
        # The call that is ending counts too: balancers ignore a utilization of zero.
        utilization = max((max(running, 1) + waiting) / max_running, kv_usage)
        return b"".join(
            (
                _double(_MEM_UTILIZATION, kv_usage),
                _double(_RPS_FRACTIONAL, self._calls_per_s),
                _named(b"kv_cache_usage_perc", kv_usage),
                _named(b"num_requests_running", running),
                _named(b"num_requests_waiting", waiting),
                _double(_APPLICATION_UTILIZATION, utilization),
            )
        )


def _double(field: int, value: float) -> bytes:
    return struct.pack("<Bd", field << 3 | 1, value)


def _short_bytes(field: int, value: bytes) -> bytes:
    return bytes((field << 3 | 2, len(value))) + value


def _named(name: bytes, value: float) -> bytes:
    return _short_bytes(_NAMED_METRICS, _short_bytes(1, name) + _double(2, value))
