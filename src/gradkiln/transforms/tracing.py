"""From a Python function on tensors to a body, with what it closes over made explicit."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from gradkiln.core.body import Body, cut
from gradkiln.core.dtypes import bool_, int64
from gradkiln.core.node import RESULT, Node, Type, constant, next_serial, placeholder
from gradkiln.core.traversal import ordered
from gradkiln.primitives.control.flow import Tapes
from gradkiln.tensors import tree
from gradkiln.tensors.operands import is_weak, stored_node
from gradkiln.tensors.scope import Scope
from gradkiln.tensors.sharing import Kind, sources_of
from gradkiln.tensors.tensor import Tensor, assign_alone, read, wrap


@dataclass
class Traced:
    """One run of a function in a scope. Older tensors that it read or wrote are in `scope`."""

    scope: Scope
    inputs: list[Node]
    outputs: list[Node]
    structure: Any
    weak: list[Any]  # For each output, the Python number that it was, or None.
    borrowed: list[Node]  # Older or differentiable values reached without a tensor, as through `vjp`'s pullback.


def as_rows_of(wholes: Iterable[Any], rows: Sequence[Tensor]) -> Sequence[Tensor]:
    """The rows that a map or a loop hands out, marked so that a write to one is not lost."""
    for whole, row in zip(wholes, rows):
        if isinstance(whole, Tensor):
            row._sources = sources_of(whole, Kind.MAPPED)
    return rows


def trace(name: str, function: Callable[..., Any], types: Iterable[Type], *, lanes: Any = None) -> Traced:
    """Call `function` on tensors without values. With `lanes`, one more input at the end numbers the examples."""
    start = placeholder((), bool_).serial
    with Scope(name) as scope:
        inputs = [placeholder(*type_) for type_ in types]
        arguments = [wrap(node) for node in inputs]
        if lanes is not None:
            inputs.append(placeholder((), int64))
            scope.lane = wrap(inputs[-1]), lanes
        leaves, structure = tree.flatten(function(*arguments))
        outputs = [stored_node(f"{name}: the function's result", leaf) for leaf in leaves]
    nodes = ordered(
        [*outputs, *scope.written.values(), *scope.effects], lambda node: node.value is None and node.serial > start
    )
    borrowed = [node for node in nodes if (node.serial < start if node.value is None else node.tracked)]
    weak = [leaf if is_weak(leaf) and not isinstance(leaf, Tensor) else None for leaf in leaves]
    return Traced(scope, inputs, outputs, structure, weak, borrowed)


class Closure:
    """What some traced functions take from outside: `constants` that they read, and `state` that they change."""

    def __init__(self, *traces: Traced) -> None:
        self._start = next_serial()
        self.changed = list({tensor: None for traced in traces for tensor in traced.scope.written})
        changed = set(self.changed)
        for traced in traces:
            for tensor in self.changed:
                traced.scope.tie(tensor)
        self.unchanged = list(
            {tensor: None for traced in traces for tensor in traced.scope.captured if tensor not in changed}
        )
        self.borrowed = list({node: None for traced in traces for node in traced.borrowed})
        self.constants = [read(tensor) for tensor in self.unchanged] + self.borrowed
        self.state = [read(tensor) for tensor in self.changed]

    def body(self, traced: Traced) -> Body:
        """(constants, state, the function's inputs) -> (state, its outputs)."""
        scope = traced.scope
        inside = {
            tensor: scope.captured.get(tensor) or placeholder(*read(tensor).type)
            for tensor in self.unchanged + self.changed
        }
        inputs = (
            [inside[tensor] for tensor in self.unchanged] + self.borrowed + [inside[tensor] for tensor in self.changed]
        )
        outputs = [scope.written.get(tensor, inside[tensor]) for tensor in self.changed]
        return (cut if self.borrowed else Body)(inputs + traced.inputs, outputs + traced.outputs, scope.effects)

    def finish(self, results: Sequence[Node]) -> list[Node]:
        """Write the leading results to the state, and return the others."""
        results = _on_own_tapes(results, self._start)
        for tensor, node in zip(self.changed, results):
            assign_alone(tensor, node)
        return list(results[len(self.changed) :])


def _on_own_tapes(results: Sequence[Node], start: int) -> list[Node]:
    """Take the results of a loop, branch or call made since `start` off the tapes that reach only its other results.

    Running statistics, or a detached carry, would otherwise tie the next step's graph to this one.
    """
    made = {node for node in results if node.primitive is RESULT and node.tracked and node.inputs[0].serial > start}
    calls = {node.inputs[0] for node in made}
    tapes = {call: Tapes().results(call, [operand.tracked for operand in call.inputs]) for call in calls}
    for node in made:
        node.tracked &= tapes[node.inputs[0]][node.params["index"]]
    return [
        constant(node.value) if node in made and not node.tracked and node.value is not None else node
        for node in results
    ]


def rebuild(structure: Any, nodes: Iterable[Node]) -> Any:
    return structure.unflatten(map(wrap, nodes))


def with_tensors(function: str, arguments: Any) -> Any:
    """`arguments` with each NumPy array in them turned into a tensor."""
    leaves, structure = tree.flatten(arguments, lambda value: not isinstance(value, tuple | list | dict))
    return structure.unflatten(
        wrap(stored_node(function, leaf))
        if hasattr(leaf, "__array__") and not isinstance(leaf, Tensor | type | float)
        else leaf
        for leaf in leaves
    )
