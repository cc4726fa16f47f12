"""The checks of derivatives and of numerical faults see both parts of a complex number."""

import numpy as np
import pytest

import gradkiln as gk

POINT = np.array([1 + 2j, -0.5 + 0.3j])


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_right_derivatives_pass(dtype):
    gk.check_grads(lambda z, x: (gk.exp(z) * z.conj(), abs(z) * x, 1j * x), (POINT.astype(dtype), 0.7), order=2)


@pytest.mark.parametrize("mode", ["fwd", "rev"])
@pytest.mark.parametrize(
    "wrong", [lambda z: z.real + 1j * gk.stop_gradient(z.imag), lambda z: z.real + 1j * gk.stop_gradient(z.real)]
)
def test_a_wrong_imaginary_part_fails(wrong, mode):
    with pytest.raises(AssertionError, match="finite differences give"):
        gk.check_grads(wrong, (POINT,), modes=(mode,))


def test_half_size_floats_have_no_finite_differences():
    with pytest.raises(TypeError, match="check_grads: half-size"):
        gk.check_grads(gk.sin, (np.float16([1, 2]),))


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda z: z * (z - z) / (z - z), "division by zero"),
        (lambda z: z * np.nan, "NaN among the operands"),
        (lambda z: z * 1e308j, "infinity produced"),
        (lambda z: gk.astype(z.real * 1e5, gk.float16), "infinity produced"),
    ],
)
def test_faults_are_found(function, fault):
    with gk.debug.check_numerics(), pytest.raises(FloatingPointError, match=fault):
        function(gk.asarray(POINT))
