"""The order in which the routines read int8 weights: see integer_tile.h."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from gradkiln.core.basics import reshape, zeros
from gradkiln.core.dtypes import int8
from gradkiln.core.node import Node, scalar
from gradkiln.primitives.arrays.movement import concatenate, pad, slice_axis, transpose

_BLOCK, _QUAD = 16, 4
"""Filters in a block, and terms of one filter that lie together."""


def packed_filters(weights: Node, groups: int) -> Node:
    filters, terms = weights.shape[0] // groups, math.prod(weights.shape[1:])
    quads, whole = -(-terms // _QUAD), filters - filters % _BLOCK
    rows = pad(reshape(weights, (groups, filters, terms)), [(0, 0), (0, 0), (0, -terms % _QUAD)], scalar(0, int8))
    parts = []
    for start, count, width in [(0, whole, _BLOCK), (whole, filters - whole, filters - whole)]:
        if count:
            blocks = reshape(slice_axis(rows, 1, start, count), (groups, count // width, width, quads, _QUAD))
            parts.append(reshape(transpose(blocks, (0, 1, 3, 2, 4)), (groups, count * quads * _QUAD)))
    flat = reshape(concatenate(parts, 1), (groups * filters * quads * _QUAD,))
    return concatenate([flat, zeros((-filters % _BLOCK * _QUAD,), int8)], 0)


def unpacked_filters(packed: np.ndarray, shape: Sequence[int], groups: int) -> np.ndarray:
    filters, terms = shape[0] // groups, math.prod(shape[1:])
    quads = -(-terms // _QUAD)
    flat = packed[: shape[0] * quads * _QUAD].reshape(groups, -1)
    blocks = np.split(flat, range(_BLOCK * quads * _QUAD, flat.shape[1], _BLOCK * quads * _QUAD), 1)
    rows = np.concatenate([block.reshape(groups, quads, -1, _QUAD).swapaxes(1, 2) for block in blocks], 1)
    return rows.reshape(groups * filters, -1)[:, :terms].reshape(shape)
