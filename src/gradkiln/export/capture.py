"""Tracing several functions over one set of tensors, and sorting those into constants and state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from gradkiln.core import dim
from gradkiln.core.basics import zeros
from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import pristine
from gradkiln.core.devices import CPU, moved
from gradkiln.core.dtypes import is_half
from gradkiln.core.node import Node, constant, describe_type
from gradkiln.core.shapes import Shape
from gradkiln.export.limits import Limits
from gradkiln.export.sized_tracing import padded, trace_with_request
from gradkiln.formats.ports import LoadedModule
from gradkiln.graph.modes import check_mode
from gradkiln.graph.naming import StateNames, argument_names, result_names
from gradkiln.staging.arguments import Arguments, flatten, is_number, is_opaque_in_a_file
from gradkiln.staging.guests import bridge
from gradkiln.staging.python.namespace import is_same
from gradkiln.staging.scope import State
from gradkiln.staging.sizing import Request
from gradkiln.staging.templates import Template
from gradkiln.staging.trace import Trace
from gradkiln.staging.tracing import trace_for_a_file
from gradkiln.tensors.operands import Parameter, Scalar
from gradkiln.tensors.scope import attributes
from gradkiln.tensors.sharing import root_of
from gradkiln.tensors.tensor import Tensor, own_grad, value_of, wrap
from gradkiln.tensors.writing import assign


class Call(NamedTuple):
    function: Callable[..., Any]
    examples: tuple[Any, ...]
    request: Request | None  # The axes that vary.


@dataclass(eq=False)
class Variable:
    """An argument, a result, a weight or state. `value` is its example, or its first value, in the type C has."""

    name: str
    kind: Literal["size", "input", "changed", "output", "weight", "state"]
    value: np.ndarray
    is_number: bool = False  # A Python float, which has no type of its own.
    put_back: Callable[[np.ndarray], None] | None = None  # Of state: gives Python's tensor a new value.
    is_setting: bool = False  # A learning rate or a random key.
    earlier_dtype: np.dtype | None = None  # Of a number in the state: its type in release 0.1.0, if that was another.
    varying: Shape = ()  # Of an argument or a result with run-time sizes: its shape in terms of those.
    quantization: tuple[float, int] | None = None  # Of an argument or a result in bytes: their scale and zero point.


@dataclass(eq=False)
class Function:
    """`body` takes `inputs` and gives `outputs`. A variable that is in both is updated in place."""

    name: str
    body: Body
    inputs: list[Variable]
    outputs: list[Variable]
    fixed: list[str]  # The arguments that are constants, as text.
    limits: Limits | None = None  # With run-time sizes. The body is then for their maxima.

    @property
    def parameters(self) -> list[Variable]:
        """What the caller passes, besides the weights, the state and the workspace."""
        return [own for own in dict.fromkeys(self.inputs + self.outputs) if own.kind not in ("weight", "state")]

    @property
    def reads_state(self) -> bool:
        return any(variable.kind == "state" for variable in self.inputs)

    @property
    def writes_state(self) -> bool:
        return any(variable.kind == "state" for variable in self.outputs)


def _trace(
    function: Callable[..., Any],
    examples: tuple[Any, ...],
    request: Request | None = None,
    changing: Iterable[Tensor] = (),
) -> Trace:
    def stand_alone(leaf: Any) -> Any:
        """An example gives a type and a value. Its gradient, and its being state as well, mean nothing in C."""
        if (torch := bridge()) is not None and torch.is_on_the_cpu(leaf) and torch.can_be_an_input(leaf):
            return leaf.detach().contiguous().clone().requires_grad_(leaf.requires_grad)
        if not isinstance(leaf, Tensor) or isinstance(leaf, Parameter | Scalar):
            return leaf
        return wrap(constant(value_of("export_c", leaf))).requires_grad_(leaf.requires_grad)

    leaves, structure = flatten(examples, is_opaque_in_a_file)
    arguments = Arguments(structure.unflatten(map(stand_alone, leaves)), {})
    trace = trace_for_a_file("export_c", function, arguments, changing)
    return trace if request is None else trace_with_request(function, trace.arguments, request, changing)


@contextmanager
def _with_zero_gradients(tensors: set[Tensor]) -> Iterator[None]:
    for tensor in tensors:
        tensor.grad = wrap(zeros(tensor.shape, tensor.dtype))
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.grad = None


def _trace_all(calls: Sequence[Call]) -> list[Trace]:
    """A gradient that one call leaves for another is always there in C: zeros stand for None."""
    traces = [_trace(*call) for call in calls]
    viewed = {root_of(state.tensor) for trace in traces for state in trace.state if state.tensor._view is not None}
    if changing := viewed & {state.tensor for trace in traces for state in trace.state if state.final is not None}:
        traces = [_trace(*call, changing) for call in calls]  # One function reads a view of what another writes.
    left_behind = set[Tensor]().union(*[trace.notes.left_behind for trace in traces])
    if any(trace.notes.taken_as_absent & left_behind for trace in traces):
        raise ValueError(
            "export_c: a call would find the gradients that an earlier one leaves, but PyTorch's parameters have none "
            "now. Start the step with zero_grad(); or to gather gradients over calls, run backward() once first"
        )
    absent: set[Tensor] = set()
    while True:  # Each round adds at least one of finitely many tensors.
        left = {tensor for trace in traces for tensor, there in trace.gradients_after.items() if there}
        missed = {tensor for trace in traces for tensor, there in trace.gradients_before.items() if not there}
        if not left & missed - absent:
            return traces
        absent |= left & missed
        with _with_zero_gradients(absent):
            traces = [_trace(*call, changing) for call in calls]


def _stored_results(template: Template) -> dict[int | None, int] | None:
    """For a stored tensor or tuple of tensors: from each one's index, or None, to its result."""
    value = template.structure.unflatten(range(len(template.leaves)))
    if not template.leaves or len(template.results) < len(template.leaves):
        return None
    if type(value) is int:
        return {None: template.results[0]}
    return dict(enumerate(template.results.values())) if value == tuple(range(len(template.leaves))) else None


