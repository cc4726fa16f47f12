"""One trace tied to its state: putting tensors in the slots of native code, and doing to Python what the trace did."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.backends.executable import Executable
from gradkiln.core import devices, dtypes
from gradkiln.core.body import Body
from gradkiln.core.context import AUTOGRAD
from gradkiln.core.memory import allocate
from gradkiln.core.node import Node, constant, evaluated_call, result, stop_gradient
from gradkiln.primitives.control.calls import CALL, Runner
from gradkiln.primitives.control.host import OtherPath
from gradkiln.staging.aliasing import Writes
from gradkiln.staging.arguments import Kind, entries, refill
from gradkiln.staging.branches import with_guards_in_order
from gradkiln.staging.natives import Natives
from gradkiln.staging.padding import Fit, Padding
from gradkiln.staging.python.namespace import Namespace, is_plain, is_same
from gradkiln.staging.python.places import Memory, holds
from gradkiln.staging.python.watcher import watch
from gradkiln.staging.scope import State, members
from gradkiln.staging.sized_runners import Runners
from gradkiln.staging.templates import Call, Template
from gradkiln.staging.trace import Trace
from gradkiln.tensors.alarms import Alarm, alarms_of, ring
from gradkiln.tensors.cell import Cell, holding_all, in_order, ring_cell
from gradkiln.tensors.scope import ABSENT, attributes
from gradkiln.tensors.sharing import root_of
from gradkiln.tensors.stateful import announce_attribute
from gradkiln.tensors.tensor import Tensor, as_leaf, device_of, is_leaf, own_grad, read, rebind, wrap
from gradkiln.tensors.writing import assign, require_writable, unshare

MISS: Any = object()
"""What a version returns for a call that it does not serve."""


class Binding:
    """It holds modules and other owners only weakly, so that they can go and take it with them."""

    def __init__(self, trace: Trace, natives: Natives, derived: Natives, names: Namespace) -> None:
        self.alarm = Alarm(keeps_nodes=bool(trace.differentiable))
        self.is_reusable = trace.is_reusable
        self.runs = 0  # Of those that were not direct.
        arguments, tensors = trace.arguments, [state.tensor for state in trace.state]
        self._has_gpu_argument = any(devices.is_on_gpu(node.value) for node in arguments.nodes)
        compiled = with_guards_in_order(trace.padded or trace.body)
        self.use = natives.find(compiled, trace.updates, self._device_for(tensors))
        self.link, self.branches_at = trace.link, [guard.source for guard in trace.guards]
        if self.link is not None:
            self.link.engine = derived.function
        self.executable = self.use.native.executable
        self.argument_count = trace.argument_count
        self.padding = Padding(trace.sizes, trace.body, trace.result_count) if trace.sizes else None
        self.locks = in_order([self.use.native.turn, *[self._cell(tensor).ranked for tensor in tensors]])
        self._writes = Writes(trace)
        self.written: set[Tensor] = set()  # As of the last call, like the next two.
        self.state_nodes: tuple[Node, ...] = ()
        self._bound: dict[int, Any] = {}  # What each slot of state was filled from.

        self._state = [
            (None, state) if state.owner is None else (names.hold(state.owner), _without_objects(state))
            for state in trace.state
        ]
        self._kinds = [type(tensor) for tensor in tensors]
        self._default_float = dtypes.default_float()
        self._attributes = [(names.hold(owner), name, _mark(names, name, own)) for owner, name, own in trace.attributes]
        self._classes = {names.hold(owner): type(owner) for owner, _, _ in trace.attributes}
        self._rebound, self._rebound_arguments = trace.rebound, trace.rebound_arguments
        self._lengths = [(names.hold(owner), name, length) for owner, name, length in trace.tuple_lengths]
        self._containers = [(place.holder, place.identities(names)) for place in trace.watcher.reach.announced]
        self._stores = [(names.hold(owner), name, template) for owner, name, template in trace.stores]
        parts: list[tuple[Any, Any]] = [entry[:2] for entry in (*trace.attributes, *trace.stores)]
        parts += [(state.owner, state.name) for state in trace.state if state.owner is not None]
        parts += [(owner, None) for owner, _ in (*parts, *self._containers, (dtypes, None))]
        self._groups = [alarms_of(owner, name) for owner, name in {(id(own[0]), own[1]): own for own in parts}.values()]

        places = trace.watcher.reach.places.values()
        self._outer_arrays = [names.hold(place.holder) for place in places if type(place) is Memory]
        self._arrays = [position for position, kind in enumerate(arguments.kinds) if kind is Kind.ARRAY]
        self._arrays = [position for position in self._arrays if position not in trace.twins]
        self._copied = (
            set(range(self.argument_count))
            - {slot for position, slot in arguments.inputs.items() if arguments.kinds[position] is Kind.TENSOR}
            - set(arguments.gradients.values())
        )
        self._gradients_before, self._gradients_after = trace.gradients_before, trace.gradients_after
        self._gradients_pinned, self._gradient_values = trace.gradients_pinned, trace.gradient_values
        self._row_cells = trace.row_cells
        self._argument_writes, self._argument_flags = trace.argument_writes, trace.argument_flags
        self._argument_gradients, self._container_writes = trace.argument_gradients, trace.container_writes
        self._escapes, self._returned, self._differentiable = trace.escapes, trace.returned, trace.differentiable
        self._owners = {*trace.gradients_before, *trace.gradients_after, *trace.gradients_pinned}
        body = trace.body
        outputs = [body.outputs[index] for index in trace.differentiable]
        self._runner = Runner(Body(body.inputs, outputs, body.effects), derived.function, watch)
        self._runners = Runners(self._runner, trace.sizes) if trace.sizes else None

    def __del__(self) -> None:
        self.alarm.listen(())
        if runners := getattr(self, "_runners", None):
            runners.forget()
        if hasattr(self, "use"):
            self.use.let_go(self.alarm, keeps_arena=not self.is_reusable)

    def _cell(self, tensor: Tensor) -> Cell:
        root = root_of(tensor)
        return root._cell or vars(root).setdefault("_cell", Cell(self.use.native.turn))

    def _device_for(self, tensors: list[Tensor]) -> str:
        """A function runs on the GPU if anything that it reads is there."""
        on_gpu = devices.in_use and (self._has_gpu_argument or devices.CUDA in map(device_of, tensors))
        return devices.CUDA if on_gpu else devices.CPU

    def _fetch(self) -> list[Any]:
        return [state.tensor if owner is None else state.found_on(owner()) for owner, state in self._state]

    def _attributes_hold(self) -> bool:
        for owner, name, (identity, plain) in self._attributes:
            if name == "__dict__":
                if [(entry, id(value)) for entry, value in members(owner())] != identity:
                    return False
            elif id(value := attributes(owner()).get(name, ABSENT)) != identity and not is_same(value, plain):
                return False
        return (
            dtypes.default_float() == self._default_float
            and all(type(owner()) is kind for owner, kind in self._classes.items())
            and all(holds(holder, identities) for holder, identities in self._containers)
            and all(
                type(value := attributes(owner()).get(name)) is tuple and len(value) == length
                for owner, name, length in self._lengths
            )
        )

    def _state_holds(self, tensors: list[Any]) -> bool:
        states = [state for _, state in self._state]
        return (
            all(_has_gradient(tensor) == had for tensor, had in self._gradients_before.items())
            and all(tensor._grad is gradient for tensor, gradient in self._gradients_pinned.items())
            and all(map(_matches, states, self._kinds, tensors))
            and self._device_for(tensors) == self.executable.device
            and all(state.gradient_of is None or state.gradient_of._grad_cell is state.tensor for state in states)
            and {self._cell(tensor).ranked for tensor in tensors} <= set(self.locks)
        )

    def serves(self, leaves: Sequence[Any], containers: Any = (), values: Any = ()) -> Any:
        """Anything but `MISS` if a call with these arguments could run now."""
        tensors = self._fetch()
        fits = self._attributes_hold() and self._state_holds(tensors) and not self._writes.aliased(tensors, leaves)
        return values if fits else MISS

    def run(
        self, leaves: Sequence[Any], containers: Sequence[Any], values: Sequence[Any], is_first: bool = False
    ) -> Any:
        """A call in all generality. `values` has a node or an array for each input that is not state.

        The first call belongs to the trace, and so holds whatever that has changed.
        """
        return holding_all(self.locks, self._run_in_turn, leaves, containers, values, is_first)

    def _run_in_turn(self, leaves: Sequence[Any], containers: Any, values: Sequence[Any], is_first: bool) -> Any:
        alarm, executable = self.alarm, self.executable
        if executable.is_running:
            raise RuntimeError("jit: a host callback called the compiled function that it belongs to; call another")
        if (link := self.link) is not None:
            link.prepare()
        is_ready, tensors = alarm.is_ready, self._fetch()
        if not is_ready:
            alarm.has_rung = False
            if self.is_reusable:
                cells = [self._cell(tensor) for tensor in (*tensors, *self._owners) if isinstance(tensor, Tensor)]
                alarm.listen(self._groups + [cell.alarms for cell in cells])
            # What the function itself has changed must not stop the call that it was traced for.
            alarm.has_rung = not self._attributes_hold()
            if (alarm.has_rung and not is_first) or not self._state_holds(tensors):
                return MISS
        if not is_first and (self._writes.tensors or not is_ready) and self._writes.aliased(tensors, leaves):
            return MISS
        self._check_arguments(leaves, [] if is_ready else tensors)
        alarm.is_ready = False
        nodes = [value if type(value) is Node else constant(np.asarray(value)) for value in values]
        if not is_ready:
            for number in self._rebound:
                unshare(tensors[number])
            self._adopt_gradients()
            self.written = self._writes.roots(tensors)
        operands = self._operands(nodes, tensors) if self._differentiable else ()
        if not is_ready or self._differentiable:
            self._bind(tensors)
        given = {slot: node.value for slot, node in enumerate(nodes)}
        fit = self._pad(given)
        padded = self.padding.results if self.padding else {}
        arrays = [
            padded[index] if index in padded else executable.empty(*type_)
            for index, type_ in enumerate(executable.result_types)
        ]
        for slot, array in given.items():
            if slot in self.use.slots:  # A callback may refill the caller's array.
                executable.point(
                    self.use.slots[slot], array.copy() if executable.calls_host else executable.contiguous(array)
                )
        executable.point_all(dict(enumerate(arrays, len(executable.body.inputs))))
        contents = {number: entries(containers[number]) for number in self._container_writes}

        def finish() -> Call:
            dense = [fit.results[index].copy() if index in padded else own for index, own in enumerate(arrays)]
            call = Call([wrap(constant(array)) for array in dense], leaves, containers, tensors, fit.sizes)
            if self._differentiable:
                self.state_nodes = operands[self.argument_count :]
                self.attach_derivative(operands, call.results, fit.sizes)
            if link is not None:
                link.commit(call, started)
            self._commit(call, contents)
            return call

        # Ctrl-C is raised as native code returns, with the state already updated. The rest must then be done too,
        # so the status is stored without a step of Python in between.
        statuses: list[int] = []
        started = None if link is None else link.start(leaves)
        try:
            statuses.extend(map(operator.call, [executable.call]))
            if statuses[0]:
                executable.raise_failure(statuses[0])
            call = finish()
        except BaseException as error:
            if statuses == [0] and not isinstance(error, Exception):
                finish()
            elif statuses != [0] and link is not None:
                link.abandon(started)
            if isinstance(error, OtherPath):
                alarm.is_ready = not (alarm.has_rung or is_first)
                return MISS
            raise
        self.runs += 1
        alarm.is_ready = not (alarm.has_rung or is_first)  # So the second call is counted.
        return self._returned.fill(call)

    def _pad(self, given: dict[int, Any]) -> Fit:
        """Put padded arrays in the places of those whose sizes vary, and add the sizes."""
        if self.padding is None:
            return Fit({}, [], {})
        fit = self.padding.enter(*[given[slot] for slot in self.padding.inputs])
        given |= self.padding.inputs | self.padding.numbers
        return fit

    def attach_derivative(self, operands: tuple[Node, ...], results: list[Any], sizes: Any = None) -> None:
        """Put the differentiable results on the tape, as one operation that a derivative will run again."""
        values = [results[index]._node.value for index in self._differentiable]
        runner = self._runners.at(sizes) if self._runners else self._runner
        call = evaluated_call(CALL, operands, runner.params, values)
        for place, index in enumerate(self._differentiable):
            results[index]._node = result(call, place)

    def input_values(self, values: Sequence[Any]) -> list[np.ndarray]:
        """What a call now would read, slot by slot."""
        self._adopt_gradients()
        arrays = [value.value if type(value) is Node else np.asarray(value) for value in values]
        arrays += [read(tensor).value for tensor in self._fetch()]
        self._pad(given := dict(enumerate(arrays)))
        for relay, callback in zip(self.use.native.relays, self.use.callbacks):
            relay.target = relay.target or callback
        return [given[slot] for slot in self.use.slots] + self.use.constants

    def _check_arguments(self, leaves: Sequence[Any], state: list[Tensor]) -> None:
        """Refuse, before anything changes, a write to an argument that would fail or be lost afterwards."""
        for position in self._argument_writes:
            argument = leaves[position]
            if isinstance(argument, Tensor):
                require_writable(argument)
                continue
            others = [leaves[other] for other in self._arrays if other != position]
            if not isinstance(argument, np.ndarray) or not argument.flags.writeable:
                problem = f"a {type(argument).__name__} that it cannot write to; pass a tensor or a writable array"
            elif any(np.shares_memory(argument, other) for other in (*others, *[own() for own in self._outer_arrays])):
                problem = "an array that shares memory with another that it uses; pass a copy"
            else:
                continue
            raise ValueError(f"jit: the function changes an argument in place, but got {problem}")
        if self.executable.device != devices.CPU:
            for tensor in [leaves[position] for position in self._writes.tensors] + state:
                if device_of(tensor) == devices.CPU and tensor.shape:
                    devices.require_movable("jit", read(tensor))

    def _adopt_gradients(self) -> None:
        """Move each gradient that the function reads into the cell where it expects it."""
        for _, state in self._state:
            owner = state.gradient_of
            if owner is not None and self._gradients_before.get(owner) and owner._grad is not state.tensor:
                gradient = own_grad(owner)
                assert gradient is not None
                rebind(state.tensor, stop_gradient(read(gradient)))

    def _operands(self, nodes: list[Node], tensors: list[Tensor]) -> tuple[Node, ...]:
        """The values that a later derivative will recompute from, safe from later writes."""
        kept = [constant(node.value.copy()) if slot in self._copied else node for slot, node in enumerate(nodes)]
        return (*kept, *map(read, tensors))

    def _bind(self, tensors: list[Tensor]) -> None:
        executable = self.executable
        if self.use.native.user is not self.alarm:
            self.use.take_over(self.alarm)
            self._bound.clear()
        for number, ((_, state), tensor) in enumerate(zip(self._state, tensors), self.argument_count):
            if (slot := self.use.slots.get(number)) is not None:
                source = _claim(tensor, executable, writing=state.final is not None)
                if self._bound.get(slot) is not source:
                    executable.point(slot, executable.contiguous(source))
                    self._bound[slot] = source

    def _commit(self, call: Call, contents: dict[int, Any]) -> None:
        """Do what the function does to Python objects. Doing it twice does no harm."""
        results, leaves = call.results, call.leaves
        for tensor, index, is_a_leaf in self._escapes:
            node = None if index < 0 else read(results[index])
            tensor._scope, tensor._node = None, as_leaf(node, tensor) if node is not None and is_a_leaf else node
            if index >= 0:
                results[index] = tensor
        for (_, state), tensor in zip(self._state, call.state):
            if state.result is not None:
                rebind(tensor, read(results[state.result]))
            elif state.final is not None and tensor._cell.requires_grad != _stays_a_parameter(state):
                tensor._cell.requires_grad = not tensor._cell.requires_grad
                ring_cell(tensor)
        gradients = {tensor: tensor._grad_cell if there else None for tensor, there in self._gradients_after.items()}
        gradients |= self._row_cells
        gradients |= {tensor: template.fill(call) for tensor, template in self._gradient_values.items()}
        for tensor, gradient in gradients.items():
            if tensor._grad is not gradient:
                tensor._grad = gradient
                ring_cell(tensor)
        for owner, name, template in self._stores:
            value, old = template.fill(call), attributes(owner()).get(name, ABSENT)
            if value is not ABSENT:
                attributes(owner())[name] = value
            elif old is not ABSENT:
                del attributes(owner())[name]
            announce_attribute(owner(), name, old)
        for position in self._rebound_arguments:
            unshare(leaves[position])
        for position, index in self._argument_writes.items():
            if isinstance(leaves[position], Tensor):
                assign(leaves[position], read(results[index]))
            else:
                leaves[position][...] = results[index].numpy()
        for position, wanted in self._argument_flags.items():
            if isinstance(leaves[position], Tensor):
                leaves[position].requires_grad_(wanted)
        for position, found in self._argument_gradients.items():
            leaves[position].grad = None if found is None else results[found]
        for number, after in self._container_writes.items():
            old = contents[number]
            new = {key: own.fill(call) if isinstance(own, Template) else old[own] for key, own in after.items()}
            refill(call.containers[number], new)


def _without_objects(state: State) -> State:
    return dataclasses.replace(state, tensor=None, owner=None)  # type: ignore[arg-type]


def _mark(names: Namespace, name: str, value: Any) -> tuple[Any, Any]:
    """An attribute's identity, and its value if an equal one will do."""
    if name == "__dict__":
        return [(entry, id(names.hold(member)())) for entry, member in value], None
    return id(names.hold(value)()), value if is_plain(value) else MISS


