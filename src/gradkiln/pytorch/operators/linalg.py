"""Linear algebra. Pivots count from 1, and `info` is 0 or the number of the row at which LAPACK would fail."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradkiln.core.dim import plain
from gradkiln.core.dtypes import float64, int64, is_complex
from gradkiln.functions import namespace as gk
from gradkiln.functions.linalg import decompositions, factored, systems
from gradkiln.functions.linalg.operands import inexact_matrices
from gradkiln.primitives.complexes.real_forms import real_form
from gradkiln.primitives.linalg.pivoted import order_of
from gradkiln.pytorch.operators import complexes
from gradkiln.pytorch.operators.creation import filled
from gradkiln.pytorch.operators.elementwise import scaled, sign_of
from gradkiln.pytorch.operators.factors import factored_by_pytorch
from gradkiln.pytorch.operators.table import Count, Real, common, in_range, require, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.control_flow import while_loop

_NOT_DEFINITE = "the factorization could not be completed because the input is not positive-definite"
_NOT_FINITE = "linalg.svd: the input matrix contains non-finite values"
_SINGULAR = "the input matrix is singular"


def _diagonal(a: Tensor) -> Tensor:
    return gk.diagonal(a, axis1=-2, axis2=-1)


def _identity_like(a: Tensor) -> Tensor:
    return gk.broadcast_to(gk.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)


@rule("_linalg_check_errors")
def _check_errors(info: Tensor, name: str, *, is_matrix: bool) -> None:
    require(info == 0, f"{name}: {_NOT_DEFINITE if 'cholesky' in name else _SINGULAR}")


def _has_failed(factor: Tensor) -> Tensor:
    return gk.any(gk.isnan(_diagonal(factor)), axis=-1)


def _first_bad_minor(a: Tensor, has_failed: Tensor, upper: bool) -> Tensor:
    """By bisection, which takes no step unless a matrix has failed."""
    rows = gk.arange(a.shape[-1])

    def halve(bounds: Any) -> Any:
        good, bad = bounds
        middle = (good + bad) // 2
        minor = gk.where(gk.maximum(rows, rows[:, None]) < middle[..., None, None], a, _identity_like(a))
        fails = _has_failed(decompositions.cholesky_of_triangle(minor, upper=upper))
        return gk.where(fails, good, middle), gk.where(fails, middle, bad)

    start = filled(has_failed.shape, 0, int64), typed(has_failed, int64) * a.shape[-1]
    return while_loop(lambda bounds: gk.any(bounds[1] - bounds[0] > 1), halve, start)[1]


@rule("cholesky")
def _cholesky(a: Tensor, upper: bool) -> Tensor:
    factor = decompositions.cholesky_of_triangle(a, upper=upper)
    require(~_has_failed(factor), f"cholesky: {_NOT_DEFINITE}")
    return factor


@rule("linalg_cholesky_ex")
def _cholesky_with_info(a: Tensor, *, upper: bool, check_errors: bool) -> Any:
    factor = _cholesky(a, upper) if check_errors else decompositions.cholesky_of_triangle(a, upper=upper)
    return factor, _first_bad_minor(a, _has_failed(factor), upper)


rule("cholesky_solve")(lambda b, factor, upper: factored.cho_solve((factor, not upper), b))


@rule("cholesky_inverse")
def _cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    require(_diagonal(factor) != 0, f"cholesky_inverse: {_SINGULAR}")
    return factored.cho_solve((factor, not upper), _identity_like(factor))


@rule("linalg_lu_factor_ex")
def _lu_factor(a: Tensor, *, pivot: bool = True, check_errors: bool = False) -> Any:
    rows, columns = a.shape[-2:]
    if plain(rows) != plain(columns):  # Zeros that make it square are never chosen as pivots.
        size = max(rows, columns)
        a = gk.pad(a, [*[(0, 0)] * (a.ndim - 2), (0, size - rows), (0, size - columns)])
    lu, pivots = (complexes if is_complex(a.dtype) else factored).lu_factor(a)
    lu = lu[..., :rows, :columns]
    is_zero = _diagonal(lu) == 0
    before = gk.sum(gk.cumsum(typed(is_zero, int64), axis=-1) == 0, axis=-1)
    if check_errors:
        require(~is_zero, f"lu_factor: {_SINGULAR}")
    return lu, pivots[..., : is_zero.shape[-1]] + 1, gk.where(gk.any(is_zero, axis=-1), before + 1, 0)


@rule("lu_unpack")
def _lu_unpack(lu: Tensor, pivots: Tensor, wants_factors: bool = True, wants_order: bool = True) -> Any:
    rows, size = lu.shape[-2], min(lu.shape[-2:])
    lower = gk.tril(lu[..., :size], k=-1) + gk.eye(rows, size, dtype=lu.dtype)
    factors = (lower, gk.triu(lu[..., :size, :])) if wants_factors else (None, None)
    if not wants_order:
        return None, *factors
    unmoved = gk.broadcast_to(gk.arange(size, rows), (*pivots.shape[:-1], rows - size))
    order = wrap(order_of(in_range(gk.concat([typed(pivots, int64) - 1, unmoved], axis=-1), rows)))
    return order[..., None, :] == gk.arange(rows)[:, None], *factors


rule("linalg_lu")(lambda a, *, pivot: _lu_unpack(*_lu_factor(a)[:2]))


@rule("linalg_lu_solve")
def _lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    if is_complex(lu.dtype):
        x = complexes.lu_solve(lu, pivots - 1, b if left else gk.conj(b.mT), adjoint=adjoint == left)
        return x if left else gk.conj(x.mT)
    x = factored.lu_solve((lu, pivots - 1), b if left else b.mT, trans=int(adjoint == left))
    return x if left else x.mT


def _are_vectors(a: Tensor, b: Tensor) -> bool:
    return b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])


def _failures_of_complex(a: Tensor, check_errors: bool) -> Tensor:
    """Each row is two in the real form."""
    return (_lu_factor(wrap(real_form(read(a))), check_errors=check_errors)[2] + 1) // 2


@rule("_linalg_solve_ex")
def _solve(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> Any:
    if is_complex(a.dtype):
        column = b[..., None] if _are_vectors(a, b) else b
        x = systems.solve(a, column) if left else systems.solve(a.mT, column.mT).mT
        # Only a derivative reads the factors, which are slower to find than the solution.
        return x[..., 0] if _are_vectors(a, b) else x, *_lu_factor(a)[:2], _failures_of_complex(a, check_errors)
    lu, pivots, info = _lu_factor(a, check_errors=check_errors)
    x = _lu_solve(lu, pivots, b[..., None])[..., 0] if _are_vectors(a, b) else _lu_solve(lu, pivots, b, left=left)
    return x, lu, pivots, info


@rule("linalg_inv_ex")
def _inverse(a: Tensor, *, check_errors: bool) -> Any:
    if is_complex(a.dtype):
        return systems.inv(a), _failures_of_complex(a, check_errors)
    lu, pivots, info = _lu_factor(a, check_errors=check_errors)
    return _lu_solve(lu, pivots, _identity_like(a)), info


def _for_a_determinant(a: Tensor, real: Real) -> tuple[Tensor, Tensor, Tensor]:
    """The permutation's sign, and the factors. PyTorch's derivative expects the transpose's, if real and contiguous."""
    lu, pivots, _ = _lu_factor(a.mT if real.arguments["A"].is_contiguous() and not is_complex(a.dtype) else a)
    exchanges = gk.sum(pivots != gk.arange(a.shape[-1]) + 1, axis=-1)
    return typed(1 - exchanges % 2 * 2, a.dtype), lu, pivots


