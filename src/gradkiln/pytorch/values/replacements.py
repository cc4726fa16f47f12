"""Functions written in C that ask nothing of their argument. For the length of a trace, others take their places."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gradkiln.pytorch.values.incoming import Incoming
from gradkiln.staging.python.places import Item
from gradkiln.staging.stand_ins.base import is_computed, is_stand_in

_from_numpy = torch.from_numpy
_TESTS: dict[Callable[[Any], bool], Callable[[Any], Any]] = {
    math.isfinite: lambda value: abs(value) < math.inf,
    math.isinf: lambda value: abs(value) == math.inf,
    math.isnan: lambda value: operator.ne(value, value),
}
"""Training loops check their loss with these. As comparisons they are branches, and need no value in Python."""


def _replaced_test(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def test(value: Any) -> bool:
        is_a_float = is_computed(value) and isinstance(value, float)
        is_one_element = isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() == 1
        return bool(_TESTS[original](value)) if is_a_float or is_one_element else original(value)

    return test


def _shared(incoming: Incoming, array: Any) -> torch.Tensor:
    return incoming.from_numpy(array) if is_stand_in(array) else _from_numpy(array)


@contextlib.contextmanager
def replacements(incoming: Incoming) -> Iterator[None]:
    watcher = incoming.ledger.watcher
    wanted: list[tuple[dict[str, Any], Any, Any]] = []
    if watcher.has_stand_ins:
        wanted.append((vars(torch), _from_numpy, lambda array: _shared(incoming, array)))
    if incoming.ledger.olds:
        wanted += [(vars(math), original, _replaced_test(original)) for original in _TESTS]
    # What the user or another thread's trace has replaced stays.
    made = [(home, original, own) for home, original, own in wanted if home[original.__name__] is original]
    for home, original, own in made:
        home[original.__name__] = own
    try:
        yield
    finally:
        for home, original, _ in made:
            home[original.__name__] = original
            if (place := watcher.reach.places.get((Item, (id(home), original.__name__)))) is not None:
                place.value = original
