"""Padded batches of sequences: running a step over them, and pooling over time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradkiln.core.basics import cast, require_real, reshape, where
from gradkiln.core.dtypes import int64, lowest
from gradkiln.core.node import Node
from gradkiln.functions.reductions import mean_over
from gradkiln.nn.arguments import along, check_choice, float_input
from gradkiln.nn.functional.dense import integer_input
from gradkiln.primitives.arrays.movement import iota, move_axis, size_value, slice_axis
from gradkiln.primitives.arrays.reductions import reduce_max, reduce_sum
from gradkiln.primitives.control.host import check
from gradkiln.primitives.elementwise.logic import equal
from gradkiln.tensors import tree
from gradkiln.tensors.arguments import derived
from gradkiln.tensors.operands import node_of
from gradkiln.tensors.tensor import Tensor, read, wrap
from gradkiln.transforms.control_flow import scan

POOLS = ("stack", "mean", "max", "last")


def swap_time(x: Node, batch_first: bool) -> Node:
    """From the caller's layout to (time, batch, ...), or back."""
    return move_axis(x, 1, 0) if batch_first else x


def checked_lengths(function: str, lengths: Any, steps: Any, batch: tuple[Any, ...], least: int = 0) -> Node:
    node = cast(integer_input(function, lengths, "lengths"), int64)
    if node.shape != batch:
        raise ValueError(f"{function}: lengths has shape {node.shape}; give one for each sequence, in shape {batch}")
    message = f"{function}: lengths must lie from {least} to the input's {steps} steps; check them and batch_first"
    check((node >= least) & (node <= size_value(steps, int64)), message, ValueError)
    return node


def valid_steps(lengths: Node, steps: Any) -> Node:
    """(time, batch), true before each sequence's end."""
    return along(iota(steps), 0, lengths.ndim + 1) < lengths


def masked(valid: Node | None, x: Node, otherwise: Any = 0) -> Node:
    """`x` where `valid`, which has its leading axes."""
    return x if valid is None else where(reshape(valid, valid.shape + (1,) * (x.ndim - valid.ndim)), x, otherwise)


def run_over_time(
    step: Callable[[Any, Tensor], tuple[Any, Tensor]], state: Any, inputs: Node, valid: Node | None, reverse: bool
) -> tuple[Any, Node]:
    """`scan`, except that past a sequence's end its state is held and its output is zero.

    Backwards, that makes each sequence start at its own last step.
    """

    def held(before: Any, slices: tuple[Tensor, Tensor]) -> tuple[Any, Tensor]:
        after, output = step(before, slices[0])
        live = read(slices[1])
        return tree.map_leaves(lambda new, old: wrap(masked(live, read(new), read(old))), after, before), output

    if valid is None:
        state, outputs = scan(step, state, wrap(inputs), reverse=reverse)
    else:
        state, outputs = scan(held, state, (wrap(inputs), wrap(valid)), reverse=reverse)
    return state, masked(valid, read(outputs))


def pool_over_time(input: Any, pool: str, lengths: Any = None, batch_first: bool = False) -> Tensor:
    """The "mean", "max" or "last" of each sequence of (time, batch, ...), up to its length. "stack" keeps all steps."""
    function = "pool_over_time"
    check_choice(function, "pool", pool, POOLS)
    x = float_input(function, input) if pool == "mean" else node_of(function, input)
    if pool == "max":
        require_real(function, x)
    if x.ndim < 2 or (x.shape[batch_first] == 0 and pool != "stack"):
        raise ValueError(f"{function}: got shape {x.shape}; pass a batch of sequences with at least one step")
    x = swap_time(x, batch_first)
    steps = x.shape[0]
    ends = None if lengths is None else checked_lengths(function, lengths, steps, x.shape[1:2], int(pool != "stack"))
    valid = None if ends is None else valid_steps(ends, steps)
    if pool == "stack":
        return derived(x, swap_time(masked(valid, x), batch_first))
    if pool == "max":
        return wrap(reduce_max(masked(valid, x, lowest(x.dtype)), (0,), first=True))
    if ends is None:
        return wrap(mean_over(x, (0,)) if pool == "mean" else reshape(slice_axis(x, 0, steps - 1, 1), x.shape[1:]))
    if pool == "mean":
        return wrap(reduce_sum(masked(valid, x), (0,)) / along(cast(ends, x.dtype), 0, x.ndim - 1))
    return wrap(reduce_sum(masked(equal(along(iota(steps), 0, 2), ends - 1), x), (0,)))
