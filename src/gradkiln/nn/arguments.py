"""Checks and conversions that layers and their functions share."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

from gradkiln.core.basics import require_real, reshape
from gradkiln.core.dtypes import DType, as_dtype, default_float, is_complex, is_float
from gradkiln.core.node import Node
from gradkiln.core.shapes import Shape
from gradkiln.primitives.control.host import check
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, wrap
from gradkiln.tensors.writing import mutate

SPATIAL_AXES = {1: "length", 2: "height, width", 3: "depth, height, width"}


def float_type(function: str, dtype: Any) -> DType:
    dtype = default_float() if dtype is None else as_dtype(function, dtype)
    if not is_float(dtype):
        raise TypeError(f"{function}: got type {dtype}, but parameters are floats; use gk.float32 or gk.float64")
    return dtype


def check_choice(function: str, name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ValueError(f"{function}: got {name}={value!r}; use one of {', '.join(map(repr, choices))}")


def check_fraction(function: str, name: str, value: Any) -> None:
    """A value that is only known at run time passes."""
    if not isinstance(value, Tensor) and not 0 <= value <= 1:
        raise ValueError(f"{function}: got {name}={value!r}; use a number from 0 to 1")


def refuse(function: str, remedy: str, **given: Any) -> None:
    """Raise for any of PyTorch's arguments that is set, where only its default (None or False) is supported."""
    for name, value in given.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{function}: {name}={value!r:.40} is not supported; {remedy}")


def whole_number(function: str, name: str, value: Any, least: int = 1) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{function}: got {name}={value!r}; use an integer") from None
    if number < least:
        raise ValueError(f"{function}: got {name}={number}; use {least} or more")
    return number


def per_axis(function: str, name: str, value: Any, rank: int, least: int = 1) -> tuple[int, ...]:
    """One integer, or one for each of `rank` axes."""
    values = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{function}: got {name}={value!r}; give one integer, or one for each of the {rank} axes")
    return tuple(whole_number(function, name, item, least) for item in values) * (rank // len(values))


def real_input(function: str, value: Any) -> Node:
    return require_real(function, node_of(function, value))


def float_input(function: str, value: Any, name: str = "input") -> Node:
    node = real_input(function, value)
    if not is_float(node.dtype):
        raise TypeError(f"{function}: got {node.dtype} {name}, but it needs floats; convert it with .astype('float32')")
    return node


def weight_for(function: str, name: str, value: Any, x: Node, shape: Shape | None = None) -> Node:
    """A weight that must have the type of the data `x`, and `shape` if that is given."""
    node = node_of(function, value)
    if node.dtype != x.dtype:
        require_real(function, x if is_complex(x.dtype) else node)
        model = f", or the model with .to(gk.{x.dtype})" if is_float(x.dtype) else ""
        raise TypeError(
            f"{function}: the input is {x.dtype}, but {name} is {node.dtype}; "
            f"convert the data with .astype('{node.dtype}'){model}"
        )
    if shape is not None and node.shape != shape:
        raise ValueError(f"{function}: {name} has shape {node.shape}, but an input of shape {x.shape} needs {shape}")
    return node


def number(function: str, value: Any, dtype: DType) -> Any:
    """A setting as node arithmetic takes it. In a compiled function a float may be a run-time `Scalar`."""
    return node_of(function, value, dtype) if isinstance(value, Tensor) else value


def along(vector: Node, axis: int, rank: int) -> Node:
    """A vector, ready to broadcast along one axis of `rank`."""
    return reshape(vector, vector.shape + (1,) * (rank - axis - 1))


def deliver(function: str, input: Any, result: Node, inplace: bool) -> Tensor:
    """The result as a new tensor, or with `inplace` as the new value of `input`."""
    if not inplace:
        return wrap(result)
    if not isinstance(input, Tensor):
        raise TypeError(f"{function}: inplace=True cannot change {type(input).__name__}; pass a tensor or leave it out")
    return mutate(function, input, result)


def require_within(function: str, name: str, x: Node, low: int, high: int, remedy: str) -> None:
    """Raise, now or when compiled code runs, if an element is out of range. NaN passes, to show in the result."""
    check(~((x < low) | (x > high)), f"{function}: the {name} has values outside [{low}, {high}]; {remedy}", ValueError)
