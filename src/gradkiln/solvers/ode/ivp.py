"""`solve_ivp`: its arguments and its result."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.context import setting
from gradkiln.core.dtypes import DType, bool_
from gradkiln.functions import namespace as gk
from gradkiln.solvers.failures import guarded, is_rejecting
from gradkiln.solvers.ode import marching
from gradkiln.solvers.ode.events import solve_to_event, traced_event
from gradkiln.solvers.ode.methods import EXPLICIT, STIFF
from gradkiln.solvers.ode.solving import solve
from gradkiln.solvers.ode.system import Controls, Operands, System
from gradkiln.solvers.unknowns import Unknowns, as_floats, extra_arguments, require
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.closures import body_of, call
from gradkiln.transforms.differentiation import stop_gradient

_METHODS = {
    **dict.fromkeys(("explicit", "rk45", "rk23", "dop853"), EXPLICIT),
    **dict.fromkeys(("stiff", "radau", "bdf", "lsoda"), STIFF),
}
_BAD_START, _BAD_TIMES, _BAD_SPAN = -3, -4, -5
_MESSAGES = {
    marching.FINISHED: "the solver reached the last time",
    marching.AT_EVENT: "an event ended the solve",
    marching.STEP_TOO_SMALL: (
        "the step size fell to the rounding of t; the solution may blow up or leave the function's domain there, or "
        "the tolerances may need float64"
    ),
    marching.TOO_MANY_STEPS: (
        "it needs more than max_steps steps; pass method='stiff' if the equation is stiff, or else raise max_steps or "
        "the tolerances"
    ),
    _BAD_START: "y0, or the function's result at the start, holds NaN or infinity; start where both are finite",
    _BAD_TIMES: "t_eval must lie within t_span, in order from its start to its end; sort it, or widen t_span",
    _BAD_SPAN: "t_span must be finite; to run until an event, pass a late end",
}


class OdeResult(NamedTuple):
    """What `solve_ivp` found. The fields have SciPy's names, and shapes that do not depend on the values."""

    t: Tensor
    """The times: `t_eval`, or else the two ends of `t_span`. Each that lies after an event has become the event's."""
    y: Any
    """The solution, nested and shaped like `y0`, with a last axis for the times."""
    success: Tensor
    """False only under `gk.rejecting_failures()`, since a failure otherwise raises."""
    status: Tensor
    """0 at the last time, 1 at an event, and negative after a failure."""
    nsteps: Tensor
    """The number of accepted steps."""
    t_events: list[Tensor] | None
    """For each event, its time with shape (1,). That is NaN unless it ended the solve."""
    y_events: list[Any] | None
    """For each event, the solution then, with a first axis of size 1."""

    @property
    def message(self) -> str:
        """The status in words."""
        return _MESSAGES[int(self.status)]


def _times(t_span: Any, t_eval: Any, dtype: DType) -> tuple[Tensor, Tensor]:
    span = gk.astype(as_floats(t_span), dtype)
    if span.shape != (2,):
        raise ValueError(f"solve_ivp: t_span has shape {span.shape}; pass (start, end), and other times as t_eval=")
    times = span if t_eval is None else gk.astype(as_floats(t_eval), dtype)
    if times.ndim != 1 or not times.shape[0]:
        raise ValueError(f"solve_ivp: t_eval has shape {times.shape}; pass a vector of at least one time")
    return span, times


def _absolute_tolerance(atol: Any, unknowns: Unknowns) -> Tensor:
    is_number = not isinstance(atol, list | tuple | dict) and getattr(atol, "shape", ()) == ()
    return gk.astype(as_floats(atol) if is_number else unknowns.raveled(atol, "atol"), unknowns.vector.dtype)


def _positive(role: str, value: Any, dtype: DType) -> Tensor:
    number = gk.astype(as_floats(value), dtype)
    if number.shape != ():
        raise ValueError(f"solve_ivp: {role} has shape {number.shape}; pass one number")
    require(number > 0, f"solve_ivp: {role} must be positive")
    return number


