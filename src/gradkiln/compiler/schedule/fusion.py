"""Joining kernels that visit the same points, so that values pass in registers instead of through memory."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator

from gradkiln.compiler.ir.axes import Axis, correspond, normalize, remap, remapped, transposed_axes
from gradkiln.compiler.ir.cost import needs_vectors, vectorises
from gradkiln.compiler.ir.counts import Count
from gradkiln.compiler.ir.dependencies import postponed, predecessors, writes_state
from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import (
    Buffer,
    Expression,
    Kernel,
    Limit,
    Product,
    Statement,
    Store,
    all_blocks,
    buffers_of,
    resolved,
    walk,
)
from gradkiln.compiler.matmul.tiling import vector_axis
from gradkiln.compiler.target import Target
from gradkiln.core.dtypes import float32


def fuse(program: Program) -> None:
    readers = Counter(access.buffer for statement in walk(program.statements) for access in statement.reads())
    for block in all_blocks(program.statements):
        block[:] = postponed(_Fusion(block, readers, program.target).run())
    while _remove_dead(
        program.statements, {access.buffer for statement in walk(program.statements) for access in statement.reads()}
    ):
        pass
    for statement in walk(program.statements):
        statement.rewrite_accesses(resolved)
        if isinstance(statement, Kernel):
            normalize(statement)


def _is_fusable(statement: Statement, small: int) -> bool:
    if not isinstance(statement, Kernel) or statement.ordered or any(store.mode == "add" for store in statement.stores):
        return False
    return statement.points < 2 * small or transposed_axes(statement) is None  # A transposition has its own routine.


class _Fusion:
    """One block. Each statement has a position between those it depends on and those that depend on it."""

    def __init__(self, block: list[Statement], readers: Counter[Buffer], target: Target) -> None:
        self.block, self.tuning = block, target.tuning
        self.has_vectors = target.lanes(float32) >= 4
        self.readers = readers
        self.before = predecessors(block)
        self.after: dict[Statement, set[Statement]] = {statement: set() for statement in block}
        self.position: dict[Statement, float] = {}
        for index, statement in enumerate(block):
            for earlier in self.before[statement]:
                self.after[earlier].add(statement)
            # Scalars that wait for nothing, such as a learning rate, go first and so hold nothing back.
            early = (
                isinstance(statement, Kernel)
                and statement.points == 1
                and all(self.position[other] < 0 for other in self.before[statement])
            )
            self.position[statement] = index - len(block) if early else index
        self.fusable = {statement for statement in block if _is_fusable(statement, self.tuning.small_array)}
        self.scalar = {kernel for kernel in self.fusable if isinstance(kernel, Kernel) and not vectorises(kernel)}

    def run(self) -> list[Statement]:
        # First each value moves down to its earliest user, so that it is not stored only to be used much later.
        for kernel in reversed(self.block):
            if kernel in self.position and type(kernel) is Kernel and not any(kernel.reduced) and self.after[kernel]:
                user = min(self.after[kernel], key=self.position.__getitem__)
                if isinstance(user, Kernel) and not (any(user.reduced) and len(self._users(kernel)) > 1):
                    self._merge(kernel, user, self.position[user], flowing=True)
        # Then each kernel joins one whose results it reads, or failing that one that reads what it reads.
        most_producers, most_siblings = self.tuning.fusion_candidates
        last_reader: dict[Buffer, Statement] = {}
        for statement in self._ordered():
            if statement not in self.position:
                continue
            while statement in self.fusable:
                producers = sorted(self.before[statement], key=self.position.__getitem__, reverse=True)[:most_producers]
                siblings = [last_reader.get(access.buffer) for access in statement.reads()][:most_siblings]
                attempts = [(other, True) for other in producers] + [(other, False) for other in siblings]
                for other, flowing in attempts:
                    if other in self.position and other is not statement:
                        first, second = sorted((other, statement), key=self.position.__getitem__)
                        merged = self._merge(first, second, self.position[first], flowing=flowing)
                        if merged is not None:
                            statement = merged
                            break
                else:
                    break
            last_reader.update((access.buffer, statement) for access in statement.reads())
        return self._ordered()

    def _users(self, kernel: Kernel) -> set[Statement]:
        """Those after it, less the kernels that only overwrite what it reads."""
        written = {access.buffer for access in kernel.writes()}
        return {own for own in self.after[kernel] if own.blocks() or not written.isdisjoint(buffers_of(own))}

    def _ordered(self) -> list[Statement]:
        return sorted(self.position, key=self.position.__getitem__)

    def _merge(self, first: Statement, second: Statement, preferred: float, *, flowing: bool) -> Kernel | None:
        if first not in self.fusable or second not in self.fusable:
            return None
        assert isinstance(first, Kernel) and isinstance(second, Kernel)
        if (second.is_lazy and not first.is_lazy and not flowing) or (first.is_lazy and not flowing and first.reads()):
            return None
        if first.points != second.points or _operations(first) + _operations(second) > self.tuning.largest_kernel:
            return None
        if self.has_vectors and not self.scalar.isdisjoint(pair := (first, second)) and any(map(needs_vectors, pair)):
            return None
        # Joining small kernels saves little, so it must not make the first's other users wait for anything more.
        # Nor may a total be put off: threads have to meet for it.
        if (first.points < self.tuning.small_array or (not flowing and all(first.reduced))) and (
            self._would_delay(first, second) or (not flowing and self._would_delay(second, first))
        ):
            return None
        # A sum down the rows would decide how threads divide the values that it sums.
        if any(first.reduced) != any(second.reduced):
            rows, total = (second, first) if any(first.reduced) else (first, second)
            if (total.reduced[0] or not total.reduced[-1]) and self._users(rows) - {total}:
                return None
        before = (self.before[first] | self.before[second]) - {first, second}
        after = (self.after[first] | self.after[second]) - {first, second}
        low = max(map(self.position.__getitem__, before), default=-math.inf)
        high = min(map(self.position.__getitem__, after), default=math.inf)
        margin = min(1, high - low) / 2
        position = preferred if low < preferred < high else low + margin if preferred <= low else high - margin
        if not low < position < high:
            return None
        legal = (found for found in _correspondences(first, second, flowing) if _is_legal(first, second, *found))
        axes = next((found for found in legal if _keeps_tile(first, found[0], *self.tuning.fused_pieces)), None)
        if axes is None or (limits := self._shared_limits(first, second, *axes)) is None:
            return None
        remap(first, axes[0])
        remap(second, axes[1])
        kept, dropped = (first, second) if isinstance(first, Product) else (second, first)
        self._join(first, second, kept)
        kept.limits = limits
        for neighbours, links in ((before, self.after), (after, self.before)):
            for other in neighbours:
                links[other].discard(dropped)
                links[other].add(kept)
        self.before[kept], self.after[kept], self.position[kept] = before, after, position
        del self.position[dropped]
        if dropped in self.scalar:
            self.scalar.add(kept)
        return kept

    def _shared_limits(self, first: Kernel, second: Kernel, *axes: list[Axis]) -> tuple[Limit, ...] | None:
        """Those of the joined kernel, or None if it would lose one that it needs or that saves much."""
        if not (first.limits or second.limits):
            return ()
        own, other = (
            {
                _end_of(limit): limit
                for old in kernel.limits
                for limit in [old._replace(position=remapped(old.position, new))]
            }
            for kernel, new in zip((first, second), axes)
        )
        loads = Counter(access.buffer for access in second.direct_loads())
        vanishes = not first.fallible and all(
            not _is_needed(buffer, Counter({buffer: self.readers[buffer] - loads[buffer]}))
            for buffer, *_ in first.writes()
        )
        kept = {
            end: own[end] if end in own and own[end].is_exact else limit
            for end, limit in other.items()
            if vanishes or end in own
        }
        lost = [limit for end, limit in (*own.items(), *other.items()) if end not in kept]
        if lost and (first.points >= self.tuning.small_array or any(limit.is_exact for limit in lost)):
            return None
        is_ragged = any(own.is_exact and not own.end.is_multiple_of(max(own.position.strides)) for own in kept.values())
        return None if is_ragged else tuple(kept.values())

    def _would_delay(self, kernel: Statement, partner: Statement) -> bool:
        awaited = self.before[partner] - self.before[kernel] - {kernel}
        return bool(self.after[kernel] - {partner}) and any(self.position[other] >= 0 for other in awaited)

    def _join(self, first: Kernel, second: Kernel, kept: Kernel) -> None:
        stored = {store.access: store.value for store in first.stores}
        for expression in second.expressions:
            if expression.access in stored:
                assert expression.access is not None
                self.readers[expression.access.buffer] -= 1
                expression.operands = (stored[expression.access],)
                expression.operation, expression.access = "same", None
        replaced = {store.access for store in second.stores}
        stores = [
            store
            for store in first.stores
            if store.access not in replaced and _is_needed(store.access.buffer, self.readers)
        ]
        kept.reduced = tuple(a or b for a, b in zip(first.reduced, second.reduced))
        kept.expressions, kept.stores = first.expressions + second.expressions, stores + second.stores
        kept.source, kept.is_lazy = first.source or second.source, first.is_lazy and second.is_lazy


def _end_of(limit: Limit) -> tuple[int, Count]:
    return limit.axis, limit.end.steps(max(limit.position.strides))


def _operations(kernel: Kernel) -> int:
    return len(kernel.expressions) // 3


def _is_needed(buffer: Buffer, readers: Counter[Buffer] | set[Buffer]) -> bool:
    read = readers[buffer] > 0 if isinstance(readers, Counter) else buffer in readers
    return read or buffer.kind != "temporary" or buffer.alias is not None


def _correspondences(first: Kernel, second: Kernel, flowing: bool) -> Iterator[tuple[list[Axis], list[Axis]]]:
    """Ways to walk both kernels in step, through a buffer that the second reads and the first writes (or reads)."""
    offered = [store.access for store in first.stores if not store.reduces] if flowing else first.direct_loads()
    for access in second.direct_loads():
        for own in offered:
            if own.buffer is access.buffer and (found := correspond(first, own, second, access)) is not None:
                yield found


def _is_legal(first: Kernel, second: Kernel, own: list[Axis], other: list[Axis]) -> bool:
    if isinstance(second, Product) or (writes_state(second) and first.fallible):
        return False
    flags = [[kernel.reduced[axis] for axis, _, _ in axes] for kernel, axes in ((first, own), (second, other))]
    if any(flags[0]) and any(flags[1]) and flags[0] != flags[1]:
        return False
    if isinstance(first, Product) and (any(flags[1]) or second.fallible):
        return False
    # Where one writes what the other touches, both must mean the same element at each point.
    for writer, writer_axes, user, user_axes in ((first, own, second, other), (second, other, first, own)):
        stores: dict[Buffer, list[Store]] = {}
        for store in writer.stores:
            stores.setdefault(store.access.buffer, []).append(store)
        loads = [item for item in user.expressions if item.access is not None and item.access.buffer in stores]
        if any(load.operands for load in loads):
            return False
        if isinstance(user, Product) and (user.left.buffer in stores or user.right.buffer in stores):
            return False
        touched = [load.access for load in loads if load.access]
        for access in touched + [access for access in user.writes() if not access.buffer.write_once]:
            for store in stores.get(access.buffer, ()):
                if store.reduces or remapped(store.access, writer_axes) != remapped(access, user_axes):
                    return False
    return True


def _keeps_tile(product: Kernel, axes: list[Axis], rows: int, width: int) -> bool:
    """An epilogue must not cut the product's axes into pieces too short for its register tile."""
    if not isinstance(product, Product):
        return True
    columns = vector_axis(product)
    for axis in range(len(product.sizes)):
        pieces = [(scale, piece) for own, piece, scale in axes if own == axis]
        if len(pieces) > 1 and (
            min(pieces)[1] % width if axis == columns else max(piece for _, piece in pieces) < rows
        ):
            return False
    return True


