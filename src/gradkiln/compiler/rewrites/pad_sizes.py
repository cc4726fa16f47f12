"""From named sizes to fixed ones: every array is laid out for the bounds, and the true sizes become inputs.

An array's values fill a box in its first corner. The padding around it may hold anything, so whatever mixes positions
must ignore it.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln.compiler.rewrites.attention import is_long_attention
from gradkiln.compiler.rewrites.simplify import decompose
from gradkiln.core import dim
from gradkiln.core.basics import broadcast_to, cast, reshape, where, zeros
from gradkiln.core.body import Body, reapply, rewrite, trace_body
from gradkiln.core.context import describe_source, pristine, setting
from gradkiln.core.dim import Dim, Example, UndecidableError, has_dims
from gradkiln.core.dtypes import highest, int32, int64, is_float, lowest
from gradkiln.core.node import PLACEHOLDER, Node, apply_many, bodies_of, scalar
from gradkiln.core.shapes import MAXIMUM_ELEMENTS, Shape
from gradkiln.primitives.arrays.contraction import CONTRACT
from gradkiln.primitives.arrays.indexing import checked_index, gather, scatter
from gradkiln.primitives.arrays.movement import Piece, assemble, iota, move_axis, pad, slice_axis, take_slice
from gradkiln.primitives.arrays.reductions import SUM
from gradkiln.primitives.attention.whole import ATTENTION_VJP, Operands
from gradkiln.primitives.control.body_rules import drop_absent
from gradkiln.primitives.elementwise.arithmetic import add, floor_divide, maximum, minimum
from gradkiln.primitives.elementwise.logic import equal

_RUNNING = ("cumulative_product", "cumulative_sum", "linear_recurrence")
"""In these, padding reaches only padding."""


def pad_sizes(body: Body, bounds: Mapping[str, int], example: Example) -> Body:
    """The body for the bounds, with one more input for each name. It is right under the example's conditions."""
    with pristine(recording=0), setting(sizes=example):
        # The shape rules run again, and ask the example.
        body = decompose(body, lambda node: None if is_long_attention(node, bounds) else node.primitive.decompose)
        example.conditions.update(size - 1 for size in _varying_sizes(body))
        return _Padder(bounds, {}, None, example.conditions).closed(body)


def _varying_sizes(body: Body) -> Iterable[Dim]:
    for node in body.nodes:
        shapes = [shape for shape, _ in node.shape] if node.dtype is None else [node.shape]
        yield from (size for shape in shapes for size in shape if isinstance(size, Dim))
        for inner in bodies_of(node) if node.value is None else ():
            yield from _varying_sizes(inner)


