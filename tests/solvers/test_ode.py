"""`solve_ivp` against closed forms, SciPy and finite differences."""

import math

import numpy as np
import pytest
from export_support import Loaded
from numpy.testing import assert_allclose

import gradkiln as gk
from gradkiln.integrate import solve_ivp

scipy_integrate = pytest.importorskip("scipy.integrate")

both_methods = pytest.mark.parametrize("method", ["RK45", "stiff"])
TIGHT = {"rtol": 1e-10, "atol": 1e-12}


def robertson(t, y, k):
    slow, medium, fast = k[0] * y[0], k[2] * y[1] * y[2], k[1] * y[1] ** 2
    return [medium - slow, slow - medium - fast, fast]


def hires(t, y, k):
    bound = k[0] * y[5] * y[7]
    return [
        -k[1] * y[0] + 0.43 * y[1] + 8.32 * y[2] + 0.0007,
        k[1] * y[0] - 8.75 * y[1],
        -10.03 * y[2] + 0.43 * y[3] + 0.035 * y[4],
        8.32 * y[1] + 1.71 * y[2] - 1.12 * y[3],
        -1.745 * y[4] + 0.43 * y[5] + 0.43 * y[6],
        -bound + 0.69 * y[3] + 1.71 * y[4] - 0.43 * y[5] + 0.69 * y[6],
        bound - 1.81 * y[6],
        1.81 * y[6] - bound,
    ]


def van_der_pol(t, y, mu):
    return [y[1], mu[0] * (1 - y[0] ** 2) * y[1] - y[0]]


def arenstorf(t, y, mass):
    moon, earth = mass[0], 1 - mass[0]
    near, far = ((y[0] + moon) ** 2 + y[1] ** 2) ** 1.5, ((y[0] - earth) ** 2 + y[1] ** 2) ** 1.5
    return [
        y[2],
        y[3],
        y[0] + 2 * y[3] - earth * (y[0] + moon) / near - moon * (y[0] - earth) / far,
        y[1] - 2 * y[2] - earth * y[1] / near - moon * y[1] / far,
    ]


