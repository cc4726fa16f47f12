"""Lowering a product: which operand supplies the vectors, whether it must be packed, and the result's layout."""

from __future__ import annotations

import math
from typing import NamedTuple

from gradkiln.compiler.ir.statements import Access, Dots, Expression, Product, ReductionAxis, Store
from gradkiln.compiler.lowering.builder import Builder, is_packed_in_advance
from gradkiln.compiler.lowering.layout import COPY_COST, View, memory_order
from gradkiln.compiler.matmul.dots import dots_cycles
from gradkiln.compiler.matmul.tiling import aliases_in_cache, block_terms, register_tiles
from gradkiln.core.shapes import Shape
from gradkiln.primitives.arrays.contraction import Labels

# In copies of an array: packing that is done only once, an unusual layout, one that puts the leading axis inside (which
# threads would divide), and one that its users do not want.
_PACKED_ONCE, _UNUSUAL, _LEADING_INSIDE, _UNWANTED = 0.02, 0.1, 2, 6
_ALIASING_SLOWDOWN = 1.07


class _Operand(NamedTuple):
    view: View
    labels: tuple[int, ...]

    def stride(self, label: int) -> int:
        return self.view.strides[self.labels.index(label)] if label in self.labels else 0

    def by_memory(self, labels: list[int]) -> list[int]:
        return [labels[index] for index in memory_order([self.stride(label) for label in labels])]


class _Plan(NamedTuple):
    cost: float
    scalars: _Operand
    vectors: _Operand
    columns: list[int]
    packed: bool
    kind: type[Product] = Product


def _contiguous_run(operand: _Operand, labels: list[int], sizes: dict[int, int], unit: int) -> int:
    """How many elements the last of `labels` cover in steps of `unit`."""
    run = 1
    for label in reversed(labels):
        if operand.stride(label) != unit * run:
            break
        run *= sizes[label]
    return run


