"""Roots, fixed points and matrix-free linear solvers, and their derivatives."""

import math

import numpy as np
import pytest
from export_support import Loaded
from numpy.testing import assert_allclose

import gradkiln as gk


def assert_same_derivatives(function, reference, point, rtol=1e-7):
    """To second order, in every mixture of the two modes."""
    point = gk.asarray(point)
    assert_allclose(function(point), reference(point), rtol=rtol)
    first, second = gk.jacrev(reference)(point), gk.hessian(reference)(point)
    for inner in (gk.jacrev, gk.jacfwd):
        assert_allclose(inner(function)(point), first, rtol=rtol, atol=rtol)
        for outer in (gk.jacrev, gk.jacfwd):
            assert_allclose(outer(inner(function))(point), second, rtol=rtol, atol=rtol)


def circle(x, p):
    return [x[0] ** 2 + x[1] ** 2 - p[0], x[1] - p[1] * x[0]]


def on_circle(p):
    return gk.sqrt(p[0] / (1 + p[1] ** 2)) * gk.array([1, p[1]])


def helical_valley(x):
    return [10 * (x[2] - 5 * gk.atan2(x[1], x[0]) / math.pi), 10 * (gk.hypot(x[0], x[1]) - 1), x[2]]


def powell_singular(x):
    return [x[0] + 10 * x[1], 5**0.5 * (x[2] - x[3]), (x[1] - 2 * x[2]) ** 2, 10**0.5 * (x[0] - x[3]) ** 2]


def powell_badly_scaled(x):
    return [1e4 * x[0] * x[1] - 1, gk.exp(-x[0]) + gk.exp(-x[1]) - 1.0001]


class TestRoot:
    def test_derivatives(self):
        assert_same_derivatives(lambda p: gk.root(circle, [1, 1], args=(p,)).x, on_circle, np.array([4, 0.5]))

    def test_compiled_and_mapped(self):
        points = np.array([[4, 0.5], [1, 2], [900, 0.1]])
        found = gk.jit(gk.vmap(gk.jacrev(lambda p: gk.root(circle, [1, 1], p).x)))(points)
        assert_allclose(found, gk.vmap(gk.jacrev(on_circle))(points), rtol=1e-10)

    @pytest.mark.parametrize(
        ("function", "start", "expected"),
        [
            (lambda x: [10 * (x[1] - x[0] ** 2), 1 - x[0]], [-1.2, 1], [1, 1]),
            (helical_valley, [-1, 0.1, 0], [1, 0, 0]),
            (powell_singular, [3, -1, 0, 1], [0, 0, 0, 0]),
            (powell_badly_scaled, [0, 1], [1.098159329699e-5, 9.106146739867]),
            (lambda x: [x[0] + x[1] - 3, x[0] * x[1] - 2 + x[0] - 1], [0, 1], None),  # Singular at the start.
            (gk.atan, 10.0, 0),
            (gk.log, 50.0, 1),  # Newton's step leaves the domain.
            (lambda x: (x - 1) ** 2, 3.0, 1),
            (lambda x: (x + 1000) ** 2 - 1000.001**2, 0.001, 0.001),
        ],
    )
    def test_hard_starts(self, function, start, expected):
        found = gk.root(function, start)
        assert found.success and "within the tolerance" in found.message
        assert_allclose(found.fun, 0, atol=1e-9)
        if expected is not None:
            assert_allclose(found.x, expected, rtol=1e-7, atol=1e-12)

    def test_units_do_not_matter(self):
        units, heights = np.array([1e-15, 1e12]), np.array([1e20, 1e-20])
        found = gk.root(lambda x: heights * gk.array(circle(x / units, [4, 0.5])), 5 * units)
        assert_allclose(found.x / units, on_circle(gk.asarray(np.array([4, 0.5]))), rtol=1e-13)

    def test_nested_unknowns_and_float32(self):
        found = gk.root(lambda p: [p["a"] ** 2 - 2, p["b"] - p["a"]], {"a": gk.asarray(1.0), "b": gk.asarray(0.0)})
        assert found.x["b"].dtype == gk.float32 and found.fun.shape == (2,)
        assert_allclose(found.x["b"], 2**0.5, rtol=1e-6)

    @pytest.mark.slow
    def test_shooting_steps_back_from_a_solve_that_fails(self):
        def miss(y0, target):
            return gk.integrate.solve_ivp(lambda t, y: y**2, (0, 1), y0, rtol=1e-5).y[-1] - target

        value, slope = gk.jit(gk.value_and_grad(lambda target: gk.root(miss, 0.1, target).x))(9.0)
        assert_allclose([value, slope], [0.9, 0.01], rtol=1e-3)

    @pytest.mark.parametrize("function", [lambda x: x**2 + 1, gk.exp, lambda x: gk.sin(x) + 2, lambda x: 0 * x + 1])
    def test_no_root_raises_or_is_rejected(self, function):
        with pytest.raises(RuntimeError, match="root: "):
            gk.root(function, 0.7)
        with gk.rejecting_failures():
            found = gk.root(function, 0.7)
        assert not found.success and np.isnan(found.x)

    def test_bad_input(self):
        with pytest.raises(ValueError, match="1 numbers for 2 in x0"):
            gk.root(gk.sum, [1, 2])
        with pytest.raises(ValueError, match="NaN or infinity"), np.errstate(all="ignore"):
            gk.root(gk.log, -1.0)


