"""Small models written out as text: forms that the generated cases lack, and errors."""

import itertools

import numpy as np
import pytest
from formats.onnx_text import linear, normal, parse

import gradkiln as gk

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def compare(proto, *inputs, compiled=False):
    model = gk.onnx.load(proto)
    feed = {port.name: x for port, x in zip(model.inputs, inputs)}
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, feed)
    for function in [model, gk.jit(model)][: 1 + compiled]:
        results = function(*inputs)
        for result, array in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
            np.testing.assert_allclose(result.numpy(), array, 1e-4, 1e-5, strict=True)
    return model


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (11, "y = Softmax <axis = 1> (x)"),
        (11, "y = LogSoftmax(x)"),
        (9, "y = Slice <starts = [1, -3], ends = [1000, -1], axes = [1, 3]> (x)"),
        (9, "y = Clip <min = -0.5> (x)"),
        (9, "y = Pad <pads = [0, 0, 1, -1, 0, 0, 2, 1], value = 2.0> (x)"),
        (9, "y, z = TopK <k = 2, axis = 2> (x)"),
        (11, "y, z = Split <split = [1, 3], axis = 1> (x)"),
        (11, "y = Dropout <ratio = 0.3> (x)"),
        (10, 's = Constant <value = float[4] {1, 1, 1.5, 2}> () y = Resize <mode = "linear"> (x, s)'),
        (9, "s = Constant <value = float[4] {1, 1, 1.5, 2}> () y = Upsample(x, s)"),
        (18, "a = Constant <value_ints = [-99]> () b = Constant <value_ints = [-1]> () y = Slice(x, a, a, b, b)"),
        (18, 'y = MaxPool <kernel_shape = [2, 3], strides = [2, 2], auto_pad = "SAME_LOWER"> (x)'),
        (18, "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 0, 0, 1], ceil_mode = 1> (x)"),
        (18, "y = AveragePool <kernel_shape = [2, 2], strides = [2, 2], count_include_pad = 1, ceil_mode = 1> (x)"),
        (18, 'y = Conv <group = 2, strides = [2, 3], auto_pad = "SAME_UPPER"> (x, w)'),
        (18, 'y = ConvTranspose <group = 2, strides = [2, 2], auto_pad = "SAME_LOWER"> (x, w)'),
        (18, "y = LRN <size = 3, alpha = 0.5> (x)"),
        (18, "s = SplitToSequence <axis = 1> (x) t = SequenceInsert(s, x) y = ConcatFromSequence <axis = 1> (t)"),
    ],
)
def test_forms_of_operators(opset, node):
    weights = {"w": normal(4, 2, 3, 3)} if "w)" in node else {}
    compare(parse(f"g (float[2, 4, 5, 6] x) => (float[] y) {{ {node} }}", opset, **weights), normal(2, 4, 5, 6))


@pytest.mark.parametrize(
    ("kind", "gates", "attributes"),
    [
        ("LSTM", 4, "clip = 0.7"),
        ("LSTM", 4, "input_forget = 1"),
        ("GRU", 3, "linear_before_reset = 1"),
        ("GRU", 3, 'activations = ["HardSigmoid", "Tanh", "Sigmoid", "Softsign"], activation_alpha = [0.3], '
                   "activation_beta = [0.4]"),
        ("RNN", 1, 'activations = ["Relu", "Tanh"]'),
    ],
)  # fmt: skip
def test_recurrences_over_sequences_of_unequal_length(kind, gates, attributes):
    text = f"""g (float[4, 3, 2] x, int32[3] lengths) => (float[] y, float[] last) {{
        y, last = {kind} <hidden_size = 5, direction = "bidirectional", {attributes}> (x, w, r, b, lengths, h) }}"""
    weights = {"w": normal(2, 5 * gates, 2), "r": normal(2, 5 * gates, 5), "b": normal(2, 10 * gates)}
    compare(parse(text, **weights, h=normal(2, 3, 5)), normal(4, 3, 2), np.int32([4, 1, 2]))


LOOP = """g (float[3] x) => (float[3] y {stacked}) <int64 trips = {{{trips}}}, bool yes = {{1}}, float limit = {{9}}> {{
    y {stack} = Loop(trips, yes, x) <body = b (int64 i, bool c, float[3] before) => (bool go, float[3] after {row}) {{
        half = Mul(before, w)
        after = Add(before, half)
        row = Identity(half)
        size = ReduceL1 <keepdims = 0> (after)
        go = {condition}
    }}> }}"""


