"""The PyTorch tensors that are older than a trace: what they were, and how to put them back."""

from __future__ import annotations

import copy
import itertools
import math
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import (
    Geometry,
    dtype_of,
    fills_its_storage,
    geometry_of,
    memory_order,
    on_another_storage,
    sharing,
    signs_of,
    span_of,
    storage_array,
)
from gradkiln.pytorch.gradients import UNHELD, Cell, cell_of, has_own_memory, is_like
from gradkiln.pytorch.memory import Memory
from gradkiln.staging.python.places import Place
from gradkiln.tensors.lenses import contiguous
from gradkiln.tensors.tensor import Tensor

_states: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()
"""Functions that use the same memory have the same state, so they take turns and export together."""


@dataclass(eq=False)
class Path:
    """How a call finds a tensor that is a run-time input: an argument, a place in Python, or another's `.grad`."""

    slot: int
    position: int | None = None
    place: Place | None = None
    entry: int | None = None  # Of the tuple in that place.
    gradient_of: Path | None = None

    def __post_init__(self) -> None:
        if self.place is not None:
            self.place = copy.copy(self.place)
            self.place.value = None

    def fetch(self, leaves: Any) -> Any:
        if self.gradient_of is not None:
            return self.gradient_of.fetch(leaves).grad
        if self.place is None:
            return leaves[self.position]
        return self.place.read() if self.entry is None else self.place.read()[self.entry]


@dataclass(eq=False)
class Origin:
    """Of memory that is older than the trace. `tensor` lies on it. Compiled code has it as `state`, or by a `path`."""

    tensor: torch.Tensor
    state: Tensor | None = None
    path: Path | None = None
    cell: Cell | None = None
    is_alone: bool = False  # No other tensor lay on it.
    backup: Any = None

    def span(self) -> tuple[int, int]:
        storage = self.tensor.untyped_storage()
        return span_of(self.tensor) if self.path else (storage.data_ptr(), storage.data_ptr() + storage.nbytes())

    def save(self) -> None:
        """Before the first write."""
        if self.backup is None:
            self.backup = self.tensor.untyped_storage().clone()

    def restore(self) -> None:
        storage = self.tensor.untyped_storage()
        if self.backup is not None and self.backup.nbytes() == storage.nbytes():
            storage.copy_(self.backup)


@dataclass(eq=False)
class Old:
    """One tensor object, as the trace found it. The function has `given` in its place."""

    tensor: torch.Tensor
    memory: Memory
    path: Path | None = None
    twins: list[Path] = field(default_factory=list)  # Other paths to the same object.
    is_used: bool = False
    leaf: Any = None  # Where derivatives end, if the function has a copy that is cut off from the caller's graph.
    data: Any = None  # Its own storage, while it has another on the same memory.
    gradient: Any = ()  # `.grad` before, once the trace depends on that.
    gradient_is_shared: bool = False
    was_cleared: bool = False  # `.grad` was set to None before anything was added to it.

    def __post_init__(self) -> None:
        self.given = tensor = self.tensor
        self.before = tensor.detach()
        self.requires_grad, self.grad_fn = tensor.requires_grad, tensor.grad_fn
        self.version = None if tensor.is_inference() else private.version_of(tensor)

    @property
    def has_seen_gradient(self) -> bool:
        return type(self.gradient) is not tuple

    def has_moved(self) -> bool:
        """Whether the function gave it other memory, another shape or other signs, as `lu_solve` may its `out`."""
        now, before = self.tensor, self.before
        if signs_of(now) != signs_of(before):
            return True
        return (now.data_ptr(), now.shape, now.stride()) != (before.data_ptr(), before.shape, before.stride())

    def has_new_data(self) -> bool:
        """Whether `.data` was assigned in a way that a write to the old memory can stand for."""
        now, before, origin = self.tensor, self.before, self.memory.outside
        is_alike = (now.dtype, now.shape, now.stride()) == (before.dtype, before.shape, before.stride())
        is_alike = is_alike and signs_of(now) == signs_of(before)
        return is_alike and now.data_ptr() != before.data_ptr() and origin.is_alone and fills_its_storage(before)

    def take_own_storage(self) -> torch.Tensor:
        """Put it on a second storage for the same memory, so that its views differ from any other tensor's."""
        with torch.inference_mode(self.tensor.is_inference()):
            self.data, alias = self.before, on_another_storage(self.tensor)
            if not alias.numel():  # NumPy does not keep its strides.
                alias = torch.empty_strided(alias.shape, self.tensor.stride(), dtype=alias.dtype)
            self.tensor.data = alias
        return alias

    def give_back_storage(self) -> None:
        if self.data is not None and not self.has_moved():
            with torch.inference_mode(self.tensor.is_inference()):
                self.tensor.data = self.data
        self.data = None

    def restore(self) -> None:
        tensor = self.tensor
        if self.has_moved():
            tensor.data = self.before
        if self.grad_fn is None and tensor.grad_fn is not None:
            tensor.detach_()
        if tensor.requires_grad != self.requires_grad:
            tensor.requires_grad_(self.requires_grad)
        if self.has_seen_gradient and tensor.grad is not self.gradient:
            tensor.grad = self.gradient


def _whole_storage(tensor: torch.Tensor) -> Geometry:
    """In the tensor's shape if that fills it, and else as a vector."""
    if fills_its_storage(tensor):
        return *contiguous(tuple(tensor.shape[axis] for axis in memory_order(tensor.stride()))), 0
    return (tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0


def state_memory(tensor: torch.Tensor) -> Memory:
    geometry, storage, dtype = _whole_storage(tensor), tensor.untyped_storage(), dtype_of(tensor.dtype)
    key = storage.data_ptr(), geometry[0], dtype
    if (state := _states.get(key)) is None or not math.prod(geometry[0]):
        state = _states[key] = sharing(storage_array(storage, geometry[0], dtype))
    memory = Memory(state, geometry, tensor.dtype)
    is_alone = private.holders(tensor)[1] == UNHELD[False][2]
    memory.outside = Origin(tensor.detach(), state, is_alone=is_alone)
    return memory


def gradient_memory(old: Old) -> Memory | None:
    """For `.grad` as it is before the call, if the owner's cell can stand for it."""
    gradient = old.gradient
    if not is_like(gradient, old.tensor):
        return None
    old.gradient_is_shared = not has_own_memory(gradient)
    cell = cell_of(old.tensor)
    memory = Memory(cell.state, (*contiguous(cell.state._node.shape), 0), gradient.dtype)  # type: ignore[union-attr]
    memory.outside = Origin(gradient.detach(), cell.state, cell=cell)
    return memory


def passed_memory(real: torch.Tensor, value: Tensor, path: Path) -> Memory:
    memory = Memory(value, geometry_of(real), real.dtype)
    memory.outside = Origin(real, path=path)
    return memory


def overlap_in_a_write(memories: list[Memory]) -> bool:
    """Whether some of them are the same memory under two storages, and one of those is written."""
    spans = sorted((memory.outside.span(), memory.is_written) for memory in memories)
    ends = itertools.accumulate((end for (_, end), _ in spans), max, initial=0)
    written_ends = itertools.accumulate((end * is_written for (_, end), is_written in spans), max, initial=0)
    return any(
        start < end and start < (reached if is_written else written)
        for ((start, end), is_written), reached, written in zip(spans, ends, written_ends)
    )
