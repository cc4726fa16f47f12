"""3×3 convolutions from fewer products."""

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln.compiler.ir.statements import Product, walk

torch = pytest.importorskip("torch")


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


@pytest.fixture
def always(tune):
    tune(winograd_costs=(0, 0))


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 8, 6, 8), {"padding": 1}),
        ((1, 9, 7, 5), {"padding": 1}),
        ((3, 8, 9, 8), {}),
        ((2, 8, 5, 6), {"padding": (2, 0)}),
        ((8, 6, 6), {"padding": 1}),
        ((2, 8, 8, 8), {"padding": 1, "stride": 2}),
        ((2, 8, 8, 8), {"padding": 2, "dilation": 2}),
    ],
)
def test_values_and_gradients_are_pytorchs(shape, options):
    arrays = normal(*shape), normal(10, shape[-3], 3, 3)
    theirs = [torch.tensor(own, dtype=torch.float64, requires_grad=True) for own in arrays]
    y = torch.nn.functional.conv2d(*theirs, **options)
    expected = [y.detach(), *torch.autograd.grad((y**2).sum() / 2, theirs)]

    def both(x, kernel):
        y, pull_back = gk.vjp(lambda x, kernel: F.conv2d(x, kernel, **options), x, kernel)
        return y, *pull_back(y)

    for found, wanted in zip(gk.jit(both)(*map(gk.asarray, arrays)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-6 * wanted.abs().max().item())


@pytest.mark.usefixtures("always")
def test_a_nan_reaches_only_the_windows_that_hold_it():
    convolve, kernel = gk.jit(F.conv2d), gk.asarray(normal(8, 8, 3, 3))
    for row, column in np.ndindex(6, 7):
        x = normal(1, 8, 6, 7)
        x[0, 3, row, column] = np.nan
        windows = np.lib.stride_tricks.sliding_window_view(np.isnan(x[0, 3]), (3, 3))
        assert (np.isnan(convolve(gk.asarray(x), kernel).numpy()) == windows.any(axis=(2, 3))).all()


@pytest.mark.usefixtures("always", "poisoned")
def test_sizes_that_vary():
    kernel = gk.asarray(normal(8, 8, 3, 3))
    gradient = gk.grad(lambda x: (F.conv2d(x, kernel, padding=1) ** 2).sum())
    compiled = gk.jit(gradient, dynamic_axes={"x": {0: "batch", 3: "width"}}, max_sizes={"batch": 4, "width": 12})
    for batch, width in ((4, 12), (2, 7), (3, 4)):
        x = gk.asarray(normal(batch, 8, 6, width))
        np.testing.assert_allclose(compiled(x), gradient(x), rtol=0, atol=2e-3)


@pytest.mark.parametrize(
    ("channels", "dtype", "is_used"), [(64, "float32", True), (8, "float32", False), (64, "float64", False)]
)
def test_it_is_for_wide_layers_in_float32(channels, dtype, is_used, threads):
    threads(1)
    convolve = gk.jit(F.conv2d)
    convolve(gk.ones((1, channels, 34, 34), dtype), gk.ones((channels, channels, 3, 3), dtype))
    lengths = {own.length for own in walk(convolve.program().statements) if isinstance(own, Product)}
    assert lengths == ({9, channels} if is_used else {9 * channels})
