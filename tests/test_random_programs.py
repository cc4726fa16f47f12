"""Random programs: compiled equals eager, and derivatives equal finite differences.

GRADKILN_RANDOM_PROGRAMS chooses the seeds, as in 0:200. Each export target gets some of them again, with their
float32 values as they are and in float64. `make test-random` runs 20,000 with several compilers.
GRADKILN_RANDOM_SIZES chooses those that get a run-time size.

No tolerance is tuned to a program. Each is run again with every intermediate value disturbed by `NOISE` roundings,
and may differ from its compiled form by a small multiple of what that does. A program on which this allowance would
be wide (it sits on a jump or a kink, or is ill conditioned) could show nothing, and gives way to the next of its seed.
"""

import itertools
import os
from typing import NamedTuple

import numpy as np
import pytest
from random_programs import Program, draw, generate

import gradkiln as gk
from gradkiln.backends.c.toolchain import Toolchain
from gradkiln.export.targets import TARGETS

FIRST, END = map(int, os.environ.get("GRADKILN_RANDOM_PROGRAMS", "0:200").split(":"))
SIZED = [*map(int, os.environ.get("GRADKILN_RANDOM_SIZES", "0:50").split(":"))]
GROUP = 25  # Programs to a compiled function.
NOISE = 16
MARGIN = 4
STEP = 1e-6


class Case(NamedTuple):
    program: Program
    function: object
    arguments: list
    expected: list
    allowances: list
    slopes: list
    slope_allowances: list


def is_float(x):
    return x.dtype.kind == "f"


def peak(x):
    return float(np.abs(np.asarray(x, np.float64)).max(initial=0))


def directions(values):
    return [draw(x.shape, x.dtype, 1000 + position) for position, x in enumerate(values)]


def by_floats(function, arguments):
    """The function from float arguments to float results, with all results beside them; and those arguments."""
    everything = []

    def partial(floats):
        remaining = iter(floats)
        everything[:] = function(*[gk.asarray(next(remaining) if is_float(x) else x) for x in arguments])
        return list(filter(is_float, everything))

    return partial, list(filter(is_float, arguments)), everything


def with_derivative(function, mode):
    def run(arguments):
        partial, point, everything = by_floats(function, arguments)
        if mode == "forward":
            return gk.jvp(partial, (point,), (directions(point),))[1] + everything
        if mode == "reverse":
            results, pull_back = gk.vjp(partial, point)
            return pull_back(directions(results))[0] + everything
        partial(point)
        return everything

    return run


def disturbance(size, seed):
    generator = np.random.default_rng(seed)

    def rounded(x):
        signs = generator.choice([-1, 1], x.shape)
        return x * np.asarray(1 + size * signs * generator.uniform(0.5, 1.5, x.shape), x.dtype)

    @gk.custom_jvp
    def squash(x):
        return gk.tanh(x) * (1 + size)

    # Where tanh saturates, its derivatives of every order are tiny but still carry a whole rounding of the result.
    squash.defjvps(lambda change, result, x: change * (1 - result * result))
    return rounded, squash


def rounding_allowances(program, expected, single, eps):
    """For each result, how far rounding may move it. Opposite disturbances cross any jump that is this near."""
    spreads = [0.0] * len(expected)
    for seed, sign in itertools.product(range(2), (1, -1)):
        rounded, squash = disturbance(sign * NOISE * eps, seed)
        function, arguments = program.load(single=single, rounded=rounded, squash=squash)
        found = with_derivative(function, program.mode)([rounded(x) if is_float(x) else x for x in arguments])
        for position, (ours, theirs) in enumerate(zip(map(np.asarray, found), map(np.asarray, expected))):
            spreads[position] = max(peak(ours - theirs if is_float(ours) else ours != theirs), spreads[position])
    return [MARGIN * (spread + is_float(x) * NOISE * eps * (1 + peak(x))) for spread, x in zip(spreads, expected)]


def finite_differences(program):
    """Slopes of the float results along one direction, all in float64, and bounds on their errors."""
    partial, point, _ = by_floats(*program.load(single="float64"))
    tangents = directions(point)
    values = {
        steps: [np.asarray(y) for y in partial([np.asarray(x + steps * STEP * t) for x, t in zip(point, tangents)])]
        for steps in range(-2, 3)
    }
    slopes, allowances = [], []
    for far_below, below, centre, above, far_above in zip(*values.values()):
        slopes.append((above - below) / (2 * STEP))
        # Third and fourth differences bound truncation and rounding alike, and a kink within reach shows in one.
        third = far_above - 2 * above + 2 * below - far_below
        fourth = far_above - 4 * above + 6 * centre - 4 * below + far_below
        floor = NOISE * np.finfo(np.float64).eps * (1 + peak(centre))
        allowances.append(MARGIN * (peak(third) + peak(fourth) + floor) / STEP)
    return slopes, allowances


def prepare(seed, single):
    for attempt in range(10):
        program = generate((seed, attempt))
        function, arguments = program.load(single=single)
        function = with_derivative(function, program.mode)
        expected = function(arguments)
        eps = float(np.finfo(np.float32 if "single" in program.source and single == "float32" else np.float64).eps)
        allowances = rounding_allowances(program, expected, single, eps)
        slopes, slope_allowances = finite_differences(program)
        widest = [is_float(x) * eps**0.4 * (1 + peak(x)) for x in expected] + [1e-5 * (1 + peak(x)) for x in slopes]
        if all(allowed <= limit for allowed, limit in zip(allowances + slope_allowances, widest)):
            return Case(program, function, arguments, expected, allowances, slopes, slope_allowances)
    raise AssertionError(f"ten programs in a row were too sensitive to test; the last:\n{program.source}")


