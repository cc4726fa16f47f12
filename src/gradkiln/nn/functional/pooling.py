"""Pooling as a reduction of sliding windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import beside, cast, require_real, reshape, where
from gradkiln.core.dim import has_dims, plain
from gradkiln.core.dtypes import highest, int64, lowest
from gradkiln.core.node import Node, constant, scalar
from gradkiln.core.shapes import kept_shape
from gradkiln.eager import sampling
from gradkiln.functions.manipulation import resized
from gradkiln.functions.reductions import mean_over
from gradkiln.nn.arguments import along, float_input, per_axis, refuse, whole_number
from gradkiln.nn.functional.convolution import Sizes, check_fit, sliding, spatial_input
from gradkiln.nn.functional.padding import Widths, padded
from gradkiln.primitives.arrays.indexing import gather
from gradkiln.primitives.arrays.movement import iota, move_axis, size_value
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_min, reduce_sum, restore_axes
from gradkiln.primitives.arrays.windows import Window, take_windows
from gradkiln.primitives.elementwise.arithmetic import floor_divide, maximum, minimum
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.tensors.arguments import derived
from gradkiln.tensors.tensor import Tensor, wrap


def completing(length: Any, window: Window, before: int, after: int) -> int:
    """The padding after an axis that also completes a last window, if that starts inside the input."""
    if has_dims(length):  # Enough for any length, and too little for one window more.
        return max(after, min(after + window.step, window.span) - 1)
    extra = -(length + before + after - window.span) % window.step
    return after + extra if after + extra < window.span else after


def _positions(count: Any) -> Node:
    """0, 1, ... With a value where the count is known, so that what follows from it is worked out while tracing."""
    return iota(count) if has_dims(count) else constant(np.arange(count))


def _layout(
    function: str, x: Node, rank: int, size: Sizes, stride: Sizes | None, padding: Sizes, dilation: Sizes, ceil: bool
) -> tuple[list[Window], Widths]:
    """The windows, and padding that with `ceil` also completes a last window that starts inside the input."""
    windows = sliding(function, x, size, size if stride is None else stride, dilation, rank)
    widths = []
    for window, width in zip(windows, per_axis(function, "padding", padding, rank, 0)):
        if 2 * width > window.size:
            raise ValueError(f"{function}: got padding={padding}; it may be at most half of kernel_size={size}")
        widths.append((width, completing(x.shape[window.axis], window, width, width) if ceil else width))
    check_fit(function, x, windows, widths)
    return windows, widths


def _is_global(x: Node, rank: int, size: Any, padding: Sizes) -> bool:
    """Whether the one window is the whole input, whose size varies."""
    sizes = plain(tuple(size) if isinstance(size, tuple | list) else (size,) * rank)
    return has_dims(sizes) and sizes == x.shape[-rank:] and padding in (0, (0,) * rank)


def max_pool(
    rank: int,
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    return_indices: bool,
) -> Tensor:
    function = f"max_pool{rank}d"
    refuse(function, "gk.max_with_index gives positions along an axis", return_indices=return_indices)
    x = require_real(function, spatial_input(function, input, rank))
    if _is_global(x, rank, kernel_size, padding) and dilation in (1, (1,) * rank):
        axes = tuple(range(x.ndim - rank, x.ndim))
        return wrap(reshape(reduce_max(x, axes, first=True), kept_shape(x.shape, axes)))
    windows, widths = _layout(function, x, rank, kernel_size, stride, padding, dilation, ceil_mode)

    def compose(x: Node) -> Node:
        return reduce_max(take_windows(x, windows), range(x.ndim, x.ndim + rank), first=True)

    return wrap(sampling.max_pool(compose, padded(function, x, widths, value=lowest(x.dtype)), windows))


def max_positions(rank: int, x: Node, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> Node:
    """Where each window's first maximum is, counted through the pooled axes of `x`."""
    windows, widths = _layout("max_pool", x, rank, size, stride, padding, dilation, ceil)
    pooled = x.shape[-rank:]
    numbers = reshape(iota(math.prod(pooled)), (1,) * (x.ndim - rank) + pooled)
    values = take_windows(padded("max_pool", x, widths, value=lowest(x.dtype)), windows)
    positions = take_windows(padded("max_pool", numbers, widths, value=highest(int64)), windows)
    axes = tuple(range(x.ndim, values.ndim))
    is_largest = equal(values, restore_axes(reduce_max(values, axes), values, axes)) | ~equal(values, values)
    return reduce_min(where(is_largest, positions, highest(int64)), axes)


