"""A lens is the steps from a tensor to a view of it. Each step can `get` its part of a node, and `put` one back."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from gradkiln.core.basics import broadcast_to, reshape
from gradkiln.core.node import Node
from gradkiln.core.shapes import Shape, inverse_permutation
from gradkiln.primitives.arrays.indexing import gather, scatter
from gradkiln.primitives.arrays.movement import Piece, Place, assemble, take_slice, transpose
from gradkiln.primitives.complexes.parts import imag, join, real

Strides = tuple[Any, ...]
Layout = tuple[Shape, Strides]
"""How NumPy would hold a view, in elements. Only this decides whether a reshape of the view is a copy."""


def contiguous(shape: Shape) -> Layout:
    return shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _runs(layout: Layout) -> list[tuple[Any, Any]]:
    """The (size, stride) of each evenly spaced run of axes, innermost first."""
    runs: list[tuple[Any, Any]] = []
    for size, stride in reversed([axis for axis in zip(*layout) if axis[0] != 1]):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        else:
            runs.append((size, stride))
    return runs


def is_contiguous(layout: Layout) -> bool:
    return 0 in layout[0] or [stride for _, stride in _runs(layout)] in ([], [1])


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """The layout of the same elements in `shape`, or None if no strides can give it."""
    if is_contiguous(layout):
        return contiguous(shape)
    runs, strides, used = _runs(layout), [], 1
    for size in reversed(shape):
        strides.append(runs[0][1] * used if runs else 0)
        used *= size
        if runs and used == runs[0][0]:
            runs, used = runs[1:], 1
    return None if runs else (shape, tuple(strides[::-1]))


@dataclass(slots=True)
class Slice:
    place: Place
    shape: Shape

    def get(self, x: Node) -> Node:
        return take_slice(x, self.place, self.shape)

    def put(self, x: Node, part: Node) -> Node:
        return assemble(x, [Piece(part, self.place)])

    def layout(self, shape: Shape, strides: Strides) -> Layout:
        return self.shape, tuple(stride * step for stride, (_, step) in zip(strides, self.place))


@dataclass(slots=True)
class Reshape:
    shape: Shape

    def get(self, x: Node) -> Node:
        return reshape(x, self.shape)

    def put(self, x: Node, part: Node) -> Node:
        return reshape(part, x.shape)

    def layout(self, shape: Shape, strides: Strides) -> Layout:
        return reshaped((shape, strides), self.shape) or contiguous(self.shape)


@dataclass(slots=True)
class Transpose:
    order: tuple[int, ...]

    def get(self, x: Node) -> Node:
        return transpose(x, self.order)

    def put(self, x: Node, part: Node) -> Node:
        return transpose(part, inverse_permutation(self.order))

    def layout(self, shape: Shape, strides: Strides) -> Layout:
        return tuple(shape[axis] for axis in self.order), tuple(strides[axis] for axis in self.order)


@dataclass(slots=True)
class Diagonal:
    """Of the last two axes: `count` elements from `start` on in the flattened matrices."""

    start: Any
    count: Any

    def _lens(self, shape: Shape) -> Lens:
        *rest, rows, columns = shape
        place = (*[(0, 1)] * len(rest), (self.start, columns + 1))
        return Reshape((*rest, rows * columns)), Slice(place, (*rest, self.count))

    def get(self, x: Node) -> Node:
        return get(self._lens(x.shape), x)

    def put(self, x: Node, part: Node) -> Node:
        return put(self._lens(x.shape), x, part)

    def layout(self, shape: Shape, strides: Strides) -> Layout:
        return (*shape[:-2], self.count), (*strides[:-2], strides[-2] + strides[-1])


@dataclass(slots=True)
class Gather:
    """Of the leading axes, by checked indices. Those of a view have rank 0."""

    indices: tuple[Node, ...]

    def get(self, x: Node) -> Node:
        return gather(x, self.indices)

    def put(self, x: Node, part: Node) -> Node:
        return scatter(x, self.indices, part, accumulate=False)

    def layout(self, shape: Shape, strides: Strides) -> Layout:
        return shape[len(self.indices) :], strides[len(self.indices) :]


@dataclass(slots=True)
class Broadcast:
    shape: Shape

    def get(self, x: Node) -> Node:
        return broadcast_to(x, self.shape)

    def put(self, x: Node, part: Node) -> Node:
        if math.prod(x.shape) != math.prod(self.shape):
            raise RuntimeError(
                f"cannot write through a view that broadcasts shape {x.shape} to {self.shape}, since its elements "
                "repeat; write to the original, or take .clone() first"
            )
        return reshape(part, x.shape)

    def layout(self, shape: Shape, strides: Strides) -> Layout:
        own = [0 if size == 1 else stride for size, stride in zip(shape, strides)]
        return self.shape, (*[0] * (len(self.shape) - len(shape)), *own)


@dataclass(slots=True)
class Part:
    """Of complex numbers."""

    is_imaginary: bool

    def get(self, x: Node) -> Node:
        return imag(x) if self.is_imaginary else real(x)

    def put(self, x: Node, part: Node) -> Node:
        return join(real(x), part) if self.is_imaginary else join(part, imag(x))

    def layout(self, shape: Shape, strides: Strides) -> Layout:
        return shape, tuple(2 * stride for stride in strides)


Lens = tuple[Slice | Reshape | Transpose | Diagonal | Gather | Broadcast | Part, ...]


def get(lens: Lens, x: Node) -> Node:
    for step in lens:
        x = step.get(x)
    return x


def put(lens: Lens, x: Node, part: Node) -> Node:
    """`x` with `part` where the lens looks."""
    wholes = [x]
    for step in lens[:-1]:
        wholes.append(step.get(wholes[-1]))
    for step, whole in zip(lens[::-1], wholes[::-1]):
        part = step.put(whole, part)
    return part


def layout_through(lens: Lens, layout: Layout) -> Layout:
    for step in lens:
        layout = step.layout(*layout)
    return layout
