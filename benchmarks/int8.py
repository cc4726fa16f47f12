"""The figures of docs/int8.md, each against its bound: python -m benchmarks.int8 --data FOLDER [PART...]

The folder has MLPerf Tiny's models in tflite/ and MNIST in mnist/. MiniLM is downloaded from Hugging Face.
"""

import argparse
import ctypes
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import gradkiln as gk
import gradkiln.nn.functional as F
from benchmarks import microcontroller
from gradkiln import nn, optim

LIVE_BYTES = {"keyword_spotting": 16_000, "visual_wake_words": 55_296, "anomaly_detection": 768}
"""The largest set of activations that are alive at once."""
KEYWORD_MULTIPLY_ADDS = 2_656_768
missed = []


def show(what, figure, bound):
    print(
        f"  {what:52} {round(figure, 2):>12,}   at most {bound:>10,}   {'ok' if figure <= bound else 'MISSED'}",
        flush=True,
    )
    missed.extend([what] * (not figure <= bound))


def on_cortex_m(export, file_bytes, live_bytes):
    """The instructions on the M4."""
    folder = export.files[0].parent
    show("workspace, bytes", export.workspace_bytes, 5 * live_bytes // 4 + 2048)
    for core in ("M0+", "M4"):
        flash, stack = microcontroller.build(folder, core)
        microcontroller.run(folder, "qemu-arm", "tested")
        show(f"{core}: self-test passed; stack < {stack:,}; flash, bytes", flash, file_bytes + 16 * 1024)
    return microcontroller.instructions(folder).total()


def on_this_machine(export):
    folder = export.files[0].parent
    microcontroller.run(folder, "cc", "-O2", "-shared", "-fPIC", "model.c", "-lm", "-o", "model.so")
    library, workspace = ctypes.CDLL(folder / "model.so"), np.zeros(export.workspace_bytes, np.uint8)

    def call(x, like):
        y = np.zeros_like(like)
        if library.model_run(*[ctypes.c_void_p(array.ctypes.data) for array in (workspace, x, y)]):
            raise SystemExit("the exported model failed")
        return y

    return call


def tiny(data, scratch):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    for name, live_bytes in LIVE_BYTES.items():
        path, random = data / "tflite" / f"{name}.tflite", np.random.default_rng(0)
        print(f"{path.name}, {path.stat().st_size:,} bytes")
        model, theirs = (
            gk.tflite.load(path),
            Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF),
        )
        theirs.allocate_tensors()
        shape = model.example_inputs()[0].shape
        inputs = [random.integers(-128, 128, shape).astype(np.int8) // (1 + trial % 8) for trial in range(100)]
        export = gk.export_c(model, inputs[0], path=scratch / name, target="scalar", self_test=True)
        compiled, exported, steps = gk.jit(model), on_this_machine(export), []
        for x in inputs:
            theirs.set_tensor(theirs.get_input_details()[0]["index"], x)
            theirs.invoke()
            expected = theirs.get_tensor(theirs.get_output_details()[0]["index"])
            steps.append(
                [abs(own.astype(int) - expected).max() for own in (compiled(x).numpy(), exported(x, expected))]
            )
        for form, most in zip(("compiled", "exported"), np.max(steps, 0)):
            show(f"{form}: steps from LiteRT on 100 inputs", most, 1)
        count = on_cortex_m(export, path.stat().st_size, live_bytes)
        print(f"  M4: {count:,} instructions")
        if name == "keyword_spotting":
            show("M4: instructions for each multiply-add", count / KEYWORD_MULTIPLY_ADDS, 3)


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        first, second = nn.Conv2d(before, after, 3, stride, 1), nn.Conv2d(after, after, 3, 1, 1)
        self.main = nn.Sequential(first, nn.BatchNorm2d(after), nn.ReLU(), second, nn.BatchNorm2d(after))
        self.side = nn.Conv2d(before, after, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.main(x) + self.side(x))


def resnet(data, scratch):
    """The layers of MLPerf Tiny's fourth model, with random weights. A block has three images of 16 KB alive."""
    blocks = Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)
    first = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()
    model = nn.Sequential(*first, *blocks, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(64, 10)).eval()
    random = np.random.default_rng(0)
    quantized = gk.quantize(model, [random.random((16, 3, 32, 32), np.float32)], int8_io=True)
    weights = sum(layer.weights for layer in quantized.report)
    print(f"ResNet-8 from gk.quantize, {weights:,} weights")
    x = random.integers(-128, 128, (1, 3, 32, 32)).astype(np.int8)
    export = gk.export_c(quantized, x, path=scratch / "resnet", target="scalar", self_test=True)
    print(f"  M4: {on_cortex_m(export, weights, 3 * 16 * 32 * 32):,} instructions")


