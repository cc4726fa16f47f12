"""Sums and extremes over any axes, which the result drops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import broadcast_to, cast, require_real, reshape, where
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import float32, int32, int64, is_differentiable, is_float, is_half, part_of, uint8
from gradkiln.core.node import Node, Type, apply, scalar, stop_gradient
from gradkiln.core.primitive import Primitive
from gradkiln.core.shapes import kept_shape, without
from gradkiln.primitives.arrays.movement import iota, size_value, take_slice
from gradkiln.primitives.definition import define_linear, shifted
from gradkiln.primitives.elementwise.logic import equal, isnan

Axes = tuple[int, ...]

_FEW = 9
_SHORT = 16
_PLAIN_SUM = 256
_BLOCK = 1 << 16


def _infer(x: Node, axes: Axes) -> Type:
    if list(axes) != sorted(set(axes) & set(range(x.ndim))):
        raise ValueError(f"reduction: axes {axes} are not increasing axes of shape {x.shape}")
    return without(x.shape, axes), x.dtype


def restore_axes(reduced: Node, x: Node, axes: Axes) -> Node:
    """Make a reduction of `x` broadcast against it."""
    return reshape(reduced, kept_shape(x.shape, axes))


def terms_of(x: Node, axes: Axes) -> list[Node]:
    """The slices that a reduction over `axes` combines, in order, with those axes kept."""
    positions = itertools.product(*[range(size if axis in axes else 1) for axis, size in enumerate(x.shape)])
    return [take_slice(x, tuple((start, 1) for start in position), kept_shape(x.shape, axes)) for position in positions]


def reduce_sum(x: Node, axes: Sequence[int]) -> Node:
    return apply(SUM, (x,), {"axes": tuple(sorted(axes))}) if axes else x


def _evaluate_sum(x: np.ndarray, axes: Axes) -> np.ndarray:
    if is_half(x.dtype):
        return _evaluate_sum(x.astype(float32), axes).astype(x.dtype)
    # NumPy sums pairwise along the contiguous axis only; along others its error grows with the length.
    if (
        x.size <= _PLAIN_SUM
        or not is_differentiable(x.dtype)
        or (count := math.prod(map(x.shape.__getitem__, axes))) <= _PLAIN_SUM
    ):
        return np.add.reduce(x, axes, x.dtype)
    if part_of(x.dtype) == float32:
        return np.add.reduce(x, axes, np.result_type(x, np.float64)).astype(x.dtype)
    if count <= _BLOCK:
        return np.add.reduce(x, axes)
    first, second = np.array_split(x, 2, max(axes, key=x.shape.__getitem__))
    return _evaluate_sum(first, axes) + _evaluate_sum(second, axes)


def _transpose_sum(node: Node, cotangent: Node, position: int) -> Node:
    (x,) = node.inputs
    return broadcast_to(restore_axes(cotangent, x, node.params["axes"]) if node.shape else cotangent, x.shape)


SUM = define_linear(
    "sum",
    _infer,
    _evaluate_sum,
    _transpose_sum,
    lambda inputs, batched, size, axes: reduce_sum(inputs[0], shifted(axes)),
)


def reduce_max(x: Node, axes: Sequence[int], *, first: bool = False) -> Node:
    """The derivative is shared among equal maxima, or with `first` goes to the earliest."""
    return apply(MAX, (require_real("max", x),), {"axes": tuple(sorted(axes)), "first": first}) if axes else x


def reduce_min(x: Node, axes: Sequence[int], *, first: bool = False) -> Node:
    return apply(MIN, (require_real("min", x),), {"axes": tuple(sorted(axes)), "first": first}) if axes else x


def _attains(x: Node, extreme: Node, axes: Axes) -> Node:
    attained = equal(x, restore_axes(extreme, x, axes))
    return attained | isnan(x) if is_float(x.dtype) else attained


def _positions(x: Node, axes: Axes) -> tuple[Node, Node]:
    """Each element's flat position among those reduced with it, and their number."""
    shape = tuple(size if axis in axes else 1 for axis, size in enumerate(x.shape))
    count = math.prod(shape)
    dtype = int64 if has_dims(count) or count >= 2**31 else int32
    if x.value is not None and count < 2**8:  # NumPy's time goes by the byte.
        dtype = uint8
    return reshape(iota(count, dtype), shape), size_value(count, dtype)


