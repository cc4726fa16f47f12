"""How each operator runs on bytes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.basics import cast, reshape, where
from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import float32, float64, highest, int32
from gradkiln.core.node import Node, constant, scalar
from gradkiln.core.shapes import kept_shape, normalize_axes, normalize_axis
from gradkiln.formats.onnx.operators.windows import slides_of, transposed_lengths, transposed_slides
from gradkiln.formats.onnx.quantized.call import Call, Declined, known, require
from gradkiln.formats.transposed import by_phases, has_phases
from gradkiln.primitives.arrays.movement import move_axis, transpose
from gradkiln.primitives.quantized import grids
from gradkiln.primitives.quantized.grids import Quantized
from gradkiln.primitives.quantized.layers import Filters, convolved, integer_sums, mixed, pooled
from gradkiln.primitives.quantized.rounding import Rounding, fixed_point
from gradkiln.primitives.quantized.sliding import Slide, Slides
from gradkiln.tensors.tensor import read, wrap

Result = Quantized | Node
Rule = Callable[[Call], Result]

_EVEN = Rounding.EVEN
_LARGEST_BIAS = 2**30
"""It leaves room for the sum of the products."""


def _moved(y: Result, move: Callable[[Node], Node]) -> Result:
    return y._replace(node=move(y.node)) if isinstance(y, Quantized) else move(y)


def _layer(
    call: Call,
    filters: Filters,
    arrange: Callable[[Node], tuple[Node, Slides]],
    groups: int = 1,
    bias: Node | None = None,
) -> Result:
    """With the channels last. `arrange` gives the input so, and the windows on it."""
    try:
        x = call.quantized()
    except Declined:
        real, slides = arrange(call.real(0))
        y = mixed(real, filters, slides, groups)
        return y if bias is None else y + bias
    levels, slides = arrange(x.node)
    count, units = len(filters.levels), x.grid.scale * filters.scales.astype(float64)
    if call.result and (bias is None or (isinstance(bias.value, np.ndarray) and bias.shape[:-1] in ((), (1,)))):
        offsets = np.broadcast_to(np.rint((0 if bias is None else bias.value.ravel()) / units), count)
        if np.abs(offsets).max() <= _LARGEST_BIAS:
            x = x._replace(node=levels)
            return convolved(x, filters, offsets.astype(int32), slides, groups, call.grid, _EVEN, call.bounds)
    sums = integer_sums(levels, scalar(x.grid.zero, x.grid.dtype), filters, slides, groups)
    y = cast(sums, float32) * constant(units.astype(float32))
    return y if bias is None else y + bias


def _convolution(call: Call) -> Result:
    weights, layout = call.stored(1), dict(call.attributes)
    last, groups = weights.levels.ndim - 1, layout.pop("group", 1)

    def arrange(x: Node) -> tuple[Node, Slides]:
        return move_axis(x, 1, last), slides_of(x, weights.levels.shape[2:], **layout)

    y = _layer(call, weights.filters((0, *range(2, last + 1), 1)), arrange, groups, call.real(2))
    return _moved(y, lambda node: move_axis(node, last, 1))


def _transposed_convolution(call: Call) -> Result:
    weights, layout = call.stored(1), dict(call.attributes)
    last, source = weights.levels.ndim - 1, call.real(0)
    require(layout.pop("group", 1) == 1)
    slides, results = transposed_slides(source, weights.levels.shape[2:], **layout), list[Result]()
    require(has_phases(source.shape[2:], slides))

    def convolve(filters: Filters, windows: list[Slide]) -> Node:
        results.append(y := _layer(call, filters, lambda x: (move_axis(x, 1, last), windows), bias=call.real(2)))
        return y.node if isinstance(y, Quantized) else y

    filters, lengths = weights.filters((*range(1, last + 1), 0)), transposed_lengths(source, slides)
    y = by_phases(convolve, filters, source.shape[2:], slides, lengths)
    return _moved(results[0], lambda _: move_axis(y, last, 1))


def _gemm(call: Call) -> Result:
    settings, bias = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0} | call.attributes, call.real(2)
    require(settings["alpha"] > 0)
    filters = call.stored(1).filters((0, 1) if settings["transB"] else (1, 0))
    filters = filters._replace(scales=filters.scales * settings["alpha"])
    bias = None if bias is None or not settings["beta"] else bias * settings["beta"]
    return _layer(call, filters, lambda x: (transpose(x, (1, 0) if settings["transA"] else (0, 1)), ()), bias=bias)


def _product(call: Call) -> Result:
    right = call.stored(1)
    if right.levels.value is not None and right.levels.ndim == 2:
        return _layer(call, right.filters((1, 0)), lambda x: (x, ()))
    x, y = call.quantized(), right.quantized
    sums, unit = read(wrap(x.steps()) @ wrap(y.steps())), x.grid.scale * y.grid.scale
    if call.result is None:
        return cast(sums, float32) * unit
    return grids.rounded(sums, fixed_point(unit / call.grid.scale), call.grid, _EVEN, call.bounds)


def _pair(function: Callable[..., Quantized], **keywords: Any) -> Rule:
    return lambda call: function(call.quantized(), call.quantized(1), call.grid, _EVEN, call.bounds, **keywords)


def _leak(call: Call) -> Result:
    x = call.quantized()
    kept = grids.regridded(x, call.grid, _EVEN, call.bounds).node
    try:
        leaked = grids.multiplied(x, call.quantized(1), call.grid, _EVEN, call.bounds).node
    except Declined:
        slopes = known(call.real(1))
        require(np.isfinite(slopes).all())
        scaling = fixed_point(slopes.astype(float64) * x.grid.scale / call.grid.scale)
        leaked = grids.rounded(x.steps(), scaling, call.grid, _EVEN, call.bounds).node
    return Quantized(where(x.node >= x.grid.zero, kept, leaked), call.grid)


def _curve(call: Call) -> Result:
    def function(x: Node) -> Node:
        return grids.clamped(call.run({0: x}), *call.bounds)

    return grids.looked_up(call.quantized(), function, call.grid, _EVEN)


def _clip(call: Call) -> Result:
    """The operator's own bounds are where it takes the infinities."""
    low, high = known(grids.clamped(call.run({0: constant(np.array([-np.inf, np.inf], float32))}), *call.bounds))
    return grids.regridded(call.quantized(), call.grid, _EVEN, (float(low), float(high)))


