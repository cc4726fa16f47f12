"""Where compiled code leaves a parameter's `.grad`. The memory is used again while nobody else holds it."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradkiln.core.node import constant
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import DTYPES, fills_its_storage, is_ordinary, memory_order, sharing, storage_array
from gradkiln.tensors.cell import ring_cell

_cells: weakref.WeakValueDictionary[int, Cell] = weakref.WeakValueDictionary()


def is_like(gradient: Any, owner: torch.Tensor) -> bool:
    """Whether a cell can hold it."""
    return (
        type(gradient) is torch.Tensor
        and is_ordinary(gradient)
        and not (gradient.requires_grad or gradient.is_conj() or gradient.is_neg())
        and (gradient.dtype, gradient.shape) == (owner.dtype, owner.shape)
        and all(size == 1 or a == b for size, a, b in zip(owner.shape, gradient.stride(), owner.stride()))
        and fills_its_storage(gradient)
    )


class Cell:
    """`state` has the elements of `tensor`, in the order in which they lie. All compiled functions share it."""

    def __init__(self, owner: torch.Tensor) -> None:
        self.owner, self.order = owner, memory_order(owner.stride())
        self.layout = owner.dtype, owner.shape, owner.stride()
        self.state = sharing(self._hold(self._new()))

    def _new(self) -> torch.Tensor:
        with torch.inference_mode(False):
            return torch.zeros_like(self.owner.detach())

    def _hold(self, tensor: torch.Tensor) -> np.ndarray:
        self.tensor, self.address, self.storage = tensor, tensor.data_ptr(), private.storage_handle(tensor)
        shape = tuple(tensor.shape[axis] for axis in self.order)
        return storage_array(tensor.untyped_storage(), shape, DTYPES[tensor.dtype])

    def _move_to(self, tensor: torch.Tensor) -> None:
        self.state._node = constant(self._hold(tensor))
        ring_cell(self.state)

    def holders(self) -> tuple[int, int, int]:
        return sys.getrefcount(self.tensor), *private.holders(self.tensor)

    def can_take_the_gradient(self) -> bool:
        """Whether `.grad` has memory of its own that is laid out as the cell's."""
        return is_like(self.owner.grad, self.owner) and has_own_memory(self.owner.grad)

    def prepare(self, *, is_read: bool, is_replaced: bool) -> None:
        has_moved = self.tensor.data_ptr() != self.address
        if is_read and (has_moved or self.owner.grad is not self.tensor):
            self._move_to(self.owner.grad)
        elif has_moved:
            self._move_to(self._new())
        if is_replaced and self.holders() != UNHELD[self.owner.grad is self.tensor]:
            self._move_to(self._new().copy_(self.tensor) if is_read else self._new())

    def readiness(self, name: Callable[[object], str], *, is_read: bool, is_replaced: bool, is_there: bool) -> str:
        """As generated code: that `prepare` would do nothing. `is_there` is about `.grad` before the call."""
        own = name(self)
        tests = [f"{name(self.owner)}.grad is {own}.tensor"] * is_there + [f"{own}.tensor.data_ptr() == {own}.address"]
        if is_replaced:
            counts = [f"references({own}.tensor)", *private.holders_text(f"{own}.tensor", f"{own}.storage", name)]
            tests += [f"{count} == {expected}" for count, expected in zip(counts, UNHELD[is_there])]
        return " and ".join(tests)


class RowCell:
    """The same for a sparse gradient that one version makes anew on each call. `states` are its indices and rows."""

    def __init__(self, owner: torch.Tensor, example: torch.Tensor) -> None:
        self.owner, self._is_coalesced = owner, example.is_coalesced()
        self._types = [(own.shape, own.dtype) for own in private.sparse_parts(example)]
        self.states = list(map(sharing, self._renew()))

    def _renew(self) -> list[np.ndarray]:
        with torch.inference_mode(False):
            indices, rows = (torch.zeros(shape, dtype=dtype, device="cpu") for shape, dtype in self._types)
            self.tensor = private.sparse_of(indices, rows, self.owner.shape, self._is_coalesced)
        del indices, rows
        self._parts = private.sparse_parts(self.tensor)
        self._storages = list(map(private.storage_handle, self._parts))
        arrays = [storage_array(own.untyped_storage(), tuple(own.shape), DTYPES[own.dtype]) for own in self._parts]
        self._marks = private.marks_of_sparse(self.tensor, self._parts, self._storages)
        return arrays

    def is_free(self) -> bool:
        """Whether nobody holds the tensor or a part of it, or has changed it."""
        holders = sys.getrefcount(self.tensor), private.use_count(self.tensor)
        is_unheld = holders == UNHELD[self.owner.grad is self.tensor][:2]
        return is_unheld and private.marks_of_sparse(self.tensor, self._parts, self._storages) == self._marks

    def prepare(self, **how: bool) -> None:
        if not self.is_free():
            for state, array in zip(self.states, self._renew()):
                state._node = constant(array)
                ring_cell(state)

    def readiness(self, name: Callable[[object], str], *, is_there: bool, **how: bool) -> str:
        return " and ".join(
            [f"{name(self.owner)}.grad is {name(self)}.tensor"] * is_there + [f"{name(self.is_free)}()"]
        )


def cell_of(owner: torch.Tensor) -> Cell:
    cell = _cells.get(id(owner))
    if cell is None or cell.layout != (owner.dtype, owner.shape, owner.stride()):
        cell = _cells[id(owner)] = Cell(owner)
    return cell


def has_own_memory(gradient: torch.Tensor) -> bool:
    return private.holders(gradient) == UNHELD[True][1:]


def _count_holders() -> dict[bool, tuple[int, int, int]]:
    with private.unrecorded(), torch.inference_mode(False):
        cell = Cell(torch.zeros(1, device="cpu"))
        alone = cell.holders()
        cell.owner.grad = cell.tensor
        return {False: alone, True: cell.holders()}


UNHELD = _count_holders()
"""The counts for a cell's tensor that nobody else holds, by whether it is the `.grad`."""
