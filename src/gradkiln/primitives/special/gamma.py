"""The gamma, beta and zeta functions, and the pieces of Stirling's formula that keep large arguments exact."""

from __future__ import annotations

import math

from gradkiln.core.basics import broadcast_to, full, where
from gradkiln.core.node import Node, scalar
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.elementwise.arithmetic import absolute, floor, rint
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.special import (
    BERNOULLI,
    LARGE,
    STIRLING,
    lgamma,
    polygamma,
    polynomial,
    series_at_two,
)
from gradkiln.primitives.elementwise.transcendental import cos, exp, log, log1p, power, sin
from gradkiln.primitives.special import fits
from gradkiln.primitives.special.definition import (
    Formula,
    at_most,
    define_special,
    derivative,
    nan_unless,
    repeated,
    stacked,
)

_EXACT = 23
"""Up to here the gamma function of a whole number is a float64, and a product finds it exactly."""
_OVERFLOWED = 200
_ZETA_TERMS = 12


def is_odd(whole: Node) -> Node:
    return floor(whole * 0.5) * 2 < whole


def _sin_pi(x: Node) -> Node:
    nearest = rint(x)
    wave = sin((x - nearest) * math.pi)
    return where(is_odd(nearest), -wave, wave)


def _near_two(t: Node) -> Node:
    return t * polynomial(series_at_two(29), t)


def stirling_error(x: Node) -> Node:
    """lgamma(x) - (x - 1/2) log(x) + x - log(2π) / 2, for x >= `LARGE`."""
    inverse = 1 / x
    return inverse * polynomial(STIRLING, inverse * inverse)


def lgamma1p(x: Node) -> Node:
    """lgamma(1 + x), for x >= 0."""
    return where(x < 0.5, _near_two(x) - log1p(x), lgamma(x + 1))


def _large_log_rising(x: Node, step: Node) -> Node:
    """`log_rising` where x and x + step are both large."""
    before, after = 1 / x, 1 / (x + step)
    # The two errors of Stirling's formula differ by (after - before) times a divided difference, by Horner's rule.
    value, divided = before * STIRLING[-1], after * 0 + STIRLING[-1]
    for coefficient in [each for number in STIRLING[-2::-1] for each in (0, number)]:
        value = value + coefficient
        value, divided = value * before, divided * after + value
    return (x - 0.5) * log1p(step / x) + step * (log(x + step) - 1 - before * after * divided)


def log_rising(x: Node, step: Node) -> Node:
    """lgamma(x + step) - lgamma(x) where both are positive, with all its digits however small the step."""
    start = _large_log_rising(x + LARGE, step)
    return repeated(lambda k, total, x, step: total - log1p(step / (x + k)), range(LARGE)[::-1], start, x, step)


def log_ratio(x: Node, y: Node) -> Node:
    ratio = x / y
    return where((ratio > 1e-30) & (ratio < 1e30), log(ratio), log(x) - log(y))


def deviance(a: Node, x: Node, excess: Node) -> Node:
    """x - a - a log(x / a), which is never negative. `excess` is x - a."""
    v = excess * 0.5 / (a * 0.5 + x * 0.5)
    square = v * v
    near = v * (excess - a * square * polynomial([2 / (2 * k + 3) for k in range(19)], square))
    return where(absolute(v) < 1 / 3, near, excess - a * log_ratio(x, a))


def _times_factor(k: Node, product: Node, t: Node, nearest: Node) -> Node:
    return where(nearest > k, product * (t + k), product)


def _factors(x: Node) -> tuple[Node, Node, Node, Node]:
    """Whether x is reflected, and three finite factors. Γ(x) is first second / third, or 1 / (first second third)."""
    reflected = x < -0.5
    y = at_most(where(reflected, -x, x), _OVERFLOWED)
    nearest = rint(y)
    t = y - nearest
    steps = repeated(_times_factor, range(2, _EXACT), full(x.shape, 1, x.dtype), t, nearest)
    root, is_small = power(y, y * 0.5 - 0.25), y < _EXACT + 0.5
    first = where(is_small, steps, root * exp(-y))
    second = where(is_small, exp(_near_two(t)), root * (math.sqrt(math.tau) * exp(stirling_error(y))))
    below = where(nearest < 1, y * (y + 1), where(nearest < 2, y, 1))
    return reflected, first, second, where(reflected, _sin_pi(x) * (y / below / math.pi), below)


def _gamma(x: Node) -> Node:
    reflected, first, second, third = _factors(x)
    return where(reflected, nan_unless(floor(x) < x, 1 / (first * third) / second), first * second / third)


def _rgamma(x: Node) -> Node:
    reflected, first, second, third = _factors(x)
    return where(reflected, where(equal(x, -math.inf), 0, third) * first * second, third / first / second)


def _rgamma_slope(x: Node) -> Node:
    """The formula's own underflows too soon, and this product is 0 times infinity at the zeros."""
    return where(x > 0.5, -rgamma(x) * polygamma(at_most(x, _OVERFLOWED), 0), derivative(_rgamma)(x))