class TestFixedPoint:
    @pytest.mark.parametrize("size", [2, 200])
    def test_derivatives(self, size):
        weights = np.linspace(1, 2, size)

        def limit(p):
            return gk.sum(gk.fixed_point(lambda x: p[0] * gk.roll(x, 1) + p[1] ** 2 * weights, 0 * weights, xtol=1e-11))

        assert_same_derivatives(limit, lambda p: p[1] ** 2 * weights.sum() / (1 - p[0]), np.array([0.3, 2]))

    def test_a_slow_contraction_is_followed_to_its_limit(self):
        limit = gk.jit(gk.vmap(lambda rate: gk.fixed_point(lambda x, r: r * x + 1, 0.0, (rate,), xtol=1e-6)))
        assert_allclose(limit(np.array([0.995, -0.9, 0])), [200, 1 / 1.9, 1], rtol=2e-6)

    def test_each_number_converges_in_its_own_unit(self):
        found = gk.fixed_point(
            lambda x: {"a": 1e20, "b": 0.9 * x["b"] + 1e-20, "c": x["c"] / 2}, dict.fromkeys("abc", 0)
        )
        assert_allclose([found[key] for key in "abc"], [1e20, 1e-19, 0], rtol=1e-7)
        assert abs(gk.fixed_point(lambda x: x / 2, 1.0)) < 1e-15

    def test_divergence_raises_or_is_rejected(self):
        with pytest.raises(RuntimeError, match=r"gk\.root"):
            gk.fixed_point(lambda x: x**2 + 1, 1.0)
        with gk.rejecting_failures():
            assert np.isnan(gk.fixed_point(lambda x: -x, 1.0, maxiter=9))


RANDOM = np.random.default_rng(0)
GENERAL, SIDE = RANDOM.normal(size=(8, 8)) + 5 * np.eye(8), RANDOM.normal(size=8)
KRYLOV = pytest.mark.parametrize(("solver", "matrix"), [("cg", GENERAL @ GENERAL.T), ("gmres", GENERAL)])


class TestKrylov:
    @KRYLOV
    def test_derivatives_with_a_guess_and_a_preconditioner(self, solver, matrix):
        inverse = np.linalg.inv(matrix + np.eye(8))

        def solution(p):
            def product(x):
                return matrix @ x + p[0] ** 2 * x

            return getattr(gk.linalg, solver)(product, SIDE + p[1] ** 2, np.ones(8), rtol=1e-12, M=inverse)[0]

        def dense(p):
            return gk.linalg.solve(matrix + p[0] ** 2 * np.eye(8), SIDE + p[1] ** 2)

        assert_same_derivatives(solution, dense, np.array([0.5, 2]))

    @KRYLOV
    @pytest.mark.slow
    def test_compiled_and_mapped_at_any_scale(self, solver, matrix):
        sides = np.array([[1e-200], [0], [1e200], [np.nan]]) * SIDE
        x, info = gk.jit(gk.vmap(lambda b: getattr(gk.linalg, solver)(matrix, b, rtol=1e-12)))(sides)
        assert_allclose(x, np.linalg.solve(matrix, sides.T).T, rtol=1e-9)
        assert not info.any()

    def test_restarts_and_the_gradient_of_a_matrix(self):
        gradient = gk.grad(lambda a: gk.sum(gk.linalg.gmres(a, SIDE, rtol=1e-12, restart=3)[0]))(GENERAL)
        assert_allclose(gradient, gk.grad(lambda a: gk.sum(gk.linalg.solve(a, SIDE)))(GENERAL), rtol=1e-8)

    def test_an_absolute_tolerance_does_not_swallow_a_small_cotangent(self):
        gradient = gk.grad(lambda b: 1e-20 * gk.sum(gk.linalg.cg(lambda x: 2 * x, b, atol=1e-8)[0]))(SIDE)
        assert_allclose(gradient, 5e-21)

    def test_nested_vectors(self):
        x, _ = gk.linalg.cg(lambda x: {"a": 2 * x["a"], "b": 4 * x["b"]}, {"a": gk.ones((2, 2)), "b": gk.ones(3)})
        assert_allclose(x["a"], np.full((2, 2), 0.5), rtol=1e-5)

    def test_inside_a_users_rule(self):
        @gk.custom_jvp
        def solved(b):
            return gk.linalg.solve(GENERAL, b)

        solved.defjvp(
            lambda primals, tangents: (solved(*primals), gk.linalg.gmres(GENERAL, tangents[0], rtol=1e-12)[0])
        )
        assert_allclose(gk.jacrev(solved)(SIDE), np.linalg.inv(GENERAL), rtol=1e-8)

    @KRYLOV
    def test_failures_and_bad_input(self, solver, matrix):
        solve, singular = getattr(gk.linalg, solver), np.diag([1.0, 0])
        with pytest.raises(RuntimeError, match=f"{solver}: the residual"):
            solve(singular, [1, 1])
        with gk.rejecting_failures():
            x, info = solve(singular, [1, 1])
        assert info > 0 and np.isnan(x).all()
        with pytest.raises(ValueError, match="square matrix"):
            solve(matrix, np.ones(3))


