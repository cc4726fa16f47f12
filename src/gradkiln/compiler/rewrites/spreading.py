"""Spreading a product over windows is a product with windows: a convolution's input gradient is a convolution.

With a stride, the positions fall into phases. Each phase meets only some of the kernel's taps, and is a convolution
of its own.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from gradkiln.core.basics import zeros
from gradkiln.core.node import Node, scalar
from gradkiln.primitives.arrays.contraction import CONTRACT, contract, label_roles, label_sizes
from gradkiln.primitives.arrays.movement import Piece, assemble, pad, slice_axis
from gradkiln.primitives.arrays.windows import Window, named, take_windows

_MOST_PHASES = 8


def as_convolution(node: Node, x: Node, fewest_channels: int) -> Node | None:
    """`node` is an `overlap_add` of `x`. With too few channels to fill a vector, a product would copy its windows.

    Phases gain nothing where the product fills its tiles as it is.
    """
    windows = named(node.params["windows"])
    if x.value is not None or x.primitive is not CONTRACT:
        return None
    if math.prod(own.step for own in windows) > _MOST_PHASES or any(own.step > 1 < own.dilation for own in windows):
        return None
    *groups, result = labels = x.params["labels"]
    sizes, (shared, _, _, summed) = label_sizes(x.inputs[0].shape, x.inputs[1].shape, labels), label_roles(labels)
    is_grouped = any(sizes[label] > 1 for label in shared) or all(sizes[label] == 1 for label in summed)
    positions, offsets = {result[window.axis] for window in windows}, set(result[node.ndim :])
    for side in (0, 1):
        channels = math.prod(sizes[label] for label in result[: node.ndim] if label not in groups[side])
        is_wide = channels >= fewest_channels and all(own.step == 1 for own in windows)
        if positions.isdisjoint(groups[1 - side]) and offsets.isdisjoint(groups[side]) and (is_wide or is_grouped):
            return _by_phases(node, x.inputs[side], x.inputs[1 - side], (groups[side], groups[1 - side], result))
    return None


def _by_phases(node: Node, signal: Node, kernel: Node, labels: Sequence[tuple[int, ...]]) -> Node:
    (own, other, result), windows = labels, named(node.params["windows"])
    offsets, axes = result[node.ndim :], [own.index(result[window.axis]) for window in windows]
    widths = [(0, 0)] * signal.ndim
    for window, axis in zip(windows, axes):
        widths[axis] = (window.span - 1) // window.step, -(-node.shape[window.axis] // window.step) - signal.shape[axis]
    padded, pieces = pad(signal, widths, scalar(0, node.dtype)), []
    for phases in itertools.product(*[range(min(window.step, window.size)) for window in windows]):
        part, taps, moved, place = padded, kernel, [], [(0, 1)] * node.ndim
        for window, axis, label, phase in zip(windows, axes, offsets, phases):
            count = len(range(phase, window.size, window.step))
            moved.append(reach := Window(axis, count, 1, window.dilation))
            length = len(range(phase, node.shape[window.axis], window.step))
            part = slice_axis(part, axis, widths[axis][0] - (reach.span - 1), length + reach.span - 1)
            taps = slice_axis(taps, other.index(label), phase + (count - 1) * window.step, count, -window.step)
            place[window.axis] = phase, window.step
        found = contract(take_windows(part, moved), taps, own + offsets, other, result[: node.ndim])
        pieces.append(Piece(found, tuple(place)))
    return assemble(zeros(*node.type), pieces)
