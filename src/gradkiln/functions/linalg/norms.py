"""Norms of vectors and matrices. At zero the first derivative is taken as zero, and the second is NaN."""

from __future__ import annotations

import math
import numbers
from typing import Any

from gradkiln.core.basics import cast, where, zeros
from gradkiln.core.dtypes import is_complex
from gradkiln.core.node import Node
from gradkiln.core.shapes import normalize_axes, without
from gradkiln.functions.linalg.decompositions import singular_values
from gradkiln.functions.linalg.operands import inexact_matrices
from gradkiln.functions.reductions import accepts_dims
from gradkiln.primitives.arrays.movement import transpose
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_min, reduce_sum, restore_axes
from gradkiln.primitives.complexes.parts import magnitude, to_pairs
from gradkiln.primitives.elementwise.arithmetic import absolute, copysign
from gradkiln.primitives.elementwise.kinks import forward_only, kink
from gradkiln.primitives.elementwise.logic import equal, is_known_nonzero, not_equal
from gradkiln.primitives.elementwise.transcendental import power, sqrt
from gradkiln.tensors.operands import inexact, node_of
from gradkiln.tensors.tensor import Tensor, wrap

Axes = tuple[int, ...]


def _extreme(function: str, sizes: Node, axes: Axes, *, largest: bool) -> Node:
    if any(sizes.shape[axis] == 0 for axis in axes):
        if largest:
            return zeros(without(sizes.shape, axes), sizes.dtype)
        raise ValueError(f"{function}: there are no elements to take the smallest of; use a positive ord")
    return (reduce_max if largest else reduce_min)(sizes, axes)


def flat_norm(function: str, x: Node, axes: Axes, order: Any) -> Node:
    """A vector norm whose kink at zero is not marked, for a caller that does not use it there."""
    if not isinstance(order, numbers.Real) or order != order:
        raise ValueError(f"{function}: got ord={order!r} for vectors; use a Python number, such as 1, 2 or gk.inf")
    order = float(order)
    if order == 0:
        return reduce_sum(cast(not_equal(x, 0), x.dtype), axes)
    if order == 1:
        return reduce_sum(absolute(x), axes)
    if math.isinf(order):
        return _extreme(function, absolute(x), axes, largest=order > 0)
    powers = x * x if order == 2 else power(x * copysign(1, x), order)  # Unlike `abs`, this marks no kink at 0.
    if order < 1:
        powers = where(equal(x, 0), absolute(x) + (0 if order > 0 else math.inf), powers)
    total = reduce_sum(powers, axes)
    root = sqrt(total) if order == 2 else power(total, 1 / order)
    return where(equal(total, 0), forward_only(total), root) if order > 0 and not is_known_nonzero(total) else root


def _vector_norm(function: str, x: Node, axes: Axes, order: Any) -> Node:
    if is_complex(x.dtype):
        x, axes = (to_pairs(x), (*axes, x.ndim)) if order == 2 else (magnitude(x), axes)
    if isinstance(order, numbers.Real) and 1 < float(order) < math.inf:  # The others use `abs`, which marks its own.
        x = kink(x, tuple(sorted(axes)))
    return flat_norm(function, x, axes, order)


def _matrix_norm(function: str, x: Node, axes: Axes, order: Any) -> Node:
    if order == "fro":
        return _vector_norm(function, x, axes, 2)
    if order not in ("nuc", 1, -1, 2, -2, math.inf, -math.inf):
        raise ValueError(f"{function}: got ord={order!r} for matrices; use 'fro', 'nuc', ±1, ±2 or ±gk.inf")
    x = transpose(x, without(tuple(range(x.ndim)), axes) + axes)
    last = (x.ndim - 2,)
    if order == "nuc":
        return reduce_sum(singular_values(x), last)
    sizes = singular_values(x) if abs(order) == 2 else reduce_sum(magnitude(x), [x.ndim - 1 - (abs(order) == 1)])
    return _extreme(function, sizes, last, largest=order > 0)


def _finish(result: Node, x: Node, axes: Axes, keepdims: bool) -> Tensor:
    return wrap(restore_axes(result, x, axes) if keepdims else result)


@accepts_dims
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """sum(|x|**ord)**(1 / ord) over `axis`. An `ord` of 0 counts the non-zeros, and ±inf takes an extreme."""
    node = inexact(node_of("vector_norm", x))
    axes = normalize_axes("vector_norm", axis, node.ndim)
    return _finish(_vector_norm("vector_norm", node, axes, ord), node, axes, keepdims)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: float | str = "fro") -> Tensor:
    """'fro', 'nuc', or the largest (if negative, smallest) column sum (1), singular value (2) or row sum (inf)."""
    node = inexact_matrices("matrix_norm", x)
    axes = (node.ndim - 2, node.ndim - 1)
    return _finish(_matrix_norm("matrix_norm", node, axes, ord), node, axes, keepdims)


@accepts_dims
def norm(x: Any, ord: float | str | None = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """NumPy's norm: a vector norm over one axis and a matrix norm over two. With no `ord`, the Euclidean length."""
    node = inexact(node_of("norm", x))
    axes = normalize_axes("norm", axis, node.ndim)
    if ord is None or len(axes) == 1:
        return _finish(_vector_norm("norm", node, axes, 2 if ord is None else ord), node, axes, keepdims)
    if len(axes) != 2:
        raise ValueError(f"norm: got ord={ord!r} over {len(axes)} axes; name one or two, or use vector_norm")
    return _finish(_matrix_norm("norm", node, axes, ord), node, axes, keepdims)
