"""Convolutions and dense layers on bytes with any zero points, from `integer_convolution`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import cast, full, reshape, zeros
from gradkiln.core.dtypes import DType, highest, int8, int16, int32, lowest
from gradkiln.core.node import Node, apply, constant
from gradkiln.primitives.arrays.movement import pad
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.quantized.convolution import INTEGER_CONVOLUTION, Output, grouped_sums
from gradkiln.primitives.quantized.grids import UNBOUNDED, Bounds, Grid, Quantized, rounded
from gradkiln.primitives.quantized.rounding import Rounding, fixed_point
from gradkiln.primitives.quantized.sliding import MOST_AXES, Slide, Slides, padded_windows, plain


class Filters(NamedTuple):
    """Bytes of shape (filters, *window, channels of a group). There is one scale and zero point, or one for each."""

    levels: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray

    def signed(self) -> tuple[np.ndarray, np.ndarray]:
        """The same as int8, and the zero points that remain, which are none if the weights fit without."""
        if self.levels.dtype == int8 and not self.zeros.any():
            return self.levels, self.zeros.astype(int32)
        steps = self.levels.astype(int16) - self.zeros.astype(int16).reshape(-1, *[1] * (self.levels.ndim - 1))
        if lowest(int8) <= steps.min() and steps.max() <= highest(int8):
            return steps.astype(int8), np.zeros(1, int32)
        offset = int(lowest(self.levels.dtype)) - int(lowest(int8))
        return (self.levels.astype(int16) - offset).astype(int8), self.zeros.astype(int32) - offset


def _applied(
    x: Node,
    weights: Node,
    bias: Node,
    slides: Slides,
    groups: int,
    zero: int,
    scaling: Any = 1.0,
    output: Output = (0, 0, 0, 0),
    dtype: DType = int32,
) -> Node:
    table = tuple(fixed_point(scaling).ravel().tolist())
    params = {"slides": plain(slides), "groups": groups, "zero": zero, "scaling": table, "output": output}
    return apply(INTEGER_CONVOLUTION, (x, weights, bias), params | {"dtype": dtype})


def integer_sums(x: Node, zero: Node, filters: Filters, slides: Slides = (), groups: int = 1) -> Node:
    """The convolution of `x - zero` with the filters less their zero points, as int32. Channels come last."""
    levels, remaining = filters.signed()
    weights, count = constant(levels), len(levels)
    if len(slides) > MOST_AXES:
        steps = cast(weights, int32) - constant(remaining.reshape(-1, *[1] * (levels.ndim - 1)))
        return grouped_sums(padded_windows(cast(x, int32) - cast(zero, int32), slides, 0), steps, groups)
    is_known = zero.value is not None and not zero.shape
    if not is_known and slides:  # The routine pads only with a constant.
        widths = [(0, 0)] * (x.ndim - 1 - len(slides)) + [(slide[3], slide[4]) for slide in plain(slides)]
        x, slides = pad(x, [*widths, (0, 0)], zero), [Slide(*slide[:3]) for slide in slides]

    def sums(weights: Node) -> Node:
        level = int(zero.value) if is_known else int(lowest(x.dtype))
        found = _applied(x, weights, zeros(weights.shape[:1], int32), slides, groups, level)
        totals = reduce_sum(cast(weights, int32), range(1, weights.ndim))
        return found if is_known else found - (cast(zero, int32) - level) * totals

    if not remaining.any():
        return sums(weights)
    leading = (found := sums(weights)).shape[:-1]
    inputs = reshape(sums(full((groups, *levels.shape[1:]), 1, int8)), (*leading, groups, 1))
    return found - reshape(inputs * constant(np.broadcast_to(remaining, count).reshape(groups, -1)), found.shape)


def convolved(
    x: Quantized,
    filters: Filters,
    bias: np.ndarray | None,
    slides: Slides,
    groups: int,
    grid: Grid,
    rounding: Rounding,
    bounds: Bounds = UNBOUNDED,
) -> Quantized:
    """The `bias` is int32, in units of the input's scale times the filters'. With no slides this is a dense layer."""
    factors = x.grid.scale * filters.scales.astype(np.float64) / grid.scale
    factors = factors[:1] if (factors == factors[0]).all() else factors
    levels, remaining = filters.signed()
    offsets = zeros((len(levels),), int32) if bias is None else constant(bias)
    if remaining.any() or len(slides) > MOST_AXES:
        sums = integer_sums(x.node, full((), x.grid.zero, x.grid.dtype), filters, slides, groups)
        return rounded(sums + offsets, fixed_point(factors), grid, rounding, bounds)
    output = (int(rounding), grid.zero, grid.level(bounds[0]), grid.level(bounds[1]))
    node = _applied(x.node, constant(levels), offsets, slides, groups, x.grid.zero, factors, output, grid.dtype)
    return Quantized(node, grid)
