"""Finding where a function of the solution crosses zero, and ending the solve there if it is terminal.

One march finds the step in which that happens. The solve with derivatives then gives that step's start, and the step
is taken again outside it, so that the event's time is the root of an ordinary function.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.dtypes import bool_, int64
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
from gradkiln.transforms.vectorizing import vmap

TOO_MANY_EVENTS = -7


class Event(NamedTuple):
    function: Converted
    """Of a time and a vector."""
    direction: float
    is_terminal: bool

    def is_crossed(self, before: Tensor, after: Tensor) -> Tensor:
        rises, falls = (before <= 0) & (after >= 0), (before >= 0) & (after <= 0)
        return rises if self.direction > 0 else falls if self.direction < 0 else rises | falls


_Watcher = Callable[[list[Tensor], Attempt, Tensor], tuple[list[Tensor], Tensor]]
"""(its notes, an attempt, which events that crosses) -> its new notes, and whether the march ends here."""


class Ending(NamedTuple):
    solved: Solved
    times: Tensor
    """Those of the outputs, where each after the event has become the event's."""
    t_events: list[Tensor]
    y_events: list[Tensor]
    until: Tensor
    """The time of the event, or else the end of the span."""


class Crossings(NamedTuple):
    """Those of an event that is not terminal, followed by NaN."""

    times: Tensor
    values: Tensor
    status: Tensor


def traced_event(function: Callable[..., Any], unknowns: Unknowns, extra: tuple[Any, ...]) -> Event:
    terminal = getattr(function, "terminal", False)
    if not callable(function) or terminal not in (False, True):
        raise ValueError(
            f"solve_ivp: got the event {getattr(function, '__name__', function)!r} with terminal={terminal!r}; pass a "
            "function, whose attribute terminal is True or False if it has one"
        )
    shape, dtype = read(unknowns.vector).type

    def on_vector(t: Tensor, y: Tensor) -> Tensor:
        value = as_floats("solve_ivp: an event's result", function(t, unknowns.nested(y), *extra), dtype)
        if value.size != 1:
            raise ValueError(f"solve_ivp: an event returned shape {value.shape}; return one number, or list events")
        return gk.astype(value.reshape(()), dtype)

    traced = convert("solve_ivp", on_vector, [((), dtype), (shape, dtype)])
    return Event(traced, getattr(function, "direction", 0), bool(terminal))


def _watched(
    system: System, operands: Operands, until: Tensor, events: Sequence[Event], watcher: _Watcher, blank: list[Tensor]
) -> list[Tensor]:
    """The status and the notes of a march whose steps are the solve's."""
    controls, (start, _, *closed_over), state = operands
    flat = Operands(controls, [start, until[None], *closed_over], state).flat()
    count, single = len(flat), replace(system, outputs=1)

    def run(inputs: list[Tensor]) -> list[Tensor]:
        own, remaining = single.split(inputs[:count]), iter(inputs[count:])
        constants = [[next(remaining) for _ in event.function.constants] for event in events]

        def levels(t: Tensor, y: Tensor) -> list[Tensor]:
            return [call(event.function.body, *closed, t, y)[0] for event, closed in zip(events, constants)]

        def note(notes: Any, attempt: Attempt) -> Any:
            before, after = notes[0], levels(attempt.stop, attempt.state[0])
            crossed = gk.stack(list(map(Event.is_crossed, events, before, after))) & attempt.is_accepted
            noted, ends = watcher(notes[1], attempt, crossed)
            return (choose(attempt.is_accepted, after, before), noted), ends

        end = march(single, own, note, (levels(own.constants[0], own.state[0]), list(remaining)))
        return [end.status, *end.notes[1]]

    nodes = [*map(read, flat), *[node for event in events for node in event.function.constants], *map(read, blank)]
    return call(body_of(run, nodes), *stop_gradient(list(map(wrap, nodes))))


