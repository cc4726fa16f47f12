"""Views: the same elements in another shape or order."""

from __future__ import annotations

import math
import operator
from typing import Any

from gradkiln.core import basics, shapes
from gradkiln.core.context import context
from gradkiln.core.dim import exposed, is_negative
from gradkiln.core.node import Node
from gradkiln.core.shapes import Shape, as_shape, normalize_axes, normalize_axis, without
from gradkiln.functions import interchange
from gradkiln.primitives.arrays import movement
from gradkiln.tensors import lenses
from gradkiln.tensors.arguments import accepts_dim, copied, viewed
from gradkiln.tensors.lenses import Broadcast, Diagonal, Lens, Reshape, Slice, Transpose
from gradkiln.tensors.operands import stored_node
from gradkiln.tensors.sharing import Kind, layout_of
from gradkiln.tensors.tensor import Tensor

__all__ = [
    "atleast_1d", "atleast_2d", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "diagonal", "expand_dims",
    "flatten", "flip", "matrix_transpose", "moveaxis", "permute_dims", "ravel", "reshape", "squeeze", "swapaxes",
    "transpose",
]  # fmt: skip


def _resolved(function: str, shape: Any, source: Shape) -> Shape:
    """`shape` with its one -1 worked out."""
    shape = as_shape(function, shape, allow_unknown=True)
    if -1 not in shape:
        return shape
    count, known = math.prod(source), -math.prod(shape)
    if shape.count(-1) > 1 or known == 0 or (type(count) is type(known) is int and count % known):
        raise ValueError(
            f"{function}: cannot make shape {shape} from {source}; one size may be -1, if the others' product is "
            "not 0 and divides the number of elements"
        )
    return tuple([count // known if size == -1 else size for size in shape])


def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Tensor:
    """The elements of x, row by row, in a new shape. One size may be -1."""
    node = stored_node("reshape", interchange.copy(x) if copy else x)
    shape = _resolved("reshape", shape, node.shape)
    return _reshaped(x, node, shape) if copy is None else viewed(None if copy else x, node, Reshape(shape))


def _reshaped(x: Any, node: Node, shape: Shape) -> Tensor:
    """A view, or a copy where NumPy and PyTorch would have to make one."""
    layout = layout_of(x) if isinstance(x, Tensor) else None
    return viewed(x if layout is None or lenses.reshaped(layout, shape) else None, node, Reshape(shape))


def is_contiguous(x: Any) -> bool:
    """Whether NumPy and PyTorch would hold x row by row, without gaps."""
    return not isinstance(x, Tensor) or (layout := layout_of(x)) is None or lenses.is_contiguous(layout)


def flat(node: Node) -> Node:
    return basics.reshape(node, (math.prod(node.shape),))


def resized(shape: Shape, axis: int, *sizes: Any) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def ravel(x: Any, /) -> Tensor:
    """x as a vector."""
    node = stored_node("ravel", x)
    return viewed(x if is_contiguous(x) else None, node, Reshape((math.prod(node.shape),)))


def flatten(x: Any, /, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """x with the axes from `start_dim` to `end_dim` merged into one. By default it is NumPy's copy of all."""
    node = stored_node("flatten", x)
    if (start_dim, end_dim) == (0, -1):
        return copied(x if is_contiguous(x) else None, node, Kind.FLATTENED, Reshape((math.prod(node.shape),)))
    shape = node.shape or (1,)
    first, last = (normalize_axis("flatten", axis, len(shape)) for axis in (start_dim, end_dim))
    if first > last:
        raise ValueError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}; swap them")
    merged = shape[:first] + (math.prod(shape[first : last + 1]),) + shape[last + 1 :]
    return _reshaped(x, node, merged)


def unflatten(x: Any, /, dim: int, sizes: Any) -> Tensor:
    """x with axis `dim` split into `sizes`, of which one may be -1."""
    node = stored_node("unflatten", x)
    axis = normalize_axis("unflatten", dim, node.ndim)
    parts = _resolved("unflatten", sizes, node.shape[axis : axis + 1])
    if math.prod(parts) != node.shape[axis]:
        raise ValueError(
            f"unflatten: axis {axis} of shape {node.shape} does not split into {parts}; "
            "the sizes must multiply to its length"
        )
    return viewed(x, node, Reshape(resized(node.shape, axis, *parts)))


@accepts_dim
def expand_dims(x: Any, /, axis: Any = 0) -> Tensor:
    """x with a new axis of size 1 at each of the positions `axis` of the result."""
    node = stored_node("expand_dims", x)
    added = axis if isinstance(axis, tuple | list) else (axis,)
    shape = list(node.shape)
    for position in sorted(normalize_axes("expand_dims", added, node.ndim + len(added))):
        shape.insert(position, 1)
    return viewed(x, node, Reshape(as_shape("expand_dims", shape)))


@accepts_dim
def squeeze(x: Any, /, axis: Any = None) -> Tensor:
    """x without the given axes, which must have size 1, or else without all axes of size 1."""
    node = stored_node("squeeze", x)
    axes = normalize_axes("squeeze", axis, node.ndim)
    shape = node.shape if context.sizes is None else exposed(node.shape)  # Which asks whether a size is 1 now.
    unit = tuple(position for position in axes if shape[position] == 1)
    if axis is not None and unit != axes:
        raise ValueError(f"squeeze: axis {axis} of shape {node.shape} does not have size 1; index it instead")
    return viewed(x, node, Reshape(without(node.shape, unit)))


def _permuted(function: str, x: Any, axes: Any) -> Tensor:
    node = stored_node(function, x)
    order = tuple(range(node.ndim))[::-1] if axes is None else normalize_axes(function, axes, node.ndim)
    if len(order) != node.ndim:
        raise ValueError(f"{function}: axes {axes} must name each of the {node.ndim} axes of shape {node.shape} once")
    return viewed(x, node, Transpose(tuple(order)))


def permute_dims(x: Any, /, axes: Any) -> Tensor:
    """x with its axes in the order `axes`."""
    return _permuted("permute_dims", x, axes)


def transpose(x: Any, /, axes: Any = None, *surplus: Any) -> Tensor:
    """x with its axes in the order `axes`, or else reversed."""
    if surplus:
        raise TypeError(
            f"transpose: takes the order of all axes as a tuple; to swap two, use gk.swapaxes(x, {axes}, {surplus[0]})"
        )
    return _permuted("transpose", x, axes)


def swapaxes(x: Any, /, axis1: int, axis2: int) -> Tensor:
    """x with two axes exchanged."""
    node = stored_node("swapaxes", x)
    first, second = normalize_axis("swapaxes", axis1, node.ndim), normalize_axis("swapaxes", axis2, node.ndim)
    order = list(range(node.ndim))
    order[first], order[second] = second, first
    return viewed(x, node, Transpose(tuple(order)))


def matrix_transpose(x: Any, /) -> Tensor:
    """x with its last two axes exchanged."""
    node = stored_node("matrix_transpose", x)
    if node.ndim < 2:
        raise ValueError(f"matrix_transpose: got shape {node.shape}; it needs a matrix, or a stack of them")
    return viewed(x, node, Transpose((*range(node.ndim - 2), node.ndim - 1, node.ndim - 2)))


def moveaxis(x: Any, source: Any, destination: Any, /) -> Tensor:
    """x with the axes `source` at the positions `destination`, and the others in their order."""
    node = stored_node("moveaxis", x)
    sources, destinations = (normalize_axes("moveaxis", axes, node.ndim) for axes in (source, destination))
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: got source {source} and destination {destination}; give as many of each")
    order = [axis for axis in range(node.ndim) if axis not in sources]
    for position, axis in sorted(zip(destinations, sources)):
        order.insert(position, axis)
    return viewed(x, node, Transpose(tuple(order)))


@accepts_dim
def flip(x: Any, /, axis: Any = None) -> Tensor:
    """x in reverse order along the given axes, or else all."""
    node = stored_node("flip", x)
    return viewed(x, node, Slice(movement.flipped(node.shape, normalize_axes("flip", axis, node.ndim)), node.shape))


def broadcast_to(x: Any, /, shape: Any) -> Tensor:
    """x repeated along new leading axes and along those of size 1."""
    node = stored_node("broadcast_to", x)
    return viewed(x, node, Broadcast(as_shape("broadcast_to", shape)))


def broadcast_shapes(*sizes: Any) -> Shape:
    """The shape that tensors of these shapes broadcast to."""
    return shapes.broadcast_shapes("broadcast_shapes", *[as_shape("broadcast_shapes", shape) for shape in sizes])


def broadcast_arrays(*arrays: Any) -> list[Tensor]:
    """The tensors, each broadcast to their common shape."""
    nodes = [stored_node("broadcast_arrays", array) for array in arrays]
    shape = shapes.broadcast_shapes("broadcast_arrays", *[node.shape for node in nodes])
    return [viewed(array, node, Broadcast(shape)) for array, node in zip(arrays, nodes)]


def with_rank(node: Node, rank: int) -> Node:
    """`node` with leading axes of size 1 added until it has `rank` axes."""
    return basics.reshape(node, (1,) * (rank - node.ndim) + node.shape)


def atleast_1d(x: Any, /) -> Tensor:
    """x, with a scalar made a vector."""
    node = stored_node("atleast_1d", x)
    return viewed(x, node, Reshape(with_rank(node, 1).shape))


def atleast_2d(x: Any, /) -> Tensor:
    """x, with a scalar or vector made a matrix of one row."""
    node = stored_node("atleast_2d", x)
    return viewed(x, node, Reshape(with_rank(node, 2).shape))


def diagonal_of(function: str, node: Node, offset: int, first: int, second: int) -> Node:
    """A diagonal of the axes `first` and `second`, as the last axis."""
    return lenses.get(_diagonal_lens(function, node, offset, first, second), node)


def _diagonal_lens(function: str, node: Node, offset: int, first: int, second: int) -> Lens:
    if node.ndim < 2:
        raise ValueError(f"{function}: got shape {node.shape}; it needs at least two axes")
    axes, offset = normalize_axes(function, (first, second), node.ndim), operator.index(offset)
    rows, columns = (node.shape[axis] for axis in axes)
    count = min(rows + min(offset, 0), columns - max(offset, 0))
    count = 0 if is_negative(count) else count
    start = 0 if count == 0 else offset if offset >= 0 else -offset * columns
    return Transpose(without(tuple(range(node.ndim)), axes) + axes), Diagonal(start, count)


def diagonal(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A diagonal of two axes, which becomes the last axis."""
    node = stored_node("diagonal", x)
    return viewed(x, node, *_diagonal_lens("diagonal", node, offset, axis1, axis2))
