"""Arithmetic, comparisons and elementary functions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from gradkiln.core.dtypes import bool_, is_bool, is_complex, is_differentiable, is_float
from gradkiln.functions import namespace as gk
from gradkiln.primitives.complexes.parts import direction, join
from gradkiln.pytorch.halves import HALVES, rounded
from gradkiln.pytorch.operators.table import Real, common, promoting, require, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.control_flow import while_loop

_OF_FLOATS = (
    *("acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin", "sinh", "tan", "tanh"),
    *("exp", "expm1", "log", "log10", "log1p", "log2", "logaddexp", "erf", "lgamma"),
    *("copysign", "deg2rad", "hypot", "nextafter", "rad2deg", "reciprocal", "sqrt"),
)
_OF_ANY_TYPE = {
    **{name: getattr(gk, name) for name in ("abs", "isinf", "isnan", "isneginf", "isposinf", "signbit")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")},
    **{f"bitwise_{name}": getattr(gk, f"bitwise_{name}") for name in ("and", "or", "xor", "left_shift", "right_shift")},
    "bitwise_not": gk.bitwise_invert,
    "__lshift__": gk.bitwise_left_shift,
    "__rshift__": gk.bitwise_right_shift,
}
_OF_COMPLEX = {
    "exp2": lambda z: gk.exp(z * math.log(2)),
    "rsqrt": lambda z: 1 / gk.sqrt(z),
    "sinc": lambda z: gk.where(z == 0, 1, gk.sin(math.pi * z) / (math.pi * z)),
    "sigmoid": lambda z: 1 / (1 + gk.exp(-z)),
}
_ROUNDINGS = {"ceil": gk.ceil, "floor": gk.floor, "trunc": gk.trunc, "round": gk.rint}


def _real_or_complex(of_real: Callable[..., Tensor], of_complex: Callable[..., Tensor], x: Tensor) -> Tensor:
    return (of_complex if is_complex(x.dtype) else of_real)(x)


def _of_truths(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    return function(*[typed(own, bool_) for own in operands])


def _rounded(function: Callable[..., Tensor], x: Tensor) -> Tensor:
    return function(x) if is_float(x.dtype) else x


def _add_plain_rules() -> None:
    for name in _OF_FLOATS:
        rule(name)(promoting(getattr(gk, name), floats=True))
    for name, formula in _OF_COMPLEX.items():
        rule(name)(promoting(functools.partial(_real_or_complex, getattr(gk, name), formula), floats=True))
    for name, function in _OF_ANY_TYPE.items():
        rule(name)(promoting(function, floats=False))
    for name in ("and", "or", "xor", "not"):
        rule(f"logical_{name}")(functools.partial(_of_truths, getattr(gk, f"logical_{name}")))
    for name, function in _ROUNDINGS.items():
        rule(name)(functools.partial(_rounded, function))


_add_plain_rules()


def _is_one(value: Any) -> bool:
    return type(value) in (int, float, bool) and value == 1


def scaled(x: Tensor, factor: Any) -> Tensor:
    return x if _is_one(factor) else multiply(x, typed(factor, x.dtype))


@rule("add")
def _add(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = common(x, y)
    return x | scaled(y, alpha) if is_bool(x.dtype) else x + scaled(y, alpha)


@rule("sub")
def _subtract(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = common(x, y)
    return x - scaled(y, alpha)


@rule("mul")
def multiply(x: Any, y: Any) -> Tensor:
    x, y = common(x, y)
    return x & y if is_bool(x.dtype) else x * y


def _divisible(x: Any, y: Any) -> list[Tensor]:
    x, y = common(x, y)
    if not is_float(x.dtype):
        require(y != 0, "ZeroDivisionError")
    return [x, y]


@rule("div.Tensor_mode", "div.Scalar_mode")
def _rounded_quotient(x: Any, y: Any, *, rounding_mode: str | None, real: Real) -> Tensor:
    if rounding_mode is None:
        return gk.divide(*common(x, y, floats=True))
    x, y = _divisible(x, y)
    if rounding_mode == "floor":
        return x // y
    if not is_float(x.dtype):
        return (x - gk.fmod(x, y)) // y
    dtype = real.results.dtype
    has_a_number = not getattr(real.arguments["other"], "ndim", 0)
    return gk.trunc(rounded(x / y, dtype) if dtype in HALVES and not has_a_number else x / y)


rule("div")(promoting(gk.divide, floats=True))
rule("rsub")(lambda x, y, alpha=1: _subtract(y, x, alpha))
rule("floor_divide")(lambda x, y: gk.floor_divide(*_divisible(x, y)))
rule("remainder")(lambda x, y: gk.remainder(*_divisible(x, y)))
rule("fmod")(lambda x, y: gk.fmod(*_divisible(x, y)))
rule("where")(lambda condition, x, y: gk.where(typed(condition, bool_), *common(x, y)))
rule("masked_fill")(lambda x, mask, value: gk.where(mask, typed(value, x.dtype), x))
rule("fmax")(lambda x, y: _extreme(gk.fmax, operator.or_, x, y))
rule("fmin")(lambda x, y: _extreme(gk.fmin, operator.and_, x, y))


@rule("sign", "sgn")
def sign_of(x: Tensor) -> Tensor:
    if is_complex(x.dtype):
        return wrap(direction(read(x)))
    return x if is_bool(x.dtype) else typed(x > 0, x.dtype) - typed(x < 0, x.dtype)


def _extreme(function: Any, of_bools: Any, x: Any, y: Any) -> Tensor:
    x, y = common(x, y)
    return (of_bools if is_bool(x.dtype) else function)(x, y)


@rule("maximum", "clamp_min")
def larger(x: Any, y: Any) -> Tensor:
    return _extreme(gk.maximum, operator.or_, x, y)


@rule("minimum", "clamp_max")
def smaller(x: Any, y: Any) -> Tensor:
    return _extreme(gk.minimum, operator.and_, x, y)


@rule("clamp", "hardtanh")
def _clamp(x: Any, low: Any, high: Any) -> Tensor:
    x, low, high = common(x, low, high)
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


@rule("pow")
def _power(x: Any, y: Any) -> Tensor:
    exponent = y if type(y) in (int, float) else None
    x, y = common(x, y)
    if not is_differentiable(x.dtype):
        inverse = gk.where(gk.abs(x) == 1, gk.where(y % 2 == 0, 1, x), 0)
        return gk.where(y < 0, inverse, gk.pow(x, gk.maximum(y, 0)))
    # PyTorch takes these as roots, which differ from powers at -0 and -inf.
    return (
        gk.sqrt(x)
        if exponent == 0.5
        else _real_or_complex(gk.rsqrt, _OF_COMPLEX["rsqrt"], x)
        if exponent == -0.5
        else gk.pow(x, y)
    )


@rule("addcmul")
def _add_product(x: Any, first: Any, second: Any, value: Any = 1) -> Tensor:
    x, first, second = common(x, first, second)
    return x + scaled(first, value) * second


@rule("addcdiv")
def _add_quotient(x: Any, first: Any, second: Any, value: Any = 1) -> Tensor:
    x, first, second = common(x, first, second)
    return x + scaled(first, value) / second


@rule("lerp")
def lerp(start: Any, end: Any, weight: Any) -> Tensor:
    """From the nearer end, so that both ends are exact."""
    is_known = type(weight) in (int, float)
    is_near = abs(weight) < 0.5
    start, end, weight = common(start, end, weight, floats=True)
    if is_known:
        return start + weight * (end - start) if is_near else end - (end - start) * (1 - weight)
    return gk.where(is_near, start, end) + gk.where(is_near, weight, weight - 1) * (end - start)


@rule("nan_to_num")
def _nan_to_num(x: Tensor, nan: Any, highest: Any, lowest: Any, *, real: Real) -> Tensor:
    if not is_differentiable(x.dtype):
        return x
    most = torch.finfo(real.results.dtype).max
    limits = {"posinf": most if highest is None else highest, "neginf": -most if lowest is None else lowest}
    parts = [gk.nan_to_num(own, nan=nan or 0.0, **limits) for own in ([x.real, x.imag] if is_complex(x.dtype) else [x])]
    return wrap(join(*map(read, parts))) if is_complex(x.dtype) else parts[0]


@rule("round.decimals")
def _round(x: Tensor, *, decimals: int) -> Tensor:
    scale = 10.0 ** abs(decimals)
    return gk.rint(x * scale) / scale if decimals >= 0 else gk.rint(x / scale) * scale


@rule("logaddexp2")
def _log_add_exp2(x: Tensor, y: Tensor) -> Tensor:
    x, y = common(x, y)
    return gk.maximum(x, y) + gk.log1p(gk.exp2(gk.where(x == y, 0, -gk.abs(x - y)))) / math.log(2)


@rule("angle")
def _angle(x: Tensor) -> Tensor:
    (x,) = common(x, floats=True)
    if is_complex(x.dtype):
        return gk.angle(x)
    return gk.where(x < 0, math.pi, gk.where(gk.isnan(x), x, 0))


@rule("allclose")
def _all_close(x: Tensor, y: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    x, y = common(x, y, floats=True)
    return gk.all(gk.isclose(x, y, rtol=rtol, atol=atol, equal_nan=equal_nan))


@rule("gcd")
def _greatest_divisor(x: Tensor, y: Tensor) -> Tensor:
    def step(pair: Any) -> Any:
        return gk.where(pair[1] == 0, *pair), gk.where(pair[1] == 0, 0, pair[0] % pair[1])

    return while_loop(lambda pair: gk.any(pair[1] != 0), step, tuple(map(gk.abs, gk.broadcast_arrays(*common(x, y)))))[
        0
    ]


rule("lcm")(lambda x, y: gk.abs(multiply(x // gk.maximum(_greatest_divisor(x, y), 1), y)))
rule("frac")(lambda x: x - gk.trunc(x))
rule("equal")(lambda x, y: gk.all(operator.eq(*common(x, y))) if x.shape == y.shape else None)
rule("_is_all_true")(lambda x: gk.all(x))
rule("_is_any_true")(lambda x: gk.any(x))
rule("_assert_async")(lambda x, message="an assertion has failed": require(typed(x, bool_), message))
rule("_assert_tensor_metadata", "_assert_scalar")(lambda *arguments, **keywords: None)
