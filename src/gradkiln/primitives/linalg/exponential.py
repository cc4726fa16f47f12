"""The matrix exponential, by Padé's approximant with scaling and squaring, and its derivatives of every order."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from gradkiln.core import derivatives
from gradkiln.core.basics import full, or_zeros, reshape, where
from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import pristine, setting
from gradkiln.core.dtypes import float32
from gradkiln.core.node import Node, Type, apply, scalar, stop_gradient
from gradkiln.core.primitive import Primitive
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_sum
from gradkiln.primitives.control.loops import while_loop
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.elementwise.arithmetic import absolute, ceil, is_finite
from gradkiln.primitives.elementwise.transcendental import log2, power
from gradkiln.primitives.linalg.matrices import as_column, identity_like, product, transposed
from gradkiln.primitives.linalg.systems import solve

_SINGLE, _DOUBLE = (7, 3.0), (13, 4.25)
"""The approximant's degree, and the size of matrix up to which it and its derivative are right to rounding."""


def expm(a: Node, *directions: Node) -> Node:
    """The exponential, differentiated once along each of `directions`."""
    return apply(EXPM, (a, *directions))


def _log_size(sizes: Node) -> Node:
    """The binary logarithm of the rate at which powers of a matrix grow, given its elements' `sizes`.

    The fourth and sixth powers bound that of all the even ones. For a matrix that is nearly triangular it is far below
    the norm, and each needless squaring would lose a bit.
    """
    sums, total, rates = full(sizes.shape[:-1], 1, sizes.dtype), scalar(0, sizes.dtype), []
    for exponent in range(1, 7):
        sums = reduce_sum(as_column(sums) * sizes, [sizes.ndim - 2])
        largest = reduce_max(sums, [sums.ndim - 1])
        sums, total = sums / as_column(where(largest > 0, largest, 1)), total + log2(largest)
        rates.append(total / exponent)
    return where(rates[3] > rates[5], rates[3], rates[5])


def _pade(a: Node, degree: int) -> Node:
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    square = product(a, a)
    fourth = product(square, square)
    powers = [square, fourth, product(fourth, square)]

    def even_polynomial(coefficients: Sequence[float]) -> Node:
        terms = [each * coefficient for each, coefficient in zip(powers * 2, coefficients[1:])]
        low = sum(terms[:3], identity_like(a) * coefficients[0])
        return low + product(powers[2], sum(terms[4:], terms[3])) if terms[3:] else low

    even, odd = even_polynomial(weights[::2]), product(a, even_polynomial(weights[1::2]))
    return solve(even - odd, odd * 2) + identity_like(a)


def _squaring(squarings: Node, running: Node, done: Node, x: Node) -> list[Node]:
    most = reduce_max(squarings, range(squarings.ndim))
    return [done + 1 < most, done + 1, where(done < squarings, product(x, x), x)]


def _pushed_forward(a: Node, direction: Node, *others: Node) -> list[Node]:
    return [or_zeros(derivatives.jvp([a], [direction], [_compose(a, *others)])[0], *a.type)]


def _compose(a: Node, *directions: Node) -> Node:
    if directions:
        with setting(observer=None):  # On placeholders, since a constant matrix would leave no graph to walk.
            return trace_body([a.type] * (len(directions) + 1), _pushed_forward)(a, *directions)[0]
    if 0 in a.shape:
        return a
    sizes = absolute(stop_gradient(a))
    degree, reach = _SINGLE if sizes.dtype == float32 else _DOUBLE
    excess = reshape(ceil(_log_size(sizes) - math.log2(reach)), (*a.shape[:-2], 1, 1))
    squarings = where(is_finite(excess) & (excess > 0), excess, 0)
    small = _pade(a * power(2, -squarings), degree)
    start = [reduce_max(squarings, range(a.ndim)) > 0, scalar(0, sizes.dtype), small]
    body = trace_body([node.type for node in (squarings, *start)], _squaring)
    return where(excess < math.inf, while_loop(body, [squarings], start)[2], math.nan)


@functools.lru_cache(maxsize=64)
def _traced(type_: Type, count: int) -> Body:
    with pristine():
        return trace_body([type_] * count, lambda *operands: [_compose(*operands)])


def _evaluate(*arrays: np.ndarray) -> np.ndarray:
    return _traced((arrays[0].shape, arrays[0].dtype), len(arrays)).evaluate(arrays)[0]


def _along(node: Node, direction: Node, position: int) -> Node:
    """The derivative by one operand. The result is linear in each direction, and their order does not matter."""
    a, *directions = node.inputs
    return expm(a, *[each for index, each in enumerate(directions, 1) if index != position], direction)


def _jvp(node: Node, tangents: Sequence[Node | None]) -> Node:
    first, *others = [_along(node, each, position) for position, each in enumerate(tangents) if each is not None]
    return sum(others, first)


EXPM = Primitive(
    "expm",
    lambda a, *directions: a.type,
    _evaluate,
    # These are all derivatives of the one number trace(expm(a)), so a cotangent is just another direction.
    vjp=lambda node, cotangent, position: transposed(_along(node, transposed(cotangent), position)),
    jvp=_jvp,
    linear_in=(slice(1, 2),),
    batch=batch_all("expm"),
    decompose=_compose,
)
