"""What a PyTorch storage holds in a trace, and the tensors on it as views of that."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gradkiln.core.basics import broadcast_to, reshape, zeros
from gradkiln.core.dim import UndecidableError, has_dims
from gradkiln.core.node import Node, constant
from gradkiln.core.shapes import Shape, inverse_permutation
from gradkiln.primitives.arrays.indexing import gather, scatter
from gradkiln.primitives.arrays.movement import take_slice, whole
from gradkiln.primitives.arrays.windows import Window, take_windows
from gradkiln.primitives.complexes.parts import from_pairs, to_pairs
from gradkiln.pytorch.arrays import Geometry, geometry_of, in_pairs, is_dense, memory_order
from gradkiln.tensors import lenses
from gradkiln.tensors.lenses import Reshape, Slice, Transpose
from gradkiln.tensors.tensor import Tensor, read, wrap

Steps = tuple[Any, ...]
"""Each can `get` its part of a node, and `put` one back."""


@dataclass(slots=True)
class Expand:
    shape: Shape

    def get(self, x: Node) -> Node:
        return broadcast_to(x, self.shape)

    def put(self, x: Node, part: Node) -> Node:
        """PyTorch writes to such a view only what is the same for all the copies."""
        kept = (1,) * (part.ndim - x.ndim) + x.shape
        return reshape(take_slice(part, whole(part.ndim), kept), x.shape)


@dataclass(slots=True)
class Positions:
    """Any elements of a vector."""

    positions: np.ndarray

    def get(self, x: Node) -> Node:
        return gather(x, [constant(self.positions)])

    def put(self, x: Node, part: Node) -> Node:
        return scatter(x, [constant(self.positions)], part, accumulate=False)


@dataclass(slots=True)
class Unfold:
    window: Window

    def get(self, x: Node) -> Node:
        return take_windows(x, [self.window])

    def put(self, x: Node, part: Node) -> Node:
        positions = self.get(constant(np.arange(math.prod(x.shape)).reshape(x.shape))).value
        return reshape(Positions(positions).put(reshape(x, (positions.size and math.prod(x.shape),)), part), x.shape)


@dataclass(slots=True)
class Pairs:
    """Complex numbers as their two parts along a last axis, or the reverse."""

    are_joined: bool

    def get(self, x: Node) -> Node:
        return from_pairs(x) if self.are_joined else to_pairs(x)

    def put(self, x: Node, part: Node) -> Node:
        return to_pairs(part) if self.are_joined else from_pairs(part)


class View:
    """`steps` lead to it from `parent`, or with none from its memory's value."""

    __slots__ = ("_from", "_node", "memory", "parent", "steps")

    def __init__(self, memory: Memory, parent: View | None, steps: Steps) -> None:
        self.memory, self.parent, self.steps = memory, parent, steps
        self._from: Node | None = None

    def read(self) -> Node:
        source = self.memory.read() if self.parent is None else self.parent.read()
        if source is not self._from:
            self._node, self._from = lenses.get(self.steps, source), source
        return self._node

    def write(self, node: Node) -> None:
        if self.steps:
            source = self.memory.read() if self.parent is None else self.parent.read()
            node = lenses.put(self.steps, source, node)
        (self.parent or self.memory).write(node)


