"""Recursive blocking of large triangular solves and Cholesky factors, until nearly all their arithmetic is in products.

Products are fitted to the caches and divided among threads better than the routines are. A single large LU
factorisation is cut into panels, for the same reasons.
"""

from __future__ import annotations

import math
from typing import Any

from gradkiln.compiler.tuning import Tuning
from gradkiln.core.basics import reshape, where, zeros
from gradkiln.core.body import Body, reapply, transform
from gradkiln.core.node import Node
from gradkiln.primitives.arrays.movement import concatenate
from gradkiln.primitives.arrays.reductions import reduce_min
from gradkiln.primitives.elementwise.arithmetic import absolute
from gradkiln.primitives.linalg.matrices import columns, diagonal, product, rows, stack_size, transposed
from gradkiln.primitives.linalg.panels import lu_by_panels
from gradkiln.primitives.linalg.systems import CHOLESKY, LU, SOLVE_TRIANGULAR, cholesky, solve_triangular

_LU_BLOCKS = 8
"""From this many blocks of rows, panels repay compiling them. Threads share the matrices of a stack instead."""


def _halves(size: int, block: int) -> tuple[tuple[int, int], tuple[int, int]]:
    """The start and length of each. The first is of whole blocks, so that products repeat and share their code."""
    first = -(-size // (2 * block)) * block
    return (0, first), (first, size - first)


def _largest_block(sides: Node, block: int) -> int:
    """With many right-hand sides the routine has tiles and threads of its own, and loses only on a large matrix."""
    return 8 * block if sides.shape[-1] >= block * stack_size(sides) else block


def _solve(a: Node, b: Node, block: int, lower: bool, unit: bool) -> Node:
    if a.shape[-1] <= _largest_block(b, block):
        return solve_triangular(a, b, lower=lower, unit=unit)
    order = 1 if lower else -1
    early, late = _halves(a.shape[-1], block)[::order]
    known = _solve(columns(rows(a, *early), *early), rows(b, *early), block, lower, unit)
    remaining = rows(b, *late) - product(columns(rows(a, *late), *early), known)
    rest = _solve(columns(rows(a, *late), *late), remaining, block, lower, unit)
    return concatenate([known, rest][::order], b.ndim - 2)


def _factor(a: Node, block: int) -> Node:
    if a.shape[-1] <= 2 * block:
        return cholesky(a)
    early, late = _halves(a.shape[-1], block)
    first = _factor(columns(rows(a, *early), *early), block)
    beside = _solve(transposed(first), columns(rows(a, *early), *late), block, lower=True, unit=False)
    last = _factor(columns(rows(a, *late), *late) - product(transposed(beside), beside), block)
    below = zeros(transposed(beside).shape, a.dtype)
    return concatenate([concatenate(pair, a.ndim - 1) for pair in ([first, beside], [below, last])], a.ndim - 2)


def _if_regular(triangle: Node, result: Node) -> Node:
    """One block's zero or NaN on the diagonal spoils the whole result."""
    smallest = reduce_min(absolute(diagonal(triangle)), [triangle.ndim - 2])
    return where(reshape(smallest, (*smallest.shape, 1, 1)) > 0, result, math.nan)


def _is_large(node: Node, tuning: Tuning) -> bool:
    if node.primitive is LU:
        return stack_size(node.inputs[0]) == 1 and node.inputs[0].shape[-1] >= _LU_BLOCKS * tuning.triangle_block
    if node.primitive not in (CHOLESKY, SOLVE_TRIANGULAR):
        return False
    (size, width), block = node.shape[-2:], tuning.triangle_block
    if node.primitive is SOLVE_TRIANGULAR and size <= _largest_block(node, block):
        return False
    work = size * size * width // (3 if node.primitive is CHOLESKY else 1)
    return size > 2 * block and width >= tuning.triangle_sides and work >= tuning.triangle_work


def block_triangles(body: Body, tuning: Tuning) -> Body:
    large = {node for node in body.steps if _is_large(node, tuning)}

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node not in large:
            return reapply(node, inputs)
        if node.primitive is LU:
            return lu_by_panels(inputs[0])
        if node.primitive is CHOLESKY:
            factor = _factor(inputs[0], tuning.triangle_block)
            return _if_regular(factor, factor)
        solution = _solve(inputs[0], inputs[1], tuning.triangle_block, **node.params)
        return solution if node.params["unit"] else _if_regular(inputs[0], solution)

    return transform(body, rule) if large else body
