"""The convolution of floats with int8 weights, which with no windows is a product. The weights are never widened."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, reshape
from gradkiln.core.batching import loop_over_batch
from gradkiln.core.context import pristine
from gradkiln.core.dtypes import float32
from gradkiln.core.node import Node, Type, apply, constant
from gradkiln.core.primitive import FIRST_OPERAND, Primitive, Routine
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.movement import take_slice
from gradkiln.primitives.arrays.windows import overlap_add
from gradkiln.primitives.definition import define_linear
from gradkiln.primitives.quantized.convolution import grouped_sums, weights_fit
from gradkiln.primitives.quantized.packing import packed_filters, unpacked_filters
from gradkiln.primitives.quantized.sliding import (
    Slides,
    geometry,
    needed,
    padded_windows,
    slid_shape,
    widths_of,
    windows_of,
)

_TERMS_PER_CYCLE = 16


def _infer(x: Node, weights: Node, slides: Slides, groups: int) -> Type:
    leading = slid_shape("mixed_convolution", x, slides, [float32])
    if not weights_fit(x, weights, slides, groups):
        raise ValueError(
            f"mixed_convolution: the weights {weights} do not fit the input {x} in {groups} groups; pass int8 weights "
            "of shape (filters, *window, channels of a group)"
        )
    return (*leading, weights.shape[0]), float32


def widened(x: Node, weights: Node, slides: Slides, groups: int) -> Node:
    """The same from float weights."""
    return grouped_sums(padded_windows(x, slides, 0), cast(weights, x.dtype), groups)


def _evaluate(x: np.ndarray, weights: np.ndarray, slides: Slides, groups: int) -> np.ndarray:
    with pristine():
        return widened(constant(x), constant(weights), slides, groups).value


def _transpose(node: Node, cotangent: Node, position: int) -> Node:
    (x, weights), slides, groups = node.inputs, node.params["slides"], node.params["groups"]
    leading, each = cotangent.shape[:-1], weights.shape[0] // groups
    batch, offsets = range(len(leading)), range(-len(slides), 0)
    spread = contract(
        reshape(cotangent, (*leading, groups, each)),
        reshape(cast(weights, x.dtype), (groups, each, *weights.shape[1:])),
        [*batch, "g", "o"],
        ["g", "o", *offsets, "i"],
        [*batch, "g", "i", *offsets],
    )
    spread = reshape(spread, (*leading, x.shape[-1], *weights.shape[1:-1]))
    if not slides:
        return spread
    widths = widths_of(x.ndim, slides)
    padded = overlap_add(
        spread, windows_of(x.ndim, slides), tuple(size + sum(own) for size, own in zip(x.shape, widths))
    )
    return take_slice(padded, tuple((before, 1) for before, _ in widths), x.shape)


def _batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, **params: Any) -> Node:
    if batched[1]:
        return loop_over_batch(MIXED_CONVOLUTION, inputs, batched, size, params)
    return apply(MIXED_CONVOLUTION, tuple(inputs), params)


def _decompose(x: Node, weights: Node, slides: Slides, groups: int) -> Node:
    params = {"slides": needed(slides), "groups": groups, "filters": weights.shape[0]}
    return apply(_PACKED_MIXED, (x, packed_filters(weights, groups)), params)


MIXED_CONVOLUTION = define_linear(
    "mixed_convolution", _infer, _evaluate, _transpose, _batch, linear_in=(FIRST_OPERAND,), decompose=_decompose
)
"""Its weights are (filters, *window, channels of a group)."""


def _infer_packed(x: Node, packed: Node, slides: Slides, groups: int, filters: int) -> Type:
    return (*slid_shape("mixed_convolution", x, slides, [float32]), filters), float32


def _evaluate_packed(x: np.ndarray, packed: np.ndarray, slides: Slides, groups: int, filters: int) -> np.ndarray:
    shape = (filters, *[slide[0] for slide in slides], x.shape[-1] // groups)
    return _evaluate(x, unpacked_filters(packed, shape, groups), slides, groups)


def _routine(x: Node, packed: Node, slides: Slides, groups: int, filters: int) -> Routine:
    images, windows, integers = geometry(x, slides)
    integers += (groups, filters // groups, int(images * windows == 1))
    steps = (math.prod(x.shape) // images, 0, windows * filters)
    return Routine("packed_mixed", images, integers, steps, windows * packed.shape[0] / _TERMS_PER_CYCLE)


_PACKED_MIXED = Primitive("packed_mixed", _infer_packed, _evaluate_packed, routine=_routine)
