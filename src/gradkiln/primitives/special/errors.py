"""The tails of the error function and of the normal distribution, and their inverses."""

from __future__ import annotations

import math

from gradkiln.core.basics import where
from gradkiln.core.node import Node
from gradkiln.primitives.elementwise.arithmetic import rint
from gradkiln.primitives.elementwise.special import erf, polynomial
from gradkiln.primitives.elementwise.transcendental import exp, log, log1p, sqrt
from gradkiln.primitives.special import fits
from gradkiln.primitives.special.definition import Formula, at_most, define_special

_ROOT_HALF, _ROOT_PI = math.sqrt(0.5), math.sqrt(math.pi)
_CENTRAL = 0.5
"""Below this, 1 - erf(x) loses no digits."""


def _size(x: Node) -> Node:
    return where(x < 0, -x, x)


def _gaussian(x: Node, scale: float) -> Node:
    """exp(scale x²). The square of the leading bits is exact, so that its rounding is not magnified."""
    x = at_most(_size(x), 40)
    head = rint(x * 2.0**16) * 2.0**-16
    return exp(head * head * scale) * exp((x - head) * (x + head) * scale)


def _scaled_tail(x: Node) -> Node:
    """erfcx for x >= 0."""
    return polynomial(fits.ERFCX, 1 - 2 * fits.ERFCX_CENTRE / (x + fits.ERFCX_CENTRE)) / (x + 0.5)


def _erfc(x: Node) -> Node:
    return where(x < _CENTRAL, 1 - erf(x), _scaled_tail(x) * _gaussian(x, -1))


def _erfcx(x: Node) -> Node:
    return where(x < -27, exp(x * x), where(x < _CENTRAL, (1 - erf(x)) * _gaussian(x, 1), _scaled_tail(x)))


def _ndtr(x: Node) -> Node:
    z = x * -_ROOT_HALF
    return where(z < _CENTRAL, 1 - erf(z), _scaled_tail(z) * _gaussian(x, -0.5)) * 0.5


def _log_ndtr(x: Node) -> Node:
    scaled = _scaled_tail(at_most(_size(x), 1e300) * _ROOT_HALF) * 0.5
    return where(x < 0, log(scaled) - x * 0.5 * x, log1p(-scaled * _gaussian(x, -0.5)))


def _inverse(x: Node, tail: Node) -> Node:
    """erfinv(x), where `tail` is 1 - |x| with all its digits."""
    is_far = tail < math.exp(-fits.INVERSE_SEAM)
    w = -log(where(is_far, tail, tail * (2 - tail)))
    near = x * polynomial(fits.INVERSE_NEAR, w * (2 / fits.INVERSE_SEAM) - 1)
    low, high = fits.INVERSE_END**-0.25, fits.INVERSE_SEAM**-0.25
    far = sqrt(w) * polynomial(fits.INVERSE_FAR, (1 / sqrt(sqrt(w)) - low) * (2 / (high - low)) - 1)
    return where(is_far, where(x < 0, -far, far), near)


def _inverse_slope(y: Node, scale: float, factor: float) -> Node:
    half = exp(y * y * (scale / 2))  # The whole may overflow before it meets the factor.
    return half * factor * half


erfc = define_special("erfc", _erfc, lambda x: _gaussian(x, -1) * (-2 / _ROOT_PI))
erfcx = define_special("erfcx", _erfcx, None)
ndtr = define_special("ndtr", _ndtr, lambda x: _gaussian(x, -0.5) / math.sqrt(math.tau))
log_ndtr = define_special("log_ndtr", _log_ndtr, None)
erfinv: Formula = define_special(
    "erfinv", lambda x: _inverse(x, 1 - _size(x)), lambda x: _inverse_slope(erfinv(x), 1, _ROOT_PI / 2)
)
erfcinv: Formula = define_special(
    "erfcinv", lambda p: _inverse(1 - p, where(p < 1, p, 2 - p)), lambda p: _inverse_slope(erfcinv(p), 1, -_ROOT_PI / 2)
)
ndtri: Formula = define_special(
    "ndtri",
    lambda p: _inverse(p * 2 - 1, where(p < 0.5, p, 1 - p) * 2) * math.sqrt(2),
    lambda p: _inverse_slope(ndtri(p), 0.5, math.sqrt(math.tau)),
)
