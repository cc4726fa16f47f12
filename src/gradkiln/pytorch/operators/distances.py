"""Norms of weights, distances between rows, bilinear forms and grouped products."""

from __future__ import annotations

import math
import string
from typing import Any

from gradkiln.functions import namespace as gk
from gradkiln.pytorch.operators.reductions import norm
from gradkiln.pytorch.operators.table import common, is_empty, rule, typed
from gradkiln.tensors.tensor import Tensor


def _lengths(differences: Tensor, order: float) -> Tensor:
    return gk.sum(differences, axis=-1) if is_empty(differences) else norm(differences, order, [-1])


def _slopes(differences: Tensor, order: float, lengths: Tensor) -> Tensor:
    """Of `_lengths`, with PyTorch's choices at the kinks."""
    sign, lengths = gk.sign(differences), lengths[..., None]
    if order in (0, 1):
        return sign * order
    if order == math.inf:
        return sign * typed(gk.abs(differences) == lengths, sign.dtype)
    slopes = differences / lengths if order == 2 else sign * (gk.abs(differences) / lengths) ** (order - 1)
    return gk.where((differences == 0) | (lengths == 0), 0, slopes)


def _differences(x: Tensor, y: Tensor) -> Tensor:
    return x[..., :, None, :] - y[..., None, :, :]


@rule("_euclidean_dist")
def _distances_by_product(x: Tensor, y: Tensor) -> Tensor:
    squares = gk.sum(x * x, axis=-1)[..., :, None] + gk.sum(y * y, axis=-1)[..., None, :]
    return gk.sqrt(gk.maximum(squares - 2 * (x @ y.mT), 0))


rule("_cdist_forward")(lambda x, y, order, how: _lengths(_differences(x, y), order))
rule("dist")(lambda x, y, order: norm(gk.subtract(*common(x, y)), order))


@rule("_cdist_backward")
def _distances_backward(gradient: Tensor, x: Tensor, y: Tensor, order: float, lengths: Tensor) -> Tensor:
    if is_empty(gradient):
        return gk.zeros_like(x)
    return gk.sum(gradient[..., None] * _slopes(_differences(x, y), order, lengths), axis=-2)


def _pairs(rows: int) -> list[Tensor]:
    first = gk.repeat(gk.arange(rows), list(reversed(range(rows))))
    return [first, gk.arange(first.shape[0]) - first * (2 * rows - first - 3) // 2 + 1]


@rule("_pdist_forward")
def _pairwise(x: Tensor, order: float) -> Tensor:
    first, second = _pairs(x.shape[0])
    return _lengths(x[first] - x[second], order)


@rule("_pdist_backward")
def _pairwise_backward(gradient: Tensor, x: Tensor, order: float, lengths: Tensor) -> Tensor:
    first, second = _pairs(x.shape[0])
    each = gradient[:, None] * _slopes(x[first] - x[second], order, lengths)
    return gk.zeros_like(x).at[first].add(each).at[second].subtract(each)


@rule("_trilinear")
def _trilinear(*given: Any) -> Tensor:
    """Three tensors, the axes that each lacks, and those to sum over."""
    tensors, (*lacking, summed) = given[:3], given[3:7]
    letters = string.ascii_letters[: tensors[0].ndim + len(lacking[0])]

    def without(axes: list[int]) -> str:
        return "".join(letter for letter in letters if letter not in [letters[axis] for axis in axes])

    return gk.einsum(f"{','.join(map(without, lacking))}->{without(summed)}", *tensors)


def _beside(dim: int, x: Tensor) -> tuple[int, ...]:
    return tuple(axis for axis in range(x.ndim) if axis != dim)


@rule("_weight_norm_interface")
def _weight_norm(direction: Tensor, length: Tensor, dim: int) -> Any:
    norms = gk.sqrt(gk.sum(direction * direction, axis=_beside(dim, direction), keepdims=True))
    return direction * (gk.reshape(length, norms.shape) / norms), gk.reshape(norms, length.shape)


@rule("_weight_norm_interface_backward")
def _weight_norm_backward(gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> Any:
    along = gk.sum(gradient * direction, axis=_beside(dim, direction), keepdims=True)
    scale, norms = gk.reshape(length / norms, along.shape), gk.reshape(norms, along.shape)
    return scale * (gradient - direction * (along / (norms * norms))), gk.reshape(along / norms, length.shape)


@rule("_grouped_mm")
def _grouped_product(x: Tensor, y: Tensor, ends: Any, bias: Any, dtype: Any) -> Tensor:
    """Mixtures of experts use it. The groups' sizes are data, so each group takes a whole product, under a mask."""
    if ends is None:
        return x @ y
    starts = gk.pad(ends, (1, 0))[:-1]

    def is_member(length: int) -> Tensor:
        return (starts[:, None] <= gk.arange(length)) & (gk.arange(length) < ends[:, None])

    if x.ndim == y.ndim:
        inside = is_member(y.shape[0])
        return gk.where(inside[:, None], x, 0) @ gk.where(inside[..., None], y, 0)
    inside = is_member(x.shape[0])[..., None] if x.ndim == 2 else is_member(y.shape[1])[:, None]
    return gk.sum(gk.where(inside, x @ y, 0), axis=0)
