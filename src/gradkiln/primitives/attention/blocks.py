"""Attention as native code takes it: in blocks of queries, one query to a lane of a vector.

A head's blocks are dealt out to some parts, which threads can take. Shapes alone decide how many.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradkiln.core.basics import broadcast_to, cast, full, reshape, zeros
from gradkiln.core.dtypes import int32, int64, uint64
from gradkiln.core.node import Node, Type, apply_many, scalar
from gradkiln.core.primitive import Primitive, Routine
from gradkiln.primitives.arrays.movement import concatenate, iota, pad, slice_axis, transpose
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.attention.whole import Operands
from gradkiln.primitives.elementwise.arithmetic import maximum, minimum
from gradkiln.primitives.elementwise.logic import equal

LANES = 32  # As in attention_scores.h.
_WIDEST_VECTOR = 16
_WANTED_ITEMS, _FEWEST_BLOCKS = 16, 8  # In all, and in one part.
_TERMS_IN_A_CYCLE = 8


def _extended(x: Node, axis: int, size: int) -> Node:
    widths = [(0, size - own if place == axis % x.ndim else 0) for place, own in enumerate(x.shape)]
    return x if x.shape[axis] == size else pad(x, widths, scalar(0, x.dtype))


def _whole_vectors(width: int) -> int:
    return -(-width // _WIDEST_VECTOR) * _WIDEST_VECTOR


class _Layout:
    def __init__(self, queries: Node) -> None:
        *self.leading, self.length, _ = queries.shape
        self.heads, blocks = math.prod(self.leading), -(-self.length // LANES)
        self.parts = max(1, min(-(-_WANTED_ITEMS // self.heads), blocks // _FEWEST_BLOCKS))
        self.blocks = -(-blocks // self.parts)

    def dealt(self, x: Node, *, in_lanes: bool = True) -> Node:
        """(..., queries, width) as (heads, parts, blocks, width, lanes), or with the last two axes swapped."""
        x = _extended(x, -2, self.blocks * self.parts * LANES)
        x = reshape(x, (math.prod(x.shape[:-2]), self.blocks, self.parts, LANES, x.shape[-1]))
        return transpose(x, (0, 2, 1, 4, 3) if in_lanes else (0, 2, 1, 3, 4))

    def collected(self, x: Node) -> Node:
        rows = reshape(transpose(x, (0, 2, 1, 4, 3)), (*self.leading, self.blocks * self.parts * LANES, x.shape[3]))
        return slice_axis(rows, len(self.leading), 0, self.length)

    def for_each_query(self, x: Node) -> Node:
        return self.dealt(broadcast_to(x, (*self.leading, self.length, x.shape[-1])))

    def operands(self, operands: Operands, finite: Sequence[Node]) -> tuple[list[Node], dict[str, bool]]:
        """Hidden blocks are skipped only if all of `finite` is, since zero times NaN is NaN."""
        queries, keys, values, mask, ends, noise = operands
        count, ones = keys.shape[-2], (1,) * queries.ndim
        flags = {"has_mask": mask is not None, "has_noise": noise is not None}
        flags["mask_has_lanes"] = mask is not None and mask.shape[-2] > 1
        mask = zeros(ones, queries.dtype) if mask is None else mask
        masks = reshape(iota(math.prod(mask.shape[:-2])), mask.shape[:-2])
        masks = reshape(broadcast_to(masks, tuple(self.leading)), (self.heads, 1, 1))
        if flags["mask_has_lanes"]:
            mask, masks = self.dealt(mask), masks * self.parts + reshape(iota(self.parts), (self.parts, 1))
        nothing = [reduce_sum(own * 0, range(own.ndim)) for own in finite]
        may_skip = cast(equal(sum(nothing[1:], nothing[0]), 0), int64)
        places = reshape(iota(self.heads), (self.heads, 1, 1)), masks, may_skip
        ends = full(ones, count, int32) if ends is None else minimum(maximum(ends, 0), count)
        return [
            self.dealt(queries),
            keys,
            values,
            mask,
            self.for_each_query(ends),
            zeros((1,), uint64) if noise is None else self.for_each_query(noise),
            concatenate([broadcast_to(own, (self.heads, self.parts, 1)) for own in places], 2),
        ], flags


def attention_in_blocks(*given: Node) -> list[Node]:
    operands, layout = Operands.of(*given), _Layout(given[0])
    return list(map(layout.collected, apply_many(_FORWARD, *layout.operands(operands, [operands.values]))))


def attention_vjp_in_blocks(cotangent: Node, result: Node, peak: Node, total: Node, *given: Node) -> list[Node]:
    operands, layout = Operands.of(*given), _Layout(given[0])
    inputs, flags = layout.operands(operands, [cotangent, *given[:3]])
    along = reshape(reduce_sum(cotangent * result, [result.ndim - 1]), peak.shape)
    inputs += [layout.dealt(cotangent), layout.dealt(concatenate([peak, 1 / total, along], peak.ndim - 1))]
    inputs += [
        layout.dealt(_extended(own, -1, _whole_vectors(own.shape[-1])), in_lanes=False) for own in (given[0], cotangent)
    ]
    of_queries, *others = apply_many(_BACKWARD, inputs, flags)
    totals = [reduce_sum(slice_axis(own, 3, 0, like.shape[-1]), [1]) for own, like in zip(others, given[1:])]
    return [layout.collected(of_queries), *[reshape(own, like.shape) for own, like in zip(totals, given[1:])]]


def _infer_forward(queries: Node, keys: Node, values: Node, *_: Node, **flags: bool) -> list[Type]:
    return [((*queries.shape[:3], width, LANES), queries.dtype) for width in (values.shape[-1], 1, 1)]


def _infer_backward(queries: Node, keys: Node, values: Node, *_: Node, **flags: bool) -> list[Type]:
    shapes = [(*queries.shape[:2], keys.shape[-2], _whole_vectors(own.shape[-1])) for own in (keys, values)]
    return [queries.type, *[(shape, queries.dtype) for shape in shapes]]


def _define(name: str, infer: Any, products: int) -> Primitive:
    def routine(*inputs: Node, has_mask: bool, has_noise: bool, mask_has_lanes: bool) -> Routine:
        (heads, parts, blocks, width, _), (count, value_width) = inputs[0].shape, inputs[2].shape[-2:]
        shapes = [own.shape for own in inputs] + [shape for shape, _ in infer(*inputs)]
        shared = (1, 2, 3) if has_noise else (1, 2, 3, 5)
        steps = [0 if place in shared else math.prod(shape[2:]) for place, shape in enumerate(shapes)]
        integers = blocks, count, width, value_width, LANES if mask_has_lanes else has_mask, has_noise
        cycles = products * blocks * LANES * count * (width + value_width) / 2 / _TERMS_IN_A_CYCLE
        return Routine(name, heads * parts, integers, tuple(steps), cycles)

    def evaluate(*_: Any, **flags: bool) -> Any:
        raise NotImplementedError(f"{name} exists only in compiled code")

    return Primitive(name, infer, evaluate, routine=routine, many=True)


_FORWARD, _BACKWARD = _define("attention_forward", _infer_forward, 2), _define("attention_backward", _infer_backward, 5)
