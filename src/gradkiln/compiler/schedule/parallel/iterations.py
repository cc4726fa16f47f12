"""Sharing out the iterations of a loop that has no carries, as `vmap` makes of a loop or a branch."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from gradkiln.compiler.ir.cost import cycles
from gradkiln.compiler.ir.dependencies import writes_state
from gradkiln.compiler.ir.statements import Access, Buffer, Call, Loop, LoopIndex, Parallel, Statement, walk
from gradkiln.compiler.target import Target

_MOST_TASKS = 1 << 12
_TASKS_FOR_A_THREAD = 16
"""Iterations may differ much in their work."""


def share_iterations(loop: Statement, target: Target, uses: Counter[Buffer]) -> Statement:
    """A parallel region in the place of the statement, if it is such a loop and has enough work."""
    if not isinstance(loop, Loop) or not loop.is_independent or loop.count is not None or target.threads == 1:
        return loop
    parts, total = list(walk(loop.body)), loop.counter.count
    if total < 2 or cycles(loop) < target.tuning.worth_dividing or writes_state(loop):
        return loop
    share = next(
        own for own in range(max(1, total // (_TASKS_FOR_A_THREAD * target.threads)), 0, -1) if total % own == 0
    )
    inside = Counter(access.buffer for part in parts for access in part.reads() + part.writes())
    # What every iteration writes in the same place.
    reused = {own.buffer for part in parts for own in part.writes() if loop.counter not in dict(own.steps)}
    calls_python = any(isinstance(part, Call) and part.routine is None for part in parts)
    if calls_python or total // share > _MOST_TASKS or any(inside[buffer] < uses[buffer] for buffer in reused):
        return loop
    task, step = LoopIndex(total // share), LoopIndex(share)

    def move(access: Access) -> Access:
        steps = [own for own in access.steps if own[0] is not loop.counter]
        steps += [
            pair for own, size in access.steps if own is loop.counter for pair in ((task, size * share), (step, size))
        ]
        return access._replace(steps=tuple(steps))

    for buffer in reused:
        buffer.private = True
    for part in parts:
        part.rewrite_accesses(move)
    return Parallel(task, [replace(loop, counter=step)], [])
