"""The regularised incomplete gamma and beta functions, with no loop that depends on the data.

Each finds the logarithm of one tail, and the other from it. Near zero that is the lower tail, from a power series.
Elsewhere it is the tail that does not hold the mean. As a function of s, the step in log(x) or logit(x), the density
there is its value at x times exp(-fall(s)), where `fall` is convex and grows from 0. One Gauss-Legendre rule integrates
that for parameters of any size.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from gradkiln.core.basics import where, zeros
from gradkiln.core.node import Node, stop_gradient
from gradkiln.core.primitive import Primitive
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.definition import batch_all
from gradkiln.primitives.elementwise.arithmetic import absolute
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.special import LARGE, lgamma, polynomial
from gradkiln.primitives.elementwise.transcendental import exp, expm1, hypot, log, log1p, power, sqrt
from gradkiln.primitives.special import fits
from gradkiln.primitives.special.definition import (
    Formula,
    along_first,
    at_most,
    define_special,
    derivative,
    nan_unless,
    repeated,
)
from gradkiln.primitives.special.gamma import deviance, lgamma1p, log_ratio, log_rising, stirling_error

_SERIES_REACH = 1.5
_GAMMA_TERMS, _BETA_TERMS = 23, 56
_DEPTH = 44
"""The integral ends where the density has fallen by e to this power."""
_NEWTON_STEPS = 3
_TINIEST_FACTOR = 1e-300  # Below it, the rest of a tail could overflow.


class Tail(NamedTuple):
    """It is `factor * exp(exponent)`, and at most a half unless the factor is 1.

    The factor is a small shape that the tail is nearly proportional to. In the exponent, the second derivative by that
    shape would be a difference of two huge terms.
    """

    is_lower: Node
    factor: Node
    exponent: Node

    @property
    def logarithm(self) -> Node:
        return self.exponent + log(self.factor)


def _factored(shape: Node, is_wanted: Node) -> tuple[Node, Node]:
    """The shape as a `Tail`'s factor, and the rest of it. One of them is 1."""
    is_small = is_wanted & (shape < 1) & (shape > _TINIEST_FACTOR)
    return where(is_small, shape, 1), where(is_small, 1, shape)


def _curved(s: Node) -> Node:
    """exp(s) - 1 - s."""
    return where(absolute(s) < 0.5, s * s * polynomial([1 / math.factorial(k) for k in range(2, 17)], s), expm1(s) - s)


def _log_integral(fall: Formula, slope: Node, curvature: Node, *operands: Node) -> Node:
    """The logarithm of the integral of exp(-fall(s, *operands)) over s > 0, given two derivatives of `fall` at 0."""

    def improved(count: Node, length: Node, *operands: Node) -> Node:
        """Newton's step on logarithmic axes, where `fall` is nearly straight."""
        height = fall(length, *operands)
        return length * exp(log(_DEPTH / height) * height / (derivative(fall)(length, *operands) * length))

    length = _DEPTH / (slope * 0.5 + hypot(slope * 0.5, sqrt(curvature) * math.sqrt(_DEPTH / 2)))
    length = repeated(improved, range(_NEWTON_STEPS), *map(stop_gradient, (length, *operands)))
    nodes, weights = (along_first(table, slope.ndim) for table in (fits.NODES, fits.WEIGHTS))
    return log(reduce_sum(weights * exp(-fall(nodes * length, *operands)), [0])) + log(length)


def _log_series(terms: int, ratio: Formula, a: Node, *operands: Node) -> Node:
    """log(1 + the sum of c(n) a / (a + n)), where c(n) = c(n - 1) ratio(n, *operands) and c(0) = 1."""

    def step(n: Node, total: Node, a: Node, *operands: Node) -> Node:
        return ratio(n, *operands) * (a / (a + n) + total)

    return log1p(repeated(step, range(terms, 0, -1), zeros(*a.type), a, *operands))


def _gamma_log_density(a: Node, x: Node, log_gamma: Node) -> Node:
    large = log(a / math.tau) * 0.5 - stirling_error(a) - deviance(a, x, x - a) - log(x)
    return where(a < LARGE, (a - 1) * log(x) - x - log_gamma, large)


