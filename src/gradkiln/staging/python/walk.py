"""The places that a walk over Python's state has found, and how it follows attributes by their names."""

from __future__ import annotations

import collections
import re
import sys
import threading
import types
from collections.abc import Callable, Iterable
from typing import Any

from gradkiln.staging.python.authors import Author, author_of, author_of_class, guest_bases, is_alone, is_the_users_own
from gradkiln.staging.python.bytecode import Names
from gradkiln.staging.python.entries import ClassEntries, Entries
from gradkiln.staging.python.places import (
    ClassAttribute,
    Contents,
    Field,
    Item,
    Place,
    class_attribute,
    is_built_in,
)
from gradkiln.tensors.scope import ABSENT, attributes
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import Tensor

ATOMS = frozenset(
    [bool, int, float, complex, str, bytes, range, object, type(None), type(...), types.CodeType, re.Pattern]
)
OF_FUNCTIONS = ("__code__", "__defaults__", "__kwdefaults__")
LIBRARIES = (Author.TRUSTED, Author.GUEST)


class Walk:
    def __init__(self, lift: Callable[[Place], Any], hears_of_attributes: bool) -> None:
        self._lift, self._hears_of_attributes = lift, hears_of_attributes
        self.guest: Any = None
        self.has_met_the_guest = False
        self.names = Names()  # Of all the code together.
        self.seen: dict[int, Any] = {}
        self.places: dict[Any, Place] = {}
        self.empty_dicts = 0  # Among the places. They are tested all at once, at almost no cost.
        self.settled: set[Place] = set()  # Functions of trusted modules, which hold nothing of the user's.
        self.lifted: dict[Place, Any] = {}
        self._is_alone = is_alone()  # Or else another thread could see a stand-in, or assign to its place.
        self._pending: list[tuple[Any, str, bool]] = []

    def guard(self, place: Place) -> None:
        """Test a place, and look no further."""
        self.places.setdefault((type(place), place.identity), place)

    def _add(self, place: Place, *, is_named: bool = True) -> Place:
        known = self.places.setdefault((type(place), place.identity), place)
        if known is place and (twin := self._lifted_as(place)) is not None:
            place.twin, place.value = twin, twin.value
        elif known is place:
            self._try_to_lift(place)
        is_passed = known in self.lifted and self.lifted[known] is known.value  # The guest has taken its tensors.
        if type(known.value) not in ATOMS and known.can_hold_a_stand_in and not is_passed:
            self._pending.append((known.value, place.label, is_named))
        return known

    def _try_to_lift(self, place: Place) -> bool:
        stand_in = self._lift(place) if place.can_hold_a_stand_in and self._is_alone else None
        if stand_in is not None:
            self.lifted[place] = stand_in
            place.write(stand_in)
            if (whole := self.places.get((Entries, (id(place.holder), id(None))))) is not None:
                whole.skipped.add(place.key)  # type: ignore[attr-defined]
        return stand_in is not None

    def _lifted_as(self, place: Place) -> Place | None:
        """A class's attribute is found on its subclasses too."""
        is_shared = type(place) is ClassAttribute
        return next((own for own, made in self.lifted.items() if made is place.value), None) if is_shared else None

    def _add_global(self, module: types.ModuleType, name: str) -> None:
        author = author_of(vars(module))
        if author is Author.USER:
            self._add(Item(vars(module), name, name))
        elif author is not Author.SILENT and name in vars(module) and not (module is sys and name.startswith("std")):
            place = Item(vars(module), name, name)
            if author in LIBRARIES and callable(place.value) and not isinstance(place.value, type):
                self.guard(place)
                self.settled.add(place)
            else:
                self._add(place)

    def _queue(self, values: Iterable[Any], label: str) -> None:
        self._pending += [(value, label, False) for value in values if type(value) not in ATOMS]

    def _take_guests_object(self, value: Any, skipped: set[str]) -> None:
        self.has_met_the_guest, own, label = True, attributes(value), type(value).__name__
        self.seen[id(own)] = own
        self._take_entries(own, label, skipped)
        self.guard(Field(value, "__class__", label))

    def _take_entries(self, holder: dict[Any, Any], label: str, skipped: set[Any]) -> None:
        place: Any = self.places.setdefault((Entries, (id(holder), id(None))), Entries(holder, label, skipped))
        self.empty_dicts += not holder
        for key, value in list(holder.items()):
            if key in skipped or type(value) in (bool, int, str, type(None)):
                continue
            item = Item(holder, key, key if type(key) is str else label)
            if (Item, item.identity) not in self.places and self._try_to_lift(item):
                self.guard(item)
            if self.places.get((Item, item.identity)) in self.lifted:
                place.skipped.add(key)
            else:
                self._queue([value], item.label)
        self._queue(holder, label)

    def _follow_function(self, function: types.FunctionType, names: Iterable[str]) -> None:
        """Defaults are bound before their code starts, which is too late for a stand-in."""
        for name in names:
            place: Place = Field(function, name, function.__name__)
            self.guard(place)
            if isinstance(place.value, dict):
                self.guard(place := Contents(place.value, None, place.label))
            self._queue([] if name == "__code__" else place.value or [], place.label)

    def _follow(self, holder: Any, new: set[str] | None) -> None:
        """Take the attributes that have these names, or with None all that are named so far."""
        names, kind, own = self.names, type(holder), dictionary_of(holder)
        wanted = names.attributes if new is None else new
        takes_all = names.is_dynamic and new is None
        if issubclass(kind, types.ModuleType):
            # Others' modules are many and large, and it is the user's that hold settings.
            takes_all &= is_a_users_module(holder)
            chosen = [name for name in own if not name.startswith("__")] if takes_all else wanted & own.keys()
            for name in sorted({*chosen, *(wanted & names.probed)}):
                self._add_global(holder, name)
        elif issubclass(kind, type):
            self._follow_class(holder, wanted, takes_all, is_first=new is None)
            self._queue([kind] * (author_of_class(kind) is Author.USER), kind.__name__)
        elif issubclass(kind, Tensor):
            for name in sorted(wanted & (own.keys() | names.probed)):
                if not hasattr(Tensor, name):
                    self._add(Item(own, name, name))
        elif self.guest is not None and self.guest.owns(holder):
            self._queue([own] * bool(kind.__dictoffset__ and (own or names.probed)), kind.__name__)
        elif (whole := self.places.get((Entries, (id(own), id(None))))) is not None and (
            names.is_dynamic or guest_bases(kind)
        ):
            for name in sorted(whole.skipped if takes_all else whole.skipped & wanted):  # type: ignore[attr-defined]
                self._add(Item(own, name, name))
            self._follow_slots(holder, wanted, takes_all)
            self._queue([] if is_built_in(kind) else [kind], kind.__name__)
        elif issubclass(kind, Stateful) and self._hears_of_attributes:
            # The scope sees what is looked up on the object itself, but not what `super()` finds.
            self._queue([kind] * (author_of_class(kind) is Author.USER), kind.__name__)
            for name in sorted(own if takes_all and author_of_class(kind) is Author.USER else wanted & own.keys()):
                self._pending.append((own[name], name, True))
            self._follow_slots(holder, wanted, takes_all)
        else:
            self._follow_instance(holder, wanted, takes_all and author_of_class(kind) is not Author.TRUSTED)

    def _follow_instance(self, holder: Any, wanted: set[str], takes_all: bool) -> None:
        kind, own = type(holder), dictionary_of(holder)
        if kind in (staticmethod, classmethod) or (kind is collections.OrderedDict and self.has_met_the_guest):
            return
        if kind is types.FunctionType:
            takes_all = False
            self._follow_function(holder, wanted.intersection(OF_FUNCTIONS))
        is_local = issubclass(kind, threading.local)
        if takes_all and not is_local and kind.__dictoffset__ and self.has_met_the_guest:
            self._take_guests_object(holder, set())
            return self._follow(holder, None)
        if takes_all and not is_local and kind.__dictoffset__:
            self._queue([own], kind.__name__)
        can_shadow = bool(kind.__dictoffset__ or is_local)
        has_fallback = class_attribute(kind, "__getattr__") is not ABSENT
        for name in sorted(wanted | own.keys() if takes_all else wanted):
            inherited = ABSENT if is_built_in(kind) else class_attribute(kind, name)
            is_probed = name in self.names.probed or name in self.names.assigned or has_fallback
            if hasattr(type(inherited), "__set__") or not can_shadow or name.startswith("__"):
                continue
            if name in own and not takes_all and name not in self.names.values and not callable(own[name]):
                continue  # What is only ever called, as `step` is, is not this.
            if name in own or inherited is not ABSENT or (is_probed and kind is not types.FunctionType):
                self._add(Field(holder, name, name) if is_local and inherited is ABSENT else Item(own, name, name))
                if not is_local and not is_built_in(kind):
                    self.guard(Field(holder, "__dict__", name))
                    self.guard(Field(holder, "__class__", name))
        self._follow_slots(holder, wanted, takes_all)
        self._queue([] if is_built_in(kind) else [kind], kind.__name__)

    def _follow_slots(self, holder: Any, wanted: set[str], takes_all: bool) -> None:
        for base in type(holder).__mro__:
            if not is_built_in(base) and "__slots__" in vars(base):
                for name, slot in vars(base).items():
                    if type(slot) is types.MemberDescriptorType and (takes_all or name in wanted):
                        self._add(Field(holder, name, name))

    def _take_class_whole(self, kind: type) -> None:
        place = ClassEntries(kind)
        if self.places.setdefault((ClassEntries, place.identity), place) is place:
            for name, value in vars(kind).items():
                if type(value) is float:  # It may become a run-time input.
                    place.skipped.add(self._add(ClassAttribute(kind, name, name)).key)
                elif callable(value) or not name.startswith(("__", "_abc_")):
                    self._queue([value], name)

    def _follow_class(self, kind: type, wanted: set[str], takes_all: bool, *, is_first: bool) -> None:
        if is_built_in(kind) or issubclass(kind, Tensor):
            return
        found: set[str] = set()
        guests = guest_bases(kind) if self.guest is not None else []
        takes_all |= bool(guests)  # Their code calls methods by names that are not looked at.
        for base in kind.__mro__:
            if is_first and base in guests and not is_built_in(base):
                self.guard(ClassEntries(base))
            if is_built_in(base) or base in guests:
                continue
            own = vars(base)
            if takes_all and self.has_met_the_guest and author_of_class(base) is Author.USER:
                self._take_class_whole(base)
                continue
            chosen = wanted & own.keys()
            if is_first and author_of_class(base) is Author.USER:
                # Python calls special methods without naming them.
                special = {name for name in own if name.startswith("__")}
                chosen |= {name for name in special if callable(own[name]) and name != "__init__"}
                chosen |= own.keys() - special if takes_all else set()
                self._queue([own.get("__init__")], "__init__")
            for name in sorted(chosen - {"__dict__", "__weakref__", "__class__"}):
                self._add(ClassAttribute(base if name in found else kind, name, name))  # The first is for `super()`.
            found |= chosen
        if author_of_class(kind) is Author.USER and not (takes_all and self.has_met_the_guest):
            for name in sorted(wanted & (self.names.probed | self.names.assigned.keys()) - found):
                if not name.startswith("__"):
                    self._add(ClassAttribute(kind, name, name))


def is_a_users_module(module: Any) -> bool:
    return type(module) is types.ModuleType and is_the_users_own(vars(module))


def dictionary_of(holder: Any) -> dict[str, Any]:
    """An object's own attributes, found without running its code."""
    if issubclass(type(holder), threading.local):
        return threading.local.__getattribute__(holder, "__dict__")
    if issubclass(type(holder), type) or not type(holder).__dictoffset__:
        return {}
    return attributes(holder)
