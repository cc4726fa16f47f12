"""Python's operators on tensors, and writing a result back in place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.dim import Dim
from gradkiln.core.dtypes import DType, float32, float64, is_half
from gradkiln.core.node import Node, apply, scalar
from gradkiln.core.primitive import Primitive
from gradkiln.functions import elementwise, products
from gradkiln.primitives.elementwise import arithmetic
from gradkiln.tensors.operands import Parameter
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.tensors.writing import mutate

Method = Callable[[Tensor, Any], Tensor]

_OPERANDS = (Tensor, float, int, np.ndarray, np.generic, list, tuple, range, Dim, complex)

_BINARY: dict[str, tuple[str, elementwise.Binary, Primitive | None]] = {
    "add": ("+", elementwise.add, arithmetic.add),
    "sub": ("-", elementwise.subtract, arithmetic.subtract),
    "mul": ("*", elementwise.multiply, arithmetic.multiply),
    "truediv": ("/", elementwise.divide, arithmetic.divide),
    "floordiv": ("//", elementwise.floor_divide, None),
    "mod": ("%", elementwise.remainder, None),
    "pow": ("**", elementwise.pow, None),
    "matmul": ("@", products.matmul, None),
    "and": ("&", elementwise.bitwise_and, None),
    "or": ("|", elementwise.bitwise_or, None),
    "xor": ("^", elementwise.bitwise_xor, None),
    "lshift": ("<<", elementwise.bitwise_left_shift, None),
    "rshift": (">>", elementwise.bitwise_right_shift, None),
}
COMPARISONS = {
    "eq": elementwise.equal,
    "ne": elementwise.not_equal,
    "lt": elementwise.less,
    "le": elementwise.less_equal,
    "gt": elementwise.greater,
    "ge": elementwise.greater_equal,
}


@functools.lru_cache(maxsize=512)
def _number(value: float, dtype: DType) -> Node:
    """Not for zeros: 0.0 and -0.0 would share an entry."""
    return scalar(value, dtype)


def _general(function: elementwise.Binary, reflected: bool = False) -> Method:
    def method(self: Tensor, other: Any, /) -> Tensor:
        if not isinstance(other, _OPERANDS) and not hasattr(other, "__array__"):
            return NotImplemented
        return function(other, self) if reflected else function(self, other)

    return method


def _operator(function: elementwise.Binary, primitive: Primitive | None, reflected: bool) -> Method:
    general = _general(function, reflected)
    if primitive is None:
        return general

    def method(self: Tensor, other: Any, /) -> Tensor:
        # Floats of one type, or with a Python number, need no promotion.
        kind = type(self)
        if kind is Tensor or kind is Parameter:
            own, kind = read(self), type(other)
            dtype = own.dtype
            if dtype is float32 or dtype is float64:
                if kind is Tensor or kind is Parameter:
                    node = read(other)
                    if node.dtype is dtype:
                        return wrap(apply(primitive, (node, own) if reflected else (own, node)))
                elif (kind is float or kind is int) and other:
                    node = _number(other, dtype)
                    return wrap(apply(primitive, (node, own) if reflected else (own, node)))
        return general(self, other)

    return method


def store(function: str, x: Tensor, result: Tensor, *, augmented: bool = False) -> Tensor:
    """Write `result` into `x`, whose shape and type must be able to hold it."""
    node, (shape, dtype) = read(result), read(x).type
    if node.shape != shape:
        raise ValueError(f"{function}: a result of shape {node.shape} does not fit in {shape}; assign it to a new name")
    if node.dtype != dtype and not np.can_cast(node.dtype, float32 if is_half(dtype) else dtype, "same_kind"):
        raise TypeError(f"{function}: a result of {node.dtype} does not fit in {dtype}; convert with astype first")
    return mutate(function, x, cast(node, dtype), augmented=augmented)


def _augmented(symbol: str, operator: Method) -> Method:
    def method(self: Tensor, other: Any, /) -> Tensor:
        result = operator(self, other)
        return result if result is NotImplemented else store(symbol, self, result, augmented=True)

    return method


def _divmod(self: Tensor, other: Any, /) -> tuple[Tensor, Tensor]:
    return self // other, self % other


def _reflected_divmod(self: Tensor, other: Any, /) -> tuple[Tensor, Tensor]:
    return other // self, other % self


def _contains(self: Tensor, value: Any, /) -> bool:
    return bool((self == value).any())


def operators() -> dict[str, Callable[..., Any]]:
    """The special methods of `Tensor`, by name."""
    methods: dict[str, Callable[..., Any]] = {
        "__neg__": elementwise.negative,
        "__pos__": elementwise.positive,
        "__abs__": elementwise.abs,
        "__invert__": elementwise.bitwise_invert,
        "__round__": elementwise.round,
        "__divmod__": _divmod,
        "__rdivmod__": _reflected_divmod,
        "__contains__": _contains,
    }
    for name, (symbol, function, primitive) in _BINARY.items():
        methods[f"__{name}__"] = _operator(function, primitive, reflected=False)
        methods[f"__r{name}__"] = _operator(function, primitive, reflected=True)
        methods[f"__i{name}__"] = _augmented(f"{symbol}=", methods[f"__{name}__"])
    return methods | {f"__{name}__": _general(function) for name, function in COMPARISONS.items()}
