"""Eigenvalues, QR and singular values, and their derivatives."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import or_zeros, where, zeros
from gradkiln.core.node import Node, Type, apply_many, results, scalar, stop_gradient
from gradkiln.core.primitive import Primitive, Rule
from gradkiln.core.walk import Walk
from gradkiln.primitives.arrays.movement import concatenate, pad
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.elementwise.arithmetic import absolute
from gradkiln.primitives.linalg import conventions, routines
from gradkiln.primitives.linalg.matrices import (
    as_column,
    as_row,
    columns,
    diagonal,
    on_diagonal,
    product,
    rows,
    transpose_of,
    transposed,
    triangle,
)
from gradkiln.primitives.linalg.repeated import are_close, noise_floor, over_gap, pulled_over_gap, resolution, usage
from gradkiln.primitives.linalg.systems import solve_triangular


def of_finite(function: Callable[..., Sequence[np.ndarray]]) -> Rule:
    """LAPACK may raise or never return on NaN and infinity, so those matrices skip it and give NaN."""

    def evaluate(a: np.ndarray, *others: np.ndarray, **params: Any) -> list[np.ndarray]:
        finite = np.isfinite(a)
        if np.count_nonzero(finite) == a.size:
            return list(function(a, *others, **params))
        bad = ~finite.all((-2, -1))
        factors = list(function(np.where(bad[..., None, None], 0, a), *others, **params))
        for factor in factors:
            factor[bad] = np.nan
        return factors

    return evaluate


def _define(name: str, infer: Rule, function: Rule, routine: Rule, jvp: Rule, vjp: Rule, **fields: Any) -> Primitive:
    evaluate, batch = of_finite(function), batch_all(name)
    return Primitive(name, infer, evaluate, vjp=vjp, jvp=jvp, batch=batch, routine=routine, many=True, **fields)


def _symmetric_part(x: Node) -> Node:
    return (x + transposed(x)) * 0.5


def _skew_part(x: Node) -> Node:
    return (x - transposed(x)) * 0.5


def _column_sums(x: Node) -> Node:
    return reduce_sum(x, [x.ndim - 2])


def _turn(coupling: Node, gaps: Node, closed: Node) -> Node:
    """How each vector turns towards each other."""
    same = on_diagonal(gaps.shape[-1])
    return where(same, 0, over_gap(coupling, where(same, 1, gaps), closed & ~same))


class _Use(NamedTuple):
    """How a function uses each value and its vectors."""

    value_counts: Node
    vector_counts: Node
    sizes: Node  # Of the vectors' cotangents.


def _sizes(cotangent: Node) -> Node:
    return _column_sums(absolute(stop_gradient(cotangent)))


def _pulled_turn(coupling: Node, gaps: Node, closed: Node, use: Callable[[], _Use]) -> Node:
    """`_turn` in reverse."""

    def examine() -> tuple[Node, Node]:
        values, vectors, sizes = (as_row(each) + as_column(each) for each in use())
        return (values > 0) & (vectors > 0), sizes

    same = on_diagonal(gaps.shape[-1])
    return where(same, 0, pulled_over_gap(coupling, where(same, 1, gaps), closed & ~same, examine))


def _with_completion(tangent: Node, outward: Node, basis: Node) -> Node:
    """The tangent of an orthonormal basis, given that of its first columns and the part of it that leaves their span.

    The other columns are arbitrary within the space that they span, and are taken not to turn in it.
    """
    count = tangent.shape[-1]
    if count == basis.shape[-1]:
        return tangent
    rest = columns(basis, count, basis.shape[-1] - count)
    return concatenate(
        [tangent, -product(columns(basis, 0, count), product(transposed(outward), rest))], basis.ndim - 1
    )


def eigh(a: Node) -> list[Node]:
    """The matrix and its tangents must be symmetric."""
    return apply_many(EIGH, [a])


def _eigh_jvp(call: Node, tangents: Sequence[Node]) -> list[Node]:
    values, vectors = results(call)
    tangent = product(transposed(vectors), tangents[0], vectors)
    turn = _turn(_symmetric_part(tangent), as_row(values) - as_column(values), are_close(values))
    return [diagonal(tangent), product(vectors, turn)]


def _eigh_vjp(call: Node, cotangents: list[Node | None], needed: list[bool], walk: Walk) -> list[Node]:
    (values, vectors), (by_values, by_vectors) = results(call), cotangents
    terms = [] if by_values is None else [vectors * as_row(by_values)]
    if by_vectors is not None:

        def use() -> _Use:
            used_values, used_vectors = usage(call, walk, values=0)
            return _Use(used_values, _column_sums(used_vectors), _sizes(by_vectors))

        coupling = _skew_part(product(transposed(vectors), by_vectors))
        turn = _pulled_turn(coupling, as_row(values) - as_column(values), are_close(values), use)
        terms.append(product(vectors, turn))
    return [product(sum(terms[1:], terms[0]), transposed(vectors))]


EIGH = _define(
    "eigh",
    lambda a: [(a.shape[:-1], a.dtype), a.type],
    conventions.eigh,
    routines.eigh,
    _eigh_jvp,
    _eigh_vjp,
    asks_walk=True,
)


def qr(a: Node, *, complete: bool) -> list[Node]:
    return apply_many(QR, [a], {"complete": complete})


def _infer_qr(a: Node, complete: bool) -> list[Type]:
    *stack, height, width = a.shape
    inner = height if complete else min(height, width)
    return [((*stack, height, inner), a.dtype), ((*stack, inner, width), a.dtype)]


def _qr_jvp(call: Node, tangents: Sequence[Node]) -> list[Node]:
    (tangent,), (basis, upper) = tangents, results(call)
    count = min(tangent.shape[-2:])
    q, r = columns(basis, 0, count), rows(upper, 0, count)
    square = columns(r, 0, count)
    # Where a column depends on those before it, rounding alone decides the direction of its vector.
    sizes = absolute(stop_gradient(square))
    dependent = on_diagonal(count) & (sizes <= as_row(_column_sums(sizes)) * resolution(r.dtype))
    scaled = transposed(
        solve_triangular(transposed(where(dependent, 0, square)), transposed(columns(tangent, 0, count)), lower=True)
    )
    inside = product(transposed(q), scaled)
    below = triangle(inside, lower=True, strict=True)
    turn = below - transposed(below)
    by_r = triangle(product(transposed(q), tangent) - product(turn, r), lower=False)
    padding = [(0, 0)] * (tangent.ndim - 2) + [(0, upper.shape[-2] - count), (0, 0)]
    return [_with_completion(scaled - product(q, inside - turn), scaled, basis), pad(by_r, padding, scalar(0, r.dtype))]


QR = _define("qr", _infer_qr, conventions.qr, routines.qr, _qr_jvp, transpose_of(_qr_jvp))


def svd(a: Node, *, full: bool) -> list[Node]:
    return apply_many(SVD, [a], {"full": full})


def _infer_svd(a: Node, full: bool) -> list[Type]:
    *stack, height, width = a.shape
    count = min(height, width)
    shapes = (height, height if full else count), (count,), (width if full else count, width)
    return [((*stack, *shape), a.dtype) for shape in shapes]


def _svd_jvp(call: Node, tangents: Sequence[Node]) -> list[Node]:
    (tangent,), (left, values, right) = tangents, results(call)
    right, count = transposed(right), values.shape[-1]
    u, v = columns(left, 0, count), columns(right, 0, count)
    inside = product(transposed(u), tangent, v)
    sums, floor = as_row(values) + as_column(values), as_column(noise_floor(values))
    together = _turn(_symmetric_part(inside), as_row(values) - as_column(values), are_close(values))
    apart = _turn(_skew_part(inside), sums, sums <= floor)

    def side(basis: Node, own: Node, turn: Node, moved: Callable[[], Node]) -> Node:
        if own.shape[-2] == count:
            return product(own, turn)
        outward = over_gap(moved(), as_row(values), as_row(values) <= floor)
        return _with_completion(product(own, turn) + outward, outward, basis)

    by_u = side(left, u, together + apart, lambda: product(tangent, v) - product(u, inside))
    by_v = side(right, v, together - apart, lambda: product(transposed(tangent), u) - product(v, transposed(inside)))
    return [by_u, diagonal(inside), transposed(by_v)]


class _Side:
    """The left or right singular vectors, as columns, with their cotangent."""

    def __init__(self, basis: Node, cotangent: Node | None, count: Any, used: Callable[[], tuple[Node, Node]]) -> None:
        """`used` counts the uses of each value, and of each element of `basis`."""
        self.basis, self.cotangent, self.count, self.used = basis, cotangent, count, used
        self.vectors = self._own(basis)
        self.inside = (
            zeros((*basis.shape[:-2], count, count), basis.dtype)
            if cotangent is None
            else product(transposed(self.vectors), self._own(cotangent))
        )

    def _own(self, x: Node) -> Node:
        return columns(x, 0, self.count)

    def _rest(self, x: Node) -> Node:
        return columns(x, self.count, x.shape[-1] - self.count)

    def use(self, *, with_rest: bool = False) -> _Use:
        """With `with_rest`, the columns that complete the basis count towards every vector."""

        def each(x: Node) -> Node:
            return self._own(x) + as_column(reduce_sum(self._rest(x), [x.ndim - 1])) if with_rest else self._own(x)

        values, elements = self.used()
        return _Use(values, each(_column_sums(elements)), each(_sizes(or_zeros(self.cotangent, *self.basis.type))))

    def outward(self, values: Node) -> Node | None:
        """The cotangent of what leaves the vectors' span. The space outside it is that of a singular value of zero."""
        if self.cotangent is None or self.basis.shape[-2] == self.count:
            return None
        leaving = self._own(self.cotangent) - product(self.vectors, self.inside)
        if self.basis.shape[-1] != self.count:
            leaving -= product(self._rest(self.basis), product(transposed(self._rest(self.cotangent)), self.vectors))

        def examine() -> tuple[Node, Node]:
            use = self.use(with_rest=True)
            return as_row((use.value_counts > 0) & (use.vector_counts > 0)), as_row(use.sizes)

        return pulled_over_gap(leaving, as_row(values), as_row(values <= noise_floor(values)), examine)


