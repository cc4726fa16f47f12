"""Exported C against ONNX Runtime, predicting one sample on one thread: `python -m benchmarks.exported`.

The C is built with `-O2 -march=native`. ONNX Runtime gets PyTorch's export of the same weights, with every graph
optimisation on, and is timed with and without bound buffers; the faster counts. Each is called from Python, one call
a prediction. They take turns, and each keeps its best burst. The last column leaves Python out: a loop in C.
"""

import argparse
import ctypes
import io
import json
import os
import platform
import shlex
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import gradkiln as gk
from benchmarks import with_gradkiln, with_torch, workloads
from benchmarks.measure import TOLERANCES
from benchmarks.workloads import Problem

MODELS = {"mlp": "predict", "cnn": "cnn", "lstm": "lstm", "transformer": "transformer"}
REPEAT = """#include "model.h"
void repeat(model_workspace *workspace, const float *input, float *output, long count) {
  while (count--) model_run(workspace, input, output);
}
"""

Burst = Callable[[int], object]


def from_python(call: Callable[[], object]) -> Burst:
    def burst(count: int) -> None:
        for _ in range(count):
            call()

    return burst


def exported(problem: Problem, output: np.ndarray, folder: Path) -> dict[str, Burst]:
    model, sample = with_gradkiln.MODELS[problem.name](problem.sizes).eval(), problem.data[0]
    model.load_state_dict(problem.weights)
    workspace = np.zeros(gk.export_c(model, sample, path=folder).workspace_bytes, np.uint8)
    (folder / "repeat.c").write_text(REPEAT)
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    command = [*shlex.split(os.environ.get("CC", "cc")), "-O2", native, "-shared", "-fPIC", "model.c", "repeat.c"]
    subprocess.run([*command, "-lm", "-o", "model.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "model.so"))
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (workspace, sample, output)]
    if status := library.model_run(*pointers):
        raise RuntimeError(f"the exported {problem.name} returned {status}")
    return {
        "exported": from_python(partial(library.model_run, *pointers)),
        "exported_in_c": lambda count: library.repeat(*pointers, ctypes.c_long(count)),
    }


def runtime(problem: Problem) -> tuple[np.ndarray, dict[str, Burst]]:
    model, sample = with_torch.MODELS[problem.name](problem.sizes).eval(), problem.data[0]
    model.load_state_dict({name: torch.from_numpy(value) for name, value in problem.weights.items()})
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.from_numpy(sample),), file, input_names=["x"], output_names=["y"], dynamo=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    session = onnxruntime.InferenceSession(file.getvalue(), options, providers=["CPUExecutionProvider"])
    (expected,) = session.run(["y"], {"x": sample})
    binding = session.io_binding()
    binding.bind_cpu_input("x", sample)
    binding.bind_ortvalue_output("y", onnxruntime.OrtValue.ortvalue_from_shape_and_type(expected.shape, np.float32))
    return expected, {
        "run": from_python(partial(session.run, ["y"], {"x": sample})),
        "bound": from_python(partial(session.run_with_iobinding, binding)),
    }


def seconds_each(burst: Burst, count: int) -> float:
    start = time.perf_counter()
    burst(count)
    return (time.perf_counter() - start) / count


def compare(name: str, rounds: int) -> dict[str, float]:
    """Seconds for one prediction."""
    problem = workloads.problem(MODELS[name], batch=1)
    expected, bursts = runtime(problem)
    output = np.empty_like(expected)
    with tempfile.TemporaryDirectory() as folder:
        bursts |= exported(problem, output, Path(folder))
        if not np.abs(output - expected).max() <= TOLERANCES["float32"] * np.abs(expected).max():
            raise RuntimeError(f"the exported {name} and ONNX Runtime disagree")
        counts = {key: 1 + int(0.003 / seconds_each(burst, 50)) for key, burst in bursts.items()}
        times = [{key: seconds_each(burst, counts[key]) for key, burst in bursts.items()} for _ in range(rounds)]
    best = {key: min(own[key] for own in times) for key in bursts}
    return {"onnxruntime": min(best.pop("run"), best.pop("bound")), **best}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS), help="the models to run")
    parser.add_argument("--rounds", type=int, default=200, help="bursts of 3 ms for each (default: %(default)s)")
    parser.add_argument("--json", type=Path, help="also write the seconds to this file")
    arguments = parser.parse_args()
    print(f"| Model | ONNX Runtime {onnxruntime.__version__} | Exported C | Ratio | Exported C, called from C |")
    print("|---|--:|--:|--:|--:|")
    results = {}
    for name in arguments.only:
        results[name] = compare(name, arguments.rounds)
        theirs, ours, in_c = (1e6 * results[name][key] for key in ("onnxruntime", "exported", "exported_in_c"))
        print(f"| {name} | {theirs:.1f} µs | {ours:.1f} µs | {theirs / ours:.2f} | {in_c:.1f} µs |", flush=True)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
