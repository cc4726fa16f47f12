"""What follows a value in a graph and can be done in the same step: arithmetic with constants, and clamps."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.body import Body, cut
from gradkiln.core.dtypes import float32, float64
from gradkiln.core.node import Node, constant
from gradkiln.core.structure import uniform_value
from gradkiln.core.traversal import ordered
from gradkiln.primitives.quantized.grids import UNBOUNDED, Bounds

_SELECTING = ("less", "less_equal", "maximum", "minimum", "relu", "where")
_MOST_STEPS = 64
"""Of one function of a single number."""


def made_by(node: Node, *names: str) -> bool:
    return node.value is None and node.primitive.name in names


def number_in(node: Node) -> Any:
    """The one value that a constant has all over, or None."""
    source = node.inputs[0] if made_by(node, "broadcast_to") else node
    return None if source.value is None else uniform_value(source.value)


class Affine(NamedTuple):
    """x * factor + offset."""

    factor: Any = np.float64(1)
    offset: Any = np.float64(0)

    def then(self, node: Node, x: Node, operand: np.ndarray) -> Affine | None:
        """This, and then `node`, which takes `x` and a constant that is given here as the `operand`."""
        is_first, name, operand = node.inputs[0] is x, node.primitive.name, operand.astype(float64)
        if not np.isfinite(operand).all() or (name == "divide" and not (is_first and operand.all())):
            return None
        if name == "add" or (name == "subtract" and is_first):
            return Affine(self.factor, self.offset + (operand if name == "add" else -operand))
        if name == "subtract":
            return Affine(-self.factor, operand - self.offset)
        times = operand if name == "multiply" else 1 / operand
        return Affine(self.factor * times, self.offset * times)


def constant_beside(node: Node, x: Node) -> np.ndarray | None:
    """If `node` is arithmetic on `x` and a constant that leaves its shape as it is, that constant."""
    if not made_by(node, "add", "subtract", "multiply", "divide") or node.type != x.type:
        return None
    return node.inputs[node.inputs[0] is x].value


class Chains:
    """A chain ends where a value has another reader, since that one needs it as it is."""

    def __init__(self, body: Body) -> None:
        self.readers: dict[Node, set[Node | None]] = defaultdict(set)  # None stands for being an output.
        for node in body.steps:
            for operand in node.inputs:
                self.readers[operand].add(node)
        for node in body.outputs:
            self.readers[node].add(None)

    def following(self, x: Node) -> Node | None:
        return next(iter(self.readers[x])) if len(self.readers[x]) == 1 else None

    def affine(self, x: Node, start: Affine, *, accepts: Callable[[Affine], Any] = bool) -> tuple[Node, Affine]:
        while (node := self.following(x)) and (operand := constant_beside(node, x)) is not None:
            if (found := start.then(node, x, operand)) is None or not accepts(found):
                break
            x, start = node, found
        return x, start

    def curves(self, x: Node, *, only_selecting: bool = False) -> list[list[Node]]:
        """The steps of each function of `x` alone whose inner values nothing else reads, the longest first."""
        inside, pending = {x}, [x]
        for current in pending:
            for node in sorted(filter(None, self.readers[current]), key=lambda node: node.serial):
                is_plain = node.primitive.code is not None and node.shape == x.shape and len(inside) < _MOST_STEPS
                is_closed = all(own in inside or (own.value is not None and not own.shape) for own in node.inputs)
                if (
                    is_plain
                    and is_closed
                    and node not in inside
                    and (not only_selecting or node.primitive.name in _SELECTING)
                ):
                    inside.add(node)
                    pending.append(node)
        found = []
        for end in reversed(pending[1:]):
            steps = [node for node in ordered([end], lambda node: node in inside and node is not x) if node in inside]
            if end.dtype == float32 and all(self.readers[node] <= inside.intersection(steps) for node in steps[1:-1]):
                found.append(steps[1:])
        return found

    def clamp(self, x: Node) -> tuple[Node, Bounds]:
        """The end of the ReLU or the like that alone reads `x`, and its bounds; or else `x`."""
        for steps in self.curves(x, only_selecting=True):
            if self.readers[x] <= {*steps} and (bounds := bounds_of(x, steps)) is not None:
                return steps[-1], bounds
        return x, UNBOUNDED


def bounds_of(x: Node, steps: list[Node]) -> Bounds | None:
    """Between two of its constants a selection is its input or one number, so the ends of each stretch decide."""
    if any(node.primitive.name not in _SELECTING for node in steps):
        return None
    edges = [own.value for node in steps for own in node.inputs if own.value is not None and own.dtype == float32]
    marks = np.array([-np.inf, np.inf, 0, *edges], float32)
    probes = np.concatenate(
        [marks, np.nextafter(marks, float32.type(-np.inf)), np.nextafter(marks, float32.type(np.inf))]
    )
    with np.errstate(all="ignore"):
        found = cut([x], steps[-1:])(constant(probes))[0].value
    return (float(found[0]), float(found[1])) if np.array_equal(found, np.clip(probes, found[0], found[1])) else None
