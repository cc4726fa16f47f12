"""One library running one workload, in a process of its own.

It builds the step, then answers each line of its input, `[untimed calls, timed calls]`, with one line of JSON.
"""

import importlib
import json
import os
import sys
import time

from benchmarks import machine

SAMPLED_ELEMENTS = 256


def serve(library: str, mode: str, name: str, sizes: dict[str, int], cores: list[int]) -> None:
    # Whatever a library prints must not mix with the answers.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # Libraries size their thread pools as they are imported.
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    build = importlib.import_module(f"benchmarks.with_{library}").build
    imported_bytes = machine.peak_memory()
    step = build(*importlib.import_module("benchmarks.workloads").problem(name, **sizes), mode)
    print(json.dumps({"imported_bytes": imported_bytes}), file=answers)

    for line in sys.stdin:
        untimed, timed = json.loads(line)
        if untimed:
            step.run(untimed)
        start = time.perf_counter()
        result = step.run(timed)
        seconds = (time.perf_counter() - start) / timed
        # An odd stride does not stay in one column of a matrix.
        sample = result.ravel()[:: result.size // SAMPLED_ELEMENTS | 1]
        answer = {"seconds": seconds, "result": sample.tolist(), "dtype": result.dtype.name}
        print(json.dumps(answer | {"peak_bytes": machine.peak_memory()}), file=answers)
        del result, sample


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
