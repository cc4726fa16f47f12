"""All the places that the code which has started so far could read or change.

An attribute counts if any of that code names it. The walk goes on as each new piece of code starts, and so sees a
place before anything has changed it.
"""

from __future__ import annotations

import array
import builtins
import collections
import contextlib
import contextvars
import functools
import io
import operator
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.body import Body
from gradkiln.core.node import Node, RunTimeValue
from gradkiln.staging.python.authors import Author, author_of, author_of_class, guest_bases, is_the_users_own
from gradkiln.staging.python.bytecode import COMPARED, WHOLE, Key, Names
from gradkiln.staging.python.entries import users_entries
from gradkiln.staging.python.generators import Stream, is_generator
from gradkiln.staging.python.places import (
    ClassAttribute,
    Contents,
    Field,
    Item,
    Memory,
    Place,
    ReadOnly,
    class_attribute,
    contents,
    is_built_in,
    is_read_only,
)
from gradkiln.staging.python.walk import ATOMS, LIBRARIES, OF_FUNCTIONS, Walk, dictionary_of, is_a_users_module
from gradkiln.tensors.alarms import WatchedDict, WatchedList
from gradkiln.tensors.scope import ABSENT, Scope, attributes
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import Tensor

MOST_PLACES = 20_000
"""Checking more than this on each call would take about as long as tracing again."""
_MOST_ITEMIZED = 32
"""The entries of a list or dict up to this long are tested one by one, and so can become run-time inputs."""
_LONG, _LARGE_BYTES = 1_000, 1 << 16
"""A hasty walk does not look into longer containers or larger arrays."""

INERT = (np.generic, np.dtype, np.ufunc, Node, Body, Scope, RunTimeValue, types.FrameType, types.TracebackType)
_FIXED: tuple[type, ...] = (
    tuple, frozenset, slice, property, staticmethod, classmethod, functools.partial, types.MethodType,
    types.MappingProxyType, types.MethodWrapperType, type({}.keys()), type({}.values()), type({}.items()),
)  # fmt: skip
_HARMLESS = (
    type(threading.Lock()), type(threading.RLock()), contextvars.ContextVar, types.SimpleNamespace, BaseException,
    types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType,
)  # fmt: skip
_BUFFERS = (np.ndarray, np.void, bytearray, array.array, memoryview)
_IMPORTING = frozenset(["import_module", "__import__"])
_NATIVE_BUILTINS = frozenset(
    name for name, value in vars(builtins).items() if getattr(value, "__module__", None) in ("builtins", "io", "_io")
) | {"Ellipsis", "NotImplemented"}
_PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_CONTAINERS = (dict, list, set, collections.deque)


