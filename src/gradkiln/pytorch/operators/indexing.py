"""Reading and writing at positions that are data."""

from __future__ import annotations

import math
from typing import Any

from gradkiln.core.basics import broadcast_to, reshape
from gradkiln.core.dim import plain
from gradkiln.core.dtypes import bool_, int64, uint8
from gradkiln.core.node import Node
from gradkiln.core.shapes import inverse_permutation
from gradkiln.functions import namespace as gk
from gradkiln.functions.indexing import take_along
from gradkiln.nn.functional.dense import embedding
from gradkiln.primitives.arrays.indexing import checked_index, gather, scatter, selection_shape
from gradkiln.primitives.arrays.movement import iota_along, move_axis, take_slice, transpose, whole
from gradkiln.pytorch.operators.creation import filled
from gradkiln.pytorch.operators.elementwise import scaled
from gradkiln.pytorch.operators.table import Count, Real, axis_of, flat, in_range, is_empty, require, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap


def true_positions(mask: Tensor, found: Any) -> list[Node]:
    """Along each axis, for a mask of which `found` elements are true."""
    positions = gk.searchsorted(gk.cumsum(typed(flat(typed(mask, bool_)), int64)), gk.arange(1, found + 1))
    strides = [math.prod(mask.shape[axis + 1 :]) for axis in range(mask.ndim)]
    return [read(positions // (stride or 1) % (size or 1)) for stride, size in zip(strides, mask.shape)]


@rule("nonzero")
def _nonzero(x: Tensor, *, count: Count) -> Tensor:
    found = count(typed(x, bool_))
    columns = [*map(wrap, true_positions(x, found))]
    return gk.stack(columns, axis=1) if columns else filled((found, 0), 0, int64)


@rule("nonzero_static")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    if not x.ndim:
        return filled((size, 0), 0, int64)
    found = gk.stack([*map(wrap, true_positions(x, size))], axis=1)
    return gk.where(gk.arange(size)[:, None] < gk.count_nonzero(x), found, fill_value)


@rule("take")
def _take(x: Tensor, index: Tensor) -> Tensor:
    return wrap(gather(read(flat(x)), [in_range(index, math.prod(x.shape), may_be_negative=True)]))


@rule("masked_select")
def _masked_select(x: Tensor, mask: Tensor, *, count: Count) -> Tensor:
    x, mask = map(flat, gk.broadcast_arrays(x, mask))
    return wrap(gather(read(x), true_positions(mask, count(mask))))


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (bool_, uint8)


def _selection(x: Tensor, indices: list[Any], count: Count) -> tuple[list[int], list[Node], int]:
    """The order that brings the indexed axes to the front, their positions, and where the result has their axes."""
    axes: list[int] = []
    positions: list[Node] = []
    axis = 0
    for index in indices:
        if index is not None:
            own = (
                true_positions(index, count(typed(index, bool_)))
                if _is_mask(index)
                else [in_range(index, x.shape[axis], may_be_negative=True)]
            )
            axes += range(axis, axis + len(own))
            positions += own
        axis += index.ndim if _is_mask(index) else 1
    are_adjacent = axes == list(range(axes[0], axes[0] + len(axes)))
    return axes + [own for own in range(x.ndim) if own not in axes], positions, axes[0] if are_adjacent else 0


def _result_order(rank: int, picked: int, at: int) -> list[int]:
    return [*range(picked, picked + at), *range(picked), *range(picked + at, rank)]


@rule("index", "_unsafe_index")
def _index(x: Tensor, indices: list[Any], *, count: Count) -> Tensor:
    order, positions, at = _selection(x, indices, count)
    found = gather(transpose(read(x), order), positions)
    return wrap(transpose(found, _result_order(found.ndim, found.ndim - x.ndim + len(positions), at)))


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(x: Tensor, indices: list[Any], values: Tensor, accumulate: bool, *unsafe: bool, count: Count) -> Tensor:
    values, given = typed(values, x.dtype), [axis for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(mask := indices[given[0]]) and all(size == 1 for size in plain(values.shape)):
        mask = gk.reshape(typed(mask, bool_), mask.shape + (1,) * (x.ndim - given[0] - mask.ndim))
        value = gk.reshape(values, ())
        return gk.where(mask, x + value if accumulate else value, x)
    order, positions, at = _selection(x, indices, count)
    moved = transpose(read(x), order)
    shape = selection_shape(moved, positions)
    placed = _result_order(len(shape), len(shape) - x.ndim + len(positions), at)
    node = reshape(read(values), plain(values.shape)[max(0, values.ndim - len(shape)) :])
    updates = transpose(broadcast_to(node, tuple(shape[axis] for axis in placed)), inverse_permutation(tuple(placed)))
    found = scatter(moved, positions, updates, accumulate=accumulate)
    return wrap(transpose(found, inverse_permutation(tuple(order))))


def _clamped(x: Tensor, indices: list[Any]) -> list[Any]:
    return [None if own is None else gk.clip(own, -size, size - 1) for own, size in zip(indices, x.shape)]


@rule("_unsafe_masked_index")
def _masked_index(x: Tensor, mask: Tensor, indices: list[Any], filler: Any, *, count: Count, real: Real) -> Tensor:
    if is_empty(x):
        return filled(real.results.shape, filler, x.dtype)
    return gk.where(mask, _index(x, _clamped(x, indices), count=count), typed(filler, x.dtype))


@rule("_unsafe_masked_index_put_accumulate")
def _masked_index_put(x: Tensor, mask: Tensor, indices: list[Any], values: Tensor, *, count: Count) -> Tensor:
    values = gk.where(mask, values, typed(0, values.dtype))
    return x if is_empty(x) else _index_put(x, _clamped(x, indices), values, True, count=count)


def _as_vector(x: Tensor) -> Node:
    return read(x) if x.ndim else reshape(read(x), (1,))


def _like(x: Tensor, node: Node) -> Tensor:
    return wrap(reshape(node, plain(x.shape)))


@rule("index_select")
def _index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    node, axis = _as_vector(x), axis_of(dim, x.ndim)
    found = take_along(node, axis, in_range(wrap(_as_vector(index)), node.shape[axis]))
    return wrap(found) if x.ndim else _like(x, found)


def _put_slices(
    x: Tensor, dim: int, index: Tensor, source: Tensor, *, accumulate: bool, may_be_negative: bool = False
) -> Tensor:
    axis = axis_of(dim, x.ndim)
    moved = move_axis(_as_vector(x), axis, 0)
    positions = in_range(wrap(_as_vector(index)), moved.shape[0], may_be_negative=may_be_negative)
    updates = move_axis(read(source), axis, 0) if source.ndim else read(source)
    return _like(x, move_axis(scatter(moved, [positions], updates, accumulate=accumulate), 0, axis))


@rule("index_add")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any) -> Tensor:
    return _put_slices(x, dim, index, scaled(source, alpha), accumulate=True)


rule("index_copy")(lambda x, dim, index, source: _put_slices(x, dim, index, source, accumulate=False))


@rule("index_fill")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return _put_slices(x, dim, index, typed(value, x.dtype), accumulate=False, may_be_negative=True)


def element_positions(x: Node, dim: int, index: Tensor) -> list[Node]:
    """For `gather` and `scatter`: the index along one axis, and each element's own position along the others."""
    axis, own = axis_of(dim, x.ndim), in_range(wrap(_as_vector(index)), x.shape[axis_of(dim, x.ndim)])
    if any(other != axis and x.shape[other] < size for other, size in enumerate(own.shape)):
        raise IndexError(f"an index of shape {own.shape} does not fit in shape {x.shape}")
    return [own if other == axis else iota_along(own.shape, other) for other in range(x.ndim)]


@rule("gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    if is_empty(index):
        return filled(index.shape, 0, x.dtype)
    return _like(index, gather(_as_vector(x), element_positions(_as_vector(x), dim, index)))


@rule("scatter.src", "scatter.value")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, accumulate: bool = False) -> Tensor:
    if is_empty(index):
        return x
    updates, shape = read(typed(source, x.dtype)), _as_vector(index).shape
    updates = take_slice(updates, whole(updates.ndim), shape) if updates.ndim else updates
    return _like(
        x, scatter(_as_vector(x), element_positions(_as_vector(x), dim, index), updates, accumulate=accumulate)
    )


rule("scatter_add")(lambda x, dim, index, source: _scatter(x, dim, index, source, accumulate=True))


def _turns(mask: Tensor) -> Tensor:
    """For each element that is true, how many come before it."""
    return gk.cumsum(typed(flat(mask), int64)) - 1


@rule("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    (x, mask), source = gk.broadcast_arrays(x, mask), flat(source)
    turns = _turns(mask)
    require(turns < source.shape[0], "masked_scatter: the source has fewer elements than the mask selects")
    if is_empty(source):
        return x
    return gk.where(mask, _like(x, gather(read(source), [read(gk.clip(turns, 0, source.shape[0] - 1))])), x)


@rule("masked_scatter_backward")
def _masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: list[Any]) -> Tensor:
    gradient, mask = map(flat, gk.broadcast_arrays(gradient, mask))
    size = math.prod(shape)  # What is not selected goes to one further element.
    found = filled([size + 1], 0, gradient.dtype).at[gk.where(mask, _turns(mask), size)].set(gradient)
    return gk.reshape(found[:size], tuple(shape))


rule("embedding")(lambda weight, indices, *options: embedding(indices, weight))


@rule("embedding_dense_backward")
def embedding_backward(gradient: Tensor, indices: Tensor, rows: Any, padding_row: Any, by_frequency: bool) -> Tensor:
    message = "embedding: index {value} is out of range for {size} rows; indices run from 0 to num_embeddings - 1"
    positions = checked_index(read(indices), plain(rows), message, wrap=False)
    if by_frequency:
        counts = scatter(
            read(filled([rows], 0, gradient.dtype)), [positions], read(typed(1, gradient.dtype)), accumulate=True
        )
        gradient = gradient / wrap(gather(counts, [positions]))[..., None]
    if padding_row >= 0:
        gradient = gk.where((indices == padding_row)[..., None], 0, gradient)
    table = filled([rows, gradient.shape[-1]], 0, gradient.dtype)
    return wrap(scatter(read(table), [positions], read(gradient), accumulate=True))
