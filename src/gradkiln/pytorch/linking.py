"""From all that a trace did to PyTorch's tensors to the link that does it again."""

from __future__ import annotations

import collections
import copy
import functools
from collections.abc import Iterable
from typing import Any

import torch

from gradkiln.core.basics import zeros
from gradkiln.core.body import Body
from gradkiln.core.dim import UndecidableError, has_dims
from gradkiln.core.dtypes import is_bfloat16
from gradkiln.core.node import PLACEHOLDER, Node
from gradkiln.core.shapes import inverse_permutation
from gradkiln.primitives.arrays.movement import transpose
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import NO_SIGNS, from_array, geometry_of, in_pairs, memory_order, signs_of
from gradkiln.pytorch.derivative import Derivative, Recording
from gradkiln.pytorch.gradients import RowCell, cell_of
from gradkiln.pytorch.ledger import Ledger
from gradkiln.pytorch.link import Gradient, Input, TorchLink, Way, layout_of
from gradkiln.pytorch.memory import Memory, View
from gradkiln.pytorch.outside import Old, Path
from gradkiln.pytorch.results import Makers, leaves_of, notes_of
from gradkiln.pytorch.sizes import Sized, real_of
from gradkiln.staging.python.places import Place
from gradkiln.staging.templates import Call, Maker, Outputs
from gradkiln.tensors.tensor import read


def _way(old: Old) -> Way:
    return old.path or old.tensor


def _result(index: int, call: Call) -> Any:
    return call.results[index]


def _found(way: Way, call: Call) -> torch.Tensor:
    return notes_of(call)[way] if isinstance(way, Path) else way


def _gradient(way: Way, call: Call) -> Any:
    return _found(way, call).grad


def _view(base: Maker, geometry: Any, is_complex: bool, signs: Any, start: int | None, call: Call) -> torch.Tensor:
    """`start` is where the base began in the trace, if it may begin elsewhere now."""
    whole = private.with_signs(base(call).detach(), NO_SIGNS)
    shift = 0 if start is None else whole.storage_offset() - start
    if whole.is_complex():
        whole, shift = torch.view_as_real(whole), 2 * shift
    shape, strides, offset = in_pairs(geometry) if is_complex else geometry
    found = whole.as_strided(shape, strides, offset + shift)
    return private.with_signs(torch.view_as_complex(found) if is_complex else found, signs)


