"""Values that go from Python into tensors: lists, NumPy's arrays, and numbers that differ from call to call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradkiln.core.dtypes import float64
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import DTYPES, array_of
from gradkiln.pytorch.halves import HALVES
from gradkiln.pytorch.recorder import Recorder, tensors_in
from gradkiln.pytorch.sizes import real_of
from gradkiln.pytorch.values.integers import pinned
from gradkiln.staging.stand_ins.base import concrete, followed, is_live, is_stand_in, mapped, parts_of, shadow
from gradkiln.tensors.tensor import wrap

MAKE_TENSORS = ("tensor", "as_tensor", "asarray", "new_tensor", "new")
_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge")
_KEEP_DIGITS = ("mul", "div", "truediv", "lerp")
"""They do not round a number to the half type of their tensor."""
_CLAMPS = ("clamp", "clip")
_FILLS = ("full", "full_like", "new_full")
TAKE_TENSORS = frozenset([*_ARITHMETIC, "rsub", "lerp", "fill", "masked_fill", "where", "clamp_min", "clamp_max"])
"""For a number they take a tensor of rank 0 too, with the same meaning."""
ONE_OPERATION = frozenset(["add", "sub", "addcmul", "addcdiv", "clamp", "lerp", *_FILLS])
"""Each is the ATen operation of its name, whose rule takes run-time numbers."""


def stem_of(name: str) -> str:
    """As "mul" for `mul_`, `__rmul__` and `__imul__`."""
    stem = name.strip("_")
    return stem[1:] if name.startswith(("__r", "__i")) and stem[1:] in _ARITHMETIC else stem


def is_float(value: Any) -> bool:
    """Whether it stands for a float that compiled code takes or computes."""
    return is_stand_in(value) and is_live(value) and isinstance(value, float | np.float32)


def is_integer(value: Any) -> bool:
    return is_stand_in(value) and is_live(value) and isinstance(value, int | np.signedinteger)


def plain(value: Any) -> Any:
    """This call's value of a stand-in, on which the trace then depends."""
    return concrete(pinned(value))


def _as_pythons_float(value: Any) -> Any:
    """PyTorch makes no difference between NumPy's floats and Python's."""
    if is_float(value) and value.__class__ is not float:
        return followed(float, lambda _, own: wrap(own.node(float64)), value)
    return value


def _example(value: Any) -> Any:
    return shadow(value) if is_float(value) else plain(value)


