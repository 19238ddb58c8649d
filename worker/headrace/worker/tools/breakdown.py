"""Where a step's time goes, as a table and as a chart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

GAPS = "(gaps between launches)"
_NAME_CHARS = 44
_MOST_BARS = 14


class Interval(NamedTuple):
    name: str
    start_s: float
    end_s: float


class KernelTime(NamedTuple):
    """What one kernel takes in one step."""

    name: str
    launches: float
    seconds: float
    bytes: int | None


def attribute(
    spans: Iterable[Interval], steps: int, known_bytes: Mapping[str, int]
) -> list[KernelTime]:
    """Kernels overlap, so each is charged the time by which it ends later than the one before.

    `known_bytes` are those of one launch.
    """
    ordered = sorted(spans, key=lambda span: span.end_s)
    seconds: dict[str, float] = defaultdict(float)
    launches = Counter(span.name for span in ordered)
    now = ordered[0].start_s
    for name, start_s, end_s in ordered:
        seconds[GAPS] += max(0, start_s - now)
        launches[GAPS] += start_s > now
        seconds[name] += end_s - max(start_s, now)
        now = end_s
    read = {name: size * launches[name] // steps for name, size in known_bytes.items()}
    return [
        KernelTime(name, launches[name] / steps, total / steps, read.get(name))
        for name, total in sorted(seconds.items(), key=lambda item: -item[1])
    ]


@dataclass(frozen=True, kw_only=True)
class Breakdown:
    kernels: list[KernelTime]
    step_s: float  # without the tracer, which slows launches
    step_bytes: int
    step_flops: float
    bytes_per_s: float  # the card's limits, as measured
    flops_per_s: float

    @property
    def summary(self) -> str:
        limit_s = max(self.step_bytes / self.bytes_per_s, self.step_flops / self.flops_per_s)
        return (
            f"{self.step_s * 1e3:.3f} ms a step: {limit_s / self.step_s:.0%} of the roofline\n"
            f"({self.step_bytes / 1e9:.2f} GB at {self.bytes_per_s / 1e12:.2f} TB/s, "
            f"{self.step_flops / 1e12:.2f} TFLOP at {self.flops_per_s / 1e12:.0f} TFLOP/s)"
        )

    def table(self) -> str:
        rows = [("kernel, as traced", "launches", "us each", "us a step", "MB", "of limit")]
        for name, launches, seconds, size in self.kernels:
            times = f"{seconds / (launches or 1) * 1e6:.1f}", f"{seconds * 1e6:.0f}"
            read = ("", "")
            if size and seconds:
                read = f"{size / 1e6:.0f}", f"{size / self.bytes_per_s / seconds:.0%}"
            rows.append((_shorten(name), f"{launches:.0f}", *times, *read))
        lines = (row[0].ljust(_NAME_CHARS) + "".join(c.rjust(10) for c in row[1:]) for row in rows)
        return "\n".join([*lines, self.summary])

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        shown = self.kernels[:_MOST_BARS][::-1]
        figure = Figure((9, 1.5 + 0.3 * len(shown)), layout="constrained")
        axes, places = figure.subplots(), range(len(shown))
        axes.barh(places, [each.seconds * 1e6 for each in shown], label="as traced")
        limits = [(each.bytes or 0) / self.bytes_per_s * 1e6 for each in shown]
        axes.barh(places, limits, height=0.35, label="its bytes at the card's rate")
        axes.set_yticks(places, [_shorten(each.name) for each in shown], parse_math=False)
        axes.set(xlabel="microseconds a step", title=self.summary)
        axes.legend(loc="lower right")
        figure.savefig(path)


def _shorten(name: str) -> str:
    return name.removeprefix("void ")[:_NAME_CHARS]
