"""Draws docs/traffic.svg, from the table `traffic_vllm` of docs/results.json.

python -m tests.bench.traffic_plot
"""

from matplotlib import rcParams
from matplotlib.figure import Figure

from tests.bench.publish import TABLES
from tests.e2e.serving import ROOT

PANELS = {
    "First token, p99": "Time to first token",
    "Gap, p99": "Gap between tokens",
    "Whole request, p99": "Whole request",
}
ENGINES = "Headrace", "vLLM 0.35.0"  # in the order of each cell


def main():
    header, *rows = TABLES["traffic_vllm"]["rows"]
    rates = [int(row[0]) for row in rows]
    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "the same file each time"})
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    for panel, (column, title) in zip(figure.subplots(1, 3), PANELS.items(), strict=True):
        cells = [row[header.index(column)].replace(",", "").split(" / ") for row in rows]
        for engine, ms in zip(ENGINES, zip(*cells, strict=True), strict=True):
            panel.plot(rates, [*map(float, ms)], "o-", label=engine)
        panel.set(title=f"{title}: p99, ms", xlabel="requests/s", xticks=rates, ylim=0)
        panel.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False, loc="lower right")
    figure.savefig(ROOT / "docs/traffic.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
