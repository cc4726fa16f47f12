"""The factorisations of complex matrices that do not follow from real ones. Compiled code calls LAPACK for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from gradkiln.core.basics import where
from gradkiln.core.dtypes import part_of
from gradkiln.core.node import Node, Type, results, scalar
from gradkiln.core.primitive import Primitive, Rule
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.complexes.parts import conjugate, imag, join, real
from gradkiln.primitives.complexes.real_forms import solve
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.elementwise.kinks import divide_by_gap
from gradkiln.primitives.linalg import factorizations
from gradkiln.primitives.linalg.matrices import (
    as_column,
    as_row,
    diagonal,
    on_diagonal,
    product,
    transpose_of,
    transposed,
)


def _define(name: str, infer: Rule, function: Rule, jvp: Rule) -> Primitive:
    def evaluate(a: np.ndarray, **params: Any) -> list[np.ndarray]:  # Of a stack, so that each result is an array.
        return [own[0] for own in factorizations.of_finite(function)(a[None], **params)]

    return Primitive(name, infer, evaluate, vjp=transpose_of(jvp), jvp=jvp, batch=batch_all(name), many=True)


def _no_derivative(call: Node, *_: Any) -> NoReturn:
    name = call.primitive.name.removeprefix("complex_")
    raise TypeError(f"{name}: it has no derivative for complex matrices; svdvals, eigh, solve and pinv have")


def _slogdet_jvp(call: Node, tangents: Sequence[Node]) -> list[Node]:
    trace = reduce_sum(diagonal(solve(call.inputs[0], tangents[0])), [call.inputs[0].ndim - 2])
    turn = imag(trace)
    return [results(call)[0] * join(scalar(0, turn.dtype), turn), real(trace)]


def _eigh_jvp(call: Node, tangents: Sequence[Node]) -> list[Node]:
    """A vector's phase is arbitrary, and is taken not to turn."""
    values, vectors = results(call)
    inside = product(conjugate(transposed(vectors)), tangents[0], vectors)
    same = on_diagonal(values.shape[-1])
    gaps = where(same, 1, as_row(values) - as_column(values))
    turn = join(*[divide_by_gap(where(same, 0, part(inside)), gaps) for part in (real, imag)])
    return [real(diagonal(inside)), product(vectors, turn)]


def _infer_svd(a: Node, full: bool) -> list[Type]:
    left, (shape, dtype), right = factorizations.SVD.infer(a, full)
    return [left, (shape, part_of(dtype)), right]


SLOGDET = _define(
    "complex_slogdet",
    lambda a: [(a.shape[:-2], a.dtype), (a.shape[:-2], part_of(a.dtype))],
    np.linalg.slogdet,
    _slogdet_jvp,
)
EIGH = _define("complex_eigh", lambda a: [(a.shape[:-1], part_of(a.dtype)), a.type], np.linalg.eigh, _eigh_jvp)
SVD = _define("complex_svd", _infer_svd, lambda a, full: np.linalg.svd(a, full), _no_derivative)
QR = _define(
    "complex_qr",
    factorizations.QR.infer,
    lambda a, complete: np.linalg.qr(a, "complete" if complete else "reduced"),
    _no_derivative,
)