def solve_ivp(
    fun: Callable[..., Any],
    t_span: Any,
    y0: Any,
    method: str = "RK45",
    t_eval: Any = None,
    dense_output: bool = False,
    events: Any = None,
    vectorized: bool = False,
    args: Any = None,
    *,
    rtol: Any = 1e-6,
    atol: Any = 1e-9,
    first_step: Any = None,
    max_step: Any = math.inf,
    max_steps: int = 32_768,
) -> OdeResult:
    """Solve dy/dt = fun(t, y, *args) from y(t_span[0]) = y0, and give the solution at the times `t_eval`.

    `y0` is a number, an array of any shape or a container of them, and `fun` returns the same. It is traced once.
    Derivatives reach `y0`, the times, `args` and whatever `fun` closes over.

    `method` is "RK45", an explicit method of order 5, or "stiff", an implicit one of order 5 that uses the exact
    Jacobian. "RK23" and "DOP853" select the first, and "Radau", "BDF" and "LSODA" the second. Each step's error is kept
    below `atol + rtol * abs(y)`; the defaults are a thousandth of SciPy's. `atol` may be shaped like `y0`.

    `events` is a function `event(t, y, *args)` or a list of them, each with the attribute `terminal = True` and
    perhaps a `direction`. The first to cross zero ends the solve.

    A solve that fails, or needs more than `max_steps` steps, raises RuntimeError, except under
    `gk.rejecting_failures()`. `dense_output` and `vectorized` must be false.
    """
    chosen = _METHODS.get(method.lower()) if isinstance(method, str) else None
    if chosen is None:
        raise ValueError(
            f"solve_ivp: unknown method {method!r:.40}; choose 'RK45' or 'stiff', and pass t_eval= by name"
        )
    if dense_output:
        raise ValueError("solve_ivp: dense_output=True is not supported; pass the times that you need as t_eval=")
    if vectorized:
        raise ValueError("solve_ivp: vectorized=True is not supported, nor needed; write the function for one state")
    if operator.index(max_steps) < 1:
        raise ValueError(f"solve_ivp: got max_steps={max_steps}; it must be at least 1")
    rejects, extra, unknowns = is_rejecting(), extra_arguments("solve_ivp", args), Unknowns("solve_ivp", "y0", y0)
    right_side = unknowns.traced(lambda t, y: fun(t, y, *extra), numbers=1)
    y = unknowns.vector
    functions = [] if events is None else list(events) if isinstance(events, list | tuple) else [events]
    traced_events = [traced_event(function, unknowns, extra) for function in functions]

    span, times = _times(t_span, t_eval, y.dtype)
    start, state = span[0], chosen.start(right_side, span[0], y)
    with setting(observer=None):  # What follows makes NaN and infinities on purpose.
        direction = gk.where(span[1] < start, -gk.ones_like(start), 1)
        is_ordered = gk.all(direction * gk.diff(gk.concat([span[:1], times, span[1:]])) >= 0)
        flaws = {
            _BAD_SPAN: ~gk.all(gk.isfinite(span)),
            _BAD_TIMES: ~is_ordered,
            _BAD_START: ~gk.all(gk.isfinite(y) & gk.isfinite(right_side(start, y))),
        }
        # An empty span still takes a step, whose interpolant gives the derivatives by the times.
        nudge = math.sqrt(np.finfo(y.dtype).eps) * gk.maximum(abs(start), 1)
        controls = Controls(
            gk.where(span[1] == start, start + nudge, span[1]),
            direction,
            nudge if first_step is None else _positive("first_step", first_step, y.dtype),
            _positive("max_step", max_step, y.dtype),
            _positive("rtol", rtol, y.dtype),
            _absolute_tolerance(atol, unknowns),
            ~gk.any(gk.stack(list(flaws.values()))),
            gk.zeros((), dtype=bool_),
        )
        require(controls.atol >= 0, "solve_ivp: atol cannot be negative")
        system = System(right_side.body, chosen, operator.index(times.shape[0]), operator.index(max_steps), rejects)
        operands = Operands(stop_gradient(controls), [start, times, *map(wrap, right_side.constants)], state)
        if first_step is None:
            operands = _with_first_step(system, operands)

        t_events = y_events = None
        if traced_events:
            solved, times, t_events, at_events = solve_to_event(system, operands, traced_events)
            y_events = [unknowns.nested(vectors, 1) for vectors in at_events]
        else:
            solved = solve(system, operands)
        status = solved.status
        for code, is_flawed in flaws.items():
            status = gk.where(is_flawed, code, status)
            if not rejects:  # Otherwise the start and the times may be a trial point's.
                require(~is_flawed, f"solve_ivp: {_MESSAGES[code]}")
        failures = {f"solve_ivp: {text}": status == code for code, text in _MESSAGES.items() if code < 0}
        values, t_events = guarded((solved.values, t_events), failures, rejects)
    return OdeResult(gk.copy(times), unknowns.nested(values.T), status >= 0, status, solved.steps, t_events, y_events)


def _with_first_step(system: System, operands: Operands) -> Operands:
    def estimate(flat: list[Tensor]) -> list[Tensor]:
        controls, constants, state = system.split(flat)
        return [marching.first_step(system.field(constants), constants[0], state[0], controls)]

    flat = stop_gradient(operands.flat())
    (length,) = call(body_of(estimate, list(map(read, flat))), *flat)
    return operands._replace(controls=operands.controls._replace(first_step=length))
