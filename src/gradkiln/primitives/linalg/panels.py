"""The LU factors of one large matrix, a panel of columns at a time, so that threads can share the rest of each step.

What is left of the matrix lies in strips: an array of shape (strips, rows, `STRIP`). A strip is one thread's work, and
is already in the layout that a product reads fastest. Only the compiler makes these operations.
"""

from __future__ import annotations

import math

import numpy as np

from gradkiln.core.basics import full, reshape, zeros
from gradkiln.core.dtypes import int64
from gradkiln.core.node import Node, Type, apply, apply_many
from gradkiln.core.primitive import Primitive, Routine
from gradkiln.primitives.arrays.indexing import gather
from gradkiln.primitives.arrays.movement import Piece, assemble, iota, slice_axis
from gradkiln.primitives.linalg.matrices import columns
from gradkiln.primitives.linalg.systems import LU, SOLVE_TRIANGULAR

STRIP = 32
"""In columns, as in the routines."""
_MULTIPLY_ADDS_PER_CYCLE = 8
_LINE_BYTES = 64
_ROWS_FOR_ONE_STRIP = 144
"""A panel's width grows as the square root of the rows. A wider one keeps other threads waiting for longer. Narrower
ones pass over the matrix more often, and take longer to compile."""


def _joined(strips: np.ndarray, height: int) -> np.ndarray:
    return np.concatenate(list(strips[:, -height:]), axis=1)


def _as_strips(matrix: np.ndarray) -> np.ndarray:
    return np.pad(matrix, [(0, 0), (0, -matrix.shape[1] % STRIP)]).reshape(len(matrix), -1, STRIP).swapaxes(0, 1)


TO_STRIPS = Primitive(
    "to_strips",
    lambda a: ((-(-a.shape[1] // STRIP), a.shape[0], STRIP), a.dtype),
    _as_strips,
    routine=lambda a: Routine("to_strips", a.shape[0], a.shape[1:], (a.shape[1], STRIP), a.shape[1]),
)
"""Of a square matrix."""


def _panel_routine(strips: Node, height: int, width: int) -> Routine:
    line = _LINE_BYTES // strips.dtype.itemsize
    stride = (-(-height // line) | 1) * line  # An odd number of lines, so that a row is spread over the whole cache.
    cycles = height * width * width / _MULTIPLY_ADDS_PER_CYCLE
    return Routine("lu_panel", 1, (strips.shape[1], height, width, stride), cycles=cycles, workspace=width * stride)


LU_PANEL = Primitive(
    "lu_panel",
    lambda strips, height, width: [((height, width), strips.dtype), ((height,), int64), ((), strips.dtype)],
    lambda strips, height, width: LU.evaluate(_joined(strips, height)[:, :width]),
    routine=_panel_routine,
    many=True,
)
"""`lu` of the last `height` rows and first `width` columns."""


def _infer_strips(panel: Node, order: Node, strips: Node) -> list[Type]:
    count, (height, width) = strips.shape[0], panel.shape
    return [((count, height, STRIP), strips.dtype), ((width, count * STRIP), strips.dtype)]


def _evaluate_strips(panel: np.ndarray, order: np.ndarray, strips: np.ndarray) -> list[np.ndarray]:
    width, matrix = panel.shape[1], _joined(strips, len(panel))[order]
    matrix[:width] = SOLVE_TRIANGULAR.evaluate(panel[:width], matrix[:width], lower=True, unit=True)
    matrix[width:] -= panel[width:] @ matrix[:width]
    return [_as_strips(matrix), matrix[:width]]


def _strips_routine(panel: Node, order: Node, strips: Node) -> Routine:
    (count, length, _), (height, width) = strips.shape, panel.shape
    steps = 0, 0, length * STRIP, height * STRIP, STRIP
    cycles = height * width * STRIP / _MULTIPLY_ADDS_PER_CYCLE
    return Routine("lu_strips", count, (length, height, width, count * STRIP), steps, cycles)


LU_STRIPS = Primitive("lu_strips", _infer_strips, _evaluate_strips, routine=_strips_routine, many=True)
"""The strips beside a panel after its exchanges and eliminations, and their rows of U as a matrix."""


def lu_by_panels(a: Node) -> list[Node]:
    """`lu` of a single square matrix."""
    size = a.shape[-1]
    width = STRIP * max(1, round(math.sqrt(size / _ROWS_FOR_ONE_STRIP)))
    strips = apply(TO_STRIPS, (reshape(a, (size, size)),))
    panels, pieces, sign = [], [], full((), 1, a.dtype)
    for start in range(0, size, width):
        height = size - start
        panel, order, own_sign = apply_many(LU_PANEL, [strips], {"height": height, "width": min(width, height)})
        panels.append((start, panel, order))
        sign *= own_sign
        if height > width:
            beside = slice_axis(strips, 0, width // STRIP, strips.shape[0] - width // STRIP)
            strips, upper = apply_many(LU_STRIPS, [panel, order, beside])
            pieces.append(Piece(columns(upper, 0, height - width), ((start, 1), (start + width, 1))))
    # The rows that a panel leaves below it are exchanged again by the panels after it.
    start, panel, later = panels.pop()
    pieces.append(Piece(panel, ((start, 1), (start, 1))))
    for start, panel, order in reversed(panels):
        moves = assemble(iota(size - start), [Piece(later + width, ((width, 1),))])
        pieces.append(Piece(gather(panel, [moves]), ((start, 1), (start, 1))))
        later = gather(order, [moves])
    factors = assemble(zeros((size, size), a.dtype), pieces)
    return [reshape(factors, a.shape), reshape(later, a.shape[:-1]), reshape(sign, a.shape[:-2])]
