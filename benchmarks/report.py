"""A run's records as Markdown tables, which read well in a terminal too."""

import re
from collections.abc import Sequence

from benchmarks import workloads
from benchmarks.measure import Record

OURS = "gradkiln"
BRIDGED = "PyTorch under gk.jit"
MEBIBYTE = 2**20
# What PyTorch's code under `gk.jit` may take: this factor of our own version's time, and these seconds more.
BRIDGE_FACTOR, BRIDGE_SECONDS = 1.25, 10e-6


def finished(record: Record) -> dict[str, Record]:
    """The results of the contestants that ran to the end."""
    return {label: result for label, result in record["results"].items() if "failure" not in result}


def peers(record: Record) -> list[Record]:
    return [result for label, result in finished(record).items() if label != OURS]


def ratio(record: Record) -> float | None:
    """The fastest peer's time divided by ours."""
    if OURS not in finished(record) or not peers(record):
        return None
    return min(result["seconds"] for result in peers(record)) / record["results"][OURS]["seconds"]


def faults(record: Record) -> list[str]:
    """What fails the benchmark: results that disagree, or a library that must run and did not."""
    found = [
        f"{record['title']}: {label} {result['failure']}"
        for label, result in record["results"].items()
        if "failure" in result and not result["tolerated"]
    ]
    if not record["agree"]:
        values = {label: (result["dtype"], result["checked_results"]) for label, result in finished(record).items()}
        found.append(f"{record['title']}: results differ by {record['difference']:.1e}; after ten steps, {values}")
    return found


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.{2 if seconds < 1e-5 else 1 if seconds < 1e-4 else 0}f}"


def time_cell(result: Record | None) -> str:
    if result is None:
        return "not run"
    if "failure" in result:
        return (
            "timed out" if result["failure"].startswith("timed out") else "refuses" if result["tolerated"] else "fails"
        )
    return f"{microseconds(result['seconds'])} ({result['cores']})"


def progress(record: Record) -> str:
    return f"{record['title']}: " + "; ".join(f"{label} {time_cell(each)}" for label, each in record["results"].items())


def table(caption: str, rows: Sequence[dict[str, str]]) -> str:
    """Rows are dictionaries from heading to cell; a column that no row has is left out."""
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    lines = [headings, *([row.get(heading, "") for heading in headings] for row in rows)]
    first, *widths = (max(3, *map(len, column)) for column in zip(*lines))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    cells = ([line[0].ljust(first), *map(str.rjust, line[1:], widths)] for line in lines)
    return "\n".join([caption, "", *(f"| {' | '.join(line)} |" for line in cells)])


def labels_of(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(label for record in records for label in record["results"]))


def families(records: Sequence[Record]) -> dict[str, list[Record]]:
    """The records in groups that have the same peers."""
    titles = dict.fromkeys(workloads.NETWORKS, "Networks") | dict.fromkeys(workloads.ARRAYS, "Array programs")
    groups: dict[str, list[Record]] = {}
    for record in records:
        groups.setdefault(titles.get(record["name"], "Small steps"), []).append(record)
    return groups


def time_row(record: Record, labels: Sequence[str]) -> dict[str, str]:
    return {"": record["title"]} | {label: time_cell(record["results"].get(label)) for label in labels}


def times(records: Sequence[Record], machine: Record) -> str:
    rows = []
    for record in records:
        row = time_row(record, labels_of(records))
        if (measured := ratio(record)) is not None:
            row["ratio"] = f"{measured:.2f}×"
        if record["flops"] and (ours := finished(record).get(OURS)):
            peak = machine["peak_flops"] / (2 if ours["dtype"] == "float64" else 1)
            row["share of peak"] = f"{record['flops'] / ours['seconds'] / peak:.0%}"
        rows.append(row)
    caption = "Microseconds a call, best burst (cores used)."
    if any("ratio" in row for row in rows):
        caption += " The ratio is the fastest peer's time over gradkiln's."
    if any("share of peak" in row for row in rows):
        caption += "\nThe share of peak is gradkiln's rate in matrix products and convolutions over all cores' peak."
    return table(caption, rows)


