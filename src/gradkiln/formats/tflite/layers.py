"""Convolution, pooling and products. Images have their channels last."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tflite

from gradkiln.core.basics import reshape
from gradkiln.core.dtypes import int32
from gradkiln.core.node import Node, scalar
from gradkiln.formats.ports import UnsupportedError
from gradkiln.formats.tflite.file import require
from gradkiln.formats.tflite.table import Call, bounded, on_bytes, operator
from gradkiln.formats.transposed import by_phases, has_phases
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.convolution import correlate_transposed
from gradkiln.nn.functional.padding import padded
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.movement import iota, move_axis, pad, transpose
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_sum
from gradkiln.primitives.arrays.windows import Window, take_windows
from gradkiln.primitives.elementwise.arithmetic import maximum, minimum
from gradkiln.primitives.quantized.convolution import grouped_sums
from gradkiln.primitives.quantized.grids import Quantized, regridded, rounded
from gradkiln.primitives.quantized.layers import Filters, convolved, mixed
from gradkiln.primitives.quantized.pooling import integer_pool
from gradkiln.primitives.quantized.rounding import Rounding, fixed_point
from gradkiln.primitives.quantized.sliding import BYTES, Slide, padded_windows, widths_of, windows_of
from gradkiln.tensors.tensor import read, wrap


def _slides(call: Call, lengths: Sequence[Any], sizes: Sequence[int]) -> list[Slide]:
    """The option `more_padding` is what a PAD before this operator would have added."""
    slides, more = [], call.options.get("more_padding", [(0, 0)] * 2)
    for length, size, side, (before, after) in zip(lengths, sizes, "hw", more, strict=True):
        slide = Slide(size, call.options[f"stride_{side}"], call.options.get(f"dilation_{side}_factor", 1))
        require(min(slide[:3]) > 0, f"it has the window {slide[:3]}")
        is_same = call.options["padding"] == tflite.Padding.SAME
        total = max(slide.span - 1 - (length + before + after - 1) % slide.step, 0) if is_same else 0
        slides.append(slide._replace(before=before + total // 2, after=after + total - total // 2))
    return slides


def _with_bias(call: Call, y: Node, position: int = 2) -> Node:
    return bounded(y + reshape(call.real(position), y.shape[-1:]) if call.has(position) else y, call.bounds)


def filters_of(call: Call, position: int, order: tuple[int, ...]) -> Filters:
    slot = call.operand(position)[1]
    if slot.value is None:
        raise UnsupportedError("its weights are quantised but not constant")
    require(
        len(slot.scales) == 1 or (len(slot.scales) and slot.axis == order[0]),
        "its weights lack a scale for each filter",
    )
    return Filters(slot.value.transpose(order), slot.scales, slot.zeros)


def product(
    call: Call, x: Node, position: int, order: tuple[int, ...] = (0, 1), slides: Sequence[Slide] = (), groups: int = 1
) -> Node:
    """Of floats with the weights at `position`, which stay bytes if the file has them so."""
    slot = call.operand(position)[1]
    if slot.value is not None and slot.dtype in BYTES:
        return mixed(x, filters_of(call, position, order), slides, groups)
    weights = transpose(call.real(position), order)
    if groups == 1:
        return grouped_sums(padded_windows(x, slides, 0), weights, 1)
    # The groups are split before the padding, so that an export for little memory can skip that.
    x = reshape(x, (*x.shape[:-1], groups, weights.shape[-1]))
    x = pad(x, [*widths_of(4, slides), (0, 0)], scalar(0, x.dtype))
    weights = reshape(weights, (groups, weights.shape[0] // groups, *weights.shape[1:]))
    y = contract(take_windows(x, windows_of(4, slides)), weights, "nhwgiyx", "goyxi", "nhwgo")
    return reshape(y, (*y.shape[:-2], math.prod(y.shape[-2:])))


def _convolve(call: Call, order: tuple[int, ...]) -> Node:
    x, shape = call.real(), transpose(call.node(1), order).shape
    slides = _slides(call, x.shape[1:-1], shape[1:-1])
    return _with_bias(call, product(call, x, 1, order, slides, x.shape[-1] // shape[-1]))


operator("CONV_2D")(lambda call: _convolve(call, (0, 1, 2, 3)))
operator("DEPTHWISE_CONV_2D")(lambda call: _convolve(call, (3, 1, 2, 0)))


def _weights(call: Call, order: tuple[int, ...], bias_at: int = 2) -> tuple[Filters, np.ndarray | None]:
    bias = call.operand(bias_at)[1] if call.has(bias_at) else None
    if bias is not None and bias.value is None:
        raise UnsupportedError("its bias is quantised but not constant")
    require(bias is None or bias.dtype == int32, "its bias is not int32")
    return filters_of(call, 1, order), None if bias is None else np.ravel(bias.value)  # type: ignore[arg-type]


def _convolve_bytes(call: Call, order: tuple[int, ...]) -> Quantized:
    x, (filters, bias) = call.quantized(), _weights(call, order)
    shape = filters.levels.shape
    slides, groups = _slides(call, x.node.shape[1:-1], shape[1:-1]), x.node.shape[-1] // shape[-1]
    return convolved(x, filters, bias, slides, groups, call.grid, Rounding.TWICE, call.bounds)


on_bytes("CONV_2D")(lambda call: _convolve_bytes(call, (0, 1, 2, 3)))
on_bytes("DEPTHWISE_CONV_2D")(lambda call: _convolve_bytes(call, (3, 1, 2, 0)))


def _rows(call: Call, x: Node) -> Node:
    if call.options.get("weights_format"):
        raise UnsupportedError("shuffled weights are not supported")
    _, width = call.node(1).shape
    return x if call.options.get("keep_num_dims") else reshape(x, (math.prod(x.shape) // width, width))


@operator("FULLY_CONNECTED")
def _dense(call: Call) -> Node:
    return _with_bias(call, product(call, _rows(call, call.real()), 1))


@on_bytes("FULLY_CONNECTED")
def _dense_bytes(call: Call) -> Quantized:
    x = call.quantized()
    rows = x._replace(node=_rows(call, x.node))
    return convolved(rows, *_weights(call, (0, 1)), (), 1, call.grid, Rounding.AWAY, call.bounds)


def _matrices(call: Call, x: Node, y: Node) -> Node:
    left, right = (wrap(own).mT if call.options.get(f"adj_{side}") else wrap(own) for own, side in zip((x, y), "xy"))
    return read(gk.matmul(left, right))


operator("BATCH_MATMUL")(lambda call: _matrices(call, call.real(), call.real(1)))


@on_bytes("BATCH_MATMUL")
def _matrices_bytes(call: Call) -> Quantized:
    x, y = call.quantized(), call.quantized(1)
    scaling = fixed_point(x.grid.scale * y.grid.scale / call.grid.scale)
    return rounded(_matrices(call, x.steps(), y.steps()), scaling, call.grid, Rounding.TWICE)


@operator("TRANSPOSE_CONV", known=(0,))
def _convolve_transposed(call: Call) -> Node:
    x, weights, lengths = call.real(2), call.real(1), call.numbers(0)[1:-1]
    slides = _slides(call, lengths, weights.shape[1:-1])
    if call.outputs[0].grid and has_phases(x.shape[1:-1], slides):
        source, (filters, bias) = call.quantized(2), _weights(call, (0, 1, 2, 3), 3)

        def convolve(filters: Filters, windows: list[Slide]) -> Node:
            return convolved(source, filters, bias, windows, 1, call.grid, Rounding.TWICE, call.bounds).node

        return by_phases(convolve, filters, x.shape[1:-1], slides, lengths)
    windows = [Window(axis, *slide[:2]) for axis, slide in enumerate(slides, 2)]
    y = correlate_transposed(move_axis(x, 3, 1), move_axis(weights, 3, 0), windows, 1)
    widths = [
        (-slide.before, length + slide.before - size) for slide, length, size in zip(slides, lengths, y.shape[2:])
    ]
    return _with_bias(call, move_axis(padded("TRANSPOSE_CONV", y, widths), 1, 3), 3)


def _pool_slides(call: Call) -> list[Slide]:
    return _slides(call, call.node().shape[1:-1], [call.options["filter_height"], call.options["filter_width"]])


@operator("MAX_POOL_2D")
def _max_pool(call: Call) -> Node:
    return bounded(reduce_max(padded_windows(call.real(), _pool_slides(call), -np.inf), (4, 5)), call.bounds)


@operator("AVERAGE_POOL_2D")
def _average_pool(call: Call) -> Node:
    x, slides = call.real(), _pool_slides(call)
    y = reduce_sum(padded_windows(x, slides, 0), (4, 5))
    for axis, slide in enumerate(slides, 1):  # Padding does not count.
        starts = iota(y.shape[axis], x.dtype) * slide.step - slide.before
        taps = minimum(starts + slide.size, x.shape[axis]) - maximum(starts, 0)
        y = y / (reshape(taps, (y.shape[axis], *[1] * (3 - axis))) if slide.before or slide.after else slide.size)
    return bounded(y, call.bounds)


def _pool_bytes(call: Call, *, is_mean: bool) -> Quantized:
    pooled = Quantized(integer_pool(call.node(), _pool_slides(call), is_mean=is_mean), call.quantized().grid)
    return regridded(pooled, call.grid, Rounding.TWICE, call.bounds)


on_bytes("MAX_POOL_2D")(lambda call: _pool_bytes(call, is_mean=False))
on_bytes("AVERAGE_POOL_2D")(lambda call: _pool_bytes(call, is_mean=True))
