"""Special functions, under SciPy's names. Three of them are in `gradkiln` itself too, under PyTorch's."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

from gradkiln.core.basics import cast, where
from gradkiln.core.dtypes import float64
from gradkiln.core.node import Node, scalar, stop_gradient
from gradkiln.core.shapes import normalize_axes
from gradkiln.functions import stable
from gradkiln.primitives.arrays.reductions import reduce_max, restore_axes
from gradkiln.primitives.elementwise import special
from gradkiln.primitives.elementwise.arithmetic import absolute, copysign, floor
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.transcendental import atanh, exp, log, log1p
from gradkiln.primitives.special import bessel, errors, incomplete
from gradkiln.primitives.special import gamma as gammas
from gradkiln.primitives.special.definition import nan_unless
from gradkiln.tensors.operands import promoted
from gradkiln.tensors.tensor import Tensor, wrap

__all__ = ["digamma", "erf", "lgamma"]

_HIGHEST_POLYGAMMA = 32


def _applied(name: str, function: Callable[..., Node], *operands: Any) -> Tensor:
    return wrap(function(*promoted(name, *operands, floats=True)))


def erf(x: Any, /) -> Tensor:
    """The error function."""
    return _applied("erf", special.erf, x)


def erfc(x: Any, /) -> Tensor:
    """1 - erf(x), with all its digits in the tail."""
    return _applied("erfc", errors.erfc, x)


def erfcx(x: Any, /) -> Tensor:
    """exp(x²) erfc(x), which does not underflow."""
    return _applied("erfcx", errors.erfcx, x)


def erfinv(y: Any, /) -> Tensor:
    """The inverse of `erf`, on [-1, 1]."""
    return _applied("erfinv", errors.erfinv, y)


def erfcinv(y: Any, /) -> Tensor:
    """The inverse of `erfc`, on [0, 2]."""
    return _applied("erfcinv", errors.erfcinv, y)


def ndtr(x: Any, /) -> Tensor:
    """The probability that a standard normal number is below x."""
    return _applied("ndtr", errors.ndtr, x)


def log_ndtr(x: Any, /) -> Tensor:
    """log(ndtr(x)), which does not underflow."""
    return _applied("log_ndtr", errors.log_ndtr, x)


def ndtri(p: Any, /) -> Tensor:
    """The inverse of `ndtr`, on [0, 1]."""
    return _applied("ndtri", errors.ndtri, p)


def gamma(x: Any, /) -> Tensor:
    """Γ(x), which is NaN at the negative integers."""
    return _applied("gamma", gammas.gamma, x)


def rgamma(x: Any, /) -> Tensor:
    """1 / Γ(x), which is smooth through its zeros at 0 and the negative integers."""
    return _applied("rgamma", gammas.rgamma, x)


def lgamma(x: Any, /) -> Tensor:
    """log|Γ(x)|, which is infinite at 0 and the negative integers."""
    return _applied("lgamma", special.lgamma, x)


def digamma(x: Any, /) -> Tensor:
    """The derivative of `lgamma`."""
    return _applied("digamma", lambda node: special.polygamma(node, 0), x)


def gammainc(a: Any, x: Any, /) -> Tensor:
    """The probability that a gamma number of shape `a` is below x."""
    return _applied("gammainc", incomplete.gammainc, a, x)


def gammaincc(a: Any, x: Any, /) -> Tensor:
    """1 - gammainc(a, x), with all its digits in the tail."""
    return _applied("gammaincc", incomplete.gammaincc, a, x)


def log_gammainc(a: Any, x: Any, /) -> Tensor:
    """log(gammainc(a, x)), which does not underflow."""
    return _applied("log_gammainc", incomplete.log_gammainc, a, x)


def log_gammaincc(a: Any, x: Any, /) -> Tensor:
    """log(gammaincc(a, x)), which does not underflow."""
    return _applied("log_gammaincc", incomplete.log_gammaincc, a, x)


def betaln(a: Any, b: Any, /) -> Tensor:
    """log|beta(a, b)|, with all its digits for a large argument too."""
    return _applied("betaln", gammas.betaln, a, b)


def betainc(a: Any, b: Any, x: Any, /) -> Tensor:
    """The probability that a beta number of shapes `a` and `b` is below x."""
    return _applied("betainc", incomplete.betainc, a, b, x)


def betaincc(a: Any, b: Any, x: Any, /) -> Tensor:
    """1 - betainc(a, b, x), with all its digits in the tail."""
    return _applied("betaincc", incomplete.betaincc, a, b, x)


def log_betainc(a: Any, b: Any, x: Any, /) -> Tensor:
    """log(betainc(a, b, x)), which does not underflow."""
    return _applied("log_betainc", incomplete.log_betainc, a, b, x)


def log_betaincc(a: Any, b: Any, x: Any, /) -> Tensor:
    """log(betaincc(a, b, x)), which does not underflow."""
    return _applied("log_betaincc", incomplete.log_betaincc, a, b, x)


def j0(x: Any, /) -> Tensor:
    """Bessel's function of the first kind, of order 0."""
    return _applied("j0", bessel.j0, x)


