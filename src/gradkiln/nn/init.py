"""Ways to fill a weight in place. Each returns the tensor, and draws from `gk.random` unless given a `generator`."""

from __future__ import annotations

import math
from statistics import NormalDist
from typing import Any

import numpy as np

from gradkiln.core.basics import broadcast_to
from gradkiln.core.dtypes import float32, is_half
from gradkiln.functions import random
from gradkiln.nn.arguments import check_choice
from gradkiln.tensors.autograd import no_grad
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, refuse_lost_derivative, wrap
from gradkiln.tensors.writing import mutate

__all__ = [
    "calculate_gain",
    "constant_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ("linear", "sigmoid", *[f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)])
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def _shape(function: str, tensor: Tensor, least_rank: int = 0) -> tuple[int, ...]:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{function}: got {type(tensor).__name__}; pass the tensor to fill, such as layer.weight")
    if tensor.ndim < least_rank:
        raise ValueError(f"{function}: got shape {tensor.shape}, but it needs a weight of {least_rank} axes or more")
    return tensor.shape


def _fill(function: str, tensor: Tensor, values: Any) -> Tensor:
    shape = _shape(function, tensor)
    node = node_of(function, values, tensor.dtype)
    refuse_lost_derivative(function, wrap(node), "nn.functional_call to give a module other weights")
    with no_grad():
        return mutate(function, tensor, broadcast_to(node, shape))


def _draw(function: str, tensor: Tensor, distribution: str, first: float, second: float, generator: Any) -> Tensor:
    shape = _shape(function, tensor)
    sample = getattr(random if generator is None else generator, distribution)
    return _fill(
        function, tensor, sample(first, second, shape, dtype=float32 if is_half(tensor.dtype) else tensor.dtype)
    )


def _fans(function: str, tensor: Tensor) -> dict[str, int]:
    """How many inputs reach one output, and the reverse. An empty weight counts 1, as nothing is drawn for it."""
    outputs, inputs, *kernel = _shape(function, tensor, 2)
    return {"fan_in": inputs * math.prod(kernel) or 1, "fan_out": outputs * math.prod(kernel) or 1}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps the variance steady through an activation. `param` is the slope of "leaky_relu"."""
    check_choice("calculate_gain", "nonlinearity", nonlinearity, [*_GAINS, "leaky_relu"])
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fill with one value."""
    return _fill("constant_", tensor, val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fill with 0."""
    return _fill("zeros_", tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fill with 1."""
    return _fill("ones_", tensor, 1)


def eye_(tensor: Tensor) -> Tensor:
    """Fill a matrix with the identity."""
    if len(_shape("eye_", tensor)) != 2:
        raise ValueError(f"eye_: got shape {tensor.shape}; pass a matrix")
    return _fill("eye_", tensor, np.eye(*tensor.shape))


def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> Tensor:
    """Draw uniformly from [a, b)."""
    return _draw("uniform_", tensor, "uniform", a, b, generator)


def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> Tensor:
    """Draw from a normal distribution."""
    return _draw("normal_", tensor, "normal", mean, std, generator)


def trunc_normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0, generator: Any = None
) -> Tensor:
    """Draw from a normal distribution cut off at the values `a` and `b`."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: got std={std}, a={a} and b={b}; std must be positive and a below b")
    # Probabilities are precise near 0 and not near 1, so an interval above the mean is mirrored.
    scale = -std if a > mean else std
    low, high = sorted(math.erfc((mean - limit) / scale / math.sqrt(2)) / 2 for limit in (a, b))
    source = random if generator is None else generator
    chances = source.uniform(0.0, 1.0, _shape("trunc_normal_", tensor), dtype=np.float64).numpy()
    chances = np.clip(low + (high - low) * chances, math.ulp(0), math.nextafter(1, 0))
    standard = np.vectorize(NormalDist().inv_cdf, otypes=[float])(chances)
    return _fill("trunc_normal_", tensor, np.clip(mean + scale * standard, a, b))


def _xavier_deviation(function: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(function, tensor).values()))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Glorot's scheme: uniform, with variance gain² · 2 / (fan_in + fan_out)."""
    bound = math.sqrt(3) * _xavier_deviation("xavier_uniform_", tensor, gain)
    return _draw("xavier_uniform_", tensor, "uniform", -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Any = None) -> Tensor:
    """Glorot's scheme: normal, with variance gain² · 2 / (fan_in + fan_out)."""
    return _draw("xavier_normal_", tensor, "normal", 0.0, _xavier_deviation("xavier_normal_", tensor, gain), generator)


def _kaiming_deviation(function: str, tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(function, tensor)
    check_choice(function, "mode", mode, fans)
    return calculate_gain(nonlinearity, slope) / math.sqrt(fans[mode])


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    """He's scheme: uniform, with variance gain² / fan. `a` is the slope of "leaky_relu"."""
    bound = math.sqrt(3) * _kaiming_deviation("kaiming_uniform_", tensor, a, mode, nonlinearity)
    return _draw("kaiming_uniform_", tensor, "uniform", -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu", generator: Any = None
) -> Tensor:
    """He's scheme: normal, with variance gain² / fan. `a` is the slope of "leaky_relu"."""
    deviation = _kaiming_deviation("kaiming_normal_", tensor, a, mode, nonlinearity)
    return _draw("kaiming_normal_", tensor, "normal", 0.0, deviation, generator)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Any = None) -> Tensor:
    """Fill with `gain` times orthonormal rows, or columns if there are fewer. Axes after the first count as one."""
    rows, *others = _shape("orthogonal_", tensor, 2)
    columns = math.prod(others)
    source = random if generator is None else generator
    basis, triangle = np.linalg.qr(source.normal(0.0, 1.0, (max(rows, columns), min(rows, columns)), dtype=np.float64))
    basis = basis * np.where(np.diagonal(triangle) < 0, -gain, gain)  # Without the signs the draw is not uniform.
    return _fill("orthogonal_", tensor, (basis.T if rows < columns else basis).reshape(tensor.shape))
