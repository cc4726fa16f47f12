"""The routines for bytes give NumPy's bits on every kind of processor, and NumPy gives the defined ones."""

import itertools
import math
import platform
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from export_support import SANITIZED, STRICT, run, run_self_test
from integer_layers import LAYERS, every_layer, examples, operands, random_bytes

import gradkiln as gk
from benchmarks import microcontroller
from gradkiln.core.node import constant
from gradkiln.primitives.quantized.layers import Filters, integer_sums
from gradkiln.primitives.quantized.rounding import Rounding, fixed_point, rescaled
from gradkiln.tensors.tensor import read, wrap


def test_each_rounding_is_as_defined():
    def away(value):
        return int(math.copysign(math.floor(abs(value) + Fraction(1, 2)), value))

    def twice(product, shift):
        high = math.floor(Fraction(product, 2 ** min(shift, 31)) + Fraction(1, 2))
        return away(Fraction(high, 2 ** max(shift - 31, 0)))

    rules = {
        Rounding.TWICE: twice,
        Rounding.AWAY: lambda product, shift: away(Fraction(product, 2**shift)),
        Rounding.EVEN: lambda product, shift: round(Fraction(product, 2**shift)),
    }
    sums = np.array([*range(-40, 40), -(2**31), 2**31 - 1], np.int32)
    for rounding, factor in itertools.product(rules, [0.125, 0.5, 0.3, 1.5, 7.1, 1e-9, 1 - 2**-40]):
        multiplier, shift = fixed_point(factor).tolist()
        assert multiplier / 2**shift == pytest.approx(factor, rel=1e-9)
        found = rescaled(constant(sums), fixed_point(factor), rounding).value
        assert found.tolist() == [rules[rounding](own * multiplier, shift) for own in sums.tolist()]


@pytest.mark.parametrize("number", range(len(LAYERS)))
def test_sums_with_any_zero_points(number):
    x, filters, _, slides, groups = operands(number)
    zeros = random_bytes(filters.levels.shape[:1], np.int8)
    weights = (filters.levels.T.astype(int) - zeros).T
    padded = np.pad(x.astype(int) - 7, [(0, 0), *[slide[3:] for slide in slides], (0, 0)])
    found = integer_sums(
        constant(x), constant(np.array(7, x.dtype)), Filters(filters.levels, None, zeros), slides, groups
    )
    for *place, channel in list(np.ndindex(found.shape))[::13]:
        starts = [at * slide.step for at, slide in zip(place[1:], slides)]
        window = padded[place[0], *[slice(at, at + own.span, own.dilation) for at, own in zip(starts, slides)]]
        group = np.split(window, groups, -1)[channel * groups // len(weights)]
        assert found.value[*place, channel] == (group * weights[channel]).sum()


def test_compiled_with_threads_and_a_zero_point_that_varies(threads, tune):
    threads(2)
    tune(worth_dividing=1)

    def layers(zero, *inputs):
        _, filters, _, slides, groups = operands(3)
        return [wrap(integer_sums(read(inputs[3]), read(zero), filters, slides, groups)), *every_layer(*inputs)]

    inputs = list(map(gk.tensor, [np.array(-3, np.int8), *examples()]))
    for found, expected in zip(gk.jit(layers)(*inputs), layers(*inputs), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), 1e-6 * (found.dtype == np.float32))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    return gk.export_c(
        every_layer, *examples(), path=tmp_path_factory.mktemp("layers"), target="scalar", self_test=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("features", ["", "avx2", "avx2 avx_vnni", "avx512bw", "avx512bw avx512_vnni"])
def test_on_x86(exported, features):
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("this needs Linux on x86-64")
    if not set(features.split()) <= set(Path("/proc/cpuinfo").read_text().split()):
        pytest.skip(f"this processor lacks {features}")
    run_self_test(exported, flags=["-O1", *[f"-m{name.replace('_', '')}" for name in features.split()]])


@pytest.mark.parametrize("flags", [["-DGK_NO_VECTORS"], pytest.param(["-march=native"], marks=pytest.mark.slow)])
def test_nothing_is_read_outside_the_arrays(exported, flags):
    if platform.machine() != "x86_64":
        pytest.skip("the flags are for x86-64")
    run_self_test(exported, flags=[*SANITIZED, "-O0", *flags])


@pytest.mark.cross
@pytest.mark.parametrize("processor", ["generic", "neoverse_n1"])
def test_on_64_bit_arm(exported, processor):
    pytest.importorskip("ziglang")
    flags = ["-target", "aarch64-linux-musl", f"-mcpu={processor}", "-O2"]
    run_self_test(exported, [sys.executable, "-m", "ziglang", "cc"], flags, ["qemu-aarch64"])


@pytest.mark.cross
@pytest.mark.parametrize("core", microcontroller.CORES)
def test_on_cortex_m(exported, core):
    folder = exported.files[0].parent
    for level in ("-O0", "-Os", "-O3"):
        flags = [*STRICT, "-Wcast-align", "-mthumb", *microcontroller.CORES[core], level]
        run("arm-none-eabi-gcc", *flags, "-c", "model.c", folder=folder)
    microcontroller.build(folder, core)
    run("qemu-arm", folder / "tested")


@pytest.mark.cross
@pytest.mark.parametrize("name", ["keyword_spotting", "visual_wake_words", "anomaly_detection"])
def test_mlperf_tiny_on_cortex_m(name, reference_data, tmp_path):
    pytest.importorskip("tflite")
    path = reference_data / "tflite" / f"{name}.tflite"
    model = gk.tflite.load(path)
    x = random_bytes(model.example_inputs()[0].shape, np.int8)
    gk.export_c(model, x, path=tmp_path, target="scalar", self_test=True)
    for core in ("M0+", "M4"):
        assert microcontroller.build(tmp_path, core)[0] <= path.stat().st_size + 16 * 1024
        run("qemu-arm", tmp_path / "tested")
    assert name != "keyword_spotting" or microcontroller.instructions(tmp_path).total() <= 3 * 2_656_768


@pytest.mark.slow
def test_saved_as_onnx(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    gk.onnx.save(every_layer, *examples(), path=tmp_path / "layers.onnx")
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.disable_quant_qdq", "1")  # Or it would round the floats to bytes too.
    session = onnxruntime.InferenceSession(tmp_path / "layers.onnx", options)
    results = session.run(None, {port.name: own for port, own in zip(session.get_inputs(), examples())})
    for found, expected in zip(results, every_layer(*examples()), strict=True):
        expected = expected.numpy()
        np.testing.assert_allclose(found, expected, 0, 1e-6 * abs(expected).max() if found.dtype == np.float32 else 0)
