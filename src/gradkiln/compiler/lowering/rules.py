"""From a graph to statements: views become index arithmetic, and every other node a kernel of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradkiln.compiler.ir.program import Program
from gradkiln.compiler.ir.statements import (
    Branch,
    Buffer,
    Call,
    Check,
    Expression,
    Idling,
    Intrinsic,
    Loop,
    LoopIndex,
    Operation,
    Statement,
    Store,
    StoreMode,
)
from gradkiln.compiler.lowering.builder import Builder, constant_view, load
from gradkiln.compiler.lowering.contraction import lower_product
from gradkiln.compiler.lowering.direct import direct_order, direct_routine
from gradkiln.compiler.lowering.idling import idle_flag
from gradkiln.compiler.lowering.layout import View, dense_view, elementwise_order, following, is_scattered, memory_order
from gradkiln.compiler.lowering.patches import find_patches, is_unaffected
from gradkiln.compiler.lowering.repeats import with_repeats
from gradkiln.compiler.target import Target
from gradkiln.core.body import Body
from gradkiln.core.dtypes import bool_, float64, is_float
from gradkiln.core.node import Node
from gradkiln.core.primitive import Routine
from gradkiln.core.shapes import Shape, without
from gradkiln.primitives.arrays.contraction import CONTRACT
from gradkiln.primitives.arrays.movement import RESHAPE, SLICE, TRANSPOSE, Place
from gradkiln.primitives.arrays.reductions import SUM
from gradkiln.primitives.arrays.windows import OVERLAP_ADD, named, overlap, windowed_strides
from gradkiln.primitives.control.body_rules import pick
from gradkiln.primitives.control.loops import Scan
from gradkiln.primitives.elementwise.arithmetic import multiply
from gradkiln.primitives.elementwise.transcendental import INLINE_COST


def lower(body: Body, updates: Mapping[int, int], target: Target, known: Sequence[Buffer] = ()) -> Program:
    """`updates` maps an output to the input that it overwrites. `known` are constants for the last inputs."""
    count = len(body.inputs) - len(known)
    results = [node for position, node in enumerate(body.outputs) if position not in updates]
    nodes = [*body.inputs[:count], *results]
    slots = [
        dense_view(Buffer("slot", node.dtype, math.prod(node.shape), slot), node.shape)
        for slot, node in enumerate(nodes)
    ]
    for slot in updates.values():
        slots[slot].buffer.is_state = True
    lowering = _Lowering(target)
    constants = [dense_view(buffer, node.shape) for buffer, node in zip(known, body.inputs[count:])]
    lowering.patches, steps = find_patches(body, updates, _may_fail)
    steps, lowering.repeated = with_repeats(body, steps, lowering.patches, target.tuning)
    outputs = lowering.body(body, slots[:count] + constants, steps)
    for view, place in zip([view for position, view in enumerate(outputs) if position not in updates], slots[count:]):
        lowering.compute_into(view, place)
    lowering.overwrite([outputs[position] for position in updates], [slots[slot] for slot in updates.values()])
    buffers = [slot.buffer for slot in slots]
    return Program(lowering.frames[0].statements, buffers[:count], buffers[count:], target, lowering.failures)


def _may_fail(node: Node) -> bool:
    """A loop looks for Ctrl-C, and what has neither a rule nor code may call Python."""
    primitive = node.primitive
    return primitive.fallible or "bodies" in node.params or not (primitive.name in _RULES or primitive.code)


class _Lowering(Builder):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self.failures: list[Node] = []
        self.views: dict[Node, Any] = {}
        self.consumers: dict[Node, list[Node | None]] = {}  # None stands for being an output.
        self.patches: set[Node] = set()
        self.repeated: set[Node] = set()

    def body(self, body: Body, inputs: Sequence[View], steps: Sequence[Node] | None = None) -> list[View]:
        outer = self.views, self.consumers, self.source
        self.views = dict(zip(body.inputs, inputs, strict=True))
        self.views.update({node: constant_view(node.value) for node in body.nodes if node.value is not None})
        self.consumers = {node: [] for node in body.nodes}
        for node in body.steps:
            for operand in node.inputs:
                self.consumers[operand].append(node)
        for node in body.outputs:
            self.consumers[node].append(None)
        for node in steps or body.steps:
            self.source, self.is_lazy = node.source, node in self.repeated
            rule: Callable[..., Any] = _RULES.get(node.primitive.name) or (
                _elementwise if node.primitive.code else _call
            )
            self.views[node] = rule(self, node, *[self.views[operand] for operand in node.inputs])
        outputs = [self.views[node] for node in body.outputs]
        (self.views, self.consumers, self.source), self.is_lazy = outer, False
        return outputs

    def failure(self, node: Node) -> int:
        self.failures.append(node)
        return len(self.failures)

    def _likely_view(self, node: Node) -> View | None:
        """The node's view, or if it is elementwise and not lowered yet, that of the operand it will follow."""
        for _ in range(4):
            if node in self.views or node.primitive.code is None:
                break
            node = max(node.inputs, key=lambda operand: math.prod(operand.shape))
        return self.views.get(node)

    def wanted_axis(self, node: Node) -> int | None:
        """The axis that the node's elementwise users, or its being an output, would like innermost."""
        pending = [(node, tuple(range(node.ndim)))]
        for current, axes in pending:
            for user in self.consumers[current] if len(pending) < self.target.tuning.layout_lookahead else ():
                if user is None:
                    return next((axis for axis, size in zip(axes[::-1], current.shape[::-1]) if size > 1), None)
                if user.primitive is TRANSPOSE:
                    pending.append((user, tuple(axes[axis] for axis in user.params["order"])))
                elif user.primitive is SUM and sum(size > 1 for size in user.shape) > 1:
                    pending.append((user, without(axes, user.params["axes"])))
                elif user.primitive is OVERLAP_ADD and node.primitive is CONTRACT:
                    # The channels, which with a window's last axis make one long row.
                    sliding = {window.axis for window in named(user.params["windows"])}
                    others = [axis for axis in range(1, user.ndim) if axis not in sliding and user.shape[axis] > 1]
                    return axes[others[-1]] if others else None
                elif user.primitive is SLICE:
                    pending.append((user, axes))
                elif user.primitive is RESHAPE and [size for size in user.shape if size > 1] == [
                    size for size in current.shape if size > 1
                ]:
                    long = iter(axis for axis, size in zip(axes, current.shape) if size > 1)
                    pending.append((user, tuple(next(long) if size > 1 else 0 for size in user.shape)))
                elif user.primitive.code is not None and user.shape == current.shape:
                    for view in map(self._likely_view, user.inputs):
                        if (
                            view is not None
                            and view.shape == user.shape
                            and view.own_size == view.size
                            and 1 in view.strides
                        ):
                            return axes[view.strides.index(1)]
                    pending.append((user, axes))
        return None

    def reuse_in_place(self, node: Node, is_there: bool = False) -> bool:
        """Whether `node` may write into its first operand, which nothing later reads: state, or a whole carry.

        What it writes `is_there` if an earlier write has already put it in its place.
        """
        base, *others = (self.views[operand] for operand in node.inputs)
        buffer = base.buffer
        is_carry = buffer in self.carries and self.depths[buffer] == self.depth
        is_whole = base == dense_view(buffer, base.shape) and base.size == buffer.size
        if not ((is_carry and is_whole) or (buffer.is_state and node in self.patches and base.own_size == base.size)):
            return False
        if is_there:
            return True
        places = node.params.get("places")
        written = [base.sliced(place, piece.shape) for piece, place in zip(others, places)] if places else [base]
        for owner, found in self.views.items():
            for view in (view for view in (found if isinstance(found, list) else [found]) if view.buffer is buffer):
                users = [user for user in self.consumers.get(owner, ()) if user not in self.views and user is not node]
                if not all(
                    buffer.is_state and is_unaffected(user, owner, view, part) for user in users for part in written
                ):
                    return False
        if any(view.buffer is buffer for view in others):
            return False
        self.forget_copies(buffer)
        return True

    def enter(self, statement: Statement) -> None:
        statement.source = self.source
        self.frames[-1].statements.append(statement)


