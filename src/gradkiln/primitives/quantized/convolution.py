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

from gradkiln.core.basics import cast, reshape
from gradkiln.core.batching import loop_over_batch
from gradkiln.core.context import pristine
from gradkiln.core.dtypes import DType, float32, float64, highest, int8, int16, int32, int64, lowest
from gradkiln.core.node import Node, Type, apply, constant
from gradkiln.core.primitive import Primitive, Routine
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.movement import move_axis
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.quantized.packing import packed_filters, unpacked_filters
from gradkiln.primitives.quantized.rounding import LONGEST_SHIFT, Rounding, clamped, rescaled
from gradkiln.primitives.quantized.sliding import (
    BYTES,
    MOST_ELEMENTS,
    Slides,
    geometry,
    needed,
    padded_windows,
    slid_shape,
)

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


def weights_fit(x: Node, weights: Node, slides: Slides, groups: int) -> bool:
    return (
        weights.dtype == int8
        and weights.ndim > 1
        and 0 < math.prod(weights.shape) <= MOST_ELEMENTS
        and weights.shape[1:-1] == tuple(slide[0] for slide in slides)
        and weights.shape[-1] * groups == x.shape[-1]
        and weights.shape[0] % groups == 0
    )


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
    if not (weights_fit(x, weights, slides, groups) and bias.type == ((filters,), int32)):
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


def finished(sums: Node, scaling: Scaling, output: Output, dtype: DType) -> Node:
    rounding, zero, low, high = output
    return cast(clamped(rescaled(sums, _table(scaling), rounding) + zero, low, high), dtype) if rounding else sums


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
        return finished(cast(cast(sums, int64), int32) + constant(bias), scaling, output, dtype).value


def _offset(weights: Node, dtype: DType, zero: int) -> Node:
    """What the routine's sums have too much: it takes the input as unsigned, and leaves its zero point in."""
    return reduce_sum(cast(weights, int32), range(1, weights.ndim)) * (zero - int(lowest(dtype)))


def _decompose(x: Node, weights: Node, bias: Node, *, scaling: Scaling, **params: Any) -> Node:
    table, slides = constant(_table(scaling)), params["slides"]
    if slides and params["groups"] == x.shape[-1] == weights.shape[0]:
        return apply(_PACKED_DEPTHWISE, (x, move_axis(weights, 0, weights.ndim - 1), bias, table), params)
    params |= {"slides": needed(slides)}
    bias = bias - _offset(weights, x.dtype, params["zero"])
    return apply(_PACKED_CONVOLUTION, (x, packed_filters(weights, params["groups"]), bias, table), params)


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
    weights = unpacked_filters(
        packed, (len(bias), *[slide[0] for slide in params["slides"]], x.shape[-1] // groups), groups
    )
    with pristine():
        bias = bias + _offset(constant(weights), x.dtype, params["zero"]).value
    return _evaluate(x, weights, bias, scaling=tuple(table.flat), **params)


def _evaluate_depthwise(x: np.ndarray, weights: np.ndarray, bias: np.ndarray, table: np.ndarray, **params: Any) -> Any:
    return _evaluate(x, np.moveaxis(weights, -1, 0), bias, scaling=tuple(table.flat), **params)


def _is_narrow(packed: Node) -> bool:
    """Whether two neighbours times any unsigned bytes fit 16 bits, as with weights of 7 bits. x86 is then quicker."""
    if not isinstance(packed.value, np.ndarray):
        return False
    pairs = packed.value[::2].astype(int16) + packed.value[1::2]
    return bool(np.abs(pairs).max() <= highest(int16) // 255)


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
        integers += (zero, table.shape[1], *output)
        integers += () if is_depthwise else (groups, bias.shape[0] // groups, int(_is_narrow(weights)))
        results = windows * bias.shape[0]
        cycles = windows * math.prod(weights.shape) / (_DEPTHWISE_TERMS_PER_CYCLE if is_depthwise else _TERMS_PER_CYCLE)
        return Routine(name, images, integers, (math.prod(x.shape) // images, 0, 0, 0, results), cycles + results)

    return Primitive(name, _infer_packed, evaluate, routine=routine)


_PACKED_CONVOLUTION = _define_packed("packed_convolution", _evaluate_packed, is_depthwise=False)
_PACKED_DEPTHWISE = _define_packed("packed_depthwise", _evaluate_depthwise, is_depthwise=True)
