"""Charts of a run: the README's bars, and reverse against forward mode."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from benchmarks import report
from benchmarks.measure import Record

COLOURS = {
    "gradkiln": "#d9480f",
    "jax.jit": "#1971c2",
    "PyTorch": "#495057",
    "torch.compile": "#adb5bd",
    "ONNX Runtime": "#2f9e44",
    "NumPy": "#7048e8",
}
BAR_INCHES = 0.14


def bars_of(record: Record) -> dict[str, float]:
    """The seconds of each library that is drawn."""
    results = report.finished(record)
    return {label: results[label]["seconds"] for label in COLOURS if label in results}


def height(records: list[Record]) -> int:
    """In bars, with a gap of one after each workload."""
    return sum(len(bars_of(record)) + 1 for record in records)


def panel(axes: Axes, records: list[Record]) -> None:
    position, middles = 0, []
    for record in records:
        fastest, bars = min(peer["seconds"] for peer in report.peers(record)), bars_of(record)
        middles.append(position + (len(bars) - 1) / 2)
        for label, seconds in bars.items():
            is_ours, speed = label == report.OURS, fastest / seconds
            note = f"{report.microseconds(seconds)} µs" + f", {speed:.1f}×" * is_ours
            bar = axes.barh(position, speed, 1, color=COLOURS[label])
            axes.bar_label(bar, [note], padding=3, fontsize=7.5, fontweight="bold" if is_ours else "normal")
            position += 1
        position += 1
    axes.set_yticks(middles, [record["title"] for record in records])
    axes.set_ylim(position - 1, -1)
    axes.margins(x=0.35)
    axes.spines[["top", "right"]].set_visible(False)


def speeds(run: Record) -> Figure:
    """Each library's speed on each workload, as a multiple of the fastest peer's. Each family has its own scale."""
    records = [record for record in run["records"] if report.peers(record)]
    families = list(report.families(records).items())
    columns = [column for column in (families[:1], families[1:]) if column]
    heights = [[height(family) for _, family in column] for column in columns]
    figure = Figure(figsize=(6 + 2 * len(columns), 1.8 + BAR_INCHES * max(map(sum, heights))), layout="constrained")
    for cell, column, ratios in zip(figure.add_gridspec(1, len(columns)), columns, heights):
        for place, (title, family) in zip(cell.subgridspec(len(column), 1, height_ratios=ratios), column):
            axes = figure.add_subplot(place)
            panel(axes, family)
            if len(families) > 1:
                axes.set_title(title, fontsize=10)
        axes.set_xlabel("Speed relative to the fastest peer (longer is faster)")
    keys = [Patch(color=colour, label=label) for label, colour in COLOURS.items() if label in report.labels_of(records)]
    figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
    return figure


def modes(run: Record) -> Figure:
    """The time of one gradient against the number of parameters."""
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    records = [record for record in run["records"] if "parameters" in record]
    for label, colour in zip(("reverse", "forward"), COLOURS.values()):
        timed = [record for record in records if label in report.finished(record)]
        times = [record["results"][label]["seconds"] * 1e6 for record in timed]
        axes.loglog([record["parameters"] for record in timed], times, "o-", color=colour, label=f"{label} mode")
    axes.set(xlabel="Parameters of the LSTM", ylabel="Microseconds for one gradient")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def draw(run: Record, path: Path) -> None:
    """Writes the run's chart, in the format that the path's suffix names."""
    figure = modes(run) if run["suite"] == "design" else speeds(run)
    figure.suptitle(report.describe_machine(run["machine"]), fontsize=9)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Text stays text, and the same run gives the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gradkiln"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
