"""A group of parameters with the settings that they share."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from numbers import Real
from typing import Any

import numpy as np

from gradkiln.core.node import RunTimeValue, constant
from gradkiln.optim.numbers import shown, single_number
from gradkiln.tensors.alarms import WatchedList
from gradkiln.tensors.operands import Scalar
from gradkiln.tensors.stateful import Stateful
from gradkiln.tensors.tensor import Tensor, rebind, refuse_lost_derivative
from gradkiln.tensors.writing import assign

ENGINE_SETTINGS = ("foreach", "fused", "capturable", "differentiable")
"""With these PyTorch chooses among its implementations. They are kept, switched off, for state dicts."""

_NOT_NEGATIVE = ("lr", "eps", "weight_decay", "momentum", "alpha", "lr_decay", "initial_accumulator_value", "rho")
_MOMENTA = ("momentum", "betas")


def checked_setting(function: str, name: str, value: Any) -> Any:
    """The setting in its plain Python form, if it is in range."""
    if isinstance(value, Tensor):
        refuse_lost_derivative(f"{function}: {name}", value, "an update of your own, as in p - rate * g")
    if name in _NOT_NEGATIVE:
        number: Any = value.item() if hasattr(value, "item") and value.__class__ is not float else value
        if not isinstance(number, Real):
            raise TypeError(f"{function}: got {name}={value!r}; pass a number")
        if number < 0 or not number < math.inf:
            raise ValueError(f"{function}: got {name}={number}; it must be finite and not negative")
        if name == "rho" and not number <= 1:
            raise ValueError(f"{function}: got rho={number}; it must be at most 1")
        return number
    if name == "betas":
        if not isinstance(value, tuple | list) or len(value) != 2 or not all(0 <= beta < 1 for beta in value):
            raise ValueError(f"{function}: got betas={value!r}; pass two numbers, each at least 0 and below 1")
        return tuple(beta if isinstance(beta, RunTimeValue) else float(beta) for beta in value)
    if name == "differentiable" and value:
        raise ValueError(f"{function}: differentiable=True is not supported; write the update with gk.grad instead")
    if name in ENGINE_SETTINGS and value:
        raise ValueError(f"{function}: {name}=True is not supported; drop it, and put @gk.jit on the training step")
    return value


@functools.lru_cache(maxsize=256)
def _attribute(name: str) -> str:
    """Interned, as Python finds other names several times more slowly."""
    return sys.intern(f"setting {name}")


class ParamGroup(Stateful, MutableMapping[str, Any]):
    """One entry of `optimizer.param_groups`, used like a dict.

    The learning rate is a cell. Every other setting is an attribute, so a compiled step that read it sees a change.
    """

    # Once a schedule cycles it, the momentum is a cell too. Where there are betas, it is the first of them.
    cycled_momentum: Scalar | None = None

    def __init__(self, function: str, settings: Mapping[str, Any]) -> None:
        self._function = function
        self._names: tuple[str, ...] = ()
        self.rate = Scalar(0.0)
        self.update(settings)

    def __getitem__(self, name: str) -> Any:
        try:
            value = getattr(self, _attribute(name))
        except AttributeError:
            raise KeyError(name) from None
        if name in _MOMENTA and (cell := self._cell_in(name)) is not None:
            return (shown(cell), value[1]) if name == "betas" else shown(cell)
        return shown(self.rate) if name == "lr" else value

    def _cell_in(self, name: str) -> Scalar | None:
        cell = self.cycled_momentum
        return cell if cell is not None and (name == "betas" or "betas" not in self._names) else None

    def cycle_momentum(self, first: float) -> None:
        """Set the momentum, and from now on let it change without a new trace."""
        name, value = ("betas", (first, self["betas"][1])) if "betas" in self else ("momentum", first)
        if self.cycled_momentum is None:
            self.cycled_momentum = Scalar(first)
        self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name == "lr" and type(value) is float and 0 <= value < math.inf and "lr" in self._names:
            return rebind(self.rate, constant(np.array(value)))  # A schedule does this on every step.
        if name == "lr":
            rate = single_number(f"{self._function}: lr", value)
            if rate.value is not None:
                checked_setting(self._function, name, rate.value)
            assign(self.rate, rate)
            value = None
        else:
            value = checked_setting(self._function, name, value)
        if name in _MOMENTA and (cell := self._cell_in(name)) is not None:
            assign(cell, single_number(f"{self._function}: {name}", value[0] if name == "betas" else value))
            value = (None, value[1]) if name == "betas" else None
        attribute = _attribute(name)
        if not hasattr(self, attribute):
            self._names = (*self._names, name)
        elif _is_same(getattr(self, attribute), value):
            return
        setattr(self, attribute, value)

    def __delitem__(self, name: str) -> None:
        if name not in self._names:
            raise KeyError(name)
        delattr(self, _attribute(name))
        self._names = tuple(other for other in self._names if other != name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return repr(dict(self))

    # Comparing the contents would compare the parameters elementwise.
    __eq__ = object.__eq__
    __hash__ = object.__hash__


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_is_same, old, new))
    return old is new or (type(old) is type(new) and type(old) in (bool, int, float) and old == new)


def listed_parameters(function: str, given: Any) -> dict[str, list[Any]]:
    """A group's "params" entry, and its "param_names" if they came as `named_parameters()`."""
    if isinstance(given, set):
        raise TypeError(f"{function}: got a set of parameters, whose order changes from run to run; pass a list")
    entries = [given] if isinstance(given, Tensor) else list(given)
    named = bool(entries) and all(isinstance(entry, tuple) and len(entry) == 2 for entry in entries)
    parameters = [entry[1] for entry in entries] if named else entries
    for parameter in parameters:
        if not isinstance(parameter, Tensor):
            raise TypeError(f"{function}: can only train tensors, not {type(parameter).__name__}; pass parameters()")
        if not parameter.is_leaf:
            raise ValueError(
                f"{function}: a tensor of shape {parameter.shape} was computed from others, so backward() gives it no "
                "gradient; train those others, or take .detach().requires_grad_()"
            )
    return {"params": WatchedList(parameters), **({"param_names": [entry[0] for entry in entries]} if named else {})}
