"""Models that ONNX Runtime's own tools have quantised stay bytes, and give what ONNX Runtime gives."""

import logging

import numpy as np
import pytest
from export_support import run_self_test

import gradkiln as gk

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
tools = pytest.importorskip("onnxruntime.quantization")

IMAGE = (2, 3, 9, 8)
NETWORK = """(float[batch, 3, height, width] x) => (float[batch, 5] y) {
    a = Conv<pads = [1, 0, 1, 2], strides = [1, 2]>(x, w1, b1)
    b = Relu(a)
    c = Conv<group = 8, pads = [1, 1, 1, 1]>(b, w2, b2)
    d = Add(b, c)
    e = Sigmoid(d)
    f = Mul(d, e)
    g = MaxPool<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>(f)
    h = LeakyRelu<alpha = 0.2>(g)
    i = Concat<axis = 1>(h, b)
    j = AveragePool<kernel_shape = [3, 3], strides = [2, 1]>(i)
    k = GlobalAveragePool(j)
    l = Flatten(k)
    m = Gemm<transB = 1>(l, w3, b3)
    n = MatMul(m, w4)
    y = Softmax(n)
}"""
WEIGHTS = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 1, 3, 3), "b2": (8,), "w3": (20, 16), "b3": (20,), "w4": (20, 5)}


def normal(shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def model_of(text, arrays, opset=19):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1]> graph {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(own), name) for name, own in arrays.items())
    return model


