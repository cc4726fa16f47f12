"""Loops and branches that stay loops and branches when compiled."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from gradkiln.core.basics import cast, reshape
from gradkiln.core.body import Body, reapply, trace_body
from gradkiln.core.context import context
from gradkiln.core.dim import has_dims, is_negative
from gradkiln.core.dtypes import bool_, can_hold, int64, is_bool, is_complex, is_float, is_integer, uint64
from gradkiln.core.node import Node, describe_type, placeholder, scalar
from gradkiln.core.shapes import as_shape
from gradkiln.core.traversal import ordered
from gradkiln.primitives.control import branches, calls, loops
from gradkiln.primitives.control.host import check
from gradkiln.primitives.elementwise.arithmetic import minimum
from gradkiln.tensors import tree
from gradkiln.tensors.operands import is_weak, stored_node
from gradkiln.tensors.sharing import distinct
from gradkiln.tensors.tensor import Tensor, wrap
from gradkiln.transforms.tracing import Closure, Traced, as_rows_of, rebuild, trace, with_tensors

Function = Callable[..., Any]
_LONGEST_BLOCK = 32


def _settle_weak(name: str, traced: Traced, position: int, like: Node) -> None:
    """A Python number among a function's results takes the type that is expected there."""
    number = traced.weak[position]
    if number is not None and can_hold(like.dtype, np.result_type(number)):
        traced.outputs[position] = stored_node(name, number, like.dtype)


def _widens(number: Node, returned: Node) -> bool:
    return number.dtype != returned.dtype and can_hold(returned.dtype, number.dtype)


class _Counted(NamedTuple):
    """What `fori_loop` carries. Its user knows of `carry` alone."""

    counter: Any
    carry: Any


def _visible(structure: Any) -> Any:
    """The structure of a carry as the user wrote it, whose leaves are the last of the loop's."""
    return structure.child(1) if structure.type is _Counted else structure


def _trace_loop(name: str, step: Function, init: Any, others: Sequence[Any]) -> tuple[Traced, list[Node], Any]:
    """Trace `step(carry, *others) -> (carry, more)`. Gives also the first carry's nodes and its structure."""
    leaves, structure = tree.flatten(init)
    carries = [stored_node(name, leaf) for leaf in leaves]

    def flat_step(*inputs: Tensor) -> Any:
        carry, more = step(structure.unflatten(inputs[: len(leaves)]), *inputs[len(leaves) :])
        returned, own = tree.flatten(carry)
        if own != structure:
            raise TypeError(
                f"{name}: the carry goes in as {_visible(structure)} but comes out as {_visible(own)}; "
                "return the same structure"
            )
        return returned, more

    # A Python number in `init` takes the type that the body gives it. Each does so once, so this ends.
    undecided = {position for position, leaf in enumerate(leaves) if is_weak(leaf)}
    while True:
        traced = trace(name, flat_step, [node.type for node in carries] + list(others))
        for position, carry in enumerate(carries):
            _settle_weak(name, traced, position, carry)
        changed = {position for position in undecided if _widens(carries[position], traced.outputs[position])}
        if not changed:
            break
        undecided -= changed
        for position in changed:
            carries[position] = stored_node(name, leaves[position], traced.outputs[position].dtype)
    for position, (before, after) in enumerate(zip(carries, traced.outputs)):
        if before.type != after.type:
            leaf_name = tree.leaf_names(_visible(structure), "carry")[position - len(carries)]
            raise TypeError(
                f"{name}: {leaf_name} goes in as {describe_type(*before.type)} but comes out as "
                f"{describe_type(*after.type)}; start it with that shape and type, or convert the result"
            )
    return traced, carries, structure


def scan(function: Function, init: Any, xs: Any = None, length: Any = None, reverse: bool = False) -> tuple[Any, Any]:
    """Run `carry, y = function(carry, x)` for each `x` along axis 0 of `xs`; return the last carry and the stacked `y`.

    Without `xs` it runs `length` times with x=None. The function is traced once, however long the loop.
    """
    return _scan("scan", function, init, xs, length, reverse)


def _scan(name: str, function: Function, init: Any, xs: Any, length: Any, reverse: bool) -> tuple[Any, Any]:
    leaves, slice_structure = tree.flatten(xs)
    sequences = [stored_node(name, leaf) for leaf in leaves]
    lengths = {node.shape[0] if node.shape else None for node in sequences}
    lengths |= set() if length is None else set(as_shape(name, (length,)))
    if len(lengths) != 1 or None in lengths:
        raise ValueError(
            f"{name}: got xs of shapes {[node.shape for node in sequences]} and length={length}; "
            "give xs whose first axes have one size, or a length"
        )

    def step(carry: Any, *slices: Tensor) -> Any:
        result = function(carry, slice_structure.unflatten(as_rows_of(leaves, slices)))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(
                f"{name}: the function must return (carry, output), not {type(result).__name__}; output may be None"
            )
        return result

    traced, carries, structure = _trace_loop(name, step, init, [(node.shape[1:], node.dtype) for node in sequences])
    closure = Closure(traced)
    loop = loops.Scan(
        closure.body(traced), lengths.pop(), bool(reverse), len(closure.constants), len(closure.state + carries)
    )
    loop, constants = loops.with_views_outside(loop, closure.constants)
    last, stacks = rebuild(
        traced.structure, closure.finish(loops.run_scan(loop, [*constants, *closure.state, *carries, *sequences]))
    )
    return structure.unflatten(last), stacks


