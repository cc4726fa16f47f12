"""Winograd's F(2×2, 3×3): a 3×3 convolution gives each 2×2 tile of its result from 16 products, not 36.

Signals are only added and subtracted, never multiplied by a zero, so a NaN reaches the results that it reaches in the
direct form and no others.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.compiler.tuning import Tuning
from gradkiln.core.basics import reshape, zeros
from gradkiln.core.body import Body, reapply, transform
from gradkiln.core.dtypes import float32
from gradkiln.core.node import Node, constant, made_by, scalar
from gradkiln.core.shapes import Shape, without
from gradkiln.core.traversal import dependents
from gradkiln.primitives.arrays.contraction import CONTRACT, Labels, contract
from gradkiln.primitives.arrays.movement import (
    SLICE,
    Piece,
    assemble,
    concatenate,
    pad,
    slice_axis,
    take_slice,
    transpose,
    whole,
)
from gradkiln.primitives.arrays.windows import WINDOWS, named

Grid = list[list[Node]]
"""A signal of (batch, tile row, tile column, channel) for each place in a tile."""

_FILTER = np.array([[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]], np.float32)
_FILTER_2D = np.einsum("pa,qb->pqab", _FILTER, _FILTER).reshape(16, 3, 3)


def _of_signal(d: Sequence[Node]) -> list[Node]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _of_products(m: Sequence[Node]) -> list[Node]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _along_both(function: Callable[[Sequence[Node]], list[Node]], grid: Grid) -> Grid:
    columns = [function(column) for column in zip(*map(function, grid))]
    return [list(row) for row in zip(*columns)]


def _signals(x: Node) -> Node:
    """The 16 numbers of each 4×4 tile that starts at an even position, on a new axis after the rows."""
    if x.shape[1] % 2 or x.shape[2] % 2:
        x = pad(x, [(0, 0), (0, x.shape[1] % 2), (0, x.shape[2] % 2), (0, 0)], scalar(0, x.dtype))
    height, width = (size // 2 - 1 for size in x.shape[1:3])
    rows = [slice_axis(x, 1, first, height, 2) for first in range(4)]
    grid = _along_both(_of_signal, [[slice_axis(row, 2, first, width, 2) for first in range(4)] for row in rows])
    return concatenate([reshape(own, (*own.shape[:2], 1, *own.shape[2:])) for row in grid for own in row], 2)


def _convolution(x: Node, kernel: Node) -> Node:
    """Of (batch, rows, columns, inputs) and (3, 3, inputs, outputs)."""
    filters = contract(constant(_FILTER_2D), kernel, "pab", "abio", "pio")
    products = contract(_signals(x), filters, "nhpwi", "pio", "nhpwo")
    batch, height, width, outputs = shape = without(products.shape, (2,))
    parts = [reshape(slice_axis(products, 2, place, 1), shape) for place in range(16)]
    grid = _along_both(_of_products, [parts[first : first + 4] for first in range(0, 16, 4)])
    pieces = [Piece(grid[row][column], ((0, 1), (row, 2), (column, 2), (0, 1))) for row in (0, 1) for column in (0, 1)]
    tiles = assemble(zeros((batch, 2 * height, 2 * width, outputs), x.dtype), pieces)
    return slice_axis(slice_axis(tiles, 1, 0, x.shape[1] - 2), 2, 0, x.shape[2] - 2)


def _pays(shape: Shape, outputs: int, tuning: Tuning) -> bool:
    (batch, height, width, inputs), (of_signal, of_filter) = shape, tuning.winograd_costs
    tiles, filters = batch * ((height - 1) // 2) * ((width - 1) // 2), inputs * outputs
    cost = 16 * (tiles * (filters + of_signal * (inputs + outputs)) + of_filter * filters)
    return cost < 9 * batch * (height - 2) * (width - 2) * filters


def _arranged(x: Node, labels: Sequence[int], order: Sequence[int]) -> Node:
    return transpose(x, [labels.index(label) for label in order])


def _slid_over(patches: Node) -> tuple[Node, list[int]] | None:
    """The array of which these are all the 3×3 windows, and the two axes that they slide along."""
    is_cropped = made_by(patches, SLICE)  # As in a padded convolution's gradient.
    every, place = (patches.inputs[0], patches.params["place"]) if is_cropped else (patches, whole(patches.ndim))
    if not made_by(every, WINDOWS) or patches.shape[4:] != (3, 3):
        return None
    windows = named(every.params["windows"])
    if [window[1:] for window in windows] != [(3, 1, 1)] * 2 or any(step != 1 for _, step in place):
        return None
    axes = [window.axis for window in windows]
    shape = tuple(size + 2 * (axis in axes) for axis, size in enumerate(patches.shape[:4]))
    return take_slice(every.inputs[0], place[:4], shape), axes


def _rewritten(patches: Node, kernel: Node, labels: Labels, tuning: Tuning) -> Node | None:
    own, theirs, result = labels
    if (slid := _slid_over(patches)) is None or len(theirs) != 4 or len(result) != 4:
        return None
    positions, outputs = [own[axis] for axis in slid[1]], [label for label in theirs if label not in own]
    batch, inputs = sorted(set(own[:4]) - set(positions), key=lambda label: label in theirs)
    taps, found = [*own[4:], inputs, *outputs], [batch, *positions, *outputs]
    if set(theirs) != set(taps) or set(result) != set(found):
        return None
    x, kernel = _arranged(slid[0], own[:4], [batch, *positions, inputs]), _arranged(kernel, theirs, taps)
    return _arranged(_convolution(x, kernel), found, result) if _pays(x.shape, kernel.shape[3], tuning) else None


def use_winograd(body: Body, tuning: Tuning) -> Body:
    """Not for weights that are stored with the program, which would take nearly twice the room."""
    if tuning.saves_memory or tuning.inputs_are_known or not any(node.primitive is WINDOWS for node in body.steps):
        return body
    varying = dependents(body.steps, body.inputs) | set(body.inputs)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node.primitive is CONTRACT and node.dtype == float32 and varying.issuperset(node.inputs):
            *groups, result = node.params["labels"]
            for side in (0, 1):
                labels = groups[side], groups[1 - side], result
                if found := _rewritten(inputs[side], inputs[1 - side], labels, tuning):
                    return found
        return reapply(node, inputs)

    return transform(body, rule)
