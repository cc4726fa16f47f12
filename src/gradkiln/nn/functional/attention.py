"""Attention. Its products match axes by label, so heads and batches stay where the caller has them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradkiln.core.basics import broadcast_to, cast, reshape, where
from gradkiln.core.devices import is_on_gpu
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import int32, is_bool, is_integer
from gradkiln.core.node import Node, scalar, stop_gradient
from gradkiln.core.shapes import broadcast_shapes
from gradkiln.functions.stable import softmax, total_along
from gradkiln.nn.arguments import check_fraction, float_input, number, weight_for
from gradkiln.nn.functional.noise import attention_noise, drop, drops
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.movement import iota, iota_along
from gradkiln.primitives.arrays.reductions import reduce_max, restore_axes
from gradkiln.primitives.attention.whole import LONG_ATTENTION, Operands, attend
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.primitives.elementwise.transcendental import exp
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, wrap


def mask_node(function: str, name: str, mask: Any) -> Node:
    node = node_of(function, mask)
    if is_integer(node.dtype):
        raise TypeError(f"{function}: {name} is {node.dtype}; pass bools, or floats to add to the scores")
    return node


def attention_weights(scores: Node, masks: Sequence[Node], is_causal: bool) -> Node:
    """The softmax of scores (..., queries, keys). A bool mask says what is allowed, and a float one is added.

    A query that may look at nothing gets weights of zero.
    """
    keys = scores.ndim - 1
    if scores.shape[keys] == 0:
        return scores
    for mask in masks:
        scores = where(mask, scores, -math.inf) if is_bool(mask.dtype) else scores + cast(mask, scores.dtype)
    if is_causal:
        earlier = iota_along(scores.shape, keys, int32) <= iota_along(scores.shape, keys - 1, int32)
        scores = where(earlier, scores, -math.inf)
    if not masks:
        return softmax(scores, keys)
    peak = restore_axes(reduce_max(stop_gradient(scores), (keys,)), scores, (keys,))
    blind = equal(peak, -math.inf)
    weights = exp(scores - where(blind, 0, peak))
    return weights * (1 / where(blind, 1, total_along(weights, keys)))


def may_be_long(queries: Node, length: Any) -> bool:
    """Whether attention to so many keys should be one operation, which stores no scores. A GPU has no code for it."""
    is_long = has_dims(length) or length >= LONG_ATTENTION
    return is_long and all(has_dims(size) or size for size in queries.shape) and not is_on_gpu(queries.value)


def long_attention(queries: Node, keys: Node, values: Node, masks: Sequence[Node], is_causal: bool, rate: Any) -> Node:
    """Operands are (..., length, width), and the queries are scaled already. `rate` is that of dropout, or None."""
    shape, dtype = (*queries.shape[:-1], keys.shape[-2]), queries.dtype
    mask = ends = noise = None
    if masks:
        added = [where(own, scalar(0, dtype), -math.inf) if is_bool(own.dtype) else cast(own, dtype) for own in masks]
        mask = sum(added[1:], added[0])
        mask = broadcast_to(mask, ((1,) * (len(shape) - mask.ndim) + mask.shape)[:-1] + shape[-1:])
    if is_causal:
        ends = reshape(iota(shape[-2], int32) + 1, (1,) * (len(shape) - 2) + (shape[-2], 1))
    if rate is not None:
        noise, factor = attention_noise(shape, rate)
    result = attend(Operands(queries, keys, values, mask, ends, noise))
    return result if rate is None else result * cast(factor, dtype)


def _repeat_heads(x: Node, heads: int) -> Node:
    *leading, own, length, width = x.shape
    if own == 0 or heads % own:
        raise ValueError(f"scaled_dot_product_attention: {heads} query heads cannot share {own}; use a multiple")
    copies = broadcast_to(reshape(x, (*leading, own, 1, length, width)), (*leading, own, heads // own, length, width))
    return reshape(copies, (*leading, heads, length, width))


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(query @ key.T · scale) @ value over the last two axes. `scale` defaults to 1 / sqrt(width).

    A bool `attn_mask` is true where attention is allowed; a float one is added to the scores. With `is_causal`
    query i sees keys up to i. With `enable_gqa`, groups of query heads (axis -3) share one head of keys and values.
    """
    function = "scaled_dot_product_attention"
    check_fraction(function, "dropout_p", dropout_p)
    queries = float_input(function, query, "queries")
    keys, values = weight_for(function, "key", key, queries), weight_for(function, "value", value, queries)
    rank = min(queries.ndim, keys.ndim, values.ndim)
    if rank < 2 + enable_gqa or queries.shape[-1] != keys.shape[-1] or keys.shape[-2] != values.shape[-2]:
        raise ValueError(
            f"{function}: got shapes {queries.shape}, {keys.shape} and {values.shape}; pass query (..., queries, "
            "width), key (..., keys, width) and value (..., keys, any width)"
        )
    if enable_gqa:
        keys, values = _repeat_heads(keys, queries.shape[-3]), _repeat_heads(values, queries.shape[-3])
    leading = broadcast_shapes(function, queries.shape[:-2], keys.shape[:-2], values.shape[:-2])
    queries, keys, values = (broadcast_to(x, leading + x.shape[-2:]) for x in (queries, keys, values))
    batch, shape = range(len(leading)), (*queries.shape[:-1], keys.shape[-2])
    masks = [] if attn_mask is None else [mask_node(function, "attn_mask", attn_mask)]
    if masks and broadcast_shapes(f"{function}: attn_mask", masks[0].shape, shape) != shape:
        raise ValueError(f"{function}: attn_mask has shape {masks[0].shape}; it must broadcast to {shape}")
    factor = 1 / math.sqrt(queries.shape[-1] or 1) if scale is None else number(function, scale, queries.dtype)
    if may_be_long(queries, shape[-1]):
        rate = dropout_p if drops(dropout_p, True) else None
        return wrap(long_attention(queries * factor, keys, values, masks, is_causal, rate))
    scores = contract(queries, keys, (*batch, *"qd"), (*batch, *"kd"), (*batch, *"qk"))
    weights = drop(attention_weights(scores * factor, masks, is_causal), dropout_p, True)
    return wrap(contract(weights, values, (*batch, *"qk"), (*batch, *"kd"), (*batch, *"qd")))
