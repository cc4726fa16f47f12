"""Solvers on complex numbers and half-size floats, against closed forms and SciPy."""

import numpy as np
import pytest
import scipy.linalg

import gradkiln as gk
from gradkiln.integrate import solve_ivp

RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.normal(size=(3, 3)) + 1j * RANDOM.normal(size=(3, 3))
HERMITIAN = MATRIX @ MATRIX.conj().T + np.eye(3)
VECTOR = np.array([1 + 2j, -1j, 0.5])


@pytest.mark.parametrize("method", ["RK45", pytest.param("stiff", marks=pytest.mark.slow)])
def test_schroedingers_equation(method):
    found = solve_ivp(lambda t, y: -1j * HERMITIAN @ y, (0, 0.1), VECTOR, method, atol=[1e-9, 1e-8, 1e-9])
    assert (found.t.dtype, found.y.dtype) == (gk.float64, gk.complex128)
    np.testing.assert_allclose(found.y[:, -1], scipy.linalg.expm(-0.1j * HERMITIAN) @ VECTOR, atol=1e-5)


def test_only_the_unknowns_with_a_complex_slope_become_complex():
    def turned(t, y):
        return y["z"].real

    turned.terminal = True
    found = solve_ivp(lambda t, y: {"z": 1j * y["z"], "sum": abs(y["z"])}, (0, 3), {"z": 1, "sum": 0}, events=turned)
    assert found.y["sum"].dtype == gk.float64
    np.testing.assert_allclose([found.y["sum"][-1].item(), found.y_events[0]["z"].item()], [np.pi / 2, 1j], rtol=1e-5)


def test_the_derivative_of_a_complex_solution():
    slope = gk.grad(lambda rate: solve_ivp(lambda t, y: rate * y, (0, 0.5), 1j).y[-1], holomorphic=True)(1 + 2j)
    np.testing.assert_allclose(slope, 0.5j * np.exp(0.5 + 1j), rtol=1e-5)


@pytest.mark.parametrize(
    ("solver", "expected"),
    [
        (lambda c: gk.root(lambda z: z * z - c, 1 + 1j).x, gk.sqrt),
        (lambda c: gk.fixed_point(lambda z: z.conj() / 4 + c, 0.0), lambda c: (16 * c + 4 * c.conj()) / 15),
        (lambda c: gk.linalg.cg(HERMITIAN, c * VECTOR)[0], lambda c: c * np.linalg.solve(HERMITIAN, VECTOR)),
        (lambda c: gk.linalg.gmres(c * MATRIX, np.ones(3))[0], lambda c: np.linalg.solve(MATRIX, np.ones(3)) / c),
    ],
    ids=["root", "fixed_point", "cg", "gmres"],
)
def test_implicit_solutions_and_their_gradients(solver, expected):
    (found, pull), (wanted, reference) = (gk.vjp(function, 0.3 + 2j) for function in (solver, expected))
    np.testing.assert_allclose(found, wanted, rtol=1e-6)
    weights = gk.full_like(wanted, 1 - 3j)
    np.testing.assert_allclose(pull(weights)[0], reference(weights)[0], rtol=1e-6)


def test_gmres_does_not_stall_on_an_imaginary_spectrum():
    np.testing.assert_allclose(gk.linalg.gmres(lambda x: 2j * x, VECTOR, restart=1)[0], VECTOR / 2j)


def test_both_parts_of_a_residual_are_fitted():
    found = gk.least_squares(lambda p: p[0] * (1 + 2j) - (3 + 1j), [0.0], jit=False)
    np.testing.assert_allclose([found.x.item(), *found.fun], [1, -2, 1])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_size_starts_are_read_as_float32(dtype):
    start = gk.tensor([1.0], dtype=dtype)
    found = [solve_ivp(lambda t, y: -y, (0, 1), start).y[:, -1], gk.root(lambda x: gk.log(x) + 1, start).x]
    assert all(own.dtype == gk.float32 and np.isclose(own.item(), np.exp(-1)) for own in found)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: solve_ivp(lambda t, y: y, (0, 1j), 1.0), "solve_ivp: t_span is complex128"),
        (lambda: solve_ivp(lambda t, y: y, (0, 1), 1j, events=lambda t, y: y), "solve_ivp: an event's result"),
        (lambda: gk.linalg.cg(np.eye(3), np.ones(3), VECTOR), "cg: x0 is complex, but b is real"),
        (lambda: gk.linalg.gmres(np.eye(3), np.ones(3), M=MATRIX), "gmres: M gives a wider type"),
        (lambda: gk.minimize(abs, 1j), "minimize: x0 is complex"),
        (lambda: gk.minimize(lambda x: 1j * x, 1.0), "minimize: the function's result is complex128"),
    ],
)
def test_what_must_be_real_raises(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_a_custom_root_from_a_python_number():
    def root_of(c):
        return gk.custom_root(lambda z: z * z - c, 1j, lambda f, z: z + 1, lambda g, y: y / g(1 + 0j))

    np.testing.assert_allclose(gk.grad(root_of, holomorphic=True)(2j), 0.5 / (1 + 1j))


@pytest.mark.slow
def test_the_derivative_of_a_solution_by_a_half_size_weight():
    def end(rate):
        return solve_ivp(lambda t, y: gk.where(y > 0, rate * y, 0), (0, 1), np.float32(1), rtol=1e-5).y[-1]

    np.testing.assert_allclose(gk.grad(end)(gk.tensor(0.5, "float16")).item(), np.exp(0.5), rtol=1e-3)


def slope_of_integral(function, start, direction):
    def integral(start):
        return solve_ivp(lambda t, y: function(start + direction * t), (0, 2), 0j).y[-1]

    return gk.grad(integral, holomorphic=True)(start)


@pytest.mark.parametrize(
    ("function", "start", "direction"),
    [
        (gk.sqrt, -3 - 0.7j, 1j),
        *[
            pytest.param(function, -3 - 0.7j, 1j, marks=pytest.mark.slow)
            for function in (gk.log, gk.log1p, gk.log2, gk.log10, gk.rsqrt, gk.asin, gk.acos, gk.acosh, gk.atanh)
        ],
        pytest.param(lambda z: z**0.3, -3 - 0.7j, 1j, marks=pytest.mark.slow),
        *[pytest.param(function, 3j - 0.7, 1, marks=pytest.mark.slow) for function in (gk.atan, gk.asinh)],
    ],
)
def test_a_derivative_across_a_branch_cut_raises(function, start, direction):
    with pytest.raises(RuntimeError, match="the function jumps"):
        slope_of_integral(function, start, direction)


def test_the_rest_of_that_axis_can_be_crossed():
    np.testing.assert_allclose(slope_of_integral(gk.log, 3 - 0.7j, 1j), np.log((3 + 1.3j) / (3 - 0.7j)) / 1j, rtol=1e-5)
