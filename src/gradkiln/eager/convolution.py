"""Convolution over one or two axes, with no copy of its windows.

The kernels work on a *grid*: the rows of all images, one after another, each followed by enough zeros to stand for its
padding. There each tap of the filter is one fixed shift, so vectors run straight across rows and images. The results
at the zeros are dropped. With a stride, each *phase* of the input, such as its odd columns, has a grid of its own. A
thread copies a *band* of the grid's rows at a time, which then stays in its cache.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradkiln.backends.executable import contiguous
from gradkiln.core.memory import ALIGNMENT
from gradkiln.core.node import Node
from gradkiln.core.shapes import Shape
from gradkiln.eager.layer import Compose, Gradients, Layer, add_parts, kernels_for, record
from gradkiln.eager.library import Library
from gradkiln.primitives.arrays.windows import Window

_BAND_POINTS = 1152
"""About so many points of the grid make a band. It decides the order of additions in a weight's gradient."""
_FEWEST_ITEMS = 8
"""With fewer bands than this, threads share out the output channels as well."""
_TILE_CHANNELS, _TILE_POINTS, _LINE = 8, 48, 16
"""The largest tile of convolution.h, and the elements in a line of the cache."""
_MOST_WASTE, _FEWEST_RESULTS, _MOST_PHASES, _LONGEST_ROW = 2.5, 4, 4, 4 * _BAND_POINTS
"""Limits on the grid's points for each result, an image's results, the phases and a row. Past them NumPy wins."""
_COPYING_CHANNELS = 20
"""NumPy's copies of the windows take as long as the products for so many output channels."""
_MOST_POINTWISE_CHANNELS = 64
"""A filter of one tap needs no copies. Up to here BLAS gains little, and its threads would compete with ours."""


