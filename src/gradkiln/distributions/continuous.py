"""Distributions of one real number."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from gradkiln.core.shapes import Shape
from gradkiln.distributions.base import NOT_NEGATIVE, POSITIVE, PROBABILITY, REAL, Distribution, parameter
from gradkiln.functions import namespace as gk
from gradkiln.functions import special
from gradkiln.functions.random import default_generator
from gradkiln.tensors.tensor import Tensor

_LOG_ROOT_TAU = math.log(math.tau) / 2


def inside_zero(x: Tensor) -> Tensor:
    """A draw that has underflowed would have no finite `log_prob`."""
    return gk.maximum(x, float(np.finfo(x.dtype).tiny))


def inside_one(x: Tensor) -> Tensor:
    return gk.minimum(inside_zero(x), 1 - float(np.finfo(x.dtype).epsneg))


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    """Quicker to compile than `betaln`, whose further digits the other terms of a density would lose anyway."""
    return gk.lgamma(a) + gk.lgamma(b) - gk.lgamma(a + b)


def _open_uniform(shape: Shape) -> Tensor:
    """In (0, 1), and in float64, so that the tails of a float32 draw are not cut short."""
    return gk.maximum(default_generator.random(shape, gk.float64), 2.0**-54)


def _standard_cauchy(shape: Shape, like: Tensor) -> Tensor:
    return gk.astype(gk.tan(math.pi * (_open_uniform(shape) - 0.5)), like.dtype)


def _cauchy_quantile(p: Tensor) -> Tensor:
    """tan(π (p - 1/2)), with all its digits in both tails and beside the median."""
    return gk.sin(math.pi * (p - 0.5)) / gk.sin(math.pi * gk.where(p < 0.5, p, 1 - p))


def _laplace_quantile(p: Tensor) -> Tensor:
    return gk.where(p < 0.5, gk.log(2 * p), -gk.log(2 - 2 * p))


class _Continuous(Distribution):
    has_rsample = True


class Normal(_Continuous):
    """Of mean `loc` and standard deviation `scale`."""

    _domains: ClassVar = {"scale": POSITIVE}
    loc, scale = parameter("loc"), parameter("scale")

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, loc=loc, scale=scale)

    def _log_prob(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return -(((x - loc) / scale) ** 2) / 2 - (gk.log(scale) + _LOG_ROOT_TAU)

    def _cdf(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return special.ndtr((x - loc) / scale)

    def _icdf(self, p: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return loc + scale * special.ndtri(p)

    def _draw(self, shape: Shape, loc: Tensor, scale: Tensor) -> Tensor:
        return loc + scale * default_generator.standard_normal(shape, scale.dtype)

    def _entropy(self, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.log(scale) + (_LOG_ROOT_TAU + 0.5)

    def _mean(self, loc: Tensor, scale: Tensor) -> Tensor:
        return loc

    def _variance(self, loc: Tensor, scale: Tensor) -> Tensor:
        return scale**2


class LogNormal(_Continuous):
    """The exponential of `Normal(loc, scale)`."""

    _domains: ClassVar = {"scale": POSITIVE}
    _support = POSITIVE
    loc, scale = parameter("loc"), parameter("scale")

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, loc=loc, scale=scale)

    def _log_prob(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return -(((gk.log(x) - loc) / scale) ** 2) / 2 - gk.log(x) - (gk.log(scale) + _LOG_ROOT_TAU)

    def _cdf(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.where(x <= 0, 0, special.ndtr((gk.log(x) - loc) / scale))

    def _icdf(self, p: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.exp(loc + scale * special.ndtri(p))

    def _draw(self, shape: Shape, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.exp(loc + scale * default_generator.standard_normal(shape, scale.dtype))

    def _entropy(self, loc: Tensor, scale: Tensor) -> Tensor:
        return loc + gk.log(scale) + (_LOG_ROOT_TAU + 0.5)

    def _mean(self, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.exp(loc + scale**2 / 2)

    def _variance(self, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.expm1(scale**2) * gk.exp(2 * loc + scale**2)


class HalfNormal(_Continuous):
    """The size of `Normal(0, scale)`."""

    _domains: ClassVar = {"scale": POSITIVE}
    _support = NOT_NEGATIVE
    scale = parameter("scale")

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, scale=scale)

    def _log_prob(self, x: Tensor, scale: Tensor) -> Tensor:
        return -((x / scale) ** 2) / 2 - (gk.log(scale) + (_LOG_ROOT_TAU - math.log(2)))

    def _cdf(self, x: Tensor, scale: Tensor) -> Tensor:
        return gk.where(x < 0, 0, gk.erf(x / (scale * math.sqrt(2))))

    def _icdf(self, p: Tensor, scale: Tensor) -> Tensor:
        return scale * math.sqrt(2) * special.erfinv(p)

    def _draw(self, shape: Shape, scale: Tensor) -> Tensor:
        return scale * gk.abs(default_generator.standard_normal(shape, scale.dtype))

    def _entropy(self, scale: Tensor) -> Tensor:
        return gk.log(scale) + (_LOG_ROOT_TAU + 0.5 - math.log(2))

    def _mean(self, scale: Tensor) -> Tensor:
        return scale * math.sqrt(2 / math.pi)

    def _variance(self, scale: Tensor) -> Tensor:
        return scale**2 * (1 - 2 / math.pi)


class Uniform(_Continuous):
    """Even on [low, high)."""

    _support = REAL._replace(text="from low to high")
    low, high = parameter("low"), parameter("high")

    def __init__(self, low: Any, high: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, low=low, high=high)

    def _conditions(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"low must be below high": named["low"] < named["high"]}

    def _inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return (parameters[0] <= x) & (x <= parameters[1])

    def _log_prob(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return gk.where(x < high, -gk.log(high - low), -math.inf)

    def _cdf(self, x: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return gk.where(x < low, 0, gk.where(x > high, 1, (x - low) / (high - low)))

    def _icdf(self, p: Tensor, low: Tensor, high: Tensor) -> Tensor:
        return low + p * (high - low)

    def _draw(self, shape: Shape, low: Tensor, high: Tensor) -> Tensor:
        x = low + (high - low) * default_generator.random(shape, low.dtype)
        return gk.where(x < high, x, gk.nextafter(high, low))

    def _entropy(self, low: Tensor, high: Tensor) -> Tensor:
        return gk.log(high - low)

    def _mean(self, low: Tensor, high: Tensor) -> Tensor:
        return (low + high) / 2

    def _variance(self, low: Tensor, high: Tensor) -> Tensor:
        return (high - low) ** 2 / 12


class Exponential(_Continuous):
    """The wait for an event that comes at `rate`."""

    _domains: ClassVar = {"rate": POSITIVE}
    _support = NOT_NEGATIVE
    rate = parameter("rate")

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, rate=rate)

    def _log_prob(self, x: Tensor, rate: Tensor) -> Tensor:
        return gk.log(rate) - rate * x

    def _cdf(self, x: Tensor, rate: Tensor) -> Tensor:
        return gk.where(x < 0, 0, -gk.expm1(-rate * x))

    def _icdf(self, p: Tensor, rate: Tensor) -> Tensor:
        return -gk.log1p(-p) / rate

    def _draw(self, shape: Shape, rate: Tensor) -> Tensor:
        return gk.astype(-gk.log(_open_uniform(shape)), rate.dtype) / rate

    def _entropy(self, rate: Tensor) -> Tensor:
        return 1 - gk.log(rate)

    def _mean(self, rate: Tensor) -> Tensor:
        return 1 / rate

    def _variance(self, rate: Tensor) -> Tensor:
        return 1 / rate**2


class Laplace(_Continuous):
    """Of density in proportion to exp(-|x - loc| / scale)."""

    _domains: ClassVar = {"scale": POSITIVE}
    loc, scale = parameter("loc"), parameter("scale")

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, loc=loc, scale=scale)

    def _log_prob(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return -gk.abs(x - loc) / scale - gk.log(2 * scale)

    def _cdf(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        z = (x - loc) / scale
        return gk.where(z < 0, gk.exp(z) / 2, 1 - gk.exp(-z) / 2)

    def _icdf(self, p: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return loc + scale * _laplace_quantile(p)

    def _draw(self, shape: Shape, loc: Tensor, scale: Tensor) -> Tensor:
        return loc + scale * gk.astype(_laplace_quantile(_open_uniform(shape)), scale.dtype)

    def _entropy(self, loc: Tensor, scale: Tensor) -> Tensor:
        return 1 + gk.log(2 * scale)

    def _mean(self, loc: Tensor, scale: Tensor) -> Tensor:
        return loc

    def _variance(self, loc: Tensor, scale: Tensor) -> Tensor:
        return 2 * scale**2


class Cauchy(_Continuous):
    """Of median `loc`, with half its mass within `scale` of that."""

    _domains: ClassVar = {"scale": POSITIVE}
    loc, scale = parameter("loc"), parameter("scale")

    def __init__(self, loc: Any, scale: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, loc=loc, scale=scale)

    def _log_prob(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return -gk.log1p(((x - loc) / scale) ** 2) - gk.log(math.pi * scale)

    def _cdf(self, x: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.atan2(scale, loc - x) / math.pi

    def _icdf(self, p: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return loc + scale * _cauchy_quantile(p)

    def _draw(self, shape: Shape, loc: Tensor, scale: Tensor) -> Tensor:
        return loc + scale * _standard_cauchy(shape, scale)

    def _entropy(self, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.log(4 * math.pi * scale)

    def _mean(self, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.full_like(loc, math.nan)

    def _variance(self, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.full_like(loc, math.inf)


class HalfCauchy(_Continuous):
    """The size of `Cauchy(0, scale)`."""

    _domains: ClassVar = {"scale": POSITIVE}
    _support = NOT_NEGATIVE
    scale = parameter("scale")

    def __init__(self, scale: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, scale=scale)

    def _log_prob(self, x: Tensor, scale: Tensor) -> Tensor:
        return -gk.log1p((x / scale) ** 2) - gk.log(math.pi / 2 * scale)

    def _cdf(self, x: Tensor, scale: Tensor) -> Tensor:
        return gk.where(x < 0, 0, gk.atan(x / scale) * (2 / math.pi))

    def _icdf(self, p: Tensor, scale: Tensor) -> Tensor:
        return scale * gk.sin(math.pi / 2 * p) / gk.sin(math.pi / 2 * (1 - p))

    def _draw(self, shape: Shape, scale: Tensor) -> Tensor:
        return scale * gk.abs(_standard_cauchy(shape, scale))

    def _entropy(self, scale: Tensor) -> Tensor:
        return gk.log(math.tau * scale)

    def _mean(self, scale: Tensor) -> Tensor:
        return gk.full_like(scale, math.inf)

    def _variance(self, scale: Tensor) -> Tensor:
        return gk.full_like(scale, math.inf)


class StudentT(_Continuous):
    """Student's distribution with `df` degrees of freedom, shifted and scaled."""

    _domains: ClassVar = {"df": POSITIVE, "scale": POSITIVE}
    df, loc, scale = parameter("df"), parameter("loc"), parameter("scale")

    def __init__(self, df: Any, loc: Any = 0.0, scale: Any = 1.0, validate_args: bool | None = None) -> None:
        self._take(validate_args, df=df, loc=loc, scale=scale)

    def _log_width(self, df: Tensor, scale: Tensor) -> Tensor:
        """In float32 the difference would have no digits left at a large `df`."""
        wide = gk.astype(df, gk.float64)
        width = gk.lgamma(wide / 2) - gk.lgamma((wide + 1) / 2) + gk.log(math.pi * wide) / 2
        return gk.astype(width, df.dtype) + gk.log(scale)

    def _log_prob(self, x: Tensor, df: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return -(df + 1) / 2 * gk.log1p(((x - loc) / scale) ** 2 / df) - self._log_width(df, scale)

    def _draw(self, shape: Shape, df: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        spread = gk.exp((gk.log(df / 2) - default_generator._log_gamma(df / 2, shape)) / 2)
        return loc + scale * gk.astype(spread, df.dtype) * default_generator.standard_normal(shape, scale.dtype)

    def _entropy(self, df: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        wide = gk.astype(df, gk.float64) / 2
        return gk.astype((wide + 0.5) * (gk.digamma(wide + 0.5) - gk.digamma(wide)), df.dtype) + self._log_width(
            df, scale
        )

    def _mean(self, df: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.where(df > 1, loc, math.nan)

    def _variance(self, df: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        return gk.where(df > 2, scale**2 * df / (df - 2), gk.where(df > 1, math.inf, math.nan))


class Gamma(_Continuous):
    """Of shape `concentration`, and mean `concentration / rate`."""

    _domains: ClassVar = {"concentration": POSITIVE, "rate": POSITIVE}
    _support = NOT_NEGATIVE
    _cancels = True
    concentration, rate = parameter("concentration"), parameter("rate")

    def __init__(self, concentration: Any, rate: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, concentration=concentration, rate=rate)

    def _log_prob(self, x: Tensor, concentration: Tensor, rate: Tensor) -> Tensor:
        return (
            special.xlogy(concentration - 1, x) - rate * x + (concentration * gk.log(rate) - gk.lgamma(concentration))
        )

    def _cdf(self, x: Tensor, concentration: Tensor, rate: Tensor) -> Tensor:
        return gk.where(x < 0, 0, special.gammainc(concentration, rate * x))

    def _draw(self, shape: Shape, concentration: Tensor, rate: Tensor) -> Tensor:
        return inside_zero(gk.astype(gk.exp(default_generator._log_gamma(concentration, shape)) / rate, rate.dtype))

    def _entropy(self, concentration: Tensor, rate: Tensor) -> Tensor:
        return concentration - gk.log(rate) + gk.lgamma(concentration) + (1 - concentration) * gk.digamma(concentration)

    def _mean(self, concentration: Tensor, rate: Tensor) -> Tensor:
        return concentration / rate

    def _variance(self, concentration: Tensor, rate: Tensor) -> Tensor:
        return concentration / rate**2


class Beta(_Continuous):
    """On [0, 1], of mean `concentration1 / (concentration1 + concentration0)`."""

    _domains: ClassVar = {"concentration1": POSITIVE, "concentration0": POSITIVE}
    _support = PROBABILITY
    _cancels = True
    concentration1, concentration0 = parameter("concentration1"), parameter("concentration0")

    def __init__(self, concentration1: Any, concentration0: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, concentration1=concentration1, concentration0=concentration0)

    def _log_prob(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - log_beta(a, b)

    def _cdf(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        return gk.where(x < 0, 0, gk.where(x > 1, 1, special.betainc(a, b, x)))

    def _draw(self, shape: Shape, a: Tensor, b: Tensor) -> Tensor:
        return inside_one(default_generator._beta(a, b, shape))

    def _entropy(self, a: Tensor, b: Tensor) -> Tensor:
        return log_beta(a, b) - (a - 1) * gk.digamma(a) - (b - 1) * gk.digamma(b) + (a + b - 2) * gk.digamma(a + b)

    def _mean(self, a: Tensor, b: Tensor) -> Tensor:
        return a / (a + b)

    def _variance(self, a: Tensor, b: Tensor) -> Tensor:
        return a * b / ((a + b) ** 2 * (a + b + 1))
