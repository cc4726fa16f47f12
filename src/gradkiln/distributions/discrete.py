"""Distributions of a count or a category."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from gradkiln.core.shapes import Shape
from gradkiln.distributions.base import COUNT, NOT_NEGATIVE, PROBABILITY, Distribution, Domain, parameter
from gradkiln.functions import namespace as gk
from gradkiln.functions import special
from gradkiln.functions.random import default_generator
from gradkiln.tensors.tensor import Tensor, read, wrap

_ENTROPY_TERMS = 128


def times_log(weight: Tensor, logarithm: Tensor) -> Tensor:
    """What has no weight adds nothing, even if it is impossible."""
    return weight * gk.where((weight == 0) & ~gk.isfinite(logarithm), 0, logarithm)


def _one_of(name: str, probs: Any, logits: Any) -> dict[str, Any]:
    if (probs is None) == (logits is None):
        raise ValueError(f"{name}: pass either probs or logits, and not both")
    return {"logits": logits} if probs is None else {"probs": probs}


def _summed_entropy(log_mass: Callable[[Tensor], Tensor], mean: Tensor, variance: Tensor) -> Tensor:
    """Over 25 standard deviations or more. A wide distribution is smooth enough to be summed at every few counts."""
    stride = gk.maximum(gk.ceil(gk.sqrt(variance) / 5), 1)[..., None]
    first = gk.maximum(gk.floor(mean[..., None] - stride * (_ENTROPY_TERMS / 2)), 0)
    logarithms = gk.log_softmax(log_mass(first + stride * gk.arange(_ENTROPY_TERMS)), -1)
    return gk.log(stride[..., 0]) - gk.sum(times_log(gk.exp(logarithms), logarithms), -1)


def _log_choose(n: Tensor, k: Tensor) -> Tensor:
    return gk.lgamma(n + 1) - gk.lgamma(k + 1) - gk.lgamma(n - k + 1)


class _Trials(Distribution):
    """Its last parameter is the chance of a success, as a probability or as a logit."""

    _domains: ClassVar = {"probs": PROBABILITY, "total_count": COUNT}

    def _chance(self, given: Tensor) -> Tensor:
        return given if "probs" in self._given else gk.sigmoid(given)

    def _logarithms(self, given: Tensor) -> tuple[Tensor, Tensor]:
        """Of the chances of success and of failure."""
        if "probs" in self._given:
            return gk.log(given), gk.log1p(-given)
        return -gk.softplus(-given), -gk.softplus(given)

    def _weighted(self, successes: Tensor, failures: Tensor, given: Tensor) -> Tensor:
        log_success, log_failure = self._logarithms(given)
        return times_log(successes, log_success) + times_log(failures, log_failure)

    def _chances(self, given: Tensor) -> tuple[Tensor, Tensor]:
        return self._chance(given), 1 - given if "probs" in self._given else gk.sigmoid(-given)

    @property
    def probs(self) -> Tensor:
        return self._spread(self._chance(self._parameters()[-1]))

    @property
    def logits(self) -> Tensor:
        given = self._parameters()[-1]
        return self._spread(special.logit(given) if "probs" in self._given else given)


class Bernoulli(_Trials):
    """1 with probability `probs`, or `sigmoid(logits)`, and otherwise 0. Draws are floats."""

    _support = Domain("0 or 1", lambda x: (x == 0) | (x == 1))

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._take(validate_args, **_one_of("Bernoulli", probs, logits))

    def _log_prob(self, x: Tensor, given: Tensor) -> Tensor:
        return self._weighted(x, 1 - x, given)

    def _draw(self, shape: Shape, given: Tensor) -> Tensor:
        return gk.astype(default_generator.random(shape, gk.float64) < self._chance(given), given.dtype)

    def _entropy(self, given: Tensor) -> Tensor:
        return -self._weighted(*self._chances(given), given)

    def _mean(self, given: Tensor) -> Tensor:
        return self._chance(given)

    def _variance(self, given: Tensor) -> Tensor:
        return gk.multiply(*self._chances(given))


class Binomial(_Trials):
    """The successes among `total_count` trials of `Bernoulli(probs, logits)`. Draws are floats."""

    _support = COUNT._replace(text="a whole number from 0 to total_count")
    _cancels = True
    total_count = parameter("total_count")

    def __init__(
        self, total_count: Any = 1, probs: Any = None, logits: Any = None, validate_args: bool | None = None
    ) -> None:
        self._take(validate_args, total_count=total_count, **_one_of("Binomial", probs, logits))

    def _inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return COUNT.holds(x) & (x <= parameters[0])

    def _log_prob(self, x: Tensor, n: Tensor, given: Tensor) -> Tensor:
        return _log_choose(n, x) + self._weighted(x, n - x, given)

    def _draw(self, shape: Shape, n: Tensor, given: Tensor) -> Tensor:
        return gk.astype(default_generator.binomial(n, self._chance(gk.astype(given, gk.float64)), shape), n.dtype)

    def _entropy(self, n: Tensor, given: Tensor) -> Tensor:
        def log_mass(k: Tensor) -> Tensor:
            return gk.where(k <= n[..., None], self._log_prob(k, n[..., None], given[..., None]), -math.inf)

        return _summed_entropy(log_mass, self._mean(n, given), self._variance(n, given))

    def _mean(self, n: Tensor, given: Tensor) -> Tensor:
        return n * self._chance(given)

    def _variance(self, n: Tensor, given: Tensor) -> Tensor:
        return n * gk.multiply(*self._chances(given))


class Poisson(Distribution):
    """The number of independent events, of which `rate` are expected. Draws are floats."""

    _domains: ClassVar = {"rate": NOT_NEGATIVE}
    _support = COUNT
    _cancels = True
    rate = parameter("rate")

    def __init__(self, rate: Any, validate_args: bool | None = None) -> None:
        self._take(validate_args, rate=rate)

    def _log_prob(self, x: Tensor, rate: Tensor) -> Tensor:
        return special.xlogy(x, rate) - rate - gk.lgamma(x + 1)

    def _draw(self, shape: Shape, rate: Tensor) -> Tensor:
        return gk.astype(default_generator.poisson(rate, shape), rate.dtype)

    def _entropy(self, rate: Tensor) -> Tensor:
        return _summed_entropy(lambda k: self._log_prob(k, rate[..., None]), rate, rate)

    def _mean(self, rate: Tensor) -> Tensor:
        return rate

    _variance = _mean


class Categorical(Distribution):
    """A position along the last axis of `probs` or `logits`, which need not be normalised. Draws are int64."""

    _ranks: ClassVar = {"probs": 1, "logits": 1}
    _support = COUNT._replace(text="a whole number from 0 to one less than the number of categories")

    def __init__(self, probs: Any = None, logits: Any = None, validate_args: bool | None = None) -> None:
        self._take(validate_args, **_one_of("Categorical", probs, logits))

    def _conditions(self, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
        if "logits" in named:
            holds = gk.all(named["logits"] < math.inf, -1) & gk.any(named["logits"] > -math.inf, -1)
            return {"logits must be numbers below infinity, and not all -inf": holds}
        total = gk.sum(named["probs"], -1)
        holds = gk.all(named["probs"] >= 0, -1) & (total > 0) & (total < math.inf)
        return {"probs must be finite, 0 or more, and not all 0": holds}

    def _chances(self, given: Tensor) -> Tensor:
        return given / gk.sum(given, -1, keepdims=True) if "probs" in self._given else gk.softmax(given, -1)

    def _logarithms(self, given: Tensor) -> Tensor:
        return gk.log(self._chances(given)) if "probs" in self._given else gk.log_softmax(given, -1)

    @property
    def probs(self) -> Tensor:
        return self._spread(self._chances(*self._parameters()), 1)

    @property
    def logits(self) -> Tensor:
        return self._spread(self._logarithms(*self._parameters()), 1)

    def _inside(self, x: Tensor, *parameters: Tensor) -> Tensor:
        return COUNT.holds(x) & (x < parameters[0].shape[-1])

    def _log_prob(self, x: Tensor, given: Tensor) -> Tensor:
        shape = gk.broadcast_shapes(x.shape, given.shape[:-1])
        positions = gk.broadcast_to(gk.astype(gk.where(self._inside(x, given), x, 0), gk.int64), shape)[..., None]
        # The logarithm comes last, since another category's chance of 0 would make the derivative NaN.
        table = self._chances(given) if "probs" in self._given else self._logarithms(given)
        table = gk.reshape(table, (1,) * (positions.ndim - table.ndim) + table.shape)
        chosen = gk.take_along_axis(table, positions, -1)[..., 0]
        return gk.log(chosen) if "probs" in self._given else chosen

    def _draw(self, shape: Shape, given: Tensor) -> Tensor:
        weights = gk.reshape(self._spread(self._chances(gk.astype(given, gk.float64)), 1), (-1, given.shape[-1]))
        count = math.prod(shape[: len(shape) - len(self.batch_shape)])
        return gk.reshape(wrap(default_generator._draws(read(weights), count, True)).T, shape)

    def _entropy(self, given: Tensor) -> Tensor:
        return -gk.sum(times_log(self._chances(given), self._logarithms(given)), -1)