def bridged_times(records: Sequence[Record]) -> str:
    rows = []
    for record in records:
        row, results = time_row(record, labels_of(records)), finished(record)
        if OURS in results and BRIDGED in results:
            limit = BRIDGE_FACTOR * results[OURS]["seconds"] + BRIDGE_SECONDS
            row |= {"limit": microseconds(limit), "share of the limit": f"{results[BRIDGED]['seconds'] / limit:.0%}"}
        rows.append(row)
    caption = f"The limit is {BRIDGE_FACTOR} times gradkiln's own time plus {BRIDGE_SECONDS * 1e6:.0f} µs."
    return table(f"Microseconds a call, best burst (cores used). {caption}", rows)


def bridged_starts(records: Sequence[Record]) -> str:
    rows = []
    for record in records:
        seconds = {label: result["three_calls_seconds"] for label, result in finished(record).items()}
        row = {"": record["title"]} | dict.fromkeys(labels_of(records), "")
        row |= {label: f"{own:.2f}" for label, own in seconds.items()}
        if BRIDGED in seconds and "torch.compile" in seconds:
            row["share of torch.compile's"] = f"{seconds[BRIDGED] / seconds['torch.compile']:.0%}"
        rows.append(row)
    return table("Seconds in the first three calls, which hold all compiling, with an empty cache.", rows)


def first_steps(records: Sequence[Record]) -> str:
    rows = []
    for record in records:
        results = finished(record)
        row = {"": record["title"]} | dict.fromkeys(labels_of(records), "")
        for label, result in results.items():
            row[label] = " / ".join(f"{result[key]:.2f}" for key in ("cold_seconds", "warm_seconds") if result[key])
        rows.append(row)
    return table("Seconds in the first call, with an empty / a warm cache.", rows)


def memory(records: Sequence[Record]) -> str:
    rows = []
    for record in records:
        row = {"": record["title"]} | dict.fromkeys(labels_of(records), "")
        row |= {label: f"{result['peak_bytes'] / MEBIBYTE:.0f}" for label, result in finished(record).items()}
        rows.append(row)
    return table("Peak resident memory of the process in MiB, without its children (a C compiler, say).", rows)


def growth(records: Sequence[Record]) -> str:
    def figures(result: Record) -> dict[str, float]:
        return {
            "microseconds a call": result["seconds"] * 1e6,
            "seconds in the first call": result["cold_seconds"],
            "MiB beyond the import": (result["peak_bytes"] - result["imported_bytes"]) / MEBIBYTE,
        }

    rows = []
    for record in records:
        measured = {label: figures(result) for label, result in finished(record).items()}
        for label, own in measured.items():
            base = None if label == OURS else measured.get(OURS)
            row = {"": record["title"] + f", {label}" * (label != OURS)}
            for heading, value in own.items():
                row[heading] = f"{value:,.2f}" + (f" ({value / base[heading]:.1f}×)" if base and base[heading] else "")
            rows.append(row)
    return table("gradkiln as the problem grows (and the factor of growth).", rows)


def refusals(records: Sequence[Record]) -> str:
    lines = []
    for record in records:
        for label, result in record["results"].items():
            if result.get("tolerated"):
                errors = re.findall(r"^[\w.]+: .*", result["failure"], re.MULTILINE) or result["failure"].splitlines()
                lines.append(f"{label} on {record['title']}: {errors[-1]}")
    return "\n".join(lines)


def describe_machine(machine: Record) -> str:
    return f"{machine['processor']}, {machine['cores']} cores, {machine['peak_flops'] / 1e9:.0f} GFLOP/s in float32"


def render(run: Record) -> str:
    """Everything that a run measured."""
    records, machine = run["records"], run["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    parts = [f"{describe_machine(machine)}; {versions}"]
    if run["suite"] in ("all", "workloads", "networks", "arrays"):
        for family in families(records).values():
            parts += [times(family, machine), first_steps(family), memory(family)]
    elif run["suite"] == "pytorch":
        parts += [bridged_times(records), bridged_starts(records)]
    elif run["suite"] == "scaling":
        ours, numpy = (run["import_seconds"][module] for module in (OURS, "numpy"))
        imports = f"Import: gradkiln {ours * 1e3:.0f} ms, NumPy {numpy * 1e3:.0f} ms; {ours / numpy:.2f}×"
        parts += [growth(records), imports]
    elif run["suite"] == "design":
        names = dict.fromkeys(record["name"] for record in records)
        parts += [times([record for record in records if record["name"] == name], machine) for name in names]
    else:
        parts += [times(family, machine) for family in families(records).values()]
    return "\n\n".join(filter(None, [*parts, refusals(records)]))
