"""Defining a special function by a formula.

The function is one elementwise primitive whose parameter `orders` counts its derivatives by each operand. So a tape
holds one node for it, and a mask from `where` passes through. To compute it, the formula is differentiated in forward
mode, in which a piece that is not selected may overflow without harm.

That is often more accurate than the textbook's derivative: 2x erfcx(x) - 2/√π loses every digit in the tail.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.core import derivatives
from gradkiln.core.basics import broadcast_to, cast, full, or_zeros, reshape, where
from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import pristine, setting
from gradkiln.core.dtypes import float32, float64
from gradkiln.core.node import Node, Type, apply, constant, fresh, scalar
from gradkiln.core.primitive import Primitive, Rule
from gradkiln.core.shapes import broadcast_shapes
from gradkiln.primitives.arrays.movement import concatenate
from gradkiln.primitives.control.loops import Scan
from gradkiln.primitives.definition import align_batches

Formula = Callable[..., Node]
"""Takes float64 nodes of one shape, which have no values."""

OPERAND_COUNTS: dict[str, int] = {}
_BLOCK = 4096
"""Eager code takes this many elements at a time through a formula, whose steps then stay in the cache."""


def derivative(formula: Formula, position: int = 0) -> Formula:
    def differentiated(*operands: Node) -> Node:
        point = fresh(operands[position], 0)
        value = formula(*operands[:position], point, *operands[position + 1 :])
        return or_zeros(derivatives.jvp([point], [full(point.shape, 1, float64)], [value])[0], *value.type)

    return differentiated


def repeated(step: Formula, counts: range, start: Node, *operands: Node) -> Node:
    """`total = step(count, total, *operands)` for each count. Written out, it would take the C compiler seconds."""

    def body(*inputs: Node) -> list[Node]:
        *fixed, total, count = inputs
        return [step(count, total, *fixed)]

    traced = trace_body([*[node.type for node in (*operands, start)], ((), float64)], body)
    return Scan(traced, len(counts), False, len(operands), 1)(*operands, start, constant(np.array(counts, float64)))[0]


def stacked(*values: Node) -> Node:
    """Along a new first axis, so that one copy of a long formula serves them all."""
    return concatenate([reshape(value, (1, *value.shape)) for value in values], 0)


def along_first(numbers: Sequence[float], rank: int) -> Node:
    """Numbers that broadcast against operands of this rank, along a new first axis."""
    return constant(np.array(numbers, float64).reshape(-1, *[1] * rank))


def nan_unless(valid: Node, x: Node) -> Node:
    """Unlike with `where`, the derivatives are NaN too."""
    return x * where(valid, scalar(1, x.dtype), np.nan)


def at_most(x: Node, limit: float) -> Node:
    """Unlike `minimum`, this does not halve the derivative at the limit."""
    return where(x > limit, limit, x)


def _evaluate_in_blocks(traced: Callable[[int], Body], arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Each block is filled up to a power of two, so that few lengths are ever traced."""
    arrays = np.broadcast_arrays(*arrays)
    flat, result = [array.reshape(-1) for array in arrays], np.empty(arrays[0].size, arrays[0].dtype)
    for start in range(0, result.size, _BLOCK):
        count = min(_BLOCK, result.size - start)
        length = 1 << (count - 1).bit_length()
        blocks = [np.resize(array[start : start + count], length).astype(float64, copy=False) for array in flat]
        result[start : start + count] = traced(length).evaluate(blocks)[0][:count]
    return result.reshape(arrays[0].shape)


def define_special(name: str, formula: Formula, *slopes: Formula | None) -> Callable[..., Node]:
    """`slopes` has an entry for each operand: a formula for that partial derivative, or None to use the value's."""

    def infer(*inputs: Node, orders: tuple[int, ...]) -> Type:
        if {node.dtype for node in inputs} not in ({float32}, {float64}):
            raise TypeError(
                f"{name}: got {', '.join(str(node.dtype) for node in inputs)}; pass real floats of one type"
            )
        return broadcast_shapes(name, *[node.shape for node in inputs]), inputs[0].dtype

    def compose(*inputs: Node, orders: tuple[int, ...]) -> Node:
        shape, dtype = infer(*inputs, orders=orders)
        positions, chosen = [position for position, order in enumerate(orders) for _ in range(order)], formula
        for position in positions:
            if (slope := slopes[position]) is not None:
                positions.remove(position)
                chosen = slope
                break
        for position in positions:
            chosen = derivative(chosen, position)
        with setting(observer=None):
            return cast(chosen(*[broadcast_to(cast(node, float64), shape) for node in inputs]), dtype)

    @functools.lru_cache(maxsize=64)
    def traced(orders: tuple[int, ...], length: int) -> Body:
        with pristine():
            return trace_body([((length,), float64)] * len(slopes), lambda *inputs: [compose(*inputs, orders=orders)])

    def evaluate(*arrays: np.ndarray, orders: tuple[int, ...]) -> np.ndarray:
        if arrays[0].dtype not in (float32, float64):
            raise TypeError(name)  # The shape rule explains it.
        return _evaluate_in_blocks(functools.partial(traced, orders), arrays)

    def partial(position: int) -> Rule:
        def rule(tangent: Node, result: Node, *inputs: Node) -> Node:
            orders = tuple(order + (index == position) for index, order in enumerate(result.params["orders"]))
            return tangent * apply(primitive, inputs, {"orders": orders})

        return rule

    def batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, **params: Any) -> Node:
        return apply(primitive, align_batches(inputs, batched), params)

    partials = tuple(map(partial, range(len(slopes))))
    primitive = Primitive(name, infer, evaluate, partials=partials, batch=batch, decompose=compose)
    OPERAND_COUNTS[name] = len(slopes)
    return lambda *inputs: apply(primitive, inputs, {"orders": (0,) * len(slopes)})
