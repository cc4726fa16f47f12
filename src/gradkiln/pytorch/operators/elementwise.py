"""Arithmetic, comparisons and activations, with the backward operations that PyTorch has for some."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from gradkiln.core.dtypes import bool_, is_bool, is_float
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional import activations
from gradkiln.pytorch.operators.table import common, pulled_back, require, rule, typed
from gradkiln.tensors.tensor import Tensor

_OF_FLOATS = {
    **{
        name: getattr(gk, name)
        for name in [
            "acos",
            "acosh",
            "asin",
            "asinh",
            "atan",
            "atan2",
            "atanh",
            "copysign",
            "cos",
            "cosh",
            "digamma",
            "erf",
            "exp",
            "exp2",
            "expm1",
            "hypot",
            "lgamma",
            "log",
            "log10",
            "log1p",
            "log2",
            "logaddexp",
            "nextafter",
            "reciprocal",
            "rsqrt",
            "sigmoid",
            "sin",
            "sinc",
            "sinh",
            "sqrt",
            "tan",
            "tanh",
        ]
    },
    "div": gk.divide,
    "silu": activations.silu,
}
_OF_ANY_TYPE = {
    **{
        name: getattr(gk, name)
        for name in ["abs", "fmax", "fmin", "isinf", "isnan", "isneginf", "isposinf", "relu", "signbit"]
    },
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg")},
    **{f"bitwise_{name}": getattr(gk, f"bitwise_{name}") for name in ("and", "or", "xor", "left_shift", "right_shift")},
    "bitwise_not": gk.bitwise_invert,
    "__lshift__": gk.bitwise_left_shift,
    "__rshift__": gk.bitwise_right_shift,
}


def _promoting(function: Callable[..., Tensor], *, floats: bool) -> Callable[..., Tensor]:
    return lambda *operands: function(*common(*operands, floats=floats))


def _add_plain_rules() -> None:
    for table, floats in ((_OF_FLOATS, True), (_OF_ANY_TYPE, False)):
        for name, function in table.items():
            rule(name)(_promoting(function, floats=floats))
    for name in ("and", "or", "xor", "not"):
        logical = getattr(gk, f"logical_{name}")
        rule(f"logical_{name}")(lambda *operands, logical=logical: logical(*[typed(own, bool_) for own in operands]))
    for name, function in {"ceil": gk.ceil, "floor": gk.floor, "trunc": gk.trunc, "round.default": gk.rint}.items():
        rule(name)(lambda x, function=function: function(x) if is_float(x.dtype) else x)


_add_plain_rules()


def _is_one(value: Any) -> bool:
    return type(value) in (int, float, bool) and value == 1


def scaled(x: Tensor, factor: Any) -> Tensor:
    return x if _is_one(factor) else _multiply(x, typed(factor, x.dtype))


@rule("add")
def _add(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = common(x, y)
    return x | scaled(y, alpha) if is_bool(x.dtype) else x + scaled(y, alpha)


@rule("sub")
def _subtract(x: Any, y: Any, alpha: Any = 1) -> Tensor:
    x, y = common(x, y)
    return x - scaled(y, alpha)


@rule("mul")
def _multiply(x: Any, y: Any) -> Tensor:
    x, y = common(x, y)
    return x & y if is_bool(x.dtype) else x * y


def _divisible(x: Any, y: Any) -> list[Tensor]:
    x, y = common(x, y)
    if not is_float(x.dtype):
        require(y != 0, "ZeroDivisionError")
    return [x, y]


@rule("div.Tensor_mode", "div.Scalar_mode")
def _rounded_quotient(x: Any, y: Any, *, rounding_mode: str | None) -> Tensor:
    if rounding_mode is None:
        return gk.divide(*common(x, y, floats=True))
    x, y = _divisible(x, y)
    if rounding_mode == "floor":
        return x // y
    return gk.trunc(x / y) if is_float(x.dtype) else (x - gk.fmod(x, y)) // y


rule("rsub")(lambda x, y, alpha=1: _subtract(y, x, alpha))
rule("floor_divide")(lambda x, y: gk.floor_divide(*_divisible(x, y)))
rule("remainder")(lambda x, y: gk.remainder(*_divisible(x, y)))
rule("fmod")(lambda x, y: gk.fmod(*_divisible(x, y)))
rule("where")(lambda condition, x, y: gk.where(typed(condition, bool_), *common(x, y)))
rule("masked_fill")(lambda x, mask, value: gk.where(mask, typed(value, x.dtype), x))
rule("sign", "sgn")(lambda x: x if is_bool(x.dtype) else typed(x > 0, x.dtype) - typed(x < 0, x.dtype))
rule("maximum", "clamp_min")(lambda x, y: _extreme(gk.maximum, operator.or_, x, y))
rule("minimum", "clamp_max")(lambda x, y: _extreme(gk.minimum, operator.and_, x, y))


def _extreme(function: Any, of_bools: Any, x: Any, y: Any) -> Tensor:
    x, y = common(x, y)
    return (of_bools if is_bool(x.dtype) else function)(x, y)


@rule("clamp", "hardtanh")
def _clamp(x: Any, low: Any, high: Any) -> Tensor:
    x, low, high = common(x, low, high)
    x = x if low is None else gk.maximum(x, low)
    return x if high is None else gk.minimum(x, high)


@rule("pow")
def _power(x: Any, y: Any) -> Tensor:
    exponent = y if type(y) in (int, float) else None
    x, y = common(x, y)
    if not is_float(x.dtype):
        inverse = gk.where(gk.abs(x) == 1, gk.where(y % 2 == 0, 1, x), 0)
        return gk.where(y < 0, inverse, gk.pow(x, gk.maximum(y, 0)))
    # PyTorch takes these as roots, which differ from powers at -0 and -inf.
    return gk.sqrt(x) if exponent == 0.5 else gk.rsqrt(x) if exponent == -0.5 else gk.pow(x, y)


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
def _nan_to_num(x: Tensor, nan: Any, highest: Any, lowest: Any) -> Tensor:
    return gk.nan_to_num(x, nan=nan or 0.0, posinf=highest, neginf=lowest) if is_float(x.dtype) else x


rule("threshold")(lambda x, threshold, value: gk.where(x <= typed(threshold, x.dtype), typed(value, x.dtype), x))
rule("threshold_backward")(lambda gradient, x, threshold: gk.where(x <= typed(threshold, x.dtype), 0, gradient))
rule("tanh_backward")(lambda gradient, y: gradient * (1 - y * y))
rule("sigmoid_backward")(lambda gradient, y: gradient * (1 - y) * y)
rule("silu_backward")(lambda gradient, x: pulled_back(activations.silu, gradient, x))
rule("hardtanh_backward")(lambda gradient, x, low, high: gk.where((x <= low) | (x >= high), 0, gradient))
rule("leaky_relu")(lambda x, slope: gk.where(x > 0, x, x * slope))
rule("leaky_relu_backward")(lambda gradient, x, slope, is_result: gk.where(x > 0, gradient, gradient * slope))
rule("gelu")(lambda x, *, approximate: activations.gelu(x, approximate))
rule("softplus")(lambda x, beta, threshold: activations.softplus(x, beta, threshold))
rule("hardsigmoid")(lambda x: gk.clip(x + 3, 0, 6) / 6)
rule("hardswish")(lambda x: x * gk.clip(x + 3, 0, 6) / 6)


@rule("gelu_backward")
def _gelu_backward(gradient: Tensor, x: Tensor, *, approximate: str) -> Tensor:
    return pulled_back(lambda own: activations.gelu(own, approximate), gradient, x)


@rule("softplus_backward")
def _softplus_backward(gradient: Tensor, x: Tensor, beta: Any, threshold: Any) -> Tensor:
    return gk.where(x * beta > threshold, gradient, gradient * gk.sigmoid(x * beta))


@rule("elu")
def _elu(x: Tensor, alpha: Any, scale: Any, input_scale: Any) -> Tensor:
    return gk.where(x <= 0, gk.expm1(scaled(x, input_scale)) * (alpha * scale), scaled(x, scale))


@rule("elu_backward")
def _elu_backward(gradient: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor) -> Tensor:
    slope = x + alpha * scale if is_result else gk.exp(scaled(x, input_scale)) * (alpha * scale)
    return gradient * gk.where(x <= 0, scaled(slope, input_scale), scale)


rule("equal")(lambda x, y: gk.all(operator.eq(*common(x, y))) if x.shape == y.shape else None)
rule("_is_all_true")(lambda x: gk.all(x))
rule("_is_any_true")(lambda x: gk.any(x))
rule("_assert_async")(lambda x, message="an assertion has failed": require(typed(x, bool_), message))
rule("_assert_tensor_metadata", "_assert_scalar")(lambda *arguments, **keywords: None)