def _svd_vjp(call: Node, cotangents: list[Node | None], needed: list[bool], walk: Walk) -> list[Node]:
    (left, values, right), (by_left, by_values, by_right) = results(call), cotangents
    count = values.shape[-1]
    if by_left is None and by_right is None:
        assert by_values is not None
        return [product(columns(left, 0, count) * as_row(by_values), rows(right, 0, count))]
    used = functools.cache(lambda: usage(call, walk, values=1))
    u = _Side(left, by_left, count, lambda: (used()[1], used()[0]))
    v = _Side(transposed(right), by_right and transposed(by_right), count, lambda: (used()[1], transposed(used()[2])))
    use = functools.cache(lambda: _Use(*map(operator.add, u.use(), v.use())))
    gaps, sums = as_row(values) - as_column(values), as_row(values) + as_column(values)
    inside = _pulled_turn(_skew_part(u.inside + v.inside), gaps, are_close(values), use)
    inside += _pulled_turn(_skew_part(u.inside - v.inside), sums, sums <= as_column(noise_floor(values)), use)
    if by_values is not None:
        inside = where(on_diagonal(count), as_row(by_values), inside)
    found = product(u.vectors, inside)
    if (outward := u.outward(values)) is not None:
        found += outward
    found = product(found, transposed(v.vectors))
    if (outward := v.outward(values)) is not None:
        found += product(u.vectors, transposed(outward))
    return [found]


SVD = _define("svd", _infer_svd, conventions.svd, routines.svd, _svd_jvp, _svd_vjp, asks_walk=True)
