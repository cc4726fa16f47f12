"""Sorting a call's arguments into run-time inputs and compile-time constants."""

from __future__ import annotations

import collections
import dataclasses
import enum
import types
from collections.abc import Callable, Container, Iterable
from typing import Any

import numpy as np

from gradkiln.core.dtypes import SUPPORTED, is_numeric
from gradkiln.core.node import Node, constant
from gradkiln.functions.interchange import tensor
from gradkiln.staging.guests import bridge
from gradkiln.staging.python.places import is_built_in
from gradkiln.tensors import tree
from gradkiln.tensors.operands import Parameter, Scalar, array_from
from gradkiln.tensors.rows import RowGradient
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import Tensor, own_grad, read

_registered: set[type] = set()


def fields_of(instance: Any) -> dict[str, Any]:
    """All that a dataclass holds, also what it does not declare."""
    if type(instance) is types.SimpleNamespace:
        return dict(vars(instance))
    names = [field.name for field in dataclasses.fields(instance) if hasattr(instance, field.name)]
    return {name: getattr(instance, name) for name in names} | getattr(instance, "__dict__", {})


def _register(kind: type) -> None:
    def split(instance: Any) -> tuple[Any, ...]:
        fields = fields_of(instance)
        return tuple(fields.values()), tuple(fields), tuple(fields)

    def join(names: tuple[str, ...], values: Iterable[Any]) -> Any:
        instance: Any = (
            kind() if kind is types.SimpleNamespace else object.__new__(kind)
        )  # `__post_init__` has had its turn.
        for name, value in zip(names, values):
            object.__setattr__(instance, name, value)
        return instance

    _registered.add(kind)
    if not tree.is_registered(kind):
        tree.register(kind, split, join, namespaces=[tree.FOR_CALLS])


def _register_batch(kind: type) -> None:
    """Of its attributes the function gets the plain ones. Any other, such as a tokeniser's offsets, is not there."""

    def split(batch: Any) -> tuple[Any, ...]:
        plain = tuple(entry for entry in vars(batch).items() if entry[1] is None or type(entry[1]) in (bool, int, str))
        return (batch.data,), plain, ("data",)

    def join(plain: Any, parts: Iterable[Any]) -> Any:
        batch: Any = object.__new__(kind)
        vars(batch).update(plain, data=next(iter(parts)))
        return batch

    _registered.add(kind)
    if not tree.is_registered(kind):
        tree.register(kind, split, join, namespaces=[tree.FOR_CALLS])


def is_record(value: Any) -> bool:
    """A dataclass or a `SimpleNamespace`."""
    if not hasattr(type(value), "__dataclass_fields__"):
        return type(value) is types.SimpleNamespace
    return not isinstance(value, Stateful) and not any(map(is_built_in, type(value).__mro__[:-1]))


def _is_collection(value: Any) -> bool:
    return isinstance(value, list | dict | set | collections.deque)


def _leads_back(record: Any, path: tuple[int, ...]) -> bool:
    inner = filter(is_record, fields_of(record).values())
    return any(id(own) in path or _leads_back(own, (*path, id(own))) for own in inner)


def _holds_arrays(value: Any) -> bool:
    """Of a collection, only the first entry is looked at."""
    if is_record(value):
        return any(map(_holds_arrays, fields_of(value).values()))
    if _is_collection(value) or isinstance(value, tuple):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return isinstance(value, Tensor | np.ndarray) or hasattr(type(value), "__torch_dispatch__")


def is_opaque(value: Any) -> bool:
    """Modules, and dataclasses that hold one, are state that a compiled function finds by itself."""
    if not is_record(value):
        if isinstance(value, collections.UserDict) and _holds_arrays(value.data):
            if type(value) not in _registered:
                _register_batch(type(value))
            return False
        return isinstance(value, Stateful | collections.UserDict)
    fields = fields_of(value).values()
    if any(isinstance(field, Stateful) for field in fields) or _leads_back(value, (id(value),)):
        return True
    if type(value) is types.SimpleNamespace and any(map(_is_collection, fields)) and not _holds_arrays(value):
        return True  # Settings. Only what is read of them then counts, and not a log or a vocabulary beside it.
    if type(value) not in _registered:
        _register(type(value))
    return False


def is_opaque_in_a_file(value: Any) -> bool:
    """There a dataclass without arrays is a set of constants."""
    if is_opaque(value) or not is_record(value):
        return is_opaque(value)
    return not any(map(_holds_arrays, flatten(value)[0]))


def flatten(value: Any, is_leaf: Callable[[Any], bool] = is_opaque) -> tuple[list[Any], Any]:
    """The leaves and the structure of arguments or results."""
    return tree.flatten(value, is_leaf, tree.FOR_CALLS)


def is_mutable(value: Any) -> bool:
    return isinstance(value, list | dict | collections.deque) or is_record(value)


def entries(holder: Any) -> dict[Any, Any]:
    """A copy of what a mutable container holds, by position or key."""
    if is_record(holder):
        return fields_of(holder)
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


def refill(holder: Any, contents: dict[Any, Any]) -> None:
    if is_record(holder):
        for name in fields_of(holder).keys() - contents.keys():
            object.__delattr__(holder, name)
        for name, value in contents.items():
            object.__setattr__(holder, name, value)
    else:
        holder.clear()
        holder.update(contents) if isinstance(holder, dict) else holder.extend(contents.values())


