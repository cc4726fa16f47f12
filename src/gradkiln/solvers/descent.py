"""Gradient descent and Adam, with all their steps in one compiled loop unless the function has effects."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.context import context
from gradkiln.functions import namespace as gk
from gradkiln.solvers.callbacks import Report
from gradkiln.solvers.curvature import measured
from gradkiln.solvers.flatten import Packing
from gradkiln.solvers.landscape import Array, Box, Landscape, Point
from gradkiln.solvers.optimality import CONVERGED, default_tolerance, judge, negligible_gain
from gradkiln.solvers.restarts import Outcome, before_any_step, not_finite
from gradkiln.staging import function as staging
from gradkiln.staging.python.watcher import watch
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.control_flow import while_loop
from gradkiln.transforms.differentiation import stop_gradient, value_and_grad

_RETEST_FACTOR = 4  # After a failed test, the gradient must fall by this much before the next.
_LARGE_GRADIENT = 1e9


def _plain_direction(gradient: Tensor, moments: Any, count: Tensor, unit: Tensor) -> tuple[Tensor, Any]:
    return gradient, moments


def _adam_direction(gradient: Tensor, moments: Any, count: Tensor, unit: Tensor) -> tuple[Tensor, Any]:
    """With the constants of Kingma and Ba, which are PyTorch's defaults, on the gradient in the given unit."""
    tiny = float(np.finfo(gradient.dtype).tiny)
    gradient = gradient / unit
    moments = 0.9 * moments[0] + (1 - 0.9) * gradient, 0.999 * moments[1] + (1 - 0.999) * gradient * gradient
    mean, square = (gk.where(abs(moment) < tiny, 0, moment) for moment in moments)  # Subnormal numbers are slow.
    time = gk.astype(count, gradient.dtype)
    return mean / (1 - 0.9**time) / (gk.sqrt(square / (1 - 0.999**time)) + 1e-8), (mean, square)


# Each method's direction, and how many moments it keeps.
METHODS: dict[str, tuple[Callable[..., tuple[Tensor, Any]], int]] = {
    "gd": (_plain_direction, 0),
    "adam": (_adam_direction, 2),
}


def descend(
    packing: Packing,
    box: Box,
    objective: Callable[[Tensor], Tensor],
    method: str,
    rate: float,
    steps: int,
    tol: float | None,
    jit: bool,
    report: Report | None,
) -> Outcome:
    """Take `steps` steps. With `tol`, pause whenever the gradient has fallen enough, and stop if the test holds."""
    direction_of, moment_count = METHODS[method]
    dtype = packing.start.dtype
    lower, upper = (box.whole(side).astype(dtype) for side in (box.lower, box.upper))
    is_bounded = np.isfinite([lower, upper]).any()

    def value_and_gradient(x: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = value_and_grad(objective)(x)
        return value, gradient if box.free.all() else gk.where(box.free, gradient, 0)

    def steepness(x: Tensor, gradient: Tensor) -> Tensor:
        if is_bounded:  # A slope that only pushes against a bound does not count.
            gradient = gk.where(((x <= lower) & (gradient > 0)) | ((x >= upper) & (gradient < 0)), 0, gradient)
        return gk.max(abs(gradient))

    def run(count: Tensor, x: Tensor, moments: Any, last: Tensor, threshold: Tensor, unit: Tensor) -> Any:
        def unfinished(state: Any) -> Tensor:
            count, x, value, gradient, _ = state
            going = (count < last) & gk.isfinite(value) & gk.all(gk.isfinite(gradient))
            return going if tol is None else going & (steepness(x, gradient) > threshold)

        def step(state: Any) -> Any:
            count, x, _, gradient, moments = state
            direction, moments = direction_of(gradient, moments, count + 1, unit)
            x = x - rate * direction
            if is_bounded:
                x = gk.minimum(gk.maximum(x, lower), upper)
            return count + 1, x, *value_and_gradient(x), moments

        state: Any = count, x, *value_and_gradient(x), moments
        if context.scope is not None:
            state = while_loop(unfinished, step, state)
        else:
            while unfinished(state):
                state = stop_gradient(step(state))
        return *state, steepness(state[1], state[3])

    runner: Callable[..., Any] = run
    at_rest = (gk.asarray(np.zeros_like(packing.start)),) * moment_count

    def advance(count: int, x: Array, moments: Any, last: int, threshold: float = 0, unit: float = 1) -> Any:
        counts = [gk.asarray(np.int64(number)) for number in (count, last)]
        vector, *scalars = (gk.asarray(np.asarray(array, dtype)) for array in (box.whole(x), threshold, unit))
        reached, vector, value, gradient, moments, slope = runner(counts[0], vector, moments, counts[1], *scalars)
        x, gradient = (array.numpy().astype(np.float64)[box.free] for array in (vector, gradient))
        return int(reached), Point(x, value.item(), gradient), moments, slope.item(), value.dtype

    def evaluate(x: Array) -> tuple[float, Array]:
        point = advance(0, x, at_rest, 0)[1]  # A run of no steps spares compiling the function again.
        return point.value, point.gradient

    # A compiled loop would draw the function's noise only once. Mere set-up is over at the second try.
    for _ in range(2):
        (count, point, moments, slope, result_type), is_repeatable = watch(
            lambda: advance(0, box.start, at_rest, 0), objective
        )
        if is_repeatable():
            runner = staging.jit(run) if jit else run
            break
    landscape = Landscape(box, evaluate, box.epsilon(result_type))
    if outcome := before_any_step(point):
        return outcome
    tolerance = default_tolerance(landscape.epsilon) if tol is None else tol
    # Adam's 1e-8 would swamp a small gradient, and the square of a large one would overflow.
    threshold, unit = tolerance * slope, slope / min(max(slope, 1), _LARGE_GRADIENT) or 1
    while True:
        before, last = count, steps if report is None else min(count + 1, steps)
        count, point, moments, slope, _ = advance(count, point.x, moments, last, threshold, unit)
        if report is not None and count > before and point.is_finite:
            report(point.x, point.value)
            continue
        if not point.is_finite:
            return Outcome(point, False, not_finite(f"after {count} steps") + ", unless lr is simply too large", count)
        model = measured(landscape, point, negligible_gain(landscape, point, tolerance))
        verdict = judge(landscape, point, model, tolerance)
        if verdict.acceptable:
            return Outcome(point, True, CONVERGED, count)
        if count == steps or not slope:
            short = f"after {count} steps x is not yet at an optimum; take more steps, or change lr"
            return Outcome(point, False, verdict.dead_end or short, count)
        threshold = slope / _RETEST_FACTOR
