"""Arithmetic, logic, activations and conversions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core import dtypes
from gradkiln.core.dim import plain
from gradkiln.core.dtypes import is_float, is_half
from gradkiln.formats.onnx.operators.table import choice, operator
from gradkiln.formats.onnx.values import dtype_of, stored_dtype_of
from gradkiln.functions import namespace as gk
from gradkiln.nn import functional
from gradkiln.tensors.tensor import Tensor

# fmt: off
_UNARY = {
    "Abs": gk.abs, "Acos": gk.acos, "Acosh": gk.acosh, "Asin": gk.asin, "Asinh": gk.asinh, "Atan": gk.atan,
    "Atanh": gk.atanh, "BitwiseNot": gk.bitwise_invert, "Ceil": gk.ceil, "Cos": gk.cos, "Cosh": gk.cosh,
    "Erf": gk.erf, "Exp": gk.exp, "Expm1": gk.expm1, "Floor": gk.floor, "IsNaN": gk.isnan, "Log": gk.log,
    "Log1p": gk.log1p, "Neg": gk.negative, "Not": gk.logical_not, "Reciprocal": gk.reciprocal, "Relu": gk.relu,
    "Round": gk.round, "Sigmoid": gk.sigmoid, "Sign": gk.sign, "Sin": gk.sin, "Sinh": gk.sinh,
    "Softplus": gk.softplus, "Sqrt": gk.sqrt, "Tan": gk.tan, "Tanh": gk.tanh,
}
_BINARY = {
    "Add": gk.add, "And": gk.logical_and, "BitwiseAnd": gk.bitwise_and, "BitwiseOr": gk.bitwise_or,
    "BitwiseXor": gk.bitwise_xor, "Equal": gk.equal, "Greater": gk.greater, "GreaterOrEqual": gk.greater_equal,
    "Less": gk.less, "LessOrEqual": gk.less_equal, "Mul": gk.multiply, "Or": gk.logical_or, "Sub": gk.subtract,
    "Xor": gk.logical_xor,
}
# fmt: on


def _folding(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda first, *others: functools.reduce(function, others, first)


for _name, _function in (_UNARY | _BINARY).items():
    operator(_name)(_function)
for _name, _function in {"Max": gk.maximum, "Min": gk.minimum, "Sum": gk.add}.items():
    operator(_name)(_folding(_function))
operator("Identity")(lambda x: x)
operator("Where")(lambda condition, x, y: gk.where(condition, x, y))
operator("Mean")(lambda *parts: _folding(gk.add)(*parts) / len(parts))


@operator("Cast")
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """The two settings only concern 8-bit floats, which are refused. Halves are widened by whatever reads them."""
    dtype = stored_dtype_of(to)
    return x if is_half(x.dtype) and dtype == dtypes.float32 else gk.astype(x, dtype)


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, to: int = 0, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """`to` comes from `follow_halves`."""
    return gk.astype(x, stored_dtype_of(to) if to else like.dtype)


@operator("Div")
def divide(x: Tensor, y: Tensor) -> Tensor:
    """Integers round towards zero."""
    if is_float(x.dtype):
        return x / y
    return gk.where((x % y != 0) & ((x < 0) ^ (y < 0)), x // y + 1, x // y)


@operator("Mod")
def modulo(x: Tensor, y: Tensor, *, fmod: int = 0) -> Tensor:
    return gk.fmod(x, y) if fmod else x % y


@operator("Pow", fixed="exponent")
def power(base: Tensor, exponent: Tensor) -> Tensor:
    """The result has the type of the base."""
    if is_float(base.dtype):
        return gk.pow(base, gk.astype(exponent, base.dtype))
    if is_float(exponent.dtype):
        return gk.astype(gk.pow(gk.astype(base, dtypes.float64), exponent), base.dtype)
    return gk.pow(base, gk.astype(exponent, base.dtype))


@operator("BitShift")
def shift(x: Tensor, y: Tensor, *, direction: str) -> Tensor:
    return x << y if choice("direction", direction, ("LEFT", "RIGHT")) == "LEFT" else x >> y


@operator("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return gk.isinf(x) & gk.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Clip", fixed="min max")
def clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else gk.clip(x, min, max)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return functional.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return gk.where(x > 0, x, slope * x)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return functional.elu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Tensor:
    return gamma * functional.elu(x, alpha)


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    return functional.gelu(x, approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return gk.clip(alpha * x + beta, 0, 1)


def _per_axis(setting: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point, spread so that it broadcasts against `x`."""
    if block_size:
        return gk.take(setting, np.arange(x.shape[axis]) // block_size, axis=axis)
    return gk.reshape(
        setting, () if plain(math.prod(setting.shape)) == 1 else (-1,) + (1,) * (x.ndim - 1 - axis % x.ndim)
    )


@operator("QuantizeLinear", fixed="scale")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero is not None else dtype_of(output_dtype) if output_dtype else dtypes.uint8
    levels = gk.round(x / _per_axis(scale, x, axis, block_size))
    levels = levels if zero is None else levels + _per_axis(zero, x, axis, block_size)
    return gk.astype(gk.clip(levels, dtypes.lowest(dtype), dtypes.highest(dtype)), dtype)


@operator("DequantizeLinear", fixed="scale")
def dequantize(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    levels = gk.astype(x, dtype_of(output_dtype) if output_dtype else scale.dtype)
    levels = levels if zero is None else levels - _per_axis(zero, x, axis, block_size)
    return levels * _per_axis(scale, x, axis, block_size)


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> tuple[Tensor, ...]:
    low, high = gk.minimum(gk.min(x), 0), gk.maximum(gk.max(x), 0)
    scale = gk.where(high == low, 1, (high - low) / 255)
    zero = quantize(-low, scale)
    return quantize(x, scale, zero), scale, zero
