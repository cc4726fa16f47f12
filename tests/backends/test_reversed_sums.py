import itertools

import numpy as np
import pytest

import gradkiln as gk


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sums_over_short_reversed_axes(dtype):
    shapes = [(3, 2), (5, 2), (9, 4), (7, 3), (33, 2), (3, 2, 2), (9, 2, 2), (9, 4, 2)]
    arrays = [np.arange(1, 1 + np.prod(shape), dtype=dtype).reshape(shape) ** 2 for shape in shapes]

    def sums(arrays, flip):
        return [
            flip(x, axis=reversed_axis).sum(axis=summed)
            for x in arrays
            for reversed_axis, summed in itertools.product(range(1, x.ndim), [None, (0, 1)][: x.ndim - 1])
        ]

    for found, expected in zip(gk.jit(lambda arrays: sums(arrays, gk.flip))(arrays), sums(arrays, np.flip)):
        np.testing.assert_array_equal(found, expected)
