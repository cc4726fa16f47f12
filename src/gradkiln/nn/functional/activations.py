"""Activation functions."""

from __future__ import annotations

import math
from typing import Any

from gradkiln.core.basics import beside, cast, reshape, where
from gradkiln.core.node import Node
from gradkiln.core.shapes import normalize_axis
from gradkiln.eager.activations import activate
from gradkiln.functions import random, stable
from gradkiln.nn.arguments import along, check_choice, deliver, float_input, float_type, number, real_input, weight_for
from gradkiln.primitives.arrays.movement import slice_axis
from gradkiln.primitives.elementwise import arithmetic, transcendental
from gradkiln.primitives.elementwise.special import erf
from gradkiln.primitives.elementwise.transcendental import expm1
from gradkiln.tensors.operands import floating, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap

# With these, activations keep mean 0 and variance 1 (Klambauer and others, 2017).
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


def relu(input: Any, inplace: bool = False) -> Tensor:
    """max(x, 0)."""
    return deliver("relu", input, activate("relu", arithmetic.relu, real_input("relu", input)), inplace)


def tanh(input: Any) -> Tensor:
    """The hyperbolic tangent."""
    return wrap(transcendental.tanh(floating(real_input("tanh", input))))


def sigmoid(input: Any) -> Tensor:
    """1 / (1 + exp(-x))."""
    return wrap(transcendental.sigmoid(floating(real_input("sigmoid", input))))


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x where it is positive, and `negative_slope` · x elsewhere."""
    x = float_input("leaky_relu", input)
    return deliver("leaky_relu", input, where(x > 0, x, x * number("leaky_relu", negative_slope, x.dtype)), inplace)


def prelu(input: Any, weight: Any) -> Tensor:
    """`leaky_relu` with one slope, or one for each channel (axis 1), in `weight`."""
    x = real_input("prelu", input)
    slope = weight_for("prelu", "weight", weight, x)
    if slope.shape in ((), (1,)):
        slope = reshape(slope, ())
    else:
        slope = along(weight_for("prelu", "weight", weight, x, x.shape[1:2] or (1,)), 1, x.ndim)
    return wrap(where(x > 0, x, x * slope))


def rrelu(
    input: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, inplace: bool = False
) -> Tensor:
    """`leaky_relu` with a random slope from `lower` to `upper` for each element; unless `training`, their mean."""
    x = float_input("rrelu", input)
    _check_order("rrelu", lower=lower, upper=upper)
    if not training:
        return leaky_relu(input, (lower + upper) / 2, inplace)
    slopes = beside(read(random.uniform(lower, upper, x.shape, x.dtype)), x)
    return deliver("rrelu", input, where(x > 0, x, x * slopes), inplace)


def _exponential(x: Node, alpha: Any, width: Any = None) -> Node:
    negative = where(x > 0, 0, x)
    return where(x > 0, x, expm1(negative if width is None else negative / width) * alpha)


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and alpha · (exp(x) - 1) elsewhere."""
    x = float_input("elu", input)
    return deliver("elu", input, _exponential(x, number("elu", alpha, x.dtype)), inplace)


def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x where it is positive, and alpha · (exp(x / alpha) - 1) elsewhere."""
    x = float_input("celu", input)
    if not isinstance(alpha, Tensor) and alpha == 0:
        raise ValueError("celu: got alpha=0, by which it divides; use relu")
    width = number("celu", alpha, x.dtype)
    return deliver("celu", input, _exponential(x, width, width), inplace)


def selu(input: Any, inplace: bool = False) -> Tensor:
    """`elu` with alpha 1.6733, times 1.0507."""
    return deliver("selu", input, _exponential(float_input("selu", input), _SELU_ALPHA) * _SELU_SCALE, inplace)


def _gelu(x: Node) -> Node:
    return x * 0.5 * (1 + erf(x * math.sqrt(0.5)))


def _gelu_tanh(x: Node) -> Node:
    return x * 0.5 * (1 + transcendental.tanh((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


def gelu(input: Any, approximate: str = "none") -> Tensor:
    """x times the standard normal probability of a smaller value, which `approximate="tanh"` estimates."""
    check_choice("gelu", "approximate", approximate, ("none", "tanh"))
    x = float_input("gelu", input)
    return wrap(activate("gelu_tanh", _gelu_tanh, x) if approximate == "tanh" else activate("gelu", _gelu, x))


def _silu(x: Node) -> Node:
    return x * transcendental.sigmoid(x)


def silu(input: Any, inplace: bool = False) -> Tensor:
    """x · sigmoid(x)."""
    return deliver("silu", input, activate("silu", _silu, float_input("silu", input)), inplace)


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta · x)) / beta, and x itself where beta · x passes `threshold`."""
    x = float_input("softplus", input)
    sharpness = number("softplus", beta, x.dtype)
    scaled = x * sharpness
    return wrap(where(scaled > number("softplus", threshold, x.dtype), x, stable.softplus(scaled) / sharpness))


