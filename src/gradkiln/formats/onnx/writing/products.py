"""Rules for products and reductions, which become Conv and pooling where they are made of windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln.core.dim import has_dims
from gradkiln.core.dtypes import float32, is_float
from gradkiln.core.node import Node
from gradkiln.core.shapes import Shape
from gradkiln.formats.onnx.writing.elementwise import keeping_nan, reduce, wide_type
from gradkiln.formats.onnx.writing.movement import add_at_windows, onnx_pads, padding_of
from gradkiln.formats.onnx.writing.writer import Writer, made_by, rule
from gradkiln.primitives.arrays.contraction import Labels, label_roles, label_sizes
from gradkiln.primitives.arrays.windows import Window, named


def _geometry(windows: Sequence[Window], rank: int) -> dict[str, Any] | None:
    """ONNX's attributes for windows, if they lie along the last axes of an array of this rank."""
    if [window.axis for window in windows] != list(range(rank - len(windows), rank)) or not 0 < len(windows) <= 3:
        return None
    return dict(zip(("kernel_shape", "strides", "dilations"), list(zip(*windows))[1:]))


def _unpadded(x: Node, windows: Sequence[Window], filler: float) -> tuple[Node, list[int]]:
    """`x` without its padding by `filler`, and ONNX's `pads` for that. Runtimes want them smaller than the kernel."""
    source, widths, value = padding_of(x) or (x, [], None)
    lead, pads = x.ndim - len(windows), onnx_pads(widths[x.ndim - len(windows) :])
    is_spatial = value == filler and not has_dims(tuple(pads)) and all(pair == (0, 0) for pair in widths[:lead])
    if is_spatial and all(max(pair) < window.size for pair, window in zip(widths[lead:], windows)):
        return source, pads
    return x, [0] * 2 * len(windows)


def _merge(writer: Writer, x: Node, axis: int, grouped: bool) -> str:
    """ONNX keeps a group's channels together on one axis."""
    merged = (*x.shape[:axis], x.shape[axis] * x.shape[axis + 1], *x.shape[axis + 2 :]) if grouped else x.shape
    return writer.reshape(x, x.shape, merged)


def _convolution_result(writer: Writer, name: str, shape: Shape, grouped: bool) -> str:
    return writer.reshape(name, (shape[0], shape[1] * shape[2], *shape[3:]) if grouped else shape, shape)


def _convolution(writer: Writer, node: Node, patches: Node, kernel: Node, labels: Labels) -> str | None:
    if not made_by(patches, "windows") or node.dtype != float32 or has_dims(kernel.shape):
        return None
    windows, (left, right, result) = named(patches.params["windows"]), labels
    rank, lead = len(windows), patches.ndim - 2 * len(windows)
    geometry = _geometry(windows, lead + rank)
    # The labels must be (n, [g], i, positions, offsets), ([g], o, i, offsets) and (n, [g], o, positions).
    groups, outputs = left[1 : lead - 1], tuple(label for label in right if label not in left)
    expected = (*groups, *outputs, left[lead - 1], *left[-rank:]), (left[0], *groups, *outputs, *left[lead:-rank])
    if geometry is None or lead not in (2, 3) or len(outputs) != 1 or (right, result) != expected:
        return None
    x, pads = _unpadded(patches.inputs[0], windows, 0)
    operands = _merge(writer, x, 1, bool(groups)), _merge(writer, kernel, 0, bool(groups))
    y = writer.op("Conv", *operands, group=kernel.shape[0] if groups else 1, pads=pads, **geometry)
    return _convolution_result(writer, y, node.shape, bool(groups))


