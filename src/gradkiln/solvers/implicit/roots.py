"""Roots of systems of equations, by Newton's method within Powell's dogleg trust region."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.context import setting
from gradkiln.core.dtypes import int64
from gradkiln.functions import namespace as gk
from gradkiln.functions.linalg.systems import solve
from gradkiln.solvers.failures import guarded, is_rejecting
from gradkiln.solvers.unknowns import Unknowns, extra_arguments, iterated, norm, relative_tolerance, require
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.control_flow import cond, while_loop
from gradkiln.transforms.custom.implicit import at_root
from gradkiln.transforms.differentiation import jacfwd

_FOUND, _STALLED, _OUT_OF_STEPS, _BAD_START, _RUNNING = 0, -1, -2, -3, 1
_MESSAGES = {
    _FOUND: "the estimated distance to the root is within the tolerance",
    _STALLED: "no step brings the function closer to zero; there may be no root nearby, so start elsewhere",
    _OUT_OF_STEPS: "it found no root within its limit of steps; start closer to one, or raise steps=",
    _BAD_START: "x0, or the function's result there, holds NaN or infinity; start where both are finite",
}
_FIRST_RADIUS = 100  # In sizes of the start.
# Fractions of the predicted gain: a step is kept above the first. The radius shrinks below the second, and grows above
# the third.
_ENOUGH, _POOR, _GOOD = 1e-4, 0.25, 0.75
_CONTRACTION = 0.4  # Newton's step cuts the residual by 1 / e or more, even at a multiple root.
_ROUNDINGS = 4


class Root(NamedTuple):
    """What `root` found. The fields have SciPy's names."""

    x: Any
    """The root, nested as the starting point was."""
    fun: Any
    """The function's result there."""
    success: Tensor
    """False only under `gk.rejecting_failures()`, since a failure otherwise raises."""
    status: Tensor
    """0, or negative after a failure."""
    nit: Tensor
    """The number of iterations."""

    @property
    def message(self) -> str:
        """The status in words."""
        return _MESSAGES[int(self.status)]


class _Search(NamedTuple):
    status: Tensor
    steps: Tensor
    x: Tensor
    residuals: Tensor
    scales: Tensor
    """The greatest length that each column of the Jacobian has had."""
    radius: Tensor


def _dogleg(jacobian: Tensor, residuals: Tensor, newton: Tensor, radius: Tensor) -> Tensor:
    """Down the gradient to the model's least value on that line, then towards Newton's point, for at most `radius`."""
    gradient = residuals @ jacobian
    downhill = -gradient / norm(gradient)
    distance = norm(gradient) / norm(jacobian @ downhill) ** 2
    corner = distance * downhill
    onward = (newton - corner) / norm(newton - corner)
    along = corner @ onward / radius
    bent = corner + onward * radius * (gk.sqrt(along * along + 1 - (distance / radius) ** 2) - along)
    return gk.where(norm(newton) <= radius, newton, gk.where(distance >= radius, radius * downhill, bent))


