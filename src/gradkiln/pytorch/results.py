"""Making again, from the results of a compiled call, the PyTorch tensors that its trace ended with."""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np
import torch

from gradkiln.core import dim
from gradkiln.pytorch.sizes import Sized, size_of
from gradkiln.staging.python.authors import Author, author_of_class
from gradkiln.staging.python.places import is_built_in
from gradkiln.staging.stand_ins.base import is_stand_in
from gradkiln.staging.templates import Call, Maker, Outputs, is_immutable

INERT = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.finfo, torch.iinfo)
_CONTAINERS = (collections.OrderedDict, dict, list, tuple)


def _base_of(value: Any) -> type | None:
    """The built-in class that holds an object's contents, if the object can be built from its parts."""
    kind = type(value)
    if kind is torch.Size or kind in _CONTAINERS:
        return kind
    bases = [base for base in kind.__mro__ if is_built_in(base)]
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    is_written_by_users = author_of_class(kind) in (Author.USER, Author.GUEST) and not is_built_in(kind)
    return bases[0] if is_written_by_users and not has_slots and bases[0] in (*_CONTAINERS, object) else None


def _parts_of(value: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Its entries and its attributes."""
    base: Any = _base_of(value)
    entries = (
        () if base is object else base.items(value) if isinstance(value, dict) else enumerate(base.__iter__(value))
    )
    return dict(entries), dict(getattr(value, "__dict__", {}))


def leaves_of(value: Any, old: Container[int], around: tuple[int, ...] = ()) -> Iterator[Any]:
    """What new containers and objects hold, at any depth. One that holds itself counts as a leaf."""
    is_old = id(value) in old and not isinstance(value, tuple)
    if is_old or id(value) in around or isinstance(value, torch.Tensor) or not _base_of(value):
        yield value
        return
    for parts in _parts_of(value):
        for part in parts.values():
            yield from leaves_of(part, old, (*around, id(value)))


def is_bare(tensor: torch.Tensor) -> bool:
    """Whether it is nothing but its elements, as the results of compiled code are."""
    if type(tensor) is Sized:
        return vars(tensor).keys() <= Sized.__annotations__.keys()
    return type(tensor) is torch.Tensor and not vars(tensor)


def _is_a_number(value: Any) -> bool:
    """Whether it stands for one that differs from call to call."""
    return is_stand_in(value) and isinstance(value, int | float | np.generic)


def can_be_remade(value: Any, old: Container[int]) -> bool:
    kinds = (torch.Tensor, torch.SymInt, types.NoneType, *INERT)
    leaves = leaves_of(value, old)
    return all(
        isinstance(leaf, kinds) or id(leaf) in old or _is_a_number(leaf) or is_immutable(leaf) for leaf in leaves
    )


class Makers:
    """For values that `can_be_remade`. What is reached twice is made once for each call."""

    def __init__(self, old: Container[int], outputs: Outputs, for_tensor: Callable[[torch.Tensor], Maker]) -> None:
        self._old, self._outputs, self._for_tensor = old, outputs, for_tensor
        self.objects: dict[int, Maker] = {}

    def of(self, value: Any) -> Maker:
        if isinstance(value, torch.Tensor):
            return self._for_tensor(value)
        if _is_a_number(value):
            return self._outputs.template(value).fill
        if isinstance(value, torch.SymInt):
            return lambda call: dim.bind(size_of(value), call.sizes)
        if (id(value) in self._old and not isinstance(value, tuple)) or (base := _base_of(value)) is None:
            return lambda call: value
        if id(value) not in self.objects:
            entries, attributes = [{key: self.of(part) for key, part in own.items()} for own in _parts_of(value)]
            self.objects[id(value)] = functools.partial(_built, id(value), type(value), base, entries, attributes)
        return self.objects[id(value)]


def notes_of(call: Call) -> dict[Any, Any]:
    """What the link leaves after the results: the inputs by their paths, and the objects that have been built."""
    return call.results[-1]


def _built(key: int, kind: Any, base: Any, entries: dict[Any, Maker], attributes: dict[str, Maker], call: Call) -> Any:
    if key in notes_of(call):
        return notes_of(call)[key]
    values = [make(call) for make in entries.values()]
    made = notes_of(call)[key] = base.__new__(kind, values) if issubclass(base, tuple) else base.__new__(kind)
    if base is list:
        list.extend(made, values)
    for name, value in zip(entries, values) if issubclass(base, dict) else ():
        base.__setitem__(made, name, value)
    if attributes:
        vars(made).update({name: make(call) for name, make in attributes.items()})
    return made
