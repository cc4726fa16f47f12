"""Large eager arrays take other routes through NumPy than small ones, and keep other layouts."""

import itertools

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F

SPECIAL = [0.0, -0.0, np.nan, np.inf, -np.inf, 1e-42, -3.5]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int8, np.uint64, np.bool_])
def test_where_keeps_every_bit(dtype):
    generator = np.random.default_rng(0)
    values = np.array(SPECIAL if np.issubdtype(dtype, np.floating) else [0, 1, 127]).astype(dtype)
    condition = generator.random((30, 20, 40)) < 0.5
    choices = [generator.choice(values, shape) for shape in [(30, 20, 40), (30, 1, 40), (40,)]]
    choices += [np.array(value) for value in values[:3]]
    for mask in (gk.tensor(condition), gk.tensor(condition.T.copy()).permute(2, 1, 0)):
        for chosen, otherwise in itertools.product(choices, repeat=2):
            found = gk.where(mask, gk.tensor(chosen), gk.tensor(otherwise)).numpy()
            assert found.tobytes() == np.where(condition, chosen, otherwise).tobytes()


@pytest.mark.parametrize("formula", ["abk,kc->abc", "abk,ck->cba", "abc,abd->dc", "zabk,zkc->zbca", "ik,jk->ji"])
def test_products_of_every_layout(formula):
    generator = np.random.default_rng(0)
    sizes = dict(zip("abcdijkz", range(2, 10)))
    left, right = (
        generator.normal(size=[sizes[label] for label in group]) for group in formula.split("->")[0].split(",")
    )

    def layouts(array):
        for order in itertools.permutations(range(array.ndim)):
            yield gk.tensor(array.transpose(order).copy()).permute(*np.argsort(order).tolist())

    for pair in itertools.product(layouts(left), layouts(right)):
        np.testing.assert_allclose(gk.einsum(formula, *pair), np.einsum(formula, left, right), atol=1e-12)


@pytest.mark.parametrize("shape", [(40, 2, 12, 12), (2, 40, 12, 12), (2, 3, 12, 80)])
def test_convolution_and_pooling_whichever_axis_is_longest(shape):
    torch = pytest.importorskip("torch")
    generator = np.random.default_rng(0)
    arrays = (
        generator.integers(-2, 3, shape).astype(float),
        generator.integers(-2, 3, (9, shape[1], 3, 3)).astype(float),
    )
    found = []
    for library, functions in ((gk, F), (torch, torch.nn.functional)):
        images, kernel = (library.tensor(array, requires_grad=True) for array in arrays)
        pooled = functions.max_pool2d(functions.relu(functions.conv2d(images, kernel, padding=1)), 2)
        (pooled.flatten(1) ** 2).sum().backward()
        found.append([value.detach().numpy() for value in (pooled, images.grad, kernel.grad)])
    for ours, theirs in zip(*found):
        np.testing.assert_array_equal(ours, theirs)
