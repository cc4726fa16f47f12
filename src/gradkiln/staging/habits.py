"""What the earlier traces of a function have shown, which the next one starts from."""

from __future__ import annotations

from collections.abc import Container, Hashable
from typing import Any

import numpy as np

from gradkiln.core.dtypes import is_float
from gradkiln.staging.arguments import is_run_time_number
from gradkiln.staging.python.namespace import is_same
from gradkiln.staging.python.places import Place
from gradkiln.staging.python.walk import ATOMS

_MOST_ENTRIES = 32
_TRACES_BETWEEN_TRIALS = 8
_MOST_FLOATS = 10_000
"""Beyond this many, the floats that were seen are forgotten: their holders are being made anew all the time."""


def is_float_value(value: Any) -> bool:
    return is_run_time_number(value) and is_float(np.dtype(type(value)))


def _is_flat(entries: tuple[Any, ...]) -> bool:
    others = [entry for entry in entries if not is_float_value(entry)]
    return len(others) < len(entries) <= _MOST_ENTRIES and all(type(entry) in ATOMS for entry in others)


class Unrepeatable(Exception):
    """Gives up a trace for one that serves its own call alone. Its arguments are the action and the remedy."""


class Habits:
    def __init__(self) -> None:
        self.had_effects = False  # The last trace had, so the next need not look closely.
        self.needs_real_values = False  # Some code that it calls refuses stand-ins.
        self.real: Container[int] = set()  # The positions of the arguments that get no stand-in.
        self.sure_effect: tuple[str, str] | None = None  # An action and its remedy: the next trace serves one call.
        self.guests_places: dict[Hashable, Any] = {}  # What the guest remembers of them.
        self._real_traces = 0
        self._floats: dict[Hashable, Any] = {}
        self._changing: set[Hashable] = set()

    def reconsider(self) -> None:
        """Before a trace. Stand-ins get another trial now and then, since what refused them may run only rarely."""
        if self.real and not self.had_effects:
            if self._real_traces % _TRACES_BETWEEN_TRIALS == 0:
                self.needs_real_values, self.real = False, set()
            self._real_traces += 1

    def keeps_changing(self, place: Place) -> bool:
        """Whether the place holds a float, or a tuple with floats, that has been another before."""
        value = place.value
        if not (is_float_value(value) or (issubclass(type(value), tuple) and _is_flat(value))):
            return False
        floats = tuple(filter(is_float_value, value)) if isinstance(value, tuple) else value
        if len(self._floats) > _MOST_FLOATS:
            self._floats.clear()
        if not is_same(self._floats.setdefault(place.identity, floats), floats):
            self._changing.add(place.identity)
        return place.identity in self._changing and not self.needs_real_values
