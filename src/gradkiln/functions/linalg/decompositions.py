"""Factorisations, and what is read off the singular values."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import broadcast_to, cast, where
from gradkiln.core.dtypes import int64, is_complex, part_of
from gradkiln.core.node import Node, apply_many, stop_gradient
from gradkiln.core.shapes import broadcast_shapes
from gradkiln.functions.linalg.operands import check_matrices, inexact_matrices
from gradkiln.primitives.arrays.movement import size_value
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.complexes import factors
from gradkiln.primitives.complexes.parts import conjugate, real, squared_magnitude
from gradkiln.primitives.complexes.real_forms import once_each, real_form, through_real_form
from gradkiln.primitives.elementwise.arithmetic import absolute, maximum
from gradkiln.primitives.linalg import factorizations, pseudoinverse
from gradkiln.primitives.linalg import systems as systems
from gradkiln.primitives.linalg.matrices import as_column, columns, on_diagonal, transposed, triangle
from gradkiln.tensors.operands import node_of, promoted
from gradkiln.tensors.tensor import Tensor, read, wrap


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


def _adjoint(x: Node) -> Node:
    return conjugate(transposed(x))


def symmetric(function: str, data: Any, part: str | None = None) -> Node:
    """The mean of a matrix and its transpose, or else one triangle mirrored. Either has a true derivative."""
    x = inexact_matrices(function, data, square=True)
    if part is None:
        return x * 0.5 + _adjoint(x) * 0.5
    if part not in ("L", "U", "l", "u"):
        raise ValueError(f"{function}: got UPLO={part!r}; use 'L' or 'U' to read one triangle, or None for both")
    half = triangle(x, lower=part in "Ll")
    return where(on_diagonal(x.shape[-1]), cast(real(half), x.dtype), half + _adjoint(half))


def cholesky(x: Any, /, *, upper: bool = False) -> Tensor:
    """L with L @ Lᵀ = (x + xᵀ) / 2, or with `upper` its transpose. NaN unless that is positive definite."""
    factor = through_real_form(systems.cholesky, symmetric("cholesky", x))
    return wrap(factor if upper else _adjoint(factor))


def cholesky_of_triangle(x: Any, /, *, upper: bool = False) -> Tensor:
    """As NumPy's, which reads only the triangle that it returns."""
    return cholesky(wrap(symmetric("cholesky", x, "U" if upper else "L")), upper=upper)


def eigh(x: Any, /, UPLO: str | None = None) -> EighResult:
    """Increasing eigenvalues, and eigenvectors as columns, of (x + xᵀ) / 2 or of the triangle that `UPLO` names."""
    node = symmetric("eigh", x, UPLO)
    found = apply_many(factors.EIGH, [node]) if is_complex(node.dtype) else factorizations.eigh(node)
    return EighResult(*map(wrap, found))


def eigvalsh(x: Any, /, UPLO: str | None = None) -> Tensor:
    """The eigenvalues of `eigh`."""
    node = symmetric("eigvalsh", x, UPLO)
    return wrap(
        once_each(factorizations.eigh(real_form(node))[0]) if is_complex(node.dtype) else factorizations.eigh(node)[0]
    )


def qr(x: Any, /, mode: str = "reduced") -> QRResult:
    """Orthonormal columns Q and an upper triangle R with Q @ R = x. With mode="complete", Q is square."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f"qr: got mode={mode!r}; use 'reduced' or 'complete', and take .R for R alone")
    node = inexact_matrices("qr", x)
    primitive = factors.QR if is_complex(node.dtype) else factorizations.QR
    return QRResult(*map(wrap, apply_many(primitive, [node], {"complete": mode == "complete"})))


def svd(x: Any, /, full_matrices: bool = True) -> SVDResult:
    """U, decreasing S and Vh with (U * S) @ Vh = x. With `full_matrices`, U and Vh are completed to squares."""
    node = inexact_matrices("svd", x)
    primitive = factors.SVD if is_complex(node.dtype) else factorizations.SVD
    return SVDResult(*map(wrap, apply_many(primitive, [node], {"full": bool(full_matrices)})))


def singular_values(x: Node) -> Node:
    """A zero singular value is a kink, and gets the slope that `abs` has there."""
    if is_complex(x.dtype):
        return once_each(singular_values(real_form(x)))
    return absolute(factorizations.svd(x, full=False)[1])


def svdvals(x: Any, /) -> Tensor:
    """The singular values, in decreasing order."""
    return wrap(singular_values(inexact_matrices("svdvals", x)))


def _tolerance(function: str, x: Node, rtol: Any) -> Node:
    dtype = part_of(x.dtype)
    if rtol is None:
        tolerance = maximum(*[size_value(size, dtype) for size in x.shape[-2:]]) * np.finfo(dtype).eps
    else:
        tolerance = node_of(function, rtol, dtype)
    return broadcast_to(tolerance, broadcast_shapes(function, x.shape[:-2], tolerance.shape))


def pinv(x: Any, /, *, rtol: Any = None) -> Tensor:
    """The pseudo-inverse, ignoring singular values up to `rtol` (by default max(m, n) * eps) times the largest."""
    node = inexact_matrices("pinv", x)
    tolerance = _tolerance("pinv", node, rtol)
    stack = broadcast_to(node, tolerance.shape + node.shape[-2:])
    return wrap(through_real_form(lambda own: pseudoinverse.pinv(own, tolerance), stack))


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Tensor:
    """How many singular values exceed `rtol` (by default max(m, n) * eps) times the largest."""
    node = stop_gradient(inexact_matrices("matrix_rank", x))
    values = singular_values(node)
    threshold = columns(values, 0, min(values.shape[-1], 1)) * as_column(_tolerance("matrix_rank", node, rtol))
    return wrap(reduce_sum(cast(values > threshold, int64), [threshold.ndim - 1]))


def lstsq(a: Any, b: Any, /, rcond: Any = None) -> LstsqResult:
    """The shortest x that minimises |a @ x - b|, the sum of squares left in each column, and a's rank and `svdvals`.

    Singular values up to `rcond` (by default max(m, n) * eps) times the largest are ignored.
    """
    first, second = promoted("lstsq", a, b, floats=True, or_complex=True)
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
    return LstsqResult(
        solution, wrap(squared_magnitude(read(misfit))).sum(axis=-2), matrix_rank(matrix, rtol=rcond), svdvals(matrix)
    )
