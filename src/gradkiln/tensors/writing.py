"""Writing to a tensor, and so to whatever it is a view or a snapshot of."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core import devices
from gradkiln.core.basics import cast, where
from gradkiln.core.context import AUTOGRAD, context, setting
from gradkiln.core.dtypes import bool_, is_differentiable, is_half
from gradkiln.core.locking import holding
from gradkiln.core.memory import allocate
from gradkiln.core.node import IDENTITY, NO_PARAMS, STOP_GRADIENT, Node, constant, describe_type, scalar, stop_gradient
from gradkiln.primitives.control.host import check
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.tensors import lenses
from gradkiln.tensors.alarms import ring
from gradkiln.tensors.cell import Cell
from gradkiln.tensors.lenses import Broadcast, Gather, Lens
from gradkiln.tensors.sharing import UNSHARED, Kind, distinct, living_source, sources_of
from gradkiln.tensors.tensor import (
    Tensor,
    assign_alone,
    cut_loose,
    device_of,
    is_leaf,
    read,
    release_views,
    unshared,
    wrap,
)

_STALE = (
    "cannot write to this snapshot (from detach, .data, state_dict or indexing one element): the write would reach "
    "the tensor that it was taken from, which has changed since. Take it again, or .clone() it to change it alone"
)
_AMBIGUOUS = {
    Kind.FLATTENED: "cannot write to the result of flatten(), which is a copy in NumPy but a view in PyTorch; "
    "write x.reshape(-1) for a view, or x.flatten().clone() for a copy",
    Kind.MAPPED: "cannot write to a row that vmap or scan has passed in, as that would not reach the whole tensor; "
    "take .clone() first, and return the result",
}
_MOST_PLACES = 4096
"""An index of more places than this is not searched for repeats: the tensor is copied instead."""


def assign(tensor: Tensor, node: Node, device: str | None = None) -> None:
    """Give `tensor` a new value, with no questions asked. One of another type or device no longer shares anything."""
    if tensor._view is not None or tensor._sources:
        if device is not None or node.type != read(tensor).type:
            tensor._sources = ()
        elif (view := tensor._view) is not None:
            return _write_part(assign, view.root, view.lens, node)
        else:
            _write_source(tensor, node)
    return assign_alone(tensor, node, device)


def mutate(function: str, tensor: Tensor, node: Node, *, augmented: bool = False) -> Tensor:
    """A user's in-place operation, whose result `node` has the tensor's shape and type. `augmented` is for `+=`."""
    if is_half(tensor.dtype):  # It was read as float32.
        node = cast(node, tensor.dtype)
    if (view := tensor._view) is not None:
        _write_part(lambda root, whole: mutate(function, root, whole), view.root, view.lens, node)
        return tensor
    if augmented and tensor._sources and tensor._sources[0].kind is not Kind.DETACHED:
        tensor._sources = ()
    if context.detaching:
        node = keeping_history(tensor, node)
    elif (old := read(tensor)).tracked:
        if context.recording & AUTOGRAD and is_leaf(old):
            raise RuntimeError(
                f"{function}: this tensor requires a gradient, so changing it in place would lose it; "
                "do it under `with gk.no_grad():`, or through `.data`"
            )
        if old.tracked & context.recording & ~node.tracked:  # What is overwritten has a gradient of zero, not none.
            node = where(scalar(True, bool_), node, old)
        if (
            old.owner is not None and old.owner() is tensor and not is_leaf(old) and node.tracked
        ):  # `retain_grad` follows the tensor.
            node.owner, old.owner = old.owner, None
    assign(tensor, node)
    return tensor


def replace_data(tensor: Tensor, value: Tensor) -> None:
    """`tensor.data = value`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"data: got {type(value).__name__}; assign a tensor, such as gk.tensor(array)")
    if tensor.requires_grad and not is_differentiable(value.dtype):
        raise TypeError(f"data: got {value.dtype} for a tensor that requires a gradient; convert it to a float type")
    node = stop_gradient(unshared(value, read(value)))
    if node.type == (tensor.shape, tensor.dtype):
        node = keeping_history(tensor, node)
    elif tensor._foreign:
        raise ValueError(f"data: got {describe_type(*node.type)} for shared memory of another shape or type")
    else:
        tensor.grad = None
    if (value._sources or [None])[0] != sources_of(tensor, Kind.DETACHED)[0]:
        unshare(tensor)
    elif tensor._view is not None or tensor._sources:
        return  # `p.data -= step` has written through already.
    assign_alone(tensor, node, device_of(value))