def _put_attribute(owner: Any, name: str, index: int | None, count: int, array: np.ndarray) -> None:
    value: Any = wrap(constant(array))
    if index is not None:
        held = attributes(owner).get(name)
        entries = held if type(held) is tuple and len(held) == count else (None,) * count
        value = (*entries[:index], value, *entries[index + 1 :])
    setattr(owner, name, value)


class _Capture:
    def __init__(self, calls: Mapping[str, Call], separate_weights: bool) -> None:
        self.calls, self.separate_weights = calls, separate_weights
        self.weights: dict[int, Variable] = {}
        self.traces = _trace_all(list(calls.values()))
        self.names = StateNames([call.function for call in calls.values()], self.traces)
        self.state: dict[Any, Variable] = {}
        self.stored = {(id(owner), name) for trace in self.traces for owner, name, _ in trace.stores}
        self.read_gradients = {
            state.gradient_of
            for trace in self.traces
            for used in [set(trace.body.nodes)]
            for state in trace.state
            if state.gradient_of is not None and state.input in used
        }
        read = {
            own.tensor
            for trace in self.traces
            for used in [set(trace.body.nodes)]
            for own in trace.state
            if own.input in used
        }
        self.unread = set[Tensor]().union(*[trace.notes.gradients for trace in self.traces]) - read
        self.writes = [dict(self._writes(name, trace)) for name, trace in zip(calls, self.traces)]
        for trace in self.traces:
            for state in trace.state:
                if state.tensor in self.names.settings:
                    self._tensor_variable(state)

    def _key(self, state: State) -> Any:
        """An attribute that some function assigns is state of its own, whatever else holds its tensor now."""
        if state.gradient_of is not None:
            return "gradient", id(state.gradient_of)
        return (
            (id(state.owner), state.name, state.index)
            if (id(state.owner), state.name) in self.stored
            else id(state.tensor)
        )

    def _tensor_variable(self, state: State) -> Variable:
        tensor, key = state.tensor, self._key(state)
        if key not in self.state:
            value = value_of("export_c", tensor)
            self.state[key] = Variable(
                self.names.of(tensor),
                "state",
                value.copy(),
                isinstance(tensor, Scalar),
                lambda array: assign(tensor, constant(array.astype(value.dtype))),
                tensor in self.names.settings,
            )
        return self.state[key]

    def _gradient_variable(self, tensor: Tensor) -> Variable:
        first = Variable(
            f"{self.names.of(tensor)}.grad",
            "state",
            _gradient_value(tensor),
            put_back=lambda array: setattr(tensor, "grad", wrap(constant(array))),
        )
        return self.state.setdefault(("gradient", id(tensor)), first)

    def _writes(self, function: str, trace: Trace) -> Iterator[tuple[Variable, Node]]:
        for state in trace.state:
            if state.final is None or state.tensor in self.unread:
                continue
            if state.gradient_of is None:
                yield self._tensor_variable(state), state.final
            elif state.gradient_of in self.read_gradients:
                yield self._gradient_variable(state.gradient_of), state.final
        for tensor, there in trace.gradients_after.items():
            if not there and tensor in self.read_gradients:
                yield self._gradient_variable(tensor), zeros(tensor.shape, tensor.dtype)
        for owner, name, template in trace.stores:
            yield from self._stores(function, trace, owner, name, template)

    def _stores(
        self, function: str, trace: Trace, owner: Any, name: str, template: Template
    ) -> Iterator[tuple[Variable, Node]]:
        action = f"export_c: {function!r} assigns {type(owner).__name__}.{name}"
        guards = [
            value for own in self.traces for holder, key, value in own.attributes if holder is owner and key == name
        ]
        readers = [state for own in self.traces for state in own.state if state.owner is owner and state.name == name]
        if not template.results:
            value = template.structure.unflatten(template.leaves)
            if readers or not all(is_same(value, guard) for guard in guards):
                raise ValueError(
                    f"{action} = {value!r:.40}, and an exported function reads another value there. Only tensors can "
                    "change in C: keep a tensor in it, or have every function set it before use (as with train() "
                    "and eval())"
                )
            return
        results = _stored_results(template)
        if results is None or guards:
            raise ValueError(
                f"{action}, which can be state in C only if it holds a tensor, or a tuple of tensors, both before "
                "and after the call; start it as zeros of the right shapes, not as None or a list"
            )
        before = {state.index: value_of("export_c", state.tensor) for state in readers}
        for index, result in results.items():
            node = trace.body.outputs[result]
            if dim.has_dims(node.shape):
                raise ValueError(
                    f"{action}, a {describe_type(*node.type)}, but state in C has a fixed size; return that tensor, "
                    "or allocate it for the maxima and write into it"
                )
            variable = self.state.setdefault(
                (id(owner), name, index),
                Variable(
                    self.names.of_attribute(owner, name, index),
                    "state",
                    before[index].copy() if index in before else np.zeros(*node.type),
                ),
            )
            found = variable.value.shape, variable.value.dtype
            if found != node.type or (before and before.keys() != results.keys()):
                raise ValueError(
                    f"{action}, changing its layout or type ({describe_type(*found)} to {describe_type(*node.type)}), "
                    "but state in C has a fixed size; allocate it whole and write into it"
                )
            variable.put_back = lambda array, index=index: _put_attribute(owner, name, index, len(results), array)
            yield variable, node

    def function(self, name: str, trace: Trace, writes: dict[Variable, Node]) -> Function:
        arguments = trace.arguments
        names = iter(argument_names(*self.calls[name][:2]))
        inputs: dict[Node, Variable] = {}
        outputs = dict(_results(name, trace))
        if isinstance(model := self.calls[name].function, LoadedModule):
            names = iter([port.name for port in model.inputs])
            for variable, port in zip(outputs, model.outputs):
                variable.name = port.name
        fixed = []
        for position, leaf in enumerate(arguments.leaves):
            own = next(names)
            if position in arguments.inputs:
                slot, changed = arguments.inputs[position], position in trace.argument_writes
                variable = Variable(
                    own, "changed" if changed else "input", moved(arguments.nodes[slot].value, CPU), is_number(leaf)
                )
                variable.varying = _varying(trace.body.inputs[slot])
                inputs[trace.body.inputs[slot]] = variable
                if changed:
                    outputs[variable] = trace.body.outputs[trace.argument_writes[position]]
            elif isinstance(leaf, int | str):
                fixed.append(f"{own} = {leaf!r:.60}")
        outputs |= writes
        if not outputs and not trace.body.effects:
            raise ValueError(f"export_c: {name!r} returns no tensor and changes no state; return what it computes")

        whole = Body(trace.body.inputs, outputs.values(), trace.body.effects)
        used, values = set(whole.nodes), {}
        for state in trace.state:
            if state.input in used and self._key(state) in self.state:
                inputs[state.input] = self.state[self._key(state)]
            elif state.gradient_of is not None:
                values[state.input] = constant(_gradient_value(state.gradient_of))
            elif (self.separate_weights or is_half(state.input.dtype)) and not isinstance(state.tensor, Scalar):
                weight = Variable("", "weight", value_of("export_c", state.tensor))
                inputs[state.input] = self.weights.setdefault(id(state.tensor), weight)
            else:
                values[state.input] = constant(value_of("export_c", state.tensor).copy())
        sizes, limits, originals = [], None, whole.inputs
        if trace.sizes is not None:
            whole, limits = padded(name, trace, whole, functools.partial(_trace, self.calls[name].function))
            sizes = [Variable(size, "size", np.array(value, np.int64)) for size, value in limits.example.items()]
        variables = list(dict.fromkeys([*sizes, *inputs.values(), *writes]))

        def bound(*nodes: Node) -> list[Node]:
            """Weights become constants, so whatever is computed from them alone is computed now."""
            given = dict(zip(variables, nodes))
            own = [given[inputs[node]] if node in inputs else values[node] for node in originals]
            return whole(*own, *[given[size] for size in sizes])

        with pristine(recording=0):
            body = trace_body([(padded_shape(own, limits), own.value.dtype) for own in variables], bound)
        return Function(name, body, variables, list(outputs), fixed, limits)


