"""Sparse gradients of embeddings. Each is its indices and its rows, which are ordinary tensors of the trace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradkiln.core.dim import UndecidableError
from gradkiln.pytorch import private
from gradkiln.pytorch.ledger import Ledger
from gradkiln.pytorch.memory import Memory
from gradkiln.pytorch.sizes import Sized

_FROM_OUTSIDE = (
    "a sparse tensor from outside the function cannot be compiled. For a sparse .grad, call zero_grad() with "
    "set_to_none=True, backward() and step() in one function"
)
_OF_ROWS = ("neg", "mul", "div")


class Sparse:
    """Its methods are written in PyTorch's operations on dense tensors, which the trace hears."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def _memory(self, tensor: torch.Tensor) -> Memory:
        return self.ledger.aside(lambda: self.ledger.touch(tensor, may_be_a_copy=True))

    def parts(self, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A vector of indices, which may repeat, and a row for each."""
        indices, rows = self.ledger.aside(private.sparse_parts, tensor)
        memory = self.ledger.aside(self.ledger.known_memory, rows)
        if memory is None or not memory.is_in_sparse:
            self.ledger.refuse(_FROM_OUTSIDE)
        return indices[0], rows

    def made(self, indices: torch.Tensor, rows: torch.Tensor, shape: Any, *, is_coalesced: bool = False) -> Any:
        if Sized in (type(indices), type(rows)):
            raise UndecidableError("it makes a sparse tensor")
        self._memory(rows).is_in_sparse = True
        return self.ledger.aside(private.sparse_of, indices[None], rows, shape, is_coalesced)

    def summed_in_each(self, tensor: torch.Tensor) -> torch.Tensor:
        """`coalesce` for optimisers, in a size that no value decides: each repeat of an index has the whole sum."""
        indices, rows = self.parts(tensor)
        indices, order = indices.sort()
        runs = torch.cat([torch.zeros_like(indices[:1]), (indices[1:] != indices[:-1]).cumsum(0)])
        sums = torch.zeros_like(rows).index_add_(0, runs, rows.index_select(0, order)).index_select(0, runs)
        self._memory(indices).repeats_count_once = True
        return self.made(indices, sums, tensor.shape, is_coalesced=True)

    def _added_to(self, dense: torch.Tensor, tensor: torch.Tensor, factor: Any) -> torch.Tensor:
        indices, rows = self.parts(tensor)
        rows = _scaled(rows, factor).to(dense.dtype)
        if self._memory(indices).repeats_count_once:
            return dense.index_copy_(0, indices, dense.index_select(0, indices) + rows)
        return dense.index_add_(0, indices, rows)

    def _sum(self, first: torch.Tensor, second: torch.Tensor, factor: Any, *, is_in_place: bool) -> Any:
        if first.shape != second.shape or first.dtype != second.dtype or not second.is_sparse:
            return NotImplemented
        if not first.is_sparse:
            return self._added_to(first if is_in_place else first.clone(), second, factor)
        (indices, rows), (more_indices, more_rows) = self.parts(first), self.parts(second)
        found = self.made(
            torch.cat([indices, more_indices]), torch.cat([rows, _scaled(more_rows, factor)]), first.shape
        )
        if is_in_place:
            self.ledger.aside(setattr, first, "data", found)
        return first if is_in_place else found

    def operate(self, name: str, named: dict[str, Any], run: Callable[[], Any]) -> Any:
        """An ATen operation that takes or makes a sparse tensor. `NotImplemented` if it cannot be compiled."""
        x, stem = named.get("self"), name.removesuffix("_")
        if name == private.MAKES_SPARSE and named["sparse_dim"] == 1:
            is_coalesced = bool(named["is_coalesced"]) or named["values"].shape[0] < 2
            return self.made(named["indices"][0], named["values"], named["size"], is_coalesced=is_coalesced)
        if x is None or "out" in named:
            return NotImplemented
        if stem == "add" and isinstance(named["other"], torch.Tensor):
            return self._sum(x, named["other"], named["alpha"], is_in_place=name != stem)
        if name == "sparse_mask" and not x.is_sparse and named["mask"].is_coalesced():
            indices = self.parts(named["mask"])[0]
            return self.made(indices.clone(), x.index_select(0, indices), x.shape, is_coalesced=True)
        if not x.is_sparse:
            return NotImplemented
        indices, rows = self.parts(x)
        others = [own for key, own in named.items() if key != "self"]
        if name in private.READ_SPARSE:
            return self.ledger.aside(run)
        if stem == "clone" or (stem in _OF_ROWS and len(others) < 2 and not any(map(_has_axes, others))):
            found = rows.clone() if stem == "clone" else getattr(rows, name)(*others)
            return x if name != stem else self.made(indices.clone(), found, x.shape, is_coalesced=x.is_coalesced())
        if name == "_to_dense":
            return self._added_to(rows.new_zeros(x.shape), x, 1)
        if name == "_coalesce":
            distinct, places = torch.unique(indices, return_inverse=True)
            sums = rows.new_zeros((len(distinct), *rows.shape[1:])).index_add_(0, places, rows)
            return self.made(distinct, sums, x.shape, is_coalesced=True)
        return NotImplemented


def _has_axes(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and (value.is_sparse or value.ndim > 0)


def _scaled(rows: torch.Tensor, factor: Any) -> torch.Tensor:
    return rows if type(factor) is int and factor == 1 else rows * factor


def embedding(weight: torch.Tensor, indices: torch.Tensor, padding_row: int) -> torch.Tensor:
    """With a sparse gradient whose size no value decides: padding adds zeros to a row that is looked up anyway."""
    is_kept = indices != padding_row
    if not is_kept.any():
        return torch.embedding(weight, indices, padding_row, False, True)
    rows = torch.embedding(
        weight, torch.where(is_kept, indices, torch.where(is_kept, indices, -1).max()), -1, False, True
    )
    return torch.where(is_kept[..., None], rows, weight.detach()[padding_row])