def average_pool(
    rank: int,
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None,
    padding: Sizes,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> Tensor:
    function = f"avg_pool{rank}d"
    x = spatial_input(function, wrap(float_input(function, input)), rank)
    if _is_global(x, rank, kernel_size, padding) and divisor_override is None:
        axes = tuple(range(x.ndim - rank, x.ndim))
        return wrap(reshape(mean_over(x, axes), kept_shape(x.shape, axes)))
    windows, widths = _layout(function, x, rank, kernel_size, stride, padding, 1, ceil_mode)
    patches = take_windows(padded(function, x, widths), windows)
    totals = reduce_sum(patches, range(x.ndim, patches.ndim))
    if divisor_override is not None:
        return wrap(totals / whole_number(function, "divisor_override", divisor_override))
    if all(before == after and (count_include_pad or not before) for before, after in widths):
        return wrap(totals / math.prod(window.size for window in windows))
    counts = scalar(1, int64)
    for window, (width, _) in zip(windows, widths):
        margin = width if count_include_pad else 0  # What completes a last window never counts.
        starts = _positions(totals.shape[window.axis]) * window.step - width
        ends = minimum(starts + window.size, size_value(x.shape[window.axis] + margin, int64))
        counts = reshape(counts, (*counts.shape, 1)) * (ends - maximum(starts, scalar(-margin, int64)))
    return wrap(totals / beside(cast(counts, x.dtype), x))


def _bins(x: Node, axis: int, count: int) -> tuple[Node, Node, Node]:
    """`count` bins that cover an axis, which differ in length and may overlap.

    Gives their elements, as (bins, the longest bin, *the other axes), a mask of those inside, and the lengths.
    """
    bins, length = reshape(_positions(count), (count, 1)), size_value(x.shape[axis], int64)
    divisor = scalar(count, int64)
    starts, ends = floor_divide(bins * length, divisor), -floor_divide(-(bins + 1) * length, divisor)
    lengths = reshape(ends - starts, (count,))
    longest = x.shape[axis] // count + 2 if lengths.value is None else int(lengths.value.max())
    positions = starts + _positions(longest)
    rows = gather(move_axis(x, axis, 0), [minimum(positions, length - 1)])
    return rows, reshape(positions < ends, positions.shape + (1,) * (x.ndim - 1)), lengths


def _divides(count: int, length: Any) -> bool:
    return not has_dims(length) and length % count == 0


def _adaptive_counts(function: str, x: Node, rank: int, output_size: int | Sequence[int | None]) -> dict[int, int]:
    """The number of bins along each axis that is pooled."""
    if 0 in x.shape[-rank:]:
        raise ValueError(f"{function}: got shape {x.shape}, which has nothing to pool; pass a longer input")
    kept = []
    if isinstance(output_size, tuple | list) and len(output_size) == rank:
        kept = [axis for axis, size in enumerate(output_size, x.ndim - rank) if size is None]
        output_size = [1 if size is None else size for size in output_size]
    sizes = enumerate(per_axis(function, "output_size", output_size, rank), x.ndim - rank)
    return {axis: count for axis, count in sizes if axis not in kept}


def adaptive_average_pool(rank: int, input: Any, output_size: int | Sequence[int | None]) -> Tensor:
    function = f"adaptive_avg_pool{rank}d"
    source = x = spatial_input(function, wrap(float_input(function, input)), rank)
    counts = _adaptive_counts(function, x, rank, output_size)
    whole = tuple(axis for axis, count in counts.items() if count == 1)
    x = reshape(mean_over(x, whole), kept_shape(x.shape, whole)) if whole else x
    for axis, count in counts.items():
        if not _divides(count, x.shape[axis]):
            rows, inside, lengths = _bins(x, axis, count)
            means = reduce_sum(where(inside, rows, 0), (1,)) / along(beside(cast(lengths, x.dtype), x), 0, x.ndim)
            x = move_axis(means, 0, axis)
        elif x.shape[axis] != count:
            x = mean_over(reshape(x, resized(x.shape, axis, count, x.shape[axis] // count)), (axis + 1,))
    return derived(source, x)


def adaptive_max_pool(rank: int, input: Any, output_size: int | Sequence[int | None], return_indices: bool) -> Tensor:
    function = f"adaptive_max_pool{rank}d"
    refuse(function, "gk.max_with_index gives positions along an axis", return_indices=return_indices)
    source = x = require_real(function, spatial_input(function, input, rank))
    # From the last axis backwards, so that of equal maxima the first in row-major order gets the gradient.
    for axis, count in reversed(_adaptive_counts(function, x, rank, output_size).items()):
        if count != 1 and not _divides(count, x.shape[axis]):
            rows, inside, _ = _bins(x, axis, count)
            x = move_axis(reduce_max(where(inside, rows, lowest(x.dtype)), (1,), first=True), 0, axis)
        elif x.shape[axis] != count:
            bins = reshape(x, resized(x.shape, axis, count, x.shape[axis] // count))
            x = reduce_max(bins, (axis + 1,), first=True)
    return derived(source, x)


def max_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """The maximum of each window of (batch, channels, length). Of equal maxima the first gets the gradient."""
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """The maximum of each window of (batch, channels, height, width). Of equal maxima the first gets the gradient."""
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """The maximum of each window of (batch, channels, depth, height, width). Of equal maxima the first counts."""
    return max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of (batch, channels, length)."""
    return average_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of (batch, channels, height, width)."""
    return average_pool(2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def avg_pool3d(
    input: Any,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of (batch, channels, depth, height, width)."""
    return average_pool(3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override)


def adaptive_avg_pool1d(input: Any, output_size: Sizes) -> Tensor:
    """Means over `output_size` bins that cover the last axis."""
    return adaptive_average_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: int | Sequence[int | None]) -> Tensor:
    """Means over `output_size` bins that cover the last two axes. None keeps an axis as it is."""
    return adaptive_average_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Any, output_size: int | Sequence[int | None]) -> Tensor:
    """Means over `output_size` bins that cover the last three axes. None keeps an axis as it is."""
    return adaptive_average_pool(3, input, output_size)


def adaptive_max_pool1d(input: Any, output_size: Sizes, return_indices: bool = False) -> Tensor:
    """Maxima over `output_size` bins that cover the last axis."""
    return adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Any, output_size: int | Sequence[int | None], return_indices: bool = False) -> Tensor:
    """Maxima over `output_size` bins that cover the last two axes. None keeps an axis as it is."""
    return adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Any, output_size: int | Sequence[int | None], return_indices: bool = False) -> Tensor:
    """Maxima over `output_size` bins that cover the last three axes. None keeps an axis as it is."""
    return adaptive_max_pool(3, input, output_size, return_indices)
