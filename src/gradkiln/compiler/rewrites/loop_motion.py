"""Taking work out of scans: what is unused, what is repeated, and products that can be done for all steps at once."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gradkiln.compiler.tuning import Tuning
from gradkiln.core.batching import batch
from gradkiln.core.body import Body, cut, reapply, rewrite, trace_body, transform
from gradkiln.core.node import RESULT, Node, has_effects
from gradkiln.core.structure import Table, identity_of, uniform_value, value_numbers
from gradkiln.core.traversal import dependents, ordered
from gradkiln.primitives.arrays.contraction import CONTRACT
from gradkiln.primitives.arrays.indexing import SCATTER, scatter
from gradkiln.primitives.control.body_rules import pick, spread
from gradkiln.primitives.control.loops import SCAN, Scan
from gradkiln.primitives.control.scan_sums import STACK_LIMIT
from gradkiln.primitives.elementwise.arithmetic import add

_MOST_ADDITIONS = 8


def merge_and_prune(body: Body) -> Body:
    """Run a scan once where its derivative repeats it, and keep only the carries and outputs that are used."""
    used: dict[Node, set[int]] = {node: set() for node in body.steps if node.primitive is SCAN}
    for node in body.steps:
        if node.primitive is RESULT and node.inputs[0] in used:
            used[node.inputs[0]].add(node.params["index"])
    table: Table = {}
    numbers: dict[Body, dict[Node, int]] = {}
    families: dict[Any, list[Node]] = {}
    family_of: dict[Node, list[Node]] = {}
    for node in used:
        loop = Scan.of(**node.params)
        own = numbers[loop.body] = value_numbers(loop.body.inputs, loop.body.nodes, table)
        carries = tuple(own[output] for output in loop.body.outputs[: loop.carries])
        key = (*map(identity_of, node.inputs), loop.constants, carries, loop.length, loop.reverse)
        if key not in families or has_effects(node):
            families[key] = []
        families[key].append(node)
        family_of[node] = families[key]
    results: dict[Node, list[Any]] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node.primitive is not SCAN:
            return reapply(node, inputs)
        if node not in results:
            results.update(_run_family(family_of[node], numbers, used, inputs))
        return results[node]

    return transform(body, rule)


def _outputs_on_one_graph(bodies: list[Body], numbers: dict[Body, dict[Node, int]]) -> list[Sequence[Node]]:
    """The outputs of each body, computed from the first one's inputs, and from its nodes where they are the same."""
    first, *others = bodies
    made = {numbers[first][node]: node for node in first.steps}

    def rule(own: dict[Node, int], node: Node, inputs: tuple[Node, ...]) -> Node:
        return made.get(own[node]) or made.setdefault(own[node], reapply(node, inputs))

    return [first.outputs, *[rewrite(body, first.inputs, partial(rule, numbers[body])) for body in others]]


def _run_family(
    family: list[Node], numbers: dict[Body, dict[Node, int]], used: dict[Node, set[int]], operands: Sequence[Node]
) -> dict[Node, list[Any]]:
    loop = Scan.of(**family[0].params)
    body = loop.body
    outputs = dict(zip(family, _outputs_on_one_graph([node.params["bodies"][0] for node in family], numbers)))
    stacked = list(
        {outputs[node][index]: None for node in family for index in sorted(used[node]) if index >= loop.carries}
    )
    constants, carries, slices = loop.split(body.inputs)
    kept = [any(index in used[node] for node in family) for index in range(loop.carries)]
    while True:  # Each round keeps another carry, or is the last.
        needed = set(ordered([*pick(body.outputs, kept), *stacked, *body.effects]))
        grown = [flag or carry in needed for flag, carry in zip(kept, carries)]
        if grown == kept:
            break
        kept = grown
    flags = [node in needed for node in constants] + kept + [node in needed for node in slices]
    pruned = Body(pick(body.inputs, flags), pick(body.outputs, kept) + stacked, body.effects)
    results = replace(loop, body=pruned, constants=sum(flags[: loop.constants]), carries=sum(kept))(
        *pick(operands, flags)
    )
    stacks = dict(zip(stacked, results[sum(kept) :]))
    return {
        node: spread(results, kept) + [stacks.get(output) for output in outputs[node][loop.carries :]]
        for node in family
    }


