"""What a compiled version does to PyTorch's tensors on each call, and how it knows that it still may."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import torch

from gradkiln.core.dtypes import is_bfloat16
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import NO_SIGNS, array_of, memory_order, signs_of, span_of
from gradkiln.pytorch.derivative import Derivative, with_graph
from gradkiln.pytorch.draws import Seeding
from gradkiln.pytorch.gradients import UNHELD, Cell, RowCell
from gradkiln.pytorch.outside import Path
from gradkiln.staging.guests import FileNotes, Link
from gradkiln.staging.python.places import Place
from gradkiln.staging.templates import Call, Maker

if TYPE_CHECKING:
    from gradkiln.staging.plan import Writer

Way: TypeAlias = Path | torch.Tensor
"""A run-time input, or a tensor that is known by its identity."""


class Input(NamedTuple):
    """What a call must find along a path. One that the function never used may be any tensor."""

    path: Path
    twins: list[Path]
    is_used: bool
    requires_grad: bool
    is_leaf: bool
    layout: Any
    signs: tuple[bool, bool]
    has_gradient: bool | None
    pinned: torch.Tensor | None  # The function also reaches it in another way.


class Gradient(NamedTuple):
    """Of a tensor that is known by its identity."""

    owner: torch.Tensor
    before: Any  # Whether `.grad` must be there, or the very tensor that it must be.
    cell: Cell | RowCell | None
    is_read: bool
    is_replaced: bool
    is_cleared: bool


def layout_of(tensor: torch.Tensor, varies: bool) -> Any:
    """What decides whether PyTorch makes a view or a copy. None for a contiguous tensor."""
    if tensor.is_contiguous():
        return None
    return (memory_order(tensor.stride()), 0 in tensor.stride()) if varies else tensor.stride()


def _are_apart(edges: list[int], written: int, *tensors: torch.Tensor) -> bool:
    """Whether the first `written` tensors overlap neither the others nor the spans between the edges."""
    spans = [*map(span_of, tensors)]
    for number, (start, end) in enumerate(spans[:written]):
        others = [*spans[number + 1 :], *zip(edges[::2], edges[1::2])]
        if any(start < last and first < end for first, last in others):
            return False
    return True


def edges_of(spans: list[tuple[int, int]]) -> list[int]:
    """Where their union starts and ends, in order."""
    edges: list[int] = []
    for start, end in sorted(spans):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += [start, end]
    return edges


@dataclass
class TorchLink(Link):
    settings: Callable[[], bool]
    state: list[torch.Tensor] = field(default_factory=list)
    inputs: list[Input] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    hooked: list[Way] = field(default_factory=list)  # The leaves whose hooks a backward pass has run.
    versioned: list[torch.Tensor] = field(default_factory=list)  # The state whose version a call moves on.
    alone: list[torch.Tensor] = field(default_factory=list)  # The state whose `.data` is assigned.
    spans: list[tuple[int, int]] = field(default_factory=list)  # Of all state,
    written_spans: list[tuple[int, int]] = field(default_factory=list)  # and of what is written.
    seedings: list[Seeding] = field(default_factory=list)
    converted: set[int] = field(default_factory=set)
    orders: dict[int, tuple[int, ...]] = field(default_factory=dict)  # The axes of a result that is not contiguous.
    writes: list[tuple[Path, int]] = field(default_factory=list)  # Each input that is changed, with its result.
    flags: list[tuple[Way, bool]] = field(default_factory=list)  # Where `requires_grad` is set.
    input_gradients: list[tuple[Path, Maker]] = field(default_factory=list)
    assignments: list[tuple[Place, Maker]] = field(default_factory=list)
    leaves: list[int] = field(default_factory=list)  # The results that are made to require a gradient.
    derivative: Derivative | None = None
    differentiable: list[int] = field(default_factory=list)
    sources: list[Way] = field(default_factory=list)
    saved: list[torch.Tensor] = field(default_factory=list)
    notes: FileNotes = field(default_factory=FileNotes)

    def __post_init__(self) -> None:
        self.convert = torch.from_numpy
        self.is_plain = False

    def complete(self, *, needs_inputs: bool) -> None:
        """Once all fields are filled."""
        changes = self.writes or self.flags or self.input_gradients or self.assignments or self.leaves
        self._needs_inputs = bool(needs_inputs or changes or self.derivative)
        moves = any(own.is_cleared or (own.is_replaced and own.before is False) for own in self.gradients)
        self.is_plain = not (self._needs_inputs or self.orders or moves)

    def _expression(self, way: Way, writer: Writer) -> str:
        if not isinstance(way, Path):
            return writer.name(way)
        if way.gradient_of is not None:
            return f"{self._expression(way.gradient_of, writer)}.grad"
        if way.place is None:
            return writer.leaves[way.position]  # type: ignore[index]
        return way.place.expression(writer.names) + ("" if way.entry is None else f"[{way.entry}]")

    def _test_input(self, own: Input, writer: Writer) -> str:
        name, require = writer.name, writer.require
        tensor = self._expression(own.path, writer)
        if own.path.position is None:
            require(f"type({(tensor := writer.bind(tensor))}) is {name(torch.Tensor)}")
        require("True", *[f"{self._expression(twin, writer)} is {tensor}" for twin in own.twins])
        if own.pinned is not None:
            require(f"{tensor} is {name(own.pinned)}")
        if not own.is_used:
            return tensor
        require(f"{tensor}.requires_grad is {own.requires_grad}")
        varies = writer.trace.sizes is not None and own.path.slot in writer.trace.sizes.shapes
        is_laid_out = f"{name(layout_of)}({tensor}, {varies}) == {name(own.layout)}"
        require(f"{tensor}.is_contiguous()" if own.layout is None else is_laid_out)
        if own.requires_grad:
            others = {id(other) for other in self.state if other is not own.pinned}
            require(f"{tensor}.is_leaf is {own.is_leaf}", f"{name(id)}({tensor}) not in {name(others)}")
        if own.has_gradient is not None:
            require(f"({tensor}.grad is not None) is {own.has_gradient}")
        if writer.trace.watcher.reach.names.probed:
            require(f"not {tensor}.__dict__")
        return tensor

    def _test_overlaps(self, tensors: dict[Path, str], writer: Writer) -> None:
        """The trace has seen each input apart from all that is written."""
        name, written = writer.name, [path for path, _ in self.writes]
        if edges := edges_of(self.written_spans):
            writer.require(
                "True", *[f"not {name(bisect.bisect)}({name(edges)}, {own}.data_ptr()) & 1" for own in tensors.values()]
            )
        for own in self.gradients:
            if own.cell is not None and own.is_read and own.before is True:
                writer.require(
                    f"({name(own.owner)}.grad is {name(own.cell)}.tensor or {name(own.cell)}.can_take_the_gradient())"
                )
                writer.require(
                    "True", *[f"{tensor}.data_ptr() != {name(own.cell)}.address" for tensor in tensors.values()]
                )
        if written:
            ordered = [tensors[path] for path in dict.fromkeys([*written, *tensors])]
            writer.require(f"{name(_are_apart)}({name(edges_of(self.spans))}, {len(written)}, {', '.join(ordered)})")

    def write_tests(self, writer: Writer) -> dict[int, str]:
        name, require = writer.name, writer.require
        require(f"{name(self.settings)}()")
        if state := tuple(self.state):
            addresses = [own.data_ptr() for own in state]
            require(f"{name(private.tensors_test(state))}(*{name(state)})")
            require(f"[*{name(map)}({name(torch.Tensor.data_ptr)}, {name(state)})] == {name(addresses)}")
        for tensor in self.alone:  # Or else the write would reach a tensor that must keep the old values.
            require(f"{name(private.holders)}({name(tensor)})[1] == {UNHELD[False][2]}")
        found = {own.path: self._test_input(own, writer) for own in self.inputs}
        used = {own.path: found[own.path] for own in self.inputs if own.is_used}
        is_told = writer.trace.watcher.reach.names.compares_identity
        alike = [found[own.path] for own in self.inputs if own.requires_grad or is_told]
        require("True", *[f"{first} is not {second}" for first, second in itertools.combinations(alike, 2)])
        for way in self.hooked:
            hooks = (None, None) if isinstance(way, Path) else private.hooks_of(way)
            require(
                *[f"{self._expression(way, writer)}.{own} is {name(held)}" for own, held in zip(private.HOOKS, hooks)]
            )
        for owner, before, *_ in self.gradients:
            test = "is not None" if before is True else "is None" if before is False else f"is {name(before)}"
            require(f"{name(owner)}.grad {test}")
        self._test_overlaps(used, writer)
        arrays: dict[int, str] = {}
        for own in self.inputs:
            array = f"{found[own.path]}{'.detach()' * own.requires_grad}.numpy()"  # It refuses signs.
            if own.signs != NO_SIGNS or is_bfloat16(writer.trace.body.inputs[own.path.slot].dtype):
                require(f"{name(signs_of)}({found[own.path]}) == {own.signs}")
                array = f"{name(array_of)}({found[own.path]})"
            arrays |= dict.fromkeys([own.path.slot, *[twin.slot for twin in own.twins]], array if own.is_used else "")
        return arrays

    def readiness(self, writer: Writer) -> list[str]:
        return [
            own.cell.readiness(
                writer.name, is_read=own.is_read, is_replaced=own.is_replaced, is_there=own.before is not False
            )
            for own in self.gradients
            if own.cell is not None
        ]

    def prepare(self) -> None:
        for own in self.gradients:
            if own.cell is not None:
                own.cell.prepare(is_read=own.is_read, is_replaced=own.is_replaced)

    def start(self, leaves: Sequence[Any]) -> Any:
        if self.versioned:  # Before, since Ctrl-C may come straight after the call.
            private.increment_versions(self.versioned)
        inputs = {own.path: own.path.fetch(leaves) for own in self.inputs} if self._needs_inputs else None
        return inputs, self.seedings and [seeding.draw() for seeding in self.seedings]

    def abandon(self, started: Any) -> None:
        for seeding, state in zip(self.seedings, started[1]):
            seeding.generator.set_state(state)

    def commit(self, call: Call, started: Any) -> None:
        results, inputs = call.results, started[0]
        arrays = None if self.derivative is None else self.derivative.gather(results)
        for index in self.converted:
            array = results[index]._node.value
            results[index] = self.convert(array.transpose(self.orders[index]) if index in self.orders else array)
        results.append(inputs)  # For the makers.

        def found(way: Way) -> torch.Tensor:
            return inputs[way] if isinstance(way, Path) else way

        for path, index in self.writes:
            array_of(inputs[path])[...] = results[index]._node.value
            private.increment_versions([inputs[path]])
        for way, flag in self.flags:
            found(way).requires_grad_(flag)
        for own in self.gradients:
            if own.is_cleared or own.is_replaced:
                own.owner.grad = None if own.is_cleared else own.cell.tensor  # type: ignore[union-attr]
        for index in self.leaves:
            results[index].requires_grad_()
        if self.derivative is not None:
            chosen = [results[own] for own in self.differentiable]
            parts = self.derivative, self.engine, arrays, call.sizes
            made = with_graph(parts, chosen, self.saved, map(found, self.sources))
            for index, tensor in zip(self.differentiable, made):
                results[index] = tensor
        for path, make in self.input_gradients:
            inputs[path].grad = make(call)
        for place, value in [(place, make(call)) for place, make in self.assignments]:
            place.write(value)
