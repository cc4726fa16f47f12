"""The places in which Python keeps a value. Each remembers what a trace found there, and writes the test for it."""

from __future__ import annotations

import collections
import contextlib
import gc
import keyword
import operator
import types
from collections.abc import Hashable
from typing import Any

import numpy as np

from gradkiln.core.dtypes import is_bfloat16
from gradkiln.staging.python.namespace import Namespace, is_same
from gradkiln.tensors.scope import ABSENT


class Place:
    """`label` is the name by which the code knows it, or the nearest such name."""

    can_hold_a_stand_in = True
    twin: Place | None = None  # Another way to the same place.
    is_variable = False  # A global or a closure's cell.

    def __init__(self, holder: Any, key: Any, label: str) -> None:
        self.holder, self.key, self.label = holder, key, label
        self.value = self.read()

    @property
    def identity(self) -> Hashable:
        return id(self.holder), self.key if type(self.key) in (str, int) else id(self.key)

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        raise NotImplementedError

    def expression(self, names: Namespace) -> str:
        """Text that reads the place. It may raise if that is empty."""
        raise NotImplementedError

    def test(self, names: Namespace) -> str:
        if self.twin is not None:
            return f"{self.expression(names)} is {self.twin.expression(names)}"
        return names.test(self.expression(names), self.value)

    def has_changed(self) -> bool:
        return not is_same(self.read(), self.value)

    def fingerprint(self) -> Any:
        """Something small that differs when the value does, as a rule."""
        return repr(self.value) if type(self.value) in (int, float, str) else id(self.value)


class Item(Place):
    """An entry of a list or dict, which includes globals and the attributes of most objects."""

    def read(self) -> Any:
        if isinstance(self.holder, dict):
            return dict.get(self.holder, self.key, ABSENT)
        return self.holder[self.key] if self.key < len(self.holder) else ABSENT

    def write(self, value: Any) -> None:
        if value is not ABSENT and isinstance(self.holder, dict) and self.read() is not ABSENT:
            dict.__setitem__(self.holder, self.key, value)  # A subclass may do more.
        elif value is not ABSENT:
            self.holder[self.key] = value
        elif self.read() is not ABSENT:
            del self.holder[self.key]

    def expression(self, names: Namespace) -> str:
        if type(self.holder) not in (dict, list):
            return f"{names.name(dict.__getitem__)}({names.refer(self.holder)}, {names.name(self.key)})"
        return f"{names.name(self.holder)}[{names.name(self.key)}]"

    def test(self, names: Namespace) -> str:
        if self.value is ABSENT:
            return f"{names.name(self.key)} not in {names.name(self.holder)}"
        return super().test(names)


class Field(Place):
    """An attribute that a type keeps itself: a slot, the contents of a closure's cell, a function's defaults."""

    def read(self) -> Any:
        return _field(self.holder, self.key)

    def write(self, value: Any) -> None:
        kind = next(kind for kind in type(self.holder).__mro__ if is_built_in(kind))
        if value is not ABSENT:
            with contextlib.suppress(AttributeError):  # It is read-only from Python.
                kind.__setattr__(self.holder, self.key, value)  # type: ignore[call-arg]
        elif self.read() is not ABSENT:
            kind.__delattr__(self.holder, self.key)  # type: ignore[call-arg]

    def expression(self, names: Namespace) -> str:
        if self.value is not ABSENT and type(self.holder) is types.CellType:
            return names.share(self.holder)
        if self.value is not ABSENT and _is_spelled(self.key):
            return f"{names.refer(self.holder)}.{self.key}"
        return f"{names.name(_field)}({names.refer(self.holder)}, {names.name(self.key)})"


def _field(holder: Any, name: str) -> Any:
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):  # An empty cell raises the second.
        return ABSENT


