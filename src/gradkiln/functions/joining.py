"""Putting tensors together, cutting them apart, and repeating them."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import broadcast_to, reshape, zeros
from gradkiln.core.context import context
from gradkiln.core.dim import Dim, plain
from gradkiln.core.dtypes import is_float, is_half
from gradkiln.core.node import Node, constant
from gradkiln.core.shapes import as_shape, normalize_axis, without
from gradkiln.functions.indexing import getitem, mask_value, take_along
from gradkiln.functions.manipulation import diagonal_of, flat, resized, with_rank
from gradkiln.primitives.arrays import movement
from gradkiln.primitives.arrays.movement import Piece, assemble, slice_axis
from gradkiln.tensors.arguments import accepts_dim, also_spelled, derived, is_sequence
from gradkiln.tensors.operands import as_tensor, node_of, promoted, stored_node
from gradkiln.tensors.tensor import Tensor, wrap

__all__ = [
    "append", "array_split", "column_stack", "concat", "diag", "hstack", "repeat", "roll", "split", "stack", "tile",
    "unstack", "vstack",
]  # fmt: skip


def _parts(function: str, arrays: Any) -> list[Node]:
    if not isinstance(arrays, list | tuple | Tensor | np.ndarray):
        raise TypeError(f"{function}: got a {type(arrays).__name__}; pass the tensors in a list or tuple")
    if len(arrays) == 0:
        raise ValueError(f"{function}: got no tensors; pass at least one")
    first = arrays if isinstance(arrays, Tensor) else arrays[0]
    if isinstance(first, Tensor) and is_half(first.dtype):
        nodes = [stored_node(function, own) for own in arrays]
        if all(own.dtype == first.dtype for own in nodes):
            return nodes
    return promoted(function, *arrays)


def _joined(function: str, nodes: Sequence[Node], axis: int) -> Tensor:
    axis = normalize_axis(function, axis, nodes[0].ndim)
    expected = nodes[0].ndim, without(nodes[0].shape, (axis,))
    for position, node in enumerate(nodes):
        if (node.ndim, without(node.shape, (axis,))) != expected:
            raise ValueError(
                f"{function}: tensor 0 has shape {nodes[0].shape} and tensor {position} has {node.shape}; "
                f"they must agree on every axis but {axis}"
            )
    result = movement.concatenate(nodes, axis)
    return derived(result, result) if result in nodes else wrap(result)


@accepts_dim
def concat(arrays: Any, /, axis: int | None = 0) -> Tensor:
    """Join tensors along an axis that they have, or flattened if `axis` is None."""
    nodes = _parts("concat", arrays)
    return _joined("concat", list(map(flat, nodes)), 0) if axis is None else _joined("concat", nodes, axis)


@accepts_dim
def stack(arrays: Any, /, axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    nodes = _parts("stack", arrays)
    shape = nodes[0].shape
    axis = normalize_axis("stack", axis, len(shape) + 1)
    for position, node in enumerate(nodes):
        if node.shape != shape:
            raise ValueError(
                f"stack: tensor 0 has shape {shape} and tensor {position} has {node.shape}; all must agree"
            )
    widened = as_shape("stack", (*shape[:axis], 1, *shape[axis:]))
    return wrap(movement.concatenate([reshape(node, widened) for node in nodes], axis))


def hstack(arrays: Any, /) -> Tensor:
    """Join vectors end to end, and other tensors along axis 1."""
    nodes = [with_rank(node, 1) for node in _parts("hstack", arrays)]
    return _joined("hstack", nodes, 0 if nodes[0].ndim == 1 else 1)


def vstack(arrays: Any, /) -> Tensor:
    """Join tensors along axis 0, taking vectors as rows."""
    return _joined("vstack", [with_rank(node, 2) for node in _parts("vstack", arrays)], 0)


def column_stack(arrays: Any, /) -> Tensor:
    """Join tensors along axis 1, taking vectors as columns."""
    nodes = _parts("column_stack", arrays)
    return _joined(
        "column_stack", [reshape(node, (*node.shape, 1, 1)[:2]) if node.ndim < 2 else node for node in nodes], 1
    )


def append(x: Any, values: Any, axis: int | None = None) -> Tensor:
    """x followed by `values` along `axis`, or flattened if that is None."""
    nodes = promoted("append", x, values)
    return _joined("append", list(map(flat, nodes)), 0) if axis is None else _joined("append", nodes, axis)


@accepts_dim
def unstack(x: Any, /, axis: int = 0) -> tuple[Tensor, ...]:
    """The slices of x along an axis."""
    node = stored_node("unstack", x)
    axis = normalize_axis("unstack", axis, node.ndim)
    x = x if isinstance(x, Tensor) else wrap(node)
    return tuple(getitem(x, (slice(None),) * axis + (row,)) for row in range(node.shape[axis]))


def _split(function: str, x: Any, cuts: Any, axis: int, *, even: bool) -> list[Tensor]:
    x = as_tensor(function, x)
    axis = normalize_axis(function, axis, x.ndim)
    size = x.shape[axis]
    if is_sequence(cuts):
        bounds = [0, *cuts, size]
    else:
        count = operator.index(cuts)
        if count < 1:
            raise ValueError(f"{function}: got {count} sections; ask for at least 1")
        if even and isinstance(size, Dim) and context.sizes is None:  # A reshape is checked when the size is bound.
            size = size // count * count
            if plain(size) != plain(x.shape[axis]):
                x = x.reshape(resized(x.shape, axis, size))
        surplus = size % count
        if even and surplus:
            raise ValueError(f"{function}: size {size} does not divide into {count} equal sections; use array_split")
        bounds = [section * (size // count) + (0 if even else min(section, surplus)) for section in range(count + 1)]
    return [getitem(x, (slice(None),) * axis + (slice(start, stop),)) for start, stop in itertools.pairwise(bounds)]


def split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """Cut x into so many equal sections, or at the given positions, as NumPy does."""
    return _split("split", x, indices_or_sections, axis, even=True)


_SPLIT_AMBIGUITY = (
    "PyTorch's split takes the sections' sizes and NumPy's their number or boundaries; "
    "write gk.split(x, number_of_sections, axis=) or gk.split(x, [boundary, ...], axis=)"
)
split = accepts_dim(split, lambda keywords: _SPLIT_AMBIGUITY)


def array_split(x: Any, /, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """`split`, where the first sections may be one longer than the rest."""
    return _split("array_split", x, indices_or_sections, axis, even=False)


def tile(x: Any, repetitions: Any, /) -> Tensor:
    """x laid out `repetitions[i]` times along each axis, counting from the last."""
    source, counts = stored_node("tile", x), as_shape("tile", repetitions)
    node = with_rank(source, len(counts))
    counts = (1,) * (node.ndim - len(counts)) + counts
    for axis, count in enumerate(counts):
        node = _repeated(node, axis, count, axis)
    return derived(source, node)


def _repeated(node: Node, axis: int, count: Any, position: int) -> Node:
    """Stretch `axis` by `count`, through a new axis at `position`: before it to tile, after it to repeat."""
    if count == 1:
        return node
    shape = node.shape
    before, after = math.prod(shape[:position]), math.prod(shape[position:])
    copies = broadcast_to(reshape(node, (before, 1, after)), (before, count, after))
    return reshape(copies, resized(node.shape, axis, shape[axis] * count))


@accepts_dim
def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> Tensor:
    """Each element, or each slice along `axis`, `repeats` times in a row: one count, or a count for each."""
    source = stored_node("repeat", x)
    node, axis = (flat(source), 0) if axis is None else (source, normalize_axis("repeat", axis, source.ndim))
    if not isinstance(repeats, int | Dim):
        counts = mask_value("repeat", as_tensor("repeat", repeats), "pass the counts as Python integers")
        if counts.size != 1:
            if counts.shape != (node.shape[axis],) or (counts.size and (is_float(counts.dtype) or counts.min() < 0)):
                raise ValueError(
                    f"repeat: got counts {counts} for an axis of size {node.shape[axis]}; "
                    "give one count, or one for each element, as integers that are not negative"
                )
            return wrap(take_along(node, axis, constant(np.repeat(np.arange(counts.size), counts.astype(np.int64)))))
        repeats = counts.item()
    return derived(source, _repeated(node, axis, as_shape("repeat", repeats)[0], axis + 1))


@also_spelled(shifts="shift")
def roll(x: Any, /, shift: Any, axis: Any = None) -> Tensor:
    """x moved `shift` places along `axis`, with what falls off one end coming in at the other."""
    source = stored_node("roll", x)
    node = flat(source) if axis is None else source
    shifts, axes = (list(value) if is_sequence(value) else [value] for value in (shift, axis))
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: got shift {shift} for axis {axis}; give one shift, or one for each axis")
    for places, along in zip(shifts * len(axes) if len(shifts) == 1 else shifts, itertools.cycle(axes)):
        along = 0 if along is None else normalize_axis("roll", along, node.ndim)
        size = node.shape[along]
        if size == 0:
            continue
        if is_sequence(places) or is_float(as_tensor("roll", places).dtype):
            raise TypeError(f"roll: got the shift {places!r}; use an integer for each axis")
        if isinstance(places, Tensor | np.ndarray) or isinstance(size, Dim):
            positions = wrap(movement.iota(size)) - places
            node = take_along(node, along, node_of("roll", positions % size))
        elif places := operator.index(places) % size:
            parts = slice_axis(node, along, size - places, places), slice_axis(node, along, 0, size - places)
            node = movement.concatenate(parts, along)
    return derived(source, reshape(node, source.shape))


def diag(x: Any, /, k: int = 0) -> Tensor:
    """Diagonal `k` of a matrix, or the matrix that has a vector on that diagonal."""
    node, k = node_of("diag", x), operator.index(k)
    if node.ndim == 2:
        return wrap(diagonal_of("diag", node, k, 0, 1))
    if node.ndim != 1:
        raise ValueError(f"diag: got shape {node.shape}; it needs a vector or a matrix (for stacks use gk.diagonal)")
    size = node.shape[0] + abs(k)
    piece = Piece(node, ((k if k >= 0 else -k * size, size + 1),))
    return wrap(reshape(assemble(zeros((size * size,), node.dtype), [piece]), (size, size)))
