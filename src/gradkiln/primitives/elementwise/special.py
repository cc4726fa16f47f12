"""The error function, and the logarithm of the gamma function with all its derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import where
from gradkiln.core.dtypes import float32
from gradkiln.core.node import Node, apply
from gradkiln.primitives.definition import batch_all, define_composite, define_elementwise
from gradkiln.primitives.elementwise.arithmetic import absolute, rint
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.transcendental import exp, log, sin

# The fits that gk_erf_f64 uses: erf(a) = a + a p(a²) below 1, and 1 - q(a - 1)⁸ above.
# fmt: off
_ERF_NEAR = (
    0.12837916709551256, -0.37612638903183343, 0.11283791670936949, -0.02686617064195855, 0.005223977596726496,
    -0.0008548325484237606, 0.00012055280461363872, -1.4924464664037002e-05, 1.6444134175982496e-06,
    -1.6183828168272254e-07, 1.3615819360810492e-08, -7.605828232612097e-10,
)
_ERF_FAR = (
    0.7935801874438461, -0.2617790418255843, -0.04045750261174919, 0.01871814427796794, 0.002603547057082238,
    -0.0012935950344556998, -2.531610337358714e-05, 5.086116739486064e-05, -4.522905005947657e-06,
    -4.0584536744613925e-08, -1.3370726693168707e-07, 1.9006090309462796e-08, 1.2823193628484974e-08,
    -5.562759498706387e-09, 1.1305324505398724e-09, -1.4293801591015825e-10, 1.1025409505183124e-11,
    -3.991446283373162e-13,
)
# fmt: on
BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""B₂, B₄, ...: enough for the asymptotic series to reach float64's precision from `LARGE` on."""
LARGE = 10
STIRLING = tuple(number / (2 * k * (2 * k - 1)) for k, number in enumerate(BERNOULLI, 1))


def polynomial(coefficients: Sequence[float], x: Any) -> Any:
    """Lowest power first, on nodes, arrays or numbers."""
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    return total + coefficients[0]


def _evaluate_erf(x: np.ndarray) -> np.ndarray:
    size = np.minimum(np.abs(x), 6)
    near = size + size * polynomial(_ERF_NEAR, size * size)
    far = 1 - np.square(np.square(np.square(polynomial(_ERF_FAR, size - 1))))
    return np.copysign(np.where(size < 1, near, far), x)


erf = define_elementwise(
    "erf",
    _evaluate_erf,
    "gk_erf_{t}({0})",
    lambda tangent, result, x: tangent * (exp(-(x * x)) * (2 / math.sqrt(math.pi))),
    cost=16,
)


def _power(x: Any, exponent: int) -> Any:
    return math.prod([x] * (exponent - 1), start=x)


def _zeta(exponent: int, x: Any) -> Any:
    """The sum of (x + k)**-exponent over k >= 0: some terms, then Euler and Maclaurin's formula for the rest.

    For an exponent of 1, where the sum diverges, this is minus the digamma function.
    """
    count = LARGE + exponent
    inverse = 1 / (x + count)
    corrections = [
        number * math.comb(exponent + 2 * k - 2, 2 * k - 1) / (2 * k) for k, number in enumerate(BERNOULLI, 1)
    ]
    total = _power(inverse, exponent) * (0.5 + inverse * polynomial(corrections, inverse * inverse))
    total += -log(x + count) if exponent == 1 else _power(inverse, exponent - 1) / (exponent - 1)
    for k in reversed(range(count)):
        total += _power(1 / (x + k), exponent)
    return total


@functools.cache
def series_at_two(terms: int) -> list[float]:
    """Taylor's coefficients of lgamma(2 + t) / t. For |t| <= 1/2 each term gains two bits."""
    return [1 - np.euler_gamma] + [(-1) ** k * _zeta(k, 2.0) / k for k in range(2, terms + 1)]


def _compose_lgamma(x: Node) -> Node:
    reflected = x < -0.5
    y = where(reflected, -x, x)
    # Small arguments step to 2 + t by Γ(y + 1) = y Γ(y), which keeps the zeros at 1 and 2 exact.
    nearest = rint(y)
    t = y - nearest
    steps = where(nearest < 1, absolute(y) * (y + 1), where(nearest < 2, y, 1))
    for k in range(2, LARGE):
        steps = where(nearest > k, steps * (t + k), steps)
    logarithm = log(where(y < LARGE, steps, y))
    small = t * polynomial(series_at_two(12 if x.dtype == float32 else 27), t)
    small += where(nearest < 2, -logarithm, logarithm)
    inverse = 1 / y
    correction = inverse * polynomial(STIRLING, inverse * inverse) + (math.log(math.tau) - 1) / 2
    direct = where(y < LARGE, small, (y - 0.5) * (logarithm - 1) + correction)
    mirrored = where(equal(y, nearest), math.inf, -log(absolute(sin(t * math.pi)) * (y / math.pi)) - direct)
    return where(reflected, mirrored, direct)


def _compose_polygamma(x: Node, order: int) -> Node:
    reflected = x < 0
    direct = _zeta(order + 1, where(reflected, 1 - x, x)) * float((-1) ** (order + 1) * math.factorial(order))
    # ψ(x) = ψ(1 - x) - π cot(πx), and each derivative of the cotangent is a polynomial in it.
    coefficients = np.array([0, math.pi])
    for _ in range(order):
        coefficients = np.convolve(coefficients[1:] * np.arange(1, len(coefficients)), [-math.pi, 0, -math.pi])
    t = x - rint(x)
    cotangent = sin((0.5 - absolute(t)) * math.pi) / sin(t * math.pi)
    if not order:  # At a negative integer the two sides have opposite signs. A zero's own sign chooses its side.
        cotangent, direct = where(equal(t, 0), math.nan, cotangent), where(equal(x, 0), -1 / x, direct)
    return where(reflected, direct * (-1) ** order - polynomial(coefficients.tolist(), cotangent), direct)


def lgamma(x: Node) -> Node:
    return apply(LGAMMA, (x,))


def polygamma(x: Node, order: int) -> Node:
    """Derivative number `order + 1` of lgamma."""
    return apply(POLYGAMMA, (x,), {"order": order})


LGAMMA = define_composite(
    "lgamma",
    lambda x: x.type,
    _compose_lgamma,
    partials=(lambda tangent, result, x: tangent * polygamma(x, 0),),
    batch=batch_all("lgamma"),
)
POLYGAMMA = define_composite(
    "polygamma",
    lambda x, order: x.type,
    _compose_polygamma,
    partials=(lambda tangent, result, x: tangent * polygamma(x, result.params["order"] + 1),),
    batch=batch_all("polygamma"),
)