def _bisect(function: Callable[[Tensor], Tensor], zero: Tensor) -> Tensor:
    """The first fraction that is at or past the sign change in [0, 1]."""
    sign = gk.sign(function(zero))

    def halve(_: Tensor, ends: Any) -> Any:
        middle = (ends[0] + ends[1]) / 2
        return choose(sign * function(middle) > 0, [middle, ends[1]], [ends[0], middle])

    return gk.where(sign == 0, 0, fori_loop(0, np.finfo(zero.dtype).nmant + 1, halve, [zero, zero + 1])[1])


def _fraction(event: Event, is_crossed: Tensor, t: Tensor, h: Tensor, polynomial: Sequence[Tensor]) -> Tensor:
    """Of the step from t to t + h, at which the event crosses zero."""

    def level(fraction: Tensor) -> Tensor:
        value = event.function(t + fraction * h, interpolate(polynomial, fraction))
        return gk.where(is_crossed, value, fraction - 1)

    found: Tensor = custom_root(level, gk.zeros_like(t), _bisect, lambda linear, y: y / linear(gk.ones_like(t)))
    return found


def _polynomial(system: System, operands: Operands, t: Tensor, h: Tensor, y: Tensor) -> list[Tensor]:
    field = system.field(operands.constants)
    return system.method.step(field, t, h, system.method.start(field, t, y)).polynomial


def find_crossings(system: System, operands: Operands, event: Event, until: Tensor, most: int) -> Crossings:
    """Up to the time `until`, and with room for `most` of them."""
    controls, (start, _, *closed_over), state = operands

    def note(notes: list[Tensor], attempt: Attempt, crossed: Tensor) -> Any:
        """The rows that are still free repeat the last step with a crossing, so the times stay in order."""
        count, ends = notes
        is_written = crossed[0] & (gk.arange(most + 1) >= count)
        ends = gk.where(is_written[:, None], gk.stack([attempt.place.t, attempt.stop]), ends)
        count = count + gk.astype(crossed[0], int64)
        return [count, ends], count > most

    blank = [gk.zeros((), dtype=int64), gk.broadcast_to(start, (most + 1, 2))]
    status, count, ends = _watched(system, operands, until, [event], note, blank)
    operands = Operands(controls, [start, gk.concat([ends[:, 0], ends[-1, 1:]]), *closed_over], state)
    starts = solve(replace(system, outputs=most + 2), operands).values[:-1]

    def locate(is_crossed: Tensor, t: Tensor, h: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        polynomial = _polynomial(system, operands, t, h, y)
        fraction = _fraction(event, is_crossed, t, h, polynomial)
        return t + fraction * h, interpolate(polynomial, fraction)

    is_crossed = gk.arange(most + 1) < count
    times, values = vmap(locate)(is_crossed, ends[:, 0], ends[:, 1] - ends[:, 0], starts)
    is_found = is_crossed & (controls.direction * (times - until) <= 0)
    times, values = gk.where(is_found, times, math.nan), gk.where(is_found[:, None], values, math.nan)
    return Crossings(times[:-1], values[:-1], gk.where(is_found[-1], TOO_MANY_EVENTS, status))


def solve_to_event(system: System, operands: Operands, events: Sequence[Event]) -> Ending:
    controls, (start, times, *closed_over), state = operands

    def note(_: list[Tensor], attempt: Attempt, crossed: Tensor) -> Any:
        return [attempt.place.t, attempt.stop, crossed], gk.any(crossed)

    blank = [start, start, gk.zeros(len(events), dtype=bool_)]
    status, t, stop, crossed = _watched(system, operands, controls.end, events, note, blank)
    is_late = controls.direction * (times - t) > 0
    # The solve covers the last step too, so that a derivative finds a jump of the function there.
    early_times = gk.concat([gk.where(is_late, t, times), t[None], stop[None]])
    operands = Operands(controls._replace(succeeded=status >= 0), [start, early_times, *closed_over], state)
    solved = solve(replace(system, outputs=system.outputs + 2), operands)
    h = stop - t
    polynomial = _polynomial(system, operands, t, h, solved.values[-2])
    fractions = gk.stack([_fraction(event, crossed[index], t, h, polynomial) for index, event in enumerate(events)])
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
        gk.where(gk.any(crossed), t_event, controls.end),
    )