def _selection(call: Call) -> Result:
    """Each element of the result is one of the input's."""
    x = call.quantized()
    y = x._replace(node=call.run({0: x.node}))
    return y.real() if call.result is None else grids.regridded(y, call.grid, _EVEN, call.bounds)


def _gather(call: Call) -> Result:
    """A table with a scale for each row or column is widened only where it is read."""
    table = call.stored(0)
    if len(table.scales) == 1:
        return _selection(call)
    along = (-1, *[1] * (table.levels.ndim - 1 - table.axis))
    shape = [
        size if axis in (table.axis, call.attributes.get("axis", 0) % table.levels.ndim) else 1
        for axis, size in enumerate(table.levels.shape)
    ]
    zeros, scales = (
        call.run({0: constant(np.broadcast_to(own.astype(float32).reshape(along), shape))})
        for own in (table.zeros, table.scales)
    )
    return (cast(call.run({0: table.levels}), float32) - zeros) * scales


def _joined(first: int) -> Rule:
    def rule(call: Call) -> Result:
        parts = {
            at: grids.regridded(call.quantized(at), call.grid, _EVEN, call.bounds) for at in range(first, call.inputs)
        }
        return Quantized(call.run({at: part.node for at, part in parts.items()}), call.grid)

    return rule


def _pad(call: Call) -> Result:
    require(call.opset >= 11)
    x = grids.regridded(call.quantized(), call.grid, _EVEN)
    fill = 0 if call.real(2) is None else known(call.real(2)).item()
    steps = np.clip(np.rint(np.float32(fill) / np.float32(x.grid.scale)), -256, 256)
    level = scalar(x.grid.level(float(steps) * x.grid.scale), x.grid.dtype)
    return grids.regridded(x._replace(node=call.run({0: x.node, 2: level})), call.grid, _EVEN, call.bounds)


