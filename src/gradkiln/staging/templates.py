"""How to build again, from the results of a compiled call, the Python values that its trace ended with."""

from __future__ import annotations

import collections
import copy
import enum
import functools
import types
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core import devices
from gradkiln.core.context import AUTOGRAD
from gradkiln.core.dim import Dim, bind, plain
from gradkiln.core.node import Node, constant
from gradkiln.functions.interchange import tensor as tensor_from
from gradkiln.staging.arguments import flatten, is_opaque, own_attributes
from gradkiln.staging.guests import Guest
from gradkiln.staging.python.namespace import is_plain
from gradkiln.staging.stand_ins.base import is_live, is_stand_in
from gradkiln.tensors.lenses import Gather, Lens
from gradkiln.tensors.scope import ABSENT, Scope
from gradkiln.tensors.sharing import Kind, living_source, sources_of
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import Tensor, is_leaf, read, view_on


class Call(NamedTuple):
    """The objects of one call."""

    results: list[Any]
    leaves: Any = ()
    containers: Any = ()
    state: Any = ()
    sizes: Any = None


Maker = Callable[[Call], Any]


@dataclass
class Template:
    """A nested value. Each leaf is a constant, or comes from the call."""

    structure: Any
    leaves: list[Any]
    results: dict[int, int] = field(default_factory=dict)  # From a leaf's position to the result's,
    makers: dict[int, Maker] = field(default_factory=dict)  # or to what makes it.

    @property
    def is_constant(self) -> bool:
        return self.structure.is_leaf() and not self.results and not self.makers

    def fill(self, call: Call) -> Any:
        leaves = self.leaves.copy()
        for position, index in self.results.items():
            leaves[position] = call.results[index]
        for position, make in self.makers.items():
            leaves[position] = make(call)
        return self.structure.unflatten(leaves)