def _candidates(x: Node, extreme: Node, axes: Axes) -> Node:
    return where(_attains(x, extreme, axes), *_positions(x, axes))


def _earliest(x: Node, extreme: Node, axes: Axes) -> Node:
    """The first position that attains the extreme. Among a few, as in a pool's window, the last needs no test."""
    if has_dims(x.shape) or not 1 < math.prod(x.shape[axis] for axis in axes) <= _FEW:
        return reduce_min(_candidates(x, extreme, axes), axes)
    *parts, _ = terms_of(x, axes)
    position = scalar(len(parts), int32)
    for number, part in reversed(list(enumerate(parts))):
        position = where(_attains(part, extreme, axes), scalar(number, int32), position)
    return reshape(position, extreme.shape)


def first_position(x: Node, extreme: Node, axes: Axes) -> Node:
    """The flat position over `axes` at which `x` first equals its maximum or minimum `extreme`."""
    return cast(reduce_min(_candidates(x, extreme, axes), axes), int64)


def _weigh(node: Node, tangent: Node) -> Node:
    """`tangent` where the extreme comes from, divided among ties, and zero elsewhere."""
    x, extreme, axes = stop_gradient(node.inputs[0]), stop_gradient(node), node.params["axes"]
    if node.params.get("first"):
        # Either serves. Compiled code counts positions for free; NumPy does best with an array laid out like `x`.
        if x.value is None:
            positions, earliest = _positions(x, axes)[0], _earliest(x, extreme, axes)
        else:
            earliest = reduce_min(positions := _candidates(x, extreme, axes), axes)
        return where(equal(positions, restore_axes(earliest, x, axes)), tangent, 0)
    attained = _attains(x, extreme, axes)
    return where(attained, tangent / restore_axes(reduce_sum(cast(attained, x.dtype), axes), x, axes), 0)


def _evaluate_extreme(function: np.ufunc, x: np.ndarray, axes: Axes) -> np.ndarray:
    """NumPy reduces short axes, such as a pool's windows, several times slower than it compares their slices."""
    if x.size < _BLOCK or not 1 < math.prod(map(x.shape.__getitem__, axes)) <= _SHORT:
        return function.reduce(x, axes)
    moved = np.moveaxis(x, axes, range(len(axes)))
    first, second, *others = (moved[index] for index in np.ndindex(moved.shape[: len(axes)]))
    extreme = function(first, second)
    for other in others:
        function(extreme, other, out=extreme)
    return extreme


def _define_extreme(name: str, function: np.ufunc) -> Primitive:
    def infer(x: Node, axes: Axes, first: bool = False) -> Type:
        reduced = _infer(x, axes)
        if any(x.shape[axis] == 0 for axis in axes):
            raise ValueError(f"{name}: axes {axes} of shape {x.shape} hold no elements, so there is no {name}imum")
        return reduced

    def batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, axes: Axes, **params: bool) -> Node:
        return apply(primitive, (inputs[0],), {"axes": shifted(axes), **params})

    primitive = Primitive(
        name,
        infer,
        lambda x, axes, first=False: _evaluate_extreme(function, x, axes),
        vjp=lambda node, cotangent, position: _weigh(
            node, restore_axes(cotangent, node.inputs[0], node.params["axes"])
        ),
        jvp=lambda node, tangents: reduce_sum(_weigh(node, tangents[0]), node.params["axes"]),
        batch=batch,
    )
    return primitive


MAX = _define_extreme("max", np.maximum)
MIN = _define_extreme("min", np.minimum)
