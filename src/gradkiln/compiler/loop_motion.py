"""Taking work out of scans: what is unused, what is repeated, and products that can be done for all steps at once."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gradkiln.compiler.simplify import transform
from gradkiln.core.batching import batch
from gradkiln.core.body import Body, cut, reapply, trace_body
from gradkiln.core.node import RESULT, Node, has_effects
from gradkiln.core.traversal import dependents, ordered
from gradkiln.primitives.arithmetic import add
from gradkiln.primitives.body_rules import pick, spread
from gradkiln.primitives.contraction import CONTRACT, contract
from gradkiln.primitives.definition import shifted
from gradkiln.primitives.loops import SCAN, Scan
from gradkiln.primitives.reductions import SUM, reduce_sum

_STACK_LIMIT = 1 << 25
"""The most elements that moving one product out of a loop may add to memory."""


def merge_and_prune(body: Body) -> Body:
    """Run a scan once where its derivative repeats it, and keep only the carries and outputs that are used."""
    used: dict[Node, set[int]] = {node: set() for node in body.steps if node.primitive is SCAN}
    for node in body.steps:
        if node.primitive is RESULT and node.inputs[0] in used:
            used[node.inputs[0]].add(node.params["index"])
    families: dict[Any, list[Node]] = {}
    family_of: dict[Node, list[Node]] = {}
    for node in used:
        loop = Scan.of(**node.params)
        key = (node.inputs, loop.body.inputs, loop.body.outputs[: loop.carries], loop.length, loop.reverse)
        if key not in families or has_effects(node):
            families[key] = []
        families[key].append(node)
        family_of[node] = families[key]
    results: dict[Node, list[Any]] = {}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node.primitive is not SCAN:
            return reapply(node, inputs)
        if node not in results:
            results.update(_run_family(family_of[node], used, inputs))
        return results[node]

    return transform(body, rule)


def _run_family(family: list[Node], used: dict[Node, set[int]], operands: Sequence[Node]) -> dict[Node, list[Any]]:
    loop = Scan.of(**family[0].params)
    body = loop.body
    outputs = {node: node.params["bodies"][0].outputs for node in family}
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


def move_products(body: Body) -> Body:
    """One large product before or after a loop is far quicker than a small one in every step."""

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node.primitive is not SCAN or node.params["length"] < 2:
            return reapply(node, inputs)
        return _sink(*_hoist(Scan.of(**node.params), list(inputs)))

    return transform(body, rule)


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
        and all(loop.length * math.prod(part.shape) <= _STACK_LIMIT for part in ordered([node]) if part in varying)
    ]
    if not products:
        return loop, operands
    constant_values, _, sequences = loop.split(operands)
    flags = [False] * len(constants) + [True] * len(slices)
    stacks, _ = batch(Body(constants + slices, products), constant_values + sequences, flags, loop.length)
    return replace(loop, body=cut([*body.inputs, *products], body.outputs, body.effects)), operands + stacks


def _sink(loop: Scan, operands: list[Node]) -> list[Node]:
    """Run the loop, with products that are only added up over the steps done afterwards, on stacked operands."""
    body = loop.body
    _, carries, slices = loop.split(body.inputs)
    uses = Counter([operand for node in body.steps for operand in node.inputs] + list(body.outputs))
    varying = dependents(body.steps, carries + slices)
    outputs = list(body.outputs)

    def is_sunk_product(term: Node) -> bool:
        if term.primitive is not CONTRACT or uses[term] != 1 or not varying.issuperset([term, *term.inputs]):
            return False
        size = sum(math.prod(operand.shape) for operand in term.inputs)
        return size <= 4 * math.prod(term.shape) and size * loop.length <= _STACK_LIMIT

    totals: dict[int, list[Node]] = {}
    for position, carry in enumerate(carries):
        terms, pending = [], [outputs[position]]
        while pending:
            term = pending.pop()
            if (
                term.value is None
                and term.primitive is add
                and uses[term] == 1
                and all(part.shape == term.shape for part in term.inputs)
            ):
                pending += reversed(term.inputs)
            else:
                terms.append(term)
        if carry in terms and uses[carry] == 1:
            totals[position] = terms
    has_products = any(is_sunk_product(term) for terms in totals.values() for term in terms)

    def is_sunk_sum(term: Node) -> bool:
        """A bias's gradient goes along with the weights', which leaves the loop's rows independent."""
        if not has_products or term.primitive is not SUM or term not in varying:
            return False
        return math.prod(term.inputs[0].shape) * loop.length <= _STACK_LIMIT

    sunk: dict[int, list[Node]] = {}
    for position, terms in totals.items():
        if moved := [term for term in terms if is_sunk_product(term) or is_sunk_sum(term)]:
            first, *others = (term for term in terms if term not in moved)
            sunk[position], outputs[position] = moved, sum(others, first)
    stacked = dict.fromkeys(operand for terms in sunk.values() for term in terms for operand in term.inputs)
    outputs += [operand for operand in stacked if operand not in slices + outputs[loop.carries :]]
    results = replace(loop, body=Body(body.inputs, outputs, body.effects))(*operands)
    stacks = dict(zip(outputs[loop.carries :], results[loop.carries :])) | dict(zip(slices, loop.split(operands)[2]))
    for position, terms in sunk.items():
        total = operands[loop.constants + position] if outputs[position] is carries[position] else results[position]
        for term in terms:
            parts = [stacks[operand] for operand in term.inputs]
            if term.primitive is SUM:
                total = total + reduce_sum(parts[0], (0, *shifted(term.params["axes"])))
            else:
                left, right, result = term.params["labels"]
                total = total + contract(parts[0], parts[1], (-1, *left), (-1, *right), result)
        results[position] = total
    return results[: len(body.outputs)]
