"""The changes to Python's state that each call can repeat: new tensors and floats in the places of old, and flags."""

from __future__ import annotations

from typing import Any

import torch

from gradkiln.pytorch import private
from gradkiln.staging.python.entries import Entries
from gradkiln.staging.python.places import Contents, Field, Item, Place
from gradkiln.staging.python.watcher import Watcher
from gradkiln.staging.stand_ins.base import is_computed, is_stand_in, shadow


class Assignments:
    """`values` has each place with what the function left there."""

    def __init__(self, watcher: Watcher, *, is_for_a_file: bool) -> None:
        self.values: list[tuple[Place, Any]] = []
        self._watcher, self._reach, self._is_for_a_file = watcher, watcher.reach, is_for_a_file
        self._inputs: dict[Place, Any] = {}

    def _is_repeatable(self, place: Place) -> bool:
        before, value = place.value, place.read()
        if type(before) is bool is type(value):  # A file has no guards, which a flag of any other kind needs.
            return not self._is_for_a_file or place.key == "training"
        if place not in self._reach.lifted:
            return False
        if is_stand_in(self._reach.lifted[place]):  # As in `total += loss.item()`.
            return is_computed(value) and isinstance(value, type(before) if type(before) is int else float)
        parts = value if type(value) is tuple else [value]
        is_alike = self._reach.lifted[place] is before and type(value) in (type(before), private.Wrapper)
        return is_alike and all(isinstance(own, torch.Tensor) for own in parts)

    def _has_changed(self, place: Place) -> bool:
        lifted = self._reach.lifted
        return place.read() is not lifted[place] if place in lifted else place.has_changed()

    def find(self) -> None:
        places, replayed = self._reach.places, self._watcher.replayed
        for place in list(places.values()):
            if type(place) in (Entries, Item, Field) and self._has_changed(place):
                changes: Any = place.changes() if isinstance(place, Entries) else [place]
                if changes is not None and all(map(self._is_repeatable, changes)):
                    replayed.add(place)
                    self.values += [(own, own.read()) for own in changes]
        self._inputs = {place: self._reach.lifted[place] for place, _ in self.values if place in self._reach.lifted}
        for place in places.values():  # Each entry of a short list or dict has a place of its own.
            if type(place) is Contents and place.is_itemized and self._has_the_same_keys(place):
                keys = range(len(place.holder)) if isinstance(place.holder, list) else place.holder
                changed = [*filter(self._has_changed, [places[Item, (id(place.holder), key)] for key in keys])]
                if changed and replayed.issuperset(changed):
                    replayed.add(place)

    @staticmethod
    def _has_the_same_keys(place: Contents) -> bool:
        if isinstance(place.holder, list):
            return len(place.holder) == len(place.value)
        return [*place.holder] == place.value[: len(place.value) // 2]

    def are_all(self) -> bool:
        """Whether nothing else has changed, nor any of these since they were found."""
        others = [place for place in self._reach.places.values() if place not in self._watcher.replayed]
        return all(place.read() is value for place, value in self.values) and not any(map(self._has_changed, others))

    def keep_inputs(self) -> None:
        """The watcher takes a float that was assigned for a constant, as it cannot repeat the assignment itself."""
        self._reach.lifted.update(self._inputs)

    def let_stand(self) -> None:
        """The trace serves its own call alone, so Python's state keeps this call's floats."""
        for place, value in self.values:
            place.write(shadow(value))

    def undo(self) -> None:
        for place, _ in self.values:
            place.write(place.value)

    def close(self, *, keeps_values: bool) -> None:
        """The watcher holds the guest, and a circle would keep models alive."""
        del self._watcher, self._reach, self._inputs
        self.values = self.values if keeps_values else []
