"""Resampling along one axis: each output is a weighted sum of some neighbours in the input."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import beside, broadcast_to, reshape, where
from gradkiln.core.dim import has_dims
from gradkiln.core.node import Node, constant
from gradkiln.eager import sampling
from gradkiln.functions.indexing import take_along
from gradkiln.functions.manipulation import resized
from gradkiln.functions.padding import extended
from gradkiln.primitives.arrays.movement import slice_axis
from gradkiln.primitives.arrays.reductions import reduce_sum

MOST_SHIFTS = 6
"""A stencil has one term for each shift, whether or not an output uses it. Bicubic enlarging needs this many."""


class Taps(NamedTuple):
    """A row for each output: the positions that it reads, and their weights. Outside the input lie its edges."""

    neighbours: np.ndarray
    weights: np.ndarray | None = None  # None copies a single neighbour, whatever its type.


def filter_taps(sources: np.ndarray, cubic: float | None, stretch: float) -> tuple[np.ndarray, np.ndarray]:
    """Each source's neighbours and their weights: a triangle, or Keys' cubic with this coefficient."""
    reach = math.ceil((1 if cubic is None else 2) * stretch)
    neighbours = np.floor(sources).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    distance = np.abs(neighbours - sources[:, None]) / stretch
    if cubic is None:
        return neighbours, np.maximum(1 - distance, 0)
    near, far = np.polyval([cubic + 2, -cubic - 3, 0, 1], distance), cubic * np.polyval([1, -5, 8, -4], distance)
    return neighbours, np.select([distance <= 1, distance < 2], [near, far])


def _weighted(x: Node, weights: np.ndarray, trailing: int) -> Node:
    """What has no weight adds zero, even if it is NaN."""
    weights = weights.reshape(weights.shape + (1,) * trailing)
    product = x * beside(constant(weights.astype(x.dtype)), x)
    return product if weights.all() else where(beside(constant(weights != 0), x), product, 0)


def _gathered(x: Node, axis: int, taps: Taps) -> Node:
    neighbours = taps.neighbours.clip(0, operator.index(x.shape[axis]) - 1)
    if taps.weights is None:
        return take_along(x, axis, beside(constant(neighbours[:, 0]), x))
    rows = take_along(x, axis, beside(constant(neighbours), x))
    return reduce_sum(_weighted(rows, taps.weights, x.ndim - axis - 1), (axis + 1,))


def stencil(x: Node, axis: int, periods: Any, step: int, taps: Taps) -> Node:
    """Taps of shape (periods or 1, outputs of a period, neighbours), which count from the start of their period.

    Periods start `step` apart. The result is made of shifted slices, so its gradient is too, and needs no scatter.
    """
    outputs, lowest, highest = taps.neighbours.shape[1], int(taps.neighbours.min()), int(taps.neighbours.max())
    before, after = max(-lowest, 0), max(highest + 1 - step, 0)
    wide = extended(x, axis, before, after, "edge") if before or after else x

    def shifted(shift: int) -> Node:
        return reshape(slice_axis(wide, axis, before + shift, periods, step), resized(x.shape, axis, periods, 1))

    if taps.weights is None:
        total = broadcast_to(shifted(lowest), resized(x.shape, axis, periods, outputs))
    else:
        columns = {shift: (taps.weights * (taps.neighbours == shift)).sum(2) for shift in range(lowest, highest + 1)}
        terms = [_weighted(shifted(shift), row, x.ndim - axis - 1) for shift, row in columns.items() if row.any()]
        total = functools.reduce(operator.add, terms)
    return reshape(total, resized(x.shape, axis, periods * outputs))


def resample(x: Node, axis: int, taps: Taps) -> Node:
    """`x` with one element along `axis` for each row of `taps`."""
    return sampling.resample(lambda x: _composed(x, axis, taps), x, axis, *taps)


def _composed(x: Node, axis: int, taps: Taps) -> Node:
    length, size = x.shape[axis], len(taps.neighbours)
    if has_dims(length) or not size:
        return _gathered(x, axis, taps)
    periods = math.gcd(length, size)
    step, shape = length // periods, (periods, size // periods, -1)
    shifts = taps.neighbours.reshape(shape) - step * np.arange(periods)[:, None, None]
    if np.ptp(shifts) >= (1 if taps.weights is None else MOST_SHIFTS):
        return _gathered(x, axis, taps)
    if taps.weights is None:
        return stencil(x, axis, periods, step, Taps(shifts))
    weights = taps.weights.reshape(shape)
    if (shifts == shifts[0]).all() and (weights == weights[0]).all():
        shifts, weights = shifts[:1], weights[:1]
    return stencil(x, axis, periods, step, Taps(shifts, weights))
