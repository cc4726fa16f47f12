"""The run-time values of one trace, and what that trace had to assume about them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from gradkiln.core.context import Source, context, user_source
from gradkiln.staging.python.watcher import Watcher


class Formula:
    """How Python gets a value from the inputs: `function(*operands)`, or with no function the input `operands[0]`."""

    __slots__ = ("function", "number", "operands")

    def __init__(self, number: int, function: Callable[..., Any] | None, operands: tuple[Any, ...]) -> None:
        self.number, self.function, self.operands = number, function, operands


class Memory:
    """What an array shares with its views: the inputs that its elements come from.

    It `is_known` until a traced tensor is written into it.
    """

    __slots__ = ("is_known", "origins")

    def __init__(self, origins: frozenset[Formula], is_known: bool = True) -> None:
        self.origins, self.is_known = origins, is_known


def elements(value: Any) -> bytes:
    return np.asarray(value).tobytes()


class Inputs:
    """Where Python needs a real value, it gets that of this call, and the trace then holds under a condition.

    A trace for a file `is_strict`: it can have no conditions.
    """

    def __init__(self, scope: Any, watcher: Watcher, *, is_strict: bool) -> None:
        self.scope, self.watcher, self.is_strict = scope, watcher, is_strict
        self.conditions: dict[Formula, Any] = {}
        self.needed_at: Source | None = None  # The last line that needed a whole value.
        self.results: dict[Any, Any] = {}  # Of arithmetic on computed floats.
        self.is_open = True
        self.is_released = False  # The trace serves only its own call, so every stand-in is its value.
        self._given: dict[Formula, Any] = {}
        self._pinned: set[Formula] = set()
        self._computed: set[Formula] = set()
        self._formulas: dict[Any, Formula] = {}

    def add(self, slot: int, value: Any) -> Formula:
        formula = self.formula(None, slot)
        self._given[formula] = value
        return formula

    def add_computed(self) -> Memory:
        """For a number that compiled code computes, and of which this call's value is known, as from `.item()`."""
        self._computed.add(origin := self.formula(None, "computed", len(self._computed)))
        return Memory(frozenset([origin]))

    def is_computed(self, memory: Memory) -> bool:
        return not self._computed.isdisjoint(memory.origins)

    def formula(self, function: Callable[..., Any] | None, *operands: Any) -> Formula:
        key = function, *[part if type(part) is Formula else (type(part), repr(part)) for part in operands]
        return self._formulas.setdefault(key, Formula(len(self._formulas), function, operands))

    def is_running(self) -> bool:
        """Whether operations here and now are part of the trace."""
        scope = context.scope if self.is_open else None
        while scope is not None and scope is not self.scope:
            scope = scope.parent
        return scope is not None

    def is_pinned(self, memory: Memory) -> bool:
        return memory.is_known and (self.is_released or memory.origins <= self._pinned)

    def require(self, formula: Formula, value: Any) -> None:
        if type(value) is not bool and not isinstance(value, type):
            self.needed_at = user_source()
        self.conditions[formula] = value

    def pin(self, origins: Iterable[Formula]) -> None:
        for origin in set(origins) - self._pinned:
            self._pinned.add(origin)
            if origin in self._computed:
                self.watcher.note("needs a tensor's value in Python", "return the tensor and read it outside")
            else:
                self.require(self.formula(elements, origin), elements(self._given[origin]))

    def pinned_slots(self) -> set[int]:
        return {origin.operands[0] for origin in self._pinned - self._computed}

    def close(self) -> None:
        self.is_open, self._given, self.results = False, {}, {}
        del self.scope, self.watcher