def _remove_dead(block: list[Statement], read: set[Buffer]) -> bool:
    """Drop stores that nothing reads and tidy the expressions. Says whether any store went."""
    changed = False
    for position, statement in enumerate(block):
        for inner in statement.blocks():
            changed |= _remove_dead(inner, read)
        if isinstance(statement, Kernel):
            stores = [store for store in statement.stores if _is_needed(store.access.buffer, read)]
            changed |= len(stores) != len(statement.stores)
            statement.stores = stores
            _tidy(statement)
        if isinstance(statement, Product) and all(item.operation != "product" for item in statement.expressions):
            # Only what had joined its epilogue is left.
            parts = statement.sizes, statement.reduced, statement.expressions, statement.stores
            block[position], changed = Kernel(*parts, source=statement.source, limits=statement.limits), True
    block[:] = [statement for statement in block if not isinstance(statement, Kernel) or statement.expressions]
    return changed


def _tidy(kernel: Kernel) -> None:
    """Evaluate each distinct expression once, and only if it is needed."""
    chosen: dict[Expression, Expression] = {}
    known: dict[object, Expression] = {}
    for expression in kernel.expressions:
        expression.operands = tuple([chosen[operand] for operand in expression.operands])
        detail = (expression.indexed, expression.check) if expression.value is None else expression.value.tobytes()
        key = expression.operation, expression.dtype, expression.operands, expression.access, detail
        chosen[expression] = (
            expression.operands[0] if expression.operation == "same" else known.setdefault(key, expression)
        )
    needed = {expression for expression in known.values() if expression.check}
    for store in kernel.stores:
        store.value, store.indices = chosen[store.value], tuple(chosen[index] for index in store.indices)
        needed.update((store.value, *store.indices))
    for expression in reversed(known.values()):
        if expression in needed:
            needed.update(expression.operands)
    kernel.expressions = [expression for expression in known.values() if expression in needed]
    if not any(store.reduces for store in kernel.stores):
        kernel.reduced = (False,) * len(kernel.sizes)
