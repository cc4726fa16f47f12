"""Reductions into positions that are data, and bags of embeddings."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gradkiln.core.dtypes import int64, is_bool, is_float
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.dense import embedding
from gradkiln.pytorch.operators.creation import filled
from gradkiln.pytorch.operators.elementwise import larger, multiply, smaller
from gradkiln.pytorch.operators.indexing import element_positions, embedding_backward
from gradkiln.pytorch.operators.reductions import norm
from gradkiln.pytorch.operators.table import Real, axis_of, flat, in_range, is_empty, require, rule, typed
from gradkiln.tensors.rows import Rows
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.control_flow import scan

Combine = Callable[[Tensor, Tensor], Tensor]
_COMBINERS: dict[str, Combine] = {"prod": multiply, "amax": larger, "amin": smaller}
_SUM, _MEAN, _MAX = range(3)  # The modes of a bag.
_RENORM_MARGIN = 1e-7  # PyTorch's.


def _by_row(values: Tensor, x: Tensor) -> Tensor:
    return gk.reshape(values, values.shape + (1,) * (x.ndim - 1))


def _folded(combine: Combine, x: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
    """`x`, where each row that some `rows` are sent to is replaced by their combination."""

    def step(state: Any, item: Any) -> Any:
        total = gk.where(item[0] == state[0], combine(state[1], item[1]), item[1])
        return (item[0], total), total

    order = gk.argsort(positions)
    totals = scan(step, (typed(-1, int64), rows[0]), (positions[order], rows[order]))[1]
    return x.at[positions[order]].set(totals)  # The last of each run wins.


def reduced_into(x: Tensor, positions: Tensor, rows: Tensor, how: str, include_self: bool) -> Tensor:
    """Each of `rows` goes to the row of `x` at its position."""
    if is_empty(rows):
        return x
    counts = _by_row(filled(x.shape[:1], 0, int64).at[positions].add(1), x)
    if how in _COMBINERS:
        found = _folded(_COMBINERS[how], x, positions, rows)
        return gk.where(counts > 0, _COMBINERS[how](x, found), x) if include_self else found
    x, rows = (typed(own, int64) if is_bool(own.dtype) else own for own in (x, rows))
    total = (x if include_self else gk.where(counts > 0, 0, x)).at[positions].add(rows)
    if how == "sum":
        return total
    divisor = typed(gk.maximum(counts + int(include_self), 1), x.dtype)
    return total / divisor if is_float(x.dtype) else total // divisor


@rule("scatter_reduce")
def _scatter_reduce(x: Tensor, dim: int, index: Tensor, source: Any, how: str, *, include_self: bool = True) -> Tensor:
    if is_empty(index):
        return x
    whole, source, shape = gk.atleast_1d(x), typed(source, x.dtype), gk.atleast_1d(index).shape
    positions = typed(0, int64)
    for size, own in zip(whole.shape, element_positions(read(whole), dim, index)):
        positions = positions * size + wrap(own)
    source = source[tuple(map(slice, shape))] if source.ndim else gk.broadcast_to(source, shape)
    return gk.reshape(reduced_into(flat(x), flat(positions), flat(source), how, include_self), x.shape)


@rule("scatter.reduce", "scatter.value_reduce")
def _scatter_with(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    return _scatter_reduce(x, dim, index, source, "sum" if reduce == "add" else "prod")


@rule("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, how: str, *, include_self: bool) -> Tensor:
    axis = axis_of(dim, x.ndim)
    whole, rows = (gk.moveaxis(gk.atleast_1d(own), axis, 0) for own in (x, source))
    found = reduced_into(whole, wrap(in_range(flat(index), whole.shape[0])), rows, how, include_self)
    return gk.reshape(gk.moveaxis(found, 0, axis), x.shape)


@rule("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    positions = wrap(in_range(flat(index), math.prod(x.shape), may_be_negative=True))
    if accumulate:
        return gk.reshape(reduced_into(flat(x), positions, flat(source), "sum", True), x.shape)
    return gk.reshape(flat(x).at[positions].set(flat(source)), x.shape)


@rule("embedding_renorm")
def _embedding_renorm(weight: Tensor, indices: Tensor, longest: float, order: float) -> Tensor:
    positions = wrap(in_range(flat(indices), weight.shape[0], may_be_negative=True))
    rows = weight[positions]
    lengths = norm(rows, order, [1], True)
    return weight.at[positions].set(gk.where(lengths > longest, rows * (longest / (lengths + _RENORM_MARGIN)), rows))


def _bags(indices: Tensor, offsets: Tensor, bags: Any, padding_row: int) -> tuple[Tensor, Tensor]:
    """Each index's bag, with one further bag for those that do not count, and the size of each bag."""
    found = gk.searchsorted(typed(offsets, int64), gk.arange(indices.shape[0]), side="right") - 1
    found = gk.where(indices == padding_row, bags, found) if padding_row >= 0 else found
    return found, filled([bags + 1], 0, int64).at[found].add(1)


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *settings: Any) -> Any:
    """Only our backward rules get the second and third results, and they do without."""
    _, mode, _, shares, has_last_offset, padding_row = settings
    require(offsets[:1] == 0, "embedding_bag: the first offset has to be 0")
    ends = gk.concat([typed(offsets[1:], int64), filled([1], indices.shape[0], int64)])
    require(offsets <= ends, "embedding_bag: offsets must not decrease, or exceed the number of indices")
    if has_last_offset:  # What PyTorch does with further indices depends on which of its kernels runs.
        require(offsets[-1] == indices.shape[0], "embedding_bag: the last offset has to be the number of indices")
    bags, rows = offsets.shape[0] - int(has_last_offset), embedding(indices, weight)
    (owners, sizes), blank = (
        _bags(indices, offsets, bags, padding_row),
        filled([bags + 1, rows.shape[1]], 0, rows.dtype),
    )
    if mode != _MAX:
        total = blank.at[owners].add(rows if shares is None else rows * shares[:, None])
        total = total / typed(gk.maximum(sizes, 1), rows.dtype)[:, None] if mode == _MEAN else total
        return total[:bags], None, None, None
    largest, last = reduced_into(blank, owners, rows, "amax", False), indices.shape[0]
    turns = gk.where((rows == largest[owners]) | gk.isnan(rows), gk.arange(last)[:, None], last)
    first = reduced_into(filled(blank.shape, last, int64), owners, turns, "amin", False)
    return largest[:bags], None, None, gk.concat([indices, filled([1], 0, indices.dtype)])[first[:bags]]


