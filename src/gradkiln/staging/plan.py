"""The call plan: Python written for one version, which tests a call's arguments and the guards, and then runs it.

If nothing has changed and nothing is left to do afterwards it calls native code itself. Otherwise the binding does.
"""

from __future__ import annotations

import itertools
import math
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.backends.executable import NOT_CONTIGUOUS
from gradkiln.core.context import context
from gradkiln.core.devices import CPU
from gradkiln.core.node import constant
from gradkiln.primitives.control.host import OtherPath
from gradkiln.staging.arguments import Kind, is_mutable
from gradkiln.staging.binding import MISS, Binding
from gradkiln.staging.habits import is_float_value
from gradkiln.staging.python.namespace import Namespace
from gradkiln.staging.stand_ins.inputs import Formula
from gradkiln.staging.templates import Call
from gradkiln.staging.trace import Trace
from gradkiln.tensors import tree
from gradkiln.tensors.lenses import is_contiguous
from gradkiln.tensors.operands import array_from
from gradkiln.tensors.sharing import layout_of, root_of
from gradkiln.tensors.tensor import Tensor, is_leaf, own_grad, read

Plan = Callable[..., Any]
"""(positional, keywords, None) -> the result or `MISS`. A function in the place of None takes that of `Binding.run`."""

_REUSED_BYTES = 1 << 14
_PROBE = [object()]
_UNSHARED = sys.getrefcount(_PROBE[0])
"""The count for an object that one list or node holds. Every view of an array holds the array."""


def write_plan(trace: Trace, binding: Binding, names: Namespace) -> Plan:
    return Writer(trace, binding, names).build()


def _release_all(locks: Sequence[threading.RLock]) -> None:
    try:
        locks[-1].release()
    except RuntimeError:
        pass
    finally:
        if len(locks) > 1:
            _release_all(locks[:-1])


def _is_strided(tensor: Tensor) -> bool:
    return (layout := layout_of(tensor)) is not None and not is_contiguous(layout)


