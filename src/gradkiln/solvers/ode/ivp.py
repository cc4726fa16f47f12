"""`solve_ivp`: its arguments and its result."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.context import setting
from gradkiln.core.dtypes import DType, bool_
from gradkiln.functions import namespace as gk
from gradkiln.solvers.failures import guarded, is_rejecting
from gradkiln.solvers.ode import marching
from gradkiln.solvers.ode.events import TOO_MANY_EVENTS, Event, find_crossings, solve_to_event, traced_event
from gradkiln.solvers.ode.methods import EXPLICIT, STIFF
from gradkiln.solvers.ode.solving import Solved, solve
from gradkiln.solvers.ode.system import Controls, Operands, System
from gradkiln.solvers.unknowns import Unknowns, as_floats, require, unpacked_arguments
from gradkiln.tensors import tree
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.closures import body_of, call
from gradkiln.transforms.differentiation import stop_gradient

_METHODS = {
    **dict.fromkeys(("explicit", "rk45", "rk23", "dop853"), EXPLICIT),
    **dict.fromkeys(("stiff", "radau", "bdf", "lsoda"), STIFF),
}
_BAD_START, _BAD_TIMES, _BAD_SPAN, _COARSE_SPAN = -3, -4, -5, -6
_ROUNDINGS = 4  # By which a time may lie outside the span, as the last of np.arange(0, 0.31, 0.1) does.
_BLUR = 1e-4  # The fraction of the span by which rounding to the type of y may move its ends.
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
    TOO_MANY_EVENTS: "an event crosses zero more than max_events times; raise max_events, or shorten t_span",
    _BAD_START: "y0, or the function's result at the start, holds NaN or infinity; start where both are finite",
    _BAD_TIMES: "times must lie within t_span, and t_eval be in order from its start to its end; sort or widen them",
    _BAD_SPAN: "t_span must be finite; to run until an event, pass a late end",
    _COARSE_SPAN: "times take the type of y0, and float32 cannot resolve t_span; count from its start, or use float64",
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
    """For each event, its times and then NaN: 1 number if it is terminal, and otherwise `max_events`."""
    y_events: list[Any] | None
    """For each event, the solution then, with a first axis of that size."""
    sol: Callable[[Any], Any] | None = None
    """With `dense_output=True`, the solution as a function of a time, or of an array of times in any order."""

    @property
    def message(self) -> str:
        """The status in words."""
        return _MESSAGES[int(self.status)]


def _span(t_span: Any) -> Tensor:
    span = as_floats("solve_ivp: t_span", t_span)
    if span.shape != (2,):
        raise ValueError(f"solve_ivp: t_span has shape {span.shape}; pass (start, end), and other times as t_eval=")
    return span


def _within(span: Tensor, times: Tensor, dtype: DType) -> Tensor:
    """`times` in that type, where those that miss the span only by rounding have become its ends."""
    epsilon = max(float(np.finfo(own).eps) for own in (span.dtype, times.dtype))
    span, times = stop_gradient(gk.astype(span, dtype)), gk.astype(times, dtype)
    excess = stop_gradient(times - gk.clip(times, gk.min(span), gk.max(span)))
    return times - gk.where(abs(excess) <= _ROUNDINGS * epsilon * stop_gradient(abs(times)), excess, 0)


def _tolerance(role: str, value: Any, unknowns: Unknowns) -> Tensor:
    is_number = not isinstance(value, list | tuple | dict) and getattr(value, "shape", ()) == ()
    given = as_floats(f"solve_ivp: {role}", value) if is_number else unknowns.raveled(value, role, for_both_parts=True)
    return gk.astype(given, unknowns.vector.dtype)


def _positive(role: str, value: Any, dtype: DType) -> Tensor:
    number = gk.astype(as_floats(f"solve_ivp: {role}", value), dtype)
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
    max_events: int = 32,
) -> OdeResult:
    """Solve dy/dt = fun(t, y, *args) from y(t_span[0]) = y0, and give the solution at the times `t_eval`.

    `y0` is a number, an array of any shape or a container of them, real or complex, and `fun` returns the same.
    It is traced. Derivatives reach `y0`, the times, `args` and whatever `fun` closes over.

    `method` is "RK45", an explicit method of order 5, or "stiff", an implicit one of order 5 that uses the exact
    Jacobian. "RK23" and "DOP853" select the first, and "Radau", "BDF" and "LSODA" the second. Each step's error is kept
    below `atol + rtol * abs(y)`; the defaults are a thousandth of SciPy's. Both may be shaped like `y0`.

    `events` is a function `event(t, y, *args)` or a list of them, whose zeros are found. Each may have the attribute
    `direction`. One with `terminal = True` ends the solve; another may cross zero up to `max_events` times.

    A solve that fails, or needs more than `max_steps` steps, raises RuntimeError, except under
    `gk.rejecting_failures()`. With `dense_output=True` the result's `sol(t)` gives the solution at any times within
    the span, by taking the same steps again. `vectorized` must be false.
    """
    chosen = _METHODS.get(method.lower()) if isinstance(method, str) else None
    if chosen is None:
        raise ValueError(
            f"solve_ivp: unknown method {method!r:.40}; choose 'RK45' or 'stiff', and pass t_eval= by name"
        )
    if vectorized:
        raise ValueError("solve_ivp: vectorized=True is not supported, nor needed; write the function for one state")
    for role, limit in (("max_steps", max_steps), ("max_events", max_events)):
        if operator.index(limit) < 1:
            raise ValueError(f"solve_ivp: got {role}={limit}; it must be at least 1")
    rejects, extra, unknowns = is_rejecting(), unpacked_arguments("solve_ivp", args), Unknowns("solve_ivp", "y0", y0)
    right_side = unknowns.traced(lambda t, y: fun(t, y, *extra), numbers=1)
    y = unknowns.vector
    functions = [] if events is None else list(events) if isinstance(events, list | tuple) else [events]
    traced_events = [traced_event(function, unknowns, extra) for function in functions]

    given_span = _span(t_span)
    span = gk.astype(given_span, y.dtype)
    start, state = span[0], chosen.start(right_side, span[0], y)
    with setting(observer=None):  # What follows makes NaN and infinities on purpose.
        direction = gk.where(span[1] < start, -gk.ones_like(start), 1)
        length = abs(given_span[1] - given_span[0])
        flaws = {
            _BAD_SPAN: ~gk.all(gk.isfinite(span)),
            _COARSE_SPAN: gk.any(abs(span - given_span) > _BLUR * length) & (length > 0),
            _BAD_START: ~gk.all(gk.isfinite(y) & gk.isfinite(right_side(start, y))),
        }
        # An empty span still takes a step, whose interpolant gives the derivatives by the times.
        nudge = math.sqrt(np.finfo(y.dtype).eps) * gk.maximum(abs(start), 1)
        controls = Controls(
            gk.where(span[1] == start, start + nudge, span[1]),
            direction,
            nudge if first_step is None else _positive("first_step", first_step, y.dtype),
            _positive("max_step", max_step, y.dtype),
            _tolerance("rtol", rtol, unknowns),
            _tolerance("atol", atol, unknowns),
            *[gk.zeros((), dtype=bool_)] * 2,
        )
        require(controls.rtol > 0, "solve_ivp: rtol must be positive")
        require(controls.atol >= 0, "solve_ivp: atol cannot be negative")
        system = System(right_side.body, chosen, 2, operator.index(max_steps), rejects)
        operands = Operands(stop_gradient(controls), [start, span, *map(wrap, right_side.constants)], state)
        if first_step is None:
            operands = _with_first_step(system, operands)
    problem = _Problem(unknowns, system, operands, traced_events, max_events, flaws, gk.copy(given_span))
    times = given_span if t_eval is None else as_floats("solve_ivp: t_eval", t_eval)
    if times.ndim != 1 or not times.shape[0]:
        raise ValueError(f"solve_ivp: t_eval has shape {times.shape}; pass a vector of at least one time")
    return problem.solved(times)._replace(sol=problem.solution if dense_output else None)


@dataclass(frozen=True, eq=False)
class _Problem:
    """All of a solve but the times of its outputs, which do not change the steps."""

    unknowns: Unknowns
    system: System
    operands: Operands
    events: list[Event]
    max_events: int
    flaws: dict[int, Tensor]
    """Whether the input deserves each of these statuses."""
    span: Tensor

    def solved(self, given: Tensor) -> OdeResult:
        controls, (start, span, *closed_over), state = self.operands
        with setting(observer=None):
            times = _within(self.span, given, start.dtype)
            is_ordered = gk.all(controls.direction * gk.diff(gk.concat([span[:1], times, span[1:]])) >= 0)
            flaws = {**self.flaws, _BAD_TIMES: ~is_ordered}
            controls = controls._replace(succeeded=~gk.any(gk.stack(list(flaws.values()))))
            system = replace(self.system, outputs=operator.index(times.shape[0]))
            operands = Operands(controls, [start, times, *closed_over], state)
            solved, times, t_events, at_events = self._with_events(system, operands)
            status = solved.status
            for code, is_flawed in flaws.items():
                status = gk.where(is_flawed, code, status)
                if not system.rejects:  # Otherwise the start and the times may be a trial point's.
                    require(~is_flawed, f"solve_ivp: {_MESSAGES[code]}")
            failures = {f"solve_ivp: {text}": status == code for code, text in _MESSAGES.items() if code < 0}
            values, t_events, at_events = guarded((solved.values, t_events, at_events), failures, system.rejects)
        y, y_events = self.unknowns.nested(values.T), [self.unknowns.nested(own, 1) for own in at_events]
        return OdeResult(gk.copy(times), y, status >= 0, status, solved.steps, t_events or None, y_events or None)

    def _with_events(self, system: System, operands: Operands) -> tuple[Solved, Tensor, list[Tensor], list[Tensor]]:
        """The solve, the times of its outputs, and the times and values of each event."""
        if terminal := [event for event in self.events if event.is_terminal]:
            solved, times, t_events, y_events, until = solve_to_event(system, operands, terminal)
        else:
            solved, times, t_events, y_events = solve(system, operands), operands.constants[1], [], []
            until = gk.astype(self.span[1], times.dtype)
        operands = operands._replace(controls=operands.controls._replace(succeeded=solved.status >= 0))
        for place, event in enumerate(self.events):
            if not event.is_terminal:
                found = find_crossings(system, operands, event, until, self.max_events)
                t_events.insert(place, found.times)
                y_events.insert(place, found.values)
                status = gk.where((solved.status >= 0) & (found.status < 0), found.status, solved.status)
                solved = solved._replace(status=status)
        return solved, times, t_events, y_events

    def solution(self, t: Any) -> Any:
        """The solution, with the axes of `t` last."""
        given = as_floats("solve_ivp: the argument of sol", t)
        if not given.size:
            raise ValueError(f"solve_ivp: sol got times of shape {given.shape}; pass at least one")
        times = given.reshape(-1)
        order = gk.argsort(self.operands.controls.direction * times)
        back = gk.argsort(order).reshape(given.shape)
        ending = replace(self, events=[event for event in self.events if event.is_terminal])
        return tree.map_leaves(lambda part: part[..., back], ending.solved(times[order]).y)


def _with_first_step(system: System, operands: Operands) -> Operands:
    def estimate(flat: list[Tensor]) -> list[Tensor]:
        controls, constants, state = system.split(flat)
        return [marching.first_step(system.field(constants), constants[0], state[0], controls)]

    flat = stop_gradient(operands.flat())
    (length,) = call(body_of(estimate, list(map(read, flat))), *flat)
    return operands._replace(controls=operands.controls._replace(first_step=length))
