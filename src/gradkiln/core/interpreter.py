"""Running part of a graph on NumPy, again and again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradkiln.core.node import Node
from gradkiln.core.traversal import ordered

_LINES = 256
"""Python compiles this many steps at a time, which bounds its memory and that of the cache."""
_ARITHMETIC = {np.add, np.subtract, np.multiply, np.divide, np.negative}
"""These take their `out` by position, which is quicker. NumPy warns of that in some others."""


def can_fill(node: Node) -> bool:
    """Whether it can be computed straight into a given array."""
    return node.value is None and node.primitive.fills and bool(node.shape)


def _evaluator(node: Node) -> Callable[..., Any]:
    primitive = node.primitive
    if primitive.prepare is not None:
        return primitive.prepare(node)
    return functools.partial(primitive.evaluate, **node.params) if node.params else primitive.evaluate


@functools.lru_cache(maxsize=256)
def _compiled(*lines: str) -> Callable[[list[Any]], None]:
    """The lines name only places in the list `v`, so a loop that is traced afresh finds its function here."""
    names: dict[str, Any] = {}
    exec(compile("\n ".join(["def run(v):", *lines]), __file__ + " (steps)", "exec"), names)
    return names["run"]


class Interpreter:
    """Computes `outputs` from `inputs`, which need not be placeholders. NumPy must be quiet already.

    A call takes an array for each input, and then one for each of the `written` steps to fill. It may return
    NumPy's scalars.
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
        destinations = {node: position for position, node in enumerate(written, len(inputs))}
        last_use = {operand: node for node in steps for operand in node.inputs}
        for node in outputs:
            last_use.pop(node, None)
        # Arrays that are made here and of which no view is taken, so that their last reader may overwrite them.
        spare = {node for node in steps if can_fill(node) and node not in destinations}
        spare.difference_update(*[node.inputs for node in steps if not node.primitive.fills])
        lines = []
        for node in steps:
            dead = [operand for operand in node.inputs if last_use.get(operand) is node]
            arguments = [f"v[{place[operand]}]" for operand in node.inputs]
            out = "" if node.primitive.evaluate in _ARITHMETIC else "out="
            if node in destinations:
                arguments.append(f"{out}v[{destinations[node]}]")
            elif node.primitive.fills and node.primitive.code is not None:
                arguments += [f"{out}v[{place[each]}]" for each in dead if each in spare and each.type == node.type][:1]
            freed = "".join([f"; v[{place[operand]}] = None" for operand in dead])
            lines.append(f"v[{place[node]}] = v[{place[node]}]({', '.join(arguments)}){freed}")
        # Until a step has run, its place holds its function.
        self._others = [_evaluator(node) if node.value is None else node.value for node in others]
        self._parts = [_compiled(*lines[start : start + _LINES]) for start in range(0, len(lines), _LINES)]
        self._outputs = [place[node] for node in outputs]

    def run(self, arrays: Iterable[Any]) -> list[Any]:
        values = [*arrays, *self._others]
        for part in self._parts:
            part(values)
        return [values[output] for output in self._outputs]