def _gamma_fall(step: Node, gap: Node, x: Node) -> Node:
    """`gap` is negative for the lower tail, into which the steps go down."""
    s = where(gap < 0, -step, step)
    return gap * s + x * _curved(s)


def _gamma_tail(a: Node, x: Node, log_x: Node) -> Tail:
    log_factorial, gap, is_near = lgamma1p(a), x - a, x <= _SERIES_REACH
    factor, rest = _factored(a, ~is_near)
    near = a * log_x - log_factorial + _log_series(_GAMMA_TERMS, lambda n, x: x * (-1 / n), a, x)
    far = _log_integral(_gamma_fall, absolute(gap), x, gap, x)
    far += _gamma_log_density(a, x, log_factorial - log(rest)) + log_x
    return Tail((gap < 0) | is_near, factor, where(is_near, near, far))


def _excess(a: Node, b: Node, x: Node) -> Node:
    """(a + b) x - a."""
    return b * x - a * (1 - x)


def _log_scale(a: Node, b: Node) -> tuple[Node, Node]:
    """A `Tail`'s factor, and log(factor a beta(a, b)), with all its digits as either shape goes to zero."""
    by_a = a < b
    step, start, (factor, rest) = where(by_a, a, b), where(by_a, b, a), _factored(b, ~by_a)
    return factor, lgamma1p(step) - log_rising(start, step) + where(by_a, 0, log_ratio(a, rest))


