"""Minimising under constraints: SciPy's method in units taken from the problem, and then Newton's steps.

These solve the conditions of Karush, Kuhn and Tucker for the constraints that hold x back. Their length estimates the
distance to the optimum, and the curvature along the constraints tells a minimum from a saddle.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradkiln.functions import namespace as gk
from gradkiln.solvers.callbacks import Report
from gradkiln.solvers.constraints import Constraints
from gradkiln.solvers.flatten import scipy_optimize
from gradkiln.solvers.landscape import ROUNDINGS, Array, Box, Point
from gradkiln.solvers.optimality import CONVERGED, LEVEL, STALLED, default_tolerance
from gradkiln.solvers.restarts import Outcome, not_finite
from gradkiln.staging import function as staging
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.differentiation import hessian, jacobian

METHODS = {"slsqp": "SLSQP", "trust-constr": "trust-constr"}

_STEPS = 2000
_ROUNDS = 12  # Of SciPy's method, each in fresh units.
_FIRST_RUN = 100
_MOST_NEWTON_STEPS = 40
_MOST_EXCHANGES = 4  # Beyond two for each constraint that is nearly active.
_LEAST_SIZE = 1e-3  # Of a number near zero, as a fraction of the way that it has come.
# In units of the problem:
_NEARLY_ACTIVE = 1e-3  # A constraint with less slack may be what holds x back.
_TRUSTED_STEP = 0.05  # Newton's step is taken up to this length.
_NUDGE = 0.1  # The step away from a saddle.
_WORSE_THAN_ANY = 1e3  # The value that SciPy is shown outside the function's domain.

_INFEASIBLE = "x does not meet the constraints; they may contradict each other, or a start that meets them may help"


class _Site(NamedTuple):
    """A point, with the objective as the first row of `values` and `slopes` and the constraints as the others."""

    x: Array
    values: Array
    slopes: Array

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all() and np.isfinite(self.slopes).all())


class _Estimate(NamedTuple):
    step: Array
    length: float
    """Of the step, in units of the problem."""
    doubt: str | None
    """Why the point is no minimum even if the step is short."""
    downhill: Array | None = None


class _Model(NamedTuple):
    """A quadratic objective with linear constraints, bounds included, in units of the problem."""

    gradient: Array
    curvature: Array
    """Of the Lagrangian."""
    normals: Array
    slack: Array
    noise: float
    tolerance: float

    def step(self, is_active: Array) -> _Estimate:
        """Onto the active constraints, and along them to the minimum."""
        normals, slack = self.normals[is_active], self.slack[is_active]
        left, singular, right = np.linalg.svd(
            np.pad(normals, ((0, 1), (0, 0)))
        )  # A row of zeros, if there is no other.
        rank = int(np.sum(singular > math.sqrt(self.noise)))
        across = right[:rank].T @ (-slack @ left[:-1, :rank] / singular[:rank])
        bends, directions = np.linalg.eigh(right[rank:] @ self.curvature @ right[rank:].T)
        along, is_curved = right[rank:].T @ directions, bends > self.noise
        slopes = (self.gradient + self.curvature @ across) @ along
        step = across - along[:, is_curved] @ (slopes / bends)[is_curved]

        doubt, downhill = None, None
        if np.any(abs(slack + normals @ across) > self.tolerance):
            doubt = _INFEASIBLE
        elif np.any(bends < -self.noise) or np.any(abs(slopes[~is_curved]) > self.tolerance):
            doubt, downhill = STALLED, along[:, 0] * (-_NUDGE if slopes[0] > 0 else _NUDGE)
        elif not is_curved.all():
            doubt = LEVEL
        return _Estimate(step, float(np.max(abs(step))), doubt, downhill)


class _Problem:
    def __init__(self, box: Box, objective: Callable[[Tensor], Tensor], constraints: Constraints, jit: bool) -> None:
        prepare: Callable[..., Any] = staging.jit if jit else lambda function: function

        def rows(vector: Tensor) -> tuple[Tensor, list[Tensor]]:
            parts = [objective(vector)[None], *constraints.rows(vector)]
            return gk.concat(parts), parts

        self.box, self._rows = box, prepare(jacobian(rows, has_aux=True))
        self._hessian = prepare(hessian(lambda vector, weights: rows(vector)[0] @ weights))
        self.start = self.at(box.start)
        self.is_equality = constraints.is_equality
        self.epsilon = box.epsilon(self._rows(gk.asarray(box.whole(box.start)))[1][0].dtype)

    def at(self, x: Array) -> _Site:
        x = self.box.nearest(x)
        slopes, parts = self._rows(gk.asarray(self.box.whole(x)))
        values = np.concatenate([part.numpy() for part in parts], dtype=np.float64)
        return _Site(x, values, np.array(slopes, np.float64)[:, self.box.free])

    def curvature(self, x: Array, weights: Array) -> Array:
        whole = np.array(self._hessian(gk.asarray(self.box.whole(x)), gk.asarray(weights)), np.float64)
        finite: Array = np.where(np.isfinite(whole), whole, 0)[np.ix_(self.box.free, self.box.free)]
        return finite

    def units(self, site: _Site) -> tuple[Array, Array]:
        """For each number, the least move that changes some row by its own size; and those sizes."""
        slopes, is_objective = abs(site.slopes), np.arange(site.values.size) == 0
        bending = abs(self.curvature(site.x, is_objective * 1.0))
        units = np.maximum(abs(site.x), _LEAST_SIZE * abs(site.x - self.start.x))

        def sizes_of_rows() -> Array:
            sizes: Array = slopes @ units + np.where(is_objective, units @ bending @ units, abs(site.values))
            sizes[0] = sizes[0] or np.sum(slopes[0] ** 2 / np.where(bending.diagonal() > 0, bending.diagonal(), np.inf))
            return sizes

        sizes = sizes_of_rows()
        weights = np.where(sizes > 0, 1 / sizes, 0)
        rates = np.maximum(
            np.max(slopes * weights[:, None], 0), np.sqrt(abs(self.curvature(site.x, weights).diagonal()))
        )
        units = np.where(rates > 0, 1 / rates, np.where(units > 0, units, 1))
        sizes = sizes_of_rows()
        return units, np.where(sizes > 0, sizes, 1)

    def estimate(self, site: _Site, tolerance: float, nonnegative_fit: Callable[..., Any]) -> _Estimate:
        box, (units, sizes), identity = self.box, self.units(site), np.eye(site.x.size)
        gradient, *_ = scaled = site.slopes * units / sizes[:, None]
        normals = np.concatenate([scaled[1:], identity, -identity])
        slack = np.concatenate(
            [site.values[1:] / sizes[1:], (site.x - box.lower) / units, (box.upper - site.x) / units]
        )
        is_equality = np.pad(self.is_equality, (0, 2 * site.x.size))

        near, multipliers = np.flatnonzero(is_equality | (slack <= _NEARLY_ACTIVE)), np.zeros_like(slack)
        if near.size:  # An equality may push either way, so it comes twice.
            found = nonnegative_fit(np.concatenate([normals[near], -normals[is_equality]]).T, gradient)[0]
            multipliers[near] = found[: near.size]
            multipliers[is_equality] -= found[near.size :]
        noise = ROUNDINGS * self.epsilon * site.x.size
        is_active = is_equality | (multipliers > noise) | (slack < -noise)
        weights = np.concatenate([[1], -multipliers[: sizes.size - 1]]) / sizes
        curvature = self.curvature(site.x, weights) * np.outer(units, units)

        model = _Model(gradient, curvature, normals, slack, noise, tolerance)
        for _ in range(2 * near.size + _MOST_EXCHANGES):  # One constraint leaves or joins the active set each time.
            estimate = model.step(is_active)
            forces = np.zeros_like(slack)
            forces[is_active] = np.linalg.lstsq(normals[is_active].T, gradient + curvature @ estimate.step)[0]
            pulls = np.where(is_equality | (slack < -tolerance), 0, forces)
            room = np.where(is_active, 0, slack + normals @ estimate.step)
            if pulls.min() < -noise:
                is_active[pulls.argmin()] = False
            elif room.min() < -noise:
                is_active[room.argmin()] = True
            else:
                break
        downhill = None if estimate.downhill is None else estimate.downhill * units
        return estimate._replace(step=estimate.step * units, downhill=downhill)

    def run(self, optimize: Any, method: str, origin: _Site, options: Mapping[str, Any], report: Report | None) -> Any:
        """SciPy's thresholds are absolute, so it is given numbers and rows of about 1. Gives a site and a count."""
        (units, sizes), latest = self.units(origin), origin

        def site_at(scaled: Array) -> _Site:
            nonlocal latest
            x = self.box.nearest(origin.x + scaled * units)
            latest = latest if np.array_equal(x, latest.x) else self.at(x)
            return latest

        def rows(scaled: Array) -> tuple[Array, Array]:
            site = site_at(scaled)
            shown = site if site.is_finite else origin
            # "trust-constr" looks beyond the bounds, where it is shown the tangent planes.
            wanted = origin.x + scaled * units
            values = shown.values + shown.slopes @ np.where(self.box.outside(wanted), wanted - site.x, 0)
            values[0] = values[0] - origin.values[0] if site.is_finite else _WORSE_THAN_ANY * sizes[0]
            # SLSQP reads the gradient's memory whatever its strides.
            return values / sizes, np.ascontiguousarray(shown.slopes * units / sizes[:, None])

        def constraint(kind: str, chosen: Array) -> dict[str, Any]:
            return {"type": kind, "fun": lambda at: rows(at)[0][1:][chosen], "jac": lambda at: rows(at)[1][1:][chosen]}

        steps = 0

        def after_step(scaled: Array, *_: Any) -> None:
            nonlocal steps
            steps += 1
            if report is not None:
                site = site_at(scaled)
                report(site.x, float(site.values[0]))

        kinds = {"eq": self.is_equality, "ineq": ~self.is_equality}
        with warnings.catch_warnings():  # Of its own workings, such as a linear function's lack of curvature.
            warnings.filterwarnings("ignore", module=r"scipy\.optimize\._(differentiable|trustregion|slsqp)")
            found = optimize.minimize(
                lambda at: tuple(part[0] for part in rows(at)),
                np.zeros_like(units),
                jac=True,
                method=METHODS[method],
                bounds=optimize.Bounds((self.box.lower - origin.x) / units, (self.box.upper - origin.x) / units),
                constraints=[constraint(kind, chosen) for kind, chosen in kinds.items() if chosen.any()],
                tol=max(self.epsilon, 1e-12),
                callback=after_step,
                options=dict(options),
            )
        return (site if (site := site_at(found.x)).is_finite else origin), steps


