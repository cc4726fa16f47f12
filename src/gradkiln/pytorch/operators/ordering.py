"""Sorting, searching, running extremes, distinct values and histograms."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from gradkiln.core.dim import plain
from gradkiln.core.dtypes import DType, bool_, float64, int64, is_float
from gradkiln.functions import namespace as gk
from gradkiln.primitives.arrays.ordering import search_sorted
from gradkiln.pytorch.operators.creation import filled
from gradkiln.pytorch.operators.indexing import true_positions
from gradkiln.pytorch.operators.reductions import along
from gradkiln.pytorch.operators.table import Count, Real, common, flat, in_range, is_empty, require, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.control_flow import scan


@rule("sort")
def _sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    def ordered(own: Tensor, axis: int) -> Any:
        positions = gk.argsort(own, axis=axis, descending=descending)
        return gk.take_along_axis(own, positions, axis=axis), positions

    return along(ordered, x, dim)


@rule("topk")
def _top(x: Tensor, k: int, dim: int, largest: bool, is_sorted: bool) -> Any:
    return along(lambda own, axis: gk.topk(own, k if x.ndim else 1, axis=axis, largest=largest), x, dim)


def _chosen(place_in: Callable[[Tensor], Tensor], x: Tensor, dim: int, keepdim: bool) -> Any:
    """The values and positions of one element of each row. `place_in(sorted rows)` says which, on an axis of one."""

    def choose(own: Tensor, axis: int) -> Any:
        values, positions = _sort(gk.moveaxis(own, axis, -1))
        place = gk.broadcast_to(place_in(values), (*values.shape[:-1], 1))
        found = [gk.take_along_axis(part, place) for part in (values, positions)]
        return [gk.moveaxis(part, -1, axis) if keepdim else part[..., 0] for part in found]

    return along(choose, x, dim)


def _middle(ignores_nan: bool, rows: Tensor) -> Tensor:
    """The lower of two. Or else the first NaN, as those are sorted last."""
    length, numbers = typed(rows.shape[-1], int64), gk.sum(~gk.isnan(rows), axis=-1, keepdims=True)
    if ignores_nan:
        return (gk.where(numbers > 0, numbers, length) - 1) // 2
    return gk.where(numbers < length, numbers, (length - 1) // 2)


def _median(ignores_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    middle = functools.partial(_middle, ignores_nan)
    if dim is not None:
        return _chosen(middle, x, dim, keepdim)
    return gk.mean(x * 1.0) if is_empty(x) else _chosen(middle, flat(x), 0, False)[0]


def _end_of_longest_run(rows: Tensor) -> Tensor:
    earlier = wrap(search_sorted(read(rows), read(rows), right=False))
    return gk.argmax(gk.arange(rows.shape[-1]) - earlier, axis=-1, keepdims=True)


rule("median")(functools.partial(_median, False))
rule("nanmedian")(functools.partial(_median, True))
rule("kthvalue")(lambda x, k, dim, keepdim: _chosen(lambda rows: typed(k - 1, int64), x, dim, keepdim))
rule("mode")(lambda x, dim, keepdim: _chosen(_end_of_longest_run, x, dim, keepdim))


def _running_extreme(beats: Callable[[Tensor, Tensor], Tensor], x: Tensor, dim: int) -> Any:
    """Of equal values, and of NaNs, the latest counts."""

    def step(best: Any, item: Any) -> Any:
        is_better = beats(item[0], best[0]) | gk.isnan(item[0])
        best = tuple(gk.where(is_better, new, old) for new, old in zip(item, best))
        return best, best

    def run(own: Tensor, axis: int) -> Any:
        rows = gk.moveaxis(own, axis, 0)
        found = scan(step, (rows[0], filled(rows.shape[1:], 0, int64)), (rows, gk.arange(rows.shape[0])))[1]
        return [gk.moveaxis(part, 0, axis) for part in found]

    return (x, x) if is_empty(x) else along(run, x, dim)


rule("cummax")(functools.partial(_running_extreme, operator.ge))
rule("cummin")(functools.partial(_running_extreme, operator.le))


@rule("searchsorted")
def _search(table: Tensor, values: Any, *, out_int32: bool, right: bool, side: Any = None, sorter: Any = None) -> Any:
    if sorter is not None:
        table = gk.take_along_axis(table, wrap(in_range(sorter, table.shape[-1])))
    table, values = common(table, values)
    return wrap(search_sorted(read(table), read(values), right=right or side == "right"))


rule("bucketize")(lambda values, table, **options: _search(table, values, **options))


@rule("isin")
def _is_in(x: Any, others: Any, *, assume_unique: bool, invert: bool) -> Tensor:
    x, others = common(x, others)
    if is_empty(others):
        return filled(x.shape, invert, bool_)
    table = gk.sort(flat(others))
    return (table[gk.minimum(gk.searchsorted(table, x), table.shape[0] - 1)] == x) ^ invert


def _tally(positions: Tensor, weights: Any, length: int, dtype: DType) -> Tensor:
    return filled([length], 0, dtype).at[positions].add(typed(weights, dtype))


def _runs(rows: Tensor, count: Count) -> tuple[Tensor, Tensor, Tensor]:
    """Of the runs of equal rows: a row of each, which run each row is in, and their lengths."""
    differs = gk.any(rows[1:] != rows[:-1], axis=tuple(range(1, rows.ndim)))
    is_first = gk.concat([gk.ones_like(gk.arange(rows.shape[0])[:1], bool_), differs])
    found, numbers = count(is_first), gk.cumsum(typed(is_first, int64)) - 1
    return rows[wrap(true_positions(is_first, found)[0])], numbers, _tally(numbers, 1, found, int64)


def _distinct(x: Tensor, dim: int | None, sorts: bool, real: Real, count: Count) -> Any:
    """Values, inverse and counts, of which PyTorch has left empty what was not asked for."""
    rows = flat(x) if dim is None else gk.moveaxis(x, dim, 0)
    order = gk.arange(rows.shape[0])
    if sorts and not is_empty(rows):
        keys = gk.reshape(rows, (rows.shape[0], -1)).mT[::-1]
        order = scan(lambda order, key: (order[gk.argsort(key[order])], None), order, keys)[0]
    values, numbers, lengths = _runs(rows[order], count)
    inverse = numbers.at[order].set(numbers)
    found = (values, gk.reshape(inverse, x.shape)) if dim is None else (gk.moveaxis(values, 0, dim), inverse)
    return [own if theirs.numel() else None for own, theirs in zip((*found, lengths), real.results)]


@rule("_unique", "_unique2")
def _unique(x: Tensor, *options: bool, count: Count, real: Real) -> Any:
    return _distinct(x, None, True, real, count)


@rule("unique_dim")
def _unique_slices(x: Tensor, dim: int, *options: bool, count: Count, real: Real) -> Any:
    return _distinct(x, dim, True, real, count)


@rule("unique_consecutive")
def _unique_consecutive(x: Tensor, inverse: bool, counts: bool, dim: int | None, *, count: Count, real: Real) -> Any:
    return _distinct(x, dim, False, real, count)


@rule("bincount")
def _bincount(x: Tensor, weights: Any, least: int, *, count: Count) -> Tensor:
    require(x >= 0, "bincount only supports 1-d non-negative integral inputs")
    x = typed(x, int64)
    length = count(gk.max(gk.concat([x + 1, filled([1], least, int64)])))
    return _tally(x, 1, length, int64) if weights is None else _tally(x, weights, length, float64)


@rule("repeat_interleave.Tensor")
def _repeated_positions(repeats: Tensor, *, output_size: int | None, count: Count) -> Tensor:
    require(repeats >= 0, "repeat_interleave: repeats can not be negative")
    length = count(repeats) if output_size is None else output_size
    require(gk.sum(repeats) == length, "repeat_interleave: output_size is not the sum of the repeats")
    return gk.searchsorted(gk.cumsum(typed(repeats, int64)), gk.arange(plain(length)), side="right")


@rule("histc")
def _histogram(x: Tensor, bins: int, low: Any, high: Any) -> Tensor:
    x, is_automatic = flat(x), low == high and not is_empty(x)
    low, high = (gk.min(x), gk.max(x)) if is_automatic else (typed(low, x.dtype), typed(high, x.dtype))
    if is_float(x.dtype):
        require(gk.isfinite(low) & gk.isfinite(high), "histc: the range is not finite")
    low, high = gk.where(low == high, low - 1, low), gk.where(low == high, high + 1, high)
    is_inside = (x >= low) & (x <= high)
    positions = typed(gk.where(is_inside, (x - low) * bins / (high - low), 0), int64)
    return _tally(gk.minimum(positions, bins - 1), is_inside, bins, int64)
