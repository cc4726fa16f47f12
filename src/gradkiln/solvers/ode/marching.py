"""The loop that chooses the steps and takes them. Nothing is differentiated through it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.dtypes import bool_, float32, int64, is_complex, is_half
from gradkiln.functions import namespace as gk
from gradkiln.primitives.control.body_rules import pick
from gradkiln.solvers.ode.methods import ORDER, Field
from gradkiln.solvers.ode.system import Controls, Operands, System, Window, choose, pushed, with_rows
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.control_flow import cond, while_loop

FINISHED, AT_EVENT, STEP_TOO_SMALL, TOO_MANY_STEPS, _RUNNING = 0, 1, -1, -2, 2

_SAFETY = 0.9
_LEAST_FACTOR, _MOST_FACTOR = 0.2, 10.0
_SHORTEST_STEP = 8  # In roundings of the time.
_BLIND_FIRST_STEP = 1e-6  # As a fraction of the span, if the start says nothing about the scale of time.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2  # Its multiples never repeat, so the probe shares no symmetry.


class Place(NamedTuple):
    """All that a step starts from."""

    t: Tensor
    served: Tensor
    state: list[Tensor]

    def after(self, stop: Tensor, window: Window, state: Sequence[Tensor], is_taken: Tensor) -> Place:
        moves = is_taken & ~window.repeats
        served = self.served + gk.sum(gk.astype(window.is_inside & is_taken, int64))
        return Place(gk.where(moves, stop, self.t), served, choose(moves, state, self.state))


class Attempt(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    """How many steps were accepted before it."""
    place: Place
    stop: Tensor
    state: list[Tensor]
    error: Tensor
    is_accepted: Tensor


Watcher = Callable[[Any, Attempt], tuple[Any, Any]]
"""(its notes, an attempt) -> its new notes, and whether the loop ends here."""


class March(NamedTuple):
    status: Tensor
    count: Tensor  # type: ignore[assignment]
    place: Place
    length: Tensor
    was_rejected: Tensor
    values: list[Tensor]
    """With a last row that takes whatever is not wanted."""
    probe: list[Tensor]
    notes: Any


def _norm(vector: Tensor) -> Tensor:
    return gk.sqrt(gk.mean(vector * vector))


def first_step(field: Field, t: Tensor, y: Tensor, controls: Controls) -> Tensor:
    """A length from the first two derivatives, by Hairer, Nørsett and Wanner's rule."""
    scale, span, slope = controls.atol + controls.rtol * abs(y), abs(controls.end - t), field(t, y)
    scale = gk.where(scale > 0, scale, math.inf)
    size, speed = _norm(y / scale), _norm(slope / scale)
    blind = _BLIND_FIRST_STEP * span
    trial = gk.minimum(gk.where((size > 1e-5) & (speed * span > 1e-5), 0.01 * size / speed, blind), span)
    later = field(t + controls.direction * trial, y + controls.direction * trial * slope)
    change = gk.maximum(speed, _norm((later - slope) / scale) / trial)
    length = gk.minimum(100 * trial, (0.01 / change) ** (1 / ORDER))
    return gk.where(length > 0, length, blind)


def _error_ratio(controls: Controls, before: Tensor, after: Tensor, errors: Sequence[Tensor]) -> Tensor:
    """The error as a multiple of the tolerance. It is NaN if the state is not finite."""
    scale = controls.atol + controls.rtol * gk.maximum(abs(before), abs(after))
    scale = gk.maximum(scale, float(np.finfo(after.dtype).tiny)) + (after - after)
    ratio = _norm(errors[0] / scale)
    for error in errors[1:]:
        ratio = gk.maximum(ratio, _norm(error / scale))
    return ratio


def arbitrary_direction(value: Tensor, phase: int) -> Tensor:
    """A change of about the size of `value`."""
    if is_complex(value.dtype):
        return arbitrary_direction(value.real, phase) + 1j * arbitrary_direction(value.imag, -phase)
    if is_half(value.dtype):
        return gk.astype(arbitrary_direction(gk.astype(value, float32), phase), value.dtype)
    turns = gk.arange(value.size, dtype=value.dtype).reshape(value.shape) * _GOLDEN_RATIO + phase * math.sqrt(2)
    fractions = turns - gk.round(turns)
    weights = gk.copysign(0.5 + 2 * fractions * fractions, fractions)  # A cosine would cost more than a short solve.
    return weights * gk.where((value != 0) & gk.isfinite(value), abs(value), 1)


