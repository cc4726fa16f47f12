"""Choosing which runs of statements become tasks, and along which axis."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from gradkiln.compiler.ir.cost import cycles
from gradkiln.compiler.ir.dependencies import lazy_predecessors
from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Access, Buffer, Call, Loop, LoopIndex, Parallel, Statement, walk
from gradkiln.compiler.schedule.parallel.iterations import share_iterations
from gradkiln.compiler.schedule.parallel.partition import Partition
from gradkiln.compiler.schedule.parallel.regions import Region
from gradkiln.compiler.schedule.parallel.replicate import is_packing
from gradkiln.compiler.target import Target


def divide_into_tasks(program: Program) -> None:
    block, target = program.statements, program.target
    uses = Counter(access.buffer for statement in walk(block) for access in statement.reads() + statement.writes())
    block[:] = [share_iterations(statement, target, uses) for statement in block]
    total = sum(map(cycles, block))
    threads = target.threads
    while threads > 1 and total < threads * target.tuning.worth_threads:
        threads = 1 << (threads - 1).bit_length() - 1
    if threads > 1 or total >= target.tuning.worth_dividing:
        _divide(block, replace(target, threads=threads), uses)


def _longest_run(run: Callable[[int], Region], enough: float, margin: float) -> Region:
    """Try the first kernel's other axes too, since the threads must meet wherever a run ends."""
    regions = [run(0)]
    while regions[-1].has_other_axes and regions[-1].cycles < enough:
        regions[-1].abandon()
        regions.append(run(len(regions)))
    best = max(range(len(regions)), key=lambda passed: regions[passed].cycles * (1 if passed else margin))
    if best == len(regions) - 1:
        return regions[-1]
    regions[-1].abandon()
    return run(best)


def _share_routine(call: Call, target: Target) -> Statement:
    routine = call.routine
    if routine is None or cycles(call) < target.tuning.worth_dividing:
        return call
    share = -(-routine.items // (target.threads * routine.grain)) * routine.grain
    if share >= routine.items:
        return call
    count, rest = divmod(routine.items, share)
    counter = LoopIndex(count)

    def part(items: int, move: Callable[[Access, int], Access]) -> Call:
        moved, split = list(map(move, call.inputs + call.outputs, routine.steps)), len(call.inputs)
        return Call(call.node, moved[:split], moved[split:], routine._replace(items=items))

    usual = part(share, lambda access, step: access._replace(steps=(*access.steps, (counter, share * step))))
    last = part(rest, lambda access, step: access._replace(offset=access.offset + count * share * step))
    return Parallel(counter, [usual], [last] if rest else [])


def _divide(block: list[Statement], target: Target, uses: Counter[Buffer]) -> None:
    costs = {statement: cycles(statement) for statement in block}
    total, tuning = sum(costs.values()), target.tuning
    before = lazy_predecessors(block)
    # A loop can be divided in one way only, by its rows, so everything around it follows that.
    owners: Partition = {}
    carried: set[Buffer] = set()
    for statement in block:
        if isinstance(statement, Loop) and (trial := Region(target, {})).admit(statement):
            owners.update(trial.read | trial.written)
            carried.update(trial.written)
    # What gives a loop its first values goes with it, so that each task has carries of its own.
    fills = {kernel for kernel in block if any(access.buffer in carried for access in kernel.writes())}
    done: set[Statement] = set()
    waiting, block[:] = block[::-1], []

    def emit(statement: Statement) -> None:
        for inner in () if isinstance(statement, Parallel) else statement.blocks():
            if sum(map(cycles, inner)) >= tuning.worth_dividing:
                _divide(inner, target, uses)
        block.append(_share_routine(statement, target) if isinstance(statement, Call) else statement)
        done.add(statement)

    def run(window: Sequence[Statement], passed_over: int) -> Region:
        """The first statement and all that can follow it, or nothing."""
        region = Region(target, owners, passed_over)
        for statement in window:
            is_ready = all(other in done or other in region.members for other in before[statement])
            if is_ready and not region.admit(statement) and not region.members:
                break
        return region

    while waiting:
        window, waiting[-tuning.region_lookahead :] = waiting[-tuning.region_lookahead :][::-1], []
        for statement in window:
            small = costs[statement] < tuning.worth_starting or is_packing(statement, target)
            if small and statement not in fills and before[statement] <= done:
                emit(statement)
        window = [statement for statement in window if statement not in done]
        left = sum(map(costs.__getitem__, window))
        for position, statement in enumerate(window):
            region = _longest_run(partial(run, window[position:]), left / 2, tuning.first_axis_margin)
            if region.members:
                block += region.build(uses) if region.cycles >= min(tuning.worth_region, total / 8) else region.members
                owners.update(region.written if isinstance(block[-1], Parallel) else {})
                done.update(region.members)
                break
            emit(statement)
            left -= costs[statement]
        waiting += [statement for statement in reversed(window) if statement not in done]
