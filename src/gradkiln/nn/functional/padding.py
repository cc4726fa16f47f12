"""Padding of the last axes, in PyTorch's order."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from gradkiln.array.operands import node_of
from gradkiln.array.tensor import Tensor, wrap
from gradkiln.core.basics import broadcast_to, reshape
from gradkiln.core.dim import Dim, is_negative
from gradkiln.core.node import Node
from gradkiln.nn.arguments import check_choice, whole_number
from gradkiln.primitives import movement
from gradkiln.primitives.movement import concatenate, slice_axis

Widths = Sequence[tuple[Any, Any]]
"""How much to add before and after each of the last axes. A negative width crops."""

MODES = ("constant", "reflect", "replicate", "circular")


def _margin(x: Node, axis: int, width: int, before: bool, mode: str) -> Node:
    length = x.shape[axis]
    if mode == "reflect":
        return slice_axis(x, axis, width if before else length - 2, width, -1)
    if mode == "circular":
        return slice_axis(x, axis, length - width if before else 0, width)
    edge = slice_axis(x, axis, 0 if before else length - 1, 1)
    return broadcast_to(edge, (*x.shape[:axis], width, *x.shape[axis + 1 :]))


def padded(function: str, x: Node, widths: Widths, mode: str = "constant", value: Any = 0) -> Node:
    first = x.ndim - len(widths)
    grown = [(0 if is_negative(before) else before, 0 if is_negative(after) else after) for before, after in widths]
    if mode != "constant":
        for axis, (before, after) in enumerate(grown, first):
            needed = {"reflect": max(before, after) + 1, "circular": max(before, after), "replicate": 1}[mode]
            if (before or after) and is_negative(x.shape[axis] - needed):
                raise ValueError(
                    f"{function}: {mode} padding of {(before, after)} needs {needed} elements along axis {axis} of "
                    f"shape {x.shape}; pad by less"
                )
            parts = [_margin(x, axis, before, True, mode)] if before else []
            x = concatenate([*parts, x, *([_margin(x, axis, after, False, mode)] if after else [])], axis)
    elif any(pair != (0, 0) for pair in grown):
        x = movement.pad(x, [(0, 0)] * first + grown, reshape(node_of(function, value, x.dtype), ()))
    for axis, ((before, after), (added_before, added_after)) in enumerate(zip(widths, grown), first):
        length = x.shape[axis] + before - added_before + after - added_after
        if is_negative(length):
            raise ValueError(f"{function}: padding {(before, after)} removes more than axis {axis} has; crop less")
        x = slice_axis(x, axis, added_before - before, length)
    return x


def pad(input: Any, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Pad by (before, after) pairs that start at the last axis and go backwards. `gk.pad` has NumPy's order."""
    check_choice("pad", "mode", mode, MODES)
    x = node_of("pad", input)
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        raise ValueError(f"pad: got {tuple(pad)} for shape {x.shape}; give two widths for each of some last axes")
    if value is not None and mode != "constant":
        raise ValueError(f"pad: got value={value} with mode={mode!r}, which copies the input; leave one out")
    sizes = [size if type(size) is Dim else whole_number("pad", "width", size, -sys.maxsize) for size in pad]
    widths = list(zip(sizes[::2], sizes[1::2]))[::-1]
    return wrap(padded("pad", x, widths, mode, 0 if value is None else value))
