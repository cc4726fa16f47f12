"""PyTorch's optimisers do part of their arithmetic on Python floats, which they take from tensors."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from gradkiln.core.basics import where
from gradkiln.core.dtypes import float64, int64
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.pytorch import private
from gradkiln.pytorch.values.integers import Pin, item
from gradkiln.staging.python.places import Item, Place
from gradkiln.staging.stand_ins.base import followed, is_computed
from gradkiln.staging.trace import Lifted
from gradkiln.tensors.operands import Scalar, node_of
from gradkiln.tensors.tensor import read, wrap

if TYPE_CHECKING:
    from gradkiln.staging.tracer import Tracer


class Counters:
    """Each parameter has a count of steps. Equal counts share a stand-in, and with it all that follows from it."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._by_value: dict[float, Any] = {}

    def shared(self, own: Any) -> Any:
        first = self._by_value.setdefault(own._value, own)
        if first is not own:
            message = "the parameters' counts of steps must stay as far apart as they were"
            self._tracer.branches.assume(equal(own.node(), first.node()), message)
        return first


def lift_counts(tracer: Tracer, place: Place, pin: Pin) -> None:
    """If the place has the state of a `SparseAdam`, which counts in Python's integers: make those run-time inputs."""
    reach = tracer.watcher.reach
    if not any(
        issubclass(type(own), torch.optim.SparseAdam) and vars(own) is place.holder for own in reach.seen.values()
    ):
        return
    for state in place.value.values():
        count = Item(state, "step", "step")
        if type(count.value) is int and id(state) not in reach.seen and (Item, count.identity) not in reach.places:
            _, tensor = tracer.add_input(Lifted(count, None, count.value), (), int64)
            reach.guard(count)
            reach.lifted[count] = state["step"] = item(tracer.inputs, count.value, read(tensor), pin)
            tracer.watcher.has_stand_ins = True


def _extreme(built_in: Callable[..., Any], *values: Any, **keywords: Any) -> Any:
    """`max` or `min`, without a branch. There would be one for each parameter."""
    if keywords or len(values) != 2 or not any(map(is_computed, values)):
        return built_in(*values, **keywords)

    def graph(result: Any, first: Any, second: Any) -> Any:
        first, second = node_of("max", first, float64), node_of("max", second, float64)
        return wrap(where(second > first if built_in is max else second < first, second, first), Scalar)

    return followed(lambda *numbers: float(built_in(*numbers)), graph, *values)


@contextlib.contextmanager
def branchless_extremes() -> Iterator[None]:
    homes = [vars(sys.modules[name]) for name in private.OPTIMIZERS_WITH_EXTREMES if name in sys.modules]
    homes = [home for home in homes if "max" not in home]
    for home in homes:
        home.update(max=functools.partial(_extreme, max), min=functools.partial(_extreme, min))
    try:
        yield
    finally:
        for home in homes:
            del home["max"], home["min"]
