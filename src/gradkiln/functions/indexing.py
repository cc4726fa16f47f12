"""NumPy's indexing, to read, write and accumulate.

An index is taken in two steps: integers, slices and None cut out a view, and arrays then pick from its axes.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from gradkiln.core.basics import broadcast_to, cast, reshape, where
from gradkiln.core.context import context
from gradkiln.core.dim import Dim, has_dims, is_negative, plain
from gradkiln.core.dtypes import DType, int64, is_bool, is_float
from gradkiln.core.node import Node, RunTimeValue, constant
from gradkiln.core.shapes import Shape, broadcast_shapes, inverse_permutation
from gradkiln.primitives.arrays.indexing import checked_index, gather, scatter
from gradkiln.primitives.arrays.movement import Piece, Place, assemble, move_axis, take_slice, transpose, whole
from gradkiln.tensors.arguments import copied, derived, viewed
from gradkiln.tensors.cell import from_storage
from gradkiln.tensors.lenses import Gather, Lens, Reshape, Slice, Transpose
from gradkiln.tensors.operands import Scalar, is_weak, node_of, promoted
from gradkiln.tensors.sharing import Kind, distinct
from gradkiln.tensors.tensor import Tensor, read, unshared, value_of, wrap
from gradkiln.tensors.writing import mutate, overwrite


def _bound(bound: Any) -> Any:
    if bound is None or type(bound) is int:
        return bound
    if isinstance(bound, Dim):
        return plain(bound)
    try:
        return operator.index(bound)
    except TypeError:
        raise TypeError(
            f"indexing: got {bound!r} in a slice, which takes integers that are known when tracing; "
            "for a window that moves, use x[start + gk.arange(size)]"
        ) from None


def _placed(bound: Any, size: Any, step: int) -> Any:
    """A slice's bound, counted from the start, where it or the axis has a named size."""
    bound, first = bound + size if is_negative(bound) else bound, 0 if step > 0 else -1
    if context.sizes is None:  # A graph takes it to lie inside the axis, which is checked when the size is bound.
        return bound
    return first if bound < first else size + first if bound > size + first else bound


def resolve_slice(item: slice, size: Any) -> tuple[Any, int, Any]:
    """The start, step and length of a slice along an axis."""
    start, stop, step = _bound(item.start), _bound(item.stop), _bound(item.step)
    if step == 0:
        raise ValueError("indexing: a slice's step cannot be 0; leave it out for a step of 1")
    if not has_dims((start, stop, size)):
        positions = range(size)[start:stop:step]
        length = len(positions)
        return positions.start if length else 0, positions.step if length > 1 else 1, length
    step = 1 if step is None else step
    start = (0 if step > 0 else size - 1) if start is None else _placed(start, size, step)
    stop = (size if step > 0 else -1) if stop is None else _placed(stop, size, step)
    span = stop - start if step > 0 else start - stop
    if context.sizes is not None and span <= 0:
        return 0, 1, 0
    return start, step, 0 if is_negative(span) else (span + abs(step) - 1) // abs(step)


def _position(item: Any, axis: int, size: Any) -> Any:
    position = item + size if is_negative(item) else item
    if is_negative(position) or is_negative(size - 1 - position):
        raise IndexError(f"indexing: index {item} is out of range for axis {axis}, of size {size}")
    return position


def _classify(item: Any) -> Any:
    """An item of an index as None, Ellipsis, a slice, a size, or a tensor of integers or bools."""
    if item is None or item is Ellipsis or type(item) in (slice, int):
        return item
    if isinstance(item, Dim):
        return plain(item)
    if isinstance(item, RunTimeValue) and not isinstance(item, float):
        item = wrap(item.node())
    if isinstance(item, int | np.integer) and type(item) is not bool:
        return int(item)
    if isinstance(item, Tensor):
        tensor = item
    elif isinstance(item, list | tuple | range | bool) or hasattr(item, "__array__"):
        node = node_of("indexing", item)
        tensor = wrap(cast(node, int64) if isinstance(item, list | tuple | range) and 0 in node.shape else node)
    elif hasattr(item, "__index__"):
        return operator.index(item)
    else:
        raise IndexError(f"indexing: got {item!r}; use integers, slices, ..., None, or arrays of integers or bools")
    if is_float(tensor.dtype):
        raise IndexError(f"indexing: got an index of type {tensor.dtype}; convert it with .astype(gk.int64)")
    return tensor


