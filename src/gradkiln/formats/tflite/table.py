"""The table of operators, and what each one is given."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tflite

from gradkiln.core.basics import cast
from gradkiln.core.dtypes import float32, is_float, is_integer
from gradkiln.core.node import Node, constant
from gradkiln.formats.ports import UnsupportedError
from gradkiln.formats.tflite.file import Slot, names_of, require
from gradkiln.primitives.elementwise.arithmetic import maximum, minimum
from gradkiln.primitives.quantized.grids import UNBOUNDED, Bounds, Grid, Quantized

Function = TypeVar("Function", bound=Callable[..., Any])

_ACTIVATIONS = names_of(tflite.ActivationFunctionType)
_BOUNDS = {"NONE": UNBOUNDED, "RELU": (0.0, np.inf), "RELU6": (0.0, 6.0), "RELU_N1_TO_1": (-1.0, 1.0)}
_MOST_NUMBERS = 4096


class Call(NamedTuple):
    """One operator of the file, with its operands."""

    nodes: Sequence[Node | None]
    inputs: Sequence[Slot | None]
    outputs: Sequence[Slot]
    options: dict[str, Any]

    def has(self, position: int) -> bool:
        return position < len(self.nodes) and self.nodes[position] is not None

    def operand(self, position: int) -> tuple[Node, Slot]:
        require(self.has(position), f"it lacks input {position}")
        return self.nodes[position], self.inputs[position]  # type: ignore[return-value]

    def node(self, position: int = 0) -> Node:
        """As it is stored."""
        return self.operand(position)[0]

    def real(self, position: int = 0) -> Node:
        """What it stands for."""
        node, slot = self.operand(position)
        if not len(slot.scales):
            return node
        along = (-1, *[1] * (node.ndim - 1 - slot.axis)) if len(slot.scales) > 1 else ()
        arrays = np.resize(slot.zeros, len(slot.scales)), slot.scales
        zeros, scales = (constant(array.astype(float32).reshape(along)) for array in arrays)
        return (cast(node, float32) - zeros) * scales

    def quantized(self, position: int = 0) -> Quantized:
        node, slot = self.operand(position)
        require(slot.grid, f"its input {position} must have one scale")
        return Quantized(node, slot.grid)  # type: ignore[arg-type]

    def numbers(self, position: int) -> Any:
        """An operand that decides a shape, as Python's."""
        node = self.node(position)
        if node.value is None:
            raise UnsupportedError(f"its input {position} decides a shape, but is computed from the model's inputs")
        require(
            is_integer(node.dtype) and node.value.size <= _MOST_NUMBERS, f"its input {position} is not a few integers"
        )
        return node.value.tolist()

    def axes(self, position: int, rank: int) -> list[int]:
        axes = np.ravel(self.numbers(position)).tolist()
        require(all(-rank <= axis < rank for axis in axes), f"it has the axes {axes} for {rank}")
        return [axis % rank for axis in axes]

    @property
    def grid(self) -> Grid:
        require(self.outputs[0].grid, "its result must have one scale")
        return self.outputs[0].grid  # type: ignore[return-value]

    @property
    def bounds(self) -> Bounds:
        name = _ACTIVATIONS.get(self.options.get("fused_activation_function", 0), "unknown")
        if name not in _BOUNDS:
            raise UnsupportedError(f"the fused activation {name} is not supported")
        return _BOUNDS[name]


def bounded(x: Node, bounds: Bounds) -> Node:
    low, high = (bound if is_float(x.dtype) or np.isinf(bound) else int(bound) for bound in bounds)
    x = maximum(x, low) if low > -np.inf else x
    return minimum(x, high) if high < np.inf else x


class Operator(NamedTuple):
    function: Callable[[Call], Any]
    known: tuple[int, ...]  # The inputs that decide shapes.


ON_REALS: dict[str, Operator] = {}
"""Every operator. A float result is rounded if the file holds it as bytes."""
ON_BYTES: dict[str, Callable[[Call], Quantized]] = {}
"""What takes the place of some, if their first input and their result are quantised."""


def operator(names: str, known: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        ON_REALS.update(dict.fromkeys(names.split(), Operator(function, known)))
        return function

    return enter


def on_bytes(names: str) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        ON_BYTES.update(dict.fromkeys(names.split(), function))
        return function

    return enter