def unshare(tensor: Tensor) -> None:
    """Part the tensor from its root, its sources, its views and its snapshots, as it is about to get other memory."""
    scope = context.scope
    if scope is not None:
        scope.note_rebound(tensor)
    with setting(scope=tensor._scope if tensor._scope is not None and tensor._scope.is_open else None):
        cut_loose(tensor)
        release_views(tensor)
    tensor._sources, tensor._layout = (), None
    tensor._generation += 1


def keeping_history(tensor: Tensor, value: Node) -> Node:
    """An unrecorded write to a computed tensor changes its value alone: derivatives pass through, as in PyTorch."""
    old = read(tensor)
    if is_leaf(old) or not is_differentiable(old.dtype):
        return value
    scope, tapes = context.scope, (2 << context.depth) - 1
    may_be_tracked = scope is not None and scope.hides_tapes and scope is tensor._scope and old.value is None
    if not (old.tracked & tapes or may_be_tracked):
        return value
    if old.value is not None and value.value is not None:
        if old.primitive is IDENTITY and old.owner is None and old.inputs[0].value is not old.value:
            old = old.inputs[0]  # It was made here, and repeated writes must not build a chain.
        return Node(IDENTITY, (old,), NO_PARAMS, old.shape, old.dtype, value.value, old.tracked & tapes)
    with setting(recording=tapes, detaching=False, observer=None):
        zero = stop_gradient(old) - old  # NaN where `old` is not finite.
        return stop_gradient(value) - where(zero <= 0, zero, 0)


def set_gradient(tensor: Tensor, node: Node) -> None:
    """`.grad` becomes a new tensor, unless it is a view, as of a bucket of gradients."""
    gradient = tensor.grad
    if gradient is not None and gradient._view is not None and not node.tracked and not read(gradient).tracked:
        assign(gradient, node)
    else:
        tensor.grad = wrap(node)


def _write_part(write: Callable[[Tensor, Node], Any], root: Tensor, lens: Lens, part: Node) -> None:
    if not overwrite(root, lens, part):
        whole = read(root)
        write(root, distinct(whole, distinct(part, lenses.put(lens, whole, part))))


def _write_source(tensor: Tensor, node: Node) -> None:
    if (found := living_source(tensor)) is None:
        tensor._sources = ()
        return
    root, (_, lens, kind, _) = found
    require_writable(tensor)
    if kind is Kind.ELEMENT and not is_leaf(read(tensor)):
        _write_part(lambda root, whole: mutate("writing to an element", root, whole), root, lens, node)
    else:
        assign(root, keeping_history(root, stop_gradient(lenses.put(lens, read(root), node))))


def require_writable(tensor: Tensor) -> None:
    """Raise, now or when the graph runs, unless a write to this snapshot can do what it does in PyTorch."""
    if (found := living_source(tensor)) is None:
        return
    root, (_, lens, kind, _) = found
    if kind in _AMBIGUOUS:
        raise RuntimeError(_AMBIGUOUS[kind])
    own, whole = read(tensor), read(root)
    try:
        theirs = lenses.get(lens, stop_gradient(whole))
    except (IndexError, ValueError):  # It has been given another shape.
        raise RuntimeError(_STALE) from None
    if own.type != theirs.type:
        raise RuntimeError(_STALE)
    if not _is_plainly_same(own, theirs):
        own = stop_gradient(own)
        check(equal(own, theirs) | ~(equal(own, own) | equal(theirs, theirs)), _STALE, RuntimeError)


