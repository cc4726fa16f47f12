"""Normalisation and attention."""

from __future__ import annotations

import math
from typing import Any

from gradkiln.functions import namespace as gk
from gradkiln.nn.functional.attention import scaled_dot_product_attention
from gradkiln.primitives.arrays.moments import moments
from gradkiln.pytorch.operators.table import pulled_back, rule, typed
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import assign

Axes = tuple[int, ...]
_RUNNING = ("running_mean", "running_var")


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    mean, variance = map(wrap, moments(read(x), axes))
    return mean, variance


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _through_statistics(gradient: Tensor, normalized: Tensor, scale: Tensor, axes: Axes) -> Tensor:
    """The gradient of `x`, from that of `normalized`, which is `x` less its mean, times `scale`."""
    along = gk.mean(gradient * normalized, axis=axes, keepdims=True)
    return (gradient - gk.mean(gradient, axis=axes, keepdims=True) - normalized * along) * scale


def _by_channel(x: Tensor | None, rank: int) -> Any:
    return None if x is None else gk.reshape(x, (x.shape[0], *[1] * (rank - 2)))


def _beside_channels(x: Tensor) -> Axes:
    return 0, *range(2, x.ndim)


@rule("native_layer_norm")
def _layer_norm(x: Tensor, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    mean, variance = _moments(x, tuple(range(x.ndim - len(shape), x.ndim)))
    scale = 1 / gk.sqrt(variance + eps)
    return _affine((x - mean) * scale, weight, bias), mean, scale


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: list[int], mean: Tensor, scale: Tensor, weight: Any, *_: Any
) -> Any:
    outer, normalized = tuple(range(x.ndim - len(shape))), (x - mean) * scale
    found = _through_statistics(_affine(gradient, weight, None), normalized, scale, tuple(range(len(outer), x.ndim)))
    return found, gk.sum(gradient * normalized, axis=outer), gk.sum(gradient, axis=outer)


def _in_groups(x: Tensor, groups: int) -> Tensor:
    return gk.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))


@rule("native_group_norm")
def _group_norm(x: Tensor, weight: Any, bias: Any, rows: Any, channels: int, area: Any, groups: int, eps: float) -> Any:
    grouped = _in_groups(x, groups)
    mean, variance = _moments(grouped, tuple(range(2, grouped.ndim)))
    scale = 1 / gk.sqrt(variance + eps)
    y = _affine(gk.reshape((grouped - mean) * scale, x.shape), _by_channel(weight, x.ndim), _by_channel(bias, x.ndim))
    return y, gk.reshape(mean, grouped.shape[:2]), gk.reshape(scale, grouped.shape[:2])


@rule("native_group_norm_backward")
def _group_norm_backward(gradient: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Any, *settings: Any) -> Any:
    groups, axes = settings[3], _beside_channels(x)
    mean, scale = (gk.reshape(own, own.shape + (1,) * (x.ndim - 1)) for own in (mean, scale))
    normalized = (_in_groups(x, groups) - mean) * scale
    weighted = _in_groups(_affine(gradient, _by_channel(weight, x.ndim), None), groups)
    found = gk.reshape(_through_statistics(weighted, normalized, scale, tuple(range(2, x.ndim + 1))), x.shape)
    return found, gk.sum(gradient * gk.reshape(normalized, x.shape), axis=axes), gk.sum(gradient, axis=axes)


@rule("native_batch_norm", "_native_batch_norm_legit", writes=_RUNNING)
def _batch_norm(x: Tensor, weight: Any, bias: Any, running_mean: Any, running_variance: Any, *settings: Any) -> Any:
    is_training, momentum, eps = settings
    if is_training:
        mean, variance = _moments(x, _beside_channels(x))
    else:
        mean, variance = _by_channel(running_mean, x.ndim), _by_channel(running_variance, x.ndim)
    scale = 1 / gk.sqrt(variance + eps)
    y = _affine((x - mean) * scale, _by_channel(weight, x.ndim), _by_channel(bias, x.ndim))
    if not is_training:
        return y, None, None
    mean, variance, scale = (gk.reshape(own, (x.shape[1],)) for own in (mean, variance, scale))
    size = typed(math.prod(x.shape[axis] for axis in _beside_channels(x)), x.dtype)
    for kept, new in ((running_mean, mean), (running_variance, variance * (size / (size - 1)))):
        if kept is not None:
            assign(kept, read(typed(kept * (1 - momentum) + new * momentum, kept.dtype)))
    return y, mean, scale


rule("_native_batch_norm_legit.no_stats")(lambda *given: _batch_norm(*given[:3], None, None, *given[3:]))
rule("_native_batch_norm_legit_no_training")(lambda *given: _batch_norm(*given[:5], False, *given[5:]))
rule("_batch_norm_with_update", writes=_RUNNING)(lambda *given: (*_batch_norm(*given[:5], True, *given[5:]), None))


@rule("native_batch_norm_backward")
def _batch_norm_backward(gradient: Tensor, x: Tensor, weight: Any, *others: Any) -> Any:
    running_mean, running_variance, mean, scale, is_training, eps, _ = others
    if not is_training:
        mean, scale = running_mean, 1 / gk.sqrt(running_variance + eps)
    axes, mean, scale = _beside_channels(x), _by_channel(mean, x.ndim), _by_channel(scale, x.ndim)
    normalized, factor = (x - mean) * scale, _affine(scale, _by_channel(weight, x.ndim), None)
    of_weight, of_bias = gk.sum(gradient * normalized, axis=axes), gk.sum(gradient, axis=axes)
    if is_training:
        size = typed(math.prod(x.shape[axis] for axis in axes), x.dtype)
        gradient = gradient - _by_channel(of_bias / size, x.ndim) - normalized * _by_channel(of_weight / size, x.ndim)
    return gradient * factor, of_weight, of_bias


def _attended(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, mask: Any, scale: Any) -> Tensor:
    are_shared = key.shape[1] != query.shape[1]
    return scaled_dot_product_attention(query, key, value, mask, 0.0, is_causal, scale=scale, enable_gqa=are_shared)


@rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool, *, attn_mask: Any, scale: Any
) -> Any:
    keys = gk.repeat(key, query.shape[1] // key.shape[1], axis=1)
    scores = _affine(query @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale), None, attn_mask)
    if is_causal:
        scores = gk.where(gk.arange(key.shape[2]) <= gk.arange(query.shape[2])[:, None], scores, -math.inf)
    return _attended(query, key, value, is_causal, attn_mask, scale), gk.logsumexp(scores, axis=-1)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention_backward(gradient: Tensor, *others: Any, attn_mask: Any, scale: Any) -> Any:
    return pulled_back(lambda q, k, v: _attended(q, k, v, others[-1], attn_mask, scale), gradient, *others[:3])
