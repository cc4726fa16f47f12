"""Attention as one operation, whose derivative computes the scores again and so need not store them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import cast, reshape, where
from gradkiln.core.batching import with_batch
from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import pristine
from gradkiln.core.dtypes import float64, int32, is_float, uint64
from gradkiln.core.node import Node, Type, apply_many, constant, results, stop_gradient
from gradkiln.core.primitive import Primitive
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.movement import iota, slice_axis
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_sum, restore_axes
from gradkiln.primitives.control.body_rules import drop_absent, jvp_body, present, spread, vjp_body
from gradkiln.primitives.elementwise.logic import bitwise_right_shift, equal
from gradkiln.primitives.elementwise.transcendental import exp
from gradkiln.primitives.elementwise.words import mix

LONG_ATTENTION = 192
"""From this many keys, computing the scores twice is quicker than storing them."""
DROPOUT_BITS = 24
_EAGER_SCORES = 1 << 19
"""NumPy computes about this many at a time."""
_FEWEST_EAGER_QUERIES = 32


class Operands(NamedTuple):
    """The last three may be absent, and are told apart by their types. Each has the rank of the scores."""

    queries: Node
    keys: Node
    values: Node
    mask: Node | None  # Added to the scores. Minus infinity hides a key, whatever its score.
    ends: Node | None  # int32 (..., queries, 1): only the keys before these are seen.
    noise: Node | None  # uint64 (..., queries, 3): a row's first word, the step to the next, and the bound for keeping.

    @classmethod
    def of(cls, queries: Node, keys: Node, values: Node, *others: Node) -> Operands:
        found = {own.dtype: own for own in others}
        return cls(queries, keys, values, found.get(queries.dtype), found.get(int32), found.get(uint64))


def attend(operands: Operands) -> Node:
    """softmax(queries @ keys.T) @ values. A query that sees nothing gives zeros. Dropout does not rescale."""
    return apply_many(ATTENTION, drop_absent(operands))[0]


def _kept(noise: Node, count: Any) -> Node:
    first, step, bound = (slice_axis(noise, noise.ndim - 1, place, 1) for place in range(3))
    return bitwise_right_shift(mix(first + step * iota(count, uint64)), 64 - DROPOUT_BITS) < bound


def _compose(*operands: Node) -> list[Node]:
    """The result, and for each query its highest score and the divisor of its weights."""
    queries, keys, values, mask, ends, noise = Operands.of(*operands)
    batch, last, count = range(queries.ndim - 2), (queries.ndim - 1,), keys.shape[-2]
    scores = contract(queries, keys, (*batch, *"qd"), (*batch, *"kd"), (*batch, *"qk"))
    if mask is not None:
        scores = where(equal(mask, -math.inf), -math.inf, scores + mask)
    if ends is not None:
        scores = where(iota(count, int32) < ends, scores, -math.inf)
    peak = restore_axes(reduce_max(stop_gradient(scores), last), scores, last)
    is_blind = equal(peak, -math.inf)
    weights = exp(scores - (peak := where(is_blind, 0, peak)))
    total = where(is_blind, 1, restore_axes(reduce_sum(weights, last), weights, last))
    weights = weights * (1 / total)
    if noise is not None:
        weights = weights * cast(_kept(noise, count), weights.dtype)
    return [contract(weights, values, (*batch, *"qk"), (*batch, *"kd"), (*batch, *"qd")), peak, stop_gradient(total)]


def _body_of(function: Callable[..., list[Node]], operands: Sequence[Node]) -> Body:
    return trace_body([operand.type for operand in operands], function)


def _compose_vjp(cotangent: Node, result: Node, peak: Node, total: Node, *operands: Node) -> list[Node]:
    """The forward results only spare native code some work. So they have no part in higher derivatives."""
    needed = [place < 3 for place in range(len(operands))]
    return vjp_body(_body_of(_compose, operands), [True, False, False], needed)(*operands, cotangent)


def _infer(*operands: Node) -> list[Type]:
    queries, keys, values, mask, ends, noise = found = Operands.of(*operands)
    rows, dtype = queries.shape[:-1], queries.dtype
    if not (
        is_float(dtype)
        and len(rows) > 0
        and drop_absent(found) == list(operands)
        and all(own.ndim == queries.ndim for own in operands)
        and keys.type == ((*rows[:-1], keys.shape[-2], queries.shape[-1]), dtype)
        and values.type == ((*keys.shape[:-1], values.shape[-1]), dtype)
        and all(size in (1, row) for own in operands[3:] for size, row in zip(own.shape, rows))
        and all(own is None or own.shape[-1] == size for own, size in ((mask, keys.shape[-2]), (ends, 1), (noise, 3)))
    ):
        raise ValueError(f"attention: operands {', '.join(map(repr, operands))} do not fit together")
    return [((*rows, width), dtype) for width in (values.shape[-1], 1, 1)]


def _infer_vjp(*operands: Node) -> list[Type]:
    expected = _infer(*operands[4:])
    if [own.type for own in operands[:4]] != [expected[0], *expected]:
        raise ValueError(f"attention_vjp: operands {', '.join(map(repr, operands))} do not fit together")
    return [own.type for own in operands[4:7]]


def _in_chunks(function: Callable[..., list[Node]], arrays: Sequence[np.ndarray], first: int) -> Any:
    """The results for some queries at a time, and how many keys those see. The queries are at `first`."""
    _, keys, _, mask, ends, _ = Operands.of(*map(constant, arrays[first:]))
    count = keys.shape[-2]
    rows = max(_FEWEST_EAGER_QUERIES, _EAGER_SCORES // math.prod(keys.shape[:-1]))
    # Zero times a hidden NaN is NaN, so only finite values may be left out.
    may_skip = ends is not None and all(np.isfinite(own).all() for own in arrays[: first + 3])
    for start in range(0, arrays[first].shape[-2], rows):
        parts = [own[..., start : start + rows, :] if own.shape[-2] > 1 else own for own in arrays]
        seen = max(1, min(count, parts[first + 3 + (mask is not None)].max())) if may_skip else count
        parts[first + 1 : first + 3] = [own[..., :seen, :] for own in arrays[first + 1 : first + 3]]
        if mask is not None:
            parts[first + 3] = parts[first + 3][..., :seen]
        with pristine():
            found = [node.value for node in function(*map(constant, parts))]
        yield found, seen


def _evaluate(*arrays: np.ndarray) -> list[np.ndarray]:
    return [np.concatenate(parts, -2) for parts in zip(*[own for own, _ in _in_chunks(_compose, arrays, 0)])]


def _evaluate_vjp(*arrays: np.ndarray) -> list[np.ndarray]:
    rows, totals = [], [np.zeros(own.shape, float64) for own in arrays[5:7]]
    for (of_queries, *others), seen in _in_chunks(_compose_vjp, arrays, 4):
        rows.append(of_queries)
        for total, part in zip(totals, others):
            total[..., :seen, :] += part
    return [np.concatenate(rows, -2), *[total.astype(arrays[0].dtype) for total in totals]]


def _composed_vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> list[Any]:
    assert node.primitive.decompose is not None
    pull = vjp_body(_body_of(node.primitive.decompose, node.inputs), present(cotangents), needed)
    return spread(pull(*node.inputs, *drop_absent(cotangents)), needed)


def _composed_jvp(node: Node, tangents: list[Any]) -> list[Any]:
    assert node.primitive.decompose is not None
    push = jvp_body(_body_of(node.primitive.decompose, node.inputs), present(tangents), [True] * 3)
    return push(*node.inputs, *drop_absent(tangents))


def _vjp(node: Node, cotangents: list[Any], needed: list[bool]) -> list[Any]:
    if cotangents[0] is None or any(needed[3:]):  # A mask's own derivative may be as large as the scores.
        return _composed_vjp(node, cotangents, needed)
    found = apply_many(ATTENTION_VJP, [cotangents[0], *map(stop_gradient, results(node)), *node.inputs])
    return found + [None] * (len(needed) - 3)


def _define(name: str, infer: Any, evaluate: Any, compose: Any, vjp: Any, whole: int) -> Primitive:
    """The first `whole` operands have all the leading axes."""

    def batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any) -> Any:
        operands = [
            with_batch(node, flag, size) if place < whole or flag else reshape(node, (1, *node.shape))
            for place, (node, flag) in enumerate(zip(inputs, batched))
        ]
        return apply_many(primitive, operands), [True] * 3

    primitive = Primitive(name, infer, evaluate, vjp=vjp, jvp=_composed_jvp, batch=batch, decompose=compose, many=True)
    return primitive


ATTENTION = _define("attention", _infer, _evaluate, _compose, _vjp, 3)
ATTENTION_VJP = _define("attention_vjp", _infer_vjp, _evaluate_vjp, _compose_vjp, _composed_vjp, 7)
"""(cotangent, the three results, the operands) -> the cotangents of the queries, keys and values."""
