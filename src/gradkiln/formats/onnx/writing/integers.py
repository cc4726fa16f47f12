"""Layers with int8 weights, which stay bytes in the file."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, full, where
from gradkiln.core.dtypes import float32, int32, lowest, uint8
from gradkiln.core.node import Node, placeholder
from gradkiln.formats.onnx.writing.writer import Writer, rule
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_sum
from gradkiln.primitives.elementwise.arithmetic import absolute, floor_divide, maximum
from gradkiln.primitives.quantized.convolution import finished
from gradkiln.primitives.quantized.sliding import Slides, padded_windows


def _unsigned(x: Node) -> Node:
    """ONNX Runtime's products of uint8 with int8 may saturate."""
    return x if x.dtype == uint8 else cast(cast(x, int32) + 128, uint8)


def _stored(writer: Writer, weights: Node, order: list[int], *, unsigned: bool) -> str:
    if weights.value is None:
        return writer.transpose(writer.compose(_unsigned, weights) if unsigned else weights, order)
    return writer.name((weights.value.view(uint8) ^ 128 if unsigned else weights.value).transpose(order))


def _weights_order(slides: Slides, groups: int) -> list[int]:
    return [0, len(slides) + 1, *range(1, len(slides) + 1)] if slides else [1, 0] if groups == 1 else [0, 1]


def _convolve(writer: Writer, node: Node, kinds: tuple[str, str], x: str, weights: str, *zeros: Any) -> str:
    """`kinds` are the operators for a product and for a convolution, which has its channels first."""
    (source, filters, *_), slides, groups = node.inputs, node.params["slides"], node.params["groups"]
    if not slides and groups == 1:
        return writer.op(kinds[0], x, weights, *zeros)
    lead, extra = source.ndim - 1 - len(slides), () if slides else (1,)
    if not slides:
        weights, slides = writer.reshape(weights, filters.shape, (*filters.shape, 1)), [(1, 1, 1, 0, 0)]
    images, rank = math.prod(source.shape[:lead]), len(slides)
    x = writer.reshape(x, source.shape, (images, *extra, *source.shape[lead:]))
    sizes, steps, dilations, befores, afters = zip(*slides)
    layout = {"kernel_shape": sizes, "strides": steps, "dilations": dilations, "pads": befores + afters}
    y = writer.op(
        kinds[1], writer.transpose(x, [0, rank + 1, *range(1, rank + 1)]), weights, *zeros, group=groups, **layout
    )
    return writer.reshape(
        writer.transpose(y, [0, *range(2, rank + 2), 1]), (images, *extra, *node.shape[lead:]), node.shape
    )


@rule("integer_convolution")
def _on_bytes(writer: Writer, node: Node, x: Node, weights: Node, bias: Node, **params: Any) -> str:
    stored = _stored(writer, weights, _weights_order(params["slides"], params["groups"]), unsigned=True)
    zeros = np.uint8(params["zero"] - int(lowest(x.dtype))), np.uint8(128)
    sums = placeholder(node.shape, int32)
    kinds = "MatMulInteger", "ConvInteger"
    writer.names[sums] = _convolve(writer, node, kinds, writer.compose(_unsigned, x), stored, *zeros)
    return writer.compose(
        lambda sums, bias: finished(sums + bias, params["scaling"], params["output"], node.dtype), sums, bias
    )


@rule("mixed_convolution")
def _on_floats(writer: Writer, node: Node, x: Node, weights: Node, slides: Slides, groups: int) -> str:
    stored = _stored(writer, weights, _weights_order(slides, groups), unsigned=False)
    return _convolve(
        writer, node, ("MatMul", "Conv"), writer.name(x), writer.op("DequantizeLinear", stored, float32.type(1))
    )


@rule("integer_pool")
def _pool(writer: Writer, node: Node, x: Node, slides: Slides, is_mean: bool) -> str:
    offsets = range(x.ndim, x.ndim + len(slides))

    def pooled(x: Node) -> Node:
        if not is_mean:
            return cast(reduce_max(padded_windows(cast(x, int32), slides, lowest(x.dtype)), offsets), x.dtype)
        sums = reduce_sum(padded_windows(cast(x, int32), slides, 0), offsets)
        taps = maximum(reduce_sum(padded_windows(full((*x.shape[:-1], 1), 1, int32), slides, 0), offsets), 1)
        means = floor_divide(absolute(sums) + floor_divide(taps, 2), taps)
        return cast(where(sums < 0, -means, means), x.dtype)

    return writer.compose(pooled, x)
