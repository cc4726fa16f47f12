"""TensorFlow Lite models that keep state, over several calls, against LiteRT's reference kernels."""

import numpy as np
import pytest
from export_support import Loaded
from formats.tflite_files import File, random_like, reference, schema

import gradkiln as gk
from gradkiln.cli import main

RELU, TANH = 1, 4


def variable(file, *shape, **grid):
    index = file.tensor(shape, **grid)
    file.graph.tensors[index].isVariable = True
    return index


def handle(file):
    index = file.add("VAR_HANDLE", [], (), "VarHandle", {"dtype": "float32"}, sharedName="ring")
    file.graph.tensors[index].type = schema.TensorType.RESOURCE
    return index


def streaming(file, first=(1, 2, 1, 5)):
    """A convolution over the last three frames, of which a variable holds two."""
    file.add("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    ring, x = handle(file), file.input(1, 1, 1, 5)
    frames = [file.add("READ_VARIABLE", [ring], (1, 2, 1, 5)), x]
    frames = file.add("CONCATENATION", frames, (1, 3, 1, 5), "Concatenation", axis=1)
    kept = file.add("SLICE", [frames, file.constant([0, 1, 0, 0]), file.constant([1, 2, 1, 5])], (1, 2, 1, 5))
    file.add("ASSIGN_VARIABLE", [ring, kept], [])
    inputs = [frames, *file.weights(frames, (9, 3, 1, 5))]
    file.add("CONV_2D", inputs, (1, 1, 1, 9), "Conv2D", padding=1, strideH=1, strideW=1)
    file.begin_graph()
    file.add("ASSIGN_VARIABLE", [handle(file), file.constant(random_like(first, file.dtype), 0.05, 3)], [])


def lstm(file, **fields):
    x, hidden = file.input(2, 4, 5, scale=0.02), variable(file, 2, 7, scale=1 / 140, zero=-9)
    is_float = file.dtype.kind == "f"
    cell = variable(file, 2, 7, scale=2**-12, zero=0, dtype=None if is_float else "int16")

    def weights(shape, seed):
        return file.constant(np.maximum(random_like(shape, file.dtype, seed), -127), 0.004 + seed / 1000)

    matrices = [weights((7, 5 if seed < 4 else 7), seed) for seed in range(8)]
    biases = [random_like([7], "f", seed) for seed in range(4)]
    biases = [file.constant(own if is_float else (own * 5000).astype(np.int32), 1e-4) for own in biases]
    inputs = [x, *matrices, -1, -1, -1, *biases, -1, -1, hidden, cell, -1, -1, -1, -1]
    grid, fields = {"scale": 1 / 140, "zero": -9}, {"fusedActivationFunction": TANH, "cellClip": 1.5} | fields
    file.add("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (2, 4, 7), "UnidirectionalSequenceLSTM", grid, **fields)
    file.graph.operators[-1].intermediates = [] if is_float else [file.tensor((0,), **grid) for _ in range(5)]


def svdf(file):
    x, is_float = file.input(2, 5), file.dtype.kind == "f"
    features, _ = file.weights(x, (12, 5), scale=0.004)
    over_time = file.constant(random_like((12, 3), "f" if is_float else "int16") // (1 if is_float else 8), 1e-4)
    bias = file.constant(random_like([6], "f") if is_float else np.arange(6, dtype=np.int32) * 10**6, 1e-7)
    state = variable(file, 2, 36, scale=0.001, zero=0, dtype=None if is_float else "int16")
    inputs, grid = [x, features, over_time, bias, state], {"scale": 0.02, "zero": -128}
    file.add("SVDF", inputs, (2, 6), "SVDF", grid, rank=2, fusedActivationFunction=RELU)


def saved(build, dtype, tmp_path):
    file = File(dtype)
    build(file)
    return file.save(tmp_path / "model.tflite")


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("build", [streaming, lstm, svdf])
def test_calls_follow_each_other(build, dtype, tmp_path):
    path = saved(build, dtype, tmp_path)
    model, theirs = gk.tflite.load(path), reference(path)
    inputs = [random_like(model.inputs[0].shape, dtype, seed) for seed in range(5)]
    expected = [theirs(x)[0] for x in inputs]
    assert len(np.unique(expected)) > 20 and not np.allclose(theirs(inputs[0])[0], expected[0])
    assert main(["export", str(path), "-o", str(tmp_path), "--target", "scalar"]) == 0
    exported = Loaded(tmp_path)
    assert exported.header.count("_ZERO_POINT (") == len(model.quantization)
    tolerances = (2e-5, 2e-5) if dtype == "float32" else (0, 0)
    for run in (model, gk.jit(model), lambda x: exported.call("run", x, shape=expected[0].shape, dtype=dtype)):
        with gk.no_grad():
            np.testing.assert_allclose(np.array([np.asarray(run(x)) for x in inputs], float), expected, *tolerances)
        model.reset_state()


def test_another_kind_of_lstm_is_refused(tmp_path):
    with pytest.raises(gk.tflite.UnsupportedError, match="an activation other than tanh"):
        gk.tflite.load(saved(lambda file: lstm(file, fusedActivationFunction=RELU), "float32", tmp_path))


def test_a_variable_of_two_shapes_is_damage(tmp_path):
    with pytest.raises(ValueError, match=r"damaged.*'ring' changes its shape"):
        gk.tflite.load(saved(lambda file: streaming(file, (1, 5)), "int8", tmp_path))