def logsigmoid(input: Any) -> Tensor:
    """log(sigmoid(x)), without underflow."""
    return wrap(-stable.softplus(-float_input("logsigmoid", input)))


def threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """x where it is above `threshold`, and `value` elsewhere."""
    x = real_input("threshold", input)
    result = where(x <= number("threshold", threshold, x.dtype), number("threshold", value, x.dtype), x)
    return deliver("threshold", input, result, inplace)


def _check_order(function: str, **bounds: Any) -> None:
    (first, low), (second, high) = bounds.items()
    if not isinstance(low, Tensor) and not isinstance(high, Tensor) and low > high:
        raise ValueError(f"{function}: got {first}={low} above {second}={high}; swap them")


def _clamped(x: Node, low: Any, high: Any) -> Node:
    """Unlike `clip`, it has no slope at the bounds."""
    return where(x <= low, low, where(x >= high, high, x))


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Tensor:
    """x, held between `min_val` and `max_val`."""
    x = real_input("hardtanh", input)
    _check_order("hardtanh", min_val=min_val, max_val=max_val)
    low, high = (node_of("hardtanh", bound, x.dtype) for bound in (min_val, max_val))
    return deliver("hardtanh", input, _clamped(x, low, high), inplace)


def relu6(input: Any, inplace: bool = False) -> Tensor:
    """x, held between 0 and 6."""
    return deliver("relu6", input, _clamped(real_input("relu6", input), 0, 6), inplace)


def hardsigmoid(input: Any, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6."""
    return deliver("hardsigmoid", input, (_clamped(float_input("hardsigmoid", input), -3, 3) + 3) / 6, inplace)


def hardswish(input: Any, inplace: bool = False) -> Tensor:
    """x · hardsigmoid(x)."""
    x = float_input("hardswish", input)
    return deliver("hardswish", input, x * (_clamped(x, -3, 3) + 3) / 6, inplace)


def hardshrink(input: Any, lambd: float = 0.5) -> Tensor:
    """0 where |x| is at most `lambd`, and x elsewhere."""
    x = float_input("hardshrink", input)
    return wrap(where(arithmetic.absolute(x) <= number("hardshrink", lambd, x.dtype), 0, x))


def softshrink(input: Any, lambd: float = 0.5) -> Tensor:
    """x, moved towards 0 by `lambd` but not past it."""
    x = float_input("softshrink", input)
    if not isinstance(lambd, Tensor) and lambd < 0:
        raise ValueError(f"softshrink: got lambd={lambd}; use 0 or more")
    width = number("softshrink", lambd, x.dtype)
    return wrap(where(arithmetic.absolute(x) <= width, 0, where(x > 0, x - width, x + width)))


def tanhshrink(input: Any) -> Tensor:
    """x - tanh(x)."""
    x = floating(real_input("tanhshrink", input))
    return wrap(x - transcendental.tanh(x))


def softsign(input: Any) -> Tensor:
    """x / (1 + |x|)."""
    x = floating(real_input("softsign", input))
    return wrap(x / (arithmetic.absolute(x) + 1))


def mish(input: Any, inplace: bool = False) -> Tensor:
    """x · tanh(softplus(x))."""
    x = float_input("mish", input)
    return deliver("mish", input, x * transcendental.tanh(stable.softplus(x)), inplace)


def glu(input: Any, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    x = float_input("glu", input)
    axis = normalize_axis("glu", dim, x.ndim)
    if x.shape[axis] % 2:
        raise ValueError(f"glu: got shape {x.shape}; axis {axis} must have an even length")
    half = x.shape[axis] // 2
    return wrap(slice_axis(x, axis, 0, half) * transcendental.sigmoid(slice_axis(x, axis, half, half)))


def _scores(function: str, input: Any, dim: int | None, dtype: Any) -> tuple[Node, int, Any]:
    x = float_input(function, input) if dtype is None else cast(node_of(function, input), float_type(function, dtype))
    if dim is None and x.ndim > 2:
        raise TypeError(f"{function}: got shape {x.shape} and no dim; say which axis holds the scores, as in dim=-1")
    axis = normalize_axis(function, -1 if dim is None else dim, x.ndim or 1)
    return reshape(x, x.shape or (1,)), axis, x.shape


def softmax(input: Any, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """exp(x), scaled to sum to 1 along `dim`. For a vector or a matrix that defaults to the last axis."""
    x, axis, shape = _scores("softmax", input, dim, dtype)
    return wrap(reshape(stable.softmax(x, axis), shape))


def softmin(input: Any, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """softmax(-x)."""
    x, axis, shape = _scores("softmin", input, dim, dtype)
    return wrap(reshape(stable.softmax(-x, axis), shape))


def log_softmax(input: Any, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """log(softmax(x)), without underflow."""
    x, axis, shape = _scores("log_softmax", input, dim, dtype)
    return wrap(reshape(stable.log_softmax(x, axis), shape))