class Memory:
    """`value` has the elements that lie in the storage as `geometry` says.

    PyTorch makes new objects for one tensor all the time, so views are found by their geometry and type.
    """

    def __init__(self, value: Tensor, geometry: Geometry, dtype: Any) -> None:
        self.value, self.geometry, self.dtype = value, geometry, dtype
        self.is_read = self.is_written = False
        self.outside: Any = None  # What the bridge knows of memory that is older than the trace.
        self.borrowed: Any = None  # The array that lent it to PyTorch, and that array's bytes.
        self.is_blank = False  # No operation has written to it since `empty` made it.
        self.withheld_by: str | None = None  # The operation whose rule has given no value for it.
        self.is_in_sparse = False  # It has the rows of a sparse tensor that the trace has made.
        self.repeats_count_once = False  # It has indices of one, and their equal rows do not add up.
        self.lender: Any = None  # The stand-in for an array that it would share with, and that one's node.
        self.source: Any = None  # Of a copy that PyTorch would have made a view: that one's memory and value.
        self._views: dict[tuple[Geometry, Any], tuple[View | None, Steps]] = {}

    def read(self) -> Node:
        self.is_read = True
        return read(self.value)

    def write(self, node: Node) -> None:
        self.value, self.is_written = wrap(node), True

    def remember(self, tensor: torch.Tensor, view: View) -> None:
        self._views.setdefault((geometry_of(tensor), tensor.dtype), (view.parent, view.steps))

    def view_at(self, tensor: torch.Tensor) -> View:
        """For a tensor that lies on this memory."""
        geometry, dtype = key = geometry_of(tensor), tensor.dtype
        if key == (self.geometry, self.dtype):
            return View(self, None, ())
        if key in self._views:
            return View(self, *self._views[key])
        if dtype == self.dtype:
            steps = self._steps(self.geometry, geometry)
        elif dtype == self.dtype.to_real():
            steps = Pairs(are_joined=False), *self._steps(in_pairs(self.geometry), geometry)
        elif dtype.to_real() == self.dtype:
            steps = *self._steps(self.geometry, in_pairs(geometry)), Pairs(are_joined=True)
        else:
            raise NotImplementedError(f"jit: {self.dtype} memory is viewed as {dtype}, which cannot be compiled")
        return View(self, None, steps)

    def _steps(self, own: Geometry, geometry: Geometry) -> Steps:
        """From the value, which lies as `own` says, to any strided view of the storage."""
        (own_shape, own_strides, start), (shape, strides, offset) = own, geometry
        if has_dims((self.value.shape, shape, strides, offset)):
            raise UndecidableError("it takes a view by its strides")
        count, last = math.prod(own_shape), sum((size - 1) * stride for size, stride in zip(shape, strides))
        if 0 in shape:
            return (Nothing(shape),)
        if not is_dense(own_shape, own_strides) or not 0 <= offset - start < count - last:
            raise NotImplementedError("jit: as_strided reaches outside an argument's elements; pass it contiguous")
        flat = Transpose(memory_order(own_strides)), Reshape((count,))
        return flat + _from_a_vector(shape, strides, offset - start, count)


@dataclass(slots=True)
class Nothing:
    shape: Shape

    def get(self, x: Node) -> Node:
        return zeros(self.shape, x.dtype)

    def put(self, x: Node, part: Node) -> Node:
        return x


def _from_a_vector(shape: Shape, strides: tuple[int, ...], offset: int, count: int) -> Steps:
    axes = [axis for axis in memory_order(strides) if shape[axis] > 1 and strides[axis]]
    periods = [strides[axis] for axis in axes] + [1]
    # The vector as a block with an axis for each stride, and a last one for the gaps between elements.
    block = [shape[axis] for axis in axes[:1]] + [outer // inner for outer, inner in itertools.pairwise(periods)]
    length = block[0] * periods[0] if axes else 1
    first = max(0, min(offset, count - length))
    starts = np.unravel_index(offset - first, block) if axes and length <= count else [0] * len(block)
    sizes = [shape[axis] for axis in axes] + [1] * bool(axes)
    is_nested = all(outer % inner == 0 for outer, inner in itertools.pairwise(periods))
    if length > count or not is_nested or any(at + size > room for at, size, room in zip(starts, sizes, block)):
        return (Positions(np.asarray(sum(map(np.multiply, np.indices(shape, sparse=True), strides)) + offset)),)
    return (
        Slice(((first, 1),), (length,)),
        Reshape(tuple(block)),
        Slice(tuple((int(at), 1) for at in starts), tuple(sizes)),
        Reshape(tuple(sizes[:-1])),
        Transpose(inverse_permutation(tuple(sorted(axes).index(axis) for axis in axes))),
        Reshape(tuple(size if axis in axes else 1 for axis, size in enumerate(shape))),
        Expand(shape),
    )
