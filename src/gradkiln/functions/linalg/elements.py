"""Diagonals, and products of vectors."""

from __future__ import annotations

from typing import Any

from gradkiln.core.basics import broadcast_to, zeros
from gradkiln.core.shapes import broadcast_shapes, normalize_axis
from gradkiln.functions import manipulation, products
from gradkiln.primitives.arrays.movement import concatenate, move_axis, pad
from gradkiln.primitives.linalg import matrices
from gradkiln.tensors.arguments import accepts_dim
from gradkiln.tensors.operands import promoted
from gradkiln.tensors.tensor import Tensor, wrap


def diagonal(x: Any, /, *, offset: int = 0) -> Tensor:
    """The diagonal of each matrix; a positive `offset` is above the main one."""
    return manipulation.diagonal(x, offset, -2, -1)


def trace(x: Any, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    """The sum of each matrix's diagonal."""
    return products.trace(x, offset, -2, -1, dtype)


def outer(x1: Any, x2: Any, /) -> Tensor:
    """The matrix of all products of two vectors' elements."""
    first, second = promoted("outer", x1, x2)
    if first.ndim != 1 or second.ndim != 1:
        raise ValueError(f"outer: got shapes {first.shape} and {second.shape}; pass two vectors")
    return wrap(matrices.as_column(first) * second)


@accepts_dim
def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """Cross products of the vectors of 3 elements along `axis`. The other axes broadcast."""
    operands = promoted("cross", x1, x2)
    first, second = (move_axis(x, normalize_axis("cross", axis, x.ndim), x.ndim - 1) for x in operands)
    if first.shape[-1] != 3 or second.shape[-1] != 3:
        raise ValueError(f"cross: got shapes {operands[0].shape} and {operands[1].shape}; axis {axis} must have size 3")
    rank = len(broadcast_shapes("cross", first.shape, second.shape))
    a, b = ([matrices.columns(x, position, 1) for position in range(3)] for x in (first, second))
    result = concatenate([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], rank - 1)
    return wrap(move_axis(result, rank - 1, axis % rank))


def block_diag(*blocks: Any) -> Tensor:
    """The matrix with `blocks` along its diagonal. A vector counts as one row, and leading axes broadcast."""
    nodes = [manipulation.with_rank(node, 2) for node in promoted("block_diag", *(blocks or [[]]))]
    stack = broadcast_shapes("block_diag", *[node.shape[:-2] for node in nodes])
    width, before, bands = sum(node.shape[-1] for node in nodes), 0, []
    for node in nodes:
        margins = [*[(0, 0)] * (len(stack) + 1), (before, width - before - node.shape[-1])]
        bands.append(pad(broadcast_to(node, stack + node.shape[-2:]), margins, zeros((), node.dtype)))
        before += node.shape[-1]
    return wrap(concatenate(bands, len(stack)))
