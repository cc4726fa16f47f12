"""The scope of a compiled function: it notes the attributes and gradients that a trace reads and assigns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gradkiln.core.dim import exposed
from gradkiln.core.node import Node, placeholder
from gradkiln.staging.arguments import own_attributes
from gradkiln.staging.branches import Branches
from gradkiln.staging.python.authors import Author, author_of_class
from gradkiln.staging.python.places import ClassAttribute, Item, Place, class_attribute
from gradkiln.staging.python.watcher import Watcher
from gradkiln.tensors.operands import Parameter, Scalar
from gradkiln.tensors.scope import ABSENT, Scope, StreamPosition, attributes
from gradkiln.tensors.sharing import View, root_of
from gradkiln.tensors.stateful import Stateful, is_member
from gradkiln.tensors.tensor import Tensor, own_grad, read, read_in


@dataclass
class State:
    """A tensor that the function reads or updates without being passed it.

    It is `tensor` itself; or, with `owner`, whichever tensor is now that object's attribute `name` (or its entry
    `index`); or, with `gradient_of`, the reusable tensor that stands for that tensor's `.grad`.
    """

    tensor: Tensor
    input: Node
    owner: Any = None
    name: str = ""
    index: int | None = None
    gradient_of: Tensor | None = None
    final: Node | None = None  # Its value afterwards, if it is updated in place,
    result: int | None = None  # or the result that it becomes, if that has a derivative.

    @property
    def is_written(self) -> bool:
        return self.final is not None or self.result is not None

    def fetch(self) -> Any:
        return self.tensor if self.owner is None else self.found_on(self.owner)

    def found_on(self, owner: Any) -> Any:
        value = attributes(owner).get(self.name)
        if self.index is None:
            return value
        return value[self.index] if type(value) is tuple and self.index < len(value) else None


def members(owner: Any) -> list[tuple[str, Any]]:
    """What a walk over a module's parameters and children would find."""
    return [(name, value) for name, value in attributes(owner).items() if is_member(value)]


class _Attributes(dict[str, Any]):
    """What `vars` gives in a trace, as `functools.cached_property` uses it."""

    owner: Any

    def __setitem__(self, name: str, value: Any) -> None:
        Stateful.__setattr__(self.owner, name, value)
        super().__setitem__(name, value)

    def update(self, *others: Any, **entries: Any) -> None:
        for name, value in dict(*others, **entries).items():
            self[name] = value


