"""What a benchmark found, as JSON and as a table. docs/client.md explains each field."""

from datetime import datetime
from typing import Any

from msgspec import Struct, json

from headrace.bench.workloads import BenchSampling, Workload

# Raised when a field goes away or changes its meaning, but not for a new field.
REPORT_VERSION = 1


class Latency(Struct, frozen=True):
    p50: float
    p99: float
    longest: float | None = None  # reports of release 0.1.0 lack it


class BenchResult(Struct, frozen=True, kw_only=True):
    workload: Workload
    processes: int
    tokens_per_s: float
    round_s: list[float]
    spread: float
    first_token_ms: Latency
    between_tokens_ms: Latency | None
    prefill_ms: float | None
    step_ms: float | None
    tokens_per_response: float
    cached_share: float
    failures: dict[str, int]
    per_token_ms: Latency | None = None  # of a request, after its first token
    whole_ms: Latency | None = None


class Sweep(Struct, frozen=True, kw_only=True):
    target_ms: dict[str, float]
    passed_rate_per_s: float | None  # the highest that met the target
    failed_rate_per_s: float | None  # the lowest that did not


class BenchReport(Struct, kw_only=True):
    version: int = REPORT_VERSION
    started_at: datetime
    server: dict[str, Any]  # its answer to GetModelInfo
    sampling: BenchSampling
    results: list[BenchResult] = []
    sweep: Sweep | None = None

    def to_json(self) -> bytes:
        return json.format(json.encode(self)) + b"\n"


_ROW = "{:<8} {:>19} {:>9} {:>6} {:>17} {:>15} {:>10} {:>8}"
TABLE_HEADER = "\n".join(
    _ROW.format(*cells)
    for cells in [
        ("", "prompt/output", "", "", "first token ms", "between ms", "prefill", "step"),
        ("workload", "x load", "tokens/s", "spread", "p50 / p99", "p50 / p99", "ms", "ms"),
    ]
)


def table_row(result: BenchResult) -> str:
    shape, first, between = result.workload, result.first_token_ms, result.between_tokens_ms
    load = shape.streams or f"{shape.rate_per_s:.4g}/s"
    turns = f"{shape.turns} x " if shape.turns > 1 else ""
    row = _ROW.format(
        shape.name,
        f"{turns}{shape.prompt_tokens}/{shape.output_tokens} x {load}",
        f"{result.tokens_per_s:,.1f}",
        f"{result.spread:.1%}" if len(result.round_s) > 1 else "-",
        f"{first.p50:.1f} / {first.p99:.1f}",
        "-" if between is None else f"{between.p50:.2f} / {between.p99:.2f}",
        "-" if result.prefill_ms is None else f"{result.prefill_ms:.1f}",
        "-" if result.step_ms is None else f"{result.step_ms:.3f}",
    )
    if shape.rate_per_s and between and result.per_token_ms:
        row += f"  p99 a token {result.per_token_ms.p99:.1f}, longest gap {between.longest:.0f}"
    failed = ", ".join(f"{count} {status}" for status, count in result.failures.items())
    return f"{row}  failed: {failed}" if failed else row


def sweep_line(sweep: Sweep) -> str:
    passed, failed = sweep.passed_rate_per_s, sweep.failed_rate_per_s
    if not passed:
        return f"The target is missed even at {failed:.4g} requests/s."
    ending = f"it is missed at {failed:.4g}" if failed else "no higher rate was tried"
    return f"The target is met at {passed:.4g} requests/s; {ending}."