def _beta_log_density(a: Node, b: Node, x: Node, log_beta: Node) -> Node:
    total, excess = a + b, _excess(a, b, x)
    large = log(a / total * b / math.tau) * 0.5 + stirling_error(total) - stirling_error(a) - stirling_error(b)
    large -= deviance(a, total * x, excess) + deviance(b, total * (1 - x), -excess) + log(x) + log1p(-x)
    return where((a < LARGE) | (b < LARGE), (a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta, large)


def _mirrored(a: Node, b: Node, x: Node) -> tuple[Node, Node, Node, Node]:
    """The same distribution from the end that x is nearer to, which costs no digits."""
    flipped = x > 0.5
    return flipped, where(flipped, b, a), where(flipped, a, b), where(flipped, 1 - x, x)


def _beta_fall(step: Node, gap: Node, total: Node, x: Node) -> Node:
    s, y = where(gap < 0, -step, step), 1 - x
    return gap * s + total * log1p(y * _curved(-x * s) + x * _curved(y * s))


def _beta_tail(a: Node, b: Node, x: Node) -> Tail:
    flipped, a, b, x = _mirrored(a, b, x)
    (by_b, scale), gap, is_near = _log_scale(a, b), _excess(a, b, x), b * x <= _SERIES_REACH
    by_a, rest = _factored(a, ~is_near)
    near = a * log(x) - scale + _log_series(_BETA_TERMS, lambda n, b, x: (n - b) * x * (1 / n), a, b, x)
    far = _log_integral(_beta_fall, absolute(gap), (a + b) * x * (1 - x), gap, a + b, x)
    far += _beta_log_density(a, b, x, scale - log(rest)) + log(x) + log1p(-x)
    return Tail(((gap < 0) | is_near) ^ flipped, by_a * by_b, where(is_near, near, far))


def _side(tail: Tail, at_start: Node, at_end: Node, upper: bool, logarithm: bool) -> Node:
    """The wanted tail, from the one that was found. The lower one is 0 `at_start`, and 1 `at_end`."""
    is_lower, own = tail.is_lower, tail.factor * exp(tail.exponent)
    if logarithm:
        own, other = tail.logarithm, where(own > 0.5, log(-expm1(tail.logarithm)), log1p(-own))
    else:  # The derivative of expm1 is exp, so the larger tail has all the digits of the smaller in its slope.
        other = where(tail.factor < 1, 1 - own, -expm1(tail.exponent))
    none, whole = (-math.inf, 0) if logarithm else (0, 1)
    value = where(is_lower, other, own) if upper else where(is_lower, own, other)
    return where(at_start, whole if upper else none, where(at_end, none if upper else whole, value))


def _gamma_is_defined(a: Node, x: Node) -> Node:
    return (a >= 0) & (x >= 0) & ~(equal(a, x) & (equal(a, 0) | equal(a, math.inf)))


def _gamma_side(upper: bool, logarithm: bool, a: Node, x: Node) -> Node:
    at_start, at_end = equal(x, 0) | equal(a, math.inf), equal(a, 0) | equal(x, math.inf)
    return nan_unless(_gamma_is_defined(a, x), _side(_gamma_tail(a, x, log(x)), at_start, at_end, upper, logarithm))


def _gamma_density(sign: int, a: Node, x: Node) -> Node:
    at_zero = power(x, a - 1) * exp(-x - lgamma(a))
    inside = where(equal(x, math.inf) | equal(a, math.inf), 0, exp(_gamma_log_density(a, x, lgamma(a))))
    return nan_unless(_gamma_is_defined(a, x), where(equal(x, 0), at_zero, inside) * sign)


def _beta_is_defined(a: Node, b: Node, x: Node) -> Node:
    return (a >= 0) & (b >= 0) & (x >= 0) & (x <= 1) & ~(equal(a, b) & (equal(a, 0) | equal(a, math.inf)))


def _beta_side(upper: bool, logarithm: bool, a: Node, b: Node, x: Node) -> Node:
    at_start = equal(x, 0) | ((equal(b, 0) | equal(a, math.inf)) & (x < 1))
    at_end = equal(x, 1) | equal(a, 0) | equal(b, math.inf)
    return nan_unless(_beta_is_defined(a, b, x), _side(_beta_tail(a, b, x), at_start, at_end, upper, logarithm))


def _beta_density(sign: int, a: Node, b: Node, x: Node) -> Node:
    valid, (_, a, b, x) = _beta_is_defined(a, b, x), _mirrored(a, b, x)
    factor, scale = _log_scale(a, b)
    log_beta = scale - log(a) - log(factor)
    at_zero = power(x, a - 1) * exp(at_most((b - 1) * log1p(-x) - log_beta, 700))
    return nan_unless(valid, where(equal(x, 0), at_zero, exp(_beta_log_density(a, b, x, log_beta))) * sign)


def _log_draw_slope(a: Node, log_x: Node) -> Node:
    """How the logarithm of a quantile of the gamma distribution moves with its shape `a`."""

    def log_tail(a: Node, log_x: Node) -> Node:
        return _gamma_tail(a, exp(log_x), log_x).logarithm

    return -derivative(log_tail, 0)(a, log_x) / derivative(log_tail, 1)(a, log_x)


gammainc = define_special("gammainc", partial(_gamma_side, False, False), None, partial(_gamma_density, 1))
gammaincc = define_special("gammaincc", partial(_gamma_side, True, False), None, partial(_gamma_density, -1))
log_gammainc = define_special("log_gammainc", partial(_gamma_side, False, True), None, None)
log_gammaincc = define_special("log_gammaincc", partial(_gamma_side, True, True), None, None)
betainc = define_special("betainc", partial(_beta_side, False, False), None, None, partial(_beta_density, 1))
betaincc = define_special("betaincc", partial(_beta_side, True, False), None, None, partial(_beta_density, -1))
log_betainc = define_special("log_betainc", partial(_beta_side, False, True), None, None, None)
log_betaincc = define_special("log_betaincc", partial(_beta_side, True, True), None, None, None)
log_draw_slope = define_special("gamma_log_draw_slope", _log_draw_slope, None, None)

LOG_GAMMA_DRAW = Primitive(
    "gamma_log_draw",
    lambda a, log_x: log_x.type,
    lambda a, log_x: log_x,
    partials=(lambda tangent, result, a, log_x: tangent * log_draw_slope(a, result), None),
    batch=batch_all("gamma_log_draw"),
    decompose=lambda a, log_x: log_x,
)
"""The logarithm of a draw that is made already, as a function of the shape. Both operands have one type."""