def _log_sine_ratio(x: Node, step: Node) -> Node:
    """log|sin(π (x + step)) / sin(πx)|, with all its digits however small the step."""
    t, s = x - rint(x), step - rint(step)
    sine, half = sin(t * math.pi), sin(s * (math.pi / 2))
    change = sin(s * math.pi) / sine * cos(t * math.pi) - half * half * 2
    return where(absolute(change) < 0.5, log1p(change), log(absolute(_sin_pi(t + s) / sine)))


def _betaln(a: Node, b: Node) -> Node:
    """lgamma(step) + lgamma(start) - lgamma(start + step), where `step` is the smaller in size."""
    by_a = absolute(a) < absolute(b)
    step, start = where(by_a, a, b), where(by_a, b, a)
    # Reflection takes the last two terms to positive arguments, and keeps their sum's rounding from a pole.
    reflected = start < 0
    x, move = where(reflected, 1 - start, start), where(reflected, -step, step)
    sign = where(reflected, scalar(-1, a.dtype), 1)
    cancels = (move > x * -0.5) & ((x >= LARGE) | (absolute(move) < 0.5))
    arguments = stacked(where(cancels, 1, x), where(cancels, 1, where(reflected, 1 - (a + b), a + b)), step)
    signs = stacked(sign, -sign, full(a.shape, 1, a.dtype))
    total = reduce_sum(lgamma(arguments) * signs, [0]) - where(cancels, log_rising(x, move) * sign, 0)
    total += where(reflected, _log_sine_ratio(start, step), 0)
    return where(equal(start, math.inf) & (step > 0), -start, total)


def _sum_of_powers(s: Node, q: Node) -> Node:
    """Hurwitz's zeta function for q > 0: some terms, then Euler and Maclaurin's formula for the rest."""
    end, bounded = q + _ZETA_TERMS, at_most(s, 1e3)  # Beyond that the rest underflows.
    factor = bounded / end
    rest = scalar(0.5, s.dtype)
    for k, number in enumerate(BERNOULLI, 1):
        rest += factor * (number / math.factorial(2 * k))
        factor *= (bounded + (2 * k - 1)) * (bounded + 2 * k) / end / end
    total = power(end, 1 - s) / (s - 1) + power(end, -s) * rest
    total = repeated(lambda k, total, s, q: total + power(q + k, -s), range(_ZETA_TERMS)[::-1], total, s, q)
    return where(equal(q, math.inf), 0, total)


def _hurwitz(s: Node, q: Node) -> Node:
    # For q < 0 the terms are those from the fraction up, and those from 1 - fraction to -q with their sign.
    fraction = q - floor(q)
    starts = stacked(floor(q) + 1 - q, 1 - q, where(q < 0, fraction, q))
    sums, sign = _sum_of_powers(broadcast_to(s, starts.shape), starts), where(is_odd(s), scalar(-1, s.dtype), 1)
    signs = stacked(where(q < 0, sign, 0), where(q < 0, -sign, 0), full(s.shape, 1, s.dtype))
    total = nan_unless((q >= 0) | equal(s, floor(s)), reduce_sum(where(equal(signs, 0), 0, sums * signs), [0]))
    return nan_unless(s >= 1, where(equal(s, 1) | ((q <= 0) & equal(fraction, 0)), math.inf, total))


def _riemann(s: Node) -> Node:
    reflected = s < -0.5
    t = at_most(where(reflected, 1 - s, s), 1e4)
    direct = _sum_of_powers(t, t * 0 + 2) + 1
    half = exp(at_most((lgamma(t) - t * math.log(math.tau)) * 0.5, 700))
    near = polynomial(fits.ZETA, s) / (s - 1)  # Below 1, the terms of the sum are far larger than it is.
    return where(reflected, _sin_pi(s * 0.5) * 2 * direct * half * half, where(s < 1, near, direct))


def _rel_entr(x: Node, y: Node) -> Node:
    close = (x < y * 2) & (y < x * 2)
    value = where(equal(x, 0), 0, x * where(close, log1p((x - y) / y), log_ratio(x, y)))
    return nan_unless(equal(x, x) & equal(y, y), where((x < 0) | (y < 0), math.inf, value))


gamma: Formula = define_special("gamma", _gamma, lambda x: gamma(x) * polygamma(x, 0))
rgamma = define_special("rgamma", _rgamma, _rgamma_slope)
betaln = define_special("betaln", _betaln, None, None)
hurwitz_zeta = define_special("hurwitz_zeta", _hurwitz, None, None)
riemann_zeta = define_special("riemann_zeta", _riemann, None)
entr = define_special(
    "entr", lambda x: where(x < 0, -math.inf, where(equal(x, 0), 0, -x * log(x))), lambda x: -1 - log(x)
)
rel_entr = define_special(
    "rel_entr", _rel_entr, lambda x, y: log_ratio(x, y) + 1, lambda x, y: -x / where(equal(x, 0) & equal(y, 0), 1, y)
)
