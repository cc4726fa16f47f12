"""`Tensor`, a mutable handle on an immutable node. Its operators and array methods are added by `methods`."""

from __future__ import annotations

import copy
import opcode
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gradkiln.core import devices
from gradkiln.core.basics import transfer
from gradkiln.core.context import AUTOGRAD, context
from gradkiln.core.dim import exposed
from gradkiln.core.dtypes import DType, is_differentiable, is_integer
from gradkiln.core.locking import holding
from gradkiln.core.node import (
    CONSTANT,
    NO_PARAMS,
    PLACEHOLDER,
    RESULT,
    STOP_GRADIENT,
    Node,
    constant,
    describe_type,
    fresh,
    stop_gradient,
)
from gradkiln.core.shapes import Shape
from gradkiln.tensors.alarms import ring
from gradkiln.tensors.cell import Cell, from_storage, ring_cell
from gradkiln.tensors.lenses import Layout, Lens
from gradkiln.tensors.sharing import Family, Kind, Source, View, layout_of, root_of, sources_of

if TYPE_CHECKING:
    from gradkiln.tensors.attached import Attached  # A stub that declares the added methods.
else:
    Attached = object

_new = object.__new__
_ndarray = np.ndarray
_UNPACK_TWO = bytes([opcode.opmap["UNPACK_SEQUENCE"], 2])
_NUMPY_ADVICE = ". NumPy cannot work on it: use gk's functions, and index an array as gk.tensor(array)[i]"


class Pair(NamedTuple):
    """Marks the result of a call for which PyTorch gives (values, positions)."""

    advice: str
    items: tuple[int, ...]  # The indices that would take such a pair apart.


