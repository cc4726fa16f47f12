"""Matrix products and their relatives, all as contractions of the operands in their own shapes."""

from __future__ import annotations

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from gradkiln.core.basics import cast, reshape
from gradkiln.core.dtypes import int64, is_bool
from gradkiln.core.node import Node
from gradkiln.core.shapes import broadcast_shapes, normalize_axes, normalize_axis
from gradkiln.functions.manipulation import diagonal_of, flat, with_rank
from gradkiln.functions.reductions import accumulator
from gradkiln.primitives.arrays.contraction import contract
from gradkiln.primitives.arrays.movement import move_axis
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.complexes.parts import conjugate
from gradkiln.tensors.arguments import accepts_dim
from gradkiln.tensors.operands import promoted
from gradkiln.tensors.tensor import Tensor, wrap

__all__ = ["dot", "inner", "kron", "matmul", "outer", "tensordot", "trace", "vdot", "vecdot"]


class Labelled(NamedTuple):
    """A node with a label for each axis."""

    node: Node
    labels: Sequence[Hashable]

    def without_broadcast(self, sizes: dict[Any, Any]) -> Labelled:
        """Drop the axes of size 1 whose labels have another size in `sizes`."""
        kept = [(label, size) for label, size in zip(self.labels, self.node.shape) if size == sizes.get(label, size)]
        return Labelled(reshape(self.node, tuple(size for _, size in kept)), [label for label, _ in kept])


def product(left: Labelled, right: Labelled, labels: Sequence[Hashable]) -> Node:
    """`contract`, where for bools the sum is `or`."""
    if is_bool(left.node.dtype):
        return contract(cast(left.node, int64), cast(right.node, int64), left.labels, right.labels, labels) > 0
    return contract(left.node, right.node, left.labels, right.labels, labels)


def _batched(function: str, left: Node, right: Node, left_core: str, right_core: str, core: str) -> Node:
    """A product over the last axes, which have the given labels, while the leading ones broadcast."""
    stacks = left.shape[: left.ndim - len(left_core)], right.shape[: right.ndim - len(right_core)]
    try:
        batch = broadcast_shapes(function, *stacks)
    except ValueError:
        raise ValueError(
            f"{function}: the leading axes of shapes {left.shape} and {right.shape} do not broadcast; "
            "their sizes must be equal or 1"
        ) from None
    sizes = dict(enumerate(batch, -len(batch)))
    first, second = (
        Labelled(node, [*range(-len(stack), 0), *own]).without_broadcast(sizes)
        for node, stack, own in zip((left, right), stacks, (left_core, right_core))
    )
    return product(first, second, [*sizes, *core])


def _check_sizes(function: str, left: Node, right: Node, left_axes: Sequence[int], right_axes: Sequence[int]) -> None:
    if [left.shape[axis] for axis in left_axes] != [right.shape[axis] for axis in right_axes]:
        raise ValueError(
            f"{function}: shapes {left.shape} and {right.shape} do not line up: axes {tuple(left_axes)} of the first "
            f"must have the sizes of axes {tuple(right_axes)} of the second; transpose or reshape one operand"
        )


def matmul(x1: Any, x2: Any, /) -> Tensor:
    """x1 @ x2. Leading axes broadcast, and a vector counts as a row on the left and a column on the right."""
    left, right = promoted("matmul", x1, x2)
    if not left.shape or not right.shape:
        raise ValueError(f"matmul: got shapes {left.shape} and {right.shape}; to scale by a number use *")
    rows, columns = "i" * (left.ndim > 1), "j" * (right.ndim > 1)
    if len(right.shape) <= 2 and not is_bool(left.dtype):  # Nothing broadcasts, and `contract` checks the sizes.
        own = tuple(range(len(left.shape) - 1))
        return wrap(contract(left, right, (*own, "k"), "k" + columns, (*own, *columns)))
    _check_sizes("matmul", left, right, (-1,), (-1 - len(columns),))
    return wrap(_batched("matmul", left, right, rows + "k", "k" + columns, rows + columns))


@accepts_dim
def vecdot(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    """Dot products of the vectors along `axis`. The other axes broadcast."""
    left, right = (
        move_axis(node, normalize_axis("vecdot", axis, node.ndim), node.ndim - 1) for node in promoted("vecdot", x1, x2)
    )
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(f"vecdot: axis {axis} has sizes {left.shape[-1]} and {right.shape[-1]}; they must be equal")
    return wrap(_batched("vecdot", conjugate(left), right, "k", "k", ""))


def _summed(function: str, left: Node, right: Node, left_axes: Any, right_axes: Any) -> Tensor:
    left_axes = normalize_axes(function, left_axes, left.ndim)
    right_axes = normalize_axes(function, right_axes, right.ndim)
    _check_sizes(function, left, right, left_axes, right_axes)
    partners = dict(zip(right_axes, left_axes))
    right_labels = [partners.get(axis, left.ndim + axis) for axis in range(right.ndim)]
    labels = [label for label in (*range(left.ndim), *right_labels) if label not in left_axes]
    return wrap(product(Labelled(left, range(left.ndim)), Labelled(right, right_labels), labels))


def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> Tensor:
    """Sum products over the last `axes` axes of x1 and the first of x2, or over a pair of lists of axes."""
    left, right = promoted("tensordot", x1, x2)
    if isinstance(axes, tuple | list) and len(axes) == 2:
        return _summed("tensordot", left, right, *axes)
    if isinstance(axes, tuple | list) or operator.index(axes) < 0:
        raise ValueError(f"tensordot: got axes={axes}; give how many axes to sum over, or a list for each operand")
    return _summed("tensordot", left, right, range(-axes, 0), range(axes))


def dot(a: Any, b: Any, /) -> Tensor:
    """NumPy's dot: sum products over the last axis of a and the second to last, or only, axis of b."""
    left, right = promoted("dot", a, b)
    if not left.shape or not right.shape:
        return wrap(left * right)
    return _summed("dot", left, right, -1, max(right.ndim - 2, 0))


def inner(a: Any, b: Any, /) -> Tensor:
    """Sum products over the last axes of both."""
    left, right = promoted("inner", a, b)
    return _summed("inner", left, right, -1, -1) if left.shape and right.shape else wrap(left * right)


def vdot(a: Any, b: Any, /) -> Tensor:
    """The dot product of the flattened operands, the first conjugated."""
    left, right = map(flat, promoted("vdot", a, b))
    return _summed("vdot", conjugate(left), right, 0, 0)


def outer(a: Any, b: Any, /) -> Tensor:
    """The matrix of all products of an element of a with one of b."""
    left, right = map(flat, promoted("outer", a, b))
    return wrap(reshape(left, (*left.shape, 1)) * right)


def kron(a: Any, b: Any, /) -> Tensor:
    """The Kronecker product: a block of b for each element of a."""
    left, right = promoted("kron", a, b)
    left, right = with_rank(left, right.ndim), with_rank(right, left.ndim)
    spread_left = reshape(left, tuple(size for own in left.shape for size in (own, 1)))
    spread_right = reshape(right, tuple(size for own in right.shape for size in (1, own)))
    return wrap(reshape(spread_left * spread_right, tuple(map(operator.mul, left.shape, right.shape))))


def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    """The sum along a diagonal of two axes."""
    line = diagonal_of("trace", accumulator("trace", x, dtype), offset, axis1, axis2)
    return wrap(reduce_sum(line, (line.ndim - 1,)))