def j1(x: Any, /) -> Tensor:
    """Bessel's function of the first kind, of order 1."""
    return _applied("j1", bessel.j1, x)


def y0(x: Any, /) -> Tensor:
    """Bessel's function of the second kind, of order 0."""
    return _applied("y0", bessel.y0, x)


def y1(x: Any, /) -> Tensor:
    """Bessel's function of the second kind, of order 1."""
    return _applied("y1", bessel.y1, x)


def i0(x: Any, /) -> Tensor:
    """The modified Bessel function of the first kind, of order 0."""
    return _applied("i0", bessel.i0, x)


def i1(x: Any, /) -> Tensor:
    """The modified Bessel function of the first kind, of order 1."""
    return _applied("i1", bessel.i1, x)


def k0(x: Any, /) -> Tensor:
    """The modified Bessel function of the second kind, of order 0."""
    return _applied("k0", bessel.k0, x)


def k1(x: Any, /) -> Tensor:
    """The modified Bessel function of the second kind, of order 1."""
    return _applied("k1", bessel.k1, x)


def i0e(x: Any, /) -> Tensor:
    """exp(-|x|) i0(x)."""
    return _applied("i0e", bessel.i0e, x)


def i1e(x: Any, /) -> Tensor:
    """exp(-|x|) i1(x)."""
    return _applied("i1e", bessel.i1e, x)


def k0e(x: Any, /) -> Tensor:
    """exp(x) k0(x)."""
    return _applied("k0e", bessel.k0e, x)


def k1e(x: Any, /) -> Tensor:
    """exp(x) k1(x)."""
    return _applied("k1e", bessel.k1e, x)


def entr(x: Any, /) -> Tensor:
    """-x log(x), which is 0 at 0 and -inf below."""
    return _applied("entr", gammas.entr, x)


def rel_entr(x: Any, y: Any, /) -> Tensor:
    """x log(x / y), which is 0 where x is 0, and inf if either is negative."""
    return _applied("rel_entr", gammas.rel_entr, x, y)


def log_expit(x: Any, /) -> Tensor:
    """log(expit(x)), which does not underflow."""
    return _applied("log_expit", lambda node: -stable.softplus(-node), x)


def polygamma(n: int, x: Any, /) -> Tensor:
    """Derivative number `n` of `digamma`, for a Python integer `n`."""
    if not isinstance(n, numbers.Integral) or not 0 <= int(n) <= _HIGHEST_POLYGAMMA:
        raise ValueError(
            f"polygamma: got n={n!r:.60}; pass a Python integer from 0 to {_HIGHEST_POLYGAMMA} first, or use "
            "zeta(n + 1, x), which takes any tensor of orders"
        )
    # In float32 the powers of x would underflow before the factorial makes up for it.
    return _applied("polygamma", lambda node: cast(special.polygamma(cast(node, float64), int(n)), node.dtype), x)


