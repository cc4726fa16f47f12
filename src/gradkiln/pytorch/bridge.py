"""PyTorch's part in one trace, as `jit` sees it."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gradkiln.core.context import count_as_library
from gradkiln.core.node import Node
from gradkiln.pytorch import files, private
from gradkiln.pytorch.arrays import array_of as _array_of
from gradkiln.pytorch.arrays import geometry_of, is_dense
from gradkiln.pytorch.derivative import Recording
from gradkiln.pytorch.draws import Seeding, Streams
from gradkiln.pytorch.interception import Interception, graph_behind
from gradkiln.pytorch.ledger import Ledger, can_be_an_input
from gradkiln.pytorch.link import TorchLink
from gradkiln.pytorch.linking import Linking
from gradkiln.pytorch.optimizers import branchless_extremes
from gradkiln.pytorch.outside import Path, overlap_in_a_write
from gradkiln.pytorch.private import is_being_transformed
from gradkiln.pytorch.recorder import Recorder
from gradkiln.pytorch.results import INERT, can_be_remade, leaves_of
from gradkiln.staging.guests import Guest, Link
from gradkiln.staging.habits import Unrepeatable
from gradkiln.staging.python.authors import guest_packages
from gradkiln.staging.python.entries import Entries
from gradkiln.staging.python.places import Field, Item, Place
from gradkiln.staging.python.watcher import CannotUndo
from gradkiln.staging.stand_ins.base import is_stand_in
from gradkiln.staging.templates import Outputs
from gradkiln.tensors.tensor import Tensor, wrap

if TYPE_CHECKING:
    from gradkiln.staging.tracer import Tracer

__all__ = ["Session", "array_of", "can_be_an_input", "from_array", "is_being_transformed", "is_on_the_cpu"]

guest_packages.add("torch")
count_as_library(os.path.dirname(torch.__file__))
from_array = torch.from_numpy
_MOST_PLACES = 10_000
_IN_A_STEP = "call backward() inside the compiled function"


def is_on_the_cpu(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu


def array_of(tensor: torch.Tensor) -> np.ndarray:
    with private.unrecorded():
        return _array_of(tensor)


def _tensors_of(value: Any) -> list[torch.Tensor]:
    """Those of a place that holds one, or a tuple of them."""
    parts = value if type(value) is tuple else [value]
    return list(parts) if parts and all(type(part) is torch.Tensor for part in parts) else []


class Session(Guest):
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self.watcher = tracer, tracer.watcher
        self.ledger, self.streams = Ledger(tracer), Streams(is_for_a_file=tracer.habits is None)
        self.interception = Interception(Recorder(self.ledger, self.streams))
        self.streams.of(None)
        self._settings = private.settings_test()
        self._assignments: list[tuple[Place, Any]] = []
        self._claimed: dict[int, Any] = {}
        self._live: list[torch.Tensor] = []
        self._nodes: dict[int, Node] = {}
        self._recording: Recording | None = None
        self._is_rewound = False

    def owns(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor | torch.Generator)

    def is_inert(self, value: Any) -> bool:
        return issubclass(type(value), (*INERT, *private.OPERATOR_TYPES, torch.Size))

    version_of = staticmethod(private.dict_version)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.interception.recorder.mode)
            stack.enter_context(self.interception.mode)
            stack.enter_context(branchless_extremes())
            stack.enter_context(self._sharing_arrays())
            if self.tracer.habits is None:
                stack.enter_context(private.as_an_export())
            try:
                yield
            except CannotUndo:
                if self.tracer.trace.sizes is not None:
                    raise
                raise Unrepeatable("uses a file, an iterator or an object written in C", "do that outside") from None

    @contextlib.contextmanager
    def _sharing_arrays(self) -> Iterator[None]:
        """`torch.from_numpy` asks nothing of its argument, and would refuse a stand-in."""
        before = torch.from_numpy
        if self.watcher.has_stand_ins and before is from_array:
            torch.from_numpy = lambda array: (
                self.interception.from_numpy(array) if is_stand_in(array) else before(array)
            )
        try:
            yield
        finally:
            torch.from_numpy = before
            if (place := self.watcher.reach.places.get((Item, (id(vars(torch)), "from_numpy")))) is not None:
                place.value = before

    def enter(self, position: int, leaf: Any, tensor: Tensor) -> Any:
        with private.unrecorded():
            given = self.ledger.pass_in(leaf, tensor, Path(self.tracer.arguments.inputs[position], position))
            old = self.ledger.olds[id(leaf)]
            old.is_used = True
        return given

    def lift(self, place: Place) -> Any:
        """A place that has held other tensors before is a run-time input."""
        habits, tensors = self.tracer.habits, _tensors_of(place.value)
        if habits is None or not tensors:
            return None
        if len(habits.guests_places) > _MOST_PLACES:
            habits.guests_places.clear()
        before = habits.guests_places.setdefault(place.identity, weakref.ref(tensors[0]))
        if before is not None and before() is tensors[0]:
            return None
        habits.guests_places[place.identity] = None
        with private.unrecorded():
            olds = [self.ledger.olds.get(id(own)) for own in tensors]
            if not all(map(can_be_an_input, tensors)) or any(
                old and (old.path is None or old.leaf is not None) for old in olds
            ):
                return None
            for entry, own in enumerate(tensors):
                self.ledger.pass_in_from(own, place=place, entry=entry if type(place.value) is tuple else None)
        return place.value

    def see_method(self, owner: Any, name: str) -> None:
        if not isinstance(owner, torch.Generator):
            return
        with private.unrecorded():
            stream = self.streams.of(owner)
        stream.was_saved |= name == "get_state"
        if name in ("manual_seed", "seed", "initial_seed") or (name == "set_state" and not stream.was_saved):
            self.ledger.note("seeds one of PyTorch's generators")

    def tensor_for(self, value: Any) -> Tensor:
        with private.unrecorded():
            return wrap(self.ledger.crossing(value))

    def settle(self, result: Any) -> Any:
        if self.tracer.habits is None and self.ledger.has_recorded:
            result = self.watcher.silently(files.as_plain_containers, result)
        self.watcher.silently(self._settle, result)
        if self._live:
            self._record_backward()
        return result

    def _record_backward(self) -> None:
        drawn = [len(stream.numbers) for stream in self.streams.all.values()], len(self.tracer.branches.guards)
        self.watcher.forbids_effects = True
        try:
            self._recording = Recording(self.ledger, self._live)
        except (Exception, CannotUndo) as error:
            raise Unrepeatable(f"has a backward pass that cannot be compiled apart ({error})", _IN_A_STEP) from None
        finally:
            self.watcher.forbids_effects = False
        now = [len(stream.numbers) for stream in self.streams.all.values()], len(self.tracer.branches.guards)
        if now != drawn or self.watcher.silently(self._has_changes):
            raise Unrepeatable("has a backward pass that draws, branches or changes Python's state", _IN_A_STEP)

    def _has_changes(self) -> bool:
        reach, replayed = self.watcher.reach, self.watcher.replayed
        places = [place for place in reach.places.values() if place not in replayed and place not in reach.lifted]
        return any(place.has_changed() for place in places)

    def _settle(self, result: Any) -> None:
        reach = self.watcher.reach
        if not self.ledger.olds and not self.ledger.has_recorded:
            return
        with private.unrecorded():
            for hooks in private.global_hooks() if self.tracer.habits is not None else ():
                reach.visit(hooks, "a global hook")
            for home, name in private.global_switches():
                reach.add(Item(home, name, name))
            self._find_assignments()
            self._note_changes()
            values = [result, *[value for _, value in self._assignments]]
            tensors = {id(own): own for own in leaves_of(values, reach.seen) if isinstance(own, torch.Tensor)}
            tensors = {
                key: own
                for key, own in tensors.items()
                if own.requires_grad and key not in self.ledger.olds and key not in reach.seen
            }
            live = [
                own
                for own in tensors.values()
                if own.grad_fn is not None and self.interception.spent.isdisjoint(graph_behind([own]))
            ]
            if any(own.grad_fn is None and (live or own.grad is not None) for own in tensors.values()):
                self.ledger.note("gives back a new tensor that gathers a gradient", "make that tensor outside")
            if (
                self.tracer.habits is not None
                and not self.watcher.effects
                and reach.is_complete
                and not self._has_changes()
            ):
                self._live, self._nodes = live, {id(own): self.ledger.node_of(own) for own in live}

    def _find_assignments(self) -> None:
        """The changes to Python's state that each call can repeat: new tensors in the places of old, and flags."""
        reach = self.watcher.reach

        def is_repeatable(place: Place) -> bool:
            value = place.read()
            if type(place.value) is bool is type(value):  # A file has no guards, which a flag of any other kind needs.
                return self.tracer.habits is not None or place.key == "training"
            is_an_input = place in reach.lifted and reach.lifted[place] is place.value
            parts = value if type(value) is tuple else [value]
            return (
                is_an_input
                and type(value) in (type(place.value), private.Wrapper)
                and all(isinstance(own, torch.Tensor) for own in parts)
            )

        for place in list(reach.places.values()):
            is_whole = type(place) is Entries
            if (is_whole or type(place) in (Item, Field)) and place.has_changed():
                changes = place.changes() if is_whole else [place]  # type: ignore[attr-defined]
                if changes is not None and all(map(is_repeatable, changes)):
                    self.watcher.replayed.add(place)
                    self._assignments += [(own, own.read()) for own in changes]

    def _note_changes(self) -> None:
        ledger, seen = self.ledger, self.watcher.reach.seen
        for old in dict.fromkeys(ledger.olds.values()):
            after = old.given.grad if old.has_seen_gradient else None
            if old.has_moved() and not (old.has_new_data() and ledger.touch(old.tensor).outside is None):
                ledger.note("gives a tensor other memory or another shape, as by assigning to .data", "use copy_()")
            elif old.tensor.grad_fn is not old.grad_fn:
                ledger.note("changes a tensor from outside in a way that PyTorch differentiates", "use torch.no_grad()")
            elif (
                after is not None
                and after is not old.gradient
                and (
                    after.requires_grad
                    or (
                        old.path is None and (ledger.touch(after).outside or not is_dense(*geometry_of(old.tensor)[:2]))
                    )
                )
            ):
                ledger.note("leaves a .grad that has a graph, or that is another tensor too", "use autograd.grad")
            if old.leaf is not None and (
                id(old.tensor) in seen or (old.grad_fn is not None and old.leaf.grad is not None)
            ):
                raise Unrepeatable("differentiates through a graph that was made outside it", "detach() that tensor")
        known: set[Any] = {old.memory for old in ledger.olds.values() if id(old.tensor) in seen}
        known |= {
            ledger.known_memory(old.gradient) for old in ledger.olds.values() if isinstance(old.gradient, torch.Tensor)
        }
        if any(memory not in known and memory.outside.path is None for memory in ledger.outer_memories):
            ledger.note("uses a tensor that no variable or attribute leads to", "pass that tensor in")
        if overlap_in_a_write(ledger.outer_memories):
            ledger.note("changes memory that it also reaches in another way", "pass a copy")
        if not all(stream.is_repeatable() for stream in self.streams.all.values()):
            ledger.note("sets the state of one of PyTorch's generators")

    def claims(self, leaf: Any) -> bool:
        is_claimed = isinstance(leaf, (torch.Tensor, *INERT)) or (
            self.ledger.has_recorded and can_be_remade(leaf, self.watcher.reach.seen)
        )
        if is_claimed:
            self._claimed[id(leaf)] = leaf
        return is_claimed

    def finish(self, outputs: Outputs) -> Link | None:
        ledger, trace = self.ledger, self.tracer.trace
        if not self._settings():
            ledger.note("leaves one of PyTorch's modes changed")
        is_for_a_file = self.tracer.habits is None
        if is_for_a_file and ledger.has_noted:
            self.undo()
            return None
        if not trace.is_reusable and not is_for_a_file:
            if trace.sizes is None and any(old.leaf is not None for old in ledger.olds.values()):
                raise Unrepeatable(*(trace.effects[0][::2] if trace.effects else ("is large", "pass it less")))
            for node, array in ledger.crossings:
                node.value = array
            return None
        if not ledger.olds and not ledger.has_recorded and not self.watcher.reach.has_met_the_guest:
            return None
        with private.unrecorded():
            linking = Linking(ledger, outputs, link := TorchLink(self._settings), self._nodes)
            linking.add_results(self._claimed, self._assignments)
            if self._recording is not None and self._recording.sources:
                linking.add_derivative(self._recording, self._live)
            linking.add_writes()
            for old in linking.olds:
                if old.has_seen_gradient:
                    linking.add_gradient(old)
            linking.add_tests(ran_backward=self.interception.ran_backward)
            link.seedings = [Seeding(stream) for stream in self.streams.all.values() if stream.numbers]
            link.complete(needs_inputs=linking.needs_inputs or bool(linking.makers.objects))
            if is_for_a_file:
                files.complete(link.notes, ledger)
        self.undo()
        self._is_rewound = True
        if is_for_a_file:
            link.prepare()
        return link

    def undo(self) -> None:
        if self._is_rewound:
            return
        with private.unrecorded():
            self.ledger.undo()
            self.streams.rewind()
        for place, _ in self._assignments:
            place.write(place.value)

    def close(self) -> None:
        with private.unrecorded():
            self.ledger.release()
        if self._is_rewound:  # Gradients that it still held would have to be given new memory.
            for memory in self.ledger.outer_memories:
                memory.outside = None
            vars(self.ledger).clear()
            self._assignments = []
        # All of these hold the tracer, and circles would keep models alive.
        for part in (self.interception.recorder, self.interception):
            vars(part).clear()
        for name in ("tracer", "watcher"):
            vars(self).pop(name), vars(self.ledger).pop(name, None)
        self._claimed, self._live, self._recording = {}, [], None
