"""Vectorising a body over a new leading axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradkiln.core.basics import broadcast_to
from gradkiln.core.body import Body, reapply, rewrite, trace_body
from gradkiln.core.node import Node, Params, Type, apply, apply_many
from gradkiln.core.primitive import PRIMITIVES, Primitive


def batch(body: Body, inputs: Sequence[Node], batched: Sequence[bool], size: Any) -> tuple[list[Node], list[bool]]:
    """Apply `body` to inputs of which the flagged ones have an extra axis 0. Also says which outputs have it."""
    # Flags belong to the body's own nodes: one outside node may be passed both whole and as a batch.
    flagged = {node for node, flag in zip(body.inputs, batched, strict=True) if flag}
    result_flags: dict[Node, Sequence[bool]] = {}

    def is_batched(node: Node) -> bool:
        if node.inputs and node.inputs[0] in result_flags:
            return result_flags[node.inputs[0]][node.params["index"]]
        return node in flagged

    def rule(node: Node, operands: tuple[Node, ...]) -> Any:
        flags = [is_batched(operand) for operand in node.inputs]
        if not any(flags):
            return reapply(node, operands)
        primitive = node.primitive
        if primitive.batch is None:
            replaced = loop_over_batch(primitive, operands, flags, size, node.params)
        else:
            replaced = primitive.batch(operands, flags, size, **node.params)
        if primitive.many:
            replaced, result_flags[node] = replaced
            return list(replaced)
        flagged.add(node)
        return replaced

    return rewrite(body, inputs, rule), [is_batched(output) for output in body.outputs]


def with_batch(node: Node, batched: bool, size: Any) -> Node:
    return node if batched else broadcast_to(node, (size, *node.shape))


def example_type(node: Node, batched: bool) -> Type:
    return (node.shape[1:] if batched else node.shape), node.dtype


def batch_body(
    body: Body, batched: Sequence[bool], size: Any, forced: Sequence[bool] | None = None
) -> tuple[Body, list[bool]]:
    """`batch` as a new body, whose `forced` outputs have the extra axis whether they need it or not."""
    flags: list[bool] = []

    def function(*inputs: Node) -> list[Node]:
        outputs, natural = batch(body, inputs, batched, size)
        flags.extend(own or force for own, force in zip(natural, forced or natural))
        return [with_batch(node, own, size) if flag else node for node, own, flag in zip(outputs, natural, flags)]

    types = [((size, *shape) if flag else shape, dtype) for (shape, dtype), flag in zip(body.input_types, batched)]
    return trace_body(types, function), flags


def loop_over_batch(
    primitive: Primitive, inputs: Sequence[Node], batched: Sequence[bool], size: Any, params: Params
) -> Any:
    """The batching rule that always works: one example after another."""
    order = sorted(range(len(inputs)), key=batched.__getitem__)

    def step(*arranged: Node) -> list[Node]:
        operands = tuple(arranged[order.index(position)] for position in range(len(inputs)))
        return apply_many(primitive, operands, params) if primitive.many else [apply(primitive, operands, params)]

    body = trace_body([example_type(inputs[position], batched[position]) for position in order], step)
    loop = {"bodies": (body,), "length": size, "reverse": False, "constants": batched.count(False), "carries": 0}
    outputs = apply_many(PRIMITIVES["scan"], [inputs[position] for position in order], loop)
    return (outputs, [True] * len(outputs)) if primitive.many else outputs[0]
