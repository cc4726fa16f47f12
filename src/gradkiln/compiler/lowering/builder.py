"""Making buffers and one-operation kernels, each placed outside as many loops as it can be."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradkiln.compiler.ir.axes import normalize
from gradkiln.compiler.ir.statements import Access, Buffer, Expression, Kernel, LoopIndex, Statement, Store, StoreMode
from gradkiln.compiler.lowering.layout import View, dense_view, elementwise_order, is_scattered
from gradkiln.compiler.target import Target
from gradkiln.core.context import Source
from gradkiln.core.dtypes import DType
from gradkiln.core.shapes import Shape
from gradkiln.core.structure import uniform_value


@dataclass
class Frame:
    """A block being filled: the program, a branch, or with `counter` a loop's body."""

    counter: LoopIndex | None
    statements: list[Statement] = field(default_factory=list)
    copies: dict[Any, View] = field(default_factory=dict)


def load(view: View) -> Expression:
    buffer, access = view.buffer, view.access
    if buffer.kind in ("constant", "iota") and buffer.origin is None and not any(access.strides) and not access.steps:
        value = buffer.dtype.type(access.offset) if buffer.kind == "iota" else buffer.value[access.offset]
        return Expression("literal", buffer.dtype, value=value)
    return Expression("load", buffer.dtype, access=access)


def constant_view(array: np.ndarray) -> View:
    shape, value = array.shape, uniform_value(array)
    if value is None:
        array = np.asarray(array[tuple(slice(None) if stride else slice(1) for stride in array.strides)], order="C")
    else:
        array = np.asarray(value)
    return dense_view(Buffer("constant", array.dtype, array.size, value=array.reshape(-1)), array.shape).broadcast(
        shape
    )


def is_packed_in_advance(view: View) -> bool:
    """Whether a copy in another layout is made while compiling. One that repeats elements is not worth storing."""
    return view.buffer.kind == "constant" and not view.access.steps and 0 < view.size <= view.buffer.size


def _elements(view: View) -> np.ndarray:
    """A view of a constant, as NumPy sees it."""
    size = view.dtype.itemsize
    strides = [stride * size for stride in view.strides]
    return np.ndarray(view.shape, view.dtype, view.buffer.value, view.access.offset * size, strides)


