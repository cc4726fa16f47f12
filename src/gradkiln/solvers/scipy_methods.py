"""SciPy's methods of minimisation, run in the natural units of the function and of each number."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradkiln.solvers.callbacks import Report
from gradkiln.solvers.curvature import Quadratic, measured, natural_units
from gradkiln.solvers.differences import fill_in, hessian_product
from gradkiln.solvers.flatten import scipy_optimize
from gradkiln.solvers.kinks import judge_kink
from gradkiln.solvers.landscape import FEW_PARAMETERS, Array, Box, Landscape, Point
from gradkiln.solvers.optimality import LEVEL, Verdict, confirmed, default_tolerance, judge, negligible_gain
from gradkiln.solvers.restarts import Outcome, converge
from gradkiln.staging import function as staging
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.differentiation import grad, hessian, jvp, value_and_grad


class Method(NamedTuple):
    scipy_name: str
    curvature: str | None = None
    """SciPy's keyword for the second derivative that it takes."""
    takes_bounds: bool = False
    steps: int | None = None
    """SciPy's limit, unless that depends on the number of parameters."""


_STEPS_PER_NUMBER = 200
_L_BFGS = Method("L-BFGS-B", takes_bounds=True, steps=15_000)
METHODS = {
    "l-bfgs": _L_BFGS,
    "l-bfgs-b": _L_BFGS,
    "bfgs": Method("BFGS"),
    "cg": Method("CG"),
    "newton": Method("Newton-CG", "hessp"),
    "newton-cg": Method("Newton-CG", "hessp"),
    "trust-ncg": Method("trust-ncg", "hessp"),
    "trust-krylov": Method("trust-krylov", "hessp"),
    "trust-constr": Method("trust-constr", "hessp", takes_bounds=True, steps=1000),
    "trust-exact": Method("trust-exact", "hess"),
}


def solve(
    name: str,
    box: Box,
    objective: Callable[[Tensor], Tensor],
    method: Method,
    tol: float | None,
    options: Mapping[str, Any],
    jit: bool,
    report: Report | None,
) -> Outcome:
    optimize = scipy_optimize(name)
    prepare: Callable[..., Any] = staging.jit if jit else lambda function: function
    landscape = _landscape(box, prepare(value_and_grad(objective)))
    tolerance = default_tolerance(landscape.epsilon) if tol is None else tol
    product = prepare(lambda vector, direction: jvp(grad(objective), (vector,), (direction,))[1])
    second_derivatives = prepare(hessian(objective))

    def times_hessian(x: Array, direction: Array) -> Array:
        whole = np.zeros(box.free.size)
        whole[box.free] = direction
        exact = np.array(product(box.whole(x), whole))[box.free]
        return exact if np.isfinite(exact).all() else _by_differences(landscape, x, direction)

    def whole_hessian(x: Array) -> Array:
        exact = np.array(second_derivatives(box.whole(x)))[np.ix_(box.free, box.free)]
        if np.isfinite(exact).all():
            return exact
        rows = np.array([_by_differences(landscape, x, axis) for axis in np.eye(x.size)])
        return (rows + rows.T) / 2

    def run(origin: Point, steps: int) -> tuple[Point, int]:
        # The first Newton step of each number, taken alone, adds up to a length of 1.
        units = natural_units(landscape, origin)
        reach = np.linalg.norm(box.nearest(origin.x - origin.gradient * units * units) / units - origin.x / units)
        if not 0 < reach < math.inf:
            return origin, 0
        units, height = units * reach, reach * reach

        def place(scaled: Array) -> Array:
            return origin.x + scaled * units

        def evaluate(scaled: Array) -> tuple[float, Array]:
            point = landscape.at(place(scaled))
            # "trust-constr" looks beyond the bounds, where it is shown the tangent plane.
            beyond = np.where(box.outside(place(scaled)), place(scaled) - point.x, 0)
            value = (point.value - origin.value + point.gradient @ beyond) / height
            slope = point.gradient * units / height
            # SciPy's line searches are lost on NaN. Any value worse than the first makes them shorten the step.
            return (value, slope) if np.isfinite(value) and np.isfinite(slope).all() else (1, np.zeros_like(scaled))

        lower, upper = (box.lower - origin.x) / units, (box.upper - origin.x) / units
        settings: dict[str, Any] = {"options": {**options, "maxiter": steps}}
        if np.isfinite([lower, upper]).any():
            settings["bounds"] = optimize.Bounds(lower, upper)
        if method.curvature == "hessp":
            settings["hessp"] = lambda at, way: times_hessian(box.nearest(place(at)), way * units) * units / height
        elif method.curvature == "hess":
            settings["hess"] = lambda at: whole_hessian(box.nearest(place(at))) * np.outer(units, units) / height
        if report is not None:
            settings["callback"] = lambda at, *_: report((seen := landscape.at(place(at))).x, seen.value)
        found = optimize.minimize(evaluate, np.zeros_like(units), jac=True, method=method.scipy_name, **settings)
        x = np.where(found.x <= lower, box.lower, np.where(found.x >= upper, box.upper, place(found.x)))
        return landscape.at(x), int(found.nit)

    def examine(point: Point) -> Verdict:
        model = measured(landscape, point, negligible_gain(landscape, point, tolerance))
        verdict = judge(landscape, point, model, tolerance)
        if verdict.acceptable or verdict.as_predicted or point.x.size > FEW_PARAMETERS:
            return verdict
        is_gaining = point.value - (verdict.better or point).value > tolerance * model.decrease
        if verdict.dead_end != LEVEL and (verdict.dead_end or is_gaining):  # At a kink, the model may seem level.
            return verdict
        second = judge_kink(landscape, point, tolerance, optimize.nnls)
        second = confirmed(landscape, point, Quadratic(model.units, np.zeros_like(point.x), 0), second)
        if second.converged or second.dead_end:
            return second
        return verdict if verdict.dead_end else min([second, verdict], key=lambda found: (found.better or point).value)

    steps = options.get("maxiter")
    if steps is None:
        steps = method.steps or _STEPS_PER_NUMBER * box.start.size
    return converge(landscape, run, examine, steps, "steps", report)


def _landscape(box: Box, value_and_gradient: Callable[[Array], tuple[Tensor, Tensor]]) -> Landscape:
    epsilon = box.epsilon(value_and_gradient(box.whole(box.start))[0].dtype)

    def values(vector: Array) -> Array:
        return np.array([value_and_gradient(vector)[0].item()])

    def evaluate(x: Array) -> tuple[float, Array]:
        vector = box.whole(x)
        result, derivative = value_and_gradient(vector)
        value, gradient = result.item(), np.where(box.free, np.asarray(derivative), 0)
        if math.isfinite(value) and x.size <= FEW_PARAMETERS and not np.isfinite(gradient).all():
            gradient = fill_in(gradient[None], values, vector, box, epsilon)[0]
        return value, gradient[box.free]

    return Landscape(box, evaluate, epsilon)


def _by_differences(landscape: Landscape, x: Array, direction: Array) -> Array:
    """The Hessian times `direction`, where the chain rule gives none. It is zero outside the function's domain."""
    point, moving = landscape.at(x), direction != 0
    if not point.is_finite or not moving.any():
        return np.zeros_like(x)
    found = hessian_product(
        landscape, point, direction, np.min(landscape.sizes(point)[moving] / abs(direction[moving]))
    )
    return np.zeros_like(x) if found is None else found[0]