def _gamma_sign(x: Node) -> Node:
    below = where(floor(x) < x, where(gammas.is_odd(floor(x)), scalar(-1, x.dtype), 1), math.nan)
    return where(x >= 0, copysign(1, x), below)


def gammasgn(x: Any, /) -> Tensor:
    """The sign of Γ(x)."""
    return _applied("gammasgn", _gamma_sign, x)


def multigammaln(a: Any, d: int, /) -> Tensor:
    """The logarithm of the gamma function of dimension `d`. It is NaN unless a > (d - 1) / 2."""
    if not isinstance(d, numbers.Integral) or d < 1:
        raise ValueError(f"multigammaln: got d={d!r:.60}; pass a positive Python integer")
    (node,) = promoted("multigammaln", a, floats=True)
    total = sum([special.lgamma(node - j / 2) for j in range(1, d)], special.lgamma(node))
    return wrap(nan_unless(node > (d - 1) / 2, total + d * (d - 1) / 4 * math.log(math.pi)))


def beta(a: Any, b: Any, /) -> Tensor:
    """Γ(a) Γ(b) / Γ(a + b)."""
    nodes = promoted("beta", a, b, floats=True)
    first, second = (cast(node, float64) for node in nodes)
    total = first + second
    # Where only the denominator has a pole the result passes through zero, and its logarithm has no slope.
    crosses = (total <= 0) & equal(total, floor(total))
    signs = _gamma_sign(first) * _gamma_sign(second) * _gamma_sign(total)
    at_zero = gammas.gamma(first) * gammas.rgamma(total) * gammas.gamma(second)
    return wrap(cast(where(crosses, at_zero, signs * exp(gammas.betaln(first, second))), nodes[0].dtype))


def zeta(x: Any, q: Any = None) -> Tensor:
    """The sum of (k + q)**-x over k >= 0, for x > 1. Without `q` it is Riemann's function, for any x."""
    return _applied("zeta", gammas.riemann_zeta, x) if q is None else _applied("zeta", gammas.hurwitz_zeta, x, q)


def xlogy(x: Any, y: Any, /) -> Tensor:
    """x log(y), which is 0 where x is 0 unless y is NaN."""
    factor, inner = promoted("xlogy", x, y, floats=True)
    return wrap(factor * log(where(equal(factor, 0) & ((inner <= 0) | equal(inner, math.inf)), 1, inner)))


def xlog1py(x: Any, y: Any, /) -> Tensor:
    """x log1p(y), which is 0 where x is 0 unless y is NaN."""
    factor, inner = promoted("xlog1py", x, y, floats=True)
    return wrap(factor * log1p(where(equal(factor, 0) & ((inner <= -1) | equal(inner, math.inf)), 0, inner)))


def logit(p: Any, /) -> Tensor:
    """log(p / (1 - p)), the inverse of `expit`."""
    (node,) = promoted("logit", p, floats=True)
    return wrap(where(absolute(node - 0.5) < 0.25, atanh(node * 2 - 1) * 2, log(node) - log1p(-node)))


def softmax(x: Any, /, axis: Any = None) -> Tensor:
    """exp(x), scaled to sum to 1 along `axis`. As in SciPy, and unlike `gk.softmax`, the default is all axes."""
    return wrap(exp(_log_softmax("softmax", x, axis)))


def log_softmax(x: Any, /, axis: Any = None) -> Tensor:
    """log(softmax(x, axis)), which does not underflow."""
    return wrap(_log_softmax("log_softmax", x, axis))


def _log_softmax(name: str, x: Any, axis: Any) -> Node:
    (node,) = promoted(name, x, floats=True)
    axes = normalize_axes(name, axis, node.ndim)
    if 0 not in node.shape:
        node = node - restore_axes(reduce_max(stop_gradient(node), axes), node, axes)
    return node - restore_axes(stable.logsumexp(node, axes), node, axes)
