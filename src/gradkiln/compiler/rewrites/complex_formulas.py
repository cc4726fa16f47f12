"""Elementwise functions of x + iy, on the two parts. On a branch cut, the sign of a zero chooses the side."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from gradkiln.core.basics import where
from gradkiln.core.node import Node, scalar
from gradkiln.core.structure import uniform_value
from gradkiln.primitives.elementwise.arithmetic import absolute, copysign, is_infinite, maximum, minimum
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.transcendental import (
    asinh,
    atan2,
    cos,
    cosh,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    sin,
    sinh,
    sqrt,
    tanh,
)

Pair = tuple[Node, Node]
_LARGEST_WHOLE_POWER = 99  # As in NumPy, which multiplies up to here.


def _times(factor: Node, other: Node) -> Node:
    """The product, which is zero where `other` is, even if `factor` has overflowed."""
    return where(equal(other, 0), other * copysign(1, factor), factor * other)


def _multiply(x: Node, y: Node, u: Node, v: Node) -> Pair:
    return x * u - y * v, x * v + y * u


def _divide(x: Node, y: Node, u: Node, v: Node) -> Pair:
    """Smith's form, which squares nothing."""
    is_wide, is_zero = absolute(u) >= absolute(v), equal(u, 0) & equal(v, 0)
    large, small = where(is_wide, u, v), where(is_wide, v, u)
    ratio = where(is_zero, 0, small / large)
    divisor = where(is_zero, 0, large + small * ratio)
    return where(is_wide, x + y * ratio, x * ratio + y) / divisor, where(
        is_wide, y - x * ratio, y * ratio - x
    ) / divisor


def _exp(x: Node, y: Node) -> Pair:
    size, is_nothing = exp(x), equal(x, -math.inf)
    return where(is_nothing, 0, size * cos(y)), where(is_nothing, 0, _times(size, sin(y)))


def _expm1(x: Node, y: Node) -> Pair:
    half = sin(y * 0.5)
    return expm1(x) * cos(y) - half * half * 2, _exp(x, y)[1]


def _log(x: Node, y: Node) -> Pair:
    large, small, size = maximum(absolute(x), absolute(y)), minimum(absolute(x), absolute(y)), hypot(x, y)
    near = log1p((large - 1) * (large + 1) + small * small) * 0.5
    return where((size > 0.7) & (size < 1.7), near, log(size)), atan2(y, x)


def _log1p(x: Node, y: Node) -> Pair:
    size, angle = _log(x + 1, y)
    return where(hypot(x, y) < 0.5, log1p(x * (x + 2) + y * y) * 0.5, size), angle


def _scaled_log(base: float) -> Callable[[Node, Node], Pair]:
    def scaled(x: Node, y: Node) -> Pair:
        size, angle = _log(x, y)
        return size / math.log(base), angle / math.log(base)

    return scaled


def _sqrt(x: Node, y: Node) -> Pair:
    large = sqrt(absolute(x) * 0.5 + hypot(x, y) * 0.5)
    small = where(is_infinite(y), math.inf, where(equal(large, 0), 0, absolute(y) / (large * 2)))
    return where(x < 0, small, large), copysign(where(x < 0, large, small), y)


def _power(x: Node, y: Node, u: Node, v: Node) -> Pair:
    whole, rest = (None if own.value is None else uniform_value(own.value) for own in (u, v))
    if rest == 0 and whole is not None and 0 < abs(whole) <= _LARGEST_WHOLE_POWER and whole % 1 == 0:
        found = x, y
        for bit in f"{int(abs(whole)):b}"[1:]:
            found = _multiply(*found, *found)
            found = _multiply(*found, x, y) if bit == "1" else found
        return found if whole > 0 else _divide(scalar(1, x.dtype), scalar(0, x.dtype), *found)
    first, second = _exp(*_multiply(*_log(x, y), u, v))
    is_one, at_zero = equal(u, 0) & equal(v, 0), where(u > 0, scalar(0, x.dtype), math.nan)
    is_zero = equal(x, 0) & equal(y, 0)
    return where(is_one, 1, where(is_zero, at_zero, first)), where(is_one, 0, where(is_zero, at_zero, second))


def _sinh(x: Node, y: Node) -> Pair:
    return sinh(x) * cos(y), _times(cosh(x), sin(y))


def _cosh(x: Node, y: Node) -> Pair:
    return cosh(x) * cos(y), _times(sinh(x), sin(y))


def _tanh(x: Node, y: Node) -> Pair:
    """Numerator and denominator are over cosh²x, so neither overflows."""
    slope, inverse, sine, cosine = tanh(x), 1 / cosh(x), sin(y), cos(y)
    divisor = slope * slope + (cosine * inverse) * (cosine * inverse)
    return slope / divisor, sine * cosine * inverse * inverse / divisor


# Kahan's forms, from the roots of 1 - z and 1 + z.
def _asin(x: Node, y: Node) -> Pair:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return atan2(x, a * c - b * d), asinh(a * d - b * c)


def _acos(x: Node, y: Node) -> Pair:
    (a, b), (c, d) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return atan2(a, c) * 2, asinh(c * b - d * a)


def _acosh(x: Node, y: Node) -> Pair:
    (a, b), (c, d) = _sqrt(x - 1, y), _sqrt(x + 1, y)
    return asinh(a * c + b * d), atan2(b, c) * 2


def _atanh(x: Node, y: Node) -> Pair:
    distance = hypot(1 - absolute(x), y)
    size = copysign(log1p(absolute(x) / distance * 4 / distance) * 0.25, x)
    is_far = distance > math.sqrt(np.finfo(x.dtype).max) / 4
    return size, where(is_far, copysign(math.pi / 2, y), atan2(y * 2, (1 - x) * (1 + x) - y * y) * 0.5)


def _turned(function: Callable[[Node, Node], Pair]) -> Callable[[Node, Node], Pair]:
    """f(iz) / i, which takes a hyperbolic function to the circular one, and an odd circular one back."""

    def turned(x: Node, y: Node) -> Pair:
        first, second = function(-y, x)
        return second, -first

    return turned


FORMULAS: dict[str, Callable[..., Pair]] = {
    "multiply": _multiply,
    "divide": _divide,
    "pow": _power,
    "sqrt": _sqrt,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "log2": _scaled_log(2),
    "log10": _scaled_log(10),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _turned(_sinh),
    "cos": lambda x, y: _cosh(-y, x),
    "tan": _turned(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _turned(_atanh),
    "asinh": _turned(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
}
