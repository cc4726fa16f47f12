"""LU factors as users see them: with a derivative, and with LAPACK's list of row exchanges."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gradkiln.core.basics import reshape
from gradkiln.core.node import Node, apply, stop_gradient
from gradkiln.core.primitive import Primitive, Routine
from gradkiln.primitives.arrays.indexing import gather
from gradkiln.primitives.arrays.movement import iota_along
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.linalg.matrices import as_row, identity_like, product, transpose_of, transposed, triangle
from gradkiln.primitives.linalg.systems import lu, solve_triangular


def row_indices(order: Node) -> list[Node]:
    """What `gather` and `scatter` take to reach each matrix's rows in its own `order`."""
    return [*[iota_along(order.shape, axis) for axis in range(order.ndim - 1)], order]


def lu_factor(a: Node) -> tuple[Node, Node]:
    """L and U in one matrix, and for each row the one with which elimination exchanged it."""
    factors, order, _ = lu(stop_gradient(a))
    return apply(LU_FACTORS, (gather(a, row_indices(order)), factors)), _pivots(order, inverse=False)


def _factors_jvp(node: Node, tangents: Sequence[Node]) -> Node:
    """L⁻¹ dA U⁻¹ is L⁻¹ dL + dU U⁻¹, of which the first term lies below the diagonal and the second does not."""
    halfway = solve_triangular(node, tangents[0], lower=True, unit=True)
    both = transposed(solve_triangular(transposed(node), transposed(halfway), lower=True))
    lower = triangle(node, lower=True, strict=True) + identity_like(node)
    below, above = triangle(both, lower=True, strict=True), triangle(both, lower=False)
    return product(lower, below) + product(above, triangle(node, lower=False))


LU_FACTORS = Primitive(
    "lu_factors",
    lambda permuted, factors: factors.type,
    lambda permuted, factors: factors,
    vjp=transpose_of(_factors_jvp),
    jvp=_factors_jvp,
    batch=batch_all("lu_factors"),
    decompose=lambda permuted, factors: factors,
)
"""Factors that are known already, as a function of the matrix whose rows are in their order."""


def order_of(pivots: Node) -> Node:
    """The order of rows that a list of exchanges leads to."""
    return _pivots(pivots, inverse=True)


def _pivots(given: Node, inverse: bool) -> Node:
    """On a stack of matrices of one row, which the compiler treats as it does every stack of matrices."""
    return reshape(apply(PIVOTS, (as_row(given),), {"inverse": inverse}), given.shape)


def _evaluate_pivots(given: np.ndarray, inverse: bool) -> np.ndarray:
    size, found = given.shape[-1], np.empty_like(given)
    for index in np.ndindex(given.shape[:-1]):
        own, rows = np.clip(given[index], 0, size - 1).tolist(), list(range(size))
        for k, other in enumerate(own):
            if inverse:
                rows[k], rows[other] = rows[other], rows[k]
                continue
            while other < k and rows[other] > other:  # An earlier exchange has moved that row down.
                other = rows[other]
            rows[k] = other
        found[index] = rows
    return found


PIVOTS = Primitive(
    "pivots",
    lambda given, inverse: given.type,
    _evaluate_pivots,
    batch=batch_all("pivots"),
    routine=lambda given, inverse: Routine("pivots", int(np.prod(given.shape[:-1])), (given.shape[-1], int(inverse))),
)
"""From an order of rows to the exchanges that make it, or with `inverse` back. Results are always in range."""