def _elementwise(lowering: _Lowering, node: Node, *views: View, operation: Operation | None = None) -> View:
    unusual = node.ndim > 1 and any(is_scattered(view, -1) for view in views if view.shape == node.shape)
    wanted = lowering.wanted_axis(node) if unusual else None
    return lowering.elementwise(
        node.shape, node.dtype, views, lambda loads: Expression(operation or node.primitive, node.dtype, loads), wanted
    )


def _formula(lowering: _Lowering, node: Node, *views: View) -> list[View]:
    body = node.params["formula"]

    def compute(loads: tuple[Expression, ...]) -> tuple[list[Expression], list[Expression]]:
        made = {own: load(constant_view(own.value)) for own in body.nodes if own.value is not None}
        known = made | dict(zip(body.inputs, loads))
        for step in body.steps:
            known[step] = made[step] = Expression(step.primitive, step.dtype, tuple(known[own] for own in step.inputs))
        return list(made.values()), [known[own] for own in body.outputs]

    return lowering.elementwise_group(node.shape[0][0], [dtype for _, dtype in node.shape], views, compute)


def _fast_path_then_libm(lowering: _Lowering, node: Node, *views: View) -> View:
    """A polynomial in float64 on whole vectors, then libm for the rare arguments beyond its reach."""
    name, count = node.primitive.name, len(views)
    lanes = lowering.target.lanes(float64)
    pays = is_float(node.dtype) and lanes >= 4 if name == "pow" else node.dtype == float64 and lanes >= 2
    if not pays or max(view.own_size for view in views) < 4:
        return _elementwise(lowering, node, *views)
    operands, found = ", ".join(f"{{{place}}}" for place in range(count)), f"{{{count}}}"
    near = Intrinsic(name, f"gk_near_{name}_{{t}}({operands})", INLINE_COST)
    far = Intrinsic(f"far_{name}", f"{found} == {found} ? {found} : {name}{{f}}({operands})", INLINE_COST + 1)
    return _elementwise(lowering, node, *views, _elementwise(lowering, node, *views, operation=near), operation=far)


