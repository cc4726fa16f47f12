"""Where a compiled function spends its time."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln.backends.c.codegen.render import timed_statements
from gradkiln.backends.c.executable import NativeExecutable
from gradkiln.compiler.ir.cost import bytes_touched, operations
from gradkiln.compiler.ir.printer import summary
from gradkiln.compiler.ir.statements import Kernel, Loop, Parallel, Statement, walk
from gradkiln.core.context import Source
from gradkiln.core.memory import allocate

_FEWEST_RUNS = 3
"""The first finds none of its memory mapped."""


@dataclass(frozen=True)
class KernelProfile:
    """One kernel, over all its runs in one call. Inside a `while_loop`, counts are for one iteration."""

    description: str
    source: Source | None
    runs: int
    seconds: float
    flops: int
    bytes: int


@dataclass(frozen=True)
class Profile:
    """The kernels in the order they run, timed on one thread. Printing it lists the slowest first."""

    kernels: list[KernelProfile]

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __str__(self) -> str:
        lines = [f"{'µs':>9} {'share':>6} {'GFLOP/s':>8} {'KiB':>8} {'runs':>5}  kernel"]
        for kernel in sorted(self.kernels, key=lambda kernel: -kernel.seconds):
            seconds = max(kernel.seconds, 1e-9)
            place = "" if kernel.source is None else f"  ({os.path.basename(kernel.source[0])}:{kernel.source[1]})"
            lines.append(
                f"{seconds * 1e6:9.1f} {seconds / max(self.seconds, 1e-9):6.1%} {kernel.flops / seconds / 1e9:8.1f} "
                f"{kernel.bytes / 1024:8.0f} {kernel.runs:5}  {kernel.description}{place}"
            )
        return "\n".join([*lines, f"{self.seconds * 1e6:9.1f} in all, on one thread"])

    __repr__ = __str__


def _runs(block: Sequence[Statement], count: int) -> Iterator[tuple[Statement, int]]:
    for statement in block:
        yield statement, count
        for position, inner in enumerate(statement.blocks()):
            repeats = max(statement.counter.count, 1) if isinstance(statement, Loop | Parallel) and position == 0 else 1
            yield from _runs(inner, count * repeats)


def profile(executable: NativeExecutable, inputs: Sequence[np.ndarray], seconds: float) -> Profile:
    """Run a timed build on copies of `inputs` for about `seconds`, and keep each kernel's best time."""
    program = executable.program
    timed = NativeExecutable(executable.body, executable.updates, executable.toolchain, program)
    statements = timed_statements(program)
    times = np.zeros(len(statements), np.int64)
    timed.table[timed.layout.times] = times.ctypes.data
    arrays = [allocate(*type_) for type_ in executable.body.input_types + executable.result_types]
    timed.point_all(dict(enumerate(arrays)))
    best, deadline = None, time.perf_counter() + seconds
    for run in itertools.count():
        if run >= _FEWEST_RUNS and time.perf_counter() > deadline:
            break
        for array, given in zip(arrays, inputs):
            array[...] = given
        times[:] = 0
        if status := timed.call():
            timed.raise_failure(status)
        best = times.copy() if best is None else np.minimum(best, times)
    assert best is not None
    runs = dict(_runs(program.statements, 1))

    def entry(statement: Statement, nanoseconds: int) -> KernelProfile:
        kernels = [inner for inner in walk([statement]) if isinstance(inner, Kernel)]
        flops, touched = (
            sum(measure(kernel) * runs[kernel] for kernel in kernels) for measure in (operations, bytes_touched)
        )
        return KernelProfile(summary(statement), statement.source, runs[statement], nanoseconds * 1e-9, flops, touched)

    return Profile(list(map(entry, statements, best.tolist())))