def _plans(
    builder: Builder,
    scalars: _Operand,
    vectors: _Operand,
    result: tuple[int, ...],
    sizes: dict[int, int],
    wanted: int | None,
) -> list[_Plan]:
    dtype, is_gpu, tuning = scalars.view.dtype, builder.target.is_gpu, builder.target.tuning
    own = [label for label in result if label not in scalars.labels and sizes[label] > 1]
    if not own:
        return []
    rows = [label for label in result if label not in vectors.labels and sizes[label] > 1]
    row_count = _contiguous_run(scalars, rows, sizes, scalars.stride(rows[-1])) if rows else 1
    summed = vectors.by_memory([label for label in sizes if label not in result and sizes[label] > 1])
    elements = math.prod(sizes[label] for label in result)
    plans = []
    for packed in (False,) if is_gpu else (False, True):
        columns = sorted(own, key=lambda label: label == wanted) if packed else vectors.by_memory(own)
        width = math.prod(sizes[label] for label in own) if packed else _contiguous_run(vectors, columns, sizes, 1)
        target = builder.target.fitted(width, dtype)
        lanes = target.lanes(dtype)
        # A width of 1 means that no column lies next to another.
        if width < max(lanes, 1 if is_gpu else 2) or (vectors.view.buffer.kind == "iota" and not packed):
            continue
        cost = (
            register_tiles(row_count, -(-width // lanes), target)[0] * math.prod(sizes.values()) / (row_count * width)
        )
        if packed:
            repeated = builder.invariant_depth([vectors.view]) == builder.depth and not is_packed_in_advance(
                vectors.view
            )
            # An operand much larger than the result is better divided among threads than read whole by each.
            large = vectors.view.size > max(target.second_cache_bytes // 4 // dtype.itemsize, 4 * elements)
            computed = vectors.view.buffer.kind == "temporary"  # And so perhaps in another core's cache.
            cost += COPY_COST * vectors.view.size * (1 + 3 * large + computed if repeated else _PACKED_ONCE)
        elif any(aliases_in_cache(vectors.stride(label), sizes[label], dtype, target) for label in summed[-1:]):
            cost *= _ALIASING_SLOWDOWN
        cost *= not is_gpu  # A target that reads any strides cares only for the result's layout.
        plans.append(_Plan(cost, scalars, vectors, columns, packed))
    length = math.prod(sizes[label] for label in summed)
    if not is_gpu and all(_is_row(operand, summed, sizes) for operand in (scalars, vectors)):
        columns = vectors.by_memory(own)
        width = _contiguous_run(vectors, columns, sizes, vectors.stride(columns[-1]))
        lanes = builder.target.lanes(dtype)
        steps = [vectors.stride(columns[-1]), *map(scalars.stride, rows[-1:])]
        each = dots_cycles(row_count, width, length, dtype, not any(step % lanes for step in steps), builder.target)
        if each is not None and all(steps):
            plans.append(_Plan((each + tuning.dot_handicap) * elements, scalars, vectors, columns, False, Dots))

    def with_layout(plan: _Plan) -> _Plan:
        copies = _UNUSUAL * (plan.columns[-1] != result[-1])
        if wanted is not None and plan.columns[-1] != wanted:
            copies += _UNWANTED
        elif wanted is None and result[0] in plan.columns and rows:
            copies += _LEADING_INSIDE
        return plan._replace(cost=plan.cost + copies * COPY_COST * elements)

    return list(map(with_layout, plans))


def _is_row(operand: _Operand, summed: list[int], sizes: dict[int, int]) -> bool:
    """Whether the terms of each sum lie side by side in memory."""
    length = math.prod(sizes[label] for label in summed)
    return operand.view.buffer.kind != "iota" and _contiguous_run(operand, summed, sizes, 1) == length


def _pack(builder: Builder, operand: _Operand, order: list[int], width: int, count: int) -> _Operand:
    """A copy in `order` whose `count` rows of `width` each start on a cache line, and spread over the cache's sets."""
    dtype = operand.view.dtype
    line = builder.target.line_bytes // dtype.itemsize
    gap = -width % line if width > line else 0
    gap += line * aliases_in_cache(width + gap, count, dtype, builder.target)
    gap *= not builder.target.tuning.saves_memory
    return operand._replace(view=builder.in_order(operand.view, list(map(operand.labels.index, order)), (width, gap)))


def lower_product(
    builder: Builder, left: View, right: View, labels: Labels, shape: Shape, wanted_axis: int | None
) -> View | None:
    """The product as a tiled kernel, or None if neither side fills a vector. `wanted_axis` is best put innermost."""
    first, second, result = _Operand(left, labels[0]), _Operand(right, labels[1]), labels[2]
    sizes = dict(zip(labels[0] + labels[1], left.shape + right.shape))
    wanted = None if wanted_axis is None else result[wanted_axis]
    plans = _plans(builder, first, second, result, sizes, wanted) + _plans(
        builder, second, first, result, sizes, wanted
    )
    if not plans:
        return None
    _, scalars, vectors, columns, packed, kind = min(plans, key=lambda plan: plan.cost)
    if scalars.view.buffer.kind == "iota":
        scalars = scalars._replace(view=builder.contiguous(scalars.view))
    summed = scalars.by_memory([label for label in scalars.labels if label not in result and sizes[label] > 1])
    if packed:
        order = [label for label in vectors.labels if label not in summed + columns] + summed + columns
        width, length = (math.prod(sizes[label] for label in group) for group in (columns, summed))
        vectors = _pack(builder, vectors, order, width, length)
    target, (wide, tall) = builder.target, builder.target.tuning.left_packing
    is_wide = math.prod(sizes[label] for label in columns) >= wide
    if is_wide and kind is Product and len(summed) == 1 and not target.is_gpu:
        rows = [label for label in scalars.labels if label not in summed]
        strides = [scalars.stride(label) * left.dtype.itemsize for label in scalars.labels if sizes[label] >= tall]
        if any(stride and stride % (target.page_bytes // 2) == 0 for stride in strides):
            scalars = _pack(builder, scalars, rows + summed, sizes[summed[0]], scalars.view.size // sizes[summed[0]])

    depth: list[ReductionAxis] = []
    for label in reversed(summed):
        axis = ReductionAxis(sizes[label], scalars.stride(label), vectors.stride(label))
        if depth and (axis.left, axis.right) == (depth[0].left * depth[0].size, depth[0].right * depth[0].size):
            depth[0] = depth[0]._replace(size=depth[0].size * axis.size)
        else:
            depth.insert(0, axis)
    depth = depth or [ReductionAxis(1, 0, 0)]

    def access(operand: _Operand) -> Access:
        return operand.view.access._replace(strides=tuple(map(operand.stride, result)))

    layout = [label for label in result if label not in columns] + columns
    view = builder.temporary(shape, left.dtype, [result.index(label) for label in layout])
    total = Expression("product", left.dtype)
    product = kind(
        shape,
        (False,) * len(shape),
        [total],
        [Store(view.access, total)],
        left=access(scalars),
        right=access(vectors),
        depth=tuple(depth),
        block_terms=block_terms(depth[-1], left.dtype, builder.target),
    )
    builder.emit(product, [scalars.view, vectors.view])
    return view
