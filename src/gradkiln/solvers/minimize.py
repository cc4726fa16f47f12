"""Finding the minimum or maximum of a function of nested parameters."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gradkiln.functions import namespace as gk
from gradkiln.solvers import constrained, descent, scipy_methods
from gradkiln.solvers.callbacks import Stopped, reporter
from gradkiln.solvers.constraints import Constraints
from gradkiln.solvers.failures import rejecting_failures
from gradkiln.solvers.flatten import Packing
from gradkiln.solvers.landscape import Box
from gradkiln.solvers.unknowns import as_floats
from gradkiln.tensors.operands import as_tensor
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.differentiation import grad

__all__ = ["Optimum", "maximize", "minimize"]


@dataclass(frozen=True)
class Optimum:
    """Where `minimize` or `maximize` stopped. The fields have SciPy's names."""

    x: Any
    """The parameters, nested as the starting point was."""
    fun: float
    """The function's value there."""
    success: bool
    """Whether `x` passes a test of optimality that does not depend on units."""
    message: str
    """Why it stopped."""
    nit: int
    """The number of iterations."""


def minimize(
    function: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str = "l-bfgs",
    *,
    lr: float | None = None,
    steps: int | None = None,
    tol: float | None = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    jit: bool = True,
) -> Optimum:
    """Find a local minimum of `function(x, *args)`, starting from `x0`, which may be nested.

    `method` is "gd" (gradient descent) or "adam", which need a rate `lr` and a number of `steps`, run as one native
    call, and stop early only if `tol` is given. Or it is one of SciPy's: "l-bfgs" (the default), "bfgs", "cg",
    "newton-cg", "trust-ncg", "trust-krylov", "trust-exact", "trust-constr" or "slsqp". For these `steps` is a limit,
    and `options` go to SciPy, which sees the problem rescaled to units of its own.

    `success` means that the minimum is estimated to lie within `tol` of each parameter, as a fraction of it. That is
    1e-5 by default, and 3e-4 in float32.

    `bounds` is (lower, upper), each None, a number, or nested like `x0`; or a list of such pairs, one per number.
    Equal bounds hold a number fixed.

    `constraints` is `{"type": "eq", "fun": g}` for g(x) = 0, `{"type": "ineq", "fun": g}` for g(x) >= 0, SciPy's
    `LinearConstraint` or `NonlinearConstraint`, or a list of these. "slsqp" then replaces the default method.

    `callback(x)` is called after each step, and may raise StopIteration. If its parameter is named
    `intermediate_result`, it gets an object with `x`, `fun` and `nit`.

    With `jit=False` nothing is compiled, and the function may branch on values in Python.
    """
    return _optimize(
        "minimize", function, x0, args, method, lr, steps, tol, bounds, constraints, callback, options, jit
    )


def maximize(
    function: Callable[..., Any],
    x0: Any,
    args: Any = (),
    method: str = "l-bfgs",
    *,
    lr: float | None = None,
    steps: int | None = None,
    tol: float | None = None,
    bounds: Any = None,
    constraints: Any = (),
    callback: Callable[..., Any] | None = None,
    options: Mapping[str, Any] | None = None,
    jit: bool = True,
) -> Optimum:
    """Find a local maximum. The arguments are those of `minimize`."""
    found = _optimize(
        "maximize", function, x0, args, method, lr, steps, tol, bounds, constraints, callback, options, jit
    )
    return replace(found, fun=-found.fun)


def _optimize(
    name: str,
    function: Callable[..., Any],
    x0: Any,
    args: Any,
    method: str,
    lr: float | None,
    steps: int | None,
    tol: float | None,
    bounds: Any,
    constraints: Any,
    callback: Callable[..., Any] | None,
    options: Mapping[str, Any] | None,
    jit: bool,
) -> Optimum:
    packing = Packing(name, x0)
    bound = packing.bind(function, args)

    def objective(vector: Tensor) -> Tensor:
        value = as_floats(f"{name}: the function's result", as_tensor(name, bound(vector)))
        if any(size != 1 for size in value.shape):
            raise ValueError(
                f"{name}: the function returned shape {value.shape}; return one number, or fit residuals with "
                "gk.least_squares"
            )
        return -value.reshape(()) if name == "maximize" else value.reshape(())

    if steps is not None and operator.index(steps) < 0:
        raise ValueError(f"{name}: got steps={steps}; it cannot be negative")
    if tol is not None and not tol >= 0:
        raise ValueError(f"{name}: got tol={tol}; it is a fraction of each parameter, such as 1e-8")
    box = Box(packing, bounds)
    limits = Constraints(packing, () if constraints is None else constraints)
    key = "slsqp" if limits and method == "l-bfgs" else str(method).lower()
    sign = -1 if name == "maximize" else 1
    report = None if callback is None else reporter(name, callback, lambda x: packing.unpack(box.whole(x)), sign)
    if limits and key not in constrained.METHODS:
        raise ValueError(f"{name}: method {method!r} takes no constraints; use 'slsqp' or 'trust-constr'")
    if key in descent.METHODS:
        if lr is None or steps is None or not lr > 0:
            raise ValueError(f"{name}: method {method!r} needs a positive rate and a count, as in lr=0.01, steps=1000")
        if options:
            raise ValueError(f"{name}: options= is for SciPy's methods; {method!r} takes lr=, steps= and tol=")
        solve = partial(descent.descend, packing, box, objective, key, float(lr), steps, tol, jit, report)
    elif key in scipy_methods.METHODS or key in constrained.METHODS:
        if lr is not None:
            raise ValueError(f"{name}: method {key!r} chooses its own steps; drop lr=, or pass method='gd' or 'adam'")
        if bounds is not None and key not in constrained.METHODS and not scipy_methods.METHODS[key].takes_bounds:
            raise ValueError(f"{name}: method {method!r} takes no bounds; use 'l-bfgs', 'trust-constr', 'gd' or 'adam'")
        if steps is not None and "maxiter" in (options or {}):
            raise ValueError(f"{name}: got both steps= and options['maxiter'], which mean the same; pass one")
        settings = tol, {"maxiter": steps, **(options or {})}, jit, report
        if limits or key not in scipy_methods.METHODS:
            solve = partial(constrained.solve, name, box, objective, limits, key, *settings)
        else:
            solve = partial(scipy_methods.solve, name, box, objective, scipy_methods.METHODS[key], *settings)
    else:
        known = ", ".join({**descent.METHODS, **scipy_methods.METHODS, **constrained.METHODS})
        raise ValueError(f"{name}: unknown method {method!r}; choose one of {known}")
    with np.errstate(all="ignore"):  # A trial point may overflow or leave the domain; a nearer one is then tried.
        try:
            with rejecting_failures():
                found = solve()
        except Stopped as stopped:
            x, value, count = stopped.progress
            return Optimum(x, value, False, "the callback raised StopIteration", count)
        # The start is no trial, so a solve that fails there says why.
        if not found.point.is_finite and not found.spent:
            (grad(objective) if math.isfinite(found.point.value) else objective)(gk.asarray(box.whole(box.start)))
    return Optimum(
        packing.unpack(box.whole(found.point.x)), found.point.value, found.success, found.message, found.spent
    )
