"""An equation with its method, as the loops see it: a map from one state to the next, which can carry tangents."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gradkiln.core.body import Body
from gradkiln.functions import namespace as gk
from gradkiln.primitives.arrays.indexing import gather, scatter
from gradkiln.primitives.control.body_rules import pick, spread
from gradkiln.solvers.ode.methods import Field, Method, interpolate
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.closures import call
from gradkiln.transforms.differentiation import jvp

_LEAST_WINDOW = 4


class Controls(NamedTuple):
    """What decides the steps. None of it has a derivative."""

    end: Tensor
    direction: Tensor
    first_step: Tensor
    max_step: Tensor
    rtol: Tensor
    atol: Tensor
    # For the solves of derivatives: what the first solve found.
    succeeded: Tensor
    is_unresolved: Tensor


class Operands(NamedTuple):
    controls: Controls
    constants: list[Tensor]
    """The starting time, the times of the outputs, what the right-hand side closes over, and then tangents."""
    state: list[Tensor]

    def flat(self) -> list[Tensor]:
        return [*self.controls, *self.constants, *self.state]


class Window(NamedTuple):
    """The outputs that one step serves. If more lie within it than a window holds, the step is taken again."""

    rows: Tensor
    is_inside: Tensor
    repeats: Tensor


class Advance(NamedTuple):
    state: list[Tensor]
    values: list[Tensor]
    """At the window's times: the solution, and then its tangents."""
    errors: list[Tensor]


def rows_of(array: Tensor, rows: Tensor) -> Tensor:
    """`array[rows]`, for rows that are known to exist."""
    return wrap(gather(read(array), [read(rows)]))


def with_rows(array: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    return wrap(scatter(read(array), [read(rows)], read(values), accumulate=False))


def merged(originals: Sequence[Tensor], chosen: Sequence[Tensor], flags: Sequence[bool]) -> list[Tensor]:
    """`originals` with the flagged ones replaced."""
    return [old if new is None else new for old, new in zip(originals, spread(chosen, flags), strict=True)]


def choose(condition: Tensor, first: Sequence[Tensor], second: Sequence[Tensor]) -> list[Tensor]:
    return [gk.where(condition, one, other) for one, other in zip(first, second, strict=True)]


def pushed(function: Callable[..., Any], constants: Sequence[Tensor], active: Sequence[bool], state: Any) -> Any:
    """`jvp` of `function(constants, state)`. The tangents of the active constants, and of the state, follow theirs."""
    count, half = len(active), len(state) // 2
    own = constants[:count]
    return jvp(
        lambda chosen, state: function(merged(own, chosen, active), state),
        (pick(own, active), list(state[:half])),
        (list(constants[count:]), list(state[half:])),
    )


@dataclass(frozen=True)
class System:
    right_side: Body
    """(what it closes over, t, y) -> the slope."""
    method: Method
    outputs: int
    max_steps: int
    rejects: bool
    """Whether a failure gives NaN, and does not raise."""
    orders: tuple[tuple[bool, ...], ...] = ()
    """For each time that it has been differentiated forwards: which constants got a tangent. The state always does."""
    probed: tuple[bool, ...] = ()
    """In the solve of a derivative: by which of the first constants, and last whether by the start, it is taken."""

    @property
    def own_constants(self) -> int:
        return len(self.right_side.inputs)  # Two times, in place of t and y.

    @property
    def width(self) -> int:
        """Of a window. Every step pays for all of it, and a narrow one makes steps repeat."""
        return min(self.outputs, max(_LEAST_WINDOW, math.isqrt(self.outputs)))

    @property
    def most_passes(self) -> int:
        """Steps, and repetitions of them."""
        return self.max_steps + (self.outputs - 1) // self.width

    def split(self, flat: Sequence[Any]) -> Operands:
        first = len(Controls._fields)
        last = first + self.own_constants + sum(map(sum, self.orders))
        return Operands(Controls(*flat[:first]), list(flat[first:last]), list(flat[last:]))

    def field(self, constants: Sequence[Tensor]) -> Field:
        return lambda t, y: call(self.right_side, *constants[2 : self.own_constants], t, y)[0]

    def window(self, operands: Operands, served: Tensor, stop: Tensor) -> Window:
        """For a step that ends at `stop`, after `served` outputs."""
        wanted = served + gk.arange(self.width + 1)
        rows = gk.minimum(wanted, self.outputs - 1)
        is_reached = operands.controls.direction * (rows_of(operands.constants[1], rows) - stop) <= 0
        is_inside = (wanted < self.outputs) & is_reached
        return Window(rows[:-1], is_inside[:-1], is_inside[-1])

    def advance(
        self, constants: Sequence[Tensor], state: Sequence[Tensor], t: Tensor, stop: Tensor, window: Window
    ) -> Advance:
        """One step. Of the times at which steps meet, only the first has a derivative."""
        if self.orders:
            lower = replace(self, orders=self.orders[:-1])
            own, tangents = pushed(
                lambda constants, state: lower.advance(constants, state, t, stop, window),
                constants,
                self.orders[-1],
                state,
            )
            return Advance(own.state + tangents.state, own.values + tangents.values, own.errors)
        start, times = constants[:2]
        t = gk.where(t == start, start, t)
        step = self.method.step(self.field(constants), t, stop - t, state)
        fractions = gk.where(window.is_inside, rows_of(times, window.rows) - t, 0) / (stop - t)
        return Advance(step.state, [interpolate(step.polynomial, fractions[:, None])], step.errors)