class Outputs:
    """The results of a trace, gathered from the values that it ends with.

    `given` maps the `id` of what the function got in the place of the caller's objects to those. `old` has the `id`
    of what existed before the trace. For a file every tensor is a plain result.
    """

    def __init__(
        self, scope: Scope, given: dict[int, Maker], old: Container[int], guest: Guest | None, *, is_for_a_file: bool
    ) -> None:
        self._guest = guest
        self.nodes: list[Node] = []
        self.arrays: set[int] = set()  # The results whose memory is handed out as a NumPy array.
        self.leaves: list[Node] = []  # Those that the function made to require a gradient.
        self.novelties: list[Any] = []  # New objects that no template can make again.
        self.templates: list[Template] = []
        self.needs_arguments = False
        self._new_arrays: set[int] = set()  # Each by the `id` of what owns its memory.
        self._shared_arrays: set[int] = set()
        self._scope, self._given, self._old, self._is_for_a_file = scope, given, old, is_for_a_file
        self._indices: dict[Tensor, int] = {}
        self._uses: collections.Counter[Tensor] = collections.Counter()
        self._created: Container[int] = getattr(scope, "created", ())

    def add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def index(self, tensor: Tensor) -> int:
        if tensor not in self._indices or self._is_for_a_file:
            self._indices[tensor] = self.add(read(tensor))
        return self._indices[tensor]

    def _is_leaf(self, value: Any) -> bool:
        if isinstance(value, Stateful):
            return id(value) not in self._created
        is_old = id(value) in self._given or (id(value) in self._old and not isinstance(value, tuple))
        return is_opaque(value) or (is_old and not self._is_for_a_file and value is not None)

    def expect(self, values: Iterable[Any]) -> None:
        """Count the tensors that share a root, which they must do afterwards too."""
        leaves = [leaf for value in values for leaf in flatten(value, self._is_leaf)[0]]
        tensors = {leaf._tensor if is_stand_in(leaf) else leaf for leaf in leaves if _is_traced(leaf)}
        self._uses.update(tensor if tensor._view is None else tensor._view.root for tensor in tensors)

    def template(self, value: Any, *, is_returned: bool = False) -> Template:
        leaves, structure = flatten(value, self._is_leaf)
        self.templates.append(template := Template(structure, leaves))
        for position, leaf in enumerate(leaves):
            found: Any = self._plain_result(leaf, is_returned) if self._is_for_a_file else self._source(leaf)
            if found is not None:
                leaves[position] = None
                found_by: Any = template.results if type(found) is int else template.makers
                found_by[position] = found
        return template

    def _plain_result(self, leaf: Any, is_returned: bool) -> int | None:
        if is_stand_in(leaf):
            return self.add(leaf.node())
        return self.index(leaf) if isinstance(leaf, Tensor) and (is_returned or leaf._scope is self._scope) else None

    def _source(self, leaf: Any) -> Any:
        """The result that a leaf is, or what makes it, or None for a constant."""
        if id(leaf) in self._given:
            self.needs_arguments = True
            return self._given[id(leaf)]
        if is_stand_in(leaf):
            return self._numpy(leaf)
        if isinstance(leaf, Dim):
            return functools.partial(_size, plain(leaf))
        if isinstance(leaf, Tensor):
            return self._tensor(leaf) if leaf._scope is not None else None
        if id(leaf) in self._old or is_immutable(leaf) or (self._guest is not None and self._guest.claims(leaf)):
            return None
        if type(leaf) is np.ndarray and not leaf.dtype.hasobject and not self._is_shared(leaf.base):
            if (memory := id(leaf if leaf.base is None else leaf.base)) not in self._new_arrays:
                self._new_arrays.add(memory)
                return functools.partial(_new_array, self._shared_arrays, memory, leaf)
            self._shared_arrays.add(memory)
        self.novelties.append(leaf)
        return None

    def _is_shared(self, array: Any) -> bool:
        return array is not None and (id(array) in self._old or id(array) in self._given)

    def _maker(self, tensor: Tensor) -> Maker:
        found = self._source(tensor)
        if found is None:
            return functools.partial(_constant, tensor)
        return functools.partial(_result, found) if type(found) is int else found

    def _is_from_outside(self, tensor: Tensor) -> bool:
        return tensor._scope is None or id(tensor) in self._given

    def _lens(self, lens: Lens) -> list[Any]:
        """The steps, with the results that hold a gather's indices in its place."""
        return [[*map(self.add, step.indices)] if type(step) is Gather else step for step in lens]

    def _tensor(self, tensor: Tensor) -> int | Maker:
        view, found = tensor._view, living_source(tensor)
        if view is not None and (self._is_from_outside(view.root) or self._uses[view.root] > 1):
            shape = view.family.shape
            return functools.partial(_view, self._maker(view.root), shape, self._lens(view.lens), view.is_detached)
        index, node = self.index(tensor), read(tensor)
        marks: dict[str, Any] = {}
        if is_own_leaf(tensor):
            self.leaves.append(node)
        elif node.owner is not None and not is_leaf(node):
            marks["retains"] = True
        if tensor._grad is not None:
            marks["gradient"] = self.index(tensor._grad)
        if found is not None and (self._is_from_outside(found[0]) or found[0] in self._uses):
            marks["source"] = self._maker(found[0]), found[1].kind, self._lens(found[1].lens)
        fields = {name: value for name, value in vars(tensor).items() if name in ("_pair", "_layout") and value}
        fields |= own_attributes(tensor)
        self.novelties += [value for value in own_attributes(tensor).values() if not is_immutable(value)]
        if not (marks or fields or is_own_leaf(tensor)) and type(tensor) is Tensor:
            return index
        return functools.partial(_marked, index, type(tensor), is_own_leaf(tensor), fields, **marks)

    def _numpy(self, own: Any) -> Maker | None:
        tensor, is_array = own._tensor, isinstance(own, np.ndarray)
        view = tensor._view if is_array else None
        if view is not None and id(view.root) in self._given:
            self.needs_arguments = True
            return functools.partial(_array_view, self._given[id(view.root)], self._lens(view.lens))
        if not is_live(own):
            return functools.partial(_copy_of, copy.copy(own._value))
        if read(tensor).tracked & AUTOGRAD:  # NumPy could not hold its derivative.
            return self._maker(tensor)
        if view is not None and self._uses[view.root] > 1:
            self.arrays.add(index := self.index(view.root))
            return functools.partial(_array_view, functools.partial(_array, index), self._lens(view.lens))
        if is_array:
            self.arrays.add(self.index(tensor))
            return functools.partial(_array, self.index(tensor))
        return functools.partial(_number, self.index(tensor), own.__class__)


