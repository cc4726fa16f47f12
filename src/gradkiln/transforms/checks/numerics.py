"""The mode that stops at the first NaN, infinity or division by zero."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from gradkiln.core.basics import cast
from gradkiln.core.context import context, describe_source, setting
from gradkiln.core.dtypes import float32, int64, is_complex, is_differentiable, is_half
from gradkiln.core.node import Node, results
from gradkiln.primitives.arrays.reductions import reduce_sum
from gradkiln.primitives.complexes.parts import imag, real
from gradkiln.primitives.control.host import check
from gradkiln.primitives.elementwise.arithmetic import is_finite, is_infinite
from gradkiln.primitives.elementwise.logic import equal, isnan
from gradkiln.tensors.modes import Mode

_DIVISIONS = {"divide", "floor_divide", "remainder"}
# These only move or choose values. A NaN that stands for a missing value may pass them on its way to a `where`.
_PASSIVE = {"assemble", "broadcast_to", "gather", "identity", "scatter", "slice", "stop_gradient", "where"}
_PASSIVE |= {"across_kink", "forward_only", "kink", "complex", "real", "imag"}


def _in_any_part(test: Callable[[Node], Node], x: Node) -> Node:
    if is_complex(x.dtype):
        return test(real(x)) | test(imag(x))
    return test(cast(x, float32) if is_half(x.dtype) else x)


def _any_operand(test: Callable[[Node], Node], node: Node, inputs: tuple[Node, ...]) -> Node | None:
    """Whether an operand meets `test`: for each element of an elementwise operation, and otherwise anywhere."""
    flags = [_in_any_part(test, operand) for operand in inputs if is_differentiable(operand.dtype)]
    if node.primitive.partials is None:
        flags = [reduce_sum(cast(flag, int64), range(flag.ndim)) > 0 for flag in flags]
    return functools.reduce(Node.__or__, flags) if flags else None


def _faults(node: Node, inputs: tuple[Node, ...], infinities: bool) -> list[tuple[Node, str]]:
    """Where each kind of fault occurs, the most specific first."""
    faults = []
    name = node.primitive.name
    if name in _DIVISIONS and (infinities or not is_differentiable(node.dtype)):
        faults.append((equal(inputs[1], 0), "division by zero"))
    if not is_differentiable(node.dtype):
        return faults
    if name != "cast":
        given, is_nan = _any_operand(isnan, node, inputs), _in_any_part(isnan, node)
        faults.append((is_nan if given is None else is_nan & ~given, "NaN produced"))
        # In a derivative, a NaN that was handed on has been judged already: `where` may be about to drop it.
        if given is not None and context.origin is None:
            faults.append((is_nan, "NaN among the operands"))
    if infinities:
        given = _any_operand(lambda operand: ~is_finite(operand), node, inputs)
        infinite = _in_any_part(is_infinite, node)
        faults.append((infinite if given is None else infinite & ~given, "infinity produced"))
    return faults


def _observe(node: Node, inputs: tuple[Node, ...], infinities: bool) -> None:
    primitive = node.primitive
    # A body holds its own checks.
    if primitive.rearranges or primitive.name in _PASSIVE or "bodies" in node.params or primitive.name == "check":
        return
    operation = primitive.name
    if context.origin is not None:
        operation = f"the derivative of {context.origin.primitive.name} (by {operation})"
    selected = context.selected
    with setting(observer=None, recording=0):
        for result in results(node) if primitive.many else [node]:
            if not is_differentiable(result.dtype) and primitive.name not in _DIVISIONS:
                continue
            if is_differentiable(result.dtype) and result.value is not None and np.isfinite(result.value).all():
                continue
            for occurs, fault in _faults(result, inputs, infinities):
                if selected is not None and primitive.partials is not None:
                    occurs = occurs & selected
                check(~occurs, f"{fault} in {operation}, at {describe_source(node.source)}", FloatingPointError)


# Compiled functions are cached by observer, so each mode has exactly one.
_OBSERVERS = {infinities: functools.partial(_observe, infinities=infinities) for infinities in (False, True)}


class check_numerics(Mode):
    """A context manager and decorator under which the first NaN, infinity or division by zero raises.

    The FloatingPointError names the operation and the line that called it, forward or backward, eager or compiled.
    Infinities that were given, such as a mask's, may pass. With `infinities=False` all of them may.
    The mode belongs to the thread, and compiled functions are compiled once more for it.
    """

    def __init__(self, *, infinities: bool = True) -> None:
        self._infinities = bool(infinities)

    def _switch_on(self) -> None:
        context.observer = _OBSERVERS[self._infinities]
