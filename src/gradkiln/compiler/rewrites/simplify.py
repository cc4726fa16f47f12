"""Graph rewrites that make the same values with less work."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.compiler.rewrites.spreading import as_convolution
from gradkiln.compiler.tuning import Tuning
from gradkiln.core.basics import broadcast_to, cast, reshape, where, zeros
from gradkiln.core.body import Body, map_bodies, reapply, trace_body, transform
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import is_bool, is_float
from gradkiln.core.node import Node, constant, has_effects, made_by, scalar
from gradkiln.core.primitive import Rule
from gradkiln.core.structure import identity_of, uniform_value
from gradkiln.primitives.arrays.indexing import GATHER
from gradkiln.primitives.arrays.movement import (
    ASSEMBLE,
    IOTA,
    RESHAPE,
    SIZE,
    SLICE,
    TRANSPOSE,
    Piece,
    are_disjoint,
    take_slice,
    transpose,
)
from gradkiln.primitives.arrays.windows import OVERLAP_ADD
from gradkiln.primitives.elementwise import arithmetic, logic
from gradkiln.primitives.elementwise.halves import WIDEN
from gradkiln.primitives.elementwise.transcendental import power, sqrt

_LARGEST_POWER = 13
"""Each factor may add half a unit in the last place to the error."""
_MOST_EXPONENTS, _MOST_COUNTING_STEPS, _MOST_PIECES = 1024, 8, 64  # Limits on searches.
_COUNTING = (logic.CAST, arithmetic.add, arithmetic.subtract, arithmetic.multiply, arithmetic.negative)


def decompose(body: Body, definition: Callable[[Node], Rule | None] = lambda node: node.primitive.decompose) -> Body:
    """Replace the primitives that are defined by others, here and in every inner body."""
    again = functools.partial(decompose, definition=definition)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        expand = None if node.primitive is SIZE and has_dims(node.params["size"]) else definition(node)
        if expand is None:
            if node.dtype is not None and 0 in node.shape and not node.primitive.fallible:
                return zeros(*node.type)
            return reapply(node, inputs, map_bodies(node.params, again))
        expanded = None if node.params or node.primitive.many else expand(*inputs)
        if expanded in inputs:
            return expanded

        def call(*operands: Node) -> list[Node]:
            return list(expand(*operands, **node.params)) if node.primitive.many else [expand(*operands, **node.params)]

        outputs = again(trace_body([operand.type for operand in inputs], call))(*inputs)
        return outputs if node.primitive.many else outputs[0]

    return transform(body, rule)


def simplify(body: Body, tuning: Tuning) -> Body:
    """Compute each value once, and apply the local rules below."""
    known: dict[Any, Any] = {}
    rules = _RULES | {OVERLAP_ADD: functools.partial(as_convolution, fewest_channels=tuning.narrowest_product)}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        primitive = node.primitive
        if primitive.many and (has_effects(node) or not ("bodies" in node.params or primitive.routine)):
            return reapply(node, inputs)
        key = (primitive, *map(identity_of, inputs), *node.params.items())
        try:
            found = known.get(key)
        except TypeError:  # Parameters that cannot be compared.
            return reapply(node, inputs)
        if found is None:
            local = rules.get(primitive)
            found = known[key] = (local and local(node, *inputs)) or reapply(node, inputs)
        return found

    return transform(body, rule)


def _is(node: Node, number: float) -> bool:
    return node.value is not None and uniform_value(node.value) == number


def _multiply(node: Node, x: Node, y: Node) -> Node | None:
    return broadcast_to(x, node.shape) if _is(y, 1) else broadcast_to(y, node.shape) if _is(x, 1) else None


def _divide(node: Node, x: Node, y: Node) -> Node | None:
    divisor = None if y.value is None else uniform_value(y.value)
    if divisor is None or math.frexp(divisor)[0] != 0.5 or not 2.0**-100 < divisor < 2.0**100:
        return None
    return broadcast_to(x if divisor == 1 else x * (1 / float(divisor)), node.shape)  # Exact, for a power of two.


def _known(node: Node) -> np.ndarray | None:
    """A constant's value, or that of a little arithmetic on a short `arange`."""
    if node.value is not None:
        return node.value
    pending = [node]
    for step in pending:
        is_plain = step.primitive is IOTA or step.primitive.rearranges or step.primitive in _COUNTING
        if not is_plain or len(pending) > _MOST_COUNTING_STEPS or math.prod(step.shape) > _MOST_EXPONENTS:
            return None
        pending += [operand for operand in step.inputs if operand.value is None]
    return Body([], [node]).evaluate([])[0]


