"""Special functions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from gradkiln.core.dtypes import float64, int64
from gradkiln.functions import namespace as gk
from gradkiln.functions import special
from gradkiln.pytorch.operators.table import common, promoting, rule, typed
from gradkiln.tensors.tensor import Tensor
from gradkiln.transforms.control_flow import while_loop

_RENAMED = {
    "igamma": "gammainc",
    "igammac": "gammaincc",
    **{name: name for name in ("erfc", "erfinv", "i0", "xlogy")},
    **{f"special_{name}": name for name in ("entr", "erfcx", "i0e", "i1", "i1e", "log_ndtr", "ndtri", "xlog1py")},
    **{f"special_bessel_{name}": name for name in ("j0", "j1", "y0", "y1")},
    **{f"special_modified_bessel_{name}": name for name in ("i0", "i1", "k0", "k1")},
    **{f"special_scaled_modified_bessel_{name}": f"{name}e" for name in ("k0", "k1")},
    "special_zeta": "zeta",
}

Step = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From x, k and the polynomials of degrees k and k - 1: the next one."""
_HIGHEST_HERMITE = {4: 128, 8: 512}  # By the size of a float. Beyond these degrees PyTorch gives NaN.


def _polynomial(first: Callable[[Tensor], Tensor], step: Step, x: Any, degree: Any) -> Tensor:
    """`first` is the polynomial of degree 1. A negative degree gives 0."""
    x, degree = gk.broadcast_arrays(*common(x, degree, floats=True))
    x, degree = typed(x, float64), typed(degree, int64)

    def advance(state: Any) -> Any:
        k, latest, before = state
        return k + 1, gk.where(k < degree, step(x, typed(k, float64), latest, before), latest), latest

    start = typed(1, int64), first(x), gk.ones_like(x)
    found = while_loop(lambda state: gk.any(state[0] < degree), advance, start)[1]
    return gk.where(degree > 0, found, typed(degree == 0, float64))


def _chebyshev(slope: int, offset: int, is_shifted: bool, x: Any, degree: Any) -> Tensor:
    x, degree = common(x, degree, floats=True)
    x = x + x - 1 if is_shifted else x
    return _polynomial(lambda x: slope * x + offset, lambda x, k, p, q: 2 * x * p - q, x, degree)


def _hermite(factor: int, x: Any, degree: Any) -> Tensor:
    x, degree = common(x, degree, floats=True)
    is_too_high = gk.trunc(degree) > _HIGHEST_HERMITE[x.dtype.itemsize]
    degree = gk.where(is_too_high, 0, degree)
    found = _polynomial(lambda x: factor * x, lambda x, k, p, q: factor * (x * p - k * q), x, degree)
    return gk.where(is_too_high, math.nan, found)


@rule("special_laguerre_polynomial_l")
def _laguerre(x: Any, degree: Any) -> Tensor:
    return _polynomial(lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1), x, degree)


@rule("special_legendre_polynomial_p")
def _legendre(x: Any, degree: Any) -> Tensor:
    return _polynomial(lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1), x, degree)


def _add_rules() -> None:
    for theirs, ours in _RENAMED.items():
        rule(theirs)(promoting(getattr(special, ours), floats=True))
    for kind, first in {"t": (1, 0), "u": (2, 0), "v": (2, -1), "w": (2, 1)}.items():
        rule(f"special_chebyshev_polynomial_{kind}")(functools.partial(_chebyshev, *first, False))
        rule(f"special_shifted_chebyshev_polynomial_{kind}")(functools.partial(_chebyshev, *first, True))
    rule("special_hermite_polynomial_h")(functools.partial(_hermite, 2))
    rule("special_hermite_polynomial_he")(functools.partial(_hermite, 1))


_add_rules()


@rule("digamma", "polygamma_")
def _polygamma(x: Tensor, order: int = 0) -> Tensor:
    (x,) = common(x, floats=True)
    if order:
        return special.polygamma(order, x)
    return gk.where(x == 0, -1 / x, gk.where((x < 0) & (x == gk.floor(x)), math.nan, gk.digamma(x)))


rule("polygamma")(lambda order, x: _polygamma(x, order))


@rule("special_spherical_bessel_j0")
def _spherical_bessel(x: Tensor) -> Tensor:
    (x,) = common(x, floats=True)
    return gk.where(x == 0, 1, gk.where(gk.isinf(x), 0, gk.sin(x) / x))