class Builder:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.frames = [Frame(None)]
        self.source: Source | None = None
        self.is_lazy = False  # Of the kernels being made.
        self.depths: Counter[Buffer] = Counter()  # How many loops and branches lie around each one's writers.
        self.carries: set[Buffer] = set()  # Of the loops being lowered.

    @property
    def depth(self) -> int:
        return len(self.frames) - 1

    @contextmanager
    def block(self, counter: LoopIndex | None) -> Iterator[list[Statement]]:
        self.frames.append(Frame(counter))
        yield self.frames[-1].statements
        self.frames.pop()

    def temporary(self, shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> View:
        buffer = Buffer("temporary", dtype, math.prod(shape))
        self.depths[buffer] = self.depth
        return dense_view(buffer, shape, order)

    def invariant_depth(self, views: Sequence[View]) -> int:
        """The outermost block in which all the views have their final values. Nothing leaves a branch."""
        counters = {counter for view in views for counter, _ in view.access.steps}
        depth, needed = self.depth, max((self.depths[view.buffer] for view in views), default=0)
        while depth > needed and self.frames[depth].counter is not None and self.frames[depth].counter not in counters:
            depth -= 1
        return depth

    def emit(self, kernel: Kernel, operands: Sequence[View] | None = None) -> None:
        """Add a kernel. Given its `operands`, it is the only writer of its result and may move out of loops."""
        if kernel.points == 0:
            return
        depth = self.depth if operands is None or kernel.fallible else self.invariant_depth(operands)
        for store in kernel.stores if operands is not None else ():
            self.depths[store.access.buffer] = depth
        kinds = {access.buffer.kind for access in kernel.reads()}
        is_large = any(access.buffer.size >= self.target.tuning.small_array for access in kernel.writes())
        kernel.is_lazy = is_large and (kinds <= {"constant"} or (self.is_lazy and "temporary" in kinds))
        kernel.source = self.source
        normalize(kernel)
        self.frames[depth].statements.append(kernel)

    def kernel(self, shape: Shape, expressions: list[Expression], stores: list[Store], **fields: Any) -> Kernel:
        return Kernel(shape, fields.pop("reduced", (False,) * len(shape)), expressions, stores, **fields)

    def copy(self, source: View, destination: View, mode: StoreMode = "set", *, sole_writer: bool = False) -> None:
        if destination.size:
            value = load(source.broadcast(destination.shape))
            self.emit(
                self.kernel(destination.shape, [value], [Store(destination.access, value, mode)]),
                [source] if sole_writer else None,
            )

    def in_order(self, view: View, order: Sequence[int], rows: tuple[int, int] = (1, 0)) -> View:
        """A copy with the axes in `order`, made once however often it is asked for.

        `rows` is a width, and the gap to leave after each run of that many elements.
        """
        width, gap = rows
        key = view, tuple(axis for axis in order if view.shape[axis] != 1), gap
        for frame in self.frames:
            if key in frame.copies:
                return frame.copies[key]
        result = self.temporary(view.shape, view.dtype, order)
        result = result.restride(view.shape, [stride + stride // width * gap for stride in result.strides])
        result.buffer.size += view.size // width * gap
        if is_packed_in_advance(view):
            result.buffer.kind, self.depths[result.buffer] = "constant", 0
            result.buffer.value = np.zeros(result.buffer.size, view.dtype)
            _elements(result)[...] = _elements(view)
            if view.buffer.origin is not None:
                result.buffer.origin = view.buffer.origin, view.access.offset, view.shape, view.strides, result.strides
        else:
            self.copy(view, result, sole_writer=True)
        self.frames[self.depths[result.buffer]].copies[key] = result
        return result

    def forget_copies(self, buffer: Buffer) -> None:
        """Its contents are about to change."""
        for frame in self.frames:
            frame.copies = {key: copy for key, copy in frame.copies.items() if key[0].buffer is not buffer}

    def contiguous(self, view: View) -> View:
        return (
            view if view.is_contiguous and view.buffer.kind != "iota" else self.in_order(view, range(len(view.shape)))
        )

    def elementwise(
        self,
        shape: Shape,
        dtype: DType,
        operands: Sequence[View],
        compute: Callable[[tuple[Expression, ...]], Expression],
        wanted: int | None = None,
    ) -> View:
        """A new array. Along axes where no operand varies it is computed once, and broadcast."""
        return self.elementwise_group(shape, [dtype], operands, lambda loads: ([own := compute(loads)], [own]), wanted)[
            0
        ]

    def elementwise_group(
        self,
        shape: Shape,
        dtypes: Sequence[DType],
        operands: Sequence[View],
        compute: Callable[[tuple[Expression, ...]], tuple[list[Expression], list[Expression]]],
        wanted: int | None = None,
    ) -> list[View]:
        """Several arrays from one kernel. `compute` gives all its expressions in order, and those to store."""
        views = [operand.broadcast(shape) for operand in operands]
        own = tuple(
            size if any(view.strides[axis] for view in views) else min(size, 1) for axis, size in enumerate(shape)
        )
        views = [view.restride(own, view.strides) for view in views] if own != shape else views
        order: Sequence[int] = range(len(own))
        if sum(size > 1 for size in own) > 1:
            widest = max(*dtypes, *(view.dtype for view in views), key=lambda type_: type_.itemsize)
            order = elementwise_order(own, views, self.target.lanes(widest), wanted)
            if math.prod(own) >= self.target.tuning.small_array:  # Transposing first is quicker than gathering.
                views = [
                    self.in_order(view.unbroadcast(), order).broadcast(own) if is_scattered(view, order[-1]) else view
                    for view in views
                ]
        results = [self.temporary(own, dtype, order) for dtype in dtypes]
        loads = tuple(map(load, views))
        steps, values = compute(loads)
        stores = [Store(result.access, value) for result, value in zip(results, values)]
        self.emit(self.kernel(own, [*loads, *steps], stores), views)
        return [result.broadcast(shape) for result in results]

    def compute_into(self, view: View, destination: View) -> None:
        """Get a value to a place that nothing else touches, by computing it there if possible."""
        buffer = view.buffer
        is_free = buffer.kind == "temporary" and buffer.alias is None and buffer not in self.carries
        is_whole = view.size == buffer.size and view.access == Access(buffer, 0, destination.strides)
        if is_free and is_whole and self.depths[buffer] == self.depth:
            buffer.alias = destination.access
        else:
            self.copy(view, destination)

    def overwrite(self, views: Sequence[View], destinations: Sequence[View]) -> None:
        """Write all at once: a value that is a view of some destination is saved before any is written."""
        moves = [(view, destination) for view, destination in zip(views, destinations) if view != destination]
        written = {destination.buffer for _, destination in moves}
        staged = [self.in_order(view, range(len(view.shape))) if view.buffer in written else view for view, _ in moves]
        for view, (_, destination) in zip(staged, moves):
            self.copy(view, destination)
