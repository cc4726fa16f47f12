"""Hand-written C on values where it could differ from NumPy: ties, NaN, cancellation and far angles."""

import numpy as np
import pytest

import gradkiln as gk
import gradkiln.nn.functional as F


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(dtype)


def test_float64_sines_of_near_and_far_angles():
    x = np.concatenate([10 * normal(50, dtype=np.float64), [-0.0, 1e6, -1000000.1, 1e22, -1e300, np.inf, np.nan]])
    with np.errstate(invalid="ignore"):
        expected = np.array([np.sin(x), np.cos(x), np.tan(x)])
    found = gk.jit(lambda x: gk.stack([gk.sin(x), gk.cos(x), gk.tan(x)]))(x).numpy()
    np.testing.assert_allclose(found[:2], expected[:2], rtol=5e-16)
    np.testing.assert_allclose(found[2], expected[2], rtol=1e-15)
    assert np.signbit(found[0, 50])


def test_a_running_sum_keeps_what_follows_a_cancellation():
    rows = np.zeros((4, 200), np.float32)
    rows[0, :11], rows[1, :5], rows[2, 60:63] = [1e8, -1e8, *[1] * 9], [-3e38, 3e38, 3e38, -3e38, 1], [1, np.inf, 1]
    rows[3] = 0.1
    np.testing.assert_array_equal(gk.jit(gk.cumsum)(rows, 1), np.cumsum(rows, 1, np.float64).astype(np.float32))


@pytest.mark.parametrize("width", [2, 3, 9, 10])
def test_the_first_of_a_few_equal_extremes_is_found_and_gets_the_gradient(width):
    choices = np.array([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], np.float32)
    x = np.random.default_rng(width).choice(choices, (300, 1, width))

    @gk.jit
    def function(x):
        gradient = gk.grad(lambda x: gk.sum(F.max_pool1d(x, width)))(x)
        return gk.argmax(x, axis=2), gk.argmin(x, axis=2), gk.argmax(x > 0, axis=2), gradient

    expected = x.argmax(2), x.argmin(2), (x > 0).argmax(2), np.eye(width)[x.argmax(2)]
    for found, wanted in zip(function(x), expected):
        np.testing.assert_array_equal(found.numpy(), wanted)


@pytest.mark.parametrize("length", [2, 16, 37, 1000])
def test_a_sort_is_stable_and_puts_nan_last(length):
    choices = np.array([-np.inf, -1, -0.0, 0, 1, 2, np.inf, np.nan], np.float32)
    x = np.random.default_rng(length).choice(choices, (50, length))
    for found, keys in zip(gk.jit(lambda x: (gk.argsort(x), gk.argsort(gk.astype(x > 0, gk.int32))))(x), (x, x > 0)):
        np.testing.assert_array_equal(found, np.argsort(keys, kind="stable"))


@pytest.mark.parametrize("width", [5, 7, 9])
def test_the_extremes_of_short_rows_keep_nan_and_infinity(width):
    choices = np.array([-np.inf, -1, 0, 1, 2, 3, 4, np.inf, np.nan], np.float32)
    x = np.random.default_rng(width).choice(choices, (300, width))
    x[0], x[1] = -np.inf, np.inf
    largest, smallest = gk.jit(lambda x: (gk.max(x, axis=1), gk.min(x, axis=1)))(x)
    np.testing.assert_array_equal(largest, x.max(1))
    np.testing.assert_array_equal(smallest, x.min(1))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "uint64"])
def test_long_rows_of_integers_sort_stably(dtype):
    limits, generator = np.iinfo(dtype), np.random.default_rng(0)
    rows = generator.integers(limits.min, limits.max, (4, 300), dtype, endpoint=True)
    rows[0, :2], rows[1], rows[2] = (limits.max, limits.min), 7, rows[2, generator.integers(9, size=300)]
    np.testing.assert_array_equal(gk.jit(gk.argsort)(gk.asarray(rows)), np.argsort(rows, kind="stable"))
