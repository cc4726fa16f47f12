"""Time gradkiln beside PyTorch, JAX and ONNX Runtime. Run it on an otherwise idle machine.

The exit status is 1 if results disagree or a library fails.
"""

import argparse
import compileall
import importlib.util
import json
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import machine, report, suites, workloads
from benchmarks.measure import Effort, Record

QUICK = {"rounds": 8, "warm_start": False}


def parse() -> argparse.Namespace:
    listing = "\n".join(f"  {name:<10} {suite.__doc__}" for name, suite in suites.SUITES.items())
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", nargs="?", default="all", choices=suites.SUITES, help="default: all")
    add("--workloads", nargs="+", choices=workloads.WORKLOADS, metavar="NAME", help="only these, of %(choices)s")
    add(
        "--peers",
        nargs="*",
        choices=suites.PEERS,
        help="may be none (default: all but torch.compile; in the suite pytorch, it alone)",
    )
    add("--torch-compile", action="store_true", help="add torch.compile, which is slow to build, to the peers")
    add("--peers-only", action="store_true", help="leave gradkiln out")
    add("--quick", action="store_true", help="fewer bursts, and no warm start")
    add("--rounds", type=int, help=f"bursts for each process (default: {Effort.rounds})")
    add("--timeout", type=float, default=Effort.timeout_seconds, help="seconds for one build or burst (%(default)s)")
    add("--json", type=Path, help="where to write the results (default: build/benchmarks/SUITE.json)")
    add("--chart", type=Path, help="draw the suite's chart there, as SVG or PNG")
    add("--show", type=Path, metavar="JSON", help="report on an earlier run instead of measuring")
    options = parser.parse_args()
    if options.peers is None:
        options.peers = ["torch.compile"] if options.suite == "pytorch" else ["torch", "jax", "onnxruntime"]
    if options.rounds is not None and options.rounds < 1:
        parser.error(f"--rounds got {options.rounds}; give at least 1")
    if options.chart and options.suite in ("scaling", "pytorch"):
        parser.error(f"the {options.suite} suite has no chart; leave out --chart")
    return options


def measure(options: argparse.Namespace) -> Record:
    # pip has done this for the peers, but does not for a checkout.
    compileall.compile_dir(Path(importlib.util.find_spec("gradkiln").origin).parent, quiet=1)
    settings = (QUICK if options.quick else {}) | ({"rounds": options.rounds} if options.rounds else {})
    effort = Effort(**settings, timeout_seconds=options.timeout)
    wanted = {*options.peers, *["torch.compile"] * options.torch_compile}
    peers = [peer for name, peer in suites.PEERS.items() if name in wanted]
    plan = suites.Plan(options.workloads, peers, options.peers_only, effort)
    run = {"suite": options.suite, "machine": machine.describe(), "effort": asdict(effort), "records": []}
    if options.suite == "scaling":
        run["import_seconds"] = suites.import_seconds(effort.rounds)

    path = options.json or Path("build", "benchmarks", f"{options.suite}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    for record in suites.SUITES[options.suite](plan):
        print(report.progress(record), file=sys.stderr)
        run["records"].append(record)
        # An interrupted run keeps what it has measured.
        path.write_text(json.dumps(run, indent=1) + "\n")
    if not run["records"]:
        sys.exit(f"The suite {options.suite} has none of the workloads {options.workloads}; choose another suite.")
    print(f"Wrote {path}\n", file=sys.stderr)
    return run


def main() -> None:
    options = parse()
    run = json.loads(options.show.read_text()) if options.show else measure(options)
    print(report.render(run))
    if faults := [fault for record in run["records"] for fault in report.faults(record)]:
        sys.exit("\nThe benchmark failed.\n" + "\n".join(faults))
    if options.chart:
        from benchmarks import charts

        charts.draw(run, options.chart)


if __name__ == "__main__":
    main()
