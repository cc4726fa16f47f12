"""Elementwise functions that make no node for each step, where no step is needed afterwards.

Eagerly they run on NumPy. Under `jit` each is one node, which becomes one kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import context, pristine, setting
from gradkiln.core.dtypes import DType
from gradkiln.core.node import Node, Type, apply_many, constant, scalar
from gradkiln.core.primitive import Primitive
from gradkiln.core.shapes import broadcast_shapes

Formula = Callable[..., Sequence[Node]]


def _infer(*operands: Node, formula: Body) -> list[Type]:
    shape = broadcast_shapes("formula", *[operand.shape for operand in operands])
    return [(shape, output.dtype) for output in formula.outputs]


def _evaluate(*arrays: np.ndarray, formula: Body) -> list[np.ndarray]:
    with pristine(recording=0):
        return np.broadcast_arrays(*[node.value for node in formula(*map(constant, arrays))], *arrays)[
            : len(formula.outputs)
        ]  # type: ignore[return-value]


FORMULA = Primitive("formula", _infer, _evaluate, many=True)
"""`formula` is a body on single numbers. It has no derivative."""

_cached_scalar = functools.lru_cache(maxsize=64)(scalar)


def known_number(value: Any, dtype: DType) -> Node:
    """Every parameter of an eager step needs the same few numbers."""
    return _cached_scalar(value, dtype) if type(value) is float and value else scalar(value, dtype)


def formula(function: Formula) -> Formula:
    """Speed up a function that applies the same elementwise operations to its operands, whatever their shapes.

    The first operand is a node. The others are converted to its type, and may be Python floats.
    """

    def converting(first: Node, *others: Node) -> Sequence[Node]:
        return function(first, *[cast(other, first.dtype) for other in others])

    @functools.lru_cache(maxsize=256)
    def traced(*types: Type) -> Body:
        with pristine():
            return trace_body(types, converting)

    @functools.wraps(function)
    def call(*operands: Any) -> Sequence[Node]:
        dtype = operands[0].dtype
        nodes = [each if type(each) is Node else known_number(each, dtype) for each in operands]
        arrays = [node.value for node in nodes if type(node.value) is np.ndarray]
        if context.recording or context.observer is not None:
            return converting(*nodes)
        if len(arrays) < len(nodes):
            if context.scope is None or not context.scope.keeps_formulas:
                return converting(*nodes)
            with setting(detaching=False):
                body = traced(*[((), dtype)] * len(nodes))
                return apply_many(FORMULA, [cast(node, dtype) for node in nodes], {"formula": body})
        return list(map(constant, traced(*[(array.shape, array.dtype) for array in arrays]).evaluate(arrays)))

    return call