def _checked_index(lowering: _Lowering, node: Node, view: View) -> View:
    check = Check(lowering.failure(node), node.params["size"], node.params["wrap"])
    return lowering.elementwise(
        node.shape, node.dtype, [view], lambda loads: Expression("checked_index", node.dtype, loads, check=check)
    )


def _check(lowering: _Lowering, node: Node, view: View) -> list[View]:
    if view.size:
        view = view.unbroadcast()
        value = load(view)
        test = Expression("require", bool_, (value,), check=Check(lowering.failure(node)))
        lowering.emit(lowering.kernel(view.shape, [value, test], []))
    return []


def _reshape(lowering: _Lowering, node: Node, view: View) -> View | None:
    return view.reshaped(node.shape) or lowering.in_order(view, range(len(view.shape))).reshaped(node.shape)


def _reduce_view(lowering: _Lowering, view: View, axes: tuple[int, ...], mode: StoreMode) -> View:
    kept = [axis for axis in range(len(view.shape)) if axis not in axes]
    result = lowering.temporary(
        without(view.shape, axes), view.dtype, memory_order([view.strides[axis] for axis in kept])
    )
    strides = tuple(result.strides[kept.index(axis)] if axis in kept else 0 for axis in range(len(view.shape)))
    value = load(view)
    store = Store(result.access._replace(strides=strides), value, mode)
    lowering.emit(
        lowering.kernel(view.shape, [value], [store], reduced=tuple(axis in axes for axis in range(len(view.shape)))),
        [view],
    )
    return result


def _reduce(lowering: _Lowering, node: Node, view: View, mode: StoreMode) -> View:
    return _reduce_view(lowering, view, node.params["axes"], mode)


