"""Running a scan on NumPy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from gradkiln.core.interpreter import Interpreter, can_fill
from gradkiln.primitives.contraction import CONTRACT, as_right_operand

if TYPE_CHECKING:
    from gradkiln.primitives.loops import Scan

_WORTH_A_COPY = 8
"""From this many steps, a loop copies its weights into the layout that multiplies fastest."""


def evaluate_scan(loop: Scan, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    body = loop.body
    constants, carries, sequences = loop.split(arrays)
    if loop.length >= _WORTH_A_COPY:
        products = {step.inputs[1]: step.params["labels"] for step in body.steps if step.primitive is CONTRACT}
        constants = [
            as_right_operand(array, products[node]) if node in products else array
            for node, array in zip(body.inputs, constants)
        ]
    stacked = body.outputs[loop.carries :]
    stacks = {node: np.empty((loop.length, *node.shape), node.dtype) for node in dict.fromkeys(stacked)}
    written = [node for node in stacks if can_fill(node)]
    copied = [node for node in stacks if not can_fill(node)]
    step = Interpreter(body.inputs, [*body.outputs[: loop.carries], *copied], body.effects, written).run
    order = slice(None, None, -1 if loop.reverse else 1)
    indexed = [array[order] for array in sequences + [stacks[node] for node in written]]
    destinations = [stacks[node][order] for node in copied]
    for number, *rows in zip(range(loop.length), *indexed):
        outputs = step(constants + carries + rows)
        carries = outputs[: loop.carries]
        for stack, value in zip(destinations, outputs[loop.carries :]):
            stack[number] = value
    # A copy, so that a last carry does not keep a whole stack alive.
    return [*map(np.array, carries), *map(stacks.__getitem__, stacked)]
