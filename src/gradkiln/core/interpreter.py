"""Running part of a graph on NumPy, again and again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from gradkiln.core.node import Node
from gradkiln.core.traversal import ordered


def _evaluator(node: Node) -> Callable[..., Any]:
    primitive = node.primitive
    if primitive.prepare is not None:
        return primitive.prepare(node)
    return partial(primitive.evaluate, **node.params) if node.params else primitive.evaluate


class Interpreter:
    """Computes `outputs` from `inputs`, which need not be placeholders. NumPy must be quiet already.

    A call takes an array for each input, and then one for each of the `written` steps, whose ufuncs put their results
    there. It may return NumPy's scalars.
    """

    def __init__(
        self,
        inputs: Sequence[Node],
        outputs: Sequence[Node],
        effects: Sequence[Node] = (),
        written: Sequence[Node] = (),
    ) -> None:
        given = set(inputs)
        nodes = ordered([*outputs, *effects, *written], lambda node: node.value is None and node not in given)
        others = [node for node in nodes if node not in given]
        steps = [node for node in others if node.value is None]
        place = {node: position for position, node in enumerate((*inputs, *written, *others))}
        destinations = {node: [position] for position, node in enumerate(written, len(inputs))}
        last_use = {operand: node for node in steps for operand in node.inputs}
        dead: dict[Node, list[int]] = {node: [] for node in steps}
        for operand in last_use.keys() - set(outputs):
            dead[last_use[operand]].append(place[operand])
        self._others = [node.value for node in others]
        self._outputs = [place[node] for node in outputs]
        self._steps = [
            (
                _evaluator(node),
                [place[operand] for operand in node.inputs] + destinations.get(node, []),
                place[node],
                dead[node],
            )
            for node in steps
        ]

    def run(self, arrays: Iterable[Any]) -> list[Any]:
        values = [*arrays, *self._others]
        for function, operands, own, dead in self._steps:
            match operands:  # Building a list of arguments would take as long as a small operation.
                case first, second:
                    values[own] = function(values[first], values[second])
                case (only,):
                    values[own] = function(values[only])
                case first, second, third:
                    values[own] = function(values[first], values[second], values[third])
                case _:
                    values[own] = function(*[values[operand] for operand in operands])
            for operand in dead:
                values[operand] = None
        return [values[output] for output in self._outputs]
