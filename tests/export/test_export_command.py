import sys

import numpy as np
import pytest
from export_support import STRICT, Loaded, normal, predictor, run, trainer

import gradkiln as gk
from gradkiln import graph, nn
from gradkiln.cli import main


def export(file, folder, *options):
    assert main(["export", str(file), "-o", str(folder), *options]) == 0
    return Loaded(folder)


@pytest.fixture
def refused(tmp_path, capsys):
    def check(message, file, *options):
        assert main(["export", str(file), "-o", str(tmp_path / "refused"), *options]) == 1
        assert message in capsys.readouterr().err and not (tmp_path / "refused").exists()

    return check


def test_a_saved_training_step_trains(tmp_path, refused):
    step, *batch = trainer("mlp")[0]["train"]
    gk.save_graph(step, tmp_path / "step", *batch)
    loaded = export(tmp_path / "step", tmp_path)
    found = [loaded.call("run", *batch, shape=()) for _ in range(3)]
    np.testing.assert_allclose(found, [step(*batch).item() for _ in range(3)], rtol=1e-4)
    refused("leave --output out", tmp_path / "step", "--output", "loss")


def test_a_built_graph_with_open_sizes(tmp_path, refused, capsys):
    weights, file = normal(3, 2), tmp_path / "a graph.onnx"  # The content counts, not the name.
    with graph.Graph() as built:
        x, y = graph.placeholder("x", ("batch", 3)), graph.placeholder("y", ("batch", 2))
        guess = graph.name(gk.tanh(x @ graph.variable("w", weights)), "guess")
        graph.name(((guess - y) ** 2).mean(), "loss")
    gk.save_graph(built, file)
    loaded = export(file, tmp_path, "--output", "guess", "--size", "batch=4", "--self-test")
    assert "const float *x, float *guess" in capsys.readouterr().out
    np.testing.assert_allclose(loaded.call("run", normal(4, 3), shape=(4, 2)), np.tanh(normal(4, 3) @ weights), 1e-5)
    run("cc", "model.c", "model_self_test.c", "-lm", "-o", "test", folder=tmp_path)
    run(tmp_path / "test")
    refused("['guess', 'loss']", file)
    refused("the results with names are", file, "--output", "x")
    refused("the open sizes are ['batch']", file, "--output", "loss", "--size", "steps=3")
    refused("write it as in --size batch=8", file, "--output", "loss", "--size", "batch=-1")
    refused("the inputs are ['x', 'y']", file, "--output", "loss", "--shape", "z=1,3")
    refused("shape", file, "--output", "guess", "--shape", "x=1,4")
    refused("--stream is for KANN", file, "--stream")


def test_a_recurrent_graph_is_unrolled(tmp_path, refused):
    with graph.Graph() as built:
        x, total = graph.placeholder("x", (2,)), graph.state(0.0, (2,))
        graph.label(graph.over_time(graph.recur(total, total + x))[-1], "output")
    gk.save_graph(built, tmp_path / "sums")
    loaded = export(tmp_path / "sums", tmp_path, "--size", "steps=5")
    np.testing.assert_allclose(loaded.call("run", normal(5, 2), shape=(2,)), normal(5, 2).sum(axis=0), 1e-5)
    loaded = export(tmp_path / "sums", tmp_path / "varying", "--max-size", "steps=9", "--self-test")
    for steps in (1, 7, 9):
        found = loaded.call("run", steps, normal(steps, 2), shape=(2,))
        np.testing.assert_allclose(found, normal(steps, 2).sum(axis=0), 1e-5)
    refused("the open sizes are ['steps']", tmp_path / "sums", "--max-size", "batch=3")
    refused("write it as in --max-size batch=8", tmp_path / "sums", "--max-size", "steps")
    refused("above 3", tmp_path / "sums", "--max-size", "steps=3", "--size", "steps=4")


def test_named_sizes_of_an_onnx_model_vary(tmp_path):
    pytest.importorskip("onnx")
    model, sample = predictor("lstm")
    gk.onnx.save(model, sample, path=tmp_path / "model.onnx", dynamic_axes={"input": {0: "batch", 1: "time"}})
    loaded = export(tmp_path / "model.onnx", tmp_path, "--max-size", "time=11", "--max-size", "batch=3")
    for batch, time in ((1, 1), (2, 7), (3, 11)):
        found = loaded.call("run", batch, time, normal(batch, time, 5), shape=(batch, 3))
        np.testing.assert_allclose(found, model(gk.tensor(normal(batch, time, 5))).detach(), 1e-4, 1e-6)


