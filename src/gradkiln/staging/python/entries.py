"""Guarding many dicts at once, as a PyTorch model needs: each of its modules has more than a dozen."""

from __future__ import annotations

import functools
import gc
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

from gradkiln.staging.python.authors import Author, author_of_class, guest_bases
from gradkiln.staging.python.namespace import Namespace, is_same
from gradkiln.staging.python.places import ClassAttribute, Contents, Item, Place, is_built_in

_DATA = (int, float, str, list, dict, set)


class Entries(Contents):
    """A dict's keys and values. Of the `skipped` keys only the presence counts."""

    def __init__(self, holder: dict[Any, Any], label: str, skipped: set[Any]) -> None:
        super().__init__(holder, None, label)
        self.skipped = skipped

    def before(self) -> dict[Any, Any]:
        half = len(self.value) // 2
        return dict(zip(self.value[:half], self.value[half:]))

    def has_changed(self) -> bool:
        return not _Snapshot(self).holds()

    def changes(self) -> list[Item] | None:
        """The entries that have other values, each with the one that it had. None if the keys differ."""
        before, found = self.before(), []
        if not _are_same([*self.holder], [*before]):
            return None
        for key, value in before.items():
            if key not in self.skipped and not is_same(dict.get(self.holder, key), value):
                found.append(item := Item(self.holder, key, key if type(key) is str else self.label))
                item.value = value
        return found


class ClassEntries(Entries):
    def __init__(self, kind: type) -> None:
        super().__init__(gc.get_referents(vars(kind))[0], kind.__name__, set())
        self.kind = kind

    def write(self, value: list[Any]) -> None:
        """A class's dict must not be written directly."""
        before = self.before()
        for name in [*self.holder.keys() - before.keys()]:
            delattr(self.kind, name)
        for name, own in before.items():
            if self.holder.get(name) is not own:
                setattr(self.kind, name, own)


def _are_same(now: list[Any], before: list[Any]) -> bool:
    return len(now) == len(before) and (all(map(operator.is_, now, before)) or all(map(is_same, now, before)))


class _Snapshot:
    def __init__(self, place: Entries) -> None:
        before = place.before()
        self.holder, self.keys = place.holder, [*before]
        self.tested = [key for key in before if key not in place.skipped] if place.skipped else None
        self.values = [*before.values()] if self.tested is None else [before[key] for key in self.tested]

    def holds(self) -> bool:
        holder = self.holder
        if not _are_same([*holder], self.keys):
            return False
        return _are_same(
            [*holder.values()] if self.tested is None else [holder[key] for key in self.tested], self.values
        )


class _Snapshots:
    """A dict whose version is as it was need not be compared."""

    def __init__(self, places: list[Entries], version_of: Callable[[Any], int]) -> None:
        self._snapshots, self._version_of = list(map(_Snapshot, places)), version_of
        self._holders = [place.holder for place in places]
        self._versions: list[Any] = [None] * len(places)

    def hold(self) -> bool:
        versions = [*map(self._version_of, self._holders)]
        if versions != self._versions:
            if not all(own.holds() for own, new, old in zip(self._snapshots, versions, self._versions) if new != old):
                return False
            self._versions = versions
        return True


def not_covered(places: list[Place], dicts: list[Entries]) -> list[Place]:
    """The places that still need tests of their own."""
    skipped = {id(getattr(own, "kind", own.holder)): own.skipped for own in dicts}

    def is_covered(place: Place) -> bool:
        if type(place) is ClassAttribute:
            holders = [
                base
                for base in place.holder.__mro__
                if not is_built_in(base) and author_of_class(base) is not Author.STANDARD
            ]
            return all(place.key not in skipped.get(id(base), [place.key]) for base in holders)
        return isinstance(place, Entries) or (
            type(place) is Item and place.key not in skipped.get(id(place.holder), [place.key])
        )

    return [place for place in places if not is_covered(place)] if dicts else places


def tests_of(places: list[Entries], version_of: Callable[[Any], int], names: Namespace) -> list[str]:
    empty = tuple(place.holder for place in places if not place.value)
    snapshots = _Snapshots([place for place in places if place.value], version_of)
    return [f"not {names.name(any)}({names.name(empty)})", f"{names.name(snapshots.hold)}()"]


def users_entries(holder: Any, own: dict[str, Any]) -> set[str]:
    """Of a guest's object, the counters, logs and the like that only the user's code would read, and by name."""
    known = frozenset[str]().union(*map(_names_in_class, guest_bases(type(holder))))
    return {name for name, value in own.items() if type(value) in _DATA and name not in known and name[:1] != "_"}


@functools.cache
def _names_in_class(kind: type) -> frozenset[str]:
    return frozenset(name for member in vars(kind).values() for name in _names_in(member))


def _names_in(member: Any) -> Iterator[str]:
    if type(member) is types.CodeType:
        yield from member.co_names
        for part in member.co_consts:
            yield from [part] if type(part) is str else _names_in(part)
    elif type(member) is types.FunctionType:
        yield from _names_in(member.__code__)
        yield from _names_in(vars(member).get("__wrapped__"))
    elif isinstance(member, property | staticmethod | classmethod):
        yield from _names_in(member.fget if isinstance(member, property) else member.__func__)