def _varying(node: Node) -> Shape:
    return node.shape if dim.has_dims(node.shape) else ()


def padded_shape(variable: Variable, limits: Limits | None) -> Shape:
    """The shape that the kernels work on."""
    return dim.bind(variable.varying, limits.most) if limits and variable.varying else variable.value.shape


def _gradient_value(tensor: Tensor) -> np.ndarray:
    gradient = own_grad(tensor)
    return np.zeros(tensor.shape, tensor.dtype) if gradient is None else value_of("export_c", gradient).copy()


def _results(function: str, trace: Trace) -> Iterator[tuple[Variable, Node]]:
    returned = trace.returned
    for position, name in enumerate(result_names(returned.structure)):
        if position not in returned.results:
            raise TypeError(
                f"export_c: {function!r} returns {returned.leaves[position]!r:.60} as {name}, which C cannot give "
                "back; return only tensors"
            )
        node = trace.body.outputs[returned.results[position]]
        shape = node.shape if trace.sizes is None else dim.bind(node.shape, trace.sizes.bounds)
        # Padding refuses a function whose result would have a negative size at the maxima.
        example = np.zeros([max(size, 0) for size in shape], node.dtype)
        yield Variable(name, "output", example, varying=_varying(node)), node


def _note_quantization(model: Any, function: Function) -> None:
    """A loaded or quantised model has it under its own names for its inputs, which C may not share."""
    if isinstance(grids := getattr(model, "quantization", None), dict):
        inputs = [own for own in function.parameters if own.kind == "input"]
        names = {own: port.name for own, port in zip(inputs, getattr(model, "inputs", ()))}
        for variable in function.parameters:
            if variable.value.itemsize == 1:
                variable.quantization = grids.get(names.get(variable, variable.name))


def capture(calls: Mapping[str, Call], separate_weights: bool) -> tuple[list[Function], list[Variable]]:
    """The functions, and the state that they share: whatever one of them writes. Nothing in Python is changed."""
    found = _Capture(calls, separate_weights)
    for call, trace in zip(calls.values(), found.traces):
        check_mode("export_c", trace, functools.partial(_trace, *call), found.traces)
    functions = [found.function(*entry) for entry in zip(calls, found.traces, found.writes)]
    for call, function in zip(calls.values(), functions):
        _note_quantization(call.function, function)
    used = {variable for function in functions for variable in function.inputs}
    state = [variable for variable in found.state.values() if variable in used]
    taken: set[str] = {"__metadata__"}
    for variable in state:
        stem, count = variable.name, 1
        while variable.name in taken:
            count += 1
            variable.name = f"{stem}{count}"
        taken.add(variable.name)
    return functions, state