class Writer:
    def __init__(self, trace: Trace, binding: Binding, names: Namespace) -> None:
        self.trace, self.binding, self.names, self.name = trace, binding, names, names.name
        self.tests: list[str] = []  # Statements, which may raise or return `MISS`.
        self.leaves: list[str] = []
        self.containers: list[str] = []
        self.values: dict[int, str] = {}  # For each input: a node, an array or a number.
        self.nodes: set[int] = set()
        self.numbers: dict[int, np.dtype[Any]] = {}
        self.variables = (f"a{number}" for number in itertools.count())

    def require(self, *conditions: str) -> None:
        self.tests.append(f"if not ({' and '.join(conditions)}): return MISS")

    def bind(self, expression: str) -> str:
        self.tests.append(f"{(variable := next(self.variables))} = {expression}")
        return variable

    def _match(self, variable: str, value: Any, *, is_given: bool = False) -> None:
        """Test that the variable is nested as `value` is, in the order of the arguments' leaves."""
        name, kind = self.name, type(value)
        if value is None:
            return self.require(f"{variable} is None")
        if not is_given and (self.trace.arguments.is_leaf(value) or not tree.is_container(value)):
            return self._leaf(variable, value)
        if not is_given:
            self.require(f"type({variable}) is {name(kind)}")
            if is_mutable(value):
                self._container(variable, value)
        parts, details = tree.children(value)
        variables = [next(self.variables) for _ in parts]
        targets = f"[{', '.join(variables)}]"
        if kind is dict and all(type(key) is str for key in value):
            self.require(f"[*{variable}] == {name([*value])}" if value else f"not {variable}")
            self.tests += [f"{own} = {variable}[{name(key)}]" for own, key in zip(variables, sorted(value))]
        elif kind is list or isinstance(value, tuple):
            self.tests.append(f"{targets} = {variable}")
        else:
            self.tests.append(f"{targets}, t = {name(tree.children)}({variable})")
            self.require(f"t == {name(details)}")
            if isinstance(value, dict):
                self.require(self.names.test(f"tuple({variable})", tuple(value)))
        for own, part in zip(variables, parts):
            self._match(own, part)
        return None

    def _container(self, variable: str, container: Any) -> None:
        """The function had a copy, so this must be nothing that it could reach in another way."""
        trace = self.trace
        if trace.container_writes or trace.tells_apart(container):
            outer = [own for own in trace.watcher.reach.met().values() if type(own) is type(container)]
            others = [*self.containers, *map(self.names.refer, outer)]
            self.require("True", *[f"{variable} is not {other}" for other in others])
        self.containers.append(variable)

    def _leaf(self, variable: str, leaf: Any) -> None:
        arguments, name, position = self.trace.arguments, self.name, len(self.leaves)
        kind, is_typed = arguments.kinds[position], f"type({variable}) is {self.name(type(leaf))}"
        self.leaves.append(variable)
        if kind is Kind.CONSTANT:
            is_equal = f"{is_typed} and {variable} == {name(leaf)}" if type(leaf) in (int, str) else None
            return self.require(is_equal or self.names.test(variable, leaf))
        self.require(is_typed)
        if position in self.trace.twins:
            self.require(f"{variable} is {self.leaves[self.trace.twins[position]]}")
        elif self.trace.watcher.reach.names.compares_identity and kind not in (Kind.NUMBER, Kind.GUEST):
            alike = [own for own, other in zip(self.leaves[:-1], arguments.leaves) if type(other) is type(leaf)]
            self.require("True", *[f"{variable} is not {other}" for other in alike])
        slot = arguments.inputs[position]
        if kind is Kind.GUEST:
            return None
        if kind is Kind.NUMBER:
            self.values[slot], self.numbers[slot] = variable, arguments.nodes[slot].dtype
        elif kind is not Kind.TENSOR:
            self.values[slot] = variable if kind is Kind.ARRAY else self.bind(f"{name(array_from)}('jit', {variable})")
            self._require_type(slot)
        else:
            self._node(slot, f"{variable}._node or {name(read)}({variable})")
            if position in self.trace.argument_writes or self.trace.needs_arguments:  # Which reshapes are views.
                self.require(f"{name(layout_of)}({variable}) == {name(layout_of(leaf))}")
            elif _is_strided(leaf):  # A write to its reshape went to a copy.
                self.require(f"{name(_is_strided)}({variable})")
            for attribute in sorted(self.trace.watcher.reach.names.probed):
                if not hasattr(Tensor, attribute):
                    self.require(f"not hasattr({variable}, {name(attribute)})")
            if position in arguments.gradients:
                self._node(arguments.gradients[position], f"{name(read)}({name(own_grad)}({variable}))")
            else:
                self.require(f"{variable}._grad is None")
        return None

    def _node(self, slot: int, expression: str) -> None:
        node, variable = self.trace.arguments.nodes[slot], self.bind(expression)
        self.values[slot] = variable
        self.nodes.add(slot)
        self._require_type(slot)
        self.require(
            f"{variable}.tracked == {node.tracked}", f"type({variable}.value) is {self.name(type(node.value))}"
        )
        if node.tracked:
            self.require(f"{self.name(is_leaf)}({variable}) == {is_leaf(node)}")

    def _require_type(self, slot: int) -> None:
        own, (shape, dtype) = self.values[slot], map(self.name, self.trace.body.inputs[slot].type)
        varies = self.trace.sizes is not None and slot in self.trace.sizes.shapes
        self.require(
            "True" if varies else f"{own}.shape == {shape}", f"({own}.dtype is {dtype} or {own}.dtype == {dtype})"
        )

    def _lifted(self) -> None:
        for slot, (place, index, value) in enumerate(self.trace.lifted, len(self.trace.arguments.nodes)):
            if place is None:
                continue
            expression = place.expression(self.names)
            if index is not None and not any(map(is_float_value, place.value[:index])):
                self.require(
                    f"type(t := {expression}) is {self.name(type(place.value))}", f"len(t) == {len(place.value)}"
                )
                for other, entry in enumerate(place.value):
                    self.require("True" if is_float_value(entry) else self.names.test(f"{expression}[{other}]", entry))
            self.values[slot] = self.bind(expression if index is None else f"{expression}[{index}]")
            self.numbers[slot] = np.dtype(type(value))
            self.require(f"type({self.values[slot]}) is {self.name(type(value))}")

    def _conditions(self) -> None:
        computed: dict[Formula, str] = {}
        for formula, expected in self.trace.conditions.items():
            needed, pending = set(), [formula]
            while pending:
                if (own := pending.pop()) not in computed and own not in needed:
                    needed.add(own)
                    pending += [operand for operand in own.operands if type(operand) is Formula]
            for own in sorted(needed, key=lambda own: own.number):
                if own.function is None:
                    computed[own] = self.values[own.operands[0]]
                else:
                    operands = [computed[part] if type(part) is Formula else self.name(part) for part in own.operands]
                    computed[own] = self.bind(f"{self.name(own.function)}({', '.join(operands)})")
            self.require(self.names.test(computed[formula], expected))

    def _is_self_contained(self) -> bool:
        """Whether a call that finds everything ready leaves nothing to do but return."""
        trace = self.trace
        has_tensors = Kind.TENSOR in trace.arguments.kinds
        return not (
            (trace.differentiable and trace.updates)
            # An assignment of a constant, as by `train()`, still stands for as long as no alarm has rung.
            or not all(template.is_constant for *_, template in trace.stores)
            or any(state.result is not None for state in trace.state)
            or (trace.argument_flags and has_tensors)
            or (trace.needs_arguments and any(state.owner is not None for state in trace.state))
            or trace.argument_writes
            or trace.argument_gradients
            or trace.container_writes
            or trace.gradient_values
        )

    def _result(self, index: int, shape: Any, dtype: Any) -> list[str]:
        """Making a small array and its node takes longer than a small step, so one that nobody holds is used again."""
        name, lines = self.name, []
        node = f"constant(empty({name(shape)}, {name(dtype)}))"
        is_small = math.prod(shape) * dtype.itemsize <= _REUSED_BYTES
        if self.binding.executable.device == CPU and is_small and index not in self.trace.array_results:
            # Two take turns, since `loss = step()` holds the last result during the next call.
            spares = [constant(np.empty(shape, dtype)) for _ in range(2)]
            first = f"{name(spares)}[0]"
            held = f"references({first}) != {_UNSHARED} or references({first}.value) != {_UNSHARED}"
            lines, node = [f"{name(spares.reverse)}()", f"if {held}: {first} = {node}"], first
        return [*lines, f"o{index} = {node}"]

    def _wrapped(self, index: int) -> list[str]:
        link = self.trace.link
        if link is not None and link.is_plain and index in link.converted:
            return [f"r{index} = {self.name(link.convert)}(o{index}.value)"]
        return [f"r{index} = new(Tensor)", f"r{index}._node = o{index}"]

    def _attempt(self, lines: list[str]) -> list[str]:
        """The lines that run native code, with what must come before them, and after a failure."""
        link, handlers = self.trace.link, []
        if self.trace.guards:
            abandon = [" link.abandon(started)"] * (link is not None)
            handlers += [f"except {self.name(OtherPath)}:", *abandon, " return MISS"]
        if link is not None:
            handlers += ["except Exception:", " link.abandon(started)", " raise"]
        start = [f"started = link.start([{', '.join(self.leaves)}])"] * (link is not None)
        return [*start, "try:", *[f" {line}" for line in lines], *handlers] if handlers else lines

    def _direct_call(self) -> list[str]:
        trace, binding, name = self.trace, self.binding, self.name
        executable, lines, arrays, padding = binding.executable, [], {}, binding.padding
        values = {slot: f"{own}.value" if slot in self.nodes else own for slot, own in self.values.items()}
        if padding:
            lines.append(f"fit = {name(padding)}.enter({', '.join(values[slot] for slot in padding.inputs)})")
            values |= {slot: name(array) for slot, array in (padding.inputs | padding.numbers).items()}
        for slot, array in values.items():
            if slot in binding.use.slots and slot in self.numbers:
                lines.append(f"{(holder := name(np.empty((), self.numbers[slot])))}[()] = {array}")
                array = holder
            if slot in binding.use.slots:  # A callback may refill the caller's array.
                arrays[binding.use.slots[slot]] = f"{array}.copy()" if executable.calls_host else array
        padded = padding.results if padding else {}
        for index, type_ in enumerate(executable.result_types):
            lines += [] if index in padded else self._result(index, *type_)
            arrays[len(executable.body.inputs) + index] = name(padded[index]) if index in padded else f"o{index}.value"
        given, results = ", ".join(arrays.values()), [f"r{index}" for index in range(len(executable.result_types))]
        native = name(executable.caller(list(arrays)))
        lines += self._attempt(
            [
                f"if status := {native}({given}):",
                f" if status == {NOT_CONTIGUOUS}: status = {native}(*map(contiguous, [{given}]))",
                " if status: executable.raise_failure(status)",
            ]
        )
        lines += [f"o{index} = constant(fit.results[{index}].copy())" for index in padded]
        lines += [line for index in range(len(results)) for line in self._wrapped(index)]
        sizes = ", sizes=fit.sizes" if padding else ""
        if trace.differentiable:
            kept = [own if slot in self.nodes else f"constant({name(np.array)}({own}))" for slot, own in self._inputs()]
            operands = ", ".join([*kept, "*binding.state_nodes"])
            lines.append(f"binding.attach_derivative(({operands},), [{', '.join(results)}]{sizes})")
        commits = trace.link is not None and not trace.link.is_plain
        if trace.returned.structure.is_leaf() and trace.returned.results and not commits:
            return [*lines, f"return r{trace.returned.results[0]}"]
        parts = [results, self.leaves, self.containers] if trace.needs_arguments or commits else [results]
        call = ", ".join(f"[{', '.join(part)}]" for part in parts)
        lines += [f"call = {name(Call)}({call}{sizes})", *["link.commit(call, started)"] * commits]
        return [*lines, f"return {name(trace.returned.fill)}(call)"]

    def _inputs(self) -> list[tuple[int, str]]:
        return sorted(self.values.items())

    def _shortcut(self) -> list[str]:
        binding, name = self.binding, self.name
        ready = ["alarm.is_ready", *["not executable.is_running"] * binding.executable.calls_host]
        if self.trace.updates or self.trace.gradients_after:
            for own, kind in zip(self.leaves, self.trace.arguments.kinds):
                is_apart = f"{name(root_of)}({own}) not in binding.written"
                ready += [f"({own}._cell is None is {own}._view or {is_apart})"] * (kind is Kind.TENSOR)
        ready += [] if self.trace.link is None else self.trace.link.readiness(self)
        locks = [ranked.lock for ranked in binding.locks]
        release = [f"try: {name(locks[0].release)}()", "except RuntimeError: pass"]
        return [
            "if other is None:",
            " try:",  # Half the cost of `with`.
            *[f"  {name(lock.acquire)}()" for lock in locks],
            f"  if {' and '.join(ready)}:",
            *[f"   {line}" for line in self._direct_call()],
            " finally:",  # Ctrl-C may have come before a lock was taken.
            *[f"  {line}" for line in (release if len(locks) == 1 else [f"{name(_release_all)}({name(locks)})"])],
        ]

    def build(self) -> Plan:
        binding, names, arguments = self.binding, self.names, self.trace.arguments
        # While derivatives are recorded, the tapes tell the depth. Inlining comes with an observer.
        modes = ["recording", "observer", *["depth", "detaching"] * (not context.recording)]
        modes += ["inlining"] * (context.observer is not None)
        self.require("(mode := context.__dict__)['scope'] is None")
        self.require(*[f"mode[{mode!r}] == {self.name(getattr(context, mode))}" for mode in modes])
        self._match("positional", arguments.positional, is_given=True)
        self._match("keywords", arguments.keywords, is_given=True)
        for slot, array in ({} if self.trace.link is None else self.trace.link.write_tests(self)).items():
            self.values[slot] = self.bind(array or "None")
            if array:
                self._require_type(slot)
        if (sizes := self.trace.sizes) is not None:
            self.require(
                f"{self.name(sizes.serves)}({', '.join(f'{self.values[slot]}.shape' for slot in sizes.shapes)})"
            )
        self._lifted()
        for test in self.trace.watcher.tests(names):
            self.require(test)
        self._conditions()
        parts = [self.leaves, self.containers, [own for _, own in self._inputs()]]
        lines = [
            "try:",
            *[f" {line}" for line in self.tests],
            "except Exception: return MISS",  # Something that a guard reads has been deleted.
            *(self._shortcut() if self._is_self_contained() else []),
            f"return (other or binding.run)({', '.join('[' + ', '.join(part) + ']' for part in parts)})",
        ]
        executable = binding.executable
        names.values.update(context=context, MISS=MISS, Tensor=Tensor, constant=constant, references=sys.getrefcount)
        names.values.update(binding=binding, alarm=binding.alarm, executable=executable, new=object.__new__)
        names.values.update(empty=executable.empty, contiguous=executable.contiguous, held=names.held)
        names.values.update(link=self.trace.link)
        return names.define(["def plan(positional, keywords, other):", *[f" {line}" for line in lines]])