@rule("_linalg_det")
def _determinant(a: Tensor, *, real: Real) -> Any:
    sign, lu, pivots = _for_a_determinant(a, real)
    return sign * gk.prod(_diagonal(lu), axis=-1), lu, pivots


@rule("_linalg_slogdet")
def _log_determinant(a: Tensor, *, real: Real) -> Any:
    sign, lu, pivots = _for_a_determinant(a, real)
    return sign * gk.prod(sign_of(_diagonal(lu)), axis=-1), gk.sum(gk.log(gk.abs(_diagonal(lu))), axis=-1), lu, pivots


@rule("linalg_solve_triangular")
def _solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    if left:
        return systems.solve_triangular(a, b, lower=not upper, unit_diagonal=unitriangular)
    return systems.solve_triangular(a.mT, b.mT, lower=upper, unit_diagonal=unitriangular).mT


@rule("triangular_solve")
def _triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unitriangular: bool) -> Any:
    x = systems.solve_triangular(a.mT if transpose else a, b, lower=upper == transpose, unit_diagonal=unitriangular)
    return x, gk.broadcast_to(a, x.shape[:-2] + a.shape[-2:])


@rule("_linalg_eigh")
def _eigh(a: Tensor, triangle: str, wants_vectors: bool) -> Any:
    if wants_vectors:
        values, vectors = factored_by_pytorch("eigh", decompositions.symmetric("eigh", a, triangle), triangle)
    else:
        values, vectors = decompositions.eigvalsh(a, triangle), None
    require(~gk.isnan(values), "linalg.eigh: the input matrix contains non-finite values")
    return values, vectors


