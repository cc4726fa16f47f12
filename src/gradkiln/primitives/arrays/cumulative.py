"""Running sums and products along the last axis, and the linear recurrence that differentiates the products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, full
from gradkiln.core.dtypes import float32, is_differentiable, part_of, uint64
from gradkiln.core.node import Node, apply
from gradkiln.core.primitive import FIRST_OPERAND, SECOND_OPERAND, Primitive, Routine
from gradkiln.primitives.arrays.movement import concatenate, flip, slice_axis
from gradkiln.primitives.definition import batch_all, linear_jvp

_BLOCK = 1024


def _define(
    name: str, evaluate: Callable[..., np.ndarray], vjp: Callable[..., Node], jvp: Any, *linear_in: slice
) -> Primitive:
    return Primitive(
        name,
        lambda x, *others: x.type,
        evaluate,
        vjp=vjp,
        jvp=jvp,
        linear_in=linear_in,
        batch=batch_all(name),
        routine=lambda x, *others: Routine(name, math.prod(x.shape[:-1]), x.shape[-1:]),
    )


def _accumulate(primitive: Primitive, x: Node) -> Node:
    if 0 in x.shape:
        return x
    # Integers wrap, which C only promises for wide unsigned ones.
    return cast(apply(primitive, (x if is_differentiable(x.dtype) else cast(x, uint64),)), x.dtype)


def running_sum(x: Node) -> Node:
    return _accumulate(CUMULATIVE_SUM, x)


def running_product(x: Node) -> Node:
    return _accumulate(CUMULATIVE_PRODUCT, x)


def _reversed(x: Node) -> Node:
    return flip(x, [x.ndim - 1])


def _delayed(x: Node, first: float) -> Node:
    """Each row moved one place on, with `first` in front."""
    last = x.ndim - 1
    return concatenate([full((*x.shape[:-1], 1), first, x.dtype), slice_axis(x, last, 0, x.shape[-1] - 1)], last)


def _evaluate_sum(x: np.ndarray) -> np.ndarray:
    length = x.shape[-1]
    if part_of(x.dtype) == float32:
        return np.cumsum(x, -1, np.result_type(x, np.float64)).astype(x.dtype)
    if not is_differentiable(x.dtype) or length <= _BLOCK:
        return np.cumsum(x, -1, x.dtype)
    # Rounding errors then grow with the size of a block, not with the length.
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -length % _BLOCK)])
    blocks = np.cumsum(padded.reshape(*x.shape[:-1], padded.shape[-1] // _BLOCK, _BLOCK), -1)
    blocks[..., 1:, :] += _evaluate_sum(blocks[..., :-1, -1])[..., None]
    return blocks.reshape(padded.shape)[..., :length]


CUMULATIVE_SUM = _define(
    "cumulative_sum",
    _evaluate_sum,
    lambda node, cotangent, position: _reversed(running_sum(_reversed(cotangent))),
    linear_jvp,
    FIRST_OPERAND,
)


def products_of_others(x: Node) -> Node:
    """For each element, the product of the rest of its row."""
    return _delayed(running_product(x), 1) * _reversed(_delayed(running_product(_reversed(x)), 1))


def _recurrence(factors: Node, terms: Node) -> Node:
    """y[0] = terms[0], and y[i] = factors[i] * y[i - 1] + terms[i]. It never divides, so zeros are harmless."""
    return apply(RECURRENCE, (factors, terms))


def _recurrence_transposed(factors: Node, cotangent: Node) -> Node:
    return _reversed(_recurrence(_delayed(_reversed(factors), 0), _reversed(cotangent)))


def _evaluate_recurrence(factors: np.ndarray, terms: np.ndarray) -> np.ndarray:
    factors, result = factors.T, terms.T.copy()
    for position in range(1, len(result)):
        result[position] += factors[position] * result[position - 1]
    return result.T


def _recurrence_vjp(node: Node, cotangent: Node, position: int) -> Node:
    by_terms = _recurrence_transposed(node.inputs[0], cotangent)
    return by_terms if position else by_terms * _delayed(node, 0)


def _recurrence_jvp(node: Node, tangents: Sequence[Any]) -> Node:
    by_factors, terms = tangents
    if by_factors is not None:
        carried = by_factors * _delayed(node, 0)
        terms = carried if terms is None else terms + carried
    return _recurrence(node.inputs[0], terms)


RECURRENCE = _define("linear_recurrence", _evaluate_recurrence, _recurrence_vjp, _recurrence_jvp, SECOND_OPERAND)

CUMULATIVE_PRODUCT = _define(
    "cumulative_product",
    lambda x: np.cumprod(x, -1, x.dtype),
    lambda node, cotangent, position: _recurrence_transposed(node.inputs[0], cotangent) * _delayed(node, 1),
    lambda node, tangents: _recurrence(node.inputs[0], tangents[0] * _delayed(node, 1)),
)
