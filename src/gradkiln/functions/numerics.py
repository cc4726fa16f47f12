"""NumPy's everyday tools for sampled data: polynomials, interpolation, convolution, medians and covariances."""

from __future__ import annotations

from typing import Any

from gradkiln.core.dtypes import is_float
from gradkiln.core.shapes import as_shape, kept_shape, normalize_axis
from gradkiln.functions import reductions as reductions
from gradkiln.functions.creation import arange, ones_like, zeros_like
from gradkiln.functions.elementwise import clip, isfinite, isnan
from gradkiln.functions.joining import concat, stack, vstack
from gradkiln.functions.manipulation import atleast_2d, moveaxis, ravel, squeeze
from gradkiln.functions.padding import pad
from gradkiln.functions.searching import where
from gradkiln.functions.sorting import searchsorted, sort
from gradkiln.primitives.arrays.windows import Window, take_windows
from gradkiln.tensors.arguments import pair_in_pytorch
from gradkiln.tensors.operands import promoted
from gradkiln.tensors.tensor import Tensor, read, wrap

__all__ = ["convolve", "cov", "interp", "median", "polyval", "ptp", "vander"]


def tensors(function: str, *values: Any, floats: bool = False) -> list[Tensor]:
    return [wrap(node) for node in promoted(function, *values, floats=floats)]


def check_vectors(function: str, **vectors: Tensor) -> None:
    for name, vector in vectors.items():
        if vector.ndim != 1 or read(vector).shape[0] == 0:
            raise ValueError(f"{function}: {name} has shape {vector.shape}; it must be a vector that is not empty")


def polyval(p: Any, x: Any) -> Tensor:
    """The polynomial with coefficients `p`, highest power first, at x, by Horner's rule."""
    if isinstance(p, list | tuple):  # Python numbers stay weak, so they lose no digits to the default type.
        x, *coefficients = tensors("polyval", x, *p)
    else:
        x, vector = tensors("polyval", x, p)
        check_vectors("polyval", p=vector)
        coefficients = list(vector)
    result = zeros_like(x)
    for position, coefficient in enumerate(coefficients):
        result = (result * x if position else result) + coefficient
    return result


def vander(x: Any, N: int | None = None, increasing: bool = False) -> Tensor:
    """The matrix whose `N` columns are the powers of the vector x, highest first unless `increasing`."""
    (x,) = tensors("vander", x)
    check_vectors("vander", x=x)
    (count,) = x.shape if N is None else as_shape("vander", N)
    powers = [ones_like(x)]
    for _ in range(count - 1):
        powers.append(powers[-1] * x)
    return stack(powers if increasing else powers[::-1], axis=1)[:, :count]


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Tensor:
    """The broken line through the points (xp, fp) at x. `xp` must increase; outside it the ends' values hold."""
    x, xp, fp = tensors("interp", x, xp, fp, floats=True)
    check_vectors("interp", xp=xp, fp=fp)
    if xp.shape != fp.shape:
        raise ValueError(f"interp: xp has shape {xp.shape} and fp {fp.shape}; give one value for each point")
    last = xp.shape[0] - 1
    upper = clip(searchsorted(xp, x, side="right"), 1, last)
    lower = clip(upper - 1, 0)
    width = xp[upper] - xp[lower]
    slope = (fp[upper] - fp[lower]) / where(width == 0, 1, width)
    inside = where(width == 0, fp[upper], fp[lower]) + slope * (x - xp[lower])
    # An infinite end holds for the whole piece, unless the other end is its opposite.
    inside = where(isnan(inside) & ~isnan(x), fp[lower] + fp[upper], inside)
    for knot in (lower, upper):  # An infinite neighbour does not spoil a point's own value.
        inside = where(~isfinite(inside) & (x == xp[knot]), fp[knot], inside)
    inside = where(x > xp[-1], fp[-1] if right is None else right, inside)
    return where(x < xp[0], fp[0] if left is None else left, inside)


def convolve(a: Any, v: Any, mode: str = "full") -> Tensor:
    """The discrete convolution of two vectors. `mode` is "full", "same" or "valid", as in NumPy."""
    signal, kernel = tensors("convolve", a, v)
    check_vectors("convolve", a=signal, v=kernel)
    if len(kernel) > len(signal):
        signal, kernel = kernel, signal
    reach = len(kernel) - 1
    margins = {"full": (reach, reach), "same": (reach - reach // 2, reach // 2), "valid": (0, 0)}
    if mode not in margins:
        raise ValueError(f"convolve: got mode {mode!r}; use 'full', 'same' or 'valid'")
    before, after = margins[mode]
    windows, taps = wrap(take_windows(read(pad(signal, margins[mode])), [Window(0, reach + 1)])), kernel[::-1]
    if before == 0 or not is_float(taps.dtype) or (read(taps).value is not None and reductions.all(isfinite(taps))):
        return windows @ taps
    # Beyond the signal's ends there is nothing, not a zero that an infinite tap would turn into NaN.
    places, end = arange(reach + 1), len(windows) - after
    first = where(places >= before - arange(before)[:, None], taps, 0) * windows[:before]
    last = where(places < reach - arange(after)[:, None], taps, 0) * windows[end:]
    return concat([reductions.sum(first, 1), windows[before:end] @ taps, reductions.sum(last, 1)])


def median(x: Any, /, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The middle value along one axis or of all elements, or the mean of the middle two. NaN if there is one."""
    (x,) = tensors("median", x, floats=True)
    axes = tuple(range(x.ndim)) if axis is None else (normalize_axis("median", axis, x.ndim),)
    rows = sort(ravel(x) if axis is None else moveaxis(x, axis, -1))
    count = rows.shape[-1]
    middle = reductions.mean(rows[..., (count - 1) // 2 : count // 2 + 1], -1)
    middle = where(reductions.any(isnan(rows[..., -1:]), -1), float("nan"), middle)
    return middle.reshape(kept_shape(x.shape, axes)) if keepdims else middle


median = pair_in_pytorch(
    median, "write gk.median(x, axis=...) for NumPy's values; PyTorch's lower middle one is in gk.sort and gk.argsort"
)


def ptp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The largest element less the smallest."""
    return reductions.max(x, axis, keepdims=keepdims) - reductions.min(x, axis, keepdims=keepdims)


def cov(m: Any, y: Any = None, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Tensor:
    """The covariance matrix of the rows of `m` and `y`, or of their columns if not `rowvar`."""
    parts = tensors("cov", *([m] if y is None else [m, y]), floats=True)
    if any(part.ndim > 2 for part in parts):
        raise ValueError(f"cov: got shapes {[part.shape for part in parts]}; pass vectors or matrices")
    rows = vstack([part.T if part.ndim == 2 and not rowvar else atleast_2d(part) for part in parts])
    centred = rows - reductions.mean(rows, 1, keepdims=True)
    freedom = rows.shape[1] - ((0 if bias else 1) if ddof is None else ddof)
    return squeeze(centred @ centred.T / clip(freedom, 0))