def loop(condition, trips, stacks):
    parts = {"stacked": ", float[] rows", "stack": ", rows", "row": ", float[3] row"}
    parts = parts if stacks else dict.fromkeys(parts, "")
    return parse(LOOP.format(condition=condition, trips=trips, **parts), w=np.float32([0.5, 0.25, 1]))


@pytest.mark.parametrize(
    ("condition", "trips", "stacks"),
    [("Identity(c)", 4, True), ("Less(size, limit)", 20, False), ("Less(size, limit)", 2**63 - 1, False)],
)
def test_loops_compile(condition, trips, stacks):
    with gk.no_grad():
        compare(loop(condition, trips, stacks), np.float32([1, -1, 0.5]), compiled=True)


def test_a_loop_that_counts_for_itself_stays_a_loop(tmp_path):
    text = """g (float[40, 3] x) => (float[3] y, float[40, 3] rows)
        <int64 zero = {0}, int64 one = {1}, int64 end = {40}, bool yes = {1}, float[3] start = {0, 1, 2}> {
        count, y, rows = Loop("", yes, zero, start) <body = b (int64 i, bool c, int64 t, float[3] before)
            => (bool go, int64 next, float[3] after, float[3] row) {
            current = Gather(x, t)
            after = Add(before, current)
            row = Tanh(after)
            next = Add(t, one)
            go = Less(next, end)
        }> }"""
    gk.onnx.save(compare(parse(text), normal(40, 3), compiled=True), normal(40, 3), path=tmp_path / "again.onnx")
    assert gk.onnx.load(tmp_path / "again.onnx").operator_counts()["Tanh"] == 1


def test_a_weight_inside_a_loop_is_trained():
    model, x = gk.onnx.load(loop("Identity(c)", 4, False)), np.float32([1, 2, 3])
    expected = 4 * x * np.float32([1.5, 1.25, 2]) ** 3
    model(x).sum().backward()
    np.testing.assert_allclose(model.w.grad, expected, 1e-6)
    np.testing.assert_allclose(gk.jit(gk.grad(lambda model, x: model(x).sum()))(model, x).w, expected, 1e-6)


def test_what_depends_on_data_runs_eagerly_and_is_refused_when_compiled():
    model = compare(loop("Less(size, limit)", 20, True), np.float32([1, -1, 0.5]))
    with pytest.raises(gk.onnx.UnsupportedError, match=r"Loop.*without jit"):
        gk.jit(model)(normal(3))
    proto = parse("g (float[6] x, int64[2] s) => (float[] y) { y = Reshape(x, s) }")
    with pytest.raises(gk.onnx.UnsupportedError, match=r"Reshape.*shape depends"):
        gk.jit(compare(proto, normal(6), np.array([2, 3])))(normal(6), np.array([2, 3]))


def test_branches_and_local_functions():
    text = """g (float[3] x, bool c) => (float[3] y) {
        y = If(c) <then_branch = a () => (float[3] u) { u = local.twice(x) },
                   else_branch = b () => (float[3] v) { v = Mul(x, w) }> }
        <domain: "local", opset_import: ["" : 18]> twice (p) => (q) { q = Add(p, p) }"""
    for taken in (True, False):
        compare(parse(text, w=normal(3)), normal(3), np.array(taken), compiled=True)


def test_which_initializers_are_trained():
    text = """g (float[1, 2, 3] x) => (float[] y) {
        a = BatchNormalization(x, scale, bias, mean, variance)
        b = Add(a, mask)
        c = Mul(b, number)
        y = Resize(c, "", factors) }"""
    weights = {name: np.float32([1, 2]) for name in ("scale", "bias", "mean", "variance")}
    proto = parse(
        text, **weights, mask=np.float32([0, 0, -np.inf]), number=np.array(2, np.float32), factors=np.float32([1, 1, 2])
    )
    model = compare(proto, normal(1, 2, 3))
    assert list(dict(model.named_parameters())) == ["scale", "bias"]
    assert list(dict(model.named_buffers())) == ["mean", "variance"]
    assert list(dict(gk.onnx.load(proto, trainable=["number"]).named_parameters())) == ["number"]
    with pytest.raises(ValueError, match="factors"):
        gk.onnx.load(proto, trainable=["factors"])


def test_names_that_a_module_already_uses():
    names = ["forward", "a", "a.b", "inputs.0", "training", "/x::1", "_graph", "c..d"]
    quoted = ", ".join(f'"{name}"' for name in names)
    proto = parse(f"g (float[2] x) => (float[2] y) {{ y = Sum(x, {quoted}) }}")
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.float32([number, 1]), name) for number, name in enumerate(names)
    )
    assert len(compare(proto, normal(2)).eval().state_dict()) == len(names)


