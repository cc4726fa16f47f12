"""The integer that `.item()` gives, such as a count of right answers. It stays a run-time value while it can."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from gradkiln.core.basics import cast
from gradkiln.core.context import context
from gradkiln.core.dtypes import float64, int64
from gradkiln.core.node import Node, scalar
from gradkiln.staging.stand_ins.base import is_live, is_stand_in, observed, shadow, stand_in
from gradkiln.staging.stand_ins.inputs import Inputs, Memory
from gradkiln.staging.stand_ins.kinds import Number
from gradkiln.tensors.operands import Scalar
from gradkiln.tensors.tensor import read, wrap

_SMALL = 2**31
"""Python's integers never overflow. Below this, neither do products in int64, and floats are exact."""
_EXACT = (operator.add, operator.sub, operator.mul)
_DIVISIONS = (operator.floordiv, operator.mod)
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_OTHERS = (operator.truediv, operator.pow, operator.lshift, operator.rshift, operator.and_, operator.or_, operator.xor)

Pin = Callable[[Node, int], None]
"""Makes a trace hold only for the calls in which the node has that value."""


class Item(Number, stands_for=int):
    __slots__ = ("_pin",)
    _pin: Pin

    def __index__(self) -> int:
        if is_live(self):
            self._pin(self.node(), self._value)
            object.__setattr__(self, "_memory", Memory(frozenset()))  # From here on it is only its value.
        return self._value

    __int__ = __index__

    def __hash__(self) -> int:
        return hash(pinned(self))

    def __neg__(self) -> Any:
        return _apply(operator.sub, 0, self)


def item(inputs: Inputs, value: int, node: Node, pin: Pin) -> Any:
    made = stand_in(inputs, value, wrap(cast(node, int64)), inputs.add_computed())
    object.__setattr__(made, "_pin", pin)
    return made


def pinned(value: Any) -> Any:
    return value.__index__() if type(value) is Item else value


def _is_small(value: Any) -> bool:
    """Of an `Item`, the trace then checks that it stays so."""
    if type(value) not in (int, Item) or abs(shadow(value)) >= _SMALL:
        return False
    if type(value) is Item and is_live(value):
        message = f"an integer from .item() must stay below {_SMALL}"
        value._inputs.scope.branches.assume((value.node() < _SMALL) & (value.node() > -_SMALL), message)
    return True


def _as_float(value: Any) -> Any:
    if type(value) is not Item or not is_live(value) or not _is_small(value):
        return pinned(value)
    return stand_in(value._inputs, float(value._value), wrap(value.node(float64), Scalar), value._memory)


def _apply(function: Callable[[Any, Any], Any], first: Any, second: Any) -> Any:
    operands = first, second
    if isinstance(second, torch.Tensor):
        return NotImplemented  # The tensor's own method is heard by the trace.
    own = next((part for part in operands if type(part) is Item and is_live(part)), None)
    if own is None or context.scope is not own._inputs.scope:
        return function(*map(pinned, operands))
    kinds = {part.__class__ for part in operands}
    if kinds == {int, float} or (kinds == {int} and function is operator.truediv):
        return function(*map(_as_float, operands))
    is_exact = function in _EXACT or (function in _DIVISIONS and type(second) is int and second > 0)
    if not (is_exact or function in _COMPARISONS) or not all(map(_is_small, operands)):
        return function(*map(pinned, operands))
    if function in _COMPARISONS:
        return observed(function, *operands)
    tensors = [wrap(part.node() if is_stand_in(part) else scalar(part, int64)) for part in operands]
    return item(own._inputs, function(*map(shadow, operands)), read(function(*tensors)), own._pin)


def _add_operators() -> None:
    def forward(function: Any) -> Callable[[Any, Any], Any]:
        return lambda self, other: _apply(function, self, other)

    def reflected(function: Any) -> Callable[[Any, Any], Any]:
        return lambda self, other: _apply(function, other, self)

    def on_the_value(function: Any) -> Callable[..., Any]:
        return lambda self, *others: function(pinned(self), *others)

    for function in (*_EXACT, *_DIVISIONS, *_OTHERS, *_COMPARISONS):
        name = function.__name__.rstrip("_")
        setattr(Item, f"__{name}__", forward(function))
        if function not in _COMPARISONS:
            setattr(Item, f"__r{name}__", reflected(function))
    for unary in (abs, divmod, round, operator.pos, operator.invert, math.floor, math.ceil, math.trunc):
        setattr(Item, f"__{unary.__name__}__", on_the_value(unary))


_add_operators()