def _is_plainly_same(first: Node, second: Node) -> bool:
    first, second = _unmarked(first), _unmarked(second)
    if first.value is not None or second.value is not None:
        return first.value is second.value
    return first is second or (
        first.primitive is second.primitive
        and first.primitive.name in ("gather", "reshape", "slice", "transpose")
        and first.params == second.params
        and len(first.inputs) == len(second.inputs)
        and all(map(_is_plainly_same, first.inputs, second.inputs))
    )


def _unmarked(node: Node) -> Node:
    while node.value is None and node.primitive in (IDENTITY, STOP_GRADIENT):
        node = node.inputs[0]
    return node


def overwrite(root: Tensor, lens: Lens, part: Node) -> bool:
    """Write `part` into the root's own array, if nothing else can see that array and no derivative is involved."""
    if context.scope is not None or context.observer is not None:
        return False
    if type(part.value) is not np.ndarray or part.tracked or living_source(root):
        return False
    if any(type(step) is Broadcast for step in lens) or any(type(step) is Gather for step in lens[:-1]):
        return False
    cell = root._cell
    return _overwrite(root, lens, part) if cell is None else holding(cell.ranked.lock, _overwrite, root, lens, part)


def _overwrite(root: Tensor, lens: Lens, part: Node) -> bool:
    if root._family is not None:
        root._family.outdate()  # Their nodes hold the array.
    array = _own_array(root)
    if array is None:
        return False
    index: Any = ...
    if lens and isinstance(last := lens[-1], Gather):
        if not _is_distinct(last):
            return False
        lens, index = lens[:-1], tuple(node.value for node in last.indices)
    target = lenses.get(lens, constant(array)).value
    if not np.may_share_memory(target, array):  # A reshape had to copy.
        return False
    target[index] = part.value
    if (cell := root._cell) is not None:
        cell.current = root._node is None
        ring(cell.alarms)
    return True


def _is_distinct(step: Gather) -> bool:
    """Whether no place is picked twice. Which of two writes NumPy keeps depends on the strides."""
    if any(type(node.value) is not np.ndarray for node in step.indices):
        return False
    places = np.stack([own.ravel() for own in np.broadcast_arrays(*[node.value for node in step.indices])], axis=1)
    return len(places) <= _MOST_PLACES and len(set(map(tuple, places.tolist()))) == len(places)


def _move_into_cell(root: Tensor, cell: Cell, node: Node) -> None:
    """Compiled code holds the tensor's array. In the cell, both it and Python can go on without copies."""
    if not node.tracked and type(node.value) is np.ndarray and not devices.in_use:
        if cell.storage is None or (cell.storage.shape, cell.storage.dtype) != node.type:
            cell.storage, cell.current = allocate(*node.type), False
        if not cell.current:
            cell.storage[...] = node.value
        root._node, root._scope, cell.current, cell.requires_grad = None, None, True, False
        ring(cell.alarms)


def _own_array(root: Tensor) -> np.ndarray | None:
    if root._cell is not None and root._node is not None and not root._foreign:
        _move_into_cell(root, root._cell, root._node)
    if root._node is None:
        assert root._cell is not None
        is_free = context.detaching or not root._cell.requires_grad
        return root._cell.storage if is_free and type(root._cell.storage) is np.ndarray else None
    if root._node.tracked and not (context.detaching and is_leaf(root._node)):
        return None
    if type(root._node.value) is not np.ndarray or not root._node.value.flags.writeable:
        return None
    if root._foreign:
        return root._node.value
    if sys.getrefcount(root._node) != UNSHARED or sys.getrefcount(root._node.value) != UNSHARED:
        return None
    array = root._node.value
    # A view of an array holds the array that owns the memory.
    is_alone = array.flags.owndata or (
        type(array.base) is np.ndarray and array.base.flags.owndata and sys.getrefcount(array.base) == UNSHARED
    )
    return array if is_alone and array.flags.forc else None
