"""Functions of one element at a time. Their operands broadcast and are promoted to one type."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core import basics, dtypes
from gradkiln.core.basics import cast, require_real
from gradkiln.core.dtypes import (
    family,
    float64,
    int8,
    is_bool,
    is_complex,
    is_differentiable,
    is_float,
    is_integer,
    is_signed,
    uint64,
)
from gradkiln.core.node import Node
from gradkiln.core.shapes import broadcast_shapes
from gradkiln.functions import stable
from gradkiln.primitives.complexes import parts
from gradkiln.primitives.control.host import check
from gradkiln.primitives.definition import ON_COMPLEX
from gradkiln.primitives.elementwise import arithmetic, logic, transcendental
from gradkiln.tensors.arguments import accepts_dim, derived, viewed
from gradkiln.tensors.lenses import Part
from gradkiln.tensors.operands import inexact, is_weak, node_of, promoted, stored_node
from gradkiln.tensors.tensor import Tensor, read, wrap

__all__ = [
    "abs", "acos", "acosh", "add", "angle", "asin", "asinh", "atan", "atan2", "atanh", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "cbrt", "ceil", "clip", "conj",
    "copysign", "cos", "cosh", "deg2rad", "divide", "equal", "exp", "exp2", "expm1", "floor", "floor_divide", "fmax",
    "fmin", "fmod", "greater", "greater_equal", "hypot", "imag", "isclose", "isfinite", "isinf", "isnan", "isneginf",
    "isposinf", "less", "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "multiply", "nan_to_num", "negative", "nextafter", "not_equal",
    "positive", "pow", "rad2deg", "real", "reciprocal", "relu", "remainder", "rint", "round", "rsqrt", "sigmoid",
    "sign", "signbit", "sin", "sinc", "sinh", "softplus", "sqrt", "square", "subtract", "tan", "tanh", "trunc",
]  # fmt: skip

Unary = Callable[[Any], Tensor]
Binary = Callable[[Any, Any], Tensor]

_ALSO_ON_COMPLEX = frozenset(
    ["abs", "exp2", "isfinite", "isinf", "isnan", "logical_not", "positive", "reciprocal", "rsqrt", "sign", "square"]
)
_UNROLLED_POWERS = (1, 2, 3, 4)  # Further products would cost accuracy.


def _named(function: Any, name: str, summary: str) -> Any:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = summary
    return function


def _refusing_complex(name: str, rule: Callable[..., Node]) -> Callable[..., Node]:
    if name in ON_COMPLEX or name in _ALSO_ON_COMPLEX:
        return rule
    return lambda x, *others: rule(require_real(name, x), *others)


def _unary(name: str, rule: Callable[[Node], Node], summary: str) -> Unary:
    rule = _refusing_complex(name, rule)

    def function(x: Any, /) -> Tensor:
        node = node_of(name, x)
        return derived(node, rule(node))

    return _named(function, name, summary)


def _real(name: str, rule: Callable[[Node], Node], summary: str) -> Unary:
    rule = _refusing_complex(name, rule)

    def function(x: Any, /) -> Tensor:
        return wrap(rule(inexact(node_of(name, x))))

    return _named(function, name, f"{summary} Integers become the default float type.")


def _by_parts(rule: Callable[[Node], Node], combine: Callable[[Node, Node], Node]) -> Callable[[Node], Node]:
    return lambda x: combine(rule(parts.real(x)), rule(parts.imag(x))) if is_complex(x.dtype) else rule(x)


def _combine(name: str, rule: Callable[..., Node], nodes: list[Node]) -> Tensor:
    try:
        return wrap(rule(*nodes))
    except ValueError:
        broadcast_shapes(name, *[node.shape for node in nodes])  # Speaks of the user's function, not of a part of it.
        raise


def _binary(name: str, rule: Callable[[Node, Node], Node], summary: str, *, floats: bool = False) -> Binary:
    rule = _refusing_complex(name, rule)

    def function(x1: Any, x2: Any, /) -> Tensor:
        return _combine(name, rule, promoted(name, x1, x2, floats=floats, or_complex=True))

    return _named(function, name, summary)


def _comparable(name: str, x1: Any, x2: Any) -> list[Node]:
    """Nodes of one type that are ordered as the operands are, even where no integer type holds both."""
    try:
        nodes = promoted(name, x1, x2)
    except OverflowError:  # A Python integer outside the other's type lies to one side of all its values.
        if type(x1) is type(x2):
            raise
        return [
            basics.full((), (x > 0) - (x < 0), int8) if type(x) is int else basics.zeros(node_of(name, x).shape, int8)
            for x in (x1, x2)
        ]
    if nodes[0].dtype is not float64 or {_kind(x1), _kind(x2)} != {"i", "u"}:
        return nodes
    first, second = node_of(name, x1), node_of(name, x2)  # A signed type and uint64, which float64 would round.
    return [
        basics.where(first < 0, 0, basics.where(second < 0, 1, cast(first, uint64))),
        basics.where(second < 0, 0, basics.where(first < 0, 1, cast(second, uint64))),
    ]


def _kind(value: Any) -> str | None:
    return family(value.dtype) if isinstance(value, Tensor | np.ndarray | np.generic) else None


def _comparison(name: str, rule: Callable[[Node, Node], Node], summary: str) -> Binary:
    rule = _refusing_complex(name, rule)

    def function(x1: Any, x2: Any, /) -> Tensor:
        return _combine(name, rule, _comparable(name, x1, x2))

    return _named(function, name, summary)


def _logical(name: str, rule: Callable[[Node, Node], Node], summary: str) -> Binary:
    def function(x1: Any, x2: Any, /) -> Tensor:
        return _combine(name, rule, [truth(node_of(name, x1)), truth(node_of(name, x2))])

    return _named(function, name, summary)


def truth(x: Node) -> Node:
    """Whether each element is not zero."""
    return x if is_bool(x.dtype) else logic.not_equal(x, 0)


def _numeric(rule: Callable[..., Node]) -> Callable[..., Node]:
    """`rule` with bools taken as int8, as NumPy does where it has no boolean form."""
    return lambda *nodes: rule(*[cast(node, int8) if is_bool(node.dtype) else node for node in nodes])


def _rounding(rule: Callable[[Node], Node]) -> Callable[[Node], Node]:
    return lambda x: rule(x) if is_float(x.dtype) else x


def _fmod(x: Node, y: Node) -> Node:
    if is_float(x.dtype):
        mirrored = logic.signbit(x)  # Unlike `abs` and `copysign`, a choice keeps the slope where a value is 0.
        size = arithmetic.remainder(basics.where(mirrored, -x, x), arithmetic.absolute(y))
        return basics.where(mirrored, -size, size)
    rest = arithmetic.remainder(x, y)
    return basics.where(logic.not_equal(rest, 0) & ((x < 0) ^ (y < 0)), rest - y, rest)


def _ignoring_nan(rule: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    return lambda x, y: basics.where(logic.isnan(x), y, basics.where(logic.isnan(y), x, rule(x, y)))


def _sign(x: Node) -> Node:
    return parts.direction(x) if is_complex(x.dtype) else arithmetic.sign(x)


_is_finite = _by_parts(arithmetic.is_finite, operator.and_)

abs = _unary("abs", parts.magnitude, "The absolute value. Its slope at 0 is 0.")
negative = _unary("negative", arithmetic.negative, "-x.")
positive = _unary("positive", lambda x: x, "+x.")
sign = _unary("sign", _sign, "-1, 0 or 1, and NaN for NaN. For a complex number it is x / abs(x).")
square = _unary("square", _numeric(lambda x: x * x), "x * x.")
relu = _unary("relu", _numeric(arithmetic.relu), "max(x, 0). Its slope at 0 is 0.")
floor = _unary("floor", _rounding(arithmetic.floor), "The largest whole number that is not above x.")
ceil = _unary("ceil", _rounding(arithmetic.ceil), "The smallest whole number that is not below x.")
trunc = _unary("trunc", _rounding(arithmetic.trunc), "x rounded towards zero.")
rint = _real("rint", arithmetic.rint, "The nearest whole number, with halves going to the even one.")
bitwise_invert = _unary("bitwise_invert", logic.bitwise_invert, "~x, for integers and bools.")
logical_not = _unary("logical_not", lambda x: ~truth(x), "Whether x is zero.")
isnan = _unary("isnan", logic.isnan, "Whether x is NaN.")
isinf = _real("isinf", _by_parts(arithmetic.is_infinite, operator.or_), "Whether x is infinite.")
isfinite = _real("isfinite", _is_finite, "Whether x is neither infinite nor NaN.")
isposinf = _real("isposinf", lambda x: logic.equal(x, math.inf), "Whether x is +inf.")
isneginf = _real("isneginf", lambda x: logic.equal(x, -math.inf), "Whether x is -inf.")
signbit = _real("signbit", logic.signbit, "Whether the sign bit is set, as it is for -0.0.")

reciprocal = _real("reciprocal", lambda x: 1 / x, "1 / x.")
sqrt = _real("sqrt", transcendental.sqrt, "The square root.")
rsqrt = _real("rsqrt", lambda x: 1 / transcendental.sqrt(x), "1 / sqrt(x).")
cbrt = _real("cbrt", stable.cube_root, "The real cube root.")
exp = _real("exp", transcendental.exp, "e to the power x.")
exp2 = _real("exp2", lambda x: transcendental.power(2, x), "2 to the power x.")
expm1 = _real("expm1", transcendental.expm1, "exp(x) - 1, accurate near 0.")
log = _real("log", transcendental.log, "The natural logarithm.")
log1p = _real("log1p", transcendental.log1p, "log(1 + x), accurate near 0.")
log2 = _real("log2", transcendental.log2, "The logarithm to base 2.")
log10 = _real("log10", transcendental.log10, "The logarithm to base 10.")
sin = _real("sin", transcendental.sin, "The sine of x radians.")
cos = _real("cos", transcendental.cos, "The cosine of x radians.")
tan = _real("tan", transcendental.tan, "The tangent of x radians.")
asin = _real("asin", transcendental.asin, "The inverse sine.")
acos = _real("acos", transcendental.acos, "The inverse cosine.")
atan = _real("atan", transcendental.atan, "The inverse tangent.")
sinh = _real("sinh", transcendental.sinh, "The hyperbolic sine.")
cosh = _real("cosh", transcendental.cosh, "The hyperbolic cosine.")
tanh = _real("tanh", transcendental.tanh, "The hyperbolic tangent.")
asinh = _real("asinh", transcendental.asinh, "The inverse hyperbolic sine.")
acosh = _real("acosh", transcendental.acosh, "The inverse hyperbolic cosine.")
atanh = _real("atanh", transcendental.atanh, "The inverse hyperbolic tangent.")
sigmoid = _real("sigmoid", transcendental.sigmoid, "1 / (1 + exp(-x)), without overflow.")
softplus = _real("softplus", stable.softplus, "log(1 + exp(x)), without overflow.")
sinc = _real("sinc", stable.sinc, "sin(pi x) / (pi x), and 1 at 0.")
deg2rad = _real("deg2rad", lambda x: x * (math.pi / 180), "Degrees as radians.")
rad2deg = _real("rad2deg", lambda x: x * (180 / math.pi), "Radians as degrees.")

add = _binary("add", arithmetic.add, "x1 + x2.")
subtract = _binary("subtract", arithmetic.subtract, "x1 - x2.")
multiply = _binary("multiply", arithmetic.multiply, "x1 * x2.")
divide = _binary("divide", arithmetic.divide, "x1 / x2, always a float.", floats=True)
floor_divide = _binary("floor_divide", _numeric(arithmetic.floor_divide), "x1 // x2. Integer division by 0 gives 0.")
remainder = _binary("remainder", _numeric(arithmetic.remainder), "x1 % x2, with the sign of x2.")
fmod = _binary("fmod", _numeric(_fmod), "The remainder of x1 / x2, with the sign of x1.")
maximum = _binary("maximum", arithmetic.maximum, "The larger one, or NaN. A tie splits the derivative.")
minimum = _binary("minimum", arithmetic.minimum, "The smaller one, or NaN. A tie splits the derivative.")
fmax = _binary("fmax", _ignoring_nan(arithmetic.maximum), "The larger one, ignoring NaN.")
fmin = _binary("fmin", _ignoring_nan(arithmetic.minimum), "The smaller one, ignoring NaN.")
atan2 = _binary("atan2", transcendental.atan2, "The angle of the point (x2, x1).", floats=True)
hypot = _binary("hypot", transcendental.hypot, "sqrt(x1**2 + x2**2), without overflow.", floats=True)
copysign = _binary("copysign", arithmetic.copysign, "The size of x1 with the sign of x2.", floats=True)
logaddexp = _binary("logaddexp", stable.logaddexp, "log(exp(x1) + exp(x2)), without overflow.", floats=True)

bitwise_and = _binary("bitwise_and", logic.bitwise_and, "x1 & x2, for integers and bools.")
bitwise_or = _binary("bitwise_or", logic.bitwise_or, "x1 | x2, for integers and bools.")
bitwise_xor = _binary("bitwise_xor", logic.bitwise_xor, "x1 ^ x2, for integers and bools.")
bitwise_left_shift = _binary("bitwise_left_shift", _numeric(logic.bitwise_left_shift), "x1 << x2, for integers.")
bitwise_right_shift = _binary("bitwise_right_shift", _numeric(logic.bitwise_right_shift), "x1 >> x2, for integers.")
logical_and = _logical("logical_and", operator.and_, "Whether both are not zero.")
logical_or = _logical("logical_or", operator.or_, "Whether either is not zero.")
logical_xor = _logical("logical_xor", operator.xor, "Whether exactly one is not zero.")

equal = _comparison("equal", logic.equal, "x1 == x2.")
not_equal = _comparison("not_equal", logic.not_equal, "x1 != x2.")
less = _comparison("less", operator.lt, "x1 < x2.")
less_equal = _comparison("less_equal", operator.le, "x1 <= x2.")
greater = _comparison("greater", operator.gt, "x1 > x2.")
greater_equal = _comparison("greater_equal", operator.ge, "x1 >= x2.")


def real(x: Any, /) -> Tensor:
    """The real part, as a view."""
    node = stored_node("real", x)
    return viewed(x, node, *[Part(False)] * is_complex(node.dtype))


def imag(x: Any, /) -> Tensor:
    """The imaginary part, as a view. That of a real tensor is new zeros."""
    node = stored_node("imag", x)
    return viewed(x, node, Part(True)) if is_complex(node.dtype) else wrap(basics.zeros(*node.type))


def conj(x: Any, /) -> Tensor:
    """The complex conjugate. That of a real tensor is a view of it."""
    node = stored_node("conj", x)
    return wrap(parts.conjugate(node)) if is_complex(node.dtype) else viewed(x, node)


def angle(x: Any, /, deg: bool = False) -> Tensor:
    """The angle of a complex number from the positive real axis, in radians or with `deg` in degrees."""
    node = inexact(node_of("angle", x))
    radians = transcendental.atan2(parts.imag(node), parts.real(node))
    return wrap(radians * (180 / math.pi) if deg else radians)


def pow(x1: Any, x2: Any, /) -> Tensor:
    """x1 ** x2. An exponent that is a small whole Python number, or 0.5, costs only products or a square root."""
    if isinstance(x2, (int, float)) and isinstance(x1, (Tensor, np.ndarray)):
        base = node_of("pow", x1)
        if is_differentiable(base.dtype) and x2 == 0.5:
            return wrap(transcendental.sqrt(base))
        if is_differentiable(base.dtype) and x2 == -1:
            return wrap(1 / base)
        if (
            is_differentiable(base.dtype) or (not is_bool(base.dtype) and isinstance(x2, int))
        ) and x2 in _UNROLLED_POWERS:
            return derived(base, arithmetic.whole_power(base, int(x2)))
    base, exponent = promoted("pow", x1, x2)
    if not is_differentiable(base.dtype) and isinstance(x2, int) and x2 < 0:
        raise ValueError(f"pow: got {base.dtype} to the negative power {x2}; convert the base to a float type")
    if is_signed(exponent.dtype) and (exponent.value is None or (exponent.value < 0).any()):
        check(exponent >= 0, "pow: got an integer to a negative power; convert the base to a float type", ValueError)
    return _combine("pow", _numeric(transcendental.power), [base, exponent])


@accepts_dim
def round(x: Any, /, decimals: int = 0) -> Tensor:
    """Round to `decimals` places, with halves going to the even digit."""
    node, decimals = node_of("round", x), operator.index(decimals)
    if is_complex(node.dtype):
        return wrap(_by_parts(lambda part: read(round(wrap(part), decimals)), parts.join)(node))
    if decimals == 0 or (decimals > 0 and not is_float(node.dtype)):
        return wrap(_rounding(arithmetic.rint)(node))
    if decimals > 0:
        return wrap(arithmetic.rint(node * 10.0**decimals) / 10.0**decimals)
    wide = node if is_float(node.dtype) else cast(node, float64)
    return wrap(cast(arithmetic.rint(wide / 10.0**-decimals) * 10.0**-decimals, node.dtype))


def _within(bound: Any, x: Node) -> Any:
    """A Python integer bound, brought into the range of an integer tensor."""
    if type(bound) is not int or not is_integer(x.dtype):
        return bound
    return max(dtypes.lowest(x.dtype), min(bound, dtypes.highest(x.dtype)))


@accepts_dim
def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """Limit x to [min, max]; either may be None. On a bound the derivative goes to x, as in PyTorch."""
    source = node = node_of("clip", x)
    for bound, exceeds in ((min, operator.lt), (max, operator.gt)):
        if bound is not None:
            value, limit = promoted("clip", wrap(node), _within(bound, node))
            broadcast_shapes("clip", require_real("clip", value).shape, limit.shape)
            outside = exceeds(value, limit)
            if is_float(limit.dtype) and (not isinstance(bound, int | float) or bound != bound):
                outside = outside | logic.isnan(limit)
            node = basics.where(outside, limit, value)
    return derived(source, cast(node, source.dtype) if is_float(node.dtype) and is_float(source.dtype) else node)


def nextafter(x1: Any, x2: Any, /) -> Tensor:
    """The next float after x1 in the direction of x2."""
    if not is_weak(x1) and dtypes.is_half(dtype := stored_node("nextafter", x1).dtype):
        raise TypeError(f"nextafter: got {dtype}, but it steps only through float32 and float64; convert with astype")
    return _combine("nextafter", arithmetic.nextafter, promoted("nextafter", x1, x2, floats=True))


def nan_to_num(x: Any, /, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """Replace NaN and the infinities; the latter by the largest finite numbers unless told otherwise."""
    source = node = node_of("nan_to_num", x)
    if is_complex(node.dtype):
        replaced = functools.partial(nan_to_num, nan=nan, posinf=posinf, neginf=neginf)
        return wrap(_by_parts(lambda part: read(replaced(wrap(part))), parts.join)(node))
    if is_float(node.dtype):
        largest = stable.largest_finite(node.dtype)
        for found, replacement in (
            (logic.isnan(source), nan),
            (logic.equal(source, math.inf), largest if posinf is None else posinf),
            (logic.equal(source, -math.inf), -largest if neginf is None else neginf),
        ):
            node = basics.where(found, node_of("nan_to_num", replacement, node.dtype), node)
    return wrap(node)


def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    """Whether abs(a - b) <= atol + rtol * abs(b). An infinity is close to itself alone."""

    def rule(x: Node, y: Node) -> Node:
        if not is_differentiable(x.dtype):
            x, y = cast(x, float64), cast(y, float64)
        relative, absolute = (node_of("isclose", tolerance, dtypes.part_of(x.dtype)) for tolerance in (rtol, atol))
        near = parts.magnitude(x - y) <= parts.magnitude(y) * relative + absolute
        close = (near & _is_finite(y)) | logic.equal(x, y)
        return close | (logic.isnan(x) & logic.isnan(y)) if equal_nan else close

    return _combine("isclose", rule, promoted("isclose", a, b))
