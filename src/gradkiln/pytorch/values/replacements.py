"""Functions of whose calls no mode hears. For the length of a trace, others take their places."""

from __future__ import annotations

import contextlib
import math
import operator
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from gradkiln.pytorch import private
from gradkiln.pytorch.substitutes import encoder
from gradkiln.pytorch.values.incoming import Incoming
from gradkiln.staging.python.entries import ClassEntries
from gradkiln.staging.python.places import ClassAttribute, Item
from gradkiln.staging.python.reach import Reach
from gradkiln.staging.stand_ins.base import is_computed, is_stand_in

_lock, _this_thread = threading.Lock(), threading.local()
_from_numpy = torch.from_numpy
_TESTS: dict[Callable[[Any], bool], Callable[[Any], Any]] = {
    math.isfinite: lambda value: abs(value) < math.inf,
    math.isinf: lambda value: abs(value) == math.inf,
    math.isnan: lambda value: operator.ne(value, value),
}
"""Training loops check their loss with these. As comparisons they are branches, and need no value in Python."""
_ROOTS = types.SimpleNamespace(**vars(math) | {"sqrt": lambda value: value**0.5})
"""`math` for `SparseAdam`, which takes the root of a number that depends on its count of steps."""


def _replaced_test(original: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def test(value: Any) -> bool:
        is_a_float = is_computed(value) and isinstance(value, float)
        is_one_element = isinstance(value, torch.Tensor) and value.is_floating_point() and value.numel() == 1
        return bool(_TESTS[original](value)) if is_a_float or is_one_element else original(value)

    return test


def _shared(array: Any) -> torch.Tensor:
    return _this_thread.incoming.from_numpy(array) if is_stand_in(array) else _from_numpy(array)


@dataclass
class _Replacement:
    """An attribute that has another value for as long as any thread's trace wants that."""

    home: Any
    name: str
    value: Any
    original: Any
    users: int = 0

    def exchange_in(self, reach: Reach, old: Any, new: Any) -> None:
        """The watcher must not take it for a change that the function made."""
        for place in reach.places.values():
            if type(place) is ClassEntries and place.kind is self.home:
                place.value = [new if own is old else own for own in place.value]
            elif type(place) in (Item, ClassAttribute) and place.value is old and place.key == self.name:
                place.value = new


_made: dict[tuple[Any, str], _Replacement] = {}


@contextlib.contextmanager
def _replaced(reach: Reach, home: Any, name: str, value: Any) -> Iterator[None]:
    with _lock:
        own = _made.setdefault((home, name), _Replacement(home, name, value, vars(home)[name]))
        own.users += 1
        setattr(home, name, own.value)
    try:
        own.exchange_in(reach, own.original, own.value)
        yield
    finally:
        own.exchange_in(reach, own.value, own.original)
        with _lock:
            own.users -= 1
            if not own.users:
                setattr(home, name, _made.pop((home, name)).original)


@contextlib.contextmanager
def replacements(incoming: Incoming) -> Iterator[None]:
    watcher = incoming.ledger.watcher
    wanted: list[tuple[Any, Any, Any]] = [(torch.nn.TransformerEncoder, encoder.own_forward, encoder.forward)]
    if watcher.has_stand_ins:
        wanted.append((torch, _from_numpy, _shared))
    if incoming.ledger.olds:
        wanted += [(math, original, _replaced_test(original)) for original in _TESTS]
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, _this_thread, "incoming", getattr(_this_thread, "incoming", None))
        _this_thread.incoming = incoming
        for home, original, own in wanted:
            name = original.__name__
            if vars(home)[name] is original or (home, name) in _made:  # What the user has replaced stays.
                stack.enter_context(_replaced(watcher.reach, home, name, own))
        for home, name, own in [*private.without_dynamo(), (private.HOME_OF_SPARSE_ADAM, "math", _ROOTS)]:
            stack.enter_context(_replaced(watcher.reach, home, name, own))
        yield
