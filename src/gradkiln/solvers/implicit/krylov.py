"""Linear systems that are solved by products with the matrix alone."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from gradkiln.core.context import setting
from gradkiln.core.dtypes import int64
from gradkiln.functions import namespace as gk
from gradkiln.functions.linalg.systems import solve_triangular
from gradkiln.solvers.failures import guarded, is_rejecting
from gradkiln.solvers.unknowns import Unknowns, as_floats, as_inexact, from_parts, norm, real_vector, require
from gradkiln.tensors.tensor import Tensor, read
from gradkiln.transforms.control_flow import while_loop
from gradkiln.transforms.custom.implicit import linear_solve, transpose_of

Operator = Callable[[Tensor], Tensor]
Cycle = Callable[[Operator, Operator, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""(matrix, preconditioner, residual of length 1, target, iterations left) -> a correction, and the iterations spent."""

_RTOL = 1e-5
_ITERATIONS_PER_UNKNOWN = 10
_RESTART = 20


def _conjugate_gradients(matrix: Operator, inverse: Operator, side: Tensor, target: Tensor, left: Tensor) -> Any:
    def step(state: Any) -> Any:
        count, x, residual, direction, before = state
        preconditioned = inverse(residual)
        product = residual @ preconditioned
        direction = preconditioned + product / before * direction
        image = matrix(direction)
        length = product / (direction @ image)
        return count + 1, x + length * direction, residual - length * image, direction, product

    zeros = gk.zeros_like(side)
    start = gk.zeros_like(left), zeros, side, zeros, gk.ones_like(target)
    count, x, *_ = while_loop(lambda state: (state[0] < left) & (state[2] @ state[2] > target * target), step, start)
    return x, count


def _minimal_residual(
    size: int, matrix: Operator, inverse: Operator, side: Tensor, target: Tensor, left: Tensor
) -> Any:
    """Arnoldi's process. Givens rotations, gathered in one matrix, keep its least-squares problem triangular."""
    positions = gk.arange(size + 1)

    def step(state: Any) -> Any:
        k, vector, basis, rotation, columns = state
        basis[k] = vector
        vector = matrix(inverse(vector))
        column = gk.zeros(size + 1, dtype=side.dtype)
        for _ in range(2):  # Once leaves an error as large as the cancellation.
            overlaps = gk.conj(basis @ gk.conj(vector))
            vector, column = vector - overlaps @ basis, column + overlaps
        height = norm(vector)
        column = rotation @ column
        diagonal = gk.hypot(abs(column[k]), height)
        cosine, sine, upper, lower = column[k] / diagonal, height / diagonal, rotation[k].copy(), rotation[k + 1].copy()
        rotation[k], rotation[k + 1] = gk.conj(cosine) * upper + sine * lower, cosine * lower - sine * upper
        columns[k] = gk.where(positions == k, diagonal, column)
        return k + 1, vector / gk.where(height > 0, height, 1), basis, rotation, columns

    identity = gk.eye(size + 1, dtype=side.dtype)
    start = gk.zeros_like(left), side, gk.zeros((size + 1, side.shape[0]), dtype=side.dtype), identity, identity
    k, _, basis, rotation, columns = while_loop(
        lambda own: (own[0] < size) & (abs(own[3][own[0], 0]) > target), step, start
    )
    return inverse(solve_triangular(columns.T, gk.where(positions < k, rotation[:, 0], 0)) @ basis), gk.ones_like(left)


def _in_complex_numbers(
    cycle: Cycle, matrix: Operator, inverse: Operator, side: Tensor, target: Tensor, left: Tensor
) -> Any:
    """The real form of a matrix also has the conjugates of its eigenvalues, which can make a restarted cycle stall."""

    def lifted(product: Operator) -> Operator:
        return lambda z: from_parts(product(real_vector(z)))

    correction, spent = cycle(lifted(matrix), lifted(inverse), from_parts(side), target, left)
    return real_vector(correction), spent


def _refine(cycle: Cycle, matrix: Operator, inverse: Operator, b: Tensor, x: Tensor, target: Tensor, limit: int) -> Any:
    """Run cycles until the true residual is small, or stops falling. Gives x, the iterations, and whether it failed."""

    def step(state: Any) -> Any:
        count, x, residual, length, _ = state
        correction, spent = cycle(matrix, inverse, residual / length, target / length, limit - count)
        x = x + length * correction
        residual = b - matrix(x)
        return count + spent, x, residual, norm(residual), length

    x = gk.where(gk.any(b != 0), x, 0)
    residual = b - matrix(x)
    start = gk.zeros((), dtype=int64), x, residual, norm(residual), gk.full_like(target, math.inf)
    count, x, _, length, _ = while_loop(
        lambda own: (own[0] < limit) & (own[3] > target) & (own[3] < own[4]), step, start
    )
    is_finite = gk.all(gk.isfinite(b))  # Otherwise NaN is the answer, as it is for a dense solve.
    return gk.where(is_finite, x, math.nan), count, is_finite & ~(length <= target)


