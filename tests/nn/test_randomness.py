"""Initial weights, dropout and sampling."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn

ONES = np.ones((100, 100), np.float32)


@pytest.fixture(autouse=True)
def seeded():
    gk.random.seed(0)


def assert_same_distribution(ours, theirs, name):
    """A two-sample Kolmogorov–Smirnov test at a level of about one in a million."""
    ours, theirs = np.sort(ours.numpy().ravel()), np.sort(theirs.detach().numpy().ravel())
    both = np.concatenate([ours, theirs])
    distance = np.abs(np.searchsorted(ours, both, "right") - np.searchsorted(theirs, both, "right")).max() / ours.size
    assert distance < 2.7 * math.sqrt(2 / ours.size), name


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("uniform_", (-1, 3)),
        ("normal_", (1, 2)),
        ("trunc_normal_", (1, 2)),
        ("trunc_normal_", (0, 1, 1, 3)),
        ("constant_", (0.5,)),
        ("zeros_", ()),
        ("ones_", ()),
        ("xavier_uniform_", (2,)),
        ("xavier_normal_", ()),
        ("kaiming_uniform_", (0.5,)),
        ("kaiming_normal_", (0, "fan_out", "tanh")),
        ("orthogonal_", (3,)),
    ],
)
def test_schemes_draw_as_pytorch_does(name, arguments):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    weight = nn.Parameter(gk.zeros((40, 200, 5)))
    assert getattr(nn.init, name)(weight, *arguments) is weight and weight.requires_grad and weight.is_leaf
    assert_same_distribution(weight, getattr(torch.nn.init, name)(torch.zeros(40, 200, 5), *arguments), name)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("Linear", (20, 2000)),
        ("Conv2d", (8, 1000, 3, 1, 0, 1, 2)),
        ("ConvTranspose1d", (20, 1000, 3)),
        ("Embedding", (10, 1000, 3)),
        ("LSTM", (30, 200)),
        ("GRUCell", (30, 200)),
        ("TransformerEncoderLayer", (128, 2)),
        ("MultiheadAttention", (128, 2, 0.0, True, False, False, 30, 50)),
        ("BatchNorm1d", (100,)),
        ("PReLU", (100,)),
    ],
)
def test_layers_start_as_pytorch_s_do(kind, arguments):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(*arguments).state_dict()
    for name, value in getattr(nn, kind)(*arguments).state_dict().items():
        assert_same_distribution(value, theirs[name], name)
        if theirs[name].unique().numel() == 1:
            assert_array_equal(value, theirs[name].numpy())


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal_and_identity(shape):
    weight = nn.init.orthogonal_(gk.zeros(shape, dtype=gk.float64), gain=2)
    assert_allclose(np.linalg.svd(weight.numpy(), compute_uv=False), 2)
    assert_array_equal(nn.init.eye_(weight), np.eye(*shape))


def test_a_truncated_normal_far_in_the_tail():
    values = nn.init.trunc_normal_(gk.zeros(4000, dtype=gk.float64), a=10, b=12).numpy()
    density, tail = math.exp(-50) / math.sqrt(2 * math.pi), math.erfc(10 / math.sqrt(2)) / 2
    assert values.min() >= 10 and abs(values.mean() - density / tail) < 0.01


def test_filling_through_data_a_generator_or_a_view():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    nn.init.normal_(first.weight.data, generator=gk.random.Generator(5))
    nn.init.normal_(second.weight, generator=gk.random.Generator(5))
    assert_array_equal(first.weight, second.weight)
    nn.init.zeros_(first.weight[0])
    assert_array_equal(first.weight.detach(), second.weight.detach() * gk.tensor([[0], [1], [1]]))


def test_dropout_keeps_the_mean_and_masks_the_gradient():
    x = gk.tensor(ONES, requires_grad=True)
    y = nn.Dropout(0.2)(x)
    y.sum().backward()
    assert set(np.unique(y.detach())) == {0, 1.25} and abs(y.numpy().mean() - 1) < 0.02
    assert_array_equal(x.grad, y)
    channels = F.dropout2d(ONES.reshape(10, 10, 10, 10)).numpy().reshape(100, 100)
    assert_array_equal(channels.min(axis=1), channels.max(axis=1))
    assert 0.3 < (channels == 0).mean() < 0.7


def test_compiled_dropout_follows_the_rate_the_mode_and_the_stream():
    def run(call, layer):
        gk.random.seed(1)
        results = []
        for rate in (0.5, 0.5, 0.0, 0.1, 1.0):
            layer.p = rate
            results.append(call(ONES).numpy())
        return results

    layer = nn.Dropout(1)
    compiled = gk.jit(lambda x: layer(x))
    results = run(compiled, layer)
    assert compiled.compile_count == 1 and (results[0] != results[1]).any() and not results[-1].any()
    assert_array_equal(results, run(lambda x: F.dropout(x, layer.p), layer))
    layer.eval()
    assert_array_equal(compiled(ONES), ONES)


def test_dropout_that_starts_at_zero_can_be_raised():
    layer = nn.Dropout(0)
    compiled = gk.jit(lambda x: layer(x))
    assert_array_equal(compiled(ONES), ONES)
    layer.p = 1.0
    assert not compiled(ONES).numpy().any()


def test_each_example_under_vmap_has_its_own_mask():
    assert len(np.unique(gk.vmap(nn.Dropout())(ONES).numpy(), axis=0)) == 100


def test_attention_drops_weights_only_in_training():
    layer, x = nn.MultiheadAttention(4, 1, dropout=0.5), gk.random.normal(size=(30, 4))
    dropped, whole = layer(x, x, x)[1].numpy(), layer.eval()(x, x, x)[1].numpy()
    assert 0.4 < (dropped == 0).mean() < 0.6
    assert_allclose(dropped[dropped != 0], 2 * whole[dropped != 0], 1e-6)


def test_a_normal_sample_is_differentiable_by_mean_and_deviation():
    mean, std = gk.tensor(3 * ONES, requires_grad=True), gk.tensor([2.0], requires_grad=True)
    sample = F.sample_normal(mean, std)
    sample.sum().backward()
    assert abs(sample.numpy().mean() - 3) < 0.06 and abs(sample.numpy().std() - 2) < 0.06
    assert_array_equal(mean.grad, ONES)
    assert_allclose(std.grad, [((sample.numpy() - 3.0) / 2).sum(dtype=float)], 1e-4)


@pytest.mark.parametrize(("layer", "shape"), [(nn.Dropout1d, (20, 20, 8)), (nn.Dropout3d, (400, 2, 2, 2))])
def test_channels_of_signals_and_volumes_drop_whole(layer, shape):
    gk.random.seed(0)
    channels = layer(0.5)(gk.ones(shape)).numpy().reshape(400, 8)
    assert (channels == channels[:, :1]).all() and set(channels.flat) == {0, 2} and abs(channels.mean() - 1) < 0.2


def test_rrelu_draws_a_slope_for_each_element():
    gk.random.seed(0)
    slopes = -nn.RReLU(0.1, 0.3)(-ONES).numpy()
    assert_allclose([slopes.min(), slopes.mean(), slopes.max()], [0.1, 0.2, 0.3], atol=0.003)


def test_a_transformers_layers_start_apart():
    gk.random.seed(0)
    first, second = (layer.linear1.weight.detach().numpy() for layer in nn.Transformer(32, 2, 1, 2, 64).decoder.layers)
    assert (first != second).all()
    assert_allclose(np.abs(first).max(), math.sqrt(6 / (32 + 64)), 0.01)