def _contract(lowering: _Lowering, node: Node, left: View, right: View) -> View:
    labels = node.params["labels"]
    tiled = lower_product(lowering, left, right, labels, node.shape, lowering.wanted_axis(node))
    if tiled is not None:
        return tiled
    sizes = dict(zip(labels[0] + labels[1], left.shape + right.shape))
    order = [*labels[2], *[label for label in labels[0] if label not in labels[2]]]
    shape = tuple(sizes[label] for label in order)
    views = [
        view.restride(shape, [view.strides[own.index(label)] if label in own else 0 for label in order])
        for view, own in zip((left, right), labels)
    ]
    terms = lowering.elementwise(shape, node.dtype, views, lambda loads: Expression(multiply, node.dtype, loads))
    return _reduce_view(lowering, terms, tuple(range(node.ndim, len(order))), "sum")


def _margins(shape: Shape, place: Place, inner: Shape) -> list[tuple[Place, Shape]]:
    """Boxes that cover what a box of unit steps leaves out."""
    boxes = []
    for axis, ((start, _), size) in enumerate(zip(place, inner)):
        for first, count in ((0, start), (start + size, shape[axis] - start - size)):
            rest = len(shape) - axis - 1
            boxes.append(((*place[:axis], (first, 1), *[(0, 1)] * rest), (*inner[:axis], count, *shape[axis + 1 :])))
    return boxes


def _assemble(lowering: _Lowering, node: Node, base: View, *pieces: View) -> View:
    places, tuning = node.params["places"], lowering.target.tuning
    covered = sum(piece.size for piece in pieces)
    is_patch = tuning.patch_share * covered <= base.size
    is_there = all(piece == base.sliced(place, piece.shape) for piece, place in zip(pieces, places))
    if (is_patch or is_there) and lowering.reuse_in_place(node, is_there):
        for piece, place in zip(pieces, places):
            if piece != base.sliced(place, piece.shape):
                lowering.copy(piece, base.sliced(place, piece.shape))
        return base
    leader = max((base, *pieces), key=lambda view: view.own_size)
    order = memory_order(leader.strides) if leader.own_size > 1 and node.shape else None
    if order and is_patch:  # One column says nothing about all the rest.
        order = following(leader, range(node.ndim))
    if lowering.wanted_axis(node) == node.ndim - 1 and leader.own_size < tuning.small_array:
        order = None
    result = lowering.temporary(node.shape, node.dtype, order)
    if covered == result.size:
        result.buffer.write_once = True
    elif len(pieces) == 1 and 2 * result.size > tuning.small_array and all(step == 1 for _, step in places[0]):
        result.buffer.write_once = True
        for box in _margins(node.shape, places[0], pieces[0].shape):
            lowering.copy(base.sliced(*box), result.sliced(*box))
    else:
        lowering.copy(base, result)
    for piece, place in zip(pieces, places):
        lowering.copy(piece, result.sliced(place, piece.shape))
    return result


def _windows(lowering: _Lowering, node: Node, view: View) -> View:
    return view.restride(node.shape, windowed_strides(view.strides, named(node.params["windows"])))


def _direct_windows(lowering: _Lowering, node: Node, *views: View) -> View:
    """Its routine takes any order of the axes, and the result follows the input's."""
    dense = [own if own.is_dense else lowering.contiguous(own) for own in views]
    result = lowering.temporary(node.shape, node.dtype, direct_order(node, dense[0].strides))
    routine = direct_routine(node, *[own.strides for own in (dense[0], dense[-1], result)])
    lowering.enter(Call(node, [own.access for own in dense], [result.access], routine))
    return result


def _overlap_add(lowering: _Lowering, node: Node, view: View) -> View:
    windows = named(node.params["windows"])
    result = lowering.temporary(node.shape, node.dtype, memory_order(view.strides[: node.ndim]))
    overlaps = overlap(windows)
    if overlaps or view.size != result.size:
        lowering.copy(constant_view(np.zeros((), node.dtype)), result)
    lowering.copy(
        view, result.restride(view.shape, windowed_strides(result.strides, windows)), "add" if overlaps else "set"
    )
    return result


