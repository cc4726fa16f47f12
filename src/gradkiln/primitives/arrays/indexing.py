"""Reading and writing at positions that are data.

Indices select along the leading axes and broadcast together. Each must come from `checked_index` or count
along its axis, since the primitives that use them trust them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import broadcast_to, cast, full, reshape, where, zeros
from gradkiln.core.batching import example_type, with_batch
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import float32, int64, is_half, uint64
from gradkiln.core.node import Node, Type, apply, apply_symbolic
from gradkiln.core.primitive import FIRST_OPERAND, Primitive
from gradkiln.core.shapes import Shape, broadcast_shapes
from gradkiln.primitives.arrays.movement import iota, move_axis
from gradkiln.primitives.definition import align_batches, define_linear
from gradkiln.primitives.elementwise.arithmetic import minimum
from gradkiln.primitives.elementwise.logic import equal

_INDEX_MESSAGE = "index {value} is out of range for an axis of size {size}"


def checked_index(index: Node, size: Any, message: str = _INDEX_MESSAGE, *, wrap: bool = True) -> Node:
    """`index` as int64 in [0, size), or an IndexError with `message`. With `wrap`, negatives count from the end."""
    if index.dtype == uint64:
        index = minimum(index, 2**63 - 1)
    params = {"size": size, "wrap": wrap, "message": message}
    return (apply_symbolic if has_dims(size) else apply)(CHECKED_INDEX, (cast(index, int64),), params)


def index_error(value: int, size: int, message: str, **_: Any) -> IndexError:
    return IndexError(message.replace("{value}", str(value)).replace("{size}", str(size)))


def _infer_checked(index: Node, size: Any, wrap: bool, message: str) -> Type:
    if index.dtype != int64:
        raise TypeError(f"checked_index: got {index.dtype}, but it needs int64")
    return index.type


def _evaluate_checked(index: np.ndarray, size: int, wrap: bool, message: str) -> np.ndarray:
    if index.size == 0:
        return index
    low, high = index.min(), index.max()
    if high >= size or low < (-size if wrap else 0):
        raise index_error(high if high >= size else low, size, message)
    return np.where(index < 0, index + size, index) if low < 0 else index


CHECKED_INDEX: Primitive = Primitive(
    "checked_index",
    _infer_checked,
    _evaluate_checked,
    batch=lambda inputs, batched, batch_size, /, **params: apply(CHECKED_INDEX, (inputs[0],), params),
    fallible=True,
)


def gather(x: Node, indices: Sequence[Node]) -> Node:
    """x[indices], of shape (*the indices' common shape, *the other axes of x)."""
    return apply(GATHER, (x, *indices))


def scatter(x: Node, indices: Sequence[Node], updates: Node, *, accumulate: bool) -> Node:
    """`x` with `updates` added at `indices`, or else written there, where the last of equal indices wins."""
    updates = broadcast_to(updates, selection_shape(x, indices))
    return apply(SCATTER, (x, updates, *indices), {"accumulate": accumulate})


def _index_shape(indices: Sequence[Node]) -> Shape:
    return broadcast_shapes("indexing", *[index.shape for index in indices])


def selection_shape(x: Node, indices: Sequence[Node]) -> Shape:
    if not 0 < len(indices) <= x.ndim or any(index.dtype != int64 for index in indices):
        raise TypeError(f"indexing: shape {x.shape} needs from 1 to {x.ndim} int64 indices, got {list(indices)}")
    return _index_shape(indices) + x.shape[len(indices) :]


def _with_lanes(indices: Sequence[Node], batched: Sequence[bool], size: Any) -> tuple[Node, ...]:
    """The indices, after one more that picks each example's own row."""
    return align_batches([iota(size), *indices], [True, *batched])


def _batch_gather(inputs: Sequence[Node], batched: Sequence[bool], size: Any) -> Node:
    x, *indices = inputs
    if not batched[0]:
        return gather(x, align_batches(indices, batched[1:]))
    if any(batched[1:]):
        return gather(x, _with_lanes(indices, batched[1:], size))
    return move_axis(gather(move_axis(x, 0, len(indices)), indices), len(_index_shape(indices)), 0)


GATHER = define_linear(
    "gather",
    lambda x, *indices: (selection_shape(x, indices), x.dtype),
    lambda x, *indices: x[indices],
    lambda node, cotangent, position: scatter(zeros(*node.inputs[0].type), node.inputs[1:], cotangent, accumulate=True),
    _batch_gather,
    linear_in=(FIRST_OPERAND,),
)


def _infer_scatter(x: Node, updates: Node, *indices: Node, accumulate: bool) -> Type:
    if updates.type != (selection_shape(x, indices), x.dtype):
        raise ValueError(f"scatter: updates {updates} do not match the selection {selection_shape(x, indices)} of {x}")
    return x.type


def _evaluate_scatter(x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, accumulate: bool) -> np.ndarray:
    if accumulate and is_half(x.dtype):
        return _evaluate_scatter(x.astype(float32), updates.astype(float32), *indices, accumulate=True).astype(x.dtype)
    result = np.array(x, order="C")
    if updates.size == 0:
        return result
    # One flat, contiguous index: NumPy then writes in order, whatever the operands' strides.
    rows = np.ravel_multi_index(indices, x.shape[: len(indices)]).reshape(-1)
    target = result.reshape(math.prod(x.shape[: len(indices)]), -1)
    values = np.ascontiguousarray(updates).reshape(rows.size, -1)
    if accumulate:
        np.add.at(target, rows, values)
    else:
        target[rows] = values
    return result


def _transpose_scatter(node: Node, cotangent: Node, position: int) -> Node:
    x, _, *indices = node.inputs
    if node.params["accumulate"]:
        return gather(cotangent, indices) if position else cotangent
    if position == 0:
        return scatter(cotangent, indices, zeros((), x.dtype), accumulate=False)
    # Of the updates sent to one place, only the last reaches the result.
    shape = _index_shape(indices)
    turns = reshape(iota(math.prod(shape)), shape)
    last = gather(scatter(full(x.shape[: len(indices)], -1, int64), indices, turns, accumulate=False), indices)
    return where(reshape(equal(last, turns), shape + (1,) * (x.ndim - len(indices))), gather(cotangent, indices), 0)


def _batch_scatter(inputs: Sequence[Node], batched: Sequence[bool], size: Any, accumulate: bool) -> Node:
    x, updates, *indices = inputs
    updates = broadcast_to(updates, (size, *example_type(updates, batched[1])[0]))
    return scatter(
        with_batch(x, batched[0], size), _with_lanes(indices, batched[2:], size), updates, accumulate=accumulate
    )


SCATTER = define_linear(
    "scatter", _infer_scatter, _evaluate_scatter, _transpose_scatter, _batch_scatter, linear_in=(slice(2),)
)
