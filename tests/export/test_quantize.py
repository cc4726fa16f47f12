"""`gk.quantize` against the float model that it was given."""

import copy
import re

import numpy as np
import pytest
from export_support import run_main, run_self_test

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn
from gradkiln.backends.numpy import NumpyExecutable
from gradkiln.staging import natives


@pytest.fixture(autouse=True, params=["numpy", pytest.param("native", marks=pytest.mark.slow)])
def back_end(request, monkeypatch):
    """A quantised module is always compiled, which would be most of these tests' time."""
    if request.param == "numpy":
        monkeypatch.setattr(natives, "make_executable", lambda body, updates, device: NumpyExecutable(body, updates))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def error(found, expected):
    found, expected = (np.asarray(own.detach()) for own in (found, expected))
    assert found.shape == expected.shape
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def floats_in(model, *inputs):
    return [line for line in gk.graph.listing(model, *inputs).splitlines() if "float32" in line]


def network(nn, F, join):
    """A little of ResNet, MobileNet, DenseNet and U-Net, from our layers or from PyTorch's."""

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            first = nn.Conv2d(4, 8, 3, padding=1, groups=2)
            self.stem = nn.Sequential(first, nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
            self.block = nn.Sequential(
                nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1)
            )
            self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Sigmoid())
            self.tail = nn.Sequential(nn.BatchNorm2d(16), nn.ReLU(), nn.AvgPool2d(2), nn.Hardswish(), nn.Dropout())
            self.head = nn.Linear(16 * 4 * 4, 5)

        def forward(self, x):
            x = self.stem(x)
            y = F.relu(x + self.block(x))
            y = F.interpolate(join([x, y * self.gate(y)], 1), scale_factor=2)
            return self.head(self.tail(y).flatten(1))

    return Network()


@pytest.fixture
def trained():
    model = network(nn, F, gk.concat)
    for seed in range(3):  # The statistics move.
        model(normal(8, 4, 8, 8, seed=seed) * 3 + 1)
    return model.eval()


BATCHES = [normal(16, 4, 8, 8, seed=seed) for seed in range(1, 4)]
NAMES = ["stem.0 Conv2d", "block.0 Conv2d", "block.2 Conv2d", "gate.1 Conv2d", "head Linear"]


def test_a_network_and_its_report(trained):
    before, x = copy.deepcopy(trained), normal(5, 4, 8, 8)
    quantized = gk.quantize(trained, iter(BATCHES))
    assert 0 < error(quantized(x), trained(x)) < 0.04 and error(trained(x), before(x)) == 0
    assert [own.name for own in quantized.report] == NAMES and quantized.report[-1].weights == 1280
    assert all(0.002 < own.weight_error < 0.005 for own in quantized.report)
    every = np.concatenate(BATCHES)
    assert quantized.report[-1].output_error == pytest.approx(error(quantized(every), trained(every)), rel=1e-3)
    assert re.search(r"head Linear +1,280 +0\.\d\d% +\d\.\d\d%", str(quantized.report))


def test_a_slope_for_each_channel_stays_in_bytes():
    gk.random.seed(0)
    model, x = nn.Sequential(nn.Conv2d(4, 6, 3), nn.PReLU(6), nn.Conv2d(6, 5, 3)).eval(), BATCHES[0]
    model[1].load_state_dict({"weight": np.linspace(-1, 1.5, 6, dtype=np.float32)})
    assert error(gk.quantize(model, BATCHES)(x), model(x)) < 0.03
    assert not floats_in(gk.quantize(model, BATCHES, int8_io=True), x.astype(np.int8))


@pytest.mark.parametrize("layout", [(2, 2), (3, 2, 1, 1), (4, 3, 2), (3, 1)])
def test_a_transposed_convolution_stays_in_bytes(layout):
    gk.random.seed(0)
    model, x = nn.Sequential(nn.ConvTranspose2d(4, 6, *layout), nn.ReLU()).eval(), BATCHES[0]
    for weights_only in (False, True):
        assert error(gk.quantize(model, BATCHES, weights_only=weights_only)(x), model(x)) < 0.02
    assert not floats_in(gk.quantize(model, BATCHES, int8_io=True), x.astype(np.int8))


