"""Running a function once on stand-ins, and gathering what it read, wrote and returned."""

from __future__ import annotations

import collections
import functools
import operator
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gradkiln.core.basics import zeros
from gradkiln.core.body import Body
from gradkiln.core.context import AUTOGRAD, context, setting
from gradkiln.core.dim import Dim, UndecidableError, has_dims
from gradkiln.core.node import (
    MAXIMUM_OPERATIONS,
    STOP_GRADIENT,
    Node,
    Type,
    bodies_of,
    constant,
    next_serial,
    placeholder,
)
from gradkiln.core.traversal import ordered
from gradkiln.staging.arguments import Arguments, Kind, entries, flatten_call, own_attributes
from gradkiln.staging.branches import Branches, is_guard
from gradkiln.staging.guests import Guest, bridge
from gradkiln.staging.habits import Habits, is_float_value
from gradkiln.staging.python.authors import Author, author_of
from gradkiln.staging.python.escapes import Escapes
from gradkiln.staging.python.places import Place
from gradkiln.staging.python.watcher import CannotUndo, Watcher
from gradkiln.staging.scope import JitScope, State
from gradkiln.staging.sizes import Sizes
from gradkiln.staging.stand_ins.base import concrete, is_live
from gradkiln.staging.stand_ins.inputs import Inputs
from gradkiln.staging.stand_ins.kinds import for_input
from gradkiln.staging.templates import Call, Maker, Outputs, is_own_leaf
from gradkiln.staging.trace import Lifted, Trace
from gradkiln.tensors.autograd import FREED
from gradkiln.tensors.lenses import is_contiguous
from gradkiln.tensors.operands import Scalar, eagerly
from gradkiln.tensors.rows import RowCell, Rows, rows_of
from gradkiln.tensors.sharing import layout_of
from gradkiln.tensors.stateful import watching_attributes
from gradkiln.tensors.tensor import Tensor, is_leaf, own_grad, read, wrap


def _argument(position: int, call: Call) -> Any:
    return call.leaves[position]


def _container(number: int, call: Call) -> Any:
    return call.containers[number]


def _attribute_state(number: int, call: Call) -> Any:
    return call.state[number]