def describe(program):
    return f"program {program.seed}, with derivative {program.mode}:\n{program.source}"


def check_derivative(case):
    partial, point, _ = by_floats(*case.program.load(single="float64"))
    tangents = directions(point)
    for found, slope, allowed in zip(gk.jvp(partial, (point,), (tangents,))[1], case.slopes, case.slope_allowances):
        assert peak(found.numpy() - slope) <= allowed, f"forward mode is wrong in {describe(case.program)}"
    if case.program.mode == "reverse":
        weights = directions(case.slopes)
        (gradients,) = gk.vjp(partial, point)[1](weights)
        found = sum(np.vdot(gradient.numpy(), tangent) for gradient, tangent in zip(gradients, tangents))
        allowed = sum(np.linalg.norm(weight) * allowed for weight, allowed in zip(weights, case.slope_allowances))
        expected = sum(map(np.vdot, weights, case.slopes))
        assert abs(found - expected) <= allowed, f"reverse mode is wrong in {describe(case.program)}"


def partly_constant(case, traced):
    """Every fifth program knows all its arguments but one while it is traced, so that passes meet folded operations."""
    number = case.program.seed[0]
    if number % 5:
        return traced
    return [x if i == number % len(traced) else gk.tensor(np.asarray(case.arguments[i])) for i, x in enumerate(traced)]


def check_compiled(cases):
    compiled = gk.jit(lambda traced: [case.function(partly_constant(case, own)) for case, own in zip(cases, traced)])
    for _ in range(2):  # The second call finds the arena as the first left it.
        for case, results in zip(cases, compiled([case.arguments for case in cases]), strict=True):
            for position, (found, expected) in enumerate(zip(results, case.expected, strict=True)):
                message = f"result {position} of {describe(case.program)}"
                assert (found.shape, found.dtype) == (expected.shape, expected.dtype), message
                if is_float(found):
                    np.testing.assert_allclose(found, expected, 0, case.allowances[position], err_msg=message)
                else:
                    np.testing.assert_array_equal(found, expected, err_msg=message)


def check_programs(seeds, single="float32"):
    cases = [prepare(seed, single) for seed in seeds]
    for case in cases:
        check_derivative(case)
    try:
        check_compiled(cases)
    except Exception:
        for case in cases:  # Name the one program at fault, if it also fails alone.
            try:
                check_compiled([case])
            except Exception as error:
                error.add_note(f"In {describe(case.program)}")
                raise error from None
        raise


@pytest.mark.parametrize("first", range(FIRST, END, GROUP))
def test_random_programs(first, threads, tune):
    if first // GROUP % 4 == 3:  # These are divided into tasks, however small they are.
        tune(worth_threads=0, worth_dividing=0, worth_region=0, worth_starting=0)
        threads((2, 8, 3)[first // GROUP // 4 % 3])
    check_programs(range(first, min(first + GROUP, END)))


@pytest.mark.parametrize("single", ["float32", "float64"])
@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("first", range(FIRST, END, 8 * GROUP))
def test_random_programs_for_an_export_target(first, name, single, monkeypatch):
    monkeypatch.setattr(Toolchain, "target", lambda self, threads: TARGETS[name])
    start = first + list(TARGETS).index(name) * GROUP
    check_programs(range(start, start + GROUP // 2), single)


def check_with_sizes(cases, generator):
    """Each program is mapped over rows, whose number varies at run time, and then also averaged over them."""
    bound = int(generator.choice([3, 8, 19]))
    places = [[int(generator.integers(x.ndim + 1)) for x in case.arguments] for case in cases]

    def function(arguments):
        mapped = [gk.vmap(case.function, in_axes=(axes,))(own) for case, axes, own in zip(cases, places, arguments)]
        return [[(x, x.mean(axis=0) if is_float(x) else x.min(axis=0)) for x in results] for results in mapped]

    axes = {f"arguments_{i}_{j}": {axis: "rows"} for i, own in enumerate(places) for j, axis in enumerate(own)}
    compiled = gk.jit(function, dynamic_axes=axes, max_sizes={"rows": bound})
    for rows in generator.integers(1, bound + 1, 3):
        stacked = [
            [gk.tensor(np.stack([x] * rows, axis)) for x, axis in zip(case.arguments, own)]
            for case, own in zip(cases, places)
        ]
        for case, results in zip(cases, compiled(stacked), strict=True):
            for (each, mean), expected, allowed in zip(results, case.expected, case.allowances, strict=True):
                assert (each.shape, each.dtype) == ((rows, *expected.shape), expected.dtype), describe(case.program)
                for found in (*each, mean):
                    np.testing.assert_allclose(found, expected, 0, allowed, err_msg=describe(case.program))
    assert compiled.compile_count == 1


@pytest.mark.filterwarnings("error:jit.*dynamic_axes", "ignore:jit.*must compare")
@pytest.mark.parametrize("first", range(*SIZED, GROUP))
def test_random_programs_with_run_time_sizes(first, threads, tune, poisoned):
    if first // GROUP % 2:
        tune(worth_threads=0, worth_dividing=0, worth_region=0, worth_starting=0)
        threads(2)
    check_with_sizes([prepare(seed, "float32") for seed in range(first, first + GROUP)], np.random.default_rng(first))
