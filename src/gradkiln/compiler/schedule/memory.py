"""Giving every temporary a place in one arena. Those that are never alive together share."""

from __future__ import annotations

import bisect
import heapq
import itertools

from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Buffer, Loop, Parallel, Statement, buffers_of, walk
from gradkiln.compiler.schedule.packing import pack_tightly
from gradkiln.compiler.target import Target
from gradkiln.core.memory import ALIGNMENT


def _lifetimes(program: Program) -> dict[Buffer, list[int]]:
    spans: dict[Buffer, list[int]] = {}
    regions: list[tuple[int, int, Statement, set[Buffer]]] = []
    clock = itertools.count()

    def visit(statement: Statement) -> set[Buffer]:
        start = next(clock)
        used = set()
        for buffer in buffers_of(statement):
            if buffer.kind == "temporary":
                used.add(buffer)
                spans.setdefault(buffer, [start, start])[1] = start
        inner = [visit(part) for block in statement.blocks() for part in block]
        used.update(*inner)
        if isinstance(statement, Loop | Parallel):
            regions.append((start, next(clock), statement, used))
        return used

    for statement in program.statements:
        visit(statement)
    # What crosses a loop's edge lives through all its iterations, and what tasks share through all the tasks.
    for start, end, region, used in regions:
        lasting = set()
        if isinstance(region, Parallel):
            lasting = {buffer for buffer in used if not buffer.private}.union(*map(buffers_of, region.setup))
        for buffer in used:
            span = spans[buffer]
            if span[0] <= start or span[1] > end or buffer in lasting:
                span[:] = min(span[0], start), max(span[1], end)
    return spans


def _place(spans: dict[Buffer, list[int]], target: Target) -> int:
    """First fit, in order of birth. Returns the bytes needed."""
    taken: list[tuple[int, int]] = []
    deaths: list[tuple[int, tuple[int, int]]] = []
    total, lookback = 0, target.tuning.arena_lookback
    for buffer, (birth, death) in sorted(spans.items(), key=lambda item: (item[1][0], -item[0].size)):
        while deaths and deaths[0][0] < birth:
            del taken[bisect.bisect_left(taken, heapq.heappop(deaths)[1])]
        size = -(-max(1, buffer.size) * buffer.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        size += 5 * ALIGNMENT * (size % target.page_bytes == 0)  # Arrays whole pages apart evict one another.
        offset = 0 if len(taken) < lookback else taken[-lookback][1]
        for start, end in taken[1 - lookback :] if offset else taken:
            if start - offset >= size:
                break
            offset = end
        buffer.offset = offset
        bisect.insort(taken, (offset, offset + size))
        heapq.heappush(deaths, (death, (offset, offset + size)))
        total = max(total, offset + size)
    return pack_tightly(spans, total) if len(spans) <= target.tuning.packed_arena else total


def plan_memory(program: Program) -> None:
    spans, target = _lifetimes(program), program.target
    regions = [statement for statement in walk(program.statements) if isinstance(statement, Parallel)]
    shared = {
        buffer
        for statement in walk(regions)
        for buffer in buffers_of(statement)
        if buffer in spans and not buffer.private
    }
    if target.threads > 1 and sum(buffer.bytes for buffer in shared) <= target.tuning.unshared_bytes:
        end = max((death for _, death in spans.values()), default=0)
        spans.update({buffer: [0, end] for buffer in shared})
    program.shared_bytes = _place({buffer: span for buffer, span in spans.items() if not buffer.private}, target)
    program.private_bytes = _place({buffer: span for buffer, span in spans.items() if buffer.private}, target)
    program.has_arena = True
