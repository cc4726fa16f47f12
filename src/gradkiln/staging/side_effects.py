"""What tracing did to Python's own variables, lists and dicts."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from gradkiln.array import tree
from gradkiln.array.scope import Scope
from gradkiln.array.stateful import Stateful
from gradkiln.array.tensor import Tensor
from gradkiln.staging.arguments import is_opaque
from gradkiln.staging.guards import Variable


def entries(holder: Any) -> dict[Any, Any]:
    """A copy of what a list or dict holds, by position or key."""
    return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))


def is_unchanged(holder: Any, before: dict[Any, Any]) -> bool:
    now = entries(holder)
    return list(now) == list(before) and all(map(operator.is_, now.values(), before.values()))


def refill(holder: Any, contents: dict[Any, Any]) -> None:
    if isinstance(holder, dict):
        holder.clear()
        holder.update(contents)
    else:
        holder[:] = contents.values()


class Outside:
    """The variables, and the lists, dicts and plain objects in them, as they were before a function was traced."""

    def __init__(self, variables: list[Variable]) -> None:
        self.variables = variables
        self._holders: dict[int, tuple[str, Any, dict[Any, Any]]] = {}
        for variable in variables:
            self.watch(variable.name, variable.value)

    def watch(self, name: str, value: Any) -> None:
        if not isinstance(value, list | dict | Tensor | Stateful) and not callable(value):
            value = getattr(value, "__dict__", None)
        if isinstance(value, list | dict) and id(value) not in self._holders:
            self._holders[id(value)] = name, value, entries(value)

    def changed(self) -> list[str]:
        """The names of the lists, dicts and objects that have been changed in place."""
        return [name for name, holder, before in self._holders.values() if not is_unchanged(holder, before)]

    def undo_escapes(self, scope: Scope) -> Iterator[str]:
        """Put back whatever a tensor without a value has displaced, and name it.

        One that was merely added to a list or dict displaces nothing, and raises when it is used.
        """

        def is_traced(value: Any) -> bool:
            return any(
                isinstance(leaf, Tensor)
                and leaf._scope is scope
                and leaf._node is not None
                and leaf._node.value is None
                for leaf in tree.flatten(value, is_opaque)[0]
            )

        for variable in self.variables:
            if variable.get() is not variable.value and is_traced(variable.get()):
                variable.restore()
                yield f"the outer variable {variable.name!r}"
        for name, holder, before in self._holders.values():
            now = entries(holder)
            if any(key in now and now[key] is not value and is_traced(now[key]) for key, value in before.items()):
                refill(holder, before)
                yield f"an entry or attribute of {name!r}"