def _is_spelled(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def is_built_in(kind: type) -> bool:
    """Whether a class was written in C. An extension's may have the flags of one written in Python."""
    heap_type, immutable = 1 << 9, 1 << 8
    own = vars(kind)
    if kind.__flags__ & (heap_type | immutable) != heap_type or "__pyx_vtable__" in own:
        return True
    if type(own.get("__new__")) is types.BuiltinFunctionType:
        return own["__new__"].__self__ is kind
    return False


def class_attribute(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return ABSENT


class ClassAttribute(Place):
    """What a class has or inherits under a name."""

    def __init__(self, holder: type, key: str, label: str) -> None:
        super().__init__(holder, key, label)
        self.home = next((base for base in holder.__mro__ if key in vars(base)), None)

    def read(self) -> Any:
        return class_attribute(self.holder, self.key)

    def write(self, value: Any) -> None:
        if self.home is not self.holder and self.key in vars(self.holder):
            delattr(self.holder, self.key)
        if value is not ABSENT:
            setattr(self.home or self.holder, self.key, value)

    def expression(self, names: Namespace) -> str:
        is_itself = type(self.value) in (types.FunctionType, property) or not hasattr(type(self.value), "__get__")
        if is_itself and self.value is not ABSENT and _is_spelled(self.key) and not hasattr(type, self.key):
            return f"{names.name(self.holder)}.{self.key}"
        return f"{names.name(class_attribute)}({names.name(self.holder)}, {names.name(self.key)})"


class ContextValue(Place):
    """A context variable. `key` is the context in which the trace began."""

    can_hold_a_stand_in = False

    def __init__(self, holder: Any, key: Any, label: str) -> None:
        super().__init__(holder, None, label)
        self.value = key.get(holder, ABSENT)

    def read(self) -> Any:
        return self.holder.get(ABSENT)

    def write(self, value: Any) -> None:
        if value is not ABSENT:
            self.holder.set(value)

    def expression(self, names: Namespace) -> str:
        return f"{names.name(self.holder)}.get({names.name(ABSENT)})"


def contents(holder: Any) -> list[Any]:
    """All that an object holds. Of one written in C, that is what it shows the garbage collector."""
    if isinstance(holder, dict):
        return [*holder, *holder.values()]
    if isinstance(holder, list | set | collections.deque):
        return list(holder)
    if isinstance(holder, np.ndarray):
        return list(holder.flat)
    own = getattr(holder, "__dict__", None)
    return [part for part in gc.get_referents(holder) if part is not own and part is not type(holder)]


def holds(holder: Any, identities: list[int]) -> bool:
    return [*map(id, contents(holder))] == identities


class Contents(Place):
    """Which objects a container holds. If `is_itemized`, each value has a place of its own, which tests it."""

    can_hold_a_stand_in = False
    is_itemized = False

    def read(self) -> list[Any]:
        return contents(self.holder)

    def write(self, value: list[Any]) -> None:
        holder, half = self.holder, len(value) // 2
        if isinstance(holder, dict | list | set | collections.deque):
            holder.clear()
        if isinstance(holder, dict):
            for key, entry in zip(value[:half], value[half:]):
                holder[key] = entry
        elif isinstance(holder, list | set | collections.deque):
            (holder.update if isinstance(holder, set) else holder.extend)(value)

    def identities(self, names: Namespace) -> list[int]:
        for part in self.value:
            names.hold(part)
        return [*map(id, self.value)]

    def test(self, names: Namespace) -> str:
        if not self.value and type(self.holder) in (dict, list, set):
            return f"not {names.name(self.holder)}"
        if not self.is_itemized:
            return f"{names.name(holds)}({names.refer(self.holder)}, {names.name(self.identities(names))})"
        if isinstance(self.holder, list):
            return f"len({names.name(self.holder)}) == {len(self.value)}"
        return f"[*{names.refer(self.holder)}] == {names.name(self.value[: len(self.value) // 2])}"

    def has_changed(self) -> bool:
        now = self.read()
        if len(now) != len(self.value):
            return True
        return not all(map(is_same if self.is_itemized else operator.is_, now, self.value))

    def fingerprint(self) -> Any:
        return len(self.value) if self.is_itemized else hash((*map(id, self.value),))


def _as_array(holder: Any) -> np.ndarray:
    return np.asarray(holder if isinstance(holder, np.ndarray | np.void) else memoryview(holder))


def _has_bytes(holder: Any, shape: Any, dtype: Any, known: bytes) -> bool:
    array = holder if type(holder) is np.ndarray else _as_array(holder)
    if array.shape != shape or array.dtype != dtype:
        return False
    is_buffer = array.flags.c_contiguous and dtype.char not in "mM" and not is_bfloat16(dtype)
    return known.startswith(array.data) if is_buffer else known == array.tobytes()  # The first makes no copy.


def is_read_only(array: Any) -> bool:
    """Whether no array can write to this one's memory."""
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return False
        array = array.base
    with contextlib.suppress(TypeError):
        return array is None or memoryview(array).readonly
    return False


class Memory(Place):
    """The elements of a NumPy array, or of anything else that lends its buffer."""

    can_hold_a_stand_in = False

    def read(self) -> Any:
        array = _as_array(self.holder)
        return array.shape, array.dtype, array.tobytes()

    def write(self, value: Any) -> None:
        shape, dtype, known = value
        if (array := _as_array(self.holder)).shape == shape and array.flags.writeable:
            array[...] = np.frombuffer(known, dtype).reshape(shape)

    def test(self, names: Namespace) -> str:
        return f"{names.name(_has_bytes)}({names.refer(self.holder)}, *{names.name(self.value)})"

    def has_changed(self) -> bool:
        return not _has_bytes(self.holder, *self.value)

    def fingerprint(self) -> Any:
        return hash(self.value[2])


class ReadOnly(Place):
    """An array that nothing can write to, for as long as that is so."""

    can_hold_a_stand_in = False

    def read(self) -> bool:
        return is_read_only(self.holder)

    def write(self, value: bool) -> None:
        self.holder.flags.writeable = False

    def expression(self, names: Namespace) -> str:
        return f"{names.name(is_read_only)}({names.refer(self.holder)})"
