"""The convolution of bytes with int8 weights, which with no windows is a product.

It pads, sums in int32 and rounds to bytes in one step, so nothing is stored but its input and its result. Graphs hold
`integer_convolution`, whose weights are (filters, *window, channels of a group). The compiler gets one of two
primitives with the weights as their routines read them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, reshape, zeros
from gradkiln.core.batching import loop_over_batch
from gradkiln.core.context import pristine
from gradkiln.core.dtypes import DType, float32, float64, highest, int8, int32, int64, lowest
from gradkiln.core.node import Node, Type, apply, constant, scalar
from gradkiln.core.primitive import Primitive, Routine
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.movement import concatenate, move_axis, pad, slice_axis, transpose
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.quantized.rounding import LONGEST_SHIFT, Rounding, clamped, rescaled
from gradkiln.primitives.quantized.sliding import BYTES, MOST_ELEMENTS, Slides, geometry, padded_windows, slid_shape

_BLOCK, _QUAD = 16, 4
"""Filters in a block of packed weights, and terms of one filter that lie together: see integer_tile.h."""
_EXACT_IN_FLOAT32 = 2**24 // (255 * 128)
"""So many products of bytes add up without rounding."""
_TERMS_PER_CYCLE, _DEPTHWISE_TERMS_PER_CYCLE = 64, 8

Scaling = tuple[int, ...]
"""The multipliers and then the shifts of a `fixed_point`: one of each for all filters, or for each filter."""
Output = tuple[int, int, int, int]
"""The rounding, and the result's zero point, lowest and highest value."""