def solve(
    name: str,
    box: Box,
    objective: Callable[[Tensor], Tensor],
    constraints: Constraints,
    method: str,
    tol: float | None,
    options: Mapping[str, Any],
    jit: bool,
    report: Report | None,
) -> Outcome:
    optimize, problem = scipy_optimize(name), _Problem(box, objective, constraints, jit)
    site, spent = problem.start, 0
    budget = _STEPS if options["maxiter"] is None else options["maxiter"]
    tolerance = max(default_tolerance(problem.epsilon) if tol is None else tol, ROUNDINGS * problem.epsilon)

    def outcome(message: str) -> Outcome:
        return Outcome(Point(site.x, float(site.values[0]), site.slopes[0]), message == CONVERGED, message, spent)

    if not site.is_finite:
        return outcome(not_finite("at x0"))
    if not site.x.size:
        is_met = np.where(problem.is_equality, site.values[1:] == 0, site.values[1:] >= 0).all()
        return outcome(CONVERGED if is_met else _INFEASIBLE)
    for _ in range(_ROUNDS):
        before = site
        if spent < budget:
            limit = min(budget - spent, max(_FIRST_RUN, 2 * spent))
            site, count = problem.run(optimize, method, site, {**options, "maxiter": limit}, report)
            spent += count
        estimate = problem.estimate(site, tolerance, optimize.nnls)
        for _ in range(min(_MOST_NEWTON_STEPS, budget - spent)):
            if estimate.doubt not in (None, LEVEL) or not 0 < estimate.length <= _TRUSTED_STEP:
                break
            trial = problem.at(site.x + estimate.step)
            if (
                not trial.is_finite
                or (second := problem.estimate(trial, tolerance, optimize.nnls)).length >= estimate.length
            ):
                break
            site, estimate, spent = trial, second, spent + 1
            if report is not None:
                report(site.x, float(site.values[0]))
        if estimate.length <= tolerance and estimate.doubt in (None, LEVEL):
            return outcome(estimate.doubt or CONVERGED)
        if spent >= budget:
            return outcome("the maximum number of steps was reached before the optimum")
        if estimate.downhill is not None and (nudged := problem.at(site.x + estimate.downhill)).is_finite:
            site = nudged
        elif np.array_equal(site.x, before.x):
            break
    return outcome(estimate.doubt or STALLED)