class _Padder:
    """`sizes` has a node for each name. In a loop, `active` tells whether this step is one of the true ones."""

    def __init__(self, bounds: Mapping[str, int], sizes: dict[str, Node], active: Node | None, needs: set[Dim]) -> None:
        self.bounds, self.sizes, self.active, self.needs = bounds, sizes, active, needs

    def closed(self, body: Body) -> Body:
        def padded(*inputs: Node) -> list[Node]:
            self.sizes = dict(zip(self.bounds, inputs[len(body.inputs) :]))
            outputs = rewrite(body, inputs[: len(body.inputs)], self.rule)
            return [self.trimmed(new, old.shape) for new, old in zip(outputs, body.outputs)]

        return trace_body(self.types(body) + [((), int64)] * len(self.bounds), padded)

    def types(self, body: Body) -> list[Any]:
        return [(self.bound(shape), dtype) for shape, dtype in body.input_types]

    def bound(self, value: Any) -> Any:
        """A size, or a shape, at the bounds. No true size may be larger."""
        if type(value) is tuple:
            return tuple(map(self.bound, value))
        largest = dim.bind(value, self.bounds)
        if isinstance(value, Dim):
            self.needs.add(largest - value)
        return largest

    def true(self, size: Any) -> Node:
        if not isinstance(size, Dim):
            return scalar(size, int64)
        if self._most(size) > highest(int64):
            raise UndecidableError("an integer that is computed from a size may need more than 64 bits")
        terms = [
            math.prod(map(self._factor, factors), start=scalar(count, int64)) for factors, count in size.terms.items()
        ]
        return sum(terms[1:], terms[0])

    def _most(self, size: Any) -> int:
        """No step of computing the size gives a larger magnitude."""
        if not isinstance(size, Dim):
            return abs(size)
        return sum(
            abs(count) * math.prod(self.bounds[own] if isinstance(own, str) else self._most(own[0]) for own in factors)
            for factors, count in size.terms.items()
        )

    def _factor(self, factor: Any) -> Node:
        return self.sizes[factor] if isinstance(factor, str) else floor_divide(*map(self.true, factor))

    def inside(self, shape: Shape, axes: Iterable[int] | None = None) -> list[Node]:
        """For each of the axes whose size varies: whether a position is a true one, ready to broadcast."""
        chosen = [axis for axis in (range(len(shape)) if axes is None else axes) if isinstance(shape[axis], Dim)]
        return [_along(iota(self.bound(shape[axis])) < self.true(shape[axis]), axis, len(shape)) for axis in chosen]

    def masked(self, x: Node, shape: Shape, fill: Any, axes: Iterable[int] | None = None) -> Node:
        masks = self.inside(shape, axes)
        if masks and x.value is None and x.primitive.name == "windows":  # It would be a much larger copy.
            whole = x.inputs[0]
            steady = {*range(whole.ndim)} - {window[0] for window in x.params["windows"]}
            varying = [axis for axis in (range(x.ndim) if axes is None else axes) if isinstance(shape[axis], Dim)]
            if steady.issuperset(varying):
                return reapply(x, (self.masked(whole, shape[: whole.ndim], fill, varying),))
        return _only(masks, x, fill)

    def trimmed(self, x: Node, shape: Shape) -> Node:
        """The same values. The mask tells the compiler that it need not compute the padding."""
        is_computed = x.value is None and x.primitive is not PLACEHOLDER
        return self.masked(x, shape, 0) if is_computed and is_float(x.dtype) else x

    def harmless(self, x: Node, shape: Shape, fill: Any) -> Node:
        """`x` with `fill` in its padding, and all over in a step that is not a true one."""
        return _only(self.inside(shape) + ([] if self.active is None else [self.active]), x, fill)

    def rule(self, node: Node, inputs: tuple[Node, ...]) -> Any:
        name = node.primitive.name
        if node.dtype is not None and math.prod(dim.bind(node.shape, self.bounds)) > MAXIMUM_ELEMENTS:
            raise UndecidableError(f"{name} at {describe_source(node.source)} is too large for the largest sizes")
        if name in _RUNNING:
            return reapply(node, tuple(self.trimmed(new, old.shape) for new, old in zip(inputs, node.inputs)))
        if node.primitive.code or name in ("result", "transfer", "transpose"):
            return reapply(node, inputs)
        varies = any(map(has_dims, [node.shape, *[own.shape for own in node.inputs], *node.params.values()]))
        is_safe = self.active is None or (name not in _UNSAFE and (name in _RULES or node.primitive.routine))
        if is_safe and not (varies or bodies_of(node)):
            return reapply(node, inputs)
        if name not in _RULES:
            raise _needs_fixed_sizes(node)
        return _RULES[name](self, node, *inputs)

    def passed(self) -> list[Node]:
        """What an inner body needs besides its own inputs."""
        return [*self.sizes.values(), scalar(True, np.dtype(bool)) if self.active is None else self.active]

    def inner(self, body: Body, run: Callable[..., list[Node]] | None = None, more: Sequence[Any] = ()) -> Body:
        """The padded body, which first takes what is `passed`. `run(padder, *inputs)` may go around it."""
        count = len(self.sizes)

        def padded(*inputs: Node) -> list[Node]:
            active = None if self.active is None else inputs[count]
            padder = _Padder(self.bounds, dict(zip(self.sizes, inputs)), active, self.needs)
            return rewrite(body, inputs[count + 1 :], padder.rule) if run is None else run(padder, *inputs[count + 1 :])

        return trace_body([*[own.type for own in self.passed()], *self.types(body), *more], padded)


def _needs_fixed_sizes(node: Node) -> UndecidableError:
    return UndecidableError(f"{node.primitive.name} at {describe_source(node.source)} needs fixed sizes")


def _along(vector: Node, axis: int, rank: int) -> Node:
    return reshape(vector, vector.shape + (1,) * (rank - axis - 1))


def _only(masks: list[Node], x: Node, fill: Any) -> Node:
    return where(functools.reduce(operator.and_, masks), x, scalar(fill, x.dtype)) if masks else x


def _take(x: Node, axis: int, positions: Node) -> Node:
    """The slices along an axis at a vector of positions, each moved into range."""
    safe = minimum(maximum(positions, 0), x.shape[axis] - 1)
    return move_axis(gather(move_axis(x, axis, 0), [safe]), 0, axis)


