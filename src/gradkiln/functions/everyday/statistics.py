"""Quantiles, counts and correlations, and the reductions that leave out NaN."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from typing import Any

from gradkiln.core.basics import beside
from gradkiln.core.dtypes import float64, int64, is_bool, is_float, is_integer
from gradkiln.core.shapes import kept_shape, normalize_axes, without
from gradkiln.functions import elementwise, reductions
from gradkiln.functions.creation import linspace, ones_like, zeros
from gradkiln.functions.elementwise import isnan
from gradkiln.functions.interchange import astype
from gradkiln.functions.manipulation import diagonal, moveaxis, permute_dims, ravel, reshape
from gradkiln.functions.numerics import cov, tensors
from gradkiln.functions.random import require
from gradkiln.functions.searching import take_along_axis, where
from gradkiln.functions.sorting import searchsorted, sort
from gradkiln.tensors.arguments import accepts_dim, pair_in_pytorch
from gradkiln.tensors.operands import as_tensor, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap

__all__ = [
    "bincount", "corrcoef", "histogram", "nanmax", "nanmedian", "nanmin", "nanpercentile", "nanquantile", "nanstd",
    "nanvar", "percentile", "quantile",
]  # fmt: skip

_METHODS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda place: place,
    "lower": elementwise.floor,
    "higher": elementwise.ceil,
    "nearest": elementwise.rint,
    "midpoint": lambda place: (elementwise.floor(place) + elementwise.ceil(place)) / 2,
}


def _quantiles(function: str, x: Any, q: Any, axis: Any, method: str, keepdims: bool) -> Tensor:
    own, whole = as_tensor(function, x), 100 if function.endswith("percentile") else 1
    if method not in _METHODS:
        raise ValueError(f"{function}: got method={method!r}; use one of {', '.join(_METHODS)}")
    interpolates = method in ("linear", "midpoint")
    own = tensors(function, own, floats=True)[0] if interpolates else own
    levels = wrap(beside(node_of(function, q, float64), read(own))) / whole
    require(read((levels >= 0) & (levels <= 1)), f"{function}: q must be from 0 to {whole}")
    axes = normalize_axes(function, axis, own.ndim)
    others, count = without(own.shape, axes), math.prod(own.shape[each] for each in axes)
    if count == 0:
        raise ValueError(f"{function}: shape {own.shape} has no elements along axis={axis}")
    rows = sort(reshape(permute_dims(own, without(tuple(range(own.ndim)), axes) + axes), (*others, count)))
    present = reductions.sum(~isnan(rows), -1, keepdims=True)  # NaN is sorted last.
    last = elementwise.maximum(present - 1, 0)
    place = _METHODS[method](ravel(levels) * astype(last, float64))
    below = astype(elementwise.floor(place), int64)
    found = take_along_axis(rows, below, -1)
    if interpolates:
        above, share = take_along_axis(rows, elementwise.minimum(below + 1, last), -1), astype(place - below, own.dtype)
        gap = above - found
        between = where(share < 0.5, found + gap * share, above - gap * (1 - share))
        found = where(elementwise.isfinite(gap), between, where(share == 0, found, found * (1 - share) + above * share))
    if is_float(own.dtype) and not function.startswith("nan"):
        found = where(present < count, math.nan, found)
    return reshape(moveaxis(found, -1, 0), levels.shape + (kept_shape(own.shape, axes) if keepdims else others))


@accepts_dim
def quantile(x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """The values below which shares `q` of the elements lie. The axes of `q` come first."""
    return _quantiles("quantile", x, q, axis, method, keepdims)


@accepts_dim
def nanquantile(x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantiles("nanquantile", x, q, axis, method, keepdims)


def percentile(x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`quantile`, with `q` from 0 to 100."""
    return _quantiles("percentile", x, q, axis, method, keepdims)


def nanpercentile(x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False) -> Tensor:
    """`percentile` of the elements that are not NaN."""
    return _quantiles("nanpercentile", x, q, axis, method, keepdims)


