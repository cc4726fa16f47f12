"""The gradient of a table that was only looked up in: the rows that were read, and what each of them gets."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from gradkiln.core.basics import reshape, zeros
from gradkiln.core.context import context
from gradkiln.core.dtypes import DType
from gradkiln.core.node import Node, stop_gradient
from gradkiln.core.shapes import Shape
from gradkiln.primitives.arrays.indexing import GATHER, scatter
from gradkiln.primitives.arrays.movement import concatenate
from gradkiln.tensors.cell import at_one_step
from gradkiln.tensors.tensor import Tensor, is_leaf, read, read_in, wrap


class Rows(NamedTuple):
    indices: Node  # A vector, which may repeat.
    values: Node
    shape: Shape  # Of the table.

    @classmethod
    def of(cls, shape: Shape, parts: Sequence[tuple[Node, Node]]) -> Rows:
        """From indices of any shape and their values. The products are copies, as those may be another library's."""
        indices = concatenate([reshape(own, (math.prod(own.shape),)) * 1 for own, _ in parts], 0)
        values = concatenate([reshape(own, (math.prod(at.shape), *shape[1:])) * 1 for at, own in parts], 0)
        return cls(indices, stop_gradient(values), shape)

    def dense(self) -> Node:
        return scatter(zeros(self.shape, self.values.dtype), [self.indices], self.values, accumulate=True)


class RowGradient(Tensor):
    """To its users it is an ordinary tensor, whose array is made when it is first needed."""

    _rows: Rows = None  # type: ignore[assignment]
    _dense: Node | None = None

    @functools.cached_property
    def _node(self) -> Node | None:  # type: ignore[override]
        self._dense = self._rows.dense()
        return self._dense

    @property
    def shape(self) -> Shape:
        return super().shape if "_node" in vars(self) else self._rows.shape

    @property
    def dtype(self) -> DType:
        return super().dtype if "_node" in vars(self) else self._rows.values.dtype

    def __reduce__(self) -> tuple[Any, ...]:
        return wrap(read(self)).__reduce__()

    def __copy__(self) -> Tensor:
        return wrap(read(self)).__copy__()


def row_gradient(rows: Rows, scope: Any) -> Tensor:
    gradient = object.__new__(RowGradient)
    gradient._rows = rows
    if scope is not None:  # A trace drops the dense form unless it is used.
        gradient._scope, _ = scope, gradient._node
    return gradient


def rows_of(gradient: Tensor | None) -> Rows | None:
    """None for one that never had them, or has been written to."""
    if not isinstance(gradient, RowGradient) or gradient._scope is not context.scope:
        return None
    return gradient._rows if vars(gradient).get("_node", gradient._dense) is gradient._dense else None


class RowCell(Tensor):
    """What compiled code leaves in `_grad` for such a gradient. It is reused, so never handed out."""

    _is_reused = True

    def __init__(self, rows: Rows) -> None:
        self.parts, self._shape = [wrap(zeros(*own.type)) for own in rows[:2]], rows.shape

    def _taken_out(self) -> Tensor:
        indices, values = at_one_step(self.parts, lambda: [read_in(None, own) for own in self.parts])
        return row_gradient(Rows(indices, values, self._shape), None)


def lookups(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """The leaves among `nodes` that are used only by looking rows up, and those lookups."""
    found: dict[Node, list[Node]] = {}
    for node in nodes:
        if node.primitive is GATHER and len(node.inputs) == 2 and is_leaf(node.inputs[0]):
            found.setdefault(node.inputs[0], []).append(node)
    for node in nodes if found else ():
        if not (node.primitive is GATHER and len(node.inputs) == 2):
            for operand in node.inputs:
                found.pop(operand, None)
    return found
