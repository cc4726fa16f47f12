"""The pseudo-inverse, and its derivative with and without singular values that it ignores."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradkiln.core.basics import cast, where, zeros
from gradkiln.core.body import trace_body
from gradkiln.core.dtypes import int64
from gradkiln.core.node import Node, apply, stop_gradient
from gradkiln.core.primitive import Primitive
from gradkiln.primitives.arrays.movement import size_value
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.control.branches import switch
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.linalg.factorizations import of_finite, svd
from gradkiln.primitives.linalg.matrices import as_column, as_row, columns, product, transposed
from gradkiln.primitives.linalg.repeated import noise_floor


def pinv(a: Node, tolerance: Node) -> Node:
    """`tolerance` has the leading axes of `a`, and no derivative."""
    return apply(PINV, (a, stop_gradient(tolerance)))


def _at_constant_rank(a: Node, inverse: Node, tangent: Node) -> Node:
    """Golub and Pereyra's formula. Unlike a rule through the SVD, it allows repeated values."""
    from_range = product(inverse, transposed(inverse), transposed(tangent))
    from_kernel = product(transposed(tangent), transposed(inverse), inverse)
    inside = product(product(inverse, tangent) + product(from_range, a), inverse)
    return from_range + from_kernel - inside - product(inverse, a, from_kernel)


def _from_ignored(a: Node, tolerance: Node, inverse: Node, tangent: Node) -> list[Node]:
    """What that formula leaves out, as it takes the ignored singular values for zero."""
    fixed = svd(stop_gradient(a), full=False)[1]
    kept = fixed > columns(fixed, 0, 1) * as_column(tolerance)
    matters = as_column(as_column(reduce_sum(cast(~kept & (fixed > noise_floor(fixed)), int64), [fixed.ndim - 1]) > 0))

    left, values, right = svd(where(matters, a, stop_gradient(a)), full=False)
    inside = product(transposed(left), tangent, transposed(right))
    large, small = as_column(where(kept, values, 1)), as_row(where(kept, 0, values))
    pairs = as_column(kept) & as_row(~kept)
    ratio = where(pairs, small / large, 0)
    weight = ratio / (1 - ratio * ratio) / large / large
    straight, crossed = weight + transposed(weight), weight * ratio + transposed(weight * ratio)
    exact = product(transposed(right), inside * straight + transposed(inside) * crossed, transposed(left))

    # Values that are only rounding are repeated, so their vectors have no derivative. First order in them needs none.
    ignored = transposed(a - product(a, product(inverse, a)))
    cube = product(inverse, transposed(inverse), inverse)
    first_order = product(cube, tangent, ignored) + product(ignored, tangent, cube)
    return [where(matters, exact, first_order)]


def _push(a: Node, tolerance: Node, inverse: Node, tangent: Node) -> Node:
    if a.shape[-2] < a.shape[-1]:  # Keeps the square factors at the smaller size.
        return transposed(_push(transposed(a), tolerance, transposed(inverse), transposed(tangent)))
    found = _at_constant_rank(a, inverse, tangent)
    if 0 in a.shape:
        return found
    ranks = reduce_sum(stop_gradient(inverse) * transposed(stop_gradient(a)), [a.ndim - 2, a.ndim - 1])
    ignores = reduce_sum(cast(ranks < size_value(a.shape[-1], a.dtype) - 0.5, int64), range(ranks.ndim))
    operands = [a, tolerance, inverse, tangent]
    if ignores.value is not None:
        return found + _from_ignored(*operands)[0] if ignores.value else found
    types = [node.type for node in operands]
    bodies = [trace_body(types, lambda *_: [zeros(*inverse.type)]), trace_body(types, _from_ignored)]
    return found + switch(ignores, bodies, operands)[0]


def _jvp(node: Node, tangents: Sequence[Node]) -> Node:
    return _push(node.inputs[0], node.inputs[1], node, tangents[0])


def _vjp(node: Node, cotangent: Node, position: int) -> Node:
    """As a map from a tangent to the transpose of the result's, the derivative is symmetric."""
    return transposed(_push(node.inputs[0], node.inputs[1], node, transposed(cotangent)))


def _decompose(a: Node, tolerance: Node) -> Node:
    if 0 in a.shape:
        return transposed(a)
    left, values, right = svd(a, full=False)
    inverses = where(values > columns(values, 0, 1) * as_column(tolerance), 1 / values, 0)
    return product(transposed(right), as_column(inverses) * transposed(left))


_evaluate = of_finite(lambda a, tolerance: [np.linalg.pinv(a, tolerance)])

PINV = Primitive(
    "pinv",
    lambda a, tolerance: ((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype),
    lambda a, tolerance: _evaluate(a, tolerance)[0],
    vjp=_vjp,
    jvp=_jvp,
    batch=batch_all("pinv"),
    decompose=_decompose,
)
