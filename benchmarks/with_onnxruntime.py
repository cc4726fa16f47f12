"""The large predictions in ONNX Runtime, from PyTorch's export, with every graph optimisation on."""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import workloads
from benchmarks.machine import available_cores
from benchmarks.step import Prediction, Step
from benchmarks.workloads import Arrays, Sizes


def export(name: str, sizes: Sizes, path: str) -> None:
    import torch

    from benchmarks import with_torch

    _, _, weights, data = workloads.problem(name, **sizes)
    model = with_torch.loaded(name, sizes, weights).eval()
    torch.onnx.export(model, (torch.tensor(data[0]),), path, input_names=["input"], dynamo=False)


def build(name: str, sizes: Sizes, weights: Arrays, data: tuple[np.ndarray, ...], mode: str = "compiled") -> Step:
    """Another process exports the model, so that PyTorch's memory is not counted. The first call optimises it."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        command = [sys.executable, "-m", __name__, json.dumps([name, sizes, str(path)])]
        subprocess.run(command, cwd=Path(__file__).parents[1], check=True)
        model = path.read_bytes()

    @functools.cache
    def session() -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = len(available_cores())
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])

    return Prediction(lambda sample: session().run(None, {"input": sample})[0], data, np.asarray)


if __name__ == "__main__":
    export(*json.loads(sys.argv[1]))
