"""`vmap`: a function of one example, applied to a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gradkiln.core.basics import reshape
from gradkiln.core.batching import batch, example_type, with_batch
from gradkiln.core.shapes import normalize_axis
from gradkiln.primitives.arrays.movement import concatenate, iota, move_axis
from gradkiln.primitives.arrays.reductions import reduce_max
from gradkiln.tensors import tree
from gradkiln.tensors.arguments import derived
from gradkiln.tensors.operands import stored_node
from gradkiln.tensors.scope import StreamPosition
from gradkiln.tensors.tensor import wrap
from gradkiln.transforms.tracing import Closure, as_rows_of, trace, with_tensors


def _split_by_axes(name: str, axes: Any, value: Any) -> tuple[list[Any], list[Any], Any]:
    """The entries of `axes`, the part of `value` that each stands for, and the structure that joins the parts."""
    import optree

    entries, structure = optree.tree_flatten(axes, none_is_leaf=True)
    try:
        return entries, structure.flatten_up_to(value), structure
    except ValueError:
        raise ValueError(
            f"vmap: {name}={axes!r} does not match {tree.flatten(value)[1]}; "
            "give one axis or None for all, or one for each"
        ) from None


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """Map `function` over an axis of its arguments, as one vectorised computation.

    `in_axes` gives that axis for all arguments or for each, with None for one that is passed whole. Keyword
    arguments are mapped over axis 0. Each example draws its own random numbers.
    """

    @functools.wraps(function)
    def mapped(*arguments: Any, **keywords: Any) -> Any:
        axes, parts, outline = _split_by_axes(
            "in_axes", tuple(in_axes) if isinstance(in_axes, list) else in_axes, arguments
        )
        axes, parts = [*axes, 0], [*parts, keywords]
        flattened = [None if axis is None else tree.flatten(part) for axis, part in zip(axes, parts)]
        nodes = [
            move_axis(node, normalize_axis("vmap", axis, node.ndim), 0)
            for axis, entry in zip(axes, flattened)
            for node in ([] if entry is None else [stored_node("vmap", leaf) for leaf in entry[0]])
        ]
        sizes = list(dict.fromkeys(node.shape[0] for node in nodes))
        if len(sizes) != 1:
            raise ValueError(
                f"vmap: the mapped axes have sizes {sizes}; map at least one argument, and all over one size"
            )
        parts = [with_tensors("vmap", part) if entry is None else part for entry, part in zip(flattened, parts)]

        def one_example(*examples: Any) -> Any:
            remaining = iter(as_rows_of([leaf for entry in flattened if entry for leaf in entry[0]], examples))
            *positional, named = (
                part if entry is None else entry[1].unflatten([next(remaining) for _ in entry[0]])
                for entry, part in zip(flattened, parts)
            )
            return function(*outline.unflatten(positional), **named)

        traced = trace("vmap", one_example, [example_type(node, True) for node in nodes], lanes=sizes[0])
        closure = Closure(traced)
        shared = closure.constants + closure.state
        flags = [False] * len(shared) + [True] * (len(nodes) + 1)
        results, batched = batch(closure.body(traced), [*shared, *nodes, iota(sizes[0])], flags, sizes[0])
        for position, tensor in enumerate(closure.changed):
            if type(tensor) is StreamPosition and batched[position]:
                counts = concatenate([reshape(closure.state[position], (1,)), results[position]], 0)  # Never empty.
                results[position], batched[position] = reduce_max(counts, [0]), False
        if any(batched[: len(closure.state)]):
            raise ValueError(
                "vmap: the function writes a different value for each example into one tensor from outside, as batch "
                "normalisation does in training; return the value instead, or call .eval()"
            )
        outputs = list(zip(closure.finish(results), batched[len(closure.state) :]))

        def place(axis: Any, position: int) -> Any:
            node, flag = outputs[position]
            if axis is None and flag:
                raise ValueError("vmap: out_axes is None for a result that differs between examples; give it an axis")
            if axis is None:
                return derived(node, node)
            stacked = with_batch(node, flag, sizes[0])
            return derived(node, move_axis(stacked, 0, normalize_axis("vmap", axis, stacked.ndim)))

        if isinstance(out_axes, int | None):
            placements = [out_axes] * len(outputs)
        else:
            entries, pieces, _ = _split_by_axes(
                "out_axes", out_axes, traced.structure.unflatten(wrap(node) for node, _ in outputs)
            )
            placements = [axis for axis, piece in zip(entries, pieces) for _ in tree.flatten(piece)[0]]
        return traced.structure.unflatten(map(place, placements, range(len(outputs))))

    return mapped