def _for_each_index(gradient: Tensor, owners: Tensor) -> Tensor:
    return gk.pad(gradient, [(0, 1), (0, 0)])[owners]


@rule("_embedding_bag_backward")
def _embedding_bag_backward(gradient: Tensor, indices: Tensor, offsets: Tensor, *others: Any) -> Any:
    _, _, largest, rows, by_frequency, mode, is_sparse, shares, padding_row = others
    if by_frequency:
        raise NotImplementedError("jit: embedding_bag with scale_grad_by_freq cannot be compiled; use embedding")
    if is_sparse and padding_row >= 0:
        raise NotImplementedError("jit: embedding_bag cannot be compiled with both sparse and padding_idx; drop one")
    owners, sizes = _bags(indices, offsets, gradient.shape[0], padding_row)
    if mode == _MAX:
        table = filled([rows, gradient.shape[1]], 0, gradient.dtype)
        return table.at[largest, gk.arange(gradient.shape[1])].add(gk.where(sizes[:-1, None] > 0, gradient, 0))
    if mode == _MEAN:
        gradient = gradient / typed(gk.maximum(sizes[:-1, None], 1), gradient.dtype)
    each = _for_each_index(gradient, owners)
    each = each if shares is None else each * shares[:, None]
    if is_sparse:
        return Rows(read(indices), read(each), (rows, each.shape[1]))
    return embedding_backward(each, indices, rows, -1, False)


@rule("_embedding_bag_per_sample_weights_backward")
def _shares_backward(gradient: Tensor, weight: Tensor, indices: Tensor, offsets: Tensor, *others: Any) -> Tensor:
    owners, _ = _bags(indices, offsets, gradient.shape[0], others[-1])
    return gk.sum(_for_each_index(gradient, owners) * embedding(indices, weight), axis=1)


@rule("_pack_padded_sequence")
def _pack(x: Tensor, lengths: Tensor, batch_first: bool, *, real: Real) -> Any:
    """The lengths are pinned before ATen sees them, since the recurrent layers read what follows from them."""
    sizes = real.results[1].tolist()
    steps = gk.asarray([step for step, size in enumerate(sizes) for _ in range(size)], int64)
    rows = gk.asarray([row for size in sizes for row in range(size)], int64)
    return x[rows, steps] if batch_first else x[steps, rows], gk.asarray(sizes, int64)
