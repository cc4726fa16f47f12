"""Robust losses, constraints, callbacks, and solves that fail inside a fit."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradkiln as gk

optimize = pytest.importorskip("scipy.optimize")

TIMES = np.linspace(0, 4, 60)
NOISE = np.random.default_rng(0).normal(0, 0.02, 60)
READINGS = 2.5 * np.exp(-1.3 * TIMES) + NOISE + np.where(np.arange(60) % 15 == 7, 2, 0)


def residuals(p, xp=gk, unit=1):
    return (p[0] * xp.exp(-p[1] * TIMES) - READINGS) * unit


class TestLoss:
    @pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
    def test_it_finds_scipys_optimum_in_any_unit(self, loss):
        tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}
        expected = optimize.least_squares(residuals, [2, 1], args=(np,), loss=loss, f_scale=0.05, **tight)
        for unit in (1, 1e-12):
            fit = gk.least_squares(residuals, [2, 1], (gk, unit), loss=loss, f_scale=0.05 * unit, jit=False)
            assert fit.success
            assert_allclose([*fit.x, fit.cost / unit**2], [*expected.x, expected.cost], rtol=1e-6)
            assert_allclose(fit.fun / unit, expected.fun, atol=1e-6)

    def test_standard_errors_ignore_the_outliers(self):
        clean = gk.least_squares(lambda p: p[0] * gk.exp(-p[1] * TIMES) - 2.5 * np.exp(-1.3 * TIMES) - NOISE, [2, 1])
        robust = gk.least_squares(residuals, [2, 1], loss="cauchy", f_scale=0.05)
        assert_allclose(robust.standard_errors, clean.standard_errors, rtol=0.2)

    def test_with_known_noise_the_errors_show_the_loss_of_efficiency(self):
        """Huber's constant 1.345 is the one that is 95% efficient."""
        fit = gk.least_squares(lambda p: p - NOISE / 0.02, 0.0, loss="huber", f_scale=1.345, absolute_sigma=True)
        assert_allclose(fit.standard_errors**2, 1 / 60 / 0.95, rtol=1e-3)

    def test_bad_input(self):
        with pytest.raises(ValueError, match="unknown loss"):
            gk.least_squares(residuals, [2, 1], loss="l1")
        with pytest.raises(ValueError, match="f_scale=0"):
            gk.least_squares(residuals, [2, 1], loss="huber", f_scale=0)


def equal(function):
    return {"type": "eq", "fun": function}


def positive(function):
    return {"type": "ineq", "fun": function}


def hock_schittkowski_71(x):
    return x[0] * x[3] * gk.sum(x[:3]) + x[2]


def on_circle(x):
    return x @ x - 1


CONSTRAINED = {
    "from the worst point": (lambda x: x[0], [1, 0], [equal(on_circle)], None, [-1, 0]),
    "from zero": (lambda x: x @ x, [0, 0], [positive(lambda x: x[0] + 2 * x[1] - 5)], None, [1, 2]),
    "inactive": (lambda x: gk.sum((x - 0.25) ** 2), [2, 2], [positive(lambda x: -on_circle(x))], None, [0.25, 0.25]),
    "barely inactive": (lambda x: gk.sum(gk.cosh(x - 1)), [3, 2], [positive(lambda x: x - 0.9999)], None, [1, 1]),
    "from afar": (lambda x: x @ x, [1e6, -1e7], [equal(lambda x: x[0] * x[1] + 4)], None, [2, -2]),
    "at zero": (lambda x: x @ x, [1, 2], [equal(lambda x: x[0] - gk.sin(x[1]))], None, [0, 0]),
    "linear": (
        lambda x: -x[0] - 2 * x[1],
        [0, 0],
        [positive(lambda x: [4 - x[0] - x[1], 3 - x[1]])],
        (0, None),
        [1, 3],
    ),
    "entropy": (lambda x: x @ gk.log(x), [0.9, 0.05, 0.05], [equal(lambda x: gk.sum(x) - 1)], None, [1 / 3] * 3),
    "twice the same": (lambda x: x @ x, [3, 1], [positive(lambda x: x[0] - 1)] * 2, None, [1, 0]),
    "Hock and Schittkowski's 71": (
        hock_schittkowski_71,
        [1, 5, 5, 1],
        [positive(lambda x: gk.prod(x) - 25), equal(lambda x: x @ x - 40)],
        (1, 5),
        [1, 4.74299963, 3.82114998, 1.37940829],
    ),
}


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


