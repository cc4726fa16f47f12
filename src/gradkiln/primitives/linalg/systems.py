"""Linear systems and Cholesky's factor: LAPACK eagerly, native routines when compiled.

Operands have the same leading axes. Native routines cannot raise, so a matrix that is singular, or not positive
definite, gives NaN either way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import reshape, where
from gradkiln.core.batching import with_batch
from gradkiln.core.dtypes import int64
from gradkiln.core.node import Node, apply, apply_many
from gradkiln.core.primitive import PRIMITIVES, SECOND_OPERAND, Primitive, Routine, Rule
from gradkiln.primitives.arrays.indexing import gather, scatter
from gradkiln.primitives.arrays.movement import iota_along, move_axis
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.linalg.matrices import (
    each_or_nan,
    identity_like,
    on_diagonal,
    product,
    stack_size,
    transpose_of,
    transposed,
    triangle,
)

_SMALL_TRIANGLE = 64
_WIDEST_TILE = 32
"""In columns. The tiles of `subtract_product.h` divide it on every target, and round differently from their edges."""


def lu(a: Node) -> list[Node]:
    """L and U in one matrix, the order of rows in which L @ U is `a`, and that order's sign. No derivative."""
    return apply_many(LU, [a])


def _evaluate_lu(a: np.ndarray) -> list[np.ndarray]:
    """NumPy does not expose LAPACK's factors. Only `lu_factor` and decomposed graphs need them."""
    factors, sign = a.copy(), np.ones(a.shape[:-2], a.dtype)
    order = np.broadcast_to(np.arange(a.shape[-2], dtype=int64), a.shape[:-1]).copy()
    for index in np.ndindex(sign.shape):
        matrix, positions = factors[index], order[index]
        for k in range(a.shape[-1]):
            best = k + int(np.abs(matrix[k:, k]).argmax())
            if best != k:
                matrix[[k, best]], positions[[k, best]] = matrix[[best, k]], positions[[best, k]]
                sign[index] *= -1
            if matrix[k, k] != 0:
                matrix[k + 1 :, k] /= matrix[k, k]
                matrix[k + 1 :, k + 1 :] -= np.outer(matrix[k + 1 :, k], matrix[k, k + 1 :])
    return [factors, order, sign]


LU = Primitive(
    "lu",
    lambda a: [a.type, (a.shape[:-1], int64), (a.shape[:-2], a.dtype)],
    _evaluate_lu,
    batch=batch_all("lu"),
    routine=lambda a: Routine("lu", stack_size(a), a.shape[-1:]),
    many=True,
)


def _batch_system(name: str) -> Rule:
    def batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, **params: bool) -> Node:
        a, b = inputs
        if batched[0]:
            return apply(PRIMITIVES[name], (a, with_batch(b, batched[1], size)), params)
        # One matrix for all: the examples are further columns, and it is factored once.
        beside = move_axis(b, 0, b.ndim - 2)
        merged = reshape(beside, (*beside.shape[:-2], size * b.shape[-1]))
        return move_axis(reshape(apply(PRIMITIVES[name], (a, merged), params), beside.shape), b.ndim - 2, 0)

    return batch


def _residual_change(node: Node, by_matrix: Node | None, by_side: Any) -> Node:
    """db - dA x, which the same system turns into dx."""
    if by_matrix is None:
        return by_side
    return -product(by_matrix, node) if by_side is None else by_side - product(by_matrix, node)


def solve_triangular(a: Node, b: Node, *, lower: bool, unit: bool = False) -> Node:
    """Reads one triangle of `a`; with `unit`, takes its diagonal as ones."""
    return apply(SOLVE_TRIANGULAR, (a, b), {"lower": lower, "unit": unit})


def _substitute_back(upper: np.ndarray, b: np.ndarray) -> np.ndarray:
    """NumPy has only the general solver, which exchanges no rows of an upper triangle. Halving keeps it cheap.

    That solver would spread a NaN or an infinity through the zeros below the diagonal.
    """
    size = upper.shape[-1]
    if size <= 1 or (size <= _SMALL_TRIANGLE and np.isfinite(b).all() and np.isfinite(upper).all()):
        return each_or_nan(np.linalg.solve, upper, b)
    half = size // 2
    tail = _substitute_back(upper[..., half:, half:], b[..., half:, :])
    head = _substitute_back(upper[..., :half, :half], b[..., :half, :] - upper[..., :half, half:] @ tail)
    return np.concatenate([head, tail], -2)


def _evaluate_triangular(a: np.ndarray, b: np.ndarray, lower: bool, unit: bool) -> np.ndarray:
    if lower:
        return _evaluate_triangular(a[..., ::-1, ::-1], b[..., ::-1, :], False, unit)[..., ::-1, :]
    upper = np.triu(a, 1) + np.eye(a.shape[-1], dtype=a.dtype) if unit else np.triu(a)
    x = _substitute_back(upper, b)
    x[~(np.abs(np.linalg.diagonal(upper)) > 0).all(-1)] = np.nan
    return x


