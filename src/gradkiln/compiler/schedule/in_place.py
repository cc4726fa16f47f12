"""Letting an elementwise kernel write over an array that nothing reads later, where memory comes before speed."""

from __future__ import annotations

from collections import Counter

from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Access, Buffer, Kernel, buffers_of, walk


def work_in_place(program: Program) -> None:
    if not program.target.tuning.saves_memory:
        return
    last = {buffer: own for own in program.statements for part in walk([own]) for buffer in buffers_of(part)}
    writers = Counter(access.buffer for part in walk(program.statements) for access in part.writes())
    homes: dict[Buffer, Buffer] = {}

    def moved(access: Access) -> Access:
        return access._replace(buffer=homes.get(access.buffer, access.buffer))

    for kernel in program.statements:
        if type(kernel) is not Kernel or any(kernel.reduced) or kernel.ordered or kernel.limits:
            continue
        loads = Counter(access.buffer for access in kernel.reads())
        spare = [own for own in kernel.direct_loads() if loads[own.buffer] == 1 and last[own.buffer] is kernel]
        for store in kernel.stores:
            new = store.access.buffer
            for old in spare if new.kind == "temporary" and writers[new] == 1 and store.mode == "set" else ():
                is_like = (old.buffer.kind, old.buffer.dtype, old.buffer.size) == (new.kind, new.dtype, new.size)
                if is_like and old[1:] == store.access[1:] and not old.buffer.write_once:
                    homes[new] = moved(old).buffer
                    spare.remove(old)
                    break
    for part in walk(program.statements):
        part.rewrite_accesses(moved)