def _with_bounds(padder: _Padder, node: Node, *inputs: Node) -> Node:
    return reapply(node, inputs, {name: padder.bound(value) for name, value in node.params.items()})


def _groups(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """The shortest runs of axes that hold the same elements in both shapes, leaving out axes of size 1."""
    old, new = (tuple(size for size in shape if size != 1) for shape in (old, new))
    for first in range(1, len(old)):
        for second in range(1, len(new)):
            if math.prod(old[:first]) == math.prod(new[:second]):
                return [(old[:first], new[:second]), *_groups(old[first:], new[second:])]
    return [(old, new)]


def _reshape(padder: _Padder, node: Node, x: Node) -> Node:
    groups = _groups(node.inputs[0].shape, node.shape)
    moves = [
        has_dims(old[1:] + new[1:]) or math.prod(padder.bound(old)) != math.prod(padder.bound(new))
        for old, new in groups
    ]
    x = padder.trimmed(x, node.inputs[0].shape) if any(moves) else x
    x = reshape(x, tuple(math.prod(padder.bound(old)) for old, _ in groups))
    for axis, (old, new) in enumerate(groups):
        source, target = padder.bound(old), padder.bound(new)
        if moves[axis]:
            # Padding lies between the values. Go from each new place to the true flat one, and on to the old place.
            flat = scalar(0, int64)
            for place, size in enumerate(new):
                flat = flat * padder.true(size) + _along(iota(target[place]), place, len(new))
            flat, position = reshape(flat, (math.prod(target),)), scalar(0, int64)
            for place in range(len(old) - 1, 0, -1):
                rest = floor_divide(flat, padder.true(old[place]))
                position, flat = (
                    position + (flat - rest * padder.true(old[place])) * math.prod(source[place + 1 :]),
                    rest,
                )
            x = _take(x, axis, position + flat * math.prod(source[1:]))
    return reshape(x, padder.bound(node.shape))


def _fits(start: Any, step: Any, count: int, limit: int) -> bool:
    return not has_dims((start, step)) and 0 <= start < limit and 0 <= start + (count - 1) * step < limit


def _slice(padder: _Padder, node: Node, x: Node) -> Node:
    moving, boxes = [], list(zip(node.params["place"], padder.bound(node.shape)))
    if not all(_fits(start, step, count, limit) for ((start, step), count), limit in zip(boxes, x.shape)):
        x = padder.trimmed(x, node.inputs[0].shape)
    for axis, ((start, step), count) in enumerate(boxes):
        if _fits(start, step, count, x.shape[axis]):
            x = slice_axis(x, axis, start, count, step)
        else:
            moving.append((axis, iota(count) * padder.true(step) + padder.true(start)))
    for axis, positions in moving:
        x = _take(x, axis, positions)
    return x


def _assemble(padder: _Padder, node: Node, base: Node, *pieces: Node) -> Node:
    fixed = []
    for piece, original, place in zip(pieces, node.inputs[1:], node.params["places"]):
        masks, box = [], list(place)
        for axis, ((start, step), size) in enumerate(zip(place, original.shape)):
            if (start, step, size) == (0, 1, node.shape[axis]):
                continue
            if _fits(start, step, piece.shape[axis], base.shape[axis]):
                masks += padder.inside(original.shape, [axis])
                continue
            offsets = iota(base.shape[axis]) - padder.true(start)
            positions = offsets if step == 1 else floor_divide(offsets, padder.true(step))
            is_own = (positions >= 0) & (positions < padder.true(size)) & equal(positions * padder.true(step), offsets)
            piece, box[axis] = _take(piece, axis, positions), (0, 1)
            masks.append(_along(is_own, axis, node.ndim))
        if masks:  # Its padding must not overwrite anything.
            under = take_slice(base, tuple(box), piece.shape)
            base = assemble(base, [Piece(where(functools.reduce(operator.and_, masks), piece, under), tuple(box))])
        else:
            fixed.append(Piece(piece, place))
    return assemble(base, fixed)


def _reduce(padder: _Padder, node: Node, x: Node) -> Node:
    neutral = 0 if node.primitive is SUM else (lowest if node.primitive.name == "max" else highest)(x.dtype)
    return reapply(node, (padder.masked(x, node.inputs[0].shape, neutral, node.params["axes"]),))


def _contract(padder: _Padder, node: Node, *operands: Node) -> Node:
    """Both operands are masked, since zero times NaN is NaN."""
    *labels, kept = node.params["labels"]
    summed = [[axis for axis, label in enumerate(own) if label not in kept] for own in labels]
    return reapply(
        node, tuple(padder.masked(x, own.shape, 0, axes) for x, own, axes in zip(operands, node.inputs, summed))
    )


def _windows(padder: _Padder, node: Node, x: Node) -> Node:
    if has_dims(node.params["windows"]):
        raise UndecidableError(f"the window at {describe_source(node.source)} needs a fixed size")
    if node.primitive.name == "overlap_add":
        x = padder.masked(x, node.inputs[0].shape, 0, [window[0] for window in node.params["windows"]])
    return _with_bounds(padder, node, x)


def _checked_index(padder: _Padder, node: Node, index: Node) -> Node:
    size, index = node.params["size"], padder.harmless(index, node.shape, 0)
    if not has_dims(size):
        return reapply(node, (index,))
    true = padder.true(size)
    index = where(index < 0, index + true, index) if node.params["wrap"] else index
    message = node.params["message"].replace("{value}", "that was given").replace("{size}", str(size))
    return checked_index(where(index < true, index, -1), padder.bound(size), message, wrap=False)


def _gather(padder: _Padder, node: Node, x: Node, *indices: Node) -> Node:
    x = padder.trimmed(x, node.inputs[0].shape)
    return gather(x, [padder.harmless(index, own.shape, 0) for index, own in zip(indices, node.inputs[1:])])


def _scatter(padder: _Padder, node: Node, x: Node, updates: Node, *indices: Node) -> Node:
    shape = node.inputs[1].shape[: updates.ndim - x.ndim + len(indices)]
    first, *others = [padder.harmless(index, own.shape, 0) for index, own in zip(indices, node.inputs[2:])]
    if node.params["accumulate"] or not has_dims(shape):
        updates = padder.masked(updates, node.inputs[1].shape, 0, range(len(shape)))
        return scatter(x, [first, *others], updates, accumulate=node.params["accumulate"])
    spare = pad(x, [(0, 1), *[(0, 0)] * (x.ndim - 1)], zeros((), x.dtype))  # The padding is written to one more row.
    first = padder.masked(broadcast_to(first, padder.bound(shape)), shape, x.shape[0])
    return slice_axis(scatter(spare, [first, *others], updates, accumulate=False), 0, 0, x.shape[0])


def _argsort(padder: _Padder, node: Node, x: Node) -> Node:
    """The sort is stable, so the padding stays last among the largest."""
    last = np.nan if is_float(x.dtype) else highest(x.dtype)
    return reapply(node, (padder.masked(x, node.inputs[0].shape, last, [x.ndim - 1]),))


def _matrices(padder: _Padder, node: Node, *inputs: Node) -> Node:
    """Only their number may vary. Those of the padding are zeros, which give NaN at worst."""
    if has_dims(node.inputs[0].shape[-2:]):
        raise _needs_fixed_sizes(node)
    return reapply(node, tuple(padder.harmless(new, old.shape, 0) for new, old in zip(inputs, node.inputs)))


def _images(padder: _Padder, node: Node, x: Node, *weights: Node) -> Node:
    """A window that reaches past the true image must find what it would be padded with."""
    shape, slides = node.inputs[0].shape, node.params["slides"]
    reaching = [axis for axis, slide in enumerate(slides, len(shape) - 1 - len(slides)) if slide[-1]]
    is_miscounted = node.params.get("is_mean") and any(has_dims(shape[axis]) for axis in reaching)
    if is_miscounted or has_dims(shape[-1]) or any(has_dims(own.shape) for own in node.inputs[1:]):
        raise _needs_fixed_sizes(node)
    fill = lowest(x.dtype) if "is_mean" in node.params else node.params.get("zero", 0)
    return reapply(node, (padder.masked(x, shape, fill, reaching), *weights))


def _attention(padder: _Padder, node: Node, *inputs: Node) -> list[Node]:
    """No query sees the padding, and a query of the padding sees nothing."""
    first = 4 * (node.primitive is ATTENTION_VJP)
    inputs = tuple(padder.masked(x, own.shape, 0) if is_float(x.dtype) else x for x, own in zip(inputs, node.inputs))
    operands, (queries, keys) = Operands.of(*inputs[first:]), node.inputs[first : first + 2]
    ends = reshape(cast(padder.true(keys.shape[-2]), int32), (1,) * keys.ndim)
    ends = ends if operands.ends is None else minimum(operands.ends, ends)
    ends = padder.masked(ends, queries.shape, 0, range(queries.ndim - 1))
    before = [*inputs[:3], padder.masked(inputs[3], node.inputs[3].shape, 1)] if first else []
    return apply_many(node.primitive, before + drop_absent(operands._replace(ends=ends)))


def _fourier(padder: _Padder, node: Node, z: Node) -> Node:
    if has_dims(node.shape[-1]):
        raise _needs_fixed_sizes(node)
    return reapply(node, (z,))


def _check(padder: _Padder, node: Node, condition: Node) -> Node:
    return reapply(node, (padder.harmless(condition, node.inputs[0].shape, True),))


def _branch(padder: _Padder, node: Node, *operands: Node) -> list[Node]:
    first, params = int(node.primitive.name == "switch"), {"bodies": tuple(map(padder.inner, bodies_of(node)))}
    return apply_many(node.primitive, [*operands[:first], *padder.passed(), *operands[first:]], params)


def _while(padder: _Padder, node: Node, *operands: Node) -> list[Node]:
    count, passed, inputs = node.params["constants"], padder.passed(), list(operands)
    inputs[count] = inputs[count] & passed[-1]  # On padding it might never end.
    params = {"bodies": (padder.inner(bodies_of(node)[0]),), "constants": count + len(passed)}
    return apply_many(node.primitive, passed + inputs, params)


def _scan(padder: _Padder, node: Node, *operands: Node) -> list[Node]:
    """It takes as many steps as the bound. Those beyond the true length leave the carries as they are."""
    (body,), length, passed = bodies_of(node), node.params["length"], padder.passed()
    first, count = node.params["constants"], node.params["carries"]

    def step(inner: _Padder, *inputs: Node) -> list[Node]:
        *own, is_true = inputs
        inner.active = is_true if inner.active is None else is_true & inner.active
        outputs = rewrite(body, own, inner.rule)
        return [_unless_idle(is_true, *pair) for pair in zip(own[first:], outputs[:count])] + outputs[count:]

    flags = padder.inside((length,))
    padded = padder.inner(body, step, [((), flags[0].dtype)]) if flags else padder.inner(body)
    params = {"bodies": (padded,), "length": padder.bound(length), "constants": first + len(passed)}
    return apply_many(node.primitive, [*passed, *operands, *flags], node.params | params)


def _unless_idle(is_true: Node, old: Node, new: Node) -> Node:
    """A total stays a total of products, so that those can still be done after the loop, all at once."""

    def terms(node: Node) -> list[Node]:
        is_sum = node.value is None and node.primitive is add and all(own.shape == old.shape for own in node.inputs)
        return [term for own in node.inputs for term in terms(own)] if is_sum and node is not old else [node]

    def nothing(term: Node) -> Node:
        if term.value is None and term.primitive in (CONTRACT, SUM):
            return reapply(term, tuple(_only([is_true], operand, 0) for operand in term.inputs))
        return _only([is_true], term, 0)

    parts = terms(new)
    if not is_float(old.dtype) or parts.count(old) != 1 or not any(own.primitive in (CONTRACT, SUM) for own in parts):
        return where(is_true, new, old)
    return sum((nothing(term) for term in parts if term is not old), old)


_ON_THE_HOST = ("diagonalize", "eigh", "qr", "svd", "pytorch_factors")
_UNSAFE = ("check", "checked_index", "gather", "scatter", *_ON_THE_HOST)
"""Even at fixed sizes, these must not act on what an idle step computes."""
_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("broadcast_to", "iota"), _with_bounds),
    **dict.fromkeys(("sum", "max", "min"), _reduce),
    **dict.fromkeys(("windows", "overlap_add"), _windows),
    **dict.fromkeys(("switch", "call"), _branch),
    **dict.fromkeys(("cholesky", "lu", "pivots", "solve_triangular", *_ON_THE_HOST), _matrices),
    **dict.fromkeys(("packed_convolution", "packed_depthwise", "packed_mixed", "integer_pool"), _images),
    **dict.fromkeys(("attention", "attention_vjp"), _attention),
    "fft": _fourier,
    "size": lambda padder, node: padder.true(node.params["size"]),
    "reshape": _reshape,
    "slice": _slice,
    "assemble": _assemble,
    "contract": _contract,
    "checked_index": _checked_index,
    "gather": _gather,
    "scatter": _scatter,
    "argsort": _argsort,
    "check": _check,
    "while": _while,
    "scan": _scan,
}