def _read_part(a: Node, lower: bool, unit: bool) -> Node:
    return triangle(a, lower=lower, strict=unit)


def _triangular_vjp(node: Node, cotangent: Node, position: int) -> Node:
    lower, unit = node.params["lower"], node.params["unit"]
    by_side = solve_triangular(transposed(node.inputs[0]), cotangent, lower=not lower, unit=unit)
    return by_side if position else _read_part(-product(by_side, transposed(node)), lower, unit)


def _triangular_jvp(node: Node, tangents: Sequence[Node | None]) -> Node:
    by_matrix = None if tangents[0] is None else _read_part(tangents[0], **node.params)
    return solve_triangular(node.inputs[0], _residual_change(node, by_matrix, tangents[1]), **node.params)


def _triangular_routine(a: Node, b: Node, lower: bool, unit: bool) -> Routine:
    count, (size, width) = stack_size(a), b.shape[-2:]
    integers = size, width, int(lower), int(unit)
    if min(size, width // max(count, 1)) < _WIDEST_TILE:
        return Routine("solve_triangular", count, integers)
    return Routine("solve_columns", width, (count, *integers), (0, 1, 1), count * size * size / 4, _WIDEST_TILE)


SOLVE_TRIANGULAR = Primitive(
    "solve_triangular",
    lambda a, b, lower, unit: b.type,
    _evaluate_triangular,
    vjp=_triangular_vjp,
    jvp=_triangular_jvp,
    linear_in=(SECOND_OPERAND,),
    batch=_batch_system("solve_triangular"),
    routine=_triangular_routine,
)


def solve(a: Node, b: Node, *, transpose: bool = False) -> Node:
    """x with a @ x = b. With `transpose` it is aᵀ @ x = b, for which compiled code reuses the factors of `a`."""
    return apply(SOLVE, (a, b), {"transpose": transpose})


def inverse(a: Node) -> Node:
    return solve(a, identity_like(a))


def _decompose_solve(a: Node, b: Node, transpose: bool) -> Node:
    factors, order, _ = lu(a)
    permuted = [*[iota_along(order.shape, axis) for axis in range(order.ndim - 1)], order]
    if not transpose:
        halfway = solve_triangular(factors, gather(b, permuted), lower=True, unit=True)
        return solve_triangular(factors, halfway, lower=False)
    factors = transposed(factors)
    x = solve_triangular(factors, solve_triangular(factors, b, lower=True), lower=False, unit=True)
    return scatter(x, permuted, x, accumulate=False)


def _solve_vjp(node: Node, cotangent: Node, position: int) -> Node:
    transpose = node.params["transpose"]
    by_side = solve(node.inputs[0], cotangent, transpose=not transpose)
    if position:
        return by_side
    return -product(node, transposed(by_side)) if transpose else -product(by_side, transposed(node))


def _solve_jvp(node: Node, tangents: Sequence[Node | None]) -> Node:
    by_matrix, by_side = tangents
    if by_matrix is not None and node.params["transpose"]:
        by_matrix = transposed(by_matrix)
    return solve(node.inputs[0], _residual_change(node, by_matrix, by_side), **node.params)


SOLVE = Primitive(
    "solve",
    lambda a, b, transpose: b.type,
    lambda a, b, transpose: each_or_nan(np.linalg.solve, a.mT if transpose else a, b),
    vjp=_solve_vjp,
    jvp=_solve_jvp,
    linear_in=(SECOND_OPERAND,),
    batch=_batch_system("solve"),
    decompose=_decompose_solve,
)


def cholesky(a: Node) -> Node:
    """The upper triangle U with Uᵀ @ U = a. The matrix and its tangents must be symmetric."""
    return apply(CHOLESKY, (a,))


def _evaluate_cholesky(a: np.ndarray) -> np.ndarray:
    lower = each_or_nan(np.linalg.cholesky, a)
    lower[np.isnan(np.linalg.diagonal(lower)).any(-1)] = np.nan  # Not every LAPACK refuses NaN.
    return lower.mT


def _cholesky_jvp(node: Node, tangents: Sequence[Node]) -> Node:
    lower = transposed(node)
    whitened = solve_triangular(lower, transposed(solve_triangular(lower, tangents[0], lower=True)), lower=True)
    return product(triangle(where(on_diagonal(node.shape[-1]), whitened * 0.5, whitened), lower=False), node)


CHOLESKY = Primitive(
    "cholesky",
    lambda a: a.type,
    _evaluate_cholesky,
    vjp=transpose_of(_cholesky_jvp),
    jvp=_cholesky_jvp,
    batch=batch_all("cholesky"),
    routine=lambda a: Routine("cholesky", stack_size(a), a.shape[-1:]),
)
