"""`ravel_pytree` and `linearize`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradkiln as gk


def test_a_vector_goes_back_to_its_nesting_and_types():
    vector, unravel = gk.ravel_pytree({"b": np.array([[1.0, 2.0]]), "a": (gk.asarray(3), None)})
    assert vector.tolist() == [3, 1, 2] and vector.dtype == gk.float64
    back = unravel(2 * vector)
    assert back["a"][0].dtype == gk.int64 and back["a"] == (6, None) and back["b"].tolist() == [[2, 4]]
    with pytest.raises(ValueError, match=r"shape \(3,\)"):
        unravel(gk.ones(4))
    assert gk.ravel_pytree(())[0].shape == (0,)


def test_derivatives_pass_through_a_raveled_module():
    layer, x = gk.nn.Linear(2, 1), gk.asarray([3.0, 4.0])
    vector, unravel = gk.ravel_pytree(layer)
    expected = gk.ravel_pytree(gk.grad(lambda layer: layer(x)[0])(layer))[0]
    assert_allclose(gk.jit(gk.grad(lambda vector: unravel(vector)(x)[0]))(vector.detach()), expected)


def test_linearize_calls_the_function_once():
    calls = []

    def function(x, y):
        calls.append(None)
        return gk.sin(x) * y, "aux"

    value, push, aux = gk.linearize(function, 1.0, 2.0, has_aux=True)
    found = gk.vmap(push)(np.array([1.0, 0.0]), np.array([0.0, 1.0]))
    assert_allclose([value, *found, push(1.0, 0.0)], [2 * np.sin(1), 2 * np.cos(1), np.sin(1), 2 * np.cos(1)])
    assert aux == "aux" and len(calls) == 1


@pytest.mark.parametrize("types", [("complex64", "float32"), ("float16", "float16")])
def test_complex_and_half_size_leaves_come_back(types):
    vector, unravel = gk.ravel_pytree([gk.ones(2, dtype) for dtype in types])
    assert [(leaf.dtype, leaf.tolist()) for leaf in unravel(vector * 2)] == [(dtype, [2, 2]) for dtype in types]
