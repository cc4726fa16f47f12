"""Kullback and Leibler's divergence, for the pairs that have it in closed form."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gradkiln.core.shapes import broadcast_shapes
from gradkiln.distributions import continuous, discrete, multivariate
from gradkiln.distributions.base import Distribution, Independent, in_float64
from gradkiln.distributions.discrete import times_log
from gradkiln.functions import namespace as gk
from gradkiln.functions import special
from gradkiln.functions.random import require
from gradkiln.tensors.tensor import Tensor, read

Rule = Callable[[Any, Any], Tensor]

_RULES: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Rule], Rule]:
    """A decorator for the function `(p, q)` that `kl_divergence` is to use for these classes and their subclasses."""

    def register(rule: Rule) -> Rule:
        _RULES[type_p, type_q] = rule
        return rule

    return register


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean of `p.log_prob(x) - q.log_prob(x)` over the draws of `p`."""
    if not isinstance(p, Distribution) or not isinstance(q, Distribution):
        raise TypeError(f"kl_divergence: got a {type(p).__name__} and a {type(q).__name__}; pass two distributions")
    if p.event_shape != q.event_shape:
        raise ValueError(f"kl_divergence: the events have shapes {p.event_shape} and {q.event_shape}; make them equal")
    shape = broadcast_shapes("kl_divergence", p.batch_shape, q.batch_shape)
    rules = [_RULES[own, other] for own in type(p).__mro__ for other in type(q).__mro__ if (own, other) in _RULES]
    if not rules:
        raise NotImplementedError(
            f"kl_divergence: there is no formula for {type(p).__name__} and {type(q).__name__}; average "
            "p.log_prob(x) - q.log_prob(x) over draws x of p, or add one with register_kl"
        )
    result = rules[0](p, q)
    return result if result.shape == shape else gk.broadcast_to(result, shape)


def _within(*families: type[Distribution]) -> Callable[[Callable[..., Tensor]], Callable[..., Tensor]]:
    """Register a formula of the parameters of p and then those of q."""

    def register(formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
        for family in families:
            own = functools.partial(in_float64, formula) if family._cancels else formula
            _RULES[family, family] = lambda p, q, own=own: own(*q._parameters(*p._given.values()))  # type: ignore[misc]
        return formula

    return register


@_within(continuous.HalfNormal)
def _scales(scale: Tensor, other: Tensor) -> Tensor:
    return ((scale / other) ** 2 - 1) / 2 - gk.log(scale / other)


@_within(continuous.Normal, continuous.LogNormal)
def _normals(loc: Tensor, scale: Tensor, other_loc: Tensor, other_scale: Tensor) -> Tensor:
    return _scales(scale, other_scale) + ((loc - other_loc) / other_scale) ** 2 / 2


@_within(continuous.Uniform)
def _uniforms(low: Tensor, high: Tensor, other_low: Tensor, other_high: Tensor) -> Tensor:
    return gk.where((other_low > low) | (other_high < high), math.inf, gk.log((other_high - other_low) / (high - low)))


@_within(continuous.Exponential)
def _exponentials(rate: Tensor, other: Tensor) -> Tensor:
    return other / rate - 1 - gk.log(other / rate)


@_within(continuous.Laplace)
def _laplaces(loc: Tensor, scale: Tensor, other_loc: Tensor, other_scale: Tensor) -> Tensor:
    gap = gk.where(loc < other_loc, other_loc - loc, loc - other_loc)  # The whole has no kink, so `abs` must mark none.
    return (gap + scale * gk.exp(-gap / scale)) / other_scale - 1 - gk.log(scale / other_scale)


@_within(continuous.Cauchy)
def _cauchys(loc: Tensor, scale: Tensor, other_loc: Tensor, other_scale: Tensor) -> Tensor:
    return gk.log1p(((scale - other_scale) ** 2 + (loc - other_loc) ** 2) / (4 * scale * other_scale))


@_within(continuous.HalfCauchy)
def _half_cauchys(scale: Tensor, other: Tensor) -> Tensor:
    return gk.log1p((scale - other) ** 2 / (4 * scale * other))


@_within(continuous.Gamma)
def _gammas(shape: Tensor, rate: Tensor, other_shape: Tensor, other_rate: Tensor) -> Tensor:
    by_shape = (shape - other_shape) * gk.digamma(shape) - gk.lgamma(shape) + gk.lgamma(other_shape)
    return by_shape + other_shape * gk.log(rate / other_rate) + shape * (other_rate / rate - 1)


@_within(continuous.Beta)
def _betas(a: Tensor, b: Tensor, other_a: Tensor, other_b: Tensor) -> Tensor:
    return _dirichlets(*[gk.stack(gk.broadcast_arrays(*pair), -1) for pair in ((a, b), (other_a, other_b))])


@_within(multivariate.Dirichlet)
def _dirichlets(own: Tensor, other: Tensor) -> Tensor:
    constants = multivariate.log_multivariate_beta(other) - multivariate.log_multivariate_beta(own)
    return constants + gk.sum((own - other) * multivariate.mean_logarithms(own), -1)


@_within(multivariate.MultivariateNormal)
def _multivariate_normals(loc: Tensor, triangle: Tensor, other_loc: Tensor, other: Tensor) -> Tensor:
    squares = sum(multivariate.whitened_square(other, each) for each in (triangle, (loc - other_loc)[..., None]))
    return (squares - loc.shape[-1]) / 2 + multivariate.log_determinant(other) - multivariate.log_determinant(triangle)


@_within(discrete.Poisson)
def _poissons(rate: Tensor, other: Tensor) -> Tensor:
    return special.xlogy(rate, rate) - special.xlogy(rate, other) - rate + other


def _relative(chance: Tensor, own: Tensor, other: Tensor) -> Tensor:
    """One outcome's term. It is infinite if only q rules the outcome out, even where p's chance has underflowed."""
    return gk.where((other == -math.inf) & (own > -math.inf), math.inf, times_log(chance, own - other))


@register_kl(discrete.Bernoulli, discrete.Bernoulli)
def _trials(p: Any, q: Any) -> Tensor:
    *_, own = p._parameters(*q._given.values())
    *_, other = q._parameters(own)
    return gk.add(*map(_relative, p._chances(own), p._logarithms(own), q._logarithms(other)))


@register_kl(discrete.Binomial, discrete.Binomial)
def _binomials(p: Any, q: Any) -> Tensor:
    require(read(p.total_count == q.total_count), "kl_divergence: two Binomials must have the same total_count")
    return times_log(p.total_count, _trials(p, q))


@register_kl(discrete.Categorical, discrete.Categorical)
def _categoricals(p: Any, q: Any) -> Tensor:
    own, other = q._parameters(*p._given.values())
    if own.shape[-1] != other.shape[-1]:
        raise ValueError(f"kl_divergence: got {own.shape[-1]} and {other.shape[-1]} categories; make them equal")
    return gk.sum(_relative(p._chances(own), p._logarithms(own), q._logarithms(other)), -1)


@register_kl(Independent, Independent)
def _independents(p: Any, q: Any) -> Tensor:
    return p._summed(kl_divergence(p.base_dist, q.base_dist))