def _has_gradient(tensor: Tensor) -> bool | None:
    """None for one with a graph, which no cell can hold."""
    gradient = tensor._grad
    if gradient is None or gradient._is_reused:
        return gradient is not None
    return None if read(gradient).tracked else True


def _matches(state: State, kind: Any, tensor: Any) -> bool:
    if tensor.__class__ is not kind:
        return False
    node, expected = tensor._node, state.input
    if node is None and tensor._view is None:
        cell = tensor._cell
        return expected.type == (cell.storage.shape, cell.storage.dtype) and cell.requires_grad == expected.tracked
    node = node or read(tensor)
    return (
        node.value is not None
        and node.type == expected.type
        and node.tracked == expected.tracked
        and is_leaf(node) == is_leaf(expected)
    )


def _stays_a_parameter(state: State) -> bool:
    node = state.input if state.final is None else state.final
    return bool(node.tracked & AUTOGRAD) and is_leaf(node)


def _claim(tensor: Tensor, executable: Executable, *, writing: bool) -> np.ndarray:
    """The array that holds the tensor's value for compiled code. For `writing`, the tensor gives up its own."""
    if tensor._view is not None:
        read(root_of(tensor))  # Whoever next writes to the root then rings the alarm.
        array = read(tensor).value
        if root_of(tensor)._foreign and not array.flags.c_contiguous:
            raise ValueError("jit: state that shares memory (copy=False) must be contiguous; use a copy")
        return array
    cell, node = tensor._cell, tensor._node
    assert cell is not None
    if node is None:
        assert cell.storage is not None
        return cell.storage
    if tensor._foreign:
        flags = node.value.flags
        if not flags.c_contiguous or (writing and not getattr(flags, "writeable", True)):
            raise ValueError("jit: state that shares memory (copy=False) must be contiguous and writable; use a copy")
        return node.value
    if cell.storage is None and not writing and node.shape:  # A number has storage, to be changed cheaply.
        return node.value
    # Step counts and the random counter stay on the CPU, where other functions use them too.
    device = executable.device if node.shape else devices.device_of(node.value)
    storage = cell.storage
    if storage is None or (storage.shape, storage.dtype) != node.type or devices.device_of(storage) != device:
        cell.storage, cell.current = (allocate if device == devices.CPU else executable.empty)(*node.type), False
        ring(cell.alarms)
    assert cell.storage is not None
    if not cell.current:
        cell.storage[...] = devices.moved(node.value, device)
        cell.current, cell.requires_grad = True, is_leaf(node)
    if writing:
        tensor._node, tensor._scope = None, None
        ring(cell.alarms)  # Another function may be holding that node as the tensor's value.
        if tensor._family is not None:
            tensor._family.outdate()
    return cell.storage
