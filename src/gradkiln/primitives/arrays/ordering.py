"""Sorting and searching along the last axis. NaN counts as larger than every number."""

from __future__ import annotations

import math

import numpy as np

from gradkiln.core.basics import cast, require_real, reshape, zeros
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import int64, is_float
from gradkiln.core.node import Node, Type, apply_many, stop_gradient
from gradkiln.core.primitive import Primitive, Routine
from gradkiln.primitives.arrays.indexing import gather
from gradkiln.primitives.arrays.movement import iota_along
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.elementwise.logic import isnan


def _infer(x: Node) -> list[Type]:
    return [(x.shape, int64), (x.shape, int64)]  # The second is the native routine's workspace.


ARGSORT = Primitive(
    "argsort",
    _infer,
    lambda x: [np.argsort(x, kind="stable").astype(int64, copy=False), np.broadcast_to(np.int64(0), x.shape)],
    batch=batch_all("argsort"),
    routine=lambda x: Routine("argsort", math.prod(x.shape[:-1]), x.shape[-1:]),
    many=True,
)


def argsort(x: Node) -> Node:
    """The positions that put each row in increasing order, equal elements keeping theirs."""
    return apply_many(ARGSORT, [stop_gradient(require_real("sort", x))])[0]


def take_in_rows(x: Node, positions: Node) -> Node:
    """Each row of `x` at its own `positions`, which must be in range."""
    return gather(x, [*[iota_along(x.shape, axis) for axis in range(x.ndim - 1)], positions])


def _precedes(first: Node, second: Node) -> Node:
    return ~((second <= first) | isnan(first)) if is_float(first.dtype) else first < second


def search_sorted(table: Node, values: Node, *, right: bool) -> Node:
    """How many entries of the increasing vector `table` are below each value, or with `right` not above it.

    A table with more axes has a row for each row of `values`.
    """
    table, values = stop_gradient(require_real("searchsorted", table)), stop_gradient(values)

    def counts(entry: Node, value: Node) -> Node:
        return ~_precedes(value, entry) if right else _precedes(entry, value)

    *rows, length = table.shape
    if has_dims(length):  # The number of halvings is not known yet.
        table = reshape(table, (*rows, 1, length)) if rows else table
        return reduce_sum(cast(counts(table, reshape(values, (*values.shape, 1))), int64), [values.ndim])
    found = zeros(values.shape, int64)
    while length:  # The answer is at most `length` more than `found`. A product, unlike a choice, needs no branch.
        step = (length + 1) // 2
        found = found + cast(counts(take_in_rows(table, found + (step - 1)), values), int64) * step
        length //= 2
    return found
