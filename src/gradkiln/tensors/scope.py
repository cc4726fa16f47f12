"""Tracing: while a scope is open, older tensors read as placeholders and writes to them are only recorded."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from gradkiln.core.context import context, describe_source, setting
from gradkiln.core.dtypes import is_differentiable
from gradkiln.core.node import IDENTITY, PLACEHOLDER, STOP_GRADIENT, Node, describe_type, placeholder
from gradkiln.core.traversal import ordered
from gradkiln.tensors.sharing import View
from gradkiln.tensors.tensor import Tensor, is_leaf, own_grad, read_in, wrap

_PEEKED = "a tensor from outside is both read as a Python value and changed; carry it"


class Scope:
    """The body of a loop, a branch or `vmap`. `jit` and symbolic graphs extend it."""

    keeps_formulas = False  # Its graph goes to the compiler alone, so an update may be one node.

    def __init__(self, name: str) -> None:
        self.name = name
        self.parent: Scope | None = context.scope
        self.outer: dict[Tensor, Node] = {}  # What each older tensor was outside,
        self.captured: dict[Tensor, Node] = {}  # the placeholder for that,
        self.written: dict[Tensor, Node] = {}  # and its last value here.
        self.effects: list[Node] = []
        self.is_open = False
        self.hides_tapes = type(self) is Scope  # A body's inputs join their tapes only once the loop is made.
        self._is_under_transform = context.depth > 0
        self.lane: tuple[Tensor, Any] | None = None  # Under `vmap`: which example this is, and of how many.
        self._peeked: set[Tensor] = set()
        self._roots: dict[Tensor, Node] = {}  # The placeholder that each root of a captured view has, or would have,
        self._views: dict[Tensor, list[tuple[Tensor, Node]]] = {}  # and those views as computed from it.

    def __enter__(self) -> Self:
        self._setting = setting(scope=self, effects=self.effects)
        self._setting.__enter__()
        self.is_open = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.is_open = False
        self._setting.__exit__()
        del self._setting  # It holds this scope, and a circle would keep the tensors alive.

    def adopt(self, node: Node, kind: type[Tensor] = Tensor) -> Tensor:
        """A tensor of this scope, whichever scope is innermost."""
        tensor = wrap(node, kind)
        tensor._scope = self
        return tensor

    def follows_root(self, view: View, outer: Node) -> bool:
        """Whether an older view is computed from its root here. Otherwise it is an input, which is cheaper."""
        return view.root in self.written

    def read(self, tensor: Tensor) -> Node:
        node = self.written.get(tensor) or self.captured.get(tensor)
        if node is not None:
            return node
        outer, view = read_in(self.parent, tensor), tensor._view
        if view is not None:
            if self.follows_root(view, outer):
                self.tie(view.root)
                return view.of(self.read(view.root))
            whole = self.captured.get(view.root) or self._roots.get(view.root)
            self._roots[view.root] = whole = whole or placeholder(view.family.shape, outer.dtype, outer.tracked)
            self._views.setdefault(view.root, []).append((tensor, view.of(whole)))
        node = self._roots.get(tensor) or placeholder(*outer.type)
        node.tracked, node.owner = outer.tracked, outer.owner if is_leaf(outer) else None
        self.outer[tensor], self.captured[tensor] = outer, node
        return node

    def tie(self, root: Tensor) -> None:
        """`root` changes, so those of its views that became inputs must be computed from it after all."""
        for view, computed in self._views.pop(root, ()):
            if view in self._peeked:
                raise TypeError(f"{self.name}: {_PEEKED}")
            self.read(root)
            del self.outer[view]
            node = self.captured.pop(view)
            node.primitive, node.inputs = IDENTITY, (computed,)

    def write(self, tensor: Tensor, node: Node) -> None:
        before = self.read(tensor)
        if before.type != node.type:
            raise TypeError(
                f"{self.name}: a tensor from outside would change from {describe_type(*before.type)} to "
                f"{describe_type(*node.type)}; make that change before the call"
            )
        if tensor in self._peeked:
            raise TypeError(f"{self.name}: {_PEEKED}")
        self.tie(tensor)
        self.written[tensor] = node

    def peek(self, tensor: Tensor) -> np.ndarray | None:
        """The value of an older tensor, if it is the same whenever this body runs."""
        if tensor not in self.outer or tensor in self.written:
            return None
        self._peeked.add(tensor)
        value = self.outer[tensor].value
        return self.parent.peek(tensor) if value is None and self.parent is not None else value

    def decide(self, tensor: Tensor) -> bool | None:
        """What `if tensor:` gives, if this scope can follow a value that is only computed at run time."""
        return None

    def adopt_guest(self, value: Any) -> Tensor | None:
        """The tensor that stands for another library's, if the trace follows that library."""
        return None if self.parent is None else self.parent.adopt_guest(value)

    def may_differentiate(self, node: Node) -> bool:
        """Whether a transform around this body could reach `node` through the body's inputs, whose tapes are hidden."""
        if not (self.hides_tapes and self._is_under_transform):
            return False
        outer = {captured: self.outer[tensor] for tensor, captured in self.captured.items()}
        return any(
            step not in outer or (self.parent is not None and self.parent.may_differentiate(outer[step]))
            for step in ordered([node], _passes_derivatives)
            if step.primitive is PLACEHOLDER and _passes_derivatives(step)
        )

    def read_from_outside(self, node: Node) -> Node:
        place = "" if node.source is None else f" (at {describe_source(node.source)})"
        raise RuntimeError(
            f"a tensor made inside {self.name}{place} is used outside it, where it has no value; return it, alone or "
            "in a tuple, list or dict, instead of keeping it somewhere else"
        )

    def read_grad(self, tensor: Tensor) -> Tensor | None:
        if self.parent is None or self.parent is tensor._scope:
            return own_grad(tensor)
        return self.parent.read_grad(tensor)

    def write_grad(self, tensor: Tensor, gradient: Tensor | None) -> None:
        raise RuntimeError(
            f"{self.name}: `.grad` of a tensor from outside cannot be set here, by backward() or zero_grad(); "
            "use gk.grad, and pass the parameters in and out"
        )

    def read_attribute(self, owner: Any, name: str, *, is_copied: bool = False) -> Any:
        """An entry of a `Stateful` object's dictionary, or `ABSENT`. What `is_copied` is not looked into."""
        if self.parent is None:
            return attributes(owner).get(name, ABSENT)
        return self.parent.read_attribute(owner, name, is_copied=is_copied)

    def note_refusal(self, error: Exception) -> None:
        """Python has asked for the value of a traced tensor, and gets this error."""
        if self.parent is not None:
            self.parent.note_refusal(error)

    def note_rebound(self, tensor: Tensor) -> None:
        """The tensor's `.data` is assigned."""
        if self.parent is not None:
            self.parent.note_rebound(tensor)

    def note_first_weights(self, counter: Tensor) -> None:
        """A layer is about to draw its weights, outside any trace, from the stream that has this counter."""
        if self.parent is not None:
            self.parent.note_first_weights(counter)

    def write_attribute(self, owner: Any, name: str, value: Any) -> bool:
        """Whether a scope has taken the assignment over. `ABSENT` deletes."""
        previous = self.read_attribute(owner, name) if isinstance(value, Tensor) else None
        if isinstance(previous, Tensor) and previous in self.captured and value is not previous:
            raise RuntimeError(
                f"{self.name}: the body replaces {type(owner).__name__}.{name}, which it also reads; "
                "pass that tensor in and out instead, or update it in place"
            )
        return self.parent is not None and self.parent.write_attribute(owner, name, value)

    def note_created(self, owner: Any) -> None:
        """A `Stateful` object is being made, so its attributes are nobody's state."""
        if self.parent is not None:
            self.parent.note_created(owner)


def _passes_derivatives(node: Node) -> bool:
    has_floats = node.dtype is None or is_differentiable(node.dtype)  # One with several results has no type.
    return has_floats and node.value is None and node.primitive is not STOP_GRADIENT


ABSENT: Any = object()


def attributes(owner: Any) -> dict[str, Any]:
    """An object's real dictionary, unseen by any trace."""
    return object.__getattribute__(owner, "__dict__")


class StreamPosition(Tensor):
    """How much of a stream has been used. Where the examples of a `vmap` disagree, the largest count holds."""


def lanes() -> list[tuple[Tensor, Any]]:
    """For each `vmap` around this point, outermost first: the example's number (int64), and how many there are."""
    found, scope = [], context.scope
    while scope is not None:
        found += [] if scope.lane is None else [scope.lane]
        scope = scope.parent
    return found[::-1]