class Tracer:
    """One attempt. Without `habits` it is for a file, and may take the other path at the branch that is `flipped`."""

    def __init__(
        self,
        arguments: Arguments,
        habits: Habits | None,
        pinned: frozenset[Tensor],
        sizes: Sizes | None,
        flipped: int | None = None,
    ) -> None:
        self.arguments, self.habits, self.pinned = arguments, habits, pinned
        self.watcher = Watcher(self._lift, is_hasty=habits is not None and habits.had_effects, must_undo=bool(sizes))
        self.branches = Branches(self._input_value, is_for_a_file=habits is None, flipped=flipped)
        self.scope = JitScope(self.watcher, self.branches, self._lift, pinned)
        self.scope.keeps_formulas = habits is not None
        self.inputs = Inputs(self.scope, self.watcher, is_strict=habits is None)
        self.trace = Trace(arguments, self.watcher, sizes)
        shapes = {} if sizes is None else sizes.shapes
        self.placeholders = [
            placeholder(shapes.get(slot, node.shape), node.dtype, node.tracked)
            for slot, node in enumerate(arguments.nodes)
        ]
        self.leaves = list(arguments.leaves)  # As the function gets them.
        self.start = next_serial()
        self.given: dict[int, Maker] = {}
        self.stand_ins: dict[int, Any] = {}  # By position.
        self.pinned_arrays: set[int] = set()
        self.misrepresented: list[Any] = []  # Arguments for which a copy would not do.
        self.was_refused = False  # Python asked for a value that the trace does not have.
        self.guest: Guest | None = None if (torch := bridge()) is None else torch.Session(self)
        self.watcher.guest = self.watcher.reach.guest = self.guest

    @property
    def is_reversible(self) -> bool:
        return all(effect.is_reversible for effect in self.watcher.effects)

    def _input_value(self, node: Node) -> Any:
        values = [*[own.value for own in self.arguments.nodes], *[lifted.value for lifted in self.trace.lifted]]
        return values[self.placeholders.index(node)] if node in self.placeholders else self.scope.input_value(node)

    def add_input(self, lifted: Lifted, shape: Any, dtype: Any) -> tuple[int, Tensor]:
        """A further run-time input: its slot, and its tensor."""
        self.trace.lifted.append(lifted)
        self.placeholders.append(node := placeholder(shape, dtype))
        return len(self.placeholders) - 1, self.scope.adopt(node)

    def _lift(self, place: Place) -> Any:
        if self.guest is not None and (passed := self.guest.lift(place)) is not None:
            return passed
        if self.habits is None or not self.habits.keeps_changing(place):
            return None
        is_tuple, made = isinstance(place.value, tuple), []
        for index, value in enumerate(place.value if is_tuple else [place.value]):
            if not is_float_value(value):
                made.append(value)
                continue
            slot, tensor = self.add_input(Lifted(place, index if is_tuple else None, value), (), np.dtype(type(value)))
            made.append(for_input(self.inputs, slot, value, tensor))
        self.watcher.has_stand_ins = True
        return tuple.__new__(type(place.value), made) if is_tuple else made[0]

    def _enter_arguments(self) -> None:
        arguments, scope = self.arguments, self.scope
        first_of: dict[int, int] = {}
        for position, slot in arguments.inputs.items():
            given, kind, node = arguments.leaves[position], arguments.kinds[position], self.placeholders[slot]
            if kind is Kind.GUEST:
                assert self.guest is not None
                self.leaves[position] = self.guest.enter(position, given, scope.adopt(node))
                continue
            if (
                self.habits is not None
                and kind is not Kind.NUMBER
                and first_of.setdefault(id(given), position) != position
            ):
                self.trace.twins[position] = first_of[id(given)]
                self.leaves[position] = self.leaves[first_of[id(given)]]
                continue
            self.leaves[position] = tensor = scope.adopt(node, Scalar if type(given) is Scalar else Tensor)
            node.owner = weakref.ref(tensor) if is_leaf(arguments.nodes[slot]) else None
            if kind is Kind.TENSOR:
                layout = layout_of(given)
                tensor._layout = None if layout is None or is_contiguous(layout) else (node.shape, layout[1])
            if position in arguments.gradients:
                tensor._grad = scope.adopt(self.placeholders[arguments.gradients[position]])
            if kind in (Kind.NUMBER, Kind.ARRAY):
                own = self.leaves[position] = self.stand_ins[position] = for_input(self.inputs, slot, given, tensor)
                self.watcher.has_stand_ins = True
            if kind is not Kind.NUMBER:
                parts = [tensor, self.leaves[position], *([own._value] if kind is Kind.ARRAY else [])]
                self.given |= dict.fromkeys(map(id, parts), functools.partial(_argument, position))

    def run(self, function: Callable[..., Any]) -> Trace:
        arguments, watcher = self.arguments, self.watcher
        example = None if self.trace.sizes is None else self.trace.sizes.example
        if example is not None:
            example.is_silent = lambda: watcher.is_silent
        try:
            with watching_attributes(), self.scope, setting(room=MAXIMUM_OPERATIONS, sizes=example):
                self._enter_arguments()
                positional, keywords = arguments.structure.unflatten(self.leaves)
                containers = flatten_call((positional, keywords), arguments.is_leaf)[2]
                self.given |= {id(own): functools.partial(_container, number) for number, own in enumerate(containers)}
                contents = list(map(entries, containers))
                constants = [leaf for leaf, kind in zip(self.leaves, arguments.kinds) if kind is Kind.CONSTANT]
                roots = (*constants, *{type(container) for container in containers}, function)
                if self.habits is not None and self.habits.sure_effect:
                    watcher.note(*self.habits.sure_effect)
                result = watcher.run(roots, self._call, (function, positional, keywords))
                if watcher.has_raised and example is not None:  # For other sizes there might have been no error.
                    raise UndecidableError("it catches an error that may depend on a size")
                self._check_stand_ins()
                self._finish(result, containers, contents)
        except BaseException as error:
            self.was_refused = error in self.scope.refusals
            watcher.undo(error)
            if isinstance(error, CannotUndo):
                raise UndecidableError("it uses a file, an iterator or an object written in C") from None
            raise
        finally:
            if self.guest is not None:
                self.guest.close()
            self.branches.close()
            self.inputs.close()
            self.scope.close()
            watcher.reach.close()
            if example is not None:
                example.is_silent = bool
        return self.trace

    def _call(self, function: Callable[..., Any], positional: Any, keywords: Any) -> Any:
        if self.guest is None:
            return function(*positional, **keywords)
        with self.guest.listening():
            return self.guest.settle(function(*positional, **keywords))

    def _check_stand_ins(self) -> None:
        for refusal in self.scope.refusals:
            place = refusal.__traceback__
            if place is not None and author_of(place.tb_frame.f_globals) is Author.USER:
                refusal.add_note("The function caught this error, and so went another way than it would without jit.")
                raise refusal
        has_floats = any(own.place for own in self.trace.lifted) or any(
            own.__class__ is float for own in self.stand_ins.values()
        )
        is_unmasked = has_floats and "__array__" in self.watcher.reach.names.probed
        if self.habits is not None and self.is_reversible and (is_unmasked or self.watcher.needs_real_values):
            raise TypeError("jit: the function needs real floats and arrays")

    def _find_misrepresented(self) -> None:
        arguments, reach = self.arguments, self.watcher.reach
        slots = self.inputs.pinned_slots()
        for position, slot in arguments.inputs.items():
            if arguments.kinds[position] is Kind.ARRAY and slot in slots:
                self.pinned_arrays.add(position)
            elif arguments.kinds[position] is Kind.TENSOR and own_attributes(self.leaves[position]):
                self.misrepresented.append(arguments.leaves[position])
        counts, written = collections.Counter(map(id, arguments.containers)), self.trace.container_writes
        for container in arguments.containers if self.habits is not None else ():
            is_shared = counts[id(container)] > 1 or id(container) in reach.met()
            if is_shared and (written or self.watcher.changed or self.trace.tells_apart(container)):
                self.misrepresented.append(container)

    def _fix_closures(self) -> None:
        """Callbacks and rules run after the trace, so the stand-ins that they close over must become their values."""
        names = ("function", "rule") if self.trace.differentiable else ("function",)
        if self.trace.sizes is not None and self.trace.differentiable and any(_parameters(self.trace.body, ("rule",))):
            raise UndecidableError("a custom rule may be needed after the call")
        if (self.watcher.has_stand_ins or self.trace.sizes) and self.habits is not None:
            escapes = Escapes(self.watcher.reach.seen, lambda own: int(own) if isinstance(own, Dim) else concrete(own))
            for closure in _parameters(self.trace.body, names):
                escapes.settle(closure)

    def _finish(self, result: Any, containers: list[Any], contents: list[dict[Any, Any]]) -> None:
        trace, scope, watcher = self.trace, self.scope, self.watcher
        for number, (_, stand_in) in enumerate(scope.stand_ins):
            self.given[id(stand_in)] = functools.partial(_attribute_state, number)
        stores = {
            key: scope.found[key]
            for key in scope.assigned
            if key not in scope.as_read or scope.found[key] is not scope.as_read[key]  # As after `self.total += x`.
        }
        for key, value in stores.items():
            if type(value) is int and type(scope.as_read.get(key)) is int and value != scope.as_read[key]:
                label = f"{type(scope.assigned[key]).__name__}.{key[1]}"
                watcher.note(f"changes {label}", "count in a tensor, or outside", watcher.source_of(key[1]))
        changed = {
            number: entries(container)
            for number, (container, old) in enumerate(zip(containers, contents))
            if not _is_unchanged(entries(container), old)
        }
        outputs = Outputs(scope, self.given, watcher.reach.seen, self.guest, is_for_a_file=self.habits is None)
        outputs.expect([result, *stores.values(), *[list(now.values()) for now in changed.values()]])
        trace.returned = outputs.template(result, is_returned=True)
        trace.stores = [(scope.assigned[key], key[1], outputs.template(value)) for key, value in stores.items()]
        for number, now in changed.items():
            kept = {id(value): key for key, value in contents[number].items()}
            trace.container_writes[number] = {
                key: kept[id(value)] if id(value) in kept else outputs.template(value) for key, value in now.items()
            }
        self._finish_arguments(outputs)
        self._finish_state(outputs)
        new_modules = [leaf for *_, own in trace.stores for leaf in own.leaves if id(leaf) in scope.created]
        for novelty in outputs.novelties + new_modules:
            action = f"makes a {type(novelty).__name__} that outlives the call"
            watcher.note(action, "use tuples, lists, dicts and dataclasses", watcher.first_line)
        if any(own._cell is None and scope.outer[own].serial > self.start for own in scope.written):
            watcher.note("makes new state for an optimiser or a layer", "keep that state", watcher.first_line)
        trace.link = None if self.guest is None else self.guest.finish(outputs)
        if trace.sizes is not None and not trace.is_reusable:
            raise UndecidableError(f"it {watcher.effects[0].action}" if watcher.effects else "it had effects")
        if not trace.is_reusable:
            self._let_escape(outputs, outputs.novelties + new_modules, containers)
        self._gather_state()
        trace.conditions, trace.needed_at = self.inputs.conditions, self.inputs.needed_at
        trace.attributes, trace.tuple_lengths = scope.attribute_guards, scope.tuple_lengths
        trace.array_results, trace.needs_arguments = outputs.arrays, outputs.needs_arguments
        updates = [state.final for state in trace.state if state.final is not None]
        inputs = self.placeholders + [state.input for state in trace.state]
        is_guarded = trace.is_reusable or self.habits is None
        trace.guards = self.branches.guards if is_guarded else []
        effects = [node for node in scope.effects if is_guarded or not is_guard(node)]
        trace.body = Body(inputs, outputs.nodes + updates, effects)
        trace.differentiable = [index for index, node in enumerate(outputs.nodes) if self._keeps_graph(node)]
        trace.rebound = [number for number, state in enumerate(trace.state) if self._handle(number) in scope.rebound]
        trace.rebound_arguments = [position for position in trace.argument_writes if self._is_rebound(position)]
        self._fix_closures()
        self._find_misrepresented()
        behind = ordered([outputs.nodes[index] for index in trace.differentiable], operator.attrgetter("tracked"))
        if not set(outputs.leaves).isdisjoint(behind):
            raise RuntimeError(
                "jit: the function makes a tensor that requires a gradient, and gives back both it and something "
                "computed from it, whose backward() could not reach it; make that tensor outside"
            )

    def _handle(self, number: int) -> Tensor:
        """What the function has had for a state."""
        stand_ins = self.scope.stand_ins
        return stand_ins[number][1] if number < len(stand_ins) else self.trace.state[number].tensor

    def _is_rebound(self, position: int) -> bool:
        return self.arguments.kinds[position] is Kind.TENSOR and self.leaves[position] in self.scope.rebound

    def _keeps_graph(self, node: Node) -> bool:
        """Whether a derivative taken after the call could pass through a result."""
        tapes = node.tracked & context.recording
        if tapes != AUTOGRAD:
            return bool(tapes)  # What `.backward()` has freed is still on the tape of a transform around the call.
        if is_leaf(node) and node not in self.scope.captured.values() and node not in self.placeholders:
            return False
        nodes = ordered([node], lambda behind: behind.tracked and not behind.tracked & FREED)
        return not any(behind.tracked & FREED for behind in nodes)

    def _finish_arguments(self, outputs: Outputs) -> None:
        trace, arguments = self.trace, self.arguments
        for position, slot in arguments.inputs.items():
            kind, start, own = arguments.kinds[position], self.placeholders[slot], self.stand_ins.get(position)
            if kind in (Kind.NUMBER, Kind.GUEST) or position in trace.twins:
                continue
            if own is not None and not is_live(own):
                if own._value.tobytes() != arguments.leaves[position].tobytes():
                    trace.argument_writes[position] = outputs.add(constant(own._value.copy()))
                continue
            tensor = self.leaves[position] if own is None else own._tensor
            node = read(tensor)
            if is_leaf(node) != is_leaf(start):
                trace.argument_flags[position] = is_leaf(node)
            while node.primitive is STOP_GRADIENT and (is_leaf(start) or not start.tracked):
                node = node.inputs[0]
            if node is not start and type(tensor) is not Scalar:
                trace.argument_writes[position] = outputs.add(read(tensor))
            before = self.placeholders[arguments.gradients[position]] if position in arguments.gradients else None
            after = None if tensor._grad is None else read(tensor._grad)
            if after is not before and kind is Kind.TENSOR:
                trace.argument_gradients[position] = None if after is None else outputs.index(tensor._grad)

    def _finish_state(self, outputs: Outputs) -> None:
        trace, scope = self.trace, self.scope
        self.gradients: dict[Tensor, Node | None] = {}
        for tensor, gradient in scope.gradients.items():
            node = None if gradient is None else read(gradient)
            # One that has a graph, or that is some other tensor too, cannot live in the tensor's reusable cell.
            if (
                gradient is not None
                and self.habits is not None
                and (self._keeps_graph(read(gradient)) or gradient._scope is None)
            ):
                trace.gradient_values[tensor] = outputs.template(gradient)
                node = scope.gradient_inputs.get(tensor)
            self.gradients[tensor] = node
        for tensor, found in scope.gradients_found.items():
            if found is not None and tensor not in scope.gradient_inputs:
                trace.gradients_pinned[tensor] = found
            elif found is not None and read(found) is not scope.gradient_inputs[tensor]:
                trace.gradients_edited.add(tensor)
        for state, stand_in in scope.stand_ins:
            self._set_final(state, None if read(stand_in) is state.input else read(stand_in), outputs)
        self.written = {tensor: State(tensor, scope.captured[tensor]) for tensor in scope.written}
        for tensor, state in self.written.items():
            self._set_final(state, scope.written[tensor], outputs)

    def _set_final(self, state: State, node: Node | None, outputs: Outputs) -> None:
        if node is not None and self.habits is not None and not is_leaf(node) and self._keeps_graph(node):
            state.result = outputs.add(node)
        else:
            state.final = node

    def _gather_state(self) -> None:
        trace, scope = self.trace, self.scope
        trace.state = [state for state, _ in scope.stand_ins]
        for tensor, node in scope.captured.items():  # The guest's state is written last.
            trace.state.append(self.written.get(tensor) or State(tensor, node, final=scope.written.get(tensor)))
        for tensor, after in self.gradients.items():
            before = scope.gradient_inputs.get(tensor)
            if tensor in scope.gradient_inputs:
                trace.gradients_before[tensor] = before is not None
            if (after is not before or tensor not in scope.gradient_inputs) and tensor not in trace.gradient_values:
                trace.gradients_after[tensor] = after is not None
            if before is None and after is not None and (rows := self._rows_to_keep(tensor)) is not None:
                with eagerly():
                    kept = trace.row_cells[tensor] = RowCell(rows)
                trace.state += [
                    State(part, placeholder(*own.type), final=own) for part, own in zip(kept.parts, rows[:2])
                ]
            elif (either := before or after) is not None:
                cell, final = gradient_cell(tensor, either.type), None if after is before else after
                trace.state.append(State(cell, before or placeholder(*either.type), gradient_of=tensor, final=final))

    def _rows_to_keep(self, tensor: Tensor) -> Rows | None:
        """Those of its gradient, if they take a fixed room that is no more than the table's."""
        rows = None if self.habits is None else rows_of(self.scope.gradients[tensor])
        is_small = rows is not None and not has_dims(rows.indices.shape) and rows.indices.shape <= rows.shape[:1]
        return rows if is_small and tensor not in self.trace.gradient_values else None

    def _let_escape(self, outputs: Outputs, novelties: list[Any], containers: list[Any]) -> None:
        """Make a result of each traced tensor that Python's state has kept."""
        arguments = self.arguments
        pairs = [*zip(self.leaves, arguments.leaves), *zip(containers, arguments.containers)]
        escapes = Escapes(
            self.watcher.reach.seen, lambda own: own._value if own._memory.is_known else own._tensor, pairs
        )
        for place in self.watcher.changed:
            escapes.settle_place(place)
        for iterator, _ in self.watcher.reach.iterators:
            escapes.settle_inside(iterator)
        for template in outputs.templates:
            template.leaves = [
                escapes.settle(leaf) if any(leaf is own for own in novelties) else leaf for leaf in template.leaves
            ]
        pending = list(escapes.tensors)
        for tensor in pending:
            if tensor._scope is not self.scope:
                continue
            shared = [tensor._grad, None if tensor._view is None else tensor._view.root]
            pending += [other for other in shared if other is not None and not any(other is own for own in pending)]
            index = -1 if tensor._view is not None else outputs.index(tensor)
            self.trace.escapes.append((tensor, index, is_own_leaf(tensor)))
            outputs.leaves += [read(tensor)] * is_own_leaf(tensor)
        self.inputs.is_released = True


def _parameters(body: Body, names: tuple[str, ...]) -> Iterator[Any]:
    for node in body.steps:
        yield from (node.params[name] for name in names if name in node.params)
        for inner in bodies_of(node):
            yield from _parameters(inner, names)


def _is_unchanged(now: dict[Any, Any], before: dict[Any, Any]) -> bool:
    return list(now) == list(before) and all(map(operator.is_, now.values(), before.values()))


def gradient_cell(tensor: Tensor, type_: Type) -> Tensor:
    """The tensor in which all compiled functions keep `tensor.grad`."""
    with eagerly():
        cell = tensor._grad_cell
        if cell is None or (cell.shape, cell.dtype) != type_:
            own_grad(tensor)
            cell = tensor._grad_cell = wrap(zeros(*type_))
            cell._is_reused = True
    return cell
