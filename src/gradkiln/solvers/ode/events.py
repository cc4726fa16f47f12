"""Ending a solve where a function of the solution crosses zero.

One march finds the step in which that happens. The solve with derivatives then gives that step's start, and the step
is taken again outside it, so that the event's time is the root of an ordinary function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.dtypes import bool_
from gradkiln.functions import namespace as gk
from gradkiln.solvers.ode.marching import Attempt, march
from gradkiln.solvers.ode.methods import interpolate
from gradkiln.solvers.ode.solving import Solved, solve
from gradkiln.solvers.ode.system import Operands, System, choose
from gradkiln.solvers.unknowns import Unknowns, as_floats
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.closures import Converted, body_of, call, convert
from gradkiln.transforms.control_flow import fori_loop
from gradkiln.transforms.custom.implicit import custom_root
from gradkiln.transforms.differentiation import stop_gradient


class Event(NamedTuple):
    function: Converted
    """Of a time and a vector."""
    direction: float

    def is_crossed(self, before: Tensor, after: Tensor) -> Tensor:
        rises, falls = (before <= 0) & (after >= 0), (before >= 0) & (after <= 0)
        return rises if self.direction > 0 else falls if self.direction < 0 else rises | falls


class Ending(NamedTuple):
    solved: Solved
    times: Tensor
    """Those of the outputs, where each after the event has become the event's."""
    t_events: list[Tensor]
    y_events: list[Tensor]


def traced_event(function: Callable[..., Any], unknowns: Unknowns, extra: tuple[Any, ...]) -> Event:
    if not callable(function) or getattr(function, "terminal", False) != 1:
        raise ValueError(
            f"solve_ivp: got the event {getattr(function, '__name__', function)!r}, but only a function whose first "
            "zero ends the solve is supported; set its attribute, as in event.terminal = True"
        )
    shape, dtype = read(unknowns.vector).type

    def on_vector(t: Tensor, y: Tensor) -> Tensor:
        value = as_floats(function(t, unknowns.nested(y), *extra), dtype)
        if value.size != 1:
            raise ValueError(f"solve_ivp: an event returned shape {value.shape}; return one number, or list events")
        return gk.astype(value.reshape(()), dtype)

    return Event(convert("solve_ivp", on_vector, [((), dtype), (shape, dtype)]), getattr(function, "direction", 0))


def _last_step(system: System, operands: Operands, events: Sequence[Event]) -> list[Tensor]:
    """The status of a march to the end or to an event, the two ends of its last step, and which events it crosses."""
    controls, (start, _, *closed_over), state = operands
    flat = Operands(controls, [start, controls.end[None], *closed_over], state).flat()
    count, single = len(flat), replace(system, outputs=1)

    def run(inputs: list[Tensor]) -> list[Tensor]:
        own, remaining = single.split(inputs[:count]), iter(inputs[count:])
        constants = [[next(remaining) for _ in event.function.constants] for event in events]

        def levels(t: Tensor, y: Tensor) -> list[Tensor]:
            return [call(event.function.body, *closed, t, y)[0] for event, closed in zip(events, constants)]

        def note(notes: Any, attempt: Attempt) -> Any:
            before, after = notes[0], levels(attempt.stop, attempt.state[0])
            crossed = gk.stack(list(map(Event.is_crossed, events, before, after))) & attempt.is_accepted
            return (choose(attempt.is_accepted, after, before), attempt.place.t, attempt.stop, crossed), gk.any(crossed)

        t = own.constants[0]
        end = march(single, own, note, (levels(t, own.state[0]), t, t, gk.zeros(len(events), dtype=bool_)))
        return [end.status, *end.notes[1:]]

    nodes = [*map(read, flat), *[node for event in events for node in event.function.constants]]
    return call(body_of(run, nodes), *stop_gradient(list(map(wrap, nodes))))


def _bisect(function: Callable[[Tensor], Tensor], zero: Tensor) -> Tensor:
    """The first fraction that is at or past the sign change in [0, 1]."""
    sign = gk.sign(function(zero))

    def halve(_: Tensor, ends: Any) -> Any:
        middle = (ends[0] + ends[1]) / 2
        return choose(sign * function(middle) > 0, [middle, ends[1]], [ends[0], middle])

    return gk.where(sign == 0, 0, fori_loop(0, np.finfo(zero.dtype).nmant + 1, halve, [zero, zero + 1])[1])


def solve_to_event(system: System, operands: Operands, events: Sequence[Event]) -> Ending:
    controls, (start, times, *closed_over), state = operands
    status, t, stop, crossed = _last_step(system, operands, events)
    is_late = controls.direction * (times - t) > 0
    # The solve covers the last step too, so that a derivative finds a jump of the function there.
    early_times = gk.concat([gk.where(is_late, t, times), t[None], stop[None]])
    operands = Operands(controls._replace(succeeded=status >= 0), [start, early_times, *closed_over], state)
    solved = solve(replace(system, outputs=system.outputs + 2), operands)
    field, h = system.field(operands.constants), stop - t
    polynomial = system.method.step(field, t, h, system.method.start(field, t, solved.values[-2])).polynomial

    def crossing(event: Event, is_crossed: Tensor) -> Tensor:
        def level(fraction: Tensor) -> Tensor:
            value = event.function(t + fraction * h, interpolate(polynomial, fraction))
            return gk.where(is_crossed, value, fraction - 1)

        return custom_root(level, gk.zeros_like(t), _bisect, lambda linear, y: y / linear(gk.ones_like(t)))

    fractions = gk.stack([crossing(event, crossed[index]) for index, event in enumerate(events)])
    is_first = crossed & (gk.arange(len(events)) == gk.argmin(gk.where(crossed, fractions, math.inf)))
    fraction = gk.sum(gk.where(is_first, fractions, 0))
    t_event, y_event = t + fraction * h, interpolate(polynomial, fraction)

    is_after = gk.any(crossed) & (controls.direction * (times - t_event) > 0)
    late = interpolate(polynomial, (gk.where(is_late & ~is_after, times - t, 0) / h)[:, None])
    values = gk.where(is_after[:, None], y_event, gk.where(is_late[:, None], late, solved.values[:-2]))
    return Ending(
        solved._replace(values=values, status=gk.where((status < 0) | (solved.status >= 0), status, solved.status)),
        gk.where(is_after, t_event, times),
        [gk.where(is_first[index], t_event, math.nan)[None] for index in range(len(events))],
        [gk.where(is_first[index], y_event, math.nan)[None] for index in range(len(events))],
    )