def _axes_taken(item: Any) -> int:
    if isinstance(item, Tensor):
        return item.ndim if is_bool(item.dtype) else 1
    return item is not None and item is not Ellipsis


def mask_value(function: str, mask: Tensor, remedy: str) -> np.ndarray:
    """The array of a tensor that decides the size of a result."""
    try:
        return value_of(function, mask)
    except TypeError:
        raise TypeError(
            f"{function}: the size of the result depends on the data, so it cannot be traced; {remedy}"
        ) from None


class _Selection:
    """What an index picks from an array of `shape`."""

    def __init__(self, shape: Shape, index: Any) -> None:
        items = [_classify(item) for item in (index if isinstance(index, tuple) else (index,))]
        spare = len(shape) - sum(map(_axes_taken, items))
        ellipses = sum(item is Ellipsis for item in items)
        if spare < 0:
            raise IndexError(f"indexing: got {len(shape) - spare} indices for shape {shape}; give at most {len(shape)}")
        if ellipses > 1:
            raise IndexError("indexing: got more than one ellipsis (...); write the other axes as ':'")
        place: list[tuple[Any, int]] = []
        box: list[Any] = []
        view: list[Any] = []
        self.arrays: list[tuple[int, Tensor]] = []  # Each with the first axis of the view that it picks from.
        picks: list[tuple[int, int]] = []
        for turn, item in enumerate(items if ellipses else [*items, Ellipsis]):
            axis = len(box)
            if item is None:
                view.append(1)
            elif type(item) is slice:
                start, step, length = resolve_slice(item, shape[axis])
                place.append((start, step))
                box.append(length)
                view.append(length)
            elif type(item) in (int, Dim):
                picks.append((turn, len(view)))
                place.append((_position(item, axis, shape[axis]), 1))
                box.append(1)
            else:
                sizes = shape[axis : axis + (spare if item is Ellipsis else _axes_taken(item))]
                if item is not Ellipsis:
                    # The standard lets a mask's axis be empty, whatever the size it meets.
                    if is_bool(item.dtype) and any(
                        own != 0 and own != size for own, size in zip(plain(item.shape), sizes)
                    ):
                        raise IndexError(f"indexing: a mask of shape {item.shape} does not match axes of sizes {sizes}")
                    picks.append((turn, len(view)))
                    self.arrays.append((len(view), item if sizes else wrap(reshape(read(item), (1,)))))
                    view += [] if sizes else [1]
                place += whole(len(sizes))
                box += sizes
                view += sizes
        self.place: Place = tuple(place)
        self.box, self.view = tuple(box), tuple(view)
        # NumPy leaves the picked axes in place if their indices are neighbours, and otherwise puts them first.
        self.position = picks[0][1] if picks and picks[-1][0] - picks[0][0] < len(picks) else 0

    @property
    def lens(self) -> Lens:
        """To the view."""
        return Slice(self.place, self.box), Reshape(self.view)

    def cut(self, x: Node) -> Node:
        return reshape(take_slice(x, self.place, self.box), self.view)

    def paste(self, x: Node, view: Node) -> Node:
        return assemble(x, [Piece(reshape(view, self.box), self.place)])

    def indices(self) -> tuple[list[Node], tuple[int, ...], tuple[int, ...]]:
        """The indices; the order that puts their axes first; and the order from `gather`'s result to NumPy's."""
        nodes: list[Node] = []
        axes: list[int] = []
        for axis, array in self.arrays:
            if is_bool(array.dtype):
                remedy = "keep the shape with gk.where(mask, x, 0), or write with x[mask] = scalar or x.at[mask].add"
                nodes += [constant(positions) for positions in np.nonzero(mask_value("x[mask]", array, remedy))]
                axes += range(axis, axis + array.ndim)
            else:
                nodes.append(checked_index(read(array), self.view[axis]))
                axes.append(axis)
        try:
            rank = len(broadcast_shapes("indexing", *[node.shape for node in nodes]))
        except ValueError as error:
            raise IndexError(str(error)) from None
        others = [axis for axis in range(len(self.view)) if axis not in axes]
        split = rank + self.position
        return nodes, (*axes, *others), (*range(rank, split), *range(rank), *range(split, rank + len(others)))

    def scattered(self, function: str, value: Node) -> tuple[Any, Node]:
        """The lens from the view to what is picked, and `value` in the shape of that."""
        if not self.arrays:
            return (), _fit(function, value, self.view)
        indices, leading, order = self.indices()
        picked = broadcast_shapes(function, *[node.shape for node in indices])
        picked += tuple(self.view[axis] for axis in leading[len(indices) :])
        updates = transpose(_fit(function, value, tuple(picked[axis] for axis in order)), inverse_permutation(order))
        return (Transpose(leading), Gather(tuple(indices))), updates

    def lone_mask(self, value: Node) -> Node | None:
        """The mask, ready to broadcast against the view, if it is the only array and `value` is the same along it."""
        if len(self.arrays) != 1 or not is_bool(self.arrays[0][1].dtype):
            return None
        axis, mask = self.arrays[0]
        trailing = len(self.view) - axis - mask.ndim
        if 0 in read(mask).shape or any(size != 1 for size in value.shape[: max(value.ndim - trailing, 0)]):
            return None
        return reshape(read(mask), mask.shape + (1,) * trailing)


