"""Numbers that change from step to step. They live in cells, so that changing one compiles nothing again."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gradkiln.core.basics import cast, reshape
from gradkiln.core.dtypes import DType, float64
from gradkiln.core.formula import known_number
from gradkiln.core.node import Node, stop_gradient
from gradkiln.primitives.elementwise.transcendental import power, sqrt
from gradkiln.tensors.operands import Scalar, node_of
from gradkiln.tensors.tensor import read, refuse_lost_derivative, wrap
from gradkiln.tensors.writing import assign

Number = float | Node
"""A Python float where the value is known, which keeps eager steps quick, and a float64 node in a trace."""


def number_in(cell: Any) -> Number:
    node = read(cell)
    return node if node.value is None else node.value.item()


def as_node(number: Number, dtype: DType = float64) -> Node:
    return cast(number, dtype) if isinstance(number, Node) else known_number(number, dtype)


def single_number(function: str, value: Any) -> Node:
    """A user's number or one-element tensor as a float64 node of rank 0."""
    if isinstance(value, Node):
        return value
    if isinstance(value, str):
        raise TypeError(f"{function}: got the text {value!r}; pass a number")
    node = node_of(function, value, float64)
    if any(size != 1 for size in node.shape):
        raise ValueError(f"{function}: got shape {node.shape}; pass one number")
    refuse_lost_derivative(function, wrap(node), "an update of your own, as in p - rate * g")
    return stop_gradient(reshape(node, ()))


def shown(cell: Scalar, kind: Callable[[float], Any] = float) -> Any:
    """What users see of a cell: a Python number, or in a trace a `Scalar` that stands for it."""
    number = number_in(cell)
    return wrap(number, Scalar) if isinstance(number, Node) else kind(number)


def cell_property(name: str, kind: Callable[[float], Any] = float) -> Any:
    """An attribute that reads and writes the cell in the attribute `_name`."""
    return property(
        lambda self: shown(getattr(self, f"_{name}"), kind),
        lambda self, value: assign(getattr(self, f"_{name}"), single_number(name, value)),
    )


def raised(base: Number, exponent: Number) -> Number:
    return power(base, exponent) if isinstance(base, Node) or isinstance(exponent, Node) else base**exponent


def square_root(number: Number) -> Number:
    return sqrt(number) if isinstance(number, Node) else math.sqrt(number)
