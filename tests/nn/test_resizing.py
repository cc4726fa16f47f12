"""`interpolate` on many sizes and settings. The table of layers has the other checks."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.nn import functional as F

torch = pytest.importorskip("torch")

RANKS = {"nearest": 0, "nearest-exact": 0, "area": 0, "linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}


def ours(x, **settings):
    y, backward = gk.vjp(lambda x: F.interpolate(x, **settings), x)
    return y, backward(gk.cos(y))[0]


def theirs(x, **settings):
    x = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.interpolate(x, **settings)
    return y.detach(), torch.autograd.grad(y.sin().sum(), x)[0]


def assert_close(actual, expected, settings):
    for mine, wanted in zip(actual, expected):
        np.testing.assert_allclose(mine.numpy(), wanted.numpy(), atol=1e-9, err_msg=str(settings), strict=True)


@pytest.mark.parametrize("mode", RANKS)
def test_sizes_and_settings(mode):
    draws = np.random.default_rng(0)
    for _ in range(40):
        rank = RANKS[mode] or draws.integers(1, 4)
        x, settings = draws.normal(size=(1, 2, *draws.integers(1, 12, rank))), {"mode": mode}
        if RANKS[mode]:
            settings["align_corners"] = bool(draws.integers(2))
        if RANKS[mode] == 2:
            settings["antialias"] = bool(draws.integers(2))
        if min(x.shape[2:]) < 6:
            settings["size"] = draws.integers(1 + settings.get("antialias", 0), 25, rank).tolist()
        else:
            settings["scale_factor"] = draws.choice([1 / 3, 0.5, 0.6, 1, 1.5, 1.7, 2, 3], rank).tolist()
            settings["recompute_scale_factor"] = bool(draws.integers(2))
        assert_close(ours(gk.tensor(x), **settings), theirs(x, **settings), (x.shape, settings))


@pytest.mark.parametrize("mode", RANKS)
@pytest.mark.parametrize("factor", [1.05, 2.1])
def test_a_factor_a_little_above_the_ratio_of_sizes(mode, factor):
    for rank in [RANKS[mode]] if RANKS[mode] else [1, 2, 3]:
        x = np.random.default_rng(0).normal(size=(1, 1, *[5] * rank))
        settings = {"mode": mode, "scale_factor": factor}
        assert_close([F.interpolate(x, **settings)], theirs(x, **settings), settings)


def test_sizes_that_vary_between_calls():
    settings = [
        {"scale_factor": 2},
        {"scale_factor": (3, 0.5), "mode": "nearest-exact"},
        {"scale_factor": (2, 0.25), "mode": "bicubic"},
    ]

    def resize(x):
        doubled = ours(x, size=(2 * x.shape[2], x.shape[3]), mode="bilinear")
        return [doubled, *[ours(x, **setting) for setting in settings]]

    compiled = gk.jit(resize)
    for shape in [(2, 2, 9, 10), (3, 2, 10, 11), (4, 2, 11, 13), (3, 2, 12, 9)]:
        x = np.random.default_rng(0).normal(size=shape)
        doubled = {"size": (2 * shape[2], shape[3]), "mode": "bilinear"}
        for actual, setting in zip(compiled(gk.tensor(x)), [doubled, *settings]):
            assert_close(actual, theirs(x, **setting), setting)


def test_other_ratios_with_sizes_that_vary():
    def resize(library, x):
        small = library.interpolate(x, scale_factor=0.6, mode="bilinear", align_corners=True)
        return x + library.interpolate(small, x.shape[2:])

    compiled = gk.jit(lambda x: resize(F, x))
    for height in 5, 6, 7, 5:
        x = np.random.default_rng(0).normal(size=(1, 1, height, 4))
        assert_close([compiled(gk.tensor(x))], [resize(torch.nn.functional, torch.tensor(x))], height)


@pytest.mark.parametrize("size", [16, 11])
def test_a_nan_reaches_only_its_neighbours(size):
    x = np.where(np.arange(8) == 3, np.nan, 1).reshape(1, 1, 8)
    settings = {"size": size, "mode": "linear", "align_corners": True}
    assert_close([F.interpolate(x, **settings)], theirs(x, **settings), settings)


def test_nearest_takes_integers():
    assert F.interpolate(gk.arange(3).reshape(1, 1, 3), 5).tolist() == [[[0, 0, 1, 1, 2]]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one"),
        ({"size": 2, "scale_factor": 2}, "exactly one"),
        ({"size": (2, 2, 2)}, "each of the 2 axes"),
        ({"scale_factor": -1}, "positive"),
        ({"scale_factor": 0.1}, "empty"),
        ({"size": 2, "mode": "linear"}, "use 'bilinear' or 'bicubic'"),
        ({"size": 2, "align_corners": False}, "align_corners"),
        ({"size": 2, "antialias": True}, "antialias"),
        ({"size": 2, "recompute_scale_factor": True}, "recompute_scale_factor"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ValueError, match=message):
        F.interpolate(gk.ones((1, 1, 3, 3)), **settings)
