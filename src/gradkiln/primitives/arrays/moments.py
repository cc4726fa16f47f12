"""Means and variances, and standardising by them as one operation, whose derivative needs only two sums."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import broadcast_to, or_zeros
from gradkiln.core.batching import with_batch
from gradkiln.core.context import pristine
from gradkiln.core.dim import has_dims
from gradkiln.core.node import Node, Type, apply_many, constant, results
from gradkiln.core.primitive import Primitive
from gradkiln.core.shapes import kept_shape
from gradkiln.primitives.arrays.movement import size_value
from gradkiln.primitives.arrays.reductions import SUM, Axes, reduce_sum, restore_axes
from gradkiln.primitives.definition import shifted
from gradkiln.primitives.elementwise.transcendental import sqrt

_FEWEST_TERMS_OF_AN_EXAMPLE = 16


def _count(x: Node, axes: Axes) -> Node:
    return size_value(math.prod(x.shape[axis] for axis in axes), x.dtype)


def _mean(x: Node, axes: Axes) -> Node:
    return restore_axes(reduce_sum(x, axes), x, axes) / _count(x, axes)


def moments(x: Node, axes: Axes) -> list[Node]:
    """The mean and the biased variance, in the rank of `x`. A large offset costs no precision."""
    terms = math.prod(x.shape[axis] for axis in axes[1:])
    if axes[:1] == (0,) and not has_dims(terms) and terms >= _FEWEST_TERMS_OF_AN_EXAMPLE:
        # Both passes over an example find it in the cache, and threads meet only once.
        means, variances = moments(x, axes[1:])
        mean, between = moments(means, (0,))
        return [mean, _mean(variances, (0,)) + between]
    centred = x - (mean := _mean(x, axes))
    return [mean, _mean(centred * centred, axes)]


def standardize(x: Node, epsilon: Node, axes: Axes) -> list[Node]:
    """`x` at mean 0 and variance 1, and its `moments`. `epsilon` is one number, which is added to the variance."""
    return apply_many(STANDARDIZE, [x, broadcast_to(epsilon, kept_shape(x.shape, axes))], {"axes": axes})


def _compose(x: Node, epsilon: Node, axes: Axes) -> list[Node]:
    mean, variance = moments(x, axes)
    return [(x - mean) * (1 / sqrt(variance + epsilon)), mean, variance]


def _infer(x: Node, epsilon: Node, axes: Axes) -> list[Type]:
    SUM.infer(x, axes)
    if epsilon.type != (kept_shape(x.shape, axes), x.dtype):
        raise ValueError(f"standardize: {epsilon} does not fit {x}")
    return [x.type, epsilon.type, epsilon.type]


def _evaluate(x: np.ndarray, epsilon: np.ndarray, axes: Axes) -> list[np.ndarray]:
    with pristine():
        return [own.value for own in _compose(constant(x), constant(epsilon), axes)]


def _vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> list[Node | None]:
    (x, epsilon), axes, (standard, mean, variance) = node.inputs, node.params["axes"], results(node)
    slope, scale = or_zeros(cotangents[0], *x.type), 1 / sqrt(variance + epsilon)
    along = _mean(slope * standard, axes)
    found = (slope - _mean(slope, axes) - standard * along) * scale
    if cotangents[1] is not None:
        found = found + cotangents[1] / _count(x, axes)
    if cotangents[2] is not None:
        found = found + (x - mean) * (cotangents[2] * 2 / _count(x, axes))
    return [found, along * scale * scale * (_count(x, axes) * -0.5) if needed[1] else None]


def _jvp(node: Node, tangents: Sequence[Any]) -> list[Node]:
    (x, epsilon), axes, (standard, mean, variance) = node.inputs, node.params["axes"], results(node)
    tangent, scale = or_zeros(tangents[0], *x.type), 1 / sqrt(variance + epsilon)
    of_mean, of_variance = _mean(tangent, axes), _mean((x - mean) * tangent, axes) * 2
    spread = of_variance if tangents[1] is None else of_variance + tangents[1]
    return [(tangent - of_mean - standard * (spread * scale * 0.5)) * scale, of_mean, of_variance]


def _batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, axes: Axes) -> Any:
    x, epsilon = (with_batch(node, flag, size) for node, flag in zip(inputs, batched))
    return standardize(x, epsilon, shifted(axes)), [True] * 3


STANDARDIZE = Primitive(
    "standardize", _infer, _evaluate, vjp=_vjp, jvp=_jvp, batch=_batch, decompose=_compose, many=True
)
