"""Which statements of a block must come before which."""

from __future__ import annotations

from collections.abc import Sequence

from gradkiln.compiler.ir.statements import Buffer, Kernel, Statement, walk
from gradkiln.core.dtypes import bool_

_FAILURE = Buffer("temporary", bool_, 0)
"""Stands for "nothing has failed yet": what can fail writes it, and what writes state reads it."""


def writes_state(statement: Statement) -> bool:
    return any(access.buffer.is_state for inner in walk([statement]) for access in inner.writes())


def _homes(buffer: Buffer) -> list[Buffer]:
    return [buffer] if buffer.alias is None else [buffer, *_homes(buffer.alias.buffer)]


def predecessors(block: Sequence[Statement]) -> dict[Statement, set[Statement]]:
    writers: dict[Buffer, list[Statement]] = {}
    readers: dict[Buffer, list[Statement]] = {}
    found: dict[Statement, set[Statement]] = {}
    for statement in block:
        parts = list(walk([statement]))
        read = {access.buffer for part in parts for access in part.reads()}
        written = {access.buffer for part in parts for access in part.writes()}
        if statement.blocks():  # Its results are computed in place, under other names.
            written = {home for buffer in written for home in _homes(buffer)}
        if any(buffer.is_state for buffer in written):
            read.add(_FAILURE)
        if statement.fallible:
            written.add(_FAILURE)
        earlier = found[statement] = set()
        for buffer in read:
            earlier.update(writers.get(buffer, ()))
            readers.setdefault(buffer, []).append(statement)
        for buffer in written:
            if buffer.write_once:
                earlier.update(readers.get(buffer, ()))
                writers.setdefault(buffer, []).append(statement)
            else:
                earlier.update(readers.pop(buffer, ()), writers.get(buffer, ()))
                writers[buffer] = [statement]
        earlier.discard(statement)
    return found


def _is_lazy(statement: Statement) -> bool:
    return isinstance(statement, Kernel) and statement.is_lazy


def postponed(block: Sequence[Statement]) -> list[Statement]:
    """The block with each lazy kernel just before the first statement that waits for it."""
    if not any(map(_is_lazy, block)):
        return list(block)
    before, positions = predecessors(block), {statement: position for position, statement in enumerate(block)}
    found: dict[Statement, None] = {}
    for statement in sorted(block, key=_is_lazy):
        waiting = [statement]
        for own in waiting:
            waiting += before[own].difference(found, waiting)
        found |= dict.fromkeys(sorted(waiting, key=positions.__getitem__))
    return list(found)


def lazy_predecessors(block: Sequence[Statement]) -> dict[Statement, set[Statement]]:
    """`predecessors` in a `postponed` block, where a lazy kernel also waits for all that its first user does."""
    before = predecessors(block)
    waiting: list[Statement] = []
    for statement in block:
        if _is_lazy(statement):
            waiting.append(statement)
        elif waiting:
            others = {own for part in (*waiting, statement) for own in before[part]}.difference(waiting)
            while waiting:
                before[waiting.pop()] |= others
    return before
