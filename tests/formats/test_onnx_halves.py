"""float16 and bfloat16 in ONNX files. Arithmetic is float32; casts, inputs and outputs round."""

import numpy as np
import pytest
from export_support import Loaded
from formats.onnx_text import normal, parse

import gradkiln as gk
from gradkiln import nn
from gradkiln.cli import main

onnx = pytest.importorskip("onnx", minversion="1.19")
onnxruntime = pytest.importorskip("onnxruntime")
ml_dtypes = pytest.importorskip("ml_dtypes")


@pytest.fixture(params=[np.float16, ml_dtypes.bfloat16])
def half(request):
    return np.dtype(request.param)


def parsed(text, half, **weights):
    code = onnx.helper.np_dtype_to_tensor_dtype(half)
    arrays = {name: array.astype(half) for name, array in weights.items()}
    return parse(text.replace("half", half.name).replace("HALF", str(code)), 21, **arrays)


def rounded(x, half):
    return x.astype(half).astype(np.float32)


@pytest.mark.parametrize("widen", [True, False])
def test_the_files_own_types_go_in_and_out(half, widen):
    text = """g (half[2, 3] x) => (half[2, 4] y, half[3, 4] w) {
        p = MatMul(x, w) q = Mul(p, large) r = Mul(q, large) s = Div(r, large) y = Div(s, large) }"""
    model = gk.onnx.load(parsed(text, half, w=normal(3, 4), large=np.array(4096.0)), widen=widen)
    assert model.w.dtype == (np.float32 if widen else half) and model.inputs[0].dtype == half
    expected = (rounded(normal(2, 3), half) @ rounded(normal(3, 4), half)).astype(half)
    for x in (normal(2, 3), normal(2, 3).astype(half)):
        y, w = model(x)
        assert y.dtype == w.dtype == half and y.tolist() == expected.tolist()
    gk.sum(model(x)[0]).backward()
    np.testing.assert_allclose(model.w.grad.numpy().astype(np.float32)[:, 0], rounded(x, half).sum(0), 1e-2)


def test_a_cast_rounds_and_a_cast_like_a_computed_value_too(half):
    text = """g (float[6] x, bool c) => (float[6] a, float[6] b, float[6] kept, float[6] inner) {
        h = Cast <to = HALF> (x)
        a = Cast <to = 1> (h)
        like = Neg(h)
        g = CastLike(x, like)
        b = Cast <to = 1> (g)
        size = Shape(h)
        zeros = ConstantOfShape(size)
        kept = CastLike(x, zeros)
        chosen = If(c) <then_branch = t () => (half[6] u) { u = CastLike(x, like) },
                        else_branch = e () => (half[6] v) { v = Abs(h) }>
        k = CastLike(x, chosen)
        inner = Cast <to = 1> (k) }"""
    x = np.float32([0.1, 2049, 70000, 1e-8, -1 / 3, 257])
    model = gk.onnx.load(parsed(text, half))
    with np.errstate(over="ignore"):
        expected = [rounded(x, half), rounded(x, half), x, rounded(x, half)]
    for function in (model, gk.jit(model)):
        np.testing.assert_array_equal([own.numpy() for own in function(x, np.array(True))], expected, strict=True)


def test_one_node_of_the_backend(half):
    x = normal(5).astype(half)
    (found,) = gk.onnx.Backend.run_node(onnx.helper.make_node("Mul", ["a", "a"], ["b"]), [x, x])
    assert found.dtype == half and found.tolist() == (x * x).tolist()


def test_kept_weights_take_half_the_room_in_c(half, tmp_path, capsys):
    text = """g (int64[2] i, bool c) => (float[2, 32] y) {
        wide = Cast <to = 1> (table)
        rows = Gather(wide, i)
        h = Cast <to = HALF> (rows)
        p = If(c) <then_branch = t () => (half[2, 32] u) { w = Constant <value = float {0}> () u = MatMul(h, w) },
                   else_branch = e () => (half[2, 32] v) { v = Identity(h) }>
        y = Cast <to = 1> (p) }"""
    proto, table, w = parsed(text, half, table=normal(500, 32)), rounded(normal(500, 32), half), normal(32, 32)
    proto.graph.node[3].attribute[0].g.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(w.astype(half)))
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=True)
    i, c = np.array([3, 499]), np.array(True)
    wide, kept = (
        gk.export_c(gk.onnx.load(path, widen=widen), i, c, path=tmp_path, target="scalar") for widen in (True, False)
    )
    assert wide.constant_bytes == 2 * kept.constant_bytes == 4 * (table.size + w.size)
    assert kept.workspace_bytes < table.size
    assert main(["export", str(path), "-o", str(tmp_path), "--keep-half", "--fix", "c=1", "--target", "scalar"]) == 0
    assert f"constants: {kept.constant_bytes:,} bytes" in capsys.readouterr().out
    found = Loaded(tmp_path).call("run", i, shape=(2, 32))
    np.testing.assert_allclose(found, table[i] @ rounded(w, half), 1e-4, 1e-5)


def test_a_module_is_saved_with_its_half_weights(half, tmp_path):
    network = nn.Sequential(nn.Embedding(9, 6), nn.Conv1d(4, 5, 3), nn.BatchNorm1d(5), nn.GELU(), nn.Linear(4, 2))
    network.eval().to(half)
    tokens, path = np.arange(8).reshape(2, 4), tmp_path / "model.onnx"
    gk.onnx.save(network, tokens, path=path, dynamic_batch=True)
    assert {onnx.numpy_helper.to_array(own).dtype for own in onnx.load(path).graph.initializer} == {half}
    again, expected = gk.onnx.load(path, widen=False), network(tokens).detach().numpy()
    assert {own.dtype for own in again.state_dict().values()} == {half}
    np.testing.assert_allclose(again(tokens).detach().numpy(), expected, 1e-5, 1e-6, strict=True)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"input": tokens})
    np.testing.assert_allclose(found, expected, 1e-5, 1e-6, strict=True)


def test_half_arguments_and_conversions_are_saved(tmp_path):
    def function(x, y):
        return gk.concat([x[::-1], (y / 3).astype(gk.float16)]), (y * 7).astype(gk.float16) + x

    x, y = normal(4).astype(np.float16), normal(4)
    gk.onnx.save(function, x, y, path=tmp_path / "model.onnx", input_names=["x", "y"])
    expected = np.concatenate([x[::-1], (y / 3).astype(np.float16)]), rounded(y * 7, np.float16) + x
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for results in (gk.onnx.load(tmp_path / "model.onnx")(x, y), session.run(None, {"x": x, "y": y})):
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(np.asarray(found), wanted, strict=True)