class TestConstraints:
    @pytest.mark.parametrize("name", CONSTRAINED)
    @pytest.mark.parametrize(
        ("unit", "height"),
        [(1e-9, 1e12), slow(1, 1), slow(1e7, 1e-15)],
    )
    def test_the_optimum_is_found_in_any_units(self, name, unit, height):
        function, start, constraints, bounds, expected = CONSTRAINED[name]
        units = unit * 100.0 ** np.arange(len(start))
        scaled = [{**own, "fun": lambda x, g=own["fun"]: gk.array(g(x / units)) / height} for own in constraints]
        bounds = bounds and tuple(None if side is None else side * units for side in bounds)
        found = gk.minimize(
            lambda x: function(x / units) * height, start * units, bounds=bounds, constraints=scaled, jit=False
        )
        assert found.success, found.message
        assert_allclose(found.x / units, expected, atol=1e-7)

    @pytest.mark.parametrize("method", ["SLSQP", "trust-constr"])
    def test_scipys_classes_on_nested_parameters(self, method):
        constraints = [
            optimize.NonlinearConstraint(lambda p: p["a"] ** 2 + p["b"] ** 2, 0.5, 1),
            optimize.LinearConstraint([[1, 0]], -np.inf, 0.6),
        ]
        found = gk.maximize(lambda p: p["a"] + p["b"], {"a": 0.1, "b": 0.2}, method=method, constraints=constraints)
        assert found.success
        assert_allclose([found.x["a"], found.x["b"], found.fun], [0.6, 0.8, 1.4], rtol=1e-9)

    def test_float32_and_a_fixed_number(self):
        bounds = [(None, None), (None, None), (0.5, 0.5)]
        found = gk.minimize(gk.sum, gk.asarray([1, 0.2, 0.5]), bounds=bounds, constraints=equal(on_circle))
        assert found.success and found.x.dtype == gk.float32
        assert_allclose(found.x, [-(0.375**0.5), -(0.375**0.5), 0.5], rtol=1e-5)

    @pytest.mark.parametrize(
        ("function", "constraints", "options", "text"),
        [
            slow(gk.sum, [equal(on_circle), positive(lambda x: x[0] - 2)], {}, "does not meet"),
            (gk.sum, [equal(lambda x: gk.sum(x) - 1)], {}, "flat"),
            (gk.sum, [equal(lambda x: x[0] - x[1])], {}, ""),
            (gk.sum, [equal(on_circle)], {"steps": 1}, "maximum number"),
        ],
    )
    def test_failures_are_reported(self, function, constraints, options, text):
        found = gk.minimize(function, [1, 0.5], constraints=constraints, jit=False, **options)
        assert not found.success and text in found.message

    def test_bad_input(self):
        with pytest.raises(ValueError, match="takes no constraints"):
            gk.minimize(gk.sum, [1, 2], method="bfgs", constraints=equal(on_circle))
        with pytest.raises(TypeError, match="'ineq'"):
            gk.minimize(gk.sum, [1, 2], constraints=on_circle)
        with pytest.raises(ValueError, match="jac"):
            gk.minimize(gk.sum, [1, 2], constraints={**equal(on_circle), "jac": abs})


class TestCallback:
    @pytest.mark.parametrize(
        "options",
        [{}, {"method": "trust-constr"}, {"method": "gd", "lr": 0.1, "steps": 200}, {"constraints": equal(on_circle)}],
    )
    def test_it_sees_each_step_and_may_stop(self, options):
        def function(x):
            return -gk.sum(gk.cosh(x - np.array([1, 2])))

        def stop(intermediate_result):
            assert_allclose(intermediate_result.fun, function(intermediate_result.x))
            if intermediate_result.nit == 2:
                raise StopIteration

        seen, options = [], {**options, "jit": False}
        found, unseen = (gk.maximize(function, [0.5, 0], callback=own, **options) for own in (seen.append, None))
        assert found.success and len(seen) == found.nit == unseen.nit
        assert_allclose([seen[-1], unseen.x], [found.x, found.x])
        stopped = gk.maximize(function, [0.5, 0], callback=stop, **options)
        assert not stopped.success and stopped.nit == 2 and "callback" in stopped.message
        assert_allclose([*stopped.x, stopped.fun], [*seen[1], function(seen[1])])


def growth(rate):
    """It blows up before the last time if the rate exceeds 1."""
    solution = gk.integrate.solve_ivp(lambda t, y: rate * y**2, (0, 1), 1.0, t_eval=np.linspace(0.2, 1, 5))
    return solution.y - 1 / (1 - 0.95 * np.linspace(0.2, 1, 5)) + NOISE[:5]


@pytest.mark.parametrize(
    "fit",
    [lambda start: gk.least_squares(growth, start), lambda start: gk.minimize(lambda p: gk.sum(growth(p) ** 2), start)],
)
@pytest.mark.slow
def test_a_solve_that_fails_is_a_rejected_step_but_raises_at_the_start(fit):
    found = fit(0.6)
    assert found.success
    assert_allclose(found.x, 0.95, rtol=1e-3)
    with pytest.raises(RuntimeError, match="blow up"):
        fit(2.0)


def test_bounds_in_scipys_forms():
    optimize = pytest.importorskip("scipy.optimize")
    for bounds in (optimize.Bounds(0, 1), optimize.Bounds([0, 0, 0], [1, 9, 1]), ((0, 1), (None, None), (None, 1))):
        found = gk.least_squares(lambda x: x - np.array([-1, 0.5, 2]), np.full(3, 0.2), bounds=bounds, jit=False)
        np.testing.assert_allclose(found.x, [0, 0.5, 1], atol=1e-7)
    with pytest.raises(ValueError, match="x0 holds 3 numbers"):
        gk.minimize(gk.sum, np.zeros(3), bounds=optimize.Bounds([0, 0], [1, 1]))
