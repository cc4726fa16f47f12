"""Fitting nested parameters to data, with their standard errors."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from gradkiln.core.dtypes import is_half
from gradkiln.functions import namespace as gk
from gradkiln.solvers.curvature import gauss_newton, measured
from gradkiln.solvers.differences import fill_in, power_of_two
from gradkiln.solvers.failures import rejecting_failures
from gradkiln.solvers.flatten import Packing, scipy_optimize
from gradkiln.solvers.landscape import FEW_PARAMETERS, Array, Box, Landscape, Point
from gradkiln.solvers.losses import RobustLoss
from gradkiln.solvers.optimality import LEVEL, Verdict, default_tolerance, judge, negligible_gain
from gradkiln.solvers.restarts import converge
from gradkiln.solvers.unknowns import as_inexact, real_vector
from gradkiln.staging import function as staging
from gradkiln.tensors import tree
from gradkiln.tensors.operands import as_tensor
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.differentiation import jacfwd, jvp

__all__ = ["LeastSquaresFit", "least_squares"]

_EVALUATIONS_PER_NUMBER = 2000
_FAR_SMALLER = 0.01


@dataclass(frozen=True)
class LeastSquaresFit:
    """Where `least_squares` stopped. Fields that SciPy has go by its names."""

    x: Any
    """The parameters, nested as the starting point was."""
    standard_errors: Any
    """Nested like `x`. Infinite for a parameter that the data do not determine, and zero for a fixed one."""
    cost: float
    """Half the sum of the squared residuals, or of their robust loss."""
    success: bool
    """Whether `x` passes a test of optimality that does not depend on units."""
    message: str
    """Why it stopped."""
    nfev: int
    """How often the method evaluated the residuals. The test of optimality is not counted."""
    fun: np.ndarray = field(repr=False)
    """The residuals, as one vector."""
    jac: np.ndarray = field(repr=False)
    """Their Jacobian, with a column for each number in `x`. A dict's entries come in sorted order."""
    covariance: np.ndarray = field(repr=False)
    """Of the parameters, in the order of those columns."""


def least_squares(
    residuals: Callable[..., Any],
    x0: Any,
    args: Any = (),
    *,
    bounds: Any = None,
    loss: str = "linear",
    f_scale: float = 1.0,
    tol: float = 1e-15,
    max_nfev: int | None = None,
    absolute_sigma: bool = False,
    jit: bool = True,
) -> LeastSquaresFit:
    """Minimise the sum of the squares of `residuals(x, *args)`, starting from `x0`. Both may be nested.

    A complex residual counts as two, its real part and then its imaginary part.

    The method is SciPy's trust-region reflective one, with exact Jacobians, in units taken from the problem. It runs
    until the cost or the parameters change by less than the fraction `tol`, or for `max_nfev` evaluations (by default
    2,000 per parameter). `success` is the test of `minimize`, at the square root of `tol` if that is looser.
    `bounds` is (lower, upper), each None, a number, or nested like `x0`. Equal bounds hold a number fixed.

    `loss` may be SciPy's "soft_l1", "huber", "cauchy" or "arctan", which discount residuals beyond `f_scale`.

    The noise behind the standard errors is estimated from the residuals. Pass `absolute_sigma=True` if each is
    already divided by its known standard deviation.
    With `jit=False` nothing is compiled, and the function may branch on values in Python.
    """
    optimize = scipy_optimize("least_squares")
    packing = Packing("least_squares", x0)
    bound = packing.bind(residuals, args)

    def vector_of(parameters: Tensor) -> Tensor:
        leaves = [as_tensor("least_squares", leaf) for leaf in tree.flatten(bound(parameters))[0]]
        parts = [real_vector(as_inexact(leaf) if is_half(leaf.dtype) else leaf) for leaf in leaves]
        if not sum(part.size for part in parts):
            raise ValueError("least_squares: the function returned no residuals; return model minus data")
        return gk.concat(parts)

    if not tol >= 0:
        raise ValueError(f"least_squares: got tol={tol}; it is a fraction, such as 1e-10")
    if max_nfev is not None and operator.index(max_nfev) < 1:
        raise ValueError(f"least_squares: got max_nfev={max_nfev}; it must be at least 1")
    box = Box(packing, bounds)
    budget = _EVALUATIONS_PER_NUMBER * box.start.size if max_nfev is None else max_nfev
    robust = None if loss == "linear" else RobustLoss(loss, f_scale)
    with np.errstate(all="ignore"):
        try:
            with rejecting_failures():
                plain = _Problem(box, vector_of, jit)
        except ValueError:
            start = gk.asarray(box.whole(box.start))  # It is no trial, so a solve that fails there says why.
            jvp(vector_of, (start,), (start,))
            raise
    # A trial point may overflow, leave the domain or make a solve fail; a nearer one is then tried.
    with np.errstate(all="ignore"), rejecting_failures():
        problem = plain if robust is None else _Problem(box, lambda vector: robust(vector_of(vector)), jit)
        run, examine = partial(problem.run, optimize, tol), partial(problem.examine, tol)
        found = converge(problem.landscape, run, examine, budget - 1, "function evaluations")
        x = box.whole(found.point.x)
        errors, jacobian = plain.residuals(x), plain.jacobian(x)
        counted = errors if robust is None else problem.residuals(x)
        is_reading = ~plain.masked(x, errors, jacobian)
    covariance = np.zeros((x.size, x.size))
    if box.free.any():
        noise = None if absolute_sigma else float(errors @ errors)
        if robust is not None and noise is not None:
            noise = robust.sum_of_squares(errors[is_reading], int(box.free.sum()))
        inflation = robust.inflation() if robust is not None and absolute_sigma else 1
        readings = jacobian[is_reading][:, box.free]
        covariance[np.ix_(box.free, box.free)] = inflation * _covariance(readings, noise, problem.epsilon)
    return LeastSquaresFit(
        packing.unpack(x),
        packing.unpack(np.sqrt(np.diagonal(covariance)), frozen=gk.zeros_like),
        float(counted @ counted / 2),
        found.success,
        found.message,
        found.spent + 1,
        errors,
        jacobian,
        covariance,
    )