def _single(name: str, role: str, value: Any, *, takes_bools: bool = True) -> Node:
    node = stored_node(name, value)
    if any(size != 1 for size in node.shape) or not (is_integer(node.dtype) or (takes_bools and is_bool(node.dtype))):
        raise TypeError(
            f"{name}: the {role} must be one bool or integer, not {describe_type(*node.type)}; "
            "reduce it with any or all, or choose elementwise with gk.where"
        )
    return reshape(node, ())


def while_loop(condition: Function, body: Function, init: Any, max_steps: int | None = None) -> Any:
    """Run `carry = body(carry)` for as long as `condition(carry)` holds, and return the carry.

    With `max_steps` it can be differentiated in reverse mode too, and raises RuntimeError if it needs more steps.
    """
    return _while("while_loop", condition, body, init, max_steps)


def _while(name: str, condition: Function, body: Function, init: Any, max_steps: int | None) -> Any:
    def test(carry: Any) -> Tensor:
        return wrap(cast(_single(name, "condition", condition(carry)), bool_))

    def step(carry: Any) -> Any:
        carry = body(carry)
        return carry, test(tree.map_leaves(lambda leaf: wrap(stored_node(name, leaf)), carry))

    traced, carries, structure = _trace_loop(name, step, init, [])
    running = stored_node(name, test(rebuild(structure, carries)))
    closure = Closure(traced)
    inner, fixed = closure.body(traced), len(closure.constants)
    inputs = [*inner.inputs[:fixed], placeholder((), bool_), *inner.inputs[fixed:]]
    flagged = Body(inputs, [inner.outputs[-1], *inner.outputs[:-1]], inner.effects)
    operands = closure.constants, [running, *closure.state, *carries]
    if max_steps is None:
        results = loops.while_loop(flagged, *operands)
    else:
        results = _bounded(flagged, *operands, *as_shape(f"{name}: max_steps", (max_steps,)))
        message = (
            f"{name}: the condition still holds after max_steps={max_steps} steps; raise max_steps, or to stop there "
            "on purpose, count the steps in the carry and test that count in the condition"
        )
        check(~results[0], message, RuntimeError)
    return rebuild(structure, closure.finish(results[1:]))


def _bounded(body: Body, constants: list[Node], carries: list[Node], length: Any) -> list[Node]:
    """A `while` as scans inside one another, each of whose steps does nothing once the loop has ended.

    So a loop that ends early skips whole blocks of steps, and a derivative stores one block of each level.
    """
    fixed = len(constants)
    if has_dims(length) or length <= _LONGEST_BLOCK:
        return _while_true(body, fixed, length)(*constants, *carries)
    levels = math.ceil(math.log(length, _LONGEST_BLOCK))
    size = next(own for own in range(2, _LONGEST_BLOCK + 2) if own**levels >= length)

    def counted(*inputs: Node) -> list[Node]:
        after, steps = body(*inputs[:fixed], *inputs[fixed + 2 :]), inputs[fixed + 1] + 1
        return [after[0] & (steps < length), steps, *after]

    start = [*constants, carries[0], scalar(0, int64), *carries]
    block = trace_body([node.type for node in start], counted)
    for _ in range(levels):
        block = trace_body(block.input_types, _while_true(block, fixed, size))
    return block(*start)[2:]


def _while_true(body: Body, fixed: int, length: Any) -> loops.Scan:
    """At most so many steps, for as long as the first carry is true."""
    idle = trace_body(body.input_types, lambda *inputs: inputs[fixed:])
    step = trace_body(
        body.input_types, lambda *inputs: branches.switch(cast(inputs[fixed], int64), [idle, body], inputs)
    )
    return loops.Scan(step, length, False, fixed, len(body.outputs))


def fori_loop(lower: Any, upper: Any, body: Function, init: Any) -> Any:
    """Run `carry = body(i, carry)` for `lower <= i < upper`. Reverse mode needs bounds that are Python integers."""

    def step(pair: _Counted) -> _Counted:
        return _Counted(pair.counter + 1, body(*pair))

    if isinstance(lower, Tensor) or isinstance(upper, Tensor):
        first, stop = (
            wrap(cast(_single("fori_loop", "bound", bound, takes_bools=False), int64)) for bound in (lower, upper)
        )
        return _while("fori_loop", lambda pair: pair.counter < stop, step, _Counted(first, init), None).carry
    length = upper - lower
    length = 0 if is_negative(length) else length
    return _scan("fori_loop", lambda pair, _: (step(pair), None), _Counted(lower, init), None, length, False)[0].carry


