"""A report as a picture. Needs matplotlib, from the extra `plot`."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from headrace.bench.report import BenchReport, Latency

_CURVES = {
    "first_token_ms": "Time to first token, ms",
    "per_token_ms": "A request's time per token, ms",
    "between_tokens_ms": "Time between tokens, ms",
}


def draw(report: BenchReport, file: Path) -> None:
    results = report.results
    by_rate = len(results) > 1 and all(result.workload.rate_per_s for result in results)
    width = 10 if by_rate else max(10, 2.2 * len(results))
    figure = Figure(figsize=(width, 4), layout="constrained")
    figure.suptitle(f"{report.server['model']} on {report.server['device']}", parse_math=False)
    panels = figure.subplots(1, 3)
    (_draw_curves if by_rate else _draw_bars)(panels, report)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=130)


def _draw_curves(panels: Sequence[Axes], report: BenchReport) -> None:
    """Latency against the rate of requests."""
    by_rate = {result.workload.rate_per_s or 0: result for result in report.results}
    for panel, (field, title) in zip(panels, _CURVES.items(), strict=True):
        known = {rate: ms for rate in sorted(by_rate) if (ms := getattr(by_rate[rate], field))}
        for name in ("p50", "p99"):
            panel.plot([*known], [getattr(ms, name) for ms in known.values()], "o-", label=name)
        if report.sweep:
            panel.axhline(report.sweep.target_ms[field], color="gray", ls=":", label="target")
        panel.set(title=title, xlabel="requests/s", yscale="log")
        # Latencies often span less than two powers of ten, which alone would label too little.
        panel.yaxis.set_major_formatter(LogFormatter())
        panel.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        panel.legend(frameon=False)


def _draw_bars(panels: Sequence[Axes], report: BenchReport) -> None:
    results, (rate, first, between) = report.results, panels
    places = range(len(results))
    bars = rate.bar(places, [result.tokens_per_s for result in results])
    rate.bar_label(bars, fmt="{:,.0f}", fontsize=8)
    rate.set_title("Output tokens/s")
    for panel, field in ((first, "first_token_ms"), (between, "between_tokens_ms")):
        _draw_latencies(panel, _CURVES[field], [getattr(result, field) for result in results])
    for panel in panels:
        panel.set_xticks(places, [result.workload.name for result in results])
        panel.margins(y=0.12)


def _draw_latencies(panel: Axes, title: str, latencies: Sequence[Latency | None]) -> None:
    known = {place: latency for place, latency in enumerate(latencies) if latency is not None}
    for name, shift in (("p50", -0.2), ("p99", 0.2)):
        heights = [getattr(latency, name) for latency in known.values()]
        bars = panel.bar([place + shift for place in known], heights, width=0.4, label=name)
        panel.bar_label(bars, fmt=lambda ms: f"{ms:.1f}" if ms < 100 else f"{ms:.0f}", fontsize=7)
    panel.set_title(title)
    panel.legend(frameon=False, ncols=2, loc="upper left")
