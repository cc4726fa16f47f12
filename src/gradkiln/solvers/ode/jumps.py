"""Refusing a derivative that would miss a jump of the right-hand side.

If the time of a jump moves with a parameter, so does the solution after it, but no step's derivative shows that. A
kink, or a jump at a fixed time, does no harm, and only the values tell these apart. So where a step changes the outcome
of a comparison, bisection finds out whether the slope's change shrinks with the interval.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.body import Body
from gradkiln.core.derivatives import differentiable_dependents
from gradkiln.core.dtypes import bool_, int64
from gradkiln.functions import namespace as gk
from gradkiln.primitives.control.body_rules import pick
from gradkiln.primitives.control.host import check
from gradkiln.solvers.ode.marching import Attempt, march
from gradkiln.solvers.ode.system import Operands, System, choose
from gradkiln.solvers.unknowns import norm
from gradkiln.tensors.tensor import Tensor, read
from gradkiln.transforms.closures import body_of, call
from gradkiln.transforms.control_flow import cond, while_loop
from gradkiln.transforms.differentiation import stop_gradient

_STEPWISE = {
    "argsort",
    "cast",
    "ceil",
    "floor",
    "floor_divide",
    "less",
    "less_equal",
    "round",
    "sign",
    "signbit",
    "trunc",
}
_HALVINGS = 20
_LASTING = 0.1  # A jump keeps this fraction of the largest change through them all.
_ROUNDINGS = 256  # A change that so many roundings of the arguments would cause is no evidence.
_MESSAGE = (
    "solve_ivp: the function jumps at a time that depends on y or on what is being differentiated, and the derivative "
    "would miss that; solve up to the jump, with its time in t_span or with events=, and start a second solve there"
)


def refuse_moving_jumps(system: System, operands: Operands) -> None:
    """Raise, now or when the graph runs, if the solve crosses such a jump."""
    body = system.right_side
    live = differentiable_dependents(body.steps, [*pick(body.inputs, system.probed[2:-1]), body.inputs[-1]])
    stepwise = [node for node in body.steps if node.primitive.name in _STEPWISE and node not in live]
    switches = Body(body.inputs, [node for node in stepwise if not live.isdisjoint(node.inputs)])
    if not switches.outputs:
        return

    def run(flat: list[Tensor]) -> list[Tensor]:
        own = system.split(flat)

        def note(found: Tensor, attempt: Attempt) -> Any:
            return found | _has_jump(system, own, switches, attempt), None

        return [march(system, own, note, gk.zeros((), dtype=bool_)).notes]

    flat = stop_gradient(operands.flat())
    check(read(~call(body_of(run, list(map(read, flat))), *flat)[0]), _MESSAGE, RuntimeError)


def _has_jump(system: System, operands: Operands, switches: Body, attempt: Attempt) -> Tensor:
    field, closed_over = system.field(operands.constants), operands.constants[2 : system.own_constants]
    first, last = [attempt.place.t, attempt.place.state[0]], [attempt.stop, attempt.state[0]]
    at_first = call(switches, *closed_over, *first)

    def has_switched(point: Sequence[Tensor]) -> Tensor:
        pairs = zip(at_first, call(switches, *closed_over, *point))
        return gk.any(gk.stack([gk.any(before != after) for before, after in pairs]))

    def bisect() -> Tensor:
        t, y = last
        scale = operands.controls.atol + operands.controls.rtol * gk.maximum(abs(first[1]), abs(y))

        def with_slope(point: Sequence[Tensor]) -> list[Tensor]:
            return [*point, gk.where(scale > 0, field(*point) / scale, 0)]

        def lasts(low: Sequence[Tensor], high: Sequence[Tensor], largest: Tensor) -> Tensor:
            return norm(high[2] - low[2]) > _LASTING * largest

        def halve(state: Any) -> Any:
            count, low, high, largest = state
            middle = with_slope([(one + other) / 2 for one, other in zip(low[:2], high)])
            is_past = has_switched(middle[:2])
            low, high = choose(is_past, low, middle), choose(is_past, middle, high)
            return count + 1, low, high, gk.maximum(largest, norm(high[2] - low[2]))

        rounding, low, high = _ROUNDINGS * float(np.finfo(y.dtype).eps), with_slope(first), with_slope(last)
        rounded = with_slope([t * (1 - rounding), y * (1 + rounding * gk.cos(gk.arange(y.size, dtype=y.dtype)))])
        largest = gk.maximum(norm(high[2] - low[2]), norm(rounded[2] - high[2]))
        start = gk.zeros((), dtype=int64), low, high, largest
        return lasts(*while_loop(lambda state: (state[0] < _HALVINGS) & lasts(*state[1:]), halve, start)[1:])

    found: Tensor = cond(attempt.is_accepted & has_switched(last), bisect, lambda: gk.zeros((), dtype=bool_))
    return found