def test_a_model_exported_for_training_follows_the_mode():
    text = """g (float[N, 2] x) => (float[N, 2] y) <float rate = {0.5}, bool on = {1}> {
        z, m, v = BatchNormalization <training_mode = 1, momentum = 0.75> (x, scale, bias, mean, variance)
        y = Dropout(z, rate, on) }"""
    ones, zeros, x = np.ones(2, np.float32), np.zeros(2, np.float32), normal(200, 2) + 3
    model = gk.onnx.load(parse(text, scale=ones, bias=zeros, mean=zeros, variance=ones))
    assert 150 < np.count_nonzero(gk.jit(model)(x).numpy()) < 250
    mean, variance = x.mean(0) / 4, 0.75 + x.var(0) / 4
    np.testing.assert_allclose(model.eval()(x), (x - mean) / np.sqrt(variance + 1e-5), 1e-4, 1e-5)


def test_noise_is_drawn_anew_in_compiled_code():
    text = "g () => (float[4000] y) { y = RandomNormal <shape = [4000], mean = 3.0, scale = 2.0> () }"
    gk.random.seed(0)
    draw = gk.jit(gk.onnx.load(parse(text)))
    first, second = draw().numpy(), draw().numpy()
    assert abs(first.mean() - 3) < 0.15 and abs(first.std() - 2) < 0.15 and not np.array_equal(first, second)


def test_inputs_are_described_and_checked():
    model = gk.onnx.load(linear())
    assert model.inputs == (("x", ("N", 3), np.float32),)
    assert repr(model) == "OnnxModule((x: float32[N, 3]) -> (y: float32[N, 2]))"
    assert model.operator_counts() == {"MatMul": 1}
    assert [x.shape for x in model.example_inputs() + model.example_inputs(N=4)] == [(1, 3), (4, 3)]
    assert model(np.ones((2, 3))).dtype == np.float32
    with pytest.raises(ValueError, match=r"got shape \(3, 2\) for the input x: float32\[N, 3\]"):
        model(normal(3, 2))
    with pytest.raises(TypeError, match="x: float32"):
        model(z=normal(2, 3))
    with pytest.raises(ValueError, match="batch"):
        model.example_inputs(batch=2)


def test_all_that_is_unsupported_comes_in_one_error():
    text = """g (string[2] x, bool c) => (float[2] y) { a = Unique(x) b = local.Strange(a)
        y = If(c) <then_branch = t () => (float[2] u) { u = RoiAlign(b) }, else_branch = e () => (float[2] v) {
            v = Relu <slope = 2> (b) }> }"""
    with pytest.raises(gk.onnx.UnsupportedError, match=r"Relu with slope, RoiAlign, Unique, data type STRING, local"):
        gk.onnx.load(parse(text))
    assert not gk.onnx.Backend.is_compatible(parse(text))
    with pytest.raises(gk.onnx.UnsupportedError, match="opset 99"):
        gk.onnx.load(parse("g (float[2] x) => (float[2] y) { y = Relu(x) }", 99))
    with pytest.raises(ValueError, match="'missing'"):
        gk.onnx.load(parse("g (float[2] x) => (float[2] y) { y = Add(x, missing) }"))


def test_an_error_names_the_node():
    model = gk.onnx.load(parse("g (int64[1] i) => (float[1] y) { y = Gather(w, i) }", w=normal(3)))
    with pytest.raises(IndexError, match="Gather node 'y'"):
        model(np.array([3]))


def test_the_backend_interface():
    backend, x = gk.onnx.Backend, normal(2, 3)
    assert issubclass(backend, onnx.backend.base.Backend) and backend.is_compatible(linear())
    for result in (backend.run_model(linear(), [x]), backend.prepare(linear(), compiled=True).run({"x": x})):
        np.testing.assert_allclose(result["y"], x @ normal(3, 2), 1e-5)
    node = onnx.helper.make_node("Mul", ["a", "a"], ["b"])
    np.testing.assert_array_equal(backend.run_node(node, [x, x])[0], x * x)
    with pytest.raises(ValueError, match="CUDA"):
        backend.prepare(linear(), "CUDA")


