"""Slopes, fits and windows for sampled data."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from gradkiln.core.basics import beside
from gradkiln.core.dtypes import default_float, float64
from gradkiln.core.shapes import normalize_axis
from gradkiln.functions import elementwise, reductions
from gradkiln.functions.creation import arange, ones, zeros
from gradkiln.functions.cumulative import cumsum
from gradkiln.functions.interchange import astype
from gradkiln.functions.joining import concat
from gradkiln.functions.linalg.decompositions import lstsq, pinv
from gradkiln.functions.manipulation import flip, moveaxis
from gradkiln.functions.numerics import check_vectors, convolve, tensors, vander
from gradkiln.functions.searching import where
from gradkiln.tensors.operands import is_weak, node_of
from gradkiln.tensors.tensor import Tensor, wrap

__all__ = ["blackman", "correlate", "gradient", "hamming", "hanning", "polyder", "polyfit", "polyint", "unwrap"]


def _slopes(f: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last axis: the slope of the parabola through each point and its neighbours."""
    count = f.shape[-1]
    if count <= edge_order:
        raise ValueError(f"gradient: an axis has {count} points; edge_order={edge_order} needs {edge_order + 1}")
    given = wrap(node_of("gradient", spacing, f.dtype if is_weak(spacing) else float64))
    if given.shape not in ((), (count,)):
        raise ValueError(f"gradient: got coordinates of shape {given.shape}; pass one step, or {count} coordinates")
    steps = (
        astype(reductions.diff(given), f.dtype)
        if given.ndim
        else ones(count - 1, dtype=f.dtype) * astype(given, f.dtype)
    )
    chords = reductions.diff(f) / steps
    spans = steps[:-1] + steps[1:]
    inner = (chords[..., :-1] * steps[1:] + chords[..., 1:] * steps[:-1]) / spans
    if not given.ndim:  # With even steps the point's own value has no say, even if it is NaN.
        inner = (f[..., 2:] - f[..., :-2]) / spans
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:  # A chord's slope is the mean of the parabola's at its ends.
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return concat([first, inner, last], -1)


