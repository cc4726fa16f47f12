"""A run of statements that can be divided in one way, and the tasks that it becomes.

A task takes its share of the rows through the whole run, so threads meet only where rows mix, and what a task needs
only for itself is small and stays in its core's cache. No result depends on how the rows are shared.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from gradkiln.compiler.ir.cost import cycles
from gradkiln.compiler.ir.dependencies import writes_state
from gradkiln.compiler.ir.statements import (
    Access,
    Buffer,
    Kernel,
    Loop,
    LoopIndex,
    Parallel,
    Product,
    ReductionAxis,
    Statement,
    buffers_of,
    walk,
)
from gradkiln.compiler.matmul.tiling import vector_axis
from gradkiln.compiler.schedule.parallel.partition import Partition, best_axes, expose_owned_axes, periods
from gradkiln.compiler.target import Target

_LONG_ROW = 256  # Elements. Such a row is cut into no less than a vector.
_MANY_POINTS = 1 << 14  # Nor are the rows of such a kernel.
_TASKS_IF_UNEVEN = 8  # For each thread.


def _smallest_share(kernel: Kernel, axis: int, target: Target) -> int:
    """The fewest positions along `axis` that keep the kernel efficient."""
    if isinstance(kernel, Product):
        if axis == vector_axis(kernel):
            return 2 * target.lanes(kernel.left.buffer.dtype)
        rows = [size for other, size in enumerate(kernel.sizes) if other != axis and not kernel.right.strides[other]]
        return 4 if kernel.right.strides[axis] == 0 and max(rows, default=1) < 4 else 1
    is_large = kernel.sizes[axis] > _LONG_ROW or kernel.points > _MANY_POINTS
    return 8 if axis == len(kernel.sizes) - 1 and is_large else 1


def _possible_tasks(kernel: Kernel, axis: int, target: Target) -> int:
    return 0 if kernel.reduced[axis] else kernel.sizes[axis] // _smallest_share(kernel, axis, target)


def _needed_tasks(kernel: Kernel, possible: list[int], target: Target) -> int:
    """A large product leaves a small batch for another axis, rather than leave half of the threads idle."""
    if not isinstance(kernel, Product) or target.threads <= 2:
        return 0
    busy = min(target.threads, max(possible), int(cycles(kernel)) // max(target.tuning.worth_region, 1))
    return busy // 2 + 1 if busy > 2 else 0


def _set_outside_slabs(kernel: Kernel, axis: int) -> set[Buffer]:
    """The buffers of which each point sets its own elements, though the axis does not cut them into slabs."""
    shared = [store.access for store in kernel.stores if store.mode != "set" or store.indices]
    shared += [access for access in kernel.writes() if not access.strides[axis]]
    uncut = {buffer for buffer, period in periods(kernel, kernel.writes(), axis) if not period}
    return uncut - {access.buffer for access in shared + kernel.reads()}


@dataclass
class Region:
    target: Target
    owners: Partition  # How earlier regions, and loops still to come, divide their arrays.
    passed_over: int = 0  # So many of the first kernel's best axes are not taken.
    has_other_axes: bool = False  # Whether the first kernel has any left after the one taken.
    units: int = 0  # Every divided axis is a multiple of this.
    most_tasks: int = 1 << 30
    members: dict[Statement, None] = field(default_factory=dict)
    axes: dict[Kernel, int] = field(default_factory=dict)
    written: Partition = field(default_factory=dict)
    read: Partition = field(default_factory=dict)
    undoings: list[Callable[[], None]] = field(default_factory=list)
    fallible: bool = False
    sealed: frozenset[Buffer] = frozenset()  # Written, but not in slabs, as inside padding. For one kernel alone.
    cycles: float = 0
    divided_bytes: int = 0
    shared_bytes: int = 0

    def admit(self, statement: Statement) -> bool:
        parts = list(walk([statement]))
        if any(not isinstance(part, Kernel | Loop) or (isinstance(part, Loop) and part.poll_every) for part in parts):
            return False
        if not any(isinstance(part, Kernel) for part in parts) or (self.fallible and writes_state(statement)):
            return False
        trial = (
            self
            if len(parts) == 1
            else replace(self, axes=dict(self.axes), written=dict(self.written), read=dict(self.read))
        )
        if not all(
            trial._admit_kernel(part, in_loop=part is not statement) for part in parts if isinstance(part, Kernel)
        ):
            return False
        vars(self).update(vars(trial))
        self.members[statement] = None
        self.fallible |= statement.fallible
        self.cycles += cycles(statement)
        return True

    def abandon(self) -> None:
        """Leave every kernel that it has looked at as it was."""
        while self.undoings:
            self.undoings.pop()()

    def _admit_kernel(self, kernel: Kernel, in_loop: bool) -> bool:
        if kernel.ordered or (self.sealed and not self.sealed.isdisjoint(buffers_of(kernel))):
            return False
        owners = {
            access.buffer: self.written.get(access.buffer) or self.owners.get(access.buffer)
            for access in kernel.reads() + kernel.writes()
        }
        owners = {buffer: period for buffer, period in owners.items() if period}
        if undo := expose_owned_axes(kernel, owners):
            self.undoings.append(undo)
        possible = [_possible_tasks(kernel, axis, self.target) for axis in range(len(kernel.sizes))]
        needed = 0 if in_loop else _needed_tasks(kernel, possible, self.target)
        narrow = [axis for axis, count in enumerate(possible) if count < max(needed, 2)]
        may_seal = not in_loop and (needed or not isinstance(kernel, Product))
        choices = best_axes(kernel, owners, in_loop, self.target.tuning, narrow)[0 if self.axes else self.passed_over :]
        for axis in choices:
            size = kernel.sizes[axis]
            units = math.gcd(self.units, size)
            most_tasks = min(self.most_tasks, possible[axis])
            enough = min(self.target.threads, self.units or size, self.target.tuning.enough_tasks)
            if min(units, most_tasks) < max(2, enough, needed):
                continue
            if (
                min(units, most_tasks) < min(self.units, self.most_tasks, self._wanted_tasks() // 4)
                and self.members
                and not in_loop
                and cycles(kernel) < self.cycles / 8
            ):
                continue  # A small kernel is not worth making every task too large for the cache.
            writes, reads = periods(kernel, kernel.writes(), axis), periods(kernel, kernel.reads(), axis)
            sealed = _set_outside_slabs(kernel, axis).difference(self.written, self.read) if may_seal else set()
            writes = [(buffer, period) for buffer, period in writes if buffer not in sealed]
            own = dict(writes)
            if all(
                period and period == own[buffer] == self.written.get(buffer, period) == self.read.get(buffer, period)
                for buffer, period in writes
            ) and all(
                period == self.written.get(buffer, period) == own.get(buffer, period) for buffer, period in reads
            ):
                self.has_other_axes |= not (self.axes or in_loop or axis == choices[-1])
                self.units, self.most_tasks, self.axes[kernel] = units, most_tasks, axis
                new = own.keys() - self.written.keys()
                self.divided_bytes += sum(buffer.bytes for buffer in new)
                self.written.update(own)
                self.sealed |= sealed
                for buffer, period in reads:
                    self.shared_bytes += 0 if period or buffer in self.read else buffer.bytes
                    self.read[buffer] = period if self.read.get(buffer, period) == period else None
                return True
        return False

    def _wanted_tasks(self) -> int:
        """Enough for the threads, and for what one task writes to stay in its core's cache."""
        # Every task reads the undivided arrays again, so it should have more of its own than of those.
        each = max(self.target.second_cache_bytes // 4, 3 * self.shared_bytes)
        # Tasks beyond a limit end at once, and the threads must still share the others evenly.
        is_uneven = any(limit.axis == axis for kernel, axis in self.axes.items() for limit in kernel.limits)
        least = self.target.threads * (_TASKS_IF_UNEVEN if is_uneven and self.target.threads > 1 else 1)
        return max(least, min(self.divided_bytes // each, self.target.tuning.wanted_tasks))

    def _share(self) -> int:
        """The units in one task."""
        threads, wanted = self.target.threads, self._wanted_tasks()
        limit = min(self.units, self.most_tasks)
        even = [
            count
            for count in range(1, min(limit, 2 * self.target.tuning.wanted_tasks) + 1)
            if self.units % count == 0 and (count % threads == 0 or count >= 4 * threads)
        ]
        if even and min(even) <= 4 * wanted:
            return self.units // min(even, key=lambda count: abs(math.log(count / wanted)))
        return -(-self.units // min(limit, threads))

    def build(self, uses: Counter[Buffer]) -> list[Statement]:
        members = list(self.members)
        share = self._share()
        count, rest = divmod(self.units, share)
        too_short = any(
            isinstance(kernel, Product)
            and axis == vector_axis(kernel)
            and 0 < kernel.sizes[axis] // self.units * rest < self.target.lanes(kernel.left.buffer.dtype)
            for kernel, axis in self.axes.items()
        )
        if too_short:  # A last share narrower than a vector joins the one before it.
            count, rest = count - 1, rest + share
        if count + (rest > 0) < 2:
            return members
        inside = Counter(access.buffer for kernel in self.axes for access in kernel.reads() + kernel.writes())
        private = {
            buffer: replace(buffer, size=buffer.size // self.units * max(share, rest), private=True)
            for buffer, period in self.written.items()
            if buffer.kind == "temporary" and period and buffer.size % period == 0 and inside[buffer] == uses[buffer]
        }
        counter = LoopIndex(count)

        def shrunk(buffer: Buffer, distance: int) -> int:
            """A private buffer keeps only one task's slabs of each period."""
            whole_periods = buffer in private and distance % (self.written[buffer] or 1) == 0
            return distance // self.units * max(share, rest) if whole_periods else distance

        def part(statement: Statement, first: int | None, units: int) -> Statement:
            if isinstance(statement, Loop):
                return replace(statement, body=[part(inner, first, units) for inner in statement.body])
            assert isinstance(statement, Kernel)
            kernel, axis = statement.copy(), self.axes[statement]
            scale = kernel.sizes[axis] // self.units

            def move(access: Access) -> Access:
                step = access.strides[axis] * scale
                if access.buffer in private:
                    strides = tuple(shrunk(access.buffer, stride) for stride in access.strides)
                    steps = tuple((loop, shrunk(access.buffer, step)) for loop, step in access.steps)
                    within = access.offset % (self.written[access.buffer] or 1)
                    return Access(
                        private[access.buffer], shrunk(access.buffer, access.offset - within) + within, strides, steps
                    )
                if first is not None:
                    return access._replace(offset=access.offset + first * step)
                return access._replace(steps=(*access.steps, (counter, units * step))) if step else access

            if isinstance(kernel, Product):
                left, right = kernel.left.buffer, kernel.right.buffer
                kernel.depth = tuple(
                    ReductionAxis(size, shrunk(left, a), shrunk(right, b)) for size, a, b in kernel.depth
                )
            kernel.rewrite_accesses(move)
            kernel.sizes = kernel.sizes[:axis] + (units * scale,) + kernel.sizes[axis + 1 :]
            return kernel

        last = [part(statement, count * share, rest) for statement in members] if rest else []
        return [Parallel(counter, [part(statement, None, share) for statement in members], last)]
