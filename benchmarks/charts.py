"""Charts of a run: the README's bars, and reverse against forward mode."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.measure import Record

COLOURS = {"gradkiln": "#d9480f", "jax.jit": "#1971c2", "PyTorch": "#495057", "torch.compile": "#adb5bd"}


def speeds(run: Record) -> Figure:
    """Each library's speed on each workload, as a multiple of the fastest peer's."""
    records = [record for record in run["records"] if report.peers(record)]
    labels = [label for label in (*COLOURS, "NumPy") if label in report.labels_of(records)]
    figure = Figure(figsize=(8, 1.3 + 0.15 * len(records) * (len(labels) + 1)), layout="constrained")
    axes = figure.subplots()
    height = 1 / (len(labels) + 1)
    for slot, label in enumerate(labels):
        positions, lengths, notes = [], [], []
        for row, record in enumerate(records):
            if result := report.finished(record).get(label):
                speed = min(peer["seconds"] for peer in report.peers(record)) / result["seconds"]
                positions.append(row + (slot - (len(labels) - 1) / 2) * height)
                lengths.append(speed)
                notes.append(
                    f"{report.microseconds(result['seconds'])} µs" + f", {speed:.1f}×" * (label == report.OURS)
                )
        bars = axes.barh(positions, lengths, height, label=label, color=COLOURS.get(label))
        axes.bar_label(bars, notes, padding=3, fontsize=7.5, fontweight="bold" if label == report.OURS else "normal")
    axes.set_yticks(range(len(records)), [record["title"] for record in records])
    axes.set_ylim(len(records) - 0.5, -0.5)
    axes.margins(x=0.18)
    axes.set_xlabel("Speed relative to the fastest peer (longer is faster)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(labels), frameon=False)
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