def test_with_int8_at_both_ends_no_floats_are_left(trained, tmp_path):
    quantized, x = gk.quantize(trained, BATCHES, int8_io=True), BATCHES[0][:1]
    (scale, zero), (unit, level) = quantized.quantization["x"], quantized.quantization["output"]
    levels = np.clip(np.rint(x / scale) + zero, -128, 127).astype(np.int8)
    found = quantized(levels)
    assert error((found.astype("float32") - level) * unit, trained(x)) < 0.05 and not floats_in(quantized, levels)
    export = gk.export_c(quantized, levels, path=tmp_path, target="scalar", self_test=True)
    run_self_test(export)
    given = {
        "INPUT_SCALE": f"{scale!r}f",
        "INPUT_ZERO_POINT": zero,
        "OUTPUT_SCALE": f"{unit!r}f",
        "OUTPUT_ZERO_POINT": level,
    }
    run_main(tmp_path, "".join(f"assert(MODEL_RUN_{name} == {value});" for name, value in given.items()), "model")
    assert {*NAMES} <= {own.name for own in export.layers} and "/* block.2 Conv2d */" in (
        tmp_path / "model.c"
    ).read_text()
    gk.save_graph(quantized, tmp_path / "graph", levels)
    np.testing.assert_array_equal(gk.load_graph(tmp_path / "graph")(levels).numpy(), found.numpy())


@pytest.mark.slow
def test_a_module_of_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    model, x = network(torch.nn, torch.nn.functional, torch.cat).eval(), torch.tensor(normal(1, 4, 8, 8))
    quantized = gk.quantize(model, map(torch.tensor, BATCHES))
    assert gk.quantize(model, BATCHES).report == quantized.report
    assert error(quantized(x), model(x)) < 0.04 and [own.name for own in quantized.report] == NAMES
    assert all("[1, 4, 8, 8]" in own or "5]" in own for own in floats_in(quantized, x))
    one_by_one, every = gk.quantize(model, torch.tensor(BATCHES[0]).split(1)), torch.tensor(BATCHES[0])
    assert error(one_by_one(every), model(every)) < 0.04


def test_a_loaded_model_needs_no_data_for_its_weights(trained, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    gk.onnx.save(trained, BATCHES[0], path=tmp_path / "float.onnx", dynamic_batch=True)
    quantized = gk.quantize(gk.onnx.load(tmp_path / "float.onnx"), weights_only=True)
    x = normal(3, 4, 8, 8) * 100  # No range was fixed.
    assert 0 < error(quantized(x), trained(x)) < 0.02
    gk.onnx.save(quantized, x, path=tmp_path / "bytes.onnx")
    (found,) = onnxruntime.InferenceSession(tmp_path / "bytes.onnx").run(None, {"input": x})
    assert error(gk.tensor(found), quantized(x)) < 0.01  # The runtime may round the values too.
    assert error(gk.onnx.load(tmp_path / "bytes.onnx")(x), quantized(x)) < 1e-5


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.memory = nn.Embedding(50, 32), nn.LSTM(32, 32, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)

    def forward(self, tokens, *, scale):
        return {"states": self.encoder(self.memory(self.words(tokens) * scale)[0])}


@pytest.mark.parametrize("weights_only", [pytest.param(False, marks=pytest.mark.slow), True])
def test_tables_loops_and_attention_with_lengths_that_vary(weights_only, tmp_path):
    model, random = Reader().eval(), np.random.default_rng(0)
    *batches, new = ({"tokens": random.integers(50, size=(8, length)), "scale": normal(32)} for length in (6, 9, 7))
    quantized = gk.quantize(model, batches, weights_only=weights_only)
    assert error(quantized(**new)["states"], model(**new)["states"]) < 0.04
    weights = sum(own.size for own in model.parameters() if own.ndim == 2)
    assert sum(own.weights for own in quantized.report) == weights
    assert gk.export_c(quantized, *new.values(), path=tmp_path, target="scalar").constant_bytes < 1.7 * weights


SHAPES = {
    "constants on the left": (lambda x: gk.tensor(normal(5, 6)) @ x, (4, 6, 3)),
    "a matrix for each head": (lambda x: gk.einsum("bhi,hio->obh", x, normal(3, 6, 5)) - normal(5, 1, 3), (4, 3, 6)),
    "one filter": (lambda x: 2 - (x @ normal(20)) / -3, (50, 20)),
    "an offset for each place": (lambda x: gk.tanh(x @ normal(6, 5) + normal(7, 5)) @ normal(5, 4), (4, 7, 6)),
    "no clamp": (lambda x: gk.where((y := x @ normal(6, 5)) < 1, 0, y), (200, 6)),
    "one axis": (lambda x: F.conv1d(x, normal(8, 2, 3), normal(8), 2, 3, groups=2), (4, 4, 9)),
    "three axes": (
        lambda x: F.max_pool3d(F.conv3d(x, normal(4, 2, 2, 2, 2), padding=1), 2) @ normal(2, 4),
        (2, 2, 3, 3, 3),
    ),
    "reflected": (lambda x: F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), normal(4, 2, 3, 3)), (2, 2, 5, 5)),
    "padded with ones": (lambda x: F.conv1d(F.pad(x @ normal(5, 5), (1, 2), value=1), normal(4, 2, 3)), (6, 2, 5)),
    "transposed": (lambda x: F.conv_transpose2d(x, normal(4, 3, 3, 3), stride=2), (2, 4, 3, 3)),
    "dead filters": (
        lambda x: F.linear(gk.relu(F.linear(x, normal(4, 6) * 1e-12, normal(4) + 2)), normal(3, 4)),
        (5, 6),
    ),
}


