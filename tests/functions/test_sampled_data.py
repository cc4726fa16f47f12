"""Fits, counts and windows at what the records of `operations/` leave out."""

import numpy as np
import pytest

import gradkiln as gk

SECONDS = 1_700_000_000 + np.array([0, 7, 9, 20, 31, 44])


@pytest.mark.parametrize("cov", [True, "unscaled"])
@pytest.mark.parametrize("shape", [(7,), (7, 2)])
def test_the_covariance_of_a_fit(cov, shape):
    random = np.random.default_rng(0)
    x, y, w = np.linspace(1, 9, 7), random.normal(size=shape), random.uniform(1, 2, 7)
    for found, expected in zip(gk.polyfit(x, y, 2, w=w, cov=cov), np.polyfit(x, y, 2, w=w, cov=cov), strict=True):
        np.testing.assert_allclose(found, expected, 1e-10, strict=True)


def test_large_integers_keep_their_digits():
    assert gk.histogram(SECONDS, 4)[0].tolist() == np.histogram(SECONDS, 4)[0].tolist()
    np.testing.assert_allclose(gk.polyfit(SECONDS, 3 * (SECONDS - SECONDS[0]), 1)[0], 3, 1e-6)


def test_a_window_of_an_unsigned_length():
    np.testing.assert_allclose(gk.hanning(np.uint8(5)), np.hanning(5), atol=1e-7)
