"""What the manual promises of every function, checked once for each way of running it."""

import traceback

import numpy as np
import pytest

import gradkiln as gk

TYPES = ["bool", "float32", "float64", *[f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]]


def test_every_type_and_extreme_ranks_compile():
    arrays = [np.arange(4).astype(name) for name in TYPES]
    arrays += [np.arange(2.0**15).reshape((2,) * 15), np.array(3.0), np.zeros((2, 0))]

    def compute(x):
        return (x * x + x).T

    for found, array in zip(gk.jit(lambda arrays: list(map(compute, arrays)))(arrays), arrays):
        np.testing.assert_array_equal(found.numpy(), compute(array), strict=True)


@pytest.mark.parametrize(
    "run",
    [lambda function: function, gk.jit, gk.vmap, gk.grad, lambda function: gk.jit(gk.grad(gk.checkpoint(function)))],
)
def test_an_error_is_raised_at_the_users_line(run):
    def mistaken(x):
        y = x + 1
        return y + gk.ones(5)

    with pytest.raises(ValueError, match=r"add: shapes .* and \(5,\) .* must be equal or 1") as caught:
        run(mistaken)(gk.ones((2, 3)))
    lines = [frame.line for frame in traceback.extract_tb(caught.tb) if frame.filename == __file__]
    assert lines[-1] == "return y + gk.ones(5)"
