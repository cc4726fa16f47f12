"""Refusing a derivative that would miss a jump of the right-hand side.

If the time of a jump moves with a parameter, so does the solution after it, but no step's derivative shows that. A
kink, or a jump at a fixed time, does no harm, and only the values tell these apart. So where a step changes the outcome
of a comparison, bisection finds out whether the slope's change shrinks with the interval.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.dtypes import bool_
from gradkiln.functions import namespace as gk
from gradkiln.primitives.control.body_rules import pick
from gradkiln.primitives.control.host import check
from gradkiln.solvers.ode.marching import Attempt, arbitrary_direction, march
from gradkiln.solvers.ode.switches import Switches, find_switches
from gradkiln.solvers.ode.system import Operands, System, choose, merged
from gradkiln.solvers.unknowns import norm
from gradkiln.tensors.tensor import Tensor, read
from gradkiln.transforms.closures import body_of, call
from gradkiln.transforms.control_flow import cond, scan, while_loop
from gradkiln.transforms.differentiation import stop_gradient

_HALVINGS = 30
# A jump keeps a fraction of the largest change through them. The more there were, the smaller it may be, down to a
# limit: a halving leaves 0.71 of the change of a square root, and 0.79 of a cube root's.
_LASTING, _EASING, _SMALLEST = 0.1, 0.85, 1e-3
_ROUNDINGS = 1024  # A change that so many roundings of the arguments would cause is no evidence.
_UNSEEN = 0.25  # The weight of a half in which no outcome changes, if the function can jump without that.
_BESIDE_FIXED = 0.01  # A moving jump is told from a fixed one at the same time if it has this fraction of its size.
_MESSAGE = (
    "solve_ivp: the function jumps at a time that depends on y or on what is being differentiated, and the derivative "
    "would miss that; solve up to the jump, with its time in t_span or with events=, and start a second solve there, "
    "giving each solve only its own side's formula"
)


def refuse_moving_jumps(system: System, operands: Operands) -> None:
    """Raise, now or when the graph runs, if the solve crosses such a jump."""
    switches = find_switches(system.right_side, system.probed[2:-1])
    if switches is None:
        return

    def run(flat: list[Tensor]) -> list[Tensor]:
        own = system.split(flat)

        def note(found: Tensor, attempt: Attempt) -> Any:
            return found | _Step(system, own, switches, attempt).has_jump(), None

        return [march(system, own, note, gk.zeros((), dtype=bool_)).notes]

    flat = stop_gradient(operands.flat())
    check(read(~call(body_of(run, list(map(read, flat))), *flat)[0]), _MESSAGE, RuntimeError)


class _Point(NamedTuple):
    t: Tensor
    y: Tensor
    slope: Tensor
    """In tolerances."""
    moving_hash: Tensor
    fixed_hash: Tensor


def _no() -> Tensor:
    return gk.zeros((), dtype=bool_)


class _Step:
    """The search along the straight line between the ends of one step."""

    def __init__(self, system: System, operands: Operands, switches: Switches, attempt: Attempt) -> None:
        self.system, self.switches, self.attempt = system, switches, attempt
        self.closed_over = operands.constants[2 : system.own_constants]
        self.ends = [(attempt.place.t, attempt.place.state[0]), (attempt.stop, attempt.state[0])]
        controls = operands.controls
        self.scale = controls.atol + controls.rtol * gk.maximum(*[abs(y) for _, y in self.ends])
        self.span = abs(controls.end - operands.constants[0])

    def has_jump(self) -> Tensor:
        hashes = [call(self.switches.hashes, *self.closed_over, *end) for end in self.ends]
        is_suspect = (hashes[0][0] != hashes[1][0]) | self.switches.is_opaque

        def search() -> Tensor:
            low, high = (_Point(*end, self._slope(self.closed_over, *end), *own) for end, own in zip(self.ends, hashes))
            return self._bisect(low, high)

        found: Tensor = cond(self.attempt.is_accepted & is_suspect, search, _no)
        return found

    def _slope(self, closed_over: Sequence[Tensor], t: Tensor, y: Tensor) -> Tensor:
        return gk.where(self.scale > 0, call(self.system.right_side, *closed_over, t, y)[0] / self.scale, 0)

    def _suspicion(self, low: _Point, high: _Point) -> Tensor:
        change = norm(high.slope - low.slope)
        return gk.where(
            low.moving_hash != high.moving_hash, change, change * (_UNSEEN if self.switches.is_opaque else -1)
        )

    def _bisect(self, low: _Point, high: _Point) -> Tensor:
        smallest = _LASTING if self.switches.iterates else _SMALLEST

        def lasts(low: _Point, high: _Point, largest: Tensor, fraction: Any) -> Tensor:
            """A change that moves the solution by less than its tolerance over the whole span does not count."""
            change = norm(high.slope - low.slope)
            return (change > fraction * largest) & (change * self.span > 1)

        def goes_on(state: Any) -> Tensor:
            count, low, high, largest = state
            middle = (low.t + high.t) / 2
            return (count < _HALVINGS) & (middle != low.t) & (middle != high.t) & lasts(low, high, largest, smallest)

        def halve(state: Any) -> Any:
            count, low, high, largest = state
            t, y = (low.t + high.t) / 2, (low.y + high.y) / 2
            hashes = call(self.switches.hashes, *self.closed_over, t, y)
            middle = _Point(t, y, self._slope(self.closed_over, t, y), *hashes)
            is_early = self._suspicion(low, middle) > self._suspicion(middle, high)
            low, high = _Point(*choose(is_early, low, middle)), _Point(*choose(is_early, middle, high))
            return count + 1, low, high, gk.maximum(largest, norm(high.slope - low.slope))

        start = gk.zeros_like(low.t), low, high, norm(high.slope - low.slope)
        count, low, high, largest = while_loop(goes_on, halve, start)
        fraction = gk.maximum(_LASTING * _EASING**count, smallest)
        found: Tensor = cond(lasts(low, high, largest, fraction), lambda: self._is_moving_jump(low, high), _no)
        return found

    def _is_moving_jump(self, low: _Point, high: _Point) -> Tensor:
        """Whether the change between two close points is more than rounding, and not just that of a fixed time."""
        epsilon, moving = float(np.finfo(low.y.dtype).eps), self.system.probed[2:-1]
        chosen = pick(self.closed_over, moving)
        *directions, by_y = (arbitrary_direction(value, phase) for phase, value in enumerate([*chosen, low.y], 1))

        def nudged(_: None, fractions: Tensor) -> Any:
            rounding, shift = fractions
            shifted = [gk.astype(value + shift * own, value.dtype) for value, own in zip(chosen, directions)]
            y = low.y + rounding * gk.copysign(low.y, by_y) + shift * by_y
            return None, self._slope(merged(self.closed_over, shifted, moving), low.t * (1 + rounding), y)

        rounding, shift = _ROUNDINGS * epsilon, epsilon ** (1 / 3)
        fractions = gk.asarray([[rounding, 0], [-rounding, 0], [0, shift], [0, -shift]], low.y.dtype)
        slopes, change = scan(nudged, None, fractions)[1], norm(high.slope - low.slope)
        # One of two opposite shifts carries a jump that moves across the point. Smooth changes cancel.
        moves = norm(slopes[2] + slopes[3] - 2 * low.slope) > _BESIDE_FIXED * change
        is_rounding = change <= _LASTING * norm(slopes[0] - slopes[1])
        return ~is_rounding & ((low.fixed_hash == high.fixed_hash) | moves)