class Incoming:
    def __init__(self, recorder: Recorder) -> None:
        self.recorder, self.ledger = recorder, recorder.ledger

    def tensor_for(self, own: Any, dtype: torch.dtype | None = None) -> torch.Tensor:
        """For a stand-in, in NumPy's type or this one."""
        node = own.node() if dtype is None else own.node(DTYPES[dtype])
        if not own._memory.is_known:
            concrete(own)
        return self.ledger.aside(self.ledger.made, np.asarray(shadow(own)), node)

    def from_data(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """The result of one of `MAKE_TENSORS`, which read nested lists without any operation. None for plain data."""
        at = int(function.__name__.startswith("new"))
        data = arguments[at] if len(arguments) > at else keywords.get("data", keywords.get("obj"))
        are_sizes = function.__name__ == "new" and not isinstance(data, list | tuple | np.ndarray)
        is_traced = any(isinstance(own, torch.Tensor | torch.SymInt) or is_stand_in(own) for own in parts_of(data))
        if isinstance(data, torch.Tensor) or are_sizes or not is_traced:
            return None
        others = {name: own for name, own in keywords.items() if name not in ("data", "obj")}
        with private.unrecorded():
            like = function(*real_of(arguments[:at]), mapped(shadow, real_of(data)), *arguments[at + 1 :], **others)
            is_shared = isinstance(data, np.ndarray) and np.may_share_memory(array_of(like), shadow(data))
        if is_shared:
            return self.from_numpy(data)
        return self._joined(data, like.dtype).requires_grad_(like.requires_grad)

    def _joined(self, part: Any, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(part, list | tuple):
            return torch.stack([self._joined(own, dtype) for own in part])
        if is_stand_in(part):
            return self.tensor_for(part, dtype)
        if isinstance(part, torch.Tensor):
            return part.detach().to(dtype).reshape(())
        return torch.scalar_tensor(part, dtype=dtype) if isinstance(part, int) else torch.tensor(part, dtype=dtype)

    def from_numpy(self, array: Any) -> torch.Tensor:
        """A tensor on a stand-in's memory. Neither may change afterwards, as the two are not tied."""
        if not is_live(array):
            return torch.as_tensor(concrete(array))
        tensor = self.tensor_for(array)
        self.ledger.aside(self.ledger.touch, tensor).lender = array, array.node()
        return tensor

    def with_numbers(self, call: Callable[..., Any], function: Any, arguments: Any, keywords: Any) -> Any:
        """A function of PyTorch's on stand-ins. `call(function, arguments, keywords)` takes it once they are gone."""
        name, stem = function.__name__, stem_of(function.__name__)
        arguments, keywords = mapped(_as_pythons_float, (arguments, keywords))
        tensors = [*tensors_in((*arguments, *keywords.values()))]
        is_recorded = torch.is_grad_enabled() and any(own.requires_grad for own in tensors)
        if stem in _FILLS and (filled := self._filled(function, arguments, keywords)) is not None:
            return filled
        if stem in _CLAMPS and is_recorded and arguments and arguments[0].dtype in DTYPES:
            # PyTorch's derivative would keep this call's numbers.
            bounds = [*arguments[1:], *keywords.values()]
            if all(own is None or isinstance(own, float | int) for own in bounds):
                convert = functools.partial(self._bound, arguments[0].dtype)
                return call(function, (arguments[0], *map(convert, arguments[1:])), mapped(convert, keywords))
        if stem in TAKE_TENSORS and tensors and len(arguments) <= 2 + (stem not in _ARITHMETIC):
            arguments = tuple(self._operand(own, stem, tensors) for own in arguments)
        is_one = stem in ONE_OPERATION or name.startswith(("_foreach_", "_fused_"))
        if not is_one or (is_recorded and stem not in _FILLS):
            return call(function, mapped(plain, arguments), mapped(plain, keywords))
        examples = mapped(_example, (arguments, keywords))
        self.recorder.substitutes = name, arguments, keywords
        try:
            return function(*examples[0], **examples[1])
        finally:
            if self.recorder.substitutes is not None:
                self.recorder.substitutes = None
                mapped(concrete, (arguments, keywords))

    def _bound(self, dtype: torch.dtype, value: Any) -> Any:
        return None if value is None else self._joined(value, dtype)

    def _operand(self, value: Any, stem: str, tensors: list[torch.Tensor]) -> Any:
        """A tensor in the place of a number, if that changes no type."""
        is_whole = is_integer(value) and stem != "pow"
        if not is_whole and not is_float(value):
            return value
        with private.unrecorded():
            dtypes = [torch.result_type(own, 1 if is_whole else 1.0) for own in real_of(tensors)]
            dtype = functools.reduce(torch.promote_types, dtypes)
            is_same_type = stem in _ARITHMETIC or all(own.dtype in (dtype, torch.bool) for own in tensors)
        if dtype in HALVES and stem in _KEEP_DIGITS:  # A tensor of rank 0 keeps them too, beside one with axes.
            is_alike = stem != "lerp" and all(own.ndim and own.dtype is dtype for own in tensors)
            return self.tensor_for(value, torch.float32) if is_alike else value
        is_wide = dtype.is_floating_point or dtype.is_complex or dtype is torch.int64
        return self.tensor_for(value, dtype) if is_same_type and is_wide and dtype in DTYPES else value

    def _filled(self, function: Any, arguments: Any, keywords: Any) -> Any:
        """As for `torch.full((rows,), step)`. None unless the value is a run-time integer."""
        if len(arguments) != 2 + (function.__name__ == "new_full") or not is_integer(arguments[-1]):
            return None
        blank = function(*mapped(plain, arguments[:-1]), 0, **mapped(plain, keywords))
        if blank.dtype not in (torch.int64, torch.float32, torch.float64) or blank.requires_grad:
            return None
        return blank.copy_(self.tensor_for(arguments[-1]))