def gradient(f: Any, /, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Finite differences of samples along each axis: one tensor for one axis, and otherwise a tuple.

    `varargs` is one step for all axes, or for each a step or its coordinates. For a function's derivative use `grad`.
    """
    if callable(f):
        raise TypeError("gradient: it takes finite differences of samples; for a function's derivative use gk.grad")
    (own,) = tensors("gradient", f, floats=True)
    named = range(own.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = [normalize_axis("gradient", each, own.ndim) for each in named]
    is_shared = len(varargs) == 1 and not node_of("gradient", varargs[0]).ndim
    spacings = varargs * len(axes) if is_shared else varargs or (1.0,) * len(axes)
    if len(spacings) != len(axes):
        raise TypeError(f"gradient: got {len(varargs)} spacings for {len(axes)} axes; give one step, or one for each")
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: got edge_order={edge_order!r}; use 1 or 2")
    found = [moveaxis(_slopes(moveaxis(own, at, -1), step, edge_order), -1, at) for at, step in zip(axes, spacings)]
    return found[0] if len(found) == 1 else tuple(found)


def correlate(a: Any, v: Any, mode: str = "valid") -> Tensor:
    """The sums of a[n + k] * conj(v[n]) over n, for each shift k. `mode` is as for `convolve`."""
    signal, kernel = tensors("correlate", a, v)
    check_vectors("correlate", a=signal, v=kernel)
    if len(kernel) > len(signal):  # NumPy centres "same" on the longer one.
        return flip(convolve(elementwise.conj(kernel), flip(signal), mode))
    return convolve(signal, flip(elementwise.conj(kernel)), mode)


def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = math.tau) -> Tensor:
    """Angles with whole periods added, so that no step is larger than `discont` or half a period."""
    own, whole = tensors("unwrap", p, period)
    angles, half = moveaxis(own, axis, -1), whole / 2
    steps = reductions.diff(angles)
    turns = elementwise.sign(steps) * elementwise.ceil(elementwise.abs(steps) / whole - 0.5)
    turns = where(elementwise.abs(steps) < (half if discont is None else discont), 0, astype(turns, own.dtype))
    return moveaxis(concat([angles[..., :1], angles[..., 1:] - cumsum(turns, -1) * whole], -1), -1, axis)


def polyfit(x: Any, y: Any, deg: int, rcond: float | None = None, *, w: Any = None, cov: bool | str = False) -> Any:
    """The coefficients, highest power first, that minimise the sum of (w * (polyval(p, x) - y))**2.

    With `cov` their covariance follows. It is scaled by the residuals, unless `cov="unscaled"` says that w is 1 / σ.
    """
    given = x, y, 1.0 if w is None else w
    dtype = tensors("polyfit", *given, floats=True)[0].dtype
    nodes = [node_of("polyfit", each, float64) for each in given]  # Integers keep their digits.
    points, values, weights = (wrap(beside(node, *nodes)) for node in nodes)
    check_vectors("polyfit", x=points)
    if values.ndim not in (1, 2) or values.shape[:1] != points.shape or weights.shape not in ((), points.shape):
        raise ValueError(
            f"polyfit: x has shape {points.shape} and y {values.shape}; give a value and weight for each x"
        )
    if deg < 0:
        raise ValueError(f"polyfit: got deg={deg}; pass 0 or more")
    matrix = vander(points, int(deg) + 1) * weights[..., None]
    lengths = elementwise.sqrt(reductions.sum(matrix * matrix, 0))  # Unscaled, the high powers would hide the low ones.
    lengths = where(lengths == 0, 1, lengths)
    matrix, sides = matrix / lengths, (values.T * weights).T
    found = lstsq(matrix, sides, rcond).solution
    coefficients = astype((found.T / lengths).T, dtype)
    if not cov:
        return coefficients
    freedom = len(points) - len(lengths)
    if cov != "unscaled" and freedom <= 0:
        raise ValueError(f"polyfit: {len(points)} points leave no residuals to scale cov by; lower deg={deg}")
    variance = reductions.sum((matrix @ found - sides) ** 2, 0)
    inverse = pinv(matrix) / lengths[:, None]
    covariance = (inverse @ inverse.T).reshape(*lengths.shape * 2, *[1] * variance.ndim)
    return coefficients, astype(covariance * (1 if cov == "unscaled" else variance / freedom), dtype)


def _check_order(function: str, p: Tensor, m: int) -> None:
    if p.ndim != 1 or m < 0:
        raise ValueError(
            f"{function}: got shape {p.shape} and m={m}; pass a vector of coefficients, and m of 0 or more"
        )


def polyder(p: Any, m: int = 1) -> Tensor:
    """The coefficients of derivative number `m` of a polynomial, highest power first."""
    (own,) = tensors("polyder", p)
    _check_order("polyder", own, m)
    for _ in range(m):
        own = own[:-1] * arange(len(own) - 1, 0, -1, device=own.device)
    return own


def polyint(p: Any, m: int = 1) -> Tensor:
    """The coefficients of a polynomial integrated `m` times from 0, highest power first."""
    (own,) = tensors("polyint", p, floats=True)
    _check_order("polyint", own, m)
    for _ in range(m):
        own = concat([own / arange(len(own), 0, -1, device=own.device), zeros(1, dtype=own.dtype)])
    return own


def _window(count: int, *weights: float) -> Tensor:
    count = operator.index(count)
    if count <= 1:
        return ones(max(count, 0))
    angles = arange(1 - count, count, 2, dtype=float64) * (math.pi / (count - 1))
    return astype(sum(weight * elementwise.cos(k * angles) for k, weight in enumerate(weights)), default_float())


def hanning(M: int) -> Tensor:
    """The symmetric Hann window of `M` points."""
    return _window(M, 0.5, 0.5)


def hamming(M: int) -> Tensor:
    """The symmetric Hamming window of `M` points."""
    return _window(M, 0.54, 0.46)


def blackman(M: int) -> Tensor:
    """The symmetric Blackman window of `M` points."""
    return _window(M, 0.42, 0.5, 0.08)