def runtime(model, *inputs, may_saturate=False):
    """It runs the file as written. On some processors its products of uint8 and int8 must be told not to saturate."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(not may_saturate)))
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level, options.intra_op_num_threads = 3, 1  # Each thread would find its own dynamic scales.
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, {port.name: own for port, own in zip(session.get_inputs(), inputs, strict=True)})


def quantized(tmp_path, quantize, text=NETWORK, weights=WEIGHTS, **options):
    arrays = {name: normal(shape) / np.float32(np.prod(shape[1:])) ** 0.5 for name, shape in weights.items()}
    onnx.save(model_of(text, arrays), tmp_path / "float.onnx")
    logging.disable(logging.WARNING)
    try:
        quantize(tmp_path / "float.onnx", tmp_path / "bytes.onnx", **options)
    finally:
        logging.disable(logging.NOTSET)
    return onnx.load(tmp_path / "bytes.onnx")


def calibrated(tmp_path, form, kind="QInt8", **options):
    class Batches(tools.CalibrationDataReader):
        batches = ({"x": normal(IMAGE, seed)} for seed in range(4))

        def get_next(self):
            return next(self.batches, None)

    options |= {"quant_format": tools.QuantFormat[form], "calibration_data_reader": Batches()}
    options |= {"activation_type": tools.QuantType[kind], "weight_type": tools.QuantType[kind]}
    return quantized(tmp_path, tools.quantize_static, **options)


def listing(model, *inputs):
    return gk.graph.listing(model, *inputs)


def float_steps(model, *inputs):
    return [line for line in listing(model, *inputs).splitlines() if "float32" in line]


@pytest.mark.parametrize(
    ("form", "kind", "per_channel"),
    [("QDQ", "QInt8", True), ("QDQ", "QUInt8", False), ("QOperator", "QUInt8", True), ("QOperator", "QInt8", False)],
)
def test_static_quantisation(form, kind, per_channel, tmp_path):
    file = calibrated(tmp_path, form, kind, per_channel=per_channel)
    model, x = gk.onnx.load(file), normal((16, *IMAGE[1:]), 7)
    assert ("com.microsoft.QLinearAdd" in model.operator_counts()) == (form == "QOperator")
    expected = runtime(file, x, may_saturate=kind == "QInt8")[0]  # With int8 on both sides none does.
    np.testing.assert_allclose(model(x).numpy(), expected, atol=1.01 / 255)
    steps = listing(model, x)
    assert steps.count("integer_convolution") >= 4 and "contract" not in steps and not list(model.parameters())
    assert all("[16, 3, 9, 8]" in own or "[16, 5]" in own for own in float_steps(model, x))


@pytest.mark.slow
def test_a_static_model_compiles_for_any_size_and_is_saved_again(tmp_path):
    model, x = gk.onnx.load(calibrated(tmp_path, "QDQ", per_channel=True)), normal(IMAGE, 7)
    np.testing.assert_array_equal(gk.jit(model)(x).numpy(), model(x).numpy())
    gk.onnx.save(model, x, path=tmp_path / "again.onnx", dynamic_batch=True)
    again, x = onnx.load(tmp_path / "again.onnx"), normal((3, *IMAGE[1:]))
    np.testing.assert_array_equal(runtime(again, x)[0], model(x).numpy())
    np.testing.assert_array_equal(gk.onnx.load(again)(x).numpy(), model(x).numpy())


def test_images_whose_size_varies(tmp_path):
    text = NETWORK[: NETWORK.index("h = ")].replace("float[batch, 5] y", "float[a, b, c, d] g") + "}"
    model = gk.onnx.load(calibrated(tmp_path, "QDQ", text=text))
    sizes = {"dynamic_axes": {"x": {2: "height", 3: "width"}}, "max_sizes": {"height": 12, "width": 11}}
    run_self_test(gk.export_c(model, normal(IMAGE), path=tmp_path, target="scalar", self_test=True, **sizes))


DYNAMIC = {
    "dense": ("(float[2, 3, 8, 8] x) => (float[2, 3, 8, 21] y) { y = MatMul(x, w) }", {"w": (8, 21)}),
    "convolution": (
        "(float[2, 3, 8, 8] x) => (float[2, 6, 4, 8] y) { y = Conv<pads = [1, 1, 1, 1], strides = [2, 1]>(x, w, b) }",
        {"w": (6, 3, 3, 3), "b": (6,)},
    ),
    "recurrent": (
        """(float[2, 3, 8, 8] x) => (float[6, 2, 8, 4] y) {
            shape = Constant<value_ints = [6, 8, 8]>()
            steps = Reshape(x, shape)
            y = LSTM<hidden_size = 4, direction = "bidirectional">(steps, w, r, b)
        }""",
        {"w": (2, 16, 8), "r": (2, 16, 4), "b": (2, 32)},
    ),
}


@pytest.mark.parametrize(("name", "kind"), [*[(name, "QUInt8") for name in DYNAMIC], ("dense", "QInt8")])
def test_dynamic_quantisation(name, kind, tmp_path):
    options = {
        "weight_type": tools.QuantType[kind],
        "per_channel": name != "convolution",
        "reduce_range": kind == "QInt8",
    }
    file, x = quantized(tmp_path, tools.quantize_dynamic, *DYNAMIC[name], **options), normal((2, 3, 8, 8))
    model = gk.onnx.load(file)
    np.testing.assert_allclose(model(x).numpy(), runtime(file, x)[0], atol=1e-5)
    assert "integer_convolution" in listing(model, x) and "contract" not in listing(model, x)


GRIDS = {"s": np.float32(0.043), "z": np.int8(-7), "t": np.float32(0.031), "u": np.int8(11), "r": np.float32(0.052)}
LEVELS = {
    name: np.random.default_rng(0).integers(-128, 128, shape).astype(np.int8)
    for name, shape in {
        "kernel": (8, 2, 3, 2),
        "cube": (5, 4, 1, 2, 2),
        "matrix": (7, 6),
        "table": (9, 5),
        "turned": (4, 7, 3, 5),
    }.items()
}
OTHERS = {
    "eight": np.linspace(0.001, 0.002, 8, dtype=np.float32),
    "seven": np.linspace(0.001, 0.002, 7, dtype=np.float32),
    "nine": np.linspace(0.01, 0.02, 9, dtype=np.float32),
    "zeros": np.arange(-3, 4, dtype=np.int8),
    "small": np.float32(0.001),
    "bias": normal((8,)),
    "slopes": normal((4, 1, 1)),
    "floats": normal((6, 7)),
    "low": np.float32(-0.5),
    "high": np.float32(1.25),
    "widths": np.array([0, 1, 2, 0, 0, 0, 1, 3]),
    "axes": np.array([1, -1]),
    "five": np.array([2, 4, 1, 5, 6]),
    "rows": np.array([40, 6]),
    "doubled": np.array([1, 1, 2, 2], np.float32),
    "mask": normal((5, 6)) > 0,
}
CONVOLUTION = 'w = DequantizeLinear<axis = 0>(kernel, eight)\n c = Conv<group = 2, auto_pad = "SAME_UPPER">(a, w, bias)'
DENSE = "w = DequantizeLinear<axis = 0>(matrix, seven, zeros)\n v = Transpose(w)\n c = MatMul(a, v)"
LOOK_UP = """w = DequantizeLinear<axis = 0>(table, nine)\n d = Cast<to = 7>(x)\n k = Constant<value_int = 9>()
    e = Mod(d, k)\n c = Gather(w, e)"""
BETWEEN = {
    "clipped": f"{CONVOLUTION.replace('c = ', 'd = ')}\n c = Clip(d, low, high)",
    "three axes": """e = Reshape(x, five)\n d = DequantizeLinear(e, s, z)\n w = DequantizeLinear(cube, small)
        c = Conv(d, w)""",
    **{
        f"spread {place}": f"w = DequantizeLinear(turned, seven)\n c = ConvTranspose<{layout}>(a, w, seven)"
        for place, layout in enumerate(
            [
                "strides = [2, 3]",
                "strides = [3, 2], pads = [2, 4, 0, 1], output_padding = [2, 1]",
                "pads = [3, 0, 1, 1]",
            ]
        )
    },
    "split": "d, c = Split<axis = 1, num_outputs = 2>(a)",
    "leak": "c = PRelu(a, slopes)",
    "leak by bytes": "c = PRelu(a, b)",
    "transposed weights": DENSE,
    "rounded weights": "q = QuantizeLinear(floats, t, u)\n w = DequantizeLinear(q, t, u)\n c = MatMul(a, w)",
    "gemm": """e = Reshape(x, rows)\n d = DequantizeLinear(e, s, z)\n w = DequantizeLinear(matrix, small)
        c = Gemm<transB = 1, alpha = 2.0, beta = 30.0>(d, w, seven)""",
    "two activations": "v = Transpose<perm = [0, 1, 3, 2]>(b)\n d = MatMul(a, v)\n c = Relu(d)",
    **{kind: f"c = {kind}(a, b)" for kind in ("Add", "Sub", "Mul", "Max", "Min", "Concat<axis = -1>")},
    **{
        kind: f"c = {kind}(a)"
        for kind in ("Tanh", "HardSwish", "Relu", "Softmax<axis = 1>", "GlobalMaxPool", "Flatten")
    },
    "clip": "c = Clip(a, low, high)",
    "where": "c = Where(mask, a, b)",
    "pad": "c = Pad(a, widths, high)",
    "mean": "c = ReduceMean<keepdims = 0>(a, axes)",
    "resize": "c = Resize(a, , doubled)",
    "max pool": "c = MaxPool<kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1>(a)",
    "mean pool": "c = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 0]>(a)",
    "padded mean pool": "c = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 0], count_include_pad = 1>(a)",
}


def bytes_and_reference(lines, result):
    """The lines find the two inputs as floats in `a` and `b`. The reference evaluator runs them as written."""
    from onnx.reference import ReferenceEvaluator

    text = f"""(int8[2, 4, 5, 6] x, int8[2, 4, 5, 6] other) => ({result} y) {{
        a = DequantizeLinear(x, s, z)
        b = DequantizeLinear(other, t, u)
        {lines}
    }}"""
    file = model_of(text, GRIDS | LEVELS | OTHERS)
    inputs = np.random.default_rng(1).integers(-128, 128, (2, 2, 4, 5, 6)).astype(np.int8)
    return gk.onnx.load(file), inputs, ReferenceEvaluator(file).run(None, dict(zip(("x", "other"), inputs)))[0]


@pytest.mark.parametrize("name", BETWEEN)
def test_an_operator_between_the_two(name):
    model, inputs, expected = bytes_and_reference(f"{BETWEEN[name]}\n y = QuantizeLinear(c, r, z)", "int8[]")
    found = model(*inputs).numpy()
    np.testing.assert_allclose(found.astype(int), expected.astype(int), rtol=0, atol=1, strict=True)
    assert (found != expected).mean() < 0.02 and len(np.unique(expected)) > 4 and not float_steps(model, *inputs)


@pytest.mark.parametrize(
    ("lines", "primitive"),
    [
        (CONVOLUTION, "integer_convolution"),
        (DENSE, "integer_convolution"),
        (f"d = Sin(a)\n {CONVOLUTION.replace('(a, ', '(d, ')}", "mixed_convolution"),
        (f"d = Sin(a)\n {DENSE.replace('(a, ', '(d, ')}", "mixed_convolution"),
        (LOOK_UP, "int8[2, 4, 5, 6, 5] = gather"),
    ],
)
def test_weights_stay_bytes_where_the_result_is_a_float(lines, primitive):
    model, inputs, expected = bytes_and_reference(f"{lines}\n y = Identity(c)", "float[]")
    np.testing.assert_allclose(model(*inputs).numpy(), expected, atol=1e-5)
    assert primitive in listing(model, *inputs)


def test_a_float_bias_after_bytes_still_trains():
    model, inputs, expected = bytes_and_reference(f"{CONVOLUTION}\n y = Identity(c)", "float[]")
    model(*inputs).sum().backward()
    np.testing.assert_array_equal(model.bias.grad.numpy(), np.full(8, expected.size / 8))


@pytest.mark.parametrize(
    "node",
    [
        "DynamicQuantizeMatMul(x, w, scales, zeros, bias)",
        "MatMulIntegerToFloat(q, w, s, scales, z, zeros, bias)",
        "QGemm<alpha = 0.5>(q, s, z, w, scales, zeros, whole)",
        "QLinearWhere(mask, q, s, z, q, t, z, t, z)",
        "QLinearSoftmax<opset = 11, axis = 0>(q, s, z, fine, none)",
    ],
)
def test_more_of_the_runtimes_operators(node):
    random = np.random.default_rng(0)
    arrays = {"s": np.float32(0.02), "t": np.float32(0.03), "fine": np.float32(1 / 256), "z": np.uint8(120)}
    arrays |= {"w": random.integers(256, size=(6, 7)).astype(np.uint8), "zeros": np.arange(125, 132, dtype=np.uint8)}
    arrays |= {"scales": OTHERS["seven"], "bias": normal((7,)), "whole": np.arange(7, dtype=np.int32) * 999}
    arrays |= {"mask": OTHERS["mask"], "none": np.uint8(0)}
    kind = "uint8" if "QLinear" in node else "float"
    text = (
        f"(float[5, 6] x) => ({kind}[5, n] y) {{ q = com.microsoft.QuantizeLinear(x, s, z) y = com.microsoft.{node} }}"
    )
    file, x = model_of(text, arrays), normal((5, 6))
    found = gk.onnx.load(file)(x).numpy().astype(float)
    np.testing.assert_allclose(found, runtime(file, x)[0], rtol=0, atol=1 if "Softmax" in node else 1e-5)


def test_bad_operators_are_named():
    text = "(int8[2, 4, 5, 6] x) => (int8[] y) {{ y = {} }}"
    with pytest.raises(gk.onnx.UnsupportedError, match="QLinearSigmoid with alpha"):
        gk.onnx.load(model_of(text.format("com.microsoft.QLinearSigmoid<alpha = 1.0>(x, s, z, s, z)"), GRIDS))
    with pytest.raises(ValueError, match="QLinearAdd node 'y' lacks inputs"):
        gk.onnx.load(model_of(text.format("com.microsoft.QLinearAdd(x, s, z)"), GRIDS))
    model = gk.onnx.load(model_of(text.format("QLinearMatMul(x, s, z, matrix, s, z, s, z)"), GRIDS | LEVELS))
    with pytest.raises(ValueError, match=r"\(2, 4, 5, 6\) and \(7, 6\)"):
        model(*model.example_inputs())


def test_the_runtimes_float16_converter_leaves_nodes_out_of_order():
    converter = pytest.importorskip("onnxruntime.transformers.float16")
    text = """(float[2, 3, 9, 8] x) => (float[2, 3, 18, 16] y) {
        a = Tanh(x)  k = Constant<value = float[4] {1, 1, 2, 2}>()  y = Resize(a, , k)
    }"""
    file, x = converter.convert_float_to_float16(model_of(text, {})), normal(IMAGE).astype(np.float16)
    np.testing.assert_allclose(gk.onnx.load(file)(x).numpy(), runtime(file, x)[0], 1e-3, strict=True)