class _Probe:
    """One tangent in an arbitrary direction, whose error limits the steps of a derivative's solve too.

    A component at rest has no error, so its steps would grow until they said nothing about its sensitivities.
    """

    def __init__(self, system: System, operands: Operands) -> None:
        self.system, self.controls = replace(system, orders=()), operands.controls
        *self.active, by_start = system.probed
        own = operands.constants[: system.own_constants]
        chosen = [*pick(own, self.active), operands.state[0]]
        *directions, start = (arbitrary_direction(value, phase) for phase, value in enumerate(chosen, 1))
        self.constants = own + directions

        def first_state(constants: list[Tensor], state: list[Tensor]) -> list[Tensor]:
            return system.method.start(system.field(constants), constants[0], state[0])

        self.start = pushed(first_state, self.constants, self.active, [operands.state[0], start * by_start])[1]

    def advance(self, tangents: list[Tensor], place: Place, stop: Tensor, window: Window) -> Any:
        """The tangents after the step, and their error ratio."""

        def follow() -> Any:
            found = pushed(
                lambda constants, state: self.system.advance(constants, state, place.t, stop, window),
                self.constants,
                self.active,
                place.state[: len(tangents)] + tangents,
            )[1]
            ratio = _error_ratio(self.controls, tangents[0], found.state[0], found.errors)
            return found.state, gk.where(gk.isnan(ratio), 0, ratio)  # No step would make such a derivative finite.

        return cond(self.controls.is_unresolved, follow, lambda: (tangents, gk.zeros_like(stop)))


def march(system: System, operands: Operands, watcher: Watcher | None = None, notes: Any = None) -> March:
    """Step until every output is served. Those that a failure leaves out are NaN."""
    controls, constants, state = operands
    limits = np.finfo(state[0].dtype)
    probe = _Probe(system, operands) if system.probed else None

    def attempt(now: March) -> March:
        place = now.place
        shortest = gk.maximum(_SHORTEST_STEP * float(limits.eps) * abs(place.t), float(limits.tiny / limits.eps))
        length = gk.maximum(gk.minimum(now.length, controls.max_step), shortest)
        stop = gk.where(length < abs(controls.end - place.t), place.t + controls.direction * length, controls.end)
        window = system.window(operands, place.served, stop)
        step = system.advance(constants, place.state, place.t, stop, window)
        ratio = _error_ratio(controls, place.state[0], step.state[0], step.errors)
        tangents = now.probe
        if probe is not None:
            tangents, probe_ratio = probe.advance(tangents, place, stop, window)
            ratio = gk.maximum(ratio, probe_ratio)
        is_accepted = ratio <= 1

        factor = gk.where(ratio >= 0, _SAFETY * ratio ** (-1 / ORDER), 0)
        factor = gk.clip(gk.where(now.was_rejected, gk.minimum(factor, 1), factor), _LEAST_FACTOR, _MOST_FACTOR)
        next_length = gk.where(is_accepted & window.repeats, now.length, factor * abs(stop - place.t))

        rows = gk.where(window.is_inside & is_accepted, window.rows, system.outputs)
        values = [with_rows(whole, rows, part) for whole, part in zip(now.values, step.values)]
        reached, count = place.after(stop, window, step.state, is_accepted), now.count + gk.astype(is_accepted, int64)
        status = gk.where(count < system.most_passes, _RUNNING, TOO_MANY_STEPS)
        status = gk.where(reached.served == system.outputs, FINISHED, status)
        status = gk.where(is_accepted | (length > shortest), status, STEP_TOO_SMALL)
        notes = now.notes
        if watcher is not None:
            notes, ends = watcher(notes, Attempt(now.count, place, stop, step.state, step.errors[0], is_accepted))
            status = status if ends is None else gk.where(ends, AT_EVENT, status)
        tangents = choose(is_accepted & ~window.repeats, tangents, now.probe)
        return March(status, count, reached, next_length, ~is_accepted, values, tangents, notes)

    zero = gk.zeros((), dtype=int64)
    unknown = gk.full((system.outputs + 1, *state[0].shape), math.nan, dtype=state[0].dtype)
    start = March(
        gk.where(controls.succeeded, zero + _RUNNING, STEP_TOO_SMALL),
        zero,
        Place(constants[0], zero, state),
        controls.first_step,
        gk.zeros((), dtype=bool_),
        [unknown] * 2 ** len(system.orders),
        [] if probe is None else probe.start,
        notes,
    )
    end: March = while_loop(lambda now: now.status == _RUNNING, attempt, start)
    return end
