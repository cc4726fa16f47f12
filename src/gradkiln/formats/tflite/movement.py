"""Operators that only move elements, and so are the same for bytes and floats."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import tflite

from gradkiln.core.basics import reshape
from gradkiln.core.node import Node, constant, scalar
from gradkiln.formats.ports import UnsupportedError
from gradkiln.formats.tflite.file import require
from gradkiln.formats.tflite.table import Call, operator
from gradkiln.functions import namespace as gk
from gradkiln.primitives.arrays.movement import pad, slice_axis, transpose
from gradkiln.primitives.quantized.grids import regridded
from gradkiln.primitives.quantized.rounding import Rounding
from gradkiln.tensors.tensor import Tensor, read, wrap


def _moved(call: Call, position: int = 0) -> Tensor:
    """An operand as the result holds its values."""
    if call.outputs[0].grid is None:
        return wrap(call.node(position))
    return wrap(regridded(call.quantized(position), call.grid, Rounding.AWAY).node)


def _all(call: Call) -> list[Tensor]:
    return [_moved(call, position) for position in range(len(call.nodes))]


@operator("RESHAPE", known=(1,))
def _reshape(call: Call) -> Tensor:
    is_given = call.has(1) and call.node(1).ndim == 1
    return gk.reshape(_moved(call), call.numbers(1) if is_given else call.options.get("new_shape", ()))


@operator("SQUEEZE")
def _squeeze(call: Call) -> Tensor:
    ones = [axis for axis, size in enumerate(call.operand(0)[1].shape) if size == 1]
    return gk.squeeze(_moved(call), tuple(call.options.get("squeeze_dims") or ones))


@operator("CONCATENATION")
def _concatenate(call: Call) -> Tensor:
    if call.options.get("fused_activation_function"):
        raise UnsupportedError("a fused activation is not supported here")
    return gk.concat(_all(call), axis=call.options.get("axis", 0))


operator("EXPAND_DIMS", known=(1,))(lambda call: gk.expand_dims(_moved(call), call.axes(1, call.node().ndim + 1)[0]))
operator("TRANSPOSE", known=(1,))(lambda call: gk.permute_dims(_moved(call), call.axes(1, call.node().ndim)))
operator("PACK")(lambda call: gk.stack(_all(call), axis=call.options.get("axis", 0)))
operator("SHAPE")(lambda call: constant(np.array(list(map(int, call.node().shape)), call.outputs[0].dtype)))


def _parts(x: Node, axis: int, sizes: list[int]) -> list[Node]:
    require(sum(sizes) == x.shape[axis] and min(sizes) >= 0, f"the parts {sizes} do not fill axis {axis} of {x.shape}")
    return [slice_axis(x, axis, start, size) for start, size in zip(itertools.accumulate(sizes, initial=0), sizes)]


@operator("UNPACK")
def _unpack(call: Call) -> list[Tensor]:
    x, axis = _moved(call), call.options.get("axis", 0)
    require(x.shape[axis] == len(call.outputs), "it has the wrong number of results")
    return list(gk.unstack(x, axis=axis))


@operator("SPLIT", known=(0,))
def _split(call: Call) -> list[Node]:
    x, count = read(_moved(call, 1)), len(call.outputs)
    (axis,) = call.axes(0, x.ndim)
    return _parts(x, axis, [x.shape[axis] // count] * count)


@operator("SPLIT_V", known=(1, 2))
def _split_unevenly(call: Call) -> list[Node]:
    x, sizes = read(_moved(call)), call.numbers(1)
    (axis,) = call.axes(2, x.ndim)
    return _parts(x, axis, [x.shape[axis] - sum(sizes) - 1 if size == -1 else size for size in sizes])


@operator("SLICE", known=(1, 2))
def _slice(call: Call) -> Tensor:
    pairs = zip(call.numbers(1), call.numbers(2), strict=True)
    return _moved(call)[tuple(slice(start, None if size == -1 else start + size) for start, size in pairs)]


@operator("STRIDED_SLICE", known=(1, 2, 3))
def _strided_slice(call: Call) -> Tensor:
    index: list[Any] = []
    for place, (start, end, step) in enumerate(zip(*map(call.numbers, (1, 2, 3)), strict=True)):
        marks = {name for name, mask in call.options.items() if mask >> place & 1}
        end += start * call.options.get("offset", 0)
        entry = slice(None if "begin_mask" in marks else start, None if "end_mask" in marks else end, step)
        others = {"ellipsis_mask": ..., "new_axis_mask": None, "shrink_axis_mask": entry.start or 0}
        index.append(next((other for name, other in others.items() if name in marks), entry))
    return _moved(call)[tuple(index)]


def _widths(call: Call, position: int) -> list[Any]:
    widths = call.numbers(position)
    require(np.min(widths) >= 0, f"it has the padding {widths}")
    return widths


def _padded(call: Call, widths: list[Any], fill: Node | None = None) -> Node:
    x, grid = read(_moved(call)), call.outputs[0].grid
    return pad(x, widths, fill or scalar(grid.zero if grid else 0, x.dtype))


@operator("PAD PADV2", known=(1,))
def _pad(call: Call) -> Node:
    return _padded(call, _widths(call, 1), reshape(read(_moved(call, 2)), ()) if call.has(2) else None)


@operator("MIRROR_PAD", known=(1,))
def _mirror(call: Call) -> Tensor:
    x, widths = _moved(call), _widths(call, 1)
    require(all(max(pair) <= size for pair, size in zip(widths, x.shape)), "its padding is wider than its input")
    return gk.pad(
        x, widths, mode="reflect" if call.options.get("mode", 0) == tflite.MirrorPadMode.REFLECT else "symmetric"
    )


@operator("GATHER")
def _gather(call: Call) -> Tensor:
    if call.options.get("batch_dims"):
        raise UnsupportedError("batch_dims is not supported")
    return gk.take(_moved(call), wrap(call.node(1)), axis=call.options.get("axis", 0))


@operator("SPACE_TO_DEPTH")
def _space_to_depth(call: Call) -> Node:
    (batch, height, width, channels), block = call.node().shape, call.options["block_size"]
    split = reshape(read(_moved(call)), (batch, height // block, block, width // block, block, channels))
    return reshape(transpose(split, (0, 1, 3, 2, 4, 5)), (batch, height // block, width // block, channels * block**2))


@operator("DEPTH_TO_SPACE")
def _depth_to_space(call: Call) -> Node:
    (batch, height, width, channels), block = call.node().shape, call.options["block_size"]
    split = reshape(read(_moved(call)), (batch, height, width, block, block, channels // block**2))
    return reshape(transpose(split, (0, 1, 3, 2, 4, 5)), (batch, height * block, width * block, channels // block**2))


@operator("SPACE_TO_BATCH_ND", known=(1, 2))
def _space_to_batch(call: Call) -> Node:
    blocks, x = call.numbers(1), _padded(call, [(0, 0), *_widths(call, 2), (0, 0)])
    counts = [size // block for size, block in zip(x.shape[1:-1], blocks, strict=True)]
    split = reshape(x, (x.shape[0], *itertools.chain(*zip(counts, blocks)), x.shape[-1]))
    order = (*range(2, split.ndim - 1, 2), 0, *range(1, split.ndim, 2))
    return read(gk.reshape(wrap(transpose(split, order)), (-1, *counts, x.shape[-1])))


@operator("BATCH_TO_SPACE_ND", known=(1, 2))
def _batch_to_space(call: Call) -> Tensor:
    blocks, x = call.numbers(1), _moved(call)
    split, rank = read(gk.reshape(x, (*blocks, -1, *x.shape[1:]))), len(blocks)
    order = (rank, *itertools.chain(*[(rank + 1 + axis, axis) for axis in range(rank)]), split.ndim - 1)
    lengths = [size * block for size, block in zip(x.shape[1:-1], blocks, strict=True)]
    joined = wrap(reshape(transpose(split, order), (split.shape[rank], *lengths, x.shape[-1])))
    return joined[:, *[slice(start, size - end) for size, (start, end) in zip(lengths, _widths(call, 2), strict=True)]]


def _resized(call: Call, x: Tensor, along: Callable[[Tensor, int, np.ndarray], Tensor]) -> Tensor:
    """`along` gets the positions in the input that the result's positions stand for."""
    require(call.numbers(1) == list(call.outputs[0].shape[1:3]), "its size is not that of its result")
    for axis, size in enumerate(call.numbers(1), 1):
        ends = int(call.options.get("align_corners", 0) and size > 1)
        step = np.float32(int(x.shape[axis]) - ends) / np.float32(size - ends)
        x = along(x, axis, (np.arange(size, dtype=np.float32) + call.options.get("half_pixel_centers", 0) / 2) * step)
    return x


def _taken(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
    return gk.take(x, np.clip(positions, 0, x.shape[axis] - 1).astype(np.int64), axis=axis)


@operator("RESIZE_NEAREST_NEIGHBOR", known=(1,))
def _resize_nearest(call: Call) -> Tensor:
    half = call.options.get("align_corners", 0) / 2
    return _resized(call, _moved(call), lambda x, axis, positions: _taken(x, axis, np.floor(positions + half)))


@operator("RESIZE_BILINEAR", known=(1,))
def _resize_bilinear(call: Call) -> Tensor:
    def along(x: Tensor, axis: int, positions: np.ndarray) -> Tensor:
        below, share = np.divmod(positions - call.options.get("half_pixel_centers", 0) / 2, 1)
        share = share.reshape(-1, *[1] * (3 - axis))
        return _taken(x, axis, below) * (1 - share) + _taken(x, axis, below + 1) * share

    return _resized(call, wrap(call.real()), along)