def _fit(function: str, value: Node, shape: Shape) -> Node:
    """`value` broadcast to `shape`. Like NumPy this drops surplus leading axes of size 1."""
    own = value.shape
    while len(own) > len(shape) and own[0] == 1:
        own = own[1:]
    if len(own) > len(shape) or any(size != 1 and size != wanted for size, wanted in zip(own[::-1], shape[::-1])):
        raise ValueError(f"{function}: a value of shape {value.shape} does not broadcast to the selection's, {shape}")
    return broadcast_to(reshape(value, own), shape)


def take_along(x: Node, axis: int, positions: Node) -> Node:
    """The slices of `x` along `axis` at positions that are known to be in range, whose axes take its place."""
    picked, rank = gather(move_axis(x, axis, 0), [positions]), positions.ndim
    return transpose(picked, (*range(rank, rank + axis), *range(rank), *range(rank + axis, picked.ndim)))


def _select(x: Node, selection: _Selection) -> Node:
    view = selection.cut(x)
    if not selection.arrays:
        return view
    indices, leading, order = selection.indices()
    return transpose(gather(transpose(view, leading), indices), order)


def _updated(function: str, x: Node, selection: _Selection, value: Node, *, accumulate: bool) -> Node:
    if not selection.arrays:
        view = _fit(function, value, selection.view)
        view = selection.cut(x) + view if accumulate else view
    elif (mask := selection.lone_mask(value)) is not None:
        view = selection.cut(x)
        change = _fit(function, value, view.shape[selection.arrays[0][0] + selection.arrays[0][1].ndim :])
        view = where(mask, view + change if accumulate else change, view)
    else:
        (leading, picks), updates = selection.scattered(function, value)
        view = selection.cut(x)
        view = leading.put(view, scatter(leading.get(view), picks.indices, updates, accumulate=accumulate))
    return distinct(x, distinct(value, selection.paste(x, view)))


def converted(function: str, value: Any, dtype: DType) -> Node:
    """`value`, to be written into a tensor of `dtype`."""
    try:
        node = node_of(function, value, dtype)
    except OverflowError:
        raise OverflowError(f"{function}: {value} does not fit in {dtype}; use a tensor of a wider type") from None
    return unshared(value, node)


def getitem(x: Tensor, index: Any) -> Tensor:
    if x._pair is not None and type(index) is int and index in x._pair.items:
        raise TypeError(x._pair.advice)
    is_state = x._cell is not None and context.scope is None and type(x) is not Scalar
    if is_state and (part := from_storage(x, lambda whole: _stored_part(x, whole, index))) is not None:
        return part
    return _part(x, node_of("indexing", x) if type(x) is Scalar else read(x), index)


