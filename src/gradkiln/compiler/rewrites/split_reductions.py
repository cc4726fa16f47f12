"""Cutting up reductions and products, by their shapes alone, so that results never depend on the thread count.

Long sums are done in blocks, which keeps them accurate. A sum over the leading axis is done in parts, which lets each
thread keep to its own rows. A very short reduction becomes elementwise operations, which fuse with anything.
"""

from __future__ import annotations

import math
from typing import Any

from gradkiln.compiler.tuning import Tuning
from gradkiln.core.basics import broadcast_to, reshape, where, zeros
from gradkiln.core.body import Body, reapply, transform
from gradkiln.core.dtypes import float32, is_bool, is_float
from gradkiln.core.node import Node, scalar
from gradkiln.core.shapes import Shape, without
from gradkiln.primitives.arrays.contraction import CONTRACT, Labels, contract, label_roles, label_sizes
from gradkiln.primitives.arrays.movement import move_axis, slice_axis, transpose
from gradkiln.primitives.arrays.reductions import MAX, MIN, SUM, reduce_sum, terms_of
from gradkiln.primitives.control.loops import SCAN
from gradkiln.primitives.definition import shifted
from gradkiln.primitives.elementwise import arithmetic

_COMBINE = {SUM: arithmetic.add, MAX: arithmetic.maximum, MIN: arithmetic.minimum}


def split_reductions(body: Body, tuning: Tuning) -> Body:
    stacks = _stack_shapes(body)

    def rule(node: Node, inputs: tuple[Node, ...]) -> Any:
        if node.primitive is CONTRACT:
            return _product(tuning, inputs[0], inputs[1], node.params["labels"], node, stacks)
        if node.primitive is SUM and _is_stack(inputs[0], stacks) and node.params["axes"][:2] == (0, 1):
            return _sum(tuning, move_axis(inputs[0], 1, 0), node.params["axes"])
        if node.primitive is SUM:
            return _sum(tuning, inputs[0], node.params["axes"])
        if (
            node.primitive in _COMBINE
            and math.prod(inputs[0].shape[axis] for axis in node.params["axes"]) <= tuning.unrolled_terms
        ):
            return _unroll(_COMBINE[node.primitive], inputs[0], node.params["axes"])
        if node.primitive is MAX and is_bool(node.dtype) and math.prod(inputs[0].shape) >= tuning.parted_elements:
            # Masks of derivatives are reduced beside their values. As floats they share those loops.
            return _sum(tuning, where(inputs[0], scalar(1, float32), 0), node.params["axes"]) > 0
        return reapply(node, inputs)

    return transform(body, rule)


def _stack_shapes(body: Body) -> set[Shape]:
    """The (steps, rows) of what the scans stack."""
    scans = [node for node in body.steps if node.primitive is SCAN]
    return {shape[:2] for node in scans for shape, _ in node.shape[node.params["carries"] :] if len(shape) > 2}


def _is_stack(x: Node, stacks: set[Shape]) -> bool:
    """Whether `x` has a loop's steps and rows, and so will be divided among threads by its second axis."""
    return x.ndim > 2 and x.shape[:2] in stacks


def _unroll(combine: Any, x: Node, axes: tuple[int, ...]) -> Node:
    total, *others = terms_of(x, axes)
    for other in others:
        total = combine(total, other)
    return reshape(total, without(x.shape, axes))


def _largest_divisor(size: int, limit: int) -> int:
    return next(divisor for divisor in range(max(1, min(size, limit)), 0, -1) if size % divisor == 0)


def _parts(size: int, limit: int) -> int:
    """Into how many equal parts to cut an axis: a power of two, which different sums and thread counts agree on."""
    return math.gcd(size, 1 << max(limit, 1).bit_length() - 1)


