"""Bessel functions of orders 0 and 1: power series up to a seam, and fits to their scaled forms beyond it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from gradkiln.core.basics import where
from gradkiln.core.node import Node
from gradkiln.primitives.elementwise.arithmetic import absolute
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.special import polynomial
from gradkiln.primitives.elementwise.transcendental import cos, exp, log, sin, sqrt
from gradkiln.primitives.special import fits
from gradkiln.primitives.special.definition import define_special

_SMALLEST_TERM = 1e-19
_OVERFLOWED = 720
"""From here on I is infinite."""


def _harmonic(count: int) -> float:
    return math.fsum(1 / k for k in range(1, count + 1))


def _series(order: int, x: Node, sign: int, seam: float, weight: Callable[[int], float] = lambda k: 1) -> Node:
    """J with a `sign` of -1, and I with 1, unless the terms are given weights."""
    coefficients: list[float] = []
    while not coefficients or abs(coefficients[-1]) * (seam / 2) ** (2 * len(coefficients) - 2) > _SMALLEST_TERM:
        k = len(coefficients)
        coefficients.append(sign**k / (math.factorial(k) * math.factorial(k + order)))
    total = polynomial([each * weight(k) for k, each in enumerate(coefficients)], x * x * 0.25)
    return total * (x * 0.5) if order else total


def _logarithmic_series(order: int, x: Node, sign: int, seam: float) -> Node:
    """Y π / 2 with a `sign` of -1. With 1 it is -K0 or K1."""
    logarithm = log(where(equal(x, 0), 1, x) if order else x) + (np.euler_gamma - math.log(2))
    total = logarithm * _series(order, x, sign, seam)
    total -= _series(order, x, sign, seam, lambda k: (_harmonic(k) + _harmonic(k + order)) / 2)
    return total + sign / (x + 0) if order else total  # Adding zero turns -0 into 0.


def _waves(order: int, x: Node) -> tuple[Node, Node]:
    """J and Y beyond the seam. Only x itself is reduced to an angle, which is done exactly."""
    t, tables = 2 * fits.J_SEAM / x - 1, [(fits.H0_REAL, fits.H0_IMAGINARY), (fits.H1_REAL, fits.H1_IMAGINARY)]
    real, imaginary = (polynomial(table, t) for table in tables[order])
    ends = equal(x, math.inf)
    sine, cosine, root = sin(x), cos(x), sqrt(x)
    first, second = real * cosine - imaginary * sine, real * sine + imaginary * cosine
    return where(ends, 0, first / root), where(ends, 0, second / root)


def _j(order: int, x: Node) -> Node:
    size = where(x < 0, -x, x)
    far = _waves(order, size)[0]
    return where(size < fits.J_SEAM, _series(order, x, -1, fits.J_SEAM), where(x < 0, -far, far) if order else far)


def _y(order: int, x: Node) -> Node:
    near = _logarithmic_series(order, x, -1, fits.J_SEAM) * (2 / math.pi)
    return where(x < fits.J_SEAM, near, _waves(order, x)[1])


def _i(order: int, scaled: bool, x: Node) -> Node:
    size = where(x < 0, -x, x)
    near = _series(order, x, 1, fits.I_SEAM)
    far = polynomial((fits.I0, fits.I1)[order], 2 * fits.I_SEAM / size - 1) / sqrt(size)
    if scaled:
        near = near * exp(-absolute(x))
    else:
        half = exp(size * 0.5)  # The whole overflows before the result does.
        far = where(size > _OVERFLOWED, exp(size), far * half * half)
    return where(size < fits.I_SEAM, near, where(x < 0, -far, far) if order else far)


def _k(order: int, scaled: bool, x: Node) -> Node:
    near = _logarithmic_series(order, x, 1, fits.K_SEAM) * (1 if order else -1)
    inverse = 1 / sqrt(x)
    far = polynomial((fits.K0, fits.K1)[order], inverse * (2 * math.sqrt(fits.K_SEAM)) - 1) * inverse
    return where(x < fits.K_SEAM, near * exp(x) if scaled else near, far if scaled else far * exp(-x))


j1 = define_special("j1", partial(_j, 1), None)
j0 = define_special("j0", partial(_j, 0), lambda x: -j1(x))
y1 = define_special("y1", partial(_y, 1), None)
y0 = define_special("y0", partial(_y, 0), lambda x: -y1(x))
i1 = define_special("i1", partial(_i, 1, False), None)
i0 = define_special("i0", partial(_i, 0, False), i1)
k1 = define_special("k1", partial(_k, 1, False), None)
k0 = define_special("k0", partial(_k, 0, False), lambda x: -k1(x))
i0e = define_special("i0e", partial(_i, 0, True), None)
i1e = define_special("i1e", partial(_i, 1, True), None)
k0e = define_special("k0e", partial(_k, 0, True), None)
k1e = define_special("k1e", partial(_k, 1, True), None)
