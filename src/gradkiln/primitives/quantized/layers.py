"""Convolutions, dense layers and pools on bytes with any zero points, from the primitives."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from gradkiln.core.basics import cast, full, reshape, zeros
from gradkiln.core.context import pristine
from gradkiln.core.dtypes import DType, float32, highest, int8, int16, int32, lowest
from gradkiln.core.node import Node, apply, constant
from gradkiln.primitives.arrays.movement import pad
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_sum
from gradkiln.primitives.quantized.convolution import INTEGER_CONVOLUTION, Output, grouped_sums
from gradkiln.primitives.quantized.grids import UNBOUNDED, Bounds, Grid, Quantized, regridded, rounded
from gradkiln.primitives.quantized.mixed import MIXED_CONVOLUTION, widened
from gradkiln.primitives.quantized.pooling import integer_pool
from gradkiln.primitives.quantized.rounding import Rounding, fixed_point
from gradkiln.primitives.quantized.sliding import MOST_AXES, Slide, Slides, padded_windows, plain, widths_of

_FEWEST_FILTERS = 4
"""Of a group. With fewer, most lanes of the routine for floats would be idle."""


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
    weights = constant(levels)
    if len(slides) > MOST_AXES:
        steps = cast(weights, int32) - constant(remaining.reshape(-1, *[1] * (levels.ndim - 1)))
        return grouped_sums(padded_windows(cast(x, int32) - cast(zero, int32), slides, 0), steps, groups)
    is_known = zero.value is not None and not zero.shape
    if not is_known and slides:  # The routine pads only with a constant.
        x, slides = pad(x, widths_of(x.ndim, slides), zero), [Slide(*slide[:3]) for slide in slides]

    def sums(weights: Node) -> Node:
        level = int(zero.value) if is_known else int(lowest(x.dtype))
        found = _applied(x, weights, zeros(weights.shape[:1], int32), slides, groups, level)
        totals = reduce_sum(cast(weights, int32), range(1, weights.ndim))
        return found if is_known else found - (cast(zero, int32) - level) * totals

    return _less_zero_points(sums, weights, remaining, groups)


def _less_zero_points(sums: Callable[[Node], Node], weights: Node, zeros: np.ndarray, groups: int) -> Node:
    """The `sums` of weights less their zero points, which may not fit a byte. They are linear in the weights."""
    found = sums(weights)
    if not zeros.any():
        return found
    inputs = reshape(sums(full((groups, *weights.shape[1:]), 1, int8)), (*found.shape[:-1], groups, 1))
    zeros = np.broadcast_to(zeros.astype(found.dtype), weights.shape[:1]).reshape(groups, -1)
    return found - reshape(inputs * constant(zeros), found.shape)


def repays_bytes(shape: Sequence[int], groups: int) -> bool:
    """Whether weights of this shape are worth keeping as bytes beside float inputs. A depthwise layer's are few."""
    return len(shape) - 2 <= MOST_AXES and (groups == 1 or shape[0] >= _FEWEST_FILTERS * groups)


def mixed(x: Node, filters: Filters, slides: Slides = (), groups: int = 1) -> Node:
    """The convolution of floats with what the filters stand for."""
    levels, remaining = filters.signed()

    def sums(weights: Node) -> Node:
        if x.dtype != float32 or not repays_bytes(levels.shape, groups):
            return widened(x, weights, slides, groups)
        return apply(MIXED_CONVOLUTION, (x, weights), {"slides": plain(slides), "groups": groups})

    return _less_zero_points(sums, constant(levels), remaining, groups) * constant(filters.scales.astype(x.dtype))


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


def pooled(
    x: Quantized,
    slides: Slides,
    kind: Literal["max", "mean", "padded mean"],
    grid: Grid,
    rounding: Rounding,
    bounds: Bounds = UNBOUNDED,
) -> Quantized:
    """The largest or the mean of each window, rounded once. A padded mean counts the padding as zeros."""
    offsets = range(x.node.ndim, x.node.ndim + len(slides))
    if kind == "max":
        if len(slides) > MOST_AXES:
            largest = reduce_max(padded_windows(x.node, slides, lowest(x.grid.dtype)), offsets)
        else:
            largest = integer_pool(x.node, slides, is_mean=False)
        return regridded(x._replace(node=largest), grid, rounding, bounds)
    taps: Any = math.prod(slide[0] for slide in slides)
    if kind == "mean" and any(any(slide[3:]) for slide in plain(slides)):
        image = tuple(map(int, x.node.shape[x.node.ndim - 1 - len(slides) : -1]))
        with pristine():
            inside = padded_windows(constant(np.ones((*image, 1), int32)), slides, 0).value
        taps = np.maximum(inside.sum(tuple(range(-len(slides), 0))), 1)
    sums = reduce_sum(x._replace(node=padded_windows(x.node, slides, x.grid.zero)).steps(), offsets)
    return rounded(sums, fixed_point(x.grid.scale / grid.scale / taps), grid, rounding, bounds)