def _whole_powers(node: Node, x: Node, exponents: np.ndarray) -> Node | None:
    """Powers such as those of a polynomial and its derivative, as products of the squares that their bits pick."""
    if exponents.size > _MOST_EXPONENTS or not np.isin(exponents, range(-1, _LARGEST_POWER + 1)).all():
        return None
    whole, result = np.maximum(exponents, 0).astype(int), scalar(1, x.dtype)
    if (exponents < 0).any():
        result = where(constant(exponents < 0), 1 / x, 1)
    for bit in range(int(whole.max(initial=0)).bit_length()):
        result, x = result * where(constant(whole >> bit & 1 == 1), x, 1), x * x
    return broadcast_to(result, node.shape)


def _power(node: Node, x: Node, y: Node) -> Node | None:
    """A small whole or half power as products, which vectorise. Derivatives were taken before, at pow's full range."""
    if not is_float(node.dtype) or (exponents := _known(y)) is None:
        return None
    if (exponent := uniform_value(exponents)) is None:
        return _whole_powers(node, x, exponents)
    if not 0 < abs(exponent) <= _LARGEST_POWER or 2 * exponent % 1:
        return None
    whole = int(abs(exponent))
    if is_half := whole != abs(exponent):
        x = where(logic.equal(x, -math.inf), math.inf, x + 0)  # pow takes -0 as 0, and -inf as inf.
    if exponent > 0:
        factors = [arithmetic.whole_power(x, whole)] if whole else []
        return broadcast_to(functools.reduce(operator.mul, factors + [sqrt(x)] if is_half else factors), node.shape)
    # In steps, since the whole divisor may overflow where the result is still a subnormal.
    root = 1 / arithmetic.whole_power(x, whole // 2) if whole > 1 else scalar(1, x.dtype)
    divisors = [x] * (whole % 2) + ([sqrt(x)] if is_half else [])
    return broadcast_to(functools.reduce(operator.truediv, divisors, root * root), node.shape)


def _where(node: Node, condition: Node, chosen: Node, otherwise: Node) -> Node | None:
    value = None if condition.value is None else uniform_value(condition.value)
    return None if value is None else broadcast_to(chosen if value else otherwise, node.shape)


def _cast(node: Node, x: Node) -> Node | None:
    """Every type holds a bool exactly, so one in between changes nothing."""
    return cast(x.inputs[0], node.dtype) if made_by(x, logic.CAST) and is_bool(x.inputs[0].dtype) else None


def _gather(node: Node, table: Node, *indices: Node) -> Node | None:
    """Only the rows that are looked up are widened."""
    is_widened = table.value is None and table.primitive in WIDEN.values()
    return reapply(table, (reapply(node, (table.inputs[0], *indices)),)) if is_widened else None


def _reshape(node: Node, x: Node) -> Node | None:
    return reshape(x.inputs[0], node.shape) if made_by(x, RESHAPE) else None


def _transpose(node: Node, x: Node) -> Node | None:
    return (
        transpose(x.inputs[0], [x.params["order"][axis] for axis in node.params["order"]])
        if made_by(x, TRANSPOSE)
        else None
    )


def _slice(node: Node, x: Node) -> Node | None:
    place = node.params["place"]
    if made_by(x, SLICE):
        joined = tuple(
            (first + start * stride, step * stride) for (first, stride), (start, step) in zip(x.params["place"], place)
        )
        return take_slice(x.inputs[0], joined, node.shape)
    if made_by(x, ASSEMBLE) and len(x.inputs) <= _MOST_PIECES:
        pieces = [Piece(*entry) for entry in zip(x.inputs[1:], x.params["places"])]
        for value, own in pieces:
            if value.shape == node.shape and all(
                a == b or (size == 1 and a[0] == b[0]) for a, b, size in zip(own, place, node.shape)
            ):
                return value
        if all(are_disjoint([piece, Piece(node, place)]) for piece in pieces):
            return take_slice(x.inputs[0], place, node.shape)
    return None


_RULES: dict[Any, Callable[..., Node | None]] = {
    arithmetic.multiply: _multiply,
    power: _power,
    arithmetic.divide: _divide,
    logic.WHERE: _where,
    logic.CAST: _cast,
    GATHER: _gather,
    RESHAPE: _reshape,
    TRANSPOSE: _transpose,
    SLICE: _slice,
}
