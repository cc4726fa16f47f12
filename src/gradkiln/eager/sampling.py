"""Layers that read a few neighbours for each result: resampling and max pooling."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradkiln.backends.executable import contiguous
from gradkiln.core.node import Node
from gradkiln.eager.layer import Compose, Gradients, Layer, kernels_for, record
from gradkiln.primitives.arrays.windows import Window, windowed_shape

_FEWEST_LINES = 8
"""With fewer lines to resample, making the kernel's tables takes longer than NumPy does."""


def resample(compose: Compose, x: Node, axis: int, neighbours: np.ndarray, weights: np.ndarray | None) -> Node:
    """`compose(x)`, whose element j along `axis` is the sum of those at `neighbours[j]` times `weights[j]`."""
    length, size = x.shape[axis], len(neighbours)
    if x.value is None or not size or not 0 < _FEWEST_LINES * length <= x.value.size:
        return compose(x)
    if (library := kernels_for(x, growth=size / length)) is None:
        return compose(x)
    weights = np.ones(neighbours.shape) if weights is None else weights
    rows, taps = np.nonzero(weights)  # What has no weight adds zero, even if it is NaN.
    columns, factors = neighbours[rows, taps].clip(0, length - 1), weights[rows, taps].astype(x.dtype)

    def multiply(array: np.ndarray, rows: np.ndarray, columns: np.ndarray, count: int) -> np.ndarray:
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        order, found = np.argsort(rows, kind="stable"), np.empty((*before, count, *after), array.dtype)
        matrix = factors[order], np.searchsorted(rows[order], np.arange(count + 1)), columns[order].astype(np.intp)
        library.run("resample", math.prod(before), (found, array, *matrix, array.shape[axis], count, math.prod(after)))
        return found

    def backward(cotangent: np.ndarray, needed: list[bool], values: np.ndarray) -> Gradients:
        return [multiply(contiguous(cotangent), columns, rows, length)]

    return record(Layer(compose, backward), (x,), multiply(contiguous(x.value), rows, columns, size))


def _places(counts: Sequence[int], steps: Sequence[int]) -> np.ndarray:
    """The flat position of each point of a grid."""
    return np.asarray(steps, np.intp) @ np.indices(counts, np.intp).reshape(len(counts), -1)


def max_pool(compose: Compose, x: Node, windows: Sequence[Window]) -> Node:
    """`compose(x)`, which is the first maximum of each window. The windows lie along the last axes."""
    first, (shape, dtype) = windows[0].axis, x.type
    if (library := kernels_for(x)) is None or (plane := math.prod(shape[first:])) > np.iinfo(np.int32).max:
        return compose(x)
    pooled = windowed_shape(shape, windows)[: x.ndim]
    if math.prod(pooled[first:]) < math.prod(window.size for window in windows):  # The kernel works across windows.
        return compose(x)
    strides = [math.prod(shape[window.axis + 1 :]) for window in windows]
    corners = _places(pooled[first:], [own.step * stride for own, stride in zip(windows, strides)])
    offsets = _places([own.size for own in windows], [own.dilation * stride for own, stride in zip(windows, strides)])
    winners = np.empty(pooled, np.int32)

    def run(kernel: str, given: np.ndarray, found: np.ndarray) -> np.ndarray:
        frame = found, contiguous(given), winners, corners, offsets, plane, len(corners), len(offsets)
        library.run(kernel, math.prod(shape[:first]), frame)
        return found

    def backward(cotangent: np.ndarray, needed: list[bool], values: np.ndarray) -> Gradients:
        return [run("max_pool_backward", cotangent, np.empty(shape, dtype))]

    return record(Layer(compose, backward), (x,), run("max_pool", x.value, np.empty(pooled, dtype)))
