"""Run-time sizes as PyTorch sees them: symbolic integers, and tensors whose shapes hold those."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch

from gradkiln.core import dim
from gradkiln.core.context import context, setting
from gradkiln.core.dim import Dim, UndecidableError, exposed, plain
from gradkiln.core.shapes import Shape
from gradkiln.pytorch.arrays import memory_order, signs_of
from gradkiln.pytorch.memory import View
from gradkiln.pytorch.private import Symbol, Wrapper, with_signs


def _is_certain(question: Callable[[], bool]) -> bool:
    try:
        with setting(sizes=None):
            return question()
    except UndecidableError:
        return False


class Size(torch.SymInt):
    """What the user's code gets. It passes for an `int`, as our own run-time sizes do."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    def __getattr__(self, name: str) -> Any:
        return getattr(exposed(self.node.value), name)


def symbol_for(size: Any) -> Any:
    if not isinstance(size, Dim):
        return size
    return Size(Symbol(plain(size), dim.bind(size, context.sizes.sizes), _is_certain))


def size_of(value: Any) -> Any:
    """The inverse, for any argument."""
    return value.node.value if isinstance(value, torch.SymInt) else value


def _delegated(name: str) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        own, *others = [exposed(size_of(operand)) for operand in operands]
        return symbol_for(getattr(own, name)(*others))

    return method


def _add_operators() -> None:
    binary = ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "divmod", "lshift", "rshift", "and", "or")
    others = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "bool", "hash", "repr", "format", "round")
    for name in (*binary, *[f"r{name}" for name in binary], *others):
        setattr(Size, f"__{name}__", _delegated(f"__{name}__"))
    Size.__float__ = lambda self: float(operator.index(self))


_add_operators()


class Sized(Wrapper):
    """`real_` has this call's elements, and `view_` is what it stands for."""

    real_: torch.Tensor
    view_: View


def sized(real: torch.Tensor, view: View, shape: Shape) -> Sized:
    """Its strides have the order and the gaps of the real ones, which is all that PyTorch decides by."""
    strides: list[Any] = [0] * real.ndim
    stride: Any = 1
    expected = 1
    for axis in reversed(memory_order(real.stride())):
        if type(shape[axis]) is int and shape[axis] == 1:
            strides[axis] = stride
        elif real.stride(axis):
            strides[axis] = stride * (1 if real.stride(axis) == expected else 2)
            stride, expected = strides[axis] * shape[axis], real.stride(axis) * real.shape[axis]
    made = Sized.make([*map(symbol_for, shape)], [*map(symbol_for, strides)], real.dtype)
    made.real_, made.view_ = real, view
    return with_signs(made, signs_of(real))


def real_of(value: Any) -> Any:
    """An argument as this call has it."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(real_of, value))
    if kind is Sized:
        return value.real_
    return value.node.hint if isinstance(value, torch.SymInt | torch.SymBool) else value
