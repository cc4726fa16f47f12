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
from gradkiln.pytorch.arrays import from_array, geometry_of, is_dense
from gradkiln.pytorch.assignments import Assignments
from gradkiln.pytorch.derivative import Recording
from gradkiln.pytorch.draws import Seeding, Streams
from gradkiln.pytorch.interception import Interception, graph_behind
from gradkiln.pytorch.ledger import Ledger, can_be_an_input
from gradkiln.pytorch.link import TorchLink
from gradkiln.pytorch.linking import Linking
from gradkiln.pytorch.outside import Old, Path, overlap_in_a_write
from gradkiln.pytorch.private import is_being_transformed
from gradkiln.pytorch.recorder import Recorder
from gradkiln.pytorch.results import INERT, can_be_remade, is_bare, leaves_of
from gradkiln.pytorch.values.optimizers import branchless_extremes, lift_counts
from gradkiln.pytorch.values.replacements import replacements
from gradkiln.staging.function import Compiled
from gradkiln.staging.guests import Guest, Link
from gradkiln.staging.habits import Unrepeatable
from gradkiln.staging.python.authors import guest_packages
from gradkiln.staging.python.entries import Entries
from gradkiln.staging.python.places import Item, Place
from gradkiln.staging.python.watcher import CannotUndo
from gradkiln.staging.templates import Outputs
from gradkiln.tensors.tensor import Tensor, wrap

if TYPE_CHECKING:
    from gradkiln.staging.tracer import Tracer

__all__ = ["Session", "array_of", "can_be_an_input", "from_array", "is_being_transformed", "is_on_the_cpu"]