@rule("overlap_add")
def _overlap_add(writer: Writer, node: Node, patches: Node, windows: Any, shape: Shape) -> str:
    rank, lead = len(windows), node.ndim - len(windows)
    geometry = _geometry(named(windows), node.ndim)
    if made_by(patches, "contract") and geometry and lead in (2, 3) and node.dtype == float32:
        (x, kernel), (left, right, result) = patches.inputs, patches.params["labels"]
        groups, inputs = result[1 : lead - 1], tuple(label for label in left if label not in result)
        expected = (
            (result[0], *groups, *inputs, *result[lead:-rank]),
            (*groups, *inputs, result[lead - 1], *result[-rank:]),
        )
        if len(inputs) == 1 and (left, right) == expected and not has_dims(kernel.shape):
            extras = [(shape[window.axis] - window.span) % window.step for window in named(windows)]
            if not has_dims(tuple(extras)):
                operands = _merge(writer, x, 1, bool(groups)), _merge(writer, kernel, 0, bool(groups))
                count = kernel.shape[0] if groups else 1
                y = writer.op("ConvTranspose", *operands, group=count, output_padding=extras, **geometry)
                return _convolution_result(writer, y, shape, bool(groups))
    return writer.compose(lambda patches: add_at_windows(patches, windows, shape), patches)


@rule("contract")
def _contract(writer: Writer, node: Node, left: Node, right: Node, labels: Labels) -> str:
    return _convolution(writer, node, left, right, labels) or writer.in_type(
        wide_type(node, node.dtype), node, [left, right], lambda *operands: _product(writer, node, *operands)
    )


def _product(writer: Writer, node: Node, left: str, right: str) -> str:
    labels = node.params["labels"]
    sizes = label_sizes(node.inputs[0].shape, node.inputs[1].shape, labels)
    batched, rows, columns, summed = label_roles(labels)
    if not batched and len(rows) == len(columns) == len(summed) == 1 and is_float(node.dtype):
        if labels[2][0] in columns:
            left, right, labels = right, left, (labels[1], labels[0], labels[2])
        return writer.op("Gemm", left, right, transA=labels[0][0] in summed, transB=labels[1][1] in summed)

    def arranged(operand: str, own: tuple[int, ...], groups: list[list[int]]) -> str:
        order = [label for group in groups for label in group]
        moved = writer.transpose(operand, [own.index(label) for label in order])
        return writer.reshape(moved, [sizes[label] for label in order], merged(groups))

    def merged(groups: list[list[int]]) -> list[Any]:
        return [math.prod(sizes[label] for label in group) for group in groups]

    batch = [[label] for label in batched]
    # MatMul broadcasts a matrix over any leading axes of its left operand.
    leading = [[label] for label in rows] if rows and not batched else [*batch, rows]
    product = writer.op(
        "MatMul", arranged(left, labels[0], [*leading, summed]), arranged(right, labels[1], [*batch, summed, columns])
    )
    natural = batched + rows + columns
    product = writer.reshape(product, merged([*leading, columns]), [sizes[label] for label in natural])
    return writer.transpose(product, [natural.index(label) for label in labels[2]])


def _max_pool(writer: Writer, node: Node, x: Node, geometry: dict[str, Any]) -> str:
    """Putting back a NaN that the runtime skipped takes several passes, so it is done only if there is one."""
    maxima = writer.op("MaxPool", x, **geometry)

    def mend(inner: Writer) -> list[str]:
        inner.names[x] = writer.name(x)
        return [keeping_nan(inner, maxima, x, functools.partial(inner.op, "MaxPool", **geometry))]

    mended, plain = (writer.subgraph([], [node.type], build) for build in (mend, lambda inner: [maxima]))
    has_nan = writer.op("IsNaN", writer.op("ReduceSum", x, keepdims=0))
    return writer.op("If", has_nan, then_branch=mended, else_branch=plain)


@rule("sum", "max", "min")
def _reduction(writer: Writer, node: Node, x: Node, axes: tuple[int, ...], first: bool = False) -> str:
    if made_by(x, "windows") and x.dtype == float32 and axes == tuple(range(node.ndim, x.ndim)):
        windows = named(x.params["windows"])
        geometry = _geometry(windows, node.ndim) if len(windows) == len(axes) == node.ndim - 2 else None
        if geometry and node.primitive.name == "max":
            source, pads = _unpadded(x.inputs[0], windows, -math.inf)
            return _max_pool(writer, node, source, {"pads": pads, **geometry})
        if geometry and node.primitive.name == "sum" and set(geometry.pop("dilations")) == {1}:
            source, pads = _unpadded(x.inputs[0], windows, 0)
            means = writer.op("AveragePool", source, pads=pads, count_include_pad=1, **geometry)
            return writer.op("Mul", means, np.float32(math.prod(geometry["kernel_shape"])))
    return reduce(writer, node, x, axes)