class Tensor(Attached):
    """An array that can be differentiated and compiled. Make one with `gk.tensor`.

    An in-place operation points this handle, and its views, at a new value. Values that were saved do not change.
    """

    # Class-level defaults keep a new tensor down to one or two stores.
    _node: Node | None = None  # None while only the cell, or a view's root, has the value.
    _scope: Any = None  # The `Scope` in which this tensor was made.
    _cell: Cell | None = None
    _grad: Tensor | None = None
    _grad_cell: Tensor | None = None  # Where compiled code keeps a dense `_grad`.
    _is_reused = False  # Compiled code keeps a gradient in it, so it is never handed out.
    _view: View | None = None
    _generation = 0  # How often it has been given other memory, which its earlier snapshots do not reach.
    _family: Family | None = None  # Its own views.
    _sources: tuple[Source, ...] = ()  # Of a snapshot,
    _layout: Layout | None = None  # and how the view lay that it was taken from.
    _foreign = False  # Its memory belongs to another library, and writes go through to it.
    _pair: Pair | None = None
    _why_traced = ""  # More advice for one that has no value.

    __hash__ = object.__hash__

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        raise TypeError("Tensor: make a tensor with gk.tensor(data), or with gk.zeros(shape) and its relatives")

    @property
    def shape(self) -> Shape:
        node = _described(self)
        return exposed(node.shape) if type(node) is Node and node.value is None else node.shape

    @property
    def dtype(self) -> DType:
        return _described(self).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len: a tensor of rank 0 has no length; use .item() for its value")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        if self._pair is None:
            return (self[position] for position in range(len(self)))
        caller = sys._getframe(1)  # Only its instruction tells `a, b = x` from a loop.
        if caller.f_code.co_code.startswith(_UNPACK_TWO, caller.f_lasti):
            raise TypeError(self._pair.advice)
        return (self[position, ...] for position in range(len(self)))

    def __reversed__(self) -> Iterator[Tensor]:
        return (self[position, ...] for position in reversed(range(len(self))))

    @property
    def requires_grad(self) -> bool:
        if _is_in_cell(self):
            assert self._cell is not None
            return self._cell.requires_grad
        return bool(read(self).tracked & (AUTOGRAD | context.recording))

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        self.requires_grad_(wanted)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Choose whether `.backward()` fills this tensor's `.grad`."""
        node = read(self)
        if requires_grad == bool(node.tracked & AUTOGRAD):
            return self
        if not is_differentiable(node.dtype):
            raise TypeError(f"requires_grad: a tensor of type {node.dtype} has no gradient; convert it to a float type")
        if not requires_grad and not is_leaf(node):
            raise RuntimeError("requires_grad: this tensor was computed from others that need it; use .detach()")
        if self._view is not None:  # A leaf has a history of its own, so it becomes a snapshot.
            sources, layout = sources_of(self, Kind.DETACHED), layout_of(self)
            cut_loose(self)
            self._sources, self._layout = sources, layout
        if not requires_grad:
            node = stop_gradient(node)
        elif node.tracked & context.recording:  # It must stay on the tape of the transform that is running.
            node = fresh(node, AUTOGRAD)
            node.owner = weakref.ref(self)
        else:
            node = as_leaf(node, self)
        rebind(self, node)
        return self

    @property
    def is_leaf(self) -> bool:
        node = read(self)
        return not node.tracked & AUTOGRAD or is_leaf(node)

    def retain_grad(self) -> None:
        """Have `.backward()` fill `.grad` of this intermediate result too."""
        node = read(self)
        if not node.tracked & AUTOGRAD:
            raise RuntimeError("retain_grad: this tensor does not require a gradient; call .requires_grad_() instead")
        if node.primitive is RESULT and (runner := node.inputs[0].params.get("runner")):
            runner.require_last(node.params["index"])
        if not is_leaf(node):
            node.owner = weakref.ref(self)
            if self._view is not None:
                self._view.retains_grad = True

    @property
    def grad(self) -> Tensor | None:
        """What `.backward()` has accumulated. Later calls put a new tensor here and leave this one alone."""
        scope = context.scope
        return own_grad(self) if scope is None or scope is self._scope else scope.read_grad(self)

    @grad.setter
    def grad(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            if not isinstance(gradient, Tensor):
                raise TypeError(f"grad: got {type(gradient).__name__}; assign a tensor (gk.tensor(data)) or None")
            if (gradient.shape, gradient.dtype) != (self.shape, self.dtype):
                given, own = describe_type(gradient.shape, gradient.dtype), describe_type(self.shape, self.dtype)
                raise ValueError(f"grad: got {given} for a tensor of {own}; the shape and type must be the same")
        scope = context.scope
        if scope is None or scope is self._scope:
            if self._grad is not gradient:
                self._grad = gradient
                ring_cell(self)
        else:
            scope.write_grad(self, gradient)

    def detach(self) -> Tensor:
        """The value now, with no derivative. A write to it reaches this tensor, unless that has changed since."""
        return snapshot(self, stop_gradient(read(self)))

    def numpy(self) -> np.ndarray:
        """The value as a read-only NumPy array, copied only from a GPU. `np.array(tensor)` gives one to write to."""
        node = self._node
        if node is None or type(array := node.value) is not _ndarray or context.scope is not None:
            array = value_of("numpy", self)
        array = array.view()
        if not self._foreign or device_of(self) != devices.CPU:
            array.setflags(False)  # The keyword would double this method's time.
        return array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        array = np.array(self.numpy(), dtype=dtype, copy=copy)
        refuse_lost_derivative("converting to NumPy", self, "gk's functions", ".numpy()")
        return array

    def tolist(self) -> Any:
        return value_of("tolist", self).tolist()

    def item(self) -> Any:
        """The one element, as a Python number."""
        return _single("item", self)

    def __bool__(self) -> bool:
        if context.scope is not None and (answer := context.scope.decide(self)) is not None:
            return answer
        return bool(_single("bool (as in `if tensor:`)", self))

    def __int__(self) -> int:
        return int(_single("int", self))

    def __float__(self) -> float:
        number = float(_single("float", self))
        refuse_lost_derivative("float", self, "gk's functions rather than math's", ".item()")
        return number

    def __complex__(self) -> complex:
        number = complex(_single("complex", self))
        refuse_lost_derivative("complex", self, "gk's functions rather than cmath's", ".item()")
        return number

    def __index__(self) -> int:
        if not is_integer(self.dtype) or self.shape:
            raise TypeError(
                f"only an integer tensor of rank 0 is an index, not {describe_type(self.shape, self.dtype)}"
            )
        return _single("using a tensor as a Python integer", self)

    def __format__(self, specification: str) -> str:
        return format(_single("format", self), specification) if specification else str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        refuse_lost_derivative("pickle", self, ".clone() for a copy")
        return _restore, (type(self), value_of("pickle", self), self.requires_grad)

    def _taken_out(self) -> Tensor:
        """The value of a tensor that `_is_reused`, to keep."""
        tensor = _new(Tensor)
        tensor._node = read_in(None, self)
        return tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        view = self._view
        if view is None or (read(self).tracked and not is_leaf(read(view.root))) or view.root._foreign:
            return self.__copy__()
        return view_on(copy.deepcopy(view.root, memo), view.family.shape, view.lens, view.is_detached)

    def __copy__(self) -> Tensor:
        refuse_lost_derivative("copy", self, ".clone()")
        node = read(self)
        value = constant(node.value.copy()) if self._foreign else stop_gradient(node)
        return wrap(value, type(self)).requires_grad_(bool(node.tracked & AUTOGRAD))


def wrap(node: Node, kind: type[Tensor] = Tensor) -> Tensor:
    tensor = _new(kind)
    tensor._node = node
    if context.scope is not None:
        tensor._scope = context.scope
    return tensor


def snapshot(source: Any, node: Node) -> Tensor:
    """A tensor for `node`, the value of `source` now. In PyTorch the two would share memory."""
    tensor = wrap(node)
    if isinstance(source, Tensor):
        tensor._sources, tensor._layout = sources_of(source, Kind.DETACHED), layout_of(source)
    return tensor


def read(tensor: Tensor) -> Node:
    """The node that `tensor` stands for, here and now."""
    scope = context.scope
    node = tensor._node
    if tensor._scope is scope and node is not None:
        return node
    return read_in(scope, tensor)


def read_in(scope: Any, tensor: Tensor) -> Node:
    home, node = tensor._scope, tensor._node
    if scope is not None and scope is not home:
        return scope.read(tensor)
    if node is None:
        return _copy_out_of_cell(tensor) if tensor._view is None else _refresh(scope, tensor, tensor._view)
    if home is not scope and home is not None and node.value is None:
        return home.read_from_outside(node)
    return node


def _refresh(scope: Any, tensor: Tensor, view: View) -> Node:
    root = view.root
    if scope is None and (part := from_storage(root, lambda whole: constant(view.of(whole).value.copy()))):
        return part
    node = view.of(read_in(scope, root))
    if view.retains_grad and node.tracked:
        node.owner = weakref.ref(tensor)
    if (tensor._scope is scope or node.value is not None) and not root._foreign:  # Another library may write to that.
        tensor._node = node
        view.family.add(tensor)
    return node


def _is_in_cell(tensor: Tensor) -> bool:
    return tensor._node is None and context.scope is None and tensor._view is None


def _copy_out_of_cell(tensor: Tensor) -> Node:
    cell = tensor._cell
    assert cell is not None

    def copy() -> Node:
        if tensor._node is None:
            assert cell.storage is not None
            node = constant(cell.storage.copy())
            tensor._node = as_leaf(node, tensor) if cell.requires_grad else node
            ring(cell.alarms)
        return tensor._node

    return holding(cell.ranked.lock, copy)


def _described(tensor: Tensor) -> Any:
    """Something with the tensor's shape and type, found without copying it out of its cell."""
    if _is_in_cell(tensor):
        assert tensor._cell is not None
        return tensor._cell.storage
    return read(tensor)


def unshared(source: Any, node: Node) -> Node:
    """`node`, read from `source`, as a value to keep. Only memory that belongs to another library needs a copy."""
    return node * 1 if isinstance(source, Tensor) and root_of(source)._foreign else node


def device_of(tensor: Tensor) -> str:
    """Where the tensor's value is. One that is being traced has none, and counts as on the CPU."""
    tensor = root_of(tensor)
    node, cell = tensor._node, tensor._cell
    return devices.device_of(cell and cell.storage if node is None else node.value)


def value_of(function: str, tensor: Tensor) -> np.ndarray:
    """The tensor's array, which must not be written to. Raises where a trace has no value for it."""
    value = read(tensor).value
    if value is None and context.scope is not None:
        value = context.scope.peek(tensor)
    if value is None:
        error = TypeError(
            f"{function}: this tensor ({describe_type(tensor.shape, tensor.dtype)}) has no value while "
            f"{'a graph' if context.scope is None else context.scope.name} is being traced. Return it and read it "
            "outside; choose with gk.where or gk.cond; loop with gk.scan or gk.while_loop; print with gk.debug.print"
            + (_NUMPY_ADVICE if function == "numpy" else tensor._why_traced)
        )
        if context.scope is not None:
            context.scope.note_refusal(error)
        raise error
    return devices.moved(value, devices.CPU) if devices.in_use else value


def refuse_lost_derivative(function: str, tensor: Tensor, keeps: str, drops: str = ".detach()") -> None:
    """Raise if a running transform, such as `grad`, may follow this tensor, whose value alone `function` takes."""
    if not context.depth or context.detaching:
        return
    node, scope = read(tensor), context.scope
    if node.tracked & context.recording & ~AUTOGRAD or (scope is not None and scope.may_differentiate(node)):
        raise TypeError(f"{function}: this would lose the derivative being taken; use {keeps}, or {drops} to drop it")


def _single(function: str, tensor: Tensor) -> Any:
    value = value_of(function, tensor)
    if value.size != 1:
        raise ValueError(
            f"{function}: a tensor of shape {value.shape} has {value.size} elements, not one; "
            "reduce it first (sum, any, all), or use .numpy() or .tolist()"
        )
    return value.item()


def own_grad(tensor: Tensor) -> Tensor | None:
    gradient = tensor._grad
    if gradient is not None and gradient._is_reused:
        gradient = tensor._grad = gradient._taken_out()
        ring_cell(tensor)
    return gradient


def is_leaf(node: Node) -> bool:
    """Whether `.backward()` ends at this node and fills its owner's `.grad`."""
    return node.owner is not None and node.primitive in (CONSTANT, PLACEHOLDER, STOP_GRADIENT)


def as_leaf(node: Node, owner: Tensor) -> Node:
    primitive, inputs = (STOP_GRADIENT, (node,)) if node.value is None else (CONSTANT, ())
    leaf = Node(primitive, inputs, NO_PARAMS, node.shape, node.dtype, node.value, AUTOGRAD)
    leaf.owner = weakref.ref(owner)
    return leaf


def cut_loose(tensor: Tensor) -> None:
    """Make a view a tensor of its own."""
    if tensor._view is not None:
        node, root = read_in(tensor._scope, tensor), root_of(tensor)
        tensor._node, tensor._view = unshared(root, node), None
        ring_cell(root)


def view_on(tensor: Tensor, shape: Shape, lens: Lens, is_detached: bool) -> Tensor:
    """A view of a tensor of this shape. It gets its node when it is first read."""
    if (own := tensor._view) is not None:
        tensor, lens, is_detached = own.root, own.lens + lens, is_detached or own.is_detached
    elif tensor._family is None:
        tensor._family = Family(shape)
    view = _new(Tensor)
    view._view, view._scope = View(tensor, lens, is_detached), context.scope
    return view


def release_views(tensor: Tensor) -> None:
    """Leave the tensor's views with its present value."""
    if (family := tensor._family) is not None:
        node = read(tensor)
        family.heir = wrap(unshared(tensor, stop_gradient(node) if is_leaf(node) else node))
        tensor._family = None
        family.heir._family = family.hand_over()


def rebind(tensor: Tensor, node: Node) -> None:
    """Point `tensor` alone at `node`. A trace only records this for a tensor that is older than it."""
    scope, cell = context.scope, tensor._cell
    if scope is not None and scope is not tensor._scope:
        scope.write(tensor, node)
        if tensor._family is not None:
            tensor._family.outdate()
        return
    if tensor._view is not None:
        cut_loose(tensor)
    if tensor._family is not None and node.type != (tensor._family.shape, tensor.dtype):
        release_views(tensor)
    if tensor._foreign:
        assert tensor._node is not None
        if not getattr(tensor._node.value.flags, "writeable", True):  # CuPy has no read-only arrays.
            raise ValueError("this tensor shares a read-only array (copy=False); take .clone() to have one to write to")
        tensor._node.value[...] = node.value
        node = Node(node.primitive, node.inputs, node.params, node.shape, node.dtype, tensor._node.value, node.tracked)
        node.owner = weakref.ref(tensor) if node.tracked and node.primitive is CONSTANT else None
    tensor._scope = scope
    if cell is None:
        tensor._node = node
    else:
        holding(cell.ranked.lock, _outdate_cell, tensor, cell, node)
    if tensor._family is not None:
        tensor._family.outdate()


def _outdate_cell(tensor: Tensor, cell: Cell, node: Node) -> None:
    storage, array = cell.storage, node.value
    is_number = type(array) is type(storage) is _ndarray and not (node.shape or node.tracked or cell.requires_grad)
    if is_number and cell.current and storage is not None and not storage.shape and storage.dtype == node.dtype:
        # A learning rate changes on every step, and compiled code need not hear of it.
        storage[()] = array
        tensor._node = tensor._node and node
        for alarm in tuple(cell.alarms):
            if alarm.keeps_nodes or tensor._family:
                ring([alarm])
    else:
        tensor._node, cell.current = node, False
        ring(cell.alarms)


def assign_alone(tensor: Tensor, node: Node, device: str | None = None) -> None:
    """Give `tensor` a new value, whatever it was taken from. A parameter stays one, and on the GPU unless told."""
    if devices.in_use and (device or device_of(tensor) == devices.CUDA):
        node = transfer(node, device or devices.CUDA)
    leaf = tensor.requires_grad if _is_in_cell(tensor) else is_leaf(read(tensor))
    rebind(tensor, as_leaf(node, tensor) if leaf else node)


def _restore(kind: type[Tensor], array: np.ndarray, requires_grad: bool) -> Tensor:
    return wrap(constant(array), kind).requires_grad_(requires_grad)
