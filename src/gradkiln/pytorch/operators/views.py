"""Operations whose results share memory with their first operand."""

from __future__ import annotations

import itertools
import math
from typing import Any

from gradkiln.core.dim import is_negative, plain
from gradkiln.core.shapes import Shape
from gradkiln.functions.indexing import resolve_slice
from gradkiln.primitives.arrays.windows import Window
from gradkiln.pytorch.memory import Expand, Nothing, Pairs, Steps, Unfold
from gradkiln.pytorch.operators.table import axis_of, view_rule
from gradkiln.tensors.lenses import Diagonal, Reshape, Slice, Transpose

_NO_END = 2**62


def _is(size: Any, number: int) -> bool:
    """Without asking anything of a run-time size."""
    return type(size) is int and size == number


@view_rule("alias", "detach", "lift_fresh", "as_strided", "resize", "_conj", "_neg_view", "_make_dual", "_fw_primal")
def _same(shape: Shape, *others: Any) -> Steps:
    return ()


view_rule("view_as_real")(lambda shape: (Pairs(are_joined=False),))
view_rule("view_as_complex")(lambda shape: (Pairs(are_joined=True),))


@view_rule("view", "_unsafe_view", "_reshape_alias")
def _view(shape: Shape, sizes: list[Any], *strides: Any) -> Steps:
    known = math.prod(plain(size) for size in sizes if not _is(size, -1))
    return (Reshape(tuple(math.prod(shape) // known if _is(size, -1) else plain(size) for size in sizes)),)


@view_rule("expand")
def _expand(shape: Shape, sizes: list[Any], *implicit: bool) -> Steps:
    kept = (1,) * (len(sizes) - len(shape)) + shape
    return (Expand(tuple(own if _is(size, -1) else plain(size) for own, size in zip(kept, sizes))),)


@view_rule("permute")
def _permute(shape: Shape, dims: list[int]) -> Steps:
    return (Transpose(tuple(dim % len(shape) for dim in dims)),)


@view_rule("transpose", "t")
def _transpose(shape: Shape, first: int = 0, second: int = -1) -> Steps:
    order = list(range(len(shape)))
    if order:
        order[first], order[second] = order[second], order[first]
    return (Transpose(tuple(order)),)


@view_rule("unsqueeze")
def _unsqueeze(shape: Shape, dim: int) -> Steps:
    axis = dim % (len(shape) + 1)
    return (Reshape((*shape[:axis], 1, *shape[axis:])),)


@view_rule("squeeze")
def _squeeze(shape: Shape, dims: int | list[int] | None = None) -> Steps:
    chosen = range(len(shape)) if dims is None else [dims] if isinstance(dims, int) else dims
    axes = {axis_of(dim, len(shape)) for dim in chosen}
    is_dropped = [axis in axes and is_negative(size - 2) and bool(size) for axis, size in enumerate(shape)]
    return (Reshape(tuple(size for size, flag in zip(shape, is_dropped) if not flag)),)


def part(shape: Shape, dim: int, start: Any, size: Any, step: int = 1) -> Slice:
    axis = dim % len(shape)
    place = tuple((plain(start), step) if own == axis else (0, 1) for own in range(len(shape)))
    return Slice(place, (*shape[:axis], plain(size), *shape[axis + 1 :]))


@view_rule("slice")
def sliced(shape: Shape, dim: int, start: Any, end: Any, step: int) -> Steps:
    end = None if type(end) is int and end >= _NO_END else end
    first, step, length = resolve_slice(slice(start, end, step), shape[dim])
    return (part(shape, dim, first, length, step),)


@view_rule("select")
def selected(shape: Shape, dim: int, index: Any) -> Steps:
    axis, index = dim % len(shape), plain(index)
    index = index + shape[axis] if is_negative(index) else index
    if is_negative(index) or is_negative(shape[axis] - index - 1):  # A run-time size must stay large enough.
        raise IndexError(f"select: index {index} is out of range for size {shape[axis]}")
    return part(shape, axis, index, 1), Reshape(shape[:axis] + shape[axis + 1 :])


@view_rule("unbind")
def _unbind(shape: Shape, dim: int) -> list[Steps]:
    return [selected(shape, dim, index) for index in range(shape[dim])]


@view_rule("split_with_sizes", "unsafe_split_with_sizes")
def _split_with_sizes(shape: Shape, sizes: list[Any], dim: int) -> list[Steps]:
    return [(part(shape, dim, *pair),) for pair in zip(itertools.accumulate(sizes, initial=0), sizes)]


@view_rule("split", "unsafe_split")
def _split(shape: Shape, size: Any, dim: int) -> list[Steps]:
    length, size = shape[dim], plain(size)
    count = 1
    while is_negative(count * size - length):
        count += 1
    return _split_with_sizes(shape, [size] * (count - 1) + [length - size * (count - 1)], dim)


@view_rule("diagonal")
def diagonal(shape: Shape, offset: int, first: int, second: int) -> Steps:
    axes = first % len(shape), second % len(shape)
    rows, columns = shape[first], shape[second]
    count = max(0, min(rows + min(offset, 0), columns - max(offset, 0)))
    start = 0 if _is(count, 0) else offset if offset >= 0 else -offset * columns
    return Transpose((*[axis for axis in range(len(shape)) if axis not in axes], *axes)), Diagonal(start, count)


@view_rule("unfold")
def unfolded(shape: Shape, dim: int, size: int, step: int) -> Steps:
    if not shape:
        return (Expand((size,)),)
    axis = dim % len(shape)
    if not size:
        return (Nothing((*shape[:axis], shape[axis] // step + 1, *shape[axis + 1 :], 0)),)
    return (Unfold(Window(axis, size, step)),)