def _operator(name: str, role: str, given: Any, unknowns: Unknowns) -> Operator:
    if callable(given):
        return unknowns.traced(given)
    matrix = as_inexact(given, unknowns.vector.dtype)
    if len(unknowns.shapes) != 1 or len(unknowns.shapes[0]) != 1 or matrix.shape != unknowns.shapes[0] * 2:
        raise ValueError(
            f"{name}: {role} has shape {matrix.shape} and b {', '.join(map(str, unknowns.shapes))}; pass a square "
            "matrix and one vector, or a function that gives the product. gk.vmap solves for several vectors"
        )
    return unknowns.traced(lambda x: matrix @ x)


def _solve(
    name: str,
    cycle_for: Callable[[Unknowns], Cycle],
    advice: str,
    A: Any,
    unknowns: Unknowns,
    x0: Any,
    rtol: Any,
    atol: Any,
    maxiter: Any,
    M: Any,
) -> tuple[Any, Tensor]:
    matrix = _operator(name, "A", A, unknowns)
    b, rejects, cycle = unknowns.vector, is_rejecting(), cycle_for(unknowns)
    inverse = (lambda x: x) if M is None else _operator(name, "M", M, unknowns)
    if read(unknowns.vector).type != read(b).type:
        raise TypeError(f"{name}: M gives a wider type than A and b have; convert it to theirs, or b to its own")
    limit = _ITERATIONS_PER_UNKNOWN * operator.index(b.size) if maxiter is None else operator.index(maxiter)
    relative, absolute = (gk.astype(as_floats(f"{name}: a tolerance", own), b.dtype) for own in (rtol, atol))
    require((relative >= 0) & (absolute >= 0), f"{name}: rtol and atol cannot be negative")
    guess = gk.zeros_like(b) if x0 is None else gk.astype(unknowns.raveled(x0, "x0"), b.dtype)
    message = f"{name}: the residual did not fall to the tolerance within maxiter={limit}; {advice}"

    def run(inverse: Operator, matrix: Operator, side: Tensor, guess: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        x, count, failed = _refine(cycle, matrix, inverse, side, guess, target, limit)
        return guarded(x, {message: failed}, rejects), gk.where(failed, gk.maximum(count, 1), 0)

    def first(matrix: Operator, side: Tensor) -> Any:
        return run(inverse, matrix, side, guess, gk.maximum(relative * norm(side), absolute))

    def again(inverse: Operator, matrix: Operator, side: Tensor) -> Tensor:
        """A tangent has a scale of its own, so the guess and `atol` say nothing about it."""
        target = gk.where(relative > 0, relative, _RTOL) * norm(side)
        return run(inverse, matrix, side, gk.zeros_like(side), target)[0]

    is_symmetric = cycle is _conjugate_gradients
    with setting(observer=None):  # A breakdown divides by zero, and is then reported as a failure.
        transposed = inverse if is_symmetric or M is None else transpose_of(inverse, b)
        x, info = linear_solve(
            name, matrix, b, first, partial(again, inverse), partial(again, transposed), is_symmetric
        )
    return unknowns.nested(x), info


def cg(
    A: Any, b: Any, x0: Any = None, *, rtol: Any = _RTOL, atol: Any = 0.0, maxiter: int | None = None, M: Any = None
) -> tuple[Any, Tensor]:
    """(x, info) with A x = b, by conjugate gradients, for an `A` that is positive definite, and symmetric or Hermitian.

    `A` is a matrix, or a function that gives its product with something shaped and nested like `b`. So is `M`, which
    approximates the inverse of `A`. It stops once the residual's norm is below `rtol` times b's, or `atol`.
    Each derivative is one more solve, and reaches `b` and whatever `A` closes over.

    If `maxiter` iterations (10 for each unknown) do not suffice it raises RuntimeError, so `info` is 0. Under
    `gk.rejecting_failures()`, x is then NaN and `info` counts the iterations.
    """
    advice = (
        "A must be symmetric and positive definite, or else use gmres. If it is, raise maxiter or rtol, use float64, "
        "or pass a preconditioner M"
    )
    return _solve("cg", lambda _: _conjugate_gradients, advice, A, Unknowns("cg", "b", b), x0, rtol, atol, maxiter, M)


def gmres(
    A: Any,
    b: Any,
    x0: Any = None,
    *,
    rtol: Any = _RTOL,
    atol: Any = 0.0,
    restart: int | None = None,
    maxiter: int | None = None,
    M: Any = None,
) -> tuple[Any, Tensor]:
    """(x, info) with A x = b for any regular `A`, by the generalised minimal residual method.

    It starts afresh after `restart` iterations (20), and `maxiter` counts those cycles. The rest is as for `cg`.
    """
    if restart is not None and operator.index(restart) < 1:
        raise ValueError(f"gmres: got restart={restart}; it must be at least 1")

    def cycle_for(unknowns: Unknowns) -> Cycle:
        count, is_complex = operator.index(unknowns.vector.size), all(unknowns.are_complex)
        cycle = partial(_minimal_residual, min(restart or _RESTART, count // 2 if is_complex else count))
        return partial(_in_complex_numbers, cycle) if is_complex else cycle

    advice = "A may be singular. If not, raise restart, maxiter or rtol, use float64, or pass a preconditioner M"
    return _solve("gmres", cycle_for, advice, A, Unknowns("gmres", "b", b), x0, rtol, atol, maxiter, M)
