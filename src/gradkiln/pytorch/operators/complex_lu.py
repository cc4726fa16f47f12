"""LU factors of complex matrices, with LAPACK's pivots. Determinants and the derivative of `solve` need them."""

from __future__ import annotations

from gradkiln.core.dtypes import int64
from gradkiln.functions import namespace as gk
from gradkiln.functions.linalg.systems import solve_triangular
from gradkiln.primitives.linalg.pivoted import order_of
from gradkiln.pytorch.operators.table import in_range, is_empty, typed
from gradkiln.tensors.tensor import Tensor, wrap
from gradkiln.transforms.control_flow import scan


def _eliminate(a: Tensor, at: Tensor) -> tuple[Tensor, Tensor]:
    """Clear one column below the diagonal, and keep the factors there."""
    rows, column = gk.arange(a.shape[-1]), gk.take(a, at, axis=-1)
    largest = gk.argmax(gk.where(rows >= at, abs(column.real) + abs(column.imag), -1), axis=-1)
    order = gk.where(rows == at, largest[..., None], gk.where(rows == largest[..., None], at, rows))
    a = gk.take_along_axis(a, order[..., None], axis=-2)
    row = gk.take(a, at, axis=-2)
    pivot = gk.take(row, at, axis=-1)[..., None]
    factors = (gk.take(a, at, axis=-1) / gk.where(pivot == 0, 1, pivot))[..., None]
    below = gk.where(rows == at, factors, a - factors * row[..., None, :])
    return gk.where((rows[:, None] > at) & (rows >= at), below, a), largest


def lu_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    """As `gk.linalg.lu_factor`."""
    if is_empty(a):
        return a, gk.zeros(a.shape[:-1], dtype=int64)
    lu, pivots = scan(_eliminate, a, gk.arange(a.shape[-1]))
    return lu, gk.moveaxis(pivots, 0, -1)


def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, adjoint: bool) -> Tensor:
    """The solution of a x = b, or of aᴴ x = b."""
    batch = gk.broadcast_shapes(lu.shape[:-2], b.shape[:-2])
    order = wrap(order_of(in_range(typed(pivots, int64), lu.shape[-1])))
    order, b = gk.broadcast_to(order, batch + order.shape[-1:]), gk.broadcast_to(b, batch + b.shape[-2:])
    if not adjoint:
        b = gk.take_along_axis(b, order[..., None], axis=-2)
        return solve_triangular(lu, solve_triangular(lu, b, lower=True, unit_diagonal=True), lower=False)
    lu = gk.conj(lu.mT)
    x = solve_triangular(lu, solve_triangular(lu, b, lower=True), lower=False, unit_diagonal=True)
    return gk.take_along_axis(x, gk.argsort(order, axis=-1)[..., None], axis=-2)