class _Problem:
    """Residuals as a function of all the numbers, and half their sum of squares as a function of the free ones."""

    def __init__(self, box: Box, function: Callable[[Tensor], Tensor], jit: bool) -> None:
        prepare: Callable[..., Any] = staging.jit if jit else lambda function: function
        self.box, self._function, self._jacobian = box, prepare(function), prepare(jacfwd(function))
        self._tangent = prepare(lambda x, direction: jvp(function, (x,), (direction,))[1])
        start = box.whole(box.start)
        first = _finite("the residuals", np.asarray(self._function(gk.asarray(start))), start)
        self.epsilon = box.epsilon(first.dtype)
        self._unit = power_of_two(float(np.max(abs(first))))  # Keeps the squares from overflowing and underflowing.
        _finite("the Jacobian", np.where(box.free, self.jacobian(start), 0), start)
        self.landscape = Landscape(box, self._cost_and_gradient, self.epsilon)

    def residuals(self, vector: Array) -> Array:
        return np.array(self._function(gk.asarray(vector)), np.float64)

    def jacobian(self, vector: Array) -> Array:
        exact = np.array(self._jacobian(gk.asarray(vector)), np.float64)
        return fill_in(exact, self.residuals, vector, self.box, self.epsilon)

    def masked(self, vector: Array, residuals: Array, jacobian: Array) -> Array:
        """Which residuals `where` has replaced by zero. They are no readings, and a NaN tangent does not reach them."""
        idle: Array = (residuals == 0) & ~jacobian.any(axis=1)
        if idle.any():
            idle &= np.asarray(self._tangent(gk.asarray(vector), gk.asarray(np.full_like(vector, np.nan)))) == 0
        return idle

    def _linearized(self, x: Array) -> tuple[Array, Array]:
        vector = self.box.whole(x)
        residuals = self.residuals(vector) / self._unit
        if not np.isfinite(residuals).all():
            return residuals, np.full((residuals.size, x.size), np.nan)
        return residuals, self.jacobian(vector)[:, self.box.free] / self._unit

    def _cost_and_gradient(self, x: Array) -> tuple[float, Array]:
        residuals, jacobian = self._linearized(x)
        return float(residuals @ residuals / 2), residuals @ jacobian

    def _within_sight(self, point: Point) -> Point:
        """If the model is far smaller than the data, first move the one number that helps most, such as an amplitude.

        Otherwise the other numbers, which hardly matter yet, are thrown far away.
        """
        residuals, jacobian = self._linearized(point.x)
        lengths = np.linalg.norm(jacobian, axis=0)
        if point.x.size > FEW_PARAMETERS or np.max(lengths * abs(point.x)) > _FAR_SMALLER * np.linalg.norm(residuals):
            return point
        trials = [self.landscape.at(point.x + step) for step in np.diag(-point.gradient / lengths / lengths)]
        return min([point, *(trial for trial in trials if trial.is_finite)], key=lambda trial: trial.value)

    def run(self, optimize: Any, tol: float, origin: Point, budget: int) -> tuple[Point, int]:
        """SciPy's thresholds are absolute, so it is given numbers and residuals that start at about 1."""
        origin = self._within_sight(origin)
        box, (residuals, jacobian) = self.box, self._linearized(origin.x)
        length = float(np.linalg.norm(residuals))
        sizes = np.where(origin.x != 0, abs(origin.x), length / np.linalg.norm(jacobian, axis=0))
        units, height = np.array([power_of_two(size) for size in sizes]), power_of_two(length) * self._unit

        def scaled_jacobian(scaled: Array) -> Array:
            vector = box.whole(scaled * units)
            return _finite("the Jacobian", self.jacobian(vector)[:, box.free], vector) * units / height

        if not origin.gradient.any():
            return origin, 0
        tol = max(tol, float(np.finfo(np.float64).eps))
        found = optimize.least_squares(
            lambda scaled: self.residuals(box.whole(scaled * units)) / height,
            origin.x / units,
            scaled_jacobian,
            bounds=(box.lower / units, box.upper / units),
            x_scale="jac",
            ftol=tol,
            xtol=tol,
            gtol=tol,
            max_nfev=budget + 1,
        )
        return self.landscape.at(found.x * units), int(found.nfev) - 1  # The origin has been counted.

    def examine(self, tol: float, point: Point) -> Verdict:
        tolerance = max(math.sqrt(tol), default_tolerance(self.epsilon))
        patience = negligible_gain(self.landscape, point, tolerance)
        model = gauss_newton(self.landscape, point, self._linearized, patience)
        verdict = judge(self.landscape, point, model, tolerance)
        if (verdict.acceptable or verdict.as_predicted or verdict.dead_end == LEVEL) and not np.any(model.idle):
            return verdict
        # The Jacobian alone misses the curvature that large residuals add, which is all there is where it is singular.
        model = measured(self.landscape, point, patience)
        second = judge(self.landscape, point, model, tolerance)
        gain = point.value - (verdict.better or point).value
        if second.acceptable and gain > self.epsilon ** (3 / 4) * point.value:  # A real gain refutes any estimate.
            return Verdict(False, False, second.better or verdict.better)
        return second if second.acceptable or second.better else verdict


