"""ORCA load reports, which balancers read from a call's trailers."""

import math
import time

from headrace.v1.inference_pb2 import GetLoadResponse
from headrace.v1.load_report_pb2 import LoadReport

_RATE_WINDOW_S = 10.0


class LoadReporter:
    def __init__(self) -> None:
        self._calls_per_s = 0.0
        self._updated_at = time.monotonic()

    def trailer(self, load: GetLoadResponse) -> tuple[str, bytes]:
        """The trailer of one call, which also counts towards the rate of calls."""
        now = time.monotonic()
        decay = math.exp((self._updated_at - now) / _RATE_WINDOW_S)
        self._calls_per_s = self._calls_per_s * decay + 1 / _RATE_WINDOW_S
        self._updated_at = now
        # The call that is ending counts too: balancers ignore a utilization of zero.
        batch_usage = (max(load.running, 1) + load.waiting) / load.max_running
        report = LoadReport(
            mem_utilization=load.kv_cache_usage,
            rps_fractional=self._calls_per_s,
            application_utilization=max(batch_usage, load.kv_cache_usage),
        )
        report.named_metrics["kv_cache_usage_perc"] = load.kv_cache_usage
        report.named_metrics["num_requests_running"] = load.running
        report.named_metrics["num_requests_waiting"] = load.waiting
        return "endpoint-load-metrics-bin", report.SerializeToString()
