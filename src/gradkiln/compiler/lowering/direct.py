"""The layout and the routine of a convolution or pooling that skips its padding."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradkiln.core.node import Node
from gradkiln.core.primitive import Routine
from gradkiln.primitives.arrays.direct import SPATIAL_AXES, Axis, Form


def direct_order(node: Node, strides: Sequence[int]) -> list[int]:
    """The result's axes in memory: with the channels last if the input's are."""
    form: Form = node.params["form"]
    spatial = [axis for *_, axis in form.slides]
    channels: list[Axis] = [own[0] for own in form.loops[1:] if own[0] is not None] or [form.loops[0][0]]
    if not any(axis is not None and strides[axis] == 1 for axis in channels):
        return list(range(node.ndim))
    last = [own[2] for own in form.loops if own[2] is not None and (own[2] or own is not form.loops[0])]
    return [axis for axis in range(node.ndim) if axis not in spatial + last] + spatial + last


def direct_routine(node: Node, *strides: Sequence[int]) -> Routine:
    """`strides` are those of the input, the kernel and the result."""
    form, shapes = node.params["form"], [node.inputs[0].shape, node.inputs[-1].shape, node.shape]

    def steps(axes: Sequence[Axis]) -> list[int]:
        return [0 if axis is None else own[axis] for axis, own in zip(axes, strides)]

    integers: list[int] = []
    for axes in form.loops:
        integers += [next((own[axis] for axis, own in zip(axes, shapes) if axis is not None), 1), *steps(axes)]
    integers += [1, 1, 1, 1, 1, 0, 0, 0, 0] * (SPATIAL_AXES - len(form.slides))
    for window, before, tap, position in form.slides:
        integers += [node.shape[position], shapes[0][window.axis], *window[1:], before]
        integers += steps([window.axis, tap, position])
    name = "direct_convolution" if len(node.inputs) > 1 else "direct_maximum" if form.is_maximum else "direct_sum"
    terms = integers[12] * math.prod(window.size for window, *_ in form.slides)
    return Routine(
        name, 1, tuple(integers), (0,) * (len(node.inputs) + 1), terms * math.prod(node.shape), has_table=True
    )