guest_packages.add("torch")
count_as_library(os.path.dirname(torch.__file__))
private.hide_from_dynamo(Compiled.__call__)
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
        self._assignments = Assignments(self.watcher, is_for_a_file=tracer.habits is None)
        self._claimed: dict[int, Any] = {}
        self._live: list[torch.Tensor] = []
        self._nodes: dict[int, Node] = {}
        self._recording: Recording | None = None
        self._is_rewound = False

    def owns(self, value: Any) -> bool:
        return issubclass(type(value), torch.Tensor | torch.Generator)

    def is_inert(self, value: Any) -> bool:
        kinds = (*INERT, *private.OPERATOR_TYPES, torch.Size)
        is_a_counter = value is torch.utils.hooks.RemovableHandle  # The class numbers all hooks, our own too.
        return issubclass(type(value), kinds) or is_a_counter or private.is_part_of_dynamo(value)

    version_of = staticmethod(private.dict_version)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.interception.recorder.mode)
            stack.enter_context(self.interception.mode)
            stack.enter_context(branchless_extremes())
            # Autocast keeps the weights that it has converted. Those must not enter or leave a trace.
            torch.clear_autocast_cache()
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(replacements(self.interception.incoming))
            if self.tracer.habits is None:
                stack.enter_context(private.as_an_export())
            try:
                yield
            except CannotUndo:
                if self.tracer.trace.sizes is not None:
                    raise
                raise Unrepeatable("uses a file, an iterator or an object written in C", "do that outside") from None
            except RuntimeError as error:
                if not str(error).startswith("not a storage"):
                    raise
                # These constructors hear of no mode. After a TypeError, `jit` gives the function real values.
                raise TypeError(
                    "jit: torch.Tensor() and its relatives cannot take a run-time value; use torch.as_tensor"
                ) from None

    def enter(self, position: int, leaf: Any, tensor: Tensor) -> Any:
        with private.unrecorded():
            given = self.ledger.pass_in(leaf, tensor, Path(self.tracer.arguments.inputs[position], position))
            old = self.ledger.olds[id(leaf)]
            old.is_used = True
        return given

    def lift(self, place: Place) -> Any:
        """A place that has held other tensors before is a run-time input."""
        habits, tensors = self.tracer.habits, _tensors_of(place.value)
        if habits is not None and getattr(place, "key", None) == "state":
            lift_counts(self.tracer, place, self.interception.outgoing.pin_for_python)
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
        if now != drawn or not self.watcher.silently(self._assignments.are_all):
            raise Unrepeatable("has a backward pass that draws, branches or changes Python's state", _IN_A_STEP)

    def _settle(self, result: Any) -> None:
        reach = self.watcher.reach
        if not self.ledger.olds and not self.ledger.has_recorded:
            return
        with private.unrecorded():
            for hooks in private.global_hooks() if self.tracer.habits is not None else ():
                reach.visit(hooks, "a global hook")
            for home, name in private.global_switches():
                reach.add(Item(home, name, name))
            # PyTorch's layers look these up on each call, and libraries put their own in.
            reach.guard(Entries(vars(torch.nn.functional), "torch.nn.functional", set()))
            self._assignments.find()
            self._note_changes()
            values = [result, *[value for _, value in self._assignments.values]]
            found = {id(own): own for own in leaves_of(values, reach.seen) if isinstance(own, torch.Tensor)}
            self._settle_results(
                [own for key, own in found.items() if key not in self.ledger.olds and key not in reach.seen]
            )

    def _settle_results(self, new: list[torch.Tensor]) -> None:
        """Of the new tensors that outlive the call, find those that the caller may differentiate."""
        ledger, is_for_a_file = self.ledger, self.tracer.habits is None
        tracked = [own for own in new if own.requires_grad]
        spent = self.interception.spent
        live = [own for own in tracked if own.grad_fn is not None and spent.isdisjoint(graph_behind([own]))]
        if any(own.grad_fn is None and (live or own.grad is not None) for own in tracked):
            ledger.note("gives back a new tensor that gathers a gradient", "make that tensor outside")
        if is_for_a_file:
            return
        sources = [ledger.touch(own, may_be_a_copy=True).source for own in new]
        if any(source is not None and source[0].outside is not None for source in sources):
            raise Unrepeatable("gives back what it took from a tensor by indexing it with another", "clone() that")
        if any(own.retains_grad for own in tracked):
            ledger.note("gives back a tensor that retains its gradient", "return what autograd.grad gives")
        if not all(map(is_bare, new)):
            ledger.note("gives back a tensor with a class or attributes of its own", "return a plain tensor")
        if not self.watcher.effects and self.watcher.reach.is_complete and self._assignments.are_all():
            self._live, self._nodes = live, {id(own): ledger.node_of(own) for own in live}

    def _can_leave(self, old: Old, gradient: torch.Tensor) -> bool:
        """Whether each call can make such a `.grad`."""
        if gradient.requires_grad or old.path is not None:
            return not gradient.requires_grad
        if gradient.is_sparse:
            memory = None if old.gradient is None else self.ledger.known_memory(old.gradient)
            return bool(self.interception.recorder.sparse.parts(gradient)) and not (memory and memory.is_read)
        return not self.ledger.touch(gradient).outside and is_dense(*geometry_of(old.tensor)[:2])

    def _note_changes(self) -> None:
        ledger, seen = self.ledger, self.watcher.reach.seen
        for old in dict.fromkeys(ledger.olds.values()):
            after = old.given.grad if old.has_seen_gradient else None
            if old.has_moved() and not (old.has_new_data() and ledger.touch(old.tensor).outside is None):
                ledger.note("gives a tensor other memory or another shape, as by assigning to .data", "use copy_()")
            elif old.tensor.grad_fn is not old.grad_fn:
                ledger.note("changes a tensor from outside in a way that PyTorch differentiates", "use torch.no_grad()")
            elif after is not None and after is not old.gradient and not self._can_leave(old, after):
                ledger.note("leaves a .grad that has a graph, or that is another tensor too", "use autograd.grad")
            if old.path is not None and not is_bare(old.given) and self.tracer.habits is not None:
                if old.leaf is not None:
                    raise Unrepeatable("gives a tensor an attribute", "do that outside")
                ledger.note("gives a tensor an attribute")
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
        if self.tracer.habits is not None and any(issubclass(type(own), private.SCRIPT_TYPES) for own in seen.values()):
            ledger.note("uses a TorchScript module", "use the module that it was made from")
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
            self._assignments.let_stand()
            return None
        if not ledger.olds and not ledger.has_recorded and not self.watcher.reach.has_met_the_guest:
            return None
        with private.unrecorded():
            linking = Linking(ledger, outputs, link := TorchLink(self._settings), self._nodes)
            linking.add_results(self._claimed, self._assignments.values)
            self._assignments.keep_inputs()
            if self._recording is not None and self._recording.sources:
                linking.add_derivative(self._recording, self._live)
            linking.add_writes()
            for old in linking.olds:
                if old.has_seen_gradient:
                    linking.add_gradient(old)
            linking.add_tests(ran_backward=self.interception.ran_backward)
            link.seedings = [Seeding(stream) for stream in self.streams.all.values() if stream.numbers]
            link.complete(needs_inputs=linking.needs_inputs or bool(linking.makers.objects))
            del linking.makers  # A circle would hold the tensors, and guards count their holders.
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
        self._assignments.undo()

    def close(self) -> None:
        with private.unrecorded():
            self.ledger.release()
        if self._is_rewound:  # Gradients that it still held would have to be given new memory.
            for memory in self.ledger.outer_memories:
                memory.outside = None
            vars(self.ledger).clear()
        # All of these hold the tracer, and circles would keep models alive.
        interception = self.interception
        for part in (interception.recorder, interception.incoming, interception.outgoing, interception):
            vars(part).clear()
        self._assignments.close(keeps_values=not self._is_rewound)
        for name in ("tracer", "watcher"):
            vars(self).pop(name), vars(self.ledger).pop(name, None)
        self._claimed, self._live, self._recording = {}, [], None
