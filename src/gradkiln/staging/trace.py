"""What a trace has found: a graph, and how it is tied to Python's objects."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gradkiln.core.body import Body
from gradkiln.core.node import Node
from gradkiln.staging.arguments import Arguments
from gradkiln.staging.guests import FileNotes, Link
from gradkiln.staging.python.places import Place
from gradkiln.staging.python.watcher import Effect, Watcher
from gradkiln.staging.scope import State
from gradkiln.staging.sizes import Sizes
from gradkiln.staging.stand_ins.inputs import Formula
from gradkiln.staging.templates import Template
from gradkiln.tensors.tensor import Tensor


class Lifted(NamedTuple):
    """A float from Python's state that is a run-time input: the value of `place`, or an `entry` of that.

    With no place it is the array of a guest's tensor, which the link finds.
    """

    place: Place | None
    entry: int | None
    value: Any


@dataclass
class Trace:
    """A function as a body: (arguments, lifted floats, state) -> (results, new values of the written state)."""

    arguments: Arguments
    watcher: Watcher
    sizes: Sizes | None
    padded: Body | None = None  # With run-time sizes: the body that is compiled, which takes them last.
    link: Link | None = None
    guards: list[Node] = field(default_factory=list)  # The checks that stand for `if tensor:`.
    returned: Template = field(init=False)
    body: Body = field(init=False)
    state: list[State] = field(default_factory=list)
    lifted: list[Lifted] = field(default_factory=list)
    conditions: dict[Formula, Any] = field(default_factory=dict)  # What the run-time inputs must give.
    needed_at: Any = None  # The line of the last condition on a whole value.
    twins: dict[int, int] = field(default_factory=dict)  # From an argument to an earlier one that is the same object.
    attributes: list[tuple[Any, str, Any]] = field(default_factory=list)  # What each read must still find.
    tuple_lengths: list[tuple[Any, str, int]] = field(default_factory=list)
    gradients_before: dict[Tensor, bool] = field(default_factory=dict)  # Whether `.grad` was there, where read.
    gradients_after: dict[Tensor, bool] = field(default_factory=dict)
    row_cells: dict[Tensor, Tensor] = field(default_factory=dict)  # Where those are that are kept as rows.
    gradients_edited: set[Tensor] = field(default_factory=set)  # Whose `.grad` is changed in place.
    gradients_pinned: dict[Tensor, Tensor] = field(default_factory=dict)  # Whose must be this very tensor.
    gradient_values: dict[Tensor, Template] = field(default_factory=dict)  # Whose becomes a tensor of its own.
    stores: list[tuple[Any, str, Template]] = field(default_factory=list)  # Assignments to attributes.
    argument_writes: dict[int, int] = field(default_factory=dict)  # From an argument leaf to a result.
    argument_gradients: dict[int, int | None] = field(default_factory=dict)
    argument_flags: dict[int, bool] = field(default_factory=dict)  # Where the function sets `requires_grad`.
    # For a container among the arguments that is changed: its entries afterwards, each an old key or a new value.
    container_writes: dict[int, dict[Any, Any]] = field(default_factory=dict)
    escapes: list[tuple[Tensor, int, bool]] = field(default_factory=list)  # Each with its result, and if it is a leaf.
    rebound: list[int] = field(default_factory=list)  # The state, and the arguments, whose `.data` is assigned.
    rebound_arguments: list[int] = field(default_factory=list)
    array_results: set[int] = field(default_factory=set)
    needs_arguments: bool = False  # A template does.
    differentiable: list[int] = field(default_factory=list)  # The results that a later derivative could pass through.

    def tells_apart(self, container: Any) -> bool:
        """Whether the function could tell a container from its copy without changing either."""
        return self.watcher.reach.names.compares_identity or type(container).__hash__ is object.__hash__

    @property
    def effects(self) -> list[Effect]:
        return self.watcher.effects

    @property
    def is_reusable(self) -> bool:
        return not self.effects and self.watcher.reach.is_complete

    @property
    def notes(self) -> FileNotes:
        return FileNotes() if self.link is None else self.link.notes

    @property
    def variables(self) -> list[tuple[str, Any]]:
        """The globals and closure variables that the function can reach, by name."""
        places = self.watcher.reach.places.values()
        return [(place.label, place.value) for place in places if place.is_variable]

    @property
    def argument_count(self) -> int:
        return len(self.body.inputs) - len(self.state)

    @property
    def result_count(self) -> int:
        return len(self.body.outputs) - sum(state.final is not None for state in self.state)

    @property
    def updates(self) -> dict[int, int]:
        """For each output that is a new value of state, the input that it replaces."""
        written = [slot for slot, state in enumerate(self.state, self.argument_count) if state.final is not None]
        return dict(enumerate(written, self.result_count))
