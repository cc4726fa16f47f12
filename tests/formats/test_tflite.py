"""`gk.tflite.load` against LiteRT's reference kernels."""

import copy
import pickle
import re

import numpy as np
import pytest
from export_support import run_self_test
from formats.tflite_files import File, random_like, reference, schema

import gradkiln as gk
from gradkiln.cli import main

SAME, VALID, RELU, RELU6 = 0, 1, 1, 3
OTHER = {"scale": 0.083, "zero": -9}
IMAGE = (2, 9, 7, 6)


def convolution(file, x=None, shape=(2, 5, 4, 19), kernel=(19, 3, 2, 6), **fields):
    x = file.input(*IMAGE) if x is None else x
    fields = {"padding": SAME, "strideH": 2, "strideW": 2} | fields
    return file.add("CONV_2D", [x, *file.weights(x, kernel)], shape, "Conv2D", OTHER, **fields)


def depthwise(file, times=1, **fields):
    x, fields = file.input(*IMAGE), {"strideH": 1, "strideW": 2, "depthMultiplier": times} | fields
    weights = file.weights(x, (1, 3, 3, 6 * times), 3)
    file.add("DEPTHWISE_CONV_2D", [x, *weights], (2, 9, 4, 6 * times), "DepthwiseConv2D", OTHER, **fields)


def dense(file, shape=(21, 50), scales=(0.05, None, 0.083), **fields):
    x = file.input(3, 7, 33, scale=scales[0])
    weights = file.weights(x, (50, 33), scale=scales[1])
    file.add("FULLY_CONNECTED", [x, *weights], shape, "FullyConnected", {"scale": scales[2]}, **fields)


def padded_convolution(file):
    x = file.add("PAD", [file.input(*IMAGE), file.constant([[0, 0], [0, 1], [2, 1], [0, 0]])], (2, 10, 10, 6))
    convolution(file, x, (2, 4, 5, 19), padding=VALID)


def transposed(file, padding, shape):
    x = file.input(*IMAGE)
    weights, bias = file.weights(x, (4, 3, 3, 6))
    inputs = [file.constant(list(shape)), weights, x, bias]
    file.add("TRANSPOSE_CONV", inputs, shape, "TransposeConv", OTHER, padding=padding, strideH=2, strideW=2)


def flatten_by_shape(file):
    x, whole = file.input(*IMAGE), {"dtype": np.int32, "scale": None}
    ends = [file.constant([number]) for number in (0, 1, 1)]
    shape = file.add("SHAPE", [x], (4,), "Shape", whole, outType=schema.TensorType.INT32)
    first = file.add("STRIDED_SLICE", [shape, *ends], (), "StridedSlice", whole, shrinkAxisMask=1)
    file.add("RESHAPE", [x, file.add("PACK", [first, file.constant(-1)], (2,), "Pack", whole, valuesCount=2)], (2, 378))


def simple(kind, shape=IMAGE, options=None, grid=None, numbers=(), second=None, first=IMAGE, **fields):
    def build(file):
        inputs = (
            [file.input(*first), *[file.input(*second, scale=0.031, zero=-20)] * 1] if second else [file.input(*first)]
        )
        file.add(kind, inputs + list(map(file.constant, numbers)), shape, options, grid, **fields)

    return build


def alike(kind, shape, options=None, **fields):
    return lambda file: file.add(kind, [file.input(*IMAGE), file.input(*IMAGE)], shape, options, **fields)