def test_split_counts_the_outputs_that_are_left_out():
    proto = parse("g (float[6] x) => (float[2] a, float[2] b) { a, b = Split <num_outputs = 3> (x) }")
    proto.graph.node[0].output.append("")
    assert [part.tolist() for part in gk.onnx.load(proto)(np.arange(6.0))] == [[0, 1], [2, 3]]


def test_integers_that_do_not_fit_an_input_are_refused():
    model = gk.onnx.load(parse("g (uint8[1] x) => (uint8[1] y) { y = Identity (x) }"))
    for function in (model, gk.jit(model)):
        assert function(np.array([255])).tolist() == [255]
        for x in (np.array([300]), np.int8([-1])):
            with pytest.raises(ValueError, match="do not fit"):
                function(x)


def resizing(attributes, rank=1):
    inputs = f"float[{', '.join('ABCD'[:rank])}] x, float[{rank}] s"
    return parse(f'g ({inputs}) => (float[] y) {{ y = Resize <{attributes}> (x, "", s) }}', 19)


FLOOR = 'coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"'


@pytest.mark.parametrize(
    ("length", "scale", "expected"),
    [(12, 1 / 3, [0, 3, 6, 9]), (10, 0.7, [0, 1, 2, 4, 5, 7, 8]), (10, 0.2, [0, 5]), (3, 1.2, [0, 1, 2])],
)
def test_a_scale_stands_for_its_fraction(length, scale, expected):
    x, scales = np.arange(length, dtype=np.float32), np.float32([scale])
    model = compare(resizing(FLOOR), x, scales)
    assert model(x, scales).tolist() == gk.jit(lambda x: model(x, scales))(x).tolist() == expected


@pytest.mark.parametrize(
    ("attributes", "mode"), [(FLOOR, "nearest"), ('mode = "linear"', "bilinear"), ('mode = "cubic"', "bicubic")]
)
def test_resizing_wherever_onnx_runtime_and_pytorch_agree(attributes, mode):
    torch = pytest.importorskip("torch")
    proto = resizing(attributes, 4)
    model, session = gk.onnx.load(proto), onnxruntime.InferenceSession(proto.SerializeToString())
    cases = list(
        itertools.product([10, 12, 21, 30, 50], [0.1, 1 / 6, 0.3, 1 / 3, 0.6, 0.7, 0.9, 1.1, 1.3, 2**0.5, 10 / 3])
    )
    agreed = 0
    for length, scale in cases:
        x, scales = normal(1, 1, 2, length), np.float32([1, 1, 1, scale])
        (expected,) = session.run(None, {"x": x, "s": scales})
        theirs = torch.nn.functional.interpolate(torch.tensor(x), scale_factor=(1, scale), mode=mode)
        if theirs.shape == expected.shape and np.allclose(theirs.numpy(), expected, 1e-4, 1e-4):
            np.testing.assert_allclose(model(x, scales).numpy(), expected, 1e-4, 1e-4, strict=True)
            agreed += 1
    assert agreed > 0.9 * len(cases)


@pytest.mark.parametrize("scale", [0, -1, np.nan, np.inf])
def test_a_scale_that_is_not_positive_is_refused(scale):
    with pytest.raises(ValueError, match="give positive ones"):
        gk.onnx.load(resizing(FLOOR))(normal(4), np.float32([scale]))


@pytest.mark.parametrize("kind", ["MaxPool", "AveragePool"])
def test_pooling_with_ceil_mode_is_saved_again_with_a_varying_length(kind, tmp_path):
    node = f"y = {kind} <kernel_shape = [3], strides = [3], pads = [1, 0], ceil_mode = 1> (x)"
    proto, path = parse(f"g (float[1, 2, L] x) => (float[] y) {{ {node} }}"), tmp_path / "again.onnx"
    gk.onnx.save(gk.onnx.load(proto), normal(1, 2, 6), path=path, dynamic_axes={"x": {2: "length"}})
    first, again = onnxruntime.InferenceSession(proto.SerializeToString()), onnxruntime.InferenceSession(path)
    for length in range(4, 8):
        feed = {"x": normal(1, 2, length)}
        np.testing.assert_allclose(again.run(None, feed), first.run(None, feed), 1e-5, 1e-6, strict=True)


@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_a_kernel_shape_that_is_not_the_weight_s(kind):
    text = f"g (float[1, 1, N] x) => (float[1, 1, M] y) {{ y = {kind}<kernel_shape = [3], strides = [3]>(x, w) }}"
    with pytest.raises(ValueError, match="kernel_shape is"):
        gk.onnx.load(parse(text, w=normal(1, 1, 4)))(normal(1, 1, 8))
