"""Sliding windows and their transpose. Convolution is a product with windows, and pooling a reduction of them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.dim import is_negative
from gradkiln.core.node import Node, Type, apply
from gradkiln.core.shapes import Shape
from gradkiln.primitives.definition import define_linear


class Window(NamedTuple):
    axis: int
    size: int
    step: int = 1
    dilation: int = 1

    @property
    def span(self) -> int:
        return (self.size - 1) * self.dilation + 1


def _plain(windows: Sequence[Sequence[int]]) -> tuple[tuple[int, ...], ...]:
    """Parameters hold plain tuples only, so that they can be stored and compared."""
    return tuple([tuple(window if type(window) is Window else Window(*window)) for window in windows])


def named(windows: Sequence[Sequence[int]]) -> list[Window]:
    return [Window(*window) for window in windows]


def overlap(windows: Sequence[Window]) -> bool:
    return any(window.span > window.step for window in windows)


def take_windows(x: Node, windows: Sequence[Window]) -> Node:
    """A view in which each window's axis counts positions, with one more axis per window at the end."""
    return apply(WINDOWS, (x,), {"windows": _plain(windows)})


def overlap_add(x: Node, windows: Sequence[Window], shape: Shape) -> Node:
    """Add every element of `x` into the place of `shape` from which `take_windows` would have read it."""
    return apply(OVERLAP_ADD, (x,), {"windows": _plain(windows), "shape": shape})


def windowed_shape(shape: Shape, windows: Sequence[Window]) -> Shape:
    counts = list(shape)
    if len({window.axis for window in windows} & set(range(len(shape)))) != len(windows):
        raise ValueError(f"windows: {list(windows)} must each lie along a different axis of shape {shape}")
    for window in windows:
        if min(window[1:]) < 1 or is_negative(shape[window.axis] - window.span):
            raise ValueError(
                f"windows: size {window.size} with step {window.step} and dilation {window.dilation} does not fit "
                f"axis {window.axis} of shape {shape}; use a smaller window or more padding"
            )
        counts[window.axis] = (shape[window.axis] - window.span) // window.step + 1
    return (*counts, *[window.size for window in windows])


def windowed_strides(strides: Sequence[int], windows: Sequence[Window]) -> tuple[int, ...]:
    steps = {window.axis: window.step for window in windows}
    positions = [stride * steps.get(axis, 1) for axis, stride in enumerate(strides)]
    return (*positions, *[strides[window.axis] * window.dilation for window in windows])


def _view(x: np.ndarray, windows: Sequence[Window], writeable: bool) -> np.ndarray:
    shape, strides = windowed_shape(x.shape, windows), windowed_strides(x.strides, windows)
    if type(x) is np.ndarray and x.flags.c_contiguous and x.size:  # At a fifth of the cost.
        view = np.ndarray(shape, x.dtype, x, 0, strides)
        view.flags.writeable = writeable
        return view
    return np.lib.stride_tricks.as_strided(x, shape, strides, writeable=writeable)


def _evaluate_windows(x: np.ndarray, windows: Any) -> np.ndarray:
    """NumPy is quick only along long contiguous runs, so the axis with the longest is moved innermost first."""
    windows = named(windows)
    runs = [
        1 if any(window.axis == axis and window.step > 1 for window in windows) else size
        for axis, size in enumerate(x.shape)
    ]
    longest = max(range(x.ndim), key=runs.__getitem__)
    if x.size and x.strides[longest] != x.itemsize:
        x = np.moveaxis(np.ascontiguousarray(np.moveaxis(x, longest, -1)), -1, longest)
    return _view(x, windows, writeable=False)


def _infer_overlap_add(x: Node, windows: Any, shape: Shape) -> Type:
    if windowed_shape(shape, named(windows)) != x.shape:
        raise ValueError(f"overlap_add: shape {x.shape} is not that of windows {windows} over shape {shape}")
    return shape, x.dtype


def _evaluate_overlap_add(x: np.ndarray, windows: Any, shape: Shape) -> np.ndarray:
    # Following the operand's memory order keeps the additions below contiguous.
    corner: Any = (..., *[0] * len(windows))
    total = np.zeros_like(x[corner], shape=shape)
    target = _view(total, named(windows), writeable=True)
    if not overlap(named(windows)):
        target[...] = x
        return total
    for offset in itertools.product(*[range(window.size) for window in named(windows)]):
        index: Any = (..., *offset)
        target[index] += x[index]
    return total


def _behind_batch(windows: Any) -> list[Window]:
    return [window._replace(axis=window.axis + 1) for window in named(windows)]


WINDOWS = define_linear(
    "windows",
    lambda x, windows: (windowed_shape(x.shape, named(windows)), x.dtype),
    _evaluate_windows,
    lambda node, cotangent, position: overlap_add(cotangent, node.params["windows"], node.inputs[0].shape),
    lambda inputs, batched, size, windows: take_windows(inputs[0], _behind_batch(windows)),
)
OVERLAP_ADD = define_linear(
    "overlap_add",
    _infer_overlap_add,
    _evaluate_overlap_add,
    lambda node, cotangent, position: take_windows(cotangent, node.params["windows"]),
    lambda inputs, batched, size, windows, shape: overlap_add(inputs[0], _behind_batch(windows), (size, *shape)),
)
