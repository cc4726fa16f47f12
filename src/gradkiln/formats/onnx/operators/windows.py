"""Convolution and pooling over any number of axes, with padding that may differ between the two ends."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import full, reshape
from gradkiln.core.dtypes import lowest
from gradkiln.core.node import Node, constant
from gradkiln.formats.onnx.operators.table import choice, operator
from gradkiln.formats.onnx.values import UnsupportedError
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.convolution import correlate, correlate_transposed, with_bias
from gradkiln.nn.functional.padding import padded
from gradkiln.nn.functional.pooling import completing
from gradkiln.primitives.arrays.movement import iota
from gradkiln.primitives.arrays.reductions import first_position, reduce_max, reduce_sum
from gradkiln.primitives.arrays.windows import Window, take_windows
from gradkiln.primitives.quantized.sliding import Slide
from gradkiln.tensors.tensor import Tensor, read, wrap

Sizes = Sequence[int] | None
Widths = list[tuple[Any, Any]]


def _windows(x: Node, sizes: Sequence[int], strides: Sizes, dilations: Sizes) -> list[Window]:
    """Windows along the last axes."""
    ones = [1] * len(sizes)
    rows = zip(sizes, strides or ones, dilations or ones, strict=True)
    return [Window(axis, *row) for axis, row in enumerate(rows, x.ndim - len(sizes))]


def _kernel(sizes: Sequence[int], stated: Sizes) -> Sequence[int]:
    if stated and tuple(stated) != sizes:
        raise ValueError(f"kernel_shape is {stated}, but the weight's is {sizes}; make them agree")
    return stated or sizes


def _halves(total: Any, auto_pad: str) -> tuple[Any, Any]:
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _widths(x: Node, windows: list[Window], pads: Sizes, auto_pad: str) -> Widths:
    if not choice("auto_pad", auto_pad, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")).startswith("SAME"):
        pads = pads or [0] * 2 * len(windows)
        return list(zip(pads[: len(windows)], pads[len(windows) :], strict=True))
    totals = [window.span - 1 - (x.shape[window.axis] - 1) % window.step for window in windows]
    return [_halves(max(total, 0), auto_pad) for total in totals]


def slides_of(
    x: Node,
    sizes: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> list[Slide]:
    """A convolution's or a pool's attributes as the routines for bytes take them."""
    if tuple(kernel_shape or sizes) != tuple(sizes) or x.ndim != len(sizes) + 2:
        raise ValueError(f"a window of {tuple(sizes)} does not fit kernel_shape={kernel_shape} and the shape {x.shape}")
    pooling = _Pooling(x, sizes, auto_pad, ceil_mode, dilations, pads, strides)
    return [Slide(*window[1:], *widths) for window, widths in zip(pooling.windows, pooling.widths)]


@operator("Conv")
def convolve(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Tensor:
    x = read(input)
    windows = _windows(x, _kernel(weight.shape[2:], kernel_shape), strides, dilations)
    y = correlate(padded("Conv", x, _widths(x, windows, pads, auto_pad)), read(weight), windows, group)
    return with_bias("Conv", y, bias, len(windows))


def transposed_slides(
    x: Node,
    kernel: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = None,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> list[Slide]:
    """The padding of each is what the result loses."""
    windows = _windows(x, _kernel(kernel, kernel_shape), strides, dilations)
    rank, slides = len(windows), [Slide(*window[1:]) for window in windows]
    extras = output_padding or [0] * rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] if output_shape else [x.shape[window.axis] * window.step for window in windows]
        surplus = [length + extra - size for length, extra, size in zip(transposed_lengths(x, slides), extras, wanted)]
        crops = [_halves(total, auto_pad) if total >= 0 else (0, total) for total in surplus]
    else:
        crops = _widths(x, windows, pads, auto_pad)
    return [
        slide._replace(before=before, after=after - extra)
        for slide, (before, after), extra in zip(slides, crops, extras, strict=True)
    ]


def transposed_lengths(x: Node, slides: Sequence[Slide]) -> list[Any]:
    return [(size - 1) * own.step + own.span - own.before - own.after for size, own in zip(x.shape[2:], slides)]


@operator("ConvTranspose")
def convolve_transposed(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int = 1, **layout: Any
) -> Tensor:
    x = read(input)
    slides = transposed_slides(x, weight.shape[2:], **layout)
    y = correlate_transposed(x, read(weight), [Window(axis, *own[:3]) for axis, own in enumerate(slides, 2)], group)
    y = padded("ConvTranspose", y, [(-slide.before, -slide.after) for slide in slides])
    return with_bias("ConvTranspose", y, bias, len(slides))


class _Pooling:
    """Where the windows of a pooling operator lie."""

    def __init__(
        self,
        x: Node,
        kernel_shape: Sequence[int],
        auto_pad: str = "NOTSET",
        ceil_mode: int = 0,
        dilations: Sizes = None,
        pads: Sizes = None,
        strides: Sizes = None,
    ) -> None:
        self.windows = _windows(x, kernel_shape, strides, dilations)
        self.axes = tuple(range(x.ndim, x.ndim + len(self.windows)))
        self.stated = _widths(x, self.windows, pads, auto_pad)
        self.widths = [
            (before, completing(x.shape[window.axis], window, before, after) if ceil_mode else after)
            for window, (before, after) in zip(self.windows, self.stated)
        ]

    def patches(self, x: Node, fill: Any) -> Node:
        return take_windows(padded("pooling", x, self.widths, value=fill), self.windows)

    def counts(self, x: Node, include_padding: bool) -> Node:
        """How many elements of each window count towards an average."""
        if self.widths == (self.stated if include_padding else [(0, 0)] * len(self.widths)):
            return constant(np.array(math.prod(window.size for window in self.windows), x.dtype))
        if include_padding and any(window.dilation > 1 for window in self.windows):
            raise UnsupportedError(
                "with ceil_mode, count_include_pad and dilations together, ONNX's reference and ONNX Runtime divide "
                "by different counts; pad the input explicitly instead"
            )
        ones = full((1, 1, *x.shape[2:]), 1, x.dtype)
        ones = padded("pooling", ones, self.stated, value=int(include_padding))
        rest = [(0, width[1] - stated[1]) for width, stated in zip(self.widths, self.stated)]
        return reduce_sum(take_windows(padded("pooling", ones, rest), self.windows), self.axes)


@operator("MaxPool")
def max_pool(input: Tensor, *, storage_order: int = 0, outputs: int, **layout: Any) -> Any:
    x = read(input)
    pooling = _Pooling(x, **layout)
    patches = pooling.patches(x, lowest(x.dtype))
    maxima = reduce_max(patches, pooling.axes, first=True)
    if outputs == 1:
        return wrap(maxima)
    spatial = x.shape[2:][::-1] if storage_order else x.shape[2:]
    numbers = wrap(reshape(iota(math.prod(x.shape)), (*x.shape[:2], *spatial)))
    numbers = gk.permute_dims(numbers, (0, 1, *range(x.ndim - 1, 1, -1))) if storage_order else numbers
    sources = wrap(pooling.patches(read(numbers), -1)).reshape(*maxima.shape, -1)
    winners = wrap(first_position(patches, maxima, pooling.axes))
    return wrap(maxima), gk.take_along_axis(sources, winners[..., None])[..., 0]


@operator("AveragePool")
def average_pool(input: Tensor, *, count_include_pad: int = 0, **layout: Any) -> Tensor:
    x = read(input)
    pooling = _Pooling(x, **layout)
    return wrap(reduce_sum(pooling.patches(x, 0), pooling.axes) / pooling.counts(x, bool(count_include_pad)))


@operator("LpPool")
def norm_pool(input: Tensor, *, p: int = 2, **layout: Any) -> Tensor:
    pooling = _Pooling(read(input), **layout)
    return wrap(reduce_sum(pooling.patches(read(gk.abs(input) ** p), 0), pooling.axes)) ** (1 / p)


def spatial_axes(x: Tensor) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


operator("GlobalAveragePool")(lambda x: gk.mean(x, spatial_axes(x), keepdims=True))
operator("GlobalMaxPool")(lambda x: gk.max(x, spatial_axes(x), keepdims=True))
operator("GlobalLpPool")(lambda x, *, p=2: gk.sum(gk.abs(x) ** p, spatial_axes(x), keepdims=True) ** (1 / p))


@operator("LRN")
def local_response(x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Tensor:
    widths = [((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2)
    neighbours = take_windows(padded("LRN", read(x * x), widths), [Window(1, size)])
    return x / (bias + alpha / size * gk.sum(wrap(neighbours), -1)) ** beta