def _leading(traces: Sequence[Traced], position: int) -> Node:
    """The result whose type the Python numbers in other branches take."""
    typed = [traced.outputs[position] for traced in traces if traced.weak[position] is None]
    return max(
        typed or [traced.outputs[position] for traced in traces],
        key=lambda output: (is_complex(output.dtype), is_float(output.dtype)),
    )


def _own_node(name: str, result: Any) -> Node:
    """A branch may hand back its operand, whose place on a tape the result must not share."""
    node = stored_node(name, result)
    return distinct(node, node)


def _take_branch(name: str, index: int, functions: Sequence[Function], operands: Any) -> Any:
    """Call one branch in Python. The others are traced only if a number among its results needs their type."""
    leaves, structure = tree.flatten(functions[index](*operands))
    if all(isinstance(leaf, Tensor) or not is_weak(leaf) for leaf in leaves):
        return rebuild(structure, [_own_node(name, leaf) for leaf in leaves])
    own = trace(name, lambda: structure.unflatten(leaves), [])
    traces = [own]
    for function in [*functions[:index], *functions[index + 1 :]]:
        with suppress(Exception):  # A branch that is not taken raises nothing.
            traces.append(trace(name, functools.partial(function, *operands), []))
    traces = [traced for traced in traces if traced.structure == structure]
    for position in range(len(leaves)):
        _settle_weak(name, own, position, _leading(traces, position))
    parts = zip(leaves, own.outputs, own.weak)
    return rebuild(structure, [_own_node(name, leaf) if number is None else node for leaf, node, number in parts])


def _switch(name: str, index: Any, functions: Sequence[Function], operands: Any) -> Any:
    node = _single(name, "index" if name == "switch" else "condition", index)
    node = cast(minimum(node, len(functions)) if node.dtype == uint64 else node, int64)
    operands = with_tensors(name, operands)
    if node.value is not None:
        return _take_branch(name, min(max(int(node.value), 0), len(functions) - 1), functions, operands)
    traces = [trace(name, functools.partial(function, *operands), []) for function in functions]
    first = traces[0]
    if any(traced.structure != first.structure for traced in traces):
        raise TypeError(
            f"{name}: the branches return {[traced.structure for traced in traces]}; make the structures equal"
        )
    for position, leaf_name in enumerate(tree.leaf_names(first.structure, "result")):
        like = _leading(traces, position)
        for traced in traces:
            _settle_weak(name, traced, position, like)
        if any(traced.outputs[position].type != like.type for traced in traces):
            types = " and ".join(describe_type(*traced.outputs[position].type) for traced in traces)
            raise TypeError(f"{name}: {leaf_name} is {types} in the branches; give it one shape and type in all")
    closure = Closure(*traces)
    results = branches.switch(node, [closure.body(traced) for traced in traces], closure.constants + closure.state)
    return rebuild(first.structure, closure.finish(results))


def switch(index: Any, functions: Sequence[Function], *operands: Any) -> Any:
    """`functions[index](*operands)`, evaluating no other branch. An index out of range is clamped."""
    if not functions:
        raise ValueError("switch: got no branches; pass a list of at least one function")
    return _switch("switch", index, list(functions), operands)


def cond(condition: Any, if_true: Function, if_false: Function, *operands: Any) -> Any:
    """`if_true(*operands)` if the condition holds and otherwise `if_false(*operands)`, evaluating only that one."""
    return _switch("cond", wrap(cast(_single("cond", "condition", condition), bool_)), [if_false, if_true], operands)


def _is_arithmetic(node: Node) -> bool:
    return node.value is None and bool(node.inputs) and not any(part.shape for part in (node, *node.inputs))


def _call_up_to_numbers(body: Body, operands: Sequence[Node]) -> list[Node]:
    """Call `body`, but apply the arithmetic on single numbers with which it ends outside the call."""
    ending = [node for node in ordered(body.outputs, _is_arithmetic) if node.value is None]
    inner = [node for node in ending if node not in body.inputs and not _is_arithmetic(node)]
    outside = dict(
        zip([*body.inputs, *inner], [*operands, *calls.call(Body(body.inputs, inner, body.effects), operands)])
    )
    for node in filter(_is_arithmetic, ending):
        outside[node] = reapply(node, tuple(outside.get(operand, operand) for operand in node.inputs))
    return [outside.get(node, node) for node in body.outputs]


def checkpoint(function: Function) -> Function:
    """A function that saves only its inputs for derivatives and recomputes the rest, trading time for memory."""

    @functools.wraps(function)
    def checkpointed(*arguments: Any, **keywords: Any) -> Any:
        arguments, keywords = with_tensors("checkpoint", (arguments, keywords))
        traced = trace("checkpoint", lambda: function(*arguments, **keywords), [])
        closure = Closure(traced)
        call = _call_up_to_numbers if context.showing_means else calls.call
        return rebuild(traced.structure, closure.finish(call(closure.body(traced), closure.constants + closure.state)))

    return checkpointed
