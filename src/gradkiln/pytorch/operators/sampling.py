"""Random draws. They have PyTorch's distributions, but are not its numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradkiln.core.dim import plain
from gradkiln.core.dtypes import DType, float64, int64, is_bool, is_complex, is_float, part_of
from gradkiln.functions import namespace as gk
from gradkiln.functions import special
from gradkiln.functions.random import Generator
from gradkiln.primitives.complexes.parts import join
from gradkiln.primitives.special.incomplete import log_draw_slope
from gradkiln.pytorch.halves import HALVES, computed_in, rounded
from gradkiln.pytorch.operators.table import Real, common, composition, default_float, is_number, require, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.differentiation import jvp


def _uniform(shape: Any, dtype: DType, generator: Generator) -> Tensor:
    return generator.random(tuple(shape), dtype if is_float(dtype) else float64)


def _normal(shape: Any, dtype: DType, generator: Generator) -> Tensor:
    return generator.standard_normal(tuple(shape), dtype)


def _exponential(x: Tensor, generator: Generator) -> Tensor:
    """Never 0, since it is divided by."""
    return gk.maximum(-gk.log1p(-_uniform(x.shape, x.dtype, generator)), float(np.finfo(np.float32).tiny))


def _by_parts(dtype: DType, draw: Callable[[DType], Tensor]) -> Tensor:
    return wrap(join(*[read(draw(part_of(dtype))) for _ in range(2)])) if is_complex(dtype) else draw(dtype)


def _between(shape: Any, low: Any, high: Any, generator: Generator, real: Real) -> Tensor:
    dtype = real.results.dtype
    found = _by_parts(computed_in(dtype), lambda own: _uniform(shape, own, generator) * (high - low) + low)
    # Rounding must not reach the upper end.
    return gk.where(rounded(found, dtype) == rounded(high, dtype), low, found) if dtype in HALVES else found


def _standard_normal(shape: Any, dtype: DType, generator: Generator) -> Tensor:
    found = _by_parts(dtype, lambda own: _normal(shape, own, generator))
    return found * math.sqrt(0.5) if is_complex(dtype) else found


rule("rand")(lambda size, *, dtype, generator, real: _between(size, 0, 1, generator, real))
rule("rand_like")(lambda x, *, dtype, generator, real: _between(x.shape, 0, 1, generator, real))
rule("uniform")(lambda x, low, high, *, generator, real: _between(x.shape, low, high, generator, real))
rule("randn")(lambda size, *, dtype, generator: _standard_normal(size, dtype or default_float(), generator))
rule("randn_like")(lambda x, *, dtype, generator: _standard_normal(x.shape, dtype or x.dtype, generator))
rule("exponential")(lambda x, rate, *, generator: _exponential(x, generator) / rate)
rule("geometric")(lambda x, chance, *, generator: gk.ceil(_exponential(x, generator) / -math.log1p(-chance)))
rule("randperm")(lambda length, *, dtype, generator: generator.permutation(length))


@rule("normal_", "normal_functional")
def _normal_like(x: Tensor, mean: Any, spread: Any, *, generator: Generator) -> Tensor:
    shift = mean * (1 + 1j) if is_complex(x.dtype) else mean  # PyTorch adds it to both parts.
    return _standard_normal(x.shape, x.dtype, generator) * spread + shift


rule("log_normal")(lambda *given, generator: gk.exp(_normal_like(*given, generator=generator)))


@rule("cauchy")
def _cauchy(x: Tensor, median: Any, spread: Any, *, generator: Generator) -> Tensor:
    return gk.tan((_uniform(x.shape, x.dtype, generator) - 0.5) * math.pi) * spread + median


@rule("normal")
def _normal_around(
    mean: Any, spread: Any, size: Any = None, *, dtype: DType | None = None, generator: Generator
) -> Tensor:
    mean, spread = common(mean, spread, floats=True)
    if is_complex(dtype or mean.dtype):
        raise NotImplementedError("jit: torch.normal cannot be compiled for complex numbers; use torch.randn")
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
def _whole_numbers(x: Tensor, *bounds: Any, generator: Generator, real: Real) -> Tensor:
    if bounds and bounds[-1] is not None:
        return _integers(bounds, x.shape, generator)
    if is_float(x.dtype):
        highest = 2 / torch.finfo(real.results.dtype).eps
    else:
        highest = 1 if is_bool(x.dtype) else np.iinfo(x.dtype).max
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


rule("poisson")(lambda rate, *, generator: generator.poisson(rate))


@rule("binomial")
def _binomial(trials: Tensor, chance: Tensor, *, generator: Generator) -> Tensor:
    return generator.binomial(gk.floor(gk.maximum(trials, 0)), gk.clip(chance, 0, 1))


def _log_gamma(shape: Tensor, generator: Generator) -> Tensor:
    """Small shapes give draws that only a logarithm can hold."""
    is_positive = shape > 0
    draws = generator._log_gamma(gk.where(is_positive, shape, 1), plain(shape.shape))
    return gk.where(is_positive, draws, gk.log(typed(shape, float64)))


@rule("_standard_gamma")
def _gamma(shape: Tensor, *, generator: Generator) -> Tensor:
    return gk.maximum(gk.exp(_log_gamma(shape, generator)), float(np.finfo(shape.dtype).tiny))


@rule("_sample_dirichlet")
def _dirichlet(shape: Tensor, *, generator: Generator) -> Tensor:
    limits = np.finfo(shape.dtype)
    return gk.clip(gk.softmax(_log_gamma(shape, generator), axis=-1), float(limits.tiny), 1 - float(limits.epsneg))


@rule("_standard_gamma_grad")
def _gamma_slope(shape: Tensor, x: Tensor) -> Tensor:
    """How a draw moves with `shape` while its quantile stays."""
    shape, x = gk.broadcast_arrays(typed(shape, float64), typed(x, float64))
    return x * wrap(log_draw_slope(read(shape), read(gk.log(x))))


@rule("_dirichlet_grad")
def _dirichlet_slope(x: Tensor, shape: Tensor, total: Tensor) -> Tensor:
    """The same for a beta draw, over 1 - x. The smaller of the two tails is the more accurate."""
    x, shape, total = gk.broadcast_arrays(*[typed(own, float64) for own in (x, shape, total)])
    rest, is_low = total - shape, x * total < shape

    def log_tail(a: Tensor) -> Tensor:
        return gk.where(is_low, special.log_betainc(a, rest, x), special.log_betaincc(a, rest, x))

    value, slope = jvp(log_tail, (shape,), (gk.ones_like(shape),))
    log_density = special.xlogy(shape - 1, x) + special.xlog1py(rest, -x) - special.betaln(shape, rest)
    return gk.where(is_low, -slope, slope) * gk.exp(value - log_density)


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