def _is_traced(leaf: Any) -> bool:
    return is_stand_in(leaf) or isinstance(leaf, Tensor)


def is_immutable(leaf: Any) -> bool:
    if type(leaf) is types.FunctionType:
        return leaf.__closure__ is None
    if type(leaf) is slice:
        return all(type(part) in (int, type(None)) for part in (leaf.start, leaf.stop, leaf.step))
    if type(leaf) is types.MethodType:
        return isinstance(leaf.__self__, Stateful)
    kinds = (bool, type, enum.Enum, types.ModuleType, types.BuiltinFunctionType, types.EllipsisType, np.ufunc, Stateful)
    return is_plain(leaf) or leaf is ABSENT or isinstance(leaf, (int, str, *kinds))


def _constant(value: Any, call: Call) -> Any:
    return value


def _size(size: Any, call: Call) -> Any:
    return bind(size, call.sizes)


def _copy_of(value: Any, call: Call) -> Any:
    return copy.copy(value)


def _new_array(shared: set[int], memory: int, array: np.ndarray, call: Call) -> np.ndarray:
    """One that shares memory with another result is given itself, by a trace that serves only this call."""
    return array if memory in shared else array.copy(order="K")


def is_own_leaf(tensor: Tensor) -> bool:
    node = read(tensor)
    return is_leaf(node) and node.owner is not None and node.owner() is tensor


def _result(index: int, call: Call) -> Tensor:
    return call.results[index]


def _array(index: int, call: Call) -> np.ndarray:
    return devices.moved(call.results[index]._node.value, devices.CPU)


def _number(index: int, kind: type, call: Call) -> Any:
    return kind(_array(index, call)[()])


def _with_sizes(step: Any, call: Call) -> Any:
    return type(step)(*[_size(getattr(step, name), call) for name in step.__slots__]) if call.sizes else step


def _steps(lens: list[Any], call: Call) -> Lens:
    return tuple(
        Gather(tuple(read(call.results[own]) for own in step)) if type(step) is list else _with_sizes(step, call)
        for step in lens
    )


def _array_view(whole: Maker, lens: list[Any], call: Call) -> np.ndarray:
    array = whole(call)
    for step in _steps(lens, call):
        if type(step) is Gather:
            array = array[(*[int(index.value) for index in step.indices], ...)]
        else:
            array = step.get(constant(array)).value
    return array


def _view(whole: Maker, shape: Any, lens: list[Any], is_detached: bool, call: Call) -> Tensor:
    root, steps = whole(call), _steps(lens, call)
    # Of another library's array the function had a copy.
    return view_on(root if isinstance(root, Tensor) else tensor_from(root), _size(shape, call), steps, is_detached)


def _marked(
    index: int,
    kind: type[Tensor],
    is_a_leaf: bool,
    fields: dict[str, Any],
    call: Call,
    retains: bool = False,
    gradient: int | None = None,
    source: tuple[Maker, Kind, list[Any]] | None = None,
) -> Tensor:
    tensor = call.results[index]
    tensor.__class__ = kind
    vars(tensor).update({name: _size(value, call) for name, value in fields.items()})
    if is_a_leaf:
        tensor.requires_grad_()
    elif retains and tensor.requires_grad:
        tensor.retain_grad()
    if gradient is not None:
        tensor._grad = call.results[gradient]
    if source is not None and isinstance(root := source[0](call), Tensor):
        tensor._sources = sources_of(root, source[1], _steps(source[2], call))
    return tensor