def mnist(data, scratch):
    """The network of examples/mnist_cnn.py."""
    train, (images, labels) = gk.data.mnist(data / "mnist").standardized((1, 28, 28))
    first = nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)
    dense = nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)
    model = nn.Sequential(*first, *second, *dense)
    optimizer = optim.Adam(model.parameters(), lr=2e-3)
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    gk.fit(model, F.cross_entropy, optimizer, train, epochs=2, batch_size=50, scheduler=scheduler, progress=False)
    batches = np.split(np.asarray(train[0][:500]), 5)

    def accuracy(function):
        with gk.no_grad():
            found = [function(part).numpy().argmax(1) for part in np.split(np.asarray(images), 20)]
        return 100 * np.mean(np.concatenate(found) == np.asarray(labels))

    before = accuracy(gk.jit(model.eval()))
    print(f"MNIST CNN, {before:.2f}% of 10,000 test digits in float32")
    for form in ("int8", "weights only"):
        after = accuracy(gk.quantize(model, batches, weights_only=form != "int8"))
        show(f"{form}: {after:.2f}%; points lost", before - after, 0.3)


def minilm(data, scratch):
    import onnxruntime
    from huggingface_hub import hf_hub_download

    paths = [
        Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{name}.onnx")) for name in ("model_quantized", "model")
    ]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, floats = (onnxruntime.InferenceSession(path, options) for path in paths)
    model = gk.onnx.load(paths[0]).eval().requires_grad_(False)
    print(f"int8 MiniLM, {paths[0].stat().st_size:,} bytes; one thread, medians of CPU time")
    for length in (16, 128):
        tokens, compiled = np.random.default_rng(0).integers(1000, 20000, (1, length)), gk.jit(model)
        inputs = {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}
        calls = [lambda: compiled(**inputs).numpy(), lambda: session.run(None, inputs)[0]]  # noqa: B023
        (exact,), times = floats.run(None, inputs), np.zeros((40, 2))
        errors = [np.linalg.norm(call() - exact) / np.linalg.norm(exact) for call in calls]
        for trial, side in np.ndindex(times.shape):
            start = time.process_time()
            calls[side]()
            times[trial, side] = time.process_time() - start
        ours, theirs = 1000 * np.median(times, 0)
        print(f"  {length} tokens: {errors[0]:.1%} from the float model; ONNX Runtime {errors[1]:.1%}")
        show(f"{length} tokens: {ours:.2f} ms over ONNX Runtime's {theirs:.2f}", ours / theirs, 1.3)
    gk.export_c(model, *inputs.values(), path=scratch / "minilm", weights="file")
    show("exported weights, bytes", (scratch / "minilm" / "model.weights").stat().st_size, paths[0].stat().st_size)


PARTS = {part.__name__: part for part in (tiny, resnet, mnist, minilm)}

if __name__ == "__main__":
    default = os.environ.get("GRADKILN_REFERENCE_DATA", Path(__file__).resolve().parents[2] / "shared" / "data")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--data", type=Path, default=default, metavar="FOLDER")
    arguments = parser.parse_args()
    if strangers := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(strangers)!r}")
    gk.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.parts or PARTS:
            gk.random.seed(0)
            PARTS[name](arguments.data, Path(scratch))
    sys.exit(f"missed: {'; '.join(missed)}" if missed else 0)
