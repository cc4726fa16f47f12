"""Indices whose values PyTorch's C++ would read without any operation."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from gradkiln.pytorch.recorder import tensors_in
from gradkiln.pytorch.values.incoming import Incoming, is_float, is_integer, plain
from gradkiln.staging.stand_ins.base import is_live, is_stand_in, mapped

_SHORT_LIST = 32
"""PyTorch takes a shorter list that holds tensors for a tuple of indices."""


def _is_one_integer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.ndim and value.dtype in (torch.int32, torch.int64)


def _holds_tensors(value: Any) -> bool:
    return type(value) in (list, tuple) and next(tensors_in(value), None) is not None


def _is_basic(part: Any) -> bool:
    return not is_stand_in(part) and not isinstance(part, torch.Tensor | list | tuple | np.ndarray | bool)


def _converted(incoming: Incoming, part: Any, *, is_alone: bool) -> Any:
    """A part of an index, as a tensor if its value may differ from call to call."""
    if _holds_tensors(part):
        return incoming.from_data(torch.tensor, (part,), {})
    is_array = is_stand_in(part) and is_live(part) and isinstance(part, np.ndarray) and part.ndim > 0
    if (is_array and np.issubdtype(part.dtype, np.signedinteger)) or (is_alone and is_integer(part)):
        return incoming.tensor_for(part, torch.int64)
    return mapped(plain, part)


def index(incoming: Incoming, function: Any, tensor: torch.Tensor, given: Any, *value: Any) -> Any:
    """`function` is `Tensor.__getitem__`, or with a value `Tensor.__setitem__`."""
    is_many = type(given) is tuple or (_holds_tensors(given) and len(given) < _SHORT_LIST)
    parts = tuple(given) if is_many else (given,)
    positions = [at for at, part in enumerate(parts) if not _is_basic(part)]
    parts = tuple(_converted(incoming, part, is_alone=len(positions) == 1) for part in parts)
    if value and is_float(value[0]) and tensor.dtype in (torch.float32, torch.float64):
        value = (incoming.tensor_for(value[0], tensor.dtype),)
    value, habits = mapped(plain, value), incoming.ledger.tracer.habits
    is_one_position = len(positions) == 1 and _is_one_integer(parts[positions[0]]) and type(given) is not list
    if is_one_position and not (habits and habits.sure_effect):
        return _at_one_position(incoming, function, tensor, parts, positions[0], value)
    return function(tensor, type(given)(parts) if is_many else parts[0], *value)


def _at_one_position(incoming: Incoming, function: Any, tensor: torch.Tensor, parts: Any, at: int, value: Any) -> Any:
    """PyTorch takes the value of an integer tensor of rank 0 and makes a view. This gathers a copy."""
    before, after, ledger = parts[:at], parts[at + 1 :], incoming.ledger
    wider = (*before, parts[at].reshape(1), *after)
    kept = [part for part in (after if Ellipsis in before else before) if not isinstance(part, int | np.integer)]
    axis = -1 - len(kept) if Ellipsis in before else len(kept)
    if value:
        part = tensor[wider].squeeze(axis)
        given = value[0] if isinstance(value[0], torch.Tensor) else torch.full_like(part, value[0])
        given = given.reshape(given.shape[max(given.ndim - part.ndim, 0) :])  # PyTorch drops leading axes of size 1.
        return function(tensor, wider, given.to(part.dtype).expand(part.shape).unsqueeze(axis))
    result = function(tensor, wider).squeeze(axis)
    source = ledger.aside(ledger.touch, tensor)
    ledger.aside(ledger.touch, result).source = source, source.value
    return result