def _index_loads(indices: Sequence[View], shape: Shape, trailing: int) -> list[View]:
    rank = len(shape) - trailing
    return [index.restride(shape, index.broadcast(shape[:rank]).strides + (0,) * trailing) for index in indices]


def _gather(lowering: _Lowering, node: Node, source: View, *indices: View) -> View:
    count = len(indices)
    trailing = len(source.shape) - count
    if source.size == 0:  # Every index is about to fail its check, and stands at 0 until then.
        source = lowering.in_order(constant_view(np.zeros(1, node.dtype)), (0,)).restride(
            source.shape, (0,) * len(source.shape)
        )
    views = _index_loads(indices, node.shape, trailing)
    rows = source.restride(node.shape, (0,) * (node.ndim - trailing) + source.strides[count:])
    result = lowering.temporary(node.shape, node.dtype, None if trailing else elementwise_order(node.shape, views, 1))
    loads = tuple(map(load, views))
    value = Expression("load", node.dtype, loads, rows.access, tuple(zip(source.shape, source.strides))[:count])
    lowering.emit(lowering.kernel(node.shape, [*loads, value], [Store(result.access, value)]), [source, *views])
    return result


def _scatter(lowering: _Lowering, node: Node, base: View, updates: View, *indices: View) -> View:
    count, shape = len(indices), updates.shape
    result = base
    if not lowering.reuse_in_place(node):
        result = lowering.temporary(node.shape, node.dtype)
        lowering.copy(base, result)
    if updates.size:
        loads = tuple(map(load, _index_loads(indices, shape, node.ndim - count)))
        rows = result.restride(shape, (0,) * (len(shape) - node.ndim + count) + result.strides[count:])
        indexed = tuple(zip(result.shape, result.strides))[:count]
        store = Store(rows.access, load(updates), "add" if node.params["accumulate"] else "set", loads, indexed)
        lowering.emit(lowering.kernel(shape, [*loads, store.value], [store], ordered=True))
    return result


def _carried(lowering: _Lowering, initial: Sequence[View]) -> list[View]:
    """Buffers for a loop's carries, holding their first values."""
    carries = [lowering.temporary(view.shape, view.dtype) for view in initial]
    for view, carry in zip(initial, carries):
        lowering.copy(view, carry)
        lowering.depths[carry.buffer] = lowering.depth + 1
        lowering.carries.add(carry.buffer)
    return carries


def _after_loop(lowering: _Lowering, carries: list[View]) -> list[View]:
    for carry in carries:
        lowering.depths[carry.buffer] = lowering.depth
        lowering.carries.remove(carry.buffer)
    return carries


def _scan(lowering: _Lowering, node: Node, *operands: View) -> list[View]:
    loop = Scan.of(**node.params)
    constants, initial, sequences = loop.split(operands)
    stacks = [lowering.temporary(*type_) for type_ in node.shape[loop.carries :]]
    if loop.length == 0:
        return initial + stacks
    counter = LoopIndex(loop.length)

    def current(view: View) -> View:
        stride = view.strides[0]
        row = view.restride(view.shape[1:], view.strides[1:], stride * (loop.length - 1) * loop.reverse)
        steps = ((counter, -stride if loop.reverse else stride),) if stride else ()
        return View(row.shape, row.access._replace(steps=row.access.steps + steps))

    carries = _carried(lowering, initial)
    with lowering.block(counter) as statements:
        outputs = lowering.body(loop.body, constants + carries + list(map(current, sequences)))
        for output, stack in zip(outputs[loop.carries :], stacks):
            lowering.compute_into(output, current(stack))
        lowering.overwrite(outputs, carries)
    idling = None
    if (found := idle_flag(loop)) is not None:
        buffers = tuple(stack.buffer for stack in stacks)
        idling = Idling(sequences[found[0]].access, loop.reverse, buffers, tuple(pick(buffers, found[1])))
    lowering.enter(Loop(None, counter, statements, idling=idling, is_independent=not (carries or loop.body.effects)))
    return _after_loop(lowering, carries) + stacks


