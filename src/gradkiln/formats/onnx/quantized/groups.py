"""Finding each operator that has DequantizeLinear before it, and running it with the steps around it as one."""

from __future__ import annotations

import copy
from collections import ChainMap, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gradkiln.core.dtypes import float32, uint8
from gradkiln.core.node import Node, constant, placeholder
from gradkiln.formats.onnx.quantized.call import Call, Declined, Stored, known, require
from gradkiln.formats.onnx.quantized.rules import RULES, WITH_WEIGHTS
from gradkiln.formats.onnx.values import dtype_of, widened
from gradkiln.primitives.arrays.movement import transpose
from gradkiln.primitives.quantized.grids import UNBOUNDED, Bounds, Grid, Quantized

if TYPE_CHECKING:
    from gradkiln.formats.onnx.graph import Step


def _stored(step: Step, levels: Node, values: Mapping[str, Any]) -> Stored:
    """`levels` under the settings of a QuantizeLinear or DequantizeLinear."""
    require(not step.attributes.get("block_size"))
    scale, zero = (values[name] if name else None for name in [*step.inputs, ""][1:3])
    return Stored.of(levels, scale, zero, step.attributes.get("axis", 1))  # type: ignore[arg-type]


def _run(steps: Sequence[Step], values: Any, training: bool) -> None:
    for step in steps:
        if step.outputs[0] not in values:
            values[step.outputs[0]] = step(values, training)[0]


class Group:
    """`sources` has the steps that make each input of the `core` from bytes. The `tail` may clip, and then rounds."""

    def __init__(self, sources: Mapping[str, list[Step]], core: Step, tail: list[Step]) -> None:
        self.sources, self.core, self.tail = sources, core, tail
        self.steps = [*[step for own in sources.values() for step in own], core, *tail]
        self.outputs, self.layer_name = self.steps[-1].outputs, core.layer_name
        self.reads = {name for step in self.steps for name in step.reads} - {step.outputs[0] for step in self.steps}

    @property
    def settings(self) -> set[str]:
        """What must have a value when it runs. No derivative by any of it is lost, as rounding has none."""
        return self.reads if self.tail else {name for own in self.sources.values() for name in own[0].reads}

    def __call__(self, outer: Mapping[str, Any], training: bool) -> list[Any]:
        values: Any = ChainMap({}, outer)  # type: ignore[arg-type]
        try:
            result = RULES[self.core.kind](self._call(values, training))
        except (LookupError, TypeError, ValueError):  # If the file is at fault, the steps themselves say how.
            _run(self.steps, values, training)
        else:
            if isinstance(result, Quantized):
                return [result.node]
            values[self.core.outputs[0]] = result
            _run(self.tail, values, training)
        return [values[self.outputs[0]]]

    def _call(self, values: Any, training: bool) -> Call:
        names = self.core.inputs

        def stored(position: int) -> Stored:
            require(names[position] in self.sources)
            first, *turns = self.sources[names[position]]
            require(
                first.attributes.get("output_dtype", 0) == 0 or dtype_of(first.attributes["output_dtype"]) == float32
            )
            found = _stored(first, values[first.inputs[0]], values)
            for step in turns:
                order = list(step.attributes.get("perm") or range(found.levels.ndim)[::-1])
                found = found._replace(levels=transpose(found.levels, order), axis=order.index(found.axis))
            return found

        def real(position: int) -> Any:
            if position >= len(names) or not names[position]:
                return None
            _run(self.sources.get(names[position], []), values, training)
            return widened(values[names[position]])

        def run(replaced: dict[int, Node]) -> Node:
            count = max(len(names), max(replaced) + 1)
            operands = {str(at): replaced[at] if at in replaced else real(at) for at in range(count)}
            step = copy.copy(self.core)
            step.inputs = list(operands)
            return step(operands, training)[0]

        try:
            grid, bounds = self._result(values, training)
        except Declined:
            grid, bounds = None, UNBOUNDED
        return Call(self.core.attributes, self.core.opset, len(names), stored, real, run, grid, bounds)

    def _result(self, values: Any, training: bool) -> tuple[Grid, Bounds]:
        require(self.tail)
        *clips, last = self.tail
        zero, stated = values[last.inputs[2]] if len(last.inputs) > 2 else None, last.attributes.get("output_dtype")
        dtype = zero.dtype if zero is not None else dtype_of(stated) if stated else uint8
        ends = constant(np.array(UNBOUNDED, float32))
        for step in clips:
            ends = step(ChainMap({step.inputs[0]: ends}, values), training)[0]
        low, high = known(ends).tolist()
        return _stored(last, placeholder((), dtype), values).quantized.grid, (low, high)


class _Piece:
    """One result of a Split, as a step of its own, since each has its own QuantizeLinear."""

    def __init__(self, whole: Step, position: int) -> None:
        self.whole, self.position, self.outputs = whole, position, whole.outputs[position : position + 1]
        self.kind, self.inputs, self.reads, self.layer_name = whole.kind, whole.inputs, whole.reads, whole.layer_name
        self.attributes, self.opset = whole.attributes, whole.opset

    def __call__(self, values: Mapping[str, Any], training: bool) -> list[Any]:
        step = copy.copy(self.whole)
        step.inputs = self.inputs
        return [step(values, training)[self.position]]


def _in_pieces(steps: Sequence[Step]) -> Iterator[Any]:
    from_bytes = {name for step in steps if step.kind == "DequantizeLinear" for name in step.outputs}
    for step in steps:
        is_split = step.kind == "Split" and step.inputs[0] in from_bytes
        yield from [_Piece(step, position) for position in range(len(step.outputs))] if is_split else [step]


def grouped(steps: Sequence[Step], outputs: Collection[str]) -> list[Step | Group]:
    """The same work, with a group in the place of the last of its steps."""
    steps = list(_in_pieces(steps))
    makers = {name: step for step in steps for name in step.outputs}
    readers: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        for name in step.reads:
            readers[name].append(step)

    def source(name: str, *, turns: bool) -> list[Step]:
        step = makers.get(name)
        if step is not None and step.kind == "Transpose" and turns:
            return (before := source(step.inputs[0], turns=False)) and [*before, step]
        return [step] if step is not None and step.kind == "DequantizeLinear" else []

    def next_step(step: Step, *kinds: str) -> list[Step]:
        name, found = step.outputs[0], readers[step.outputs[0]]
        is_alone = name not in outputs and len(found) == 1 and found[0].kind in kinds
        return found if is_alone and found[0].inputs[0] == name and name not in found[0].inputs[1:] else []

    groups: dict[Step, Group] = {}
    absorbed: set[Step] = set()
    for core in steps:
        if core.kind in RULES and len(core.outputs) == 1:
            has_weights = core.kind in WITH_WEIGHTS
            sources = {name: found for name in core.inputs if (found := source(name, turns=has_weights))}
            clip = next_step(core, "Relu", "Clip")
            last = next_step((clip or [core])[0], "QuantizeLinear")
            if sources and (last or has_weights):
                group = Group(sources, core, clip + last if last else [])
                groups[group.steps[-1]] = group
                absorbed.update([core, *group.tail])
    shared = {step for group in groups.values() for own in group.sources.values() for step in own}
    plan: list[Step | Group] = []
    needed = set(outputs)
    for step in reversed(steps):
        if step in groups or not (step in absorbed or (step in shared and needed.isdisjoint(step.outputs))):
            plan.append(groups.get(step, step))
            needed |= plan[-1].reads
    return plan[::-1]