class Linking:
    """`live` has the results whose graphs the caller could use, with their nodes."""

    def __init__(self, ledger: Ledger, outputs: Outputs, link: TorchLink, live: dict[int, Node]) -> None:
        self.ledger, self.outputs, self.link, self.live = ledger, outputs, link, live
        self.tracer, self.seen = ledger.tracer, ledger.watcher.reach.seen
        self.olds = list(dict.fromkeys(ledger.olds.values()))
        self.is_for_a_file = self.tracer.habits is None
        self.needs_inputs = False
        self.makers = Makers(self.seen, outputs, self._tensor_maker)
        self._replaced = {old.memory: old for old in self.olds if old.has_moved()}
        self._indices: dict[Any, int] = {}
        self._uses: collections.Counter[Memory] = collections.Counter()
        self._gradients = {id(old.given.grad): old for old in self.olds if old.has_seen_gradient and old.path is None}

    def _add(self, key: Any, node: Node, strides: tuple[int, ...]) -> int:
        """A result that PyTorch gets with its axes in the same order in memory."""
        if key not in self._indices:
            moving = [axis for axis in memory_order(strides) if strides[axis] and node.shape[axis] != 1]
            places = iter(moving)
            order = tuple(next(places) if axis in moving else axis for axis in range(node.ndim))
            index = self._indices[key] = self.outputs.add(transpose(node, order))
            self.link.converted.add(index)
            if is_bfloat16(node.dtype):
                self.link.convert = from_array
            if moving != sorted(moving):
                self.link.orders[index] = inverse_permutation(order)
        return self._indices[key]

    def _own_result(self, tensor: torch.Tensor) -> int:
        node = self.live.get(id(tensor)) or self.ledger.node_of(tensor)
        is_new = id(tensor) not in self._indices
        index = self._add(id(tensor), node, real_of(tensor).stride())
        if is_new and tensor.requires_grad and tensor.grad_fn is None:
            self.link.leaves.append(index)
        return index

    def source_of(self, tensor: torch.Tensor) -> int | Maker:
        """The result that a tensor is, or what makes it."""
        if self.is_for_a_file:
            return self.outputs.add(self.ledger.node_of(tensor))
        memory, old = self.ledger.touch(tensor, may_be_a_copy=True), self.ledger.olds.get(id(tensor))
        origin = memory.outside
        if old is not None or id(tensor) in self._gradients:
            self.needs_inputs = True
            return (
                functools.partial(_found, _way(old))
                if old
                else functools.partial(_gradient, _way(self._gradients[id(tensor)]))
            )
        if (
            id(tensor) in self.live
            or (origin is None and self._uses[memory] < 2)
            or (origin and origin.cell)
            or memory in self._replaced
        ):
            return self._own_result(tensor)
        if type(tensor) is Sized:
            raise UndecidableError("it gives back tensors that share memory")
        if origin is None:
            base = functools.partial(_result, self._add(memory, View(memory, None, ()).read(), memory.geometry[1]))
        else:
            self.needs_inputs = True
            base = functools.partial(_found, origin.path or origin.tensor)
        start = memory.geometry[2] if origin is None or origin.path else None
        return functools.partial(_view, base, geometry_of(tensor), tensor.is_complex(), signs_of(tensor), start)

    def _tensor_maker(self, tensor: torch.Tensor) -> Maker:
        found = self.source_of(tensor)
        return functools.partial(_result, found) if isinstance(found, int) else found

    def add_results(self, claimed: dict[int, Any], assignments: list[tuple[Place, Any]]) -> None:
        values = [*claimed.values(), *[value for _, value in assignments]]
        tensors = {id(own): own for own in leaves_of(values, self.seen) if isinstance(own, torch.Tensor)}
        self._uses.update(
            self.ledger.touch(own, may_be_a_copy=True) for key, own in tensors.items() if key not in self.live
        )
        for template in list(self.outputs.templates):
            for position, leaf in enumerate(template.leaves):
                if id(leaf) in claimed or (
                    isinstance(leaf, torch.Tensor) and (self.is_for_a_file or id(leaf) in self.ledger.olds)
                ):
                    found: Any = self.source_of(leaf) if isinstance(leaf, torch.Tensor) else self.makers.of(leaf)
                    found_by: Any = template.results if type(found) is int else template.makers
                    template.leaves[position], found_by[position] = None, found
        for place, value in assignments:
            (place := copy.copy(place)).value = None
            self.link.assignments.append((place, self.makers.of(value)))

    def add_derivative(self, recording: Recording, results: Iterable[torch.Tensor]) -> None:
        link, scope = self.link, self.tracer.scope
        unchanged = {
            read(memory.outside.state): memory
            for memory in self.ledger.outer_memories
            if memory.outside.state in scope.captured and not memory.is_written and memory.outside.cell is None
        }
        needed = [
            node for node in recording.body.nodes if node.primitive is PLACEHOLDER and node not in recording.cotangents
        ]
        kept = [
            unchanged[node].outside.state._node.value if node in unchanged else self.outputs.add(node)
            for node in needed
        ]
        self.outputs.arrays.update(own for own in kept if type(own) is int)
        body = Body([*needed, *recording.cotangents], recording.body.outputs, recording.body.effects)
        link.derivative = Derivative(body, kept, self.tracer.trace.sizes, recording)
        link.differentiable, link.sources = list(map(self._own_result, results)), list(map(_way, recording.sources))
        memories = {unchanged[node] for node in needed if node in unchanged}
        link.saved = [old.tensor for old in self.olds if old.memory in memories and old.version is not None]

    def add_writes(self) -> None:
        link = self.link
        for memory, old in self._replaced.items():
            memory.view_at(old.before).write(self.ledger.view_of(old.tensor).read())
            link.alone.append(old.tensor)
        for memory in self.ledger.outer_memories:
            origin = memory.outside
            if origin.path is None and origin.cell is None:
                link.spans.append(origin.span())
                link.written_spans += [origin.span()] * memory.is_written
            if not memory.is_written:
                continue
            if origin.path is None:
                self.tracer.scope.write(origin.state, read(memory.value))
            elif self.is_for_a_file:
                self.tracer.trace.argument_writes[origin.path.position] = self.outputs.add(read(memory.value))
            else:
                link.writes.append((origin.path, self.outputs.add(read(memory.value))))

    def add_gradient(self, old: Old) -> None:
        before, after, link = old.gradient, old.given.grad, self.link
        if old.path is not None:
            if after is not before and not self.is_for_a_file:
                link.input_gradients.append((old.path, self.makers.of(after)))
            return
        memory = None if before is None else self.ledger.known_memory(before)
        is_read = memory is not None and memory.outside.cell is not None and (memory.is_read or memory.is_written)
        is_replaced = after is not None and after is not before
        is_sparse = is_replaced and after.is_sparse
        cell: Any = cell_of(old.tensor) if is_read or (is_replaced and not is_sparse) or self.is_for_a_file else None
        if is_sparse and not self.is_for_a_file:
            cell = RowCell(old.tensor, after)
            for state, part in zip(cell.states, private.sparse_parts(after)):
                self.tracer.scope.write(state, self.ledger.node_of(part))
        elif is_replaced and not is_sparse:
            self.tracer.scope.write(cell.state, transpose(self.ledger.node_of(after), cell.order))
        is_pinned = (
            before is not None
            and (id(before) in self.seen or old.gradient_is_shared)
            and not (old.was_cleared and (not memory.is_read if memory else before.is_sparse))
        )
        link.gradients.append(
            Gradient(
                old.tensor,
                before if is_pinned else before is not None,
                cell,
                is_read,
                is_replaced,
                after is None is not before,
            )
        )
        if cell is not None and self.is_for_a_file:
            link.notes.gradients.add(cell.state)
            if after is None:  # In C, zeros stand for None.
                self.tracer.scope.write(cell.state, zeros(*read(cell.state).type))
            else:
                link.notes.left_behind.add(cell.state)
            if before is None and not old.was_cleared:
                link.notes.taken_as_absent.add(cell.state)

    def add_tests(self, *, ran_backward: bool) -> None:
        link = self.link
        for old in self.olds:
            tensor, path = old.tensor, old.path
            if old.given.requires_grad != old.requires_grad:
                link.flags.append((_way(old), old.given.requires_grad))
            if ran_backward and old.requires_grad and old.grad_fn is None and old.is_used:
                link.hooked.append(_way(old))
            if path is None:
                link.state.append(tensor)
                link.versioned += [tensor] * (old.version is not None and old.version != private.version_of(tensor))
                continue
            layout = layout_of(old.before, has_dims(old.memory.value.shape))
            has_gradient = old.gradient is not None if old.has_seen_gradient else None
            pinned = tensor if id(tensor) in self.seen and old.is_used else None
            flags = old.is_used, old.requires_grad, old.grad_fn is None
            link.inputs.append(Input(path, old.twins, *flags, layout, signs_of(old.before), has_gradient, pinned))
