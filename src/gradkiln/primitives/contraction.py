"""The one product: two operands whose axes are matched by label, as in einsum."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from gradkiln.core.node import Node, Type, apply
from gradkiln.core.primitive import Primitive
from gradkiln.core.shapes import Shape

Labels = tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]
"""The labels of the left operand, the right one and the result. Each is in two or three of them, once."""

_LONG_SUM = 1 << 14


@functools.lru_cache(maxsize=4096)
def _numbered(*groups: tuple[Hashable, ...]) -> dict[str, Any]:
    """Number labels by first appearance, so that equal products have equal parameters."""
    numbers: dict[Hashable, int] = {}
    return {"labels": tuple(tuple(numbers.setdefault(label, len(numbers)) for label in group) for group in groups)}


def contract(
    left: Node,
    right: Node,
    left_labels: Sequence[Hashable],
    right_labels: Sequence[Hashable],
    labels: Sequence[Hashable],
) -> Node:
    """Multiply, and sum over the labels that the result lacks. `contract(a, b, "ik", "kj", "ij")` is a @ b."""
    return apply(CONTRACT, (left, right), _numbered(tuple(left_labels), tuple(right_labels), tuple(labels)))


def label_sizes(left: Shape, right: Shape, labels: Labels) -> dict[int, Any]:
    everywhere = [label for group in labels for label in group]
    if (
        (len(left), len(right)) != (len(labels[0]), len(labels[1]))
        or any(len(set(group)) != len(group) for group in labels)
        or any(everywhere.count(label) < 2 for label in everywhere)
    ):
        raise ValueError(f"matmul: labels {labels} do not describe a product of shapes {left} and {right}")
    sizes = dict(zip(labels[0], left))
    for label, size in zip(labels[1], right):
        if sizes.setdefault(label, size) != size:
            raise ValueError(
                f"matmul: shapes {left} and {right} do not line up: an axis of size {sizes[label]} meets one of size "
                f"{size}; transpose or reshape one operand"
            )
    return sizes


def _infer(left: Node, right: Node, labels: Labels) -> Type:
    if left.dtype != right.dtype:
        raise TypeError(f"matmul: operands of types {left.dtype} and {right.dtype} must agree")
    sizes = label_sizes(left.shape, right.shape, labels)
    return tuple(sizes[label] for label in labels[2]), left.dtype


def label_roles(labels: Labels) -> tuple[list[int], list[int], list[int], list[int]]:
    """The labels that are batched, the left operand's own, the right one's own, and summed."""
    left, right, result = labels
    return (
        [label for label in result if label in left and label in right],
        [label for label in result if label not in right],
        [label for label in result if label not in left],
        [label for label in left if label not in result],
    )


def _blocked_matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    length = left.shape[-1]
    if length <= _LONG_SUM:
        return np.matmul(left, right)
    half = length // 2
    return _blocked_matmul(left[..., :half], right[..., :half, :]) + _blocked_matmul(
        left[..., half:], right[..., half:, :]
    )


@functools.lru_cache(maxsize=4096)
def _plan(left_shape: Shape, right_shape: Shape, labels: Labels) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """The product as one `matmul` between transposes and reshapes."""
    sizes = label_sizes(left_shape, right_shape, labels)
    batched, rows, columns, summed = label_roles(labels)
    row_count, column_count, length = (math.prod(sizes[label] for label in group) for group in (rows, columns, summed))
    left_order = [labels[0].index(label) for label in batched + rows + summed]
    right_order = [labels[1].index(label) for label in batched + summed + columns]
    natural = batched + rows + columns
    order = [natural.index(label) for label in labels[2]]
    multiply: Any = np.multiply if length == 1 else np.matmul if length <= _LONG_SUM else _blocked_matmul
    if len(rows) == len(columns) == len(summed) == 1:
        return lambda left, right: multiply(left.transpose(left_order), right.transpose(right_order)).transpose(order)
    batch_shape = [sizes[label] for label in batched]
    shape = [sizes[label] for label in natural]

    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        left = left.transpose(left_order).reshape(*batch_shape, row_count, length)
        right = right.transpose(right_order).reshape(*batch_shape, length, column_count)
        return multiply(left, right).reshape(shape).transpose(order)

    return product


def _vjp(node: Node, cotangent: Node, position: int) -> Node:
    left, right, result = node.params["labels"]
    if position == 0:
        return contract(cotangent, node.inputs[1], result, right, left)
    return contract(cotangent, node.inputs[0], result, left, right)


def _jvp(node: Node, tangents: Sequence[Node | None]) -> Node:
    left, right = node.inputs
    pairs = [(tangents[0], right), (left, tangents[1])]
    terms = [apply(CONTRACT, (a, b), node.params) for a, b in pairs if a is not None and b is not None]
    return sum(terms[1:], terms[0])


def _batch(inputs: Sequence[Node], batched: Sequence[bool], size: Any, labels: Labels) -> Node:
    left, right, result = ((-1, *group) if flag else group for group, flag in zip(labels, (*batched, True)))
    return contract(inputs[0], inputs[1], left, right, result)


CONTRACT = Primitive(
    "contract",
    _infer,
    lambda left, right, labels: _plan(left.shape, right.shape, labels)(left, right),
    vjp=_vjp,
    jvp=_jvp,
    batch=_batch,
)