def nanmedian(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """`median` of the elements that are not NaN."""
    return _quantiles("nanmedian", x, 0.5, axis, "linear", keepdims)


nanmedian = pair_in_pytorch(nanmedian, "write gk.nanmedian(x, axis=...) for NumPy's values, and no positions")


def _extreme(
    function: str, reduction: Callable[..., Tensor], worst: float, x: Any, axis: Any, keepdims: bool
) -> Tensor:
    own = as_tensor(function, x)
    if not is_float(own.dtype):
        return reduction(own, axis, keepdims=keepdims)
    found = reduction(where(isnan(own), worst, own), axis, keepdims=keepdims)
    return where(reductions.all(isnan(own), axis, keepdims=keepdims), math.nan, found)


def nanmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The largest of the elements that are not NaN, or NaN if all are."""
    return _extreme("nanmax", reductions.amax, -math.inf, x, axis, keepdims)


def nanmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """The smallest of the elements that are not NaN, or NaN if all are."""
    return _extreme("nanmin", reductions.amin, math.inf, x, axis, keepdims)


def nanvar(x: Any, /, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The variance of the elements that are not NaN, with their number less `ddof` as the divisor."""
    (own,) = tensors("nanvar", x, floats=True)
    centred = where(isnan(own), 0, own - reductions.nanmean(own, axis, keepdims=True))
    freedom = astype(reductions.sum(~isnan(own), axis, keepdims=keepdims), own.dtype) - ddof
    return where(freedom > 0, reductions.sum(centred * centred, axis, keepdims=keepdims) / freedom, math.nan)


def nanstd(x: Any, /, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Tensor:
    """The square root of `nanvar`."""
    return elementwise.sqrt(nanvar(x, axis, ddof=ddof, keepdims=keepdims))


def corrcoef(x: Any, y: Any = None, rowvar: bool = True) -> Tensor:
    """The correlation matrix of the rows of `x` and `y`, or of their columns if not `rowvar`."""
    covariance = cov(x, y, rowvar)
    if not covariance.ndim:
        return covariance / covariance
    spread = elementwise.sqrt(diagonal(covariance))
    found = covariance / spread[:, None] / spread
    return where(found > 1, 1, where(found < -1, -1, found))


def _totals(function: str, places: Tensor, weights: Any, length: Any) -> Tensor:
    own = ones_like(places) if weights is None else as_tensor(function, weights)
    if own.shape != places.shape:
        raise ValueError(f"{function}: weights has shape {own.shape}, and the data {places.shape}; make them equal")
    own = astype(own, int64) if is_bool(own.dtype) else own
    return zeros(length, dtype=own.dtype).at[ravel(places)].add(ravel(own))


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """How often each integer from 0 occurs, or the sum of its `weights`.

    Under `jit` and `vmap` the result has `minlength` elements, and a larger integer is an error.
    """
    own = as_tensor("bincount", x)
    if own.ndim != 1 or not (is_integer(own.dtype) or is_bool(own.dtype)):
        raise TypeError(f"bincount: got {own.dtype} of shape {own.shape}; pass a vector of integers")
    own = astype(own, int64)
    require(read(own >= 0), "bincount: an element is negative")
    if read(own).value is None:
        message = (
            "bincount: the size of a traced result cannot depend on the data; pass a minlength above every element"
        )
        require(read(own < minlength), message)
        own = elementwise.clip(own, 0, max(minlength - 1, 0))
    elif own.size:
        minlength = max(minlength, int(reductions.amax(own)) + 1)
    if weights is not None and not is_float((weights := as_tensor("bincount", weights)).dtype):
        weights = astype(weights, float64)
    return _totals("bincount", own, weights, minlength)


def histogram(
    x: Any, /, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Tensor, Tensor]:
    """The count or total weight in each bin, and the edges. `bins` is their number over `range`, or the edges.

    A bin holds its lower edge, and the last its upper one too. With `density`, the areas sum to 1.
    """
    own = as_tensor("histogram", x)
    own = own if is_float(own.dtype) else astype(own, float64)  # In float32, large integers would change bins.
    if isinstance(bins, str):
        raise TypeError(f"histogram: got bins={bins!r}; pass a number, or the edges from np.histogram_bin_edges")
    if isinstance(bins, numbers.Integral):
        ends = (reductions.amin(own), reductions.amax(own)) if range is None else range
        low, high = (wrap(node_of("histogram", end, float64)) for end in ends)
        margin = where(low == high, 0.5, 0)
        edges = astype(linspace(low - margin, high + margin, int(bins) + 1), own.dtype)
        require(read(elementwise.isfinite(edges)), "histogram: the range is not finite; pass range=(low, high)")
    else:
        own, edges = tensors("histogram", own, bins)
        edges = given if is_integer((given := as_tensor("histogram", bins)).dtype) else edges
    if edges.ndim != 1 or edges.shape[0] < 2:
        raise ValueError(f"histogram: got bins={bins!r:.60}; pass a positive number, or a vector of two or more edges")
    require(read(edges[1:] >= edges[:-1]), "histogram: the edges must increase")
    edges, count = wrap(beside(read(edges), read(own))), edges.shape[0] - 1
    places = where(own == edges[-1], count, searchsorted(edges, own, side="right"))
    totals = _totals("histogram", places, weights, count + 2)[1:-1]
    if density:
        totals = astype(totals, float64) / reductions.sum(totals) / reductions.diff(edges)
    return totals, edges
