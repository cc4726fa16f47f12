"""A complex matrix as a real one of twice the size, in which x + iy is the block [[x, -y], [y, x]].

Sums and products carry over, and so do inverses, exponentials and Cholesky's factor. Each singular value appears twice.
"""

from __future__ import annotations

from collections.abc import Callable

from gradkiln.core.basics import reshape
from gradkiln.core.dtypes import is_complex
from gradkiln.core.node import Node
from gradkiln.primitives.arrays.movement import concatenate, slice_axis
from gradkiln.primitives.complexes.parts import imag, join, real, stacked
from gradkiln.primitives.linalg import systems


def _interleaved(first: Node, second: Node) -> Node:
    """Their rows, taking turns."""
    *stack, rows, columns = first.shape
    both = concatenate([reshape(own, (*stack, rows, 1, columns)) for own in (first, second)], len(stack) + 1)
    return reshape(both, (*stack, 2 * rows, columns))


def _from_rows(x: Node) -> Node:
    return join(*[slice_axis(x, x.ndim - 2, start, x.shape[-2] // 2, 2) for start in range(2)])


def real_form(a: Node) -> Node:
    x, y, shape = real(a), imag(a), (*a.shape[:-1], 2 * a.shape[-1])
    return _interleaved(reshape(stacked(x, -y), shape), reshape(stacked(y, x), shape))


def through_real_form(function: Callable[[Node], Node], a: Node) -> Node:
    """A function from matrices to matrices, for a real or a complex one."""
    if not is_complex(a.dtype):
        return function(a)
    found = function(real_form(a))
    return _from_rows(slice_axis(found, a.ndim - 1, 0, found.shape[-1] // 2, 2))


def once_each(values: Node) -> Node:
    """The eigenvalues or singular values of a matrix, from those of its real form. A pair's mean has a derivative."""
    first, second = (slice_axis(values, values.ndim - 1, start, values.shape[-1] // 2, 2) for start in range(2))
    return first * 0.5 + second * 0.5


def solve(a: Node, b: Node) -> Node:
    if not is_complex(a.dtype):
        return systems.solve(a, b)
    return _from_rows(systems.solve(real_form(a), _interleaved(real(b), imag(b))))