RATES = [0.04, 3e7, 1e4]
ORBIT = [0.994, 0, 0, -2.00158510637908252240537862224]
PROBLEMS = [
    pytest.param(robertson, [1, 0, 0], RATES, [0.4, 40, 1e5], "stiff", 1e-5, id="robertson"),
    pytest.param(hires, [1, 0, 0, 0, 0, 0, 0, 0.0057], [280, 1.71], [5, 321.8122], "stiff", 1e-5, id="hires"),
    pytest.param(van_der_pol, [2, 0], [1000], [500, 1000, 2000], "stiff", 1e-5, id="van der pol"),
    pytest.param(arenstorf, ORBIT, [0.012277471], [5, 12, 17.06521656015796], "RK45", 1e-8, id="arenstorf"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("field", "y0", "parameters", "times", "method", "step"), PROBLEMS)
def test_classic_problems_agree_with_scipy_and_finite_differences(field, y0, parameters, times, method, step):
    span, parameters, tolerances = (0, times[-1]), np.array(parameters, float), {"rtol": 1e-13, "atol": 1e-16}
    peer = "LSODA" if method == "stiff" else "DOP853"
    expected = scipy_integrate.solve_ivp(field, span, y0, peer, times, args=(parameters,), **tolerances).y
    weights = 1 / abs(expected).max(axis=1, keepdims=True)

    def loss(parameters):
        y = solve_ivp(field, span, y0, method, times, args=(parameters,), max_steps=10**5, **tolerances).y
        return gk.sum(weights * y), y

    compiled = gk.jit(gk.value_and_grad(loss, has_aux=True))
    (_, y), gradient = compiled(parameters)
    assert_allclose(weights * y.numpy(), weights * expected, atol=1e-7)
    changes = np.diag(step * parameters)
    differences = [(compiled(parameters + own)[0][0] - compiled(parameters - own)[0][0]).item() for own in changes]
    assert_allclose(gradient.numpy() * parameters, np.array(differences) / (2 * step), rtol=1e-4)


def test_robertson_and_its_gradient_run_as_exported_c(tmp_path):
    def product(rates):
        return solve_ivp(robertson, (0, 40), [1, 0, 0], "stiff", args=(rates,), max_steps=500).y[2, -1]

    gk.export_c(
        {"kinetics": (gk.value_and_grad(product), np.array(RATES))}, path=tmp_path, name="model", target="scalar"
    )
    library, rates = Loaded(tmp_path), 1.1 * np.array(RATES)
    value, gradient = np.empty(()), np.empty(3)
    library.call("kinetics", rates, value, gradient)
    expected = gk.value_and_grad(product)(rates)
    assert_allclose([value, *gradient], [expected[0], *expected[1]], rtol=1e-8)
    assert "step size" in library.message(library.status("kinetics", rates * [1, -1, 1], value, gradient))


@both_methods
def test_the_error_follows_the_tolerance_between_the_steps_too(method):
    times = np.linspace(0, 5, 200)
    steps = []
    for tolerance in (1e-5, 1e-10):
        found = solve_ivp(lambda t, y: gk.cos(t) * y**2, (0, 5), 0.4, method, times, rtol=tolerance, atol=tolerance)
        assert_allclose(found.y, 1 / (2.5 - np.sin(times)), atol=100 * tolerance)
        steps.append(found.nsteps.item())
    assert steps[1] < 12 * steps[0]  # Order 5 needs ten times as many.
    assert found.success and found.message == "the solver reached the last time"


def test_a_very_stiff_component_is_right_between_the_steps():
    times = np.linspace(0, 10, 31)
    found = solve_ivp(lambda t, y: -1e9 * (y - gk.cos(t)) - gk.sin(t), (0, 10), 1.0, "Radau", times)
    assert_allclose(found.y, np.cos(times), atol=1e-5)


def decay(inputs, method="RK45", exact=False):
    """A number that depends on the rate, the start, the starting time and a time of output."""
    rate, y0, start, time = inputs
    if exact:
        return gk.sum(y0 * gk.exp(-rate * (gk.stack([time, time * 0 + 2]) ** 2 - start**2) / 2))
    return gk.sum(solve_ivp(lambda t, y: -rate * t * y, (start, 2), y0, method, [time, 2], **TIGHT).y)


POINT = np.array([0.7, 1.5, 0.3, 1.1])


@both_methods
@pytest.mark.parametrize("transform", [gk.grad, gk.jacfwd])
def test_derivatives_reach_parameters_start_and_times(method, transform):
    assert_allclose(transform(decay)(POINT, method), gk.grad(decay)(POINT, exact=True), rtol=1e-7)


@pytest.mark.parametrize("outer", [pytest.param(gk.jacrev, marks=pytest.mark.slow), gk.jacfwd])
@pytest.mark.parametrize("inner", [gk.jacrev, gk.jacfwd])
def test_second_derivatives_in_every_mode(outer, inner):
    assert_allclose(outer(inner(decay))(POINT), gk.hessian(decay)(POINT, exact=True), rtol=1e-4)


@both_methods
@pytest.mark.slow
def test_a_third_derivative(method):
    def final(rate):
        return solve_ivp(lambda t, y: -rate * y, (0, 2), 1.0, method).y[-1]

    assert_allclose(gk.grad(gk.grad(gk.grad(final)))(0.5), -8 / math.e, rtol=1e-4)


@pytest.mark.slow
def test_the_end_of_the_span_has_a_derivative_backwards_and_when_it_is_empty():
    def final(end):
        return solve_ivp(lambda t, y: -2 * y, (1, end), 3.0, **TIGHT).y[-1]

    ends = np.array([0.0, 1.0, 2.0])
    values, slopes = gk.jit(gk.vmap(gk.value_and_grad(final)))(ends)
    assert_allclose(values, 3 * np.exp(2 - 2 * ends), rtol=1e-8)
    assert_allclose(slopes, -6 * np.exp(2 - 2 * ends), rtol=1e-7)


@both_methods
def test_a_solution_at_rest_has_accurate_derivatives(method):
    def final(inputs):
        return solve_ivp(lambda t, y: -5 * y + inputs[1] * gk.cos(9 * t), (0, 1), inputs[0], method).y[-1]

    expected = [math.exp(-5), (5 * math.cos(9) + 9 * math.sin(9) - 5 * math.exp(-5)) / 106]
    assert_allclose(gk.grad(final)(np.zeros(2)), expected, atol=1e-5)
    assert_allclose(gk.jacfwd(final)(np.zeros(2)), expected, atol=1e-5)


def test_rejected_steps_that_leave_the_domain_do_not_reach_the_gradient():
    def final(rate):
        return solve_ivp(lambda t, y: -rate * gk.sqrt(y), (0, 1.9), 1.0, first_step=1.9, **TIGHT).y[-1]

    assert_allclose(gk.grad(final)(1.0), -1.9 * 0.05, rtol=1e-6)


def test_gradients_of_solves_with_more_steps_than_are_stored():
    """Nine unknowns have 65 slots, so these take strides of 1, 8 and 128."""
    rates = np.linspace(0.5, 1.5, 9)

    @gk.jit
    @gk.grad
    def gradient(rates, max_step):
        return gk.sum(solve_ivp(lambda t, y: -rates * y, (0, 1), np.ones(9), t_eval=[0.3, 1], max_step=max_step).y)

    for steps in (64, 65, 66, 300, 5000):
        expected = -0.3 * np.exp(-0.3 * rates) - np.exp(-rates)
        assert_allclose(gradient(rates, np.array(1 / steps)), expected, rtol=1e-8)


def test_many_and_repeated_times_within_one_step():
    times = np.concatenate([np.zeros(9), np.linspace(0, 1, 300), np.ones(20)])

    def total(rate):
        return gk.sum(solve_ivp(lambda t, y: -rate * y, (0, 1), 1.0, t_eval=times).y)

    value, slope = gk.value_and_grad(total)(0.5)
    assert_allclose([value, slope], [np.exp(-times / 2).sum(), -(times * np.exp(-times / 2)).sum()], rtol=1e-5)


def test_dense_output_takes_any_times_and_has_derivatives():
    times = np.array([[0.3, 1.9], [1.0, 0.3]])

    def at(rate, times):
        found = solve_ivp(lambda t, y: {"x": -rate * y["x"]}, (2, 0), {"x": np.ones(3)}, dense_output=True)
        return found.sol(times)["x"]

    exact = np.exp(0.5 * (2 - times))
    assert_allclose(at(0.5, times), np.broadcast_to(exact, (3, 2, 2)), rtol=1e-5, strict=True)
    assert at(0.5, 1).shape == (3,)
    by_rate, by_times = gk.grad(lambda *own: at(*own)[0].sum(), (0, 1))(0.5, times)
    assert_allclose(by_rate, np.sum((2 - times) * exact), rtol=1e-5)
    assert_allclose(by_times, -0.5 * exact, rtol=1e-4)
    with pytest.raises(ValueError, match="within t_span"):
        at(0.5, 2.1)


def test_dense_output_keeps_the_values_of_its_own_solve():
    rate, start, span = gk.tensor(np.array(1.0)), gk.tensor(np.ones(1)), gk.tensor(np.array([0.0, 1]))
    found = solve_ivp(lambda t, y: -rate * y, span, start, dense_output=True)
    for tensor in (rate, start, span):
        tensor += 1
    assert_allclose(found.sol(0.5), [math.exp(-0.5)], rtol=1e-5)


@pytest.mark.parametrize("times", [np.arange(1, 4) * 0.1, np.linspace(0.1, 0.3, 3, dtype=np.float32)])
def test_times_may_miss_the_span_by_their_rounding(times):
    def total(times):
        return solve_ivp(lambda t, y: -y, (0.1, 0.3), 1.0, t_eval=times).y.sum()

    assert float(times[-1]) > 0.3
    assert_allclose(gk.grad(total)(times), -np.exp(0.1 - times), rtol=1e-5)


@pytest.mark.parametrize("args", [[2, 3], np.array([2.0, 3])])
def test_arguments_and_tolerances_are_read_as_scipy_reads_them(args):
    found = solve_ivp(lambda t, y, a, b=1: -a * y / b, (0, 1), [1, 1], args=args, rtol=[1e-1, 1e-10], atol=0)
    assert_allclose(found.y[:, -1], math.exp(-2 / 3), rtol=1e-9)


def test_states_keep_their_nesting_shape_and_type():
    start = {"a": gk.ones((2, 3)), "b": gk.asarray(2.0)}
    found = solve_ivp(lambda t, y: {"a": -y["a"], "b": 1.0}, (0, 1), start, t_eval=np.array([0, 0.5, 1]))
    assert found.y["a"].shape == (2, 3, 3) and found.y["a"].dtype == found.t.dtype == gk.float32
    assert_allclose(found.y["b"], [2, 2.5, 3], rtol=1e-5)
    assert solve_ivp(lambda t, y: -np.ones(2) * y, (0, 1), gk.ones(2)).y.dtype == gk.float64
    assert_allclose(solve_ivp(lambda t, y: gk.cos(t), (0, 1), [0]).y, [[0, math.sin(1)]], rtol=1e-6)


@pytest.mark.slow
def test_a_module_trains_through_backward_and_in_a_compiled_step():
    layer, start = gk.nn.Linear(2, 2), gk.ones((3, 2))

    def step():
        layer.zero_grad()
        gk.sum(solve_ivp(lambda t, y: gk.tanh(layer(y)), (0, 1), start).y[..., -1]).backward()
        return layer.weight.grad

    def by_euler(layer):
        return gk.sum(gk.fori_loop(0, 500, lambda _, y: y + gk.tanh(layer(y)) / 500, start))

    assert_allclose(step(), gk.grad(by_euler)(layer).weight, rtol=2e-2)
    assert_allclose(gk.jit(step)(), step(), rtol=1e-4)


@pytest.mark.slow
def test_a_compiled_solve_takes_times_of_several_lengths():
    compiled = gk.jit(lambda times, rate: solve_ivp(lambda t, y: -rate * y, (0, times[-1]), [1], t_eval=times).y[0])
    for count, rate in [(3, 1.0), (5, 2.0), (6, 2.0)]:
        times = np.linspace(0, 1, count)
        assert_allclose(compiled(times, rate), np.exp(-rate * times), rtol=1e-5)


def test_a_loop_of_solves_has_a_gradient():
    def trough(rate):
        def dose(level, _):
            return solve_ivp(lambda t, y: -rate * y, (0, 1), level + 1).y[-1], None

        return gk.scan(dose, np.zeros(()), length=3)[0]

    assert_allclose(gk.grad(trough)(0.5), -sum(k * math.exp(-k / 2) for k in (1, 2, 3)), rtol=1e-5)


def terminal(function, direction=0):
    function.terminal, function.direction = True, direction
    return function


@both_methods
def test_an_event_has_derivatives(method):
    half = terminal(lambda t, y, rate: y[0] - 0.5)

    def event(inputs):
        found = solve_ivp(
            lambda t, y, k: [-k * y[0], y[0]], (0, 9), [inputs[1], 0], method, events=half, args=inputs[0]
        )
        return gk.stack([found.t_events[0][0], found.y_events[0][0, 1], found.t[-1], found.y[1, -1]])

    def exact(inputs):
        return gk.tile(gk.stack([gk.log(2 * inputs[1]), inputs[1] - 0.5]) / inputs[0], 2)

    point = np.array([0.8, 2.0])
    assert_allclose(event(point), exact(gk.asarray(point)), rtol=1e-5)
    assert_allclose(gk.jacrev(event)(point), gk.jacrev(exact)(point), rtol=1e-4)


@pytest.mark.slow
def test_the_first_of_several_events_ends_the_solve():
    events = [terminal(lambda t, y: y[0], 1), terminal(lambda t, y: y[0] + 0.5), terminal(lambda t, y: y[0] + 0.501)]

    @gk.jit
    def swing(height):
        return solve_ivp(lambda t, y: [y[1], -y[0]], (0, 4), [height, 0], t_eval=[1, 2, 3, 4], events=events)

    found, time = swing(1.0), 2 * math.pi / 3
    assert found.status == 1 and found.success
    assert_allclose(np.concatenate(found.t_events), [np.nan, time, np.nan], rtol=1e-5)
    assert_allclose(found.t, [1, 2, time, time], rtol=1e-5)
    assert_allclose(found.y[0], np.cos(found.t.numpy()), atol=1e-5)
    found = swing(0.25)
    assert found.status == 0 and np.isnan(np.concatenate(found.t_events)).all()
    assert_allclose(found.y[0], np.cos([1, 2, 3, 4]) / 4, atol=1e-5)
    assert_allclose(gk.grad(lambda height: swing(height).y[0, -1])(0.25), math.cos(4), atol=1e-5)


@pytest.mark.parametrize(
    ("method", "stage"), [("RK45", lambda function: function), pytest.param("stiff", gk.jit, marks=pytest.mark.slow)]
)
def test_events_that_go_on_are_found_until_one_ends_the_solve(method, stage):
    """The solution is cos(ωt). Its fourth zero lies just after the end, within the same step."""
    events = [lambda t, y, w: y[0], terminal(lambda t, y, w: w * t - 3.4999 * math.pi), lambda t, y, w: y[0] - 2]

    def crossings(w):
        def field(t, y, w):
            return [y[1], -w * w * y[0]]

        found = solve_ivp(field, (0, 20), [1, 0], method, events=events, args=(w,), max_events=3, rtol=1e-8)
        return found.t_events[0][2] + found.y_events[0][1, 1], found.t_events

    (value, times), slope = stage(gk.value_and_grad(crossings, has_aux=True))(np.array(2.0))
    assert_allclose(np.concatenate(times) * 2 / math.pi, [0.5, 1.5, 2.5, 3.4999, *[np.nan] * 3], rtol=1e-6)
    assert_allclose([value, slope], [2.5 * math.pi / 2 + 2, 1 - 2.5 * math.pi / 4], rtol=1e-5)


def test_events_are_found_backwards_and_beyond_the_last_output():
    def falls(t, y):
        return y

    falls.direction = -1
    found = solve_ivp(lambda t, y: gk.cos(t), (13, 1), math.sin(13), t_eval=[12], events=falls, max_events=3)
    assert found.status == 0
    assert_allclose(found.t_events[0], [4 * math.pi, 2 * math.pi, np.nan], rtol=1e-5)


def blow_up(y0):
    return solve_ivp(lambda t, y: y**2, (0, 1), y0, rtol=1e-3)


def test_a_failure_raises_or_is_rejected():
    for function in (blow_up, gk.jit(blow_up)):
        with pytest.raises(RuntimeError, match="may blow up"):
            function(2.0)
        with gk.rejecting_failures():
            found = function(2.0)
            assert not found.success and "blow up" in found.message and np.isnan(found.y).all()
            assert function(0.5).success
    with gk.rejecting_failures():
        slopes = gk.vmap(gk.grad(lambda y0: blow_up(y0).y[-1]))(np.array([0.5, 2, np.nan]))
    assert_allclose(slopes, [4, np.nan, np.nan], rtol=1e-2)
    with pytest.raises(RuntimeError, match="method='stiff'"):
        solve_ivp(robertson, (0, 40), [1, 0, 0], args=(RATES,), max_steps=50)


def shaken(size):
    """At a size of 0 the solution is at rest, and only its derivative needs many steps."""
    return solve_ivp(lambda t, y: size * gk.cos(40 * t) - y, (0, 9), 0.0, max_steps=50).y[-1]


@pytest.mark.parametrize("transform", [gk.grad, gk.jacfwd, gk.hessian, lambda function: gk.jit(gk.grad(function))])
def test_a_derivative_that_runs_out_of_steps_fails_as_a_solve_does(transform):
    assert shaken(0.0) == 0
    with pytest.raises(RuntimeError, match="the derivative needs more than max_steps"):
        transform(shaken)(np.array(0.0))


def test_a_derivative_that_runs_out_of_steps_can_be_rejected():
    with gk.rejecting_failures():
        assert gk.isnan(gk.grad(shaken)(0.0)) and gk.isnan(gk.jacfwd(shaken)(0.0))
    for fit in (gk.minimize, gk.least_squares):  # The start is no trial.
        with pytest.raises(RuntimeError, match="the derivative needs more"):
            fit(lambda size: shaken(size - 1) + 1, 1.0, jit=False)


def test_check_numerics_sees_the_function_and_not_the_solver():
    with gk.debug.check_numerics():
        assert_allclose(gk.grad(lambda y0: solve_ivp(lambda t, y: 0 * y, (0, 1), y0).y[-1])(1.0), 1)
        with pytest.raises(FloatingPointError, match="sqrt"):
            solve_ivp(lambda t, y: gk.sqrt(y), (0, 1), -1.0)


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"t_eval": [0.5, 0.2]}, ValueError, "in order"),
        ({"t_eval": [0.5, 2]}, ValueError, "within t_span"),
        ({"t_eval": []}, ValueError, "at least one time"),
        ({"t_span": [0, 1, 2]}, ValueError, "other times as t_eval"),
        ({"t_span": (0, np.inf)}, ValueError, "must be finite"),
        ({"fun": lambda t, y: y[:1]}, ValueError, r"shape \(1,\) for y0, which has shape \(2,\)"),
        ({"fun": lambda t, y: None}, TypeError, "nested as y0"),
        ({"fun": lambda t, y: y * gk.random.normal(size=2)}, TypeError, "random numbers"),
        ({"fun": lambda t, y: y / t}, ValueError, "at the start"),
        ({"y0": [1, np.nan]}, ValueError, "NaN or infinity"),
        ({"y0": []}, ValueError, "no numbers"),
        ({"method": "euler"}, ValueError, "unknown method"),
        ({"rtol": 0}, ValueError, "rtol must be positive"),
        ({"atol": [1, 2, 3]}, ValueError, "atol gives shape"),
        ({"atol": -1}, ValueError, "atol cannot be negative"),
        ({"max_steps": 0}, ValueError, "at least 1"),
        ({"t_eval": [0.5, 1 + 1e-12]}, ValueError, "within t_span"),
        ({"y0": gk.ones(2), "t_span": (1.7e9, 1.7e9 + 200)}, ValueError, "float32 cannot resolve"),
        ({"fun": lambda t, y: np.array([y[1], -y[0]])}, TypeError, "Return the list"),
        ({"fun": lambda t, y: np.zeros(2).__setitem__(0, y[1])}, ValueError, "zeros_like"),
        ({"events": [1.0]}, ValueError, "pass a function"),
        ({"events": lambda t, y: gk.sin(9 * t), "max_events": 2, "max_step": 0.1}, RuntimeError, "raise max_events"),
        ({"events": terminal(lambda t, y: y)}, ValueError, "one number"),
    ],
)
def test_bad_input_gets_a_clear_error(changes, error, text):
    with pytest.raises(error, match=text), np.errstate(all="ignore"):
        solve_ivp(**{"fun": lambda t, y: -y, "t_span": (0, 1), "y0": [1, 2], **changes})
