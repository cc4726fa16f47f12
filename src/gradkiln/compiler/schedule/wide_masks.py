"""Keeping the masks of long float64 kernels in 32 bits.

A C compiler fills a vector with the narrowest type in a loop. One byte of a mask thus makes it write eight copies of
all the float64 arithmetic, which takes it seconds and overflows the registers.
"""

from __future__ import annotations

from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import Buffer, Expression, Kernel, Statement, buffers_of, walk
from gradkiln.core.dtypes import bool_, float64, int32
from gradkiln.primitives.elementwise.logic import CAST

_LONG = 64  # Additions in float64 for each point, beside which three more bytes cost nothing.
_FEWEST_POINTS = 16  # Fewer fill no vector of bytes.


def _is_long(kernel: Kernel) -> bool:
    cost = sum(item.cost for item in kernel.expressions if item.dtype == float64 and item.operands)
    return kernel.points >= _FEWEST_POINTS and cost >= _LONG


def _fixed(statement: Statement) -> list[Buffer]:
    """Those of its buffers that it does more with than to load and to set."""
    if type(statement) is not Kernel:
        return buffers_of(statement)
    return [store.access.buffer for store in statement.stores if store.mode != "set"]


def _convert(kernel: Kernel, masks: set[Buffer]) -> None:
    expressions = []
    for item in kernel.expressions:
        if item.access is not None and item.access.buffer in masks:
            expressions.append(Expression("load", int32, item.operands, item.access, item.indexed))
            item.operation, item.operands, item.access, item.indexed = CAST, (expressions[-1],), None, ()
        expressions.append(item)
    for store in kernel.stores:
        if store.access.buffer in masks:
            store.value = Expression(CAST, int32, (store.value,))
            expressions.append(store.value)
    kernel.expressions = expressions


def widen_masks(program: Program) -> None:
    statements = list(walk(program.statements))
    kernels = [statement for statement in statements if type(statement) is Kernel]
    touched = {buffer for kernel in kernels if _is_long(kernel) for buffer in buffers_of(kernel)}
    masks = {buffer for buffer in touched if buffer.kind == "temporary" and buffer.dtype == bool_ and buffer.size > 1}
    if masks:
        masks.difference_update(*map(_fixed, statements))
        for kernel in kernels:
            _convert(kernel, masks)
        for buffer in masks:
            buffer.dtype = int32
