"""Reverse mode through the accepted steps, in time and memory that do not depend on the limit on their number.

A march notes where each step ends, and keeps the state before every `stride`-th step in a fixed number of slots. When
they are full the stride doubles. The way back takes a stretch of steps at a time: it finds their states from the
nearest slot, and then pulls the cotangents back through them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradkiln.core.dtypes import bool_, float32, int64, is_half
from gradkiln.functions import namespace as gk
from gradkiln.primitives.control.body_rules import pick
from gradkiln.solvers.ode.marching import FINISHED, Attempt, Place, march
from gradkiln.solvers.ode.system import Operands, System, choose, merged, rows_of, with_rows
from gradkiln.tensors import tree
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.control_flow import cond, while_loop
from gradkiln.transforms.differentiation import vjp

# Steps in a stretch, as powers of two. Up to its square, no step is computed more than once again to find the states.
_SHORT_STRETCH, _LONG_STRETCH = 64, 512
_SMALL_STATE = 16  # Numbers, for which the long one is used.


class _Trail(NamedTuple):
    stops: Tensor
    stride: Tensor
    places: Place
    """Step i is in slot i % slots. As their number is odd, the multiples of a stride that are kept never collide."""


def _slots(place: Place, count: int) -> Any:
    return tree.map_leaves(lambda leaf: gk.zeros((count, *leaf.shape), dtype=leaf.dtype), place)


def _stored(places: Place, slot: Tensor, place: Place) -> Any:
    return tree.map_leaves(lambda whole, leaf: with_rows(whole, slot, leaf), places, place)


def _loaded(places: Place, slot: Tensor) -> Any:
    return tree.map_leaves(lambda whole: rows_of(whole, slot), places)


def pull_back(system: System, operands: Operands, seeds: Sequence[Tensor], needed: Sequence[bool]) -> list[Tensor]:
    """The cotangents of the needed constants and of the whole state, given those of the values. Then the status."""
    constants = operands.constants
    is_small = sum(part.size for part in operands.state) <= _SMALL_STATE
    stretch = _LONG_STRETCH if is_small else _SHORT_STRETCH
    slots, zero = stretch + 1, gk.zeros((), dtype=int64)
    first = Place(constants[0], zero, operands.state)

    def note(trail: _Trail, attempt: Attempt) -> Any:
        """A rejected attempt is overwritten by the next. The slot after the last takes what is not kept."""
        stride = gk.where(attempt.count < slots * trail.stride, trail.stride, 2 * trail.stride)
        slot = gk.where(attempt.count & (stride - 1) == 0, attempt.count % slots, slots)
        stops = with_rows(trail.stops, attempt.count, attempt.stop)
        return _Trail(stops, stride, _stored(trail.places, slot, attempt.place)), None

    blank = _Trail(gk.zeros(system.most_passes, dtype=first.t.dtype), zero + 1, _slots(first, slots + 1))
    end = march(system, operands, note, blank)
    trail: _Trail = end.notes

    def repeat(step: Tensor, place: Place) -> Place:
        stop = rows_of(trail.stops, step)
        window = system.window(operands, place.served, stop)
        state = system.advance(constants, place.state, place.t, stop, window).state
        return place.after(stop, window, state, gk.ones((), dtype=bool_))

    def find(carry: Any) -> Any:
        step, previous, places = carry
        is_kept = step & (trail.stride - 1) == 0
        place = cond(is_kept, lambda: _loaded(trail.places, step % slots), lambda: repeat(step - 1, previous))
        return step + 1, place, _stored(places, step % stretch, place)

    def undo(step: Tensor, place: Place, totals: list[Tensor], by_state: list[Tensor]) -> Any:
        stop = rows_of(trail.stops, step)
        window = system.window(operands, place.served, stop)

        def take(chosen: list[Tensor], state: list[Tensor]) -> Any:
            found = system.advance(merged(constants, chosen, needed), state, place.t, stop, window)
            return choose(window.repeats, state, found.state), found.values

        by_values = [gk.where(window.is_inside[:, None], rows_of(seed, window.rows), 0) for seed in seeds]
        parts, by_state = vjp(take, pick(constants, needed), place.state)[1]((by_state, by_values))
        return [total + part for total, part in zip(totals, parts)], by_state

    def undo_stretch(carry: Any) -> Any:
        high = carry[0]
        low = (high - 1) // stretch * stretch
        origin = low // trail.stride * trail.stride
        places = while_loop(lambda own: own[0] < high, find, (origin, first, _slots(first, stretch)))[2]

        def undo_last(carry: Any) -> Any:
            step = carry[0] - 1
            return step, *undo(step, _loaded(places, step - low), *carry[1:])

        return while_loop(lambda own: own[0] > low, undo_last, carry)

    succeeded = end.status == FINISHED
    sources = pick(constants, needed)
    sums = [gk.zeros_like(own, dtype=float32 if is_half(own.dtype) else None) for own in sources]
    blanks = sums, list(map(gk.zeros_like, operands.state))
    _, totals, by_state = while_loop(lambda own: own[0] > 0, undo_stretch, (gk.where(succeeded, end.count, 0), *blanks))
    pairs = zip(totals + by_state, [*sources, *operands.state])
    return [*(gk.astype(gk.where(succeeded, part, math.nan), own.dtype) for part, own in pairs), end.status]