class Axis(NamedTuple):
    """Result i reads the inputs at i * stride + shift for each shift, and is stored at start + i * step."""

    length: int  # Of the input. Beyond its ends are zeros.
    size: int  # Of the results.
    shifts: tuple[int, ...]
    stride: int = 1
    start: int = 0
    step: int = 1

    @property
    def pitch(self) -> int:
        """The grid's points along this axis. The zeros before one row also serve as those after the last."""
        padding = -min(self.shifts)
        read = self.size + (max(self.shifts) + padding) // self.stride
        filled = math.ceil((padding + self.length) / self.stride)
        return max(self.size, min(read, max(filled, read - max(padding, 0) // self.stride)))

    def taps(self) -> list[tuple[int, int]]:
        """For each shift, the input at which its phase starts and how far along that phase it reads."""
        lowest = min(self.shifts)
        return [(lowest + (shift - lowest) % self.stride, (shift - lowest) // self.stride) for shift in self.shifts]

    def transposed(self) -> list[tuple[list[int], Axis]]:
        """Each phase of the input's gradient is a convolution of the cotangent with some taps: those, and its axis."""
        phases = []
        for start in range(min(self.stride, self.length)):
            taps = [tap for tap, shift in enumerate(self.shifts) if (start - shift) % self.stride == 0]
            shifts = tuple((start - self.shifts[tap]) // self.stride for tap in taps)
            count = len(range(start, self.length, self.stride))
            phases += [(taps, Axis(self.size, count, shifts, 1, start, self.stride))] if taps else []
        return phases


class _Plan(NamedTuple):
    bands: int
    shares: int
    scratch: int
    fields: tuple[np.ndarray | int, ...]  # Those of the kernels' struct, from `phases` on.


@functools.lru_cache(maxsize=256)
def _plan(inputs: Shape, outputs: Shape, down: Axis, across: Axis) -> _Plan:
    (images, channels, *_), rows, pitch = inputs, down.pitch, across.pitch
    taps = list(itertools.product(down.taps(), across.taps()))
    phases = sorted({(top, left) for (top, _), (left, _) in taps})
    reach = max(row * pitch + column for (_, row), (_, column) in taps)
    band = math.ceil(images * rows / math.ceil(images * rows * pitch / _BAND_POINTS))
    bands, halo = math.ceil(images * rows / band), math.ceil(reach / pitch)
    # A last tile may reach past the band. An odd number of lines keeps the planes in different sets of the cache.
    plane = (math.ceil(((band + halo) * pitch + _TILE_POINTS) / _LINE) | 1) * _LINE
    within = [phases.index((top, left)) * plane + row * pitch + column for (top, row), (left, column) in taps]
    offsets = (np.arange(channels, dtype=np.intp)[:, None] * len(phases) * plane + np.array(within, np.intp)).ravel()
    share = math.ceil(outputs[1] / math.ceil(_FEWEST_ITEMS / bands) / _TILE_CHANNELS) * _TILE_CHANNELS
    shares, scratch = math.ceil(outputs[1] / share), (channels * len(phases) + _TILE_CHANNELS) * plane
    places = np.array([(*phase, down.stride, across.stride) for phase in phases], np.intp)
    output_place = np.array([down.start, across.start, down.step, across.step], np.intp)
    sizes = rows, pitch, band, halo, plane, len(phases), len(offsets), shares, share, scratch
    return _Plan(bands, shares, scratch, (places, output_place, offsets, *inputs, *outputs[1:], *sizes))


def _run(
    library: Library,
    kernel: str,
    plan: _Plan,
    arrays: Sequence[np.ndarray],
    terms: np.ndarray | None = None,
    step: int = 0,
) -> None:
    """`arrays` are inputs, outputs and weights. A channel's weights are at `terms`, `step` after the last's."""
    items = plan.bands * plan.shares
    threads = min(library.threads(), items)
    memory = np.empty(threads * plan.scratch * arrays[0].itemsize + ALIGNMENT, np.uint8)
    scratch = memory[-memory.ctypes.data % ALIGNMENT :]
    library.run(kernel, items, (*map(contiguous, arrays), terms, step, scratch, *plan.fields), threads)


def _input_gradient(
    library: Library, cotangent: np.ndarray, weight: np.ndarray, shape: Shape, axes: list[Axis]
) -> np.ndarray:
    phases = list(itertools.product(*[axis.transposed() for axis in axes]))
    is_covered = len(phases) == math.prod(axis.stride for axis in axes)
    gradient = (np.empty if is_covered else np.zeros)(shape, cotangent.dtype)
    height, width = (len(axis.shifts) for axis in axes)
    filters = np.arange(0, weight.size, weight[0].size, dtype=np.intp)
    for (rows, down), (columns, across) in phases:
        terms = np.add.outer(filters, np.array([row * width + column for row in rows for column in columns], np.intp))
        plan = _plan(cotangent.shape, shape, down, across)
        _run(library, "convolve", plan, (cotangent, gradient, weight), terms, height * width)
    return gradient


def _suits(down: Axis, across: Axis, channels: int) -> bool:
    """Whether the kernels are quicker than BLAS, which wastes nothing on zeros but needs a copy of any windows."""
    results, taps = down.size * across.size, len(down.shifts) * len(across.shifts)
    is_dense = down.pitch * across.pitch <= results * min(_MOST_WASTE, 1 + _COPYING_CHANNELS / channels)
    fits = results >= _FEWEST_RESULTS and down.stride * across.stride <= _MOST_PHASES and across.pitch <= _LONGEST_ROW
    return (taps > 1 or channels <= _MOST_POINTWISE_CHANNELS) and is_dense and fits


def convolve(
    compose: Compose, x: Node, weight: Node, windows: Sequence[Window], widths: Sequence[tuple[int, int]]
) -> Node:
    """`compose(x, weight)`, which is the convolution of one group along these windows, with so many zeros around."""
    if len(windows) > 2 or x.value is None or weight.value is None or not x.value.size:
        return compose(x, weight)
    channels = weight.shape[0]
    if (library := kernels_for(x, weight, growth=channels / weight.shape[1])) is None:
        return compose(x, weight)
    axes = [Axis(1, 1, (0,))] * (2 - len(windows))
    for window, (before, after) in zip(windows, widths):
        length, shifts = x.shape[window.axis], tuple(range(-before, window.span - before, window.dilation))
        axes.append(Axis(length, (before + length + after - window.span) // window.step + 1, shifts, window.step))
    down, across = axes
    if not _suits(down, across, channels):
        return compose(x, weight)
    batch = x.shape[: -len(windows) - 1]
    inputs = math.prod(batch), weight.shape[1], down.length, across.length
    outputs = math.prod(batch), channels, down.size, across.size
    plan = _plan(inputs, outputs, down, across)

    def backward(cotangent: np.ndarray, needed: list[bool], values: np.ndarray, taps: np.ndarray) -> Gradients | None:
        # Both gradients multiply by the grid's zeros, which would spread an infinity or a NaN further than it reaches.
        gradients: list[np.ndarray | None] = [None, None]
        cotangent = contiguous(cotangent)
        if needed[1]:
            parts = np.zeros((plan.bands, *taps.shape), taps.dtype)
            _run(library, "convolve_for_weights", plan, (values, cotangent, parts))
            gradients[1] = total = add_parts(parts)
            if not np.isfinite(total).all():
                return None
        if needed[0]:
            if not np.isfinite(taps).all():
                return None
            gradients[0] = _input_gradient(library, cotangent.reshape(outputs), taps, inputs, axes).reshape(
                values.shape
            )
        return gradients

    value, terms = np.empty((*batch, channels, *outputs[-len(windows) :]), x.dtype), math.prod(weight.shape[1:])
    _run(library, "convolve", plan, (x.value, value, weight.value), np.arange(terms, dtype=np.intp), terms)
    return record(Layer(compose, backward), (x, weight), value)
