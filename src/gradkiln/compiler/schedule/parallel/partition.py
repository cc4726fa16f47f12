"""Which thread has which part of an array.

Dividing a kernel along an axis cuts the arrays that it touches into slabs. The pattern repeats after a number of
elements, its period, and two kernels give each element to the same task exactly when their periods agree. Reading what
another core wrote costs far more than the arithmetic on it, so kernels follow the periods already in use.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gradkiln.compiler.ir.axes import inner_size, remap, split_axis
from gradkiln.compiler.ir.statements import Access, Buffer, Kernel, Product
from gradkiln.compiler.matmul.tiling import vector_axis
from gradkiln.compiler.tuning import Tuning

Partition = dict[Buffer, int | None]
"""None for a buffer that is not divided."""
# The share of an array that stays with its thread: cut across its owners' slabs, or unowned, in short or long rows.
_CUT_ACROSS, _SHORT_ROWS, _LONG_ROWS = 0.1, 0.15, 0.25


def _period(kernel: Kernel, access: Access, axis: int) -> int | None:
    unit = access.strides[axis]
    if unit <= 0:
        return None
    period = unit * kernel.sizes[axis]
    others = [(size, stride) for other, (size, stride) in enumerate(zip(kernel.sizes, access.strides)) if other != axis]
    others += [(counter.count, step) for counter, step in access.steps]
    if isinstance(kernel, Product):
        others += [(depth.size, depth.left) for depth in kernel.depth if access == kernel.left]
        others += [(depth.size, depth.right) for depth in kernel.depth if access == kernel.right]
    reaches = [(size - 1) * stride for size, stride in others if stride % period]
    start = access.offset % period
    lowest, highest = (start + sum(extreme(reach, 0) for reach in reaches) for extreme in (min, max))
    return period if lowest >= 0 and highest < unit else None


def periods(kernel: Kernel, accesses: list[Access], axis: int) -> list[tuple[Buffer, int | None]]:
    """How dividing `axis` cuts up each access's buffer."""
    indirect = {load.access for load in kernel.loads() if load.operands}
    return [(access.buffer, None if access in indirect else _period(kernel, access, axis)) for access in accesses]


def expose_owned_axes(kernel: Kernel, owners: Partition) -> Callable[[], None] | None:
    """Undo the joining of two axes where an array is divided along the inner one. The result joins them again."""
    for access in kernel.writes() + kernel.reads():
        period = owners.get(access.buffer)
        for axis, (size, stride) in enumerate(zip(kernel.sizes, access.strides)):
            if not period or (inner := inner_size(size, stride, period)) is None:
                continue
            if not kernel.reduced[axis] and not (isinstance(kernel, Product) and axis == vector_axis(kernel)):
                joined = [(other + (other >= axis), own, 1) for other, own in enumerate(kernel.sizes)]
                split_axis(kernel, axis, inner)
                return partial(remap, kernel, joined)
    return None


def best_axes(kernel: Kernel, owners: Partition, in_loop: bool, tuning: Tuning, narrow: list[int]) -> list[int]:
    """The axes worth dividing that are not `narrow`. First come those that leave most bytes with their thread."""

    def weight(buffer: Buffer, period: int) -> float:
        if buffer in owners:
            return 1 if owners[buffer] == period else _CUT_ACROSS
        is_short = period * buffer.dtype.itemsize <= tuning.short_row_bytes and period < buffer.size
        return _SHORT_ROWS if is_short else _LONG_ROWS

    def kept_bytes(axis: int) -> float:
        found = dict(periods(kernel, kernel.writes() + kernel.reads(), axis))
        return sum(
            buffer.bytes * weight(buffer, period)
            for buffer, period in found.items()
            if period and buffer.kind != "iota"
        )

    # The next step of a loop needs all the columns of this one's product.
    barred = [vector_axis(kernel)] if in_loop and isinstance(kernel, Product) else narrow
    scores = {axis: kept_bytes(axis) for axis, summed in enumerate(kernel.reduced) if not summed and axis not in barred}
    ranked = sorted(scores, key=lambda axis: -scores[axis])
    return [axis for axis in ranked if 3 * scores[axis] >= scores[ranked[0]]]
