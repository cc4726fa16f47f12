"""What a rule for bytes is given: an operator, its operands as they are stored, and the grid of its result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.dtypes import float32, highest, lowest
from gradkiln.core.node import Node
from gradkiln.primitives.quantized.grids import Bounds, Grid, Quantized
from gradkiln.primitives.quantized.layers import Filters
from gradkiln.primitives.quantized.sliding import BYTES


class Declined(ValueError):
    """The operator has to run on floats."""


def require(holds: object) -> None:
    if not holds:
        raise Declined


def known(node: Node | None) -> np.ndarray:
    require(node is not None and isinstance(node.value, np.ndarray) and not node.tracked)
    return node.value  # type: ignore[union-attr]


class Stored(NamedTuple):
    """The inputs of a DequantizeLinear. There is one scale and zero point, or one for each place along `axis`."""

    levels: Node
    scales: np.ndarray
    zeros: np.ndarray
    axis: int

    @classmethod
    def of(cls, levels: Node, scale: Node, zero: Node | None, axis: int) -> Stored:
        scales = known(scale).ravel()
        zeros = np.zeros(1, int) if zero is None else known(zero).ravel().astype(int)
        require(scale.dtype == float32 and scale.ndim <= 1 and levels.dtype in BYTES and len(zeros) in (1, len(scales)))
        require(len(scales) == 1 or (-levels.ndim <= axis < levels.ndim and levels.shape[axis] == len(scales)))
        require(len(scales) and ((scales > 0) & np.isfinite(scales)).all())
        require(lowest(levels.dtype) <= zeros.min() and zeros.max() <= highest(levels.dtype))
        return cls(levels, scales, zeros, axis % max(levels.ndim, 1))

    @property
    def quantized(self) -> Quantized:
        require(len(self.scales) == 1)
        return Quantized(self.levels, Grid(float(self.scales[0]), int(self.zeros[0]), self.levels.dtype))

    def filters(self, order: Sequence[int]) -> Filters:
        """`order` puts the filters first and the channels last."""
        require(len(order) == self.levels.ndim and (len(self.scales) == 1 or self.axis == order[0]))
        return Filters(known(self.levels).transpose(order), self.scales, self.zeros)


class Call(NamedTuple):
    """The rule gives the bytes of the result on `grid`, within `bounds`; or the operator's own float result."""

    attributes: dict[str, Any]
    opset: int
    inputs: int
    stored: Callable[[int], Stored]  # It declines an input that is not held as bytes.
    real: Callable[[int], Any]  # An input as the operator itself would get it.
    run: Callable[[dict[int, Node]], Node]  # The operator, with other values for some of its inputs.
    result: Grid | None
    bounds: Bounds

    def quantized(self, position: int = 0) -> Quantized:
        return self.stored(position).quantized

    @property
    def grid(self) -> Grid:
        require(self.result)
        return self.result  # type: ignore[return-value]