def grouped_sums(windows: Node, weights: Node, groups: int) -> Node:
    """What `padded_windows` gave, times weights of the same type."""
    rank = weights.ndim - 2
    batch, offsets = range(windows.ndim - rank - 1), range(-rank, 0)
    leading, filters = windows.shape[: len(batch)], weights.shape[0]
    if groups == 1:
        return contract(windows, weights, [*batch, "i", *offsets], ["o", *offsets, "i"], [*batch, "o"])
    windows = reshape(windows, (*leading, groups, weights.shape[-1], *weights.shape[1:-1]))
    weights = reshape(weights, (groups, filters // groups, *weights.shape[1:]))
    sums = contract(windows, weights, [*batch, "g", "i", *offsets], ["g", "o", *offsets, "i"], [*batch, "g", "o"])
    return reshape(sums, (*leading, filters))


def _infer(
    x: Node,
    weights: Node,
    bias: Node,
    *,
    slides: Slides,
    groups: int,
    zero: int,
    scaling: Scaling,
    output: Output,
    dtype: DType,
) -> Type:
    leading = slid_shape("integer_convolution", x, slides)
    filters, (rounding, *levels) = weights.shape[0] if weights.ndim else 0, output
    table = np.array(scaling, int32)
    if not (
        weights.dtype == int8
        and 0 < math.prod(weights.shape) <= MOST_ELEMENTS
        and weights.shape[1:-1] == tuple(slide[0] for slide in slides)
        and weights.ndim > 1
        and weights.shape[-1] * groups == x.shape[-1]
        and filters % groups == 0
        and bias.type == ((filters,), int32)
    ):
        raise ValueError(
            f"integer_convolution: the weights {weights} and the bias {bias} do not fit the input {x} in {groups} "
            "groups; pass int8 weights of shape (filters, *window, channels of a group), and an int32 for each filter"
        )
    if not (
        lowest(x.dtype) <= zero <= highest(x.dtype)
        and 0 <= rounding < len(Rounding)
        and dtype in (BYTES if rounding else (int32,))
        and all(lowest(dtype) <= level <= highest(dtype) for level in levels)
        and len(table) in (2, 2 * filters)
        and table[: len(table) // 2].min() > lowest(int32)
        and 1 <= table[len(table) // 2 :].min() <= table[len(table) // 2 :].max() <= LONGEST_SHIFT
    ):
        raise ValueError(f"integer_convolution: the zero points and scales do not fit {x.dtype} and {dtype}")
    return (*leading, filters), dtype


def _table(scaling: Scaling) -> np.ndarray:
    return np.array(scaling, int32).reshape(2, -1)


def _evaluate(
    x: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    *,
    slides: Slides,
    groups: int,
    zero: int,
    scaling: Scaling,
    output: Output,
    dtype: DType,
) -> np.ndarray:
    """NumPy's integer products are slow, and floats hold these sums exactly."""
    exact = float32 if weights[0].size <= _EXACT_IN_FLOAT32 else float64
    with pristine():
        windows = padded_windows(constant(x.astype(exact) - zero), slides, 0)
        sums = grouped_sums(windows, constant(weights.astype(exact)), groups)
        sums = cast(cast(sums, int64), int32) + constant(bias)
        rounding, shift, low, high = output
        return cast(
            clamped(rescaled(sums, _table(scaling), rounding) + shift, low, high) if rounding else sums, dtype
        ).value


def _packed(weights: Node, groups: int) -> Node:
    filters, terms = weights.shape[0] // groups, math.prod(weights.shape[1:])
    quads, whole = -(-terms // _QUAD), filters - filters % _BLOCK
    rows = pad(reshape(weights, (groups, filters, terms)), [(0, 0), (0, 0), (0, -terms % _QUAD)], scalar(0, int8))
    parts = []
    for start, count, width in [(0, whole, _BLOCK), (whole, filters - whole, filters - whole)]:
        if count:
            blocks = reshape(slice_axis(rows, 1, start, count), (groups, count // width, width, quads, _QUAD))
            parts.append(reshape(transpose(blocks, (0, 1, 3, 2, 4)), (groups, count * quads * _QUAD)))
    flat = reshape(concatenate(parts, 1), (groups * filters * quads * _QUAD,))
    return concatenate([flat, zeros((-filters % _BLOCK * _QUAD,), int8)], 0)


def _unpacked(packed: np.ndarray, shape: Sequence[int], groups: int) -> np.ndarray:
    filters, terms = shape[0] // groups, math.prod(shape[1:])
    quads = -(-terms // _QUAD)
    flat = packed[: shape[0] * quads * _QUAD].reshape(groups, -1)
    blocks = np.split(flat, range(_BLOCK * quads * _QUAD, flat.shape[1], _BLOCK * quads * _QUAD), 1)
    rows = np.concatenate([block.reshape(groups, quads, -1, _QUAD).swapaxes(1, 2) for block in blocks], 1)
    return rows.reshape(groups * filters, -1)[:, :terms].reshape(shape)


def _offset(weights: Node, dtype: DType, zero: int) -> Node:
    """What the routine's sums have too much: it takes the input as unsigned, and leaves its zero point in."""
    return reduce_sum(cast(weights, int32), range(1, weights.ndim)) * (zero - int(lowest(dtype)))


def _decompose(x: Node, weights: Node, bias: Node, *, scaling: Scaling, **params: Any) -> Node:
    table, slides = constant(_table(scaling)), params["slides"]
    if slides and params["groups"] == x.shape[-1] == weights.shape[0]:
        return apply(_PACKED_DEPTHWISE, (x, move_axis(weights, 0, weights.ndim - 1), bias, table), params)
    if all(slide[:2] == (1, 1) and not any(slide[3:]) for slide in slides):  # Threads can then share one image.
        params |= {"slides": ()}
    bias = bias - _offset(weights, x.dtype, params["zero"])
    return apply(_PACKED_CONVOLUTION, (x, _packed(weights, params["groups"]), bias, table), params)


def _batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, **params: Any) -> Node:
    if any(batched[1:]):
        return loop_over_batch(INTEGER_CONVOLUTION, inputs, batched, size, params)
    return apply(INTEGER_CONVOLUTION, tuple(inputs), params)


INTEGER_CONVOLUTION = Primitive("integer_convolution", _infer, _evaluate, batch=_batch, decompose=_decompose)
"""Its `zero` is the zero point of the input, and so what that is padded with."""


def _infer_packed(x: Node, weights: Node, bias: Node, table: Node, *, slides: Slides, dtype: DType, **_: Any) -> Type:
    return (*slid_shape("integer_convolution", x, slides), *bias.shape), dtype


def _evaluate_packed(x: np.ndarray, packed: np.ndarray, bias: np.ndarray, table: np.ndarray, **params: Any) -> Any:
    groups = params["groups"]
    weights = _unpacked(packed, (len(bias), *[slide[0] for slide in params["slides"]], x.shape[-1] // groups), groups)
    with pristine():
        bias = bias + _offset(constant(weights), x.dtype, params["zero"]).value
    return _evaluate(x, weights, bias, scaling=tuple(table.flat), **params)


def _evaluate_depthwise(x: np.ndarray, weights: np.ndarray, bias: np.ndarray, table: np.ndarray, **params: Any) -> Any:
    return _evaluate(x, np.moveaxis(weights, -1, 0), bias, scaling=tuple(table.flat), **params)


def _define_packed(name: str, evaluate: Any, *, is_depthwise: bool) -> Primitive:
    def routine(
        x: Node,
        weights: Node,
        bias: Node,
        table: Node,
        *,
        slides: Slides,
        groups: int,
        zero: int,
        output: Output,
        dtype: DType,
    ) -> Routine:
        images, windows, integers = geometry(x, slides)
        integers += (zero, table.shape[1], *output, *(() if is_depthwise else (groups, bias.shape[0] // groups)))
        results = windows * bias.shape[0]
        cycles = windows * math.prod(weights.shape) / (_DEPTHWISE_TERMS_PER_CYCLE if is_depthwise else _TERMS_PER_CYCLE)
        return Routine(name, images, integers, (math.prod(x.shape) // images, 0, 0, 0, results), cycles + results)

    return Primitive(name, _infer_packed, evaluate, routine=routine)


_PACKED_CONVOLUTION = _define_packed("packed_convolution", _evaluate_packed, is_depthwise=False)
_PACKED_DEPTHWISE = _define_packed("packed_depthwise", _evaluate_depthwise, is_depthwise=True)
