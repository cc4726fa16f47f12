"""Factorisations, and what is read off the singular values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import broadcast_to, cast, where
from gradkiln.core.dtypes import int64
from gradkiln.core.node import Node, stop_gradient
from gradkiln.core.shapes import broadcast_shapes
from gradkiln.functions.linalg.operands import check_matrices, float_matrices
from gradkiln.primitives.arrays.movement import size_value
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.elementwise.arithmetic import absolute, maximum
from gradkiln.primitives.linalg import factorizations, pseudoinverse
from gradkiln.primitives.linalg import systems as systems
from gradkiln.primitives.linalg.matrices import as_column, columns, on_diagonal, transposed, triangle
from gradkiln.tensors.operands import node_of, promoted
from gradkiln.tensors.tensor import Tensor, wrap


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class LstsqResult(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def symmetric(function: str, data: Any, part: str | None = None) -> Node:
    """The mean of a matrix and its transpose, or else one triangle mirrored. Either has a true derivative."""
    x = float_matrices(function, data, square=True)
    if part is None:
        return x * 0.5 + transposed(x) * 0.5
    if part not in ("L", "U", "l", "u"):
        raise ValueError(f"{function}: got UPLO={part!r}; use 'L' or 'U' to read one triangle, or None for both")
    half = triangle(x, lower=part in "Ll")
    return where(on_diagonal(x.shape[-1]), half, half + transposed(half))


def cholesky(x: Any, /, *, upper: bool = False) -> Tensor:
    """L with L @ Lᵀ = (x + xᵀ) / 2, or with `upper` its transpose. NaN unless that is positive definite."""
    factor = systems.cholesky(symmetric("cholesky", x))
    return wrap(factor if upper else transposed(factor))


def cholesky_of_triangle(x: Any, /, *, upper: bool = False) -> Tensor:
    """As NumPy's, which reads only the triangle that it returns."""
    return cholesky(wrap(symmetric("cholesky", x, "U" if upper else "L")), upper=upper)


def eigh(x: Any, /, UPLO: str | None = None) -> EighResult:
    """Increasing eigenvalues, and eigenvectors as columns, of (x + xᵀ) / 2 or of the triangle that `UPLO` names."""
    return EighResult(*map(wrap, factorizations.eigh(symmetric("eigh", x, UPLO))))


def eigvalsh(x: Any, /, UPLO: str | None = None) -> Tensor:
    """The eigenvalues of `eigh`."""
    return wrap(factorizations.eigh(symmetric("eigvalsh", x, UPLO))[0])


def qr(x: Any, /, mode: str = "reduced") -> QRResult:
    """Orthonormal columns Q and an upper triangle R with Q @ R = x. With mode="complete", Q is square."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: got mode={mode!r}; use 'reduced' or 'complete', and take .R for R alone")
    return QRResult(*map(wrap, factorizations.qr(float_matrices("qr", x), complete=mode == "complete")))


def svd(x: Any, /, full_matrices: bool = True) -> SVDResult:
    """U, decreasing S and Vh with (U * S) @ Vh = x. With `full_matrices`, U and Vh are completed to squares."""
    return SVDResult(*map(wrap, factorizations.svd(float_matrices("svd", x), full=bool(full_matrices))))


def singular_values(x: Node) -> Node:
    """A zero singular value is a kink, and gets the slope that `abs` has there."""
    return absolute(factorizations.svd(x, full=False)[1])


def svdvals(x: Any, /) -> Tensor:
    """The singular values, in decreasing order."""
    return wrap(singular_values(float_matrices("svdvals", x)))


def _tolerance(function: str, x: Node, rtol: Any) -> Node:
    if rtol is None:
        tolerance = maximum(*[size_value(size, x.dtype) for size in x.shape[-2:]]) * np.finfo(x.dtype).eps
    else:
        tolerance = node_of(function, rtol, x.dtype)
    return broadcast_to(tolerance, broadcast_shapes(function, x.shape[:-2], tolerance.shape))


def pinv(x: Any, /, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse, ignoring singular values up to `rtol` (by default max(m, n) * eps) times the largest."""
    node = float_matrices("pinv", x)
    tolerance = _tolerance("pinv", node, rtol)
    return wrap(pseudoinverse.pinv(broadcast_to(node, tolerance.shape + node.shape[-2:]), tolerance))


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Tensor:
    """How many singular values exceed `rtol` (by default max(m, n) * eps) times the largest."""
    node = stop_gradient(float_matrices("matrix_rank", x))
    values = singular_values(node)
    threshold = columns(values, 0, min(values.shape[-1], 1)) * as_column(_tolerance("matrix_rank", node, rtol))
    return wrap(reduce_sum(cast(values > threshold, int64), [threshold.ndim - 1]))


def lstsq(a: Any, b: Any, /, rcond: Any = None) -> LstsqResult:
    """The shortest x that minimises |a @ x - b|, the sum of squares left in each column, and a's rank and `svdvals`.

    Singular values up to `rcond` (by default max(m, n) * eps) times the largest are ignored.
    """
    first, second = promoted("lstsq", a, b, floats=True)
    rows = check_matrices("lstsq", first).shape[-2]
    column = as_column(second) if second.ndim == 1 else second
    if column.ndim < 2 or column.shape[-2] != rows:
        raise ValueError(
            f"lstsq: a matrix of shape {first.shape} does not match a right-hand side of shape {second.shape}; pass a "
            f"vector ({rows},) or matrices (..., {rows}, k)"
        )
    if isinstance(rcond, int | float) and rcond < 0:  # LAPACK's way to ask for the machine's precision.
        rcond = float(np.finfo(first.dtype).eps)
    matrix, sides = wrap(first), wrap(column)
    inverse = pinv(matrix, rtol=rcond)
    x = inverse @ sides
    x = x + inverse @ (sides - matrix @ x)  # A product with an inverse leaves a larger residual than a solver would.
    misfit = sides - matrix @ x
    solution = x[..., 0] if second.ndim == 1 else x
    return LstsqResult(solution, (misfit * misfit).sum(axis=-2), matrix_rank(matrix, rtol=rcond), svdvals(matrix))
