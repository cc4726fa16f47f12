"""Elementwise functions that run on NumPy without making a node for each step, where no step is needed afterwards."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.body import Body, trace_body
from gradkiln.core.context import context, pristine
from gradkiln.core.node import Node, Type, constant, scalar

Formula = Callable[..., Sequence[Node]]

known_number = functools.lru_cache(maxsize=64)(scalar)
"""Every parameter of an eager step needs the same few numbers."""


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
        if not context.recording and context.observer is None:
            arrays = [each.value if type(each) is Node else known_number(each, dtype).value for each in operands]
            types = [(array.shape, array.dtype) for array in arrays if type(array) is np.ndarray]
            if len(types) == len(arrays):
                return list(map(constant, traced(*types).evaluate(arrays)))
        return converting(*[each if type(each) is Node else known_number(each, dtype) for each in operands])

    return call
