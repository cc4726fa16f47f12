"""`jit(check=True)`: trace on every call, and complain where compiled code would have differed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.body import Body
from gradkiln.core.context import describe_source
from gradkiln.core.node import Node, bodies_of
from gradkiln.staging.arguments import Arguments
from gradkiln.staging.guards import is_same, variables_of
from gradkiln.staging.trace import Trace, trace_call

_ADVICE = "pass the value as an argument, keep it in a tensor or on a module, or move that line out of the function"


def _contents(value: Any) -> Any:
    """The value, or for the kinds that a trace does not watch, what it holds."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    return frozenset(value) if isinstance(value, set) else value


def trace_checked(function: Callable[..., Any], arguments: Arguments) -> Trace:
    """Trace, and raise if that had a side effect which compiled calls would not repeat."""
    variables = variables_of(function)
    before = [_contents(variable.value) for variable in variables]
    trace = trace_call(function, arguments)
    changed = [own.name for own, contents in zip(variables, before) if not is_same(_contents(own.get()), contents)]
    if changed := changed + trace.side_effects:
        raise RuntimeError(f"jit: the function changes {changed[0]!r}, which only happens while tracing; {_ADVICE}")
    return trace


def _python_values(trace: Trace) -> tuple[Any, ...]:
    """What the compiled call returns or assigns without computing it."""
    templates = [trace.returned, *(template for *_, template in trace.stores)]
    return tuple(
        # An object that the function makes is another one on each trace.
        _contents(leaf) if isinstance(leaf, int | float | str | bytes | set | np.ndarray | np.generic) else type(leaf)
        for template in templates
        for leaf in template.leaves
    )


def _first_difference(old: Body, new: Body) -> Node | None:
    twins = dict(zip(old.inputs, new.inputs))

    def same(first: Node, second: Node) -> bool:
        if first.value is None or second.value is None:
            return twins.get(first) is second
        return first.type == second.type and first.value.tobytes() == second.value.tobytes()

    def settings(node: Node) -> dict[str, Any]:
        return {
            name: value
            for name, value in node.params.items()
            if isinstance(value, int | str | tuple) and name != "bodies"
        }

    for first, second in zip(old.steps, new.steps):
        if (first.primitive.name, settings(first), len(first.inputs)) != (
            second.primitive.name,
            settings(second),
            len(second.inputs),
        ):
            return second
        if not all(map(same, first.inputs, second.inputs)):
            return second
        for inner in map(_first_difference, bodies_of(first), bodies_of(second)):
            if inner is not None:
                return inner
        twins[first] = second
    for first, second in zip(old.outputs + old.effects, new.outputs + new.effects):
        if not same(first, second):
            return second
    return None


def compare(old: Trace, new: Trace) -> None:
    """Raise if the function would now compute something else than what was compiled."""
    node = _first_difference(old.body, new.body)
    tensors = [state.fetch() for state in old.state]
    if node is None and (
        (len(old.body.steps), len(old.body.outputs)) == (len(new.body.steps), len(new.body.outputs))
        and is_same(tuple(tensors), tuple(state.tensor for state in new.state))
        and is_same(_python_values(old), _python_values(new))
    ):
        return
    place = f"at {describe_source(node.source)}" if node is not None and node.source else "in the function"
    raise RuntimeError(
        f"jit: a value used {place} has changed, but the compiled code has the old one frozen in; {_ADVICE}"
    )