def _while(lowering: _Lowering, node: Node, *operands: View) -> list[View]:
    count, counter = node.params["constants"], LoopIndex(0)
    carries = _carried(lowering, operands[count:])
    with lowering.block(counter) as statements:
        lowering.overwrite(lowering.body(node.params["bodies"][0], [*operands[:count], *carries]), carries)
    lowering.enter(Loop(carries[0].access, counter, statements))
    return _after_loop(lowering, carries)


def _branch(lowering: _Lowering, node: Node, index: View | None, operands: Sequence[View]) -> list[View]:
    results = [lowering.temporary(*type_) for type_ in node.shape]
    selector = None if index is None else lowering.contiguous(index).access
    blocks = []
    for body in node.params["bodies"]:
        with lowering.block(None) as statements:
            for output, result in zip(lowering.body(body, operands), results):
                lowering.compute_into(output, result)
        blocks.append(statements)
    lowering.enter(Branch(selector, blocks))
    return results


def _routine(lowering: _Lowering, node: Node) -> Routine | None:
    """The one that computes `node` on this target, if any does."""
    target = lowering.target
    routine = node.primitive.routine(*node.inputs, **node.params) if node.primitive.routine else None
    # A GPU's thread takes a single item, and a workspace is laid out for a whole grain.
    if routine is None or (routine.prefers_host and target.has_python) or (routine.workspace and target.is_gpu):
        return None
    if not routine.optional:
        return routine
    is_used = any(user is None or user.params["index"] in routine.optional for user in lowering.consumers[node])
    return routine._replace(integers=(*routine.integers, int(is_used)))


def _call(lowering: _Lowering, node: Node, *views: View) -> Any:
    primitive = node.primitive
    inputs = [lowering.contiguous(view).access for view in views]
    outputs = [lowering.temporary(*type_) for type_ in (node.shape if primitive.many else [node.type])]
    routine, written = _routine(lowering, node), [output.access for output in outputs]
    if routine is not None and not routine.steps:
        steps = tuple(view.size // max(routine.items, 1) for view in (*views, *outputs))
        routine = routine._replace(steps=steps, cycles=routine.cycles or 10 * sum(steps[len(views) :]))
    if routine is not None and routine.workspace:
        written.append(lowering.temporary((routine.workspace_size,), float64).access)
        routine = routine._replace(steps=(*routine.steps, routine.workspace))
    lowering.enter(Call(node, inputs, written, routine))
    return outputs if primitive.many else outputs[0]


_RULES: dict[str, Callable[..., Any]] = {
    "result": lambda lowering, node, views: views[node.params["index"]],
    "reshape": _reshape,
    "transpose": lambda lowering, node, view: view.transposed(node.params["order"]),
    "broadcast_to": lambda lowering, node, view: view.broadcast(node.shape),
    "slice": lambda lowering, node, view: view.sliced(node.params["place"], node.shape),
    "iota": lambda lowering, node: dense_view(Buffer("iota", node.dtype, node.shape[0]), node.shape),
    **dict.fromkeys(("sin", "cos", "tan", "pow"), _fast_path_then_libm),
    "formula": _formula,
    "direct_windows": _direct_windows,
    "windows": _windows,
    "overlap_add": _overlap_add,
    "assemble": _assemble,
    "sum": partial(_reduce, mode="sum"),
    "max": partial(_reduce, mode="max"),
    "min": partial(_reduce, mode="min"),
    "contract": _contract,
    "checked_index": _checked_index,
    "check": _check,
    "gather": _gather,
    "scatter": _scatter,
    "scan": _scan,
    "while": _while,
    "switch": lambda lowering, node, index, *operands: _branch(lowering, node, index, operands),
    "call": lambda lowering, node, *operands: _branch(lowering, node, None, operands),
}
