"""Products of bytes with int32 results, which dynamic quantisation makes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradkiln.core.basics import reshape, zeros
from gradkiln.core.dtypes import int32
from gradkiln.core.node import Node
from gradkiln.formats.onnx.operators.elementwise import quantize_by_range
from gradkiln.formats.onnx.operators.recurrent import long_short_with
from gradkiln.formats.onnx.operators.table import operator
from gradkiln.formats.onnx.operators.windows import convolve, slides_of
from gradkiln.functions import namespace as gk
from gradkiln.primitives.arrays.movement import move_axis
from gradkiln.primitives.quantized.layers import Filters, integer_sums
from gradkiln.primitives.quantized.sliding import BYTES
from gradkiln.tensors.tensor import Tensor, read, wrap


def _filters(weights: Tensor, zero: Tensor | None, axis: int) -> Filters | None:
    """If they are known. The filters lie along `axis`, and the channels along the other of the first two."""
    levels, offsets = read(weights).value, np.zeros(1, int) if zero is None else read(zero).value
    if not (isinstance(levels, np.ndarray) and isinstance(offsets, np.ndarray) and levels.dtype in BYTES):
        return None
    if not levels.size or offsets.shape not in ((), (1,), (levels.shape[axis],)):
        return None
    return Filters(levels.transpose(axis, *range(2, levels.ndim), 1 - axis), np.ones(1), offsets.ravel())


def _one_zero(x: Tensor, zero: Tensor | None) -> Node | None:
    if x.dtype not in BYTES or (zero is not None and math.prod(zero.shape) != 1):
        return None
    return zeros((), x.dtype) if zero is None else reshape(read(zero), ())


def _steps(x: Tensor, zero: Tensor | None) -> Tensor:
    return gk.astype(x, int32) if zero is None else gk.astype(x, int32) - gk.astype(zero, int32)


@operator("MatMulInteger")
def product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    filters, zero = _filters(b, b_zero, 1) if b.ndim == 2 else None, _one_zero(a, a_zero)
    if filters is not None and zero is not None and 0 not in a.shape:
        return wrap(integer_sums(read(a), zero, filters))
    by_row = a_zero is not None and a_zero.ndim == 1 and a.ndim > 1
    return _steps(a, a_zero[:, None] if by_row else a_zero) @ _steps(b, b_zero)  # type: ignore[index]


@operator("ConvInteger")
def convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    group: int = 1,
    **layout: Any,
) -> Tensor:
    filters, zero = _filters(weight, weight_zero, 0), _one_zero(x, x_zero)
    if filters is None or zero is None or 0 in x.shape:
        by_filter = None if weight_zero is None else weight_zero.reshape(-1, *[1] * (weight.ndim - 1))
        x, weight = _steps(x, x_zero), _steps(weight, by_filter)
        return convolve(x, weight, group=group, **layout)
    slides, last = slides_of(read(x), weight.shape[2:], **layout), x.ndim - 1
    return wrap(move_axis(integer_sums(move_axis(read(x), 1, last), zero, filters, slides, group), last, 1))


@operator("com.microsoft.DynamicQuantizeLSTM", fixed="input_scale scale")
def long_short(
    x: Tensor,
    input_weight: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    memory: Tensor | None,
    peepholes: Tensor | None,
    input_scale: Tensor,
    input_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def times(weights: Tensor, scales: Tensor, offsets: Tensor) -> Any:
        levels, offset = read(weights), read(offsets)  # As nodes they keep their values inside the loop.

        def multiply(number: int, x: Tensor) -> Tensor:
            rounded, unit, level = quantize_by_range(x)
            sums = product(rounded, wrap(levels)[number], level, wrap(offset)[number])
            return gk.astype(sums, x.dtype) * (unit * scales[number])

        return multiply

    products = times(input_weight, input_scale, input_zero), times(weight, scale, zero)
    return long_short_with(products, weight.shape[1], x, bias, lengths, hidden, memory, peepholes, **settings)