def test_all_of_them_export_with_their_gradients(tmp_path):
    def total(p):
        x = gk.root(circle, [1, 1], p).x + gk.fixed_point(lambda x: gk.cos(p[1] * x), 1.0)
        return gk.sum(gk.linalg.cg(lambda v: p * v, x)[0] + gk.linalg.gmres(GENERAL[:2, :2], x)[0])

    point = np.array([4, 0.5])
    gk.export_c({"slope": (gk.grad(total), point)}, path=tmp_path, name="model", target="scalar")
    found = Loaded(tmp_path).call("slope", point, shape=2, dtype=np.float64)
    assert_allclose(found, gk.grad(total)(point), rtol=1e-9)


class TestCustomSolvers:
    def test_custom_root(self):
        def cube_root(a):
            def newton(f, x):
                return gk.while_loop(lambda x: abs(f(x)) > 1e-13, lambda x: x - f(x) / (3 * x * x), x)

            return gk.custom_root(lambda x: x**3 - a, a, newton, lambda g, y: y / g(1.0))

        assert_same_derivatives(cube_root, lambda a: a ** (1 / 3), np.array(5.0))
        assert_allclose(gk.jit(gk.vmap(gk.grad(cube_root)))(np.array([1.0, 8])), [1 / 3, 1 / 12])

    def test_a_solver_in_numpy_with_a_tangent_solver_that_closes_over_the_matrix(self):
        def solution(p):
            a = GENERAL + p * np.eye(8)

            def solve(f, x):
                return np.linalg.solve(gk.jacobian(f)(x).numpy(), SIDE), "aux"

            x, aux = gk.custom_root(lambda x: a @ x - SIDE, SIDE, solve, lambda g, y: gk.linalg.solve(a, y), True)
            assert aux == "aux"
            return x

        assert_same_derivatives(solution, lambda p: gk.linalg.solve(GENERAL + p * np.eye(8), SIDE), np.array(0.5))

    def test_custom_linear_solve(self):
        def solution(p, transposes=True):
            a = np.triu(GENERAL) + p[0] ** 2 * np.eye(8)
            return gk.custom_linear_solve(
                lambda x: a @ x,
                SIDE * p[1],
                lambda _, b: gk.linalg.solve_triangular(a, b),
                (lambda _, b: gk.linalg.solve_triangular(a.T, b, lower=True)) if transposes else None,
            )

        def dense(p):
            return gk.linalg.solve(np.triu(GENERAL) + p[0] ** 2 * np.eye(8), SIDE * p[1])

        assert_same_derivatives(solution, dense, np.array([0.5, 2]))
        with pytest.raises(TypeError, match="transpose_solve"):
            gk.jacrev(solution)(np.ones(2), False)

    def test_bad_input(self):
        with pytest.raises(ValueError, match="f gave the shapes"):
            gk.custom_root(gk.sum, SIDE, lambda f, x: x, lambda g, y: y)
        with pytest.raises(TypeError, match="must return a pair"):
            gk.custom_linear_solve(lambda x: x, SIDE, lambda f, b: b, has_aux=True)


def test_a_root_is_found_from_a_stationary_point():
    assert np.isclose(abs(gk.root(lambda x: x * x - 2, 0.0).x).item(), np.sqrt(2))
    assert np.isclose(gk.root(lambda x: x**3 + 1e-3, 0.0).x.item(), -0.1)
    found = gk.root(lambda x: [x[0] ** 2 + x[1] ** 2 - 5, x[0] * x[1] - 2], [0, 0]).x
    np.testing.assert_allclose(np.sort(np.abs(found.numpy())), [1, 2])
    with pytest.raises(RuntimeError, match="no root nearby"):
        gk.root(lambda x: x * x + 1, 0.0)