@rule("_linalg_svd")
def _svd(a: Tensor, is_full: bool = False, wants_vectors: bool = True, *, driver: str | None = None) -> Any:
    require(gk.isfinite(a), _NOT_FINITE)
    if not wants_vectors:
        return None, decompositions.svdvals(a), None
    return tuple(factored_by_pytorch("svd", inexact_matrices("svd", a), is_full))


@rule("linalg_qr")
def _qr(a: Tensor, mode: str) -> Any:
    q, r = factored_by_pytorch("qr", inexact_matrices("qr", a), "reduced" if mode == "r" else mode)
    return None if mode == "r" else q, r


def _default_tolerance(a: Tensor) -> float:
    return float(np.finfo(a.dtype).eps) * max(a.shape[-2:])


@rule("linalg_pinv.atol_rtol_tensor")
def _pseudoinverse(a: Tensor, *, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    a = wrap(decompositions.symmetric("pinv", a, "L")) if hermitian else a
    require(gk.isfinite(a), _NOT_FINITE)
    u, values, vh = decompositions.svd(a, False)
    atol = typed(0 if atol is None else atol, float64)
    rtol = gk.where(atol > 0, 0, _default_tolerance(a)) if rtol is None else typed(rtol, float64)
    least = gk.maximum(atol[..., None], rtol[..., None] * values[..., :1])
    return gk.conj(vh.mT * gk.where(values > least, 1 / values, 0)[..., None, :] @ u.mT)


@rule("linalg_lstsq")
def _least_squares(a: Tensor, b: Tensor, rcond: float | None, *, driver: str | None, count: Count) -> Any:
    are_vectors, (rows, columns), driver = _are_vectors(a, b), a.shape[-2:], driver or "gelsy"
    require(gk.isfinite(a), "linalg.lstsq: the input matrix contains non-finite values")
    sides = b[..., None] if are_vectors else b
    a = gk.broadcast_to(a, gk.broadcast_shapes(a.shape[:-2], sides.shape[:-2]) + a.shape[-2:])
    x, residuals, rank, values = decompositions.lstsq(a, sides, 0.0 if driver == "gels" else rcond)
    if driver == "gels":
        require(rank == min(rows, columns), "linalg.lstsq: the input matrix does not have full rank")
    has_residuals = rows > columns and (driver == "gels" or (driver != "gelsy" and not count(gk.any(rank < columns))))
    return (
        x[..., 0] if are_vectors else x,
        residuals if has_residuals else None,
        None if driver == "gels" else rank,
        values if driver in ("gelsd", "gelss") else None,
    )


@rule("linalg_householder_product")
def _householder_product(reflectors: Tensor, factors: Tensor) -> Tensor:
    product = _identity_like(reflectors)
    vectors = gk.tril(reflectors, k=-1) + product
    for number in reversed(range(factors.shape[-1])):
        vector = vectors[..., number, None]
        product = product - factors[..., number, None, None] * vector * (vector.mT @ product)
    return product


rule("linalg_matrix_exp")(lambda a: systems.expm(a))
rule("linalg_cross")(lambda x, y, *, dim: gk.cross(*gk.broadcast_arrays(*common(x, y)), axis=dim))


rule("mm", "bmm", "mv", "dot")(lambda x, y: gk.matmul(x, y))
rule("vdot")(lambda x, y: gk.matmul(gk.conj(x), y))


def _added(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """With a `beta` of 0, not even a NaN in `x` counts."""
    product = scaled(product, alpha)
    return product if type(beta) in (int, float, bool, complex) and beta == 0 else product + scaled(x, beta)


rule("addmm", "baddbmm", "addmv")(lambda x, a, b, *, beta, alpha: _added(x, gk.matmul(a, b), beta, alpha))
rule("addbmm")(lambda x, a, b, *, beta, alpha: _added(x, gk.einsum("nij,njk->ik", a, b), beta, alpha))
