"""Fourier transforms and mel filters in ONNX files, against ONNX Runtime and NumPy."""

import numpy as np
import pytest
from export_support import Loaded
from formats.onnx_text import normal, parse

import gradkiln as gk
from gradkiln import nn

onnxruntime = pytest.importorskip("onnxruntime")


def reference(model, *inputs):
    session = onnxruntime.InferenceSession(model if hasattr(model, "suffix") else model.SerializeToString())
    return session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})


def single(node, shape, opset=17, **weights):
    return parse(f"g (float{list(shape)} x) => (float[] y) {{ y = {node} }}", opset, **weights)


@pytest.mark.parametrize(
    ("opset", "node", "parts"),
    [
        (17, "DFT(x)", 2),
        (17, "DFT <axis = -2, inverse = 1> (x, five)", 2),
        (17, "DFT <axis = 2, onesided = 1> (x, nine)", 1),
        (20, "DFT(x)", 1),
        (20, 'DFT <inverse = 1> (x, "", one)', 1),
        (20, "DFT <onesided = 1> (x, five, one)", 1),
        (20, "DFT <onesided = 1, inverse = 1> (x)", 2),
        (20, "DFT <onesided = 1, inverse = 1> (x, nine, one)", 2),
    ],
)
def test_forms_of_the_transform(opset, node, parts):
    x, numbers = normal(2, 5, 7, parts), {"one": np.array(1), "five": np.array(5), "nine": np.array(9)}
    proto = single(node, x.shape, opset, **{name: own for name, own in numbers.items() if name in node})
    np.testing.assert_allclose(gk.onnx.load(proto)(x).numpy(), reference(proto, x)[0], 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize(
    ("node", "shape"),
    [
        ("STFT(x, step, window)", (2, 50, 1)),
        ("STFT(x, step, window, length)", (2, 50)),
        ('STFT <onesided = 0> (x, step, "", length)', (2, 33, 1)),
        ("STFT <onesided = 0> (x, step, window)", (2, 50, 2)),
    ],
)
def test_short_time_transforms(node, shape):
    x, window = normal(*shape), normal(12)
    model = gk.onnx.load(single(node, shape, step=np.array(5), length=np.array(12), window=window))
    signal = x.view(np.complex64)[..., 0] if shape[2:] == (2,) else x.reshape(shape[:2])
    frames = np.lib.stride_tricks.sliding_window_view(signal, 12, 1)[:, ::5] * (window if "window" in node else 1)
    expected = (np.fft.fft if "onesided" in node else np.fft.rfft)(frames)
    np.testing.assert_allclose(model(x).numpy(), np.stack([expected.real, expected.imag], -1), 1e-4, 1e-5, strict=True)
    assert "window" not in node or "window" in dict(model.named_buffers())


@pytest.mark.parametrize(
    ("node", "shape", "message"),
    [
        ("DFT(x)", (2, 5, 3), "two parts"),
        ("DFT <axis = -1> (x)", (2, 5, 2), "last axis"),
        ("STFT(x, step, window)", (2, 11, 1), "at least one frame"),
        ("STFT(x, step, window, step)", (2, 20, 1), "pad it"),
        ("MelWeightMatrix(step, step, step, low, low)", (1,), "half the rate"),
    ],
)
def test_what_makes_no_sense_is_refused(node, shape, message):
    proto = single(node, shape, step=np.array(5), window=normal(12), low=np.array(3, np.float32))
    with pytest.raises(ValueError, match=message):
        gk.onnx.load(proto)(normal(*shape))


@pytest.mark.parametrize(
    ("bands", "length", "rate", "low", "high"),
    [(40, 400, 16000, 0, 8000), (80, 512, 16000, 20, 7600), (128, 255, 44100, 125, 9000), (3, 16, 8000, 500, 500)],
)
def test_mel_filters(bands, length, rate, low, high):
    numbers = dict(zip("abcde", map(np.array, (bands, length, rate, np.float32(low), np.float32(high)))))
    proto = parse("g () => (float[] y) { y = MelWeightMatrix(a, b, c, d, e) }", **numbers)
    np.testing.assert_allclose(gk.onnx.load(proto)().numpy(), reference(proto)[0], 1e-6, 1e-7, strict=True)


LOG_MEL = """g (float[1, time, 1] sound) => (float[1, frames, 10] y) <int64 length = {60}, int64 step = {25},
    int64 bands = {10}, int64 rate = {8000}, float low = {60}, float high = {3800}, int64[1] last = {-1},
    float least = {0.001}> {
    window = HannWindow(length)
    spectrum = STFT(sound, step, window, length)
    power = ReduceSumSquare <keepdims = 0> (spectrum, last)
    bank = MelWeightMatrix(bands, length, rate, low, high)
    energy = MatMul(power, bank)
    positive = Add(energy, least)
    y = Log(positive) }"""


def test_a_log_mel_front_end_exports_and_is_saved_again(tmp_path):
    proto = parse(LOG_MEL)
    model, axes = gk.onnx.load(proto), {"sound": {1: "time"}}
    gk.export_c(model, normal(1, 200, 1), path=tmp_path, target="scalar", dynamic_axes=axes, max_sizes={"time": 300})
    gk.onnx.save(model, normal(1, 200, 1), path=tmp_path / "again.onnx", dynamic_axes=axes)
    loaded = Loaded(tmp_path)
    for time in (60, 211, 300):
        (expected,) = reference(proto, x := normal(1, time, 1))
        np.testing.assert_allclose(loaded.call("run", time, x, shape=expected.shape), expected, atol=1e-3)
        np.testing.assert_allclose(reference(tmp_path / "again.onnx", x)[0], expected, atol=1e-3, strict=True)


@pytest.mark.parametrize("length", [8, 15, 67])
def test_complex_numbers_are_saved_as_pairs(length, tmp_path):
    layer, path = nn.Linear(length, 2).half(), tmp_path / "model.onnx"
    z, turn = normal(3, length, 2).view(np.complex64)[..., 0], gk.tensor(np.complex64([0.6 + 0.8j]))

    def function(z):
        last, _ = gk.scan(lambda total, row: (total * turn + row, None), gk.zeros(length, dtype=gk.complex64), z)
        return gk.fft.ifft(last), layer(abs(gk.fft.fft2(z)))

    gk.onnx.save(function, z, path=path)
    weight, bias = (own.detach().numpy().astype(np.float32) for own in layer.parameters())
    first = np.fft.ifft(np.polyval(z, 0.6 + 0.8j))
    expected = np.stack([first.real, first.imag], -1), abs(np.fft.fft2(z)) @ weight.T + bias
    pairs = normal(3, length, 2)
    for results in (reference(path, pairs), [own.detach().numpy() for own in gk.onnx.load(path)(pairs)]):
        for found, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-3, 1e-3)


def test_what_cannot_be_saved_is_named(tmp_path):
    with pytest.raises(ValueError, match="length"):
        gk.onnx.save(lambda x: abs(gk.fft.fft(x)), normal(8), path=tmp_path / "a.onnx", dynamic_batch=True)
    with pytest.raises(gk.onnx.UnsupportedError, match=r"complex.*test_onnx_signals"):
        gk.onnx.save(lambda x: gk.cumprod(gk.asarray(x) * 1j), normal(8), path=tmp_path / "a.onnx")