@pytest.mark.parametrize("name", SHAPES)
def test_products_of_other_shapes(name):
    function, shape = SHAPES[name]
    x = gk.tensor(normal(*shape))
    assert error(gk.quantize(function, [x])(x), function(x)) < (0.1 if name == "no clamp" else 0.04)


def test_the_derivative_passes_through_weights_alone():
    levels = np.rint(normal(8, 2, 3, 2) * 30)
    levels[:, 0, 0, 0] = 127  # So nothing is rounded.
    x = gk.tensor(normal(2, 4, 7, 6))

    def layer(x):
        return F.conv2d(x, levels, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2)

    quantized = gk.quantize(layer, [x], weights_only=True)
    found, expected = (gk.grad(lambda x, own=own: (own(x) ** 2).sum())(x) for own in (quantized, layer))
    assert "mixed_convolution" in gk.graph.listing(quantized, x) and error(found, expected) < 1e-6


def test_excluded_layers_stay_floats(trained):
    quantized = gk.quantize(trained, BATCHES[:1], exclude=["block", "head Linear"])
    assert [own.name for own in quantized.report] == ["stem.0 Conv2d", "gate.1 Conv2d"]
    with pytest.raises(ValueError, match=r"exclude has \['hea'\], but the layers are \['stem.0 Conv2d'"):
        gk.quantize(trained, BATCHES[:1], exclude=["hea"])


def test_a_branch_on_the_batch_size_is_kept_as_a_check():
    quantized = gk.quantize(lambda x: x @ normal(6, 5) * (1 if x.shape[0] > 2 else 9), [normal(4, 6)])
    with pytest.raises(ValueError, match="needs batch >= 3"):
        quantized(normal(2, 6))
    quantized = gk.quantize(lambda x: x @ normal(6, 5) * (9 if x.shape[0] < 2 else 1), [normal(4, 6)])
    with pytest.raises(ValueError, match="needs batch >= 2"):
        quantized(normal(1, 6))
    fixed = gk.quantize(lambda x: x.reshape(2, 12) @ normal(12, 5) * len(range(x.shape[0])), [normal(4, 6)])
    assert str(fixed.inputs[0]) == "x: float32[4, 6]"


@pytest.mark.parametrize(
    ("batches", "options", "kind", "message"),
    [
        (None, {}, TypeError, "pass some batches"),
        ([], {}, ValueError, "no calibration batches"),
        ([(BATCHES[0], np.zeros(16, int))], {}, TypeError, "no labels"),
        ([BATCHES[0], BATCHES[0][0]], {}, ValueError, r"batch 1 has \['float32\[4, 8, 8\]'\]"),
        ([BATCHES[0], BATCHES[0] * np.nan], {}, ValueError, "in batch 1, an input is not finite"),
        (BATCHES, {"dynamic_axes": {"y": {}}}, ValueError, "the inputs are"),
        (BATCHES, {"weights_only": True, "int8_io": True}, ValueError, "leave weights_only out"),
    ],
)
def test_bad_arguments(trained, batches, options, kind, message):
    with pytest.raises(kind, match=message):
        gk.quantize(trained, batches, **options)


def test_models_that_are_refused(trained):
    with pytest.raises(ValueError, match="int8 layers already"):
        gk.quantize(gk.quantize(trained, BATCHES[:1]), BATCHES)
    with pytest.raises(ValueError, match="training mode"):
        gk.quantize(trained.train(), BATCHES)
    with pytest.raises(ValueError, match="found no float32 convolution"):
        gk.quantize(gk.tanh, BATCHES)