def _resize(call: Call) -> Result:
    settings = call.attributes
    require(
        settings.get("mode", "nearest") == "nearest"
        and "crop" not in settings.get("coordinate_transformation_mode", "")
    )
    return _selection(call)


def _pool(call: Call, *, is_mean: bool) -> Result:
    x, layout, last = call.quantized(), dict(call.attributes), call.quantized().node.ndim - 1
    counts_padding = layout.pop("count_include_pad", 0)
    layout.pop("storage_order", None)
    require(not (counts_padding and layout.get("ceil_mode")))
    slides = slides_of(x.node, layout["kernel_shape"], **layout)
    kind: Any = "max" if not is_mean else "padded mean" if counts_padding else "mean"
    y = pooled(x._replace(node=move_axis(x.node, 1, last)), slides, kind, call.grid, _EVEN, call.bounds)
    return y._replace(node=move_axis(y.node, last, 1))


def _mean(call: Call, axes: Any, keeps: bool) -> Result:
    x = call.quantized()
    axes = tuple(sorted(normalize_axes("ReduceMean", tuple(axes), x.node.ndim)))
    sizes = tuple(x.node.shape[axis] for axis in axes)
    require(axes and not has_dims(sizes) and 0 < math.prod(sizes) * 255 <= highest(int32))
    y = grids.averaged(x, axes, call.grid, _EVEN, call.bounds)
    return y._replace(node=reshape(y.node, kept_shape(x.node.shape, axes))) if keeps else y


def _reduce_mean(call: Call) -> Result:
    axes = call.attributes.get("axes", ()) if call.real(1) is None else known(call.real(1)).tolist()
    return _mean(call, axes, bool(call.attributes.get("keepdims", 1)))


def _softmax(call: Call) -> Result:
    x, is_old = call.quantized(), call.opset < 13
    axis = normalize_axis("Softmax", call.attributes.get("axis", 1 if is_old else -1), x.node.ndim)
    rows = reshape(x.node, (*x.node.shape[:axis], math.prod(x.node.shape[axis:]))) if is_old else x.node
    y = grids.regridded(grids.softmax(x._replace(node=rows), axis, call.grid), call.grid, _EVEN, call.bounds)
    return y._replace(node=reshape(y.node, x.node.shape))


_CURVES = "Abs Celu Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Mish Neg Selu Sigmoid Softplus Softsign Tanh"
_SELECTIONS = (
    "DepthToSpace Expand Flatten GlobalMaxPool Identity ReduceMax ReduceMin Reshape Slice SpaceToDepth Split Squeeze "
    "Tile Transpose Unsqueeze"
)
RULES: dict[str, Rule] = {
    **dict.fromkeys(_CURVES.split(), _curve),
    **dict.fromkeys(_SELECTIONS.split(), _selection),
    **dict.fromkeys(("Concat", "Max", "Min"), _joined(0)),
    **dict.fromkeys(("Clip", "Relu"), _clip),
    "Add": _pair(grids.added),
    "AveragePool": functools.partial(_pool, is_mean=True),
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Gather": _gather,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda call: _mean(call, range(2, call.quantized().node.ndim), True),
    "MatMul": _product,
    "MaxPool": functools.partial(_pool, is_mean=False),
    "Mul": _pair(grids.multiplied),
    "PRelu": _leak,
    "Pad": _pad,
    "ReduceMean": _reduce_mean,
    "Resize": _resize,
    "Softmax": _softmax,
    "Sub": _pair(grids.added, sign=-1),
    "Where": _joined(1),
}
WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gather", "Gemm", "MatMul")
"""These have a rule even if their result stays a float, so that their weights stay bytes."""
