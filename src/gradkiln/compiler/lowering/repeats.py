"""Computing cheap functions of a large array again for each user, in the place of storing them.

An array that is summed and then used again, as a normalisation's input is, has to lie in memory anyway. What follows
from it and from a few numbers per channel costs less to compute than to fetch.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from gradkiln.compiler.tuning import Tuning
from gradkiln.core.body import Body
from gradkiln.core.node import Node
from gradkiln.core.traversal import dependents, ordered
from gradkiln.primitives.arrays.movement import ASSEMBLE, RESHAPE, SLICE, TRANSPOSE
from gradkiln.primitives.arrays.reductions import SUM
from gradkiln.primitives.arrays.windows import WINDOWS

_VIEWS = (RESHAPE, SLICE, TRANSPOSE, WINDOWS)
_SMALL_SHARE = 16
"""An operand with this many times fewer elements is as good as a constant."""
_NEARBY_STEPS = 48
"""Products this close to one another share an operand that is computed again."""


def _size(node: Node) -> int:
    if node.dtype is None or node.value is not None:
        return 0
    return math.prod((node.inputs[0] if node.primitive.name == "broadcast_to" else node).shape)


def _large_operands(node: Node) -> set[Node]:
    largest = max(map(_size, node.inputs), default=0)
    return {own for own in node.inputs if _size(own) * _SMALL_SHARE > largest}


def _repeatable(body: Body, steps: Sequence[Node], late: Collection[Node], tuning: Tuning) -> set[Node]:
    summed = set()
    for node in reversed(steps):
        if node.primitive is SUM or (node in summed and node.primitive in _VIEWS):
            summed.add(node.inputs[0])
    origins = {
        node: node
        for node in summed.intersection(steps)
        if node.primitive not in _VIEWS and _size(node) * node.dtype.itemsize >= tuning.repeated_bytes
    }
    outputs, costs = set(body.outputs), dict.fromkeys(origins, 0)
    for node in steps if origins else ():
        primitive, large = node.primitive, _large_operands(node)
        is_padding = primitive is ASSEMBLE and len(node.inputs) == 2 and node.inputs[0].value is not None
        found = {origins.get(own) for own in large}
        origin = found.pop() if len(found) == 1 else None
        if origin is not None and node not in outputs and (primitive in _VIEWS or primitive.code or is_padding):
            cost = max(map(costs.__getitem__, large)) + (primitive.cost if primitive.code else 0)
            if cost <= tuning.repeated_cost:
                origins[node], costs[node] = origin, cost
    # State that is written in place must not be read again afterwards.
    barred = {origins[own] for node in late for own in (node, *node.inputs) if own in origins}
    return {node for node, origin in origins.items() if origin is not node and origin not in barred}


def with_repeats(body: Body, steps: Sequence[Node], patches: set[Node], tuning: Tuning) -> tuple[list[Node], set[Node]]:
    """The steps, with those that are repeated standing before each of their users; and those."""
    repeated = _repeatable(body, steps, dependents(steps, patches), tuning)
    if not repeated:
        return list(steps), repeated
    found: list[Node] = []
    stored: dict[Node, int] = {}  # Where it was last computed for a product.
    for position, node in enumerate(steps):
        if node not in repeated:
            is_fused = node.primitive.code is not None or node.primitive is SUM
            wanted = [own for own in node.inputs if position - stored.get(own, -math.inf) > _NEARBY_STEPS]
            again = [own for own in ordered(wanted, repeated.__contains__) if own in repeated]
            stored |= {} if is_fused else dict.fromkeys(repeated.intersection(wanted), position)
            found += [*again, node]
    return found, repeated
