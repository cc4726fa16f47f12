"""A Python function or module, traced into a `Function`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradkiln.core.dtypes import is_half
from gradkiln.core.node import Node, apply_symbolic, constant, stop_gradient
from gradkiln.graph import marks
from gradkiln.graph.function import Function
from gradkiln.graph.graph import Graph
from gradkiln.graph.modes import check_mode
from gradkiln.graph.naming import StateNames
from gradkiln.graph.sizes import Binder, Sizes
from gradkiln.staging.arguments import Arguments, flatten, is_opaque_in_a_file
from gradkiln.staging.function import Compiled
from gradkiln.staging.scope import State
from gradkiln.staging.sizing import feed_names
from gradkiln.staging.templates import Call
from gradkiln.staging.trace import Trace
from gradkiln.staging.tracing import trace_for_a_file
from gradkiln.tensors.operands import Parameter, eagerly
from gradkiln.tensors.scope import StreamPosition
from gradkiln.tensors.tensor import Tensor, is_leaf, read, wrap


def _final_value(caller: str, trace: Trace, state: State) -> Node | None:
    """What a state is after the call, also where the function stores another tensor in its attribute."""
    for owner, name, template in trace.stores:
        if owner is state.owner and name == state.name:
            index = template.results.get(state.index or 0)
            if index is None or trace.body.outputs[index].type != state.input.type:
                raise ValueError(
                    f"{caller}: the function changes the type of {type(owner).__name__}.{name}; call it once first, "
                    "or keep that tensor's shape and type"
                )
            return trace.body.outputs[index]
    return state.final


def plain_call(function: Any, positional: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Any, Any]:
    """What to trace. A compiled function stands for its Python and, given no arguments, for those of its last call."""
    if isinstance(function, Compiled):
        positional, keywords = (positional, keywords) if positional or keywords else function.example_arguments()
        function = function.function
    leaves, structure = flatten((positional, keywords), is_opaque_in_a_file)
    if any(map(_is_half_array, leaves)):  # A trace would take it for a constant, and the file would lack that input.
        with eagerly():
            leaves = [wrap(constant(leaf.copy())) if _is_half_array(leaf) else leaf for leaf in leaves]
        positional, keywords = structure.unflatten(leaves)
    return function, positional, keywords


def _is_half_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray) and is_half(leaf.dtype)


def from_callable(
    caller: str, function: Any, positional: tuple[Any, ...], keywords: dict[str, Any], *, for_a_file: bool = False
) -> Function:
    """Trace a function or module on example arguments. The result has its own copies of all the state."""
    function, positional, keywords = plain_call(function, positional, keywords)
    with eagerly():
        trace = trace_for_a_file(caller, function, Arguments(positional, keywords))
        if for_a_file:
            check_mode(caller, trace, lambda: trace_for_a_file(caller, function, Arguments(positional, keywords)))
        arguments, body = trace.arguments, trace.body
        if trace.argument_writes or trace.argument_gradients:
            raise ValueError(
                f"{caller}: the function changes an argument or its gradient; return the new value instead"
            )
        names = StateNames([function], [trace])
        needed = set(body.nodes)
        # A gradient that the call only leaves behind is no state.
        states = [state for state in trace.state if state.gradient_of is None or state.input in needed]
        copies = []
        for state in states:
            tensor: Any = state.fetch() if state.gradient_of is None else state.gradient_of.grad
            value = wrap(stop_gradient(read(tensor)), StreamPosition if isinstance(tensor, StreamPosition) else Tensor)
            copies.append(
                Parameter(value, is_leaf(read(tensor)))
                if isinstance(tensor, Parameter) or is_leaf(read(tensor))
                else value
            )

    with Graph() as graph:
        values: dict[Node, Node] = {}
        inputs = feed_names(function, arguments)
        for name, slot in zip(inputs, arguments.inputs.values()):
            values[body.inputs[slot]] = node = marks.feed(name, *body.inputs[slot].type)
            graph.names[name], graph.leaves[node] = node, None
        for state, copy in zip(states, copies):
            values[state.input] = graph.node(copy)
            if state.gradient_of is None and (name := names.of(state.tensor, "")):
                graph.names.setdefault(name, values[state.input])
        binder = Binder(Sizes({}))
        for node in body.nodes:
            if node.value is not None:
                values[node] = stop_gradient(node)
            elif node not in values:
                values[node] = binder.apply(node, tuple(values[operand] for operand in node.inputs))
        firsts, graph.effects[:] = list(graph.effects), []
        trains = False
        for position, state in enumerate(states):
            if (final := _final_value(caller, trace, state)) is not None:
                firsts.append(apply_symbolic(marks.ASSIGN, (values[final],), {"variable": position}))
                trains = trains or is_leaf(state.input)
        # The loss of a training step belongs to weights that are gone.
        results = [
            stop_gradient(values[node]) if trains else values[node] for node in body.outputs[: trace.result_count]
        ]
    return Function(graph, inputs, trace.returned.fill(Call([graph.adopt(node) for node in results])), firsts)
