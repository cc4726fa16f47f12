"""Convolution, pooling and resizing."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gradkiln.core.dim import plain
from gradkiln.core.dtypes import float64, is_float
from gradkiln.functions import namespace as gk
from gradkiln.nn.functional import pooling
from gradkiln.nn.functional.convolution import convolve, convolve_transposed
from gradkiln.nn.functional.resizing import resized_to
from gradkiln.pytorch.operators.creation import filled
from gradkiln.pytorch.operators.table import per_axis, pulled_back, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap


@rule("convolution")
def _convolution(x: Tensor, weight: Tensor, bias: Any, *settings: Any) -> Tensor:
    *sizes, is_transposed, output_padding, groups = settings
    rank = weight.ndim - 2
    stride, padding, dilation, output_padding = (per_axis(own, rank) for own in (*sizes, output_padding))
    if is_transposed:
        return convolve_transposed(rank, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return convolve(rank, x, weight, bias, stride, padding, dilation, groups)


@rule("convolution_backward")
def _convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: Any, *settings: Any) -> Any:
    gradients = pulled_back(lambda *own: _convolution(*own, None, *settings[:-1]), gradient, x, weight)
    return *gradients, gk.sum(gradient, axis=(0, *range(2, gradient.ndim)))


def _with_backward(name: str, forward: Callable[..., Tensor], *, ignored: int = 0) -> None:
    """The backward operation takes the gradient, the forward one's arguments, and some `ignored` others."""

    def backward(gradient: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return pulled_back(lambda own: forward(own, *settings[: len(settings) - ignored]), gradient, x)

    rule(name)(forward)
    rule(f"{name}_backward")(backward)


def _per_axis(rank: int, size: Any, stride: Any, *others: Any) -> list[Any]:
    return [per_axis(own, rank) for own in (size, stride or size, *others)]


def _max_pool(rank: int, x: Tensor, *settings: Any) -> Tensor:
    size, stride, padding, dilation = _per_axis(rank, *settings[:4])
    return pooling.max_pool(rank, x, size, stride, padding, dilation, settings[4], False)


def _max_pool_with_indices(rank: int, x: Tensor, *settings: Any) -> Any:
    positions = pooling.max_positions(rank, read(x), *[*_per_axis(rank, *settings[:4]), settings[4]])
    return _max_pool(rank, x, *settings), wrap(positions)


def _average_pool(rank: int, x: Tensor, *settings: Any) -> Tensor:
    (size, stride, padding), (ceil_mode, counts_padding, divisor) = _per_axis(rank, *settings[:3]), settings[3:]
    x = x if is_float(x.dtype) else typed(x, float64)
    found = pooling.average_pool(rank, x, size, stride, padding, ceil_mode, counts_padding, divisor and abs(divisor))
    return -found if divisor and divisor < 0 else found


def _adaptive_backward(rank: int, gradient: Tensor, x: Tensor) -> Tensor:
    return pulled_back(lambda own: pooling.adaptive_average_pool(rank, own, gradient.shape[-rank:]), gradient, x)


def _add_pools() -> None:
    for rank in (2, 3):
        _with_backward(f"max_pool{rank}d_with_indices", functools.partial(_max_pool, rank), ignored=1)
        rule(f"max_pool{rank}d_with_indices")(functools.partial(_max_pool_with_indices, rank))
        _with_backward(f"avg_pool{rank}d", functools.partial(_average_pool, rank))
        names = f"_adaptive_avg_pool{rank}d", f"adaptive_avg_pool{rank}d.out"
        rule(*names)(functools.partial(pooling.adaptive_average_pool, rank))
        rule(f"_adaptive_avg_pool{rank}d_backward")(functools.partial(_adaptive_backward, rank))


_add_pools()


def _add_resizing(name: str, mode: str, *, antialias: bool = False) -> None:
    def resized(x: Tensor, sizes: list[Any], *settings: Any) -> Tensor:
        if not is_float(x.dtype) and not mode.startswith("nearest"):  # PyTorch does that in fixed point.
            raise NotImplementedError(f"jit: {mode} interpolation of {x.dtype} cannot be compiled; use float32")
        aligns, *factors = (False, *settings) if mode.startswith("nearest") else settings
        return wrap(resized_to(read(x), plain(tuple(sizes)), factors, mode, aligns, antialias))

    def backward(gradient: Tensor, sizes: list[Any], shape: list[Any], *settings: Any) -> Tensor:
        return pulled_back(lambda x: resized(x, sizes, *settings), gradient, filled(shape, 0, gradient.dtype))

    rule(f"{name}.default")(resized)
    rule(f"{name}_backward")(backward)


def _add_resizings() -> None:
    for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1):
        _add_resizing(f"upsample_nearest{rank}d", "nearest")
        _add_resizing(f"_upsample_nearest_exact{rank}d", "nearest-exact")
        _add_resizing(f"upsample_{linear}{rank}d", linear)
    _add_resizing("upsample_bicubic2d", "bicubic")
    for mode in ("bilinear", "bicubic"):
        _add_resizing(f"_upsample_{mode}2d_aa", mode, antialias=True)


_add_resizings()
