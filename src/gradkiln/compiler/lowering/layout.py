"""Views of buffers, and choosing the order in which an array's axes lie in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradkiln.compiler.ir.statements import Access, Buffer
from gradkiln.core.dtypes import DType
from gradkiln.core.shapes import Shape
from gradkiln.primitives.arrays.movement import Place

COPY_COST = 0.4
"""Cycles to move one element into another layout."""


class View(NamedTuple):
    shape: Shape
    access: Access

    @property
    def strides(self) -> tuple[int, ...]:
        return self.access.strides

    @property
    def buffer(self) -> Buffer:
        return self.access.buffer

    @property
    def dtype(self) -> DType:
        return self.access.buffer.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def own_size(self) -> int:
        """The number of elements, not counting broadcast copies."""
        return math.prod(size for size, stride in zip(self.shape, self.strides) if stride)

    @property
    def is_contiguous(self) -> bool:
        return self.strides == dense_strides(self.shape, range(len(self.shape)))

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous in some order of its axes."""
        return self.buffer.kind != "iota" and self.strides == dense_strides(self.shape, memory_order(self.strides))

    def restride(self, shape: Shape, strides: Sequence[int], shift: int = 0) -> View:
        """Axes of size 1 always get stride 0, so that equal views compare equal."""
        buffer, offset, _, steps = self.access
        strides = tuple([0 if size == 1 else stride for size, stride in zip(shape, strides)])
        return View(tuple(shape), Access(buffer, offset + shift, strides, steps))

    def transposed(self, order: Sequence[int]) -> View:
        return self.restride(tuple(self.shape[axis] for axis in order), [self.strides[axis] for axis in order])

    def broadcast(self, shape: Shape) -> View:
        return (
            self if shape == self.shape else self.restride(shape, (0,) * (len(shape) - len(self.shape)) + self.strides)
        )

    def unbroadcast(self) -> View:
        return self.restride(
            tuple(size if stride else min(size, 1) for size, stride in zip(self.shape, self.strides)), self.strides
        )

    def sliced(self, place: Place, shape: Shape) -> View:
        shift = sum(start * stride for (start, _), stride in zip(place, self.strides))
        return self.restride(shape, [step * stride for (_, step), stride in zip(place, self.strides)], shift)

    def reshaped(self, shape: Shape) -> View | None:
        """None where strides cannot express the new shape."""
        axes = [(size, stride) for size, stride in zip(self.shape, self.strides) if size != 1]
        strides, available, stride = [], 1, 0
        for size in reversed(shape):
            if available == 1 and axes and size != 1:
                available, stride = axes.pop()
            while available % size:
                if not axes or axes[-1][1] != stride * available:
                    return None
                available *= axes.pop()[0]
            strides.append(stride)
            available, stride = available // size, stride * size
        return self.restride(shape, strides[::-1])


def dense_strides(shape: Shape, order: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps, for axes that lie in `order`, outermost first."""
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = stride if shape[axis] != 1 else 0
        stride *= shape[axis]
    return tuple(strides)


def dense_view(buffer: Buffer, shape: Shape, order: Sequence[int] | None = None) -> View:
    return View(shape, Access(buffer, 0, dense_strides(shape, range(len(shape)) if order is None else order)))


def memory_order(strides: Sequence[int]) -> list[int]:
    """Axes from outermost to innermost. Those that do not move go outermost."""
    return sorted(range(len(strides)), key=lambda axis: -(abs(strides[axis]) or math.inf))


def following(leader: View, axes: Sequence[int]) -> list[int]:
    """The axes that the leader moves along in its order among themselves, and the others in their places."""
    led = iter(axis for axis in memory_order(leader.strides) if leader.strides[axis])
    return [next(led) if leader.strides[axis] else axis for axis in axes]


def _run_length(shape: Shape, order: Sequence[int], views: Sequence[View]) -> int:
    """How many innermost elements one plain loop can cover in all the views."""
    length, inner = 1, order[-1]
    for axis in reversed(order):
        if any(view.strides[axis] != view.strides[inner] * length for view in views):
            break
        length *= shape[axis]
    return length


def is_scattered(view: View, axis: int) -> bool:
    """Whether a vector along `axis` would have to be gathered."""
    return abs(view.strides[axis]) > 1 and view.buffer.kind != "iota"


def elementwise_order(shape: Shape, views: Sequence[View], lanes: int, wanted: int | None = None) -> list[int]:
    """The layout for a result: its largest operand's, unless another innermost axis is cheaper or `wanted` later."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    leader = max(views, key=lambda view: (view.buffer.kind != "iota") * view.own_size)
    order = following(leader, axes)
    total = math.prod(shape)

    def cost(candidate: list[int]) -> float:
        inner = candidate[-1]
        copied = [view for view in views if is_scattered(view, inner)]
        length = _run_length(shape, candidate, [view for view in views if view not in copied])
        passes = length // lanes + bin(length % lanes).count("1") + 1
        later = 4 * total if wanted not in (None, inner) else 0
        return total / length * passes + COPY_COST * (later + sum(view.own_size for view in copied))

    # No layout costs less than one pass for each vector.
    if len(order) > 1 and total > 2 * lanes and (usual := cost(order)) > 1.5 * total / lanes:
        best = min([axes, *([axis for axis in order if axis != inner] + [inner] for inner in order)], key=cost)
        order = best if 1.5 * cost(best) < usual else order
    return [axis for axis in range(len(shape)) if axis not in axes] + order
