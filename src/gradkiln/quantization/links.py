"""The steps between layers that can be done on bytes, so that a network needs no floats from end to end."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import cast, full, where
from gradkiln.core.body import cut, reapply
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import float32, highest, int32, int64
from gradkiln.core.node import Node, constant
from gradkiln.primitives.arrays.movement import transpose
from gradkiln.primitives.arrays.windows import named
from gradkiln.primitives.elementwise.logic import bitwise_right_shift
from gradkiln.primitives.quantized import grids
from gradkiln.primitives.quantized.grids import Grid, Quantized
from gradkiln.primitives.quantized.layers import pooled
from gradkiln.primitives.quantized.rounding import Rounding, clamped, fixed_point
from gradkiln.quantization.chains import Affine, Chains, bounds_of, constant_beside, made_by, number_in
from gradkiln.quantization.layers import unpadded

ROUNDING = Rounding.EVEN
_FRACTION_BITS, _LARGEST_TERM = 20, 2.0**50
_MOVES = ("broadcast_to", "max", "min", "reshape", "slice", "transpose", "windows")


class Link(NamedTuple):
    """Steps from float `sources` to `end`. `on_bytes` takes the result's grid, and then the sources as bytes.

    If it `keeps_grid`, that is its first source's. Sources that are not floats come as they are.
    """

    sources: Sequence[Node]
    end: Node
    on_bytes: Callable[..., Quantized]
    keeps_grid: bool = False


def _max_pool(node: Node) -> Link | None:
    (patches,) = node.inputs
    if not made_by(node, "max") or not made_by(patches, "windows") or has_dims(patches.params["windows"]):
        return None
    windows, image = named(patches.params["windows"]), patches.inputs[0]
    sliding = [window.axis for window in windows]
    others = [axis for axis in range(image.ndim) if axis not in sliding]
    if node.params["axes"] != tuple(range(image.ndim, patches.ndim)) or not others or has_dims(image.shape[others[-1]]):
        return None
    order = [*others[:-1], *sliding, others[-1]]
    source, slides = unpadded(image, windows, -math.inf)

    def on_bytes(grid: Grid, x: Quantized) -> Quantized:
        y = pooled(x._replace(node=transpose(x.node, order)), slides, "max", grid, ROUNDING)
        return y._replace(node=transpose(y.node, np.argsort(order).tolist()))

    return Link([source], node, on_bytes, keeps_grid=True)


def _move(node: Node) -> Link:
    def on_bytes(grid: Grid, x: Quantized, *indices: Node) -> Quantized:
        return Quantized(reapply(node, (x.node, *indices)), grid)

    return Link(node.inputs, node, on_bytes, keeps_grid=True)


def _joined(node: Node) -> Link | None:
    """Concatenation and padding."""
    base, *pieces = node.inputs
    if (fill := number_in(base)) is None or not np.isfinite(fill) or any(own.value is not None for own in pieces):
        return None

    def on_bytes(grid: Grid, *parts: Quantized) -> Quantized:
        levels = [grids.regridded(part, grid, ROUNDING).node for part in parts]
        return Quantized(reapply(node, (full(base.shape, grid.level(fill), grid.dtype), *levels)), grid)

    return Link(pieces, node, on_bytes)


def _total(node: Node, chains: Chains) -> Link | None:
    """A sum or a mean."""
    sizes = tuple(node.inputs[0].shape[axis] for axis in node.params["axes"])
    if has_dims(sizes) or math.prod(sizes) * 255 > highest(int32):
        return None
    end, affine = chains.affine(node, Affine(), accepts=lambda found: not np.any(found.offset))
    end, bounds = chains.clamp(end)

    def on_bytes(grid: Grid, x: Quantized) -> Quantized:
        scaling = fixed_point(x.grid.scale * affine.factor / grid.scale)
        return grids.rounded(reapply(node, (x.steps(),)), scaling, grid, ROUNDING, bounds)

    return Link(node.inputs, end, on_bytes)


def _pair(node: Node, chains: Chains) -> Link:
    end, bounds = chains.clamp(node)

    def on_bytes(grid: Grid, x: Quantized, y: Quantized) -> Quantized:
        if node.primitive.name == "multiply":
            return grids.multiplied(x, y, grid, ROUNDING, bounds)
        return grids.added(x, y, grid, ROUNDING, bounds, 1 if node.primitive.name == "add" else -1)

    return Link(node.inputs, end, on_bytes)


def _scaled(node: Node, x: Node, chains: Chains) -> Link | None:
    """Arithmetic with arrays of constants, as in normalisation that follows no layer."""
    operand = constant_beside(node, x)
    if operand is None or (first := Affine().then(node, x, operand)) is None:
        return None
    end, affine = chains.affine(node, first)
    end, bounds = chains.clamp(end)

    def on_bytes(grid: Grid, x: Quantized) -> Quantized:
        factor, offset = (
            constant(np.array(np.clip(np.rint(own * 2**_FRACTION_BITS), -_LARGEST_TERM, _LARGEST_TERM), int64))
            for own in (affine.factor * x.grid.scale / grid.scale, affine.offset / grid.scale + grid.zero + 0.5)
        )
        levels = bitwise_right_shift(cast(x.steps(), int64) * factor + offset, _FRACTION_BITS)
        return Quantized(cast(clamped(levels, *map(grid.level, bounds)), grid.dtype), grid)

    return Link([x], end, on_bytes)


def _leak(node: Node, x: Node, chains: Chains) -> Link | None:
    """PReLU, with a slope for each channel: where(0 < x, x, x * slopes)."""
    if (end := chains.following(node)) is None or not made_by(end, "where"):
        return None
    test, kept, leaked = end.inputs
    is_positive = made_by(test, "less", "less_equal") and number_in(test.inputs[0]) == 0 and test.inputs[1] is x
    if not (is_positive and kept is x and made_by(leaked, "multiply") and any(own is x for own in leaked.inputs)):
        return None
    if end.type != x.type or (slopes := constant_beside(leaked, x)) is None or not np.isfinite(slopes).all():
        return None

    def on_bytes(grid: Grid, x: Quantized) -> Quantized:
        below = grids.rounded(x.steps(), fixed_point(slopes * x.grid.scale / grid.scale), grid, ROUNDING).node
        return Quantized(where(x.node >= x.grid.zero, grids.regridded(x, grid, ROUNDING).node, below), grid)

    return Link([x], end, on_bytes)


def _curve(x: Node, steps: list[Node]) -> Link:
    if (bounds := bounds_of(x, steps)) is not None and bounds[0] <= 0 <= bounds[1]:
        return Link([x], steps[-1], lambda grid, x: grids.regridded(x, grid, ROUNDING, bounds), keeps_grid=True)
    function = cut([x], steps[-1:])
    return Link([x], steps[-1], lambda grid, x: grids.looked_up(x, lambda own: function(own)[0], grid, ROUNDING))


def link_from(node: Node, chains: Chains) -> Link | None:
    """The one that starts with `node`."""
    varying: Any = [own for own in dict.fromkeys(node.inputs) if own.value is None]
    if not varying or varying[0].dtype != float32:
        return None
    if node.primitive.code is not None and len(varying) == 1:
        steps = next((steps for steps in chains.curves(varying[0]) if node in steps), None)
        if steps is not None:
            return _curve(varying[0], steps)
        return _leak(node, varying[0], chains) or _scaled(node, varying[0], chains)
    if made_by(node, "add", "subtract", "multiply"):
        return _pair(node, chains)
    if made_by(node, *_MOVES):
        return _max_pool(node) or _move(node)
    if made_by(node, "gather") and node.inputs[0].value is None:
        return _move(node)
    if made_by(node, "assemble"):
        return _joined(node)
    return _total(node, chains) if made_by(node, "sum") else None
