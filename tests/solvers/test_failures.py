"""The mode in which a failed solve gives NaN."""

import numpy as np
import pytest

import gradkiln as gk
from gradkiln.solvers.failures import guarded, is_rejecting, rejecting_failures


def doubled(x):
    return guarded(2 * x, {"it is negative": x < 0}, is_rejecting())


def test_a_compiled_function_keeps_the_two_modes_apart():
    compiled, bad = gk.jit(doubled), gk.asarray(-1.0)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="it is negative"):
            compiled(bad)
        with rejecting_failures():
            assert np.isnan(compiled(bad).item())
            assert np.isnan(gk.grad(doubled)(bad).item())
            assert compiled(-bad).item() == 2
    assert not is_rejecting()


def test_check_numerics_still_sees_operations():
    with gk.debug.check_numerics(), rejecting_failures(), pytest.raises(FloatingPointError, match="log"):
        gk.log(gk.asarray(-1.0))
