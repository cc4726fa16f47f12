"""Normalisation with its weight and bias, a cached row or channel at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gradkiln.backends.executable import contiguous
from gradkiln.core.node import Node, constant
from gradkiln.core.shapes import Shape
from gradkiln.eager.layer import Compose, Gradients, Layer, add_parts, record
from gradkiln.eager.library import Library

_CHUNK_ROWS = 32
"""So many rows add up their part of a weight's gradient together. It decides the order of additions."""
_SHORTEST_ROW = 8
"""NumPy works along the other axes of shorter rows, and is quicker."""


class Plan(NamedTuple):
    """How a kernel of normalization.h goes through an input."""

    kernel: str
    items: int
    statistics: int  # The number of means.
    parts: int  # The number of terms in a weight's gradient.
    sizes: tuple[int, ...]  # The kernel's whole numbers. The first is the length of a row.

    @property
    def is_worthwhile(self) -> bool:
        return self.sizes[0] >= _SHORTEST_ROW


def over_rows(shape: Shape, axis: int, *, centres: bool) -> Plan:
    """Statistics over the axes from `axis` on, which the weight has too."""
    rows = math.prod(shape[:axis])
    chunks = math.ceil(rows / _CHUNK_ROWS)
    return Plan("row_norm", chunks, rows, chunks, (math.prod(shape[axis:]), rows, _CHUNK_ROWS, centres))


def over_groups(shape: Shape, groups: int) -> Plan:
    """Statistics for each group of each example's channels."""
    batch, channels, *others = shape
    rows = channels // groups
    return Plan("channel_norm", batch * groups, batch * groups, batch, (math.prod(others), channels, rows, rows, 1))


def over_batch(shape: Shape) -> Plan:
    """Statistics for each channel."""
    batch, channels, *others = shape
    return Plan("channel_norm", channels, channels, batch, (math.prod(others), channels, batch, 1, channels))


def normalize(
    library: Library, plan: Plan, compose: Compose, operands: tuple[Node, ...], eps: float
) -> tuple[Node, Node, Node]:
    """`compose(x, weight, bias)`, and as vectors without derivatives the means and the biased variances."""
    shape, dtype = operands[0].type
    mean, variance = np.empty((2, plan.statistics), dtype)
    floor = np.array(eps, dtype)

    def run(kernel: str, *arrays: np.ndarray, backward: tuple[np.ndarray | None, ...] = (None,) * 3) -> np.ndarray:
        found = np.empty(shape, dtype)
        library.run(
            kernel, plan.items, (found, mean, variance, *map(contiguous, arrays), floor, *backward, *plan.sizes)
        )
        return found

    def backward(cotangent: np.ndarray, needed: list[bool], *arrays: np.ndarray) -> Gradients | None:
        parts = np.zeros((2, plan.parts, *arrays[1].shape), dtype)
        gradient = run(f"{plan.kernel}_backward", *arrays, backward=(contiguous(cotangent), *parts))
        weight, bias = map(add_parts, parts)
        # The composition knows which NaNs came from elements that `where` did not select.
        return (gradient, weight, bias) if np.isfinite(weight).all() else None

    value = run(plan.kernel, *[operand.value for operand in operands])
    return record(Layer(compose, backward), operands, value), constant(mean), constant(variance)
