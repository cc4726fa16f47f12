"""Values that go from a tensor to Python."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from gradkiln.core.basics import cast, reshape
from gradkiln.core.context import user_source
from gradkiln.core.dtypes import float64
from gradkiln.core.node import Node, constant
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.pytorch import private
from gradkiln.pytorch.arrays import DTYPES
from gradkiln.pytorch.ledger import Ledger, NeedsTheWholeTrace
from gradkiln.pytorch.recorder import tensors_in
from gradkiln.pytorch.sizes import real_of
from gradkiln.pytorch.values.integers import item
from gradkiln.pytorch.values.optimizers import Counters
from gradkiln.staging.branches import MOST_PATHS
from gradkiln.staging.habits import Habits
from gradkiln.staging.stand_ins.base import stand_in
from gradkiln.tensors.operands import Scalar
from gradkiln.tensors.tensor import wrap

_MAY_WRITE = ("numpy", "__array__", "__dlpack__", "apply_", "map_", "map2_")
_GIVE_NUMBERS = ("item", "__int__", "__index__", "tolist")
READERS = frozenset(
    [*_MAY_WRITE, *_GIVE_NUMBERS, "__bool__", "__float__", "__complex__", "__format__", "__repr__"]
    + ["__reduce_ex__", "__deepcopy__", "share_memory_"]
)
"""The methods that read a tensor's memory without any operation."""
_MOST_INTEGERS = MOST_PATHS // 2
"""Integers that Python takes make this many paths, which leaves room for branches. Then PyTorch runs the call."""
_OUTSIDE = "return the tensor and read it outside"


@dataclass
class _Integers:
    """Those that the traces of one function have taken, each with its line, and how many traces took a new one."""

    seen: set[Hashable] = field(default_factory=set)
    paths: int = 0


_integers: weakref.WeakKeyDictionary[Habits, _Integers] = weakref.WeakKeyDictionary()


def calling_module() -> str:
    frame: Any = sys._getframe(1)
    while (name := str(frame.f_globals.get("__name__"))).startswith("gradkiln."):
        frame = frame.f_back
    return name


class Outgoing:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger, self.tracer = ledger, ledger.tracer
        self._counters = Counters(self.tracer)
        self._is_a_new_path = False

    def read(self, function: Callable[..., Any], name: str, arguments: Any, keywords: Any) -> Any:
        """Call one of the `READERS`."""
        tensor, ledger = arguments[0], self.ledger
        if private.is_functorch_tensor(tensor) or tensor.dtype not in DTYPES:
            return function(*arguments, **keywords)
        with private.unrecorded():
            value = function(*real_of(arguments), **keywords)
        node = ledger.aside(ledger.node_of, tensor)
        if node.value is not None and name not in _MAY_WRITE:
            return value
        if isinstance(value, bool):
            return self.tracer.branches.decide(node, value)
        if name == "item" and not tensor.is_complex() and (number := self._stand_in(tensor, value)) is not None:
            return number
        if name in _GIVE_NUMBERS and not (tensor.is_floating_point() or tensor.is_complex()):
            ledger.aside(self.pin_for_python, node, ledger.aside(ledger.value_of, tensor))
        else:
            ledger.note("needs a tensor's value in Python", _OUTSIDE)
        if name in _MAY_WRITE:
            ledger.aside(ledger.before_writing, tensor)
        return value

    def _stand_in(self, tensor: torch.Tensor, value: float) -> Any:
        """For what `.item()` gives. None if the caller must have the number itself."""
        tracer, caller = self.tracer, calling_module()
        if caller.partition(".")[0] == "torch":
            if isinstance(value, int):  # It is a size.
                return None
        elif (tracer.habits is not None and tracer.habits.needs_real_values) or tensor.dtype is torch.uint64:
            return None
        else:
            tracer.watcher.has_stand_ins = True
        node = reshape(self.ledger.aside(self.ledger.crossing, tensor), ())
        if isinstance(value, int):
            return item(tracer.inputs, value, node, self.pin_for_python)
        number = stand_in(tracer.inputs, value, wrap(cast(node, float64), Scalar), tracer.inputs.add_computed())
        return self._counters.shared(number) if caller == "torch.optim.optimizer" and value.is_integer() else number

    def pin_for_python(self, node: Node, value: Any) -> None:
        if self.ledger.is_on_trial:  # The trial's guards are dropped, and the integer would stay a constant.
            raise NeedsTheWholeTrace
        value = np.asarray(value, node.dtype)
        if (habits := self.tracer.habits) is not None:
            known, key = _integers.setdefault(habits, _Integers()), (user_source(), value.tobytes())
            if key not in known.seen and not self._is_a_new_path:
                known.paths, self._is_a_new_path = known.paths + 1, True
            if known.paths > _MOST_INTEGERS:
                return self.ledger.note(
                    "takes ever new integers from a tensor", f"compute on the tensor, or {_OUTSIDE}"
                )
            known.seen.add(key)
        self.tracer.branches.pin(equal(node, constant(value)), "an integer")

    def pin_integers(self, values: Any, what: str) -> None:
        """PyTorch's C++ is about to read the memory of the integer tensors among these."""
        for tensor in tensors_in(values):
            is_whole = not (tensor.is_floating_point() or tensor.is_complex())
            if is_whole and (node := self.ledger.node_of(tensor)).value is None:
                self.tracer.branches.pin(equal(node, constant(self.ledger.value_of(tensor))), what)
