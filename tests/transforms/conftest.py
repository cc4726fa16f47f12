import numpy as np
import pytest

import gradkiln as gk


@pytest.fixture(params=["eager", "compiled"])
def stage(request):
    """Leaves a function as it is, or compiles it."""
    return gk.jit if request.param == "compiled" else lambda function: function


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def costly_stage(request):
    """`stage` for programs that take seconds to compile."""
    return gk.jit if request.param == "compiled" else lambda function: function


@pytest.fixture(scope="session")
def differences():
    """The Jacobian of a NumPy function by differences of fourth order, with the input's axes last."""

    def jacobian(function, x, step=1e-3):
        x = np.asarray(x, np.float64)
        columns = [
            sum(weight * np.asarray(function(x + k * shift)) for k, weight in [(-2, 1), (-1, -8), (1, 8), (2, -1)])
            for shift in step * np.eye(x.size).reshape(x.size, *x.shape)
        ]
        return np.stack(columns, -1).reshape(*np.shape(columns[0]), *x.shape) / (12 * step)

    return jacobian
