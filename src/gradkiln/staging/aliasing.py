"""Finding the tensors that a function would change under one name while it reads them under another."""

from __future__ import annotations

import collections
import sys
from collections.abc import Sequence
from typing import Any

from gradkiln.staging.arguments import Kind as ArgumentKind
from gradkiln.staging.trace import Trace
from gradkiln.tensors.sharing import UNSHARED, Kind, living_source, root_of
from gradkiln.tensors.tensor import Tensor


class Writes:
    """What a trace writes to."""

    def __init__(self, trace: Trace) -> None:
        arguments = trace.arguments
        self.state = [number for number, state in enumerate(trace.state) if state.is_written]
        self.by_attribute = [number for number in self.state if trace.state[number].owner is not None]
        self.owners = {*trace.gradients_after, *trace.gradient_values}  # Of gradients.
        self.gradients_read, self.gradients_edited = list(trace.gradients_before), trace.gradients_edited
        replaced = {owner for owner, is_there in trace.gradients_after.items() if is_there}
        self.gradients_added_to = replaced.intersection(trace.gradients_before)
        self.tensors = [
            position
            for position in arguments.inputs
            if arguments.kinds[position] is ArgumentKind.TENSOR and position not in trace.twins
        ]
        self.values = [position for position in self.tensors if position in trace.argument_writes]
        changed = {*trace.argument_writes, *trace.argument_gradients, *trace.argument_flags}
        self.arguments = [position for position in self.tensors if position in changed]

    def roots(self, state: Sequence[Tensor]) -> set[Tensor]:
        """The state that no argument may be, or be a view of."""
        return {root_of(state[number]) for number in self.state} | self.owners

    def aliased(self, state: Sequence[Tensor], leaves: Sequence[Any]) -> set[Tensor]:
        """The tensors that a trace must know by their identity for its writes to be right."""
        # A write through a gradient that is held elsewhere, or through an attribute that shares its memory.
        found: set[Any] = {owner._grad for owner in self.gradients_edited if _is_there(owner._grad) and _is_held(owner)}
        found |= {owner._grad for owner in self.gradients_added_to if owner._grad is not None and owner._grad._view}
        found |= {state[number] for number in self.by_attribute if _is_shared(state[number])}
        gradients: list[Any] = [owner._grad for owner in self.gradients_read]
        tensors = [*state, *[leaves[position] for position in self.tensors], *filter(_is_there, gradients)]
        uses = collections.Counter(map(root_of, tensors))
        written = self.roots(state) | {root_of(leaves[position]) for position in self.arguments}
        for position in self.values:
            source = living_source(root_of(leaves[position]))
            if source is not None and (source[1].kind is not Kind.DETACHED or _reaches(leaves[position], uses)):
                found.add(leaves[position])
                found.update(tensor for tensor in tensors if root_of(tensor) in _source_roots(leaves[position]))
        return found | {tensor for tensor in tensors if root_of(tensor) in written and uses[root_of(tensor)] > 1}


def _is_there(tensor: Tensor | None) -> bool:
    return tensor is not None and not tensor._is_reused


def _is_held(owner: Any) -> bool:
    return sys.getrefcount(owner._grad) > UNSHARED or _is_shared(owner._grad)


def _is_shared(tensor: Tensor) -> bool:
    return tensor._view is not None or living_source(tensor) is not None


def _source_roots(tensor: Tensor) -> set[Any]:
    return {source.root() for source in root_of(tensor)._sources}


def _reaches(tensor: Tensor, used: collections.Counter[Tensor]) -> bool:
    return not _source_roots(tensor).isdisjoint(used)
