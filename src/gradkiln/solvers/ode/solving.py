"""A solve as one operation, with derivatives of any order in both modes.

They are those of the accepted steps, whose ends count as fixed. Forward mode is the solve of a system that carries
tangents. Reverse mode retraces a solve, and its own derivatives are reverse mode of forward mode.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core import derivatives
from gradkiln.core.basics import or_zeros
from gradkiln.core.body import trace_body
from gradkiln.core.dtypes import bool_
from gradkiln.core.node import IDENTITY, Node, apply_many, apply_symbolic
from gradkiln.functions import namespace as gk
from gradkiln.primitives.control.body_rules import drop_absent, pick, present, require_repeatable, spread
from gradkiln.primitives.control.custom import CUSTOM, Derivatives
from gradkiln.primitives.control.host import check
from gradkiln.solvers.ode.jumps import refuse_moving_jumps
from gradkiln.solvers.ode.marching import FINISHED, STEP_TOO_SMALL, TOO_MANY_STEPS, Attempt, march
from gradkiln.solvers.ode.retracing import pull_back
from gradkiln.solvers.ode.system import Controls, Operands, System
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.closures import body_of
from gradkiln.transforms.control_flow import cond

# A component steers the steps only if it moves by many tolerances, and if its error is ever more than negligible.
_TOLERANCES_MOVED = 10
_SURE_MOVE = 1e-4  # As a fraction of its start.
_NEGLIGIBLE_ERROR = 1e-6  # As a fraction of its tolerance.

_CONTROLS = len(Controls._fields)
_FAILURES = {
    TOO_MANY_STEPS: (
        "solve_ivp: the derivative needs more than max_steps steps, though the solution does not; pass method='stiff' "
        "if the equation is stiff, or else raise max_steps or the tolerances"
    ),
    STEP_TOO_SMALL: (
        "solve_ivp: the step size of the derivative fell to the rounding of t, though the solution's did not; the "
        "derivative may blow up there, or the tolerances may need float64"
    ),
}


class Solved(NamedTuple):
    values: Tensor
    """A row for each output."""
    status: Tensor
    steps: Tensor
    is_unresolved: Tensor
    """Whether some component had no say in the steps, which may then be too long for its derivatives."""


def solve(system: System, operands: Operands) -> Solved:
    def run(flat: list[Tensor]) -> Solved:
        own = system.split(flat)
        start, rtol, atol = own.state[0], own.controls.rtol, own.controls.atol
        far = _TOLERANCES_MOVED * atol + gk.minimum(_TOLERANCES_MOVED * rtol, _SURE_MOVE) * abs(start)

        def note(notes: Any, attempt: Attempt) -> Any:
            y = attempt.state[0]
            noise = float(np.finfo(y.dtype).eps) * abs(y - attempt.place.state[0])
            errs = abs(attempt.error) > _NEGLIGIBLE_ERROR * (atol + rtol * abs(y)) + noise
            return [old | (new & attempt.is_accepted) for old, new in zip(notes, (errs, abs(y - start) > far))], None

        end = march(system, own, note, [gk.zeros(start.shape, dtype=bool_)] * 2)
        return Solved(end.values[0][:-1], end.status, end.count, ~gk.all(end.notes[0] & end.notes[1]))

    nodes = list(map(read, operands.flat()))
    return Solved(*map(wrap, apply_many(CUSTOM, nodes, {"bodies": (body_of(run, nodes),), "rule": _Solve(system)})))


def _values(system: System, inputs: Sequence[Node]) -> list[Node]:
    """The solve of a derivative, which gives only its values and then its status."""

    def run(flat: list[Tensor]) -> list[Tensor]:
        end = march(system, system.split(flat))
        return [*(gk.where(end.status == FINISHED, whole[:-1], math.nan) for whole in end.values), end.status]

    return apply_many(CUSTOM, inputs, {"bodies": (body_of(run, inputs),), "rule": _Solve(system)})


@dataclass(frozen=True, eq=False)
class _Solve:
    system: System
    has_reverse = True

    def _prepared(self, inputs: Sequence[Node], outputs: Sequence[Node], active: Sequence[bool]) -> Any:
        """The system and the operands for a derivative by the `active` ones."""
        system, operands = self.system, self.system.split(list(map(wrap, inputs)))
        closed_over = active[_CONTROLS + 2 : _CONTROLS + system.own_constants]
        probed = (False, False, *closed_over, active[-len(operands.state)])
        if system.probed:
            probed = tuple(map(operator.or_, probed, system.probed))
        else:
            require_repeatable(system.right_side)
            system, first = replace(system, right_side=system.right_side.pure()), Solved(*map(wrap, outputs))
            controls = operands.controls._replace(succeeded=first.status == FINISHED, is_unresolved=first.is_unresolved)
            operands = operands._replace(controls=controls)
        if probed != system.probed:
            system = replace(system, probed=probed)
            refuse_moving_jumps(system, operands)
        return system, list(map(read, operands.flat()))

    def _check(self, system: System, inputs: Sequence[Node], status: Node) -> None:
        """Raise if only the derivative's solve failed. One with the same probe as this took the same steps."""
        if not system.rejects and system.probed != self.system.probed:
            succeeded = system.split(list(map(wrap, inputs))).controls.succeeded
            for code, message in _FAILURES.items():
                check(read(~succeeded | (wrap(status) != code)), message, RuntimeError)

    def jvp(self, inputs: Sequence[Node], outputs: Sequence[Node], tangents: Derivatives) -> Derivatives:
        system, inputs = self._prepared(inputs, outputs, present(tangents))
        end = _CONTROLS + len(system.split(inputs).constants)
        by_constants = tangents[_CONTROLS:end]
        by_state = [or_zeros(tangent, *node.type) for tangent, node in zip(tangents[end:], inputs[end:])]
        wider = replace(system, orders=(*system.orders, tuple(present(by_constants))))
        *found, status = _values(wider, [*inputs[:end], *drop_absent(by_constants), *inputs[end:], *by_state])
        self._check(system, inputs, status)
        half = len(found) // 2
        return [*found[half:], *[None] * (len(outputs) - half)]

    def vjp(
        self, inputs: Sequence[Node], outputs: Sequence[Node], cotangents: Derivatives, needed: list[bool]
    ) -> Derivatives:
        system, inputs = self._prepared(inputs, outputs, needed)
        count, flags = len(inputs), system.split(needed)
        seeds = [or_zeros(seed, *node.type) for seed, node in zip(cotangents[: 2 ** len(system.orders)], outputs)]
        given = [*[False] * _CONTROLS, *flags.constants, *[True] * len(flags.state)]

        def run(flat: list[Tensor]) -> Any:
            own = system.split(flat[:count])
            # Under `vmap` the branch also makes the examples take turns, so that they share one trail's memory.
            return cond(
                own.controls.succeeded,
                lambda: pull_back(system, own, flat[count:], flags.constants),
                lambda: [*(gk.full_like(source, math.nan) for source in pick(flat, given)), gk.asarray(STEP_TOO_SMALL)],
            )

        operands = [*inputs, *seeds]
        params = {"bodies": (body_of(run, operands),), "rule": _Pullback(system, given)}
        *found, status = apply_many(CUSTOM, operands, params)
        self._check(system, inputs, status)
        return spread(found, given)