def _finite(what: str, values: np.ndarray, point: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        row = np.argwhere(~np.isfinite(values))[0][0]
        raise ValueError(
            f"least_squares: NaN or infinity in row {row} of {what}, at {np.array2string(point, threshold=20)}; "
            "leave gaps in the data out by indexing, as in (model - data)[~np.isnan(data)], start elsewhere or pass "
            "bounds=. gk.debug.check_numerics() finds the operation"
        )
    return values


def _covariance(jacobian: np.ndarray, sum_of_squares: float | None, precision: float) -> np.ndarray:
    """σ²(JᵀJ)⁻¹, from the singular values of J with columns of length one, so that units do not matter."""
    rows, columns = jacobian.shape
    if not rows:
        return np.full((columns, columns), np.inf)
    lengths = np.linalg.norm(jacobian, axis=0)
    lengths[lengths == 0] = 1
    _, singular, directions = np.linalg.svd(jacobian / lengths, full_matrices=rows < columns)
    rank = int(np.sum(singular > precision * columns * singular[0]))
    if sum_of_squares is not None and rows <= rank:  # An exact fit says nothing about the noise.
        return np.full((columns, columns), np.inf)
    factor = directions[:rank] / singular[:rank, None] / lengths
    covariance = factor.T @ factor * (1 if sum_of_squares is None else sum_of_squares / (rows - rank))
    free = np.linalg.norm(directions[rank:], axis=0) > np.sqrt(precision)
    covariance[free, :] = covariance[:, free] = np.inf
    return covariance