def _most_parts(tuning: Tuning, terms: int) -> int:
    """No task is smaller than a part, so longer sums get more, and their tasks still fit the cache."""
    return min(max(tuning.usual_parts, terms // tuning.long_part_terms), tuning.most_parts)


def _in_blocks(x: Node, axis: int, block: int) -> Node:
    """`x` with the axis replaced by (which block, where in it), leaving out a short last block."""
    count = x.shape[axis] // block
    return reshape(slice_axis(x, axis, 0, count * block), x.shape[:axis] + (count, block) + x.shape[axis + 1 :])


def _rest(x: Node, axis: int, block: int) -> Node:
    size = x.shape[axis]
    return slice_axis(x, axis, size - size % block, size % block)


def _block_size(size: int, limit: int) -> int:
    """A block that divides the size if a fair one does."""
    divisor = _largest_divisor(size, limit)
    return divisor if 4 * divisor >= limit else limit


def _sum(tuning: Tuning, x: Node, axes: tuple[int, ...], *, in_parts: bool = True) -> Node:
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 0:
        return zeros(without(x.shape, axes), x.dtype)
    if count <= tuning.unrolled_terms:
        return _unroll(arithmetic.add, x, axes)
    # Along the last axis the terms are spread over a vector's lanes, so a block may be longer.
    limit = tuning.sum_block[x.dtype.itemsize != 4] * (4 if axes[-1] == x.ndim - 1 else 1)
    most = min(_most_parts(tuning, count), count // tuning.sum_part_terms)
    parts = _parts(x.shape[0], most) if in_parts and axes[0] == 0 else 1
    if parts > 1 and math.prod(x.shape) >= tuning.parted_elements:
        return _sum(tuning, _sum(tuning, _in_blocks(x, 0, x.shape[0] // parts), shifted(axes)), (0,), in_parts=False)
    if count <= limit or not is_float(x.dtype):
        return reduce_sum(x, axes)
    inner = 1
    for axis in reversed(axes):
        if inner * x.shape[axis] > limit:
            break
        inner *= x.shape[axis]
    block = _block_size(x.shape[axis], min(limit // inner, max(x.shape[axis] // 8, 1) if inner > 1 else limit))
    partial = _sum(tuning, _in_blocks(x, axis, block), tuple(other + 1 for other in axes if other >= axis))
    total = _sum(tuning, partial, tuple(other for other in axes if other <= axis))
    return total + _sum(tuning, _rest(x, axis, block), axes) if x.shape[axis] % block else total


def _as_elementwise(
    tuning: Tuning, left: Node, right: Node, labels: Labels, sizes: dict[int, int], summed: list[int]
) -> Node:
    """The product as a sum of broadcast multiplications."""
    # With the summed axes where the larger operand has them, the sum is split along that operand's rows.
    larger = labels[0] if math.prod(left.shape) >= math.prod(right.shape) else labels[1]
    leading = [label for label in summed if label == larger[0]]
    order = leading + list(labels[2]) + [label for label in summed if label not in leading]

    def spread(operand: Node, own: tuple[int, ...]) -> Node:
        arranged = transpose(operand, [own.index(label) for label in order if label in own])
        return reshape(arranged, tuple(sizes[label] if label in own else 1 for label in order))

    terms = broadcast_to(spread(left, labels[0]) * spread(right, labels[1]), tuple(sizes[label] for label in order))
    return _sum(tuning, terms, tuple(sorted(map(order.index, summed)))) if summed else terms


def _product(tuning: Tuning, left: Node, right: Node, labels: Labels, node: Node, stacks: set[Shape]) -> Node:
    sizes = label_sizes(left.shape, right.shape, labels)
    _, rows, columns, summed = label_roles(labels)
    row_count, column_count, length = (math.prod(sizes[label] for label in group) for group in (rows, columns, summed))
    if length == 0:
        return zeros(*node.type)
    narrow, fewest_terms = tuning.narrowest_product, tuning.product_part_terms
    # A matrix that meets a vector or two is not worth packing, unless that can be done while compiling.
    known = [operand.value is not None or tuning.inputs_are_known for operand in (left, right)]
    known_width = max(row_count * known[0], column_count * known[1])
    if (
        not is_float(node.dtype)
        or length <= 2
        or (min(row_count, column_count) <= 2 and known_width < 4 * narrow)
        or max(row_count, column_count) < narrow
    ):
        return _as_elementwise(tuning, left, right, labels, sizes, summed)
    label = next(label for label in summed if sizes[label] > 1)
    # Threads divide the leading axis, or a loop's rows. A narrow result is small enough to cut up just in case.
    rows_of_loops = [
        group[1] for operand, group in zip((left, right), labels) if _is_stack(operand, stacks) and group[1] in summed
    ]
    leads = label == labels[0][0] == labels[1][0] or bool(rows_of_loops)
    label = rows_of_loops[0] if rows_of_loops else label
    size = sizes[label]
    if length > tuning.longest_product and size * tuning.most_parts < length:
        label = max(summed, key=sizes.__getitem__)
        size = sizes[label]
    # The parts must be small beside the operands, or adding them up would cost more than it saves.
    room = (math.prod(left.shape) + math.prod(right.shape)) // (4 * math.prod(node.shape))
    leads = leads or (min(row_count, column_count) < 2 * narrow and room >= 8)
    most = min(_most_parts(tuning, length), length // fewest_terms, room, size // 8 if rows_of_loops else size)
    block = size // _parts(size, most if leads else 1)
    if length // size * block > tuning.longest_product:
        block = _block_size(size, max(1, tuning.longest_product * size // length))
    if block == size:
        return contract(left, right, *labels)
    axes = [group.index(label) for group in labels[:2]]
    groups = [(*group[:axis], -1, *group[axis:]) for group, axis in zip(labels, axes)]
    parts = contract(
        _in_blocks(left, axes[0], block), _in_blocks(right, axes[1], block), groups[0], groups[1], (-1, *labels[2])
    )
    total = _sum(tuning, parts, (0,), in_parts=False)
    return (
        total + _product(tuning, _rest(left, axes[0], block), _rest(right, axes[1], block), labels, node, stacks)
        if size % block
        else total
    )
