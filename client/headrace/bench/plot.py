"""A report as a picture. Needs matplotlib, from the extra `plot`."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headrace.bench.report import BenchReport, Latency


def draw(report: BenchReport, file: Path) -> None:
    results = report.results
    figure = Figure(figsize=(max(10, 2.2 * len(results)), 4), layout="constrained")
    figure.suptitle(f"{report.server['model']} on {report.server['device']}", parse_math=False)
    rate, first, between = panels = figure.subplots(1, 3)
    places = range(len(results))
    bars = rate.bar(places, [result.tokens_per_s for result in results])
    rate.bar_label(bars, fmt="{:,.0f}", fontsize=8)
    rate.set_title("Output tokens/s")
    _draw_latencies(first, "Time to first token, ms", [r.first_token_ms for r in results])
    _draw_latencies(between, "Time between tokens, ms", [r.between_tokens_ms for r in results])
    for panel in panels:
        panel.set_xticks(places, [result.workload.name for result in results])
        panel.margins(y=0.12)
        panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=130)


def _draw_latencies(panel: Axes, title: str, latencies: Sequence[Latency | None]) -> None:
    known = {place: latency for place, latency in enumerate(latencies) if latency is not None}
    for name, shift in (("p50", -0.2), ("p99", 0.2)):
        heights = [getattr(latency, name) for latency in known.values()]
        bars = panel.bar([place + shift for place in known], heights, width=0.4, label=name)
        panel.bar_label(bars, fmt=lambda ms: f"{ms:.1f}" if ms < 100 else f"{ms:.0f}", fontsize=7)
    panel.set_title(title)
    panel.legend(frameon=False, ncols=2, loc="upper left")
