"""Sums, extremes, norms, softmax and running totals."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gradkiln.core.dtypes import DType, bool_, int64, is_differentiable, part_of
from gradkiln.functions import namespace as gk
from gradkiln.functions.linalg.norms import vector_norm
from gradkiln.primitives.complexes.parts import squared_magnitude
from gradkiln.pytorch.operators.table import axes_of, axis_of, common, is_empty, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.control_flow import scan


def _accumulated(x: Tensor, dtype: DType | None) -> Tensor:
    return typed(x, dtype or (x.dtype if is_differentiable(x.dtype) else int64))


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, dims: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
        return function(_accumulated(x, dtype), axis=axes_of(dims, x.ndim), keepdims=keepdim)

    return reduce


def _of_truths(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, dims: Any = None, keepdim: bool = False) -> Tensor:
        return function(typed(x, bool_), axis=() if dims == [] else axes_of(dims, x.ndim), keepdims=keepdim)

    return reduce


def along(function: Callable[..., Any], x: Tensor, dim: int) -> Any:
    """`function(x, axis)`, where a tensor of rank 0 counts as a vector."""
    if x.ndim:
        return function(x, axis_of(dim, x.ndim))
    found = function(gk.reshape(x, (1,)), 0)
    return gk.reshape(found, ()) if isinstance(found, Tensor) else [gk.reshape(own, ()) for own in found]


def _add_extremes() -> None:
    for name in ("max", "min"):
        extreme, with_index, position = (getattr(gk, key) for key in (name, f"{name}_with_index", f"arg{name}"))

        def pair(x: Tensor, dim: int, keepdim: bool, with_index: Any = with_index) -> Any:
            return along(lambda own, axis: with_index(own, axis=axis, keepdims=keepdim), x, dim)

        def where(x: Tensor, dim: int | None, keepdim: bool, position: Any = position) -> Tensor:
            return position(x, axis=dim if x.ndim else None, keepdims=keepdim)

        rule(name, f"a{name}")(_reduction(extreme))
        rule(f"{name}.dim")(pair)
        rule(f"arg{name}")(where)


_add_extremes()
rule("sum")(_reduction(gk.sum))
rule("mean")(_reduction(gk.mean))
rule("prod")(_reduction(gk.prod))
rule("nansum")(_reduction(gk.nansum))
rule("count_nonzero")(lambda x, dims: gk.count_nonzero(x, axis=axes_of(dims, x.ndim)))
rule("aminmax")(lambda x, *, dim, keepdim: [_reduction(extreme)(x, dim, keepdim) for extreme in (gk.min, gk.max)])
rule("trace")(lambda x: gk.trace(_accumulated(x, None)))
rule("all")(_of_truths(gk.all))
rule("any")(_of_truths(gk.any))
rule("logsumexp")(lambda x, dims, keepdim: _reduction(gk.logsumexp)(*common(x, floats=True), dims, keepdim))


def _squares(x: Tensor) -> Tensor:
    return wrap(squared_magnitude(read(x)))


@rule("var")
def _variance(x: Tensor, dims: Any, *, correction: Any, keepdim: bool) -> Tensor:
    axes = axes_of(dims, x.ndim)
    centred = x - gk.mean(x, axis=axes, keepdims=True)
    freedom = typed(math.prod(x.shape[axis] for axis in axes), part_of(x.dtype)) - (
        1 if correction is None else correction
    )
    return gk.sum(_squares(centred), axis=axes, keepdims=keepdim) / gk.maximum(freedom, 0)


def _add_spreads() -> None:
    def deviation(x: Tensor, dims: Any, **options: Any) -> Tensor:
        return gk.sqrt(_variance(x, dims, **options))

    rule("std")(deviation)
    for name, spread in {"var_mean": _variance, "std_mean": deviation}.items():

        def with_mean(x: Tensor, dims: Any, *, spread: Any = spread, **options: Any) -> Any:
            return spread(x, dims, **options), _reduction(gk.mean)(x, dims, options["keepdim"])

        rule(name)(with_mean)


_add_spreads()


@rule("linalg_vector_norm")
def norm(x: Tensor, order: Any, dims: Any = None, keepdim: bool = False, *, dtype: DType | None = None) -> Tensor:
    x, axes = _accumulated(x, dtype), axes_of(dims, x.ndim)
    if order == 2:  # Without scaling, as in PyTorch.
        return gk.sqrt(gk.sum(_squares(x), axis=axes, keepdims=keepdim))
    return vector_norm(x, axis=axes, keepdims=keepdim, ord=order)


rule("norm")(lambda x, order=2, *others, **options: norm(x, 2 if order is None else order, *others, **options))
rule("_foreach_norm.Scalar")(lambda x, order, dtype: norm(x, order, dtype=dtype))
rule("_softmax")(lambda x, dim, to_float: along(gk.softmax, x, dim))
rule("_log_softmax")(lambda x, dim, to_float: along(gk.log_softmax, x, dim))


@rule("_safe_softmax")
def _safe_softmax(x: Tensor, dim: int, dtype: DType | None) -> Tensor:
    x = _accumulated(x, dtype)
    return gk.where(gk.all(x == -math.inf, axis=axes_of(dim, x.ndim), keepdims=True), 0, along(gk.softmax, x, dim))


@rule("_softmax_backward_data")
def _softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: DType) -> Tensor:
    return y * (gradient - gk.sum(gradient * y, axis=axes_of(dim, y.ndim), keepdims=True))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(gradient: Tensor, y: Tensor, dim: int, dtype: DType) -> Tensor:
    return gradient - gk.exp(y) * gk.sum(gradient, axis=axes_of(dim, y.ndim), keepdims=True)


rule("cumsum")(lambda x, dim, *, dtype: along(gk.cumsum, _accumulated(x, dtype), dim))
rule("cumprod")(lambda x, dim, *, dtype: along(gk.cumprod, _accumulated(x, dtype), dim))


@rule("logcumsumexp", "_logcumsumexp")
def _running_logsumexp(x: Tensor, dim: int) -> Tensor:
    def run(own: Tensor, axis: int) -> Tensor:
        rows = gk.moveaxis(own, axis, 0)
        start = gk.full_like(rows[0], -math.inf)
        return gk.moveaxis(scan(lambda total, row: (gk.logaddexp(total, row),) * 2, start, rows)[1], 0, axis)

    return x if is_empty(x) else along(run, x, dim)
