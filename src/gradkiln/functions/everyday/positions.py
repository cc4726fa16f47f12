"""Arrays of positions, for indexing."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from gradkiln.core.dtypes import int64, is_bool, is_integer
from gradkiln.core.shapes import as_shape
from gradkiln.functions import reductions
from gradkiln.functions.creation import arange, zeros
from gradkiln.functions.interchange import asarray, astype
from gradkiln.functions.joining import stack
from gradkiln.functions.manipulation import broadcast_to, flip, ravel, reshape
from gradkiln.functions.numerics import tensors
from gradkiln.functions.random import require
from gradkiln.functions.searching import nonzero, where
from gradkiln.functions.sorting import searchsorted, sort
from gradkiln.tensors.operands import as_tensor
from gradkiln.tensors.tensor import Tensor, read

__all__ = [
    "diag_indices", "digitize", "flatnonzero", "indices", "isin", "ix_", "ravel_multi_index", "tril_indices",
    "triu_indices", "unravel_index",
]  # fmt: skip


def _triangle(function: str, n: int, k: int, m: int | None) -> tuple[Tensor, Tensor]:
    if k == n > 1:
        raise ValueError(
            f"{function}: the second argument is the diagonal, as in NumPy; for PyTorch's (row, col, offset) write "
            f"gk.stack(gk.{function}(row, k=offset, m=col))"
        )
    rows, columns = map(operator.index, as_shape(function, (n, n if m is None else m)))
    first, second = getattr(np, function)(rows, k, columns)
    return asarray(first, dtype=int64), asarray(second, dtype=int64)


def tril_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, Tensor]:
    """The rows and columns on and below diagonal `k` of an `n` by `m` matrix."""
    return _triangle("tril_indices", n, k, m)


def triu_indices(n: int, k: int = 0, m: int | None = None) -> tuple[Tensor, Tensor]:
    """The rows and columns on and above diagonal `k` of an `n` by `m` matrix."""
    return _triangle("triu_indices", n, k, m)


def diag_indices(n: int, ndim: int = 2) -> tuple[Tensor, ...]:
    """The positions of the main diagonal, for an array with `ndim` axes of size `n`."""
    return tuple(arange(n) for _ in range(ndim))


def ix_(*sequences: Any) -> tuple[Tensor, ...]:
    """Each vector of positions or bools along an axis of its own, so that `x[ix_(rows, columns)]` is a submatrix."""
    found = []
    for axis, sequence in enumerate(sequences):
        own = as_tensor("ix_", sequence)
        if own.ndim != 1:
            raise ValueError(f"ix_: got shape {own.shape}; pass vectors")
        own = nonzero(own)[0] if is_bool(own.dtype) else astype(own, int64) if own.size == 0 else own
        found.append(reshape(own, [own.size if other == axis else 1 for other in range(len(sequences))]))
    return tuple(found)


def indices(dimensions: Any, dtype: Any = int64) -> Tensor:
    """Along a new first axis, each element's position on each axis of the shape `dimensions`."""
    shape = as_shape("indices", dimensions)
    grids = [broadcast_to(grid, shape) for grid in ix_(*map(arange, shape))]
    return astype(stack(grids), dtype) if grids else zeros((0,), dtype=dtype)


def flatnonzero(x: Any, /) -> Tensor:
    """The positions of the non-zero elements of x flattened. Its size depends on the data, so it is eager only."""
    return nonzero(ravel(x))[0]


def _checked(function: str, positions: Any, size: Any) -> Tensor:
    own = as_tensor(function, positions)
    if not is_integer(own.dtype):
        raise TypeError(f"{function}: got {own.dtype}; pass integers")
    own = astype(own, int64)
    require(read((own >= 0) & (own < size)), f"{function}: a position is negative, or too large for the shape")
    return own


def unravel_index(indices: Any, shape: Any) -> tuple[Tensor, ...]:
    """For positions in a flattened array of this shape, those along each axis."""
    sizes = as_shape("unravel_index", shape)
    flat = _checked("unravel_index", indices, math.prod(sizes))
    return tuple(flat // math.prod(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))


def ravel_multi_index(multi_index: Any, dims: Any) -> Tensor:
    """The inverse of `unravel_index`."""
    sizes, parts = as_shape("ravel_multi_index", dims), list(multi_index)
    if len(parts) != len(sizes):
        raise ValueError(f"ravel_multi_index: got {len(parts)} arrays of positions for shape {sizes}; give one an axis")
    flat = zeros((), dtype=int64)
    for part, size in zip(parts, sizes):
        flat = flat * size + _checked("ravel_multi_index", part, size)
    return flat


def digitize(x: Any, bins: Any, right: bool = False) -> Tensor:
    """The number of the interval between `bins` that each element is in. With `right`, one holds its upper edge."""
    values, edges = tensors("digitize", x, bins)
    if edges.ndim != 1:
        raise ValueError(f"digitize: bins has shape {edges.shape}; pass a vector")
    rises, falls = reductions.all(edges[1:] >= edges[:-1]), reductions.all(edges[1:] <= edges[:-1])
    require(read(rises | falls), "digitize: bins must increase or decrease")
    found = searchsorted(where(rises, edges, flip(edges)), values, side="left" if right else "right")
    return where(rises, found, edges.shape[0] - found)


def isin(element: Any, test_elements: Any, assume_unique: bool = False, invert: bool = False) -> Tensor:
    """Whether each element is among `test_elements`, or with `invert` is not. `assume_unique` changes nothing."""
    values, table = tensors("isin", element, test_elements)
    table = sort(ravel(table))
    found = (searchsorted(table, values, side="left") < searchsorted(table, values, side="right")) & (values == values)
    return ~found if invert else found