class JitScope(Scope):
    """`lift` may give a stand-in for a float. The `pinned` tensors are state by their identity."""

    def __init__(
        self, watcher: Watcher, branches: Branches, lift: Callable[[Place], Any], pinned: frozenset[Tensor]
    ) -> None:
        super().__init__("jit")
        self.watcher, self.branches, self.lift, self.pinned = watcher, branches, lift, pinned
        self.created: dict[int, Any] = {}
        self.as_read: dict[tuple[int, str], Any] = {}
        self.found: dict[tuple[int, str], Any] = {}  # Attributes as the function sees them.
        self.assigned: dict[tuple[int, str], Any] = {}  # From an assigned attribute to its owner.
        self.attribute_guards: list[tuple[Any, str, Any]] = []
        self.tuple_lengths: list[tuple[Any, str, int]] = []
        self.stand_ins: list[tuple[State, Tensor]] = []
        self.gradients: dict[Tensor, Tensor | None] = {}
        self.gradient_inputs: dict[Tensor, Node | None] = {}
        self.gradients_found: dict[Tensor, Tensor | None] = {}
        self.refusals: list[Exception] = []
        self.rebound: set[Tensor] = set()
        self._copied: set[int] = set()  # Values that were only handed on to a copy of their owner.
        self._looked_into: set[tuple[int, str]] = set()

    def close(self) -> None:
        """Let go of everything. Tensors of the trace hold their scope, so these would be circles."""
        for name, value in list(vars(self).items()):
            if isinstance(value, dict | list | set):
                setattr(self, name, type(value)())
        del self.watcher, self.branches, self.lift, self.pinned

    def peek(self, tensor: Tensor) -> None:
        return None

    def decide(self, tensor: Tensor) -> bool | None:
        node = read(tensor)
        if node.value is not None:
            return None
        if any(size != 1 for size in exposed(node.shape)):
            raise ValueError(
                f"bool (as in `if tensor:`): a tensor of shape {node.shape} does not have exactly one element; reduce "
                "it first (sum, any, all)"
            )
        return self.watcher.unwatched(self.branches.decide, node)

    def adopt_guest(self, value: Any) -> Tensor | None:
        guest = self.watcher.guest
        return guest.tensor_for(value) if guest is not None and guest.owns(value) else None

    def input_value(self, node: Node) -> Any:
        """What a placeholder for state holds in this call."""
        for state, _ in self.stand_ins:
            if state.input is node:
                return read_in(None, state.tensor).value
        for tensor, own in self.gradient_inputs.items():
            if own is node:
                return read_in(None, own_grad(tensor)).value  # type: ignore[arg-type]
        return next(self.outer[tensor].value for tensor, own in self.captured.items() if own is node)

    def follows_root(self, view: View, outer: Node) -> bool:
        """A derivative must reach the root."""
        return bool(outer.tracked) or view.root in self.written or view.root in self.pinned

    def note_refusal(self, error: Exception) -> None:
        self.refusals.append(error)

    def note_rebound(self, tensor: Tensor) -> None:
        self.rebound.add(tensor)

    def note_created(self, owner: Any) -> None:
        self.created[id(owner)] = owner

    def note_first_weights(self, counter: Tensor) -> None:
        if counter in self.written:
            raise RuntimeError("jit: the function makes a layer after it has drawn random numbers; make it outside")
        self.watcher.note("makes a layer, which draws new weights", "make it outside")

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if tensor not in self.gradients:
            type_, gradient = self.read(tensor).type, own_grad(tensor)
            if gradient is not None and (gradient in self.pinned or read_in(None, gradient).tracked):
                self.gradients_found[tensor] = gradient
                return gradient
            self.gradient_inputs[tensor] = node = None if gradient is None else placeholder(*type_)
            self.gradients[tensor] = self.gradients_found[tensor] = None if node is None else self.adopt(node)
        return self.gradients[tensor]

    def write_grad(self, tensor: Tensor, gradient: Tensor | None) -> None:
        self.read(tensor)
        self.gradients[tensor] = gradient

    def _is_replaceable(self, value: Any) -> bool:
        """Whether any other tensor of its type could take this one's place in the attribute."""
        if not isinstance(value, Tensor) or isinstance(value, Parameter | Scalar | StreamPosition):
            return False
        is_pinned = value in self.pinned or root_of(value) in self.pinned or own_attributes(value)
        return not is_pinned and value._scope is None and not read_in(None, value).tracked

    def _stand_in(self, tensor: Tensor, owner: Any, name: str, index: int | None) -> Tensor:
        node = placeholder(*read_in(None, tensor).type)
        self.stand_ins.append((State(tensor, node, owner, name, index), self.adopt(node)))
        return self.stand_ins[-1][1]

    def read_attribute(self, owner: Any, name: str, *, is_copied: bool = False) -> Any:
        key = id(owner), name
        if id(owner) in self.created:
            value = attributes(owner).get(name, ABSENT)
            if id(value) in self._copied and not is_copied:
                self.watcher.silently(self.watcher.reach.visit, value, name)
            return attributes(owner) if name == "__dict__" else value
        if key not in self._looked_into:
            self.watcher.silently(self._first_read, owner, name, is_copied)
        if name != "__dict__":
            return self.found[key]
        own = _Attributes(attributes(owner) | {own[1]: self.found[own] for own in self.assigned if own[0] == id(owner)})
        if self.watcher.reach.names.is_dynamic and author_of_class(type(owner)) is Author.USER:
            dict.update(own, {entry: self.read_attribute(owner, entry) for entry in own})
        for entry in [entry for entry, value in own.items() if value is ABSENT]:
            del own[entry]
        own.owner = owner
        return own

    def _first_read(self, owner: Any, name: str, is_copied: bool) -> None:
        key, reach = (id(owner), name), self.watcher.reach
        value = members(owner) if name == "__dict__" else attributes(owner).get(name, ABSENT)
        if key not in self.found:
            self.found[key] = self.as_read[key] = self._as_input(owner, name, value)
        if is_copied:
            self._copied.add(id(value))
            return
        self._looked_into.add(key)
        if key not in self.as_read:
            return
        reach.visit(owner, type(owner).__name__)
        if name == "__dict__":
            reach.visit(tuple(member for _, member in value), name)
        elif value is ABSENT:
            inherited = class_attribute(type(owner), name)
            if inherited is not ABSENT and (not name.startswith("_") or _is_users(type(owner), name)):
                reach.add(ClassAttribute(type(owner), name, name))
        else:
            # The walk has followed what users' code names, and no further than that code goes.
            is_named = name in reach.names.values
            if not is_named or author_of_class(type(owner)) is not Author.USER:
                reach.visit(value, name)
            if is_named and self.found[key] is value and not isinstance(value, Tensor | Stateful):
                reach.guard(Item(attributes(owner), name, name))  # It may be changed through `vars`.

    def _as_input(self, owner: Any, name: str, value: Any) -> Any:
        if self._is_replaceable(value):
            return self._stand_in(value, owner, name, None)
        if type(value) is tuple and value and all(map(self._is_replaceable, value)):
            self.tuple_lengths.append((owner, name, len(value)))
            return tuple(self._stand_in(entry, owner, name, index) for index, entry in enumerate(value))
        if name != "__dict__" and (lifted := self.lift(Item(attributes(owner), name, name))) is not None:
            return lifted
        self.attribute_guards.append((owner, name, value))
        return value

    def write_attribute(self, owner: Any, name: str, value: Any) -> bool:
        if id(owner) in self.created:
            return False
        if isinstance(value, Parameter) and value._scope is self:
            raise RuntimeError(
                f"jit: the function makes the parameter {type(owner).__name__}.{name}, which no optimiser would know; "
                "make it in __init__, or call the module once before compiling"
            )
        self.found[id(owner), name] = value
        self.assigned[id(owner), name] = owner
        return True


def _is_users(kind: type, name: str) -> bool:
    return author_of_class(next(base for base in kind.__mro__ if name in vars(base))) is Author.USER
