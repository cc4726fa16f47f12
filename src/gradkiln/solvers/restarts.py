"""Running one of SciPy's solvers, in fresh units each time, until the test of optimality holds."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from gradkiln.solvers.callbacks import Report
from gradkiln.solvers.landscape import Landscape, Point
from gradkiln.solvers.optimality import CONVERGED, STALLED, UNSETTLED, Verdict

_ROUNDS = 40
# Units go stale as x moves, and a restart costs the method what it has learnt. So runs start short and grow.
_FIRST_RUN = 100
_RUN_GROWTH = 4


@dataclass(frozen=True)
class Outcome:
    point: Point
    success: bool
    message: str
    spent: int


def not_finite(where: str) -> str:
    return f"the value or its gradient is NaN or infinite {where}; gk.debug.check_numerics() finds the operation"


def before_any_step(start: Point) -> Outcome | None:
    """The outcome, if no step can be taken."""
    if not start.is_finite:
        return Outcome(start, False, not_finite("at x0"), 0)
    return None if start.x.size else Outcome(start, True, "the bounds fix every parameter", 0)


def converge(
    landscape: Landscape,
    run: Callable[[Point, int], tuple[Point, int]],
    examine: Callable[[Point], Verdict],
    budget: int,
    counted: str,
    report: Report | None = None,
) -> Outcome:
    """`run` goes downhill from a point within a budget of what is `counted`, and says how much of it was spent.

    SciPy's own tests of convergence only end a run. Where the test of optimality then finds a better point, that is
    one more step.
    """
    point, spent = landscape.start, 0
    if outcome := before_any_step(point):
        return outcome
    stuck = polishing = False
    accepted = math.inf
    for _ in range(_ROUNDS):
        if spent < budget and not polishing:
            found, count = run(point, min(budget - spent, max(_FIRST_RUN, _RUN_GROWTH * spent)))
            stuck = not (found.is_finite and found.value < point.value)
            point, spent = point if stuck else found, spent + count
        verdict = examine(point)
        if spent >= budget:
            message = f"the maximum number of {counted} was reached before the optimum"
            break
        message = verdict.dead_end or STALLED
        if verdict.acceptable:
            if point.value >= accepted:  # Rounding errors can move a number near zero to and fro for ever.
                break
            accepted = point.value
        if verdict.better is not None:
            point, spent = verdict.better, spent + 1
            if report is not None:
                report(point.x, point.value)
        if verdict.converged or verdict.dead_end or (verdict.better is None and (stuck or verdict.acceptable)):
            break
        polishing = verdict.better is not None and verdict.as_predicted
    else:
        return Outcome(point, False, UNSETTLED, spent)
    return Outcome(point, verdict.acceptable, CONVERGED if verdict.acceptable else message, spent)