@pytest.mark.parametrize("name", ["cnn", "lstm"])
def test_onnx(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, sample = predictor(name)
    gk.onnx.save(model, sample, path=tmp_path / "model.bin")
    session = onnxruntime.InferenceSession(tmp_path / "model.bin")
    (expected,) = session.run(None, {session.get_inputs()[0].name: sample})
    found = export(tmp_path / "model.bin", tmp_path).call("run", sample, shape=(1, 3))
    np.testing.assert_allclose(found, expected, 1e-4, 1e-6)


def test_kann_whole_and_streamed(tmp_path, reference_data, refused):
    file, arrays = reference_data / "kann/gru.kan", np.load(reference_data / "kann/gru.npz")
    (inputs,), (expected,) = ([arrays[key] for key in arrays if key.startswith(kind)] for kind in ("input", "output"))
    whole = export(file, tmp_path / "whole", "--size", "steps=5", "--size", "batch=3")
    np.testing.assert_allclose(whole.call("run", inputs, shape=expected.shape), expected, 1e-4, 1e-5)
    varying = export(file, tmp_path / "varying", "--max-size", "steps=8", "--max-size", "batch=4")
    np.testing.assert_allclose(varying.call("run", 5, 3, inputs, shape=expected.shape), expected, 1e-4, 1e-5)
    stream = export(file, tmp_path / "stream", "--stream", "--size", "batch=3")
    np.testing.assert_allclose(
        [stream.call("run", own, shape=expected.shape[1:]) for own in inputs], expected, 1e-4, 1e-5
    )
    refused("not recurrent", reference_data / "kann/mlp.kan", "--stream")


def test_files_that_hold_no_model(tmp_path, refused):
    gk.save({"weight": gk.ones(2)}, tmp_path / "weights")
    for name, content in {"empty": b"", "text": b"hello", "short.kan": b"KAN\1\3"}.items():
        (tmp_path / name).write_bytes(content)
    refused("holds arrays but no graph", tmp_path / "weights")
    refused("is not a graph file", tmp_path / "empty")
    refused("is not a graph file", tmp_path / "text")
    refused("damaged", tmp_path / "short.kan")
    refused("No such file", tmp_path / "missing")
    refused("Is a directory", tmp_path)


@pytest.fixture
def detector(tmp_path):
    """A streaming model as voice detectors are published: with a rate that picks a branch, and its state outside."""
    from formats.onnx_text import onnx, parse

    text = """g (float[batch, 4] audio, float[batch, 4] h, int64 sr) => (float[batch, 1] speech, float[batch, 4] hn) {
        wide = Constant<value_int = 16000>()
        is_wide = Equal(sr, wide)
        heard = If(is_wide) <
            then_branch = t () => (float[batch, 4] a) { a = MatMul(audio, w) },
            else_branch = e () => (float[batch, 4] b) { b = Neg(audio) }>
        sum = Add(heard, h)
        hn = Tanh(sum)
        speech = MatMul(hn, v)
    }"""
    onnx.save(parse(text, w=normal(4, 4), v=normal(4, 1)), tmp_path / "detector.onnx")
    return tmp_path / "detector.onnx"


def test_a_fixed_input_and_a_result_that_is_state(detector, tmp_path, capsys):
    loaded, state = export(detector, tmp_path, "--fix", "sr=16000", "--state", "hn=h"), 0
    assert "*workspace, const float *audio, float *speech);" in capsys.readouterr().out
    for audio in normal(3, 1, 4):
        state = np.tanh(audio @ normal(4, 4) + state)
        np.testing.assert_allclose(loaded.call("run", audio, shape=(1, 1)), state @ normal(4, 1), atol=1e-5)


def test_wiring_that_is_refused(detector, refused):
    refused("one of the inputs ['audio', 'h', 'sr']", detector, "--fix", "rate=1")
    refused("that input is int64[]", detector, "--fix", "sr=1.5")
    refused("one for each element", detector, "--fix", "h=1,2")
    refused("the results with names are ['speech', 'hn']", detector, "--state", "next=h")
    refused("that result is float32[1, 1] and that input float32[1, 4]", detector, "--state", "speech=h")
    refused("one of the inputs ['audio', 'sr']", detector, "--fix", "h=0", "--state", "hn=h")
    refused("its size cannot vary", detector, "--state", "hn=h", "--max-size", "batch=2")


def test_names_memory_by_layer_and_the_weights_section(detector, tmp_path):
    model = gk.onnx.load(detector)
    written = gk.export_c(model, *model.example_inputs(), path=tmp_path, target="scalar")
    assert "const float *audio, const float *h, int64_t sr, float *speech, float *hn" in written.prototypes[0]

    model = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 32))
    written = gk.export_c(model, normal(1, 64), path=tmp_path, target="scalar")
    first, *_, last = written.layers
    assert (first.name, last.name) == ("0 Linear", "2 Linear") and first.ram_bytes >= 4 * 128
    assert first.flash_bytes >= 4 * 64 * 128 and last.flash_bytes >= 4 * 128 * 32
    assert sum(layer.flash_bytes for layer in written.layers) == written.constant_bytes
    assert f"{last.flash_bytes:,}" in str(written) and "/* 2 Linear */" in (tmp_path / "model.c").read_text()
    if sys.platform == "linux":
        section = '-DMODEL_WEIGHTS_SECTION=__attribute__((section(".external")))'
        run("cc", *STRICT, section, "-c", "model.c", folder=tmp_path)
        sizes = dict(line.split()[:2] for line in run("size", "-A", tmp_path / "model.o").splitlines() if line)
        assert int(sizes[".external"]) >= written.constant_bytes
