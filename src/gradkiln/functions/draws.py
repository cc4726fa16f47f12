"""From random words to draws: the distributions whose draws take a varying number of words.

For those, each element takes one word of the stream as the key of a stream of its own. So its draw does not depend on
how many attempts the others need, and a generator moves on by a known amount. All floats here are float64.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

from gradkiln.core.basics import cast, full, where, zeros
from gradkiln.core.body import trace_body
from gradkiln.core.dtypes import bool_, float64, int64, uint64
from gradkiln.core.node import Node, apply, scalar, stop_gradient
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.control.loops import while_loop
from gradkiln.primitives.elementwise.arithmetic import floor, is_finite, minimum
from gradkiln.primitives.elementwise.transcendental import cos, exp, log, log1p, sqrt
from gradkiln.primitives.elementwise.words import mix, unit_interval
from gradkiln.primitives.special.gamma import log_rising
from gradkiln.primitives.special.incomplete import LOG_GAMMA_DRAW

GAMMA = 0x9E3779B97F4A7C15
LARGEST_COUNT = 2.0**52

Uniform = Callable[[], Node]
"""Each call gives new numbers in (0, 1)."""

_WORDS_PER_ATTEMPT = 4
_SMALL_MEAN = 10
"""Below this a count is found by adding up probabilities."""


def _open_interval(word: Node) -> Node:
    return unit_interval(word | 1 << 11, float64)


def _is_any(flags: Node) -> Node:
    return reduce_sum(cast(flags, int64), range(flags.ndim)) > 0


def _until_accepted(attempt: Callable[..., tuple[Node, Node]], keys: Node, wanted: Node, *operands: Node) -> Node:
    """The first value that `attempt(uniform, *operands)` accepts, for each element that is `wanted`."""

    def body(keys: Node, *inputs: Node) -> list[Node]:
        *own, _, used, pending, found = inputs
        counter = itertools.count(1)
        value, accepted = attempt(lambda: _open_interval(mix(keys + (used + next(counter)) * GAMMA)), *own)
        left = pending & ~accepted
        return [_is_any(left), used + _WORDS_PER_ATTEMPT, left, where(pending, value, found)]

    start = [_is_any(wanted), scalar(0, uint64), wanted, full(keys.shape, math.nan, float64)]
    traced = trace_body([node.type for node in (keys, *operands, *start)], body)
    return while_loop(traced, [keys, *operands], start)[-1]


def _gamma_attempt(uniform: Uniform, shape: Node) -> tuple[Node, Node]:
    """Marsaglia and Tsang's cube of a normal number. A shape below 1 is raised by 1, and a power makes up for that."""
    centre = where(shape < 1, shape + 1, shape) - 1 / 3
    normal = sqrt(log(uniform()) * -2) * cos(uniform() * math.tau)
    step = normal / sqrt(centre * 9)
    log_cube = log1p(step) * 3
    accepted = log(uniform()) < normal * normal * 0.5 + centre * (log_cube - step * (3 + step * (3 + step)))
    return log(centre) + log_cube + where(shape < 1, log(uniform()) / shape, 0), accepted


def log_gamma(keys: Node, shape: Node) -> Node:
    """Logarithms of gamma numbers, which do not underflow. Their derivative is that of a fixed quantile."""
    fixed = stop_gradient(shape)
    return apply(LOG_GAMMA_DRAW, (shape, _until_accepted(_gamma_attempt, keys, (fixed > 0) & is_finite(fixed), fixed)))


def _by_inversion(left: Node, wanted: Node, first: Node, rate: Node, decline: Node) -> Node:
    """The count at which the probabilities pass `left`. Each is the last times (rate - k decline) / (k + 1)."""

    def body(rate: Node, decline: Node, _: Node, pending: Node, k: Node, left: Node, mass: Node) -> list[Node]:
        left, mass = left - mass, mass * (rate - k * decline) / (k + 1)
        pending = pending & (left > 0) & (mass > 1e-18)  # Rounding may leave the sum just short of 1.
        return [_is_any(pending), pending, where(pending, k + 1, k), left, mass]

    start = [scalar(True, bool_), wanted, zeros(*left.type), left, first]
    traced = trace_body([node.type for node in (rate, decline, *start)], body)
    return while_loop(traced, [rate, decline], start)[2]


def _under_the_hat(uniform: Uniform, mean: Node, variance: Node) -> tuple[Node, Node]:
    """Stadlober's ratio of uniforms: a count, and the log of the share of the mode's probability that it needs."""
    width = sqrt((variance + 0.5) * (8 / math.e)) + (3 - 2 * math.sqrt(3 / math.e))
    height = uniform()
    return floor(mean + 0.5 + width * (uniform() - 0.5) / height), log(height) * 2


def _poisson_attempt(uniform: Uniform, mean: Node) -> tuple[Node, Node]:
    (k, needed), mode = _under_the_hat(uniform, mean, mean), floor(mean)
    return k, (k >= 0) & (needed <= (k - mode) * log(mean) - log_rising(mode + 1, k - mode))


def poisson(keys: Node, mean: Node) -> Node:
    small = mean < _SMALL_MEAN
    few = _by_inversion(_open_interval(keys), small, exp(-mean), mean, zeros(*mean.type))
    return where(small, few, _until_accepted(_poisson_attempt, keys, ~small & (mean <= LARGEST_COUNT), mean))


def _binomial_attempt(uniform: Uniform, n: Node, p: Node) -> tuple[Node, Node]:
    (k, needed), mode = _under_the_hat(uniform, n * p, n * p * (1 - p)), floor((n + 1) * p)
    share = (k - mode) * log(p / (1 - p)) - log_rising(mode + 1, k - mode) - log_rising(n - mode + 1, mode - k)
    return k, (k >= 0) & (k <= n) & (needed <= share)


def binomial(keys: Node, n: Node, p: Node) -> Node:
    rarer = minimum(p, 1 - p)
    small, odds = n * rarer < _SMALL_MEAN, rarer / (1 - rarer)
    few = _by_inversion(_open_interval(keys), small, exp(n * log1p(-rarer)), n * odds, odds)
    wanted = (n * rarer >= _SMALL_MEAN) & (n <= LARGEST_COUNT) & (rarer > 0)
    count = where(small, few, _until_accepted(_binomial_attempt, keys, wanted, n, rarer))
    return where(p > 0.5, n - count, count)
