"""A derivative of `solve_ivp` across a jump of the function is right, or raises."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradkiln as gk
from gradkiln.integrate import solve_ivp

both_methods = pytest.mark.parametrize("method", ["RK45", "stiff"])


def pulse(t, end):
    return gk.where(t < end, gk.ones_like(t), 0)


def with_rule(function):
    ruled = gk.custom_jvp(function)
    ruled.defjvp(lambda primals, tangents: (ruled(*primals), 0 * tangents[0]))
    return ruled


def by_callback(t, end):
    return gk.pure_callback(lambda t, end: np.float64(t < end), t, t, end)


def wrapped(t, period):
    return gk.while_loop(lambda left: left >= period, lambda left: left - period, t, max_steps=4)


def on_a_branch(t, end):
    return gk.root(lambda x: x * x - 1 + 0 * t, t - end).x


# Each is a function of the time, and of the time at which it jumps.
JUMPS = {
    "where": pulse,
    "remainder": lambda t, end: t % end,
    "copysign": lambda t, end: gk.copysign(gk.ones_like(t), t - end),
    "atan2": lambda t, end: gk.atan2(t - end, -gk.ones_like(t)),
    "argmax": lambda t, end: gk.argmax(gk.stack([t, end])),
    "equal": lambda t, end: gk.maximum(t, end) == t,
    "branch": lambda t, end: gk.cond(t >= 0, lambda: pulse(t, end), lambda: t),
    "scan": lambda t, end: gk.scan(lambda total, k: (total + pulse(t, k * end), None), 0 * t, np.array([1.0, 0]))[0],
    "carry": lambda t, end: gk.fori_loop(0, 2, lambda _, own: (pulse(t, own[1]), end), (0 * t, 0 * t))[0],
    "while": wrapped,
    "checkpoint": gk.checkpoint(pulse),
    "rule": with_rule(pulse),
    "callback": with_rule(by_callback),
    "user's": gk.define_elementwise("pulse", np.less, "{0} < {1}", [lambda t, end: 0 * t] * 2),
    "root": on_a_branch,
    "small": lambda t, end: gk.sin(5 * t) + 1e-3 * pulse(t, end),
    "beside a fixed one": lambda t, end: pulse(t, end) + 3 * pulse(t, 2.0),
}


def driven(name, dose, end):
    return solve_ivp(lambda t, y: dose * JUMPS[name](t, end) - y, (0, 3), 0.0).y[-1]


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "root")) for name in JUMPS])
def test_a_jump_is_found_wherever_it_comes_from(name):
    with pytest.raises(RuntimeError, match="start a second solve"):
        gk.jvp(lambda end: driven(name, 1.0, end), (2.0,), (1.0,))


@pytest.mark.parametrize("name", ["remainder", "branch", "scan", "while", "rule"])
def test_the_same_jump_at_a_fixed_time_has_a_derivative(name):
    value, slope = gk.jvp(lambda dose: driven(name, dose, gk.asarray(np.array(2.0))), (1.0,), (1.0,))
    assert_allclose(slope, value, rtol=1e-9)


def test_a_fixed_jump_may_change_a_comparison_with_the_solution():
    def final(rate):
        def field(t, y):
            gap = 4 * pulse(t, 1.0) - 2 - y
            return rate * gk.where(gap > 0, gap, 0)

        return solve_ivp(field, (0, 3), 0.0).y[-1]

    assert_allclose(gk.grad(final)(0.5), 2 * math.exp(-0.5), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_infinite_slope_is_no_jump(dtype):
    def final(size):
        def field(t, y):
            return [1, size * gk.sqrt(gk.where(y[0] > 101, y[0] - 101, 1e-30))]

        return solve_ivp(field, (0, 2), np.array([100, 0], dtype), rtol=1e-5, atol=1e-6).y[1, -1]

    value, slope = gk.value_and_grad(final)(np.array(1, dtype))
    assert_allclose(slope, value, rtol=1e-4)


def test_the_iterations_of_a_solver_in_the_function_are_no_jumps():
    matrix = np.diag(np.linspace(1, 2, 12))

    def final(rate):
        return gk.sum(solve_ivp(lambda t, y: -rate * gk.linalg.cg(matrix, y)[0], (0, 9), np.ones(12)).y[:, -1])

    rates = 9 / np.diagonal(matrix)
    assert_allclose(gk.jvp(final, (1.0,), (1.0,))[1], -np.sum(rates * np.exp(-rates)), rtol=1e-3)


def test_a_jump_at_an_event_is_refused():
    def half(t, y):
        return y - 0.5

    def time(rate):
        return solve_ivp(lambda t, y: gk.where(y > 0.5, -rate * y, -10 * y), (0, 9), 1.0, events=half).t_events[0][0]

    half.terminal = True
    with pytest.raises(RuntimeError, match="its own side's formula"):
        gk.grad(time)(2.0)


@both_methods
def test_a_jump_that_moves_is_refused(method):
    def infused(duration):
        return solve_ivp(lambda t, y: gk.where(t < duration, 1, 0) - y, (0, 3), 0.0, method).y[-1]

    def switched(rate):
        return solve_ivp(lambda t, y: gk.where(y > 0.5, -rate * y, -y), (0, 3), 1.0, method).y[-1]

    assert_allclose(infused(1.0), math.exp(-2) - math.exp(-3), rtol=1e-4)
    for function in (gk.grad(infused), gk.jacfwd(infused), gk.grad(switched)):
        with pytest.raises(RuntimeError, match="start a second solve"):
            function(2.0)


@pytest.mark.slow
def test_a_jump_is_refused_compiled_mapped_and_in_a_second_derivative():
    def infused(dose, duration):
        return solve_ivp(lambda t, y: dose * JUMPS["scan"](t, duration) - y, (0, 3), 0.0).y[-1]

    assert_allclose(gk.grad(infused)(1.0, np.array(1.0)), math.exp(-2) - math.exp(-3), rtol=1e-4)
    with pytest.raises(RuntimeError, match="jumps"):
        gk.grad(gk.grad(infused), 1)(1.0, 2.0)
    with pytest.raises(RuntimeError, match="jumps"):
        gk.jit(gk.vmap(gk.grad(infused, 1)))(np.ones(2), np.array([5, 2.0]))


@both_methods
@pytest.mark.slow
def test_kinks_and_jumps_at_fixed_times_have_derivatives(method):
    def final(inputs):
        def field(t, y):
            ramp, settling = gk.where(t > inputs[0], t - inputs[0], 0), gk.where(y[2] > 1, 50, 70) * (1 - y[2])
            return [ramp, gk.where(t < 1, inputs[1], 0), settling]

        return gk.sum(solve_ivp(field, (0, 3), [0, 0, 1 + 1e-15], method, rtol=1e-8).y[:, -1])

    assert_allclose(gk.grad(final)(np.array([0.5, 2])), [-2.5, 1], rtol=1e-4)