def inline_constants(body: Body) -> Body:
    """Put a scan's known matrices into its body, where products can see that they are known."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        constants = inputs[: node.params["constants"]] if node.primitive is SCAN else ()
        known = [operand.value is not None and operand.ndim > 1 for operand in constants]
        if not any(known):
            return reapply(node, inputs)
        loop = Scan.of(**node.params)
        kept = [not flag for flag in known] + [True] * (len(inputs) - len(known))

        def step(*others: Node) -> list[Node]:
            return loop.body(*[given or operand for given, operand in zip(spread(others, kept), inputs)])

        inlined = trace_body(pick(loop.body.input_types, kept), step)
        return replace(loop, body=inlined, constants=loop.constants - sum(known))(*pick(inputs, kept))

    return transform(body, rule) if any(node.primitive is SCAN for node in body.steps) else body


def move_products(body: Body, tuning: Tuning) -> Body:
    """One large product before or after a loop is far quicker than a small one in every step."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node.primitive is not SCAN or node.params["length"] < 2:
            return reapply(node, inputs)
        loop, operands = _hoist(_scattering_in_place(Scan.of(**node.params), tuning), list(inputs))
        return loop.sinking_products(operands)

    return transform(body, rule)


def _scattering_in_place(loop: Scan, tuning: Tuning) -> Scan:
    """Each step adds a lookup's derivative to the rows of the total that it read, and touches no others."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        found = node.primitive is add and (_scattered_onto(tuning, *inputs) or _scattered_onto(tuning, *inputs[::-1]))
        return found or reapply(node, inputs)

    has_scatters = any(node.primitive is SCATTER for node in loop.body.steps)
    return replace(loop, body=transform(loop.body, rule)) if has_scatters else loop


def _scattered_onto(tuning: Tuning, total: Node, x: Node) -> Node | None:
    """`total + x`, if `x` is a few additions to zeros."""
    additions: list[list[Node]] = []
    while x.value is None and x.primitive is SCATTER and x.params["accumulate"] and len(additions) < _MOST_ADDITIONS:
        x, *addition = x.inputs
        additions.append(addition)
    touched = sum(math.prod(updates.shape) for updates, *_ in additions)
    is_zero = bool(additions) and x.value is not None and uniform_value(x.value) == 0
    if not is_zero or total.shape != x.shape or tuning.patch_share * touched > math.prod(x.shape):
        return None
    for updates, *indices in reversed(additions):
        total = scatter(total, indices, updates, accumulate=True)
    return total


def _hoist(loop: Scan, operands: list[Node]) -> tuple[Scan, list[Node]]:
    """Products of a slice and a constant become slices of a product."""
    body = loop.body
    constants, carries, slices = loop.split(body.inputs)
    stuck = dependents(
        body.steps, carries + [node for node in body.steps if node.primitive.many or node.primitive.fallible]
    )
    varying = dependents(body.steps, slices)
    products = [
        node
        for node in body.steps
        if node.primitive is CONTRACT
        and node not in stuck
        and sum(operand in varying for operand in node.inputs) == 1
        and all(loop.length * math.prod(part.shape) <= STACK_LIMIT for part in ordered([node]) if part in varying)
    ]
    if not products:
        return loop, operands
    constant_values, _, sequences = loop.split(operands)
    flags = [False] * len(constants) + [True] * len(slices)
    stacks, _ = batch(Body(constants + slices, products), constant_values + sequences, flags, loop.length)
    return replace(loop, body=cut([*body.inputs, *products], body.outputs, body.effects)), operands + stacks