def flatten_call(call: tuple[Any, Any], is_leaf: Callable[[Any], bool]) -> tuple[list[Any], Any, list[Any]]:
    """The leaves, the structure, and the mutable containers among the arguments."""
    containers = []

    def visit(value: Any) -> bool:
        if is_leaf(value):
            return True
        if is_mutable(value) and value is not call[1]:
            containers.append(value)
        return False

    return (*flatten(call, visit), containers)


class Kind(enum.Enum):
    CONSTANT = enum.auto()  # State too: modules, parameters and pinned tensors.
    TENSOR = enum.auto()
    NUMBER = enum.auto()  # A float or a NumPy scalar.
    ARRAY = enum.auto()
    GUEST = enum.auto()  # PyTorch's tensor, which stays one.
    CONVERTED = enum.auto()  # Another array library's tensor, which arrives as a tensor.


def is_run_time_number(value: Any) -> bool:
    return type(value) is float or (issubclass(type(value), np.generic) and value.dtype in SUPPORTED)


def own_attributes(tensor: Tensor) -> dict[str, Any]:
    """Those that a user has put on it."""
    return {name: value for name, value in vars(tensor).items() if not hasattr(RowGradient, name)}


def _kind_of(leaf: Any) -> Kind:
    if isinstance(leaf, Tensor):
        return Kind.CONSTANT if isinstance(leaf, Parameter) or own_attributes(leaf) else Kind.TENSOR
    if is_run_time_number(leaf):
        return Kind.NUMBER
    if type(leaf) in (np.ndarray, np.memmap) and leaf.dtype in SUPPORTED:
        return Kind.ARRAY
    if isinstance(leaf, np.ndarray | np.generic):
        # Another byte order changes no meaning. A mask, a matrix or another type does.
        is_swapped = type(leaf) in (np.ndarray, np.memmap) and not leaf.dtype.isnative and is_numeric(leaf.dtype)
        return Kind.CONVERTED if is_swapped else Kind.CONSTANT
    if hasattr(type(leaf), "__torch_dispatch__") and (torch := bridge()) is not None and torch.is_on_the_cpu(leaf):
        return Kind.GUEST if torch.can_be_an_input(leaf) else Kind.CONSTANT
    return Kind.CONVERTED if hasattr(type(leaf), "__array__") and hasattr(type(leaf), "__dlpack__") else Kind.CONSTANT


class Arguments:
    """One call's arguments. `nodes` are the run-time inputs in order; a tensor's gradient follows it as one more.

    The function gets the objects themselves whose `id` is `pinned`, and those at the positions that are `real`.
    """

    def __init__(
        self,
        positional: tuple[Any, ...],
        keywords: dict[str, Any],
        is_opaque: Callable[[Any], bool] = is_opaque_in_a_file,
        pinned: Container[int] = (),
        real: Container[int] = (),
    ) -> None:
        self.positional, self.keywords, self._is_opaque = tuple(positional), keywords, is_opaque
        self.is_leaf = lambda value: id(value) in pinned or is_opaque(value)
        self.leaves, self.structure, self.containers = flatten_call((self.positional, keywords), self.is_leaf)
        self.kinds = [Kind.CONSTANT if id(leaf) in pinned else _kind_of(leaf) for leaf in self.leaves]
        for position, kind in enumerate(self.kinds):
            if kind in (Kind.ARRAY, Kind.NUMBER) and position in real:
                self.kinds[position] = Kind.CONSTANT
        self.nodes: list[Node] = []
        self.inputs: dict[int, int] = {}  # From a leaf's position to its node's.
        self.gradients: dict[int, int] = {}
        for position, (leaf, kind) in enumerate(zip(self.leaves, self.kinds)):
            if kind is not Kind.CONSTANT:
                self.inputs[position] = len(self.nodes)
                self.nodes.append(_node_for(leaf, kind))
            if kind is Kind.TENSOR and (gradient := own_grad(leaf)) is not None:
                self.gradients[position] = len(self.nodes)
                self.nodes.append(read(gradient))

    def anew(self, pinned: Container[int], real: Container[int]) -> Arguments:
        return Arguments(self.positional, self.keywords, self._is_opaque, pinned, real)

    def blank(self, hold: Callable[[Any], Callable[[], Any]]) -> Callable[[], tuple[Any, dict[str, Any]]]:
        """A maker of arguments like these, with zeros for arrays and tensors. It keeps none of those alive."""
        makers = []
        for position, (leaf, kind) in enumerate(zip(self.leaves, self.kinds)):
            if kind in (Kind.CONSTANT, Kind.NUMBER):
                makers.append(hold(leaf))
            else:
                makers.append(_zeros(kind, *self.nodes[self.inputs[position]].type))
        structure = self.structure
        return lambda: structure.unflatten(make() for make in makers)


def _zeros(kind: Kind, shape: Any, dtype: Any) -> Callable[[], Any]:
    convert = bridge().from_array if kind is Kind.GUEST else tensor if kind is not Kind.ARRAY else np.asarray
    return lambda: convert(np.zeros(shape, dtype))


def _node_for(leaf: Any, kind: Kind) -> Node:
    if kind is Kind.GUEST:
        return constant(bridge().array_of(leaf))
    if kind is not Kind.TENSOR:
        # An array is not copied: it is read during the call and then dropped.
        return constant(array_from("jit", leaf) if kind is Kind.CONVERTED else np.asarray(leaf))
    if (node := read(leaf)).value is None:
        raise TypeError("jit: got a tensor of a symbolic graph; call the function inside the graph's `with` block")
    return node


def is_number(leaf: Any) -> bool:
    """Whether a value takes the type of the tensor that it meets."""
    return isinstance(leaf, float | Scalar)
