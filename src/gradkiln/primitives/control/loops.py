"""Loops that stay loops: `scan` over a known length, and `while`."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradkiln.core import derivatives
from gradkiln.core.basics import cast, or_zeros, zeros
from gradkiln.core.batching import batch_body, loop_over_batch, with_batch
from gradkiln.core.body import Body, cut, trace_body
from gradkiln.core.context import context, setting
from gradkiln.core.dtypes import bool_, float32, is_half
from gradkiln.core.node import PLACEHOLDER, RESULT, Node, Type, apply_many, placeholder, result
from gradkiln.core.primitive import Primitive
from gradkiln.core.traversal import dependents, ordered
from gradkiln.primitives.arrays.contraction import CONTRACT
from gradkiln.primitives.arrays.movement import SLICE, move_axis
from gradkiln.primitives.arrays.reductions import SUM
from gradkiln.primitives.control.body_rules import (
    active_outputs,
    check_operands,
    pick,
    present,
    require_repeatable,
    spread,
    tangents_of,
)
from gradkiln.primitives.control.scan_eager import evaluate_scan
from gradkiln.primitives.control.scan_form import ScanForm
from gradkiln.primitives.control.scan_sums import sink_products
from gradkiln.primitives.elementwise.arithmetic import add, multiply, negative, subtract
from gradkiln.primitives.elementwise.transcendental import exp, sigmoid, sqrt, tanh

_KEPT_ELEMENTS = 1 << 24
"""The most that an eager loop stacks for a derivative which may never be taken."""
_IGNORE_OPERANDS = {add, subtract, negative, exp, sigmoid, sqrt, tanh, SLICE, SUM}
_IGNORE_RESULT = {add, subtract, negative, multiply, CONTRACT, SLICE, SUM}
"""Common operations whose derivatives do not read these values. A wrong entry would only cost a rerun."""


class Scan(ScanForm):
    """A scan that can be applied to operands."""

    def __call__(self, *operands: Node) -> list[Node]:
        return apply_many(SCAN, operands, self.params)

    def sinking_products(self, operands: list[Node]) -> list[Node]:
        return sink_products(self, operands, lambda body: replace(self, body=body)(*operands))


def with_views_outside(loop: Scan, constants: Sequence[Node]) -> tuple[Scan, list[Node]]:
    """The loop with views of its constants as further constants, so that their cotangents are undone only once."""
    body, own = loop.body, loop.body.inputs[: loop.constants]
    fixed = dict.fromkeys(own)
    for node in body.steps:
        if (node.primitive is SLICE or node.primitive.rearranges) and node.inputs[0] in fixed:
            fixed[node] = None
    views = list(fixed)[len(own) :]
    if not views:
        return loop, list(constants)
    moved = cut([*fixed, *body.inputs[loop.constants :]], body.outputs, body.effects)
    return replace(loop, body=moved, constants=len(fixed)), [*constants, *Body(own, views)(*constants)]


def _infer_scan(*operands: Node, **params: Any) -> list[Type]:
    loop = Scan.of(**params)
    constants, carries, slices = loop.split(loop.body.input_types)
    stacked = [((loop.length, *shape), dtype) for shape, dtype in slices + loop.body.output_types[loop.carries :]]
    check_operands("scan", [operand.type for operand in operands], constants + carries + stacked[: len(slices)])
    check_operands("scan", loop.body.output_types[: loop.carries], carries)
    return carries + stacked[len(slices) :]


def _evaluate_scan(*arrays: np.ndarray, **params: Any) -> list[np.ndarray]:
    return evaluate_scan(Scan.of(**params), arrays)


def _settle(flags: Sequence[bool], first: int, count: int, outputs_of: Callable[[list[bool]], list[bool]]) -> Any:
    """Flag each carry that some iteration flags. Flags only ever turn on, so this ends."""
    flags = list(flags)
    while True:
        outputs = outputs_of(flags)
        carried = [before or after for before, after in zip(flags[first : first + count], outputs)]
        if carried == flags[first : first + count]:
            return flags, carried + outputs[count:]
        flags[first : first + count] = carried


def _settle_active(loop: Scan, active: Sequence[bool]) -> tuple[list[bool], list[bool]]:
    return _settle(active, loop.constants, loop.carries, lambda flags: active_outputs(loop.body, flags))


def _with_tangents(loop: Scan, operands: Sequence[Node], tangents: list[Node | None]) -> tuple[Scan, list[Node], Any]:
    """The loop that carries tangents beside its values, its operands, and which outputs have a tangent.

    Its outputs are the carries, their tangents, and the tangents of the slices.
    """
    active, wanted = _settle_active(loop, present(tangents))
    groups = loop.split(active)

    def interleave(values: Sequence[Any], input_tangents: Sequence[Any]) -> list[Any]:
        parts = zip(loop.split(values), loop.split(input_tangents), groups)
        return [item for own, own_tangents, flags in parts for item in own + pick(own_tangents, flags)]

    def step(*inputs: Node) -> list[Node]:
        remaining = iter(inputs)
        values: list[Node] = []
        input_tangents: list[Node | None] = []
        for flags in groups:
            values += [next(remaining) for _ in flags]
            input_tangents += spread(remaining, flags)
        outputs, output_tangents = tangents_of(loop.body, values, input_tangents, wanted)
        return outputs[: loop.carries] + output_tangents

    body = trace_body(interleave(loop.body.input_types, loop.body.input_types), step)
    filled = [
        or_zeros(tangent, *node.type) if flag else None for tangent, node, flag in zip(tangents, operands, active)
    ]
    widened = replace(loop, body=body, constants=loop.constants + sum(groups[0]), carries=loop.carries + sum(groups[1]))
    return widened, interleave(operands, filled), wanted


def _scan_jvp(node: Node, tangents: list[Node | None]) -> list[Node | None]:
    loop = Scan.of(**node.params)
    widened, operands, wanted = _with_tangents(loop, node.inputs, tangents)
    return spread(widened(*operands)[loop.carries :], wanted)


def _behind_masks(body: Body) -> set[Node]:
    """The elementwise steps that `where` selects from. Their second derivatives need a mask, which no stack carries."""
    reached: set[Node] = set()
    for step in reversed(body.steps):
        primitive = step.primitive
        if primitive.masks is not None or (step in reached and (primitive.partials or primitive.rearranges)):
            reached.update(step.inputs)
    return {step for step in reached if step.primitive.partials}


def _savable(loop: Scan) -> dict[Node, None]:
    """The values of a step that a reverse loop reads from a stack, if it needs them."""
    body = loop.body
    _, carries, slices = loop.split(body.inputs)
    varying = dependents(body.steps, carries + slices) - _behind_masks(body)
    return dict.fromkeys(
        carries
        + [
            step
            for step in body.steps
            if step.primitive is RESULT or (step in varying and not step.primitive.many and _is_worth_saving(step))
        ]
    )


def _likely_saved(loop: Scan) -> list[Node]:
    """What a derivative may read of the savable values, judged without taking it."""
    steps = [step for step in loop.body.steps if not step.primitive.rearranges]
    read = [step for step in steps if step.primitive not in _IGNORE_RESULT]
    read += [operand for step in steps if step.primitive not in _IGNORE_OPERANDS for operand in step.inputs]
    return _saved_for(read, _savable(loop))


def _saved_for(read: Sequence[Node], savable: Collection[Node]) -> list[Node]:
    return [step for step in ordered(read, lambda step: step.value is None and step not in savable) if step in savable]


def run_scan(loop: Scan, operands: Sequence[Node]) -> list[Node]:
    """`loop(*operands)`. An eager loop on a tape also stacks what its derivative may need, which saves a rerun."""
    body, tapes = loop.body, context.recording
    if context.effects is None and all(operand.value is not None for operand in operands):
        kept = [step for step in _likely_saved(loop) if step not in body.outputs[loop.carries :]]
        size = loop.length * sum(math.prod(step.shape) for step in kept)
        if size <= _KEPT_ELEMENTS and any(operand.tracked & tapes for operand in operands):
            loop = replace(loop, body=Body(body.inputs, [*body.outputs, *kept], body.effects))
    return loop(*operands)[: len(body.outputs)]


def _is_worth_saving(node: Node) -> bool:
    """Cheap arithmetic and views are recomputed by the reverse loop; a slice is saved rather than its whole."""
    if node.primitive is SLICE:
        return node.inputs[0].primitive is not PLACEHOLDER
    if node.primitive.code is not None:
        return node.primitive.cost > 4
    return not node.primitive.rearranges and node.primitive.partials is None and node.primitive.decompose is None


def _scan_vjp(node: Node, cotangents: list[Node | None], needed: list[bool]) -> list[Node | None]:
    """Run the loop again to stack what its derivative needs, unless it has, and then run that derivative backwards.

    The second forward loop shares its body's nodes with the first, which is how the compiler knows to make them
    one. What it stacks are ordinary outputs, so that higher derivatives see through them.
    """
    loop = Scan.of(**node.params)
    body = loop.body
    active, active_out = _settle_active(loop, needed)
    active_constants, active_carries, active_slices = loop.split(active)
    constants, carries, slices = loop.split(body.inputs)
    constant_values, _, sequences = loop.split(node.inputs)
    slice_seeded = [flag and seed is not None for flag, seed in zip(active_out, cotangents)][loop.carries :]

    summed = pick(constants, active_constants)
    totals = [placeholder(own.shape, float32 if is_half(own.dtype) else own.dtype) for own in summed]
    carry_seeds = [placeholder(*carry.type) for carry in pick(carries, active_carries)]
    slice_seeds = [placeholder(*output.type) for output in pick(body.outputs[loop.carries :], slice_seeded)]
    sources = pick(body.inputs, active)
    effects: list[Node] = []  # Of the derivative itself: a user's rule may print, and a debugging mode adds checks.
    with setting(effects=effects, detaching=False):
        found = derivatives.vjp(pick(body.outputs, active_carries + slice_seeded), carry_seeds + slice_seeds, sources)
        outputs = [total if part is None else total + cast(part, total.dtype) for total, part in zip(totals, found)]
        outputs += [or_zeros(part, *source.type) for part, source in zip(found[len(totals) :], sources[len(totals) :])]

    saved = _saved_for(outputs + effects, _savable(loop))
    stacking = replace(loop, body=Body(body.inputs, [*body.outputs[: loop.carries], *saved]))
    require_repeatable(stacking.body)
    stacked = {step: index for index, step in enumerate(body.outputs) if index >= loop.carries}
    if not saved or (node.value is not None and all(step in stacked for step in saved)):
        stacks = [result(node, stacked[step]) for step in saved]
    else:
        stacks = _without_effects(stacking, node)(*node.inputs)[loop.carries :]

    backward = Scan(
        cut(constants + totals + carry_seeds + slices + saved + slice_seeds, outputs, effects),
        loop.length,
        not loop.reverse,
        loop.constants,
        len(totals) + len(carry_seeds),
    )
    last = [or_zeros(seed, *carry.type) for seed, carry in pick(zip(cotangents, carries), active_carries)]
    seeds: list[Any] = pick(cotangents[loop.carries :], slice_seeded)
    operands = [*constant_values, *[zeros(*total.type) for total in totals], *last, *sequences, *stacks, *seeds]
    # The compiler sinks them by itself, once it has simplified the body.
    results = backward(*operands) if node.value is None or loop.length < 2 else backward.sinking_products(operands)
    results = [cast(own, source.dtype) for own, source in zip(results, sources)]
    return spread(results, active_constants + active_carries + active_slices)


def _without_effects(stacking: Scan, original: Node) -> Scan:
    """Loops nested in a body print by themselves, so a rerun of such a body needs its own silent copy."""
    body = original.params["bodies"][0]
    if not any(effect.params.get("bodies") for effect in body.effects):
        return stacking
    return replace(stacking, body=Body(stacking.body.inputs, stacking.body.outputs, body.effects).pure())


def _scan_batch(inputs: Sequence[Node], batched: list[bool], size: Any, **params: Any) -> Any:
    loop = Scan.of(**params)
    flags, out = _settle(batched, loop.constants, loop.carries, lambda flags: batch_body(loop.body, flags, size)[1])
    constants, carries, sequences = loop.split(list(zip(inputs, batched, flags)))
    operands = [with_batch(node, had, size) if has else node for node, had, has in constants + carries]
    operands += [move_axis(node, 0, 1) if had else node for node, had, _ in sequences]
    results = replace(loop, body=batch_body(loop.body, flags, size, out)[0])(*operands)
    stacks = [
        move_axis(node, 1, 0) if flag else node for node, flag in zip(results[loop.carries :], out[loop.carries :])
    ]
    return results[: loop.carries] + stacks, out


SCAN = Primitive("scan", _infer_scan, _evaluate_scan, vjp=_scan_vjp, jvp=_scan_jvp, batch=_scan_batch, many=True)


def while_loop(body: Body, constants: Sequence[Node], carries: Sequence[Node]) -> list[Node]:
    """Apply `body` to (constants, carries) for as long as the first carry, a bool, is true."""
    return apply_many(WHILE, [*constants, *carries], {"bodies": (body,), "constants": len(constants)})


def _as_scan(bodies: tuple[Body], constants: int) -> Scan:
    return Scan(bodies[0], None, False, constants, len(bodies[0].outputs))


def _infer_while(*operands: Node, bodies: tuple[Body], constants: int) -> list[Type]:
    (body,) = bodies
    check_operands("while_loop", [operand.type for operand in operands], body.input_types)
    check_operands("while_loop", body.output_types, body.input_types[constants:])
    check_operands("while_loop", body.output_types[:1], [((), bool_)])
    return body.output_types


def _evaluate_while(*arrays: np.ndarray, bodies: tuple[Body], constants: int) -> list[np.ndarray]:
    carries = list(arrays[constants:])
    while carries[0]:
        carries = bodies[0].evaluate([*arrays[:constants], *carries])
    return carries


def _while_vjp(node: Node, cotangents: list[Node | None], needed: list[bool]) -> list[Node | None]:
    raise TypeError(
        "while_loop: reverse mode has to store every step, so it needs a bound; "
        "pass max_steps=, or use gk.jvp or gk.jacfwd"
    )


def _while_jvp(node: Node, tangents: list[Node | None]) -> list[Node | None]:
    loop = _as_scan(**node.params)
    widened, operands, wanted = _with_tangents(loop, node.inputs, tangents)
    results = while_loop(widened.body, operands[: widened.constants], operands[widened.constants :])
    return spread(results[loop.carries :], wanted)


def _while_batch(inputs: Sequence[Node], batched: list[bool], size: Any, **params: Any) -> Any:
    loop = _as_scan(**params)
    flags, out = _settle(batched, loop.constants, loop.carries, lambda flags: batch_body(loop.body, flags, size)[1])
    if out[0]:  # The examples stop at different times.
        return loop_over_batch(WHILE, inputs, batched, size, params)
    operands = [with_batch(node, had, size) if has else node for node, had, has in zip(inputs, batched, flags)]
    body = batch_body(loop.body, flags, size, out)[0]
    return while_loop(body, operands[: loop.constants], operands[loop.constants :]), out


WHILE = Primitive("while", _infer_while, _evaluate_while, vjp=_while_vjp, jvp=_while_jvp, batch=_while_batch, many=True)
