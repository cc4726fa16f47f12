"""Systems that are factored once and solved many times, under SciPy's names."""

from __future__ import annotations

from typing import Any, NamedTuple

from gradkiln.core.basics import broadcast_to
from gradkiln.core.dtypes import is_complex, is_integer
from gradkiln.core.node import Node
from gradkiln.functions.linalg.decompositions import cholesky_of_triangle
from gradkiln.functions.linalg.operands import float_matrices, inexact_matrices
from gradkiln.functions.linalg.systems import solve_stacks, solve_with_triangle
from gradkiln.primitives.arrays.indexing import checked_index, gather, scatter
from gradkiln.primitives.complexes.parts import conjugate, imag, join, real
from gradkiln.primitives.linalg import pivoted
from gradkiln.primitives.linalg.matrices import transposed
from gradkiln.primitives.linalg.systems import solve_triangular
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, wrap


class LUResult(NamedTuple):
    lu: Tensor
    piv: Tensor


def _pair(function: str, given: Any, wanted: str) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise TypeError(f"{function}: got a {type(given).__name__} as the first argument; pass the pair {wanted}")
    return given[0], given[1]


def lu_factor(a: Any, /) -> LUResult:
    """L, without its diagonal of ones, and U in one matrix; and `piv`, where row i was exchanged with row piv[i]."""
    return LUResult(*map(wrap, pivoted.lu_factor(float_matrices("lu_factor", a, square=True))))


def lu_solve(lu_and_piv: Any, b: Any, /, trans: int = 0) -> Tensor:
    """`solve(a, b)` from `lu_factor(a)`. With `trans=1` it is the system of aᵀ."""
    lu, piv = _pair("lu_solve", lu_and_piv, "(lu, piv) that lu_factor gives")
    pivots, shape = node_of("lu_solve", piv), float_matrices("lu_solve", lu, square=True).shape
    if not is_integer(pivots.dtype) or pivots.shape != shape[:-1]:
        raise ValueError(
            f"lu_solve: got piv of type {pivots.dtype} and shape {pivots.shape}; pass the integers of shape "
            f"{shape[:-1]} that lu_factor gives"
        )
    if trans not in (0, 1):
        raise ValueError(f"lu_solve: got trans={trans!r}; use 0 for the matrix, or 1 for its transpose")
    message = "lu_solve: piv holds {value}, but there are {size} rows; pass what lu_factor gives, which counts from 0"
    order = pivoted.order_of(checked_index(pivots, shape[-1], message, wrap=False))

    def solver(factors: Node, sides: Node) -> Node:
        if is_complex(sides.dtype):
            return join(solver(real(factors), real(sides)), solver(real(factors), imag(sides)))
        rows = pivoted.row_indices(broadcast_to(order, factors.shape[:-1]))
        if not trans:
            halfway = solve_triangular(factors, gather(sides, rows), lower=True, unit=True)
            return solve_triangular(factors, halfway, lower=False)
        factors = transposed(factors)
        x = solve_triangular(factors, solve_triangular(factors, sides, lower=True), lower=False, unit=True)
        return scatter(x, rows, x, accumulate=False)

    return solve_stacks("lu_solve", solver, lu, b)


def cho_factor(a: Any, /, lower: bool = False) -> tuple[Tensor, bool]:
    """The pair that `cho_solve` takes: Cholesky's upper or `lower` factor, from that triangle of `a`, and `lower`."""
    return cholesky_of_triangle(wrap(inexact_matrices("cho_factor", a, square=True)), upper=not lower), bool(lower)


def cho_solve(c_and_lower: Any, b: Any, /) -> Tensor:
    """`solve(a, b)` from `cho_factor(a)`, or from `(cholesky(a), True)`."""
    c, lower = _pair("cho_solve", c_and_lower, "(factor, lower), as in cho_solve((gk.linalg.cholesky(a), True), b)")

    def solver(factor: Node, sides: Node) -> Node:
        adjoint = conjugate(transposed(factor))
        left, right = (factor, adjoint) if lower else (adjoint, factor)
        return solve_with_triangle(right, solve_with_triangle(left, sides, lower=True), lower=False)

    return solve_stacks("cho_solve", solver, c, b)
