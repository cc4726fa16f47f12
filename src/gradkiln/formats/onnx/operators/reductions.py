"""Reductions, running sums and products of matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gradkiln.core import dtypes
from gradkiln.core.dtypes import is_float
from gradkiln.core.shapes import kept_shape, normalize_axes, normalize_axis, without
from gradkiln.formats.onnx.operators.elementwise import divide
from gradkiln.formats.onnx.operators.table import operator, single
from gradkiln.functions import namespace as gk
from gradkiln.functions import stable
from gradkiln.functions.linalg.systems import det
from gradkiln.primitives.elementwise.kinks import kink
from gradkiln.tensors.tensor import Tensor, read, wrap

Axes = tuple[int, ...]


def _extreme(function: Callable[..., Tensor], identity: Callable[..., Any]) -> Callable[[Tensor, Axes], Tensor]:
    def reduce(x: Tensor, axes: Axes) -> Tensor:
        if any(read(x).shape[axis] == 0 for axis in axes):
            return gk.full(without(x.shape, axes), identity(x.dtype), x.dtype)
        return function(x, axes)

    return reduce


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if is_float(x.dtype):
        return gk.mean(x, axes)
    total = gk.sum(x, axes)
    return divide(total, gk.asarray(math.prod(x.shape[axis] for axis in axes), total.dtype))


def _real(x: Tensor) -> Tensor:
    return x if is_float(x.dtype) else gk.astype(x, dtypes.float64)


def length(x: Tensor, axes: Axes) -> Tensor:
    marked = wrap(kink(read(_real(x)), tuple(sorted(axes))))
    return wrap(stable.flat_sqrt(read(gk.sum(gk.square(marked), axes))))


_REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: gk.sum(gk.abs(x), axes),
    "ReduceL2": length,
    "ReduceLogSum": lambda x, axes: gk.log(gk.sum(_real(x), axes)),
    "ReduceLogSumExp": lambda x, axes: gk.logsumexp(_real(x), axes),
    "ReduceMax": _extreme(gk.max, dtypes.lowest),
    "ReduceMean": _mean,
    "ReduceMin": _extreme(gk.min, dtypes.highest),
    "ReduceProd": gk.prod,
    "ReduceSum": gk.sum,
    "ReduceSumSquare": lambda x, axes: gk.sum(x * x, axes),
}


def _reduction(function: Callable[[Tensor, Axes], Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if axes is None or axes == []:
            axes = () if noop_with_empty_axes else tuple(range(x.ndim))
        axes = tuple(normalize_axes("Reduce", axes, x.ndim))
        result = gk.astype(function(x, axes), x.dtype)
        return gk.reshape(result, kept_shape(x.shape, axes)) if keepdims else result

    return reduce


def _position(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def find(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - function(gk.flip(x, axis), axis, keepdims=bool(keepdims))
        return function(x, axis, keepdims=bool(keepdims))

    return find


def _running(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def accumulate(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        rows = gk.moveaxis(x, single(axis), -1)
        rows = gk.flip(rows, -1) if reverse else rows
        totals = function(rows, axis=-1, dtype=x.dtype, include_initial=bool(exclusive))[..., : rows.shape[-1]]
        return gk.moveaxis(gk.flip(totals, -1) if reverse else totals, -1, single(axis))

    return accumulate


def _over_rows(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def normalize(x: Tensor, *, axis: int | None = None, opset: int) -> Tensor:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Before opset 13, all axes from `axis` on make one row.
        first = normalize_axis("Softmax", 1 if axis is None else axis, x.ndim)
        return gk.reshape(function(x.reshape(*x.shape[:first], math.prod(x.shape[first:])), -1), x.shape)

    return normalize


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """The standard's cases ask for relative accuracy near zero, so the peak's 1 is kept out of the sum."""
    axis = normalize_axis("LogSoftmax", axis, x.ndim)
    shifted = wrap(stable.below_peak(read(x), axis))
    weights, peaks = gk.exp(shifted), gk.astype(shifted == 0, x.dtype)
    rest = gk.sum(weights - peaks, axis, keepdims=True) + (gk.sum(peaks, axis, keepdims=True) - 1)
    return shifted - gk.log1p(rest)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    hits = gk.argmax(x, axis)[..., None] == gk.arange(x.shape[axis])
    return gk.astype(gk.moveaxis(hits, -1, axis), x.dtype)


for _name, _function in _REDUCTIONS.items():
    operator(_name, known="axes")(_reduction(_function))
operator("ArgMax")(_position(gk.argmax))
operator("ArgMin")(_position(gk.argmin))
operator("CumSum", known="axis")(_running(gk.cumulative_sum))
operator("CumProd", known="axis")(_running(gk.cumulative_prod))
operator("Softmax")(_over_rows(gk.softmax))
operator("LogSoftmax")(_over_rows(_log_softmax))
operator("Hardmax")(_over_rows(_hardmax))
operator("MatMul")(gk.matmul)
operator("Det")(det)
operator("Einsum")(lambda *operands, equation: gk.astype(gk.einsum(equation, *operands), operands[0].dtype))


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    product = product if alpha == 1 else alpha * product
    if c is not None and beta != 0:
        product = product + (c if beta == 1 else beta * c)
    return gk.astype(product, a.dtype)