class Reach(Walk):
    """`lift` may give a stand-in for the value of a place. A `is_hasty` walk skips what is large, and says so."""

    def __init__(self, lift: Callable[[Place], Any], *, is_hasty: bool, hears_of_attributes: bool) -> None:
        super().__init__(lift, hears_of_attributes)
        self.entries: set[Place] = set()  # Those that are part of some `Contents`.
        self.announced: set[Contents] = set()  # Those whose holders announce their changes.
        self.streams: dict[int, Stream] = {}
        self.iterators: list[tuple[Any, str]] = []
        self.hidden: dict[int, str] = {}  # Objects written in C, whose methods may read or change anything.
        self.is_complete = True
        self._is_hasty = is_hasty
        self._objects: list[Any] = []  # Those whose attributes are followed by name.
        self._partly: dict[tuple[int, str], Any] = {}  # The dicts and modules of which only some parts are named.
        self._namespaces: list[tuple[Any, str]] = []
        self._functions: dict[int, list[types.FunctionType]] = {}  # By their code,
        self._started: dict[int, types.CodeType] = {}  # which may have started.

    def visit(self, value: Any, label: str) -> None:
        """Take in an object of which every part may be used."""
        self._pending.append((value, label, False))
        self._drain()

    def add(self, place: Place) -> None:
        self._add(place)
        self._drain()

    def is_too_large(self) -> bool:
        return len(self.places) - self.empty_dicts > MOST_PLACES

    def has_started(self, code: types.CodeType) -> bool:
        return self._started.get(id(code)) is code

    def knows(self, code: types.CodeType) -> bool:
        return id(code) in self._functions

    def start(self, code: types.CodeType, namespace: dict[str, Any], own: Names) -> None:
        """Take in code that is about to run with these globals."""
        names = self.names
        opens, new = own.is_dynamic and not names.is_dynamic, (own.attributes - names.attributes)
        new |= own.values - names.values
        names.values |= own.values
        new |= (own.probed - names.probed) | (own.assigned.keys() - names.assigned.keys()) & own.attributes
        names.assigned |= own.assigned
        names.globals |= own.globals
        names.attributes |= own.attributes
        names.probed |= own.probed
        names.is_dynamic |= own.is_dynamic
        names.compares_identity |= own.compares_identity
        for name, keys in own.uses.items():
            names.uses[name] = names.uses.get(name, set()) | keys
        reads_all = not own.globals.isdisjoint(("globals", "eval", "exec"))
        for name in sorted(own.globals | (namespace.keys() if reads_all else set())):
            if name not in ("__builtins__", "type") and (name != "len" or _is_users_len(namespace)):
                self._add(Item(namespace, name, name), is_named=not reads_all).is_variable = True
            if name not in namespace and name not in _NATIVE_BUILTINS and name in vars(builtins):
                self._add(Item(vars(builtins), name, name))
        finds_modules = not _IMPORTING.isdisjoint(own.globals | own.attributes)
        finds_modules |= "sys" in own.globals and "modules" in own.values
        # Libraries of models load their own parts in that way. The user's modules hold counters and data loaders.
        if finds_modules and (is_the_users_own(namespace) or not self.has_met_the_guest):
            self._queue([module for module in list(sys.modules.values()) if is_a_users_module(module)], "")
        for name in sorted(new & vars(Tensor).keys()):
            if author_of(getattr(vars(Tensor)[name], "__globals__", {"__name__": "gradkiln"})) is Author.USER:
                self._add(ClassAttribute(Tensor, name, name))
        self._started[id(code)] = code
        for function in self._functions.get(id(code), ()):
            self._open(function)
        self._pending += [(holder, label, True) for holder, label in self._namespaces]
        for (_, label), holder in list(self._partly.items()):
            self._pending.append((holder, label, True))
        for holder in list(self._objects) if new or opens else ():
            self._follow(holder, None if opens else new)
        self._drain()

    def met(self) -> dict[int, Any]:
        """Every object that was reached, wholly or in part, by `id`."""
        return self.seen | {identity: holder for (identity, _), holder in self._partly.items()}

    def close(self) -> None:
        del self._lift
        self.guest = None

    def restore(self) -> None:
        """Put the floats back whose places stand-ins took, also in what other places remember."""
        floats = {id(stand_in): place.value for place, stand_in in self.lifted.items()}
        for own in self.places.values() if floats else ():
            is_many = isinstance(own, Contents)
            own.value = (
                [floats.get(id(part), part) for part in own.value] if is_many else floats.get(id(own.value), own.value)
            )
        for place, stand_in in list(self.lifted.items()):
            if place.read() is stand_in:
                place.write(place.value)
            elif stand_in is not place.value:
                del self.lifted[place]  # It was assigned, which only a test of its value can repeat.

    def _drain(self) -> None:
        while self._pending:
            value, label, is_named = self._pending.pop()
            kind = type(value)
            if self.is_too_large():
                self.is_complete = False
            elif kind is types.SimpleNamespace and COMPARED in self.names.uses.get(label, ()):
                self._pending += [(vars(value), label, False), (value, "", False)]  # C compares all its attributes.
            elif kind in ATOMS or id(value) in self.seen or (issubclass(kind, INERT) and kind is not np.void):
                continue
            elif not (is_named and self._take_parts(value, label)):
                self.seen[id(value)] = value
                self._take(value, kind, label)

    def _take_parts(self, holder: Any, label: str) -> bool:
        """Of a dict or module, take only the parts that the code names after `label`, if it uses it in no other way."""
        is_module = issubclass(type(holder), types.ModuleType)
        if not is_module and type(holder) is not dict:
            return False
        keys: set[Key] = self.names.uses.get(label, set())
        if self.names.is_dynamic and not keys:
            keys = {WHOLE} if not is_module else keys
        if any(how != ("attribute" if is_module else "item") or key == "__dict__" for how, key in keys):
            self._partly.pop((id(holder), label), None)
            return False
        self._partly[id(holder), label] = holder
        for _, key in sorted(keys):
            if not is_module:
                self._add(Item(holder, key, label), is_named=False)
            else:
                self._add_global(holder, key)
        return True

    def _take(self, value: Any, kind: type, label: str) -> None:
        if kind is types.FunctionType:
            self._take_function(value, label)
        elif kind is types.BuiltinFunctionType:
            if not isinstance(value.__self__, types.ModuleType):
                self._queue([value.__self__], label)
        elif author_of_class(kind) is Author.TRUSTED and type(class_attribute(kind, "function")) is property:
            self._queue([value.function], label)  # A compiled function is part of the trace that calls it.
            if value.__class__ is not kind:  # It stands for an object.
                return
        elif kind.__module__ == "typing" and not issubclass(kind, type):  # Its caches hold every type ever spelled.
            return self._queue([dictionary_of(value).get(name) for name in ("__origin__", "__args__")], label)
        elif kind in (operator.attrgetter, operator.methodcaller):
            self._open_all()
        elif issubclass(kind, contextlib.ContextDecorator) and "gen" in dictionary_of(value):
            # As a decorator it makes another generator for each call, and never starts its own.
            self._queue([part for name, part in dictionary_of(value).items() if name != "gen"], label)
            return
        elif kind is types.SimpleNamespace:
            self._namespaces.append((value, label))
        elif issubclass(kind, weakref.ref):
            self._queue([value()], label)
        elif issubclass(kind, _BUFFERS):
            self._take_memory(value, label)
        elif self.guest is not None and self.guest.is_inert(value):
            return
        elif self.guest is not None and self.guest.owns(value):
            self.has_met_the_guest = True
        elif is_generator(value):
            self.streams[id(value)] = Stream(value, label)
        elif issubclass(kind, _CONTAINERS):
            self._take_container(value, label)
        elif issubclass(kind, _FIXED):
            self._queue(value if issubclass(kind, tuple) else contents(value), label)
        elif issubclass(kind, io.IOBase):
            if all(value is not stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
                self.iterators.append((value, label))
            return
        elif not issubclass(kind, (type, types.ModuleType, Tensor, threading.local, *_HARMLESS)):
            if self.guest is not None and kind.__dictoffset__ and guest_bases(kind):
                self._take_guests_object(value, users_entries(value, attributes(value)))
            self._take_object(value, kind, label)
        has_attributes = kind.__dictoffset__ or not is_built_in(kind) or issubclass(kind, threading.local)
        if has_attributes and author_of_class(value if issubclass(kind, type) else kind) is not Author.SILENT:
            self._objects.append(value)
            self._follow(value, None)

    def _open_all(self) -> None:
        if not self.names.is_dynamic:
            self.names.is_dynamic = True
            for holder in list(self._objects):
                self._follow(holder, None)

    def _take_object(self, value: Any, kind: type, label: str) -> None:
        author = author_of_class(kind)
        if kind.__module__.startswith("numpy") and not any(map(is_built_in, kind.__mro__[:-1])):
            self._queue([dictionary_of(value)], label)  # NumPy's code is not watched, and may read any of it.
        elif hasattr(kind, "n_children_spawned"):
            self._add(Field(value, "n_children_spawned", label))
        elif author is Author.TRUSTED:
            # It calls what it was given, by names that are not looked at.
            own = {} if issubclass(kind, Stateful) else dictionary_of(value)
            for name in [name for name, part in own.items() if callable(part) and not name.startswith("_")]:
                self._add(Item(own, name, name), is_named=False)
            self._queue([part for part in own.values() if callable(part)], label)
        if any(is_built_in(base) for base in kind.__mro__[:-1]) and author is not Author.SILENT:
            if class_attribute(kind, "__next__") is not ABSENT:
                self.iterators.append((value, label))
                self._queue(contents(value), label)
            elif kind.__name__ != "cython_function_or_method" and (author is not Author.TRUSTED or not callable(value)):
                self.hidden[id(value)] = label
                self._queue(self._add(Contents(value, None, label)).value, label)

    def _take_function(self, function: types.FunctionType, label: str) -> None:
        self._functions.setdefault(id(function.__code__), []).append(function)
        if id(function.__code__) in self._started:
            self._open(function)
        elif author_of(function.__globals__) in (*LIBRARIES, Author.STANDARD):
            # A wrapper, such as `grad` makes, never gets other cells. What they hold may be the user's.
            cells = function.__closure__ or ()
            for name, cell in zip(function.__code__.co_freevars, cells):
                self._queue([Field(cell, "cell_contents", name).value], name)

    def _open(self, function: types.FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name == "__class__":
                self._queue([cell.cell_contents], name)
            else:
                self._add(Field(cell, "cell_contents", name)).is_variable = True
        self._follow_function(function, [name for name in OF_FUNCTIONS if getattr(function, name) is not None])

    def _take_memory(self, value: Any, label: str) -> None:
        is_array = isinstance(value, np.ndarray)
        if is_array and value.dtype.hasobject:
            self._queue(self._add(Contents(value, None, label)).value, label)
        elif is_array and is_read_only(value):
            self._add(ReadOnly(value, None, label))
        elif (
            self._is_hasty
            and (value if isinstance(value, np.ndarray | np.void) else memoryview(value)).nbytes > _LARGE_BYTES
        ):
            self.is_complete = False
        else:
            self._add(Memory(value, None, label))
        if is_array and type(value) is not np.ndarray:
            self._queue([dictionary_of(value)], label)  # It may hold a mask.

    def _take_container(self, holder: Any, label: str) -> None:
        if holder is sys.modules:
            return
        if self.guest is not None and type(holder) in _PLAIN_DICTS:
            self.has_met_the_guest |= self.guest.owns(next(iter(holder.values()), None))
        if self.has_met_the_guest and type(holder) in _PLAIN_DICTS:
            self._take_entries(holder, label, set())
            self._queue([getattr(holder, "default_factory", None)], label)
            return
        place: Any = self._add(Contents(holder, None, label))
        keys = range(len(holder)) if isinstance(holder, list) else holder
        if issubclass(type(holder), WatchedDict | WatchedList) and self._hears_of_attributes:
            self.announced.add(place)
        elif (type(holder) is list or isinstance(holder, dict)) and len(holder) <= _MOST_ITEMIZED:
            place.is_itemized = type(holder) is list or all(type(key) is str for key in keys)
        if place.is_itemized:
            self.entries.update([self._add(Item(holder, key, label), is_named=False) for key in list(keys)])
        elif self._is_hasty and len(place.value) > _LONG:
            self.is_complete = False
        else:
            self._queue(place.value, label)
        if isinstance(holder, collections.defaultdict):
            self._queue([holder.default_factory], label)


def _is_users_len(namespace: dict[str, Any]) -> bool:
    """A trace may put a `len` of its own in a module, as it does a `type`."""
    return "len" in namespace and getattr(namespace["len"], "__module__", "") != "gradkiln.staging.python.watcher"
