"""Real numbers that are held as bytes, and arithmetic on them that stays in integers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from gradkiln.core.basics import cast, where
from gradkiln.core.context import pristine
from gradkiln.core.dtypes import DType, float32, highest, int32, int64, lowest
from gradkiln.core.node import Node, constant, scalar
from gradkiln.primitives.arrays.indexing import gather
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_sum, restore_axes
from gradkiln.primitives.elementwise.arithmetic import absolute, copysign, floor_divide, minimum, rint, trunc
from gradkiln.primitives.elementwise.logic import bitwise_right_shift, equal, isnan
from gradkiln.primitives.quantized.rounding import LONGEST_SHIFT, Rounding, clamped, fixed_point, rescaled

Bounds = tuple[float, float]
"""The real values between which an activation function, such as ReLU, holds a result."""
UNBOUNDED: Bounds = (-math.inf, math.inf)

_HEADROOM = 2**20
"""Bytes are multiplied by this before they are brought to one scale and added."""
_ODDS_BITS = 24


class Grid(NamedTuple):
    """The byte q stands for (q - zero) * scale."""

    scale: float
    zero: int
    dtype: DType

    def level(self, value: float) -> int:
        """The nearest byte, found in float32 as runtimes do. Ties go away from zero."""
        with np.errstate(over="ignore"):
            steps = float(np.clip(np.float32(value) / np.float32(self.scale), -512, 512))
        nearest = int(math.copysign(math.floor(abs(steps) + 0.5), steps)) + self.zero
        return min(max(nearest, int(lowest(self.dtype))), int(highest(self.dtype)))


class Quantized(NamedTuple):
    node: Node
    grid: Grid

    def steps(self) -> Node:
        """The values in units of the scale, as int32."""
        return cast(self.node, int32) - self.grid.zero

    def real(self, dtype: DType = float32) -> Node:
        return cast(self.steps(), dtype) * self.grid.scale


def quantized(x: Node, grid: Grid, rounding: Rounding) -> Quantized:
    """Floats as the nearest bytes. NaN becomes the zero point."""
    steps = x / grid.scale
    whole = rint(steps)
    if rounding != Rounding.EVEN:
        whole = where(equal(absolute(steps - whole), 0.5), trunc(steps) + copysign(scalar(1, x.dtype), x), whole)
    levels = clamped(where(isnan(x), 0, whole) + grid.zero, lowest(grid.dtype), highest(grid.dtype))
    return Quantized(cast(levels, grid.dtype), grid)


def rounded(sums: Node, scaling: np.ndarray, grid: Grid, rounding: Rounding, bounds: Bounds = UNBOUNDED) -> Quantized:
    """int32 `sums` as bytes. The `scaling` is a `fixed_point` of their unit over the grid's."""
    levels = clamped(rescaled(sums, scaling, rounding) + grid.zero, *map(grid.level, bounds))
    return Quantized(cast(levels, grid.dtype), grid)


def regridded(x: Quantized, grid: Grid, rounding: Rounding, bounds: Bounds = UNBOUNDED) -> Quantized:
    if x.grid != grid:
        return rounded(x.steps(), fixed_point(x.grid.scale / grid.scale), grid, rounding, bounds)
    levels = tuple(map(grid.level, bounds))
    return x if levels == (lowest(grid.dtype), highest(grid.dtype)) else Quantized(clamped(x.node, *levels), grid)


def added(
    x: Quantized, y: Quantized, grid: Grid, rounding: Rounding, bounds: Bounds = UNBOUNDED, sign: int = 1
) -> Quantized:
    """x + sign * y."""
    unit = 2 * max(x.grid.scale, y.grid.scale)
    first, second = (
        cast(rescaled(own.steps() * _HEADROOM, fixed_point(own.grid.scale / unit), rounding), int32) for own in (x, y)
    )
    return rounded(first + second * sign, fixed_point(unit / _HEADROOM / grid.scale), grid, rounding, bounds)


def multiplied(x: Quantized, y: Quantized, grid: Grid, rounding: Rounding, bounds: Bounds = UNBOUNDED) -> Quantized:
    factor = np.float32(x.grid.scale) * np.float32(y.grid.scale) / np.float32(grid.scale)
    return rounded(x.steps() * y.steps(), fixed_point(factor), grid, rounding, bounds)


def averaged(
    x: Quantized, axes: Sequence[int], grid: Grid, rounding: Rounding, bounds: Bounds = UNBOUNDED
) -> Quantized:
    count = math.prod(int(x.node.shape[axis]) for axis in axes)
    multiplier, shift = fixed_point(x.grid.scale / grid.scale).tolist()
    # LiteRT divides the multiplier like this, and with two roundings it matters where the first one falls.
    extra = min(count.bit_length() - 1, LONGEST_SHIFT - shift)
    scaling = np.array([(multiplier << extra) // count, shift + extra])
    return rounded(reduce_sum(x.steps(), axes), scaling, grid, rounding, bounds)


def looked_up(x: Quantized, function: Callable[[Node], Node], grid: Grid, rounding: Rounding) -> Quantized:
    """Any function of one number, as a table of its 256 values."""
    least = int(lowest(x.grid.dtype))
    with pristine():
        every = Quantized(constant(np.arange(least, least + 256).astype(x.grid.dtype)), x.grid)
        table = quantized(function(every.real()), grid, rounding).node
    return Quantized(gather(table, [cast(x.node, int64) - least]), grid)


def softmax(x: Quantized, axis: int, grid: Grid, sharpness: float = 1.0) -> Quantized:
    """Each byte's distance below the largest finds its exponential in a table."""
    table = np.rint(np.exp(-np.arange(256) * sharpness * x.grid.scale) * 2.0**_ODDS_BITS).astype(int32)
    table = table[: np.count_nonzero(table) + 1]
    largest = restore_axes(reduce_max(x.node, [axis]), x.node, (axis,))
    below = minimum(cast(largest, int64) - cast(x.node, int64), len(table) - 1)
    odds = cast(gather(constant(table), [below]), int64)
    total = restore_axes(reduce_sum(odds, [axis]), odds, (axis,))
    # One division serves a row. No odds exceed their total, so the product stays within 62 bits.
    reciprocal = floor_divide(scalar(2**62, int64), total)
    shares = cast(bitwise_right_shift(odds * reciprocal, 62 - _ODDS_BITS), int32)
    return rounded(shares, fixed_point(2.0**-_ODDS_BITS / grid.scale), grid, Rounding.AWAY)
