"""Convolution and pooling in the least memory: one small routine that skips the padding and copies nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradkiln.compiler.tuning import Tuning
from gradkiln.core.basics import reshape
from gradkiln.core.body import Body, reapply, transform
from gradkiln.core.dtypes import is_float
from gradkiln.core.node import Node, apply_symbolic, made_by
from gradkiln.core.structure import uniform_value
from gradkiln.core.traversal import dependents
from gradkiln.primitives.arrays.contraction import CONTRACT
from gradkiln.primitives.arrays.direct import DIRECT_WINDOWS, SPATIAL_AXES, Form
from gradkiln.primitives.arrays.movement import ASSEMBLE, RESHAPE
from gradkiln.primitives.arrays.reductions import MAX, SUM
from gradkiln.primitives.arrays.windows import WINDOWS, named


def _unpadded(x: Node, axes: Sequence[int], fill: float) -> tuple[Node, dict[int, int]]:
    """What lies inside the padding of these axes, and how much of that comes before it."""
    whole, count = x.inputs[0] if made_by(x, RESHAPE) else x, len(axes)  # A reshape makes the groups.
    if not made_by(whole, ASSEMBLE) or len(whole.inputs) != 2 or whole.inputs[0].value is None:
        return x, {}
    (base, inside), (place,) = whole.inputs, whole.params["places"]
    if uniform_value(base.value) != fill or any(step != 1 for _, step in place):
        return x, {}
    if whole is x and all(x.shape[axis] == inside.shape[axis] for axis in range(x.ndim) if axis not in axes):
        return inside, {axis: place[axis][0] for axis in axes}
    are_last = list(axes) == list(range(x.ndim - count, x.ndim)) and whole.shape[-count:] == x.shape[-count:]
    if are_last and whole.shape[:-count] == inside.shape[:-count]:
        return reshape(inside, x.shape[:-count] + inside.shape[-count:]), {own: place[own - x.ndim][0] for own in axes}
    return x, {}


def _direct(node: Node, patches: Node, kernels: Sequence[Node], labels: Sequence[Sequence[int]]) -> Node | None:
    if not made_by(patches, WINDOWS) or len(windows := named(patches.params["windows"])) > SPATIAL_AXES:
        return None
    rank, axes, is_maximum = patches.inputs[0].ndim, [window.axis for window in windows], node.primitive is MAX
    sizes = dict(zip([*labels[0], *labels[1]], patches.shape + (kernels[0].shape if kernels else ())))
    places = {label: tuple(own.index(label) if label in own else None for own in labels) for label in sizes}
    positions, offsets = [places.pop(labels[0][axis]) for axis in axes], list(map(places.pop, labels[0][rank:]))
    if any(own[1] is not None or own[2] is None for own in positions) or any(own[2] is not None for own in offsets):
        return None
    others = [own for label, own in places.items() if sizes[label] > 1]
    loops: list[Any] = []
    for role in ((1, 0, 1), (1, 1, 1) if kernels else (1, 0, 1), (0, 1, 1), (1, 1, 0)):
        loops.append(next((own for own in others if tuple(axis is not None for axis in own) == role), (None,) * 3))
        others = [own for own in others if own != loops[-1]]
    if others:
        return None
    x, before = _unpadded(patches.inputs[0], axes, -math.inf if is_maximum else 0)
    if not (before or kernels):
        return None
    slides = [(own, before.get(own.axis, 0), tap[1], at[2]) for own, tap, at in zip(windows, offsets, positions)]
    form = Form(tuple(loops), tuple(slides), is_maximum)  # type: ignore[arg-type]
    return apply_symbolic(DIRECT_WINDOWS, (x, *kernels), {"shape": node.shape, "form": form})


def slide_directly(body: Body, tuning: Tuning) -> Body:
    if not tuning.saves_memory:
        return body
    varying = dependents(body.steps, body.inputs)  # The others may yet be computed by NumPy.

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        found, may_slide = None, node in varying and node.dtype is not None and is_float(node.dtype)
        if node.primitive is CONTRACT and may_slide:
            own, other, result = node.params["labels"]
            found = _direct(node, inputs[0], inputs[1:], (own, other, result))
        elif node.primitive in (SUM, MAX) and may_slide:
            axes = range(inputs[0].ndim)
            found = _direct(node, inputs[0], (), (axes, (), [own for own in axes if own not in node.params["axes"]]))
        return found or reapply(node, inputs)

    return transform(body, rule)
