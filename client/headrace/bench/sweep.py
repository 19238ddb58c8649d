"""Finds the highest rate of requests that a server answers within a latency target."""

import math
from collections.abc import Callable

from msgspec import Struct

from headrace.bench.report import BenchResult, Sweep

# The search ends when the rates that passed and failed are this close,
_PRECISION = 1.05
# or when the first rate has been doubled, or halved, this often.
_MOST_DOUBLINGS = 6


class Target(Struct, frozen=True):
    """Limits on three 99th percentiles."""

    first_token_ms: float
    per_token_ms: float
    between_tokens_ms: float

    def is_met_by(self, result: BenchResult) -> bool:
        pairs = ((getattr(result, name), getattr(self, name)) for name in self.__struct_fields__)
        return not result.failures and all(got is None or got.p99 <= most for got, most in pairs)


def sweep(measure_at: Callable[[float], BenchResult], first_rate: float, target: Target) -> Sweep:
    """Doubles or halves the rate until the outcome changes, and then bisects."""
    passed, failed, rate = 0.0, math.inf, first_rate
    while failed > passed * _PRECISION and abs(math.log2(rate / first_rate)) <= _MOST_DOUBLINGS:
        if target.is_met_by(measure_at(rate)):
            passed = rate
        else:
            failed = rate
        rate = min(2 * passed or math.inf, math.sqrt(passed * failed) or failed / 2)
    return Sweep(
        target_ms={name: getattr(target, name) for name in target.__struct_fields__},
        passed_rate_per_s=passed or None,
        failed_rate_per_s=failed if failed < math.inf else None,
    )
