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
        and not gradient.requires_grad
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
