"""Random draws. They have PyTorch's distributions, but are not its numbers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch

from gradkiln.core.dtypes import DType, float64, int64, is_bool, is_float
from gradkiln.functions import namespace as gk
from gradkiln.functions.random import Generator
from gradkiln.pytorch.operators.table import common, composition, default_float, is_number, require, rule, typed
from gradkiln.tensors.tensor import Tensor


def _uniform(shape: Any, dtype: DType, generator: Generator) -> Tensor:
    return generator.random(tuple(shape), dtype if is_float(dtype) else float64)


def _normal(shape: Any, dtype: DType, generator: Generator) -> Tensor:
    return generator.standard_normal(tuple(shape), dtype)


def _exponential(x: Tensor, generator: Generator) -> Tensor:
    """Never 0, since it is divided by."""
    return gk.maximum(-gk.log1p(-_uniform(x.shape, x.dtype, generator)), float(np.finfo(np.float32).tiny))


def _add_standard_draws() -> None:
    for name, draw in {"rand": _uniform, "randn": _normal}.items():
        rule(name)(lambda size, *, dtype, generator, draw=draw: draw(size, dtype or default_float(), generator))
        rule(f"{name}_like")(lambda x, *, dtype, generator, draw=draw: draw(x.shape, dtype or x.dtype, generator))


_add_standard_draws()
rule("uniform")(lambda x, low, high, *, generator: _uniform(x.shape, x.dtype, generator) * (high - low) + low)
rule("normal_", "normal_functional")(
    lambda x, mean, spread, *, generator: _normal(x.shape, x.dtype, generator) * spread + mean
)
rule("log_normal")(lambda x, mean, spread, *, generator: gk.exp(_normal(x.shape, x.dtype, generator) * spread + mean))
rule("exponential")(lambda x, rate, *, generator: _exponential(x, generator) / rate)
rule("geometric")(lambda x, chance, *, generator: gk.ceil(_exponential(x, generator) / -math.log1p(-chance)))
rule("cauchy")(
    lambda x, median, spread, *, generator: (
        gk.tan((_uniform(x.shape, x.dtype, generator) - 0.5) * math.pi) * spread + median
    )
)
rule("randperm")(lambda length, *, dtype, generator: generator.permutation(length))


@rule("normal")
def _normal_around(
    mean: Any, spread: Any, size: Any = None, *, dtype: DType | None = None, generator: Generator
) -> Tensor:
    mean, spread = common(mean, spread, floats=True)
    require(spread >= 0, "normal expects all elements of std >= 0.0")
    shape = gk.broadcast_shapes(mean.shape, spread.shape) if size is None else size
    return _normal(shape, dtype or mean.dtype, generator) * spread + mean


@rule("bernoulli")
def _bernoulli(x: Tensor, chance: Any = None, *, generator: Generator) -> Tensor:
    chance = x if chance is None else chance
    if not is_number(chance):
        require((chance >= 0) & (chance <= 1), "bernoulli: all probabilities must be between 0 and 1")
    return _uniform(x.shape, default_float() if is_number(chance) else chance.dtype, generator) < chance


def _integers(bounds: Any, shape: Any, generator: Generator) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return generator.integers(typed(low, int64), typed(high, int64), tuple(shape))


rule("randint")(lambda *others, dtype, generator: _integers(others[:-1], others[-1], generator))
rule("randint_like")(lambda x, *bounds, dtype, generator: _integers(bounds, x.shape, generator))


@rule("random")
def _whole_numbers(x: Tensor, *bounds: Any, generator: Generator) -> Tensor:
    if bounds and bounds[-1] is not None:
        return _integers(bounds, x.shape, generator)
    highest = (
        2 ** (np.finfo(x.dtype).nmant + 1) if is_float(x.dtype) else 1 if is_bool(x.dtype) else np.iinfo(x.dtype).max
    )
    return generator.integers(bounds[0] if bounds else 0, int(highest), tuple(x.shape), endpoint=True)


@rule("multinomial")
def _multinomial(weights: Tensor, samples: int, replacement: bool, *, generator: Generator) -> Tensor:
    total = gk.sum(weights, axis=-1, keepdims=True)
    require((weights >= 0) & gk.isfinite(total) & (total > 0), "multinomial: invalid probabilities")
    if not replacement or samples == 1:  # The first of several exponential clocks to ring.
        keys = weights / _exponential(weights, generator)
        return gk.argmax(keys, axis=-1, keepdims=True) if samples == 1 else gk.topk(keys, samples)[1]
    edges = gk.cumsum(typed(weights, float64), axis=-1)
    points = generator.random((*weights.shape[:-1], samples), float64) * edges[..., -1:]
    return gk.sum(typed(edges[..., None, :-1] <= points[..., None], int64), axis=-1)


@composition("native_dropout")
def _dropout(x: torch.Tensor, chance: float, is_training: bool | None) -> Any:
    if is_training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    is_kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - chance)
    return x * is_kept * (0 if chance == 1 else 1 / (1 - chance)), is_kept


@composition("rrelu_with_noise")
def _rrelu(x: torch.Tensor, slopes: torch.Tensor, *settings: Any) -> torch.Tensor:
    low, high, is_training, generator = settings
    if not is_training:
        return torch.ops.aten.leaky_relu(x, (low + high) / 2)
    return x * slopes.uniform_(low, high, generator=generator).masked_fill_(x > 0, 1)


composition("rrelu_with_noise_")(lambda x, *others: x.copy_(_rrelu(x, *others)))