def _search(function: Callable[[Tensor], Tensor], x0: Tensor, tol: Tensor, limit: int) -> list[Tensor]:
    """Equations and unknowns are both rescaled, so that their units do not matter."""
    epsilon = float(np.finfo(x0.dtype).eps)

    def slopes(x: Tensor) -> Tensor:
        exact = jacfwd(function)(x)
        return gk.where(gk.isfinite(exact), exact, 0)

    first, first_slopes = function(x0), abs(slopes(x0))
    heights = abs(first) + first_slopes @ abs(x0)
    heights = gk.where(heights > 0, heights, gk.max(first_slopes, axis=1))
    heights = gk.where(heights > 0, heights, 1)

    def step(now: _Search) -> _Search:
        x, residuals = now.x, now.residuals
        unscaled = slopes(x) / heights[:, None]
        scales = gk.maximum(now.scales, norm(unscaled))
        units = 1 / gk.where(scales > 0, scales, 1)
        jacobian, length = unscaled * units, norm(residuals)
        exact = solve(jacobian, -residuals)

        def damped() -> Tensor:
            ridge = math.sqrt(epsilon) * gk.eye(x.shape[0], dtype=x.dtype)
            return solve(jacobian.T @ jacobian + ridge, -residuals @ jacobian)

        newton = cond(gk.all(gk.isfinite(exact)), lambda: exact, damped)
        radius = gk.where(now.steps > 0, now.radius, _FIRST_RADIUS * gk.maximum(norm(x / units), length))
        # At a stationary point, as 0 is of x² - 2, the model has no way down. Ever shorter steps then look for one.
        is_flat = gk.all(residuals @ jacobian == 0) & (length > 0)
        aside = gk.sqrt(gk.arange(x.shape[0], dtype=x.dtype) + 1) * gk.where(now.steps % 2 == 0, radius, -radius)
        move = gk.where(is_flat, aside / x.shape[0], _dogleg(jacobian, residuals, newton, radius))
        trial = x + move * units
        reached = function(trial) / heights
        predicted = 1 - (norm(residuals + jacobian @ move) / length) ** 2
        quality = (1 - (norm(reached) / length) ** 2) / gk.where(is_flat, 1, predicted)
        # Judged by the next Newton step, progress in one equation is not hidden by the rounding of another.
        contracts = (norm(exact) <= radius) & (norm(solve(jacobian, reached)) <= _CONTRACTION * norm(exact))
        is_taken = contracts | ((quality > _ENOUGH) & (is_flat | (predicted > 0)))
        radius = gk.where(contracts | (quality > _GOOD), gk.maximum(radius, 2 * norm(move)), radius)
        radius = gk.where(contracts | (quality > _POOR), radius, _POOR * norm(move))

        sizes = gk.maximum(abs(x), math.sqrt(epsilon) * abs(x0))  # No number is within a fraction of itself from zero.
        is_close = (norm(exact) <= tol * norm(sizes / units)) & gk.all(abs(residuals) <= tol * (abs(unscaled) @ sizes))
        is_rounding = gk.all(abs(residuals) <= _ROUNDINGS * epsilon * (abs(unscaled) @ abs(x)))
        is_level = gk.where(is_flat, norm(reached) == length, ~(predicted > epsilon))
        is_stalled = ~is_taken & (is_level | gk.all(trial == x))
        status = gk.where(is_stalled, _STALLED, gk.where(now.steps + 1 < limit, _RUNNING, _OUT_OF_STEPS))
        status = gk.where(is_rounding | (is_close & (contracts | is_stalled)), _FOUND, status)
        x, residuals = gk.where(is_taken, trial, x), gk.where(is_taken, reached, residuals)
        return _Search(status, now.steps + 1, x, residuals, scales, radius)

    zero = gk.zeros((), dtype=int64)
    status = gk.where(gk.all(gk.isfinite(first) & gk.isfinite(x0)), zero + _RUNNING, _BAD_START)
    start = _Search(status, zero, x0, first / heights, gk.zeros_like(x0), gk.zeros_like(tol))
    return list(while_loop(lambda now: now.status == _RUNNING, step, start)[:3])


def dense_solve(linear: Callable[[Tensor], Tensor], side: Tensor) -> Tensor:
    return solve(jacfwd(linear)(gk.zeros_like(side)), side)


def root(fun: Callable[..., Any], x0: Any, args: Any = (), *, tol: Any = None, steps: int = 200) -> Root:
    """Find x with `fun(x, *args) = 0`, starting from `x0`. Both may be nested, and must hold equally many numbers.

    The method is Newton's, with the exact Jacobian, in a trust region. It ends with a Newton step that is smaller than
    the fraction `tol` of x: by default 1.5e-8, or 3e-4 in float32. Derivatives reach `args` and whatever `fun` closes
    over, by the implicit function theorem.

    If it finds no root within `steps` iterations it raises RuntimeError, except under `gk.rejecting_failures()`.
    """
    if operator.index(steps) < 1:
        raise ValueError(f"root: got steps={steps}; it must be at least 1")
    rejects, extra, unknowns = is_rejecting(), extra_arguments("root", args), Unknowns("root", "x0", x0)
    layouts: list[Unknowns] = []

    def ravel(result: Any) -> Tensor:
        layouts.append(Unknowns("root", "the function's result", result))
        if layouts[-1].vector.shape != unknowns.vector.shape:
            raise ValueError(
                f"root: the function returned {layouts[-1].vector.size} numbers for {unknowns.vector.size} in x0; "
                "return one for each unknown, or fit them with gk.least_squares"
                + (". A complex number counts as two" if any(unknowns.are_complex + layouts[-1].are_complex) else "")
            )
        return layouts[-1].vector

    equation = unknowns.traced(lambda x: fun(x, *extra), ravel=ravel)
    tolerance = relative_tolerance("root: tol", tol, unknowns.vector.dtype)
    status, count, found = iterated(partial(_search, limit=steps), equation, unknowns.vector, tolerance)
    with setting(observer=None):
        if not rejects:
            require(status != _BAD_START, f"root: {_MESSAGES[_BAD_START]}")
        failures = {f"root: {text}": status == code for code, text in _MESSAGES.items() if code < 0}
        x = guarded(at_root("root", equation, found, dense_solve), failures, rejects)
    return Root(unknowns.nested(x), layouts[-1].nested(equation(x)), status == _FOUND, status, count)
