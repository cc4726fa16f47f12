"""Linear systems, inverses, determinants, powers and the exponential."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from gradkiln.core.basics import broadcast_to, cast, reshape
from gradkiln.core.dtypes import is_complex
from gradkiln.core.node import Node, apply_many
from gradkiln.core.shapes import broadcast_shapes
from gradkiln.functions.linalg.operands import check_matrices, inexact_matrices
from gradkiln.primitives.arrays.movement import move_axis
from gradkiln.primitives.complexes import factors, real_forms
from gradkiln.primitives.complexes.real_forms import through_real_form
from gradkiln.primitives.elementwise.transcendental import exp
from gradkiln.primitives.linalg import determinants, exponential
from gradkiln.primitives.linalg import systems as systems
from gradkiln.primitives.linalg.matrices import as_column, identity_like, product, triangle
from gradkiln.tensors.arguments import derived
from gradkiln.tensors.operands import inexact, node_of, promoted
from gradkiln.tensors.tensor import Tensor, wrap


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def solve_stacks(function: str, solver: Callable[[Node, Node], Node], matrix: Any, sides: Any) -> Tensor:
    a, given = promoted(function, matrix, sides, floats=True, or_complex=True)
    size = check_matrices(function, a, square=True).shape[-1]
    b = as_column(given) if given.ndim == 1 else given
    if b.ndim < 2 or b.shape[-2] != size:
        raise ValueError(
            f"{function}: a matrix of shape {a.shape} does not match a right-hand side of shape {given.shape}; pass a "
            f"vector ({size},) or matrices (..., {size}, k), and b[..., None] for a stack of vectors"
        )
    stack = broadcast_shapes(function, a.shape[:-2], b.shape[:-2])
    if a.ndim == 2:  # One matrix for a whole stack is factored once.
        beside = move_axis(b, len(stack), 0)
        x = solver(a, reshape(beside, (size, math.prod(beside.shape[1:]))))
        x = move_axis(reshape(x, beside.shape), 0, len(stack))
    else:
        x = solver(broadcast_to(a, stack + a.shape[-2:]), broadcast_to(b, stack + b.shape[-2:]))
    return wrap(reshape(x, x.shape[:-1]) if given.ndim == 1 else x)


def solve(a: Any, b: Any, /) -> Tensor:
    """x with a @ x = b, where `b` is one vector or a stack of matrices. A singular matrix gives NaN."""
    return solve_stacks("solve", real_forms.solve, a, b)


def solve_with_triangle(matrix: Node, sides: Node, *, lower: bool, unit: bool = False) -> Node:
    if not is_complex(matrix.dtype):
        return systems.solve_triangular(matrix, sides, lower=lower, unit=unit)
    own = triangle(matrix, lower=lower, strict=unit)
    return real_forms.solve(own + identity_like(own) if unit else own, sides)


def solve_triangular(a: Any, b: Any, /, *, lower: bool = False, unit_diagonal: bool = False) -> Tensor:
    """`solve` for the upper or `lower` triangle of `a`; the rest is not read. A zero on the diagonal gives NaN."""
    solver = partial(solve_with_triangle, lower=bool(lower), unit=bool(unit_diagonal))
    return solve_stacks("solve_triangular", solver, a, b)


def inv(x: Any, /) -> Tensor:
    """The inverse. A singular matrix gives NaN."""
    return wrap(through_real_form(systems.inverse, inexact_matrices("inv", x, square=True)))


def det(x: Any, /) -> Tensor:
    """The determinant. Its derivatives of every order are right at real singular matrices too."""
    node = inexact_matrices("det", x, square=True)
    if not is_complex(node.dtype):
        return wrap(determinants.det(node))
    sign, logarithm = apply_many(factors.SLOGDET, [node])
    return wrap(sign * cast(exp(logarithm), node.dtype))


def slogdet(x: Any, /) -> SlogdetResult:
    """The determinant's sign and the logarithm of its size: 0 and -inf for a singular matrix."""
    node = inexact_matrices("slogdet", x, square=True)
    found = apply_many(factors.SLOGDET, [node]) if is_complex(node.dtype) else determinants.slogdet(node)
    return SlogdetResult(*map(wrap, found))


def matrix_power(x: Any, n: int, /) -> Tensor:
    """`x` multiplied by itself `n` times, by repeated squaring. A negative `n` inverts it first."""
    base = check_matrices("matrix_power", node_of("matrix_power", x), square=True)
    try:
        n = operator.index(n)
    except TypeError:
        raise TypeError(f"matrix_power: got the exponent {n!r}; pass a Python integer") from None
    if n < 0:
        base, n = through_real_form(systems.inverse, inexact(base)), -n
    result = base if n else identity_like(base)
    for bit in f"{n:b}"[1:]:
        result = product(result, result, base) if bit == "1" else product(result, result)
    return derived(base, result)


def expm(x: Any, /) -> Tensor:
    """The matrix exponential. A matrix that holds NaN or an infinity gives NaN."""
    return wrap(through_real_form(exponential.expm, inexact_matrices("expm", x, square=True)))
