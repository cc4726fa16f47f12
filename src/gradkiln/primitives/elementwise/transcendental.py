"""Roots, powers, exponentials and trigonometry. Names that begin with gk_ are the back end's inline routines."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradkiln.core.basics import where
from gradkiln.core.dtypes import is_complex
from gradkiln.core.node import Node
from gradkiln.core.primitive import Rule
from gradkiln.primitives.definition import Elementwise, define_elementwise
from gradkiln.primitives.elementwise.kinks import with_kink
from gradkiln.primitives.elementwise.logic import equal

INLINE_COST = 16
"""That of a polynomial routine, which vectorises. What costs more is a call to libm."""


def _inline(name: str, evaluate: Rule, *partials: Rule, **fields: Any) -> Elementwise:
    operands = ", ".join(f"{{{position}}}" for position in range(len(partials)))
    return define_elementwise(name, evaluate, f"gk_{name}_{{t}}({operands})", *partials, cost=INLINE_COST, **fields)


_SIGMOID_NUMBERS = {size: (np.array(40, f"f{size}"), np.array(1, f"f{size}")) for size in (4, 8)}
"""As arrays, which NumPy takes twice as quickly as Python's numbers."""


def _sigmoid(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    # 1 / (1 + exp(-x)) would overflow to 0 where the true value is still a subnormal. From 40 on it rounds to 1.
    limit, one = _SIGMOID_NUMBERS[x.itemsize]
    odds = np.exp(np.minimum(x, limit, out=out), out)
    odds /= odds + one
    return odds


def _expm1(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """NumPy gives NaN for most complex infinities."""
    if not is_complex(x.dtype):
        return np.expm1(x, out)
    return np.positive(np.where(np.isfinite(x), np.expm1(x), np.exp(x) - 1), out)


def _log1p(x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """NumPy adds 1 to a complex number first, and so loses the real part near 0."""
    if not is_complex(x.dtype):
        return np.log1p(x, out)
    found = np.array(np.log1p(x))
    found.real = np.where(abs(x) < 0.5, np.log1p(x.real * (x.real + 2) + x.imag * x.imag) / 2, found.real)
    return np.positive(found, out)


sqrt = define_elementwise(
    "sqrt", np.sqrt, "sqrt{f}({0})", lambda tangent, result, x: tangent / (result + result), cost=6
)
exp = _inline("exp", np.exp, lambda tangent, result, x: tangent * result)
expm1 = _inline("expm1", _expm1, lambda tangent, result, x: tangent * exp(x), fills=True)
log = _inline("log", np.log, lambda tangent, result, x: tangent / x)
log1p = _inline("log1p", _log1p, lambda tangent, result, x: tangent / (1 + x), fills=True)
tanh = _inline("tanh", np.tanh, lambda tangent, result, x: tangent * (1 - result * result))
sigmoid = _inline("sigmoid", _sigmoid, lambda tangent, result, x: tangent * (result * (1 - result)), fills=True)

log2 = _inline("log2", np.log2, lambda tangent, result, x: tangent / (x * math.log(2)))
log10 = _inline("log10", np.log10, lambda tangent, result, x: tangent / (x * math.log(10)))
sin: Elementwise = _inline("sin", np.sin, lambda tangent, result, x: tangent * cos(x))
cos: Elementwise = _inline("cos", np.cos, lambda tangent, result, x: -tangent * sin(x))
tan = _inline("tan", np.tan, lambda tangent, result, x: tangent * (1 + result * result))
asin = _inline("asin", np.arcsin, lambda tangent, result, x: tangent / sqrt((1 - x) * (1 + x)))
acos = _inline("acos", np.arccos, lambda tangent, result, x: -tangent / sqrt((1 - x) * (1 + x)))
atan = _inline("atan", np.arctan, lambda tangent, result, x: tangent / (1 + x * x))
sinh: Elementwise = _inline("sinh", np.sinh, lambda tangent, result, x: tangent * cosh(x))
cosh: Elementwise = _inline("cosh", np.cosh, lambda tangent, result, x: tangent * sinh(x))
asinh = _inline("asinh", np.arcsinh, lambda tangent, result, x: tangent / _root_of_one_more(x))
acosh = _inline("acosh", np.arccosh, lambda tangent, result, x: tangent / (sqrt(x - 1) * sqrt(x + 1)))
atanh = _inline("atanh", np.arctanh, lambda tangent, result, x: tangent / ((1 - x) * (1 + x)))


def _root_of_one_more(x: Node) -> Node:
    return sqrt(1 + x * 1j) * sqrt(1 - x * 1j) if is_complex(x.dtype) else hypot(x, 1)


def _direction(side: Node, length: Node) -> Node:
    """side / length, and zero at the origin."""
    return side / where(equal(length, 0), 1, length)


def _over_square(side: Node, length: Node) -> Node:
    return side / length / length


hypot: Elementwise = define_elementwise(
    "hypot",
    np.hypot,
    "gk_hypot_{t}({0}, {1})",
    cost=INLINE_COST,
    **with_kink(
        2,
        lambda tangent, result, x, y: tangent * _direction(x, result),
        lambda tangent, result, x, y: tangent * _direction(y, result),
    ),
)
atan2 = _inline(
    "atan2",
    np.arctan2,
    lambda tangent, result, y, x: tangent * _over_square(x, hypot(x, y)),
    lambda tangent, result, y, x: -tangent * _over_square(y, hypot(x, y)),
)


def _power_by_base(tangent: Node, result: Node, base: Node, exponent: Node) -> Node:
    # x**0 is flat at 0 too, where exponent * x**-1 would be 0 * inf.
    if exponent.value is None or not exponent.value.all():
        base = where(equal(base, 0) & equal(exponent, 0), 1, base)
    return tangent * (exponent * power(base, exponent - 1))


power: Elementwise = define_elementwise(
    "pow",
    np.power,
    {"f": "pow{f}({0}, {1})", "iu": "gk_power_u64((uint64_t){0}, (uint64_t){1})"},
    _power_by_base,
    lambda tangent, result, base, exponent: tangent * (result * log(where(equal(base, 0), 1, base))),
    cost=100,
)
