"""Fixed points, by iteration."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gradkiln.core.context import setting
from gradkiln.core.dtypes import bool_, int64
from gradkiln.functions import namespace as gk
from gradkiln.solvers.failures import guarded, is_rejecting, rejecting_failures
from gradkiln.solvers.implicit.krylov import gmres
from gradkiln.solvers.implicit.roots import dense_solve
from gradkiln.solvers.unknowns import Unknowns, iterated, norm, relative_tolerance, unpacked_arguments
from gradkiln.tensors.tensor import Tensor, read
from gradkiln.transforms.closures import convert
from gradkiln.transforms.control_flow import while_loop
from gradkiln.transforms.custom.implicit import at_root

_MOST_DENSE = 128  # Unknowns. For more, a derivative is solved without forming the Jacobian.
_ROUNDINGS = 4


def _iterate(function: Callable[[Tensor], Tensor], x0: Tensor, tol: Tensor, limit: int) -> list[Tensor]:
    """The fixed point, and whether it was found."""
    epsilon = float(np.finfo(x0.dtype).eps)

    def step(state: Any) -> Any:
        count, x, before, _ = state
        reached = function(x)
        change = abs(reached - x)
        length, sizes = norm(change), gk.maximum(abs(reached), math.sqrt(epsilon) * abs(x0))
        # If each change is a fixed fraction of the last, those still to come add up to this one over (1 - fraction).
        allowed = tol * gk.maximum(1 - length / before, 0) * sizes
        is_close = gk.all(change <= gk.maximum(allowed, _ROUNDINGS * epsilon * sizes))
        # Rounding mixes the numbers, so one near zero may never settle to a fraction of itself.
        is_noise = (length >= before) & (count > 0) & (length <= _ROUNDINGS * epsilon * norm(sizes))
        return count + 1, reached, length, (is_close | is_noise) & gk.isfinite(length)

    start = gk.zeros((), dtype=int64), x0, gk.full_like(tol, float(np.finfo(x0.dtype).tiny)), gk.zeros((), dtype=bool_)
    _, x, _, is_found = while_loop(lambda own: (own[0] < limit) & gk.isfinite(own[2]) & ~own[3], step, start)
    return [x, is_found]


def fixed_point(func: Callable[..., Any], x0: Any, args: Any = (), xtol: Any = None, maxiter: int = 10_000) -> Any:
    """The x with `func(x, *args) = x`, by applying `func` again and again to `x0`, which may be nested.

    It stops once each number is estimated to lie within the fraction `xtol` of its limit: by default 1.5e-8, or 3e-4 in
    float32. Derivatives reach `args` and whatever `func` closes over, by the implicit function theorem.

    If `maxiter` iterations do not suffice it raises RuntimeError. Under `gk.rejecting_failures()`, x is then NaN.
    """
    if operator.index(maxiter) < 1:
        raise ValueError(f"fixed_point: got maxiter={maxiter}; it must be at least 1")
    rejects, extra = is_rejecting(), unpacked_arguments("fixed_point", args)
    unknowns = Unknowns("fixed_point", "x0", x0)
    function = unknowns.traced(lambda x: func(x, *extra))
    tolerance = relative_tolerance("fixed_point: xtol", xtol, unknowns.vector.dtype)
    found, is_found = iterated(partial(_iterate, limit=maxiter), function, unknowns.vector, tolerance)

    def matrix_free_solve(linear: Callable[[Tensor], Tensor], side: Tensor) -> Tensor:
        with rejecting_failures():
            x, info = gmres(linear, side, rtol=tolerance, maxiter=maxiter)
        message = "fixed_point: the linear system of its derivative did not converge; raise xtol, or use gk.root"
        solved: Tensor = guarded(x, {message: info != 0}, rejects)
        return solved

    message = (
        f"fixed_point: the iteration diverged, or did not settle within maxiter={maxiter}; raise maxiter, or solve "
        "func(x) - x = 0 with gk.root, which needs no contraction"
    )
    with setting(observer=None):
        equation = convert("fixed_point", lambda x: function(x) - x, [read(found).type])
        x = at_root("fixed_point", equation, found, dense_solve if found.size <= _MOST_DENSE else matrix_free_solve)
        return unknowns.nested(guarded(x, {message: ~is_found}, rejects))