def _stored_part(x: Tensor, whole: Node, index: Any) -> Tensor:
    """Reading a row of compiled code's state copies that row alone."""
    part = _part(x, whole, index)
    part._node = constant(read(part).value.copy()) if part._view is None else None
    return part


def _part(x: Tensor, node: Node, index: Any) -> Tensor:
    if type(index) is int and node.shape:
        rest = node.shape[1:]
        place = ((_position(index, 0, node.shape[0]), 1), *whole(len(rest)))
        lens: Lens = Slice(place, (1, *rest)), Reshape(rest)
        return viewed(x, node, *lens) if rest else copied(x, node, Kind.ELEMENT, *lens)
    selection = _Selection(node.shape, index)
    items, lens = index if isinstance(index, tuple) else (index,), selection.lens
    if selection.arrays:
        # To PyTorch an integer tensor of rank 0 is an integer, so it gives a view. An array gives NumPy's copy.
        if any(array.ndim or is_bool(array.dtype) for _, array in selection.arrays) or any(
            isinstance(item, np.ndarray) for item in items
        ):
            return derived(node, _select(node, selection))
        indices, leading, _ = selection.indices()
        lens += Transpose(leading), Gather(tuple(indices))
    if len(selection.view) == len(selection.arrays) and not any(item is Ellipsis for item in items):
        return copied(x, node, Kind.ELEMENT, *lens)
    return viewed(x, node, *lens)


def write(function: str, x: Tensor, index: Any, value: Any) -> Tensor:
    selection = _Selection(plain(x.shape), index)
    view = x._view
    root, lens = (x, selection.lens) if view is None else (view.root, view.lens + selection.lens)
    if isinstance(value, Tensor) and (theirs := value._view) is not None and theirs.root is root:
        if not selection.arrays and theirs.lens == lens and not theirs.is_detached:
            return x  # `x[index] += y` has written through this view already.
        part = converted(function, value, x.dtype)
        part = part if part.tracked or part.value is None else constant(part.value.copy())
    else:
        part = converted(function, value, x.dtype)
    if context.scope is None and part.value is not None and not any(is_bool(own.dtype) for _, own in selection.arrays):
        picks, updates = selection.scattered(function, part)
        if overwrite(root, lens + picks, updates):
            return x
    return mutate(function, x, _updated(function, read(x), selection, part, accumulate=False))


def setitem(x: Tensor, index: Any, value: Any) -> None:
    write("x[index] = value", x, index, value)


class At:
    """`x.at[index]`: updates that leave `x` alone and return a new tensor, as in JAX."""

    def __init__(self, x: Tensor, index: Any = ()) -> None:
        self._x, self._index = x, index

    def __getitem__(self, index: Any) -> At:
        return At(self._x, index)

    def get(self) -> Tensor:
        """x[index]."""
        return wrap(read(getitem(self._x, self._index)))

    def set(self, value: Any) -> Tensor:
        """A copy of x with `value` at the index. Of repeated indices the last wins."""
        return self._with("at.set", converted("at.set", value, self._x.dtype), accumulate=False)

    def add(self, value: Any) -> Tensor:
        """A copy of x with `value` added at the index. Repeated indices all count."""
        return self._with("at.add", self._addend("at.add", value), accumulate=True)

    def subtract(self, value: Any) -> Tensor:
        """A copy of x with `value` subtracted at the index. Repeated indices all count."""
        return self._with("at.subtract", -self._addend("at.subtract", value), accumulate=True)

    def _with(self, function: str, value: Node, *, accumulate: bool) -> Tensor:
        node = read(self._x)
        return wrap(_updated(function, node, _Selection(node.shape, self._index), value, accumulate=accumulate))

    def _addend(self, function: str, value: Any) -> Node:
        own = self._x.dtype
        addend = promoted(function, self._x, value)[1] if is_weak(value) else node_of(function, value)
        if is_float(addend.dtype) and not is_float(own):
            raise TypeError(f"{function}: cannot add {addend.dtype} into a tensor of {own}; convert one with astype")
        return converted(function, value, own)
