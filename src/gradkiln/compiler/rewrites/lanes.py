"""Running the examples of a `vmap` through a loop or a branch together, one in each lane of a vector.

`vmap` gives a scan over the examples, so that none can fail or reach a derivative on a path that it does not take.
Derivatives have been taken by now. So where nothing can fail, all lanes take every path, and each keeps its own part.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from gradkiln.compiler.tuning import Tuning
from gradkiln.core.basics import cast, reshape, where
from gradkiln.core.batching import batch, with_batch
from gradkiln.core.body import Body, map_bodies, reapply, trace_body, transform
from gradkiln.core.dtypes import int32
from gradkiln.core.node import RESULT, Node, bodies_of
from gradkiln.core.traversal import dependents
from gradkiln.primitives.arrays.movement import concatenate, slice_axis
from gradkiln.primitives.arrays.reductions import reduce_max
from gradkiln.primitives.control.branches import SWITCH
from gradkiln.primitives.control.loops import SCAN, WHILE, Scan, while_loop


def _is_harmless(body: Body, tuning: Tuning, *, may_loop: bool) -> bool:
    """Whether a lane may run it for nothing, and is small enough to gain. An inner loop might then never end."""
    varying = dependents(body.steps, body.inputs)
    for node in body.steps:
        primitive, inner = node.primitive, bodies_of(node)
        if primitive.fallible or primitive.effectful or (primitive is WHILE and not may_loop):
            return False
        if node.dtype is not None and node in varying and math.prod(node.shape) > tuning.lane_elements:
            return False
        if primitive.many and not inner:
            return False
        if not all(_is_harmless(own, tuning, may_loop=may_loop and primitive is SCAN) for own in inner):
            return False
    return True


def _chosen(condition: Node, chosen: Node, otherwise: Node) -> Node:
    return where(reshape(condition, condition.shape + (1,) * (chosen.ndim - 1)), chosen, otherwise)


def _in_lanes(body: Body, inputs: Sequence[Node], batched: Sequence[bool], size: int) -> list[Node]:
    """A body on all lanes. Each of its results has them."""
    if sum(node.primitive is not RESULT for node in body.steps) == 1 and bodies_of(node := body.steps[0]):
        given = dict(zip(body.inputs, zip(inputs, batched)))
        operands, flags = map(list, zip(*[given.get(own, (own, False)) for own in node.inputs]))
        if node.primitive in (SWITCH, WHILE) and all(own.primitive is RESULT for own in body.outputs):
            results = (_switch if node.primitive is SWITCH else _while)(node, operands, flags, size)
            return [results[own.params["index"]] for own in body.outputs]

    def batched_outputs(*nodes: Node) -> list[Node]:
        return [with_batch(*pair, size) for pair in zip(*batch(body, nodes, batched, size))]

    return _inner_scans_in_lanes(trace_body([own.type for own in inputs], batched_outputs), size)(*inputs)


def _inner_scans_in_lanes(body: Body, size: int) -> Body:
    """Batching has left a scan over the lanes for each loop or branch that they do not all take alike."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node.primitive is SCAN and not (loop := Scan.of(**node.params)).carries and loop.length == size:
            steps = [own for own in loop.body.steps if own.primitive is not RESULT]
            if [own.primitive for own in steps] in ([SWITCH], [WHILE]):
                return _in_lanes(loop.body, inputs, [at >= loop.constants for at in range(len(inputs))], size)
        return reapply(node, inputs, map_bodies(node.params, functools.partial(_inner_scans_in_lanes, size=size)))

    return transform(body, rule)


def _switch(node: Node, operands: list[Node], batched: list[bool], size: int) -> list[Node]:
    index = with_batch(operands[0], batched[0], size)
    results, *others = [_in_lanes(body, operands[1:], batched[1:], size) for body in bodies_of(node)]
    for number, other in enumerate(others):
        results = [_chosen(index > number, *pair) for pair in zip(other, results)]
    return results


def _while(node: Node, operands: list[Node], batched: list[bool], size: int) -> list[Node]:
    count, (body,) = node.params["constants"], bodies_of(node)
    carries = [with_batch(*pair, size) for pair in zip(operands[count:], batched[count:])]

    def with_any(nodes: list[Node]) -> list[Node]:
        return [reduce_max(cast(nodes[0], int32), [0]) > 0, *nodes]

    def step(*inputs: Node) -> list[Node]:
        before = inputs[count + 1 :]
        after = _in_lanes(body, [*inputs[:count], *before], batched[:count] + [True] * len(before), size)
        return with_any([_chosen(before[0], *pair) for pair in zip(after, before)])

    start = with_any(carries)
    return while_loop(trace_body([own.type for own in (*operands[:count], *start)], step), operands[:count], start)[1:]


def _in_groups(loop: Scan, operands: Sequence[Node], width: int) -> list[Node]:
    """A slow example then holds back only its own group, and threads can share the groups."""
    constants, _, sequences = loop.split(operands)
    count, flags = -(-loop.length // width), [at >= loop.constants for at in range(len(operands))]
    width = -(-loop.length // count) if count == 1 else width
    # The last group is filled with copies of examples, which end as those do.
    filled = [concatenate([own, slice_axis(own, 0, 0, count * width - loop.length)], 0) for own in sequences]
    groups = [reshape(own, (count, width, *own.shape[1:])) for own in filled]
    types = [own.type for own in constants] + [(own.shape[1:], own.dtype) for own in groups]
    body = trace_body(types, lambda *inputs: _in_lanes(loop.body, inputs, flags, width))
    results = Scan(body, count, False, loop.constants, 0)(*constants, *groups)
    return [slice_axis(reshape(own, (count * width, *own.shape[2:])), 0, 0, loop.length) for own in results]


def run_in_lanes(body: Body, tuning: Tuning) -> Body:
    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node.primitive is SCAN and not (loop := Scan.of(**node.params)).carries and len(inputs) > loop.constants:
            has_choices = any(own.primitive in (SWITCH, WHILE) for own in loop.body.steps)
            if has_choices and loop.length >= tuning.fewest_lanes and _is_harmless(loop.body, tuning, may_loop=True):
                return _in_groups(loop, inputs, tuning.lane_group)
        return reapply(node, inputs, map_bodies(node.params, functools.partial(run_in_lanes, tuning=tuning)))

    return transform(body, rule) if any("bodies" in node.params for node in body.steps) else body
