"""Draws the charts for the readings in a folder. It runs in the peers' environment, which has Matplotlib."""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from benchmarks.tables import column

OURS, OTHER, OVER = "#1b6ca8", "#a9b1b8", "#c8553d"


def bars(axes, rows, path, title, label="{:.2f}".format, limit=None):
    """The bar is the median, and the line runs from the lowest repeat to the highest."""
    readings = [column(each, path) for each in rows.values()]
    for place, (name, values) in enumerate(zip(rows, readings, strict=True)):
        middle = median(values)
        colour = OURS if name.startswith("orchestrator") else OVER if limit and middle > limit else OTHER
        axes.barh(name, middle, 0.66, color=colour)
        axes.hlines(place, min(values), max(values), color="#222222", linewidth=1)
        end = (max(*values, limit or 0), place)
        axes.annotate(label(middle), end, xytext=(5, 0), textcoords="offset points", va="center")
    if limit:
        axes.axvline(limit, color="#222222", linestyle=":", linewidth=1)
    axes.set(xlim=(0, 1.22 * max(map(max, readings))), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.set_title(title, loc="left", fontsize=11)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def cpu(figure, burst, paced):
    left, right = figure.subplots(1, 2, sharey=True)
    figure.suptitle("CPU milliseconds per streamed turn, 100 agents", fontweight="bold")
    bars(left, burst, ["cpu_ms"], "Each reply in one write")
    bars(right, paced, ["cpu_ms"], "Chunks 20 ms apart")
    for axes in (left, right):
        axes.set_xlim(0, max(left.get_xlim()[1], right.get_xlim()[1]))


def growth(figure, memory, growth):
    left, right = figure.subplots(1, 2, sharey=True)
    figure.suptitle("More agents, longer runs", fontweight="bold")
    bars(left, memory, ["kb_per_agent"], "KB for each added agent", "{:.0f}".format)
    bars(right, growth, ["turn_200_ms"], "CPU milliseconds for one agent's turn 200")


def safety(figure, safety):
    figure.suptitle("The provider's invoice for 64 agents under a limit of \\$1 (dotted)", fontweight="bold")
    titles = {"plain": "Nothing goes wrong", "cut": "One stream in three is cut", "unpriced": "A model with no price"}
    panels = figure.subplots(1, 3, sharey=True)
    for axes, (scenario, title) in zip(panels, titles.items(), strict=True):
        bars(axes, safety, [scenario, "invoice_usd"], title, "\\${:.3f}".format, limit=1)
    for axes in panels:
        axes.set_xlim(0, 1.35 * max(each["invoice_usd"] for each in safety["no limit"][0].values()))


def commits(figure, commits):
    figure.suptitle("Requests per second on one record (processes x agents)", fontweight="bold")
    panels = figure.subplots(1, 2, sharey=True)
    for axes, record in zip(panels, ("SQLite", "PostgreSQL"), strict=True):
        rows = {name.partition(", ")[2]: each for name, each in commits.items() if name.startswith(record)}
        rows = dict(sorted(rows.items(), key=lambda row: row[0].partition(" x ")[2], reverse=True))
        bars(axes, rows, ["requests_per_second"], record, "{:,.0f}".format)
    for axes in panels:
        axes.set_xlim(0, max(each.get_xlim()[1] for each in panels))


def main(folder):
    readings = {path.stem: json.loads(path.read_text()) for path in folder.glob("*.json")}
    charts = {cpu: ("burst", "paced"), growth: ("memory", "growth"), safety: ("safety",), commits: ("commits",)}
    for draw, parts in charts.items():
        if readings.keys() >= set(parts):
            figure = Figure(figsize=(10, 3.6), layout="constrained")
            draw(figure, *(readings[part] for part in parts))
            figure.savefig(folder / f"benchmark-{draw.__name__}.png", dpi=130)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