POOL = {"filterHeight": 3, "filterWidth": 2, "strideH": 2, "strideW": 2}
SHARES, SIGNED = {"scale": 1 / 256, "zero": -128}, {"scale": 1 / 128, "zero": 0}
INDEX = {"dtype": np.int32, "scale": None}
EXACT = {
    "convolution": lambda file: convolution(file, fusedActivationFunction=RELU6),
    "dilated": lambda file: convolution(
        file, None, (2, 9, 7, 19), strideH=1, strideW=1, dilationHFactor=2, dilationWFactor=3
    ),
    "grouped": lambda file: convolution(file, None, (2, 5, 4, 4), (4, 3, 3, 3)),
    "padded": padded_convolution,
    "depthwise": lambda file: depthwise(file, fusedActivationFunction=RELU),
    "depthwise twice": lambda file: depthwise(file, 2, dilationHFactor=2),
    "transposed": lambda file: transposed(file, SAME, (2, 18, 14, 4)),
    "transposed, valid": lambda file: transposed(file, VALID, (2, 19, 15, 4)),
    "dense": dense,
    "dense with ties": lambda file: dense(file, (3, 7, 50), (2**-4, 2**-6, 2**-2), keepNumDims=True),
    "max pool": simple("MAX_POOL_2D", (2, 5, 4, 6), "Pool2D", **POOL),
    "average pool": simple("AVERAGE_POOL_2D", (2, 5, 4, 6), "Pool2D", fusedActivationFunction=RELU, **POOL),
    "add": simple("ADD", IMAGE, "Add", OTHER, second=(6,), fusedActivationFunction=RELU),
    "subtract": simple("SUB", IMAGE, "Sub", OTHER, second=IMAGE),
    "multiply": simple("MUL", IMAGE, "Mul", OTHER, second=(7, 1)),
    "mean": simple("MEAN", (2, 6), "Reducer", {"scale": 0.013}, [[1, 2]]),
    **{kind: simple(kind, grid=OTHER) for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")},
    **{kind: alike(kind, IMAGE) for kind in ("MAXIMUM", "MINIMUM")},
    **{
        kind: simple(kind, (2, 9, 1, 6), "Reducer", None, [[-2]], keepDims=True)
        for kind in ("REDUCE_MAX", "REDUCE_MIN")
    },
    "argmax": simple("ARG_MAX", (2, 9, 7), "ArgMax", INDEX, [3], outputType=schema.TensorType.INT32),
    "argmin": simple("ARG_MIN", (2, 7, 6), "ArgMin", INDEX, [1], outputType=schema.TensorType.INT32),
    "flatten": flatten_by_shape,
    "squeeze": simple("SQUEEZE", (3, 4), "Squeeze", first=(3, 1, 4)),
    "expand": simple("EXPAND_DIMS", (*IMAGE, 1), numbers=[-1]),
    "transpose": simple("TRANSPOSE", (2, 6, 9, 7), numbers=[[0, 3, 1, 2]]),
    "concatenate": alike("CONCATENATION", (2, 9, 7, 12), "Concatenation", axis=-1),
    "pack": alike("PACK", (2, 2, 9, 7, 6), "Pack", axis=1, valuesCount=2),
    "unpack": simple("UNPACK", [(9, 7, 6)] * 2, "Unpack", num=2),
    "split": lambda file: file.add(
        "SPLIT", [file.constant(1), file.input(*IMAGE)], [(2, 3, 7, 6)] * 3, "Split", numSplits=3
    ),
    "split unevenly": simple("SPLIT_V", [(2, 9, 7, 2), (2, 9, 7, 4)], "SplitV", None, [[2, -1], 3], numSplits=2),
    "slice": simple("SLICE", (1, 4, 5, 6), numbers=[[1, 2, 2, 0], [1, 4, -1, 6]]),
    "strided": simple(
        "STRIDED_SLICE",
        (3, 7, 6),
        "StridedSlice",
        None,
        [[1, -2, 3, 0], [2, 1, 0, 6], [1, -2, 1, 1]],
        shrinkAxisMask=1,
        beginMask=4,
        endMask=4,
    ),
    "mirror": simple("MIRROR_PAD", (2, 12, 8, 6), "MirrorPad", None, [[[0, 0], [1, 2], [0, 1], [0, 0]]], mode=1),
    "gather": simple("GATHER", (2, 9, 2, 6), "Gather", None, [[6, 0]], axis=2),
    "to depth": simple("SPACE_TO_DEPTH", (1, 2, 3, 12), "SpaceToDepth", first=(1, 4, 6, 3), blockSize=2),
    "to space": simple("DEPTH_TO_SPACE", (1, 4, 6, 3), "DepthToSpace", first=(1, 2, 3, 12), blockSize=2),
    "to batch": simple("SPACE_TO_BATCH_ND", (12, 5, 3, 6), numbers=[[2, 3], [[1, 0], [1, 1]]]),
    "from batch": simple("BATCH_TO_SPACE_ND", IMAGE, numbers=[[2, 3], [[1, 0], [1, 1]]], first=(12, 5, 3, 6)),
    **{
        f"nearest {flag}": simple(
            "RESIZE_NEAREST_NEIGHBOR", (2, 13, 5, 6), "ResizeNearestNeighbor", None, [[13, 5]], **{flag: True}
        )
        for flag in ("alignCorners", "halfPixelCenters")
    },
}
WITHIN_A_STEP = {
    "softmax": simple("SOFTMAX", IMAGE, "Softmax", SHARES, beta=0.7),
    "log softmax": simple("LOG_SOFTMAX", grid={"scale": 1 / 16, "zero": 127}),
    "logistic": simple("LOGISTIC", grid=SHARES),
    "tanh": simple("TANH", grid=SIGNED),
    "normalize": simple("L2_NORMALIZATION", IMAGE, "L2Norm", SIGNED),
    **{kind: simple(kind, grid=OTHER) for kind in ("HARD_SWISH", "ELU", "ABS")},
    "gelu": simple("GELU", IMAGE, "Gelu", OTHER, approximate=True),
    "leaky": simple("LEAKY_RELU", IMAGE, "LeakyRelu", OTHER, alpha=0.2),
    "prelu": simple("PRELU", grid=OTHER, second=(1, 1, 6)),
    "sum": simple("SUM", (2, 9, 7), "Reducer", {"scale": 0.2}, [[3]]),
    "squared difference": simple("SQUARED_DIFFERENCE", grid={"scale": 0.5}, second=IMAGE),
    "matrices": simple("BATCH_MATMUL", (2, 9, 7, 4), "BatchMatMul", {"scale": 0.5}, second=(9, 4, 6), adjY=True),
    "bilinear": simple("RESIZE_BILINEAR", (2, 18, 14, 6), "ResizeBilinear", None, [[18, 14]], halfPixelCenters=True),
}
CASES = EXACT | WITHIN_A_STEP
FLOATS_ONLY = ("CEIL", "COS", "EXP", "FLOOR", "LOG", "NEG", "ROUND", "RSQRT", "SIN", "SQRT", "SQUARE")


def saved(build, dtype, tmp_path):
    file = File(dtype)
    build(file)
    return file.save(tmp_path / "model.tflite")


def inputs_for(model, seed=0):
    return [random_like(own.shape, own.dtype, seed + place) for place, own in enumerate(model.example_inputs())]


def agree(path, steps=0, wrap=lambda model: model):
    model = gk.tflite.load(path)
    inputs = inputs_for(model)
    found = wrap(model)(*inputs)
    for ours, theirs in zip(found if isinstance(found, tuple) else [found], reference(path)(*inputs), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and len(np.unique(theirs)) > 2
        tolerances = (2e-5, 2e-5) if theirs.dtype.kind == "f" else (0, steps)
        np.testing.assert_allclose(ours.numpy().astype(float), theirs, *tolerances)
    return model


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_operators(name, dtype, tmp_path):
    agree(saved(CASES[name], dtype, tmp_path), name in WITHIN_A_STEP)


@pytest.mark.parametrize("kind", FLOATS_ONLY)
def test_functions_of_floats(kind, tmp_path):
    agree(saved(simple(kind), "float32", tmp_path))


@pytest.mark.parametrize("name", ["convolution", "depthwise", "dense", "average pool", "add"])
def test_the_older_unsigned_form(name, tmp_path):
    agree(saved(CASES[name], "uint8", tmp_path), name == "dense")


def network(file):
    x = file.add("QUANTIZE", [file.input(*IMAGE, dtype="float32")], IMAGE, grid={"scale": 0.02})
    x = convolution(file, x)
    y = convolution(file, x, (2, 5, 4, 19), (19, 3, 3, 19), strideH=1, strideW=1)
    x = file.add("ADD", [x, y], (2, 5, 4, 19), "Add", {"scale": 0.06})
    x = file.add("MEAN", [x, file.constant([1, 2])], (2, 19), "Reducer", {"scale": 0.01})
    x = file.add("QUANTIZE", [x], (2, 19), grid={"scale": 0.02, "dtype": "uint8"})
    file.add("DEQUANTIZE", [x], (2, 19), grid={"dtype": "float32"})
    for tensor in file.graph.tensors:
        tensor.shapeSignature = None if tensor.buffer else [-1, *tensor.shape[1:]]


def test_a_network_compiles_maps_and_is_stored(tmp_path):
    model = agree(saved(network, "int8", tmp_path), wrap=gk.jit)
    assert str(model.inputs[0]) == "t0: float32[batch, 9, 7, 6]" and model.operator_counts()["CONV_2D"] == 2
    x = random_like((5, *IMAGE[1:]), "f")
    expected = model(t0=x).numpy()
    gk.save_graph(model, tmp_path / "graph", x)
    for other in (gk.load_graph(tmp_path / "graph"), copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(other(x).numpy(), expected)
    np.testing.assert_array_equal(gk.vmap(model)(x[:, None]).numpy()[:, 0], expected)
    gk.onnx.save(model, x, path=tmp_path / "model.onnx")
    np.testing.assert_array_equal(gk.onnx.load(tmp_path / "model.onnx")(x).numpy(), expected)


def test_the_commands(tmp_path, capsys):
    path = saved(network, "int8", tmp_path)
    assert main(["inspect", str(path), "--nodes"]) == 0 and "2 CONV_2D" in capsys.readouterr().out
    assert main(["export", str(path), "-o", str(tmp_path), "--target", "scalar", "--max-size", "batch=3"]) == 0
    assert re.search(r"1 CONV_2D +\d.*int64_t batch, const float \*t0, float \*t12", capsys.readouterr().out, re.S)


def test_an_export_with_a_batch_that_varies(tmp_path):
    model = gk.tflite.load(saved(network, "int8", tmp_path))
    options = {"dynamic_axes": {"t0": {0: "batch"}}, "max_sizes": {"batch": 3}, "target": "scalar", "weights": "file"}
    run_self_test(gk.export_c(model, *inputs_for(model), path=tmp_path, self_test=True, **options))


def test_float_weights_train(tmp_path):
    model = gk.tflite.load(saved(dense, "float32", tmp_path))
    model(*inputs_for(model)).sum().backward()
    assert [own.grad.shape for own in model.parameters()] == [(50, 33), (50,)]


def test_float16_weights(tmp_path):
    def build(file):
        x, halves = file.input(3, 33), [random_like(shape, "float16") for shape in ((50, 33), (50,))]
        weights = [file.add("DEQUANTIZE", [file.constant(array)], array.shape) for array in halves]
        file.add("FULLY_CONNECTED", [x, *weights], (3, 50), "FullyConnected")

    path, x = saved(build, "float32", tmp_path), random_like((3, 33), "f")
    for widen, dtype in ((True, gk.float32), (False, gk.float16)):
        model = gk.tflite.load(path, widen=widen)
        assert [own.dtype for own in model.parameters()] == [dtype] * 2
        np.testing.assert_allclose(model(x).detach().numpy(), reference(path)(x)[0], 1e-5, 1e-5, strict=True)
        assert gk.export_c(model, x, path=tmp_path, target="scalar").constant_bytes == 50 * 34 * dtype.itemsize


def test_int8_weights_beside_floats_stay_bytes(tmp_path):
    """LiteRT would also round the inputs, so the reference is the float file of the same numbers."""

    def build(file, as_bytes):
        def weights(*shape):
            levels, scales = random_like(shape, "int8"), np.linspace(0.001, 0.002, shape[0], dtype="f")
            return file.constant(levels, scales) if as_bytes else file.constant((levels.T * scales).T)

        x = file.add(
            "CONV_2D",
            [file.input(*IMAGE), weights(16, 3, 3, 6), file.constant(random_like([16], "f"))],
            (2, 5, 7, 16),
            "Conv2D",
            strideH=2,
            strideW=1,
        )
        file.add("FULLY_CONNECTED", [x, weights(32, 560), -1], (2, 32), "FullyConnected")

    x = random_like(IMAGE, "f")
    (expected,) = reference(saved(lambda file: build(file, False), "float32", tmp_path))(x)
    path = saved(lambda file: build(file, True), "float32", tmp_path)
    model = gk.tflite.load(path)
    np.testing.assert_allclose(model(x).detach().numpy(), expected, 2e-5, 2e-5)
    assert gk.export_c(model, x, path=tmp_path, target="scalar").constant_bytes < path.stat().st_size


def test_all_that_is_unsupported_is_listed(tmp_path):
    def build(file):
        x = file.add("RNN", [file.input(3, dtype="int16")], (3,))
        file.add("CUSTOM", [x], (3,))
        file.model.operatorCodes[-1].customCode = "Detect"

    with pytest.raises(gk.tflite.UnsupportedError, match="RNN, quantised INT16 tensors, the custom operator 'Detect'"):
        gk.tflite.load(saved(build, "int8", tmp_path))


@pytest.mark.parametrize(
    ("place", "field", "value", "message"),
    [
        (lambda file: file.graph.tensors[1], "shape", [19, 3, 2, 7], "wrong number of bytes"),
        (lambda file: file.graph.tensors[0], "shape", [2**20] * 4, "has the shape"),
        (lambda file: file.graph.tensors[3], "shape", [2, 5, 4, 18], r"gives int8\[2, 5, 4, 19\]"),
        (lambda file: file.graph.tensors[1], "buffer", 99, "entry 99"),
        (lambda file: file.graph.tensors[3].quantization, "scale", [0.0], "scales or zero points"),
        (lambda file: file.graph.tensors[0].quantization, "zeroPoint", [300], "scales or zero points"),
        (lambda file: file.graph.operators[0], "inputs", [3, 1, 2], "nothing has made"),
        (lambda file: file.graph.operators[0].builtinOptions, "strideW", 0, "window"),
        (lambda file: file.graph.operators[0].builtinOptions, "dilationWFactor", 2**30, "padded image"),
        (lambda file: file.graph.operators[0], "inputs", [1] * 20_000, "far more bytes"),
    ],
)
def test_damage_is_named(place, field, value, message, tmp_path):
    path = saved(lambda file: (convolution(file), setattr(place(file), field, value)), "int8", tmp_path)
    with pytest.raises(ValueError, match=f"damaged.*{message}"):
        gk.tflite.load(path)


def test_a_file_with_random_damage_is_refused_or_runs(tmp_path):
    content, random, refused = saved(network, "int8", tmp_path).read_bytes(), np.random.default_rng(0), 0
    for trial in range(60):
        damaged = np.frombuffer(content, np.uint8).copy()
        damaged[random.integers(len(content), size=4)] = random.integers(256, size=4)
        (tmp_path / "damaged").write_bytes(damaged.tobytes()[: None if trial % 10 else trial * 100])
        try:
            model = gk.tflite.load(tmp_path / "damaged")
        except (ValueError, gk.tflite.UnsupportedError) as error:
            refused += "tflite.load" in str(error)
        else:
            model(*model.example_inputs())
    assert refused > 20


MLPERF = {"keyword_spotting": 16_000, "visual_wake_words": 55_296, "anomaly_detection": 768}
"""With the most bytes of activations that are alive at once."""


@pytest.mark.slow
@pytest.mark.parametrize("name", MLPERF)
def test_mlperf_tiny(name, reference_data, tmp_path):
    from export_support import Loaded

    path = reference_data / "tflite" / f"{name}.tflite"
    model, theirs = gk.tflite.load(path), reference(path)
    export = gk.export_c(model, *inputs_for(model), path=tmp_path, target="scalar")
    assert export.workspace_bytes <= 1.25 * MLPERF[name] + 2048 and export.constant_bytes < path.stat().st_size
    compiled, exported = gk.jit(model), Loaded(tmp_path)
    for seed in range(100):
        (x,) = inputs_for(model, seed)
        x //= 1 + seed % 8  # Loud noise alone would give one class every time.
        (expected,) = theirs(x)
        found = compiled(x).numpy()
        np.testing.assert_allclose(found.astype(int), expected, rtol=0, atol=1)
        np.testing.assert_array_equal(exported.call("run", x, shape=expected.shape, dtype=np.int8), found)