@dataclass(frozen=True, eq=False)
class _Pullback:
    """The rule of (x, seeds) -> the gradient of <seeds, F(x)> by the `given` parts of x, where F is a solve."""

    system: System
    given: list[bool]
    has_reverse = True

    def _second_order(
        self, inputs: Sequence[Node], direction: Derivatives, extra: Derivatives, wanted: list[bool]
    ) -> list[Node]:
        """The `wanted` parts of the gradient of <seeds, F′(x) direction> + <extra, F(x)> by x and the seeds."""
        count, operands = len(self.given), [*inputs, *drop_absent(direction), *drop_absent(extra)]

        def function(*nodes: Node) -> list[Node]:
            x = [apply_symbolic(IDENTITY, (node,)) for node in nodes[:count]]
            remaining = iter(nodes[len(inputs) :])
            tangents, extra_seeds = (spread(remaining, present(own)) for own in (direction, extra))
            values, sources = _values(self.system, x)[:-1], pick(x, wanted)
            changes = [or_zeros(own, *value.type) for own, value in zip(derivatives.jvp(x, tangents, values), values)]
            found = derivatives.vjp(changes + values, [*nodes[count : len(inputs)], *extra_seeds], sources)
            by_x = [or_zeros(part, *source.type) for part, source in zip(found, sources)]
            return by_x + pick(changes, wanted[count:])

        # As a body, it runs no solve whose values go unused.
        return trace_body([node.type for node in operands], function)(*operands)

    def jvp(self, inputs: Sequence[Node], outputs: Sequence[Node], tangents: Derivatives) -> Derivatives:
        count = len(self.given)
        return [*self._second_order(inputs, tangents[:count], tangents[count:], self.given), None]

    def vjp(
        self, inputs: Sequence[Node], outputs: Sequence[Node], cotangents: Derivatives, needed: list[bool]
    ) -> Derivatives:
        no_extra: Derivatives = [None] * (len(inputs) - len(self.given))
        return spread(self._second_order(inputs, spread(cotangents, self.given), no_extra, needed), needed)
