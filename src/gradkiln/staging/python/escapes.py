"""What a function with effects leaves behind in Python's state: traced tensors, and stand-ins."""

from __future__ import annotations

import collections
import gc
import types
from collections.abc import Callable, Container, Iterable
from typing import Any

from gradkiln.core.dim import Size
from gradkiln.core.node import RunTimeValue
from gradkiln.staging.python.authors import Author, author_of_class
from gradkiln.staging.python.places import Contents, Field, Item, Memory, Place, contents
from gradkiln.staging.python.reach import INERT
from gradkiln.staging.python.walk import ATOMS
from gradkiln.tensors.scope import attributes
from gradkiln.tensors.tensor import Tensor


class Escapes:
    """Collects the tensors, and puts `release(stand_in)` in the place of each stand-in. It skips `old` objects.

    `copies` pairs what a trace had in the place of an argument with that argument.
    """

    def __init__(
        self, old: Container[int], release: Callable[[Any], Any], copies: Iterable[tuple[Any, Any]] = ()
    ) -> None:
        self.tensors: dict[Tensor, None] = {}
        self._old, self._release = old, release
        self._done: dict[int, tuple[Any, Any]] = {id(pair[0]): pair for pair in copies}

    def settle_place(self, place: Place) -> None:
        if isinstance(place, Contents):
            self.settle_inside(place.holder, {*map(id, place.value)})
        elif type(place) is not Memory and (new := self.settle(old := place.read())) is not old:
            place.write(new)

    def settle(self, value: Any) -> Any:
        """The value itself, or what must take its place."""
        kind = type(value)
        if kind in ATOMS:
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, value
            self._done[id(value)] = value, self._settled(value, kind)
        return self._done[id(value)][1]

    def _settled(self, value: Any, kind: type) -> Any:
        if issubclass(kind, RunTimeValue | Size):
            return self.settle(self._release(value))
        if issubclass(kind, Tensor):
            self.tensors[value] = None
        elif kind is slice:
            return slice(*self.settle((value.start, value.stop, value.step)))
        elif issubclass(kind, tuple):
            parts = list(map(self.settle, value))
            if any(new is not old for new, old in zip(parts, value)):
                return tuple.__new__(kind, parts)
        elif id(value) not in self._old and not issubclass(kind, (type, types.ModuleType, *INERT)):
            self.settle_inside(value)
        return value

    def settle_inside(self, holder: Any, unchanged: Container[int] = ()) -> None:
        kind = type(holder)
        if author_of_class(kind) is Author.SILENT:
            return
        if kind is types.FunctionType:
            for cell in holder.__closure__ or ():
                self.settle_place(Field(cell, "cell_contents", ""))
            self.settle(holder.__defaults__)
        elif isinstance(holder, dict | list | set | collections.deque):
            old = contents(holder)
            new = [part if id(part) in unchanged else self.settle(part) for part in old]
            if any(after is not before for after, before in zip(new, old)):
                Contents(holder, None, "").write(new)
        else:
            for name in list(attributes(holder)) if kind.__dictoffset__ else ():
                self.settle_place(Item(attributes(holder), name, name))
            for base in kind.__mro__:
                for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
                    if type(slot) is types.MemberDescriptorType:
                        self.settle_place(Field(holder, name, name))
            for part in gc.get_referents(holder):
                self.settle(part)
