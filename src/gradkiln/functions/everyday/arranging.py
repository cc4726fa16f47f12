"""Building arrays from blocks and pieces, and choosing among values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.dtypes import float64, is_bool
from gradkiln.core.shapes import normalize_axes, normalize_axis
from gradkiln.functions import elementwise
from gradkiln.functions.creation import logspace, ones, tril, zeros_like
from gradkiln.functions.interchange import astype
from gradkiln.functions.joining import concat, diag, split
from gradkiln.functions.manipulation import flip, ravel, reshape, swapaxes, with_rank
from gradkiln.functions.numerics import tensors
from gradkiln.functions.random import require
from gradkiln.functions.searching import take, where
from gradkiln.tensors.operands import as_tensor, node_of
from gradkiln.tensors.tensor import Tensor, read, wrap

__all__ = [
    "atleast_3d", "block", "delete", "diagflat", "dstack", "fliplr", "flipud", "geomspace", "heaviside", "hsplit",
    "insert", "rot90", "select", "tri", "vsplit",
]  # fmt: skip


def _of_rank(function: str, x: Any, least: int) -> Tensor:
    own = as_tensor(function, x)
    if own.ndim < least:
        raise ValueError(f"{function}: got shape {own.shape}; it needs {least} or more axes")
    return own


def _depth_and_leaves(arrays: Any) -> tuple[int, list[Any]]:
    if isinstance(arrays, tuple):
        raise TypeError("block: got a tuple; arrange the blocks in lists")
    if not isinstance(arrays, list):
        return 0, [arrays]
    parts = [_depth_and_leaves(part) for part in arrays]
    if len({depth for depth, _ in parts}) != 1:
        raise ValueError("block: a list is empty, or its blocks lie at different depths; write [[a, b], [c]]")
    return parts[0][0] + 1, [leaf for _, leaves in parts for leaf in leaves]


def block(arrays: Any) -> Tensor:
    """One array from nested lists of blocks. The innermost lists join along the last axis."""
    depth, leaves = _depth_and_leaves(arrays)
    blocks = tensors("block", *leaves)
    rank = max(depth, *[each.ndim for each in blocks])
    remaining = iter(blocks)

    def joined(part: Any, axis: int) -> Tensor:
        if not isinstance(part, list):
            return wrap(with_rank(read(next(remaining)), rank))
        return concat([joined(own, axis + 1) for own in part], axis)

    return joined(arrays, rank - depth)


def atleast_3d(x: Any, /) -> Tensor:
    """A view with three axes or more. A vector becomes (1, n, 1), and a matrix (m, n, 1)."""
    own = as_tensor("atleast_3d", x)
    return reshape(own, own.shape if own.ndim > 2 else (1,) * (2 - own.ndim) + own.shape + (1,))


def dstack(arrays: Any, /) -> Tensor:
    """Join along the third axis."""
    return concat([atleast_3d(part) for part in tensors("dstack", *arrays)], 2)


def hsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the second axis, or along a vector's only one."""
    own = _of_rank("hsplit", x, 1)
    return split(own, indices_or_sections, axis=min(own.ndim - 1, 1))


def vsplit(x: Any, /, indices_or_sections: Any) -> list[Tensor]:
    """`split` along the first axis."""
    return split(_of_rank("vsplit", x, 2), indices_or_sections, axis=0)


def fliplr(x: Any, /) -> Tensor:
    """A view with the second axis reversed."""
    return flip(_of_rank("fliplr", x, 2), 1)


def flipud(x: Any, /) -> Tensor:
    """A view with the first axis reversed."""
    return flip(_of_rank("flipud", x, 1), 0)


def rot90(x: Any, /, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    """A view turned `k` quarters, from the first of `axes` towards the second."""
    own = _of_rank("rot90", x, 2)
    if len(normalize_axes("rot90", tuple(axes), own.ndim)) != 2:
        raise ValueError(f"rot90: got axes={axes}; name two")
    turned = flip(own, [(), (axes[1],), tuple(axes), (axes[0],)][k % 4])
    return swapaxes(turned, *axes) if k % 2 else turned


def diagflat(x: Any, /, k: int = 0) -> Tensor:
    """The matrix with all elements of x on diagonal `k`."""
    return diag(ravel(x), k)


def tri(N: int, M: int | None = None, k: int = 0, dtype: Any = None) -> Tensor:
    """An `N` by `M` matrix with ones on and below diagonal `k`, and zeros above."""
    return tril(ones((N, N if M is None else M), dtype=dtype), k)


def geomspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True, dtype: Any = None) -> Tensor:
    """`num` numbers from `start` to `stop`, each a fixed multiple of the last. The ends have one sign."""
    kind = tensors("geomspace", start, stop, floats=True)[0].dtype if dtype is None else dtype
    first, last = (wrap(node_of("geomspace", end, float64)) for end in (start, stop))
    ratio = last / first
    require(
        read((ratio > 0) & elementwise.isfinite(ratio)), "geomspace: start and stop must have one sign, and not be 0"
    )
    points = first * logspace(zeros_like(ratio), elementwise.log10(ratio), num, endpoint=endpoint)
    return astype(points.at[-1].set(last) if endpoint and num > 1 else points, kind)


def _along(function: str, x: Any, axis: int | None) -> tuple[Tensor, int]:
    own = as_tensor(function, x)
    return (ravel(own), 0) if axis is None else (own, normalize_axis(function, axis, own.ndim))


def _fixed(positions: Any) -> Any:
    return positions.tolist() if isinstance(positions, Tensor) else positions


def delete(x: Any, /, obj: Any, axis: int | None = None) -> Tensor:
    """A copy without the positions `obj` along `axis`. Compiled code needs those to be constants."""
    own, axis = _along("delete", x, axis)
    return take(own, np.delete(np.arange(own.shape[axis]), _fixed(obj)), axis)


def insert(x: Any, /, obj: Any, values: Any, axis: int | None = None) -> Tensor:
    """A copy with `values` before the positions `obj` along `axis`. Compiled code needs those to be constants."""
    own, axis = _along("insert", x, axis)
    new = wrap(node_of("insert", values, own.dtype))
    old_places, new_places = np.arange(own.size).reshape(own.shape), np.arange(new.size).reshape(new.shape) + own.size
    return take(concat([ravel(own), ravel(new)]), np.insert(old_places, _fixed(obj), new_places, axis))


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    """For each element, the choice of the first condition that holds, or else `default`."""
    if not all(isinstance(each, list | tuple) for each in (condlist, choicelist)):
        raise TypeError("select: pass a list of conditions and a list of choices; for PyTorch's, index the tensor")
    if len(condlist) != len(choicelist) or not condlist:
        raise ValueError(f"select: got {len(condlist)} conditions and {len(choicelist)} choices; give one for each")
    conditions = [as_tensor("select", each) for each in condlist]
    if not all(is_bool(each.dtype) for each in conditions):
        raise TypeError("select: the conditions must be bools; compare, as in x > 0")
    result, *choices = tensors("select", default, *choicelist)
    for condition, choice in zip(conditions[::-1], choices[::-1]):
        result = where(condition, choice, result)
    return result


def heaviside(x1: Any, x2: Any, /) -> Tensor:
    """0 where x1 is negative, 1 where it is positive, and x2 where it is zero."""
    x, middle = tensors("heaviside", x1, x2, floats=True)
    return where(x == 0, middle, elementwise.maximum(elementwise.sign(x), 0))
